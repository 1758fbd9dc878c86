"""Antenna arrays: copies of one design that face a centre, with one view or several."""

from abc import abstractmethod
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from emsim.antennas.board import Board
from emsim.antennas.designs import AnyDesign
from emsim.antennas.placement import Placement, TissueRegion
from emsim.core.constants import Floats
from emsim.core.errors import InputError
from emsim.core.spec import Coordinate, Count, Length, NonNegative, Number, Point3, Positive
from emsim.geometry.pose import Pose
from emsim.scene.parts import compute_uniform_angles_deg

MAX_VIEW_COUNT = 4096
MAX_ANTENNA_COUNT = 256
_BOX_POINT_COUNT = 7  # along each axis of the box around an antenna

AntennaCount = Annotated[Count, Field(le=MAX_ANTENNA_COUNT)]
Angles = Annotated[tuple[Number, ...], Field(min_length=1, max_length=MAX_VIEW_COUNT)]
SphericalPosition = tuple[float, float, float | None]
"""The polar angle from z and the azimuth of its plane, in degrees, and the distance from the centre in mm.

The distance is None for an antenna that is placed by `standoff_mm`.
"""


class _Array(Placement):
    antenna: AnyDesign
    """The design of every antenna. Its `kind` defaults to "board" if it has `ports`, and otherwise to "dipole"."""
    radius_mm: Length | None = None
    """The distance from the centre to each antenna's origin. An alternative to `standoff_mm`."""
    apex_distance_mm: Coordinate | None = None
    """The distance along z from the centre up to the highest tissue. `center_mm` is then an offset from that point."""
    clearance_mm: NonNegative | None = None
    """With `radius_mm`, the whole array rises along z until the box around each antenna is this far from the tissue."""

    @model_validator(mode="after")
    def _check_distance(self) -> Self:
        if [self.radius_mm, self.standoff_mm, getattr(self, "path_mm", None)].count(None) != 2:
            raise InputError(
                "radius_mm", "is missing, or mixed with standoff_mm or path_mm", "Give exactly one of these keys."
            )
        if self.clearance_mm is not None and self.radius_mm is None:
            raise InputError("clearance_mm", "needs radius_mm", "Remove it, or give radius_mm.")
        if self.apex_distance_mm is not None and getattr(self, "path_mm", None):
            raise InputError("apex_distance_mm", "is mixed with path_mm", "Give one of the two.")
        return self

    @abstractmethod
    def list_positions(self) -> list[list[SphericalPosition]]:
        """Return the position of each antenna, indexed (view, antenna)."""

    def compute_poses(self, tissue_region: TissueRegion) -> list[list[Pose]]:
        """Return the pose of each antenna, indexed (view, antenna). A repeated position is placed only once."""
        board, positions = self.antenna.board(), self.list_positions()
        placement = self.resolve_centre(tissue_region)
        poses_by_position = {
            position: placement.compute_pose(board, tissue_region, position[:2], position[2])
            for position in {position for view in positions for position in view}
        }
        return [[poses_by_position[position] for position in view] for view in positions]

    def resolve_centre(self, tissue_region: TissueRegion) -> Self:
        """Return the array with the `center_mm` that `apex_distance_mm` and `clearance_mm` give, and without those."""
        if self.apex_distance_mm is None and self.clearance_mm is None:
            return self
        centre_mm = tissue_region.centre_mm if self.center_mm is None else np.array(self.center_mm)
        if self.apex_distance_mm is not None:
            centre_mm = np.add(self.center_mm or 0, [0, 0, tissue_region.find_apex_height() - self.apex_distance_mm])
        array = self.replace(center_mm=centre_mm.tolist(), apex_distance_mm=None, clearance_mm=None)
        if self.clearance_mm is None:
            return array
        box_points_mm = _fill_box(self.antenna.board(), self.clearance_mm)
        poses = dict.fromkeys(pose for view in array.compute_poses(tissue_region) for pose in view)
        lift_mm = tissue_region.compute_lift(np.concatenate([pose.to_world(box_points_mm) for pose in poses]))
        return array.replace(center_mm=np.add(centre_mm, [0, 0, lift_mm]).tolist())


def _fill_box(board: Board, margin_mm: float) -> Floats:
    """Return a lattice (n, 3), in the board's coordinates, that fills its bounding box enlarged by `margin_mm`."""
    points_mm = board.sample_points(Pose(np.zeros(3), np.eye(3)))
    axes_mm = np.linspace(points_mm.min(axis=0) - margin_mm, points_mm.max(axis=0) + margin_mm, _BOX_POINT_COUNT).T
    return np.stack(np.meshgrid(*axes_mm), -1).reshape(-1, 3)


class _ConstantPolarAngleArray(_Array):
    """An array whose antennas lie at one polar angle. Bearings increase anticlockwise from +x."""

    angle_deg: Annotated[Number, Field(gt=0, lt=180)] = 90
    """The polar angle of the antennas from +z."""

    def get_position(self, bearing_deg: float) -> SphericalPosition:
        return self.angle_deg, bearing_deg - 90, self.radius_mm


class Ring(_ConstantPolarAngleArray):
    """`count` antennas at equally spaced bearings. A bearing is an angle about z, anticlockwise from +x."""

    kind: Literal["ring"] = "ring"
    count: AntennaCount
    """The number of antennas."""
    start_deg: Number = 0
    """The bearing of the first antenna."""

    def list_positions(self) -> list[list[SphericalPosition]]:
        return [
            [self.get_position(self.start_deg + bearing_deg) for bearing_deg in compute_uniform_angles_deg(self.count)]
        ]


class Rings(_Array):
    """Several rings about z, each at its own polar angle. The antennas are numbered ring by ring, anticlockwise."""

    kind: Literal["rings"] = "rings"
    counts: Annotated[tuple[AntennaCount, ...], Field(min_length=1, max_length=MAX_ANTENNA_COUNT)]
    """The number of antennas on each ring."""
    angles_deg: Angles
    """The polar angle of each ring from +z."""
    starts_deg: Angles | None = None
    """The bearing of each ring's first antenna. The default is 0."""
    sequential: bool = False
    """True if one antenna visits the positions in turn, which gives one view for each."""

    @model_validator(mode="after")
    def _check_rings(self) -> Self:
        for key in ("angles_deg", "starts_deg"):
            if len(getattr(self, key) or self.counts) != len(self.counts):
                raise InputError(key, "differs in length from counts", "Give one angle for each ring.")
        if sum(self.counts) > (limit := MAX_VIEW_COUNT if self.sequential else MAX_ANTENNA_COUNT):
            raise InputError("counts", f"add up to over {limit:,}", "Use fewer positions.")
        return self

    def list_positions(self) -> list[list[SphericalPosition]]:
        rings = zip(self.counts, self.angles_deg, self.starts_deg or (0,) * len(self.counts), strict=True)
        positions = [
            (angle_deg, start_deg + bearing_deg - 90, self.radius_mm)
            for count, angle_deg, start_deg in rings
            for bearing_deg in compute_uniform_angles_deg(count)
        ]
        return [[position] for position in positions] if self.sequential else [positions]


class Arc(_Array):
    """Antennas along a meridian, from -y over the apex to +y. Each of `azimuths_deg` gives one view."""

    kind: Literal["arc"] = "arc"
    count: AntennaCount
    """The number of antennas."""
    step_deg: Positive = 30
    """The angle between neighbouring antennas."""
    angle_deg: Number = 0
    """The polar angle of the arc's midpoint."""
    azimuths_deg: Angles = (0,)
    """The rotations of the arc about z. Each gives one view."""

    def list_positions(self) -> list[list[SphericalPosition]]:
        polar_angles_deg = self.angle_deg + self.step_deg * (np.arange(self.count) - (self.count - 1) / 2)
        return [
            [(polar_angle_deg, azimuth_deg, self.radius_mm) for polar_angle_deg in polar_angles_deg]
            for azimuth_deg in self.azimuths_deg
        ]


class HemisphereArray(_Array):
    """Antennas on a Fibonacci spiral, which covers the spherical cap within `angle_deg` of +z uniformly."""

    kind: Literal["hemisphere"] = "hemisphere"
    count: AntennaCount
    """The number of antennas."""
    angle_deg: Annotated[Number, Field(gt=0, le=180)] = 80
    """The polar angle from +z of the cap's edge."""
    azimuths_deg: Angles = (0,)
    """The rotations of the array about z. Each gives one view."""

    def list_positions(self) -> list[list[SphericalPosition]]:
        """Return the views. Before the rotation, antenna n of N has the polar angle θ and the azimuth φ:

            1 - cos θ = (1 - cos angle_deg) (n + 1/2) / N        φ = n 180° (3 - √5)

        The area of a cap is proportional to its height 1 - cos θ, so each antenna represents an equal area.
        """
        cap_heights = (1 - np.cos(np.radians(self.angle_deg))) * (np.arange(self.count) + 0.5) / self.count
        golden_angle_deg = 180 * (3 - 5**0.5)
        return [
            [
                (polar_angle_deg, azimuth_deg + index * golden_angle_deg, self.radius_mm)
                for index, polar_angle_deg in enumerate(np.degrees(np.arccos(1 - cap_heights)))
            ]
            for azimuth_deg in self.azimuths_deg
        ]


class Scan(_ConstantPolarAngleArray):
    """One antenna, with a view at each of `count` bearings, or at each point of `path_mm`."""

    kind: Literal["scan"] = "scan"
    count: Annotated[Count, Field(le=MAX_VIEW_COUNT)] | None = None
    """The number of views, at equally spaced bearings. Give either this or `path_mm`."""
    start_deg: Number = 0
    """The first bearing, anticlockwise from +x."""
    stop_deg: Number | None = None
    """The last bearing. By default the views span a full circle."""
    path_mm: Annotated[tuple[Point3, ...], Field(min_length=1, max_length=MAX_VIEW_COUNT)] | None = None
    """The antenna's position in each view."""
    facing: Point3 | None = None
    """One boresight direction for all of `path_mm`. By default the antenna faces the centre."""

    @model_validator(mode="after")
    def _check_path(self) -> Self:
        if bool(self.count) == bool(self.path_mm):
            raise InputError("count", "is missing, or mixed with path_mm", "Give one of the two.")
        if self.facing and not (self.path_mm and any(self.facing)):
            raise InputError("facing", "is zero, or has no path_mm", "Give a direction and a path, or remove it.")
        return self

    def list_positions(self) -> list[list[SphericalPosition]]:
        view_count = self.count or len(self.path_mm or ())
        offsets_deg = (
            compute_uniform_angles_deg(view_count)
            if self.stop_deg is None
            else np.linspace(0, self.stop_deg - self.start_deg, view_count)
        )
        return [[self.get_position(self.start_deg + offset_deg)] for offset_deg in offsets_deg]

    def compute_poses(self, tissue_region: TissueRegion) -> list[list[Pose]]:
        if not self.path_mm:
            return super().compute_poses(tissue_region)
        board, views = self.antenna.board(), []
        for point_mm in self.path_mm:
            x, y, z = (
                np.negative(self.facing)
                if self.facing
                else np.subtract(point_mm, self.center_mm or tissue_region.centre_mm)
            )
            angles_deg = np.degrees(np.arctan2(np.hypot(x, y), z)), np.degrees(np.arctan2(-x, y)) if x or y else 0
            views.append([self.replace(center_mm=point_mm).compute_pose(board, tissue_region, angles_deg, 0)])
        return views


class Rotating(_ConstantPolarAngleArray):
    """A transmitter (port 1) and a receiver (port 2), with one view for each pair of their bearings.

    The receiver's bearing varies fastest.
    """

    kind: Literal["rotating"] = "rotating"
    transmitter_deg: Angles
    """The bearings of the transmitter, anticlockwise from +x."""
    receiver_deg: Angles
    """The bearings of the receiver."""
    receiver_radius_mm: Length | None = None
    """The receiver's own distance from the centre, if it differs from the transmitter's."""
    relative: bool = False
    """True if the receiver's bearings are measured from the transmitter."""

    @model_validator(mode="after")
    def _check_view_count(self) -> Self:
        if len(self.transmitter_deg) * len(self.receiver_deg) > MAX_VIEW_COUNT:
            raise InputError("receiver_deg", f"gives over {MAX_VIEW_COUNT:,} views", "Shorten it or transmitter_deg.")
        return self

    def list_positions(self) -> list[list[SphericalPosition]]:
        return [
            [
                self.get_position(transmitter_deg),
                (
                    *self.get_position(receiver_deg + self.relative * transmitter_deg)[:2],
                    self.receiver_radius_mm or self.radius_mm,
                ),
            ]
            for transmitter_deg in self.transmitter_deg
            for receiver_deg in self.receiver_deg
        ]


AnyArray = Annotated[
    Ring | Rings | Arc | HemisphereArray | Scan | Rotating,
    Field(discriminator="kind"),
    BeforeValidator(lambda table: {"kind": "ring"} | table if isinstance(table, dict) else table),
]
