"""The radius of the disc that holds a 2D scatterer, estimated from its scattered field."""

from typing import NamedTuple

import numpy as np
from scipy.special import hankel2, jv

from emsim.core.constants import Complexes, Floats

_RADIUS_RATIO = 1.1
_MAX_ELECTRICAL_RADIUS = 60
"""The largest k·R that is tried at the lowest frequency, which is about ten wavelengths."""
_MAX_RECEIVER_COUNT = 96
_MAX_PATTERN_COUNT = 4
_SIGNAL_TO_NOISE_RATIOS = np.logspace(-1, 4, 21)
"""The ratios of power that are tried. The largest ignores any part of the scatterer that is weaker than -40 dB."""


class Extent(NamedTuple):
    radius: float
    noise_fraction: float
    """The part of the field at the first frequency that no current in the disc explains, as a ratio of RMS values."""


def estimate_extent(s: Complexes, wavenumbers: Complexes, receivers: Floats, max_radius: float) -> Extent:
    """Return the radius R of the disc about the origin that is the most likely to have radiated `s`.

    `s` has the axes (frequency, receiver, transmitter), and is NaN for a missing pair. Lengths are in the unit of 1/k.
    The currents are modelled as white noise on the disc, so that a column of `s` has the covariance σ² (I + γ K), with

        K_pq = Σ_n w_n H_n⁽²⁾(k ρ_p) conj(H_n⁽²⁾(k ρ_q)) exp(jn (φ_p - φ_q)),    w_n ∝ J_n² - J_(n-1) J_(n+1) at |k| R

    where (ρ, φ) are a receiver's polar coordinates. The likelihood is maximised over σ and γ at each frequency. A disc
    that is too small cannot radiate the high orders n, and one that is too large predicts orders that are absent.
    """
    min_radius = min(0.5 / abs(wavenumbers[-1]), max_radius / 4)
    max_radius = min(max_radius, _MAX_ELECTRICAL_RADIUS / abs(wavenumbers[0]))
    radii = max_radius / _RADIUS_RATIO ** np.arange(np.log(max_radius / min_radius) / np.log(_RADIUS_RATIO))
    costs, noise_powers = np.stack(
        [_fit_radii(*pair, receivers, radii) for pair in zip(s, wavenumbers, strict=True)], 1
    )
    radius_index = costs.sum(axis=0).argmin()
    return Extent(float(radii[radius_index]), float(noise_powers[0, radius_index] ** 0.5))


def _fit_radii(s: Complexes, wavenumber: complex, receivers: Floats, radii: Floats) -> Floats:
    """Return the negative log-likelihood of `s` (receiver, transmitter) for each radius, and σ² / mean |s|²."""
    arguments = abs(wavenumber) * radii[:, None]
    max_order = int(arguments.max() + 3 * np.cbrt(arguments.max())) + 6
    bessel = jv(np.arange(-1, max_order + 2), arguments)
    orders = np.arange(-max_order, max_order + 1)
    weights = np.maximum(bessel[:, 1:-1] ** 2 - bessel[:, :-2] * bessel[:, 2:], 0)[:, np.abs(orders)]
    distances, distance_indices = np.unique(np.linalg.norm(receivers, axis=1).astype(np.float32), return_inverse=True)
    radial_parts = hankel2(np.arange(max_order + 1), wavenumber * distances[:, None].astype(float))
    harmonics = radial_parts[distance_indices][:, np.abs(orders)] * np.exp(
        1j * orders * np.arctan2(receivers[:, 1:], receivers[:, :1])
    )
    patterns, pattern_indices = np.unique(np.isfinite(s).T, axis=0, return_inverse=True)
    costs, noise_energies = np.zeros((2, len(_SIGNAL_TO_NOISE_RATIOS), len(radii)))
    energy = np.finfo(float).tiny
    for pattern_index in range(0, len(patterns), -(-len(patterns) // _MAX_PATTERN_COUNT)):
        rows = np.flatnonzero(patterns[pattern_index])
        rows = rows[:: max(-(-len(rows) // _MAX_RECEIVER_COUNT), 1)]
        if not (columns := s[rows][:, pattern_indices == pattern_index]).any():
            continue
        factors = harmonics[rows] * np.sqrt(weights)[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(factors @ factors.conj().mT)
        powers = np.sum(np.abs(eigenvectors.conj().mT @ columns) ** 2, axis=2)
        eigenvalues /= eigenvalues.mean(axis=1, keepdims=True)
        variances = 1 + _SIGNAL_TO_NOISE_RATIOS[:, None, None] * eigenvalues
        noise_energy = np.sum(powers / variances, axis=2)
        costs += columns.size * (np.log(noise_energy) + np.log(variances).mean(axis=2))
        noise_energies += noise_energy
        energy += np.sum(np.abs(columns) ** 2)
    return np.array([costs.min(axis=0), noise_energies[costs.argmin(axis=0), np.arange(len(radii))] / energy])
