"""The averaging cubes of IEC/IEEE 62704-1. They depend only on the tissue and the mass, so all fields share them.

The first pass centres a cube on each voxel. The second gives flush cubes, which share a face with the voxel, to the
voxels that no valid centred cube contains. In the kernels, a, b and c are cell indices along x, y and z, as are i, j
and k; the suffixes 0 and 1 mark the start and the end of a range, and half_mm is half the side of a cube.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from emsim.core import compilation
from emsim.core.compilation import compile_inline, compile_kernel
from emsim.core.constants import Array, Floats, Integers, Mask
from emsim.core.errors import InputError
from emsim.core.machine import get_core_count
from emsim.exposure import summed_volume_table
from emsim.exposure.summed_volume_table import MeshAxes, build_summed_volume_table, locate_cell, make_mesh_axes, sum_box
from emsim.geometry.base import compute_midpoints

_MAX_BACKGROUND_FRACTION = 0.1  # of the volume of a valid centred cube
_MAX_VOLUME_RATIO = 1.05  # relative to the smallest of a voxel's six flush cubes
_CONTAINED_FRACTION = 0.999  # a cube contains a voxel if it covers more than this fraction of the voxel's volume
_FLUSH_CHUNK_SIZE = 1024  # voxels


@dataclass(frozen=True, eq=False)
class AveragingCubes:
    axes: MeshAxes
    mass_kg: float
    centred_sides_mm: Floats
    """The side of each voxel's valid centred cube, or 0."""
    flush_voxels: Integers
    """(n, 3): the voxel of each flush cube. No valid centred cube contains these voxels."""
    flush_corners_mm: Floats
    """(low or high corner, n, 3): the corners of the flush cubes."""

    def compute_centred_corners(self, voxels: Integers) -> Floats:
        """Return the corners in mm of the centred cubes of `voxels`, as (low or high corner, n, 3)."""
        centres_mm = np.column_stack([compute_midpoints(self.axes.lines[axis])[voxels[:, axis]] for axis in range(3)])
        return np.asarray(centres_mm + np.multiply.outer([-0.5, 0.5], self.centred_sides_mm[*voxels.T, None]))


def run_parallel_ranges(process_range: Callable[[int, int], object], item_count: int) -> None:
    """Call `process_range(start, stop)` on all cores, for consecutive ranges of 4 indices up to `item_count`."""
    with ThreadPoolExecutor(get_core_count()) as pool:
        list(pool.map(lambda start: process_range(start, min(start + 4, item_count)), range(0, item_count, 4)))


def require_mass(total_kg: float, mass_kg: float) -> None:
    if total_kg < mass_kg:
        cause = f"weighs {1e3 * total_kg:.3g} g, which is too little for a cube of {1e3 * mass_kg:g} g"
        raise InputError("the tissue", cause, "Make the phantom larger, and check its units.")


def make_cubes(
    lines_mm: Sequence[Floats], masses_kg: Floats, volumes_mm3: Floats, is_tissue: Mask, mass_kg: float
) -> AveragingCubes:
    """Return the cubes of `mass_kg` for the voxels in `is_tissue`, from each voxel's tissue mass and tissue volume."""
    axes, mass_table = make_mesh_axes(lines_mm), build_summed_volume_table(masses_kg)
    require_mass(total_kg := mass_table[-1, -1, -1], mass_kg)
    volume_table, sides_mm = build_summed_volume_table(volumes_mm3), np.zeros(is_tissue.shape)
    initial_side_mm = (mass_kg * volume_table[-1, -1, -1] / total_kg) ** (1 / 3)
    run_parallel_ranges(
        lambda start, stop: _find_centred_cubes(
            mass_table, volume_table, axes, is_tissue, mass_kg, initial_side_mm, start, stop, sides_mm
        ),
        len(sides_mm),
    )
    uncovered_voxels = np.argwhere(is_tissue & (sides_mm == 0) & ~compute_covering_maxima(axes, sides_mm, sides_mm > 0))
    corners_mm = np.empty((2, len(uncovered_voxels), 6, 3))
    run_parallel_ranges(
        lambda start, stop: _find_flush_cubes(
            mass_table,
            axes,
            uncovered_voxels,
            mass_kg,
            initial_side_mm,
            _FLUSH_CHUNK_SIZE * start,
            _FLUSH_CHUNK_SIZE * stop,
            corners_mm,
        ),
        -(-len(uncovered_voxels) // _FLUSH_CHUNK_SIZE),
    )
    cube_volumes_mm3 = (corners_mm[1, ..., 0] - corners_mm[0, ..., 0]) ** 3
    keep_mask = cube_volumes_mm3 <= _MAX_VOLUME_RATIO * np.fmin.reduce(cube_volumes_mm3, axis=1, keepdims=True)
    if not keep_mask.any() and not sides_mm.any():
        raise InputError("the tissue", f"contains no averaging cube of {1e3 * mass_kg:g} g", "Make the phantom larger.")
    return AveragingCubes(axes, mass_kg, sides_mm, uncovered_voxels[keep_mask.nonzero()[0]], corners_mm[:, keep_mask])


@compile_inline
def _solve_cube_side(
    mass_table: Array,
    axes: MeshAxes,
    anchor_mm: tuple[float, float, float],
    anchor_fractions: tuple[float, float, float],
    mass_kg: float,
    side_mm: float,
) -> float:
    """Return the side in mm of the cube that contains `mass_kg`, or NaN if there is none.

    The cube of side s has its low corner at `anchor_mm` - s·`anchor_fractions`, and contains the mass m(s). The
    equation (m(s) / `mass_kg`)^(1/3) = 1 is nearly linear in s. It is solved by the secant method from `side_mm`, with
    bisection or doubling where a step would leave the bracket.
    """
    (x, y, z), (x_fraction, y_fraction, z_fraction) = anchor_mm, anchor_fractions
    lower_mm, upper_mm, previous_side_mm, previous_root = 0.0, np.inf, 0.0, 0.0
    for _ in range(200):
        x0, y0, z0 = x - x_fraction * side_mm, y - y_fraction * side_mm, z - z_fraction * side_mm
        mass_ratio = sum_box(mass_table, axes, x0, y0, z0, x0 + side_mm, y0 + side_mm, z0 + side_mm) / mass_kg
        if abs(mass_ratio - 1) < 1e-8 or upper_mm - lower_mm < 1e-12 * side_mm:
            return side_mm
        if mass_ratio > 1:
            upper_mm = side_mm
        elif (
            side_mm * min(axes.steps_per_mm[0], axes.steps_per_mm[1], axes.steps_per_mm[2])
            > 2 * axes.cell_lookup.shape[1]
        ):
            break
        else:
            lower_mm = side_mm
        cube_root = np.cbrt(mass_ratio)
        step_mm = (1 - cube_root) * (side_mm - previous_side_mm) / (cube_root - previous_root)
        previous_side_mm, previous_root, side_mm = side_mm, cube_root, side_mm + step_mm
        if not lower_mm < side_mm < min(upper_mm, 3 * previous_side_mm):
            side_mm = (lower_mm + upper_mm) / 2 if upper_mm < np.inf else 2 * previous_side_mm
    return float(np.nan)


@compile_inline
def _has_tissue_on_all_faces(volume_table: Array, axes: MeshAxes, x: float, y: float, z: float, half_mm: float) -> bool:
    """Return whether all six faces of the outermost shell of voxels that the cube at (x, y, z) reaches have tissue."""
    lines, half_mm = axes.lines, half_mm * (1 - 1e-9)
    for axis, centre_mm in ((0, x), (1, y), (2, z)):
        if centre_mm - half_mm < lines[axis, 0] or centre_mm + half_mm > lines[axis, axes.cell_counts[axis]]:
            return False
    i0 = locate_cell(axes, 0, x - half_mm)[0]
    j0 = locate_cell(axes, 1, y - half_mm)[0]
    k0 = locate_cell(axes, 2, z - half_mm)[0]
    i1 = locate_cell(axes, 0, x + half_mm)[0] + 1
    j1 = locate_cell(axes, 1, y + half_mm)[0] + 1
    k1 = locate_cell(axes, 2, z + half_mm)[0] + 1
    for a0, a1, b0, b1, c0, c1 in (
        (i0, i0 + 1, j0, j1, k0, k1), (i1 - 1, i1, j0, j1, k0, k1),
        (i0, i1, j0, j0 + 1, k0, k1), (i0, i1, j1 - 1, j1, k0, k1),
        (i0, i1, j0, j1, k0, k0 + 1), (i0, i1, j0, j1, k1 - 1, k1),
    ):  # fmt: skip
        upper_sum = (
            volume_table[a1, b1, c1] - volume_table[a1, b1, c0] - volume_table[a1, b0, c1] + volume_table[a1, b0, c0]
        )
        lower_sum = (
            volume_table[a0, b1, c1] - volume_table[a0, b1, c0] - volume_table[a0, b0, c1] + volume_table[a0, b0, c0]
        )
        if upper_sum - lower_sum < 1e-12 * volume_table[-1, -1, -1]:
            return False
    return True


@compile_kernel(summed_volume_table, compilation, _nrt=False)
def _find_centred_cubes(
    mass_table: Array,
    volume_table: Array,
    axes: MeshAxes,
    is_tissue: Array,
    mass_kg: float,
    initial_side_mm: float,
    start: int,
    stop: int,
    sides_mm: Array,
) -> None:
    """Write to `sides_mm` the side of each valid centred cube, for the x indices from `start` to `stop`."""
    lines = axes.lines
    for i in range(start, stop):
        for j in range(is_tissue.shape[1]):
            side_mm, x, y = initial_side_mm, (lines[0, i] + lines[0, i + 1]) / 2, (lines[1, j] + lines[1, j + 1]) / 2
            for k in range(is_tissue.shape[2]):
                if is_tissue[i, j, k]:
                    z = (lines[2, k] + lines[2, k + 1]) / 2
                    side_mm = _solve_cube_side(mass_table, axes, (x, y, z), (0.5, 0.5, 0.5), mass_kg, side_mm)
                    half_mm = side_mm / 2
                    if np.isnan(side_mm):
                        side_mm = initial_side_mm
                    elif _has_tissue_on_all_faces(volume_table, axes, x, y, z, half_mm):
                        tissue_mm3 = sum_box(
                            volume_table,
                            axes,
                            x - half_mm,
                            y - half_mm,
                            z - half_mm,
                            x + half_mm,
                            y + half_mm,
                            z + half_mm,
                        )
                        sides_mm[i, j, k] = side_mm * (tissue_mm3 >= (1 - _MAX_BACKGROUND_FRACTION) * side_mm**3)


@compile_kernel(summed_volume_table, compilation)
def _find_flush_cubes(
    mass_table: Array,
    axes: MeshAxes,
    voxels: Array,
    mass_kg: float,
    initial_side_mm: float,
    start: int,
    stop: int,
    corners_mm: Array,
) -> None:
    """Write to `corners_mm` six cubes for each of `voxels[start:stop]`, one flush with each face of the voxel."""
    anchor_mm, anchor_fractions, sides_mm = np.empty(3), np.empty(3), np.full(6, initial_side_mm)
    for i in range(start, min(stop, len(voxels))):
        for face in range(6):
            for axis in range(3):
                anchor_fractions[axis] = face % 2 if axis == face // 2 else 0.5
                low_mm, high_mm = axes.lines[axis, voxels[i, axis]], axes.lines[axis, voxels[i, axis] + 1]
                anchor_mm[axis] = low_mm + anchor_fractions[axis] * (high_mm - low_mm)
            side_mm = _solve_cube_side(
                mass_table,
                axes,
                (anchor_mm[0], anchor_mm[1], anchor_mm[2]),
                (anchor_fractions[0], anchor_fractions[1], anchor_fractions[2]),
                mass_kg,
                sides_mm[face],
            )
            sides_mm[face] = initial_side_mm if np.isnan(side_mm) else side_mm
            for axis in range(3):
                corners_mm[0, i, face, axis] = anchor_mm[axis] - anchor_fractions[axis] * side_mm
                corners_mm[1, i, face, axis] = corners_mm[0, i, face, axis] + side_mm


def compute_covering_maxima(axes: MeshAxes, sides_mm: Floats, values: Array) -> Array:
    """For each voxel without a valid cube, return the maximum of `values` over the valid cubes that contain it, or 0.

    A cube's voxels are the union of eight blocks whose sides are powers of two, so the maximum filter for each block
    size needs only a few shifts of one array.
    """
    maxima = np.zeros_like(values)
    voxel_ranges = _find_covered_ranges(axes, sides_mm, build_summed_volume_table(sides_mm == 0), values, maxima)
    block_exponents = np.log2(voxel_ranges[:, 3:6] - voxel_ranges[:, :3]).astype(np.int8)
    block_codes = block_exponents.astype(np.int16) @ np.array([1024, 32, 1], np.int16)
    for block_code in np.flatnonzero(np.bincount(block_codes)):
        has_block_code = block_codes == block_code
        _propagate_block_maxima(
            voxel_ranges[has_block_code],
            2 ** block_exponents[has_block_code.argmax()].astype(int),
            values.ravel(),
            maxima,
        )
    return maxima


@compile_kernel(summed_volume_table, compilation)
def _find_covered_ranges(axes: MeshAxes, sides_mm: Array, cubeless_table: Array, values: Array, maxima: Array) -> Array:
    """Return the voxel ranges of the valid cubes that contain a voxel without a cube.

    Each row holds the start index (3), the stop index (3) and the flat index of the cube's centre voxel. A cube whose
    contained voxels do not form a box gets no row; its value is written directly to `maxima`. `cubeless_table` is the
    summed volume table of the voxels without a valid cube.
    """
    ranges, row_count, lines = np.empty((np.count_nonzero(sides_mm), 7), np.int32), 0, axes.lines
    end_fractions = np.empty((2, 3))
    for i, j, k in np.ndindex(sides_mm.shape):
        if not sides_mm[i, j, k]:
            continue
        for axis, cell_index in ((0, i), (1, j), (2, k)):
            centre_mm, half_mm = (lines[axis, cell_index] + lines[axis, cell_index + 1]) / 2, sides_mm[i, j, k] / 2
            first_cell, outside_fraction = locate_cell(axes, axis, centre_mm - half_mm)
            last_cell, inside_fraction = locate_cell(axes, axis, centre_mm + half_mm)
            end_fractions[0, axis] = 1 - outside_fraction if 1 - outside_fraction > _CONTAINED_FRACTION else 1
            end_fractions[1, axis] = inside_fraction if inside_fraction > _CONTAINED_FRACTION else 1
            ranges[row_count, axis] = first_cell + (1 - outside_fraction <= _CONTAINED_FRACTION)
            ranges[row_count, 3 + axis] = last_cell + (inside_fraction > _CONTAINED_FRACTION)
        a0, b0, c0 = ranges[row_count, 0], ranges[row_count, 1], ranges[row_count, 2]
        a1, b1, c1 = ranges[row_count, 3], ranges[row_count, 4], ranges[row_count, 5]
        upper_sum = (
            cubeless_table[a1, b1, c1]
            - cubeless_table[a1, b1, c0]
            - cubeless_table[a1, b0, c1]
            + cubeless_table[a1, b0, c0]
        )
        lower_sum = (
            cubeless_table[a0, b1, c1]
            - cubeless_table[a0, b1, c0]
            - cubeless_table[a0, b0, c1]
            + cubeless_table[a0, b0, c0]
        )
        if upper_sum <= lower_sum or min(a1 - a0, b1 - b0, c1 - c0) < 1:
            continue
        if (
            min(end_fractions[0, 0], end_fractions[1, 0])
            * min(end_fractions[0, 1], end_fractions[1, 1])
            * min(end_fractions[0, 2], end_fractions[1, 2])
            > _CONTAINED_FRACTION
        ):
            ranges[row_count, 6] = (i * sides_mm.shape[1] + j) * sides_mm.shape[2] + k
            row_count += 1
            continue
        for a, b, c in np.ndindex(a1 - a0, b1 - b0, c1 - c0):  # only some edge or corner voxels are not contained
            volume_fraction = 1.0
            for axis, offset, cell_count in ((0, a, a1 - a0), (1, b, b1 - b0), (2, c, c1 - c0)):
                volume_fraction *= (end_fractions[0, axis] if offset == 0 else 1) * (
                    end_fractions[1, axis] if offset == cell_count - 1 else 1
                )
            if volume_fraction > _CONTAINED_FRACTION:
                maxima[a0 + a, b0 + b, c0 + c] = max(maxima[a0 + a, b0 + b, c0 + c], values[i, j, k])
    return ranges[:row_count]


def _propagate_block_maxima(voxel_ranges: Integers, block_shape: Integers, values: Array, maxima: Array) -> None:
    """Raise `maxima` to each cube's value over its voxel range, for cubes that all have the same `block_shape`."""
    start, stop = voxel_ranges[:, :3].min(axis=0), voxel_ranges[:, 3:6].max(axis=0)
    origin_values = np.zeros(stop - start, values.dtype)
    _mark_block_origins(voxel_ranges, start, block_shape, values, origin_values)
    for axis, block_size in enumerate(block_shape):
        axis_view = np.moveaxis(origin_values, axis, 0)
        for shift in 2 ** np.arange(int(np.log2(block_size))):
            np.maximum(axis_view[shift:], axis_view[:-shift], out=axis_view[shift:])
    window = maxima[tuple(map(slice, start, stop))]
    np.maximum(window, origin_values, out=window)


@compile_kernel()
def _mark_block_origins(ranges: Array, start: Array, block_shape: Array, values: Array, origin_values: Array) -> None:
    """Raise `origin_values` to each cube's value at the first voxel of each of its eight blocks."""
    for row in range(len(ranges)):
        for i in (ranges[row, 0] - start[0], ranges[row, 3] - block_shape[0] - start[0]):
            for j in (ranges[row, 1] - start[1], ranges[row, 4] - block_shape[1] - start[1]):
                for k in (ranges[row, 2] - start[2], ranges[row, 5] - block_shape[2] - start[2]):
                    origin_values[i, j, k] = max(origin_values[i, j, k], values[ranges[row, 6]])


@compile_kernel(summed_volume_table, compilation, _nrt=False, fastmath=True)
def sum_centred_cubes(table: Array, axes: MeshAxes, sides_mm: Array, start: int, stop: int, out: Array) -> None:
    """Write to `out` the sum over each valid centred cube, for the x indices from `start` to `stop`.

    Each sum is at least 1e-300, so that 0 identifies the voxels without a valid cube.
    """
    lines = axes.lines
    for i in range(start, stop):
        for j in range(sides_mm.shape[1]):
            x, y = (lines[0, i] + lines[0, i + 1]) / 2, (lines[1, j] + lines[1, j + 1]) / 2
            for k in range(sides_mm.shape[2]):
                if sides_mm[i, j, k]:
                    z, half_mm = (lines[2, k] + lines[2, k + 1]) / 2, sides_mm[i, j, k] / 2
                    cube_sum = sum_box(
                        table, axes, x - half_mm, y - half_mm, z - half_mm, x + half_mm, y + half_mm, z + half_mm
                    )
                    out[i, j, k] = max(cube_sum, 1e-300)
