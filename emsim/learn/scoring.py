"""The scores of each task type, with confidence intervals. Model files and findings.json store their keys."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from emsim.core.constants import Array, Floats
from emsim.learn import metrics
from emsim.learn.metrics import Estimate, bootstrap

_CLASS_METRICS = {"accuracy": metrics.accuracy, "balanced_accuracy": metrics.balanced_accuracy}
_BINARY_METRICS = _CLASS_METRICS | {
    "sensitivity": metrics.sensitivity,
    "specificity": metrics.specificity,
    "f1_score": metrics.f1_score,
}
_REGRESSION_METRICS = {"rmse": metrics.rmse, "r_squared": metrics.r_squared}
_MAP_METRICS = {"soft_dice": metrics.soft_dice, "ncc": metrics.ncc, "nrmse": metrics.nrmse}


def score_classification(
    y_true: Array, y_pred: Array, groups: Array | None = None, draw_count: int = 2000, *, is_binary: bool = True
) -> dict[str, Estimate]:
    """Score class predictions. If `is_binary`, class 1 is positive and class 0 is negative."""
    return {
        metric_name: bootstrap(metric, y_true, y_pred, groups=groups, draws=draw_count)
        for metric_name, metric in (_BINARY_METRICS if is_binary else _CLASS_METRICS).items()
    }


def score_regression(
    y_true: Array, y_pred: Array, target_names: Sequence[str], groups: Array | None = None, draw_count: int = 2000
) -> dict[str, Estimate]:
    return {
        f"{target_name} {metric_name}": bootstrap(metric, y_true[:, i], y_pred[:, i], groups=groups, draws=draw_count)
        for i, target_name in enumerate(target_names)
        for metric_name, metric in _REGRESSION_METRICS.items()
    }


def score_maps(
    masks: Array, maps: Array, axes_mm: tuple[Floats, Floats], groups: Array, draw_count: int = 2000
) -> dict[str, Estimate]:
    """Score as the tumour-maps study does: similarity on diseased slices, and distance on slices with one tumour."""
    is_diseased = np.asarray(masks.any(axis=(1, 2)))
    has_single_tumour = np.array([ndimage.label(mask)[1] == 1 for mask in masks])
    scores = score_classification(is_diseased, maps.max(axis=(1, 2)) > metrics.TUMOUR_THRESHOLD, groups, draw_count)
    single_tumour_maps = maps[has_single_tumour]
    for name, weights in (("centre", single_tumour_maps), ("peak", metrics.find_peak_pixels(single_tumour_maps))):
        distances_mm = metrics.centre_distance(masks[has_single_tumour], weights, *axes_mm)
        scores[f"median_{name}_error_mm"] = bootstrap(
            np.median, distances_mm, groups=groups[has_single_tumour], draws=draw_count
        )
    for name, metric in _MAP_METRICS.items():
        slice_scores = metric(masks[is_diseased], maps[is_diseased])
        scores[name] = bootstrap(np.mean, slice_scores, groups=groups[is_diseased], draws=draw_count)
    return scores
