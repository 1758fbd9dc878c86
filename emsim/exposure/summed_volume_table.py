"""Sums over arbitrary boxes on a graded mesh, from a table of cumulative sums.

The table T, interpolated trilinearly between the nodes, is the sum over all space below a point. The sum over a box is
therefore Σ ±T(corner) over its eight corners, with the sign reversed for each low coordinate. A cell that the box cuts
counts by its volume fraction inside. Coordinates are in mm, and the suffixes 0 and 1 mark the low and high corner.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emsim.core.compilation import compile_inline, compile_kernel
from emsim.core.constants import Array, Floats


class MeshAxes(NamedTuple):
    """The mesh lines, with a lookup table from a coordinate to its cell."""

    lines: Array  # (axis, n), padded with the last line
    cell_counts: Array
    cell_lookup: Array  # (axis, n): the cell index at the start of each of n equal steps
    steps_per_mm: Array


def make_mesh_axes(lines_mm: Sequence[Floats]) -> MeshAxes:
    max_line_count = max(map(len, lines_mm))
    cell_lookup = [
        axis_lines.searchsorted(np.linspace(axis_lines[0], axis_lines[-1], 4 * max_line_count + 1), "right") - 1
        for axis_lines in lines_mm
    ]
    cell_counts = np.array([len(axis_lines) - 1 for axis_lines in lines_mm])
    return MeshAxes(
        np.array(
            [
                np.pad(np.asarray(axis_lines, float), (0, max_line_count - len(axis_lines)), "edge")
                for axis_lines in lines_mm
            ]
        ),
        cell_counts,
        np.minimum(cell_lookup, cell_counts[:, None] - 1),
        np.array([4 * max_line_count / (axis_lines[-1] - axis_lines[0]) for axis_lines in lines_mm], float),
    )


@compile_kernel()
def build_summed_volume_table(cell_values: Array) -> Array:
    """Return the table whose element (i, j, k) is the sum of `cell_values[:i, :j, :k]`."""
    nx, ny, nz = cell_values.shape
    table = np.zeros((nx + 1, ny + 1, nz + 1))
    for i in range(nx):
        for j in range(ny):
            row_sum = 0.0
            for k in range(nz):
                row_sum += cell_values[i, j, k]
                table[i + 1, j + 1, k + 1] = (
                    row_sum + (table[i + 1, j, k + 1] - table[i, j, k + 1]) + table[i, j + 1, k + 1]
                )
    return table


@compile_inline
def locate_cell(axes: MeshAxes, axis: int, position_mm: float) -> tuple[int, float]:
    """Return the index of the cell nearest to `position_mm`, and the position as a fraction of that cell's width."""
    lines, last_cell = axes.lines, axes.cell_counts[axis] - 1
    position_mm = min(max(position_mm, lines[axis, 0]), lines[axis, last_cell + 1])
    cell_index = axes.cell_lookup[axis, int((position_mm - lines[axis, 0]) * axes.steps_per_mm[axis])]
    while cell_index < last_cell and lines[axis, cell_index + 1] <= position_mm:
        cell_index += 1
    return cell_index, (position_mm - lines[axis, cell_index]) / (lines[axis, cell_index + 1] - lines[axis, cell_index])


@compile_inline
def _sum_along_z(table: Array, i: int, j: int, k0: int, s0: float, k1: int, s1: float) -> float:
    """Return the difference of `table[i, j]` between the fractional indices k1 + s1 and k0 + s0."""
    row, column, low_index, high_index = np.uintp(i), np.uintp(j), np.uintp(k0), np.uintp(k1)
    low_sum, high_sum = table[row, column, low_index], table[row, column, high_index]
    return float(
        high_sum
        - low_sum
        + s1 * (table[row, column, high_index + np.uintp(1)] - high_sum)
        - s0 * (table[row, column, low_index + np.uintp(1)] - low_sum)
    )


@compile_inline
def sum_box(table: Array, axes: MeshAxes, x0: float, y0: float, z0: float, x1: float, y1: float, z1: float) -> float:
    """Return the sum over the box from (x0, y0, z0) to (x1, y1, z1).

    The indices i, j and k are the corners' cells, and p, q and s are the corners' fractions of those cells.
    """
    (i0, p0), (i1, p1) = locate_cell(axes, 0, x0), locate_cell(axes, 0, x1)
    (j0, q0), (j1, q1) = locate_cell(axes, 1, y0), locate_cell(axes, 1, y1)
    (k0, s0), (k1, s1) = locate_cell(axes, 2, z0), locate_cell(axes, 2, z1)
    total = 0.0
    for i, weight in ((i0, p0 - 1), (i0 + 1, -p0), (i1, 1 - p1), (i1 + 1, p1)):
        low_y_term = (q0 - 1) * _sum_along_z(table, i, j0, k0, s0, k1, s1) - q0 * _sum_along_z(
            table, i, j0 + 1, k0, s0, k1, s1
        )
        high_y_term = (1 - q1) * _sum_along_z(table, i, j1, k0, s0, k1, s1) + q1 * _sum_along_z(
            table, i, j1 + 1, k0, s0, k1, s1
        )
        total += weight * (low_y_term + high_y_term)
    return total


@compile_kernel(fastmath=True)
def sum_boxes(table: Array, axes: MeshAxes, lows_mm: Array, highs_mm: Array) -> Array:
    sums = np.empty(len(lows_mm))
    for i in range(len(lows_mm)):
        sums[i] = sum_box(
            table, axes, lows_mm[i, 0], lows_mm[i, 1], lows_mm[i, 2], highs_mm[i, 0], highs_mm[i, 1], highs_mm[i, 2]
        )
    return sums
