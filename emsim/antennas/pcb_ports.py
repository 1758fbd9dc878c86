"""The port at a pad or a point of a circuit board, whose form follows from the copper around it."""

from math import dist
from typing import Any

import numpy as np
import shapely

from emsim.antennas.pcb_keys import PadPort
from emsim.antennas.pcb_stack import PcbStack
from emsim.core.constants import Floats
from emsim.core.errors import InputError
from emsim.formats.boards.model import XY, Pad
from emsim.geometry.plate import Outline
from emsim.scene.ports import Port

_RAY_LENGTH_MM = 1e4
_CONTACT_MM = 0.02
_MAX_LINE_WIDTH_RATIO = 6  # width over height: a line of about 20 Ω on FR-4. Wider copper is a patch, fed by a probe.
_MAX_OPENING_ASPECT = 1.5  # the largest over the smallest radius of an opening that counts as round
_COAXIAL_RADIUS_RATIO = 3.3  # that of a 50 Ω line in PTFE
_AXES = np.eye(2)

Geometry = dict[str, Any]
"""The keys that give a port or a load its position and size."""


def measure_runs(area: Outline, point: Floats, direction: Floats) -> Floats:
    """Return where the line through `point` enters and leaves `area`, as ascending distances in mm: (run, 2)."""
    line = shapely.LineString(point + np.outer([-_RAY_LENGTH_MM, _RAY_LENGTH_MM], direction))
    pieces = [piece for piece in shapely.get_parts(area & line) if piece.length]
    pieces = shapely.get_parts(shapely.line_merge(shapely.MultiLineString(pieces)))
    distances_mm = [np.sort((shapely.get_coordinates(piece)[[0, -1]] - point) @ direction) for piece in pieces]
    return np.sort(np.reshape(distances_mm, (-1, 2)), axis=0).round(7)


def _measure_chord(area: Outline, point: Floats, direction: Floats) -> Floats:
    """Return the run of `area` that contains `point`, or (0, 0)."""
    runs_mm = measure_runs(area, point, direction)
    return next(iter(runs_mm[(runs_mm[:, 0] <= _CONTACT_MM) & (runs_mm[:, 1] >= -_CONTACT_MM)]), np.zeros(2))


def _build_gap_sheet(
    stack: PcbStack, index: int, ends: Floats, max_width_mm: float, width_mm: float | None = None
) -> Geometry:
    """Return a sheet across the gap between `ends`, (2, 2), as wide as the copper on both sides of it."""
    direction = (ends[1] - ends[0]) / np.linalg.norm(ends[1] - ends[0])
    normal = np.array([-direction[1], direction[0]])
    chords_mm = [
        _measure_chord(stack.copper[index], end + sign * _CONTACT_MM * direction, normal)
        for end, sign in zip(ends, (-1, 1), strict=True)
    ]
    if width_mm is None:
        width_mm = min(max_width_mm, 2 * float(np.abs(chords_mm).min()))
    start_mm, end_mm = ((*end, stack.get_substrate_z_mm(index)) for end in ends)
    return {"start_mm": start_mm, "end_mm": end_mm, "side_mm": (*(width_mm * normal), 0) if width_mm else None}


def span_pads(stack: PcbStack, first: Pad, second: Pad, index: int, width_mm: float | None = None) -> Geometry | None:
    """Return a sheet across the gap between two pads of the layer `index`, or None if copper joins them there."""
    start, distance_mm = np.array(first.position), dist(first.position, second.position)
    if not distance_mm:
        return None
    direction = (second.position - start) / distance_mm
    gaps_mm = measure_runs(stack.copper[index], start, direction).ravel()[1:-1].reshape(-1, 2)
    if not len(gaps_mm := gaps_mm[(gaps_mm[:, 0] >= 0) & (gaps_mm[:, 1] <= distance_mm)]):
        return None
    normal = np.array([-direction[1], direction[0]])
    pad_width_mm = min(np.ptp(shapely.get_coordinates(pad.shapes[index]) @ normal) for pad in (first, second))
    ends = start + np.outer([gaps_mm[0, 0], gaps_mm[-1, 1]], direction)
    return _build_gap_sheet(stack, index, ends, pad_width_mm, width_mm)


def build_pad_ports(stack: PcbStack, port: PadPort, port_index: int) -> list[Port]:
    """Return the port, or the two ports with one feed that drive both gaps of a coplanar line."""
    geometries = _find_geometries(stack, port)
    common_keys = {"name": port.pad, "feed": port.feed, "weight": port.weight / len(geometries) ** 0.5}
    if len(geometries) > 1:
        common_keys |= {"feed": port.feed or f"ports[{port_index}]", "feed_impedance_ohm": port.impedance_ohm}
    return [Port(**keys, **common_keys, impedance_ohm=port.impedance_ohm * len(geometries)) for keys in geometries]


def _find_geometries(stack: PcbStack, port: PadPort) -> list[Geometry]:
    pad = stack.find_pads(port.pad, "pad")[0] if port.pad else None
    point = stack.convert_point(port.position_mm) if port.position_mm or not pad else pad.position  # type: ignore[arg-type]
    indices = [stack.find_layer(port.layer, "layer")] if port.layer else sorted(pad.shapes) if pad else [0]
    islands = {
        index: island
        for index in indices
        if index < len(stack.copper) and (island := stack.find_island(index, point)) is not None
    }
    if not islands:
        x, y = stack.convert_point(point)
        cause = f"({x:g}, {y:g}) is not on the copper of {stack.copper_layers[indices[0]].name}"
        remedy = "Move it, or name its layer. `emsim show` draws the board's file with its coordinates."
        raise InputError("position_mm" if port.position_mm else "pad", cause, remedy)
    hole = next((hole for hole in stack.plated_holes if dist(hole.start, point) < hole.diameter_mm / 2), None)
    # A pin's signal layer is the one on which it joins the most copper.
    index = max(islands, key=lambda i: round(islands[i].area, 3)) if hole else min(islands)
    if pad and port.reference_pad:
        other_pad = stack.find_pads(port.reference_pad, "reference_pad")[0]
        if not (
            geometry := index in other_pad.shapes.keys() & pad.shapes
            and span_pads(stack, other_pad, pad, index, port.width_mm)
        ):
            cause = f"has no gap to {pad.name} on {stack.copper_layers[index].name}"
            raise InputError("reference_pad", cause, "Name a pad that faces it on that layer.")
        return [geometry]
    other_indices = sorted(set(range(len(stack.copper))) - {index}, key=lambda i: (abs(i - index), -i))
    if port.reference_layer:
        other_indices = [i for i in [stack.find_layer(port.reference_layer, "reference_layer")] if i != index]
    pin_diameter_mm = hole.diameter_mm if hole else port.width_mm
    if not hole:
        for other_index in other_indices:
            island = stack.find_island(other_index, point)
            if island is not None and not _find_opening(stack, other_index, point):
                return [_build_vertical_port(stack, port, pad, np.array(point), index, other_index)]
    for other_index in reversed(other_indices):
        if outer_radius_mm := _find_opening(stack, other_index, point):
            stack.plated_holes = [other for other in stack.plated_holes if other is not hole]
            return [_build_coaxial_port(stack, point, index, other_index, outer_radius_mm, pin_diameter_mm)]
    if geometries := _build_coplanar_ports(stack, port, pad, np.array(point), index):
        return geometries
    remedy = "Give reference_pad, or give the port's ends as start_mm and end_mm."
    raise InputError("pad" if pad else "position_mm", "has no ground below it or beside it", remedy)


def _find_opening(stack: PcbStack, index: int, point: XY) -> float | None:
    """Return the radius of the round opening about `point` in the layer `index`. It may hold a land."""
    centre = shapely.Point(point)
    for ring in (ring for part in shapely.get_parts(stack.copper[index]) for ring in part.interiors):
        if shapely.Polygon(ring).contains(centre):
            radius_mm = centre.distance(ring)
            if centre.hausdorff_distance(ring) < _MAX_OPENING_ASPECT * radius_mm:
                return round(float(radius_mm), 6)
    return None


def _build_coaxial_port(
    stack: PcbStack, point: XY, index: int, ground_index: int, outer_radius_mm: float, pin_diameter_mm: float | None
) -> Geometry:
    """The port replaces the pin's land in the ground plane."""
    if (land := stack.find_island(ground_index, point)) is not None:
        stack.copper[ground_index] -= land
    return {
        "start_mm": (*point, stack.get_face_z_mm(ground_index, index)),
        "end_mm": (*point, stack.get_face_z_mm(index, ground_index)),
        "radius_mm": min((pin_diameter_mm or 0) / 2 or outer_radius_mm / _COAXIAL_RADIUS_RATIO, 0.9 * outer_radius_mm),
        "outer_radius_mm": outer_radius_mm,
    }


def _build_vertical_port(
    stack: PcbStack, port: PadPort, pad: Pad | None, point: Floats, index: int, ground_index: int
) -> Geometry:
    """Return a sheet from the ground up to the line, across the direction in which the copper is narrowest."""
    z_range_mm = stack.get_face_z_mm(ground_index, index), stack.get_face_z_mm(index, ground_index)
    chords_mm = np.array([_measure_chord(stack.copper[index], point, direction) for direction in _AXES])
    axis = int(np.ptp(chords_mm, axis=1).argmin())
    chord_mm = chords_mm[axis]
    if pad and index in pad.shapes and not port.position_mm:
        chord_mm = np.clip(_measure_chord(pad.shapes[index], point, _AXES[axis]), *chord_mm)
    if port.width_mm is not None:
        chord_mm = np.array([-0.5, 0.5]) * port.width_mm
    elif not pad and np.ptp(chord_mm) > _MAX_LINE_WIDTH_RATIO * np.ptp(z_range_mm):
        chord_mm = np.zeros(2)
    start_mm, end_mm = ((*(point + chord_mm.mean() * _AXES[axis]), z_mm) for z_mm in z_range_mm)
    side_mm = (*(np.ptp(chord_mm) * _AXES[axis]), 0) if np.ptp(chord_mm) else None
    return {"start_mm": start_mm, "end_mm": end_mm, "side_mm": side_mm}


def _build_coplanar_ports(stack: PcbStack, port: PadPort, pad: Pad | None, point: Floats, index: int) -> list[Geometry]:
    """Return a sheet across the narrowest gap along x or y, and another if the opposite gap is as narrow."""
    gaps = []
    for direction in (_AXES[0], -_AXES[0], _AXES[1], -_AXES[1]):
        runs_mm = measure_runs(stack.copper[index], point, direction)
        runs_mm = runs_mm[runs_mm[:, 1] >= -_CONTACT_MM]
        own_mm = (
            np.ptp(shapely.get_coordinates(pad.shapes[index]) @ direction) if pad and index in pad.shapes else np.inf
        )
        if len(runs_mm) > 1 and runs_mm[0, 1] <= own_mm:
            gaps.append((runs_mm[1, 0], runs_mm[1, 0] - runs_mm[0, 1], direction))
    if not gaps:
        return []
    _, min_gap_mm, first_direction = min(gaps, key=lambda gap: gap[0])
    return [
        _build_gap_sheet(
            stack, index, point + np.outer([far_mm, far_mm - gap_mm], direction), 2 * gap_mm, port.width_mm
        )
        for far_mm, gap_mm, direction in gaps
        if direction @ first_direction and abs(gap_mm - min_gap_mm) < 0.25 * min_gap_mm
    ]
