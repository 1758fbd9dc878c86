"""The maxima over a scene's views and excitation cases, and their comparison with the limits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from emsim.core.constants import GHZ, Floats
from emsim.exposure.drive import Drive
from emsim.exposure.mesh_metrics import EDGE_REASON
from emsim.exposure.standards.budget import Budget
from emsim.exposure.standards.limits import MAX_FREQUENCY_HZ, SQUARE_SIDES_MM, TRANSITION_HZ, Limit, Quantity, Standard
from emsim.exposure.standards.verdict import (
    POWER_REFERENCES,
    ExposureMetric,
    LimitCheck,
    PowerReference,
    add_metrics,
    merge_reasons,
    select_max_metric,
)
from emsim.exposure.summation import SummedPeaks
from emsim.exposure.uncertainty import BudgetRuns, Run


@dataclass(frozen=True, eq=False)
class ViewGroup:
    """One view, or all the views of a scan if they transmit in turn."""

    runs_by_prefix: dict[str, BudgetRuns]
    """The runs of each view, by the prefix of its cases' names."""
    summed_peaks: SummedPeaks | None

    def list_case_metrics(
        self, case: str, quantity: Quantity, reference: PowerReference, low_hz: float, high_hz: float
    ) -> list[ExposureMetric]:
        """Return the maximum of `case` in each view, while that case is on."""
        return [
            replace(metric, case=prefix + case)
            for prefix, runs in self.runs_by_prefix.items()
            if (metric := runs.find_max_metric(case, quantity, reference, low_hz, high_hz))
        ]

    def iterate_pattern_metrics(
        self, quantity: Quantity, reference: PowerReference, low_hz: float, high_hz: float
    ) -> Iterator[ExposureMetric]:
        """Yield the mean of each pattern. It has the relative uncertainty of its strongest emissions."""
        assert self.summed_peaks
        prefix = next(iter(self.runs_by_prefix)) if len(self.runs_by_prefix) == 1 else ""
        low_hz = max(low_hz, TRANSITION_HZ) if quantity in SQUARE_SIDES_MM else low_hz
        for index, pattern in enumerate(self.summed_peaks.patterns):
            if not (range_hz := pattern.find_range_hz(low_hz, high_hz)):
                continue
            emission_metrics = [
                metric.scale_value(emission.share)
                for emission in pattern.emissions
                if len(emitted_hz := emission.select_frequencies(*range_hz))
                for metric in self.list_case_metrics(emission.case, quantity, reference, *emitted_hz[[0, -1]])
            ]
            if strongest_metric := select_max_metric(emission_metrics):
                peak, budget = self.summed_peaks.peaks[index, reference, range_hz][quantity], strongest_metric.budget
                yield replace(
                    strongest_metric,
                    value=peak.value,
                    budget=replace(budget, excess=max(budget.excess, peak.relative_excess)),
                    position_mm=tuple(peak.position_mm.tolist()),
                    side_mm=peak.side_mm,
                    case=prefix + pattern.name,
                    inconclusive_reasons=merge_reasons(
                        [strongest_metric.inconclusive_reasons, [EDGE_REASON] * peak.is_at_edge]
                    ),
                )


@dataclass(frozen=True, eq=False)
class SceneExposure:
    """The exposure of a scene in all its views, for 1 W."""

    drive: Drive
    groups: list[ViewGroup]
    is_plane_wave: bool

    def find_instant_metric(
        self, cases: Sequence[str], quantity: Quantity, reference: PowerReference, low_hz: float, high_hz: float
    ) -> ExposureMetric | None:
        """Return the maximum over all views and `cases`, while that case is on at its worst frequency."""
        return select_max_metric(
            [
                metric
                for group in self.groups
                for case in cases
                for metric in group.list_case_metrics(case, quantity, reference, low_hz, high_hz)
            ]
        )

    def find_mean_metric(
        self, quantity: Quantity, reference: PowerReference, low_hz: float, high_hz: float
    ) -> ExposureMetric | None:
        """Return the maximum over the assessed cases or patterns, averaged over the time for which the source is on."""
        if not self.drive.is_summed:
            return self.find_instant_metric(self.drive.assessed_cases, quantity, reference, low_hz, high_hz)
        return select_max_metric(
            [
                item
                for group in self.groups
                for item in group.iterate_pattern_metrics(quantity, reference, low_hz, high_hz)
            ]
        )

    def _list_scales(self) -> dict[Quantity, float]:
        """Return the factor from each quantity's metric to its time average. Whole-body SAR needs a mass."""
        conditions = self.drive.conditions
        scales = {quantity: conditions.duty_cycle * self._get_mass_factor(quantity) for quantity in Quantity}
        return {quantity: scale for quantity, scale in scales.items() if scale}

    def _get_mass_factor(self, quantity: Quantity) -> float:
        return 1 / (self.drive.conditions.body_mass_kg or np.inf) if quantity == Quantity.WHOLE_BODY else 1

    def collect_metrics(self) -> dict[Quantity, ExposureMetric]:
        """Return the time average of each quantity."""
        return {
            quantity: metric.scale_value(scale)
            for quantity, scale in self._list_scales().items()
            if (metric := self.find_mean_metric(quantity, self.drive.conditions.power_reference, 0, np.inf))
        }

    def collect_case_metrics(self) -> dict[str, dict[Quantity, ExposureMetric]]:
        """Return the time average of each quantity for each view and case, if that case had all the power."""
        metrics_by_case: dict[str, dict[Quantity, ExposureMetric]] = {}
        reference = self.drive.conditions.power_reference
        for group in self.groups:
            for case in self.drive.cases:
                for quantity, scale in self._list_scales().items():
                    for metric in group.list_case_metrics(case, quantity, reference, 0, np.inf):
                        metrics_by_case.setdefault(metric.case, {})[quantity] = metric.scale_value(scale)
        return metrics_by_case

    def collect_spectrum(self) -> dict[str, Floats]:
        """Return the maximum over the cases at each frequency. Each view is interpolated to the others' frequencies."""
        conditions = self.drive.conditions
        view_metrics = [runs.metrics[Run.MAIN] for group in self.groups for runs in group.runs_by_prefix.values()]
        frequencies_hz = np.unique(np.concatenate([metrics.frequencies_hz for metrics in view_metrics]))
        spectrum: dict[str, Floats] = {"frequency_ghz": frequencies_hz / GHZ}
        for quantity, scale in self._list_scales().items():
            values = np.full(len(frequencies_hz), np.nan)
            for metrics in view_metrics:
                for case in self.drive.assessed_cases:
                    if peaks := metrics.select_peaks(case, quantity, conditions.power_reference, 0, np.inf):
                        case_values = [peak.value for peak in peaks.values()]
                        values = np.fmax(values, np.interp(frequencies_hz, list(peaks), case_values, left=np.nan))
            if not np.isnan(values).all():
                spectrum[quantity.key] = values * scale * (conditions.power_w or 1)
        return spectrum

    def check_limits(self, frequencies_hz: Floats) -> list[LimitCheck]:
        """Return a check of each limit that applies at `frequencies_hz`.

        If emissions on both sides of 6 GHz add, each standard also has a check of their summed ratios.
        """
        conditions, emitted_hz = self.drive.conditions, self.drive.frequencies_hz
        limit_count = len(conditions.list_limits(frequencies_hz, self.drive.build_scan()))
        checks = [self._check_limit(frequencies_hz, index) for index in range(limit_count)]
        if (conditions.sweep_duration_s or conditions.sources) and emitted_hz[0] < TRANSITION_HZ < emitted_hz[-1]:
            checks += [_add_ratios(_select_local_checks(checks, standard)) for standard in conditions.standards]
        return checks

    def _check_limit(self, frequencies_hz: Floats, limit_index: int) -> LimitCheck:
        """Check one of `Conditions.list_limits`. The worst interval of an energy limit depends on the scan's result."""
        drive, conditions = self.drive, self.drive.conditions
        limit = conditions.list_limits(frequencies_hz, drive.build_scan())[limit_index]
        missing_metric = ExposureMetric(
            0, Budget(), limit.low_hz, (0, 0, 0), 0, "", (1,), ("the tissue has no surface to take it on",)
        )
        references = POWER_REFERENCES[:1] if self.is_plane_wave else POWER_REFERENCES
        metrics = {}
        for reference in dict.fromkeys([conditions.power_reference, *references]):
            arguments = limit.quantity, reference, limit.low_hz, limit.high_hz
            metric, scan = self.find_mean_metric(*arguments) or missing_metric, None
            if drive.cycle_s:
                instant_metric = self.find_instant_metric(drive.assessed_cases, *arguments) or missing_metric
                instant_value = max(instant_metric.value, metric.value)
                scan = drive.build_scan(metric.value / (instant_value or 1))
                if reference == conditions.power_reference:
                    limit = conditions.list_limits(frequencies_hz, scan)[limit_index]
                is_brief = scan and limit.duration_s < scan.burst_duration_s
                metric = replace(instant_metric if is_brief else metric, value=instant_value)
            scale = self._get_mass_factor(limit.quantity) * conditions.compute_time_factor(limit, scan)
            metrics[reference] = metric.scale_value(scale)
        return LimitCheck(limit, metrics, conditions.power_w, conditions.power_reference)

    def compute_source_ratios(self, checks: Sequence[LimitCheck]) -> dict[Standard, list[float]]:
        """Return for each standard the ratio of each of `Conditions.sources`, by itself, to its local limit."""
        conditions, ratios = self.drive.conditions, dict[Standard, list[float]]()
        for standard in conditions.standards:
            for source in conditions.sources:
                case, frequency_hz = list(self.drive.cases)[source.port - 1], round(source.frequency_ghz * GHZ)
                source_ratios = [
                    metric.value * source.incident_mw / 1e3 * conditions.compute_time_factor(limit) / limit.value
                    for limit in (check.limit for check in _select_local_checks(checks, standard))
                    if limit.low_hz <= frequency_hz <= limit.high_hz
                    if (
                        metric := self.find_instant_metric(
                            [case], limit.quantity, "incident", frequency_hz, frequency_hz
                        )
                    )
                ]
                ratios.setdefault(standard, []).append(max(source_ratios, default=0))
        return ratios


def _select_local_checks(checks: Sequence[LimitCheck], standard: Standard) -> list[LimitCheck]:
    """Return the checks of the time-averaged local SAR and power density."""
    return [
        check
        for check in checks
        if check.limit.standard == standard and not check.limit.is_energy
        if check.limit.quantity not in (Quantity.WHOLE_BODY, Quantity.SUMMED_RATIO)
    ]


def _add_ratios(local_checks: Sequence[LimitCheck]) -> LimitCheck:
    """Return the check of the SAR's ratio to its limit plus the highest such ratio of a power density."""
    sar_check, *density_checks = local_checks
    metrics = {}
    for reference, sar_metric in sar_check.metrics.items():
        density_ratios = [check.metrics[reference].scale_value(1 / check.limit.value) for check in density_checks]
        density_ratio = max(density_ratios, key=lambda metric: metric.upper_bound)
        metrics[reference] = add_metrics([sar_metric.scale_value(1 / sar_check.limit.value), density_ratio])
    limit = Limit(sar_check.limit.standard, Quantity.SUMMED_RATIO, 1, 0, MAX_FREQUENCY_HZ, sar_check.limit.duration_s)
    return replace(sar_check, limit=limit, metrics=metrics)
