"""Contrast-source inversion, after van den Berg and Kleinman, as a baseline that needs no forward solve.

With the contrast c = ε - ε_background and a contrast source W = c E for each transmitter, it minimises

    Σ_f |S_measured - Σ F_r W|² / |S_measured|²  +  |c (F_t + G W) - W|² / |c F_t|²

by a conjugate-gradient step in W and an exact update of c in turn. F are the incident fields, and G is the background's
Green's operator.
"""

from collections.abc import Sequence

import numpy as np
from scipy import fft, special

from emsim.core.constants import Complexes, Floats
from emsim.imaging.inversion.domain import Domain
from emsim.imaging.inversion.fits import Fit
from emsim.imaging.inversion.scans import Scan
from emsim.imaging.inversion.unknowns import Unknowns
from emsim.scene.solution import ProgressCallback

_MAX_ITERATIONS = {2: 512, 3: 64}
"""For each stage, by the number of dimensions. In 3D, a few iterations cost as much as a forward solve."""
_CHECK_INTERVAL, _MIN_DECREASE = 16, 0.02


class GreenOperator:
    """The field k0² (I + ∇∇/k²) g ∗ W of contrast sources W (..., component, voxel). In 2D it has no term in ∇∇.

    g is the Green's function of the background's wavenumber k, cut off at the diameter L of the domain. Its Fourier
    transform is then smooth, and is known exactly as a function of the spatial frequency q:

        2D:  [1 + (π L / 2j) (q J1(qL) H0⁽²⁾(kL) - k J0(qL) H1⁽²⁾(kL))] / (q² - k²)
        3D:  [1 - exp(-jkL) (cos qL + j k sin(qL) / q)] / (q² - k²)
    """

    def __init__(self, domain: Domain, vacuum_wavenumber: float, wavenumber: complex) -> None:
        self._domain, k = domain, wavenumber * (1 - 1e-7j)  # q = k is a removable singularity
        length_mm = 2 * np.linalg.norm(domain.points_mm - domain.center_mm, axis=1).max() + domain.voxel_mm
        self._shape = [
            fft.next_fast_len(count + int(length_mm / domain.voxel_mm) + 1) for count in domain.support.shape
        ]
        axes = [2 * np.pi * fft.fftfreq(count, domain.voxel_mm) for count in self._shape]
        vectors = np.array(np.meshgrid(*axes, indexing="ij"))
        q = np.linalg.norm(vectors, axis=0)
        inner, outer = q * length_mm, k * length_mm
        if len(axes) == 2:
            terms = inner * special.j1(inner) * special.hankel2(0, outer)
            boundary = np.pi / 2j * (terms - outer * special.j0(inner) * special.hankel2(1, outer))
        else:
            boundary = -np.exp(-1j * outer) * (np.cos(inner) + 1j * outer * np.sinc(inner / np.pi))
        self._spectrum = (vacuum_wavenumber**2 * (1 + boundary) / (q**2 - k**2)).astype(np.complex64)
        self._vectors = (vectors / k).astype(np.complex64) if len(axes) == 3 else None

    def radiate_currents(self, currents: Complexes) -> Complexes:
        support, fields = self._domain.support, np.empty_like(currents)
        axes, window = range(1, support.ndim + 1), (slice(None), *map(slice, support.shape))
        for index in np.ndindex(currents.shape[:-2]):
            spectra = fft.fftn(self._domain.scatter_values(currents[index]), self._shape, axes)
            if self._vectors is not None:
                spectra -= self._vectors * np.sum(self._vectors * spectra, axis=0)
            spectra *= self._spectrum
            fields[index] = fft.ifftn(spectra, axes=axes, overwrite_x=True)[window][:, support]
        return fields


def _compute_power(values: Complexes) -> float:
    return float(np.vdot(values, values).real)


class _Sources:
    """The contrast sources of one frequency, with their total fields and their residual in S."""

    def __init__(self, fit: Fit, green: GreenOperator) -> None:
        self._fit, self._green = fit, green
        direction = fit.back_propagate(-fit.residual)
        s = fit.radiate_currents(direction)
        length = _compute_power(direction) / _compute_power(s)
        self.currents, self.residual = length * direction, fit.residual + length * s
        self.fields = fit.transmitter_fields + green.radiate_currents(self.currents)
        self._gradient = self._direction = np.zeros_like(direction)

    def compute_state_weight(self, contrast: Complexes) -> float:
        return 1 / (_compute_power(contrast * self._fit.transmitter_fields) or np.inf)

    def update_currents(self, contrast: Complexes) -> float:
        """Take one Polak-Ribière step, and return the cost before it."""
        weight, error = self.compute_state_weight(contrast), contrast * self.fields - self.currents
        cost = _compute_power(self.residual) + weight * _compute_power(error)
        adjoint_error = self._green.radiate_currents(contrast * error.conj()).conj()  # G is symmetric
        gradient = self._fit.back_propagate(self.residual) + weight * (adjoint_error - error)
        beta = float(np.vdot(gradient, gradient - self._gradient).real) / (_compute_power(self._gradient) or np.inf)
        self._gradient, self._direction = gradient, max(beta, 0) * self._direction - gradient
        s, fields = self._fit.radiate_currents(self._direction), self._green.radiate_currents(self._direction)
        curvature = _compute_power(s) + weight * _compute_power(contrast * fields - self._direction)
        length = -float(np.vdot(gradient, self._direction).real) / (curvature or np.inf)
        self.currents += length * self._direction
        self.fields += length * fields
        self.residual += length * s
        return cost


def _update_values(values: Floats, sources: Sequence[_Sources], weights: Floats, unknowns: Unknowns) -> None:
    """Minimise Σ_f weights_f |c E - W|² in each voxel, by a sweep of projected coordinate descent."""
    powers = np.array([np.sum(np.abs(item.fields) ** 2, axis=(0, 1, 2)) for item in sources]) * weights[:, None]
    products = np.array([np.sum(item.fields.conj() * item.currents, axis=(0, 1, 2)) for item in sources])
    for index, column in enumerate(unknowns.basis.T):
        descent = (column.conj() @ (products * weights[:, None] - powers * (unknowns.basis @ values))).real
        values[index] += descent / (np.abs(column) ** 2 @ powers + np.finfo(float).tiny)
        values[:] = unknowns.clip_values(values)


def invert_contrast_sources(
    scan: Scan, domain: Domain, background_fits: Sequence[Fit], unknowns: Unknowns, report_progress: ProgressCallback
) -> Floats:
    """Return the unknowns (k, voxel). The stages use the lowest frequency, the lower half, and all of them."""
    values, sources = np.zeros((unknowns.basis.shape[1], len(domain.points_mm))), list[_Sources]()
    max_iterations = _MAX_ITERATIONS[domain.support.ndim]
    counts = sorted({1, (len(background_fits) + 1) // 2, len(background_fits)})
    for stage, count in enumerate(counts):
        stage_unknowns = unknowns.select_lowest_frequencies(count)
        for index in range(len(sources), count):
            green = GreenOperator(domain, scan.vacuum_wavenumbers[index], scan.wavenumbers[index])
            sources.append(_Sources(background_fits[index], green))
        if not stage:
            _update_values(values, sources, np.ones(1), stage_unknowns)
        previous_cost = np.inf
        for iteration in range(max_iterations):
            pairs = list(zip(sources, (stage_unknowns.basis @ values).astype(np.complex64), strict=True))
            cost = sum(item.update_currents(contrast) for item, contrast in pairs)
            weights = np.array([item.compute_state_weight(contrast) or 1 for item, contrast in pairs])
            _update_values(values, sources, weights, stage_unknowns)
            if iteration % _CHECK_INTERVAL == 0:
                if cost > (1 - _MIN_DECREASE) * previous_cost:
                    break
                previous_cost = cost
                report_progress((stage + iteration / max_iterations) / len(counts))
    return values
