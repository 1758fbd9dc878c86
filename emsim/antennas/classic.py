"""The dipole, monopole, rectangular patch and Vivaldi."""

from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from emsim.antennas.board import Antenna, Board, Layer
from emsim.core.errors import InputError
from emsim.core.spec import Length, NonNegative
from emsim.geometry.shapes import Wire
from emsim.scene.ports import Impedance, Port

_THROAT_LENGTH_MM = 3  # the length of a Vivaldi's uniform slot, between the cavity and the taper


class ParametricAntenna(Antenna):
    """The base class of parametric designs with one conductor material and one port impedance."""

    metal: str = "metal"
    """The material of the conductors: "metal" for a perfect conductor, or a lossy one such as "copper"."""
    impedance_ohm: Impedance = 50
    """The reference impedance of the port."""

    def require_less_than(self, key: str, limit_mm: float) -> None:
        """Raise `InputError` unless the field `key` is less than `limit_mm`."""
        if getattr(self, key) >= limit_mm:
            raise InputError(key, "does not fit the other dimensions", f"Keep {key} under {limit_mm:.4g} mm.")


class Dipole(ParametricAntenna):
    """A centre-fed wire along y."""

    kind: Literal["dipole"] = "dipole"
    length_mm: Length
    """The total length, including the gap."""
    radius_mm: Length = 0.25
    """The radius of the wire."""
    gap_mm: Length = 2
    """The length of the feed gap."""

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        self.require_less_than("gap_mm", self.length_mm)
        return self

    def board(self) -> Board:
        half_gap_mm, half_length_mm, radius_mm = self.gap_mm / 2, self.length_mm / 2, self.radius_mm
        arms = [
            Wire(
                material=self.metal,
                start_mm=(0, sign * half_gap_mm, 0),
                end_mm=(0, sign * half_length_mm, 0),
                radius_mm=radius_mm,
            )
            for sign in (-1, 1)
        ]
        port = Port(
            start_mm=(0, -half_gap_mm, 0),
            end_mm=(0, half_gap_mm, 0),
            radius_mm=radius_mm,
            impedance_ohm=self.impedance_ohm,
        )
        return Board(wires=tuple(arms), ports=(port,))


class Monopole(ParametricAntenna):
    """A wire along z, fed against a square ground plane."""

    kind: Literal["monopole"] = "monopole"
    length_mm: Length
    """The distance from the ground plane to the tip."""
    radius_mm: Length = 0.25
    """The radius of the wire."""
    gap_mm: Length = 1
    """The length of the feed gap between the ground plane and the wire."""
    ground_mm: Length | None = None
    """The side length of the ground plane. The default is twice `length_mm`."""

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        self.require_less_than("gap_mm", self.length_mm)
        return self

    def board(self) -> Board:
        feed_mm, ground_side_mm = (0, 0, self.gap_mm), self.ground_mm or 2 * self.length_mm
        wire = Wire(material=self.metal, start_mm=feed_mm, end_mm=(0, 0, self.length_mm), radius_mm=self.radius_mm)
        port = Port(start_mm=(0, 0, 0), end_mm=feed_mm, radius_mm=self.radius_mm, impedance_ohm=self.impedance_ohm)
        ground = Layer(name="ground", material=self.metal)
        size_mm = ground_side_mm, ground_side_mm
        return Board(size_mm=size_mm, layers=(ground,), wires=(wire,), ports=(port,), fires="+y")


class PrintedAntenna(ParametricAntenna):
    """The base class of designs with a conductor pattern on one substrate."""

    substrate: str
    """The name of the substrate's material."""
    thickness_mm: Length
    """The thickness of the substrate."""

    def build_layers(self, pattern: object, has_ground: bool) -> tuple[Layer, ...]:
        """Return the layers: `pattern` (polygons or a Shapely geometry), the substrate and any ground plane."""
        return (
            Layer(name="pattern", material=self.metal, polygons_mm=pattern),  # type: ignore[arg-type]
            Layer(name="substrate", material=self.substrate, thickness_mm=self.thickness_mm),
            *[Layer(name="ground", material=self.metal)] * has_ground,
        )

    def create_probe_port(self, x: float, y: float, **port_options: object) -> Port:
        """Return a port from the ground plane to the pattern at (x, y), in mm."""
        endpoints = {"start_mm": (x, y, -self.thickness_mm), "end_mm": (x, y, 0)}
        return Port.model_validate(endpoints | {"impedance_ohm": self.impedance_ohm} | port_options)


class Patch(PrintedAntenna):
    """A rectangular patch that resonates along y.

    The feed point is `offset_mm` from the centre, towards -y. A microstrip feed is inset to that point.
    """

    kind: Literal["patch"] = "patch"
    substrate: str = "ro4003"
    thickness_mm: Length = 1.524
    length_mm: Length = 32
    """The resonant length of the patch, along y."""
    width_mm: Length = 40
    """The width of the patch, along x."""
    margin_mm: Length = 10
    """The distance from the patch to the edge of the board."""
    feed: Literal["probe", "coax", "microstrip"] = "probe"
    """The type of feed. "probe" is a lumped port between the ground plane and the patch, "coax" a coaxial opening in
    the ground plane, and "microstrip" an inset line from a port at the board's edge.
    """
    offset_mm: NonNegative = 6
    """The distance of the feed point from the patch's centre, towards -y."""
    pin_radius_mm: Length = 0.3
    """The radius of the pin of a probe or coaxial feed."""
    shield_radius_mm: Length = 1
    """The outer radius of a coaxial feed."""
    line_width_mm: Length = 3.5
    """The width of a microstrip feed."""
    notch_mm: Length = 1
    """The gap between a microstrip feed and the patch, on each side of the inset."""

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        self.require_less_than("offset_mm", self.length_mm / 2 + 1e-9)
        return self

    def board(self) -> Board:
        from emsim.antennas.outlines import create_rectangle  # imports Shapely

        pattern = create_rectangle(self.width_mm, self.length_mm)
        half_board_length_mm = self.length_mm / 2 + self.margin_mm
        if self.feed == "microstrip":
            notch_length_mm = half_board_length_mm - self.offset_mm
            pattern -= create_rectangle(
                self.line_width_mm + 2 * self.notch_mm, notch_length_mm, 0, notch_length_mm / 2 - half_board_length_mm
            )
            pattern |= create_rectangle(self.line_width_mm, half_board_length_mm, 0, -half_board_length_mm / 2)
            port = self.create_probe_port(0, -half_board_length_mm, side_mm=(self.line_width_mm, 0, 0))
        else:
            shield_radius_mm = self.shield_radius_mm if self.feed == "coax" else None
            port = self.create_probe_port(
                0, -self.offset_mm, radius_mm=self.pin_radius_mm, outer_radius_mm=shield_radius_mm
            )
        board_size_mm = self.width_mm + 2 * self.margin_mm, 2 * half_board_length_mm
        return Board(size_mm=board_size_mm, layers=self.build_layers(pattern, has_ground=True), ports=(port,))


class Vivaldi(PrintedAntenna):
    """A slot that opens exponentially towards +x, fed across its throat in front of a circular cavity.

    At the fraction x of `taper_mm`, the slot's width is `slot_mm` (`aperture_mm` / `slot_mm`)^x.
    """

    kind: Literal["vivaldi"] = "vivaldi"
    substrate: str = "ro4003"
    thickness_mm: Length = 0.813
    impedance_ohm: Impedance = 100
    length_mm: Length = 60
    """The length of the board, along x."""
    width_mm: Length = 50
    """The width of the board, along y."""
    aperture_mm: Length = 42
    """The width of the slot at its open end."""
    slot_mm: Length = 0.8
    """The width of the slot at its throat."""
    taper_mm: Length = 42
    """The length of the exponential taper."""
    cavity_radius_mm: Length = 6
    """The radius of the cavity behind the throat."""

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        self.require_less_than("aperture_mm", self.width_mm)
        self.require_less_than("slot_mm", self.aperture_mm)
        self.require_less_than("taper_mm", self.length_mm - 2 * self.cavity_radius_mm - _THROAT_LENGTH_MM)
        return self

    def board(self) -> Board:
        import shapely

        from emsim.antennas.outlines import create_disc, create_rectangle

        x = np.linspace(0, 1, 49)
        taper_edge = np.column_stack(
            [(x - 1) * self.taper_mm, self.slot_mm / 2 * (self.aperture_mm / self.slot_mm) ** x]
        )
        throat_start_x_mm = -self.taper_mm - _THROAT_LENGTH_MM
        slot = shapely.Polygon(
            [
                *taper_edge,
                *(taper_edge * (1, -1))[::-1],
                (throat_start_x_mm - 1, -taper_edge[0, 1]),
                (throat_start_x_mm - 1, taper_edge[0, 1]),
            ]
        )
        board_outline = create_rectangle(self.length_mm, self.width_mm, -self.length_mm / 2)
        pattern, substrate = self.build_layers(
            board_outline - slot - create_disc(self.cavity_radius_mm, throat_start_x_mm - self.cavity_radius_mm), False
        )
        feed_x_mm = throat_start_x_mm + _THROAT_LENGTH_MM / 2
        port = Port(
            start_mm=(feed_x_mm, -taper_edge[0, 1], 0),
            end_mm=(feed_x_mm, taper_edge[0, 1], 0),
            impedance_ohm=self.impedance_ohm,
        )
        return Board(layers=(pattern, substrate.replace(polygons_mm=board_outline)), ports=(port,), fires="+x")
