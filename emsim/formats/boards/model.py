"""A printed circuit board as plain data. Lengths are in mm, and the y axis points up as seen from the top layer."""

from dataclasses import dataclass, field

from emsim.geometry.plate import Outline

XY = tuple[float, float]


@dataclass(frozen=True, eq=False)
class StackLayer:
    """A copper layer, which has `copper`, or a dielectric that fills the board's outline."""

    name: str
    thickness_mm: float
    copper: Outline | None = None
    material: str | None = None
    """The name of a material of the scene. None if the file gives the properties instead."""
    permittivity: float | None = None
    loss_tangent: float = 0


@dataclass(frozen=True)
class Hole:
    """A drilled hole, or a slot if its ends differ."""

    start: XY
    end: XY
    diameter_mm: float
    is_plated: bool
    copper_range: tuple[int, int] | None = None
    """The indices of the first and the last copper layer that it spans. None means all layers."""


@dataclass(frozen=True, eq=False)
class Pad:
    reference: str
    """The reference of its component, such as "J1"."""
    number: str
    position: XY
    shapes: dict[int, Outline]
    """Its copper, by the index of the copper layer."""
    net: str = ""

    @property
    def name(self) -> str:
        return f"{self.reference}.{self.number}"


@dataclass(frozen=True, eq=False)
class CircuitBoard:
    layers: list[StackLayer]
    """From top to bottom."""
    outline: Outline
    holes: list[Hole]
    pads: list[Pad]
    component_values: dict[str, str] = field(default_factory=dict)
    """The value of each populated component, by its reference."""
    y_sign: int = 1
    """The factor that converts y to the coordinate that the file's editor shows."""

    @property
    def copper_layers(self) -> list[StackLayer]:
        return [layer for layer in self.layers if layer.copper is not None]
