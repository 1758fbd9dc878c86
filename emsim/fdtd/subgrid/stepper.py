"""The CPU stepper of a model that has subgrids."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise, product

import numpy as np

from emsim.core.constants import Floats, Integers
from emsim.fdtd.coefficients import make_constants
from emsim.fdtd.kernels.arrays import Constants
from emsim.fdtd.kernels.cpu_couplings import swap_coupled_fields
from emsim.fdtd.kernels.cpu_stepper import CpuStepper, Tile, run_tile_pipeline
from emsim.fdtd.kernels.lanes import LANES
from emsim.fdtd.kernels.stepper import Stepper
from emsim.fdtd.kernels.stepper_factory import open_stepper
from emsim.fdtd.model import Model, Subgrid
from emsim.fdtd.subgrid.cost import SWEEP_STEPS
from emsim.fdtd.subgrid.interface import (
    allocate_interface_state,
    build_interface,
    build_restrictions,
    find_covered_copies,
)
from emsim.fdtd.subgrid.kernel import advance_substeps, couple_substep, finish_coarse_step, restrict_component

_MIN_THREADED_CELL_COUNT = 400_000  # in one step of a pipeline, which then has about eight tiles


def open_model_stepper(model: Model, constants: Constants, thread_count: int) -> Stepper:
    """Return the stepper of `model` and its subgrids. `constants` are those of `model`'s own grid."""
    if model.subgrids:
        return SubgridStepper(model, constants, thread_count)
    return open_stepper(constants, thread_count, model.layout.device)


def open_port_stepper(model: Model, thread_count: int) -> tuple[Stepper, Floats, Floats]:
    """Return the stepper of `model`, with the source gains and probe weights of `make_constants` for all its grids."""
    constants, gains, weights = make_constants(model)
    stepper = open_model_stepper(model, constants, thread_count)
    runs = stepper.runs if isinstance(stepper, SubgridStepper) else []
    return (
        stepper,
        np.hstack([gains, *(run.source_gains for run in runs)]),
        np.hstack([weights, *(run.probe_weights for run in runs)]),
    )


class SubgridRun:
    """The fields of one subgrid and of its interface."""

    def __init__(self, model: Model, coarse: CpuStepper, subgrid: Subgrid) -> None:
        constants, self.source_gains, self.probe_weights = make_constants(subgrid.model)
        self.subgrid, self.stepper, self._coarse_state = subgrid, CpuStepper(constants, 1), coarse.state
        self.interface = build_interface(model.grid, coarse.constants, subgrid, constants)
        self.interface_state = allocate_interface_state(self.interface)
        self._restrictions = build_restrictions(model.grid, subgrid)
        self._covered_copies = find_covered_copies(model.grid, coarse.constants, subgrid)

    def reset_state(self, source_gains: Floats) -> None:
        self.stepper.reset_state(source_gains)
        for array in self.interface_state:
            array.fill(0)

    def start_block(self, signals: Floats) -> None:
        """`signals` is (coarse step, substep)."""
        self._signals, self._step = np.ascontiguousarray(signals[..., None], np.float32), 0
        self._traces = np.empty((*signals.shape, len(self.stepper.constants.probe_field_indices)), np.float32)
        swap_coupled_fields(self.stepper.constants, self.stepper.state)

    def advance_step(self, thread_count: int) -> None:
        """Take the substeps of the coarse step that the rows around the box have just taken, and complete that step."""
        constants, state, coarse_state = self.stepper.constants, self.stepper.state, self._coarse_state
        interface, couplings = (self.interface, self.interface_state), state.couplings.ravel()
        signals, traces = self._signals[self._step], self._traces[self._step]
        if thread_count > 1 and self.subgrid.model.cell_count >= _MIN_THREADED_CELL_COUNT:
            self.stepper.thread_count = thread_count
            for substep in range(len(signals)):
                self.stepper.sweep_tiles(signals[substep : substep + 1], traces[substep : substep + 1])
                couple_substep(*interface, state.fields, couplings, coarse_state.fields)
        else:
            advance_substeps(constants, state, couplings, signals, traces, *interface, coarse_state.fields)
        finish_coarse_step(*interface, coarse_state.fields, coarse_state.couplings.ravel())
        self._step += 1

    def finish_block(self) -> Floats:
        """Copy the field into the coarse grid, and return each coarse step's mean of the traces."""
        swap_coupled_fields(self.stepper.constants, self.stepper.state)
        for restriction in self._restrictions:
            restrict_component(*restriction, self.stepper.state.fields, self._coarse_state.fields)
        # A copy of E that survived the overwriting would feed each block into the next, and could overflow.
        self._coarse_state.couplings.ravel()[self._covered_copies] = 0
        return np.asarray(self._traces.mean(axis=1))


class SubgridStepper(CpuStepper):
    """Advances the coarse grid, and each subgrid inside the tile that contains it. Field indices are the coarse grid's.

    The probe edges are those of the coarse grid and then those of each subgrid. The columns of `signals` that the
    coarse grid does not use are the substeps of each subgrid in turn. Missing columns and gains are zero.

    Between time blocks, the coarse cells inside a box hold the subgrid's field, so a
    monitor reads it there. Those cells do not affect the rest of the grid.
    """

    def __init__(self, model: Model, constants: Constants, thread_count: int) -> None:
        super().__init__(constants, thread_count)
        self.runs = [SubgridRun(model, self, subgrid) for subgrid in model.subgrids]
        self._probe_stops = np.cumsum([len(grid.probe_field_indices) for grid in self.list_constants()])
        signal_count = constants.signal_columns.max(initial=0) + 1
        self._signal_stops = np.cumsum([signal_count, *(subgrid.substep_count for subgrid in model.subgrids)])
        self._node_bounds = np.array([subgrid.node_bounds for subgrid in model.subgrids])
        self._subgrid_pools: dict[int, ThreadPoolExecutor] = {}

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        for run in self.runs:
            run.stepper.__exit__()
        for pool in self._subgrid_pools.values():
            pool.shutdown()

    def list_constants(self) -> list[Constants]:
        return [self.constants, *(run.stepper.constants for run in self.runs)]

    def reset_state(self, source_gains: Floats) -> None:
        coarse_gains, *fine_gains = _split_columns(source_gains, self._probe_stops)
        super().reset_state(coarse_gains)
        for run, gains in zip(self.runs, fine_gains, strict=True):
            run.reset_state(gains)

    def advance_time_block(self, signals: Floats) -> Floats:
        coarse_signals, *fine_signals = _split_columns(signals, self._signal_stops)
        for run, run_signals in zip(self.runs, fine_signals, strict=True):
            run.start_block(run_signals)
        traces = self._advance_in_sweeps(coarse_signals, SWEEP_STEPS)
        return np.hstack([traces, *(run.finish_block() for run in self.runs)])

    def _choose_tile_boundaries(self, step_count: int) -> list[Integers]:
        """Keep the rows of each box in one tile at every step."""
        boundaries = super()._choose_tile_boundaries(step_count)
        for axis in range(2):
            starts, stops = self._node_bounds[:, 0, axis], self._node_bounds[:, 1, axis] + step_count
            candidates = np.unique(np.concatenate([boundaries[axis], starts, stops]))[:, None]
            boundaries[axis] = candidates[~np.any((starts < candidates) & (candidates < stops), axis=1), 0]
        return boundaries

    def _advance_tile(self, signals: Floats, traces: Floats, tile: Tile) -> None:
        i_start, i_stop, j_start, j_stop = tile
        runs = [
            run
            for run, (i, j, _) in zip(self.runs, self._node_bounds[:, 0].tolist(), strict=True)
            if i_start <= i < i_stop and j_start <= j < j_stop
        ]
        # The tile is wider than usual if it shares its range in i or j with a box.
        boundaries = [
            np.append(np.arange(start, stop, size), stop)
            for start, stop, size in zip(tile[::2], tile[1::2], self._choose_tile_size(), strict=True)
        ]
        advance_rows = super()._advance_tile
        if not runs:
            for i_range, j_range in product(*(pairwise(axis.tolist()) for axis in boundaries)):
                advance_rows(signals, traces, (*i_range, *j_range))
            return
        thread_count = self.thread_count
        pool = self._subgrid_pools.setdefault(thread_count, ThreadPoolExecutor(thread_count))
        cell_count = (i_stop - i_start) * (j_stop - j_start) * self.constants.chunks.shape[2] * LANES
        advance_run = partial(SubgridRun.advance_step, thread_count=max(thread_count // len(runs), 1))
        for step in range(len(signals)):
            advance_step = partial(advance_rows, signals[step : step + 1], traces[step : step + 1])
            if thread_count > 1 and cell_count >= _MIN_THREADED_CELL_COUNT:
                run_tile_pipeline(pool, [axis - step for axis in boundaries], advance_step)
            else:
                advance_step((i_start - step, i_stop - step, j_start - step, j_stop - step))
            list((pool.map if min(thread_count, len(runs)) > 1 else map)(advance_run, runs))


def _split_columns(values: Floats, stops: Integers) -> list[Floats]:
    """Split the last axis of `values`, padded with zeros, into the ranges that end at `stops`."""
    padding = np.zeros((*values.shape[:-1], max(stops[-1] - values.shape[-1], 0)))
    return np.split(np.concatenate([values, padding], axis=-1), stops, axis=-1)[:-1]
