"""The double-ridged horn. It has a lumped port, so an array can turn it to any bearing."""

from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from emsim.antennas.board import Board, Layer
from emsim.antennas.classic import ParametricAntenna
from emsim.antennas.waveguides import create_flare_sheets, create_rectangle
from emsim.core.spec import Length, NonNegative
from emsim.geometry.shapes import Polygon
from emsim.scene.ports import Port

_PROFILE_POINT_COUNT = 17


class RidgedHorn(ParametricAntenna):
    """A pyramidal horn with two ridges in the plane x = 0, fed across their gap in a guide that is closed at the back.

    The aperture is at z = 0, and the electric field is along y. At the fraction t of `flare_mm`, the gap between the
    ridges is g + (`aperture_height_mm` - g) (a t + (1 - a) t⁴), with g = `gap_mm` and a = `linear_fraction`.
    """

    kind: Literal["ridged-horn"] = "ridged-horn"
    aperture_width_mm: Length = 100
    """The size of the aperture along x."""
    aperture_height_mm: Length = 74
    """The size of the aperture along y."""
    flare_mm: Length = 100
    """The distance along z from the throat to the aperture."""
    width_mm: Length = 36
    """The size of the guide along x."""
    height_mm: Length = 22
    """The size of the guide along y."""
    length_mm: Length = 20
    """The length of the guide, from its back wall to the throat."""
    cavity_mm: Length = 8
    """The distance from the back wall to the ridges. The port is at their rear end."""
    ridge_mm: Length = 8
    """The thickness of the ridges along x."""
    gap_mm: Length = 2
    """The distance between the ridges in the guide."""
    linear_fraction: NonNegative = 0.4
    """The share of the linear term in the ridges' profile, up to 1."""

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        self.require_less_than("width_mm", self.aperture_width_mm)
        self.require_less_than("height_mm", self.aperture_height_mm)
        self.require_less_than("cavity_mm", self.length_mm)
        self.require_less_than("ridge_mm", self.width_mm)
        self.require_less_than("gap_mm", self.height_mm)
        self.require_less_than("linear_fraction", 1 + 1e-9)
        return self

    def board(self) -> Board:
        back_mm, half_gap_mm, half_height_mm = -self.flare_mm - self.length_mm, self.gap_mm / 2, self.height_mm / 2
        feed_mm, t = back_mm + self.cavity_mm, np.linspace(0, 1, _PROFILE_POINT_COUNT)
        opening = self.linear_fraction * t + (1 - self.linear_fraction) * t**4
        profile_mm = np.column_stack(
            [half_gap_mm + (self.aperture_height_mm / 2 - half_gap_mm) * opening, (t - 1) * self.flare_mm]
        )
        ridge_mm = np.array(
            [(half_height_mm, -self.flare_mm), (half_height_mm, feed_mm), (half_gap_mm, feed_mm), *profile_mm]
        )

        def create_plate(name: str, axis: str, points_mm: object, low_mm: float, high_mm: float) -> Polygon:
            table = {"material": self.metal, "name": name, "axis": axis, "points_mm": points_mm}
            return Polygon.model_validate(table | {"span_mm": (low_mm, high_mm)})

        plates = []
        for sign in (1, -1):
            side_mm = _list_corners(half_height_mm, back_mm, -self.flare_mm)
            top_mm = [(z, x) for x, z in _list_corners(self.width_mm / 2, back_mm, -self.flare_mm)]
            plates += [
                create_plate("ridge", "x", (ridge_mm * (sign, 1)).tolist(), -self.ridge_mm / 2, self.ridge_mm / 2),
                create_plate("narrow wall", "x", side_mm, *[sign * self.width_mm / 2] * 2),
                create_plate("broad wall", "y", top_mm, *[sign * half_height_mm] * 2),
            ]
        plates += create_flare_sheets(
            self.metal,
            (self.width_mm, self.height_mm),
            (self.aperture_width_mm, self.aperture_height_mm),
            self.flare_mm,
        )
        back_wall = Layer.model_validate(
            {"material": self.metal, "name": "back wall", "depth_mm": -back_mm}
            | {"polygons_mm": [create_rectangle(self.width_mm, self.height_mm)]}
        )
        port = Port(
            start_mm=(0, -half_gap_mm, feed_mm),
            end_mm=(0, half_gap_mm, feed_mm),
            side_mm=(self.ridge_mm, 0, 0),
            impedance_ohm=self.impedance_ohm,
        )
        return Board(layers=(back_wall,), plates=tuple(plates), ports=(port,))


def _list_corners(half_width_mm: float, low_mm: float, high_mm: float) -> list[tuple[float, float]]:
    return [(-half_width_mm, low_mm), (half_width_mm, low_mm), (half_width_mm, high_mm), (-half_width_mm, high_mm)]
