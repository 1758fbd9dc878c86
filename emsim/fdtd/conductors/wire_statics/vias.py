"""The factors of a via from a 2D network, which costs a thousandth of the 3D solves of `matching`.

Between planes, the field of a via does not vary along it. One factor f multiplies ε on the links that leave the via's
cross-section, and 1/μ on their faces. It is chosen so that the potential φ = ln(ρ / a), prescribed a few cells away,
drives the flux Q = 2π of a cylinder of the radius a. ρ is the distance from the centre of the cross-section. The links
are in series with the rest of the network, so 1 / Q = A + B / f, and two solves give A and B.
"""

import numpy as np

from emsim.core.constants import Integers, Mask
from emsim.fdtd.conductors.cross_section import compute_link_capacitances, solve_network
from emsim.fdtd.conductors.links import MAX_FACTOR, MIN_FACTOR
from emsim.fdtd.conductors.mesh_keys import (
    decode_keys,
    encode_rows,
    get_edge_node_keys,
    get_face_edge_keys,
    list_edge_faces,
    list_node_edge_keys,
)
from emsim.fdtd.conductors.wire_statics.local_mesh import KeyedFactors
from emsim.fdtd.conductors.wires import MeshedWire
from emsim.fdtd.grid import Grid, get_transverse_axes

MIN_VIA_COUNT = 32
"""With fewer wires than this in a scene, each via gets the 3D solves, which also correct its ends."""

_MARGIN_CELLS = 5


def is_one_of_many_vias(chain: list[MeshedWire], nodes: Integers, touches_surface: Mask, wire_count: int) -> bool:
    """Return whether the wire `chain` is aligned, and joins sheets or solids at two or more heights."""
    if wire_count < MIN_VIA_COUNT or len(chain) > 1 or not chain[0].rod.is_aligned:
        return False
    return len(np.unique(nodes[touches_surface, np.abs(chain[0].rod.direction).argmax()])) > 1


def compute_via_factors(via: MeshedWire, nodes: Integers, grid: Grid) -> tuple[KeyedFactors, KeyedFactors]:
    """Return the factors on ε of edges, and on 1/μ of faces, around the via that has these `nodes`."""
    axis, node_keys = int(np.abs(via.rod.direction).argmax()), encode_rows(nodes)
    factor = _match_cross_section(via.rod.radius_mm, nodes, axis, grid)
    edge_keys = np.unique(list_node_edge_keys(node_keys))
    is_link = (np.isin(get_edge_node_keys(edge_keys), node_keys).sum(axis=0) == 1) & (
        decode_keys(edge_keys)[:, 0] != axis
    )
    link_keys = edge_keys[is_link]
    face_keys = np.unique(encode_rows(list_edge_faces(decode_keys(link_keys))))
    carries_current = np.isin(get_face_edge_keys(face_keys), encode_rows(via.edges[via.edges[:, 0] == axis])).any(
        axis=1
    )
    # As in `matching`, a factor under 1 also applies to the faces normal to the via, which keeps the time step.
    is_transverse = (decode_keys(face_keys)[:, 0] == axis) & (factor < 1)
    face_keys = face_keys[carries_current | is_transverse]
    return KeyedFactors(link_keys, np.full(len(link_keys), factor)), KeyedFactors(
        face_keys, np.full(len(face_keys), factor)
    )


def _match_cross_section(radius_mm: float, nodes: Integers, axis: int, grid: Grid) -> float:
    u_axis, v_axis = get_transverse_axes(axis)
    section = np.unique(nodes[:, [u_axis, v_axis]], axis=0)
    starts, stops = section.min(axis=0), section.max(axis=0) + 2 * _MARGIN_CELLS + 1
    u_lines, v_lines = (
        np.pad(grid.lines[i], _MARGIN_CELLS, "reflect", reflect_type="odd")[start:stop]
        for i, start, stop in zip((u_axis, v_axis), starts, stops, strict=True)
    )
    is_via = np.zeros(stops - starts, bool)
    is_via[*(section - starts + _MARGIN_CELLS).T] = True
    is_border = np.pad(np.zeros(stops - starts - 2, bool), 1, constant_values=True)
    positions_mm = u_lines[:, None] + 1j * v_lines
    potentials = is_border * np.log(np.maximum(np.abs(positions_mm - positions_mm[is_via].mean()), 1e-9) / radius_mm)
    u_links, v_links = compute_link_capacitances((u_lines, v_lines), np.ones(stops - starts - 1))
    is_u_link, is_v_link = np.diff(is_via, axis=0), np.diff(is_via, axis=1)

    def compute_inverse_flux(factor: float) -> float:
        links = u_links * np.where(is_u_link, factor, 1), v_links * np.where(is_v_link, factor, 1)
        values = solve_network(links, is_via | is_border, potentials)
        u_fluxes, v_fluxes = (links[i] * np.abs(np.diff(values, axis=i)) for i in range(2))
        return float(1 / (u_fluxes[is_u_link].sum() + v_fluxes[is_v_link].sum()))

    at_one, at_half = compute_inverse_flux(1), compute_inverse_flux(0.5)
    inverse_factor = 1 + (1 / (2 * np.pi) - at_one) / (at_half - at_one)
    return float(1 / np.clip(inverse_factor, 1 / MAX_FACTOR, 1 / MIN_FACTOR))
