"""The terms of the uncertainty budget that come from comparing runs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from math import expm1, log, log1p

import numpy as np

from emsim.exposure.mesh_metrics import ExposureMetrics
from emsim.exposure.standards.budget import Term
from emsim.exposure.standards.limits import INCIDENT_COUNTERPARTS, Quantity
from emsim.exposure.standards.verdict import ExposureMetric, PowerReference, merge_reasons

_MIN_MESH_ERROR = 0.02  # two meshes can agree by chance


class Run(Enum):
    """The purpose of a run. Its value is its name in the results."""

    MAIN = "main mesh"
    SECOND = "second mesh"
    SCALED_TISSUE = "permittivity and conductivity raised"
    RAISED_PERMITTIVITY = "permittivity raised"
    SHIFTED_TISSUE = "tissue shifted"
    EXTENDED_DOMAIN = "boundaries moved out"


@dataclass(frozen=True, eq=False)
class BudgetRuns:
    """The metrics of all runs of one view."""

    metrics: Mapping[Run, ExposureMetrics]
    base_run: Run = Run.SECOND
    """The run whose grid the perturbed runs share."""
    mesh_error_factor: float = 1
    """The ratio of the main mesh's error to the change between the two meshes."""
    tissue_tolerance: float = 0
    position_tolerance_mm: float = 0
    shift_mm: float = np.inf
    """The distance by which `Run.SHIFTED_TISSUE` moves the surface along its normal."""
    device_tolerance: float | None = None
    failures: tuple[str, ...] = ()
    """A reason for each perturbed run that could not be solved."""

    def find_max_metric(
        self, case: str, quantity: Quantity, reference: PowerReference, low_hz: float, high_hz: float
    ) -> ExposureMetric | None:
        """Return the maximum of `quantity` on the main mesh from `low_hz` to `high_hz`, with its whole budget.

        Let g be the logarithm of the ratio of a perturbed run's maximum to that of the base run. The bounds are

            tissue:      exp(c·(|g_ε| + |g_εσ - g_ε|)) - 1,  with c = -ln(1 - δ) / ln(1 + δ)
            position:    exp(|g|·t / s) - 1
            boundaries:  exp|g| - 1

        where g_ε is for the permittivity raised by the tolerance δ, and g_εσ for both properties raised. For a power
        law, this covers the four extreme pairs. t is the position's tolerance and s the shift, both in mm.
        """

        def find_metric(run: Run, quantity: Quantity) -> ExposureMetric | None:
            metrics = self.metrics.get(run)
            return metrics.find_max_metric(case, quantity, reference, low_hz, high_hz) if metrics else None

        def compute_log_ratio(run: Run) -> float:
            # A run without an incident power density gives the change of the absorbed one, which is its lower bound.
            for candidate in (quantity, INCIDENT_COUNTERPARTS.get(quantity, quantity)):
                perturbed_metric, base_metric = find_metric(run, candidate), find_metric(self.base_run, candidate)
                if perturbed_metric and base_metric and perturbed_metric.value and base_metric.value:
                    return log(perturbed_metric.value / base_metric.value)
            return 0

        if not (metric := find_metric(Run.MAIN, quantity)):
            return None
        if not (second_metric := find_metric(Run.SECOND, quantity)):
            reasons = *metric.inconclusive_reasons, "no second mesh gave the numerical error"
            return replace(metric, inconclusive_reasons=reasons)
        mesh_change = abs(metric.value - second_metric.value) / (metric.value or 1)
        permittivity_change, joint_change = map(compute_log_ratio, (Run.RAISED_PERMITTIVITY, Run.SCALED_TISSUE))
        tissue_change = abs(permittivity_change) + abs(joint_change - permittivity_change)
        if self.tissue_tolerance:
            tissue_change *= -log1p(-self.tissue_tolerance) / log1p(self.tissue_tolerance)
        position_change = compute_log_ratio(Run.SHIFTED_TISSUE) * self.position_tolerance_mm / self.shift_mm
        bounds = {
            **metric.budget.bounds,
            Term.MESH: max(self.mesh_error_factor * mesh_change, _MIN_MESH_ERROR),
            Term.POSITION: expm1(abs(position_change)),
            Term.BOUNDARIES: expm1(abs(compute_log_ratio(Run.EXTENDED_DOMAIN))),
            Term.TISSUE: expm1(tissue_change),
        }
        if self.device_tolerance is not None:
            bounds[Term.DEVICE] = self.device_tolerance
        failures = (metrics.list_convergence_failures() for metrics in self.metrics.values())
        return replace(
            metric,
            budget=replace(metric.budget, bounds=bounds),
            inconclusive_reasons=merge_reasons([metric.inconclusive_reasons, self.failures, *failures]),
        )
