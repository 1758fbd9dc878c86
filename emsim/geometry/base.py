"""The interface through which solvers query a region of space, and helpers for bounding boxes.

Bounds are arrays of shape (2, 3): the minimum and the maximum corner, in mm.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from emsim.core.constants import AXES, Array, Floats, Integers, Mask

Face = Literal["-x", "+x", "-y", "+y", "-z", "+z"]
Faces = Annotated[tuple[Face, ...], Field(max_length=6)]
Axis = Literal["x", "y", "z"]


def pad_to_3d(point: Sequence[float]) -> Floats:
    """Return a 2D point as a 3D point with z = 0, and a 3D point unchanged."""
    return np.array([*point, 0.0][:3], dtype=float)


def extend_bounds(bounds: Floats, faces: Sequence[Face]) -> Floats:
    """Return a copy of `bounds` with each of `faces` moved to infinity."""
    extended_bounds = bounds.copy()
    for sign, axis in faces:
        extended_bounds[int(sign == "+"), AXES.index(axis)] = np.inf if sign == "+" else -np.inf
    return extended_bounds


def merge_bounds(boxes: Sequence[Floats]) -> Floats:
    """Return the smallest bounds that contain all of `boxes`."""
    corners = np.concatenate(boxes)
    return np.array([corners.min(axis=0), corners.max(axis=0)])


def has_overlap(first_bounds: Array, second_bounds: Array) -> bool:
    """Return whether two bounds intersect. Contact at a face, edge or corner counts."""
    return bool(np.all(first_bounds[0] <= second_bounds[1]) and np.all(second_bounds[0] <= first_bounds[1]))


def find_overlaps(boxes: Array, bounds: Array) -> Mask:
    """Apply `has_overlap` to each of `boxes`, (n, 2, axes), and `bounds`."""
    return np.asarray(np.all((boxes[:, 0] <= bounds[1]) & (bounds[0] <= boxes[:, 1]), axis=1))


def estimate_box_distance(bounds: Floats, x: Floats, y: Floats, z: Floats) -> Floats:
    """Return the signed distance to the surface of `bounds`: exact and positive inside, underestimated outside."""
    axis_distances = (
        np.minimum(coordinates - bounds[0, axis], bounds[1, axis] - coordinates)
        for axis, coordinates in enumerate((x, y, z))
    )
    return np.asarray(reduce(np.minimum, axis_distances))


def compute_midpoints(edges: Floats) -> Floats:
    """Return the midpoint of each pair of consecutive `edges`."""
    return (edges[1:] + edges[:-1]) / 2


class Geometry(ABC):
    """A region of space. A 2D geometry lies in the plane z = 0."""

    @abstractmethod
    def get_dimension_count(self) -> int: ...

    @abstractmethod
    def get_bounds(self) -> Floats:
        """Return the minimum and maximum corner, (2, 3), of the part that a mesh must enclose."""

    @abstractmethod
    def rasterise_materials(self, index_grid: Integers, x: Floats, y: Floats, z: Floats, material_index: int) -> None:
        """Write `material_index` into `index_grid` at each interior point of the ascending grid x × y × z.

        A geometry with several materials writes `material_index`, `material_index + 1` and so on.
        """

    @abstractmethod
    def sample_material_indices(self, points: Floats) -> Integers:
        """Return the local material index, from 1, at each of `points`, (n, 3). It is 0 outside the geometry."""

    def rasterise_mask(self, x: Floats, y: Floats, z: Floats) -> Mask:
        """Return the mask of the interior points of the ascending grid x × y × z."""
        index_grid = np.zeros((len(x), len(y), len(z)), np.int32)
        self.rasterise_materials(index_grid, x, y, z, 1)
        return index_grid > 0

    def get_extended_bounds(self) -> Floats:
        """Return the bounds, infinite at each face where the geometry extends through the absorbing boundary."""
        return self.get_bounds()

    def get_boundary_planes(self, axis: int) -> Floats | None:
        """Return the coordinates of the faces normal to `axis` if all faces are axis-aligned, and otherwise None."""
        return None

    def get_flat_face_coordinates(self, axis: int) -> Floats:
        """Return the coordinates at which an otherwise curved geometry may have a flat face normal to `axis`."""
        return self.get_bounds()[:, axis]

    def get_feature_sizes(self) -> Floats:
        """Return, for each axis, the size in mm of the features that a mesh must resolve."""
        return np.asarray(np.diff(self.get_bounds(), axis=0)[0])

    def estimate_signed_distance(self, x: Floats, y: Floats, z: Floats) -> Floats:
        """Return the distance to the surface in mm, positive inside. Its magnitude is a lower bound, and may be 0."""
        return np.zeros(np.broadcast_shapes(x.shape, y.shape, z.shape))

    def find_grid_slices(self, x: Floats, y: Floats, z: Floats) -> tuple[slice, ...]:
        """Return the slices of the ascending grid x × y × z that lie within the extended bounds."""
        min_corner, max_corner = self.get_extended_bounds()
        return tuple(
            slice(coordinates.searchsorted(min_corner[axis]), coordinates.searchsorted(max_corner[axis], "right"))
            for axis, coordinates in enumerate((x, y, z))
        )


class Solid(Geometry):
    """A geometry of one material, with a containment test for arbitrary points."""

    def contains_points(self, x: Floats, y: Floats, z: Floats) -> Mask:
        return self.estimate_signed_distance(x, y, z) >= 0

    def sample_material_indices(self, points: Floats) -> Integers:
        return self.contains_points(*points.T).astype(np.int32)

    def rasterise_materials(self, index_grid: Integers, x: Floats, y: Floats, z: Floats, material_index: int) -> None:
        i, j, k = self.find_grid_slices(x, y, z)
        np.copyto(index_grid[i, j, k], material_index, where=self.contains_points(x[i, None, None], y[j, None], z[k]))
