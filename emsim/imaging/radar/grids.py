"""The points of a radar image, and the part of them that the antennas enclose."""

import numpy as np
from scipy.spatial import KDTree

from emsim.core.constants import MM, Floats
from emsim.core.errors import InputError
from emsim.imaging.radar.channels import POSITION_TOLERANCE_M, AntennaArray, Channels

Axes = tuple[Floats, ...]
"""The voxel centres along x, y and, in 3D, z, in metres."""

MAX_VOXEL_COUNT = 2**24
_MAX_DEFAULT_SIZE_M = 0.2
_VOXELS_PER_WAVELENGTH = 6
_DEFAULT_COUNT_LIMITS = {2: (80, 200), 3: (32, 64)}
"""The fewest and the most voxels along an axis, by the number of imaged dimensions."""
_ENCLOSED_FRACTION = 0.95
_FULL_DEPTH_FRACTION = 0.4
_RIM_FRACTION = 0.1
"""The rim of a cup of antennas lies this fraction of its radius beyond its centre."""


def build_axes(channels: Channels, min_wavelength_m: float, size_m: float | None, voxel_m: float | None) -> Axes:
    """Return a square or cube about the array's centre.

    One antenna, or one pair, that moves round a ring cannot tell a height from a delay. If that ring is normal to a
    coordinate axis, the image is its plane.
    """
    array = channels.array
    has_one_ring = (
        array.is_planar
        and channels.is_symmetric
        and np.diff(channels.group_offsets).min() > 4
        and len(channels) <= 2 * len(array.positions_m)
    )
    is_flat = np.arange(3) >= array.dimension_count
    if has_one_ring:
        is_flat = np.abs(array.axis) > 0.9999
    if size_m is None:
        size_m = min(2 * float(array.radii_m[array.is_receiver].max()), _MAX_DEFAULT_SIZE_M)
    if size_m < POSITION_TOLERANCE_M:
        raise InputError("image_size_mm", f"cannot be {size_m / MM:.3g}", "Give a size of at least 2 mm.")
    dimension_count = 3 - int(np.count_nonzero(is_flat))
    if voxel_m:
        if (size_m / voxel_m + 1) > MAX_VOXEL_COUNT ** (1 / dimension_count) or voxel_m > size_m / 2:
            remedy = (
                f"Give a size that divides {size_m / MM:g} mm into at least 2 and at most {MAX_VOXEL_COUNT:,} voxels."
            )
            raise InputError("voxel_mm", f"cannot be {voxel_m / MM:g}", remedy)
        count = round(size_m / voxel_m)
    else:
        count = round(
            np.clip(size_m / min_wavelength_m * _VOXELS_PER_WAVELENGTH, *_DEFAULT_COUNT_LIMITS[dimension_count])
        )
    offsets_m = (np.arange(count) - (count - 1) / 2) * (voxel_m or size_m / count)
    centre_m = array.centre_m.round(3) + 0.0
    axes_m = [np.array([array.centre_m[i]]) if is_flat[i] else centre_m[i] + offsets_m for i in range(3)]
    return tuple(axes_m[: array.dimension_count])


def list_points(axes_m: Axes) -> Floats:
    """Return the voxel centres as (point, 3), in C order."""
    points_m = np.stack(np.meshgrid(*axes_m, indexing="ij"), axis=-1).reshape(-1, len(axes_m))
    return np.pad(points_m, ((0, 0), (0, 3 - len(axes_m))))


def compute_depths(array: AntennaArray, points_m: Floats, has_chest_wall: bool) -> Floats:
    """Return each point's distance from the antennas' surface and the chest wall, over 0.4 of the array's radius.

    The result is at most 1. It is 0 where the array cannot see tissue. Unless it `has_chest_wall`, a cup may hold a
    body that extends beyond its rim.
    """
    if array.fitted_centre_m is None:  # a planar scan cannot tell its two sides apart, so the origin's side is imaged
        offsets_m = array.positions_m - array.positions_m.mean(axis=0)
        normal = np.linalg.eigh(offsets_m[:, : array.dimension_count].T @ offsets_m[:, : array.dimension_count])[1][
            :, 0
        ]
        normal = np.pad(normal, (0, 3 - len(normal)))
        distance_m = array.positions_m.mean(axis=0) @ normal
        is_flat = np.abs(offsets_m @ normal).max() < POSITION_TOLERANCE_M < abs(distance_m)
        is_flat = is_flat and np.linalg.matrix_rank(offsets_m, POSITION_TOLERANCE_M) == array.dimension_count - 1
        return 1.0 * (points_m @ normal / distance_m < 1) if is_flat else np.ones(len(points_m))
    offsets_m, radii_m = points_m - array.centre_m, array.radii_m[array.is_receiver]
    limits_m = radii_m.min()
    if np.ptp(radii_m) > POSITION_TOLERANCE_M:  # the array conforms to the body
        directions = offsets_m / np.maximum(np.linalg.norm(offsets_m, axis=1, keepdims=True), 1e-9)
        limits_m = radii_m[KDTree(array.directions[array.is_receiver]).query(directions)[1]]
    distances_m = np.linalg.norm(offsets_m, axis=1)
    depths_m = np.where(distances_m < _ENCLOSED_FRACTION * limits_m, limits_m - distances_m, 0)
    side = np.sign(array.heights_m.mean())
    if not array.is_planar and np.min(side * array.heights_m) > -POSITION_TOLERANCE_M:
        rim_distances_m = side * offsets_m @ array.axis + _RIM_FRACTION * radii_m.mean()
        min_depth_m = 0 if has_chest_wall else 2 * _RIM_FRACTION * radii_m.mean()
        depths_m = np.minimum(depths_m, np.maximum(rim_distances_m, min_depth_m))
    return np.asarray(np.clip(depths_m / (_FULL_DEPTH_FRACTION * radii_m.mean()), 0, 1))
