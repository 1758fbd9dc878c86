"""Comparison of the left and the right breast, within each combination of density classes."""

from itertools import combinations

import numpy as np

from emsim.core.constants import GHZ, Array
from emsim.core.decibels import to_decibels
from emsim.datasets.recipes.measurement import Measurement
from emsim.datasets.storage.reader import SPLITS, Dataset
from emsim.learn.examples import (
    ANATOMY_PARAMETERS,
    ARRAY_PARAMETERS,
    encode_columns,
    extract_features,
    read_target,
    sample_left_right_pairs,
)
from emsim.learn.features import Streams
from emsim.learn.metrics import Estimate, accuracy, balanced_accuracy, bootstrap
from emsim.learn.network_training import Examples
from emsim.studies.results import ANALYSER_NOISE, ANALYSER_NOISE_NOTE, Bars, Cell, Curves, StudyResults, StudyRun, Table

_CLASS_COMBINATIONS = [classes for count in (1, 2, 3, 4) for classes in combinations((1, 2, 3, 4), count)]
_PAPER_ACCURACY_PERCENT = (99, 99, 25, 99, 72, 55.56, 64.71, 66.67, 29.17, 50, 43.33, 40, 40, 25.71, 26.83)


def analyse_datasets(datasets: dict[str, Dataset], run: StudyRun) -> StudyResults:
    (dataset,) = datasets.values()
    clean_splits, noisy_splits = (
        [_build_pair_examples(dataset[split], measurement, run.seed) for split in SPLITS]
        for measurement in (None, ANALYSER_NOISE)
    )
    results, rows, detection_scores = StudyResults(), list[list[Cell]](), {}
    for classes, paper_percent in zip(_CLASS_COMBINATIONS, _PAPER_ACCURACY_PERCENT, strict=True):
        if not all(np.isin(classes, labels // 2).all() for _, labels in clean_splits):
            results.notes.append(f"Classes {classes} are omitted, because a split has no pair of one of them.")
            continue
        name = "classes " + ", ".join(map(str, classes))
        run.log_message(f"Training on {name}")
        accuracy_estimate, balanced_accuracy_estimate, detection_scores[name] = _evaluate_comparator(
            clean_splits, classes, run
        )
        rows.append([name, paper_percent / 100, accuracy_estimate, balanced_accuracy_estimate, detection_scores[name]])
        if len(classes) in (1, 4):
            results.headline_scores.append((f"{name}: accuracy", paper_percent / 100, accuracy_estimate))
    all_classes = tuple(np.unique(clean_splits[0][1] // 2))
    conditions = {
        "as simulated": (clean_splits, False),
        "with noise": (noisy_splits, False),
        "shuffled labels": (clean_splits, True),
    }
    for title, (splits, has_shuffled_labels) in conditions.items():
        *_, detection_score = _evaluate_comparator(splits, all_classes, run, has_shuffled_labels)
        results.headline_scores.append((f"all classes, {title}: detection", None, detection_score))
    columns = ["Combination", "Paper's accuracy", "Accuracy", "Balanced accuracy", "Detection"]
    results.tables += [
        Table("Each combination, on the test split", columns, rows),
        _tabulate_s11_changes(dataset.usable(), run.seed),
    ]
    results.plots += [Bars("Detection", detection_scores), _plot_mean_s11(dataset.usable())]
    results.notes += [
        "A pair's label is its density class, and whether either side has a tumour. Three pairs in four have one.",
        "Detection is the balanced accuracy of the tumour label alone, for which chance is 0.5.",
        "No breast is in two splits. Intervals resample pairs, which share breasts, so they are too narrow.",
        ANALYSER_NOISE_NOTE,
    ]
    return results


def _build_pair_examples(dataset: Dataset, measurement: Measurement | None, seed: int) -> Examples:
    """Return left and right pairs, each labelled 2 × its density class, plus 1 if either side has a tumour."""
    has_tumour = read_target(dataset, "tumour_present")
    pairs = sample_left_right_pairs(dataset, has_tumour, seed)
    labels = 2 * read_target(dataset, "density_class")[pairs[:, 0]] + has_tumour[pairs].any(axis=1)
    return extract_features(dataset, Streams().transform, measurement)[pairs], labels


def _tabulate_s11_changes(dataset: Dataset, seed: int) -> Table:
    """Compare the change of S11 that a tumour causes with the difference between two healthy breasts."""
    s, has_tumour = dataset.s[:], read_target(dataset, "tumour_present")
    density_classes = read_target(dataset, "density_class")
    breast_keys = encode_columns(dataset, *ANATOMY_PARAMETERS, ARRAY_PARAMETERS)
    same_breast_pairs = np.argwhere((breast_keys[:, None] == breast_keys) & has_tumour[:, None] & ~has_tumour)
    left_right_pairs = sample_left_right_pairs(dataset, has_tumour, seed, max_pair_count=100)
    healthy_pairs = left_right_pairs[~has_tumour[left_right_pairs].any(axis=1)]

    def compute_median_change(pairs: Array, density_class: int) -> float:
        changes = [np.abs(s[i] - s[j]).max() for i, j in pairs if density_classes[i] == density_class]
        return float(np.median(changes)) if changes else np.nan

    rows: list[list[Cell]] = [
        [
            str(density_class),
            *(compute_median_change(pairs, density_class) for pairs in (same_breast_pairs, healthy_pairs)),
        ]
        for density_class in np.unique(density_classes)
    ]
    columns = ["Class", "With and without a tumour", "Two healthy breasts"]
    return Table("The greatest change of S11 over the band, as a median over pairs", columns, rows)


def _plot_mean_s11(dataset: Dataset) -> Curves:
    s11_db, density_classes = to_decibels(dataset.s[:][:, 0, :, 0, 0]), read_target(dataset, "density_class")
    lines = {
        f"class {density_class}": (dataset.frequency / GHZ, s11_db[density_classes == density_class].mean(axis=0))
        for density_class in np.unique(density_classes)
    }
    return Curves("The mean S11 of each class", "frequency, GHz", "dB", lines)


def _evaluate_comparator(
    splits: list[Examples], classes: tuple[int, ...], run: StudyRun, has_shuffled_labels: bool = False
) -> list[Estimate]:
    """Train on the density `classes`, and return the test accuracy, balanced accuracy and detection score."""
    class_examples = []
    for split, (inputs, labels) in zip(SPLITS, splits, strict=True):
        mask = np.isin(labels // 2, classes)
        y = 2 * np.searchsorted(classes, labels[mask] // 2) + labels[mask] % 2
        class_examples.append((inputs[mask], run.shuffle_labels(y) if has_shuffled_labels and split != "test" else y))
    training, validation, (test_inputs, y_true) = class_examples
    width, max_epochs = run.select_by_size(tiny=(16, 1), quick=(250, None), paper=(1001, None))
    y_pred = run.train_network("comparator", training, validation, max_epochs, width=width).predict(test_inputs)
    return [
        bootstrap(accuracy, y_true, y_pred, draws=run.draw_count),
        bootstrap(balanced_accuracy, y_true, y_pred, draws=run.draw_count),
        bootstrap(balanced_accuracy, y_true % 2, y_pred % 2, draws=run.draw_count),
    ]
