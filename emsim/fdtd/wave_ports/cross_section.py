"""The cells, edges and nodes of a guide in the plane of a wave port."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from emsim.core.constants import Floats, Integers, Mask
from emsim.core.errors import InputError
from emsim.fdtd.conductors.conductor import CONTACT_TOLERANCE_MM
from emsim.fdtd.conductors.factors import find_rows, get_face_corners, get_face_edges, get_mask_values, sort_unique_rows
from emsim.fdtd.grid import UNIT_STEPS, Grid, get_edge_nodes, list_locations
from emsim.scene.ports import WavePort

REFERENCE_LAYER = 2
"""The distance in cells from the port at which the guide is sampled. The end of the guide has no effect there."""

_MIN_EDGE_COUNT = 4
_MAX_LINK_FRACTION = 1 / 4  # of the perimeter; the sides of a stripline are shorter, and the top of a microstrip longer


@dataclass(frozen=True, eq=False)
class CrossSection:
    """Locations in the port's plane. Layer n is the mesh plane n cells in front of it, and the cell before that plane.

    Where no metal bounds the rectangle, the mode has a magnetic wall half a cell outside it. All its current then
    flows on real conductors, as it does in the open line.
    """

    name: str
    port: WavePort
    grid: Grid
    plane_index: int
    faces: Integers
    """The faces in the plane that the guide occupies, sorted."""
    edges: Integers
    """Their edges on which E is not zero, sorted."""
    is_open: Mask
    """Whether each of `edges` lies on the rectangle."""
    metal_edges: Integers
    """Their edges that are metal."""
    link_edges: Integers
    """Their edges on the rectangle that join two adjacent ground planes, as vias or the body of a connector do."""
    nodes: Integers
    """Their corners at which the longitudinal E is not zero, sorted."""
    conductor_signs: Floats
    """(conductor, edge): 1 for an edge that starts on it, and -1 for one that ends on it.

    The conductors inside the rectangle are first, in ascending size. The last one is the ground, and is omitted.
    """

    @property
    def is_closed(self) -> bool:
        """Whether metal surrounds the faces."""
        return not self.is_open.any()

    def shift_to_plane(self, locations: Integers, layer: int) -> Integers:
        """Return `locations` of the port's plane, which may be nodes, in the mesh plane of `layer`."""
        shifted = locations.copy()
        shifted[:, self.port.normal_axis - 3] = self.plane_index + self.port.propagation_sign * layer
        return shifted

    def shift_to_cell(self, locations: Integers, layer: int) -> Integers:
        """Return `locations` of the port's plane in the cell of `layer`. That of layer 0 lies behind the port."""
        return self.shift_to_plane(locations, layer - (self.port.propagation_sign > 0))

    def list_longitudinal_edges(self, nodes: Integers, layer: int) -> Integers:
        return self.shift_to_cell(np.insert(nodes, 0, self.port.normal_axis, axis=1), layer)

    def list_longitudinal_faces(self, layer: int) -> Integers:
        """Return the face of the transverse H that belongs to each of `edges`."""
        faces = self.shift_to_cell(self.edges, layer)
        faces[:, 0] = 3 - self.port.normal_axis - self.edges[:, 0]
        return faces

    def get_cell_width_mm(self, layer: int) -> float:
        axis = self.port.normal_axis
        return float(self.grid.get_cell_widths(axis)[self.shift_to_cell(self.edges[:1], layer)[0, 1 + axis]])

    def get_dual_width_mm(self, layer: int) -> float:
        return (self.get_cell_width_mm(layer) + self.get_cell_width_mm(layer + 1)) / 2

    @cached_property
    def edge_sizes_mm(self) -> tuple[Floats, Floats]:
        """The length of each edge, and the width of its dual cell within the plane."""
        lengths_mm, areas_mm2 = self.grid.get_edge_sizes(self.edges)
        return lengths_mm, areas_mm2 / self.get_dual_width_mm(0)


def build_incidence_matrix(column_indices: Integers, values: Any, column_count: int) -> Any:
    """Return a sparse matrix whose row r has values[i, r] in column column_indices[i, r], unless that index is -1."""
    from scipy import sparse  # slow to import

    is_present = column_indices >= 0
    indices = np.nonzero(is_present)[1], column_indices[is_present]
    entries = np.broadcast_to(values, column_indices.shape)[is_present]
    return sparse.csr_array((entries, indices), shape=(column_indices.shape[1], column_count), dtype=float)


def find_cross_section(name: str, port: WavePort, grid: Grid, is_metal: Mask) -> CrossSection:
    """Return the guide in the port's rectangle, given the mask of metal edges.

    Metal may divide the rectangle into several regions. The guide is the closed one around the centre, or else the
    largest.
    """
    axis, bounds = port.normal_axis, _find_node_bounds(name, port, grid)
    plane_index = int(bounds[0, axis])
    reference_step = UNIT_STEPS[axis] * port.propagation_sign * REFERENCE_LAYER
    faces = list_locations(axis, [np.arange(low, max(high, low + 1)) for low, high in bounds.T])
    face_edges = get_face_edges(faces)
    edges = sort_unique_rows(face_edges.reshape(-1, 4), grid)
    edge_indices = find_rows(edges, face_edges, grid)
    is_metal_edge = get_mask_values(is_metal, edges + np.insert(reference_step, 0, 0))
    is_on_rectangle = np.bincount(edge_indices.ravel()) == 1
    is_free = ~is_metal_edge & ~is_on_rectangle

    incidence = build_incidence_matrix(np.where(is_free[edge_indices], edge_indices, -1), 1, len(edges))
    labels = _label_components(incidence @ incidence.T)
    has_opening = np.bincount(labels, (is_on_rectangle & ~is_metal_edge)[edge_indices].any(axis=0)) > 0
    areas_mm2 = np.bincount(
        labels, np.delete(grid.get_cell_sizes(faces[:, 1:]), axis, 1).prod(axis=1) * is_free[edge_indices].any(axis=0)
    )
    centre_mm, corners_mm = port.get_bounds().mean(axis=0), grid.get_node_positions(get_face_corners(faces))

    def compute_region_rank(label: int) -> tuple[bool, float]:
        offsets_mm = np.delete(corners_mm[:, labels == label] - centre_mm, axis, 2)
        surrounds_centre = np.all((offsets_mm.min(axis=(0, 1)) <= 0) & (offsets_mm.max(axis=(0, 1)) >= 0))
        return bool(surrounds_centre and not has_opening[label]), areas_mm2[label]

    guide_label = max(np.flatnonzero(areas_mm2).tolist(), key=compute_region_rank, default=-1)
    is_guide_face = labels == guide_label
    is_guide_edge = np.isin(np.arange(len(edges)), edge_indices[:, is_guide_face])
    if np.count_nonzero(is_free & is_guide_edge) < _MIN_EDGE_COUNT:
        remedy = "Check its position and that `direction` points into the guide, or refine the mesh."
        raise InputError(name, "has metal in front of it, or covers too few cells to carry a mode", remedy)
    edges, is_metal_edge = edges[is_guide_edge], is_metal_edge[is_guide_edge]
    is_on_rectangle = is_on_rectangle[is_guide_edge]
    is_open = is_on_rectangle & ~is_metal_edge

    # A conductor is a connected set of nodes at which E is zero.
    nodes = sort_unique_rows(get_edge_nodes(edges).reshape(-1, 3), grid)
    end_indices = find_rows(nodes, get_edge_nodes(edges), grid)
    reference_cell_index = plane_index + port.propagation_sign * REFERENCE_LAYER - (port.propagation_sign > 0)
    is_metal_node = is_metal[axis].take(reference_cell_index, axis)
    plane_indices = tuple(np.delete(nodes, axis, 1).T)
    is_fixed = np.array(is_metal_node[plane_indices])
    is_fixed[end_indices[:, is_metal_edge]] = True
    node_labels = _label_nodes(end_indices[:, is_metal_edge], len(nodes))
    # Node 0 is the lowest, so it lies on the wall of a closed guide.
    outer_labels = np.append(node_labels[end_indices[:, is_on_rectangle]], node_labels[0])
    inner_labels = np.setdiff1d(node_labels[is_fixed], outer_labels)
    is_link = np.zeros(len(edges), bool)
    if len(inner_labels) and is_open.any():
        run_lengths_mm = _measure_runs(end_indices[:, is_open], is_fixed, grid.get_edge_sizes(edges[is_open])[0])
        is_link[is_open] = run_lengths_mm < _MAX_LINK_FRACTION * 2 * np.ptp(port.get_bounds(), axis=0).sum()
        is_fixed[end_indices[:, is_link]] = True
        node_labels, old_labels = _label_nodes(end_indices[:, is_metal_edge | is_link], len(nodes)), node_labels
        inner_labels = np.unique(node_labels[np.isin(old_labels, inner_labels)])
    conductor_labels = np.unique(node_labels[is_fixed])
    if is_open.any() and not len(inner_labels) and len(conductor_labels) > 1:
        _require_separate_conductors(name, is_metal_node, plane_indices)
    sizes = np.bincount(node_labels)[conductor_labels]
    conductor_labels = conductor_labels[np.lexsort([sizes, ~np.isin(conductor_labels, inner_labels)])]
    is_free = ~is_metal_edge & ~is_link
    is_on_conductor = node_labels[end_indices[:, is_free]] == conductor_labels[:-1, None, None]
    return CrossSection(
        name,
        port,
        grid,
        plane_index,
        faces[is_guide_face],
        edges[is_free],
        is_open[is_free],
        edges[is_metal_edge],
        edges[is_link],
        nodes[~is_fixed],
        is_on_conductor[:, 0] * 1.0 - is_on_conductor[:, 1],
    )


def _measure_runs(end_indices: Integers, is_metal_node: Mask, lengths_mm: Floats) -> Floats:
    """Return, for each open edge on the rectangle, the length in mm of its run from one conductor to the next."""
    incidence = build_incidence_matrix(np.where(is_metal_node[end_indices], -1, end_indices), 1, len(is_metal_node))
    labels = _label_components(incidence @ incidence.T)
    return np.asarray(np.bincount(labels, lengths_mm)[labels])


def _require_separate_conductors(name: str, is_metal_node: Mask, plane_indices: tuple[Integers, ...]) -> None:
    """Reject a rectangle between two walls of one conductor. Its open sides would give the mode of parallel plates."""
    from scipy.ndimage import label  # slow to import

    if np.count_nonzero(np.unique(label(is_metal_node, np.ones((3, 3)))[0][plane_indices])) < 2:
        raise InputError(name, "covers only a part of the guide", "Extend min_mm and max_mm to all the walls.")


def _label_nodes(end_indices: Integers, node_count: int) -> Integers:
    """Return a label for each node, which is the same for those that the edges with these ends connect."""
    incidence = build_incidence_matrix(end_indices, 1, node_count)
    return _label_components(incidence.T @ incidence)


def _label_components(adjacency: Any) -> Integers:
    from scipy.sparse.csgraph import connected_components  # slow to import

    return np.asarray(connected_components(adjacency, directed=False)[1])


def _find_node_bounds(name: str, port: WavePort, grid: Grid) -> Integers:
    """Return the lowest and the highest node of the smallest rectangle of mesh lines that contains the port."""
    axis, bounds_mm, interior_mm = port.normal_axis, port.get_bounds(), grid.get_interior_bounds()
    if np.any((bounds_mm - interior_mm) * [[-1], [1]] > CONTACT_TOLERANCE_MM):
        raise InputError(name, "lies outside the domain that [mesh] or a metal wall sets", "Move it inside.")
    bounds = np.array(
        [
            (
                lines.searchsorted(low_mm + CONTACT_TOLERANCE_MM) - 1,
                lines.searchsorted(high_mm - CONTACT_TOLERANCE_MM),
            )
            for lines, (low_mm, high_mm) in zip(grid.lines, bounds_mm.T, strict=True)
        ]
    ).T
    bounds[:, axis] = plane_index = grid.find_nearest_nodes(bounds_mm[0])[axis]
    if abs(grid.lines[axis][plane_index] - bounds_mm[0, axis]) > grid.get_dual_widths(axis)[plane_index] / 4:
        raise InputError(name, "has no mesh line in its plane", "Add that line to [mesh], or move the port.")
    used_indices = plane_index + port.propagation_sign * np.array([-1, REFERENCE_LAYER + 1])
    if used_indices.min() < 0 or used_indices.max() > grid.shape[axis]:
        cause = (
            f"needs one cell behind it and {REFERENCE_LAYER + 1} in front of it, but the domain ends at a metal wall"
        )
        raise InputError(name, cause, "Move the port away from the wall, or give the metal a finite thickness.")
    return bounds
