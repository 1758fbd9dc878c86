"""Searches the unit cube of an antenna's parameters for the lowest reflection in a band, in few simulations.

The worst reflection in a band is flat wherever the antenna is detuned, and has a narrow minimum. The complex reflection
at all frequencies says much more: where the resonance is, and how strongly it is coupled. The search therefore fits

    S(t, δ) = N(t, δ) / D(t, δ),    N = Σ_k t^k (a_k + b_k · δ),    D likewise,

where t is the frequency relative to the band, δ the offset of the parameters from the best point, and a and b complex
coefficients. This is exact for one resonance whose frequency and coupling are linear in δ, and for a varied lumped
element. Each step simulates the model's best point within a trust region, which shrinks when the step brings no gain.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from emsim.core.constants import Complexes, Floats, Mask

MATCHED_REFLECTION = 10 ** (-10 / 20)
_MAX_DEGREE = 3
_MAX_FIT_FREQUENCY_COUNT = 40
_REGULARISATION = 1e-3
_MIN_RADIUS = 0.004
_MAX_FAILED_RESTART_COUNT = 3
_MIN_GAIN = 0.01  # a step must promise this relative gain, which is 0.09 dB
_CANDIDATE_COUNT, _ZOOM_COUNT = 400, 8


def create_initial_points(start: Floats) -> Floats:
    """Return `start`, and a Latin hypercube with two points for each parameter."""
    count = 2 * len(start)
    intervals = np.random.default_rng(0).permuted(np.tile(np.arange(count), (len(start), 1)), axis=1)
    return np.vstack([start, (intervals.T + 0.5) / count])


@dataclass
class MatchSearch:
    frequencies_hz: Floats
    in_band: Mask
    goal: float
    """The magnitude of the reflection at which the search ends."""
    points: list[Floats] = field(default_factory=list)
    reflections: list[Complexes | None] = field(default_factory=list)
    """For each point, the reflection with the axes (view, frequency), or None if its simulation failed."""

    def add_run(self, point: Floats, reflection: Complexes | None) -> None:
        self.points.append(point)
        self.reflections.append(reflection)

    def compute_costs(self) -> Floats:
        """Return the worst magnitude in the band for each point. It is infinite for a failed run."""
        return np.array([np.inf if s is None else np.abs(s[:, self.in_band]).max() for s in self.reflections])

    def iterate_points(self) -> Iterator[Floats]:
        """Yield the points to simulate. The caller adds each run before it takes the next point.

        A descent that ends unmatched is followed by another, from the point that is furthest from all earlier ones. The
        search gives up after `_MAX_FAILED_RESTART_COUNT` successive ones without a gain, for each parameter.
        """
        rng, failed_count, best_cost = np.random.default_rng(0), 0, np.inf
        centre_index = int(np.argmin(self.compute_costs()))
        while self.compute_costs().min() > self.goal:
            if self.reflections[centre_index] is not None:
                yield from self._iterate_descent(centre_index, rng)
            previous_cost, best_cost = best_cost, float(self.compute_costs().min())
            failed_count = 0 if best_cost < (1 - _MIN_GAIN) * previous_cost else failed_count + 1
            is_exhausted = failed_count >= _MAX_FAILED_RESTART_COUNT * len(self.points[0])
            if is_exhausted or best_cost <= max(self.goal, MATCHED_REFLECTION):
                return
            candidates = rng.random((_CANDIDATE_COUNT, len(self.points[0])))
            yield candidates[np.argmax(self._measure_distances(candidates).min(axis=1))]
            centre_index = len(self.points) - 1

    def _measure_distances(self, candidates: Floats) -> Floats:
        """Return the maximum norm of the offset of each candidate from each simulated point."""
        return np.asarray(np.abs(candidates[:, None] - np.array(self.points)).max(axis=2))

    def _iterate_descent(self, centre_index: int, rng: np.random.Generator) -> Iterator[Floats]:
        radius = 0.5
        while radius >= _MIN_RADIUS and (cost := self.compute_costs()[centre_index]) > self.goal:
            centre = self.points[centre_index]
            point, predicted_cost = self._minimise_model(self._fit_model(centre_index, radius), centre, radius, rng)
            if predicted_cost > (1 - _MIN_GAIN) * cost:
                radius /= 2  # a more local model may still find a gain
                continue
            yield point
            new_cost, step = self.compute_costs()[-1], np.abs(point - centre).max()
            if new_cost < cost:
                centre_index = len(self.points) - 1
            is_well_predicted = cost - new_cost > 0.3 * (cost - predicted_cost)
            radius = min(max(2 * step, radius / 2), 0.5) if is_well_predicted else min(radius, 2 * step) * 0.7

    def _fit_model(self, centre_index: int, radius: float) -> Callable[[Floats], Floats]:
        """Return a function from points to the model's worst magnitude in the band. It is exact at the centre."""
        indices = [index for index, reflection in enumerate(self.reflections) if reflection is not None]
        centre, reflections = self.points[centre_index], np.array([self.reflections[index] for index in indices])
        offsets = np.array(self.points)[indices] - centre
        point_weights = 1 / (1 + (np.linalg.norm(offsets, axis=1) / radius) ** 2)

        # The frequencies that matter are those from which a step within the trust region can move a resonance.
        band_hz = self.frequencies_hz[self.in_band]
        width_hz = max(np.ptp(band_hz), 0.05 * band_hz.mean(), 0.4 * radius * band_hz.mean())
        t = (self.frequencies_hz - band_hz.mean()) / width_hz
        band_indices = _subsample_indices(np.flatnonzero(self.in_band))
        fit_indices = np.union1d(band_indices, _subsample_indices(np.flatnonzero(np.abs(t) < 3)))
        powers = t[:, None] ** np.arange(min(_MAX_DEGREE, (len(fit_indices) - 1) // 2) + 1)

        def build_basis(offsets: Floats, frequency_indices: np.ndarray) -> Floats:
            """The axes are (point, frequency, coefficient)."""
            terms = np.column_stack([np.ones(len(offsets)), offsets / radius])
            basis = terms[:, None, :, None] * powers[frequency_indices, None, :]
            return np.asarray(basis.reshape(len(offsets), len(frequency_indices), -1))

        weights = point_weights[:, None] / (1 + t[fit_indices] ** 2)
        basis = build_basis(offsets, fit_indices)
        fits = [_fit_rational(basis, view[:, fit_indices], weights) for view in reflections.swapaxes(0, 1)]
        numerators, denominators = np.transpose(fits, (1, 2, 0))

        def evaluate_model(points: Floats) -> Complexes:
            basis = build_basis(points - centre, band_indices)
            return np.asarray((basis @ numerators) / (basis @ denominators))

        correction = reflections[indices.index(centre_index)][:, band_indices].T - evaluate_model(centre[None])
        return lambda points: np.abs(evaluate_model(points) + correction).max(axis=(1, 2))

    def _minimise_model(
        self, predict_costs: Callable[[Floats], Floats], centre: Floats, radius: float, rng: np.random.Generator
    ) -> tuple[Floats, float]:
        """Return the best of random points in the trust region, in boxes that shrink around the best so far.

        A point is excluded if it repeats a run, or if the nearest run failed. Of equally good points, such as those on
        a curve of perfect matches, the nearest to the centre is preferred.
        """
        has_failed = np.isinf(self.compute_costs())
        lower, upper = np.maximum(centre - radius, 0), np.minimum(centre + radius, 1)
        best_point, best_score, best_cost = centre, np.inf, np.inf
        for half_width in 1.2 * radius * 0.5 ** np.arange(_ZOOM_COUNT):
            points = np.clip(
                best_point + half_width * rng.uniform(-1, 1, (_CANDIDATE_COUNT, len(centre))), lower, upper
            )
            distances, costs = self._measure_distances(points), predict_costs(points)
            scores = np.maximum(costs, self.goal / 4) + 0.02 * np.linalg.norm(points - centre, axis=1)
            scores[(distances.min(axis=1) < _MIN_RADIUS / 4) | has_failed[distances.argmin(axis=1)]] = np.inf
            if scores[index := np.argmin(scores)] < best_score:
                best_point, best_score, best_cost = points[index], scores[index], costs[index]
        return best_point, float(best_cost)


def _subsample_indices(indices: np.ndarray) -> np.ndarray:
    """Return at most `_MAX_FIT_FREQUENCY_COUNT` evenly spaced `indices`, with the first and the last."""
    positions = np.linspace(0, len(indices) - 1, min(len(indices), _MAX_FIT_FREQUENCY_COUNT))
    return np.asarray(indices[positions.round().astype(int)])


def _fit_rational(basis: Floats, values: Complexes, weights: Floats) -> tuple[Complexes, Complexes]:
    """Return the coefficients n and d that minimise |w (B n / B d - S)|², where S is `values`, B `basis`, w `weights`.

    Each iteration solves the linear problem |w (B n - S B d) / B d'|², with d' from the previous iteration and the mean
    of B d fixed at 1. Tikhonov regularisation selects the smallest coefficients where the runs leave them open.
    """
    basis, values, weights = basis.reshape(values.size, -1), values.ravel(), weights.ravel()
    matrix = np.hstack([basis, -values[:, None] * basis])
    size = basis.shape[1]
    constraint = np.zeros(2 * size)
    constraint[size] = 1
    row_weights = weights
    for _ in range(4):
        weighted_matrix = matrix * (row_weights / np.linalg.norm(row_weights))[:, None]
        normal_matrix = weighted_matrix.conj().T @ weighted_matrix + _REGULARISATION**2 * np.eye(2 * size)
        coefficients = np.linalg.solve(normal_matrix, constraint)
        magnitudes = np.abs(basis @ coefficients[size:])
        row_weights = weights / (magnitudes + 1e-3 * magnitudes.max())
    return coefficients[:size], coefficients[size:]
