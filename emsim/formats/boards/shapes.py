"""The plane shapes that board files are drawn with, as Shapely geometries in mm."""

from collections.abc import Sequence
from math import atan2, ceil, hypot, pi, sqrt, tau
from typing import Any

import numpy as np
import shapely

from emsim.core.constants import Floats
from emsim.formats.boards.model import XY
from emsim.geometry.plate import Outline

MAX_COORDINATE_MM = 1e5
_CHORD_TOLERANCE_MM = 1e-3
_QUADRANT_SEGMENT_RANGE = 8, 64  # a circle of 32 segments lacks 0.64 % of its area
_JOIN_TOLERANCE_MM = 0.02  # the largest gap between two ends of a board's outline that is closed


def parse_number(text: str) -> float:
    """Return a length, angle or factor. Raise ValueError if it is not finite, or is absurdly large."""
    if not abs(value := float(text)) <= MAX_COORDINATE_MM:
        raise ValueError(f"the number {text:.20} is out of range")
    return value


def _count_quadrant_segments(radius_mm: float) -> int:
    """A chord over the angle θ lies r θ² / 8 from its arc."""
    count = ceil(pi / 2 * sqrt(abs(radius_mm) / (8 * _CHORD_TOLERANCE_MM)))
    return min(max(count, _QUADRANT_SEGMENT_RANGE[0]), _QUADRANT_SEGMENT_RANGE[1])


def dilate_shape(shape: Any, width_mm: float) -> Outline:
    """Return the area that a round pen of the diameter `width_mm` covers along `shape`."""
    return shapely.buffer(shape, width_mm / 2, quad_segs=_count_quadrant_segments(width_mm / 2))


def create_circle(diameter_mm: float, centre: XY = (0, 0)) -> Outline:
    return dilate_shape(shapely.Point(centre), diameter_mm)


def create_rounded_rectangle(width_mm: float, height_mm: float, radius_mm: float = 0) -> Outline:
    """Return a rectangle about the origin. A `radius_mm` of half its smaller side gives an obround."""
    if (radius_mm := min(radius_mm, width_mm / 2, height_mm / 2)) <= 0:
        return shapely.box(-width_mm / 2, -height_mm / 2, width_mm / 2, height_mm / 2)
    x, y = width_mm / 2 - radius_mm, height_mm / 2 - radius_mm
    return dilate_shape(shapely.multipoints([(-x, -y), (x, -y), (x, y), (-x, y)]).convex_hull, 2 * radius_mm)


def create_polygon(points: Sequence[XY] | Floats) -> Outline:
    """Return the area inside a contour, which may reach its holes along cuts of no width."""
    if len(points) < 3:
        return shapely.Polygon()
    return shapely.make_valid(shapely.polygons(np.asarray(points)), method="structure", keep_collapsed=False)


def transform_shape(shape: Any, offset: XY = (0, 0), angle_deg: float = 0, scale: XY = (1, 1)) -> Any:
    """Scale `shape`, rotate it anticlockwise about the origin, and translate it."""
    cosine, sine = np.cos(np.radians(angle_deg)).round(15), np.sin(np.radians(angle_deg)).round(15)
    matrix = np.array([[cosine, -sine], [sine, cosine]]) * scale
    return shapely.transform(shape, lambda points: points @ matrix.T + offset)


def compute_sweep_rad(start: XY, end: XY, centre: XY, is_clockwise: bool) -> float:
    """Return the signed angle of an arc. Equal ends give a full circle."""
    start_rad, end_rad = (atan2(y - centre[1], x - centre[0]) for x, y in (start, end))
    return -((start_rad - end_rad) % tau or tau) if is_clockwise else (end_rad - start_rad) % tau or tau


def sample_arc(start: XY, end: XY, centre: XY, sweep_rad: float) -> list[XY]:
    """Return the points of an arc after `start`. The radius varies linearly if those of the two ends differ."""
    radii_mm = [hypot(x - centre[0], y - centre[1]) for x, y in (start, end)]
    segment_count = ceil(min(abs(sweep_rad), tau) / (pi / 2) * _count_quadrant_segments(radii_mm[0]) - 1e-6)
    fractions = np.arange(1, segment_count) / max(segment_count, 1)
    angles_rad = atan2(start[1] - centre[1], start[0] - centre[0]) + sweep_rad * fractions
    points = np.interp(fractions, (0, 1), radii_mm) * np.exp(1j * angles_rad) + complex(*centre)
    return [*zip(points.real.tolist(), points.imag.tolist(), strict=True), end]


def merge_shapes(shapes: Sequence[Outline]) -> Outline:
    """Return the union of `shapes`. Those inside a large one, as most via pads are, are dropped first for speed."""
    parts = shapely.get_parts(np.array(shapes, object))
    parts = parts[shapely.area(parts) > 0]
    if not len(parts):
        return shapely.Polygon()
    areas = shapely.area(parts)
    large_indices = np.argsort(-areas)[:32]
    covering, covered = shapely.STRtree(parts).query(parts[large_indices], "contains_properly")
    return shapely.union_all(np.delete(parts, covered[large_indices[covering] != covered]))


def fill_outline(lines: Sequence[Any]) -> Outline:
    """Return the area that the LineStrings `lines` enclose. A loop inside another is a cut-out.

    Lines that close no loop are ignored.
    """
    point_lists = [shapely.get_coordinates(line) for line in lines if line.length]
    if not point_lists:
        return shapely.Polygon()
    ends = np.concatenate([points[[0, -1]] for points in point_lists])
    end_points = shapely.points(ends)
    indices, neighbours = shapely.STRtree(end_points).query(end_points, "dwithin", _JOIN_TOLERANCE_MM)
    targets = np.arange(len(ends))
    np.minimum.at(targets, indices, neighbours)
    while (targets != targets[targets]).any():
        targets = targets[targets]
    for points, joined_ends in zip(point_lists, ends[targets].reshape(-1, 2, 2), strict=True):
        points[[0, -1]] = joined_ends
    noded_lines = shapely.union_all([shapely.LineString(points) for points in point_lists], grid_size=1e-6)
    faces = shapely.get_parts(shapely.polygonize(shapely.get_parts(noded_lines)))
    if not len(faces):
        return shapely.Polygon()
    shells = shapely.polygons(shapely.get_exterior_ring(faces))
    depths = np.bincount(shapely.STRtree(shells).query(shapely.point_on_surface(faces), "within")[0], None, len(faces))
    return shapely.set_precision(shapely.union_all(faces[depths % 2 == 1]), 0)
