"""Solutions of Pennes's equation, ρc ∂T/∂t = ∇·(k ∇T) - B T + q, with -k ∂T/∂n = h T on the surface.

T is the rise in K, k is in W/(m K), B in W/(m³ K), ρc in J/(m³ K), q in W/m³ and h in W/(m² K). A steady solution with
B + ρc s in place of B, divided by s, is the Laplace transform of the response to a source that starts at t = 0.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from emsim.core.constants import Array, Floats

_CONTOUR_POINT_COUNT = 24


class HeatedShell(NamedTuple):
    """A spherical layer with a uniform source."""

    outer_radius_m: float
    conductivity_w_mk: float
    perfusion_w_m3k: complex
    source_w_m3: float


def compute_half_space_rise(
    depths_m: ArrayLike, decay_m: float, conductivity_w_mk: float, perfusion_w_m3k: complex, heat_transfer_w_m2k: float
) -> Array:
    """Return the steady rise at the depths z for the source exp(-z/d) / d, which is 1 W/m² in all, with d = `decay_m`.

    With L = √(k/B), it is [exp(-z/d) - exp(-z/L) (h + k/d) / (h + k/L)] / (B d - k/d).
    """
    depths_m, length_m = np.asarray(depths_m), np.sqrt(conductivity_w_mk / perfusion_w_m3k)
    ratio = (heat_transfer_w_m2k + conductivity_w_mk / decay_m) / (heat_transfer_w_m2k + conductivity_w_mk / length_m)
    profile = np.exp(-depths_m / decay_m) - ratio * np.exp(-depths_m / length_m)
    return np.asarray(profile / (perfusion_w_m3k * decay_m - conductivity_w_mk / decay_m))


def compute_sphere_rise(radii_m: ArrayLike, shells: Sequence[HeatedShell], heat_transfer_w_m2k: float) -> Array:
    """Return the steady rise at `radii_m` > 0 in concentric `shells`, which start with the innermost.

    In each shell T = q/B + [a exp((r - R)/L) + b exp((R' - r)/L)] / r, where L = √(k/B), and R' and R are its inner and
    outer radii. T and k ∂T/∂r are continuous, and T is finite at the centre. The outer shell's form continues outside.
    """
    boundaries_m = np.array([0, *(shell.outer_radius_m for shell in shells)])
    _, conductivities, perfusions, sources = np.array(shells).T
    lengths_m, plateaus_k = np.sqrt(conductivities / perfusions), sources / perfusions

    def compute_terms(index: Array, radius_m: Array) -> Array:
        distances_m = np.array([radius_m - boundaries_m[index + 1], boundaries_m[index] - radius_m])
        return np.asarray(np.exp(distances_m / lengths_m[index]))

    def compute_state(index: int, radius_m: Array) -> Array:
        """Return T and k ∂T/∂r (rows) for a = 1 and b = 1 (columns)."""
        values = compute_terms(np.array(index), radius_m) / radius_m
        return np.array(
            [values, conductivities[index] * values * (np.array([1, -1]) / lengths_m[index] - 1 / radius_m)]
        )

    size = 2 * len(shells)
    matrix, right_side = np.zeros((size, size), lengths_m.dtype), np.zeros(size, lengths_m.dtype)
    matrix[0, :2] = compute_terms(np.array(0), np.array(0))
    for index, radius_m in enumerate(boundaries_m[1:-1]):
        matrix[2 * index + 1 : 2 * index + 3, 2 * index : 2 * index + 4] = np.hstack(
            [compute_state(index, radius_m), -compute_state(index + 1, radius_m)]
        )
        right_side[2 * index + 1] = plateaus_k[index + 1] - plateaus_k[index]
    matrix[-1, -2:] = np.array([heat_transfer_w_m2k, 1]) @ compute_state(len(shells) - 1, boundaries_m[-1])
    right_side[-1] = -heat_transfer_w_m2k * plateaus_k[-1]
    coefficients, radii_m = np.linalg.solve(matrix, right_side).reshape(-1, 2).T, np.asarray(radii_m)
    indices = boundaries_m[1:-1].searchsorted(radii_m)
    return np.asarray(
        plateaus_k[indices] + np.sum(coefficients[:, indices] * compute_terms(indices, radii_m), axis=0) / radii_m
    )


def compute_step_response(compute_steady_rise: Callable[[complex], Array], time_s: float) -> Floats:
    """Return the rise at `time_s` after the source starts, given the steady rise as a function of s in 1/s.

    The Laplace transform is inverted on the fixed Talbot contour (Abate and Valkó, Int. J. Numer. Meth. Eng. 60:979).
    """
    angles = np.pi * np.arange(1, _CONTOUR_POINT_COUNT) / _CONTOUR_POINT_COUNT
    radius_hz, cotangents = 0.4 * _CONTOUR_POINT_COUNT / time_s, 1 / np.tan(angles)
    points_hz = radius_hz * np.append(1, angles * (cotangents + 1j))
    slopes = np.append(0.5, 1 + 1j * (angles + (angles * cotangents - 1) * cotangents))
    weights = radius_hz / _CONTOUR_POINT_COUNT * slopes * np.exp(points_hz * time_s) / points_hz
    return np.asarray(np.tensordot(weights, [compute_steady_rise(point_hz) for point_hz in points_hz], 1).real)
