"""The real unknowns of a voxel, from which its complex permittivity follows at every frequency."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from emsim.core.constants import Complexes, Floats
from emsim.imaging.inversion.scans import Scan

_MAX_PERMITTIVITY = 80
_RELAXATION_TIME_S = 10.5e-12
"""The Debye time constant of the dispersive term. It is that of the built-in tumour, and close to that of gland."""
_MIN_DISPERSIVE_BAND_RATIO = 1.3
"""In a narrower band, conduction and relaxation cannot be told apart."""


@dataclass(frozen=True, eq=False)
class Unknowns:
    """ε(f) = ε_background(f) + Σ_k B_k(f) x_k, with the box constraints lower_k ≤ x_k ≤ upper_k.

    At the reference frequency f0, x_0 is the change of ε′, and x_1 and x_2 are the changes of ε″ by conduction and by
    relaxation: B_0 = 1, B_1 = -j f0 / f and B_2 = (D(f) - Re D(f0)) / |Im D(f0)|, with D = 1 / (1 + j 2π f τ). Arrays
    of unknowns have the axes (k, voxel).
    """

    basis: Complexes
    """B, as (frequency, k)."""
    background: Complexes
    """ε_background at each frequency."""
    lower: Floats
    upper: Floats

    def compute_permittivity(self, values: Floats) -> Complexes:
        """Return ε as (frequency, voxel)."""
        return np.asarray(self.background[:, None] + self.basis @ values)

    def compute_reference_change(self, values: Floats) -> Complexes:
        """Return ε - ε_background of each voxel at the reference frequency."""
        return np.asarray(values[0] - 1j * values[1:].sum(axis=0))

    def compute_values(self, permittivity: complex) -> Floats:
        """Return the unknowns (k, 1) of a material with `permittivity` at the lowest frequency, and no relaxation."""
        values = self.lower.copy()
        values[:2] = 0
        change = permittivity - self.compute_permittivity(values)[0, 0]
        values[:2, 0] = change.real, change.imag / self.basis[0, 1].imag
        return self.clip_values(values)

    def select_lowest_frequencies(self, count: int) -> "Unknowns":
        return replace(self, basis=self.basis[:count], background=self.background[:count])

    def clip_values(self, values: Floats) -> Floats:
        return np.asarray(np.clip(values, self.lower, self.upper))


def build_unknowns(scan: Scan, reference_hz: float, max_magnitude: float, has_relaxation: bool) -> Unknowns:
    """Return unknowns whose bounds keep ε′ between 1 and that of water, and each loss between 0 and the same value.

    The upper bound is lowered if that is needed to keep |ε| under `max_magnitude` at the highest frequency.
    """
    frequencies_hz, background = scan.frequencies_hz, scan.background
    columns = [np.ones(len(frequencies_hz)), -1j * reference_hz / frequencies_hz]
    if has_relaxation and frequencies_hz[-1] >= _MIN_DISPERSIVE_BAND_RATIO * frequencies_hz[0]:
        reference, *relaxation = 1 / (1 + 2j * np.pi * _RELAXATION_TIME_S * np.append(reference_hz, frequencies_hz))
        columns.append((np.array(relaxation) - reference.real) / -reference.imag)
    basis = np.array(columns, complex).T
    coefficients = nnls(np.vstack([basis.real, basis.imag]), np.append(background.real, background.imag))[0][:, None]
    lower = np.minimum(np.eye(len(columns), 1) - coefficients, 0)
    upper_limit = min(_MAX_PERMITTIVITY, 0.95 * max_magnitude / abs(basis[-1].sum()))
    return Unknowns(basis, background, lower, np.maximum(upper_limit - coefficients, 0))
