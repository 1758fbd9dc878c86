"""The maps on the pixel lattice of the 2D solver."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from scipy import sparse

from emsim.core.constants import LIGHT_SPEED, MM, Complexes, Floats, Integers
from emsim.imaging.forward.linearisation import JacobianBlock
from emsim.imaging.forward.voxel_grid import VoxelGrid, fill_grid
from emsim.mom.lattice_fields import FieldLattice, solve_lattice_fields
from emsim.mom.pixels import (
    MIN_PIXELS_PER_WAVELENGTH,
    PixelLattice,
    build_pixel_lattice,
    choose_pixel_size_mm,
    compute_projection_weights,
)
from emsim.mom.settings import SETTINGS
from emsim.mom.solver import compute_direct_field, merge_probes
from emsim.scene.layout import Layout

_PIXELS_PER_VOXEL = {"draft": 0.5, "normal": 1, "fine": 2}  # along each side, at least
_MAX_CACHE_BYTES = 2**29


@dataclass(frozen=True, eq=False)
class _MapLattice:
    """A lattice with the scene's other bodies, and the weights (pixel, voxel) of the maps along each axis."""

    pixels: PixelLattice
    x_weights: Floats
    y_weights: Floats

    @cached_property
    def projection(self) -> Any:
        return sparse.kron(sparse.csr_array(self.x_weights), sparse.csr_array(self.y_weights), format="csr")


class MomMapSolver:
    """Solves each frequency on a lattice that resolves the voxels, the wavelength and the scene's other bodies."""

    def __init__(self, layout: Layout, grid: VoxelGrid, max_permittivity: float, thread_count: int) -> None:
        assert layout.probes
        self._layout, self._thread_count = fill_grid(layout, grid, layout.background), thread_count
        self._probes_mm, self._receivers, self._transmitters = merge_probes(layout.probes)
        self._direct_field = compute_direct_field(layout) if layout.is_total_field else None
        self.s_shape = (1, len(layout.frequencies_hz), len(self._receivers), len(self._transmitters))
        wavelengths_mm = LIGHT_SPEED / MM / layout.frequencies_hz
        sizes_mm = [_choose_pixel_size_mm(layout, grid, max_permittivity, value) for value in layout.frequencies_hz]
        lattices = {size_mm: self._build_lattice(grid, size_mm) for size_mm in sorted(set(sizes_mm))}
        self._lattices = [lattices[size_mm] for size_mm in sizes_mm]
        min_pixel_count = SETTINGS[layout.accuracy].pixels_per_wavelength / 2 * min(layout.mesh.refinement, 1)
        min_pixel_count = MIN_PIXELS_PER_WAVELENGTH if layout.mesh.cell_mm else min_pixel_count
        self.max_permittivities = (
            wavelengths_mm / [item.pixels.size_mm for item in self._lattices] / min_pixel_count
        ) ** 2
        self.field_value_counts = len(self._probes_mm) * np.array(
            [len(lattice.x_weights) * len(lattice.y_weights) for lattice in self._lattices]
        )
        self._field_lattices: dict[tuple[int, np.dtype[Any]], FieldLattice] = {}

    def _build_lattice(self, grid: VoxelGrid, size_mm: float) -> _MapLattice:
        layout = replace(self._layout, mesh=self._layout.mesh.replace(cell_mm=size_mm))
        pixels = build_pixel_lattice(layout, layout)
        x_planes_mm, y_planes_mm = grid.planes_mm
        return _MapLattice(
            pixels,
            compute_projection_weights(pixels.x_mm, x_planes_mm),
            compute_projection_weights(pixels.y_mm, y_planes_mm),
        )

    def _get_field_lattice(self, frequency_index: int, dtype: np.dtype[Any]) -> FieldLattice:
        if lattice := self._field_lattices.get((frequency_index, dtype)):
            return lattice
        layout, pixels = self._layout, self._lattices[frequency_index].pixels
        frequency_hz = float(layout.frequencies_hz[frequency_index])
        permittivities = layout.compute_permittivities(frequency_hz)
        lattice = FieldLattice(
            pixels.x_mm,
            pixels.y_mm,
            2 * np.pi * frequency_hz / LIGHT_SPEED * MM,
            complex(permittivities[0]),
            self._probes_mm,
            dtype.type,
            pixels.project_values(permittivities - permittivities[0]),
        )
        if self.field_value_counts[: frequency_index + 1].sum() * dtype.itemsize < _MAX_CACHE_BYTES:
            self._field_lattices[frequency_index, dtype] = lattice
        return lattice

    def solve_samples(
        self, permittivities: Sequence[Complexes], frequency_indices: Integers, returns_fields: bool
    ) -> list[tuple[Complexes, list[list[JacobianBlock]]]]:
        results = [np.empty((1, len(frequency_indices), *self.s_shape[2:]), item.dtype) for item in permittivities]

        def solve_task(task: tuple[int, int]) -> JacobianBlock | None:
            sample, position = task
            results[sample][0, position], block = self._solve_frequency(
                permittivities[sample][position], int(frequency_indices[position])
            )
            return block if returns_fields else None

        tasks = list(product(range(len(permittivities)), range(len(frequency_indices))))
        with ThreadPoolExecutor(self._thread_count) as executor:
            blocks = list((executor.map if min(len(tasks), self._thread_count) > 1 else map)(solve_task, tasks))
        count = len(frequency_indices)
        return [
            (s, [[block for block in blocks[sample * count : (sample + 1) * count] if block]])
            for sample, s in enumerate(results)
        ]

    def _solve_frequency(self, permittivity: Complexes, frequency_index: int) -> tuple[Complexes, JacobianBlock]:
        lattice, map_lattice = (
            self._get_field_lattice(frequency_index, permittivity.dtype),
            self._lattices[frequency_index],
        )
        excess = permittivity - permittivity.dtype.type(lattice.background_permittivity)
        contrast = map_lattice.x_weights @ excess @ map_lattice.y_weights.T
        scattered, fields = solve_lattice_fields(lattice, contrast)
        s = scattered[np.ix_(self._receivers, self._transmitters)]
        if self._direct_field is not None:
            s = s + self._direct_field[frequency_index]
        fields = fields.reshape(len(fields), -1)
        receiver_fields = fields[self._receivers]
        is_shared = np.array_equal(self._receivers, self._transmitters)
        transmitter_fields = receiver_fields if is_shared else fields[self._transmitters]
        return s, JacobianBlock(receiver_fields, transmitter_fields, map_lattice.projection)


def _choose_pixel_size_mm(layout: Layout, grid: VoxelGrid, max_permittivity: float, frequency_hz: float) -> float:
    """Return the pixel size before `mesh.refinement`."""
    if layout.mesh.cell_mm:
        return layout.mesh.cell_mm
    background_permittivity = abs(layout.compute_permittivities(frequency_hz)[0])
    wavelength_mm = LIGHT_SPEED / MM / frequency_hz / np.sqrt(max(max_permittivity, background_permittivity))
    size_mm = float(wavelength_mm / SETTINGS[layout.accuracy].pixels_per_wavelength)
    if layout.bodies:
        size_mm = min(size_mm, choose_pixel_size_mm(replace(layout, frequencies_hz=np.array([frequency_hz]))))
    return min(size_mm, float(np.sqrt(np.prod(grid.voxel_mm))) / _PIXELS_PER_VOXEL[layout.accuracy])
