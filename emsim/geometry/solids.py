"""Solids that are defined by formulas, for parametric phantoms and lesions."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from emsim.core.constants import Floats, Mask
from emsim.geometry.base import Solid, estimate_box_distance, pad_to_3d


@dataclass(frozen=True, eq=False)
class ImplicitSolid(Solid):
    """The part of `bounds_mm` where `level_set` is non-negative. Its gradient's magnitude must not exceed 1."""

    level_set: Callable[[Floats, Floats, Floats], Floats]
    bounds_mm: Floats

    def get_dimension_count(self) -> int:
        return 3

    def get_bounds(self) -> Floats:
        return self.bounds_mm

    def estimate_signed_distance(self, x: Floats, y: Floats, z: Floats) -> Floats:
        return np.minimum(self.level_set(x, y, z), estimate_box_distance(self.bounds_mm, x, y, z))


@cache
def compute_uniform_directions(dimension_count: int, count: int) -> Floats:
    """Return unit vectors, (count, 3), evenly spaced on the circle (2D) or on the sphere (3D, Fibonacci spiral)."""
    offset_indices = np.arange(count) + 0.5
    z = 1 - 2 * offset_indices / count if dimension_count == 3 else np.zeros(count)
    azimuth_rad = offset_indices * (np.pi * (3 - 5**0.5) if dimension_count == 3 else 2 * np.pi / count)
    return np.column_stack([np.sqrt(1 - z**2) * np.cos(azimuth_rad), np.sqrt(1 - z**2) * np.sin(azimuth_rad), z])


class SpiculatedEllipsoid(Solid):
    """An ellipsoid or ellipse with lobes and conical spikes, whose centroid is at `center_mm`.

    Before the linear map `transform` (in mm), its radius in the unit direction d is

        r(d) = max(1 + Σ_j A_j sin(k_j · d + φ_j), max_i 1 + L_i (1 - |d - s_i| / _SPIKE_HALF_WIDTH)),

    where s_i are the unit vectors `spike_directions`, and L_i the dimensionless `spike_lengths`. Row j of `lobes` is
    (k_j, φ_j, A_j), with the phase in radians.
    """

    _SPIKE_HALF_WIDTH = 0.4  # as a chord of the unit sphere

    def __init__(
        self,
        center_mm: tuple[float, ...],
        transform: Floats,
        spike_directions: Floats,
        spike_lengths: Floats,
        lobes: Floats,
    ) -> None:
        self._lobes = lobes
        self._dimension_count = len(center_mm)
        self._spike_directions = spike_directions
        self._spike_lengths = spike_lengths
        self._inverse_transform = np.linalg.inv(transform)
        dimension_count = self._dimension_count
        ray_directions = compute_uniform_directions(dimension_count, 720 if dimension_count == 2 else 8000)
        radii = self._compute_radius(*ray_directions.T)
        self.diameter_mm = float(
            2
            * (abs(np.linalg.det(transform[:dimension_count, :dimension_count])) * np.mean(radii**dimension_count))
            ** (1 / dimension_count)
        )
        """The diameter of the sphere or circle with the same volume or area."""
        centroid = (
            dimension_count
            / (dimension_count + 1)
            * radii ** (dimension_count + 1)
            @ ray_directions
            / np.sum(radii**dimension_count)
        )
        self._origin = pad_to_3d(center_mm) - transform @ centroid
        surface_points = (
            np.concatenate([1.002 * radii[:, None] * ray_directions, (1 + spike_lengths[:, None]) * spike_directions])
            @ transform.T
        )
        self._bounds = self._origin + np.array([surface_points.min(axis=0), surface_points.max(axis=0)])
        self._tip_offsets = surface_points[len(radii) :]
        self._min_diameter_mm = 2 * float(np.linalg.svd(transform[:dimension_count, :dimension_count])[1].min())

    def _compute_radius(self, x: Floats, y: Floats, z: Floats) -> Floats:
        radius = np.ones(np.broadcast_shapes(x.shape, y.shape, z.shape))
        for k_x, k_y, k_z, phase_rad, amplitude in self._lobes:
            radius += amplitude * np.sin(k_x * x + k_y * y + k_z * z + phase_rad)
        for (spike_x, spike_y, spike_z), spike_length in zip(self._spike_directions, self._spike_lengths, strict=True):
            chord_length = np.sqrt(np.maximum(2 - 2 * (spike_x * x + spike_y * y + spike_z * z), 0))
            np.maximum(radius, 1 + spike_length * (1 - chord_length / self._SPIKE_HALF_WIDTH), out=radius)
        return radius

    def get_spike_tips(self) -> Floats:
        """Return the position of each spike's tip, (n, 3), in mm."""
        return np.asarray(self._origin + self._tip_offsets)

    def translate(self, offset_mm: Floats) -> Self:
        """Return a copy that is moved by `offset_mm`."""
        moved = copy(self)
        moved._origin, moved._bounds = self._origin + offset_mm, self._bounds + offset_mm
        return moved

    def get_dimension_count(self) -> int:
        return self._dimension_count

    def get_bounds(self) -> Floats:
        return np.asarray(self._bounds)

    def get_feature_sizes(self) -> Floats:
        return pad_to_3d([self._min_diameter_mm] * self._dimension_count)

    def contains_points(self, x: Floats, y: Floats, z: Floats) -> Mask:
        dx, dy, dz = x - self._origin[0], y - self._origin[1], z - self._origin[2]
        u, v, w = (
            weight_x * dx + weight_y * dy + weight_z * dz for weight_x, weight_y, weight_z in self._inverse_transform
        )
        distance = np.sqrt(u**2 + v**2 + w**2) + 1e-12
        return np.asarray(distance <= self._compute_radius(u / distance, v / distance, w / distance))
