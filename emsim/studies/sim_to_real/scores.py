"""The scores on the measured tumours, and the diagnosis of their errors. Nothing here affects the model."""

from collections.abc import Sequence

import numpy as np

from emsim.core.constants import Complexes, Floats
from emsim.core.errors import InputError
from emsim.learn.metrics import bootstrap
from emsim.studies.results import Cell, Curves, StudyResults, Table
from emsim.studies.sim_to_real.localiser import RingMatches, predict_positions_mm
from emsim.studies.sim_to_real.measured_scans import TRUTH_FILE_NAME, MeasuredScans

KERNEL_NAMES = {False: "The model", True: "With free ring gains"}
"""The name of each predictor, by `has_free_gains`."""
_TRUTH_RADIUS_MM = 5
_FREE_GAIN_NOTE = (
    "The predictor with free ring gains is a diagnosis, and no independent test: it was added after the model's errors "
    "on the published BRIGID tumours were known. Ignoring the input gives the mean simulated position."
)


def compute_errors_mm(predicted_mm: Floats, true_mm: Floats) -> Floats:
    return np.asarray(np.linalg.norm(predicted_mm - true_mm, axis=-1))


def _compare_at_true_positions(matches: RingMatches, true_mm: Floats) -> tuple[Floats, Floats]:
    """Return ρ and the least-squares gain in dB, each (scan, ring), of the best simulated tumour near each true one."""
    distances_mm = np.array([compute_errors_mm(matches.centres_mm, centre_mm) for centre_mm in true_mm])
    is_near = distances_mm <= np.maximum(distances_mm.min(axis=1, keepdims=True), _TRUTH_RADIUS_MM)
    indices = np.where(is_near, matches.compute_similarities(has_free_gains=True), -1).argmax(axis=1)
    correlations = matches.correlations[:, np.arange(len(indices)), indices]
    gains = correlations * matches.scan_norms / matches.tumour_norms[:, indices]
    return correlations.T, 20 * np.log10(np.maximum(gains.T, np.finfo(np.float32).tiny))


def score_measured_scans(
    scans: MeasuredScans,
    matches: RingMatches,
    sharpnesses: Sequence[float],
    features: Complexes,
    ring_heights_mm: Floats,
    draw_count: int,
) -> StudyResults:
    """Return the errors of each predictor in each phantom. `features` are in units of the drift."""
    true_mm, levels = scans.read_true_positions_mm(), np.linalg.norm(features.reshape(len(features), -1), axis=1)
    if not (is_scored := (scans.plugs > 0) & np.isfinite(true_mm).all(axis=1)).any():
        raise InputError(str(scans.directory / TRUTH_FILE_NAME), "lists none of the scans", "Check its names.")
    true_mm, phantoms, matches = true_mm[is_scored], scans.phantoms[is_scored], matches.select_scans(is_scored)
    predictions_mm = {
        name: predict_positions_mm(matches.compute_similarities(has_free_gains), matches.centres_mm, sharpness)
        for (has_free_gains, name), sharpness in zip(KERNEL_NAMES.items(), sharpnesses, strict=True)
    } | {"Ignoring the input": matches.centres_mm.mean(axis=0)}
    errors_mm = {name: compute_errors_mm(values, true_mm) for name, values in predictions_mm.items()}
    model_mm, model_errors_mm = predictions_mm[KERNEL_NAMES[False]], errors_mm[KERNEL_NAMES[False]]
    masks = {name: phantoms == name for name in dict.fromkeys(phantoms.tolist())}
    correlations, gains_db = _compare_at_true_positions(matches, true_mm)
    lowest, second = np.argsort(ring_heights_mm)[:2]

    def describe_differences(phantom: str) -> list[Cell]:
        mask, drift_levels = masks[phantom], levels[(scans.plugs == 0) & (scans.phantoms == phantom)]
        ratio = np.median(levels[is_scored][mask]) / drift_levels[0] if drift_levels.any() else np.nan
        gain_db = np.median(gains_db[mask, second] - gains_db[mask, lowest])
        return [phantom, 20 * np.log10(ratio), *np.median(correlations[mask][:, [lowest, second]], axis=0), gain_db]

    error_rows: list[list[Cell]] = [
        [name, int(mask.sum()), *(float(np.median(values[mask])) for values in errors_mm.values())]
        for name, mask in (masks | {"All": np.ones(len(phantoms), bool)}).items()
    ]
    difference_columns = (
        "Phantom",
        "Signal over drift, dB",
        "Correlation, lowest ring",
        "Correlation, second ring",
        "Gain of the second ring over the lowest, dB",
    )
    offset_rows = [[name, *np.median((model_mm - true_mm)[mask], axis=0)] for name, mask in masks.items()]
    scan_rows: list[list[Cell]] = [
        [str(phantom), int(plug), *position_mm, error_mm]
        for phantom, plug, position_mm, error_mm in zip(
            phantoms, scans.plugs[is_scored], model_mm, model_errors_mm, strict=True
        )
    ]
    tables = [
        Table("Median error in each phantom, mm", ("Phantom", "Tumours", *errors_mm), error_rows),
        Table("Median offset of the model's prediction, mm", ("Phantom", "x", "y", "z"), offset_rows),
        Table(
            "Measured beside simulated tumours at the true positions",
            difference_columns,
            [*map(describe_differences, masks)],
        ),
        Table("Each measured tumour", ("Phantom", "Plug", "x, mm", "y, mm", "z, mm", "Error, mm"), scan_rows),
    ]
    scores = [
        (f"Median error on measured tumours, mm: {name.lower()}", None, bootstrap(np.median, values, draws=draw_count))
        for name, values in errors_mm.items()
    ]
    fractions = np.arange(1, len(true_mm) + 1) / len(true_mm)
    curves = {name: (np.sort(values), fractions) for name, values in errors_mm.items()}
    plot = Curves("Errors on the measured tumours", "error, mm", "fraction of the tumours", curves)
    return StudyResults([*scores], tables, [plot], [_FREE_GAIN_NOTE], has_paper=False)
