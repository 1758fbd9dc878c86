"""The coefficients that couple a subgrid to the coarse grid. `docs/theory/3d-subgrids.md` proves their passivity.

Each grid ends at the interface in a magnetic wall, so its kernel advances the tangential field there with its own part
of the dual cells: from e to e* in a substep, and from E to E* in a coarse step. The *mass* w = V / scale of an edge
is the volume V (mm³) of that part over the edge's coefficient `scale`. A *charge* q is a mass times a field.

The subgrid's tangential field is constrained to e = P·u, where u has one value for each coarse edge. P is the
interpolation of Whitney's edge elements: constant along a coarse edge, and linear across it. With the lumped masses
M = Pᵀ·w, each of the m substeps solves

    M·(u' - u) = Pᵀ·w·(e* - e) + q          u + u' = E + E* - m·q / W

for the new field u' and the charge q that enters the subgrid. W is the coarse edge's mass. Then E' = E* - Σq / W.
"""

from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from emsim.core.constants import Array, Floats, Integers
from emsim.fdtd.grid import Grid, list_locations
from emsim.fdtd.kernels.arrays import (
    COMPONENT_COUNT,
    COUPLING_COLUMN,
    EDGE_FIELDS,
    MEDIUM_COLUMN,
    NODE_POLES,
    Constants,
)
from emsim.fdtd.kernels.lanes import LANES
from emsim.fdtd.model import Subgrid
from emsim.geometry.base import compute_midpoints


class Interpolation(NamedTuple):
    """For each target position on an axis, the weights of two successive source positions."""

    target_offsets: Array  # the position's term in the flat index of a field
    lower_indices: Array
    lower_weights: Array
    upper_weights: Array


class Interface(NamedTuple):
    """A *patch* is the edges of one component on one face of the box. Its rows and columns are the face's axes."""

    patches: Array  # (patch, [start, count] of the rows and of the columns in `prolongation`, first fine edge,
    # start in `patch_edges`, coarse row count, coarse column count)
    prolongation: Interpolation  # P
    patch_edges: Array  # each patch's coarse edges, as indices into `coarse_indices`
    fine_masses: Array  # w; an edge that two patches share has half of its mass in each
    coarse_indices: Array  # into the coarse grid's flat fields
    boundary_compliances: Array  # 1 / M
    coarse_compliances: Array  # 1 / W
    charge_gains: Array  # 1 / (1/M + m/W)
    fine_coupled_indices: Array  # (n, [index into the flat fields, index of its copy in the flat couplings])
    coarse_coupled_indices: Array


class InterfaceState(NamedTuple):
    fine_fields: Array  # e
    boundary_fields: Array  # u
    coarse_fields: Array  # E
    residuals: Array  # Pᵀ·w·(e* - e)
    charges: Array  # Σq
    scratch: Array


Restriction = tuple[Interpolation, Interpolation, Interpolation, Integers]
"""The interpolation of one component along each axis, and the offsets (axis, index) of the fine positions."""


def build_interface(grid: Grid, constants: Constants, subgrid: Subgrid, fine_constants: Constants) -> Interface:
    """Return the interface between the coarse `grid` and `subgrid`, whose kernels have these constants."""
    fine_grid, (low_node, high_node) = subgrid.model.grid, subgrid.node_bounds
    fine_lines = [lines[1:-1] for lines in fine_grid.lines]
    coarse_lines = [lines[low : high + 1] for lines, low, high in zip(grid.lines, low_node, high_node, strict=True)]
    axes, fine_edges, coarse_edges = list[Interpolation](), list[Integers](), list[Integers]()
    patches, fine_masses, lumped_masses = [], [], []
    for (normal, component, across), side in ((order, side) for order in permutations(range(3)) for side in range(2)):
        face_axes = sorted((component, across))
        fine_ranges = [np.arange(1, len(fine_lines[axis]) + (axis != component)) for axis in range(3)]
        coarse_ranges = [np.arange(low_node[axis], high_node[axis] + (axis != component)) for axis in range(3)]
        fine_ranges[normal], coarse_ranges[normal] = fine_ranges[normal][[-side]], coarse_ranges[normal][[-side]]
        offsets = _compute_field_offsets(fine_grid, component, fine_ranges)
        offsets[face_axes[0]] += offsets[normal]
        rows, columns = (
            (_average_cells if axis == component else _interpolate_linearly)(
                coarse_lines[axis], fine_lines[axis], offsets[axis]
            )
            for axis in face_axes
        )
        row_count, column_count = len(rows.target_offsets), len(columns.target_offsets)
        coarse_shape = [len(coarse_ranges[axis]) for axis in face_axes]
        row_start = sum(len(axis.target_offsets) for axis in axes)
        starts = sum(map(len, fine_edges)), sum(map(len, coarse_edges))
        patches.append((row_start, row_count, row_start + row_count, column_count, *starts, *coarse_shape))
        axes += [rows, columns]
        fine_edges.append(list_locations(component, fine_ranges))
        coarse_edges.append(list_locations(component, coarse_ranges))

        widths_mm = [np.convolve(np.diff(lines), [0.5, 0.5]) for lines in fine_lines]
        widths_mm[across][[0, -1]] /= 2
        widths_mm[component] = np.diff(fine_lines[component])
        volumes_mm3 = np.outer(*(widths_mm[axis] for axis in face_axes)) * widths_mm[normal][-side]
        masses = volumes_mm3 / _get_scales(fine_constants, fine_edges[-1]).reshape(volumes_mm3.shape)
        fine_masses.append(masses.ravel())
        row_matrix, column_matrix = map(_to_matrix, (rows, columns), coarse_shape)
        lumped_masses.append((row_matrix.T @ masses @ column_matrix).ravel())

    edges, patch_edges = np.unique(np.concatenate(coarse_edges), axis=0, return_inverse=True)
    boundary_compliances = 1 / np.bincount(patch_edges, np.concatenate(lumped_masses))
    # The permittivity of these edges includes the fraction of their dual cells that lies outside the box.
    coarse_compliances = _get_scales(constants, edges) / np.prod(grid.get_edge_sizes(edges), axis=0)
    return Interface(
        np.array(patches),
        Interpolation(*map(np.concatenate, zip(*axes, strict=True))),
        patch_edges.astype(np.uint32),
        np.concatenate(fine_masses, dtype=np.float32),
        _compute_field_indices(grid, edges),
        boundary_compliances.astype(np.float32),
        coarse_compliances.astype(np.float32),
        (1 / (boundary_compliances + subgrid.substep_count * coarse_compliances)).astype(np.float32),
        _find_coupled_indices(fine_grid, fine_constants, np.concatenate(fine_edges)),
        _find_coupled_indices(grid, constants, edges),
    )


def allocate_interface_state(interface: Interface) -> InterfaceState:
    scratch_size = (interface.patches[:, 3] * interface.patches[:, 6]).max()
    sizes = len(interface.fine_masses), *[len(interface.coarse_indices)] * 4, scratch_size
    return InterfaceState(*(np.zeros(size, np.float32) for size in sizes))


def build_restrictions(grid: Grid, subgrid: Subgrid) -> list[Restriction]:
    """Return the interpolation of each component from `subgrid` into the coarse cells that it replaces.

    It omits the interface, and H in the cells beside it, which must remain zero.
    """
    fine_grid, restrictions = subgrid.model.grid, list[Restriction]()
    for component in range(COMPONENT_COUNT):
        is_staggered = (np.arange(3) == component % 3) == (component < 3)
        ranges = [
            np.arange(low + (component >= 3 or not staggered), high - (component >= 3 and staggered))
            for (low, high), staggered in zip(subgrid.node_bounds.T, is_staggered, strict=True)
        ]
        x, y, z = (
            _interpolate_linearly(
                compute_midpoints(fine_lines) if staggered else fine_lines[:-1],
                (compute_midpoints(lines) if staggered else lines)[indices],
                offsets,
            )
            for fine_lines, lines, staggered, indices, offsets in zip(
                fine_grid.lines,
                grid.lines,
                is_staggered,
                ranges,
                _compute_field_offsets(grid, component, ranges),
                strict=True,
            )
        )
        fine_offsets = _compute_field_offsets(fine_grid, component, [np.arange(max(fine_grid.shape))] * 3)
        restrictions.append((x, y, z, np.array(fine_offsets, np.uint64)))
    return restrictions


def find_covered_copies(grid: Grid, constants: Constants, subgrid: Subgrid) -> Integers:
    """Return the index in the coarse grid's flat couplings of each copy of E that lies strictly inside the box."""
    all_edges = [
        list_locations(
            component,
            [np.arange(low + (axis != component), high) for axis, (low, high) in enumerate(subgrid.node_bounds.T)],
        )
        for component in range(3)
    ]
    return np.concatenate([_find_coupled_indices(grid, constants, edges)[:, 1] for edges in all_edges])


def _interpolate_linearly(sources_mm: Floats, targets_mm: Floats, offsets: Integers) -> Interpolation:
    indices = (sources_mm.searchsorted(targets_mm, "right") - 1).clip(0, len(sources_mm) - 2)
    return _make_interpolation(offsets, indices, (targets_mm - sources_mm[indices]) / np.diff(sources_mm)[indices])


def _average_cells(coarse_lines: Floats, fine_lines: Floats, offsets: Integers) -> Interpolation:
    """Return the fraction of each fine cell in each coarse cell. No fine cell may overlap three coarse cells."""
    indices = (coarse_lines.searchsorted(fine_lines[:-1], "right") - 1).clip(0, len(coarse_lines) - 3)
    return _make_interpolation(offsets, indices, (fine_lines[1:] - coarse_lines[indices + 1]) / np.diff(fine_lines))


def _make_interpolation(offsets: Integers, indices: Integers, upper_weights: Floats) -> Interpolation:
    upper_weights = upper_weights.clip(0, 1).astype(np.float32)
    return Interpolation(offsets.astype(np.uint64), indices.astype(np.uint32), 1 - upper_weights, upper_weights)


def _to_matrix(interpolation: Interpolation, source_count: int) -> Floats:
    matrix = np.zeros((len(interpolation.lower_indices), source_count))
    for step, weights in enumerate((interpolation.lower_weights, interpolation.upper_weights)):
        matrix[np.arange(len(matrix)), interpolation.lower_indices + step] = weights
    return matrix


def _compute_field_offsets(grid: Grid, component: int, indices: Sequence[Integers]) -> list[Integers]:
    """Return a term for each of `indices` along each axis. The index into the flat fields is the sum of three terms."""
    _, ny, chunk_count = grid.chunk_shape
    chunk_size, (i, j, k) = COMPONENT_COUNT * LANES, indices
    return [
        (i + 1) * (ny + 2) * chunk_count * chunk_size,
        (j + 1) * chunk_count * chunk_size,
        k // LANES * chunk_size + component * LANES + k % LANES,
    ]


def _compute_field_indices(grid: Grid, edges: Integers) -> Integers:
    x, y, z = _compute_field_offsets(grid, 0, list(edges.T[1:]))
    indices: Integers = np.asarray(x + y + z + edges[:, 0] * LANES, np.uint64)
    return indices


def _get_scales(constants: Constants, edges: Integers) -> Floats:
    component, i, j, k = edges.T
    vectors = constants.chunks[i, j, k // LANES, MEDIUM_COLUMN] + component
    return np.asarray(constants.media.reshape(-1, LANES)[vectors, k % LANES], float)


def _find_coupled_indices(grid: Grid, constants: Constants, edges: Integers) -> Integers:
    """Return both indices of the `edges` that share a chunk with a coupled edge, where the kernel reads a copy of E."""
    component, i, j, k = edges.T
    couplings = constants.chunks[i, j, k // LANES, COUPLING_COLUMN].astype(np.int64)
    copy_indices = (couplings * (NODE_POLES + len(constants.pole_decay)) + EDGE_FIELDS + component) * LANES + k % LANES
    indices = np.column_stack([_compute_field_indices(grid, edges), copy_indices.astype(np.uint64)])
    return np.asarray(indices[couplings >= 0])
