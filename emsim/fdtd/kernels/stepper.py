"""The device-independent interface for stepping the fields of one run."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol, Self

import numpy as np

from emsim.core.constants import Array, Floats, Integers
from emsim.fdtd.kernels.arrays import COMPONENT_COUNT, NODE_POLES, PML_MEMORY_COUNT, POLES_COLUMN, Constants
from emsim.fdtd.kernels.lanes import LANES

TIME_BLOCK_STEPS = 64


class RunningSums(Protocol):
    """Weighted sums over time of the field at a fixed set of indices."""

    def add_snapshot(self, weights: Floats) -> None:
        """Add the current field to each sum, multiplied by that sum's weight."""

    def compute_totals(self) -> Floats:
        """Return the sums as (sum, field sample), on the host."""


class Stepper(ABC):
    """Owns the fields of one run, and advances them in time.

    A field index is an index into the flat fields of the symmetry-reduced grid. An array "on the device" is a NumPy or
    a CuPy array. NumPy's functions accept either type, but not both in one call.
    """

    def __init__(self, constants: Constants, thread_count: int) -> None:
        self.constants, self.thread_count = constants, thread_count
        nx, ny, chunk_count = constants.chunks.shape[:3]
        x_slot_count, y_slot_count, z_slot_count = (
            int(slots.max()) + 1 for slots in (constants.x_slot, constants.y_slot, constants.z_slot)
        )
        dispersive_chunk_count = int(np.count_nonzero(constants.chunks[..., POLES_COLUMN] >= 0))
        self.state_shapes = {
            "fields": ((nx + 2) * (ny + 2) * chunk_count * COMPONENT_COUNT * LANES,),
            "poles": (dispersive_chunk_count, len(constants.pole_decay), 3, LANES),
            "x_memory": (x_slot_count, ny, chunk_count, PML_MEMORY_COUNT, LANES),
            "y_memory": (y_slot_count, nx, chunk_count, PML_MEMORY_COUNT, LANES),
            "z_memory": (nx, ny, z_slot_count, PML_MEMORY_COUNT, LANES),
            "couplings": (len(constants.coupled_chunks), NODE_POLES + len(constants.pole_decay), LANES),
            "surface_currents": constants.surface_weights.shape,
        }

    def __enter__(self) -> Self:
        return self

    @abstractmethod
    def __exit__(self, *_: object) -> None: ...

    def list_constants(self) -> list[Constants]:
        """Return the constants of each grid that this stepper advances."""
        return [self.constants]

    @abstractmethod
    def reset_state(self, source_gains: Floats) -> None:
        """Zero the state, and set the source gain of each probe edge."""

    def to_device(self, array: Array) -> Array:
        return array

    def to_host(self, array: Array) -> Array:
        return array

    def allocate_zeros(self, shape: int | tuple[int, ...]) -> Array:
        """Return float32 zeros on the device."""
        return np.zeros(shape, np.float32)

    def advance_steps(self, signals: Floats) -> Floats:
        """Advance one time step for each row of `signals`. Return E as (step, probe edge), on the host."""
        time_blocks = np.split(signals, range(TIME_BLOCK_STEPS, len(signals), TIME_BLOCK_STEPS))
        traces = [self.to_host(self.advance_time_block(time_block)) for time_block in time_blocks]
        return np.concatenate(traces) if len(traces) > 1 else traces[0]

    @abstractmethod
    def advance_time_block(self, signals: Floats) -> Floats:
        """Advance as `advance_steps` does, for at most TIME_BLOCK_STEPS steps. `signals` may be on the device.

        The returned traces are on the device, and the next call may overwrite them.
        """

    @abstractmethod
    def create_field_reader(self, field_indices: Integers) -> Callable[[], Floats]:
        """Return a function that reads the field at `field_indices` into a device array, which each call overwrites."""

    @abstractmethod
    def create_running_sums(self, field_indices: Integers, sum_count: int) -> RunningSums: ...

    @abstractmethod
    def get_flat_fields(self) -> Floats: ...

    def copy_fields(self) -> Floats:
        """Return a copy of the fields, as (component, i, j, k) with k padded to whole chunks."""
        nx, ny, chunk_count = self.constants.chunks.shape[:3]
        interior_fields = self.get_flat_fields().reshape(nx + 2, ny + 2, chunk_count, COMPONENT_COUNT, LANES)[
            1:-1, 1:-1
        ]
        return np.moveaxis(interior_fields, 3, 0).reshape(COMPONENT_COUNT, nx, ny, chunk_count * LANES)


def compact_indices(field_indices: Integers) -> Integers:
    """Return the indices flattened, as uint32 if they fit and otherwise as uint64."""
    return field_indices.ravel().astype(np.uint32 if field_indices.max(initial=0) < 2**32 else np.uint64, copy=False)
