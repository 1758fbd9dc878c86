"""The outline of a layer, from its polygons, circles and DXF or Gerber file."""

from functools import lru_cache
from pathlib import Path

import shapely

from emsim.core.errors import InputError
from emsim.core.files import compute_content_hash
from emsim.formats.boards.fabrication import is_board_outline, is_gerber, read_board_outline, read_copper
from emsim.formats.dxf import combine_nested_rings, read_dxf
from emsim.geometry.plate import Outline, build_outline
from emsim.geometry.shapes import PolygonVertices
from emsim.geometry.simplification import CLEANING_TOLERANCE_MM, simplify_outline


def create_disc(radius_mm: float, x: float = 0, y: float = 0) -> Outline:
    return shapely.Point(x, y).buffer(radius_mm, quad_segs=32)


def create_rectangle(width_mm: float, height_mm: float, x: float = 0, y: float = 0) -> Outline:
    return shapely.box(x - width_mm / 2, y - height_mm / 2, x + width_mm / 2, y + height_mm / 2)


def combine_outlines(
    polygons_mm: tuple[PolygonVertices, ...],
    circles_mm: tuple[tuple[float, float, float], ...],
    source: tuple[Path, str | None, str | None] | None,
    board_outline: Outline,
) -> Outline | None:
    """Return the combined outline, or None if no outline is given.

    `source` is the path of a file, with the layer name and unit of a DXF file. `board_outline` may be empty.
    """
    return _build_cached_outline(
        polygons_mm, circles_mm, source, board_outline, compute_content_hash(source[0]) if source else None
    )


@lru_cache(maxsize=64)
def _build_cached_outline(
    polygons_mm: tuple[PolygonVertices, ...],
    circles_mm: tuple[tuple[float, float, float], ...],
    source: tuple[Path, str | None, str | None] | None,
    board_outline: Outline,
    content_hash: str | None,
) -> Outline | None:
    """`content_hash`, that of the file, is used only as part of the cache key."""
    rings = [build_outline([vertices]) for vertices in polygons_mm]
    if not all(ring.area for ring in rings):
        raise InputError("polygons_mm", "contains a polygon with no area", "List its vertices in boundary order.")
    rings += [create_disc(radius_mm, x, y) for x, y, radius_mm in circles_mm]
    if source and source[0].suffix.lower() != ".dxf" and is_gerber(path := source[0]):
        if any(source[1:]):
            raise InputError(str(path), "is a Gerber file, which takes no dxf_layer or unit", "Remove those keys.")
        area = read_board_outline(path) if is_board_outline(path) else read_copper(path, board_outline or None)
        if not area.area:
            raise InputError(str(path), "draws nothing", "Remove the layer, or name another file.")
        area = simplify_outline(area, CLEANING_TOLERANCE_MM)
        rings += list(shapely.polygons(shapely.get_rings(shapely.get_parts(area))))
    elif source:
        rings += read_dxf(*source)
    return combine_nested_rings(rings) if rings else None
