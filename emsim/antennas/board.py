"""An antenna as data: outlines on a stack of layers, with wires, ports and loads."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from emsim.core.constants import Floats
from emsim.core.errors import InputError
from emsim.core.spec import Coordinate, FrozenDict, Length, NonNegative, Spec, Table
from emsim.geometry.base import Geometry
from emsim.geometry.pose import Pose
from emsim.geometry.shapes import Polygon, PolygonVertices, Wire
from emsim.materials.model import Material
from emsim.scene.mesh_object import MeshObject, Unit
from emsim.scene.ports import AnyPort, Load, Port, WavePort

# For each value of `fires`, the board's x, y and z axes as columns, in a frame with z towards the phantom and y up.
_BORESIGHT_ROTATIONS = {
    "+z": np.eye(3),
    "+x": np.array([[0, 0, -1], [0, 1, 0], [1, 0, 0]]),
    "+y": np.array([[-1, 0, 0], [0, 0, 1], [0, 1, 0]]),
}


def _extract_rings(value: Any) -> Any:
    """Convert a Shapely geometry to a list of rings of vertices. Return any other value unchanged."""
    if not hasattr(value, "geom_type"):
        return value
    import shapely

    return [shapely.get_coordinates(ring).round(9).tolist() for ring in shapely.get_rings(shapely.get_parts(value))]


class Layer(Spec):
    """One layer of a board: the union of its outlines, in which an outline wholly inside another is a hole.

    A layer without outlines fills the board.
    """

    material: str
    """The name of the layer's material."""
    thickness_mm: NonNegative = 0
    """The thickness along z. Metal of thickness 0 is a sheet."""
    depth_mm: Coordinate | None = None
    """The distance from z = 0 back to the layer's front face. Such a layer does not move those that follow it."""
    polygons_mm: Annotated[tuple[PolygonVertices, ...], BeforeValidator(_extract_rings), Field(max_length=10_000)] = ()
    """The vertices of each polygon. The Python API also accepts a Shapely geometry."""
    circles_mm: Annotated[tuple[tuple[Coordinate, Coordinate, Length], ...], Field(max_length=10_000)] = ()
    """The centre's x and y, and the radius, of each circle."""
    path: Path | None = None
    """A Gerber file, or a DXF file, whose closed outlines, hatches and wide polylines are the layer's outlines.

    The Gerber file of a board's outline gives the area inside that outline.
    """
    dxf_layer: str | None = None
    """The one layer of the DXF drawing to read."""
    unit: Unit | None = None
    """The length unit of the DXF file. It is required if the file states none."""
    name: str | None = None
    """A name for the layer in messages."""

    @model_validator(mode="after")
    def _check_dxf_keys(self) -> Self:
        if not self.path and (self.dxf_layer or self.unit):
            raise InputError("path", "is missing", "Name the DXF file that dxf_layer and unit belong to.")
        return self

    def create_outline(self, board_size_mm: tuple[float, float] | None, board_radius_mm: float | None) -> Any:
        """Return the layer's outline as a Shapely geometry, in mm."""
        from emsim.antennas.outlines import combine_outlines, create_disc, create_rectangle  # imports Shapely

        board_outline = create_rectangle(*board_size_mm) if board_size_mm else create_disc(board_radius_mm or 0)
        source = (self.path, self.dxf_layer, self.unit) if self.path else None
        outline = combine_outlines(self.polygons_mm, self.circles_mm, source, board_outline)
        return board_outline if outline is None else outline


@dataclass(frozen=True, eq=False)
class BoardComponents:
    """The geometry and lumped elements of a board, in world coordinates."""

    geometries: list[tuple[str, Geometry, str]]
    """The name, geometry and material of each layer, solid and wire."""
    ports: list[Port | WavePort]
    loads: list[Load]


class Antenna(Spec):
    """The base class of antenna designs. A subclass declares its dimensions as fields and implements `board`."""

    @abstractmethod
    def board(self) -> "Board":
        """Return the design's layers, wires, ports and loads, in its local coordinates."""

    def list_input_files(self) -> list[Path]:
        """Return the files that the design reads."""
        return []


class Board(Antenna):
    """A stack of layers. The front face of the first is at z = 0, and the others follow towards -z."""

    kind: Literal["board"] = "board"
    layers: Annotated[tuple[Layer, ...], Field(max_length=64)] = ()
    """The layers, from front to back."""
    size_mm: tuple[Length, Length] | None = None
    """The size along x and y of a rectangular board, which a layer without outlines fills."""
    radius_mm: Length | None = None
    """The radius of a round board. An alternative to `size_mm`."""
    wires: Annotated[tuple[Wire, ...], Field(max_length=5000)] = ()
    """Metal wires, in the board's coordinates."""
    plates: Annotated[tuple[Polygon, ...], Field(max_length=256)] = ()
    """Polygons with `span_mm` in any orientation, such as the sides of a horn, in the board's coordinates."""
    objects: Annotated[tuple[MeshObject, ...], Field(max_length=64)] = ()
    """Solids from CAD or mesh files, in the board's coordinates."""
    materials: Table[str, Material] = FrozenDict()
    """Materials that come with the design. One of the scene with the same name overrides it."""
    ports: Annotated[tuple[AnyPort, ...], Field(min_length=1, max_length=1024)]
    """The ports, in the board's coordinates."""
    loads: Annotated[tuple[Load, ...], Field(max_length=5000)] = ()
    """Lumped loads, in the board's coordinates."""
    fires: Literal["+x", "+y", "+z"] = "+z"
    """The boresight direction, which an array points at the phantom."""

    @model_validator(mode="after")
    def _check_outlines(self) -> Self:
        if self.size_mm and self.radius_mm:
            raise InputError("radius_mm", "is mixed with size_mm", "Give one of the two.")
        for layer_index, layer in enumerate(self.layers):
            if not (layer.polygons_mm or layer.circles_mm or layer.path or self.size_mm or self.radius_mm):
                remedy = "Give it polygons_mm, circles_mm or path, or give the board size_mm or radius_mm."
                raise InputError(f"layers[{layer_index}]", "has no outline", remedy)
        return self

    def board(self) -> Self:
        return self

    def list_input_files(self) -> list[Path]:
        return [path for item in (*self.layers, *self.objects) if (path := item.path)]  # type: ignore[attr-defined]

    def list_material_names(self) -> list[str]:
        """Return the name of the material of each layer, wire, plate and solid."""
        parts: list[Any] = [*self.layers, *self.wires, *self.plates, *self.objects]
        names = [part.material for part in parts if part.material]
        return names + [name for item in self.objects for name in item.materials.values()]

    @property
    def feed_count(self) -> int:
        return len({port.feed or port_index for port_index, port in enumerate(self.ports)})

    def align_boresight(self, pose: Pose) -> Pose:
        """Return the pose of the board's local coordinates that points `fires` along the w axis of `pose`."""
        return Pose(
            pose.origin,
            pose.axes @ _BORESIGHT_ROTATIONS[self.fires],
            pose.bend_radius_mm if self.fires == "+z" else None,
        )

    def build_components(self, pose: Pose) -> BoardComponents:
        """Return the layers, wires, ports and loads at `pose`."""
        geometries: list[tuple[str, Geometry, str]] = []
        if self.layers:
            from emsim.geometry.plate import Plate  # imports Shapely

            stack_depth_mm = 0.0
            for index, layer in enumerate(self.layers):
                depth_mm = stack_depth_mm if layer.depth_mm is None else layer.depth_mm
                stack_depth_mm += layer.thickness_mm if layer.depth_mm is None else 0
                back_mm, front_mm = np.round([-(depth_mm + layer.thickness_mm), -depth_mm], 9)
                plate = Plate(layer.create_outline(self.size_mm, self.radius_mm), (back_mm, front_mm), pose)
                geometries.append((layer.name or f"layers[{index}]", plate, layer.material))
        for index, item in enumerate(self.objects):
            if pose.bend_radius_mm:
                raise InputError(f"objects[{index}]", "is a solid, which cannot be bent", "Remove conform or the bend.")
            geometries += [
                (f"{item.name or f'objects[{index}]'}, {material}", geometry, material)
                for geometry, material in item.build_geometries(pose)
            ]
        for index, polygon in enumerate(self.plates):
            if pose.bend_radius_mm or not polygon.span_mm:
                remedy = "Give it span_mm, and remove the antenna's conform or bend."
                raise InputError(f"plates[{index}]", "has no span_mm, or is on a bent antenna", remedy)
            plate = polygon.to_plate()
            world_pose = replace(plate.pose, origin=pose.to_world(plate.pose.origin), axes=pose.axes @ plate.pose.axes)
            geometries.append((polygon.name or f"plates[{index}]", replace(plate, pose=world_pose), polygon.material))
        for index, wire in enumerate(self.wires):
            start_mm, end_mm = pose.to_world(np.array([wire.start_mm, wire.end_mm]))
            geometries.append(
                (wire.name or f"wires[{index}]", wire.replace(start_mm=start_mm, end_mm=end_mm), wire.material)
            )
        return BoardComponents(
            geometries,
            [port.transform_to_world(pose) for port in self.ports],
            [load.transform_to_world(pose) for load in self.loads],
        )

    def sample_points(self, pose: Pose) -> Floats:
        """Return points (n, 3), in world coordinates, that cover the ports, layers and wires at `pose`."""
        parts = self.build_components(pose)
        port_points = [port.get_centre_line() for port in parts.ports]
        return np.concatenate(port_points + [geometry.sample_points() for _, geometry, _ in parts.geometries])  # type: ignore[attr-defined]
