"""Scores of finished images against a dataset's labels. No image depends on this module."""

import numpy as np
from scipy.spatial.distance import cdist

from emsim.core.constants import MM, Floats
from emsim.datasets.storage.reader import Dataset

_REGION_MARGIN_M = 5e-3
_DEFAULT_DIAMETER_M = 10e-3


def read_tumours(dataset: Dataset, row: int) -> tuple[Floats, Floats] | None:
    """Return the centres (tumour, axis) and the diameters of a row's tumours in m, or None if no label has them.

    An imported label table gives them in the columns x_mm, y_mm, z_mm and diameter_mm, with or without "tumour_".
    """
    labels = {name.removeprefix("tumour_"): column for name, column in dataset.labels.items()}
    labels = {name: column for name, column in labels.items() if column.dtype.kind in "if"}
    if "center_m" in labels and labels["center_m"].ndim > 1:
        centres_m = np.atleast_2d(labels["center_m"][row])
    elif labels.keys() >= {"x_mm", "y_mm"} and labels["x_mm"].ndim == 1:
        centres_m = np.array([[labels[name][row] * MM for name in ("x_mm", "y_mm", "z_mm") if name in labels]])
    else:
        return None
    diameters_m = np.full(len(centres_m), np.nan)
    for name, unit_m in (("diameter_mm", MM), ("diameter_m", 1)):
        if name in labels and labels[name][row].size == len(centres_m):
            diameters_m[:] = labels[name][row] * unit_m
    is_present = np.isfinite(centres_m[:, :2]).all(axis=1)
    return centres_m[is_present], np.nan_to_num(diameters_m[is_present], nan=_DEFAULT_DIAMETER_M)


def score_image(
    tumours: tuple[Floats, Floats], axes_m: tuple[Floats, ...], peak_position_m: Floats, intensity: Floats | None
) -> dict[str, float]:
    """Return the distance from the peak to the nearest tumour's centre and, for an `intensity`, the SCR and the SMR.

        SCR = 10 log10(max_inside I / max_outside I)        SMR = 10 log10(max_inside I / mean_outside I)

    Inside means within 5 mm of a tumour's sphere, and outside is the rest of the imaged region. The scores are NaN
    without a tumour. The image of one plane is compared in that plane.
    """
    centres_m, diameters_m = tumours
    names = ["localisation_error_m", *(() if intensity is None else ("scr_db", "smr_db"))]
    scores, imaged_axes = dict.fromkeys(names, np.nan), [i for i, axis_m in enumerate(axes_m) if len(axis_m) > 1]
    if not len(centres_m) or centres_m.shape[1] <= imaged_axes[-1]:
        return scores
    centres_m = centres_m[:, imaged_axes]
    scores["localisation_error_m"] = float(cdist(centres_m, peak_position_m[None, imaged_axes]).min())
    if intensity is not None:
        coordinates_m = np.meshgrid(*axes_m, indexing="ij", sparse=True)
        is_inside = np.zeros(intensity.shape, bool)
        for centre_m, diameter_m in zip(centres_m, diameters_m, strict=True):
            squares_m2 = sum(
                (coordinates_m[i] - value_m) ** 2 for i, value_m in zip(imaged_axes, centre_m, strict=True)
            )
            is_inside |= squares_m2 <= (diameter_m / 2 + _REGION_MARGIN_M) ** 2
        peak, clutter = float(intensity.max(where=is_inside, initial=0)), intensity[~is_inside & (intensity > 0)]
        if peak and clutter.size:
            scores["scr_db"] = 10 * np.log10(peak / float(clutter.max()))
            scores["smr_db"] = 10 * np.log10(peak / clutter.mean(dtype=float))
    return scores
