"""Frequency-domain fields at selected mesh positions, accumulated between the kernel's time blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from emsim.core.compilation import compile_kernel
from emsim.core.constants import ETA_0, LIGHT_SPEED, Array, Complexes, Floats, Integers, Mask
from emsim.fdtd.grid import UNIT_STEPS
from emsim.fdtd.kernels.stepper import Stepper, compact_indices
from emsim.fdtd.model import Model
from emsim.fdtd.monitors.field_sketch import Sketch
from emsim.fdtd.monitors.ringdown import TAP_FRACTION, RingdownFilter
from emsim.fdtd.monitors.spectra import Truncation, choose_sampling_steps, compute_lifetime_s
from emsim.fdtd.sources.pulse import Pulse

_EMPTY_SUMS = np.empty((0, 2, 0), np.float32)
# The error test assumes this Q for a masked mode. At the tolerance of draft accuracy, a mode of Q = 3000 then adds at
# most half to the field. A sketch sees a mode directly, so this can be lower than the value for a port.
_MASKED_MODE_Q = 30


@dataclass(frozen=True, eq=False)
class MonitoredRegion:
    """A set of field samples that is registered with a FieldMonitor."""

    field_indices: Integers
    read_phasors: Callable[[int], Complexes]
    """Returns the peak phasors of E or η0·H, in V/m, at a frequency index."""


class FieldMonitor:
    """A running discrete Fourier transform of the fields, and the sketches that estimate its convergence.

        F(f) = g(f)·m·Σ w(n)·F(n)·exp(-j2πf·n·Δt)

    The sum is over every m-th step n, where m is the snapshot interval. F(n) is E or η0·H in V/m, Δt is the time
    step in seconds, and g normalises to the incident wave. The weights w are 1 until the end of the run, where they
    are either a taper or those of a ring-down filter.
    """

    def __init__(self, model: Model, frequencies_hz: Floats) -> None:
        self._model, self.frequencies_hz = model, frequencies_hz
        self._snapshot_steps = choose_sampling_steps(model.layout.frequencies_hz, model.step_s)[1]
        self.radians_per_step = -2 * np.pi * frequencies_hz * model.step_s
        self._index_arrays: list[Integers] = []
        self.sketches: list[Sketch] = []
        self._pulse = Pulse(model.layout.frequencies_hz, model.step_s)
        self.sums = _EMPTY_SUMS
        """The Fourier sums of the last run, without its gains: (frequency, real or imaginary, sample)."""
        self._min_lifetime_s = compute_lifetime_s(model.layout, _MASKED_MODE_Q)
        self._image_indices: Integers | None = None
        self._applied_filter: RingdownFilter | None = None

    def register_window(self, component: int, window: Sequence[slice], mask: Mask | None = None) -> MonitoredRegion:
        """Register a window of one field component, or its samples where `mask` is True."""
        return self._register_indices(*self.locate_window(component, window, mask), component >= 3)

    def locate_window(self, component: int, window: Sequence[slice], mask: Mask | None) -> tuple[Integers, Array]:
        """Return each sample's index into the flat fields, and its sign under the symmetry planes."""
        reduced_grid, offsets, signs = self._model.reduced_grid, [], []
        for axis, axis_slice in enumerate(window):  # the index is a sum over the axes, and the sign a product
            node_indices = np.arange(axis_slice.start, axis_slice.stop)
            is_stored = node_indices < self._model.grid.shape[axis]
            nodes = np.where(
                UNIT_STEPS[axis],
                (node_indices * is_stored)[:, None] + ~is_stored[:, None] * reduced_grid.origin_node,
                reduced_grid.origin_node,
            )
            field_indices, sample_signs = reduced_grid.get_field_indices(np.insert(nodes, 0, component, axis=1))
            offsets.append(
                field_indices
                - reduced_grid.get_field_indices(np.array([[component, *reduced_grid.origin_node]]))[0] * bool(axis)
            )
            signs.append((sample_signs * is_stored).astype(np.int8))
        field_indices, sample_signs = reduce(np.add, np.ix_(*offsets)), reduce(np.multiply, np.ix_(*signs))
        return (field_indices, sample_signs) if mask is None else (field_indices[mask], sample_signs[mask])

    def register_positions(self, positions: Integers) -> MonitoredRegion:
        """Register `positions`, which are rows of (component, i, j, k), either all of E or all of H."""
        return self._register_indices(
            *self._model.reduced_grid.get_field_indices(positions), is_magnetic=bool(positions[0, 0] >= 3)
        )

    def _register_indices(self, field_indices: Integers, signs: Array, is_magnetic: bool) -> MonitoredRegion:
        start_index, flat_signs = sum(map(len, self._index_arrays)), signs.astype(np.int8).ravel()
        self._index_arrays.append(compact_indices(field_indices))

        def read_phasors(frequency_index: int) -> Complexes:
            # H is half a step behind E.
            scale = np.complex64(
                self._gains[frequency_index] * np.exp(-0.5j * is_magnetic * self.radians_per_step[frequency_index])
            )
            sample_slice = slice(start_index, start_index + signs.size)
            sums = self.sums[frequency_index]
            real, imaginary = (
                sums[:, sample_slice]
                if self._image_indices is None
                else sums.take(self._image_indices[sample_slice], 1)
            )
            return _build_phasors(real, imaginary, flat_signs, scale).reshape(signs.shape)

        return MonitoredRegion(self._index_arrays[-1], read_phasors)

    def add_convergence_criterion(
        self, field_indices: Sequence[Integers], weights: Floats | None = None, covers_band: bool = False
    ) -> Sketch:
        """Add these fields to the termination criteria; with `covers_band`, also between the recorded frequencies.

        `weights` scale the fields to √W. By default they represent a plane wave through one square wavelength.
        """
        indices = np.concatenate(field_indices)
        if weights is None:
            weights = np.full(len(indices), LIGHT_SPEED / self.frequencies_hz.max() / np.sqrt(2 * ETA_0 * len(indices)))
        self.sketches.append(Sketch(indices, weights, covers_band))
        return self.sketches[-1]

    def start_run(self, stepper: Stepper, gains: Complexes) -> None:
        """Begin a run whose Fourier sums are to be multiplied by `gains`, which has one value for each frequency."""
        self._index_arrays, self._gains = [np.concatenate(self._index_arrays)], gains * self._snapshot_steps
        self.sums, self._applied_filter = _EMPTY_SUMS, None
        indices = self._index_arrays[0]
        if self._model.reduced_grid.planes:  # a sample and its mirror images share one sum
            indices, self._image_indices = np.unique(indices, return_inverse=True)
        self._running_sums = stepper.create_running_sums(indices, 2 * len(self.radians_per_step))
        for sketch in self.sketches:
            sketch.start_run(stepper, self._snapshot_steps * self._model.step_s)

    def add_snapshot(self, step: int, end_step: int) -> None:
        """Add the fields at `step` to the sums, whose final weights end at `end_step`."""
        if self._applied_filter:
            weights = self._filter_weights[-1 - (end_step - step) // self._snapshot_steps]
        else:
            weights = self._pulse.compute_windows(np.array([step]), end_step)[0, 0]
        self._running_sums.add_snapshot((weights * np.exp(1j * self.radians_per_step * step)).view(float))
        for sketch in self.sketches:
            sketch.add_snapshot()

    def fit_filter(self) -> RingdownFilter:
        """Fit one ring-down filter to all the sketches, each of which has the same weight."""
        records = [sketch.collect_snapshots().astype(float) for sketch in self.sketches]
        return RingdownFilter.fit_record(
            np.hstack([record / max(np.linalg.norm(record), 1e-300) for record in records]),
            self._pulse.step_count // self._snapshot_steps,
        )

    def find_last_filter_step(self, max_step_count: int) -> int:
        """Return the last step of a snapshot at which a filter can start, so that it ends by `max_step_count`."""
        pulse_length = self._pulse.step_count // self._snapshot_steps
        ringdown_length = int((max_step_count // self._snapshot_steps - pulse_length) / (1 + TAP_FRACTION))
        return (pulse_length + ringdown_length) * self._snapshot_steps

    def start_filter(self, ringdown_filter: RingdownFilter, step: int) -> int:
        """Weight the snapshots after that at `step`, whose weight is 1 in any filter. Return the step of the last."""
        self._applied_filter = ringdown_filter
        self._filter_weights = ringdown_filter.compute_weights(-self.radians_per_step * self._snapshot_steps)
        return step + (ringdown_filter.tap_count - 1) * self._snapshot_steps

    def _compute_windows(self, step_count: int) -> Floats:
        return self._pulse.compute_windows(np.arange(0, step_count + 1, self._snapshot_steps), step_count)

    def estimate_error(self, step_count: int, truncation: Truncation) -> float:
        """Return the relative error of the field amplitude if the sums ended at `step_count` by `truncation`."""
        windows, gains = self._compute_windows(step_count), np.abs(self._gains)
        return max(
            sketch.estimate_error(self.frequencies_hz, gains, windows, truncation, self._min_lifetime_s)
            for sketch in self.sketches
        )

    def finish_run(self, step_count: int) -> None:
        """Copy the sums to the host, and release the device arrays."""
        self.sums = self._running_sums.compute_totals().reshape(len(self.radians_per_step), 2, -1)
        del self._running_sums
        for sketch in self.sketches:
            sketch.finish_run(self._compute_windows(step_count), Truncation(self._applied_filter))

    def combine_runs(self, run_sums: Sequence[Floats], weights: Complexes) -> None:
        """Replace the phasors by a combination of the `sums` of several runs. `weights` is (frequency, run)."""
        self.sums, self._gains = np.zeros(self.sums.shape, np.float32), np.full(len(weights), self._snapshot_steps + 0j)
        for sums, run_weights in zip(run_sums, weights.T, strict=True):
            for index, weight in enumerate(run_weights):
                rotation = np.array([[weight.real, -weight.imag], [weight.imag, weight.real]], np.float32)
                self.sums[index] += rotation @ sums[index]


@compile_kernel(fastmath=True)
def _build_phasors(real: Array, imaginary: Array, signs: Array, scale: np.complex64) -> Array:
    """Return (real + j·imaginary)·signs·scale, as complex64."""
    phasors = np.empty(len(signs), np.complex64)
    for i in range(len(signs)):
        phasors[i] = complex(real[i] * signs[i], imaginary[i] * signs[i]) * scale
    return phasors
