"""The mesh of a body without its antennas, and the surface on which their field enters it."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import scipy

from emsim.acceleration.equivalent_sources.stiffness import build_stiffness_matrix
from emsim.acceleration.perturbation import grade_outer_cells
from emsim.core.constants import Floats, Integers, Mask
from emsim.fdtd.grid import Grid, get_edge_nodes, get_transverse_axes
from emsim.fdtd.mesh.generation import collect_mesh_rules, make_grid
from emsim.fdtd.mesh.symmetry import ReducedGrid
from emsim.fdtd.propagation import PropagationMedia
from emsim.fdtd.settings import ACCURACY_SETTINGS
from emsim.geometry.base import compute_midpoints
from emsim.geometry.volume import Volume
from emsim.scene.layout import Layout

_GAP_CELLS = 7  # between the body and the nearest antenna, at draft accuracy; the surface takes up to half of them
_WALL_CELL_RANGE = 5, 10  # between an antenna and the absorbing layer, along which the surface closes
# Along an unbounded body, the waves that matter have the background's wavenumber, and not the body's own.
_OUTER_CELL_FACTOR = 3
_OUTER_GAP_FACTOR = 1.5  # the largest cell under an antenna, over that in the narrowest gap
_SIDE_SIGNS = np.array([[-1], [1]])


def is_unbounded(layout: Layout) -> bool:
    return not all(np.isfinite(body.geometry.get_extended_bounds()).all() for body in layout.bodies)


def make_body_grid(layout: Layout, antenna_bounds_mm: Floats, gap_mm: float, contains_antennas: bool) -> Grid:
    """Return the grid of `layout`, which has no antennas, with cells that resolve the `gap_mm` to the nearest one.

    The antennas lie within `antenna_bounds_mm`. They also illuminate an unbounded body beyond its bounds. Unless that
    body is a layered wall, the grid must be one that `contains_antennas`.
    """
    settings, refinement = ACCURACY_SETTINGS[layout.accuracy], layout.mesh.refinement
    resolution = settings.min_cells_per_wavelength / ACCURACY_SETTINGS["draft"].min_cells_per_wavelength
    cell_mm = gap_mm / (_GAP_CELLS * resolution**0.5) * max(refinement, 1) ** 0.5
    bounds_mm = np.clip(antenna_bounds_mm + 2 * gap_mm * _SIDE_SIGNS, *layout.compute_content_bounds())
    rules, media = collect_mesh_rules(layout), PropagationMedia.from_layout(layout)
    gap_constraint = bounds_mm, cell_mm / refinement, "the gap to an antenna"
    grid = make_grid(layout, replace(rules, media_constraints=[*rules.media_constraints, gap_constraint]))
    max_cell_mm = media.compute_min_wavelength_mm(media.background) / settings.cells_per_wavelength_range[0]
    required_bounds_mm = layout.compute_content_bounds()
    if contains_antennas:
        body_wavelength_mm = min(media.compute_min_wavelength_mm(body.mixture_table) for body in media.bodies)
        max_cell_mm = min(max_cell_mm, _OUTER_CELL_FACTOR * body_wavelength_mm / settings.min_cells_per_wavelength)
        max_cell_mm = min(max_cell_mm, _OUTER_GAP_FACTOR * cell_mm)
        # The surface reflects a small part of the wave, so it should be no nearer to an antenna than the body is.
        wall_distance_mm = np.clip(gap_mm, *np.multiply(_WALL_CELL_RANGE, max_cell_mm / min(refinement, 1)))
        required_bounds_mm = antenna_bounds_mm + _SIDE_SIGNS * wall_distance_mm
    lines = []
    for axis, (low_count, high_count) in enumerate(grid.absorber_cell_counts.T):
        interior_mm, sides = grid.lines[axis][low_count : -high_count or None], []
        for side, (end_mm, inner_mm) in enumerate((interior_mm[:2], interior_mm[:-3:-1])):
            sign, end_cell_mm = 2 * side - 1, abs(end_mm - inner_mm)
            distance_mm = max(sign * (required_bounds_mm[side, axis] - end_mm), 0)
            widths_mm = grade_outer_cells(end_cell_mm, max_cell_mm / refinement, distance_mm)
            # The surface needs four cells between the body and the absorbing layer.
            margin_count = np.count_nonzero(sign * (interior_mm - layout.compute_content_bounds()[side, axis]) > 0)
            padding_count = max(4 - margin_count - len(widths_mm), 0) + grid.absorber_cell_counts[side, axis]
            widths_mm = np.append(widths_mm, [widths_mm[-1] if len(widths_mm) else end_cell_mm] * padding_count)
            sides.append(end_mm + sign * np.cumsum(widths_mm))
        lines.append(np.concatenate([sides[0][::-1], interior_mm, sides[1]]))
    return Grid(tuple(lines), grid.absorber_cell_counts, grid.limiting_feature)


def find_body_nodes(layout: Layout, lines_mm: tuple[Floats, ...]) -> Mask:
    """Return a mask of the nodes whose dual cell touches a body, or a zone whose inclusions may lie outside bodies."""
    is_body = np.zeros([len(lines) for lines in lines_mm], bool)
    for zone in layout.zones:
        if zone.includes_background:
            is_body[_find_window(lines_mm, zone.bounds_mm)] = True
    for body in layout.background_bodies:
        window = _find_window(lines_mm, body.geometry.get_extended_bounds())
        x, y, z = (lines[axis_slice] for lines, axis_slice in zip(lines_mm, window, strict=True))
        if isinstance(body.geometry, Volume):
            node_indices, cell_indices = (np.zeros(np.subtract(is_body[window].shape, n), np.int32) for n in (0, 1))
            body.geometry.rasterise_materials(node_indices, x, y, z, 1)
            x, y, z = map(compute_midpoints, (x, y, z))
            body.geometry.rasterise_materials(cell_indices, x, y, z, 1)
            is_body[window] |= node_indices > 0
            for corner in product((slice(None, -1), slice(1, None)), repeat=3):
                is_body[window][corner] |= cell_indices > 0
        else:
            widths_mm = np.ix_(
                *(np.gradient(lines)[axis_slice] for lines, axis_slice in zip(lines_mm, window, strict=True))
            )
            radii_mm = np.sqrt(sum(widths**2 for widths in widths_mm)) / 2
            is_body[window] |= body.geometry.estimate_signed_distance(*np.ix_(x, y, z)) >= -radii_mm
    return is_body


def _find_window(lines_mm: tuple[Floats, ...], bounds_mm: Floats) -> tuple[slice, ...]:
    """Return the nodes of the cells that overlap the box `bounds_mm`."""
    return tuple(
        slice(max(int(lines.searchsorted(low_mm, "right")) - 1, 0), int(lines.searchsorted(high_mm)) + 1)
        for lines, (low_mm, high_mm) in zip(lines_mm, bounds_mm.T, strict=True)
    )


def list_boundary_points(grid: Grid, is_body: Mask) -> Floats:
    """Return the positions in mm of the nodes of `is_body` that have a neighbour outside it."""
    return grid.get_node_positions(np.argwhere(is_body & ~scipy.ndimage.binary_erosion(is_body, border_value=1)))


@dataclass(frozen=True, eq=False)
class HuygensSurface:
    """The two layers of edges between the total field, around the body, and the scattered field.

    χ is 1 on the edges that hold the total field, and 0 on the others. For an incident field E, the grid's field u then
    obeys the wave equation with the source (K χ - χ K) E, where K is the stiffness matrix of curl curl.
    """

    edges: Integers
    """In the order of their flat field indices."""
    is_total_field: Mask
    commutator: Any
    """K χ - χ K, in metres."""


def build_huygens_surface(layout: Layout, grid: Grid, is_body: Mask) -> HuygensSurface:
    """Return the surface one cell outside `is_body`. For an unbounded body, it closes along the absorbing layer."""
    is_total = scipy.ndimage.maximum_filter(is_body, 3)
    if is_unbounded(layout):
        low_nodes, high_nodes = grid.absorber_cell_counts[0] + 2, grid.shape - grid.absorber_cell_counts[1] - 1
        is_outside = np.ones_like(is_total)
        is_outside[tuple(map(slice, low_nodes, high_nodes))] = False
        is_total |= is_outside
    face_groups = []
    for axis in range(3):
        corner_counts = is_total.astype(np.int8)
        for transverse_axis in get_transverse_axes(axis):
            view = np.moveaxis(corner_counts, transverse_axis, 0)
            corner_counts = np.moveaxis(view[:-1] + view[1:], 0, transverse_axis)
        face_groups.append(np.insert(np.argwhere((corner_counts == 2) | (corner_counts == 3)), 0, axis, axis=1))
    stiffness, edges = build_stiffness_matrix(grid, np.concatenate(face_groups))
    is_total_field = is_total[*np.moveaxis(get_edge_nodes(edges), -1, 0)].all(axis=0)
    mask = scipy.sparse.diags_array(is_total_field.astype(float))
    commutator = (stiffness @ mask - mask @ stiffness).tocsr()
    commutator.eliminate_zeros()
    rows = np.flatnonzero(np.diff(commutator.indptr))
    rows = rows[np.argsort(ReducedGrid(grid, {}).get_field_indices(edges[rows])[0])]
    return HuygensSurface(edges[rows], is_total_field[rows], commutator[rows][:, rows].astype(np.float32))
