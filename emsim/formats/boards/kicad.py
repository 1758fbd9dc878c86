"""The stack-up, copper, holes and components of a KiCad board (.kicad_pcb), versions 5 to 10."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import shapely

from emsim.core.errors import InputError
from emsim.core.files import compute_content_hash
from emsim.formats.boards.gerber import MAX_OBJECT_COUNT, SIZE_REMEDY, open_board_file
from emsim.formats.boards.kicad_shapes import (
    GRAPHIC_NAMES,
    build_centre_line,
    build_graphic,
    build_pad_shape,
    get_point,
    list_vertices,
)
from emsim.formats.boards.model import XY, CircuitBoard, Hole, Pad, StackLayer
from emsim.formats.boards.s_expressions import Node, parse_s_expression
from emsim.formats.boards.shapes import (
    create_circle,
    create_polygon,
    dilate_shape,
    fill_outline,
    merge_shapes,
    transform_shape,
)
from emsim.geometry.plate import Outline

# KiCad's own defaults, for a file without a stack-up.
_DEFAULT_COPPER_MM, _DEFAULT_PERMITTIVITY, _DEFAULT_LOSS_TANGENT = 0.035, 4.5, 0.02
_LAST_STROKED_FILL_VERSION = 20250209  # up to it, a zone's fill has an outline unless the zone says otherwise
_MAX_COPPER_LAYER_COUNT = 32

_logger = logging.getLogger(__name__)


def read_kicad(path: Path) -> CircuitBoard:
    return _read_cached_kicad(path, compute_content_hash(path))


@lru_cache(maxsize=8)
def _read_cached_kicad(path: Path, content_hash: str) -> CircuitBoard:
    """`content_hash` is used only as part of the cache key."""
    with open_board_file(path, "a KiCad board") as text:
        if not text[1:].lstrip().startswith("kicad_pcb"):
            raise ValueError("it does not start with (kicad_pcb")
        root = parse_s_expression(text)
        if sum(len(item) if item[:1] in (["footprint"], ["module"]) else 1 for item in root) > MAX_OBJECT_COUNT:
            raise InputError(str(path), f"has more than {MAX_OBJECT_COUNT:,} items", SIZE_REMEDY)
        # Version 5 lets the user rename the copper layers. Every version lists them from top to bottom.
        names = [
            str(row[1]) for row in root.find_child("layers")[1:] if row[2] in ("signal", "power", "mixed", "jumper")
        ]
        if not 1 <= len(names) <= _MAX_COPPER_LAYER_COUNT:
            raise ValueError(f"it has {len(names)} copper layers")
        drawing = _Drawing(path, names, int((root.get_words("version") or ["0"])[0]), [[] for _ in names])
        drawing.add_items(root)
        for footprint in root.find_all("footprint", "module"):
            drawing.add_footprint(footprint)
        if drawing.text_count:
            _logger.warning("%s: skipped %d texts on copper layers.", path, drawing.text_count)
        copper_layers = [merge_shapes(shapes) for shapes in drawing.shapes]
        if not any(copper.area for copper in copper_layers):
            raise InputError(str(path), "has no copper", "Check that it is the finished board.")
        outline = fill_outline(drawing.edge_lines)
        if not outline.area:
            if drawing.edge_lines:
                raise InputError(str(path), "has an outline on Edge.Cuts that is not closed", "Close it in KiCad.")
            outline = shapely.box(*shapely.total_bounds(copper_layers))
        layers = list(_build_stackup(root, names, copper_layers))
        return CircuitBoard(layers, outline, drawing.holes, drawing.pads, drawing.component_values, y_sign=-1)


def _build_stackup(root: Node, names: list[str], copper_layers: list[Outline]) -> Iterator[StackLayer]:
    """Yield the copper layers and the dielectrics between them. The solder mask is left out."""
    rows = list(root.find_child("setup").find_child("stackup").find_all("layer"))
    copper_indices = [index for index, row in enumerate(rows) if row.get_words("type") == ["copper"]]
    if rows and len(copper_indices) != len(names):
        raise ValueError("its stack-up and its list of layers have different copper layers")
    for index, (name, copper) in enumerate(zip(names, copper_layers, strict=True)):
        if index and rows:
            for row in rows[copper_indices[index - 1] + 1 : copper_indices[index]]:
                yield from _list_sublayers(row)
        elif index:
            total_mm = root.find_child("general").get_number("thickness", 1.6) - len(names) * _DEFAULT_COPPER_MM
            thickness_mm = round(total_mm / (len(names) - 1), 6)
            yield StackLayer(
                f"dielectric {index}", thickness_mm, None, None, _DEFAULT_PERMITTIVITY, _DEFAULT_LOSS_TANGENT
            )
        row = rows[copper_indices[index]] if rows else Node()
        yield StackLayer(name, row.get_number("thickness", _DEFAULT_COPPER_MM), copper)


def _list_sublayers(row: Node) -> Iterator[StackLayer]:
    sublayers = [Node()]
    for item in row:
        if item == "addsublayer":
            sublayers.append(Node())
        sublayers[-1].append(item)
    for index, sublayer in enumerate(sublayers):
        yield StackLayer(
            f"{row[1]}.{index + 1}" if index else str(row[1]),
            sublayer.get_number("thickness"),
            permittivity=sublayer.get_number("epsilon_r", _DEFAULT_PERMITTIVITY),
            loss_tangent=sublayer.get_number("loss_tangent", _DEFAULT_LOSS_TANGENT),
        )


@dataclass
class _Drawing:
    """The items of a board that have been read so far."""

    path: Path
    layer_names: list[str]
    version: int
    shapes: list[list[Outline]]
    """By copper layer."""
    edge_lines: list[Any] = field(default_factory=list)
    holes: list[Hole] = field(default_factory=list)
    pads: list[Pad] = field(default_factory=list)
    component_values: dict[str, str] = field(default_factory=dict)
    text_count: int = 0

    def _find_copper_layers(self, node: Node) -> list[int]:
        last = len(self.layer_names) - 1
        groups = {"*.Cu": range(last + 1), "*In.Cu": range(1, last), "F&B.Cu": (0, last), "F.Cu": (0,), "B.Cu": (last,)}
        groups |= {name: (index,) for index, name in enumerate(self.layer_names)}
        names = node.get_words("layer")[:1] + node.get_words("layers")
        return sorted({index for name in names for index in groups.get(name, ())})

    def add_items(self, parent: Node, origin: XY = (0, 0), angle_deg: float = 0) -> None:
        """Add the tracks, graphics, zones and vias of the board or of a footprint."""
        for node in parent.find_all(*GRAPHIC_NAMES):
            if node.get_words("layer") == ["Edge.Cuts"]:
                self.edge_lines.append(transform_shape(build_centre_line(node), origin, angle_deg))
            for index in self._find_copper_layers(node):
                self.shapes[index].append(transform_shape(build_graphic(node), origin, angle_deg))
        for node in parent.find_all("gr_text", "fp_text", "gr_text_box", "fp_text_box"):
            self.text_count += bool(self._find_copper_layers(node)) and not node.has_flag("hide")
        for node in parent.find_all("zone"):  # also in a footprint, a zone has the board's coordinates
            self._add_zone(node)
        for node in parent.find_all("via"):
            centre, indices = get_point(node, "at"), self._find_copper_layers(node) or [0, len(self.layer_names) - 1]
            drill_mm = node.get_number("drill", node.get_number("size") / 2)
            self.holes.append(Hole(centre, centre, drill_mm, True, (indices[0], indices[-1])))
            for index, shape in self._build_pad_stack(node, "circle", list(range(indices[0], indices[-1] + 1)), centre):
                self.shapes[index].append(shape)

    def _add_zone(self, zone: Node) -> None:
        indices, fills = self._find_copper_layers(zone), list(zone.find_all("filled_polygon"))
        if not indices or zone.find_child("keepout"):
            return
        if (
            not fills
            and "yes" not in zone.get_words("fill")
            and (vertices := list_vertices(zone.find_child("polygon")))
        ):
            cause = f"has a zone at ({vertices[0][0]:g}, {-vertices[0][1]:g}) that is not filled"
            raise InputError(str(self.path), cause, "In KiCad, choose Edit > Fill All Zones, and save the board.")
        is_stroked = self.version <= _LAST_STROKED_FILL_VERSION and zone.get_words("filled_areas_thickness") != ["no"]
        for fill in fills:
            area = create_polygon(list_vertices(fill))
            for index in self._find_copper_layers(fill) or indices:
                self.shapes[index].append(dilate_shape(area, zone.get_number("min_thickness")) if is_stroked else area)

    def add_footprint(self, footprint: Node) -> None:
        origin, angle_deg = get_point(footprint, "at"), [*footprint.get_numbers("at"), 0][2]
        fields = {str(node[1]).lower(): str(node[2]) for node in footprint.find_all("fp_text", "property") if node[2:]}
        reference = fields.get("reference", "")
        if "dnp" not in footprint.get_words("attr"):
            self.component_values[reference] = fields.get("value", "")
        self.add_items(footprint, origin, angle_deg)
        for pad in footprint.find_all("pad"):
            position = transform_shape(shapely.Point(get_point(pad, "at")), origin, angle_deg).coords[0]
            self._add_pad(pad, reference, position)

    def _add_pad(self, pad: Node, reference: str, position: XY) -> None:
        """The angle of a pad includes that of its footprint."""
        angle_deg, drill_sizes_mm = [*pad.get_numbers("at"), 0][2], pad.get_numbers("drill")
        if drill_sizes_mm and pad[2] in ("thru_hole", "np_thru_hole"):
            width_mm, height_mm = (drill_sizes_mm * 2)[:2]
            diameter_mm = min(width_mm, height_mm)
            x, y = (width_mm - diameter_mm) / 2, (height_mm - diameter_mm) / 2
            start, end = transform_shape(shapely.LineString([(-x, -y), (x, y)]), position, angle_deg).coords
            self.holes.append(Hole(start, end, diameter_mm, pad[2] == "thru_hole"))
            if pad[2] == "np_thru_hole" and max(pad.get_numbers("size")) <= max(drill_sizes_mm):
                return
        shapes = dict(self._build_pad_stack(pad, str(pad[3]), self._find_copper_layers(pad), position, angle_deg))
        for index, shape in shapes.items():
            self.shapes[index].append(shape)
        if shapes and pad[1]:
            self.pads.append(Pad(reference, str(pad[1]), position, shapes, "".join(pad.get_words("net")[-1:])))

    def _build_pad_stack(
        self, node: Node, kind: str, indices: list[int], position: XY, angle_deg: float = 0
    ) -> Iterator[tuple[int, Outline]]:
        """Yield the copper of a pad or via on each of the layers `indices`."""

        def build_shape(layer_node: Node, layer_kind: str) -> Outline:
            offset_node = layer_node if layer_node.find_child("offset") else node.find_child("drill")
            shape = build_pad_shape(layer_node, layer_kind)
            if offset_node.find_child("offset"):
                shape = transform_shape(shape, get_point(offset_node, "offset"))
            return transform_shape(shape, position, angle_deg)

        default_shape = build_shape(node, kind)
        overrides = {str(row[1]): row for row in node.find_child("padstack").find_all("layer")}
        may_be_removed = node.has_flag("remove_unused_layers") and bool(node.get_numbers("drill"))
        for index in indices:
            is_inner = 0 < index < len(self.layer_names) - 1
            is_kept = index in (indices[0], indices[-1]) and node.has_flag("keep_end_layers")
            if may_be_removed and not is_kept:  # a track or a zone that uses the pad reaches the hole
                yield index, create_circle(min(node.get_numbers("drill")), position)
            elif row := overrides.get(self.layer_names[index]) or (overrides.get("Inner") if is_inner else None):
                yield index, build_shape(row, (row.get_words("shape") or ["circle"])[0])
            else:
                yield index, default_shape
