"""The Mie series of a layered sphere at the origin. Layers are listed from the centre, and the background is last."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from emsim.core.constants import Complexes, Floats
from emsim.verification.exact.free_space import (
    MU0,
    CurrentElement,
    average_over_elements,
    compute_medium_z21,
    compute_wavenumber,
)

# Beyond n = |k|·a, the terms for points at the radii r1 and r2 fall as (a² / (r1·r2))ⁿ, where a is the outer radius.
_ORDERS = np.arange(1, 121)


class _RiccatiBessel(NamedTuple):
    """ψ_n(x) = x·j_n(x) and ξ_n(x) = x·h_n⁽²⁾(x) for each order, in forms that cannot overflow."""

    log_regular: Complexes
    """ln ψ_n."""
    log_outgoing: Complexes
    """ln ξ_n."""
    regular_slope: Complexes
    """ψ_n' / ψ_n."""
    outgoing_slope: Complexes
    """ξ_n' / ξ_n."""


@lru_cache(maxsize=64)
def _compute_riccati_bessel(x: complex) -> _RiccatiBessel:
    """Apply f_(n-1) + f_(n+1) = (2n + 1)·f_n / x to the ratios f_n / f_(n-1), in the stable direction for each.

    That is downwards for ψ and upwards for ξ. The derivative is f_n' = f_(n-1) - n·f_n / x.
    """
    regular_ratios, outgoing_ratios = [0j], [1 / x + 1j]
    for n in range(2 * (len(_ORDERS) + int(abs(x))), 0, -1):
        regular_ratios.append(1 / ((2 * n + 1) / x - regular_ratios[-1]))
    for n in range(1, len(_ORDERS)):
        outgoing_ratios.append((2 * n + 1) / x - 1 / outgoing_ratios[-1])
    regular, outgoing = np.array(regular_ratios[::-1][: len(_ORDERS)]), np.array(outgoing_ratios)
    return _RiccatiBessel(
        np.log(np.sin(x)) + np.cumsum(np.log(regular)),
        0.5j * np.pi - 1j * x + np.cumsum(np.log(outgoing)),
        1 / regular - _ORDERS / x,
        1 / outgoing - _ORDERS / x,
    )


def _compute_surface_reflections(radii_m: Sequence[float], k: Complexes) -> Complexes:
    """Return R_n·ξ_n / ψ_n on the outer surface, with the axes (TM or TE, order).

    In each layer the radial function is f = ψ_n + R_n·ξ_n. At an interface, w·f'/f is continuous, where w is 1/k for
    TM waves and k for TE waves.
    """
    reflections, previous = np.zeros((2, len(_ORDERS)), complex), None
    for layer, radius_m in enumerate(radii_m):
        inner, outer = (_compute_riccati_bessel(complex(value * radius_m)) for value in k[layer : layer + 2])
        if previous:
            reflections *= np.exp(inner.log_outgoing - previous.log_outgoing + previous.log_regular - inner.log_regular)
        weight_ratios = (k[layer] / k[layer + 1]) ** np.array([[-1], [1]])
        slope = weight_ratios * (inner.regular_slope + reflections * inner.outgoing_slope) / (1 + reflections)
        reflections, previous = (slope - outer.regular_slope) / (outer.outgoing_slope - slope), outer
    return reflections


def compute_sphere_reflections(
    radii_m: Sequence[float], permittivities: Sequence[complex], frequency_hz: float
) -> Complexes:
    """Return the Mie coefficients R_n of the radial functions ψ_n + R_n·ξ_n, with the axes (TM or TE, order from 1)."""
    k = compute_wavenumber(permittivities, frequency_hz)
    surface = _compute_riccati_bessel(complex(k[-1] * radii_m[-1]))
    return np.asarray(_compute_surface_reflections(radii_m, k) * np.exp(surface.log_regular - surface.log_outgoing))


def compute_sphere_absorption_m2(
    radii_m: Sequence[float], permittivities: Sequence[complex], frequency_hz: float
) -> float:
    """Return the absorption cross-section in m², in a lossless background.

    It is 2π/k² · Σ (2n + 1)·(-Re R_n - |R_n|²), summed over the TM and TE reflection coefficients R_n.
    """
    k = compute_wavenumber(permittivities, frequency_hz)
    reflections = compute_sphere_reflections(radii_m, permittivities, frequency_hz)
    absorbed_fractions = -reflections.real - abs(reflections) ** 2
    return float(2 * np.pi / k[-1].real ** 2 * np.sum((2 * _ORDERS + 1) * absorbed_fractions))


def compute_sphere_z21(
    radii_m: Sequence[float],
    permittivities: Sequence[complex],
    frequency_hz: float,
    first: CurrentElement,
    second: CurrentElement,
) -> complex:
    """Return Z21 in ohms between two current elements anywhere outside the sphere.

    For point dipoles with the length vectors l1 and l2, the sphere adds to the direct coupling

        ωμ0·k / (4π) · Σ (2n + 1) / (n·(n + 1)) · (R_n^TM·N1·N2 + R_n^TE·M1·M2) P_n(a1·a2)

    where a is the unit vector towards a dipole at the radius r, x = k·r, and ∇ is the gradient on the unit sphere in

        N = n·(n + 1)·ξ_n(x) / x²·(l·a) + ξ_n'(x) / x·(l·∇),    M = ξ_n(x) / x·((a × l)·∇).
    """
    k, n = compute_wavenumber(permittivities, frequency_hz), _ORDERS
    surface = _compute_riccati_bessel(complex(k[-1] * radii_m[-1]))
    tm_reflections, te_reflections = _compute_surface_reflections(radii_m, k)

    def compute_scattered_z21(point_1: Floats, point_2: Floats) -> complex:
        r1, r2 = np.linalg.norm(point_1), np.linalg.norm(point_2)
        a1, a2, x1, x2 = point_1 / r1, point_2 / r2, complex(k[-1] * r1), complex(k[-1] * r2)
        wave_1, wave_2 = _compute_riccati_bessel(x1), _compute_riccati_bessel(x2)
        value, slope, curvature = special.legendre_p_all(n[-1], np.clip(a1 @ a2, -1, 1), diff_n=2)[:, 1:]

        def differentiate_twice(tangent_1: Floats, tangent_2: Floats) -> Floats:
            return np.asarray(curvature * (tangent_1 @ a2) * (tangent_2 @ a1) + slope * (tangent_1 @ tangent_2))

        l1, l2 = first.vector_m, second.vector_m
        t1, t2 = l1 - (l1 @ a1) * a1, l2 - (l2 @ a2) * a2
        radial_1, radial_2 = n * (n + 1) * (l1 @ a1) / x1, n * (n + 1) * (l2 @ a2) / x2
        tm_terms = (
            radial_1 * radial_2 * value
            + (radial_1 * wave_2.outgoing_slope * (t2 @ a1) + radial_2 * wave_1.outgoing_slope * (t1 @ a2)) * slope
            + wave_1.outgoing_slope * wave_2.outgoing_slope * differentiate_twice(t1, t2)
        )
        te_terms = differentiate_twice(np.cross(a1, l1), np.cross(a2, l2))
        amplitudes = np.exp(surface.log_regular - surface.log_outgoing + wave_1.log_outgoing + wave_2.log_outgoing)
        terms = (2 * n + 1) / (n * (n + 1)) * amplitudes * (tm_reflections * tm_terms + te_reflections * te_terms)
        return complex(frequency_hz * MU0 * k[-1] / 2 * terms.sum() / (x1 * x2))

    direct_z21 = compute_medium_z21(permittivities[-1], frequency_hz, first, second)
    return direct_z21 + average_over_elements(compute_scattered_z21, first, second)
