"""The open waveguide, the pyramidal horn and the coaxial probe. Each has a wave port, and its aperture at z = 0."""

from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from emsim.antennas.board import Antenna, Board, Layer
from emsim.core.errors import InputError
from emsim.core.spec import Length, NonNegative
from emsim.geometry.shapes import Polygon
from emsim.materials.model import Material
from emsim.scene.ports import Impedance, WavePort

_CORNER_SIGNS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])


def create_rectangle(width_mm: float, height_mm: float) -> list[list[float]]:
    return list((_CORNER_SIGNS * (width_mm / 2, height_mm / 2)).tolist())


def create_flare_sheets(
    metal: str, throat_size_mm: tuple[float, float], aperture_size_mm: tuple[float, float], flare_mm: float
) -> list[Polygon]:
    """Return the four sides of a pyramidal horn, from its throat at z = -`flare_mm` to its aperture at z = 0."""
    throat_mm, aperture_mm = np.array(throat_size_mm) / 2, np.array(aperture_size_mm) / 2
    sheets = []
    for quarter_turns in range(4):  # each sheet is drawn as the one at +y, and then turned about z
        along, outward = quarter_turns % 2, 1 - quarter_turns % 2
        spread_mm, angle_rad = aperture_mm[outward] - throat_mm[outward], quarter_turns * np.pi / 2
        half_widths_mm = np.repeat([throat_mm[along], aperture_mm[along]], 2) * _CORNER_SIGNS[:, 0]
        distances_mm = np.repeat([0, np.hypot(spread_mm, flare_mm)], 2)
        offset_mm = throat_mm[outward] * np.array([-np.sin(angle_rad), np.cos(angle_rad)]).round()
        sheet = {
            "material": metal,
            "points_mm": np.column_stack([half_widths_mm, distances_mm]).tolist(),
            "span_mm": (0, 0),
            "rotation_deg": (np.degrees(np.arctan2(flare_mm, spread_mm)), 0, 90 * quarter_turns),
            "offset_mm": (*offset_mm.tolist(), -flare_mm),
            "name": f"side {quarter_turns + 1}",
        }
        sheets.append(Polygon.model_validate(sheet))
    return sheets


def _require_larger(design: Antenna, key: str, limit_mm: float) -> None:
    if getattr(design, key) <= limit_mm:
        raise InputError(key, "does not fit the other dimensions", f"Keep {key} over {limit_mm:.4g} mm.")


class GuideAntenna(Antenna):
    """The base class of designs that a closed guide along z feeds."""

    metal: str = "metal"
    """The material of the conductors: "metal" for a perfect conductor, or a lossy one such as "copper"."""
    impedance_ohm: Impedance | None = None
    """The reference impedance of the port. By default it is that of the guide's mode."""

    def create_port(self, width_mm: float, height_mm: float, depth_mm: float) -> WavePort:
        return WavePort(
            min_mm=(-width_mm / 2, -height_mm / 2, -depth_mm),
            max_mm=(width_mm / 2, height_mm / 2, -depth_mm),
            direction="+z",
            impedance_ohm=self.impedance_ohm,
        )


class RectangularGuideAntenna(GuideAntenna):
    """The base class of designs that a rectangular waveguide feeds. The defaults are those of WR-90."""

    width_mm: Length = 22.86
    """The inner size of the guide along x."""
    height_mm: Length = 10.16
    """The inner size along y, which is the direction of the electric field."""
    length_mm: Length = 20
    """The length of the guide, from the port."""
    wall_mm: Length = 1.27
    """The thickness of the guide's wall."""

    def create_wall(self, depth_mm: float) -> Layer:
        """Return the guide's wall, whose open end is `depth_mm` behind z = 0."""
        outlines = [create_rectangle(self.width_mm + 2 * t, self.height_mm + 2 * t) for t in (self.wall_mm, 0)]
        return Layer.model_validate(
            {"material": self.metal, "thickness_mm": self.length_mm, "depth_mm": depth_mm, "polygons_mm": outlines}
            | {"name": "wall"}
        )


class OpenWaveguide(RectangularGuideAntenna):
    """An open-ended rectangular waveguide, with an optional filling and flange."""

    kind: Literal["open-waveguide"] = "open-waveguide"
    filling: str = "air"
    """The material inside the guide."""
    flange_mm: NonNegative = 0
    """The distance by which a flange, as thick as the wall, extends beyond the wall around the aperture."""

    def board(self) -> Board:
        bore = create_rectangle(self.width_mm, self.height_mm)
        filling = {"material": self.filling, "thickness_mm": self.length_mm, "polygons_mm": [bore], "name": "filling"}
        layers = [filling, self.create_wall(0)]
        if self.flange_mm:
            margin_mm = 2 * (self.wall_mm + self.flange_mm)
            outlines = [create_rectangle(self.width_mm + margin_mm, self.height_mm + margin_mm), bore]
            flange = {"material": self.metal, "thickness_mm": self.wall_mm, "polygons_mm": outlines}
            layers.append(flange | {"depth_mm": 0, "name": "flange"})
        port = self.create_port(self.width_mm, self.height_mm, self.length_mm)
        return Board.model_validate({"layers": layers, "ports": [port]})


class Horn(RectangularGuideAntenna):
    """A pyramidal horn of four thin sheets, on a rectangular waveguide. The background fills it."""

    kind: Literal["horn"] = "horn"
    aperture_width_mm: Length = 50
    """The size of the aperture along x."""
    aperture_height_mm: Length = 36
    """The size of the aperture along y."""
    flare_mm: Length = 40
    """The distance along z from the throat to the aperture."""

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        _require_larger(self, "aperture_width_mm", self.width_mm - 1e-9)
        _require_larger(self, "aperture_height_mm", self.height_mm - 1e-9)
        return self

    def board(self) -> Board:
        throat_mm, aperture_mm = (self.width_mm, self.height_mm), (self.aperture_width_mm, self.aperture_height_mm)
        sheets = create_flare_sheets(self.metal, throat_mm, aperture_mm, self.flare_mm)
        port = self.create_port(self.width_mm, self.height_mm, self.flare_mm + self.length_mm)
        return Board(layers=(self.create_wall(self.flare_mm),), plates=tuple(sheets), ports=(port,))


class CoaxialProbe(GuideAntenna):
    """An open-ended coaxial line, with an optional flange. The defaults are those of a 50 Ω line of 3.58 mm."""

    kind: Literal["coaxial-probe"] = "coaxial-probe"
    inner_radius_mm: Length = 0.455
    """The radius of the inner conductor."""
    outer_radius_mm: Length = 1.49
    """The radius of the dielectric."""
    wall_mm: Length = 0.3
    """The thickness of the outer conductor."""
    length_mm: Length = 6
    """The distance from the port to the aperture."""
    filling: str = "ptfe"
    """The material of the dielectric. "ptfe" has a permittivity of 2.03, unless the scene defines it."""
    flange_mm: NonNegative = 0
    """The distance by which a flange, as thick as the wall, extends beyond the wall around the aperture."""

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        _require_larger(self, "outer_radius_mm", self.inner_radius_mm)
        return self

    def board(self) -> Board:
        def create_layer(name: str, material: str, thickness_mm: float, *radii_mm: float) -> Layer:
            circles_mm = tuple((0.0, 0.0, radius_mm) for radius_mm in radii_mm)
            return Layer(name=name, material=material, thickness_mm=thickness_mm, depth_mm=0, circles_mm=circles_mm)

        bore_mm, shield_mm = self.outer_radius_mm, self.outer_radius_mm + self.wall_mm
        layers = [
            create_layer("filling", self.filling, self.length_mm, bore_mm),
            create_layer("outer conductor", self.metal, self.length_mm, shield_mm, bore_mm),
            create_layer("inner conductor", self.metal, self.length_mm, self.inner_radius_mm),
        ]
        if self.flange_mm:
            layers.append(create_layer("flange", self.metal, self.wall_mm, shield_mm + self.flange_mm, bore_mm))
        port = self.create_port(2 * bore_mm, 2 * bore_mm, self.length_mm)
        return Board(layers=tuple(layers), ports=(port,), materials={"ptfe": Material(permittivity=2.03)})
