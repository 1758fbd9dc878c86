"""The outlines and the filled shapes on one layer of a DXF drawing."""

import codecs
import io
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from emsim.core.constants import UNITS_MM, Floats
from emsim.core.errors import InputError, suggest_name
from emsim.core.files import translate_read_errors
from emsim.formats.text_files import require_file_size
from emsim.geometry.plate import Outline, build_outline

MAX_DXF_BYTES = 2**25
MAX_ENTITY_COUNT = 200_000
MAX_VERTEX_COUNT = 2_000_000
MAX_ENTITY_SIZE_MM = 1e5
_MAX_BLOCK_DEPTH = 32
_MEMORY_FACTOR = 32
_SIZE_REMEDY = "Export only the antenna's outlines."
_SNAP_TOLERANCE_MM = 1e-3  # endpoints of lines and arcs are snapped to a grid of this pitch, and joined if equal
_FLATTENING_TOLERANCE_MM = 2e-3
_INSUNITS_MM = {1: 25.4, 2: 304.8, 4: 1, 5: 10, 6: 1e3, 8: 25.4e-6, 9: 25.4e-3, 10: 914.4, 12: 1e-6, 13: 1e-3, 14: 100}
_CURVE_TYPES = ("LINE", "ARC", "CIRCLE", "ELLIPSE", "SPLINE", "LWPOLYLINE", "POLYLINE")
_QUADRILATERAL_TYPES = ("SOLID", "TRACE", "3DFACE")
_HATCH_TYPES = ("HATCH", "MPOLYGON")
_UNSUPPORTED_TYPES = ("REGION", "BODY", "3DSOLID", "SURFACE", "PLANESURFACE", "EXTRUDEDSURFACE", "MESH", "MLINE")
_SHAPE_TYPES = frozenset((*_CURVE_TYPES, *_QUADRILATERAL_TYPES, *_HATCH_TYPES, *_UNSUPPORTED_TYPES))
_HATCH_STYLE_DEPTHS = {1: 2, 2: 1}  # "outermost" and "ignore islands"; the normal style is even-odd

_logger = logging.getLogger(__name__)
logging.getLogger("ezdxf").addHandler(logging.NullHandler())  # it logs a warning for each irregular entity

EntityInstance = tuple[Any, str, Any]
"""An entity, its effective layer, and the matrix from its block's coordinates to the drawing's."""


def combine_nested_rings(rings: Sequence[Outline], max_depth: int | None = None) -> Outline:
    """Return the union of `rings`, in which a ring that lies wholly inside an odd number of others is a hole."""
    outline = shapely.Polygon()
    if not rings:
        return outline
    distinct_rings = np.array(list({shapely.normalize(ring).wkb: ring for ring in rings}.values()))
    depths = np.bincount(shapely.STRtree(distinct_rings).query(distinct_rings, "covers")[1])
    for depth in np.unique(depths)[:max_depth]:
        level_union = shapely.union_all(distinct_rings[depths == depth])
        outline = outline | level_union if depth % 2 else outline - level_union
    return outline


def read_dxf(path: Path, layer_name: str | None, unit: str | None) -> list[Outline]:
    """Return the layer's copper in mm, as rings for `combine_nested_rings`."""
    import ezdxf  # slow to import

    with translate_read_errors(path, "DXF"):
        require_file_size(path, MAX_DXF_BYTES, _MEMORY_FACTOR, _SIZE_REMEDY)
        try:
            content = path.read_bytes()
            drawing = ezdxf.readfile(path) if content.startswith(b"AutoCAD Binary") else _parse_text_drawing(content)
            # For a drawing without a header, ezdxf defaults to metres.
            declared_unit_mm = _INSUNITS_MM.get(drawing.units) if b"$INSUNITS" in content else None
            if not (unit_mm := UNITS_MM[unit] if unit else declared_unit_mm):
                raise InputError(str(path), "does not declare its unit", 'Set one on the layer, such as unit = "mm".')
            if _count_entities(drawing.modelspace(), {}) > MAX_ENTITY_COUNT:
                cause = f"has more than {MAX_ENTITY_COUNT:,} entities once its blocks are expanded"
                raise InputError(str(path), cause, _SIZE_REMEDY)
            entities = list(_expand_blocks(drawing.modelspace(), "0", ezdxf.math.Matrix44.scale(unit_mm)))
            return _build_rings(path, _select_layer(path, entities, layer_name))
        except (StopIteration, ArithmeticError, LookupError, ezdxf.DXFError, shapely.errors.ShapelyError) as error:
            raise ValueError(" ".join(str(error).split()) or "it is truncated") from error


def _parse_text_drawing(content: bytes) -> Any:
    """Parse an ASCII DXF file, after removing the byte-order mark and trailing spaces that ezdxf rejects."""
    from ezdxf.filemanagement import dxf_stream_info, read

    if not content.strip():
        raise ValueError("it is empty")
    content = b"\n".join(line.rstrip() for line in content.removeprefix(codecs.BOM_UTF8).splitlines()) + b"\n"
    encoding = dxf_stream_info(io.StringIO(content.decode("latin-1"))).encoding
    return read(io.StringIO(content.decode(encoding, "replace")))


def _count_entities(layout: Any, block_counts: dict[str, int], depth: int = 0) -> int:
    """Count the entities after block expansion, in linear time. `block_counts` memoises the count by block."""
    if depth > _MAX_BLOCK_DEPTH:
        raise ValueError(f"its blocks are nested more than {_MAX_BLOCK_DEPTH} deep, or are recursive")
    entity_count = len(layout)
    for block_reference in layout.query("INSERT"):
        if (block_name := block_reference.dxf.name) not in block_counts:
            if (block := block_reference.block()) is None:
                raise ValueError(f"it does not define the block '{block_name}'")
            block_counts[block_name] = _count_entities(block, block_counts, depth + 1) + 1
        entity_count += (
            block_counts[block_name] * max(block_reference.dxf.row_count, 1) * max(block_reference.dxf.column_count, 1)
        )
    return entity_count


def _expand_blocks(layout: Any, parent_layer: str, matrix: Any) -> Iterator[EntityInstance]:
    """Yield the visible entities. In a block, an entity on layer 0 inherits the layer of the block's reference."""
    for entity in layout:
        if not entity.dxf.is_supported("layer"):  # an entity type that ezdxf does not support
            yield entity, parent_layer, matrix
        elif not entity.dxf.get("invisible"):
            layer = parent_layer if entity.dxf.layer == "0" else entity.dxf.layer.lower()
            if entity.dxftype() != "INSERT":
                yield entity, layer, matrix
                continue
            for block_reference in entity.multi_insert() if entity.mcount > 1 else [entity]:
                yield from _expand_blocks(entity.block(), layer, block_reference.matrix44() @ matrix)


def _select_layer(path: Path, entities: list[EntityInstance], layer_name: str | None) -> list[EntityInstance]:
    layers = sorted({layer for entity, layer, _ in entities if entity.dxftype() in _SHAPE_TYPES})
    if layers and (layer_name.lower() not in layers if layer_name else len(layers) > 1):
        cause = f"has no layer '{layer_name}'" if layer_name else "has several layers, and dxf_layer is missing"
        raise InputError(str(path), cause, suggest_name(layer_name or "", layers))
    layer_entities = [instance for instance in entities if not layer_name or instance[1] == layer_name.lower()]
    if skipped_counts := Counter(
        entity.dxftype() for entity, _, _ in layer_entities if entity.dxftype() not in _SHAPE_TYPES
    ):
        summary = ", ".join(f"{count} {entity_type}" for entity_type, count in skipped_counts.items())
        _logger.warning("%s: skipped the entities that are not shapes: %s.", path, summary)
    return [instance for instance in layer_entities if instance[0].dxftype() in _SHAPE_TYPES]


def _build_rings(path: Path, entities: list[EntityInstance]) -> list[Outline]:
    from ezdxf.path import from_hatch, make_path

    curves, filled_shapes, vertex_count = [], [], 0
    for entity, _, matrix in entities:
        entity_type = entity.dxftype()
        is_mesh = entity_type == "POLYLINE" and (entity.is_polygon_mesh or entity.is_poly_face_mesh)
        if is_mesh or entity_type in _UNSUPPORTED_TYPES:
            cause = f"contains a {entity_type}{' mesh' * is_mesh} entity, whose shape cannot be read"
            raise InputError(str(path), cause, "Explode it into lines and arcs, or move it to another layer.")
        boundaries = []
        for boundary in from_hatch(entity) if entity_type in _HATCH_TYPES else [make_path(entity)]:
            boundaries.append(_flatten_boundary(path, boundary.transform(matrix)))
            if (vertex_count := vertex_count + len(boundaries[-1])) > MAX_VERTEX_COUNT:
                raise InputError(str(path), f"has more than {MAX_VERTEX_COUNT:,} vertices", _SIZE_REMEDY)
        if entity_type in _HATCH_TYPES:
            max_depth = _HATCH_STYLE_DEPTHS.get(entity.dxf.hatch_style) if entity_type == "HATCH" else None
            loops = [points for points in boundaries if len(points) > 2]
            filled_shapes.append(
                combine_nested_rings(_to_polygons(loops), max_depth) if max_depth else build_outline(loops)
            )
        elif entity_type in _QUADRILATERAL_TYPES:
            filled_shapes += _to_polygons(boundaries)
        elif len(boundaries[0]) > 1 and getattr(entity, "has_width", False):
            filled_shapes.append(_build_trace(path, entity, matrix, boundaries[0]))
        else:
            curves += boundaries
    rings = _to_polygons(_join_curves(path, curves))
    if filled_shapes:  # a filled shape is copper wherever it lies, and never a hole
        copper = shapely.union_all([combine_nested_rings(rings), *filled_shapes])
        rings = _to_polygons(ring.coords for ring in shapely.get_rings(shapely.get_parts(copper)))
    if not rings:
        raise InputError(str(path), "contains no closed outline", "Draw closed curves, hatches or wide polylines.")
    return rings


def _snap_points(vertices: Iterable[Any]) -> Floats:
    points = np.array([(vertex.x, vertex.y) for vertex in vertices]).reshape(-1, 2)
    return np.asarray(np.round(points / _SNAP_TOLERANCE_MM) * _SNAP_TOLERANCE_MM)


def _flatten_boundary(path: Path, boundary: Any) -> Floats:
    if len(boundary) and not np.ptp(_snap_points(boundary.control_vertices()), axis=0).max() <= MAX_ENTITY_SIZE_MM:
        cause = f"has an entity larger than {MAX_ENTITY_SIZE_MM / 1e3:g} m"
        raise InputError(str(path), cause, 'If its declared unit is wrong, set one on the layer, such as unit = "mm".')
    return _snap_points(boundary.flattening(_FLATTENING_TOLERANCE_MM))


def _to_polygons(boundaries: Iterable[Any]) -> list[Outline]:
    return [polygon for points in boundaries if len(points) > 2 and (polygon := build_outline([points])).area]


def _build_trace(path: Path, polyline: Any, matrix: Any, centre_line: Floats) -> Outline:
    """Return the area that a polyline with a width covers."""
    from ezdxf.render.trace import TraceBuilder

    elevation = polyline.dxf.elevation
    faces = TraceBuilder.from_polyline(polyline, segments=256).faces_wcs(
        polyline.ocs(), getattr(elevation, "z", elevation)
    )
    polygons = _to_polygons(_snap_points(matrix.transform_vertices(face)) for face in faces)
    # Dilation and erosion close the rounding gaps between the faces of arcs and lines.
    dilated_trace = shapely.union_all(shapely.buffer(polygons, _FLATTENING_TOLERANCE_MM, join_style="mitre"))
    if not shapely.dwithin(
        shapely.points((centre_line[1:] + centre_line[:-1]) / 2), dilated_trace, 5 * _FLATTENING_TOLERANCE_MM
    ).all():
        cause = "has a polyline from ({:g}, {:g}) mm in which only some segments have a width".format(*centre_line[0])
        raise InputError(str(path), cause, "Give every segment a width, or none.")
    return dilated_trace.buffer(-_FLATTENING_TOLERANCE_MM, join_style="mitre").simplify(1e-9)


def _join_curves(path: Path, curves: list[Floats]) -> list[Any]:
    """Return the points of the closed curves, and of the loops that open curves form end to end."""
    lines = [shapely.LineString(curve) for curve in curves if len(curve) > 1]
    open_lines = {shapely.normalize(line).wkb: line for line in lines if line.length and not line.is_closed}
    loops = [line for line in lines if line.length and line.is_closed]
    for loop in shapely.get_parts(shapely.line_merge(shapely.MultiLineString(list(open_lines.values())))):
        if not loop.is_closed:
            cause = "has an outline that is open, or branches, at ({:g}, {:g}) mm".format(*loop.coords[0])
            raise InputError(str(path), cause, "Close it, or draw it as a polyline with a width.")
        loops.append(loop)
    return [loop.coords for loop in loops]
