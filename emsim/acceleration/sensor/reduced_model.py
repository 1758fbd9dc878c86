"""S of the sensor with any body, from that body's response G and a few reference solves.

For each frequency, let a₀ be the sensor's currents with the nearest reference body, and Δ = G - G₀. The currents with
the new body are a = a₀ + d, where (Z - Δ) d = Δ a₀, and Z is the sensor's impedance matrix with the reference body.
Z is not known, but each other reference k gives one product: Z (a_k - a₀) = (G_k - G₀) a_k. Galerkin's method finds
d in the span of those differences. The change of S is then

    -4 ΔS = a₀ᵀ Δ a₀ + dᵀ Δ a₀ + a₀ᵀ Δ d - dᵀ (Z - Δ) d

which is stationary about the exact d. Currents are weights of the patterns for 1 W incident, so aᵀ G a is in watts.
"""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np

from emsim.core.constants import Complexes

_MIN_DIFFERENCE = 3e-3  # relative to the currents; a smaller difference between references is their numerical error


class Prediction(NamedTuple):
    s: Complexes
    """(frequency, receiver, transmitter)"""
    currents: Complexes
    """(frequency, pattern, transmitter)"""


@dataclass(frozen=True, eq=False)
class ReducedModel:
    """The references' S, currents and responses. The first axis of each array is the reference."""

    s: Complexes
    currents: Complexes
    responses: Complexes
    """(reference, frequency, driven pattern, pattern). Only the first, dominant patterns are driven."""

    def select_references(self, indices: list[int]) -> Self:
        return replace(self, s=self.s[indices], currents=self.currents[indices], responses=self.responses[indices])

    def find_nearest_reference(self, response: Complexes) -> tuple[int, float]:
        """Return the index of the reference with the most similar response, and the norm of Δ a₀."""
        fields = _expand_response(response - self.responses) @ self.currents
        distances = np.linalg.norm(fields.reshape(len(fields), -1), axis=1)
        return int(distances.argmin()), float(distances.min())

    def predict_result(self, response: Complexes, base_index: int) -> Prediction:
        """Return S and the currents for a body with `response`, as a change from the reference `base_index`."""
        base, change = self.currents[base_index], _expand_response(response - self.responses[base_index])
        basis, impedance_products = self._build_basis(base_index)
        loaded_products, field = impedance_products - change @ basis, change @ base
        # The conjugate test functions make the matrix passive, and so nonsingular. Unused columns are zero.
        is_unused = ~basis.any(axis=1)
        matrix = basis.conj().mT @ loaded_products + is_unused[:, None] * np.eye(basis.shape[2])
        weights = np.linalg.solve(matrix, basis.conj().mT @ field)
        correction = basis @ weights
        reaction = (base + 2 * correction).mT @ field - correction.mT @ loaded_products @ weights
        return Prediction(self.s[base_index] - (reaction + reaction.mT) / 8, base + correction)

    def estimate_spread(self, response: Complexes, base_index: int) -> float:
        """Return the largest relative change of S from omitting one reference other than the base."""
        expected, indices, spread = self.predict_result(response, base_index).s, range(len(self.s)), 0.0
        for omitted_index in indices if len(indices) > 2 else ():
            if omitted_index != base_index:
                model = self.select_references([base_index, *sorted(set(indices) - {base_index, omitted_index})])
                spread = max(spread, compute_peak_error(model.predict_result(response, 0).s, expected))
        return spread

    def measure_consistency(self) -> tuple[float, float]:
        """Return the largest relative change of S between two references, and the largest error of its prediction.

        Reciprocity gives -4 (S_k - S_l) = a_lᵀ (G_k - G_l) a_k exactly. Its error is the disagreement between the mesh
        of the references and those of the bodies about the field in the bodies.
        """
        changes, errors = [0.0], [0.0]
        for first, second in combinations(range(len(self.s)), 2):
            field = _expand_response(self.responses[second] - self.responses[first]) @ self.currents[second]
            changes.append(compute_peak_error(self.s[first], self.s[second]))
            errors.append(compute_peak_error(self.s[first] - self.currents[first].mT @ field / 4, self.s[second]))
        return max(changes), max(errors)

    def _build_basis(self, base_index: int) -> tuple[Complexes, Complexes]:
        """Return orthonormal vectors U (frequency, pattern, vector) that span the currents' differences, and Z U."""
        differences = np.concatenate(self.currents - self.currents[base_index], axis=-1)
        products = np.concatenate(
            _expand_response(self.responses - self.responses[base_index]) @ self.currents, axis=-1
        )
        basis, values, right_vectors = np.linalg.svd(differences, full_matrices=False)
        is_kept = values > _MIN_DIFFERENCE * np.linalg.matrix_norm(self.currents[base_index])[:, None]
        inverse_values = np.divide(1, values, out=np.zeros_like(values), where=is_kept)
        return basis * is_kept[:, None], products @ right_vectors.conj().mT * inverse_values[:, None]


def _expand_response(rows: Complexes) -> Complexes:
    """Return the symmetric matrix with the first `rows` (..., driven pattern, pattern), and zero in the other block."""
    driven_count, pattern_count = rows.shape[-2:]
    matrix = np.zeros((*rows.shape[:-2], pattern_count, pattern_count), complex)
    matrix[..., :driven_count, :] = rows
    matrix[..., :driven_count, :driven_count] /= 2
    return np.asarray(matrix + matrix.mT)


def compute_peak_error(actual: Complexes, expected: Complexes) -> float:
    """Return the largest Frobenius norm of the error at any frequency, relative to the rms norm over the band."""
    rms_norm = np.linalg.norm(expected) / np.sqrt(len(expected))
    return float(np.linalg.matrix_norm(actual - expected).max() / rms_norm)
