"""Metrics and their bootstrap confidence intervals. A metric that is undefined for its input is NaN.

Each function is named as its score is in reports and model files.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from emsim.core.constants import Array, Floats
from emsim.geometry.solids import compute_uniform_directions

TUMOUR_THRESHOLD = 0.15
"""The tumour-maps study classifies a slice as diseased if any pixel's probability exceeds this."""
_MAP_AXES = (-2, -1)


class Estimate(NamedTuple):
    """A score and its 95 % confidence interval."""

    value: float
    low: float
    high: float


def bootstrap(
    score: Callable[..., float | np.floating], *columns: Array, groups: Array | None = None, draws: int = 2000
) -> Estimate:
    """Return `score(*columns)` and its percentile interval, from `draws` resamplings of whole groups.

    Resamplings on which the score is undefined are omitted.
    """
    if not len(columns[0]):
        return Estimate(np.nan, np.nan, np.nan)
    groups = np.arange(len(columns[0])) if groups is None else groups
    sorted_rows = np.argsort(groups, kind="stable")
    _, group_starts, group_sizes = np.unique(groups[sorted_rows], return_index=True, return_counts=True)
    rng, scores = np.random.default_rng(0), np.empty(draws)
    for draw_index in range(draws):
        group_indices = rng.integers(len(group_starts), size=len(group_starts))
        sizes = group_sizes[group_indices]
        ends = sizes.cumsum()
        rows = sorted_rows[np.repeat(group_starts[group_indices] + sizes - ends, sizes) + np.arange(ends[-1])]
        scores[draw_index] = score(*(column[rows] for column in columns))
    scores = scores[np.isfinite(scores)]
    lower_bound, upper_bound = np.percentile(scores, [2.5, 97.5]) if scores.size else (np.nan, np.nan)
    return Estimate(float(score(*columns)), float(lower_bound), float(upper_bound))


def _compute_true_fraction(flags: Array) -> float:
    return float(flags.mean()) if flags.size else np.nan


def accuracy(y_true: Array, y_pred: Array) -> float:
    return _compute_true_fraction(y_true == y_pred)


def sensitivity(y_true: Array, y_pred: Array) -> float:
    return _compute_true_fraction(y_pred[y_true == 1] == 1)


def specificity(y_true: Array, y_pred: Array) -> float:
    return _compute_true_fraction(y_pred[y_true == 0] == 0)


def balanced_accuracy(y_true: Array, y_pred: Array) -> float:
    """Return the mean recall of the classes in `y_true`. It is undefined for fewer than two classes."""
    recalls = [_compute_true_fraction(y_pred[y_true == label] == label) for label in np.unique(y_true)]
    return float(np.mean(recalls)) if len(recalls) > 1 else np.nan


def f1_score(y_true: Array, y_pred: Array) -> float:
    positive_count = np.count_nonzero(y_true) + np.count_nonzero(y_pred)
    return float(2 * np.count_nonzero(np.logical_and(y_true, y_pred)) / positive_count) if positive_count else np.nan


def balance_rate(y_true: Array, y_pred: Array) -> float:
    """Return the breast-density study's (2 - Se - Sp) + |Se - Sp|, for the sensitivity Se and the specificity Sp.

    A perfect classifier scores 0, and uniformly random predictions score 1.
    """
    se, sp = sensitivity(y_true, y_pred), specificity(y_true, y_pred)
    return 2 - se - sp + abs(se - sp)


def majority_vote(y_pred: Array, case_ids: Array) -> Array:
    """Return the majority of the binary predictions of each case, in order of case ID.

    A case's first prediction breaks a tie. A constant would favour the class whose signals are less consistent.
    """
    _, first_rows, case_indices = np.unique(case_ids, return_index=True, return_inverse=True)
    vote_margin = 2 * np.bincount(case_indices, y_pred) - np.bincount(case_indices)
    return np.where(vote_margin == 0, y_pred[first_rows] > 0, vote_margin > 0)


def rmse(y_true: Array, y_pred: Array) -> float:
    return float(np.sqrt(np.mean((y_true - y_pred) ** 2)))


def r_squared(y_true: Array, y_pred: Array) -> float:
    return 1 - rmse(y_true, y_pred) ** 2 / float(np.var(y_true)) if np.ptp(y_true) else np.nan


def _divide_or_zero(numerator: Array, denominator: Array) -> Floats:
    return np.asarray(np.divide(numerator, denominator, out=np.zeros(np.shape(numerator)), where=denominator > 0))


def soft_dice(masks: Array, maps: Array) -> Floats:
    """Return 2 Σab / (Σa² + Σb²) over the last two axes, for the mask a and the probability map b."""
    return _divide_or_zero(2 * (masks * maps).sum(_MAP_AXES), (masks**2).sum(_MAP_AXES) + (maps**2).sum(_MAP_AXES))


def ncc(masks: Array, maps: Array) -> Floats:
    """Return the normalised cross-correlation Σab / √(Σa² Σb²) of the zero-mean images a and b; 0 if one is flat."""
    a, b = (image - image.mean(_MAP_AXES, keepdims=True) for image in (masks, maps))
    return _divide_or_zero((a * b).sum(_MAP_AXES), np.sqrt((a**2).sum(_MAP_AXES) * (b**2).sum(_MAP_AXES)))


def nrmse(masks: Array, maps: Array) -> Floats:
    """Return the RMS error over the true and the predicted tumour pixels. The normalising range of a mask is 1."""
    is_tumour = (masks > 0) | (maps > TUMOUR_THRESHOLD)
    return np.sqrt(_divide_or_zero((is_tumour * (maps - 1.0 * masks) ** 2).sum(_MAP_AXES), is_tumour.sum(_MAP_AXES)))


def centre_distance(masks: Array, maps: Array, x: Floats, y: Floats) -> Floats:
    """Return the distance between the centroids of each mask and its map, in the unit of the axes `x` and `y`."""
    mask_centroids, map_centroids = (
        _divide_or_zero(np.stack([image.sum(-1) @ x, image.sum(-2) @ y]), image.sum(_MAP_AXES))
        for image in (masks, maps)
    )
    return np.asarray(np.linalg.norm(mask_centroids - map_centroids, axis=0))


def find_peak_pixels(maps: Array) -> Array:
    """Return a mask of the pixels at which each map has its maximum."""
    return np.asarray(maps == maps.max(_MAP_AXES, keepdims=True))


def ellipsoid_dice(centres_a: Floats, radii_a: Floats, centres_b: Floats, radii_b: Floats) -> Floats:
    """Return 2 |A ∩ B| / (|A| + |B|) for pairs of axis-aligned ellipsoids A and B. Each array is (pair, 3).

    |A ∩ B| / |A| is the fraction of 4,800 points, uniformly spaced in A, that lie in B.
    """
    shell_radii = ((np.arange(24) + 0.5) / 24) ** (1 / 3)
    unit_ball_points = (shell_radii[:, None, None] * compute_uniform_directions(3, 200)).reshape(-1, 3)
    points = (centres_a - centres_b)[:, None] + radii_a[:, None] * unit_ball_points
    overlap_fraction = (np.linalg.norm(points / radii_b[:, None], axis=-1) <= 1).mean(axis=1)
    return np.asarray(2 * overlap_fraction * radii_a.prod(1) / (radii_a.prod(1) + radii_b.prod(1)))
