"""The FDTD runs of a body that an incident field illuminates through a Huygens surface."""

from dataclasses import dataclass

import numpy as np

from emsim.acceleration.bare_body import iterate_snapshots
from emsim.acceleration.edge_sources import EdgeDriver
from emsim.acceleration.equivalent_sources.body_mesh import HuygensSurface
from emsim.acceleration.equivalent_sources.delay_fit import fit_shortest_delays
from emsim.acceleration.equivalent_sources.dipoles import MU_0
from emsim.acceleration.equivalent_sources.interpolation import ClusterInterpolator
from emsim.acceleration.equivalent_sources.stiffness import compute_edge_volumes_m3
from emsim.core.constants import Array, Complexes, Floats
from emsim.fdtd.model import Model
from emsim.fdtd.monitors.spectra import TimeRecord, Truncation, choose_sampling_steps
from emsim.fdtd.sources.pulse import Pulse
from emsim.scene.solution import ProgressCallback

_SOURCE_TOLERANCE = 1e-3
_MONITORED_EDGE_COUNT = 512
_CONVERGED_FRACTION = 0.9  # of the monitored edges; the others lie in field nulls
_FILTER_ORDER = 2
_BATCH_SIZE = 16  # the taps or snapshots that are held on all edges of the surface at once
_MAX_PERIODS = 400  # at mid-band, after which a run ends unconverged


@dataclass(frozen=True, eq=False)
class BodyResponse:
    moments: Complexes
    """Current elements in A·m at the interpolator's samples, which radiate the scattered field: (frequency, sample)."""
    step_count: int
    error: float
    """The estimated relative error of truncating the run."""


class BodyRunner:
    """Owns the stepper of one body, and runs any number of illuminations on it."""

    def __init__(
        self,
        model: Model,
        surface: HuygensSurface,
        interpolator: ClusterInterpolator,
        frequencies_hz: Floats,
        threads: int,
    ) -> None:
        self.model, self._surface, self._interpolator = model, surface, interpolator
        self._frequencies_hz, self._pulse = frequencies_hz, Pulse(frequencies_hz, model.step_s)
        self._block_steps, self._snapshot_steps = choose_sampling_steps(frequencies_hz, model.step_s)
        self._filter_pole = np.exp(-2 * np.pi * frequencies_hz[0] * self._snapshot_steps * model.step_s)
        self._volumes_m3 = compute_edge_volumes_m3(model.grid, surface.edges).astype(np.float32)
        self._monitored_edges = np.random.default_rng(0).permutation(len(surface.edges))[:_MONITORED_EDGE_COUNT]
        self.driver = EdgeDriver(model, surface.edges, threads)

    def illuminate_body(
        self,
        incident_fields: Complexes,
        first_arrival_s: float,
        min_step_count: int,
        tolerance: float,
        progress: ProgressCallback,
    ) -> BodyResponse:
        """Return the response to `incident_fields` (frequency, sample), in V/m.

        The incident field is a sum of delayed pulses, which has the given phasors up to the factor g = jω̃ P(f). P is
        the pulse's spectrum, and ω̃ = 2 sin(ωΔt/2) / Δt is the leapfrog scheme's angular frequency. The run takes at
        least `min_step_count` steps, and continues until the relative error is within `tolerance`.
        """
        surface, pulse, step_s, snapshot_steps = self._surface, self._pulse, self.model.step_s, self._snapshot_steps
        sample_stride = incident_fields.shape[1] // _MONITORED_EDGE_COUNT + 1
        fit = fit_shortest_delays(
            self._frequencies_hz,
            incident_fields[:, ::sample_stride],
            snapshot_steps * step_s,
            first_arrival_s,
            _SOURCE_TOLERANCE,
        )
        # The amplitude is normalised, so that the fields stay well within the range of float32.
        amplitude = float(np.abs(incident_fields).max()) or 1.0
        sample_taps = fit.compute_taps(incident_fields / amplitude)
        current_taps = np.empty((len(sample_taps), len(surface.edges)), np.float32)
        field_taps = np.empty((len(sample_taps), sample_taps.shape[1] + len(self._monitored_edges)), np.float32)
        for start in range(0, len(sample_taps), _BATCH_SIZE):
            taps = slice(start, start + _BATCH_SIZE)
            fields = self._interpolator.interpolate_values(sample_taps[taps].T)
            current_taps[taps] = (surface.commutator @ fields).T * (np.float32(step_s / MU_0) / self._volumes_m3)
            field_taps[taps] = self._reduce_fields(fields * surface.is_total_field[:, None])
        samples, error = self._run_taps(current_taps, field_taps, min_step_count, tolerance, progress)
        del current_taps, field_taps

        step_count, omega = (len(samples) - 1) * snapshot_steps, 2 * np.pi * self._frequencies_hz
        times_s = fit.delays_s[0] + snapshot_steps * step_s * np.arange(len(samples))
        weights = np.exp(-1j * np.outer(omega, times_s)) * self._compute_windows(len(samples), len(fit.delays_s))[:, 0]
        weights = weights @ self._filter_record(np.eye(len(samples)))
        delays = np.exp(-1j * omega * snapshot_steps * step_s)
        weights /= (((1 - delays) / (1 - self._filter_pole * delays)) ** _FILTER_ORDER)[:, None]
        real, imaginary = (part.astype(np.float32) @ samples for part in (weights.real, weights.imag))
        source_spectrum = 2j * np.sin(omega * step_s / 2) * pulse.compute_spectrum(self._frequencies_hz)
        gains = amplitude * snapshot_steps / (source_spectrum * -1j * omega * MU_0)
        moments = (real + 1j * imaginary) * gains[:, None].astype(np.complex64)
        return BodyResponse(moments, step_count, max(error, fit.residual))

    def _reduce_fields(self, fields: Floats) -> Floats:
        """Return, for each column of `fields` (edge, column), a row of its sources at the interpolator's samples.

        Each row ends with the field on the monitored edges.
        """
        sources = self._interpolator.anterpolate_values(self._surface.commutator.T @ fields)
        return np.concatenate([sources, fields[self._monitored_edges]]).T

    def _filter_record(self, samples: Floats) -> Floats:
        """Apply the high-pass filter ((1 - 1/z) / (1 - p/z))ⁿ along the first axis, with its corner at the band's edge.

        The sources obey Maxwell's equations only in the band, and leave a charge that decays slowly. It would otherwise
        leak through the taper into the spectrum.
        """
        for _ in range(_FILTER_ORDER):
            samples = np.diff(samples, axis=0, prepend=0)
            for row in range(1, len(samples)):
                samples[row] += self._filter_pole * samples[row - 1]
        return samples

    def _compute_pulses(self, steps: Array, tap_count: int) -> Floats:
        """Return each tap's pulse at the middle of each of `steps`, as (step, tap)."""
        offsets = np.subtract.outer(steps, self._snapshot_steps * np.arange(tap_count))
        voltages = np.append(self._pulse.compute_voltages(0, self._pulse.step_count), 0).astype(np.float32)
        return np.asarray(voltages[offsets.clip(-1, self._pulse.step_count)])

    def _compute_windows(self, snapshot_count: int, tap_count: int) -> Floats:
        """Return the tapers of a record, whose ring-down starts at the end of the middle tap's pulse."""
        steps = self._snapshot_steps * (np.arange(snapshot_count) - tap_count // 2)
        return self._pulse.compute_windows(steps, int(steps[-1]))

    def _run_taps(
        self,
        current_taps: Floats,
        field_taps: Floats,
        min_step_count: int,
        tolerance: float,
        progress: ProgressCallback,
    ) -> tuple[Floats, float]:
        """Return the sources of the scattered field (snapshot, sample) from time 0, and their relative error.

        `field_taps` are the rows of `_reduce_fields` for the incident field, which the total-field edges include.
        """
        stepper, (tap_count, edge_count) = self.driver.stepper, current_taps.shape
        source_step_count = self._pulse.step_count + tap_count * self._snapshot_steps
        check_step = first_check_step = max(min_step_count, source_step_count)
        max_step_count = check_step + _MAX_PERIODS / (self._frequencies_hz[[0, -1]].mean() * self.model.step_s)
        current_taps = stepper.to_device(current_taps)
        rows, pending_fields, monitored_count = [np.zeros_like(field_taps[:1])], [], len(self._monitored_edges)
        silence = stepper.allocate_zeros((self._block_steps, edge_count))

        def advance_steps(start_step: int, stop_step: int) -> Array:
            pulses = self._compute_pulses(np.arange(start_step, stop_step), tap_count)
            active_taps = np.flatnonzero(pulses.any(axis=0))
            taps = slice(active_taps[0], active_taps[-1] + 1) if len(active_taps) else slice(0)
            signals = stepper.to_device(pulses[:, taps]) @ current_taps[taps] if len(active_taps) else silence
            return self.driver.advance_time_block(signals)

        self.driver.reset_state()
        for step_count, fields in iterate_snapshots(self.model, advance_steps):
            pending_fields.append(stepper.to_host(fields).copy())
            if len(pending_fields) == _BATCH_SIZE or step_count >= check_step:
                # The incident field is the difference of the source's signals half a step later and earlier.
                steps = step_count + self._snapshot_steps * np.arange(1 - len(pending_fields), 1)
                slopes = self._compute_pulses(steps, tap_count) - self._compute_pulses(steps - 1, tap_count)
                rows.append(self._reduce_fields(np.stack(pending_fields, axis=1)) - slopes @ field_taps)
                pending_fields.clear()
            progress(1 - 0.25 ** (step_count / first_check_step))
            if step_count >= check_step:
                samples = np.concatenate([batch[:, -monitored_count:] for batch in rows])
                error = self._estimate_error(samples, self._compute_windows(len(samples), tap_count))
                if not error > tolerance or step_count >= max_step_count:
                    break
                check_step = step_count * 21 // 20
        return np.concatenate([batch[:, :-monitored_count] for batch in rows]), error

    def _estimate_error(self, samples: Floats, windows: Floats) -> float:
        """Return a quantile over the edges of the truncation error, relative to the edge's peak in the band."""
        frequencies_hz = self._frequencies_hz
        record = TimeRecord(
            self._filter_record(samples), self._snapshot_steps * self.model.step_s, windows, pooled_axis=0
        )
        spectrum = record.estimate_spectrum(frequencies_hz, Truncation(), 0)
        gains = 1 / np.abs(frequencies_hz * self._pulse.compute_spectrum(frequencies_hz))[:, None]
        peaks = np.abs(spectrum.values * gains).max(axis=0).clip(1e-300)
        return float(np.quantile((spectrum.errors * gains).max(axis=0) / peaks, _CONVERGED_FRACTION))
