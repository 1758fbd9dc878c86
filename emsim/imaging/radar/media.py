"""The paths from antennas to image points, through one medium or through a round body in a second medium."""

import math
from dataclasses import dataclass, field

import numpy as np

from emsim.core.compilation import compile_inline, compile_kernel
from emsim.core.constants import Floats
from emsim.imaging.radar.channels import AntennaArray

_ENTRY_POINT_COUNT = 9
_MAX_LOSS_NP = 80  # beyond it, an amplitude underflows single precision
_ANTENNA_SIZE_M = 0.01
"""It is added to the distance in the spreading factor, which would otherwise be infinite at an antenna."""


@dataclass(frozen=True, eq=False)
class Medium:
    """A background, and optionally a round body. An optical path is a length times a refractive index."""

    background_index: float
    attenuation_per_m: float = 0
    """Of the field in the background, in Np/m."""
    body_index: float = 1
    body_radius_m: float = 0
    body_centre_m: Floats = field(default_factory=lambda: np.zeros(3))
    antenna_path_m: float = 0
    """The optical path within the two antennas of a channel."""

    @property
    def tissue_index(self) -> float:
        return self.body_index if self.body_radius_m else self.background_index

    def compute_max_path_m(self, max_distance_m: float) -> float:
        """Return an upper bound of a channel's optical path through a point within `max_distance_m` of each antenna."""
        excess_m = 2 * self.body_radius_m * max(self.body_index - self.background_index, 0)
        return 2 * (self.background_index * (max_distance_m + 2 * self.body_radius_m) + excess_m) + self.antenna_path_m

    def trace_rays(self, array: AntennaArray, points_m: Floats) -> tuple[Floats, Floats]:
        """Return the optical path in m as (point, antenna), and each antenna's field as (point, antenna, component).

        The field is exp(-α d_background) / d^((D - 1) / 2), for the distance d in D dimensions. If the polarisation is
        known, that is multiplied by its part normal to the ray, as for a short dipole.
        """
        paths_m, distances_m, background_lengths_m = _trace_rays(
            points_m - self.body_centre_m,
            array.positions_m - self.body_centre_m,
            float(self.body_radius_m),
            float(self.background_index),
            float(self.body_index),
        )
        amplitudes = np.reciprocal(distances_m + np.float32(_ANTENNA_SIZE_M))
        amplitudes = np.sqrt(amplitudes) if array.dimension_count == 2 else amplitudes
        if self.attenuation_per_m:
            amplitudes *= np.exp(-np.minimum(np.float32(self.attenuation_per_m) * background_lengths_m, _MAX_LOSS_NP))
        if array.polarisations is None:
            return paths_m, amplitudes[..., None]
        rays = (points_m[:, None].astype(np.float32) - array.positions_m.astype(np.float32)) / distances_m[..., None]
        axes = array.polarisations.astype(np.float32)
        return paths_m, amplitudes[..., None] * (axes - np.einsum("pai,ai->pa", rays, axes)[..., None] * rays)


@compile_inline
def _find_fastest_path(
    antenna_radius_m: float,
    point_radius_m: float,
    cosine: float,
    radius_m: float,
    outer_index: float,
    inner_index: float,
) -> tuple[float, float]:
    """Return the shortest optical path to a point inside the body (Fermat's principle), and its length outside.

    The antenna, the centre and the point span a plane, and `cosine` is that of their angle at the centre. The ray
    enters on the arc between their two directions, where the antenna sees it. A parabola interpolates the minimum.
    """
    sine = math.sqrt(max(1 - cosine * cosine, 0.0))
    step_rad = math.acos(min(max(cosine, radius_m / antenna_radius_m), 1.0)) / (_ENTRY_POINT_COUNT - 1)
    step_cosine, step_sine = math.cos(step_rad), math.sin(step_rad)
    x_m, y_m = radius_m, 0.0
    best_m, outer_length_m, first_m, second_m = 1e9, 0.0, 0.0, 0.0
    for index in range(_ENTRY_POINT_COUNT):
        outer_m = math.sqrt((x_m - antenna_radius_m) ** 2 + y_m**2)
        inner_m = math.sqrt((x_m - point_radius_m * cosine) ** 2 + (y_m - point_radius_m * sine) ** 2)
        path_m = outer_index * outer_m + inner_index * inner_m
        if path_m < best_m:
            best_m, outer_length_m = path_m, outer_m
        # The parabola through the last three paths has its vertex between them if |slope| < 2 curvature.
        slope_m, curvature_m = path_m - first_m, first_m - 2 * second_m + path_m
        if index >= 2 and abs(slope_m) < 2 * curvature_m:
            best_m = min(best_m, second_m - slope_m**2 / (8 * curvature_m))
        first_m, second_m = second_m, path_m
        x_m, y_m = x_m * step_cosine - y_m * step_sine, x_m * step_sine + y_m * step_cosine
    return best_m, outer_length_m


@compile_kernel(fastmath=True)
def _trace_rays(
    points_m: Floats, antennas_m: Floats, radius_m: float, outer_index: float, inner_index: float
) -> tuple[Floats, Floats, Floats]:
    """Return the optical paths, the distances and the lengths outside the body, which is centred on the origin.

    The ray is straight unless it leads from outside the body to a point inside.
    """
    shape = len(points_m), len(antennas_m)
    paths_m, distances_m = np.empty(shape, np.float32), np.empty(shape, np.float32)
    outer_lengths_m = np.empty(shape, np.float32)
    for p in range(shape[0]):
        x, y, z = points_m[p, 0], points_m[p, 1], points_m[p, 2]
        point_squared = x * x + y * y + z * z
        for a in range(shape[1]):
            u, v, w = antennas_m[a, 0], antennas_m[a, 1], antennas_m[a, 2]
            antenna_squared, product = u * u + v * v + w * w, x * u + y * v + z * w
            distance_m = math.sqrt(max(point_squared + antenna_squared - 2 * product, 1e-12))
            outer_length_m, path_m = distance_m, outer_index * distance_m
            if point_squared < radius_m**2 < antenna_squared:
                antenna_radius_m, point_radius_m = math.sqrt(antenna_squared), math.sqrt(point_squared)
                cosine = product / (antenna_radius_m * point_radius_m + 1e-30)
                path_m, outer_length_m = _find_fastest_path(
                    antenna_radius_m, point_radius_m, cosine, radius_m, outer_index, inner_index
                )
            elif radius_m > 0:
                midpoint_m = (antenna_squared - product) / distance_m  # of the chord, along the ray from the antenna
                half_chord_m = math.sqrt(max(radius_m**2 - antenna_squared + midpoint_m**2, 0.0))
                chord_m = max(min(midpoint_m + half_chord_m, distance_m) - max(midpoint_m - half_chord_m, 0.0), 0.0)
                outer_length_m, path_m = distance_m - chord_m, path_m + (inner_index - outer_index) * chord_m
            paths_m[p, a], distances_m[p, a], outer_lengths_m[p, a] = path_m, distance_m, outer_length_m
    return paths_m, distances_m, outer_lengths_m
