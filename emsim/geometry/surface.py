"""The interior of a closed triangle mesh, determined by winding numbers along rays parallel to z."""

from functools import cached_property

import numpy as np

from emsim.core.compilation import compile_inline, compile_kernel
from emsim.core.constants import Array, Floats, Integers
from emsim.geometry.base import Geometry

# Rays are offset by irrational amounts, so that they miss vertices and edges at round coordinates.
_RAY_OFFSET_X_MM, _RAY_OFFSET_Y_MM = 1e-7 * 2**0.5, 1e-7 * 5**0.5
_SAMPLE_COUNT = 500
_MAX_MEAN_BINS_PER_TRIANGLE = 32  # bounds the memory of the index for long, oblique triangles


class Surface(Geometry):
    """A closed triangle mesh. Overlapping shells form a union, and a shell with inward normals is a cavity."""

    def __init__(self, vertices: Floats, faces: Integers) -> None:
        self.vertices, self.faces = vertices, faces
        triangles = vertices[faces]
        self._triangles = np.ascontiguousarray(triangles[np.argsort(triangles[:, :, 0].min(axis=1))], float)
        self._min_x = self._triangles[:, :, 0].min(axis=1)
        self._running_max_x = np.maximum.accumulate(self._triangles[:, :, 0].max(axis=1))
        self._bounds = np.array([vertices.min(axis=0), vertices.max(axis=0)])
        self._flat_face_coordinates = [
            np.unique(coordinates[np.ptp(coordinates, axis=1) == 0, 0])[:1000]
            for coordinates in np.moveaxis(triangles, 2, 0)
        ]
        self._volume = compute_mass_properties(vertices, faces)[0]
        self._area = self._triangle_areas.sum()

    @property
    def _triangle_areas(self) -> Floats:
        return np.asarray(np.linalg.norm(np.cross(*np.diff(self._triangles, axis=1).swapaxes(0, 1)), axis=1) / 2)

    def get_dimension_count(self) -> int:
        return 3

    def get_bounds(self) -> Floats:
        return self._bounds

    def sample_points(self) -> Floats:
        """Return points that cover the surface: some vertices, the outermost ones, and points spread by area."""
        rng, areas = np.random.default_rng(0), self._triangle_areas
        triangles = self._triangles[rng.choice(len(areas), _SAMPLE_COUNT, p=areas / areas.sum())]
        spread_points = np.einsum("nc,nca->na", rng.dirichlet(np.ones(3), _SAMPLE_COUNT), triangles)
        outer_vertices = self.vertices[[*self.vertices.argmin(axis=0), *self.vertices.argmax(axis=0)]]
        return np.concatenate(
            [spread_points, outer_vertices, self.vertices[:: len(self.vertices) // _SAMPLE_COUNT + 1]]
        )

    def get_flat_face_coordinates(self, axis: int) -> Floats:
        return self._flat_face_coordinates[axis]

    def get_feature_sizes(self) -> Floats:
        # 6 V / A is a sphere's diameter. The further factor 2 is for flat bodies, which averaging resolves well.
        extents = super().get_feature_sizes()
        return np.asarray(np.minimum(extents, max(12 * self._volume / self._area, extents.min() / 4)))

    def rasterise_materials(self, index_grid: Integers, x: Floats, y: Floats, z: Floats, material_index: int) -> None:
        i, j, k = self.find_grid_slices(x, y, z)
        x, y, z = x[i] + _RAY_OFFSET_X_MM, y[j] + _RAY_OFFSET_Y_MM, np.array(z[k], float)
        if len(x) and len(y) and len(z):
            np.copyto(
                index_grid[i, j, k],
                material_index,
                where=_compute_grid_windings(self._select_triangles(x[0], x[-1]), x, y, z)[..., :-1] != 0,
            )

    def _select_triangles(self, min_x: float, max_x: float) -> Floats:
        """Return a contiguous range of the sorted triangles that includes all those between `min_x` and `max_x`."""
        return self._triangles[self._running_max_x.searchsorted(min_x) : self._min_x.searchsorted(max_x)]

    @cached_property
    def _triangle_bins(self) -> tuple[Floats, int, Integers, Integers]:
        """An index of the triangles by the bins of a square grid in x and y that their bounding boxes overlap.

        It holds the bins per mm along x and y, the bins along each axis, each bin's offset, and the triangle indices.
        """
        bin_count = 2 * int(len(self._triangles) ** 0.5) + 1
        projections = self._triangles[:, :, :2] - self._bounds[0, :2]
        boxes = np.stack([projections.min(axis=1), projections.max(axis=1)], axis=1)
        while True:
            bins_per_mm = bin_count / np.maximum(np.ptp(self._bounds[:, :2], axis=0), 1e-9)
            bin_ranges = np.minimum((boxes * bins_per_mm).astype(np.int64), bin_count - 1)
            entry_count = np.prod(bin_ranges[:, 1] - bin_ranges[:, 0] + 1, axis=1).sum()
            if entry_count <= _MAX_MEAN_BINS_PER_TRIANGLE * len(boxes):
                return bins_per_mm, bin_count, *_sort_into_bins(bin_ranges, bin_count)
            bin_count = bin_count // 2

    def sample_material_indices(self, points: Floats) -> Integers:
        points = np.ascontiguousarray(points, float)
        return np.asarray(_test_points(self._triangles, points, np.asarray(self._bounds, float), *self._triangle_bins))


def compute_mass_properties(vertices: Floats, faces: Integers) -> tuple[float, Floats]:
    """Return the enclosed volume and its centroid.

    Each triangle (a, b, c) forms a tetrahedron with the mean vertex, taken as the origin. Its signed volume is det(a,
    b, c) / 6, and its centroid is (a + b + c) / 4.
    """
    mean_vertex = vertices.mean(axis=0)
    triangles = vertices[faces] - mean_vertex
    signed_volumes = np.linalg.det(triangles) / 6
    return abs(float(signed_volumes.sum())), mean_vertex + signed_volumes @ triangles.sum(axis=1) / (
        4 * (signed_volumes.sum() or 1)
    )


@compile_inline
def _intersect_ray(triangles: Array, triangle_index: int, x: float, y: float) -> tuple[int, float]:
    """Return the sign of a triangle's orientation, and the z at which the ray through (x, y) crosses it.

    The sign is 0 if the ray misses. u, v and w are the unnormalised barycentric coordinates of (x, y) in the projection
    of the vertices a, b and c.
    """
    ax = triangles[triangle_index, 0, 0] - x
    ay = triangles[triangle_index, 0, 1] - y
    az = triangles[triangle_index, 0, 2]
    bx = triangles[triangle_index, 1, 0] - x
    by = triangles[triangle_index, 1, 1] - y
    bz = triangles[triangle_index, 1, 2]
    cx = triangles[triangle_index, 2, 0] - x
    cy = triangles[triangle_index, 2, 1] - y
    cz = triangles[triangle_index, 2, 2]
    # Two triangles compute bitwise equal magnitudes for their shared edge, so a ray crosses exactly one of them.
    u, v, w = bx * cy - by * cx, cx * ay - cy * ax, ax * by - ay * bx
    if min(u, v, w) > 0 or max(u, v, w) < 0:
        return 1 if u > 0 else -1, (u * az + v * bz + w * cz) / (u + v + w)
    return 0, 0.0


@compile_inline
def _find_index_range(triangles: Array, triangle_index: int, axis: int, coordinates: Array) -> tuple[int, int]:
    """Return the index range of the ascending `coordinates` that a triangle spans along `axis`."""
    a, b, c = triangles[triangle_index, 0, axis], triangles[triangle_index, 1, axis], triangles[triangle_index, 2, axis]
    return int(np.searchsorted(coordinates, min(a, b, c))), int(np.searchsorted(coordinates, max(a, b, c)))


@compile_kernel()
def _sort_into_bins(bin_ranges: Array, bin_count: int) -> tuple[Array, Array]:
    """Return each bin's offset and the triangle indices. `bin_ranges` is (triangle, first or last bin, axis)."""
    offsets = np.zeros(bin_count**2 + 2, np.int64)
    for ranges in bin_ranges:
        for i in range(ranges[0, 0], ranges[1, 0] + 1):
            for j in range(ranges[0, 1], ranges[1, 1] + 1):
                offsets[i * bin_count + j + 2] += 1
    for index in range(1, len(offsets)):
        offsets[index] += offsets[index - 1]
    triangle_indices = np.zeros(offsets[-1], np.int32)
    for triangle_index, ranges in enumerate(bin_ranges):
        for i in range(ranges[0, 0], ranges[1, 0] + 1):
            for j in range(ranges[0, 1], ranges[1, 1] + 1):
                triangle_indices[offsets[i * bin_count + j + 1]] = triangle_index
                offsets[i * bin_count + j + 1] += 1
    return offsets, triangle_indices


@compile_kernel()
def _test_points(
    triangles: Array,
    points: Array,
    bounds: Array,
    bins_per_mm: Array,
    bin_count: int,
    bin_offsets: Array,
    triangle_indices: Array,
) -> Array:
    """Return 1 for each of `points` whose winding number is not 0, and 0 for the others."""
    is_inside = np.zeros(len(points), np.int32)
    for index in range(len(points)):
        x, y, z = points[index, 0] + _RAY_OFFSET_X_MM, points[index, 1] + _RAY_OFFSET_Y_MM, points[index, 2]
        is_in_outline = bounds[0, 0] <= x <= bounds[1, 0] and bounds[0, 1] <= y <= bounds[1, 1]
        if is_in_outline and bounds[0, 2] <= z <= bounds[1, 2]:
            i = min(int((x - bounds[0, 0]) * bins_per_mm[0]), bin_count - 1)
            j = min(int((y - bounds[0, 1]) * bins_per_mm[1]), bin_count - 1)
            winding_number = 0
            for entry in range(bin_offsets[i * bin_count + j], bin_offsets[i * bin_count + j + 1]):
                sign, crossing_z = _intersect_ray(triangles, triangle_indices[entry], x, y)
                winding_number += sign * (crossing_z <= z)
            is_inside[index] = winding_number != 0
    return is_inside


@compile_kernel()
def _compute_grid_windings(triangles: Array, x: Array, y: Array, z: Array) -> Array:
    """Return the winding number of each grid point: the signed count of the triangles below it in z."""
    winding_numbers = np.zeros((len(x), len(y), len(z) + 1), np.int8)
    for triangle_index in range(len(triangles)):
        start_j, stop_j = _find_index_range(triangles, triangle_index, 1, y)
        for i in range(*_find_index_range(triangles, triangle_index, 0, x)):
            for j in range(start_j, stop_j):
                sign, crossing_z = _intersect_ray(triangles, triangle_index, x[i], y[j])
                if sign:
                    winding_numbers[i, j, np.searchsorted(z, crossing_z)] += sign
    for i, j in np.ndindex(len(x), len(y)):
        for k in range(1, len(z)):
            winding_numbers[i, j, k] += winding_numbers[i, j, k - 1]
    return winding_numbers
