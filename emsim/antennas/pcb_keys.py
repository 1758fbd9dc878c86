"""The tables inside a `pcb` design."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, Tag, model_validator

from emsim.core.errors import InputError
from emsim.core.spec import Count, NonNegative, Number, Point2, Spec
from emsim.scene.ports import Impedance, Port

_PAD_PORT_KEYS = ("pad", "position_mm", "reference_pad", "layer", "reference_layer")


class OutlineFile(Spec):
    """The outline of a board."""

    path: Path
    """A Gerber file in which the outline and any cut-outs are closed lines."""


class DrillFile(Spec):
    """The holes of a board. The plated ones become vias."""

    path: Path
    """An Excellon file."""
    digits: tuple[Annotated[Count, Field(le=9)], Annotated[Count, Field(le=9)]] | None = None
    """The counts of integer and decimal digits in a coordinate. The default is the file's, or the one that fits."""
    offset_mm: Point2 | None = None
    """The position of the file's origin in the Gerber files. The default is the one that puts the holes on pads."""


class PadPort(Spec):
    """A port at a pad of a board, or at a point on its copper."""

    pad: str | None = None
    """The pad, as the component's reference and the pad's number, such as "J1.1"."""
    position_mm: Point2 | None = None
    """The point on the copper, in the file's coordinates. With `pad`, it replaces the pad's centre."""
    layer: str | None = None
    """The copper layer of the signal, such as "B.Cu". The default is the pad's, or else the top one."""
    reference_layer: str | None = None
    """The copper layer of the ground. The default is the nearest other layer that has copper at the port."""
    reference_pad: str | None = None
    """A second pad on the same layer, for a port between two pads."""
    width_mm: NonNegative | None = None
    """The width of the port. The default is that of the pad or line, and 0 gives a thin probe."""
    impedance_ohm: Impedance = 50
    """The internal resistance, which is also the reference impedance of the S-parameters."""
    feed: str | None = None
    """Ports with the same `feed` are joined by an ideal power divider, and count as one port."""
    weight: Number = 1
    """The port's relative amplitude in the wave of its `feed`."""

    @model_validator(mode="after")
    def _check_location(self) -> Self:
        if not self.pad and (self.reference_pad or not self.position_mm):
            raise InputError("pad", "is missing", "Name the pad, or give position_mm without reference_pad.")
        return self


def _get_port_tag(port: Any) -> str:
    is_pad_port = any(key in port for key in _PAD_PORT_KEYS) if isinstance(port, dict) else isinstance(port, PadPort)
    return "at a pad" if is_pad_port else "by its ends"


AnyPcbPort = Annotated[
    Annotated[PadPort, Tag("at a pad")] | Annotated[Port, Tag("by its ends")], Discriminator(_get_port_tag)
]
