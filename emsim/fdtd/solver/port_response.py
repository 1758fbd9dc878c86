"""One column of S, from the voltages that the receivers recorded during an excitation."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from emsim.core.constants import Complexes, Floats
from emsim.fdtd.model import Model, Subgrid
from emsim.fdtd.monitors.ringdown import RingdownFilter, SpectrumEstimate
from emsim.fdtd.monitors.spectra import TimeRecord, Truncation
from emsim.fdtd.sources.fourier_sums import compute_fourier_sums
from emsim.fdtd.sources.plane_wave import compute_incident_field
from emsim.fdtd.sources.pulse import Pulse

_SAMPLES_PER_PERIOD = 8  # at the highest frequency; the pulse has no content above five times that frequency
_MIN_S_MAGNITUDE = 1e-5  # lower bound on the peak |S| that normalises an entry's error


@dataclass(frozen=True, eq=False)
class ExcitationSource:
    """Normalises the response to one source's pulse to an incident wave of 1 W, or of 1 W/m² for a plane wave.

    A source of peak voltage V_s behind its reference resistance R_s (ohms) launches the power wave a = V_s / √(8·R_s),
    in √W. The total wave at a receiver of resistance R_r and peak voltage V_r is V_r / √(2·R_r), so

        S = V_r / (a·√(2·R_r)) - δ

    where δ is 1 at the driven port and 0 elsewhere.
    """

    model: Model
    index: int
    pulse: Pulse

    def compute_signals(self, start_step: int, step_count: int) -> Floats:
        """Return the source voltage in each step, followed by that in each substep of each subgrid: (step, column)."""
        columns = [self.pulse.compute_voltages(start_step, start_step + step_count)[:, None]]
        for subgrid in self.model.subgrids:
            count, pulse = subgrid.substep_count, Pulse(self.model.layout.frequencies_hz, subgrid.model.step_s)
            start = start_step * count - (self.pulse.step_count * count - pulse.step_count) // 2  # aligns the centres
            columns.append(pulse.compute_voltages(start, start + step_count * count).reshape(step_count, count))
        return np.hstack(columns)

    def _compute_incident_amplitudes(self, frequencies_hz: Floats) -> Complexes:
        """Return the incident amplitude a for a unit source signal, in √W, or in √W/m for a plane wave."""
        layout = self.model.layout
        if layout.plane_wave:
            return compute_incident_field(
                layout.plane_wave, layout.materials[layout.background], self.model.grid, frequencies_hz
            )[1]
        return np.full(len(frequencies_hz), (8 * self.model.ports[self.index].impedance_ohm) ** -0.5, complex)

    def compute_field_gains(self, frequencies_hz: Floats) -> Complexes:
        """Return the factors that convert a field's Fourier sum over all steps to its normalised phasor."""
        return np.asarray(
            1 / (self.pulse.compute_spectrum(frequencies_hz) * self._compute_incident_amplitudes(frequencies_hz))
        )

    def compute_wave_gains(self, frequencies_hz: Floats) -> Complexes:
        """Return the factors (frequency, receiver) that convert V_r / V_s to S + δ."""
        model = self.model
        impedances_ohm = np.array([receiver.impedance_ohm for receiver in model.receivers])
        gains = 1 / (self._compute_incident_amplitudes(frequencies_hz)[:, None] * np.sqrt(2 * impedances_ohm))
        for subgrid in model.subgrids:
            is_inside = [len(receiver.edges) > 0 for receiver in subgrid.model.receivers]
            gains[:, is_inside] *= _compute_substep_gains(subgrid, frequencies_hz)[:, None]
        if model.layout.plane_wave:
            background = model.layout.materials[model.layout.background]
            gains[:, -1] = (
                1 / compute_incident_field(model.layout.plane_wave, background, model.grid, frequencies_hz)[0]
            )
        return np.asarray(gains)

    def get_incident_waves(self) -> Floats:
        """Return δ for each receiver. It is 0 at all receivers for a plane wave."""
        return np.asarray(
            (np.arange(len(self.model.receivers)) == self.index) * float(not self.model.layout.plane_wave)
        )


def _compute_substep_gains(subgrid: Subgrid, frequencies_hz: Floats) -> Complexes:
    """Return the factors that convert a voltage that is recorded in a subgrid to the one across the port's resistor.

    The resistor has the mean of two successive substeps, which is cos(θ/2) times the phasor for the angle θ = ωδt of
    a substep. The record has the mean of the m substeps of a coarse step, Σ exp(-jkθ) / m for 0 ≤ k < m, and then
    that of two successive coarse steps, cos(mθ/2).
    """
    angles, count = 2 * np.pi * frequencies_hz * subgrid.model.step_s, subgrid.substep_count
    mean_gains = np.exp(-1j * np.outer(angles, np.arange(count))).mean(axis=1)
    return np.asarray(np.cos(angles / 2) / (mean_gains * np.cos(count * angles / 2)))


@dataclass(frozen=True, eq=False)
class PortResponse:
    """The receiver voltages (step, receiver) of an excitation, in the middle of each step and on the host."""

    source: ExcitationSource
    voltages: Floats
    truncation: Truncation = field(default_factory=Truncation)

    def fit_filter(self) -> RingdownFilter:
        """Fit a ring-down filter to all the receivers, each relative to its peak."""
        samples = self._record.samples
        peaks = np.abs(samples).max(axis=0).clip(1e-300)
        return RingdownFilter.fit_record(samples / peaks, self.source.pulse.step_count // self._stride)

    def estimate_s(self, frequencies_hz: Floats, min_lifetime_s: Floats | float = 0.0) -> SpectrumEstimate:
        """Return the source's column of S and its error, if a mode that the record masks decays in `min_lifetime_s`."""
        source, record = self.source, self._record
        source_samples = self._decimate_record(
            source.pulse.compute_voltages(0, source.pulse.step_count + self._stride)[:, None]
        )
        source_spectrum = compute_fourier_sums(source_samples, 2 * np.pi * record.interval_s * frequencies_hz)
        waves = record.estimate_spectrum(frequencies_hz, self.truncation, min_lifetime_s).scale_values(
            source.compute_wave_gains(frequencies_hz) / source_spectrum
        )
        return waves._replace(values=waves.values - source.get_incident_waves())

    def compute_s(self, frequencies_hz: Floats) -> Complexes:
        """Return the source's column of S, as (frequency, receiver)."""
        return self.estimate_s(frequencies_hz).values

    @property
    def _stride(self) -> int:
        return max(1, int(self.source.pulse.min_period_steps / _SAMPLES_PER_PERIOD))

    @cached_property
    def _record(self) -> TimeRecord:
        samples, stride = self._decimate_record(self.voltages), self._stride
        windows = self.source.pulse.compute_windows(
            np.arange(len(samples)) * stride + (stride - 1) / 2, len(self.voltages)
        )
        return TimeRecord(samples, stride * self.source.model.step_s, windows, pooled_axis=0)

    def _decimate_record(self, record: Floats) -> Floats:
        """Return the sum over each complete stride. Unlike subsampling, this does not alias rounding noise."""
        sample_count = len(record) // self._stride
        strides = record[: sample_count * self._stride].reshape(sample_count, self._stride, record.shape[1])
        return np.asarray(strides.sum(axis=1))


def compute_max_relative_error(estimate: SpectrumEstimate) -> float:
    """Return the largest ratio of an error to the in-band peak of its entry of S.

    A nearly open or shorted source excites the whole scene weakly, in proportion to |1 - S²| at its port. The lower
    bound on the peak falls by that factor, so that the transmission between short current elements converges too.
    """
    mismatch_factor = min(float(np.abs(1 - estimate.values**2).max(axis=0).min()), 1.0)
    min_peak = _MIN_S_MAGNITUDE * max(mismatch_factor, float(np.finfo(np.float32).eps))
    return float((estimate.errors / np.abs(estimate.values).max(axis=0).clip(min_peak)).max())
