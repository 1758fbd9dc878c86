"""Shapes of one material."""

from abc import abstractmethod
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from emsim.core.constants import AXES, Floats, Integers, Mask
from emsim.core.errors import InputError
from emsim.core.spec import Coordinate, Length, Number, Point, Point2, Point3, Spec
from emsim.geometry.base import Axis, Faces, Solid, estimate_box_distance, extend_bounds, pad_to_3d
from emsim.geometry.pose import Pose, build_rotation_matrix, compute_perpendicular_basis

if TYPE_CHECKING:
    from emsim.geometry.plate import Plate


def check_corners(min_mm: tuple[float, ...], max_mm: tuple[float, ...]) -> None:
    if len(min_mm) != len(max_mm):
        raise InputError("max_mm", "differs in length from min_mm", "Give both the same number of coordinates.")
    for axis_name, min_value, max_value in zip(AXES, min_mm, max_mm, strict=False):
        if min_value > max_value:
            raise InputError("min_mm", f"is above max_mm in {axis_name}", "Swap the two values.")


class Shape(Spec, Solid):
    material: str
    """The name of the object's material: a built-in one, one of the scene's `materials`, or "metal"."""
    name: str | None = None
    """A name for the object in messages."""


class Box(Shape):
    """A box, or in 2D a rectangle. A metal box without thickness is a sheet."""

    shape: Literal["box"] = "box"
    min_mm: Point
    """The corner with the lowest coordinates."""
    max_mm: Point
    """The corner with the highest coordinates."""
    unbounded: Faces = ()
    """The faces that extend through the absorbing boundary.

    Metal with five such faces is a wall, at which the domain ends.
    """

    @model_validator(mode="after")
    def _check_corners(self) -> Self:
        check_corners(self.min_mm, self.max_mm)
        return self

    def get_dimension_count(self) -> int:
        return len(self.min_mm)

    def get_bounds(self) -> Floats:
        return np.array([pad_to_3d(self.min_mm), pad_to_3d(self.max_mm)])

    def sample_points(self) -> Floats:
        """Return a lattice of points that includes the corners."""
        low_mm, high_mm = self.get_bounds()
        return np.stack(np.meshgrid(*np.linspace(low_mm, high_mm, 9).T), axis=-1).reshape(-1, 3)

    def get_extended_bounds(self) -> Floats:
        return extend_bounds(self.get_bounds(), self.unbounded)

    def get_feature_sizes(self) -> Floats:
        return np.asarray(np.diff(self.get_extended_bounds(), axis=0)[0])

    def get_boundary_planes(self, axis: int) -> Floats:
        face_coordinates = self.get_extended_bounds()[:, axis]
        return np.asarray(face_coordinates[np.isfinite(face_coordinates)])

    def estimate_signed_distance(self, x: Floats, y: Floats, z: Floats) -> Floats:
        return estimate_box_distance(self.get_extended_bounds(), x, y, z)

    def rasterise_materials(self, index_grid: Integers, x: Floats, y: Floats, z: Floats, material_index: int) -> None:
        index_grid[self.find_grid_slices(x, y, z)] = material_index


class _SphericalShape(Shape):
    center_mm: Point
    """The position of the centre."""
    radius_mm: Length
    """The radius."""

    def get_dimension_count(self) -> int:
        return len(self.center_mm)

    def get_bounds(self) -> Floats:
        half_extents = pad_to_3d([self.radius_mm] * self.get_dimension_count())
        return np.array([pad_to_3d(self.center_mm) + sign * half_extents for sign in (-1, 1)])

    def estimate_signed_distance(self, x: Floats, y: Floats, z: Floats) -> Floats:
        centre_x, centre_y, centre_z = pad_to_3d(self.center_mm)
        return np.asarray(self.radius_mm - np.sqrt((x - centre_x) ** 2 + (y - centre_y) ** 2 + (z - centre_z) ** 2))

    def contains_points(self, x: Floats, y: Floats, z: Floats) -> Mask:
        centre_x, centre_y, centre_z = pad_to_3d(self.center_mm)
        return np.asarray((y - centre_y) ** 2 + (z - centre_z) ** 2 <= self.radius_mm**2 - (x - centre_x) ** 2)


class Sphere(_SphericalShape):
    """A solid sphere in a 3D scene."""

    shape: Literal["sphere"] = "sphere"
    center_mm: Point3


class Circle(_SphericalShape):
    """A disc in a 2D scene."""

    shape: Literal["circle"] = "circle"
    center_mm: Point2


class _EllipticalShape(Shape):
    center_mm: Point
    """The position of the centre."""
    radii_mm: tuple[Length, ...]
    """The semi-axes along the coordinate axes, before the rotation."""

    @abstractmethod
    def get_rotation_matrix(self) -> Floats: ...

    def get_dimension_count(self) -> int:
        return len(self.center_mm)

    def get_bounds(self) -> Floats:
        half_extents = np.linalg.norm(self.get_rotation_matrix() * pad_to_3d(self.radii_mm), axis=1)
        return np.array([pad_to_3d(self.center_mm) + sign * half_extents for sign in (-1, 1)])

    def get_feature_sizes(self) -> Floats:
        # The chord through the centre along each axis.
        scaled_axes = self.get_rotation_matrix()[:, : self.get_dimension_count()] / self.radii_mm
        return pad_to_3d(2 / np.linalg.norm(scaled_axes[: self.get_dimension_count()], axis=1))

    def estimate_signed_distance(self, x: Floats, y: Floats, z: Floats) -> Floats:
        """Return (1 - |S p|) min(radii_mm), where S maps the offset p from the centre onto the unit sphere."""
        centre_x, centre_y, centre_z = pad_to_3d(self.center_mm)
        scaled_axes = (self.get_rotation_matrix()[:, : self.get_dimension_count()] / self.radii_mm).T
        squared_norm = sum(
            (u * (x - centre_x) + v * (y - centre_y) + w * (z - centre_z)) ** 2 for u, v, w in scaled_axes
        )
        return np.asarray((1 - np.sqrt(squared_norm)) * min(self.radii_mm))


class Ellipsoid(_EllipticalShape):
    """A solid ellipsoid in a 3D scene."""

    shape: Literal["ellipsoid"] = "ellipsoid"
    center_mm: Point3
    radii_mm: tuple[Length, Length, Length]
    rotation_deg: tuple[Number, Number, Number] = (0, 0, 0)
    """The rotation about the centre: about x, then y, then z."""

    def get_rotation_matrix(self) -> Floats:
        return build_rotation_matrix(self.rotation_deg)


class Ellipse(_EllipticalShape):
    """A filled ellipse in a 2D scene."""

    shape: Literal["ellipse"] = "ellipse"
    center_mm: Point2
    radii_mm: tuple[Length, Length]
    rotation_deg: Number = 0
    """The anticlockwise rotation about the centre."""

    def get_rotation_matrix(self) -> Floats:
        return build_rotation_matrix((0, 0, self.rotation_deg))


class _CylindricalShape(Shape):
    start_mm: Point3
    """The centre of one end."""
    end_mm: Point3
    """The centre of the other end."""
    radius_mm: Length
    """The radius."""

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.start_mm == self.end_mm:
            raise InputError("end_mm", "equals start_mm", "Give two distinct points.")
        return self

    def get_dimension_count(self) -> int:
        return 3

    def get_direction_and_length(self) -> tuple[Floats, float]:
        """Return the unit vector from `start_mm` to `end_mm`, and the length in mm."""
        axis_vector = np.subtract(self.end_mm, self.start_mm)
        length_mm = float(np.linalg.norm(axis_vector))
        return axis_vector / length_mm, length_mm

    def get_bounds(self) -> Floats:
        cap_half_extents = self.radius_mm * np.sqrt(np.maximum(0, 1 - self.get_direction_and_length()[0] ** 2))
        axis_bounds = np.sort([self.start_mm, self.end_mm], axis=0)
        return np.asarray(axis_bounds + np.array([-cap_half_extents, cap_half_extents]))

    def sample_points(self) -> Floats:
        """Return points on the lateral surface, four at each position along the axis."""
        direction, length_mm = self.get_direction_and_length()
        radial_offsets = self.radius_mm * np.concatenate(
            [compute_perpendicular_basis(direction), -compute_perpendicular_basis(direction)]
        )
        axis_points = np.linspace(self.start_mm, self.end_mm, min(int(length_mm / self.radius_mm / 2), 100) + 2)
        return np.asarray(axis_points[:, None] + radial_offsets).reshape(-1, 3)

    def get_feature_sizes(self) -> Floats:
        direction, length_mm = self.get_direction_and_length()
        axis_sines = np.sqrt(np.maximum(0, 1 - direction**2))
        return np.asarray(1 / np.maximum(np.abs(direction) / length_mm, axis_sines / (2 * self.radius_mm)))

    def estimate_signed_distance(self, x: Floats, y: Floats, z: Floats) -> Floats:
        direction, length_mm = self.get_direction_and_length()
        dx, dy, dz = x - self.start_mm[0], y - self.start_mm[1], z - self.start_mm[2]
        axial_mm = dx * direction[0] + dy * direction[1] + dz * direction[2]
        radial_mm = np.sqrt(np.maximum(0, dx**2 + dy**2 + dz**2 - axial_mm**2))
        return np.asarray(np.minimum(self.radius_mm - radial_mm, np.minimum(axial_mm, length_mm - axial_mm)))


class Cylinder(_CylindricalShape):
    """A solid circular cylinder in any direction."""

    shape: Literal["cylinder"] = "cylinder"


class Wire(_CylindricalShape):
    """A round metal wire, which may be far thinner than a cell."""

    shape: Literal["wire"] = "wire"
    material: str = "metal"


PolygonVertices = Annotated[tuple[Point2, ...], Field(min_length=3, max_length=10_000)]


class Polygon(Shape):
    """A polygon in 2D. With `span_mm`, a sheet or prism along `axis`, with points in (y, z), (z, x) or (x, y).

    It is then bent towards +axis, rotated about the origin, and translated.
    """

    shape: Literal["polygon"] = "polygon"
    points_mm: PolygonVertices
    """The vertices of the outline."""
    holes_mm: Annotated[tuple[PolygonVertices, ...], Field(max_length=1000)] = ()
    """The vertices of each hole."""
    axis: Axis = "z"
    """In 3D, the axis that is normal to the outline."""
    span_mm: tuple[Coordinate, Coordinate] | None = None
    """In 3D, the lowest and the highest coordinate along `axis`. Equal values give a sheet."""
    bend_radius_mm: Length | None = None
    """The radius of the sphere onto which the polygon is bent."""
    rotation_deg: tuple[Number, Number, Number] = (0, 0, 0)
    """The rotation about x, then y, then z."""
    offset_mm: Point3 = (0, 0, 0)
    """The translation, which is applied last."""

    @model_validator(mode="after")
    def _check_outline(self) -> Self:
        has_3d_pose = self.axis != "z" or self.bend_radius_mm or any(self.rotation_deg) or any(self.offset_mm)
        if self.span_mm is None and has_3d_pose:
            raise InputError("span_mm", "is missing", f"Give the prism's two ends along {self.axis}.")
        if not self.to_plate().outline.area:
            raise InputError("points_mm", "enclose no area", "List the vertices in order around the outline.")
        return self

    def to_plate(self) -> "Plate":
        return _build_plate(self)

    def get_dimension_count(self) -> int:
        return 2 if self.span_mm is None else 3

    def get_bounds(self) -> Floats:
        return self.to_plate().get_bounds()

    def get_feature_sizes(self) -> Floats:
        return np.minimum(super().get_feature_sizes(), self.to_plate().hydraulic_diameter_mm)

    def get_flat_face_coordinates(self, axis: int) -> Floats:
        return self.to_plate().get_flat_face_coordinates(axis)

    def contains_points(self, x: Floats, y: Floats, z: Floats) -> Mask:
        return self.to_plate().contains_points(x, y, z)


@lru_cache(maxsize=256)
def _build_plate(polygon: Polygon) -> "Plate":
    from emsim.geometry.plate import Plate, build_outline  # imports Shapely

    outline = build_outline([polygon.points_mm])
    for hole in polygon.holes_mm:
        outline -= build_outline([hole])
    axes = build_rotation_matrix(polygon.rotation_deg) @ np.roll(np.eye(3), AXES.index(polygon.axis) + 1, axis=0)
    min_height_mm, max_height_mm = sorted(polygon.span_mm or (0.0, 0.0))
    return Plate(
        outline, (min_height_mm, max_height_mm), Pose(np.array(polygon.offset_mm), axes, polygon.bend_radius_mm)
    )
