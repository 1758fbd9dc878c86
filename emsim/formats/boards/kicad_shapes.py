"""The graphics, tracks and pads of a KiCad file as Shapely geometries, with y negated so that it points up."""

from math import dist, radians
from typing import Any

import numpy as np
import shapely

from emsim.formats.boards.model import XY
from emsim.formats.boards.s_expressions import Node
from emsim.formats.boards.shapes import (
    compute_sweep_rad,
    create_circle,
    create_polygon,
    create_rounded_rectangle,
    dilate_shape,
    merge_shapes,
    parse_number,
    sample_arc,
    transform_shape,
)
from emsim.geometry.plate import Outline

GRAPHIC_NAMES = (
    "segment",
    "arc",
    *(f"{prefix}_{kind}" for prefix in ("gr", "fp") for kind in ("line", "arc", "circle", "rect", "poly", "curve")),
)
_BEZIER_SEGMENT_COUNT = 32
_CORNER_SIGNS = {"top_left": (-1, 1), "top_right": (1, 1), "bottom_left": (-1, -1), "bottom_right": (1, -1)}


def get_point(node: Node, name: str) -> XY:
    if len(numbers := node.get_numbers(name)) < 2:
        raise ValueError(f"a ({node[0]}) has no ({name} x y)")
    return numbers[0], -numbers[1]


def list_vertices(node: Node) -> list[XY]:
    """Return the points of the node's `pts`, which may include arcs."""
    points: list[XY] = []
    for item in node.find_child("pts").find_all("xy", "arc"):
        points += [(parse_number(item[1]), -parse_number(item[2]))] if item[0] == "xy" else _sample_arc(item)
    return points


def _sample_arc(node: Node) -> list[XY]:
    start, end = get_point(node, "start"), get_point(node, "end")
    if not node.find_child("mid"):  # before version 6: the centre, the first point and a clockwise angle
        sweep_rad = -radians(node.get_number("angle"))
        last = complex(*start) + (complex(*end) - complex(*start)) * np.exp(1j * sweep_rad)
        return [end, *sample_arc(end, (last.real, last.imag), start, sweep_rad)]
    a, b = (complex(*point) - complex(*start) for point in (get_point(node, "mid"), end))
    cross_product = (a.conjugate() * b).imag
    if b and abs(cross_product) < 1e-6 * abs(b):
        return [start, end]
    # The circumcentre of 0, a and b. With equal ends, the middle point is opposite them.
    centre = complex(*start) + ((abs(a) ** 2 * b - abs(b) ** 2 * a) / (2j * cross_product) if b else a / 2)
    sweep_rad = compute_sweep_rad(start, end, (centre.real, centre.imag), cross_product < 0)
    return [start, *sample_arc(start, end, (centre.real, centre.imag), sweep_rad)]


def build_centre_line(node: Node) -> Any:
    """Return the LineString of a track or a graphic."""
    kind = node[0].rpartition("_")[2]
    if kind == "circle":
        centre = get_point(node, "center")
        return shapely.LineString(create_circle(2 * dist(centre, get_point(node, "end")), centre).exterior.coords)
    if kind == "rect":
        start, end = np.array([get_point(node, "start"), get_point(node, "end")])
        width_mm, height_mm = np.abs(end - start)
        rectangle = create_rounded_rectangle(width_mm, height_mm, node.get_number("radius"))
        return shapely.LineString(shapely.get_coordinates(rectangle) + (start + end) / 2)
    if kind == "poly":
        points = list_vertices(node)
        return shapely.LineString(points + points[:1])
    if kind == "curve":
        t = np.linspace(0, 1, _BEZIER_SEGMENT_COUNT + 1)[:, None]
        return shapely.LineString(
            (1, 3, 3, 1) * t ** np.arange(4) * (1 - t) ** (3 - np.arange(4)) @ list_vertices(node)
        )
    return shapely.LineString(
        _sample_arc(node) if kind == "arc" else [get_point(node, key) for key in ("start", "end")]
    )


def build_graphic(node: Node) -> Outline:
    """Return the area of a track or a graphic. Without `fill`, a polygon or a closed shape of no width is filled."""
    line, width_mm = build_centre_line(node), (node.find_child("stroke") or node).get_number("width")
    fill = node.get_words("fill")
    if fill[0] in ("yes", "solid") if fill else node[0].endswith("poly") or (line.is_closed and not width_mm):
        area = create_polygon(shapely.get_coordinates(line))
        return dilate_shape(area, width_mm) if width_mm else area
    return dilate_shape(line, width_mm)


def build_pad_shape(node: Node, kind: str) -> Outline:
    """Return the copper of a pad, or of one layer of its pad stack, about its own centre."""
    width_mm, height_mm = (node.get_numbers("size") * 2)[:2]
    if kind == "custom":
        anchor = build_pad_shape(
            node, "rect" if node.find_child("options").get_words("anchor") == ["rect"] else "circle"
        )
        return merge_shapes([anchor, *map(build_graphic, node.find_child("primitives").find_all(*GRAPHIC_NAMES))])
    if kind == "circle":
        return create_circle(width_mm)
    if kind == "trapezoid":
        x, y = width_mm / 2, height_mm / 2
        delta_x, delta_y = (value / 2 for value in node.get_numbers("rect_delta") or (0, 0))
        return create_polygon(
            [
                (-x - delta_y, -y - delta_x),
                (x + delta_y, -y + delta_x),
                (x - delta_y, y - delta_x),
                (-x + delta_y, y + delta_x),
            ]
        )
    if kind not in ("rect", "oval", "roundrect"):
        raise ValueError(f"the pad shape {kind!r:.40} is unknown")
    side_mm = min(width_mm, height_mm)
    radius_ratio = {"rect": 0, "oval": 0.5, "roundrect": node.get_number("roundrect_rratio", 0.25)}[kind]
    shape = create_rounded_rectangle(width_mm, height_mm, side_mm * radius_ratio)
    for corner in node.get_words("chamfer"):  # a chamfer replaces the rounding of its corner
        x, y, cut_mm = width_mm / 2, height_mm / 2, side_mm * node.get_number("chamfer_ratio")
        quadrant = create_polygon([(0, 0), (x, 0), (x, y - cut_mm), (x - cut_mm, y), (0, y)])
        removed, added = transform_shape([shapely.box(0, 0, x, y), quadrant], scale=_CORNER_SIGNS[corner])
        shape = (shape - removed) | added
    return shape
