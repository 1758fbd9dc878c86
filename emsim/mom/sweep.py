"""An adaptive frequency sweep, by barycentric rational interpolation with one denominator for all entries.

    S(x) ≈ Σ w_i·S(x_i) / (x - x_i)  /  Σ w_i / (x - x_i)

x is the frequency over the highest one, and x_i are the support nodes. The weights w are the right singular vector,
with the smallest singular value, of the Loewner matrix (S(x_j) - S(x_i)) / (x_j - x_i) over the other solved
frequencies x_j. That minimises the linearised error at the x_j.

Three interpolants use different thirds of the solved frequencies as x_j. The next solves are at the frequencies where
they differ most. One interpolant may have a spurious pole, so the result is the mean of the two that agree best.
"""

from collections.abc import Callable

import numpy as np

from emsim.core.constants import Complexes, Floats, Integers
from emsim.scene.solution import ProgressCallback

MIN_INTERPOLATED_FREQUENCIES = 40
_INITIAL_SOLVE_COUNT = 12
_SKETCH_SIZE = 12  # random linear combinations of the entries, which have the same poles as the entries
_MAX_NODE_COUNT = 400  # above this, the fit costs more time than it saves


def sweep_frequencies(
    solve_frequency: Callable[[int], Complexes],
    frequencies_hz: Floats,
    wavenumbers: Complexes,
    paths_mm: Floats,
    tolerance: float,
    report_progress: ProgressCallback,
) -> tuple[Complexes, float]:
    """Return the matrices at all frequencies, and the estimated relative error of the interpolation.

    `solve_frequency` takes a frequency index. The phase exp(-j·Re(k)·d), for `wavenumbers` k in rad/mm and `paths_mm`
    d, is removed before interpolation. If `tolerance` is 0, every frequency is solved.
    """
    frequency_count = len(frequencies_hz)
    matrices, is_solved = np.zeros((frequency_count, *paths_mm.shape), complex), np.zeros(frequency_count, bool)

    def solve_and_store(index: int) -> None:
        matrices[index], is_solved[index] = solve_frequency(index), True

    if frequency_count >= MIN_INTERPOLATED_FREQUENCIES and tolerance:
        random_phases = np.random.default_rng(0).random((paths_mm.size, min(_SKETCH_SIZE, paths_mm.size)))
        sketch_matrix = np.exp(2j * np.pi * random_phases)
        sketch = np.zeros((frequency_count, random_phases.shape[1]), complex)
        x = frequencies_hz / frequencies_hz[-1]

        def compute_path_phase(index: int | slice | Integers) -> Complexes:
            return np.asarray(np.exp(-1j * np.multiply.outer(wavenumbers[index].real, paths_mm)))

        initial_hz = np.linspace(frequencies_hz[0], frequencies_hz[-1], _INITIAL_SOLVE_COUNT)
        next_indices = list(np.unique(frequencies_hz.searchsorted(initial_hz).clip(0, frequency_count - 1)))
        error, is_validated, prediction = np.inf, False, sketch
        while is_solved.sum() < min(0.8 * frequency_count, _MAX_NODE_COUNT):
            for index in next_indices:
                solve_and_store(index)
                sketch[index] = (matrices[index] / compute_path_phase(index)).ravel() @ sketch_matrix
            if not sketch.any():
                break
            if np.isfinite(error):
                actual = sketch[next_indices]
                absolute_errors = np.linalg.norm(prediction[next_indices] - actual, axis=1)
                prediction_errors = absolute_errors / np.linalg.norm(actual, axis=1)
                is_validated = bool(prediction_errors.max() <= tolerance)
            nodes = np.flatnonzero(is_solved)
            operator, errors = _build_interpolation_matrix(x, nodes, sketch[nodes])
            error, prediction = float(errors.max()), operator @ sketch[nodes]
            if error <= tolerance and is_validated:
                deembedded_matrices = (matrices[nodes] / compute_path_phase(nodes)).reshape(len(nodes), -1)
                return (operator @ deembedded_matrices).reshape(matrices.shape) * compute_path_phase(slice(None)), error
            intervals = [
                interval for interval in np.split(np.arange(frequency_count), nodes) if not is_solved[interval].all()
            ]
            candidates = sorted(
                (interval[errors[interval].argmax()] for interval in intervals), key=lambda index: -errors[index]
            )
            next_indices = [index for index in candidates[: 2 + len(nodes) // 16] if not is_solved[index]]
            next_indices = next_indices or [int(is_solved.argmin())]
            report_progress(min(0.95, max(len(nodes) / frequency_count, np.log(min(error, 1)) / np.log(tolerance))))
    for index in np.flatnonzero(~is_solved).tolist():
        solve_and_store(index)
        report_progress(is_solved.mean())
    return matrices, 0.0


def _build_interpolation_matrix(x: Floats, nodes: Integers, samples: Complexes) -> tuple[Complexes, Floats]:
    """Return the matrix that maps the values at `nodes` to those at all `x`, and its relative error at each `x`."""
    sample_norms, node_groups = np.linalg.norm(samples, axis=1) + 1e-300, np.arange(len(nodes)) % 3
    # Low-rank samples give few equations per frequency, so two thirds of the nodes are then used for the fit.
    is_low_rank = np.count_nonzero(np.linalg.svd(samples / sample_norms[:, None], compute_uv=False) > 1e-3) < 4
    operators = np.zeros((3, len(x), len(nodes)), complex)
    for group, operator in enumerate(operators):
        is_support = (node_groups == group) == is_low_rank
        cauchy = 1 / (x[:, None] - x[nodes[is_support]] + 1e-30)
        scaled_cauchy = cauchy[nodes[~is_support]] / sample_norms[~is_support, None]
        loewner = (samples[~is_support, :, None] - samples[is_support].T) * scaled_cauchy[:, None]
        matrix = loewner.reshape(-1, is_support.sum())
        column_norms = np.linalg.norm(matrix, axis=0) + 1e-300
        terms = cauchy * (np.linalg.svd(np.linalg.qr(matrix / column_norms, "r"))[2][-1].conj() / column_norms)
        operator[:, is_support] = terms / terms.sum(axis=1, keepdims=True)
    predictions = operators @ samples
    pair_distances = np.linalg.norm(predictions - np.roll(predictions, 1, axis=0), axis=2)
    best_pair, rows = pair_distances.argmin(axis=0), np.arange(len(x))
    operator = (operators[best_pair, rows] + operators[best_pair - 1, rows]) / 2
    operator[nodes] = np.eye(len(nodes))
    errors = pair_distances.min(axis=0) / np.interp(x, x[nodes], sample_norms)
    errors[nodes] = 0
    return operator, errors
