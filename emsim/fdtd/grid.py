"""The Yee grid: mesh lines, and the nodes and edges that they define."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from emsim.core.constants import Floats, Integers
from emsim.fdtd.kernels.lanes import LANES
from emsim.geometry.base import compute_midpoints

UNIT_STEPS = np.eye(3, dtype=int)


@dataclass(frozen=True, eq=False)
class Grid:
    """Mesh lines in mm, including those of the absorbing layer.

    E along an axis lies on the edge from node (i, j, k) to the next node along that axis. H lies on the face that is
    normal to the axis and has that node as its lowest corner. An array of edges has the rows (component, i, j, k).
    """

    lines: tuple[Floats, ...]
    absorber_cell_counts: Integers
    """The number of absorbing cells at the low and high end of each axis: (side, axis)."""
    limiting_feature: str = ""
    """The name of the feature that requires the smallest cell, and therefore limits the time step."""
    boxes: tuple["SubgridBox", ...] = ()
    """The parts of this grid that subgrids replace."""

    def list_grids(self) -> list["Grid"]:
        """Return this grid, followed by its subgrids."""
        return [self, *(box.grid for box in self.boxes)]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(lines) - 1 for lines in self.lines)

    @property
    def chunk_shape(self) -> tuple[int, int, int]:
        nx, ny, nz = self.shape
        return nx, ny, -(-nz // LANES)

    @property
    def cell_count(self) -> int:
        return prod(self.shape)

    def get_cell_widths(self, axis: int) -> Floats:
        return np.diff(self.lines[axis])

    def get_dual_widths(self, axis: int) -> Floats:
        """Return the width in mm of each node's dual cell, which is half of each adjacent cell."""
        return np.convolve(self.get_cell_widths(axis), [0.5, 0.5])

    def get_interior_bounds(self) -> Floats:
        """Return the bounds in mm of the domain without the absorbing layer: (side, axis)."""
        low_cell_counts, high_cell_counts = self.absorber_cell_counts
        return np.array(
            [lines[[low_cell_counts[axis], -1 - high_cell_counts[axis]]] for axis, lines in enumerate(self.lines)]
        ).T

    def get_node_positions(self, nodes: Integers) -> Floats:
        """Return the positions in mm of `nodes`, an index array of shape (..., 3)."""
        return np.stack([lines[nodes[..., axis]] for axis, lines in enumerate(self.lines)], axis=-1)

    def get_cell_sizes(self, nodes: Integers) -> Floats:
        """Return the size in mm of the cell whose lowest corner is each node, or of the nearest cell."""
        return np.stack([self.get_cell_widths(axis).take(nodes[..., axis], mode="clip") for axis in range(3)], axis=-1)

    def get_dual_sizes(self, nodes: Integers) -> Floats:
        """Return the size in mm of each node's dual cell."""
        return np.stack([self.get_dual_widths(axis)[nodes[..., axis]] for axis in range(3)], axis=-1)

    def get_edge_sizes(self, edges: Integers) -> tuple[Floats, Floats]:
        """Return the length in mm of each edge, and the area in mm² of the dual face that it crosses."""
        is_edge_axis, dual_sizes_mm = UNIT_STEPS[edges[:, 0]] > 0, self.get_dual_sizes(edges[:, 1:])
        return self.get_cell_sizes(edges[:, 1:])[is_edge_axis], np.where(is_edge_axis, 1, dual_sizes_mm).prod(axis=1)

    def trace_path(self, start_mm: Floats, end_mm: Floats) -> Integers:
        """Return the nodes nearest to a line segment, in order. One edge joins each two successive nodes."""
        start_node, end_node = self.find_nearest_nodes(np.array([start_mm, end_mm]))
        crossings = []
        for axis, lines in enumerate(self.lines):
            dual_boundaries_mm = compute_midpoints(lines)[
                min(start_node[axis], end_node[axis]) : max(start_node[axis], end_node[axis])
            ]
            crossings += [
                (round((boundary_mm - start_mm[axis]) / (end_mm[axis] - start_mm[axis]), 9), axis)
                for boundary_mm in dual_boundaries_mm
            ]
        node_steps = UNIT_STEPS[[axis for _, axis in sorted(crossings)]] * np.sign(end_node - start_node)
        return np.asarray(start_node + np.cumsum(np.concatenate([np.zeros((1, 3), int), node_steps]), axis=0))

    def find_nearest_nodes(self, points_mm: Floats) -> Integers:
        """Return the node nearest to each point, with shape (..., 3)."""
        line_indices = [
            compute_midpoints(lines).searchsorted(points_mm[..., axis]) for axis, lines in enumerate(self.lines)
        ]
        return np.stack(line_indices, axis=-1)


@dataclass(frozen=True, eq=False)
class SubgridBox:
    """A box of a coarse grid that has its own mesh."""

    node_bounds: Integers
    """The lowest and the highest node in the coarse grid: (side, axis)."""
    grid: Grid
    """Its interior is the box. The one absorbing cell on each side is inactive."""


def list_locations(component: int, ranges: Sequence[Integers]) -> Integers:
    """Return the rows (component, i, j, k) for all combinations of the indices in `ranges`, with k varying fastest."""
    return np.stack(np.meshgrid(component, *ranges, indexing="ij"), axis=-1).reshape(-1, 4)


def get_path_edges(path: Integers) -> Integers:
    """Return the edges between the successive nodes of `path`."""
    return np.column_stack([np.abs(np.diff(path, axis=0)).argmax(axis=1), np.minimum(path[:-1], path[1:])])


def get_edge_nodes(edges: Integers) -> Integers:
    """Return the two nodes of each edge: (lower or upper, edge, axis)."""
    return np.array([edges[:, 1:], edges[:, 1:] + UNIT_STEPS[edges[:, 0]]])


def get_transverse_axes(axis: int) -> tuple[int, int]:
    """Return the two other axes, in right-handed order."""
    return (axis + 1) % 3, (axis + 2) % 3
