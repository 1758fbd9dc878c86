"""Chebyshev interpolation of a field in a box. Its transpose compresses the currents in the box to a few dipoles."""

from dataclasses import dataclass
from math import factorial, prod

import numpy as np
from numpy.polynomial import chebyshev

from emsim.acceleration.equivalent_sources.dipoles import FieldSamples
from emsim.core.constants import Floats, Integers

MAX_NODE_COUNT = 64  # along one axis
_MIN_HALF_WIDTH_MM = 1e-6
_CLUSTER_TOLERANCE = 1e-3
_MAX_CLUSTER_NODE_COUNT, _MIN_CLUSTER_SIZE = 400, 64
_MIN_COMPRESSION = 2  # edges per node, under which a cluster is evaluated directly


def choose_node_counts(widths_mm: Floats, wavenumber: float, distance_mm: float, tolerance: float) -> tuple[int, ...]:
    """Return the node count p along each axis of a box, for sources at least `distance_mm` (d) from it.

    On a half-width a (mm), a wave of `wavenumber` k (rad/mm) has the interpolation error 2 (ka/2)^p / p!, and a
    singularity at the distance d has about ρ^-p, where ρ = d/a + √(1 + d²/a²) is the radius of its Bernstein ellipse.
    """

    def count_nodes(half_width_mm: float) -> int:
        ratio = np.exp(-np.arcsinh(distance_mm / half_width_mm))
        for count in range(1, MAX_NODE_COUNT):
            if max(2 * (wavenumber * half_width_mm / 2) ** count / factorial(count), ratio**count) <= tolerance:
                return count
        return MAX_NODE_COUNT

    return tuple(count_nodes(max(float(width_mm) / 2, _MIN_HALF_WIDTH_MM)) for width_mm in widths_mm)


def compute_box_distances(bounds_mm: Floats, points_mm: Floats) -> Floats:
    """Return the distance in mm from each point to the box `bounds_mm`, which is 0 inside it."""
    return np.asarray(np.linalg.norm(points_mm - np.clip(points_mm, *bounds_mm), axis=-1))


@dataclass(frozen=True, eq=False)
class ChebyshevBox:
    """A tensor product of Chebyshev nodes of the first kind."""

    bounds_mm: Floats
    node_counts: tuple[int, ...]

    def get_nodes_mm(self) -> Floats:
        unit_nodes = np.meshgrid(*map(chebyshev.chebpts1, self.node_counts), indexing="ij")
        half_widths_mm = np.ptp(self.bounds_mm, axis=0) / 2
        return np.asarray(self.bounds_mm.mean(axis=0) + np.stack(unit_nodes, axis=-1).reshape(-1, 3) * half_widths_mm)

    def compute_axis_weights(self, axis: int, coordinates_mm: Floats) -> Floats:
        """Return the Lagrange polynomials of the nodes along `axis`, as (coordinate, node)."""
        (low_mm, high_mm), count = self.bounds_mm[:, axis], self.node_counts[axis]
        unit_coordinates = (coordinates_mm - (low_mm + high_mm) / 2) / max((high_mm - low_mm) / 2, _MIN_HALF_WIDTH_MM)
        node_values = chebyshev.chebvander(chebyshev.chebpts1(count), count - 1)
        return np.asarray(chebyshev.chebvander(unit_coordinates, count - 1) @ np.linalg.inv(node_values))


class ClusterInterpolator:
    """Interpolates the field on many mesh edges from fewer `samples`, in clusters that are far from all sources."""

    def __init__(
        self,
        points_mm: Floats,
        components: Integers,
        sources_mm: Floats,
        wavenumber: float,
        regions: Integers | int = 0,
    ) -> None:
        """`wavenumber` is the largest |k| in rad/mm, and `sources_mm` are points that cover the sources.

        The field is smooth only among the edges that have the same value of `regions`.
        """
        self._edge_count = len(points_mm)
        self._clusters: list[tuple[Integers, slice, list[Floats]]] = []
        direct_groups, sample_points, sample_components, sample_count = [np.empty(0, int)], [], [], 0
        labels = components + 3 * regions
        pending_groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        while pending_groups:
            indices = pending_groups.pop()
            points = points_mm[indices]
            bounds_mm = np.array([points.min(axis=0), points.max(axis=0)])
            widths_mm, distance_mm = (
                np.ptp(bounds_mm, axis=0),
                float(compute_box_distances(bounds_mm, sources_mm).min()),
            )
            box = ChebyshevBox(bounds_mm, choose_node_counts(widths_mm, wavenumber, distance_mm, _CLUSTER_TOLERANCE))
            if (node_count := prod(box.node_counts)) <= min(len(indices) / _MIN_COMPRESSION, _MAX_CLUSTER_NODE_COUNT):
                weights = [box.compute_axis_weights(axis, points[:, axis]).astype(np.float32) for axis in range(3)]
                self._clusters.append((indices, slice(sample_count, sample_count + node_count), weights))
                sample_points.append(box.get_nodes_mm())
                sample_components.append(np.full(node_count, components[indices[0]]))
                sample_count += node_count
            elif len(indices) < 2 * _MIN_CLUSTER_SIZE:
                direct_groups.append(indices)
            else:
                is_lower = points[:, widths_mm.argmax()] < bounds_mm[:, widths_mm.argmax()].mean()
                pending_groups += [indices[is_lower], indices[~is_lower]]
        self._direct_indices, self._direct_rows = np.concatenate(direct_groups), slice(sample_count, None)
        self.samples = FieldSamples(
            np.concatenate([*sample_points, points_mm[self._direct_indices]]),
            np.eye(3)[np.concatenate([*sample_components, components[self._direct_indices]])],
        )

    def interpolate_values(self, sample_values: Floats) -> Floats:
        """Return (edge, column) from `sample_values` (sample, column)."""
        edge_values = np.empty((self._edge_count, sample_values.shape[1]), np.float32)
        edge_values[self._direct_indices] = sample_values[self._direct_rows]
        for indices, rows, weights in self._clusters:
            edge_values[indices] = _expand_weights(weights) @ sample_values[rows]
        return edge_values

    def anterpolate_values(self, edge_values: Floats) -> Floats:
        """Apply the transpose of `interpolate_values`."""
        sample_values = np.empty((len(self.samples), edge_values.shape[1]), np.float32)
        sample_values[self._direct_rows] = edge_values[self._direct_indices]
        for indices, rows, weights in self._clusters:
            sample_values[rows] = _expand_weights(weights).T @ edge_values[indices]
        return sample_values


def _expand_weights(axis_weights: list[Floats]) -> Floats:
    x, y, z = axis_weights
    return np.asarray(((x[:, :, None] * y[:, None]).reshape(len(x), -1, 1) * z[:, None]).reshape(len(x), -1))
