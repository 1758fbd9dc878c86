"""Antenna placement: at a given pose, or relative to the tissue's surface by angle and stand-off."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from emsim.antennas.board import Board
from emsim.antennas.designs import AnyDesign
from emsim.core.constants import Floats, Mask
from emsim.core.errors import InputError
from emsim.core.spec import Length, NonNegative, Number, Point3, Spec
from emsim.geometry.pose import Pose, build_rotation_matrix
from emsim.geometry.solids import compute_uniform_directions

_RAY_STEP_MM = 0.25  # less than the thickness of any skin
_MAX_CLEARANCE_POINT_COUNT = 200
_MAX_BEND_RADIUS_MM = 1e4
_APEX_SEARCH_RADIUS_MM, _APEX_RAY_COUNT = 40, 17  # a nipple lies within 30 mm of the axis
_LIFT_STEP_MM = 1.0


@dataclass(frozen=True)
class TissueRegion:
    """The region that tissue occupies, as antenna placement needs it."""

    contains_points: Callable[[Floats], Mask]
    """Returns, for points (n, 3) in mm, whether each lies in tissue."""
    bounds: Floats | None
    centre_mm: Floats
    """The origin from which angles are measured, unless `center_mm` is given."""

    def compute_ray_distances(self, points: Floats, direction: Floats) -> Floats:
        """Return the signed distance in mm from each point, along `direction`, to the tissue's outer surface.

        Each ray starts outside the tissue's bounding sphere and advances in steps of `_RAY_STEP_MM`. Bisection then
        refines the first hit. A ray that hits no tissue gives NaN.
        """
        if self.bounds is None:
            raise InputError("standoff_mm", "has no tissue to be measured from", "Add a [phantom], or remove it.")
        # Points on one line share a ray, as most points of an end-fire antenna do.
        depths_mm = points @ direction
        feet_mm = (points - depths_mm[:, None] * direction).round(7) + 0.0
        _, first_indices, ray_indices = np.unique(feet_mm, axis=0, return_index=True, return_inverse=True)
        hit_depths_mm = self._march_rays(self.bounds, points[first_indices], direction) + depths_mm[first_indices]
        return np.asarray((hit_depths_mm[ray_indices.ravel()] - depths_mm).round(6))

    def _march_rays(self, bounds: Floats, points: Floats, direction: Floats) -> Floats:
        bounding_radius_mm = np.linalg.norm(np.ptp(bounds, axis=0)) / 2 + 1
        start_distances_mm = (bounds.mean(axis=0) - points) @ direction - bounding_radius_mm
        distances_mm = np.full(len(points), np.nan)
        for offsets_mm in np.array_split(
            np.arange(0, 2 * bounding_radius_mm, _RAY_STEP_MM), int(bounding_radius_mm / 5) + 1
        ):
            ray_indices = np.flatnonzero(np.isnan(distances_mm))
            sample_distances_mm = start_distances_mm[ray_indices, None] + offsets_mm
            is_tissue = self.contains_points(
                (points[ray_indices, None] + sample_distances_mm[..., None] * direction).reshape(-1, 3)
            ).reshape(sample_distances_mm.shape)
            distances_mm[ray_indices] = np.where(
                is_tissue.any(axis=1), sample_distances_mm[:, 0] + _RAY_STEP_MM * is_tissue.argmax(axis=1), np.nan
            )
        ray_indices = np.flatnonzero(~np.isnan(distances_mm))
        for bisection_step_mm in _RAY_STEP_MM / 2 ** np.arange(1, 24):
            distances_mm[ray_indices] -= bisection_step_mm * self.contains_points(
                points[ray_indices] + (distances_mm[ray_indices] - bisection_step_mm)[:, None] * direction
            )
        return distances_mm

    def find_apex_height(self) -> float:
        """Return the z in mm of the highest tissue, from a grid of rays that includes the axis through `centre_mm`."""
        if self.bounds is None:
            raise InputError("apex_distance_mm", "has no tissue to be measured from", "Add a [phantom], or remove it.")
        offsets_mm = np.linspace(-_APEX_SEARCH_RADIUS_MM, _APEX_SEARCH_RADIUS_MM, _APEX_RAY_COUNT)
        points = np.stack(np.meshgrid(offsets_mm, offsets_mm, [0.0]), -1).reshape(-1, 3) + self.centre_mm * (1, 1, 0)
        distances_mm = self.compute_ray_distances(points, np.array([0, 0, -1.0]))
        if np.isnan(distances_mm).all():
            raise InputError("apex_distance_mm", "finds no tissue near the z axis", "Centre the phantom, or remove it.")
        return -float(np.nanmin(distances_mm))

    def compute_lift(self, points: Floats) -> float:
        """Return the least shift along +z, in mm, after which none of `points` lies in tissue."""
        if self.bounds is None:
            return 0
        lift_mm, max_lift_mm = 0.0, self.bounds[1, 2] - points[:, 2].min() + _LIFT_STEP_MM
        while len(interior_points := points[self.contains_points(points + np.array([0, 0, lift_mm]))]):
            # Only the lowest points need to be followed, until they are clear.
            interior_points = interior_points[np.argsort(interior_points[:, 2])[:_MAX_CLEARANCE_POINT_COUNT]]
            while self.contains_points(interior_points + np.array([0, 0, lift_mm])).any():
                if (lift_mm := lift_mm + _LIFT_STEP_MM) > max_lift_mm + _LIFT_STEP_MM:
                    raise InputError("clearance_mm", "cannot be met, as tissue is unbounded along +z", "Remove it.")
        return lift_mm


def create_inward_pose(origin: Floats, angle_deg: float, azimuth_deg: float, roll_deg: float) -> Pose:
    """Return the pose at `origin` whose w axis points inwards, from the given polar angle and azimuth.

    `angle_deg` is measured from z towards y, in a plane that `azimuth_deg` rotates about z. With `roll_deg` = 0, the v
    axis points up the meridian.
    """
    axes = build_rotation_matrix((-angle_deg, 0, azimuth_deg)) * (1, -1, -1) @ build_rotation_matrix((0, 0, roll_deg))
    return Pose(origin, axes.round(14))


def place_on_surface(
    board: Board, initial_pose: Pose, tissue_region: TissueRegion, standoff_mm: float, conform: bool
) -> Pose:
    """Translate `initial_pose` along its w axis until the board's nearest point is `standoff_mm` from the tissue.

    With `conform`, the pose is first aligned with the surface and bent to its curvature.
    """

    def cast_rays(pose: Pose) -> tuple[Floats, Floats]:
        points = np.concatenate([pose.origin[None], board.sample_points(board.align_boresight(pose))])
        distances_mm = tissue_region.compute_ray_distances(points, pose.axes[:, 2])
        if np.isnan(distances_mm[0]):
            raise InputError(
                "standoff_mm", "finds no tissue in line with the antenna", "Check the angles and center_mm."
            )
        return points, distances_mm

    if conform:
        points, distances_mm = cast_rays(initial_pose)
        initial_pose = _fit_tangent_pose(
            initial_pose,
            (points + distances_mm[:, None] * initial_pose.axes[:, 2])[~np.isnan(distances_mm)],
            standoff_mm,
        )
    points, distances_mm = cast_rays(initial_pose)
    shift_mm, boresight = np.nanmin(distances_mm) - standoff_mm, initial_pose.axes[:, 2]
    # On a slope, the nearest tissue is off the boresight. Move back until no tissue is within the standoff.
    clearance_points = (
        points[1 :: len(points) // _MAX_CLEARANCE_POINT_COUNT + 1, None]
        + 0.995 * standoff_mm * compute_uniform_directions(3, 200)
    ).reshape(-1, 3)
    if standoff_mm and tissue_region.contains_points(clearance_points + shift_mm * boresight).any():
        offset_step_mm = standoff_mm / 2
        for _ in range(40):
            if not tissue_region.contains_points(
                clearance_points + (shift_mm := shift_mm - offset_step_mm) * boresight
            ).any():
                break
        for bisection_step_mm in offset_step_mm / 2 ** np.arange(1, 8):
            shift_mm += bisection_step_mm * (
                not tissue_region.contains_points(clearance_points + (shift_mm + bisection_step_mm) * boresight).any()
            )
    return initial_pose.translate_origin(shift_mm * boresight)


def _fit_tangent_pose(initial_pose: Pose, surface_points: Floats, standoff_mm: float) -> Pose:
    """Return a pose tangent to the sphere, or else the plane, that best fits `surface_points`.

    With (u, v, w) in mm from the first point, which is on the boresight, the linear least-squares fit is

        w = κ (u² + v² + w²) / 2 + p u + q v + c

    where κ is in 1/mm. The normal at the first point is (-p, -q, 1). For c = 0 the sphere's radius is √(1 + p² + q²) /
    κ, and the bend radius is `standoff_mm` larger.
    """
    local_points = (surface_points - surface_points[0]) @ initial_pose.axes
    design_matrix = np.column_stack(
        [np.sum(local_points**2, axis=1) / 2, local_points[:, :2], np.ones(len(local_points))]
    )
    # Tikhonov regularisation gives zero slope along any direction in which a thin antenna has no extent.
    curvature, *slope, _ = np.linalg.solve(
        design_matrix.T @ design_matrix + 1e-7 * np.eye(4), design_matrix.T @ local_points[:, 2]
    )
    normal = np.array([*(-np.round(slope, 5)), 1.0])
    radius_mm = np.linalg.norm(normal) / max(curvature, 1e-12)
    w = initial_pose.axes @ normal / np.linalg.norm(normal)
    u = np.cross(initial_pose.axes[:, 1], w)
    u /= np.linalg.norm(u)
    bend_radius_mm = round(radius_mm, 3) + standoff_mm if radius_mm < _MAX_BEND_RADIUS_MM else None
    return Pose(surface_points[0], np.column_stack([u, np.cross(w, u), w]), bend_radius_mm)


class Placement(Spec):
    """The placement keys of both single antennas and arrays."""

    center_mm: Point3 | None = None
    """The point that the antennas face, and from which their angles are measured.

    The default is the centre of a curved layered phantom, or else the origin. For a single antenna without
    `standoff_mm`, it is the position of the design's origin.
    """
    standoff_mm: NonNegative | None = None
    """The distance from the tissue to the antenna's nearest point. At 0, the antenna touches the skin."""
    conform: bool = False
    """True aligns the antenna with the surface, and bends it to the sphere that best fits there.

    It requires `standoff_mm`.
    """
    roll_deg: Number = 0
    """The rotation about the boresight. At 0, the design's y axis points along the meridian, towards the apex."""
    tilt_deg: Annotated[Number, Field(gt=-90, lt=90)] = 0
    """With `standoff_mm`, the rotation about the design's x axis after placement. The stand-off is then restored."""
    embedded: bool = False
    """True allows the antenna to lie in tissue."""

    @model_validator(mode="after")
    def _check_conform(self) -> Self:
        if (self.conform or self.tilt_deg) and self.standoff_mm is None:
            raise InputError("standoff_mm", "is missing", "Give it along with conform or tilt_deg.")
        return self

    def compute_pose(
        self, board: Board, tissue_region: TissueRegion, angles_deg: tuple[float, float], radius_mm: float | None
    ) -> Pose:
        """Return the pose at (polar angle, azimuth) and `radius_mm`, or at `standoff_mm` if that is None."""
        centre_mm = tissue_region.centre_mm if self.center_mm is None else np.array(self.center_mm)
        inward_pose = create_inward_pose(centre_mm, *angles_deg, self.roll_deg)
        if radius_mm is not None:
            return board.align_boresight(inward_pose.translate_origin(-radius_mm * inward_pose.axes[:, 2]))
        pose = place_on_surface(board, inward_pose, tissue_region, self.standoff_mm or 0, self.conform)
        if self.tilt_deg:
            tilted_pose = replace(pose, axes=(pose.axes @ build_rotation_matrix((self.tilt_deg, 0, 0))).round(14))
            pose = place_on_surface(board, tilted_pose, tissue_region, self.standoff_mm or 0, conform=False)
        return board.align_boresight(pose)


class PlacedAntenna(Placement):
    """One antenna, which is bent, rotated and translated to `center_mm`, or else placed by `standoff_mm`."""

    design: AnyDesign
    """The antenna's design. Its `kind` defaults to "board" if it has `ports`, and otherwise to "dipole"."""
    rotation_deg: tuple[Number, Number, Number] = (0, 0, 0)
    """Without `standoff_mm`, the rotation about x, then y, then z."""
    bend_radius_mm: Length | None = None
    """Without `standoff_mm`, the radius of the sphere onto which the design is bent."""
    angle_deg: Number = 0
    """With `standoff_mm`, the angle of the antenna's position from +z towards +y."""
    azimuth_deg: Number = 0
    """With `standoff_mm`, the rotation of the plane of `angle_deg`, anticlockwise about z."""

    @model_validator(mode="after")
    def _check_placement_keys(self) -> Self:
        if self.standoff_mm is None and (self.angle_deg or self.azimuth_deg or self.roll_deg):
            raise InputError("standoff_mm", "is missing", "Give it along with the angles, or use rotation_deg.")
        if self.standoff_mm is not None and (any(self.rotation_deg) or self.bend_radius_mm):
            raise InputError("standoff_mm", "is mixed with rotation_deg or bend_radius_mm", "Use roll_deg and conform.")
        return self

    def resolve_pose(self, tissue_region: TissueRegion) -> Pose:
        if self.standoff_mm is None:
            return Pose(
                np.array(self.center_mm or (0, 0, 0), float),
                build_rotation_matrix(self.rotation_deg).round(14),
                self.bend_radius_mm,
            )
        return self.compute_pose(self.design.board(), tissue_region, (self.angle_deg, self.azimuth_deg), None)
