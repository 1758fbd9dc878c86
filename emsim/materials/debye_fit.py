"""Passive multi-pole Debye fits, on relaxation times that are common to all materials.

    ε(ω) = ε∞ + σ / (jωε0) + Σ_p Δε_p / (1 + jωτ_p)

ε is the complex relative permittivity, ω the angular frequency (rad/s), σ the conductivity (S/m), Δε_p the strength of
pole p, and τ_p its relaxation time (s). For fixed τ_p, ε is linear in the coefficients (ε∞, σ, Δε_p), so a mixture of
materials is a weighted sum of their coefficients, with no further poles. All coefficients are non-negative and ε∞ >= 1,
so every fit and mixture is passive and causal.
"""

import logging
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from emsim.core.constants import EPSILON_0, Complexes, Floats
from emsim.materials.model import Material

MAX_POLE_COUNT = 6
_FREQUENCY_COUNT = 24
_LOSS_TOLERANCE_FACTOR = 10  # a low-loss material's ε'' may have a relative error of this many tolerances
_BEST_FIT_MARGIN = 1.25  # a non-causal material's target, as a multiple of the best passive fit's error
_PERMITTIVITY_BOUNDS = 2.5, 2, 1.5  # on ε∞; fat has about the first, so a higher one would not lengthen the time step

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DebyeFit:
    """The fit of several materials. Row m of `coefficients` is (ε∞, σ in S/m, Δε for each τ) of material m."""

    relaxation_times_s: Floats
    coefficients: Floats
    max_relative_errors: Floats
    """For each material, the maximum relative error of the complex permittivity in the band."""


def build_debye_basis(frequency_hz: Floats, relaxation_times_s: Floats) -> Complexes:
    """Return the matrix B, (frequency, coefficient), with ε = B @ coefficients.

    Its columns are 1, 1 / (jωε0), and 1 / (1 + jωτ) for each τ of `relaxation_times_s`.
    """
    j_omega = 2j * np.pi * frequency_hz[:, None]
    return np.hstack([np.ones_like(j_omega), 1 / (j_omega * EPSILON_0), 1 / (1 + j_omega * relaxation_times_s)])


@lru_cache(maxsize=16)
def fit_debye(
    materials: tuple[Material, ...],
    low_hz: float,
    high_hz: float,
    tolerance: float,
    basis_materials: frozenset[Material] | None = None,
) -> DebyeFit:
    """Fit `materials` from `low_hz` to `high_hz`.

    The pole count is the smallest for which the relative error of `basis_materials` (by default, all) is within
    `tolerance`, or close to the best achievable.
    """
    frequencies_hz = np.geomspace(low_hz, high_hz, _FREQUENCY_COUNT)
    spectra = np.array([material.compute_permittivity(frequencies_hz) for material in materials])
    relaxation_times_s = _select_relaxation_times(basis_materials or frozenset(materials), low_hz, high_hz, tolerance)

    _logger.debug("Fitting %d materials with %d Debye poles.", len(materials), len(relaxation_times_s))
    basis = build_debye_basis(frequencies_hz, relaxation_times_s)
    coefficients = np.zeros((len(materials), 2 + len(relaxation_times_s)))
    for material_index, material in enumerate(materials):
        if material.is_constant:
            coefficients[material_index, :2] = material.permittivity, material.conductivity_s_m
        else:
            coefficients[material_index] = _fit_slowest_coefficients(spectra[material_index], basis, tolerance)
    return DebyeFit(relaxation_times_s, coefficients, np.abs(coefficients @ basis.T / spectra - 1).max(axis=1))


@lru_cache(maxsize=16)
def _select_relaxation_times(materials: frozenset[Material], low_hz: float, high_hz: float, tolerance: float) -> Floats:
    """Return the relaxation times in s. The spectra are deduplicated and sorted, so material order has no effect."""
    frequencies_hz = np.geomspace(low_hz, high_hz, _FREQUENCY_COUNT)
    spectra = [material.compute_permittivity(frequencies_hz) for material in materials if not material.is_constant]
    return _optimise_relaxation_times(np.unique(spectra, axis=0), frequencies_hz, tolerance) if spectra else np.empty(0)


def _optimise_relaxation_times(spectra: Complexes, frequencies_hz: Floats, tolerance: float) -> Floats:
    """Return the relaxation times in s, adding poles until each of `spectra` meets its error target.

    For each pole count, nonlinear least squares optimises log τ, with `_fit_coefficients` as the inner linear fit. A
    fit with 40 log-spaced poles estimates the best achievable error.
    """
    from scipy.optimize import least_squares  # slow to import, and unused by scenes without dispersion

    def compute_residuals(log_taus: Floats, iteration_count: int = 5) -> Floats:
        basis = build_debye_basis(frequencies_hz, np.exp(log_taus))
        return np.array([_fit_coefficients(spectrum, basis, iteration_count)[1] for spectrum in spectra])

    def compute_max_errors(log_taus: Floats) -> Floats:
        return np.asarray(np.hypot(*np.split(compute_residuals(log_taus), 2, axis=1)).max(axis=1))

    min_band_log_tau, max_band_log_tau = -np.log(2 * np.pi * frequencies_hz[[-1, 0]])
    log_tau_bounds = min_band_log_tau - np.log(50), max_band_log_tau + np.log(10)
    error_targets = np.maximum(tolerance, _BEST_FIT_MARGIN * compute_max_errors(np.linspace(*log_tau_bounds, 40)))
    log_taus: Floats = np.empty(0)
    while np.any(compute_max_errors(log_taus) > error_targets) and len(log_taus) < MAX_POLE_COUNT:
        initial_log_taus = np.linspace(min_band_log_tau - 2.5, max_band_log_tau + 0.5, len(log_taus) + 3)[1:-1]
        log_taus = least_squares(
            lambda trial_log_taus: (compute_residuals(trial_log_taus, 1) / error_targets[:, None]).ravel(),
            initial_log_taus,
            bounds=log_tau_bounds,
            ftol=1e-3,
        ).x
    return np.exp(np.sort(log_taus))


def _fit_slowest_coefficients(spectrum: Complexes, basis: Complexes, tolerance: float) -> Floats:
    """Return the coefficients for `spectrum`, with a raised ε∞ if that costs little accuracy.

    The stable time step is proportional to the least √ε∞ of a scene. A narrow band barely determines ε∞, and the best
    fit of a coupling liquid often has ε∞ = 1.
    """

    def fit_with_bound(min_permittivity: float) -> tuple[Floats, float]:
        coefficients, residuals = _fit_coefficients(spectrum, basis, min_permittivity=min_permittivity)
        return coefficients, float(np.hypot(*np.split(residuals, 2)).max())

    best_coefficients, best_error = fit_with_bound(1)
    max_error = min(_BEST_FIT_MARGIN * best_error, max(best_error, tolerance))
    fits = (fit_with_bound(bound) for bound in _PERMITTIVITY_BOUNDS if bound > best_coefficients[0])
    return next((coefficients for coefficients, error in fits if error <= max_error), best_coefficients)


def _fit_coefficients(
    spectrum: Complexes, basis: Complexes, iteration_count: int = 5, min_permittivity: float = 1
) -> tuple[Floats, Floats]:
    """Return the non-negative coefficients for `spectrum`, and the weighted real and imaginary residuals.

    Non-negative least squares minimises |W (B c - (ε - m))|², where B is `basis`, ε = ε' - jε'' is `spectrum`, m is
    `min_permittivity`, and c is the coefficients with ε∞ - m in place of ε∞. W is 1 / |ε| for the real parts, and
    1 / clip(_LOSS_TOLERANCE_FACTOR ε'', 0.001 |ε|, |ε|) for the imaginary parts.
    """
    from scipy.optimize import nnls

    magnitudes = np.abs(spectrum)
    weights = 1 / np.concatenate(
        [magnitudes, np.clip(-_LOSS_TOLERANCE_FACTOR * spectrum.imag, 1e-3 * magnitudes, magnitudes)]
    )
    matrix = np.vstack([basis.real, basis.imag]) * weights[:, None]
    target = np.concatenate([spectrum.real - min_permittivity, spectrum.imag]) * weights
    column_norms = np.linalg.norm(matrix, axis=0)
    lawson_weights = np.ones(len(target))
    for _ in range(iteration_count):  # Lawson's reweighting approaches the minimax solution
        coefficients = (
            nnls(matrix / column_norms * lawson_weights[:, None], target * lawson_weights, maxiter=2000)[0]
            / column_norms
        )
        residuals = matrix @ coefficients - target
        lawson_weights *= np.tile(np.sqrt(np.hypot(*np.split(residuals, 2)) + 1e-9), 2)
        lawson_weights = np.maximum(lawson_weights / lawson_weights.max(), 0.03)
    coefficients[0] += min_permittivity
    return coefficients, residuals
