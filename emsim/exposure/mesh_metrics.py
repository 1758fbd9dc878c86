"""The exposure metrics of one view on one mesh, for each excitation case, at the frequencies where they can peak."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product

import numpy as np

from emsim.core.constants import Complexes, Floats
from emsim.exposure.band_search import find_quadrature_nodes, find_resonances, predict_peak
from emsim.exposure.peaks import Peak
from emsim.exposure.standards.budget import Budget, Term
from emsim.exposure.standards.limits import RANGE_EDGES_HZ, Quantity
from emsim.exposure.standards.verdict import POWER_REFERENCES, ExposureMetric, PowerReference
from emsim.exposure.tissue_fields import TissueFields
from emsim.fdtd.monitors.field_results import MIN_RESOLVED_POWER

WORST_CASE = "the worst phases and amplitudes"
EDGE_REASON = "the peak lies at the edge of a truncated phantom"
_MAX_IMBALANCE = 0.05
_SIGNIFICANT_FRACTION = 0.5  # the validity checks cover every frequency whose peak is this fraction of the maximum
_MAX_RESIDUAL = 0.03  # of an interpolated field's amplitude
_MAX_PEAK_RATIO = 1.005  # the search ends when no predicted peak exceeds the largest value by more
_MAX_REFINEMENT_COUNT = 40


@dataclass(frozen=True, eq=False)
class _FrequencySample:
    """The peaks of one case at one frequency, for 1 W of a reference power."""

    peaks: dict[Quantity, Peak]
    imbalance: float
    is_power_resolved: bool


@dataclass(eq=False)
class ExposureMetrics:
    """The peaks of every quantity on one mesh, by case, power reference and frequency."""

    is_converged: bool
    amplitude_error: float
    """The relative error of the field due to the finite length of the run."""
    is_search_complete: bool = True
    residuals: dict[float, float] = field(default_factory=dict)
    """The relative residual of the field's interpolation, by evaluated frequency in Hz."""
    samples: dict[tuple[str, PowerReference], dict[float, _FrequencySample]] = field(default_factory=dict)

    @staticmethod
    def evaluate_cases(
        tissue_fields: TissueFields, cases: dict[str, Complexes], assessed_cases: Sequence[str]
    ) -> "ExposureMetrics":
        """Evaluate `cases` at the recorded frequencies and, if the fields cover the band, at the peaks between them.

        A case is a matrix (source, column) of amplitudes. With several columns, their worst combination is used.
        """
        metrics = ExposureMetrics(tissue_fields.is_converged, float(tissue_fields.run.quality["convergence"]))
        metrics.samples = {key: {} for key in product(cases, POWER_REFERENCES)}
        for frequency_hz in tissue_fields.frequencies_hz.tolist():
            metrics._evaluate_frequency(tissue_fields, cases, frequency_hz)
        if tissue_fields.covers_band and tissue_fields.is_converged:
            for limit_range in _split_band(tissue_fields.frequencies_hz):
                for band_hz, powers in tissue_fields.iterate_sketch_powers(*limit_range):
                    for frequency_hz in find_resonances(band_hz, powers, metrics.frequencies_hz):
                        metrics._evaluate_frequency(tissue_fields, cases, frequency_hz)
                metrics._refine_peaks(tissue_fields, cases, assessed_cases, *limit_range)
        return metrics

    def evaluate_sweep(self, tissue_fields: TissueFields, cases: dict[str, Complexes], sweep_hz: Floats) -> None:
        """Evaluate each of `sweep_hz`, or fewer frequencies between which the exposure is linear."""
        nodes_hz = self.frequencies_hz
        for limit_range in _split_band(tissue_fields.frequencies_hz):
            for band_hz, powers in tissue_fields.iterate_sketch_powers(*limit_range):
                nodes_hz = np.union1d(nodes_hz, find_quadrature_nodes(band_hz, powers, nodes_hz))
        for frequency_hz in np.setdiff1d(min(sweep_hz, nodes_hz, key=len), self.frequencies_hz).tolist():
            self._evaluate_frequency(tissue_fields, cases, frequency_hz)

    @property
    def frequencies_hz(self) -> Floats:
        return np.array(sorted(self.residuals))

    def list_unresolved_hz(self) -> list[float]:
        """Return the frequencies at which the field must be recorded because its residual is too large, worst first."""
        ranked_hz = sorted(self.residuals, key=self.residuals.__getitem__, reverse=True)
        return [frequency_hz for frequency_hz in ranked_hz if self.residuals[frequency_hz] > _MAX_RESIDUAL]

    def _evaluate_frequency(
        self, tissue_fields: TissueFields, cases: dict[str, Complexes], frequency_hz: float
    ) -> None:
        snapshot = tissue_fields.compute_snapshot(frequency_hz)
        acceptance = tissue_fields.compute_acceptance(frequency_hz)
        self.residuals[frequency_hz] = snapshot.residual
        for case, mixing_matrix in cases.items():
            incident_peaks = tissue_fields.find_peaks(snapshot, mixing_matrix)
            accepted_fractions, eigenvectors = np.linalg.eigh(mixing_matrix.conj().T @ acceptance @ mixing_matrix)
            scales = np.maximum(accepted_fractions, MIN_RESOLVED_POWER) ** -0.5
            if len(scales) > 1:
                accepted_peaks = tissue_fields.find_peaks(snapshot, mixing_matrix @ eigenvectors * scales)
            else:
                accepted_peaks = {quantity: _scale_peak(peak, scales[0]) for quantity, peak in incident_peaks.items()}
            for reference, peaks in zip(POWER_REFERENCES, (incident_peaks, accepted_peaks), strict=True):
                whole_body_peak = _add_outgoing_power(tissue_fields, frequency_hz, acceptance, peaks[Quantity.ABSORBED])
                self.samples[case, reference][frequency_hz] = _FrequencySample(
                    peaks | {Quantity.WHOLE_BODY: whole_body_peak},
                    tissue_fields.compute_imbalance(frequency_hz, peaks[Quantity.SAR_10G].amplitudes),
                    reference == "incident" or accepted_fractions[0] >= MIN_RESOLVED_POWER,
                )

    def get_peaks(self, case: str, reference: PowerReference, frequency_hz: float) -> dict[Quantity, Peak]:
        """Return the peaks at one of `frequencies_hz`."""
        return self.samples[case, reference][frequency_hz].peaks

    def select_peaks(
        self, case: str, quantity: Quantity, reference: PowerReference, low_hz: float, high_hz: float
    ) -> dict[float, Peak]:
        """Return the peaks from `low_hz` to `high_hz`, by ascending frequency."""
        samples = self.samples[case, reference]
        in_range_hz = (hz for hz in sorted(samples) if low_hz <= hz <= high_hz)
        return {hz: samples[hz].peaks[quantity] for hz in in_range_hz if quantity in samples[hz].peaks}

    def _refine_peaks(
        self,
        tissue_fields: TissueFields,
        cases: dict[str, Complexes],
        assessed_cases: Sequence[str],
        low_hz: float,
        high_hz: float,
    ) -> None:
        """Evaluate the highest predicted peak of `assessed_cases`, until none exceeds _MAX_PEAK_RATIO."""

        def predict_peaks() -> Iterator[tuple[float, float]]:
            for quantity, reference in product(Quantity, POWER_REFERENCES):
                series = [self.select_peaks(case, quantity, reference, low_hz, high_hz) for case in assessed_cases]
                if series[0]:
                    values = np.array([[peak.upper_value for peak in peaks.values()] for peaks in series], float)
                    yield predict_peak(np.array(list(series[0])), values.max(axis=0))

        for _ in range(_MAX_REFINEMENT_COUNT):
            frequency_hz, ratio = max(predict_peaks(), key=lambda peak: peak[1])
            if ratio <= _MAX_PEAK_RATIO:
                return
            self._evaluate_frequency(tissue_fields, cases, frequency_hz)
        self.is_search_complete = False

    def list_convergence_failures(self) -> list[str]:
        """Return the reasons for an inconclusive verdict that apply to every quantity."""
        reasons = {
            "the run did not converge": not self.is_converged,
            "the search of the band did not converge": self.list_unresolved_hz() or not self.is_search_complete,
        }
        return [reason for reason, applies in reasons.items() if applies]

    def find_max_metric(
        self, case: str, quantity: Quantity, reference: PowerReference, low_hz: float, high_hz: float
    ) -> ExposureMetric | None:
        """Return the maximum of `quantity` from `low_hz` to `high_hz`.

        Its budget has only the terms that this run gives. An error of the field's amplitude counts twice in a power.
        """
        if not (peaks := self.select_peaks(case, quantity, reference, low_hz, high_hz)):
            return None
        frequency_hz, peak = max(peaks.items(), key=lambda item: item[1].value)
        relative_excess = (
            max(candidate.upper_value for candidate in peaks.values()) / peak.value - 1 if peak.value else 0
        )
        significant_hz = [
            hz for hz, candidate in peaks.items() if candidate.value >= _SIGNIFICANT_FRACTION * peak.value
        ]
        samples = [self.samples[case, reference][hz] for hz in significant_hz]
        imbalance = max(sample.imbalance for sample in samples)
        reasons = {
            f"the power balance is off by {imbalance:.0%}": not imbalance <= _MAX_IMBALANCE,
            f"the ports accept under {MIN_RESOLVED_POWER:.2%} of the incident power": not all(
                sample.is_power_resolved for sample in samples
            ),
            EDGE_REASON: peak.is_at_edge,
        }
        bounds = {
            Term.RUN_LENGTH: 2 * self.amplitude_error,
            Term.POWER_BALANCE: imbalance,
            Term.INTERPOLATION: 2 * self.residuals[frequency_hz],
        }
        return ExposureMetric(
            peak.value, Budget(bounds, relative_excess), frequency_hz,
            tuple(peak.position_mm.tolist()), peak.side_mm, case, tuple(peak.amplitudes.tolist()),
            (*self.list_convergence_failures(), *(reason for reason, applies in reasons.items() if applies)),
        )  # fmt: skip


def _split_band(frequencies_hz: Floats) -> Iterator[tuple[float, float]]:
    """Return the ranges of the band of the ascending `frequencies_hz` within which the same limits apply."""
    low_hz, high_hz = frequencies_hz[[0, -1]].tolist()
    return pairwise([low_hz, *(hz for hz in RANGE_EDGES_HZ if low_hz < hz < high_hz), high_hz])


def _scale_peak(peak: Peak, amplitude_factor: float) -> Peak:
    return replace(peak, value=float(peak.value * amplitude_factor**2), amplitudes=peak.amplitudes * amplitude_factor)


def _add_outgoing_power(
    tissue_fields: TissueFields, frequency_hz: float, acceptance: Complexes, absorbed_peak: Peak
) -> Peak:
    """Return the power in W that a whole body could absorb.

    If the tissue continues through the boundary, the power that leaves the domain is added to `absorbed_peak`.
    """
    if tissue_fields.model.layout.plane_wave:  # the wave would also illuminate the part of the body outside the model
        return replace(
            absorbed_peak,
            is_at_edge=bool(tissue_fields.mesh.is_open_side.any() or tissue_fields.mesh.surface.is_cut.any()),
        )
    if not tissue_fields.mesh.is_open_side.any():
        return absorbed_peak
    outgoing_w = tissue_fields.estimate_outgoing_fractions(frequency_hz) * acceptance.diagonal().real.clip(
        MIN_RESOLVED_POWER
    )
    return replace(
        absorbed_peak, value=absorbed_peak.value + float(np.abs(absorbed_peak.amplitudes) @ np.sqrt(outgoing_w)) ** 2
    )
