"""Corrections that give each wire, and each pin of a port or load, its exact radius, length and gaps.

Collinear pieces are joined into straight conductors, and `wire_statics` computes the factors of each. They depend only
on the mesh lines around the conductor, so they are cached for the equal antennas of an array and of a dataset.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from emsim.core.constants import Floats, Integers, Mask
from emsim.fdtd.conductors.conductor import CONTACT_TOLERANCE_MM
from emsim.fdtd.conductors.mesh_keys import (
    decode_keys,
    encode_rows,
    get_edge_node_keys,
    get_face_edge_keys,
    list_node_edge_keys,
)
from emsim.fdtd.conductors.metal_edges import Metal
from emsim.fdtd.conductors.sheets import FactorGroup
from emsim.fdtd.conductors.wire_statics.local_mesh import (
    REGION_CELLS,
    Gap,
    KeyedFactors,
    StraightConductor,
    list_edge_keys,
    list_node_keys,
)
from emsim.fdtd.conductors.wire_statics.matching import EXTENSION_CELLS, match_static_fields
from emsim.fdtd.conductors.wire_statics.polarisation import cancel_pin_polarisation
from emsim.fdtd.conductors.wire_statics.vias import compute_via_factors, is_one_of_many_vias
from emsim.fdtd.conductors.wires import MeshedWire, Rod
from emsim.fdtd.grid import Grid

_DECIMAL_COUNT = 9  # of the coordinates in mm that identify a local problem
_MIN_COLLINEAR_COSINE = 1 - 1e-8


@dataclass(frozen=True)
class _LocalProblem:
    """A conductor on the mesh lines around it, relative to its first node. Problems with equal `key` are equal."""

    key: tuple[object, ...]
    conductor: StraightConductor = field(compare=False)
    grid: Grid = field(compare=False)


def compute_wire_factors(
    grid: Grid, metal: Metal, pins: list[MeshedWire]
) -> tuple[list[FactorGroup], list[FactorGroup]]:
    """Return the factors on ε and on 1/μ around the wires, and around the `pins` of ports and loads."""
    electric_groups, magnetic_groups = list[FactorGroup](), list[FactorGroup]()
    pieces = metal.wires + pins
    wire_edge_keys = list_edge_keys(pieces)
    for chain, is_pin in _join_collinear_pieces(pieces, len(metal.wires)):
        node_keys, chain_edge_keys = list_node_keys(chain), list_edge_keys(chain)
        nodes, edge_keys = decode_keys(node_keys)[:, 1:], list_node_edge_keys(node_keys)
        is_wire_edge = wire_edge_keys.take(wire_edge_keys.searchsorted(edge_keys), mode="clip") == edge_keys
        is_metal_edge = metal.edges[*np.moveaxis(decode_keys(edge_keys), -1, 0)]
        is_on_boundary = np.any((nodes == 0) | (nodes == grid.shape), axis=1)
        touches_surface = (is_metal_edge & ~is_wire_edge).any(axis=1) | is_on_boundary
        touches_wire = (is_wire_edge & ~np.isin(edge_keys, chain_edge_keys)).any(axis=1)
        if not any(is_pin) and is_one_of_many_vias(chain, nodes, touches_surface, len(metal.wires)):
            electric, magnetic = compute_via_factors(chain[0], nodes, grid)
        else:
            conductor = _describe_conductor(chain, is_pin, nodes, touches_surface, touches_wire, grid)
            problem, origin_node = _create_local_problem(conductor, grid)
            electric, magnetic = (
                KeyedFactors(factors.keys + encode_rows(origin_node), factors.values)
                for factors in _solve_local_problem(problem)
            )
        if (axis := _find_axis_between_plates(nodes, metal, grid)) is not None:
            magnetic = cancel_pin_polarisation(magnetic, nodes, axis, grid)
        for groups, factors, edge_keys in (
            (electric_groups, electric, electric.keys[:, None]),
            (magnetic_groups, magnetic, get_face_edge_keys(magnetic.keys)),
        ):
            # The field at a node that the wire shares with a sheet or a solid is that of the larger conductor.
            is_at_surface = np.isin(get_edge_node_keys(edge_keys), node_keys[touches_surface]).any(axis=(0, 2))
            is_at_surface &= ~np.isin(edge_keys, chain_edge_keys).any(axis=1)
            groups += _group_by_component(decode_keys(factors.keys), np.where(is_at_surface, 1, factors.values))
    return electric_groups, magnetic_groups


def _find_axis_between_plates(nodes: Integers, metal: Metal, grid: Grid) -> int | None:
    """Return the axis of the sorted `nodes` if they form one column, with metal all around both of its ends."""
    axes = np.flatnonzero(np.ptp(nodes, axis=0))
    if len(axes) != 1:
        return None
    end_nodes = nodes[[0, -1]]
    edges = decode_keys(list_node_edge_keys(encode_rows(end_nodes)))
    is_plate_edge = metal.edges[*np.moveaxis(edges, -1, 0)] | (edges[..., 0] == axes[0])
    is_on_wall = np.isin(end_nodes[:, axes[0]], (0, grid.shape[axes[0]]))
    return int(axes[0]) if np.all(is_plate_edge.all(axis=1) | is_on_wall) else None


def _group_by_component(locations: Integers, factors: Floats) -> list[FactorGroup]:
    return [(axis, locations[locations[:, 0] == axis, 1:], factors[locations[:, 0] == axis]) for axis in range(3)]


def _join_collinear_pieces(pieces: list[MeshedWire], wire_count: int) -> Iterator[tuple[list[MeshedWire], list[bool]]]:
    """Yield each chain of collinear pieces of one radius, and whether each piece is a pin.

    The pieces after the first `wire_count` are pins.
    """
    oriented_pieces = [
        piece
        if piece.rod.direction[np.abs(piece.rod.direction).round(6).argmax()] > 0
        else MeshedWire(replace(piece.rod, ends=piece.rod.ends[::-1]), piece.path[::-1], piece.edges)
        for piece in pieces
    ]
    starts_mm = np.array([piece.rod.ends[0] for piece in oriented_pieces])
    successors: dict[int, int] = {}
    has_predecessor = np.zeros(len(pieces), bool)
    for index, piece in enumerate(oriented_pieces):
        for other_index in np.flatnonzero(np.abs(starts_mm - piece.rod.ends[1]).max(axis=1) < CONTACT_TOLERANCE_MM):
            other_rod = oriented_pieces[other_index].rod
            is_collinear = other_rod.direction @ piece.rod.direction > _MIN_COLLINEAR_COSINE
            if is_collinear and other_rod.radius_mm == piece.rod.radius_mm and not has_predecessor[other_index]:
                successors[index], has_predecessor[other_index] = int(other_index), other_index != index
                break
    for first_index in np.flatnonzero(~has_predecessor):
        indices = [int(first_index)]
        while successors.get(indices[-1], indices[-1]) != indices[-1]:
            indices.append(successors[indices[-1]])
        yield [oriented_pieces[index] for index in indices], [index >= wire_count for index in indices]


def _describe_conductor(
    chain: list[MeshedWire], is_pin: list[bool], nodes: Integers, touches_surface: Mask, touches_wire: Mask, grid: Grid
) -> StraightConductor:
    """Find the joints of `chain`, given which of its `nodes` touch a sheet or solid, and which touch another wire.

    A gap between two sheets or solids is not matched, since its field is theirs and the mesh already resolves it.
    """
    points_mm = grid.get_node_positions(nodes)

    def is_touched(piece: MeshedWire, end: int, is_touching: Mask) -> bool:
        end_node = piece.path[-end]
        distances_mm = np.abs((points_mm - grid.get_node_positions(end_node)) @ piece.rod.direction)
        cell_mm = grid.get_dual_sizes(end_node) @ np.abs(piece.rod.direction)
        return bool(np.any(is_touching & (distances_mm < (1e-6 if piece.rod.is_aligned else cell_mm / 2))))

    low_joint, high_joint = (is_touched(chain[-end], end, touches_surface | touches_wire) for end in (0, 1))
    gaps = []
    for index, piece in enumerate(chain):
        grounded_ends = [end for end in (0, 1) if is_pin[index] and is_touched(piece, end, touches_surface)]
        has_terminals = (index > 0 or low_joint) and (index < len(chain) - 1 or high_joint)
        if is_pin[index] and has_terminals and len(grounded_ends) < 2:
            gaps.append(Gap(index, grounded_ends[0] if grounded_ends else None))
    return StraightConductor(tuple(chain), tuple(gaps), (low_joint, high_joint))


def _create_local_problem(conductor: StraightConductor, grid: Grid) -> tuple[_LocalProblem, Integers]:
    """Return `conductor` on the lines around it, and the index in `grid` of their first node.

    Beyond the ends of `grid`, its last cells are repeated.
    """
    rod, path = conductor.rod, conductor.path
    origin_mm = grid.get_node_positions(path[0])
    cell_mm = np.maximum(grid.get_cell_sizes(path), grid.get_cell_sizes(path - 1)).max()
    extension_mm = (EXTENSION_CELLS * np.abs(rod.direction).sum() + 1) * cell_mm + 2 * rod.radius_mm
    margins_mm = extension_mm * np.abs(rod.direction) + rod.radius_mm + 2 * REGION_CELLS * cell_mm
    local_lines, origin_node = [], np.zeros(3, int)
    for axis, lines in enumerate(grid.lines):
        limits_mm = np.sort(rod.ends[:, axis]) + np.array([-1, 1]) * margins_mm[axis]
        end_widths_mm = np.diff(lines)[[0, -1]]
        padding = np.maximum((limits_mm - lines[[0, -1]]) * (-1, 1) / end_widths_mm, 0).astype(int) + 4
        low_lines = lines[0] - end_widths_mm[0] * np.arange(padding[0], 0, -1)
        padded_lines = np.concatenate([low_lines, lines, lines[-1] + end_widths_mm[1] * np.arange(1, padding[1] + 1)])
        start, stop = padded_lines.searchsorted(limits_mm) + np.array([-2, 2])
        local_lines.append(_round_coordinates(padded_lines[start:stop] - origin_mm[axis]))
        origin_node[axis] = start - padding[0]
    pieces = tuple(
        MeshedWire(
            Rod(_round_coordinates(piece.rod.ends - origin_mm), rod.radius_mm),
            piece.path - origin_node,
            piece.edges - (0, *origin_node),
        )
        for piece in conductor.pieces
    )
    arrays = [*local_lines, *(array for piece in pieces for array in (piece.rod.ends, piece.path, piece.edges))]
    key = (rod.radius_mm, conductor.gaps, conductor.is_joined, *(array.tobytes() for array in arrays))
    local_grid = Grid(tuple(local_lines), np.zeros((2, 3), int))
    return _LocalProblem(key, replace(conductor, pieces=pieces), local_grid), origin_node


def _round_coordinates(coordinates_mm: Floats) -> Floats:
    return np.round(coordinates_mm, _DECIMAL_COUNT) + 0.0  # the addition turns -0.0 into 0.0


@lru_cache(maxsize=256)
def _solve_local_problem(problem: _LocalProblem) -> tuple[KeyedFactors, KeyedFactors]:
    return match_static_fields(problem.conductor, problem.grid)
