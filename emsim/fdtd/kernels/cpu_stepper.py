"""Runs the kernel's tiles on several threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from threading import Semaphore

import numpy as np

from emsim.core.compilation import compile_kernel
from emsim.core.constants import Array, Floats, Integers
from emsim.fdtd.kernels.arrays import COMPONENT_COUNT, Constants, State
from emsim.fdtd.kernels.cpu_couplings import swap_coupled_fields
from emsim.fdtd.kernels.cpu_kernel import advance_tile
from emsim.fdtd.kernels.lanes import LANES, allocate_aligned_zeros
from emsim.fdtd.kernels.stepper import TIME_BLOCK_STEPS, RunningSums, Stepper, compact_indices

_TILE_BYTES = 1_200_000  # of fields; about the size of one core's L2 cache
_ACCUMULATION_BLOCK_SIZE = 512  # samples that are accumulated together
_MAX_BUFFERED_SNAPSHOTS = 16

Tile = tuple[int, int, int, int]
"""The start and the stop of i + step, and those of j + step."""


def run_tile_pipeline(
    pool: ThreadPoolExecutor, boundaries: Sequence[Integers], advance: Callable[[Tile], None]
) -> None:
    """Call `advance` on each tile between `boundaries`. Each strip lags the previous one by at least a tile."""
    i_ranges, j_ranges = (list(pairwise(axis.tolist())) for axis in boundaries)
    ready_semaphores = [Semaphore(len(j_ranges) if strip == 0 else 0) for strip in range(len(i_ranges) + 1)]

    def run_strip(strip: int) -> None:
        try:
            for j_range in j_ranges:
                ready_semaphores[strip].acquire()
                advance((*i_ranges[strip], *j_range))
                ready_semaphores[strip + 1].release()
        finally:  # otherwise an exception would deadlock the next strip
            ready_semaphores[strip + 1].release(len(j_ranges))

    list(pool.map(run_strip, range(len(i_ranges))))


class CpuStepper(Stepper):
    """The CPU stepper. Its results are bit-identical for any `thread_count`, which may change between calls."""

    def __init__(self, constants: Constants, thread_count: int) -> None:
        super().__init__(constants, thread_count)
        arrays = {name: allocate_aligned_zeros(*shape) for name, shape in self.state_shapes.items()}
        self.state = State(**arrays, branches=np.zeros(constants.branches.shape))
        self._pools: dict[int, ThreadPoolExecutor] = {}

    def __exit__(self, *_: object) -> None:
        for pool in self._pools.values():
            pool.shutdown()

    def _get_thread_pool(self) -> ThreadPoolExecutor:
        if self.thread_count not in self._pools:
            self._pools[self.thread_count] = ThreadPoolExecutor(self.thread_count)
        return self._pools[self.thread_count]

    def reset_state(self, source_gains: Floats) -> None:
        for array in self.state:
            array.fill(0)
        self.constants.source_gains[:] = source_gains

    def get_flat_fields(self) -> Floats:
        return self.state.fields

    def advance_time_block(self, signals: Floats) -> Floats:
        return self._advance_in_sweeps(signals, TIME_BLOCK_STEPS)

    def _advance_in_sweeps(self, signals: Floats, sweep_step_count: int) -> Floats:
        signals = np.ascontiguousarray(signals, np.float32)
        traces = np.empty((len(signals), len(self.constants.probe_field_indices)), np.float32)
        swap_coupled_fields(self.constants, self.state)
        for start in range(0, len(signals), sweep_step_count):
            self.sweep_tiles(signals[start : start + sweep_step_count], traces[start : start + sweep_step_count])
        swap_coupled_fields(self.constants, self.state)
        return traces

    def sweep_tiles(self, signals: Floats, traces: Floats) -> None:
        """Advance all rows by one step for each row of `signals`, while the fields include their couplings."""
        boundaries = self._choose_tile_boundaries(len(signals))
        run_tile_pipeline(self._get_thread_pool(), boundaries, partial(self._advance_tile, signals, traces))

    def _choose_tile_size(self) -> tuple[int, int]:
        nx, _, chunk_count = self.constants.chunks.shape[:3]
        rows_per_tile = _TILE_BYTES / (chunk_count * COMPONENT_COUNT * LANES * 4)
        tile_size_i = max(2, min(round(rows_per_tile**0.5), nx // (2 * self.thread_count)))
        return tile_size_i, max(2, round(rows_per_tile / tile_size_i))

    def _choose_tile_boundaries(self, step_count: int) -> list[Integers]:
        """Return the boundaries of the tiles along i + step and along j + step."""
        sizes = zip(self.constants.chunks.shape[:2], self._choose_tile_size(), strict=True)
        return [np.arange(0, row_count + step_count - 1 + size, size) for row_count, size in sizes]

    def _advance_tile(self, signals: Floats, traces: Floats, tile: Tile) -> None:
        advance_tile(self.constants, self.state, signals, traces, tile)

    def run_in_parallel(self, range_kernel: Callable[..., None], sample_count: int, *arrays: Array) -> None:
        """Call `range_kernel(*arrays, start, stop)` on one part of range(sample_count) in each thread."""
        if sample_count < 2**18:
            range_kernel(*arrays, 0, sample_count)
            return
        boundaries = (
            np.linspace(0, sample_count, self.thread_count + 1).astype(int)
            // _ACCUMULATION_BLOCK_SIZE
            * _ACCUMULATION_BLOCK_SIZE
        )
        list(
            self._get_thread_pool().map(
                lambda start, stop: range_kernel(*arrays, start, stop),
                boundaries[:-1],
                [*boundaries[1:-1], sample_count],
            )
        )

    def create_field_reader(self, field_indices: Integers) -> Callable[[], Floats]:
        flat_indices, buffer = compact_indices(field_indices), np.empty(field_indices.shape, np.float32)

        def read_fields() -> Floats:
            self.run_in_parallel(_gather_fields, len(flat_indices), self.state.fields, flat_indices, buffer.ravel())
            return buffer

        return read_fields

    def create_running_sums(self, field_indices: Integers, sum_count: int) -> RunningSums:
        return _CpuRunningSums(self, compact_indices(field_indices), sum_count)


class _CpuRunningSums:
    """Running sums that buffer their snapshots, and accumulate several in one pass."""

    def __init__(self, stepper: CpuStepper, field_indices: Integers, sum_count: int) -> None:
        self._stepper, self._field_indices = stepper, field_indices
        self._sums = np.zeros((sum_count, len(field_indices)), np.float32)
        self._snapshot_buffer = np.empty((min(sum_count, _MAX_BUFFERED_SNAPSHOTS), len(field_indices)), np.float32)
        self._weights: list[Floats] = []

    def add_snapshot(self, weights: Floats) -> None:
        stepper, field_indices = self._stepper, self._field_indices
        stepper.run_in_parallel(
            _gather_fields,
            len(field_indices),
            stepper.state.fields,
            field_indices,
            self._snapshot_buffer[len(self._weights)],
        )
        self._weights.append(weights)
        if len(self._weights) == len(self._snapshot_buffer):
            self.compute_totals()

    def compute_totals(self) -> Floats:
        if self._weights:
            weights = np.stack(self._weights, axis=1, dtype=np.float32)
            self._stepper.run_in_parallel(
                _accumulate_snapshots, len(self._field_indices), weights, self._snapshot_buffer, self._sums
            )
            self._weights.clear()
        return self._sums


@compile_kernel()
def _gather_fields(fields: Array, field_indices: Array, out: Array, start: int, stop: int) -> None:
    for i in range(np.uintp(start), np.uintp(stop)):
        out[i] = fields[field_indices[i]]


@compile_kernel()
def _accumulate_snapshots(weights: Array, snapshots: Array, sums: Array, start: int, stop: int) -> None:
    """Add weights @ snapshots to `sums`, in the columns from `start` to `stop`."""
    for block_start in range(start, stop, _ACCUMULATION_BLOCK_SIZE):
        block_stop = min(block_start + _ACCUMULATION_BLOCK_SIZE, stop)
        for row in range(len(sums)):
            block_sums = sums[row, block_start:block_stop]
            for snapshot in range(weights.shape[1]):
                weight, values = weights[row, snapshot], snapshots[snapshot, block_start:block_stop]
                for i in range(len(block_sums)):
                    block_sums[i] += weight * values[i]
