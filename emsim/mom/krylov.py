"""B A⁻¹ Bᵀ for a complex-symmetric A, from one block Krylov space for all rows of B.

B is first truncated to its numerical rank. Block conjugate-orthogonal CG, with orthonormalised residuals, then solves
for that basis. For approximate solutions X with the residual R = B - X A,

    B Xᵀ + X Bᵀ - X A Xᵀ = B A⁻¹ Bᵀ - R A⁻¹ Rᵀ

The error of the left side is quadratic in R, so a residual of 1e-3 gives six digits. All quantities are dimensionless.
`alpha`, `beta` and `rho` are CG's step length, direction update and residual product, as matrices.

The first axis of every array indexes a batch of systems. Each system has its own rank and termination test, so its
result is independent of the batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from scipy.linalg.lapack import zgelsy

from emsim.core.constants import Complexes, Floats, Integers, Mask
from emsim.mom.arrays import CPU_BACKEND, ArrayBackend

Vectors = Any
"""(system, row, unknown), on the device."""


@dataclass(frozen=True)
class Coupling:
    matrix: Complexes
    error: float
    """The estimated relative error, in the Frobenius norm with every row of B scaled to one."""
    iteration_count: int
    solutions: Complexes | None = None
    """The rows of B A⁻¹, if they are requested. Their relative error is about the square root of `error`."""


def solve_couplings(
    apply_matrix: Callable[[Vectors], Vectors],
    excitations: Vectors,
    receivers: Integers,
    transmitters: Integers,
    tolerance: float,
    max_iterations: int,
    backend: ArrayBackend = CPU_BACKEND,
    returns_solutions: bool = False,
) -> list[Coupling]:
    """Return the block (receivers, transmitters) of B A⁻¹ Bᵀ for each system.

    `apply_matrix` multiplies by A. `excitations` is B, and is scaled in place. If the rank truncation limits the
    accuracy, the solve is repeated with a lower threshold.
    """
    row_scales = np.maximum(backend.to_host(abs(excitations).max(axis=2)), np.finfo(excitations.dtype).tiny)
    excitations /= backend.module.asarray(row_scales[..., None])
    iteration = _BlockIteration(apply_matrix, excitations, receivers, transmitters, backend)
    rank_thresholds = np.full(len(row_scales), tolerance / 10)
    while True:
        matrices, errors, iteration_counts, is_rank_limited, get_solutions = iteration.solve_systems(
            rank_thresholds, tolerance, max_iterations
        )
        if not (is_rank_limited := is_rank_limited & (rank_thresholds >= 1e3 * np.finfo(float).eps)).any():
            matrices *= row_scales[:, receivers, None].astype(float) * row_scales[:, None, transmitters]
            solutions = get_solutions() * row_scales[..., None] if returns_solutions else [None] * len(matrices)
            return list(map(Coupling, matrices, errors.tolist(), iteration_counts.tolist(), solutions))
        rank_thresholds[is_rank_limited] /= 100


@dataclass(frozen=True)
class _BlockIteration:
    apply_matrix: Callable[[Vectors], Vectors]
    rows: Vectors
    receivers: Integers
    transmitters: Integers
    backend: ArrayBackend

    def solve_systems(
        self, rank_thresholds: Floats, tolerance: float, max_iterations: int
    ) -> tuple[Complexes, Floats, Integers, Mask, Callable[[], Complexes]]:
        """Return each system's matrix, error and iteration count, and whether its rank truncation limits the error.

        The last item is a function that returns the solutions.
        """
        rows, combine_rows, multiply_bilinear = self.rows, self._combine_rows, self._multiply_bilinear
        basis, coefficients = self._truncate_rank(rank_thresholds)  # rows ≈ coefficients @ basis
        truncation = rows - combine_rows(coefficients, basis)
        truncation_bound = self._compute_block_bound(self._compute_gram_matrix(truncation))
        residual, direction, solution = basis, basis, self.backend.module.zeros_like(basis)
        residual_factor = np.eye(basis.shape[1], dtype=complex)  # R = residual_factor @ residual
        rho = multiply_bilinear(residual, residual)
        basis_coupling = np.zeros_like(rho)  # the current estimate of basis A⁻¹ basisᵀ
        residual_bound = self._compute_block_bound(coefficients @ coefficients.conj().mT)
        inverse_norm = np.ones(len(rank_thresholds))
        is_active, iteration_counts = np.ones(len(rank_thresholds), bool), np.zeros(len(rank_thresholds), int)
        for iteration in count(1):
            a_direction = self.apply_matrix(direction)
            alpha = _solve_least_squares(multiply_bilinear(direction, a_direction), rho).mT * is_active[:, None, None]
            solution += combine_rows(residual_factor @ alpha, direction)
            update = residual_factor @ alpha @ rho @ residual_factor.mT
            basis_coupling += update
            # The update of S divided by the previous squared residual is a sample of the norm of A⁻¹.
            update_norm = self._compute_block_norm(coefficients @ update @ coefficients.mT)
            norm_sample = update_norm / np.where(is_active, residual_bound, 1)
            norm_estimate = np.maximum(np.maximum(0.3, 0.7 * inverse_norm), norm_sample)
            inverse_norm = np.where(is_active, norm_estimate, inverse_norm)
            iteration_counts = iteration_counts + is_active
            residual = residual - combine_rows(alpha, a_direction)
            gram = self._compute_gram_matrix(residual)
            row_factor = coefficients @ residual_factor
            residual_bound = self._compute_block_bound(row_factor @ gram @ row_factor.conj().mT)
            coupling_norm = self._compute_block_norm(coefficients @ basis_coupling @ coefficients.mT)
            is_active &= inverse_norm * residual_bound > tolerance / 2 * coupling_norm
            if iteration >= max_iterations or not is_active.any():
                break
            residual, scale_factor = self._orthonormalise_rows(residual, gram)
            residual_factor = residual_factor @ scale_factor
            previous_rho, rho = rho, multiply_bilinear(residual, residual)
            beta = _solve_least_squares(previous_rho, scale_factor @ rho).mT * is_active[:, None, None]
            direction = combine_rows(beta, direction)
            direction += residual

        a_solution, double_solution = basis - combine_rows(residual_factor, residual), solution.astype(complex)
        cross_term = multiply_bilinear(rows, double_solution) @ coefficients.mT
        matrix = (
            cross_term
            + cross_term.mT
            - coefficients @ multiply_bilinear(double_solution, a_solution) @ coefficients.mT
            + multiply_bilinear(truncation, truncation)
        )
        matrix = (matrix + matrix.mT) / 2

        # The recursive residual can drift from the true one. A product with a random sum of the rows measures that.
        random_weights = np.exp(2j * np.pi * np.random.default_rng(0).random((1, rows.shape[1]))) @ coefficients
        drift = combine_rows(random_weights, a_solution) - self.apply_matrix(combine_rows(random_weights, solution))
        block_fraction = np.sqrt(len(self.receivers) * len(self.transmitters)) / rows.shape[1]
        drift_error = block_fraction * np.linalg.matrix_norm(coefficients @ multiply_bilinear(double_solution, drift))
        block_norm = self._compute_block_norm(matrix)
        errors = (inverse_norm * (residual_bound + truncation_bound) + drift_error) / block_norm
        is_rank_limited = (errors > tolerance) & (inverse_norm * truncation_bound > tolerance * block_norm / 4)
        return (
            matrix[:, self.receivers[:, None], self.transmitters],
            errors,
            iteration_counts,
            is_rank_limited,
            lambda: self.backend.to_host(combine_rows(coefficients, solution)),
        )

    def _combine_rows(self, coefficients: Complexes, vectors: Vectors) -> Vectors:
        return self.backend.module.asarray(coefficients.astype(self.rows.dtype)) @ vectors

    def _multiply_bilinear(self, left: Vectors, right: Vectors) -> Complexes:
        return self.backend.to_host(left @ right.swapaxes(1, 2)).astype(complex)

    def _compute_gram_matrix(self, vectors: Vectors) -> Complexes:
        return self._multiply_bilinear(vectors, vectors.conj())

    def _compute_block_norm(self, matrices: Complexes) -> Floats:
        """Return the Frobenius norm of the block (receivers, transmitters) of each matrix."""
        return np.asarray(np.linalg.matrix_norm(matrices[:, self.receivers[:, None], self.transmitters]))

    def _compute_block_bound(self, gram: Complexes) -> Floats:
        """Return an upper bound on the norm of the block (receivers, transmitters) of R Rᵀ, from `gram` = R Rᴴ."""
        receiver_norm, transmitter_norm = (
            np.linalg.matrix_norm(gram[:, indices[:, None], indices]) for indices in (self.receivers, self.transmitters)
        )
        return np.asarray(np.sqrt(receiver_norm * transmitter_norm))

    def _truncate_rank(self, rank_thresholds: Floats) -> tuple[Vectors, Complexes]:
        """Return an orthonormal basis and the coefficients with B ≈ coefficients @ basis.

        The basis spans the eigenvectors of B Bᴴ whose eigenvalues exceed `rank_thresholds` times the largest.
        """
        eigenvalues, eigenvectors = np.linalg.eigh(self._compute_gram_matrix(self.rows.astype(complex)))
        eigenvalues, eigenvectors = eigenvalues[:, ::-1], eigenvectors[..., ::-1]
        keep_mask = eigenvalues > rank_thresholds[:, None] * eigenvalues[:, :1]
        # Keep degenerate pairs exp(±jmφ) together: one alone has a zero bilinear norm, which causes a breakdown.
        is_paired = np.pad(eigenvalues[:, 1:] > eigenvalues[:, :-1] / 2, ((0, 0), (1, 0)))
        keep_mask = np.logical_and.accumulate(keep_mask | is_paired, axis=1)
        rank = keep_mask.sum(axis=1).max()
        eigenvectors = (eigenvectors * keep_mask[:, None])[..., :rank]
        singular_values = np.sqrt(np.where(keep_mask, eigenvalues, 1))[:, None, :rank]
        return self._combine_rows((eigenvectors / singular_values).conj().mT, self.rows), eigenvectors * singular_values

    def _orthonormalise_rows(self, vectors: Vectors, gram: Complexes) -> tuple[Vectors, Complexes]:
        """Return orthonormal Q and T with vectors = T Q. A null direction stays small, to avoid amplifying noise."""
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        float_info = np.finfo(vectors.dtype)
        min_eigenvalue = float_info.eps * eigenvalues[:, -1:] + float_info.tiny
        singular_values = np.sqrt(np.maximum(eigenvalues, min_eigenvalue))[:, None]
        return self._combine_rows((eigenvectors / singular_values).conj().mT, vectors), eigenvectors * singular_values


def _solve_least_squares(matrices: Complexes, right_hand_sides: Complexes) -> Complexes:
    """Solve each least-squares problem by QR with column pivoting, at a third of the cost of an SVD."""
    matrix_order = matrices.shape[1]
    problems = zip(matrices, right_hand_sides, strict=True)
    return np.array(
        [zgelsy(*problem, np.zeros(matrix_order, np.int32), 1e-14, 66 * matrix_order + 64)[1] for problem in problems]
    )
