"""The placement of a planar drawing in space: a translation, a rotation and an optional bend onto a sphere."""

from dataclasses import dataclass, field, replace

import numpy as np

from emsim.core.constants import Floats


def build_rotation_matrix(rotation_deg: tuple[float, float, float]) -> Floats:
    """Return the matrix that rotates about x, then y, then z, by the angles `rotation_deg`."""
    matrix = np.eye(3)
    for axis, angle_rad in enumerate(np.radians(rotation_deg)):
        axis_rotation = np.eye(3)
        u, v = (axis + 1) % 3, (axis + 2) % 3
        axis_rotation[u, u] = axis_rotation[v, v] = np.cos(angle_rad)
        axis_rotation[v, u], axis_rotation[u, v] = np.sin(angle_rad), -np.sin(angle_rad)
        matrix = axis_rotation @ matrix
    return matrix


def find_aligned_axis(vector: Floats) -> int | None:
    """Return the index of the coordinate axis that is parallel to `vector`, or None."""
    magnitudes = np.abs(vector)
    return int(magnitudes.argmax()) if np.sort(magnitudes)[1] <= 1e-7 * magnitudes.max() else None


def compute_perpendicular_basis(unit_vector: Floats) -> Floats:
    """Return two orthonormal vectors, (2, 3), that are perpendicular to `unit_vector`."""
    perpendicular = np.cross(unit_vector, np.eye(3)[np.abs(unit_vector).argmin()])
    return np.asarray(np.array([perpendicular, np.cross(unit_vector, perpendicular)]) / np.linalg.norm(perpendicular))


@dataclass(frozen=True, eq=False)
class Pose:
    """A local frame (u, v, w), in mm. A bend curves it towards +w, and preserves arc lengths from the origin."""

    origin: Floats = field(default_factory=lambda: np.zeros(3))
    axes: Floats = field(default_factory=lambda: np.eye(3))
    """The directions of u, v and w at the origin, as columns."""
    bend_radius_mm: float | None = None

    @property
    def normal_axis(self) -> int | None:
        """The coordinate axis normal to the drawing, or None if the drawing is bent or oblique."""
        return None if self.bend_radius_mm else find_aligned_axis(self.axes[:, 2])

    def translate_origin(self, offset_mm: Floats) -> "Pose":
        return replace(self, origin=self.origin + offset_mm)

    def to_world(self, points: Floats) -> Floats:
        """Return local `points` in world coordinates, rounded to 1e-9 mm so that aligned points are exactly so.

        With the bend radius R and θ = |(u, v)| / R, a point first moves to the radial distance (R - w) sin θ from the w
        axis, and to the height R - (R - w) cos θ.
        """
        points = np.asarray(points, float)
        if radius_mm := self.bend_radius_mm:
            angle_rad = np.linalg.norm(points[..., :2], axis=-1, keepdims=True) / radius_mm
            centre_distance_mm = radius_mm - points[..., 2:]
            tangential_mm = points[..., :2] * centre_distance_mm / radius_mm * np.sinc(angle_rad / np.pi)
            points = np.concatenate([tangential_mm, radius_mm - centre_distance_mm * np.cos(angle_rad)], axis=-1)
        return np.asarray(np.round(self.origin + points @ self.axes.T, 9) + 0.0)

    def _project_onto_axis(self, local_axis: int, x: Floats, y: Floats, z: Floats) -> Floats:
        """Return the component of (x, y, z) - origin along column `local_axis` of `axes`."""
        # Omitting the zero terms avoids broadcasting to a full 3D array if the pose is aligned with the grid.
        terms = zip(self.axes[:, local_axis], (x, y, z), self.origin, strict=True)
        return np.asarray(
            sum(weight * (coordinates - origin) for weight, coordinates, origin in terms if abs(weight) > 1e-12)
        )

    def compute_height(self, x: Floats, y: Floats, z: Floats) -> Floats:
        """Return the local coordinate w, which is the signed distance in mm from the surface w = 0."""
        if not self.bend_radius_mm:
            return self._project_onto_axis(2, x, y, z)
        centre_x, centre_y, centre_z = self.origin + self.bend_radius_mm * self.axes[:, 2]
        return np.asarray(
            self.bend_radius_mm - np.sqrt((x - centre_x) ** 2 + (y - centre_y) ** 2 + (z - centre_z) ** 2)
        )

    def project_to_plane(self, x: Floats, y: Floats, z: Floats) -> tuple[Floats, Floats]:
        """Return the local coordinates u and v, in mm."""
        u, v = self._project_onto_axis(0, x, y, z), self._project_onto_axis(1, x, y, z)
        if not self.bend_radius_mm:
            return u, v
        radial_distance_mm = np.hypot(u, v) + 1e-12
        scale = (
            self.bend_radius_mm
            * np.arctan2(radial_distance_mm, self.bend_radius_mm - self._project_onto_axis(2, x, y, z))
            / radial_distance_mm
        )
        return u * scale, v * scale

    def compute_normals(self, points: Floats) -> Floats:
        """Return the direction of +w at each of the world `points`, (n, 3)."""
        if not self.bend_radius_mm:
            return np.tile(self.axes[:, 2], (len(points), 1))
        centre_offsets = self.origin + self.bend_radius_mm * self.axes[:, 2] - points
        return np.asarray(centre_offsets / np.maximum(np.linalg.norm(centre_offsets, axis=1, keepdims=True), 1e-12))
