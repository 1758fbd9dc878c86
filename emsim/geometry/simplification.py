"""Removal of the details of an outline that would refine a mesh without changing a field."""

import numpy as np
import shapely

from emsim.core.constants import Floats
from emsim.geometry.plate import Outline

CLEANING_TOLERANCE_MM = 2e-3
"""It removes only the rounding of a file's coordinates."""

_CHORD_FRACTION = 0.1  # of the tolerance, for curves, whose chords all err to the same side
_MAX_SLOPE = 0.02


def simplify_outline(outline: Outline, tolerance_mm: float) -> Outline:
    """Return `outline` with square corners and ends in place of small round ones, and nearly aligned edges aligned.

    No point moves by more than `tolerance_mm`. The tolerance is reduced for a part whose topology would change, or
    that would come too near to another part.
    """
    # Abutting zones leave hairline gaps, which no board has.
    gap_mm = max(_CHORD_FRACTION * tolerance_mm, CLEANING_TOLERANCE_MM)
    parts = shapely.get_parts(outline.buffer(gap_mm, join_style="mitre").buffer(-gap_mm, join_style="mitre"))
    parts = shapely.transform(parts[shapely.area(parts) > 0], lambda points: points.round(7))
    parts = shapely.get_parts(shapely.make_valid(parts, method="structure", keep_collapsed=False))
    tree, simplified_parts = shapely.STRtree(parts), []
    for index, part in enumerate(parts):
        neighbour_indices = tree.query(part, "dwithin", 3 * tolerance_mm)
        neighbours = parts[neighbour_indices[neighbour_indices != index]]
        simplified_parts.append(part)
        for part_tolerance_mm in (tolerance_mm, tolerance_mm / 3, min(tolerance_mm / 10, CLEANING_TOLERANCE_MM)):
            rings = [_simplify_ring(ring, part_tolerance_mm) for ring in shapely.get_rings(part)]
            candidate = shapely.Polygon(rings[0], rings[1:])
            if candidate.is_valid and np.all(
                shapely.distance(candidate, neighbours) > 2 / 3 * shapely.distance(part, neighbours)
            ):
                simplified_parts[-1] = shapely.simplify(candidate, 1e-9)
                break
    return shapely.union_all(simplified_parts) if simplified_parts else shapely.Polygon()


def _simplify_ring(ring: shapely.LinearRing, tolerance_mm: float) -> Floats:
    """Replace each path between two aligned edges by aligned edges, where those lie within `tolerance_mm` of it."""
    rounding_mm = min(CLEANING_TOLERANCE_MM, tolerance_mm)
    points = shapely.get_coordinates(shapely.simplify(shapely.Polygon(ring), rounding_mm / 10))[:-1]
    steps = np.abs(np.roll(points, -1, axis=0) - points)
    is_aligned = steps.min(axis=1) <= np.minimum(rounding_mm, _MAX_SLOPE * steps.max(axis=1))
    edge_indices, axes = np.flatnonzero(is_aligned & (steps.max(axis=1) > tolerance_mm)), steps.argmax(axis=1)
    if not len(edge_indices):
        return np.asarray(shapely.get_coordinates(shapely.Polygon(points).simplify(_CHORD_FRACTION * tolerance_mm)))
    for index in edge_indices:
        ends, normal_axis = [index, (index + 1) % len(points)], 1 - axes[index]
        points[ends, normal_axis] = points[ends, normal_axis].mean().round(6)
    paths = []
    for index, next_index in zip(edge_indices, np.roll(edge_indices, -1), strict=True):
        path = points[(index + 1 + np.arange((next_index - index - 1) % len(points) + 1)) % len(points)]
        if len(path) > 1:
            square_path = _square_path(path, axes[index], axes[next_index])
            lines = shapely.LineString(path), shapely.LineString([path[0], *square_path, path[-1]])
            is_near = shapely.hausdorff_distance(*lines, densify=0.25) <= tolerance_mm
            path = (
                square_path if is_near else shapely.get_coordinates(lines[0].simplify(_CHORD_FRACTION * tolerance_mm))
            )
        paths.append(path)
    simplified_points = np.concatenate(paths)
    return simplified_points if len(simplified_points) > 2 else points


def _square_path(path: Floats, first_axis: int, last_axis: int) -> Floats:
    """Return the corners that join an edge along `first_axis` to one along `last_axis`, in place of `path`.

    Parallel edges are joined by a step or a square end, at the position that keeps the area.
    """
    if first_axis != last_axis:
        return np.where(np.arange(2) == first_axis, path[-1:], path[:1])
    along_mm, across_mm = path[:, first_axis], path[:, 1 - first_axis]
    offset_mm = across_mm[-1] - across_mm[0]
    corners = path[[0, -1]]
    corners[:, first_axis] = np.round(np.trapezoid(along_mm, across_mm) / offset_mm if offset_mm else along_mm[0], 6)
    return corners
