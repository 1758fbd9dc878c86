"""Discretisation of conductors into metal edges."""

from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from emsim.core.constants import Floats, Integers, Mask
from emsim.core.errors import EmsimError, InputError
from emsim.fdtd.conductors.conductor import CONTACT_TOLERANCE_MM, Conductor, find_separated_pairs, list_conductors
from emsim.fdtd.conductors.conformal import ConformalMetal, MeshedConductor, MeshedSolids, compute_conformal_metal
from emsim.fdtd.conductors.cut_edges import ConductorEdges, find_remaining_edges, find_removed_edges
from emsim.fdtd.conductors.cuts import Cut, find_cuts, get_metal_region
from emsim.fdtd.conductors.factors import get_unique_nodes, is_metal_node
from emsim.fdtd.conductors.sheets import find_plate_edges, measure_clearance_mm
from emsim.fdtd.conductors.solids import is_conformal_solid
from emsim.fdtd.conductors.stitching import remove_stitching_vias
from emsim.fdtd.conductors.wires import MeshedWire, discretise_wire, split_wire
from emsim.fdtd.grid import UNIT_STEPS, Grid, get_edge_nodes
from emsim.geometry.base import has_overlap
from emsim.geometry.plate import Plate
from emsim.scene.layout import Body, create_subcell_body_error, create_unsampled_body_error
from emsim.scene.ports import Port

_MAX_RIM_OFFSET_CELLS = 0.1


@dataclass(frozen=True, eq=False)
class Metal:
    """All conductors of a layout on a grid."""

    edges: Mask
    """Whether each edge is metal: (component, i, j, k), where i, j and k range over all nodes."""
    perfect_edges: Mask
    """The same mask for only the perfect conductors."""
    planar_mask: Mask
    """The same mask for only the boxes, and the straight rims of other metal that follow mesh lines."""
    wires: list[MeshedWire]
    lossy_conductors: list[tuple[Conductor, Integers]]
    """The conductors of finite conductivity, and their edges."""
    cuts: list[tuple[Cut, Integers]]
    """The cuts of later dielectrics, and the edges that are removed at each."""
    conformal: ConformalMetal

    @property
    def outgoing_edges(self) -> Integers:
        """The edges beside curved or oblique metal, which take the material at one point and not an average."""
        return self.conformal.sampled_edges

    @property
    def outgoing_points_mm(self) -> Floats:
        """That point for each of `outgoing_edges`. It lies outside the metal, on the edge's side of it."""
        return self.conformal.sample_points_mm

    def touches_nodes(self, nodes: Integers) -> Mask:
        """Return whether any metal edge ends at each of `nodes`."""
        return is_metal_node(self.edges, nodes)


def discretise_metal(
    bodies: Sequence[Body], grid: Grid, ports: Collection[Port] = (), mirror_axes: Container[int] = ()
) -> Metal:
    """Discretise the metal `bodies`, and remove the edges in cuts and in the openings of coaxial `ports`.

    `mirror_axes` are the axes normal to the symmetry planes, whose mesh lines are never snapped to a cut.
    """
    shape = (3, *(cell_count + 1 for cell_count in grid.shape))
    is_metal, is_perfect, is_planar = np.zeros(shape, bool), np.zeros(shape, bool), np.zeros(shape, bool)
    wires: list[MeshedWire] = []
    lossy_conductors, tilted_plates, removed_edges_by_cut, meshed_conductors = [], [], [], []
    all_conductors = list_conductors(bodies)
    node_bounds = {conductor: _get_node_bounds(conductor, grid) for conductor in all_conductors}
    regions = [get_metal_region(bodies, conductor) for conductor in all_conductors]
    all_cuts = [find_cuts(bodies, conductor) for conductor in all_conductors]
    solids = MeshedSolids(
        {i: region for i, region in enumerate(regions) if is_conformal_solid(region.conductor, all_cuts[i], grid)}, grid
    )
    uncut_conductors = [
        (solids.conductor_edges[index], None)
        if index in solids.conductor_edges
        else _discretise_conductor(conductor, all_conductors, grid, node_bounds[conductor])
        for index, conductor in enumerate(all_conductors)
    ]
    keep_masks = find_remaining_edges([edges for edges, _ in uncut_conductors], regions, all_cuts, mirror_axes, grid)
    for index, ((conductor_edges, wire), keep_mask) in enumerate(zip(uncut_conductors, keep_masks, strict=True)):
        conductor, region, cuts = conductor_edges.conductor, regions[index], all_cuts[index]
        is_solid, remaining_edges = index in solids.conductor_edges, conductor_edges.edges[keep_mask]
        if wire:
            wires += [wire] if keep_mask.all() else split_wire(wire, conductor_edges.edges, keep_mask, region, grid)
        removed_edges_by_cut += [
            (cut, find_removed_edges(cut, conductor_edges.edges[~keep_mask], grid)) for cut in cuts
        ]
        if not conductor.radius_mm:
            remaining_edges = remaining_edges[~_is_in_coaxial_opening(remaining_edges, ports, grid)]
        if not len(remaining_edges):
            raise create_unsampled_body_error(conductor.name)
        is_planar[*remaining_edges[_is_planar_edge(conductor, cuts, is_solid, remaining_edges, grid)].T] = True
        meshed_conductors.append(MeshedConductor(region, cuts, remaining_edges))
        if not is_solid:
            remaining_edges = np.concatenate([remaining_edges, solids.find_junction_edges(meshed_conductors[-1])])
            if isinstance(conductor.geometry, Plate) and conductor.is_tilted:
                tilted_plates.append((conductor.name, conductor.geometry, get_unique_nodes(remaining_edges, grid)))
        is_metal[*remaining_edges.T] = True
        if conductor.conductivity_s_m:
            lossy_conductors.append((conductor, remaining_edges))
        else:
            is_perfect[*remaining_edges.T] = True
    for port in ports:
        terminal_edges = solids.find_terminal_edges(port, is_metal)
        is_metal[*terminal_edges.T] = is_perfect[*terminal_edges.T] = True
    non_solids = [conductor for i, conductor in enumerate(all_conductors) if i not in solids.indices]
    _require_no_short_circuit(
        {conductor: node_bounds[conductor] for conductor in remove_stitching_vias(non_solids)},
        tilted_plates,
    )
    conformal = compute_conformal_metal(meshed_conductors, solids, ports, grid, is_metal, is_planar)
    conformal = conformal.remove_edges(lambda edges: _is_in_coaxial_opening(edges, ports, grid))
    return Metal(is_metal, is_perfect, is_planar, wires, lossy_conductors, removed_edges_by_cut, conformal)


def _require_no_short_circuit(
    node_bounds: dict[Conductor, Integers], tilted_plates: list[tuple[str, Plate, Integers]]
) -> None:
    """Reject two aligned conductors, or two tilted plates, that do not touch but share a node."""
    for lower, upper, _ in find_separated_pairs(list(node_bounds)):
        if has_overlap(node_bounds[lower], node_bounds[upper]):
            raise _make_short_circuit_error(lower.name, upper.name)
    for (name, plate, nodes), (other_name, other_plate, other_nodes) in combinations(tilted_plates, 2):
        if has_overlap(*(np.sort(plate_nodes, axis=0)[[0, -1]] for plate_nodes in (nodes, other_nodes))):
            combined_nodes = np.concatenate([nodes, other_nodes])
            has_shared_node = len(np.unique(combined_nodes, axis=0)) < len(combined_nodes)
            if has_shared_node and np.isfinite(measure_clearance_mm(plate, other_plate)):
                raise _make_short_circuit_error(name, other_name)


def _discretise_conductor(
    conductor: Conductor, all_conductors: list[Conductor], grid: Grid, node_bounds: Integers
) -> tuple[ConductorEdges, MeshedWire | None]:
    """Return the conductor's edges before any cut, and the wire, if any, whose field needs a correction."""
    geometry, (min_node, max_node) = conductor.geometry, node_bounds
    if isinstance(geometry, Plate):
        return ConductorEdges(conductor, find_plate_edges(conductor.name, geometry, grid)), None
    if conductor.radius_mm:
        return discretise_wire(conductor, all_conductors, grid, node_bounds)
    return ConductorEdges(conductor, _list_box_edges(min_node, max_node)), None


def _make_short_circuit_error(name: str, other_name: str) -> EmsimError:
    return InputError(
        name, f"the mesh would short it to {other_name}", "Put a mesh line on each side of the gap between them."
    )


def _is_planar_edge(conductor: Conductor, cuts: list[Cut], is_solid: bool, edges: Integers, grid: Grid) -> Mask:
    """Return whether each edge may lie on a straight rim that follows a mesh line."""
    geometry = conductor.geometry
    is_box = conductor.is_aligned and not conductor.radius_mm
    if is_box and all(cut.has_aligned_faces for cut in cuts):
        return np.ones(len(edges), bool)
    if not (is_box or is_solid or isinstance(geometry, Plate)):
        return np.zeros(len(edges), bool)
    is_on_face = []
    for axis in range(3):
        faces_mm = np.concatenate([conductor.get_face_coordinates(axis), *(cut.faces[axis] for cut in cuts)])
        indices = grid.find_nearest_nodes(np.outer(faces_mm, np.ones(3)))[:, axis]
        if is_solid:  # its faces are not snapped to the mesh lines
            offsets_mm = np.abs(grid.lines[axis][indices] - faces_mm)
            indices = indices[offsets_mm < _MAX_RIM_OFFSET_CELLS * grid.get_dual_widths(axis)[indices]]
        is_on_face.append(np.isin(edges[:, 1 + axis], indices) | (edges[:, 0] == axis))
    return np.asarray(np.all(is_on_face, axis=0))


def _is_in_coaxial_opening(edges: Integers, ports: Collection[Port], grid: Grid) -> Mask:
    """Return whether each edge lies in a coaxial port's opening, which removes all metal except wires."""
    is_inside = np.zeros(len(edges), bool)
    if coaxial_ports := [port for port in ports if port.outer_radius_mm]:
        endpoints = grid.get_node_positions(get_edge_nodes(edges))
        for port in coaxial_ports:
            axial_mm, radial_mm = compute_coaxial_coordinates(port, endpoints)
            is_inside |= np.any(
                (radial_mm < (port.outer_radius_mm or 0) - 1e-6) & (abs(axial_mm) < port.length_mm / 2), 0
            )
    return is_inside


def compute_coaxial_coordinates(port: Port, points: Floats) -> tuple[Floats, Floats]:
    """Return the axial distance of `points` from the port's opening, and their radius from its axis, in mm."""
    offsets = points - port.get_centre_line()[0]
    axial_mm = offsets @ port.get_direction()
    return axial_mm, np.sqrt(np.maximum(np.sum(offsets**2, axis=-1) - axial_mm**2, 0))


def _list_box_edges(min_node: Integers, max_node: Integers) -> Integers:
    """Return all edges between `min_node` and `max_node`."""
    node_groups = (np.argwhere(np.ones(max_node - min_node + 1 - unit_step)) + min_node for unit_step in UNIT_STEPS)
    return np.concatenate([np.insert(nodes, 0, axis, axis=1) for axis, nodes in enumerate(node_groups)])


def _get_node_bounds(conductor: Conductor, grid: Grid) -> Integers:
    """Return the conductor's lowest and highest node. Metal that reaches the absorbing layer extends through it."""
    interior = grid.get_interior_bounds()
    if np.any(conductor.corners[0] > interior[1]) or np.any(conductor.corners[1] < interior[0]):
        raise create_unsampled_body_error(conductor.name)
    node_bounds = grid.find_nearest_nodes(conductor.corners)
    node_bounds[0, conductor.corners[0] < interior[0]] = 0
    node_bounds[1] = np.where(conductor.corners[1] > interior[1], grid.shape, node_bounds[1])
    for axis in np.argsort(conductor.extents)[1:] if conductor.is_aligned else [conductor.extents.argmax()]:
        if CONTACT_TOLERANCE_MM < conductor.extents[axis] < np.inf and node_bounds[0, axis] == node_bounds[1, axis]:
            raise create_subcell_body_error(
                conductor.name, conductor.extents[axis], grid.get_dual_widths(int(axis))[node_bounds[0, axis]]
            )
    return node_bounds
