"""A circuit board that is cropped and simplified, and its conversion to the layers and wires of a `Board`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import ceil, dist
from typing import Any, Self

import numpy as np
import shapely

from emsim.antennas.board import Board, Layer
from emsim.core.constants import Floats
from emsim.core.errors import InputError, suggest_name
from emsim.formats.boards.model import XY, CircuitBoard, Hole, Pad, StackLayer
from emsim.formats.boards.shapes import dilate_shape, merge_shapes, transform_shape
from emsim.geometry.plate import Outline
from emsim.geometry.pose import Pose
from emsim.geometry.shapes import Wire
from emsim.geometry.simplification import CLEANING_TOLERANCE_MM, simplify_outline
from emsim.materials.model import Material
from emsim.materials.tissues import BUILT_IN_MATERIALS
from emsim.scene.ports import Load, Port

MAX_VIA_COUNT = 5000
_MAX_RING_VERTEX_COUNT = 10_000
_MAX_LAND_RING_MM = 0.75  # the widest ring of copper around a hole that counts as only its land
_MAX_RELIEF_GAP_MM = 0.6  # KiCad's default gap of a thermal relief is 0.5 mm
_CROP_REMEDY = "Crop the board to the antenna, with crop_min_mm and crop_max_mm."


@dataclass(eq=False)
class PcbStack:
    """Positions are in mm, in the file's coordinates but with y upwards. Components and ports modify the stack."""

    board: CircuitBoard
    """The whole board, as it was read."""
    layers: list[StackLayer]
    outline: Outline
    copper: list[Outline]
    """By copper layer."""
    plated_holes: list[Hole]

    @classmethod
    def from_board(
        cls, board: CircuitBoard, crop_corners: tuple[XY, XY] | None, bottom_layer: str | None, tolerance_mm: float
    ) -> Self:
        stack = cls(board, board.layers, board.outline, [], [])
        if bottom_layer:
            last_layer = board.copper_layers[stack.find_layer(bottom_layer, "bottom_layer")]
            stack = cls(board, board.layers[: board.layers.index(last_layer) + 1], board.outline, [], [])
        if crop_corners:
            crop_box = shapely.multipoints([stack.convert_point(corner) for corner in crop_corners]).envelope
            if not (cropped_outline := merge_shapes([board.outline & crop_box])).area:
                x, y = np.sort(
                    [stack.convert_point(corner) for corner in np.reshape(board.outline.bounds, (2, 2))], 0
                ).T
                remedy = f"The board spans x = {x[0]:g} to {x[1]:g} and y = {y[0]:g} to {y[1]:g} mm."
                raise InputError("crop_min_mm", "and crop_max_mm enclose no part of the board", remedy)
            stack.outline = cropped_outline
        bare_holes = [_build_hole_shape(hole) for hole in board.holes if not hole.is_plated]
        stack.outline = simplify_outline(stack.outline - merge_shapes(bare_holes), tolerance_mm)
        for index, layer in enumerate(stack.copper_layers):
            # Gerber files name a through-hole pad only on the outer layers.
            pads = [pad for pad in board.pads if min(pad.shapes) <= index <= max(pad.shapes) and tolerance_mm]
            pad_shapes = [pad.shapes.get(index, pad.shapes[min(pad.shapes)]) for pad in pads]
            copper = _remove_details(layer.copper & stack.outline, pad_shapes, tolerance_mm)
            stack.copper.append(simplify_outline(copper, tolerance_mm))
        shapely.prepare(stack.outline)
        stack.plated_holes = [
            hole
            for hole in board.holes
            if hole.is_plated and stack.outline.dwithin(_build_centre_line(hole), hole.diameter_mm / 2 + tolerance_mm)
        ]
        return stack

    @cached_property
    def copper_layers(self) -> list[StackLayer]:
        return [layer for layer in self.layers if layer.copper is not None]

    @cached_property
    def _front_depths_mm(self) -> dict[StackLayer, float]:
        depths_mm = accumulate((layer.thickness_mm for layer in self.layers), initial=0.0)
        return dict(zip(self.layers, depths_mm, strict=False))

    @property
    def centre_mm(self) -> XY:
        return tuple(np.reshape(self.outline.bounds, (2, 2)).mean(axis=0).round(6).tolist())

    def convert_point(self, point: XY) -> XY:
        """Convert a point between the file's coordinates and those of the stack, in either direction."""
        return point[0], point[1] * self.board.y_sign

    def find_layer(self, name: str, location: str) -> int:
        """Return the index of the copper layer `name`. "F.Cu" and "B.Cu" also name a renamed outer layer."""
        indices = {"f.cu": 0, "b.cu": len(self.board.copper_layers) - 1}
        indices |= {layer.name.lower(): index for index, layer in enumerate(self.copper_layers)}
        if indices.get(name.lower(), len(self.copper_layers)) >= len(self.copper_layers):
            names = ", ".join(layer.name for layer in self.copper_layers)
            raise InputError(location, f"'{name}' is not a copper layer", f"Choose from: {names}.")
        return indices[name.lower()]

    def find_pads(self, name: str, location: str) -> list[Pad]:
        """Return the pads called `name` that lie on the cropped board, the largest first."""
        if not (pads := [pad for pad in self.board.pads if pad.name.lower() == name.lower()]):
            names = list(dict.fromkeys(pad.name for pad in self.board.pads if self.contains_pad(pad)))
            remedy = suggest_name(name, names[:60]) if names else "The files name no pads, so give position_mm."
            raise InputError(location, f"the board has no pad '{name}'", remedy)
        if not (pads := [pad for pad in pads if self.contains_pad(pad)]):
            raise InputError(location, f"the pad '{name}' is cut off", "Enlarge the crop, or remove bottom_layer.")
        return sorted(pads, key=lambda pad: -max(shape.area for shape in pad.shapes.values()))

    def contains_pad(self, pad: Pad) -> bool:
        is_on_board = self.outline.dwithin(shapely.Point(pad.position), CLEANING_TOLERANCE_MM)
        return bool(is_on_board and min(pad.shapes) < len(self.copper))

    def get_face_z_mm(self, index: int, other_index: float) -> float:
        """Return z of the face of the copper layer `index` that looks towards the layer `other_index`."""
        layer = self.copper_layers[index]
        return round(-self._front_depths_mm[layer] - layer.thickness_mm * (other_index > index), 9)

    def get_substrate_z_mm(self, index: int) -> float:
        return self.get_face_z_mm(index, max(len(self.copper) - 1, 1) / 2 + 0.25)

    def find_island(self, index: int, point: XY) -> Outline | None:
        """Return the connected piece of copper at `point` on the layer `index`."""
        parts = shapely.get_parts(self.copper[index])
        return next(iter(parts[shapely.dwithin(parts, shapely.Point(point), CLEANING_TOLERANCE_MM)]), None)

    def _remove_unused_lands(self, terminals: Floats) -> None:
        """Remove each island that is only the land of a plated hole, unless it holds one of `terminals`, (n, 2)."""
        limits = [
            dilate_shape(_build_centre_line(hole), hole.diameter_mm + 2 * _MAX_LAND_RING_MM)
            for hole in self.plated_holes
        ]
        hole_lines = np.array([_build_centre_line(hole) for hole in self.plated_holes], object)
        tree = shapely.STRtree(limits)
        for index, copper in enumerate(self.copper):
            parts = shapely.get_parts(copper)
            part_indices = tree.query(parts, "within")[0]
            hole_counts = np.bincount(shapely.STRtree(hole_lines).query(parts, "intersects")[0], minlength=len(parts))
            is_land = np.isin(np.arange(len(parts)), part_indices) & (hole_counts == 1)
            is_land &= ~shapely.dwithin(parts, shapely.multipoints(terminals), CLEANING_TOLERANCE_MM)
            self.copper[index] = shapely.multipolygons(parts[~is_land]) if (~is_land).any() else shapely.Polygon()

    def _list_vias(self) -> Iterator[tuple[XY, float, int, int]]:
        """Yield the position, radius, and first and last copper layer of each via. A slot is a row of vias.

        A hole whose centre is cut off, as at a castellated edge, moves to the nearest point of the board.
        """
        shapely.prepare(self.copper)
        for hole in self.plated_holes:
            first, last = hole.copper_range or (0, len(self.copper))
            if (last := min(last, len(self.copper) - 1)) <= first:
                continue
            via_count = ceil(dist(hole.start, hole.end) / (1.5 * hole.diameter_mm or 1)) + 1
            for point in shapely.points(np.linspace(hole.start, hole.end, min(via_count, MAX_VIA_COUNT))):
                is_near = shapely.dwithin(self.copper[first : last + 1], point, hole.diameter_mm / 2 + 0.01)
                layers = [copper for copper, is_used in zip(self.copper[first:], is_near, strict=False) if is_used]
                if layers and hole.diameter_mm > 0:
                    for copper in layers:
                        point = (
                            point
                            if copper.intersects(point)
                            else shapely.get_point(shapely.shortest_line(copper, point), 0)
                        )
                    yield point.coords[0], hole.diameter_mm / 2, first, last

    def _list_layers(self, origin_mm: XY, metal: str, substrate: str | None) -> Iterator[Layer]:
        """Yield the layers. Inner copper is embedded in the dielectric on its inner side, which keeps each spacing."""
        offset_mm, copper_index = (-origin_mm[0], -origin_mm[1]), 0
        for index, layer in enumerate(self.layers):
            depth_mm, thickness_mm = self._front_depths_mm[layer], layer.thickness_mm
            if layer.copper is not None:
                outline, material, copper_index = self.copper[copper_index], layer.material or metal, copper_index + 1
            else:
                outline, material = self.outline, layer.material or substrate or _name_laminate(layer)
                if not thickness_mm > 0:
                    raise InputError(layer.name, "is a dielectric without thickness", "Give it one in the stack-up.")
                previous_layer, next_layer = self.layers[index - 1], self.layers[min(index + 1, len(self.layers) - 1)]
                if index > 1 and previous_layer.copper is not None and 2 * copper_index <= len(self.copper) + 1:
                    depth_mm, thickness_mm = (
                        self._front_depths_mm[previous_layer],
                        thickness_mm + previous_layer.thickness_mm,
                    )
                if (
                    index < len(self.layers) - 2
                    and next_layer.copper is not None
                    and 2 * copper_index >= len(self.copper)
                ):
                    thickness_mm += next_layer.thickness_mm
            if (
                shapely.get_num_coordinates(shapely.get_rings(shapely.get_parts(outline))).max(initial=0)
                > _MAX_RING_VERTEX_COUNT
            ):
                raise InputError(
                    layer.name, f"has an outline of over {_MAX_RING_VERTEX_COUNT:,} vertices", _CROP_REMEDY
                )
            if outline.area:
                yield Layer(
                    name=layer.name,
                    material=material,
                    depth_mm=depth_mm,
                    thickness_mm=thickness_mm,
                    polygons_mm=transform_shape(outline, offset_mm),
                )

    def build_board(
        self, ports: list[Port], loads: list[Load], origin_mm: XY, metal: str, substrate: str | None
    ) -> Board:
        """Return the board with `origin_mm` as its origin."""
        terminals = [element.get_centre_line()[:, :2] for element in (*ports, *loads)]
        self._remove_unused_lands(np.concatenate(terminals))
        pose, wires = Pose(np.array([-origin_mm[0], -origin_mm[1], 0])), list[Wire]()
        for position, radius_mm, first, last in self._list_vias():
            if len(wires) >= MAX_VIA_COUNT:
                raise InputError("the board", f"has more than {MAX_VIA_COUNT:,} vias", _CROP_REMEDY)
            ends = [(*position, self.get_face_z_mm(last, first)), (*position, self.get_face_z_mm(first, last))]
            start_mm, end_mm = pose.to_world(np.array(ends)).round(6).tolist()
            name = "via at ({:.6g}, {:.6g})".format(*self.convert_point(position))
            wires.append(Wire(start_mm=start_mm, end_mm=end_mm, radius_mm=radius_mm, name=name))
        laminates = {
            _name_laminate(layer): _create_laminate(layer) for layer in self.layers if layer.permittivity is not None
        }
        return Board(
            layers=tuple(self._list_layers(origin_mm, metal, substrate)),
            materials={} if substrate else laminates,
            wires=tuple(wires),
            ports=tuple(port.transform_to_world(pose) for port in ports),
            loads=tuple(load.transform_to_world(pose) for load in loads),
        )


def _name_laminate(layer: StackLayer) -> str:
    """The name holds the properties, so that two boards in a scene cannot disagree about it."""
    return f"laminate-{layer.permittivity:g}-{layer.loss_tangent:g}".replace(".", "_")


def _create_laminate(layer: StackLayer) -> Material:
    if not (1 <= (layer.permittivity or 0) <= 1e4 and 0 <= layer.loss_tangent <= 1):
        cause = f"has a permittivity of {layer.permittivity:g} and a loss tangent of {layer.loss_tangent:g}"
        raise InputError(layer.name, cause, "Correct the stack-up, or set substrate.")
    return BUILT_IN_MATERIALS["fr4"].replace(permittivity=layer.permittivity, loss_tangent=layer.loss_tangent)


def _build_centre_line(hole: Hole) -> Any:
    return shapely.Point(hole.start) if hole.start == hole.end else shapely.LineString([hole.start, hole.end])


def _build_hole_shape(hole: Hole) -> Outline:
    return dilate_shape(_build_centre_line(hole), hole.diameter_mm)


def _remove_details(copper: Any, pad_shapes: list[Outline], tolerance_mm: float) -> Outline:
    """Remove the islands and fill the holes that are nowhere wider than `tolerance_mm`, and fill thermal reliefs.

    A hole is a thermal relief if it borders a pad of the same copper, and stays close to that pad.
    """

    def is_wide(polygons: Any) -> Any:
        return ~shapely.is_empty(shapely.buffer(polygons, -tolerance_mm / 2, quad_segs=2))

    all_pads, polygons = np.array(pad_shapes, object), []
    for part in shapely.get_parts(copper):
        if part.area and is_wide(part):
            rings = shapely.get_rings(part)
            holes, pads = shapely.polygons(rings[1:]), all_pads[shapely.intersects(part, shapely.centroid(all_pads))]
            is_kept = is_wide(holes)
            hole_indices, pad_indices = shapely.STRtree(pads).query(holes, "dwithin", tolerance_mm)
            surroundings = shapely.buffer(pads[pad_indices], _MAX_RELIEF_GAP_MM, join_style="mitre")
            is_kept[hole_indices[shapely.covers(surroundings, holes[hole_indices])]] = False
            polygons.append(shapely.Polygon(rings[0], list(rings[1:][is_kept])))
    return merge_shapes(polygons)
