"""Replaces the dipoles of a few current modes by fewer dipoles that radiate the same fields."""

import numpy as np

from emsim.acceleration.equivalent_sources.dipoles import FieldSamples, Medium
from emsim.core.constants import Complexes, Floats

_TOLERANCE = 2e-3  # of a mode's field, divided by its weight
_MAX_ERROR_FACTOR = 3  # times the tolerance, at any frequency
_TRIAL_FREQUENCY_COUNT = 3
_MIN_POINT_COUNT = 150  # on each of the two boxes on which the fields are matched
_FAR_BOX_DIAGONALS = 3
_RANK_TOLERANCE = 1e-5  # of float32 Green's functions


def select_skeleton(
    medium: Medium, nodes_mm: Floats, modes: Complexes, mode_weights: Floats, distance_mm: float
) -> tuple[Floats, Complexes]:
    """Return a subset of `nodes_mm`, and moments there with the fields of `modes` beyond `distance_mm` from their box.

    Simultaneous orthogonal matching pursuit picks the nodes, and least squares gives the moments. By the uniqueness
    theorem, fields that agree on a closed surface also agree outside it.
    """
    bounds_mm, rng, groups = np.array([nodes_mm.min(axis=0), nodes_mm.max(axis=0)]), np.random.default_rng(0), []
    for offset_mm in (distance_mm, distance_mm + _FAR_BOX_DIAGONALS * np.linalg.norm(np.ptp(bounds_mm, axis=0))):
        half_widths_mm = np.ptp(bounds_mm, axis=0) / 2 + offset_mm
        directions = rng.standard_normal((max(len(nodes_mm), _MIN_POINT_COUNT), 3))
        groups.append(bounds_mm.mean(axis=0) + half_widths_mm * directions / np.abs(directions).max(axis=1)[:, None])
    samples = FieldSamples.from_points(np.concatenate(groups))

    def build_system(frequency_index: int) -> tuple[Complexes, Complexes, Floats]:
        """Return the Green's matrix with unit rows, the modes' weighted fields, and the scale of each of those."""
        matrix = medium.build_green_matrix(samples, nodes_mm, frequency_index)
        matrix /= np.linalg.norm(matrix, axis=1, keepdims=True)
        fields = matrix @ modes[frequency_index]
        scales = mode_weights / np.linalg.norm(fields, axis=0).clip(1e-300)
        return matrix, fields * scales, scales

    trial_indices = np.unique(np.linspace(0, len(modes) - 1, _TRIAL_FREQUENCY_COUNT).astype(int))
    matrices, residuals, _ = map(np.array, zip(*map(build_system, trial_indices), strict=True))
    selected_nodes, min_energies = list[int](), _RANK_TOLERANCE**2 * np.sum(np.abs(matrices) ** 2, axis=1)
    while np.linalg.norm(residuals, axis=1).max() > _TOLERANCE:
        if len(selected_nodes) > len(nodes_mm) // 2:
            return nodes_mm, modes
        energies = np.sum(matrices.real**2 + matrices.imag**2, axis=1) + min_energies
        scores = np.sum(np.abs(residuals.conj().mT @ matrices) ** 2, axis=1) / energies
        selected_nodes.append(int(scores.reshape(-1, len(nodes_mm)).sum(axis=0).argmax()))
        basis = np.linalg.qr(matrices[..., selected_nodes[-1] :: len(nodes_mm)])[0]
        matrices -= basis @ (basis.conj().mT @ matrices)
        residuals -= basis @ (basis.conj().mT @ residuals)
    columns, moments = (len(nodes_mm) * np.arange(3)[:, None] + selected_nodes).ravel(), []
    for frequency_index in range(len(modes)):
        matrix, fields, scales = build_system(frequency_index)
        solution = np.linalg.lstsq(matrix[:, columns], fields, _RANK_TOLERANCE)[0]
        if np.linalg.norm(matrix[:, columns] @ solution - fields, axis=0).max() > _MAX_ERROR_FACTOR * _TOLERANCE:
            return nodes_mm, modes
        moments.append(solution / scales)
    return nodes_mm[selected_nodes], np.array(moments)
