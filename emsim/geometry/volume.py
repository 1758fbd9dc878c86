"""A grid of voxels, or in 2D of pixels."""

from dataclasses import dataclass

import numpy as np

from emsim.core.constants import Array, Floats, Integers
from emsim.geometry.base import Face, Geometry, extend_bounds

_BLOCK_SIZE = 4


@dataclass(frozen=True, eq=False)
class Volume(Geometry):
    """Voxels whose values are local material indices from 1, with 0 for empty.

    A 2D volume has one layer, and `voxel_mm[2]` is 0. Beyond an `unbounded` face, that face's voxels repeat.
    """

    material_indices: Integers
    origin_mm: Floats
    voxel_mm: Floats
    unbounded: tuple[Face, ...] = ()

    def get_dimension_count(self) -> int:
        return 3 if self.voxel_mm[2] else 2

    def get_bounds(self) -> Floats:
        return np.array([self.origin_mm, self.origin_mm + self.voxel_mm * self.material_indices.shape])

    def get_extended_bounds(self) -> Floats:
        return extend_bounds(self.get_bounds(), self.unbounded)

    def get_boundary_planes(self, axis: int) -> Floats:
        return np.asarray(self.origin_mm[axis] + self.voxel_mm[axis] * np.arange(self.material_indices.shape[axis] + 1))

    def find_voxel_indices(self, axis: int, coordinates: Floats) -> Integers:
        """Return the index of the voxel that contains each of `coordinates` along `axis`, clamped to the volume."""
        voxel_indices = (coordinates - self.origin_mm[axis]) // (self.voxel_mm[axis] or 1)
        return np.asarray(
            np.minimum(np.maximum(voxel_indices, 0), self.material_indices.shape[axis] - 1), dtype=np.intp
        )

    def sample_material_indices(self, points: Floats) -> Integers:
        min_corner, max_corner = self.get_extended_bounds()
        material_indices = self.material_indices[
            tuple(self.find_voxel_indices(axis, points[:, axis]) for axis in range(3))
        ].astype(np.int32)
        return np.asarray(material_indices * np.all((min_corner <= points) & (points <= max_corner), axis=1))

    def estimate_signed_distance(self, x: Floats, y: Floats, z: Floats) -> Floats:
        """Return 0 inside, and outside a lower bound from the distance transform of blocks of _BLOCK_SIZE³ voxels."""
        from scipy import ndimage

        is_block_occupied = self.material_indices != 0
        for axis in range(3):
            is_block_occupied = np.logical_or.reduceat(
                is_block_occupied, np.arange(0, is_block_occupied.shape[axis], _BLOCK_SIZE), axis
            )
        distances_mm = ndimage.distance_transform_edt(
            ~ndimage.binary_dilation(is_block_occupied, np.ones((3, 3, 3))), _BLOCK_SIZE * self.voxel_mm
        )
        return np.asarray(
            -distances_mm[
                tuple(
                    self.find_voxel_indices(axis, coordinates) // _BLOCK_SIZE
                    for axis, coordinates in enumerate((x, y, z))
                )
            ]
        )

    def rasterise_materials(self, index_grid: Integers, x: Floats, y: Floats, z: Floats, material_index: int) -> None:
        grid_slices = self.find_grid_slices(x, y, z)
        voxel_indices = [
            self.find_voxel_indices(axis, coordinates[grid_slices[axis]]) for axis, coordinates in enumerate((x, y, z))
        ]
        if not all(len(axis_indices) for axis_indices in voxel_indices):
            return
        local_indices = self.material_indices[
            tuple(slice(axis_indices[0], axis_indices[-1] + 1) for axis_indices in voxel_indices)
        ]
        for axis in (2, 1, 0):
            local_indices = local_indices.take(voxel_indices[axis] - voxel_indices[axis][0], axis)
        np.add(local_indices, np.int32(material_index - 1), out=index_grid[grid_slices], where=local_indices != 0)


def find_bounding_slices(mask: Array) -> tuple[slice, ...]:
    """Return the smallest slices that contain every non-zero element of `mask`."""
    axes = range(mask.ndim)
    occupied_indices = (
        np.flatnonzero(mask.any(axis=tuple(other_axis for other_axis in axes if other_axis != axis))) for axis in axes
    )
    return tuple(slice(indices[0], indices[-1] + 1) for indices in occupied_indices)


def find_bounding_indices(mask: Array) -> Integers:
    """Return the start and stop indices, (2, axes), of `find_bounding_slices(mask)`."""
    return np.array([(axis_slice.start, axis_slice.stop) for axis_slice in find_bounding_slices(mask)]).T
