"""An antenna on a printed circuit board, from its KiCad file or from its Gerber and drill files."""

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from emsim.antennas.board import Antenna, Board, Layer
from emsim.antennas.pcb_keys import AnyPcbPort, DrillFile, OutlineFile, PadPort
from emsim.core.errors import InputError
from emsim.core.files import compute_content_hash
from emsim.core.spec import FrozenDict, NonNegative, Point2, Table
from emsim.geometry.pose import Pose
from emsim.scene.ports import Load, Port

if TYPE_CHECKING:
    from emsim.formats.boards.model import CircuitBoard


def _convert_values_to_text(table: Any) -> Any:
    return {key: str(value) for key, value in table.items()} if isinstance(table, dict) else table


class Pcb(Antenna):
    """A printed circuit board. Its keys use the file's coordinates, in which y points down for KiCad.

    As a design, it has its top face at z = 0 and its origin at `origin_mm`, with y pointing up.
    """

    kind: Literal["pcb"] = "pcb"
    path: Path | None = None
    """A KiCad board (.kicad_pcb). It replaces `layers`, `outline` and `drills`."""
    layers: Annotated[tuple[Layer, ...], Field(max_length=64)] = ()
    """The stack-up from top to bottom. A layer with a Gerber `path` is copper, and any other fills the outline."""
    outline: OutlineFile | None = None
    """The Gerber file of the outline. The default is the rectangle around all the copper."""
    drills: Annotated[tuple[DrillFile, ...], Field(max_length=64)] = ()
    """The drill files."""
    ports: Annotated[tuple[AnyPcbPort, ...], Field(min_length=1, max_length=1024)]
    """The ports, each at a pad, at a point on the copper, or with the keys of a scene's port."""
    loads: Annotated[tuple[Load, ...], Field(max_length=1000)] = ()
    """Lumped loads, in addition to those of the components."""
    components: Annotated[Table[str, str], BeforeValidator(_convert_values_to_text)] = FrozenDict()
    """Values that replace those of the file, by reference: such as "49.9R", "1.5pF", "2.2nH", "short" or "open"."""
    crop_min_mm: Point2 | None = None
    """One corner of the rectangle to which the board is cropped."""
    crop_max_mm: Point2 | None = None
    """The opposite corner."""
    bottom_layer: str | None = None
    """The last copper layer to keep, such as a ground plane that shields those below it."""
    origin_mm: Point2 | None = None
    """The point that becomes the design's origin. The default is the centre of the cropped board."""
    metal: str = "copper"
    """The material of a KiCad board's copper. Vias are perfect conductors."""
    substrate: str | None = None
    """A material that replaces all the dielectrics of a KiCad board's stack-up."""
    tolerance_mm: Annotated[NonNegative, Field(le=1)] = 0.05
    """The distance by which the copper's edges may move, when small round corners and ends are made square."""
    fires: Literal["+x", "+y", "+z"] = "+z"
    """The boresight direction, which an array points at the phantom."""

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        remedy = "Give either the path of a KiCad board, or layers with Gerber files."
        if self.path and (self.layers or self.outline or self.drills):
            raise InputError("path", "is mixed with layers, outline or drills", remedy)
        if not self.path and not any(layer.path for layer in self.layers):
            raise InputError("path", "is missing", remedy)
        for index, layer in enumerate(self.layers):
            if layer.polygons_mm or layer.circles_mm or layer.dxf_layer or layer.unit or layer.depth_mm is not None:
                remedy = 'Give only material, thickness_mm, path and name, or use kind = "board".'
                raise InputError(f"layers[{index}]", "has keys that a pcb does not take", remedy)
        if bool(self.crop_min_mm) != bool(self.crop_max_mm):
            raise InputError("crop_max_mm" if self.crop_min_mm else "crop_min_mm", "is missing", "Give both corners.")
        return self

    def list_input_files(self) -> list[Path]:
        sources: list[Any] = [self, *self.layers, self.outline, *self.drills]
        return [source.path for source in sources if source and source.path]

    def board(self) -> Board:
        return _build_cached_board(self, tuple(map(compute_content_hash, self.list_input_files())))

    def read_files(self) -> "CircuitBoard":
        """Return the whole board as its files describe it."""
        from emsim.formats.boards.fabrication import DrillSource, read_gerber_board  # imports Shapely
        from emsim.formats.boards.kicad import read_kicad

        if self.path:
            return read_kicad(self.path)
        return read_gerber_board(
            [(layer.name, layer.material, layer.thickness_mm, layer.path) for layer in self.layers],
            self.outline.path if self.outline else None,
            [DrillSource(drill.path, drill.digits, drill.offset_mm) for drill in self.drills],
        )


@lru_cache(maxsize=32)
def _build_cached_board(design: Pcb, content_hashes: tuple[str, ...]) -> Board:
    """`content_hashes` is used only as part of the cache key."""
    from emsim.antennas.pcb_components import build_component_loads  # these import Shapely
    from emsim.antennas.pcb_ports import build_pad_ports
    from emsim.antennas.pcb_stack import PcbStack

    crop_corners = (design.crop_min_mm, design.crop_max_mm) if design.crop_min_mm and design.crop_max_mm else None
    stack = PcbStack.from_board(design.read_files(), crop_corners, design.bottom_layer, design.tolerance_mm)
    pad_ports = [port for port in design.ports if isinstance(port, PadPort)]
    loads = build_component_loads(stack, design.components, pad_ports)
    # The stack has y upwards, and the keys have the file's own y.
    file_pose = Pose(np.zeros(3), np.diag([1.0, stack.board.y_sign, 1]))
    loads += [load.transform_to_world(file_pose) for load in design.loads]
    ports: list[Port] = []
    for index, port in enumerate(design.ports):
        try:
            if isinstance(port, PadPort):
                ports += build_pad_ports(stack, port, index)
            else:
                ports.append(port.transform_to_world(file_pose))
        except InputError as error:
            raise InputError(f"ports[{index}].{error.location}", error.cause, error.remedy) from error
    origin_mm = stack.convert_point(design.origin_mm) if design.origin_mm else stack.centre_mm
    return stack.build_board(ports, loads, origin_mm, design.metal, design.substrate).replace(fires=design.fires)
