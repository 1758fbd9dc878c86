"""The grid of the maps, and its place among the bodies of a scene."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from emsim.core.constants import Floats
from emsim.core.errors import InputError
from emsim.geometry.base import compute_midpoints, has_overlap
from emsim.geometry.shapes import Box
from emsim.scene.layout import Body, Layout, MixtureTable
from emsim.scene.parts import Symmetry

GRID_NAME = "the grid of the maps"
_MAX_VOXEL_COUNT = 10**9


@dataclass(frozen=True)
class VoxelGrid:
    """Uniform boxes, indexed (x, y) or (x, y, z)."""

    shape: tuple[int, ...]
    voxel_mm: tuple[float, ...]
    center_mm: tuple[float, ...]

    @staticmethod
    def from_arguments(
        shape: ArrayLike, voxel_mm: ArrayLike, center_mm: ArrayLike | None, axis_count: int
    ) -> "VoxelGrid":
        """Return the grid that the arguments of `ForwardModel` describe, or raise InputError."""
        remedy = f"Give {axis_count} positive integers, because the scene's solver is {axis_count}D."
        counts = _parse_vector("grid_shape", shape, (axis_count,), remedy)
        if np.any(counts < 1) or np.any(counts % 1):
            raise InputError("grid_shape", f"is {shape!r}", remedy)
        if counts.prod() > _MAX_VOXEL_COUNT:
            raise InputError("grid_shape", f"has over {_MAX_VOXEL_COUNT:,} voxels", "Use fewer, larger voxels.")
        remedy = f"Give one positive number, or {axis_count}."
        sizes_mm = _parse_vector("voxel_mm", voxel_mm, (1, axis_count), remedy)
        if np.any(sizes_mm <= 0):
            raise InputError("voxel_mm", f"is {voxel_mm!r}", remedy)
        position_mm = np.zeros(axis_count) if center_mm is None else center_mm
        return VoxelGrid(
            tuple(counts.astype(int).tolist()),
            tuple(np.broadcast_to(sizes_mm, axis_count).tolist()),
            tuple(_parse_vector("center_mm", position_mm, (axis_count,), f"Give {axis_count} numbers.").tolist()),
        )

    @property
    def planes_mm(self) -> list[Floats]:
        """The positions of the voxels' faces along each axis."""
        return [
            center_mm + size_mm * (np.arange(count + 1) - count / 2)
            for count, size_mm, center_mm in zip(self.shape, self.voxel_mm, self.center_mm, strict=True)
        ]

    @property
    def axes_mm(self) -> list[Floats]:
        """The positions of the voxels' centres along each axis."""
        return [compute_midpoints(planes_mm) for planes_mm in self.planes_mm]

    @property
    def box(self) -> Box:
        min_mm, max_mm = (tuple(float(planes_mm[side]) for planes_mm in self.planes_mm) for side in (0, -1))
        return Box(material="air", min_mm=min_mm, max_mm=max_mm)


def _parse_vector(name: str, value: ArrayLike, lengths: tuple[int, ...], remedy: str) -> Floats:
    try:
        vector = np.atleast_1d(np.asarray(value, float))
    except (TypeError, ValueError) as error:
        raise InputError(name, f"is {value!r}", remedy) from error
    if vector.ndim > 1 or len(vector) not in lengths or not np.isfinite(vector).all():
        raise InputError(name, f"is {value!r}", remedy)
    return vector


def remove_replaced_bodies(layout: Layout, grid: VoxelGrid, antenna_bodies: Sequence[Body]) -> Layout:
    """Return `layout` without the dielectrics that the maps replace entirely, and without the options that S ignores.

    A dielectric that may cut metal stays. Symmetry planes are removed, because the maps need not be symmetric.
    """
    axes, grid_bounds = slice(len(grid.shape)), grid.box.get_bounds()
    bodies: list[Body] = []
    for body in layout.bodies:
        bounds = body.geometry.get_extended_bounds()
        is_inside = np.allclose(np.clip(bounds, *grid_bounds)[:, axes], bounds[:, axes])
        may_cut_metal = any(
            other.is_metal and has_overlap(other.geometry.get_extended_bounds(), bounds) for other in bodies
        )
        if body in antenna_bodies:
            bodies.append(body)
        elif body.is_metal or may_cut_metal or not is_inside:
            bodies.append(replace(body, is_inclusion=False))
    layout = replace(layout, bodies=tuple(bodies), zones=(), fields=None, calibration=(), symmetry=Symmetry())
    materials = {name: material for name, material in layout.materials.items() if name in layout.used_material_names}
    return replace(layout, materials=materials, sampled_materials=frozenset())


def fill_grid(layout: Layout, grid: VoxelGrid, material: str, antenna_bodies: Sequence[Body] = ()) -> Layout:
    """Return the dielectrics of `layout`, with `material` in all of the grid that `antenna_bodies` do not occupy."""
    filling = Body(GRID_NAME, grid.box, MixtureTable.from_material(material))
    bodies = sorted([*layout.bodies, filling], key=lambda body: body in antenna_bodies)
    return replace(layout, bodies=tuple(body for body in bodies if not body.is_metal))
