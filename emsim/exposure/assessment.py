"""The result of an exposure assessment."""

from dataclasses import dataclass, field
from math import log10
from typing import Any

import numpy as np

from emsim.core.constants import GHZ, Floats
from emsim.exposure.conditions import Conditions
from emsim.exposure.maps import SarMap
from emsim.exposure.standards.budget import COVERAGE_FACTOR
from emsim.exposure.standards.exemptions import Exemption
from emsim.exposure.standards.limits import Quantity, Standard
from emsim.exposure.standards.verdict import (
    ExposureMetric,
    LimitCheck,
    Verdict,
    combine_verdicts,
    compute_compliant_power_w,
)
from emsim.exposure.temperature import TemperatureHistory, TemperatureRise
from emsim.exposure.validation import VALIDATION_CASES


@dataclass(frozen=True, eq=False)
class Variant:
    """The result of one placement or anatomy in a search for the worst case."""

    name: str
    values: dict[str, Any]
    """The values that distinguish its scene, by key."""
    checks: list[LimitCheck]
    metrics: dict[Quantity, ExposureMetric]
    peak_temperature_rise_c: float | None


@dataclass(frozen=True, eq=False)
class Assessment:
    """The result of `emsim.sar`. Values are at the given power and duty cycle, or else for 1 W incident."""

    conditions: Conditions
    is_plane_wave: bool
    checks: list[LimitCheck] = field(repr=False)
    metrics: dict[Quantity, ExposureMetric] = field(repr=False)
    """The maximum of each quantity over the assessed cases, for 1 W."""
    metrics_by_case: dict[str, dict[Quantity, ExposureMetric]] = field(repr=False)
    spectrum: dict[str, Floats] = field(repr=False)
    sar_map: SarMap = field(repr=False)
    mesh_statistics: list[dict[str, Any]] = field(repr=False)
    setup: dict[str, Any] = field(repr=False)
    """The description of the most exposed view's model."""
    source_ratios: dict[Standard, list[float]] = field(repr=False)
    """For each standard, the ratio of each of `conditions.sources` to its limit."""
    exemptions: list[Exemption] = field(repr=False)
    temperature: TemperatureRise | None = field(repr=False)
    temperature_history: TemperatureHistory | None = field(repr=False)
    variants: tuple[Variant, ...] = field(default=(), repr=False)
    """In a search for the worst case, all its scenes. The maps and the set-up are those of the deciding one."""
    deciding_index: int = field(default=0, repr=False)
    reproduction: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def _all_checks(self) -> list[LimitCheck]:
        return [check for variant in self.variants for check in variant.checks] or self.checks

    @property
    def verdict(self) -> Verdict | None:
        """The worst verdict of all checks: "pass", "fail" or "inconclusive". It is None if no power was given."""
        return combine_verdicts(self.checks)

    @property
    def inconclusive_reasons(self) -> list[str]:
        """The reasons for which checks are inconclusive."""
        return list(dict.fromkeys(reason for check in self._all_checks for reason in check.inconclusive_reasons))

    @property
    def other_reference_reasons(self) -> list[str]:
        """The further reasons that leave the largest power unknown for the power reference that was not requested."""
        reasons = (
            reason
            for check in self._all_checks
            for metric in check.metrics.values()
            for reason in metric.inconclusive_reasons
        )
        return [reason for reason in dict.fromkeys(reasons) if reason not in self.inconclusive_reasons]

    def scale_metric(self, metric: ExposureMetric) -> float:
        """Return the value of `metric`, which is for 1 W, at the given power."""
        return metric.value * (self.conditions.power_w or 1)

    @property
    def peak_1g_w_kg(self) -> float:
        """The highest SAR averaged over 1 g of tissue."""
        return self.scale_metric(self.metrics[Quantity.SAR_1G])

    @property
    def peak_10g_w_kg(self) -> float:
        """The highest SAR averaged over 10 g of tissue."""
        return self.scale_metric(self.metrics[Quantity.SAR_10G])

    @property
    def absorbed_w(self) -> float:
        """The total power that the tissue in the domain absorbs."""
        return self.scale_metric(self.metrics[Quantity.ABSORBED])

    @property
    def peak_temperature_rise_c(self) -> float | None:
        """The highest steady-state temperature rise, or None if `temperature` was not requested."""
        return self.temperature.peak_c if self.temperature else None

    def largest_power(self, checks: list[LimitCheck] | None = None) -> dict[str, float | None]:
        """Return the largest compliant power, allowing for the uncertainty.

        The keys are `incident_mw`, `accepted_mw`, `incident_dbm` and `accepted_dbm`, or `incident_w_m2` for a plane
        wave. A power is None if one of its metrics has a reason to be inconclusive.

        Args:
            checks: The checks that the power must pass. The default is all of them.
        """
        incident_w, accepted_w = (
            compute_compliant_power_w(checks or self._all_checks, reference) for reference in ("incident", "accepted")
        )
        if self.is_plane_wave:
            return {"incident_w_m2": incident_w}
        powers = {"incident_mw": incident_w and 1e3 * incident_w, "accepted_mw": accepted_w and 1e3 * accepted_w}
        return powers | {
            name.replace("mw", "dbm"): power_mw and 10 * log10(power_mw) for name, power_mw in powers.items()
        }

    def _serialise_metric(self, metric: ExposureMetric) -> dict[str, Any]:
        budget, has_budget = metric.budget, np.isfinite(metric.relative_error)
        return {
            "value": self.scale_metric(metric),
            "relative_error": metric.relative_error if has_budget else None,
            "frequency_ghz": metric.frequency_hz / GHZ,
            "position_mm": list(metric.position_mm),
            "case": metric.case,
            "doubts": list(metric.inconclusive_reasons),
            "amplitudes": np.abs(metric.amplitudes).tolist(),
            "phases_deg": np.angle(
                np.multiply(metric.amplitudes, np.conj(metric.amplitudes[0]) or 1), deg=True
            ).tolist(),
            "uncertainty": {
                "bounds": {term.value: bound for term, bound in budget.bounds.items()},
                "standard": budget.standard_uncertainty,
                "coverage_factor": COVERAGE_FACTOR,
                "truncation": budget.excess,
                "interval": [
                    max(self.scale_metric(metric) * (1 + sign * metric.relative_error), 0) for sign in (-1, 1)
                ],
            }
            if has_budget
            else None,
        }

    def _serialise_standard(self, standard: Standard) -> dict[str, Any]:
        checks = [check for check in self.checks if check.limit.standard == standard]
        summed_ratios = [check.value for check in checks if check.limit.quantity == Quantity.SUMMED_RATIO]
        source_ratios = self.source_ratios.get(standard, [])
        return {
            "verdict": combine_verdicts(checks),
            "largest_power": self.largest_power([item for item in self._all_checks if item.limit.standard == standard]),
            "checks": [
                {"quantity": check.limit.key, "label": check.limit.label, "unit": check.limit.unit}
                | {"limit": check.limit.value, "duration_s": check.limit.duration_s}
                | self._serialise_metric(check.metric)
                | {"margin_db": check.margin_db, "verdict": check.verdict, "doubts": list(check.inconclusive_reasons)}
                for check in checks
            ],
            "source_ratios": source_ratios,
            "total_exposure_ratio": sum(source_ratios or summed_ratios) or None,
        }

    def _serialise_variants(self) -> dict[str, Any]:
        rows = [
            {"name": variant.name, "values": variant.values, "verdict": combine_verdicts(variant.checks)}
            | {quantity.key: self.scale_metric(metric) for quantity, metric in variant.metrics.items()}
            | {"peak_temperature_rise_c": variant.peak_temperature_rise_c}
            | {"largest_power": self.largest_power(variant.checks)}
            for variant in self.variants
        ]
        distribution = {}
        for key in [quantity.key for quantity in self.metrics] + ["peak_temperature_rise_c"] * bool(self.temperature):
            percentiles = np.percentile([row[key] for row in rows if key in row], [0, 50, 95, 100]).tolist()
            distribution[key] = dict(zip(("min", "median", "percentile_95", "max"), percentiles, strict=True))
        return {"deciding_index": self.deciding_index, "distribution": distribution, "variants": rows}

    def facts(self) -> dict[str, Any]:
        """Return the whole assessment as a JSON-serialisable dict."""
        default_power_label = "1 W/m² incident" if self.is_plane_wave else "1 W incident"
        temperature_facts = self.temperature and {
            "peak_temperature_rise_c": self.temperature.peak_c,
            "temperature": self.temperature.to_dict()
            | {"transient": self.temperature_history and self.temperature_history.to_dict()},
        }
        return {
            "verdict": self.verdict,
            "doubts": self.inconclusive_reasons,
            "other_doubts": self.other_reference_reasons,
            "values_are_for": "the given power" if self.conditions.power_w else default_power_label,
            **{quantity.key: self.scale_metric(metric) for quantity, metric in self.metrics.items()},
            "peak_local_w_kg": float(self.sar_map.local_w_kg.max()),
            **(temperature_facts or {}),
            "largest_power": self.largest_power(),
            "standards": {standard: self._serialise_standard(standard) for standard in self.conditions.standards},
            "exemptions": [exemption.to_dict() for exemption in self.exemptions],
            "peaks": {quantity.key: self._serialise_metric(metric) for quantity, metric in self.metrics.items()},
            **({"worst_case": self._serialise_variants()} if self.variants else {}),
            "cases": {
                case: {quantity.key: self.scale_metric(metric) for quantity, metric in metrics.items()}
                for case, metrics in self.metrics_by_case.items()
            },
            "spectrum": {
                name: [None if np.isnan(value) else value for value in values.tolist()]
                for name, values in self.spectrum.items()
            },
            "tissues": self.sar_map.tissue_statistics,
            "conditions": self.conditions.model_dump(mode="json", exclude_none=True),
            "meshes": self.mesh_statistics,
            "setup": self.setup,
            "validation": [case._asdict() for case in VALIDATION_CASES],
            "reproduction": self.reproduction,
        }
