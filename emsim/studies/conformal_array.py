"""Regression of a tumour's angle, depth and length from three antennas on the skin."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch

from emsim.core.constants import GHZ, Array, Floats
from emsim.core.decibels import to_decibels
from emsim.core.errors import InputError
from emsim.datasets.recipes.recipe import Recipe
from emsim.datasets.storage.reader import SPLITS, Dataset
from emsim.learn import metrics
from emsim.learn.examples import extract_features, read_regression_targets, read_target
from emsim.learn.features import BandFeatures, split_into_sub_bands
from emsim.learn.metrics import Estimate, bootstrap
from emsim.learn.network_training import Network
from emsim.learn.scoring import score_regression
from emsim.learn.training import GRID_TARGETS
from emsim.studies.results import (
    ANALYSER_NOISE,
    ANALYSER_NOISE_NOTE,
    Cell,
    Curves,
    Experiment,
    StudyResults,
    StudyRun,
    Table,
)

_TARGET_NAMES = tuple(name.rpartition(".")[2] for name in GRID_TARGETS)
_PAPER_SCORES = dict(
    zip(
        [f"{name} {metric}" for metric in ("rmse", "r_squared") for name in _TARGET_NAMES] + ["dice"],
        (4.2, 2.8, 1.5, 0.93, 0.95, 0.96, 0.92),
        strict=True,
    )
)
_MIN_SIX_ANTENNA_REFINEMENT = 0.75  # at the tilts of six antennas, a coarser mesh disconnects the octagram's bridges
_SEED_COUNT = 10  # with 100 training tumours, the seed can change an RMS error by 50 %
_EXPERIMENTS = {name: Experiment(name) for name in ("abfs", "se", "cbam", "transformer")} | {
    "abfs, with noise": Experiment("abfs", ANALYSER_NOISE),
    "abfs, shuffled labels": Experiment("abfs", has_shuffled_labels=True),
}


def derive_test_recipes(recipe: Recipe) -> dict[str, Recipe]:
    """Return recipes for tumours between the grid points, and for the median tumour under six antennas."""
    off_grid, six_antennas = recipe.to_tables(), deepcopy(recipe.to_tables())
    for name in _TARGET_NAMES:
        if not (distribution := recipe.distributions.get(f"tumours[0].{name}")) or not distribution.values:
            raise InputError(f"tumours[0].{name}", "is not a list of values", "Set its `values` to the study's grid.")
        off_grid["tumours"][0][name] = {"uniform": [min(distribution.values), max(distribution.values)]}
        six_antennas["tumours"][0][name] = float(np.median(distribution.values))
    sector = six_antennas["phantom"].pop("sector", None)
    if is_slice := sector and six_antennas.get("accuracy") == "draft":  # a slice halves the cost of the smaller sizes
        six_antennas["phantom"]["sector"] = sector | {"angle_deg": 180}
    if "refinement" in (mesh := six_antennas.get("mesh", {})):
        mesh["refinement"] = max(mesh["refinement"], _MIN_SIX_ANTENNA_REFINEMENT)
    six_antennas["array"]["count"] = 6
    six_antennas["tumours"][0] |= {"angle_deg": {"values": [-60, -30, 0, 30, 60]}, "count": {"values": [0, 1]}}
    off_grid["description"] = "Tumours anywhere within the ranges of that grid"
    phantom_description = "a slice through the hemisphere" if is_slice else "the whole hemisphere"
    six_antennas["description"] = (
        f"The grid's middle tumour at five angles, under six antennas on {phantom_description}"
    )
    test_settings = {"split": {"test": 1}, "design": "sobol"}
    return {
        "off-grid": Recipe.model_validate(off_grid | test_settings | {"count": max(4, recipe.sample_count // 2)}),
        "six-antennas": Recipe.model_validate(six_antennas | test_settings | {"count": 10}),
    }


def analyse_datasets(datasets: dict[str, Dataset], run: StudyRun) -> StudyResults:
    grid_dataset, off_grid_dataset = datasets["conformal-array"], datasets["off-grid"]["test"]
    subsets = {split: grid_dataset[split] for split in SPLITS} | {"off-grid": off_grid_dataset}
    targets = {name: read_regression_targets(subset, GRID_TARGETS) for name, subset in subsets.items()}
    y_true, transform = targets["off-grid"], BandFeatures().transform
    seed_count = run.select_by_size(tiny=1, quick=_SEED_COUNT, paper=_SEED_COUNT)
    seeded_runs = [replace(run, seed=run.seed + offset) for offset in range(seed_count)]
    score_predictions = partial(
        _score_predictions,
        radius_mm=grid_dataset.recipe["phantom"].get("radius_mm", 50),
        axis_ratios=grid_dataset.recipe["tumours"][0].get("ratios", [1, 1, 1]),
        draw_count=run.draw_count,
    )
    scores, networks, predictions = {}, {}, {}
    for title, experiment in _EXPERIMENTS.items():
        run.log_message(f"Training {title}")
        inputs = {name: extract_features(subset, transform, experiment.measurement) for name, subset in subsets.items()}
        networks[title] = [_train_regressor(experiment, inputs, targets, seeded_run) for seeded_run in seeded_runs]
        predictions[title] = np.array([network.predict(inputs["off-grid"]) for network in networks[title]])
        scores[title] = score_predictions(y_true, predictions[title], resample_networks=experiment.has_shuffled_labels)
        if not experiment.has_shuffled_labels:
            scores[f"{title}, averaged"] = score_predictions(y_true, predictions[title].mean(axis=0, keepdims=True))
        if title == "abfs":
            grid_predictions = np.array([network.predict(inputs["test"]) for network in networks[title]])
            scores["abfs, on the grid's test split"] = score_predictions(targets["test"], grid_predictions)

    mean_prediction, headline_scores = predictions["abfs"].mean(axis=0), list[tuple[str, float | None, Estimate]]()
    for title in ("abfs", "abfs, averaged"):
        headline_scores += [
            (f"{title}: {key}", paper_value, scores[title][key]) for key, paper_value in _PAPER_SCORES.items()
        ]
    for title in ("abfs, with noise", "abfs, shuffled labels"):
        headline_scores += [(f"{title}: {key}", None, scores[title][key]) for key in list(_PAPER_SCORES)[:3]]
    rows: list[list[Cell]] = [[title, *(scores[title][key] for key in _PAPER_SCORES)] for title in scores]
    return StudyResults(
        headline_scores,
        [
            Table("Each network, off the grid", ["Network", *_PAPER_SCORES], rows),
            _tabulate_errors_by_depth("ABFS", grid_dataset.usable(), y_true, predictions["abfs"]),
            _tabulate_errors_by_depth("ABFS, averaged", grid_dataset.usable(), y_true, mean_prediction[None]),
            _tabulate_transmission_changes(datasets["six-antennas"].usable()),
        ],
        [
            _plot_band_weights(networks["abfs"], extract_features(off_grid_dataset, transform), grid_dataset.frequency),
            *(
                Curves(f"ABFS, averaged: {name}", "true", "estimated", {"tumours": points}, is_parity=True)
                for name, points in zip(_TARGET_NAMES, zip(y_true.T, mean_prediction.T, strict=True), strict=True)
            ),
        ],
        [
            "Each sample's features depend only on its S. With shuffled labels, chance is an R² of 0 or less.",
            f"Scores are off the grid, and pool {seed_count} seeds. The averaged rows score the seeds' mean estimate.",
            "Intervals resample tumours. The control's intervals resample seeds, each with a different shuffle.",
            ANALYSER_NOISE_NOTE,
        ],
    )


def _train_regressor(
    experiment: Experiment, inputs: dict[str, Array], targets: dict[str, Array], run: StudyRun
) -> Network:
    training, validation = (
        (inputs[split], run.shuffle_labels(targets[split]) if experiment.has_shuffled_labels else targets[split])
        for split in ("train", "validation")
    )
    max_epochs = run.select_by_size(tiny=2, quick=None, paper=None)
    return run.train_network(experiment.architecture, training, validation, max_epochs)


def _score_predictions(
    targets: Array,
    predictions: Array,
    radius_mm: float,
    axis_ratios: Sequence[float],
    draw_count: int,
    resample_networks: bool = False,
) -> dict[str, Estimate]:
    """Score `predictions` of shape (network, tumour, target), for a hemisphere of `radius_mm`."""
    network_indices, tumour_indices = np.indices(predictions.shape[:2]).reshape(2, -1)
    y_true, y_pred = targets[tumour_indices], predictions[network_indices, tumour_indices]
    groups = network_indices if resample_networks else tumour_indices

    def compute_centres_and_radii(y: Array) -> tuple[Floats, Floats]:
        angle_rad, depth_mm, length_mm = np.radians(y[:, 0]), y[:, 1:2], y[:, 2:].clip(1e-3)
        radial_direction = np.column_stack([0 * angle_rad, np.sin(angle_rad), np.cos(angle_rad)])
        return (radius_mm - depth_mm) * radial_direction, length_mm / 2 * np.array(axis_ratios) / np.max(axis_ratios)

    overlaps = metrics.ellipsoid_dice(*compute_centres_and_radii(y_true), *compute_centres_and_radii(y_pred))
    dice = bootstrap(np.mean, overlaps, groups=groups, draws=draw_count)
    return score_regression(y_true, y_pred, _TARGET_NAMES, groups, draw_count) | {"dice": dice}


def _tabulate_errors_by_depth(title: str, grid_dataset: Dataset, y_true: Array, predictions: Array) -> Table:
    """List each depth interval's RMS errors, and the maximum standard deviation of S over the tumours at its bounds."""
    depths_mm, s = read_target(grid_dataset, GRID_TARGETS[1]), grid_dataset.s[:]
    rows: list[list[Cell]] = []
    for min_depth_mm, max_depth_mm in pairwise(np.unique(depths_mm)):
        mask = (min_depth_mm <= y_true[:, 1]) & (y_true[:, 1] < max_depth_mm)
        errors = [
            metrics.rmse(y_true[mask, i], predictions[:, mask, i]) if mask.any() else np.nan
            for i in range(len(_TARGET_NAMES))
        ]
        deviations_db = [
            float(to_decibels(s[depths_mm == depth_mm].std(axis=0).max())) for depth_mm in (min_depth_mm, max_depth_mm)
        ]
        deviation_range = "{:.0f} to {:.0f}".format(*deviations_db)
        rows.append([f"{min_depth_mm:g}-{max_depth_mm:g}", int(mask.sum()), *errors, deviation_range])
    columns = ["Depth, mm", "Tumours", *(f"{name} rmse" for name in _TARGET_NAMES), "Largest deviation of S, dB"]
    return Table(f"{title}, by depth", columns, rows)


def _tabulate_transmission_changes(dataset: Dataset) -> Table:
    """List the study's equation 5 for adjacent antennas: 20 log10(1 + mean_f |T - H| / mean_f H), in dB.

    T is the transmission |S| with the tumour, H its mean over the healthy samples, and f the whole band.
    """
    magnitudes = np.abs(np.diagonal(dataset.s[:][:, 0], -1, axis1=2, axis2=3))
    has_tumour, angles_deg = read_target(dataset, "tumour_present"), read_target(dataset, GRID_TARGETS[0])
    healthy_mean = magnitudes[~has_tumour].mean(axis=0, dtype=float)
    changes_db = to_decibels(1 + np.abs(magnitudes - healthy_mean).mean(axis=1) / healthy_mean.mean(axis=0))
    rows = [[90.0 + angles_deg[row], *changes_db[row]] for row in np.argsort(angles_deg) if has_tumour[row]]
    return Table("Change in dB under six antennas", ["Elevation, °", *(f"S{i + 1}{i}" for i in range(1, 6))], rows)


def _plot_band_weights(networks: list[Network], inputs: Array, frequency_hz: Floats) -> Curves:
    with torch.no_grad():
        sample_weights = [
            network.build_trained_module().cpu().compute_band_weights(network.prepare_inputs(inputs))
            for network in networks
        ]
    mean_weights = torch.cat(sample_weights).mean(0).numpy()
    bands = split_into_sub_bands(len(frequency_hz), mean_weights.shape[1])
    centres_ghz = np.array([frequency_hz[band].mean() / GHZ for band in bands])
    lines = {name: (centres_ghz, weights) for name, weights in zip(_TARGET_NAMES, mean_weights, strict=True)}
    return Curves("ABFS's band weights", "centre of the sub-band, GHz", "mean weight", lines)
