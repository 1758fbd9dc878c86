"""Lumped ports and loads. The same edges form the source, the resistor and the voltage probe."""

from dataclasses import dataclass, replace

import numpy as np

from emsim.core.constants import MM, Floats, Integers
from emsim.core.errors import EmsimError, InputError
from emsim.fdtd.conductors.conductor import CONTACT_TOLERANCE_MM
from emsim.fdtd.conductors.metal_edges import (
    Metal,
    compute_coaxial_coordinates,
)
from emsim.fdtd.conductors.port_sheets import find_sheet_network
from emsim.fdtd.conductors.sheets import FactorGroup
from emsim.fdtd.conductors.wires import MeshedWire, Rod, compute_exposed_widths_mm, trace_wire
from emsim.fdtd.grid import UNIT_STEPS, Grid, get_edge_nodes, get_path_edges, get_transverse_axes
from emsim.fdtd.sources.port_width import MEAN_DISTANCE_FRACTION, compute_width_factors
from emsim.geometry.pose import compute_perpendicular_basis
from emsim.scene.layout import create_subcell_body_error
from emsim.scene.ports import LumpedElement, Port

_OVERSHOOT_CELLS = 1.5  # the distance beyond an oblique gap's ends within which staircased metal is searched


@dataclass(frozen=True, eq=False)
class PortEdges:
    """The edges across a gap. The port's current is the resistor's, (V_source - V) / R."""

    edges: Integers
    """Rows of (component, i, j, k)."""
    voltage_weights: Floats
    """The weights w, in metres, of the port's voltage V = Σ w E."""
    volumes_m3: Floats
    conductivity: Floats
    """The conductivity in S/m that the resistor adds to each edge."""
    impedance_ohm: float
    pins: tuple[MeshedWire, ...] = ()
    """The parts of the port that have the cross-section of a wire."""
    face_factors: tuple[FactorGroup, ...] = ()
    """The factors on 1/μ that give a sheet or a box its width."""

    @property
    def current_density(self) -> Floats:
        """The current density in A/m² on each edge, for a source of 1 V."""
        return np.asarray(self.voltage_weights / (self.volumes_m3 * self.impedance_ohm))


def discretise_lumped_element(
    name: str, element: LumpedElement, impedance_ohm: float, grid: Grid, metal: Metal
) -> PortEdges:
    """Distribute a resistor R = `impedance_ohm` over the edges across the gap of a port or load.

    An edge with the voltage weight w (m) and the volume v (m³) carries the current density w V / (v R) at the voltage
    V. If 1 V produces the field e (V/m) on it, its conductivity is therefore σ = w / (v R e), in S/m.
    """
    discretise_gap = _discretise_oblique_gap if element.aligned_axis is None else _discretise_aligned_gap
    edges, unit_field, voltage_weights, pin, face_factors = discretise_gap(name, element, grid, metal)
    is_coaxial = isinstance(element, Port) and element.outer_radius_mm
    if element.floating and not is_coaxial and not metal.touches_nodes(get_edge_nodes(edges).reshape(-1, 3)).any():
        scales = _compute_moment_scales(element, edges, voltage_weights)
        voltage_weights, unit_field = voltage_weights * scales, unit_field / scales
    lengths_mm, areas_mm2 = grid.get_edge_sizes(edges)
    volumes_m3 = lengths_mm * areas_mm2 * MM**3
    conductivity = voltage_weights / (volumes_m3 * impedance_ohm * unit_field)
    return PortEdges(
        edges, voltage_weights, volumes_m3, conductivity, impedance_ohm, (pin,) if pin else (), tuple(face_factors)
    )


def _compute_moment_scales(element: LumpedElement, edges: Integers, voltage_weights: Floats) -> Floats:
    """Return the factor on each edge's weight that gives a current element its length along each axis.

    Its ends move to the nearest nodes, which would otherwise change its current moment in the first order.
    """
    meshed_mm = np.bincount(edges[:, 0], voltage_weights, 3) / MM
    expected_mm = element.length_mm * element.get_direction()
    is_scaled = meshed_mm * expected_mm > CONTACT_TOLERANCE_MM**2
    return np.asarray(np.divide(expected_mm, meshed_mm, out=np.ones(3), where=is_scaled)[edges[:, 0]])


def combine_ports(ports: list[PortEdges], weights: Floats) -> PortEdges:
    """Return the single port that a matched power divider with these amplitude `weights` makes of `ports`.

    Its voltage is V = Σ a_n √(R_1 / R_n) V_n, where a_n are the `weights` normalised to unit length, and port n has the
    impedance R_n and the voltage V_n.
    """
    first_port, normalised_weights = ports[0], weights / np.linalg.norm(weights)
    scales = normalised_weights * np.sqrt(first_port.impedance_ohm / np.array([port.impedance_ohm for port in ports]))
    return replace(
        first_port,
        edges=np.concatenate([port.edges for port in ports]),
        voltage_weights=np.concatenate(
            [scale * port.voltage_weights for scale, port in zip(scales, ports, strict=True)]
        ),
        volumes_m3=np.concatenate([port.volumes_m3 for port in ports]),
        conductivity=np.concatenate([port.conductivity for port in ports]),
        pins=tuple(pin for port in ports for pin in port.pins),
        face_factors=tuple(group for port in ports for group in port.face_factors),
    )


DiscretisedGap = tuple[Integers, Floats, Floats, MeshedWire | None, list[FactorGroup]]
"""The edges, the field in V/m that 1 V produces on each, their voltage weights in metres, the pin, and face factors."""


def _make_shorted_port_error(name: str) -> EmsimError:
    return InputError(name, "is shorted: metal runs through its gap", "Leave a gap in the metal at this position.")


def _make_floating_error(name: str, unconnected_ends: str) -> EmsimError:
    remedy = "Make it span the gap between two conductors, or set floating = true."
    return InputError(name, f"is floating: no metal touches it at its {unconnected_ends}", remedy)


def _discretise_aligned_gap(name: str, element: LumpedElement, grid: Grid, metal: Metal) -> DiscretisedGap:
    """Discretise an axis-aligned gap as parallel columns of edges. Its voltage is the columns' weighted mean."""
    axis = element.aligned_axis
    assert axis is not None
    u_axis, v_axis = get_transverse_axes(axis)
    min_node, max_node = grid.find_nearest_nodes(element.get_bounds())
    if min_node[axis] == max_node[axis]:
        raise create_subcell_body_error(name, element.length_mm, grid.get_dual_widths(axis)[min_node[axis]])
    unit_step, cell_count = UNIT_STEPS[axis], max_node[axis] - min_node[axis]
    pin, face_factors = None, []
    if np.count_nonzero(max_node - min_node) == 1 and (radius_mm := _get_pin_radius_mm(element, metal)):
        rod = Rod(element.get_centre_line()[:: int(np.sign(element.get_direction()[axis]))], radius_mm)
        pin = trace_wire(grid, rod, min_node + np.arange(cell_count + 1)[:, None] * unit_step)
        base_nodes, column_weights = _find_surface_columns(pin, axis, grid)
    else:
        base_nodes = np.argwhere(np.ones(np.where(unit_step, 1, max_node - min_node + 1))) + min_node
        column_weights = (
            _compute_node_widths(grid, u_axis, min_node, max_node)[base_nodes[:, u_axis] - min_node[u_axis]]
            * _compute_node_widths(grid, v_axis, min_node, max_node)[base_nodes[:, v_axis] - min_node[v_axis]]
        )
    columns = base_nodes[:, None] + np.arange(cell_count)[:, None] * unit_step
    is_metal = metal.edges[axis, *np.moveaxis(columns, -1, 0)]
    if pin:  # a column outside the pin may lie in a neighbouring conductor
        is_outside = np.abs(pin.rod.compute_transverse_mm(grid.get_node_positions(base_nodes))) > pin.rod.radius_mm
        is_retained = ~(is_outside & is_metal.any(axis=1)) | pin.is_thin
        base_nodes, column_weights, columns, is_metal = (
            array[is_retained] for array in (base_nodes, column_weights, columns, is_metal)
        )
    if not len(columns) or is_metal.all(axis=1).any() or (is_metal.any() and element.axis):
        raise _make_shorted_port_error(name)
    if not element.floating:
        contact_masks = {
            "min_mm": metal.touches_nodes(base_nodes),
            "max_mm": metal.touches_nodes(base_nodes + cell_count * unit_step),
        }
        is_connected = contact_masks["min_mm"] & contact_masks["max_mm"]
        if is_metal.any() or not is_connected.any():
            if not element.axis:  # its terminals may be staircased metal
                return _discretise_oblique_gap(name, element, grid, metal)
            unconnected_ends = (
                " or ".join(end_key for end_key, has_contact in contact_masks.items() if not has_contact.any())
                or "two opposite ends"
            )
            raise _make_floating_error(name, unconnected_ends)
        columns, column_weights = columns[is_connected], column_weights[is_connected]
        if not pin and is_connected.all():
            currents = column_weights / column_weights.sum()
            face_factors = compute_width_factors(element.get_bounds(), axis, columns, currents, grid)
    nodes = columns.reshape(-1, 3)
    lengths_m = grid.get_cell_widths(axis)[nodes[:, axis]] * MM * np.sign(element.get_direction()[axis])
    edges = np.column_stack([np.full(len(nodes), axis), nodes])
    unit_field = np.full(len(edges), 1 / lengths_m[:cell_count].sum())
    voltage_weights = lengths_m * np.repeat(column_weights / column_weights.sum(), cell_count)
    return edges, unit_field, voltage_weights, pin, face_factors


def _compute_node_widths(grid: Grid, axis: int, min_node: Integers, max_node: Integers) -> Floats:
    """Return the part of the port's width along `axis`, in mm, that belongs to each of its nodes."""
    widths = grid.get_cell_widths(axis)[min_node[axis] : max_node[axis]]
    return np.convolve(widths, [0.5, 0.5]) if len(widths) else np.ones(1)


def _find_surface_columns(pin: MeshedWire, axis: int, grid: Grid) -> tuple[Integers, Floats]:
    """Return the lowest node of each column of edges on the surface of `pin`, and the width that it represents."""
    widths_mm = compute_exposed_widths_mm(pin.edges, grid)
    is_base = (pin.edges[:, 0] == axis) & (pin.edges[:, 1 + axis] == pin.path[0, axis]) & (widths_mm > 0)
    return pin.edges[is_base, 1:], widths_mm[is_base]


def _get_pin_radius_mm(element: LumpedElement, metal: Metal) -> float | None:
    """Return the radius of a line, or of the pin that is equivalent to a sheet or box narrower than its cells.

    A line without `radius_mm` continues a collinear wire at its end. Failing that, it has its default radius, or none
    if it is floating.
    """
    if element.radius_mm:
        return element.radius_mm
    if element.width_mm and not element.floating:
        return MEAN_DISTANCE_FRACTION * element.width_mm
    centre_line = element.get_centre_line()
    adjacent_radii_mm = [
        wire.rod.radius_mm
        for wire in metal.wires
        if np.abs(wire.rod.ends[:, None] - centre_line).max(axis=-1).min() < CONTACT_TOLERANCE_MM
        and abs(wire.rod.direction @ element.get_direction()) > 1 - 1e-8
    ]
    return min(adjacent_radii_mm, default=None if element.floating else element.default_radius_mm)


def _generate_strands(element: LumpedElement, cell_mm: float) -> Floats:
    """Return line segments that fill a sheet or a coaxial opening, or else the centre line: (strand, end, axis)."""
    centre_line = element.get_centre_line()
    if element.side_mm:
        strand_count = int(3 * np.linalg.norm(element.side_mm) / cell_mm) + 2
        return np.asarray(centre_line + np.linspace(-0.5, 0.5, strand_count)[:, None, None] * element.side_mm)
    if not (isinstance(element, Port) and element.outer_radius_mm):
        return centre_line[None]
    angles = np.linspace(0, 2 * np.pi, 8 * int(2 * element.outer_radius_mm / cell_mm + 1), endpoint=False)
    radial_directions = np.column_stack([np.cos(angles), np.sin(angles)]) @ compute_perpendicular_basis(
        element.get_direction()
    )
    radii_mm = np.array([[element.outer_radius_mm], [element.radius_mm]])
    return np.asarray(centre_line[0] + radial_directions[:, None] * radii_mm)


def _find_path_between_conductors(
    name: str, strand: Floats, overshoot_mm: float, grid: Grid, metal: Metal
) -> Integers | None:
    """Return the nodes along `strand` from metal to metal, or None if it does not reach metal at both ends."""
    direction = (strand[1] - strand[0]) / np.linalg.norm(strand[1] - strand[0])
    path = grid.trace_path(strand[0] - overshoot_mm * direction, strand[1] + overshoot_mm * direction)
    edges = get_path_edges(path)
    centre_distances_mm = np.abs(
        (grid.get_node_positions(get_edge_nodes(edges)).mean(axis=0) - strand.mean(axis=0)) @ direction
    )
    free_indices = np.flatnonzero(
        ~metal.edges[*edges.T] & (centre_distances_mm < np.linalg.norm(strand[1] - strand[0]) / 2)
    )
    if not len(free_indices):
        raise _make_shorted_port_error(name)
    centre_index = free_indices[centre_distances_mm[free_indices].argmin()]
    contact_indices = np.flatnonzero(metal.touches_nodes(path))
    earlier_contacts = contact_indices[contact_indices <= centre_index]
    later_contacts = contact_indices[contact_indices > centre_index]
    return path[earlier_contacts[-1] : later_contacts[0] + 1] if len(earlier_contacts) and len(later_contacts) else None


def _trace_strands(
    name: str, element: LumpedElement, strands: Floats, cell_mm: float, grid: Grid, metal: Metal
) -> list[Integers]:
    """Return the path of nodes from one terminal to the other along each of `strands` that reaches both."""
    if element.floating:
        paths = [grid.trace_path(*strand) for strand in strands]
    else:
        # A port at the rim of a sheet may miss the staircase, so displaced strands are tried too.
        transverse_offsets = (
            np.concatenate(
                [
                    compute_perpendicular_basis(element.get_direction()),
                    -compute_perpendicular_basis(element.get_direction()),
                ]
            )
            * cell_mm
        )
        for shift in (np.zeros(3), *(0.7 * transverse_offsets), *(1.2 * transverse_offsets)):
            candidate_paths = (
                _find_path_between_conductors(name, strand + shift, _OVERSHOOT_CELLS * cell_mm, grid, metal)
                for strand in strands
            )
            if paths := [path for path in candidate_paths if path is not None]:
                break
    if not paths:
        raise _make_floating_error(name, "ends")
    if any(len(path) < 2 for path in paths):
        raise create_subcell_body_error(name, element.length_mm, cell_mm)
    return paths


def _discretise_oblique_gap(name: str, element: LumpedElement, grid: Grid, metal: Metal) -> DiscretisedGap:
    """Discretise an oblique or coaxial gap as a resistor network of staircased edges.

    Kirchhoff's current law gives the potentials φ from Gᵀ diag(l A) G φ = 0, with φ = 0 and 1 V at the terminals. G is
    the discrete gradient, and an edge has the length l and the cross-section A. That is its dual area or, on a pin, its
    share of the surface. The field is e = G φ, and the voltage weights w = l A e / Σ l A e² satisfy Σ w e = 1.
    """
    from scipy.sparse import coo_array, diags_array  # slow to import
    from scipy.sparse.csgraph import connected_components
    from scipy.sparse.linalg import spsolve

    cell_mm = float(grid.get_cell_sizes(grid.trace_path(*element.get_centre_line())).mean())
    strands = _generate_strands(element, cell_mm)
    paths = _trace_strands(name, element, strands, cell_mm, grid, metal)
    edges = np.unique(np.concatenate([get_path_edges(path) for path in paths]), axis=0)
    start_nodes, end_nodes = (np.array([path[end] for path in paths]) for end in (0, -1))
    areas_mm2, pin = grid.get_edge_sizes(edges)[1], None
    if len(strands) == 1 and (radius_mm := _get_pin_radius_mm(element, metal)):
        pin = trace_wire(grid, Rod(element.get_centre_line(), radius_mm), paths[0], [not element.floating] * 2)
        if not pin.is_thin:
            edges, areas_mm2, start_nodes, end_nodes = _find_surface_network(pin, grid, metal)
    elif network := find_sheet_network(element, grid, metal.edges):
        edges, areas_mm2, start_nodes, end_nodes = network
    nodes, node_indices = np.unique(
        np.concatenate([*get_edge_nodes(edges), start_nodes, end_nodes]), axis=0, return_inverse=True
    )
    lower_indices, upper_indices, start_indices, end_indices = np.split(
        node_indices.ravel(), np.cumsum([len(edges), len(edges), len(start_nodes)])
    )
    if np.isin(start_indices, end_indices).any():
        raise _make_shorted_port_error(name)
    lengths_mm = grid.get_edge_sizes(edges)[0]
    rows = np.tile(np.arange(len(edges)), 2)
    gradient = coo_array(
        (np.concatenate([-1 / lengths_mm, 1 / lengths_mm]), (rows, np.concatenate([lower_indices, upper_indices]))),
        shape=(len(edges), len(nodes)),
    ).tocsr()
    conductance_matrix = (gradient.T @ diags_array(lengths_mm * areas_mm2) @ gradient).tocsr()
    potential = np.isin(np.arange(len(nodes)), end_indices).astype(float)
    # A thick pin may have edges that are connected to neither terminal. They carry no current.
    labels, terminal_indices = connected_components(conductance_matrix)[1], [*start_indices, *end_indices]
    connected_indices = np.flatnonzero(np.isin(labels, labels[terminal_indices]))
    if len(interior_indices := np.setdiff1d(connected_indices, terminal_indices)):
        potential[interior_indices] = spsolve(
            conductance_matrix[interior_indices][:, interior_indices].tocsc(),
            -(conductance_matrix @ potential)[interior_indices],
        )
    unit_field = gradient @ potential
    has_field = np.abs(unit_field) > 1e-9
    voltage_weights = lengths_mm * areas_mm2 * unit_field / np.sum(lengths_mm * areas_mm2 * unit_field**2)
    return edges[has_field], unit_field[has_field] / MM, voltage_weights[has_field] * MM, pin, []


def _find_surface_network(pin: MeshedWire, grid: Grid, metal: Metal) -> tuple[Integers, Floats, Integers, Integers]:
    """Return the edges on the surface of a thick oblique pin, their cross-sections, and the nodes of its two terminals.

    The interior edges conduct negligibly. They remain so that the network is connected.
    """
    is_free = ~metal.edges[*pin.edges.T]
    widths_mm = compute_exposed_widths_mm(pin.edges, grid)[is_free]
    nodes = np.unique(get_edge_nodes(pin.edges).reshape(-1, 3), axis=0)
    axial_mm = pin.rod.compute_axial_mm(grid.get_node_positions(nodes))
    start_mm, end_mm = pin.rod.compute_axial_mm(grid.get_node_positions(pin.path[[0, -1]]))
    is_terminal = metal.touches_nodes(nodes)
    is_start = axial_mm < (start_mm + end_mm) / 2
    return (
        pin.edges[is_free],
        widths_mm + 1e-3 * widths_mm.max(),
        np.concatenate([pin.path[:1], nodes[is_terminal & is_start]]),
        np.concatenate([pin.path[-1:], nodes[is_terminal & ~is_start]]),
    )


def make_coaxial_backing(name: str, port: Port, grid: Grid) -> list[FactorGroup]:
    """Return faces of high μ that close a coaxial opening from behind, in place of the line's shield."""
    if not port.outer_radius_mm:
        return []
    min_node, max_node = grid.find_nearest_nodes(port.get_bounds()) + np.array([[-3], [4]])
    if np.any(min_node < 2) or np.any(max_node > np.add(grid.shape, 3)):
        raise InputError(
            name,
            "has its coaxial opening at the boundary of the domain",
            "Make the ground a sheet, or use a probe feed.",
        )
    nodes = np.argwhere(np.ones(np.minimum(max_node, grid.shape) - min_node)) + min_node
    cell_sizes_mm, factor_groups = grid.get_cell_sizes(nodes), list[FactorGroup]()
    axial_cell_mm = cell_sizes_mm @ np.abs(port.get_direction())
    for normal_axis in range(3):
        axial_mm, radial_mm = compute_coaxial_coordinates(
            port, grid.get_node_positions(nodes) + cell_sizes_mm * (1 - UNIT_STEPS[normal_axis]) / 2
        )
        is_backing = (
            (-1.49 * axial_cell_mm < axial_mm)
            & (axial_mm < -0.49 * axial_cell_mm)
            & (radial_mm < port.outer_radius_mm + axial_cell_mm)
        )
        factor_groups.append((normal_axis, nodes[is_backing], np.zeros(is_backing.sum())))
    return factor_groups
