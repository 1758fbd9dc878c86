"""One excitation: a single source is driven until S and the recorded fields have converged."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from emsim.core.constants import Floats
from emsim.core.errors import ConvergenceError
from emsim.fdtd.kernels.stepper import TIME_BLOCK_STEPS, Stepper
from emsim.fdtd.model import Model
from emsim.fdtd.monitors.field_monitor import FieldMonitor
from emsim.fdtd.monitors.field_results import MIN_RESOLVED_POWER
from emsim.fdtd.monitors.mode_monitor import ModeMonitor
from emsim.fdtd.monitors.ringdown import RingdownFilter, SpectrumEstimate
from emsim.fdtd.monitors.spectra import (
    Truncation,
    choose_sampling_steps,
    compute_lifetime_s,
    compute_min_step_count,
)
from emsim.fdtd.monitors.zone_monitor import FieldDecayMonitor
from emsim.fdtd.settings import ACCURACY_SETTINGS
from emsim.fdtd.solver.port_response import ExcitationSource, PortResponse, compute_max_relative_error
from emsim.fdtd.sources.pulse import Pulse
from emsim.scene.layout import Layout

# The error test allows for a masked mode of these Q, in the ports' record alone and in the field of the whole domain.
_PORT_MASKED_Q = 100
_FIELD_MASKED_Q = {"draft": 1e5, "normal": 1e6, "fine": 1e6}

# A taper is the same linear operation in two runs, so its error cancels in their difference, whereas that of a fitted
# filter does not. A run with zones or calibration is extrapolated only if its taper is this far from convergence.
_MAX_TAPERED_LENGTH_FACTOR = 4  # times the minimum step count
_MAX_TAPERED_ERROR_FACTOR = 10  # times the convergence tolerance


def is_differential(layout: Layout) -> bool:
    """Return whether the result may be subtracted from that of another run, which differs only slightly."""
    return bool(layout.zones or layout.calibration)


class ColumnEstimate(NamedTuple):
    s: SpectrumEstimate
    error: float
    """The largest relative error of S, of the fields and of the accepted power."""
    response: PortResponse
    field_filter: RingdownFilter | None = None
    """The filter that extrapolates the fields, if they are recorded and the estimate is extrapolated."""

    @property
    def is_extrapolated(self) -> bool:
        return self.response.truncation.applied_filter is not None


class Excitation:
    """The time loop of one source. It records each receiver's voltage, and applies the termination criteria.

    It stops when the relative error is at most `tolerance`, within the least and the most steps of `step_limits`.
    """

    def __init__(
        self,
        model: Model,
        stepper: Stepper,
        voltage_weights: Floats,
        source_index: int,
        field_monitor: FieldMonitor | None,
        zone_monitor: FieldDecayMonitor | None,
        step_limits: tuple[int, int],
        tolerance: float,
    ) -> None:
        self._model, self._stepper, self._field_monitor = model, stepper, field_monitor
        self._zone_monitor, self._tolerance = zone_monitor, tolerance
        self._first_check_step, self._end_step = min(step_limits), step_limits[1]
        self._has_fixed_length = step_limits[0] == step_limits[1]
        block_steps, self._snapshot_steps = choose_sampling_steps(model.layout.frequencies_hz, model.step_s)
        self._masked_lifetimes_s = [
            compute_lifetime_s(model.layout, q) for q in (_PORT_MASKED_Q, _FIELD_MASKED_Q[model.layout.accuracy])
        ]
        self._mode_monitor = (
            ModeMonitor(model, stepper, self._snapshot_steps * model.step_s)
            if self._masked_lifetimes_s[1] > self._masked_lifetimes_s[0] and not self._has_fixed_length
            else None
        )
        self._has_monitor = bool(field_monitor or zone_monitor or self._mode_monitor)
        self._block_steps = block_steps if self._has_monitor else TIME_BLOCK_STEPS
        active_edges = np.flatnonzero(voltage_weights.any(axis=0))
        self._active_edges = stepper.to_device(active_edges)
        self._voltage_weights = stepper.to_device(voltage_weights[:, active_edges].T)
        self._pulse = Pulse(model.layout.frequencies_hz, model.step_s)
        self._voltages = np.zeros((1, len(voltage_weights)))
        self._pending_voltages: list[Floats] = []
        self._source = ExcitationSource(model, source_index, self._pulse)
        self._min_wave_gains = stepper.to_device(
            np.abs(self._source.compute_wave_gains(model.layout.frequencies_hz)).min(axis=0)
        )
        self.step_count, self._min_step_count = 0, compute_min_step_count(model.layout, model.step_s)
        self.has_stopped_early = False
        """Whether the termination criteria, and not the step limit, ended the run."""
        if field_monitor:
            field_monitor.start_run(stepper, self._source.compute_field_gains(field_monitor.frequencies_hz))

    def run_until_converged(self, report_step: Callable[[int], None]) -> ColumnEstimate:
        field_monitor, zone_monitor = self._field_monitor, self._zone_monitor
        last_check_step = field_monitor.find_last_filter_step(self._end_step) if field_monitor else self._end_step
        # A fixed-length run is compared with a tapered one, and a perturbation solve needs a recording to its end.
        may_extrapolate = (
            not self._has_fixed_length
            and not (zone_monitor and zone_monitor.recording_file)
            and last_check_step >= max(self._first_check_step, self._min_step_count)
        )
        last_check_step = last_check_step if may_extrapolate else self._end_step
        check_step = self._first_check_step
        if not self._has_monitor and check_step % self._block_steps:  # to end exactly on that step
            self._advance_block(check_step % self._block_steps)
        while True:
            if field_monitor:
                check_step += -check_step % self._snapshot_steps
            self._advance_to_step(min(check_step, last_check_step), report_step)
            is_last_check = self.step_count >= last_check_step
            estimate = self._choose_estimate(may_extrapolate, is_last_check)
            if is_last_check or self._has_converged(estimate):
                break
            check_step = self.step_count * 21 // 20 + 1
        self.has_stopped_early = not is_last_check
        return self._finish_fields(field_monitor, estimate, report_step) if field_monitor else estimate

    def _has_converged(self, estimate: ColumnEstimate) -> bool:
        zone_monitor = self._zone_monitor
        return estimate.error <= self._tolerance and (
            estimate.is_extrapolated or not zone_monitor or zone_monitor.has_decayed()
        )

    def _finish_fields(
        self, field_monitor: FieldMonitor, estimate: ColumnEstimate, report_step: Callable[[int], None]
    ) -> ColumnEstimate:
        """Take the steps of the taper or the filter, since running sums cannot be weighted retroactively."""
        if self.step_count < self._end_step:
            if estimate.field_filter:
                self._end_step = field_monitor.start_filter(estimate.field_filter, self.step_count)
            else:
                self._end_step = min(self._end_step, self._pulse.find_taper_end(self.step_count))
            self._advance_to_step(self._end_step, report_step)
            estimate = self._estimate_column(estimate.is_extrapolated, True, estimate.field_filter)
        field_monitor.finish_run(self.step_count)
        return estimate

    def _choose_estimate(self, may_extrapolate: bool, is_last_check: bool) -> ColumnEstimate:
        layout = self._model.layout
        if may_extrapolate and not is_differential(layout):
            return self._estimate_column(True, is_last_check)
        estimate = self._estimate_column(False, is_last_check)
        tolerance = ACCURACY_SETTINGS[layout.accuracy].convergence_tolerance
        is_taper_too_slow = (is_last_check and estimate.error > tolerance) or (
            estimate.error > _MAX_TAPERED_ERROR_FACTOR * tolerance
            and self.step_count > _MAX_TAPERED_LENGTH_FACTOR * self._min_step_count
        )
        if may_extrapolate and is_taper_too_slow:
            return min(estimate, self._estimate_column(True, is_last_check), key=lambda candidate: candidate.error)
        return estimate

    def _estimate_column(
        self, is_extrapolated: bool, is_last_check: bool, field_filter: RingdownFilter | None = None
    ) -> ColumnEstimate:
        """Estimate S, and also the error of the fields if S has converged or `is_last_check` is true.

        `field_filter` is the filter that the running sums have already applied, if any.
        """
        field_monitor = self._field_monitor
        response = PortResponse(self._source, self._collect_voltages())
        response = replace(response, truncation=self._choose_truncation(response.fit_filter, is_extrapolated))
        s = self._estimate_s(response, is_last_check)
        error = compute_max_relative_error(s)
        if not field_monitor or (error > self._tolerance and not is_last_check):
            return ColumnEstimate(s, error, response)
        truncation = (
            Truncation(field_filter, field_monitor.fit_filter())
            if field_filter
            else self._choose_truncation(field_monitor.fit_filter, is_extrapolated)
        )
        field_error = field_monitor.estimate_error(self.step_count, truncation)
        power_error = self._estimate_power_error(response, field_monitor.frequencies_hz)
        return ColumnEstimate(s, max(error, field_error, power_error), response, truncation.applied_filter)

    def _estimate_s(self, response: PortResponse, is_last_check: bool) -> SpectrumEstimate:
        """Return S, with an error that includes the masked modes if the run could otherwise stop."""
        frequencies_hz, (port_lifetime_s, field_lifetime_s) = (
            self._model.layout.frequencies_hz,
            self._masked_lifetimes_s,
        )
        s = response.estimate_s(frequencies_hz, port_lifetime_s)
        may_stop = is_last_check or compute_max_relative_error(s) <= self._tolerance
        if not (self._mode_monitor and may_stop) or self.step_count < self._min_step_count:
            return s
        bounds = self._mode_monitor.estimate_bounds(
            frequencies_hz, self._snapshot_gains, self._pulse.step_count // self._snapshot_steps
        )
        s = response.estimate_s(frequencies_hz, bounds.lifetimes_s.clip(port_lifetime_s))
        driven_index = -1 if self._model.layout.plane_wave else self._source.index
        errors = s.errors[:, driven_index]
        np.maximum(errors, bounds.coupling_rates * field_lifetime_s, out=errors)
        return s

    @cached_property
    def _snapshot_gains(self) -> Floats:
        return np.abs(self._source.compute_field_gains(self._model.layout.frequencies_hz)) * self._snapshot_steps

    def _choose_truncation(self, fit_filter: Callable[[], RingdownFilter], is_extrapolated: bool) -> Truncation:
        if is_extrapolated:
            return Truncation(fit_filter())
        has_ringdown = self.step_count >= self._min_step_count
        return Truncation(None, fit_filter() if has_ringdown else None, self._has_fixed_length)

    def _estimate_power_error(self, response: PortResponse, frequencies_hz: Floats) -> float:
        """Return half the relative error of the accepted power P = 1 - Σ|S|², which is Σ|S|·δS / P for an error δS.

        For a poorly matched port this is much larger than δS. The sum covers the driven port only, except for SAR,
        where the power that leaves through the other ports is also subtracted.
        """
        layout = self._model.layout
        if layout.plane_wave:
            return 0.0
        s = response.estimate_s(frequencies_hz)
        receivers = slice(None) if layout.fields and layout.fields.sar else [self._source.index]
        magnitudes, errors = np.abs(s.values[:, receivers]), s.errors[:, receivers]
        accepted_power = np.maximum(1 - np.sum(magnitudes**2, axis=1), MIN_RESOLVED_POWER)
        return float((np.sum(magnitudes * errors, axis=1) / accepted_power).max())

    def _advance_to_step(self, target_step: int, report_step: Callable[[int], None]) -> None:
        while self.step_count < target_step:
            self._advance_block(min(self._block_steps, self._end_step - self.step_count))
            report_step(self.step_count)

    def _advance_block(self, step_count: int) -> None:
        """Advance one time block, update the monitors, and raise ConvergenceError if the fields diverge."""
        traces = self._stepper.advance_time_block(self._source.compute_signals(self.step_count, step_count))
        self._pending_voltages.append(traces[:, self._active_edges] @ self._voltage_weights)
        self.step_count += step_count
        if self.step_count % self._snapshot_steps == 0:
            if self._field_monitor:
                self._field_monitor.add_snapshot(self.step_count, self._end_step)
            if self._zone_monitor:
                self._zone_monitor.add_snapshot()
            if self._mode_monitor:
                self._mode_monitor.add_snapshot()
        # A passive scene cannot return 1000 times the incident wave. The negated comparison also detects NaN.
        if not float(np.abs(self._pending_voltages[-1] * self._min_wave_gains).max()) < 1e3:
            magnitudes = np.nan_to_num(np.abs(self._stepper.copy_fields()[:3]), nan=np.inf)
            node = np.add(
                np.unravel_index(magnitudes.argmax(), magnitudes.shape)[1:], self._model.reduced_grid.origin_node
            )
            position_mm = self._model.grid.get_node_positions(np.minimum(node, self._model.grid.shape))
            position_text = ", ".join(f"{coordinate:.4g}" for coordinate in position_mm)
            remedy = "Move metal and interfaces away from the boundary there, or lower mesh.time_step_ps."
            cause = f"grew without bound by step {self.step_count}"
            raise ConvergenceError(f"the field at ({position_text}) mm", cause, remedy)

    def _collect_voltages(self) -> Floats:
        """Return the voltages (step, receiver) at mid-step, where the source and the port resistor are evaluated."""
        if self._pending_voltages:
            latest_voltages = self._stepper.to_host(np.concatenate(self._pending_voltages))
            self._voltages, self._pending_voltages = np.concatenate([self._voltages, latest_voltages]), []
        return np.asarray((self._voltages[1:] + self._voltages[:-1]) / 2)
