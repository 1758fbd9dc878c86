"""The Green's function of a current element above plane layers, as tables of Sommerfeld integrals.

The element lies at the height z' above the layers, and radiates a spectrum of plane waves with the lateral wavenumber
κ and the normal wavenumber γ = √(k² - κ²). At the lateral distance ρ, in the cylindrical frame of the element,

    G_ρρ = Σ w [a (J0 + J2) + b (J0 - J2) γ²/k²] / 2        G_ρz = -j Σ w b J1 κγ/k²        G_zz = Σ w c J0 κ²/k²
    G_φφ = Σ w [a (J0 - J2) + b (J0 + J2) γ²/k²] / 2        G_zρ = -j Σ w c J1 κγ/k²

with the Bessel functions J(κρ) and the weights w = -ωμ0 / 4π · exp(-jγz') κ dκ / γ. The profiles over the height z are
a for the lateral E of a TE wave, and b and c for the lateral and the normal E of a TM wave. Each is exp(jγz) without
the layers. Lengths are in mm.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from emsim.acceleration.equivalent_sources.dipoles import MU_0
from emsim.core.constants import MM, Complexes, Floats

_MAX_DECAY_NP = 20  # the integral ends where evanescent waves have decayed by this much
_PANEL_NODE_COUNT, _PANEL_WIDTH = 8, 3  # the width is in units of the path's distance from the real axis
_TOLERANCE = 1e-3  # of the bilinear interpolation
_NOISE_FLOOR = 1e-5  # of a table's peak, under which the tolerance is absolute
_FIRST_COUNTS, _MAX_COUNTS = (5, 33), (129, 1025)  # of heights and of distances

Profiles = Callable[[Complexes], Complexes]
"""Returns (a, b, c) as (profile, level, wave), for the lateral wavenumbers κ."""


class GreenTable(NamedTuple):
    """G · R · exp(j Re(k) R) with R = √(ρ² + h²), which varies slowly with the height h and the distance ρ."""

    values: Floats
    """In V·mm / (A·m²), as (level, height, distance, [ρρ, φφ, ρz, zρ, zz] × [Re, Im])."""
    origin_mm: Floats
    """The first height and the first distance."""
    steps_mm: Floats


def _compute_normal_wavenumbers(wavenumbers: Complexes | complex, lateral: Complexes) -> Complexes:
    return np.asarray(-1j * np.sqrt(lateral**2 - wavenumbers**2))


@dataclass(frozen=True, eq=False)
class Layers:
    """The background and the layers at one frequency."""

    frequency_hz: float
    wavenumbers: Complexes
    """In rad/mm, from the background downwards."""
    depths_mm: Floats
    """Of each layer's top face."""

    def _solve_waves(self, lateral: Complexes) -> tuple[Complexes, Complexes, Complexes]:
        """Return γ (medium, wave), and the amplitudes (medium, TE or TM, wave) of the downward and the upward waves.

        They are of the lateral E for TE, and of the lateral H for TM. A downward wave is referred to its medium's top
        face, and an upward wave to the bottom face, so no exponential grows.
        """
        wavenumbers = self.wavenumbers[:, None]
        normal = _compute_normal_wavenumbers(wavenumbers, lateral)
        admittances = np.stack([normal, normal / wavenumbers**2], axis=1)
        fresnel = (admittances[:-1] - admittances[1:]) / (admittances[:-1] + admittances[1:])
        delays = np.exp(-1j * normal * np.array([0, *np.diff(self.depths_mm), 0])[:, None])[:, None]
        reflections, transmissions = np.zeros_like(admittances), np.ones_like(admittances)
        for index in reversed(range(len(fresnel))):
            below = reflections[index + 1] * delays[index + 1] ** 2
            reflections[index] = (fresnel[index] + below) / (1 + fresnel[index] * below)
            transmissions[index + 1] = delays[index] * (1 + fresnel[index]) / (1 + fresnel[index] * below)
        downward = np.cumprod(transmissions, axis=0)
        return normal, downward, downward * delays * reflections

    def compute_reflections(self, lateral: Complexes) -> Complexes:
        """Return the `Profiles` of the reflected wave alone, at the height 0."""
        te, tm = self._solve_waves(lateral)[2][0]
        return np.array([te, -tm, tm])[:, None]

    def compute_profiles(self, heights_mm: Floats, lateral: Complexes) -> Complexes:
        """Return the `Profiles` of the whole field, with one level for each of `heights_mm`."""
        normal, downward, upward = self._solve_waves(lateral)
        media = self.depths_mm.searchsorted(-heights_mm, "right")
        below_top_mm = -heights_mm - np.append(0, self.depths_mm)[media]
        above_bottom_mm = np.where(media < len(self.depths_mm), heights_mm + np.append(self.depths_mm, 0)[media], 0)
        down = downward[media] * np.exp(-1j * normal[media] * below_top_mm[:, None])[:, None]
        up = upward[media] * np.exp(-1j * normal[media] * above_bottom_mm[:, None])[:, None]
        ratios = (self.wavenumbers[0] / self.wavenumbers[media, None]) ** 2
        return np.array(
            [(down + up)[:, 0], ratios * (down - up)[:, 1] * normal[media] / normal[0], ratios * (down + up)[:, 1]]
        )

    def build_table(self, compute_profiles: Profiles, bounds_mm: Floats, max_level_mm: float = 0) -> GreenTable:
        """Return a table over `bounds_mm` (side, height or distance), which is as fine as the tolerance requires.

        `max_level_mm` is the greatest height at which the profiles are evaluated.
        """
        wavenumber = self.wavenumbers[0]
        lateral, steps = _make_contour(abs(wavenumber), bounds_mm[0, 0] - max_level_mm, bounds_mm[1, 1])
        normal = _compute_normal_wavenumbers(wavenumber, lateral)
        a, b, c = compute_profiles(lateral) * (-self.frequency_hz * MU_0 / (2 * MM) * lateral * steps / normal)
        cosine, sine = normal / wavenumber, lateral / wavenumber
        te, tm = a / 2, b * cosine**2 / 2
        spectra = np.array([te + tm, c * sine**2, -1j * b * sine * cosine, -1j * c * sine * cosine, te - tm])
        counts = np.array(_FIRST_COUNTS)
        while True:
            heights_mm, distances_mm = map(np.linspace, *bounds_mm, counts)
            arguments = np.outer(lateral, distances_mm.clip(1e-3 * distances_mm[1]))
            j0, j1 = scipy.special.jv(0, arguments), scipy.special.jv(1, arguments)
            waves = spectra[:, :, None] * np.exp(-1j * np.outer(heights_mm, normal))
            mean, zz, rz, zr, difference = map(np.matmul, waves, (j0, j0, j1, j1, 2 * j1 / arguments - j0))
            ranges_mm = np.hypot.outer(heights_mm, distances_mm)[..., None]
            values = np.stack([mean + difference, mean - difference, rz, zr, zz], axis=-1)
            values *= ranges_mm * np.exp(1j * wavenumber.real * ranges_mm)
            required_counts = 1 + (counts - 1) * np.sqrt(_estimate_interpolation_errors(values) / _TOLERANCE)
            if np.all((required_counts <= counts) | (counts == _MAX_COUNTS)):
                steps_mm = np.ptp(bounds_mm, axis=0) / (counts - 1)
                return GreenTable(values.astype(np.complex64).view(np.float32), bounds_mm[0], steps_mm)
            counts = np.clip(np.ceil(1.2 * required_counts), counts, _MAX_COUNTS).astype(int)


def _estimate_interpolation_errors(values: Complexes) -> Floats:
    """Return, along the heights and the distances, the largest second difference over 8, relative to the local peak."""
    peaks = np.linalg.norm(values, axis=-1).max(axis=0)
    peaks = peaks + _NOISE_FLOOR / _TOLERANCE * peaks.max() + 1e-300
    return np.array(
        [
            (np.linalg.norm(np.diff(values, 2, axis=1), axis=-1) / peaks[1:-1]).max() / 8,
            (np.linalg.norm(np.diff(values, 2, axis=2), axis=-1) / peaks[:, 1:-1]).max() / 8,
        ]
    )


def _make_contour(wavenumber: float, min_height_mm: float, max_distance_mm: float) -> tuple[Complexes, Complexes]:
    """Return the nodes and weights of a path in κ, which rises at 45° and passes above the poles and branch points.

    The Bessel functions grow as exp(Im κ · ρ), which limits its distance from the real axis.
    """
    offset = min(2 / max(max_distance_mm, min_height_mm), wavenumber / 2)
    panel_count = np.ceil(np.hypot(wavenumber, _MAX_DECAY_NP / min_height_mm) / (_PANEL_WIDTH * offset))
    corners = np.append(0, offset * (1 + 1j + _PANEL_WIDTH * np.arange(panel_count + 1)))
    nodes, weights = np.polynomial.legendre.leggauss(_PANEL_NODE_COUNT)
    half_widths = np.diff(corners)[:, None] / 2
    return (corners[:-1, None] + half_widths * (1 + nodes)).ravel(), (half_widths * weights).ravel().astype(complex)
