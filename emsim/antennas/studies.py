"""The antennas of the conformal-array, lymph-nodes and metasurface studies. docs/antennas/ lists our assumptions."""

from itertools import product
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from emsim.antennas.board import Board
from emsim.antennas.classic import PrintedAntenna
from emsim.core.spec import Count, Length, NonNegative, Point2
from emsim.scene.ports import Impedance, Port


class Octagram(PrintedAntenna):
    """A disc (stage 1) with an annular slot (2), a star-shaped hole (3), and bridges over the slot (4)."""

    kind: Literal["octagram"] = "octagram"
    substrate: str = "ro3003"
    thickness_mm: Length = 0.25
    stage: Annotated[Count, Field(le=4)] = 4
    """The design stage. Each includes the features of the earlier ones."""
    radius_mm: Length = 5
    """The radius of the board."""
    patch_radius_mm: Length = 3.5
    """The radius of the metal disc."""
    slot_radius_mm: Length = 2.8
    """The inner radius of the annular slot."""
    slot_mm: Length = 0.4
    """The width of the annular slot."""
    star_mm: Length = 3.5
    """The side of the two squares that form the star."""
    bridge_mm: Length = 1.3
    """The side of the square bridges."""
    shield_diameter_mm: Length = 2
    """The outer diameter of the coaxial feed."""
    pin_diameter_mm: Length = 0.5
    """The diameter of the feed's pin."""
    feed_mm: NonNegative = 3.35
    """The distance of the feed from the centre, along -y."""

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        self.require_less_than("patch_radius_mm", self.radius_mm)
        self.require_less_than("slot_mm", self.patch_radius_mm - self.slot_radius_mm)
        self.require_less_than("feed_mm", self.patch_radius_mm)
        return self

    def board(self) -> Board:
        import shapely
        from shapely.affinity import rotate

        from emsim.antennas.outlines import create_disc, create_rectangle

        pattern, slot_outer_radius_mm = create_disc(self.patch_radius_mm), self.slot_radius_mm + self.slot_mm
        if self.stage >= 2:
            pattern -= create_disc(slot_outer_radius_mm) - create_disc(self.slot_radius_mm)
        if self.stage >= 3:
            pattern -= shapely.union_all(
                [rotate(create_rectangle(self.star_mm, self.star_mm), angle_deg) for angle_deg in (-22.5, 22.5)]
            )
        if self.stage == 4:
            # Even bridges are squares with one corner outside the slot. Odd ones consist of that outer corner alone.
            bridge = rotate(
                create_rectangle(self.bridge_mm, self.bridge_mm, 0, slot_outer_radius_mm - self.slot_mm / 2), 45
            )
            bridges = [
                rotate(bridge - create_disc(slot_outer_radius_mm) if index % 2 else bridge, 45 * index, (0, 0))
                for index in range(8)
            ]
            pattern = shapely.union_all([pattern, *bridges])
        port = self.create_probe_port(
            0, -self.feed_mm, radius_mm=self.pin_diameter_mm / 2, outer_radius_mm=self.shield_diameter_mm / 2
        )
        return Board(radius_mm=self.radius_mm, layers=self.build_layers(pattern, has_ground=True), ports=(port,))


class Xets(PrintedAntenna):
    """A disc that two crossed exponential slots and a star-shaped slot divide into four petals.

    The two petals along y are fed. The defaults are for air. The `slot_` and `star_` keys are fractions of `radius_mm`.
    """

    kind: Literal["xets"] = "xets"
    substrate: str = "duroid-5880"
    thickness_mm: Length = 0.26
    radius_mm: Length = 28
    """The radius of the disc."""
    impedance_ohm: Impedance = 125
    gap_mm: Length = 0.5
    """The feed gap, which is also the width of the exponential slots at the centre."""
    slot_reach: Annotated[Length, Field(lt=1)] = 0.79
    """The length of the exponential slots from the centre."""
    slot_mouth: Annotated[Length, Field(lt=1.3)] = 0.7
    """The width of the exponential slots at their outer ends. At the centre it is `gap_mm`."""
    star_tip: Annotated[Length, Field(lt=1)] = 0.79
    """The radius of the star-shaped slot at its tips."""
    star_waist: Annotated[Length, Field(lt=1)] = 0.67
    """The radius of the star-shaped slot between its tips."""
    star_width: Annotated[Length, Field(lt=0.5)] = 0.06
    """The width of the star-shaped slot."""

    def board(self) -> Board:
        import shapely
        from shapely.affinity import rotate

        from emsim.antennas.outlines import create_disc, create_rectangle

        radius_mm, gap_mm = self.radius_mm, self.gap_mm
        length_fractions = np.linspace(0, 1, 33)
        slot_edge = np.column_stack(
            [
                self.slot_reach * radius_mm * length_fractions,
                gap_mm / 2 * (self.slot_mouth * radius_mm / gap_mm) ** length_fractions,
            ]
        )
        slot_arm = shapely.Polygon([*slot_edge, *(slot_edge * (1, -1))[::-1]]) & create_disc(
            self.slot_reach * radius_mm
        )
        star_angles_rad = np.radians(45 * np.arange(8))
        star_radii_mm = radius_mm * np.tile([self.star_tip, self.star_waist], 4)
        star = shapely.Polygon(
            star_radii_mm[:, None] * np.column_stack([np.cos(star_angles_rad), np.sin(star_angles_rad)])
        )
        slots = [rotate(slot_arm, 45 + 90 * index, (0, 0)) for index in range(4)] + [
            create_rectangle(3 * gap_mm, gap_mm)
        ]
        slots.append((star.buffer(self.star_width * radius_mm) - star) & create_disc(self.slot_reach * radius_mm))
        feed_tabs = create_rectangle(gap_mm, 4 * gap_mm) - create_rectangle(gap_mm, gap_mm)
        pattern = shapely.set_precision((create_disc(radius_mm) - shapely.union_all(slots)) | feed_tabs, 1e-6)
        port = Port(
            start_mm=(0, -gap_mm / 2, 0),
            end_mm=(0, gap_mm / 2, 0),
            side_mm=(gap_mm, 0, 0),
            impedance_ohm=self.impedance_ohm,
        )
        return Board(radius_mm=radius_mm, layers=self.build_layers(pattern, has_ground=False), ports=(port,))


class Metasurface(PrintedAntenna):
    """Square loops over one ground plane, each bisected by a dipole with two gaps.

    An ideal power divider joins their ports.
    """

    kind: Literal["metasurface"] = "metasurface"
    substrate: str = "ro3010"
    thickness_mm: Length = 1.27
    metal: str = "copper"
    impedance_ohm: Impedance = 160
    cells: Annotated[Count, Field(le=32)] = 8
    """The number of cells along each side."""
    cell_mm: Length = 20.5
    """The side of a cell."""
    loop_mm: Length = 2.5
    """The width of the loop's trace."""
    dipole_mm: Length = 3.5
    """The width of the dipole."""
    gap_mm: Length = 0.8
    """The length of each of the dipole's gaps."""
    spacing_mm: Length = 0.5
    """The distance between neighbouring loops."""
    island_mm: Length = 4.5
    """The length of the dipole between its gaps."""
    via_mm: Point2 = (8.75, 3)
    """The position of the via relative to the cell's centre. The dipole lies along y."""

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        self.require_less_than("island_mm", self.cell_mm - self.spacing_mm - 2 * (self.loop_mm + self.gap_mm))
        return self

    def board(self) -> Board:
        import shapely
        from shapely.affinity import translate

        from emsim.antennas.outlines import create_rectangle

        loop_side_mm = self.cell_mm - self.spacing_mm
        cell_pattern = create_rectangle(loop_side_mm, loop_side_mm) - create_rectangle(
            loop_side_mm - 2 * self.loop_mm, loop_side_mm - 2 * self.loop_mm
        )
        cell_pattern |= create_rectangle(self.dipole_mm, loop_side_mm) - create_rectangle(
            loop_side_mm, self.island_mm + 2 * self.gap_mm
        )
        cell_pattern |= create_rectangle(self.dipole_mm, self.island_mm)
        cell_centres_mm = list(product(self.cell_mm * (np.arange(self.cells) - (self.cells - 1) / 2), repeat=2))
        return Board(
            size_mm=(self.cells * self.cell_mm,) * 2,
            layers=self.build_layers(
                shapely.union_all([translate(cell_pattern, x, y) for x, y in cell_centres_mm]), has_ground=True
            ),
            ports=tuple(
                self.create_probe_port(x + self.via_mm[0], y + self.via_mm[1], feed="cells") for x, y in cell_centres_mm
            ),
        )
