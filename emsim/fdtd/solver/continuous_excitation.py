"""An excitation whose result is a continuous function of the materials, as a finite difference or an optimiser needs.

A run that stops at the first check that passes makes S jump, by its truncation error, where a change of the materials
moves that check. Here the record has the weight w = cos²(πp/2), and the run ends when p reaches 1. Between two checks,

    dp/dn = g / T      g = clip(log(_GATE_RATIO·tolerance / error) / log(_GATE_RATIO), 0, 1)

where n is the step, T is the length of a taper, and `error` is the estimate at the last check. The checks fall on fixed
steps and the estimate is continuous, so w is continuous too.
"""

from typing import NamedTuple

import numpy as np

from emsim.core.constants import Complexes, Floats, Integers
from emsim.core.errors import ConvergenceError
from emsim.fdtd.kernels.stepper import Stepper
from emsim.fdtd.model import Model
from emsim.fdtd.monitors.spectra import TimeRecord, Truncation, choose_sampling_steps
from emsim.fdtd.solver.excitation import Excitation
from emsim.fdtd.solver.port_response import PortResponse, compute_max_relative_error
from emsim.fdtd.sources.fourier_sums import compute_fourier_sums

_GATE_RATIO = 3
_TAPER_FRACTION = 0.2  # of the steps since the end of the pulse
_CHECK_FRACTION = 0.05  # of the steps so far, between two checks
_MAX_SKETCH_SIZE = 300
_FIELD_FLOOR = 0.03  # of the rms field; a weaker sample's error is taken relative to this
_MAX_FINAL_ERROR = 1e-2  # of a run that reaches its step limit


class ColumnSpectra(NamedTuple):
    s: Complexes
    """(frequency, receiver)"""
    field_sums: Floats
    """The Fourier sums of E, as (frequency, real or imaginary, sample). It is empty unless the fields are recorded."""
    field_gains: Complexes
    """At each frequency, the factor from those sums to peak phasors in V/m for an incident wave of 1 W."""


class ContinuousExcitation(Excitation):
    """Runs until S and the fields at `field_indices` have converged at all of the layout's frequencies.

    `step_limits` has the first step at which the taper may start, and the step by which it must end.
    """

    def __init__(
        self,
        model: Model,
        stepper: Stepper,
        voltage_weights: Floats,
        source_index: int,
        field_indices: Integers,
        step_limits: tuple[int, int],
        tolerance: float,
    ) -> None:
        super().__init__(model, stepper, voltage_weights, source_index, None, None, (step_limits[1],) * 2, tolerance)
        self._block_steps = choose_sampling_steps(model.layout.frequencies_hz, model.step_s)[0]
        self._field_indices, self._first_check_step = field_indices, step_limits[0]
        sketch_size = min(len(field_indices), _MAX_SKETCH_SIZE)
        self._read_sketch = stepper.create_field_reader(np.random.default_rng(0).choice(field_indices, sketch_size))
        self._sketch = [np.zeros(sketch_size)]

    def compute_spectra(self, frequencies_hz: Floats, records_fields: bool) -> ColumnSpectra:
        """Run the excitation, and return its results at `frequencies_hz`, which do not affect its length."""
        stepper, interval = self._stepper, self._snapshot_steps
        radians_per_step = 2 * np.pi * frequencies_hz * self._model.step_s
        sums = stepper.create_running_sums(self._field_indices, 2 * len(frequencies_hz)) if records_fields else None
        pulse_steps = min(self._pulse.step_count, self._end_step // 2)
        last_check_step = pulse_steps + (self._end_step - pulse_steps) / (1 + _TAPER_FRACTION) - 2 * interval
        phases, rate, check_step = [0.0], 0.0, min(self._first_check_step, last_check_step)
        while phases[-1] < 1 and self.step_count < self._end_step:
            self._advance_to_step(min(self.step_count + interval, self._end_step), lambda _: None)
            phases.append(phases[-1] + rate * interval)
            self._sketch.append(np.array(stepper.to_host(self._read_sketch()), float))
            if sums:
                sums.add_snapshot(
                    (_compute_taper(phases[-1]) * np.exp(-1j * radians_per_step * self.step_count)).view(float)
                )
            if self.step_count >= check_step:
                is_last_check = self.step_count >= last_check_step
                rate = self._compute_gate(is_last_check) / max(_TAPER_FRACTION * (self.step_count - pulse_steps), 1)
                check_step = np.inf if is_last_check else min(self.step_count * (1 + _CHECK_FRACTION), last_check_step)
        voltages, source = self._collect_voltages(), self._source
        weights = _compute_taper(np.interp((np.arange(len(voltages)) + 0.5) / interval, np.arange(len(phases)), phases))
        spectra = compute_fourier_sums(voltages * weights[:, None], radians_per_step)
        spectra = spectra * (np.exp(-0.5j * radians_per_step) / self._pulse.compute_spectrum(frequencies_hz))[:, None]
        return ColumnSpectra(
            spectra * source.compute_wave_gains(frequencies_hz) - source.get_incident_waves(),
            sums.compute_totals().reshape(len(frequencies_hz), 2, -1) if sums else np.empty(0),
            source.compute_field_gains(frequencies_hz) * interval,
        )

    def _compute_gate(self, is_last_check: bool) -> float:
        if self._model.layout.mesh.steps:
            return 1.0
        frequencies_hz = self._model.layout.frequencies_hz
        s = PortResponse(self._source, self._collect_voltages()).estimate_s(frequencies_hz)
        steps = np.arange(len(self._sketch)) * self._snapshot_steps
        windows = self._pulse.compute_windows(steps, self.step_count)
        record = TimeRecord(np.array(self._sketch), self._snapshot_steps * self._model.step_s, windows, pooled_axis=1)
        fields = record.estimate_spectrum(frequencies_hz, Truncation(), 0.0)
        powers = np.abs(fields.values) ** 2
        powers = powers + _FIELD_FLOOR**2 * powers.mean(axis=1, keepdims=True) + np.finfo(float).tiny
        error = max(compute_max_relative_error(s), float(np.sqrt((fields.errors**2 / powers).mean(axis=1).max())))
        if self.step_count < self._first_check_step:  # the pulse or its echoes are cut off
            error = max(error, 1.0)
        if is_last_check and error > _MAX_FINAL_ERROR:
            cause = f"still has a relative error of {error:.2g} after {self.step_count} time steps"
            raise ConvergenceError(f"port {self._source.index + 1}", cause, "Add loss, or raise mesh.max_steps.")
        gate = np.log(_GATE_RATIO * self._tolerance / max(error, self._tolerance)) / np.log(_GATE_RATIO)
        return 1.0 if is_last_check else max(float(gate), 0.0)


def _compute_taper(phases: Floats | float) -> Floats:
    return np.asarray(np.cos(np.pi / 2 * np.minimum(phases, 1)) ** 2)
