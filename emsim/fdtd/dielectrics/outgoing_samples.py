"""The points at which the edges beside curved or oblique metal sample the dielectrics."""

import numpy as np

from emsim.core.constants import Floats, Integers
from emsim.fdtd.conductors.factors import find_rows, get_keys
from emsim.fdtd.grid import UNIT_STEPS, Grid


def split_sample_points(edges: Integers, points_mm: Floats, grid: Grid) -> tuple[Floats, Floats]:
    """Return two points (2, edge, axis) for each of `points_mm`, and their weights (2, edge).

    Where the metal's surface is parallel to an axis across the edge, the points lie in the two halves of the dual cell
    along that axis. An interface in the edge's mesh plane, such as the face of a bead in a coaxial line, then gets the
    mean of its two materials. With one point it would move by half a cell.
    """
    order = get_keys(edges, grid).argsort()
    widths_mm, is_split = np.zeros((2, len(edges), 3)), np.zeros(len(edges), bool)
    for axis, step in enumerate(UNIT_STEPS):
        is_parallel = np.zeros(len(edges), bool)
        for sign in (-1, 1):
            rows = find_rows(edges[order], edges + sign * np.insert(step, 0, 0), grid)
            offsets_mm = np.delete(points_mm[order[rows]] - points_mm, axis, 1)
            is_parallel |= (rows >= 0) & np.all(np.abs(offsets_mm) < 1e-6, axis=1)
        is_parallel &= ~is_split & (edges[:, 0] != axis)
        cell_indices = edges[is_parallel, 1 + axis] - np.array([[1], [0]])
        widths_mm[:, is_parallel, axis] = grid.get_cell_widths(axis).take(cell_indices, mode="clip")
        is_split |= is_parallel
    weights = np.where(is_split, widths_mm.sum(axis=2), 1)
    return points_mm + widths_mm * np.array([-0.25, 0.25])[:, None, None], weights / weights.sum(axis=0)
