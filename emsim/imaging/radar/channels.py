"""The channels of a scan, and the symmetry of its antenna array. Nothing here assumes a coordinate frame."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from emsim.core.constants import Array, Complexes, Floats, Integers, Mask

POSITION_TOLERANCE_M = 2e-3
"""MERIT's files round each coordinate to 1 mm."""
_ANGLE_TOLERANCE_RAD = np.radians(1.5)
_MIN_GROUP_SIZE = 3
_CHANNELS_PER_BIN, _MAX_BIN_COUNT = 12, 8


@dataclass(frozen=True, eq=False)
class AntennaArray:
    """The distinct antenna positions of all views, in three coordinates. A 2D array has z = 0."""

    positions_m: Floats
    is_receiver: Mask
    dimension_count: int
    port_axes: Floats
    """The direction of each port, or zeros."""

    @cached_property
    def is_planar(self) -> bool:
        offsets_m = self.positions_m - self.positions_m.mean(axis=0)
        return bool(np.abs(offsets_m @ np.linalg.eigh(offsets_m.T @ offsets_m)[1][:, 0]).max() < POSITION_TOLERANCE_M)

    @cached_property
    def fitted_centre_m(self) -> Floats | None:
        """The centre of the sphere or circle through the antennas, or None if they do not surround a point.

        |p|² = 2 p·c + R² - |c|² is linear in the centre c, with one radius R for the receivers and one for the others.
        """
        mean_m = self.positions_m.mean(axis=0)
        offsets_m = self.positions_m - mean_m
        extent_m = np.linalg.norm(offsets_m, axis=1).max()
        if len(offsets_m) < 3 or extent_m < POSITION_TOLERANCE_M:
            return None
        left, singular_values, directions = np.linalg.svd(offsets_m / extent_m, full_matrices=False)
        rank = 2 if self.is_planar else 3
        if np.abs(left[:, 1] * singular_values[1]).max() * extent_m < POSITION_TOLERANCE_M:  # a straight line
            return None
        coordinates = left[:, :rank] * singular_values[:rank]
        matrix = np.column_stack([2 * coordinates, self.is_receiver, ~self.is_receiver])
        centre = np.linalg.lstsq(matrix, np.sum(coordinates**2, axis=1))[0][:rank]
        radii = np.linalg.norm(coordinates - centre, axis=1)[self.is_receiver]
        is_surrounding = np.linalg.norm(centre) < 3 and radii.min() > 0.4 * radii.max()
        return mean_m + extent_m * centre @ directions[:rank] if is_surrounding else None

    @property
    def centre_m(self) -> Floats:
        return np.zeros(3) if self.fitted_centre_m is None else self.fitted_centre_m

    @cached_property
    def radii_m(self) -> Floats:
        """The distance of each antenna from the centre."""
        return np.maximum(np.linalg.norm(self.positions_m - self.centre_m, axis=1), 1e-9)

    @cached_property
    def directions(self) -> Floats:
        """The unit vector from the centre to each antenna."""
        return (self.positions_m - self.centre_m) / self.radii_m[:, None]

    @cached_property
    def polarisations(self) -> Floats | None:
        """The ports' axes, or None if one points along its line of sight, as the feed of a patch does."""
        is_transverse = np.linalg.norm(np.cross(self.port_axes, self.directions), axis=1) > 0.5
        return self.port_axes if is_transverse.all() else None

    def compute_polarisation_signs(self, pairs: Integers) -> Floats:
        """Return the sign of e_p·e_q, by which a central scatterer's echo is multiplied, for each pair (p, q).

        e is the part of an antenna's polarisation that is normal to its line of sight.
        """
        if (axes := self.polarisations) is None:
            return np.ones(len(pairs))
        fields = np.cross(self.directions, np.cross(axes, self.directions))
        return np.where(np.sum(fields[pairs[:, 0]] * fields[pairs[:, 1]], axis=1) < -1e-3, -1.0, 1.0)

    @cached_property
    def axis(self) -> Floats:
        """The unit vector of the symmetry axis, about which the antennas are numbered anticlockwise.

        A rotationally symmetric array has two equal second moments, and its axis belongs to the third.
        """
        offsets_m = self.positions_m - self.positions_m.mean(axis=0)
        moments, vectors = np.linalg.eigh(offsets_m.T @ offsets_m)
        axis = vectors[:, 0 if self.is_planar or moments[1] - moments[0] > moments[2] - moments[1] else 2]
        if moments[0] > 0.9 * moments[2] or self.fitted_centre_m is None:
            axis = np.array([0.0, 0.0, 1.0])
        winding = np.cross(self.directions[:-1], self.directions[1:]).sum(axis=0) @ axis
        return np.asarray(axis if winding >= 0 else -axis)

    @cached_property
    def heights_m(self) -> Floats:
        """The coordinate of each antenna along the axis, from the centre."""
        return (self.positions_m - self.centre_m) @ self.axis

    @cached_property
    def lateral_offsets_m(self) -> Floats:
        """The vector from the axis to each antenna."""
        return self.positions_m - self.centre_m - np.outer(self.heights_m, self.axis)

    def rotate_points(self, points_m: Floats, angle_rad: float) -> Floats:
        rotation = Rotation.from_rotvec(angle_rad * self.axis)
        return np.asarray(rotation.apply(points_m - self.centre_m) + self.centre_m)


@dataclass(frozen=True, eq=False)
class Channels:
    """The measured antenna pairs of a scan, sorted by group. Reciprocal and repeated measurements are one channel."""

    array: AntennaArray
    pairs: Integers
    """The two antenna indices of each channel."""
    groups: Integers
    is_symmetric: bool
    """True if a rotation about the axis maps a group's channels onto each other. Otherwise a group is a range of
    bistatic angles."""
    averaging_matrix: csr_array
    """It maps the flattened (view, receiver, transmitter) elements of S to channels, with their polarisation signs."""

    @classmethod
    def from_geometry(
        cls, receivers_m: Floats, transmitters_m: Floats, is_measured: Mask, port_axes: Floats | None = None
    ) -> Self:
        """Positions and `port_axes` are (view, antenna, axis), and `is_measured` is (view, receiver, transmitter)."""
        view_count, receiver_count, dimension_count = receivers_m.shape
        positions_m = np.concatenate([receivers_m, transmitters_m], axis=1).reshape(-1, dimension_count)
        positions_m = np.pad(positions_m, ((0, 0), (0, 3 - dimension_count)))
        axes = np.zeros_like(positions_m) if port_axes is None else np.tile(port_axes, (1, 2, 1)).reshape(-1, 3)
        first_indices, indices = _list_distinct_rows(np.hstack([positions_m * 1e5, axes * 1e2]).round() + 0.0)
        indices = indices.reshape(view_count, -1)
        views, receivers, transmitters = np.nonzero(is_measured)
        element_pairs = np.column_stack([indices[views, receivers], indices[views, receiver_count + transmitters]])
        is_receiver = np.isin(np.arange(len(first_indices)), indices[:, :receiver_count])
        array = AntennaArray(positions_m[first_indices], is_receiver, dimension_count, axes[first_indices])
        pairs, channel_indices, counts = np.unique(
            np.sort(element_pairs), axis=0, return_inverse=True, return_counts=True
        )
        weights = array.compute_polarisation_signs(pairs) / counts
        entries = weights[channel_indices], (channel_indices, np.flatnonzero(is_measured))
        symmetric_groups = _group_by_symmetry(array, pairs)
        groups = _group_by_angle(array, pairs) if symmetric_groups is None else symmetric_groups
        matrix = csr_array(entries, (len(pairs), is_measured.size))
        channels = cls(array, pairs, groups, symmetric_groups is not None, matrix)
        return channels.select_channels(np.argsort(groups, kind="stable"))

    def __len__(self) -> int:
        return len(self.pairs)

    def select_channels(self, indices: Integers) -> Self:
        matrix = self.averaging_matrix[indices]
        return replace(self, pairs=self.pairs[indices], groups=self.groups[indices], averaging_matrix=matrix)

    def gather_spectra(self, s: Complexes) -> Complexes:
        """Convert S (view, frequency, receiver, transmitter) to spectra (channel, frequency)."""
        return np.asarray(self.averaging_matrix @ np.moveaxis(s, 1, -1).reshape(-1, s.shape[1]))

    @cached_property
    def group_offsets(self) -> Integers:
        """The index of each group's first channel, followed by the channel count."""
        return np.concatenate([[0], np.flatnonzero(np.diff(self.groups)) + 1, [len(self)]])

    @cached_property
    def separations_m(self) -> Floats:
        first_m, second_m = self.array.positions_m[self.pairs.T]
        return np.asarray(np.linalg.norm(first_m - second_m, axis=1))

    @property
    def bistatic_angles_rad(self) -> Floats:
        """The angle that each pair subtends at the centre."""
        return _compute_angles_rad(*self.array.directions[self.pairs.T])

    def find_rotated_channels(self) -> tuple[float, Integers] | None:
        """Return the smallest rotation that maps the channels onto channels, and the index of each one's image."""
        array, tree = self.array, KDTree(self.array.positions_m)
        index_by_pair = {tuple(pair): index for index, pair in enumerate(self.pairs.tolist())}
        antenna_count = len(array.positions_m)
        for order in range(antenna_count, 1, -1):
            rotated_m = array.rotate_points(array.positions_m, 2 * np.pi / order)
            distances_m, antennas = tree.query(rotated_m)
            if distances_m.max() < POSITION_TOLERANCE_M and np.any(antennas != np.arange(antenna_count)):
                indices = [index_by_pair.get(tuple(pair), -1) for pair in np.sort(antennas[self.pairs]).tolist()]
                if min(indices) >= 0:
                    return 2 * np.pi / order, np.array(indices)
        return None


def _list_distinct_rows(keys: Array) -> tuple[Integers, Integers]:
    """Return the index of each distinct row in order of first appearance, and each row's index into those."""
    _, first_indices, inverse = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return np.sort(first_indices), np.argsort(np.argsort(first_indices))[inverse]


def _compute_angles_rad(first: Floats, second: Floats) -> Floats:
    return np.asarray(np.arctan2(np.linalg.norm(np.cross(first, second), axis=1), np.sum(first * second, axis=1)))


def _cluster_values(values: Floats, tolerance: float) -> Integers | None:
    """Return an index that is equal for values within `tolerance`, or None if they vary continuously."""
    order = np.argsort(values)
    sorted_indices = np.concatenate([[0], np.cumsum(np.diff(values[order]) > tolerance)])
    first_values = values[order][np.searchsorted(sorted_indices, sorted_indices)]
    return sorted_indices[np.argsort(order)] if np.max(values[order] - first_values) <= 2 * tolerance else None


def _group_by_symmetry(array: AntennaArray, pairs: Integers) -> Integers | None:
    """Group the channels that have the same two rings and the same difference in azimuth."""
    levels = _cluster_values(array.heights_m, POSITION_TOLERANCE_M)
    radii = _cluster_values(array.radii_m, POSITION_TOLERANCE_M)
    angles_rad = _compute_angles_rad(*array.lateral_offsets_m[pairs.T])
    angles = _cluster_values(angles_rad, _ANGLE_TOLERANCE_RAD)
    if angles is None:  # closely spaced positions, which are then given exactly
        angles = _cluster_values(angles_rad, _ANGLE_TOLERANCE_RAD / 100)
    if levels is None or radii is None or angles is None or array.fitted_centre_m is None:
        return None
    rings = levels * len(radii) + radii
    keys = np.column_stack([np.sort(rings[pairs]), angles])
    _, groups, sizes = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    return groups if np.mean(sizes[groups] >= _MIN_GROUP_SIZE) >= 0.75 else None


def _group_by_angle(array: AntennaArray, pairs: Integers) -> Integers:
    angles_rad = _compute_angles_rad(*array.directions[pairs.T]).round(6)
    bin_count = np.clip(len(pairs) // _CHANNELS_PER_BIN, 1, _MAX_BIN_COUNT)
    return np.searchsorted(np.quantile(angles_rad, np.arange(1, bin_count) / bin_count), angles_rad)
