"""A projected Gauss-Newton method, whose regularisation follows its misfit.

It seeks a stationary point of mean_f log(|r_f|² + η²) + ρ log(xᵀ L x) within box constraints. r_f is the relative
residual at frequency f, η its floor, and L the regulariser. Each iteration replaces the logarithms by their tangents:

    Q(x) = Σ_f λ_f |r_f|² + α xᵀ L x,    λ_f = 1 / (F (|r_f|² + η²)),    α = ρ / (xᵀ L x)

with λ, α and L from the current x, and F frequencies. So a frequency that fits badly has a low weight, and the
regularisation falls with the misfit until the noise stops it. docs/theory/inversion.md explains the constants.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from emsim.core.constants import Complexes, Floats
from emsim.imaging.inversion.fits import Fit, Problem
from emsim.imaging.inversion.regularisers import Regulariser
from emsim.imaging.inversion.unknowns import Unknowns
from emsim.scene.solution import ProgressCallback, ignore_progress

_logger = logging.getLogger(__name__)

_RESIDUAL_FLOOR = 0.005
_LOSS_SCALE = 2
"""The regulariser's factor on the losses. In tissue and in plastics, ε″ varies less than ε′."""
_MAX_CG_ITERATIONS, _CG_TOLERANCE = 40, 0.05
_MAX_TRIAL_COUNT, _STEP_REDUCTION = 3, 3


class Stage(NamedTuple):
    penalty_ratio: float
    """ρ."""
    min_decrease: float
    """The decrease of Q under which the stage ends. The misfit's part of Q is about 1."""
    max_iterations: int
    keeps_penalty: bool = False
    """Whether α has an upper limit from the stage's first image, so that the image cannot shrink to zero."""


# A weak penalty lets the image leave shallow local minima. A stronger one then removes the ripples that noise causes.
SEARCH = Stage(0.08, 0.03, 20)
HOP = Stage(0.08, 0.15, 5)
REFINEMENT = Stage(0.6, 0.01, 8, keeps_penalty=True)


class Iterate(NamedTuple):
    values: Floats
    """The unknowns, as (k, voxel)."""
    fits: list[Fit]
    """The fits that are known, from the lowest frequency."""

    def compute_residual(self, frequency_count: int | None = None) -> float:
        """Return the RMS over the lowest frequencies of the relative residual."""
        return float(np.sqrt(np.mean([fit.misfit for fit in self.fits[:frequency_count]])))


@dataclass(frozen=True)
class _Penalty:
    """x ↦ L x, with each map scaled by its factor."""

    matrix: sparse.csr_array
    squared_scales: Floats

    def apply_matrix(self, values: Floats) -> Floats:
        return np.asarray((self.matrix @ values.T).T * self.squared_scales)

    def evaluate_form(self, values: Floats) -> float:
        return float(np.vdot(values, self.apply_matrix(values)))


@dataclass(frozen=True)
class _Misfit:
    """Σ_f λ_f |r_f|² to second order, as a function of the real unknowns. Its derivatives omit a factor of 2."""

    fits: Sequence[Fit]
    basis: Complexes
    weights: Floats

    def _apply_adjoint(self, residuals: Sequence[Complexes]) -> Floats:
        images = [fit.apply_adjoint(residual) for fit, residual in zip(self.fits, residuals, strict=True)]
        return np.asarray(((self.basis.conj().T * self.weights) @ images).real)

    def compute_gradient(self) -> Floats:
        return self._apply_adjoint([fit.residual for fit in self.fits])

    def apply_hessian(self, values: Floats) -> Floats:
        changes = self.basis @ values
        return self._apply_adjoint([fit.apply_jacobian(change) for fit, change in zip(self.fits, changes, strict=True)])

    def estimate_diagonal(self) -> Floats:
        return np.asarray(
            (np.abs(self.basis.T) ** 2 * self.weights) @ [fit.estimate_sensitivity() for fit in self.fits]
        )


class GaussNewton:
    """The minimiser for one problem."""

    def __init__(self, problem: Problem, unknowns: Unknowns, regulariser: Regulariser) -> None:
        self._problem, self._unknowns, self._regulariser = problem, unknowns, regulariser
        self._scales = np.where(np.arange(unknowns.basis.shape[1]), _LOSS_SCALE, 1.0)[:, None]
        voxel_count = problem.background_fits[0].receiver_fields.shape[-1]
        self.background = Iterate(np.zeros((len(self._scales), voxel_count)), list(problem.background_fits))
        self._first_step = self._compute_steepest_descent_step()

    def _build_misfit(self, fits: Sequence[Fit]) -> _Misfit:
        weights = 1 / (np.array([fit.misfit for fit in fits]) + _RESIDUAL_FLOOR**2) / len(fits)
        return _Misfit(fits, self._unknowns.basis[: len(fits)], weights)

    def _build_penalty(self, values: Floats) -> _Penalty:
        return _Penalty(self._regulariser.build_matrix(values * self._scales), self._scales**2)

    def _compute_steepest_descent_step(self) -> Floats:
        """Return the best multiple of the back-propagated data. Its penalty stands in for that of an empty image."""
        misfit = self._build_misfit(self.background.fits[:1])
        gradient = misfit.compute_gradient()
        direction = -gradient / (misfit.estimate_diagonal() + np.finfo(np.float32).tiny)
        return np.asarray(
            -direction * np.vdot(gradient, direction) / np.vdot(direction, misfit.apply_hessian(direction))
        )

    def _add_fits(self, iterate: Iterate, frequency_count: int) -> Iterate:
        if not (indices := range(len(iterate.fits), frequency_count)):
            return iterate
        fits = self._problem.fit_permittivity(self._unknowns.compute_permittivity(iterate.values), indices)
        return Iterate(iterate.values, iterate.fits + fits)

    def compute_cost(self, iterate: Iterate, frequency_count: int) -> float:
        """Return the cost, by which the results from different initial images are compared."""
        variation = self._regulariser.compute_total_variation(iterate.values * self._scales) + np.finfo(float).tiny
        misfit = iterate.compute_residual(frequency_count) ** 2 + _RESIDUAL_FLOOR**2
        return float(np.log(misfit) + REFINEMENT.penalty_ratio * np.log(variation))

    def minimise_cost(
        self, iterate: Iterate, frequency_count: int, stage: Stage, report_progress: ProgressCallback = ignore_progress
    ) -> Iterate:
        """Return the image to which `iterate` converges on the lowest `frequency_count` frequencies."""
        iterate, step_length = self._add_fits(iterate, frequency_count), 1.0
        min_images = [self._first_step, iterate.values] if stage.keeps_penalty else [self._first_step]
        min_penalty = max(self._build_penalty(values).evaluate_form(values) for values in min_images)
        for iteration in range(stage.max_iterations):
            values, misfit = iterate.values, self._build_misfit(iterate.fits[:frequency_count])
            penalty = self._build_penalty(values if values.any() else self._first_step)
            alpha = stage.penalty_ratio / (max(penalty.evaluate_form(values), min_penalty) or 1)
            step = self._solve_step(values, misfit, penalty, alpha)
            for _ in range(_MAX_TRIAL_COUNT):
                trial_values = self._unknowns.clip_values(values + step_length * step)
                trial = self._add_fits(Iterate(trial_values, []), frequency_count)
                costs = [
                    misfit.weights @ [fit.misfit for fit in item.fits[:frequency_count]]
                    + alpha * penalty.evaluate_form(item.values)
                    for item in (iterate, trial)
                ]
                if (decrease := costs[0] - costs[1]) > 0:
                    break
                step_length /= _STEP_REDUCTION
            else:
                break
            iterate = trial
            _logger.debug(
                "Gauss-Newton at %d frequencies: step length %.2g, relative residual %.3g",
                frequency_count,
                step_length,
                iterate.compute_residual(frequency_count),
            )
            report_progress((iteration + 1) / stage.max_iterations)
            if decrease < stage.min_decrease * np.sqrt(step_length):
                break
            step_length = min(2 * step_length, 1)
        return iterate

    def _solve_step(self, values: Floats, misfit: _Misfit, penalty: _Penalty, alpha: float) -> Floats:
        """Return the Newton step of Q by preconditioned CG, without the unknowns that press against a bound."""
        gradient = misfit.compute_gradient() + alpha * penalty.apply_matrix(values)
        is_free = np.where(gradient > 0, values > self._unknowns.lower, values < self._unknowns.upper)
        diagonal = misfit.estimate_diagonal() + alpha * penalty.matrix.diagonal() * penalty.squared_scales

        def apply_hessian(vector: Floats) -> Floats:
            change = vector.reshape(values.shape)
            return np.ravel((misfit.apply_hessian(change) + alpha * penalty.apply_matrix(change)) * is_free)

        step, _ = cg(
            LinearOperator((values.size,) * 2, apply_hessian, dtype=float),
            -(gradient * is_free).ravel(),
            rtol=_CG_TOLERANCE,
            maxiter=_MAX_CG_ITERATIONS,
            M=sparse.diags_array(1 / np.maximum(diagonal.ravel(), np.finfo(np.float32).tiny)),
        )
        return np.asarray(step.reshape(values.shape))
