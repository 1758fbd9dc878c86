"""The public forward model, which is the same for both solvers and for NumPy and torch."""

import sys
from collections.abc import Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from emsim.core.constants import EPSILON_0, GHZ, Array, Complexes, Floats, Integers
from emsim.core.devices import resolve_device
from emsim.core.errors import InputError
from emsim.core.machine import get_core_count, require_memory
from emsim.datasets.recipes.loading import Source, load_scene
from emsim.imaging.forward.linearisation import JacobianBlock, Linearisation
from emsim.imaging.forward.maps import convert_to_array, detach_values, find_common_shape, require_physical_maps
from emsim.imaging.forward.voxel_grid import VoxelGrid, remove_replaced_bodies
from emsim.scene.layout import Layout
from emsim.simulation.expansion import expand_scene
from emsim.simulation.scene import Scene

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

    from emsim.imaging.forward.jacobian import MapJacobian


class MapSolver(Protocol):
    """A solver with a fixed mesh."""

    s_shape: tuple[int, int, int, int]
    max_permittivities: Floats
    """At each frequency, the largest |ε| that the mesh resolves at all."""
    field_value_counts: Integers
    """At each frequency, the number of complex values in the fields of a linearisation."""

    def solve_samples(
        self, permittivities: Sequence[Complexes], frequency_indices: Integers, returns_fields: bool
    ) -> list[tuple[Complexes, list[list[JacobianBlock]]]]:
        """Return S of each complex permittivity (frequency, *grid), and the blocks of its Jacobian if requested."""


_get_blas_controller = cache(ThreadpoolController)


class ForwardModel:
    """A differentiable function from maps of permittivity and conductivity to S.

    Each voxel is a uniform box. Inside the grid the maps replace every dielectric of the scene, except those of its
    antennas. Metal stays, and so does everything outside the grid. The mesh never depends on the maps.

    Args:
        scene: A `Scene` or its file. It gives the solver, background, frequencies, accuracy, and probes or antennas.
        grid_shape: The number of voxels along x and y, and along z for the 3D solver.
        voxel_mm: The size of a voxel, as one number or one for each axis.
        center_mm: The position of the grid's centre. The default is the origin.
        max_permittivity: The largest magnitude of the complex relative permittivity that the mesh is designed for.
            A lower value gives larger cells.
        remove_tissue: Whether to remove the scene's tissue outside the grid too, after the antennas have been placed.
        threads: The number of threads. The default is the number of cores.
        device: Where the 3D solver runs: "auto", "cpu" or "cuda". The 2D solver runs on the CPU.
    """

    def __init__(
        self,
        scene: Source,
        grid_shape: Sequence[int],
        voxel_mm: float | Sequence[float],
        *,
        center_mm: Sequence[float] | None = None,
        max_permittivity: float = 80,
        remove_tissue: bool = False,
        threads: int | None = None,
        device: str = "auto",
    ) -> None:
        scene = scene if isinstance(scene, Scene) else load_scene(scene)
        if not 1 <= max_permittivity < np.inf:
            raise InputError("max_permittivity", f"is {max_permittivity}", "Give a finite number of at least 1.")
        if threads is not None and threads < 1:
            raise InputError("threads", f"is {threads}", "Give a positive integer.")
        if scene.plane_wave:
            cause = "is not supported, because the gradient needs the field that each receiver would transmit"
            raise InputError("plane_wave", cause, "Use ports or antennas.")
        scene.require_solvable()
        self._grid = grid = VoxelGrid.from_arguments(grid_shape, voxel_mm, center_mm, scene.dimensions)
        expanded = expand_scene(scene, resolve_device(device) if scene.solver == "fdtd" else "cpu")
        antenna_bodies = [body for hardware in expanded.hardware for body in hardware.bodies]
        self._layouts = layouts = [
            remove_replaced_bodies(layout.remove_tissue() if remove_tissue else layout, grid, antenna_bodies)
            for layout in expanded.views
        ]
        self._background = layouts[0].materials[layouts[0].background]
        self._frequencies_hz, thread_count = layouts[0].frequencies_hz, threads or get_core_count()
        self._solver: MapSolver
        if scene.solver == "mom":  # each solver is imported only for the scenes that use it
            from emsim.imaging.forward.mom_solver import MomMapSolver

            self._solver = MomMapSolver(layouts[0], grid, max_permittivity, thread_count)
        else:
            from emsim.imaging.forward.fdtd_solver import FdtdMapSolver

            self._solver = FdtdMapSolver(layouts, grid, max_permittivity, antenna_bodies, thread_count)

    def __repr__(self) -> str:
        return f"ForwardModel(grid_shape={self.grid_shape}, voxel_mm={self.voxel_mm}, s_shape={self.s_shape})"

    @property
    def grid_shape(self) -> tuple[int, ...]:
        """The number of voxels along each axis."""
        return self._grid.shape

    @property
    def voxel_mm(self) -> tuple[float, ...]:
        """The size of a voxel along each axis."""
        return self._grid.voxel_mm

    @property
    def axes_mm(self) -> list[Floats]:
        """The positions of the voxels' centres along each axis."""
        return self._grid.axes_mm

    @property
    def frequencies_hz(self) -> Floats:
        """The frequencies of S."""
        return self._frequencies_hz

    @property
    def layouts(self) -> list[Layout]:
        """For each view, the ports and the bodies that remain beside the maps."""
        return self._layouts

    @property
    def s_shape(self) -> tuple[int, int, int, int]:
        """The shape of one sample's S: (view, frequency, receiver, transmitter)."""
        return self._solver.s_shape

    @property
    def background_permittivity(self) -> Complexes:
        """The complex relative permittivity of the background at each frequency."""
        return np.asarray(self._background.compute_permittivity(self.frequencies_hz), complex)

    def __call__(self, permittivity: Any, conductivity_s_m: Any, *, per_frequency: bool = False) -> Any:
        """Return S as (..., view, frequency, receiver, transmitter), with the array type and precision of the maps.

        Args:
            permittivity: The relative permittivity, as a NumPy array or a torch tensor with the axes (..., *grid).
            conductivity_s_m: The conductivity, with the same axes. Either map may be a single number.
            per_frequency: Whether the maps have the axes (..., frequency, *grid). Otherwise they hold at every
                frequency.
        """
        solve = partial(self._solve_maps, per_frequency=per_frequency)
        torch = sys.modules.get("torch")  # no tensor can exist unless the caller has imported torch
        if torch and (torch.is_tensor(permittivity) or torch.is_tensor(conductivity_s_m)):
            from emsim.imaging.forward.autograd import solve_tensors

            return solve_tensors(solve, permittivity, conductivity_s_m, self._get_sample_shape(per_frequency))
        return solve(permittivity, conductivity_s_m, False)[0]

    def build_jacobian(
        self, permittivity: Any, conductivity_s_m: Any, *, per_frequency: bool = False
    ) -> "LinearOperator":
        """Return the Jacobian of S at these maps. Its products need no further solve.

        It is a complex operator. Its rows are the flattened S, and its columns are the flattened permittivity followed
        by the flattened conductivity.

        Args:
            permittivity: The relative permittivity, as for a call of the model.
            conductivity_s_m: The conductivity.
            per_frequency: Whether the maps have a frequency axis before those of the grid.
        """
        jacobian = self._solve_maps(detach_values(permittivity), detach_values(conductivity_s_m), True, per_frequency)[
            1
        ]
        assert jacobian
        return jacobian.build_operator()

    def compute_complex_permittivity(self, permittivity: ArrayLike, conductivity_s_m: ArrayLike) -> Complexes:
        """Return ε = ε′ - jσ/(ωε0) as (frequency, *grid), in the precision of the maps.

        Args:
            permittivity: ε′, with the axes of the grid and an optional frequency axis before them.
            conductivity_s_m: σ, with the same axes.
        """
        maps = np.asarray(permittivity), np.asarray(conductivity_s_m)
        values = (maps[0] - 1j * self._loss_factors * maps[1]).astype(np.result_type(*maps, np.complex64))
        return np.broadcast_to(values, self._get_sample_shape(True)).copy()

    def solve(self, complex_permittivity: ArrayLike, frequency_indices: ArrayLike | None = None) -> Complexes:
        """Return S of one sample, as (view, frequency, receiver, transmitter).

        Args:
            complex_permittivity: A NumPy array with the axes of the grid, and an optional frequency axis before them.
            frequency_indices: The frequencies to solve, as indices into `frequencies_hz`. The default is all.
        """
        return self._solve_sample(complex_permittivity, frequency_indices, False).s

    def linearise(self, complex_permittivity: ArrayLike, frequency_indices: ArrayLike | None = None) -> Linearisation:
        """Return S of one sample, with its Jacobian with respect to the complex permittivity.

        Args:
            complex_permittivity: A NumPy array with the axes of the grid, and an optional frequency axis before them.
            frequency_indices: The frequencies to solve, as indices into `frequencies_hz`. The default is all.
        """
        return self._solve_sample(complex_permittivity, frequency_indices, True)

    @property
    def _loss_factors(self) -> Floats:
        return 1 / (2 * np.pi * EPSILON_0 * self.frequencies_hz).reshape(-1, *[1] * len(self.grid_shape))

    def _get_sample_shape(self, per_frequency: bool) -> tuple[int, ...]:
        return (len(self.frequencies_hz),) * per_frequency + self.grid_shape

    def _solve_maps(
        self, permittivity: Any, conductivity_s_m: Any, returns_jacobian: bool, per_frequency: bool
    ) -> "tuple[Complexes, MapJacobian | None]":
        arguments = {"permittivity": permittivity, "conductivity_s_m": conductivity_s_m}
        arrays = [convert_to_array(name, values) for name, values in arguments.items()]
        sample_shape = self._get_sample_shape(per_frequency)
        shape = find_common_shape(arrays[0].shape, arrays[1].shape, sample_shape)
        typed_arrays = [array for array in arrays if array.ndim] or arrays  # a single number adapts to the other map
        dtype = np.result_type(*typed_arrays, np.complex64)
        maps = [np.broadcast_to(array, shape) for array in arrays]
        require_physical_maps(*maps)
        permittivities = [
            self.compute_complex_permittivity(*sample).astype(dtype, copy=False)
            for sample in zip(*(values.reshape(-1, *sample_shape) for values in maps), strict=True)
        ]
        linearisations = self._solve_samples(permittivities, np.arange(len(self.frequencies_hz)), returns_jacobian)
        s = np.array([item.s for item in linearisations], dtype).reshape(shape[: -len(sample_shape)] + self.s_shape)
        if not returns_jacobian:
            return s, None
        from emsim.imaging.forward.jacobian import MapJacobian  # slow to import

        return s, MapJacobian(s, linearisations, shape, self._loss_factors, per_frequency)

    def _solve_sample(self, permittivity: ArrayLike, indices: ArrayLike | None, returns_fields: bool) -> Linearisation:
        frequency_indices: Array = np.arange(len(self.frequencies_hz))
        if indices is not None:
            try:
                frequency_indices = np.atleast_1d(frequency_indices[np.asarray(indices)])
            except IndexError as error:
                remedy = f"Give integers from 0 to {len(self.frequencies_hz) - 1}."
                raise InputError("frequency_indices", f"is {indices!r}", remedy) from error
        values, shape = np.asarray(permittivity), (len(frequency_indices), *self.grid_shape)
        if values.shape not in (shape, shape[1:]) or not np.isfinite(values).all():
            remedy = f"Give finite numbers with the shape {shape} or {shape[1:]}."
            raise InputError("complex_permittivity", f"has the shape {values.shape}, or is not finite", remedy)
        values = np.broadcast_to(values.astype(np.result_type(values, np.complex64), copy=False), shape)
        return self._solve_samples([values], frequency_indices, returns_fields)[0]

    def _solve_samples(
        self, permittivities: Sequence[Complexes], frequency_indices: Integers, returns_fields: bool
    ) -> list[Linearisation]:
        for permittivity in permittivities:
            self._require_resolved(permittivity, frequency_indices)
        if returns_fields:
            value_count = float(self._solver.field_value_counts[frequency_indices].sum())
            require_memory(
                value_count * sum(permittivity.itemsize for permittivity in permittivities),
                "the gradient",
                f"the fields of {len(permittivities)} samples at {len(frequency_indices)} frequencies",
                "Use a smaller batch, fewer frequencies, single precision or a lower max_permittivity.",
            )
        # With one BLAS thread, the order of summation does not depend on the core count.
        with _get_blas_controller().limit(limits=1, user_api="blas"):
            results = self._solver.solve_samples(permittivities, frequency_indices, returns_fields)
        return [Linearisation(s, blocks, self.grid_shape) for s, blocks in results]

    def _require_resolved(self, permittivity: Complexes, frequency_indices: Integers) -> None:
        for values, index in zip(permittivity, frequency_indices, strict=True):
            if (magnitude := np.abs(values).max()) > self._solver.max_permittivities[index]:
                cause = (
                    f"have a complex permittivity of magnitude {magnitude:.4g} at {self.frequencies_hz[index] / GHZ:g} "
                    f"GHz, and the mesh resolves at most {self._solver.max_permittivities[index]:.4g}"
                )
                raise InputError("the maps", cause, "Check their units, raise max_permittivity, or refine the mesh.")
