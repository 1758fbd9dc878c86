"""The homogeneous circular cylinders that best explain a 2D scan, as initial images for a strong scatterer.

A cylinder of radius a and wavenumber k1, in a background of wavenumber k, scatters

    S_rt = Σ_n R_n (2 - δ_n0) H_n(k ρ_r) H_n(k ρ_t) cos(n (φ_r - φ_t))
    R_n = -(J_n′ - q_n J_n) / (H_n′ - q_n H_n) at k a,    q_n = (k1 / k) J_n′(k1 a) / J_n(k1 a)

where H is the Hankel function of the second kind, and (ρ, φ) are an antenna's polar coordinates about the cylinder's
axis. The misfit is a small quadratic form in R_n, so that thousands of cylinders are tried for the cost of one solve.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, optimize, special

from emsim.core.constants import Complexes, Floats
from emsim.imaging.inversion.scans import Scan

_RADIUS_COUNT, _INDEX_COUNT = 32, 56
_LOSS_TANGENTS = np.array([0, 0.12, 0.35, 1])
_MAX_PAIR_COUNT = 1000
_MAX_CANDIDATE_COUNT = 3


class Cylinder(NamedTuple):
    center_mm: Floats
    radius_mm: float
    permittivity: complex
    """At the scan's lowest frequency."""
    relative_residual: float


class _Series:
    """The terms of the series at one frequency, for a sample of the measured pairs."""

    def __init__(self, scan: Scan, frequency_index: int, max_radius_mm: float) -> None:
        self._scan, self.wavenumber = scan, scan.wavenumbers[frequency_index]
        self.orders = np.arange(int(abs(self.wavenumber) * max_radius_mm) + 4)
        s = scan.s[frequency_index, 0]
        pairs = np.random.default_rng(0).permutation(np.argwhere(np.isfinite(s)))[:_MAX_PAIR_COUNT]
        self._receivers, self._transmitters = pairs.T
        self.s = s[self._receivers, self._transmitters]

    def _compute_harmonics(self, offsets_mm: Floats) -> tuple[Complexes, Floats]:
        arguments = self.wavenumber * np.linalg.norm(offsets_mm, axis=1)
        values = [special.hankel2(0, arguments), special.hankel2(1, arguments)]
        for order in self.orders[1:-1]:
            values.append(2 * order / arguments * values[-1] - values[-2])
        return np.transpose(values), np.arctan2(offsets_mm[:, 1], offsets_mm[:, 0])

    def build_terms(self, center_mm: Floats) -> Complexes:
        """Return the factor of each R_n, as (pair, order)."""
        receiver_values, receiver_angles = self._compute_harmonics(self._scan.receivers_mm - center_mm)
        transmitter_values, transmitter_angles = self._compute_harmonics(self._scan.transmitters_mm - center_mm)
        angles = receiver_angles[self._receivers] - transmitter_angles[self._transmitters]
        factors = np.cos(angles[:, None] * self.orders) * np.where(self.orders, 2, 1)
        return np.asarray(receiver_values[self._receivers] * transmitter_values[self._transmitters] * factors)

    def compute_asymmetry(self, center_mm: Floats) -> float:
        """Return the fraction of the data's power that no circularly symmetric body at `center_mm` explains."""
        terms = self.build_terms(center_mm)
        terms /= np.linalg.norm(terms, axis=0)
        projections = terms.conj().T @ self.s
        coefficients = np.linalg.solve(terms.conj().T @ terms + 1e-8 * np.eye(len(projections)), projections)
        return float(1 - np.vdot(projections, coefficients).real / np.vdot(self.s, self.s).real)

    def compute_misfits(self, center_mm: Floats, radii_mm: Floats, inner_wavenumbers: Complexes) -> Floats:
        """Return the squared relative residual, as (radius, *inner_wavenumbers.shape)."""
        inner = radii_mm[:, None] * inner_wavenumbers.ravel()
        # J_n / J_(n-1) by downward recurrence, which is stable.
        ratio, derivatives = np.zeros_like(inner), np.empty((*inner.shape, len(self.orders)), complex)
        for order in range(int(np.abs(inner).max()) + len(self.orders) + 8, 0, -1):
            ratio = inner / (2 * order - inner * ratio)
            if order <= len(self.orders):
                derivatives[..., order - 1] = order - 1 - inner * ratio
        outer = self.wavenumber * radii_mm[:, None, None]
        regular = outer * special.jvp(self.orders, outer) - derivatives * special.jv(self.orders, outer)
        outgoing = outer * special.h2vp(self.orders, outer) - derivatives * special.hankel2(self.orders, outer)
        basis, triangle = np.linalg.qr(self.build_terms(center_mm))
        projections = basis.conj().T @ self.s
        errors = np.sum(np.abs((regular / outgoing) @ triangle.T + projections) ** 2, axis=-1)
        misfits = 1 + (errors - np.vdot(projections, projections).real) / np.vdot(self.s, self.s).real
        return np.asarray(misfits.reshape(len(radii_mm), *inner_wavenumbers.shape))


def search_cylinders(scan: Scan, center_mm: Floats, max_radius_mm: float, max_permittivity: float) -> list[Cylinder]:
    """Return the best cylinders of distinct permittivities, the best first. Their axis is found near `center_mm`.

    A cylinder has the same permittivity and conductivity at all of the scan's frequencies.
    """
    series = [_Series(scan, index, max_radius_mm) for index in range(len(scan.s))]
    step_mm = min(0.5 / abs(series[0].wavenumber), max_radius_mm / 4)
    options = {"initial_simplex": center_mm + step_mm * np.eye(3, 2), "xatol": step_mm / 10, "fatol": 1, "maxfev": 60}
    center_mm = optimize.minimize(series[0].compute_asymmetry, center_mm, method="Nelder-Mead", options=options).x
    max_radius_mm = min(max_radius_mm, np.linalg.norm(scan.antennas_mm - center_mm, axis=1).min())
    radii_mm = max_radius_mm * np.arange(1, _RADIUS_COUNT + 1) / _RADIUS_COUNT
    real_parts = np.geomspace(1, max_permittivity, _INDEX_COUNT)[:, None]
    misfits = np.zeros((_RADIUS_COUNT, _INDEX_COUNT, len(_LOSS_TANGENTS)))
    for item, wavenumber in zip(series, scan.vacuum_wavenumbers, strict=True):
        permittivities = real_parts * (1 - 1j * _LOSS_TANGENTS * scan.vacuum_wavenumbers[0] / wavenumber)
        misfits += item.compute_misfits(center_mm, radii_mm, wavenumber * np.sqrt(permittivities)) / len(series)
    profile = np.nan_to_num(misfits, nan=np.inf).min(axis=(0, 2))
    minima = np.flatnonzero(profile == ndimage.minimum_filter1d(profile, 7))
    cylinders = []
    for index in minima[np.argsort(profile[minima])][:_MAX_CANDIDATE_COUNT]:
        radius_index, loss_index = np.argwhere(misfits[:, index] == profile[index])[0]
        permittivity = complex(real_parts[index, 0] * (1 - 1j * _LOSS_TANGENTS[loss_index]))
        cylinders.append(
            Cylinder(center_mm, float(radii_mm[radius_index]), permittivity, float(abs(profile[index]) ** 0.5))
        )
    return cylinders
