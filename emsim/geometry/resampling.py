"""Cropping, rotation and resampling of a voxel volume."""

from dataclasses import replace
from itertools import product

import numpy as np

from emsim.core.constants import AXES, Floats, Integers
from emsim.geometry.base import Face
from emsim.geometry.volume import Volume

FACES: tuple[Face, ...] = ("-x", "+x", "-y", "+y", "-z", "+z")


def find_occupied_faces(material_indices: Integers) -> tuple[Face, ...]:
    """Return the faces of the array that contain a non-zero voxel."""
    return tuple(face for face in FACES if material_indices.take(-(face[0] == "+"), AXES.index(face[1])).any())


def crop_volume(volume: Volume, bounds: Floats) -> Volume:
    """Return the voxels of `volume` whose centres lie within `bounds`."""
    start, stop = np.clip(
        np.round((bounds - volume.origin_mm) / volume.voxel_mm), 0, volume.material_indices.shape
    ).astype(int)
    material_indices = volume.material_indices[tuple(map(slice, start, stop))].copy()
    return replace(volume, material_indices=material_indices, origin_mm=volume.origin_mm + start * volume.voxel_mm)


def rotate_bounds(bounds: Floats, rotation_matrix: Floats) -> Floats:
    """Return the bounds of the box `bounds` after its rotation about the origin."""
    corners = np.array(list(product(*bounds.T))) @ rotation_matrix.T
    return np.array([corners.min(axis=0), corners.max(axis=0)])


def compute_resampled_shape(volume: Volume, rotation_matrix: Floats, voxel_mm: float) -> Floats:
    return np.asarray(
        np.maximum(np.ceil(np.ptp(rotate_bounds(volume.get_bounds(), rotation_matrix), axis=0) / voxel_mm - 1e-6), 1)
    )


def resample_volume(volume: Volume, rotation_matrix: Floats, voxel_mm: float, fill_value: int = 0) -> Volume:
    """Rotate `volume` about the origin, and resample it onto cubic voxels by nearest neighbour.

    Points outside its extended bounds become `fill_value`.
    """
    from scipy import ndimage

    shape = compute_resampled_shape(volume, rotation_matrix, voxel_mm).astype(int)
    origin_mm = rotate_bounds(volume.get_bounds(), rotation_matrix).mean(axis=0) - shape * voxel_mm / 2
    pad_widths = [[int(face not in volume.unbounded) for face in FACES[2 * axis : 2 * axis + 2]] for axis in range(3)]
    padded_indices = np.pad(volume.material_indices, pad_widths, constant_values=fill_value)
    matrix = rotation_matrix.T / volume.voxel_mm[:, None]
    offset = matrix @ (origin_mm + voxel_mm / 2) - volume.origin_mm / volume.voxel_mm - 0.5 + np.array(pad_widths)[:, 0]
    material_indices = ndimage.affine_transform(
        padded_indices, matrix * voxel_mm, offset, tuple(shape), order=0, mode="nearest"
    )
    return Volume(material_indices, origin_mm, np.full(3, voxel_mm))
