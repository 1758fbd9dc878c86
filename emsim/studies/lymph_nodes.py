"""Classification of healthy or metastatic lymph nodes, from the reflections of one moving antenna."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emsim.core.constants import Array
from emsim.core.machine import get_core_count
from emsim.datasets.recipes.measurement import Measurement
from emsim.datasets.storage.reader import Dataset
from emsim.learn.examples import extract_features, read_target
from emsim.learn.metrics import Estimate, balanced_accuracy, bootstrap, majority_vote
from emsim.learn.scoring import score_classification
from emsim.studies.node_search import FeatureTables, ModelSearch, ParameterGrids, compute_feature_tables
from emsim.studies.results import ANALYSER_NOISE, ANALYSER_NOISE_NOTE, Bars, Cell, Split, StudyResults, StudyRun, Table

_TASKS: dict[str, dict[str, tuple[tuple[int, ...], float]]] = {
    "lymph-nodes-a": {"A": ((1,), 0.95)},
    "lymph-nodes-b": {"B": ((1,), 0.90)},
    "lymph-nodes-c": {"C, H-M": ((1, 2), 0.69), "C, H-M1": ((1,), 0.25), "C, H-M2": ((2,), 0.833)},
}
"""For each task, the metastatic node counts of its positive class, and the paper's grouped test accuracy."""
_FULL_GRIDS: dict[str, dict[str, list[Any]]] = {
    "knn": {"n_neighbors": [1, 2, 3, 5], "metric": ["cityblock", "euclidean"]},
    "svm": {"C": [2**9, 1, 2**4, 2**-3], "kernel": ["rbf", "poly"], "gamma": ["scale", "auto"]},
    "forest": {"n_estimators": [20, 100]},
    "tree": {"min_samples_leaf": [1, 5, 20]},
    "lda": {"tol": [1e-4, 1e-2]},
    "qda": {"shrinkage": [0.1, 0.5]},
    "naive-bayes": {"var_smoothing": [1e-9, 1e-2]},
}
_FOLD_COUNT = 4
_SHUFFLE_COUNT = 25  # the score of one shuffle has a standard deviation of about 0.15


@dataclass(frozen=True)
class _SignalMetadata:
    """Each array has a row for each view of each sample."""

    labels: Array
    case_ids: Array
    groups: Array

    def vote_by_case(self, rows: Array, y_pred: Array) -> list[Array]:
        """Return the label, the majority of `y_pred` and the group of each case in `rows`."""
        first_rows = rows[np.unique(self.case_ids[rows], return_index=True)[1]]
        return [self.labels[first_rows], majority_vote(y_pred, self.case_ids[rows]), self.groups[first_rows]]


def analyse_datasets(datasets: dict[str, Dataset], run: StudyRun) -> StudyResults:
    results = StudyResults(
        notes=[
            "Scores are balanced accuracies, for which chance is 0.5. A case's first view breaks a tied vote.",
            "A test without errors has a bootstrap interval of zero width, however few cases it has.",
            "Splits and folds are grouped by parent shape. Each model is selected within its training set.",
            "The repeated splits search the signal types, features and settings of k-nearest neighbours.",
            f"The control shuffles each split's training labels {_SHUFFLE_COUNT} times, and its interval resamples "
            "the shuffles.",
            ANALYSER_NOISE_NOTE,
        ]
    )
    for name, dataset in datasets.items():
        for task_name, (positive_counts, paper_accuracy) in _TASKS[name].items():
            run.log_message(f"Searching for {task_name}")
            usable_dataset = dataset.usable()
            is_in_task = np.isin(read_target(usable_dataset, "metastatic_node_count"), (0, *positive_counts))
            _append_task_results(task_name, paper_accuracy, usable_dataset[is_in_task], run, results)
    return results


def _extract_feature_tables(dataset: Dataset, measurement: Measurement | None) -> FeatureTables:
    sweeps = extract_features(dataset, lambda s: s[..., 0, 0], measurement)
    return compute_feature_tables(sweeps.reshape(-1, sweeps.shape[-1]), dataset.frequency)


def _append_task_results(
    task_name: str, paper_accuracy: float, dataset: Dataset, run: StudyRun, results: StudyResults
) -> None:
    case_ids = read_target(dataset, "nodes.0.pair" if "nodes.0.pair" in dataset.parameters else "nodes.0.model")
    columns = ((read_target(dataset, "metastatic_node_count") > 0).astype(int), case_ids, dataset.group)
    signals = _SignalMetadata(*(np.repeat(column, dataset.s.shape[1]) for column in columns))
    max_value_count, component_counts, split_count = run.select_by_size(
        tiny=(1, [2], 1), quick=(2, [3, 10], 20), paper=(9, list(range(1, 21)), 20)
    )
    grids: ParameterGrids = {
        name: {key: values[:max_value_count] for key, values in grid.items()} for name, grid in _FULL_GRIDS.items()
    }
    process_count = run.select_by_size(tiny=1, quick=1, paper=get_core_count())
    search = ModelSearch(_extract_feature_tables(dataset, None), grids, component_counts, run.seed, process_count)
    splits = list(run.generate_splits(signals.labels, signals.groups, _FOLD_COUNT, split_count))

    train_rows, test_rows = splits[0]
    scores, (y_pred,) = replace(search, progress=run.create_progress_logger(task_name)).select_and_predict(
        signals.labels[None], signals.groups, train_rows, test_rows
    )
    validation_scores = dict(zip(search.list_candidates(), scores[:, 0].tolist(), strict=True))
    draw_count = run.select_by_size(tiny=run.draw_count, quick=run.draw_count, paper=10_000)
    signal_scores = score_classification(signals.labels[test_rows], y_pred, signals.groups[test_rows], draw_count)
    case_labels, case_votes, case_groups = signals.vote_by_case(test_rows, y_pred)
    case_scores = score_classification(case_labels, case_votes, case_groups, draw_count)

    knn_search = replace(search, grids={"knn": grids["knn"]})
    noisy_search = replace(knn_search, feature_tables=_extract_feature_tables(dataset, ANALYSER_NOISE))
    mean_scores = {
        "as simulated": _score_repeated_splits(knn_search, signals, splits, run),
        "with noise": _score_repeated_splits(noisy_search, signals, splits, run),
        "shuffled labels": _score_shuffled_labels(knn_search, signals, splits, run),
    }
    results.headline_scores.append(
        (f"{task_name}: grouped, on one split", paper_accuracy, case_scores["balanced_accuracy"])
    )
    results.headline_scores += [
        (f"{task_name}: mean of {split_count} splits, {condition}", None, score)
        for condition, score in mean_scores.items()
    ]

    def find_max_score(table_key: tuple[str, str], classifier_name: str) -> float:
        return float(
            max(
                score
                for candidate, score in validation_scores.items()
                if candidate.table_key == table_key and candidate.classifier_name == classifier_name
            )
        )

    rows: list[list[Cell]] = [[*key, *(find_max_score(key, name) for name in grids)] for key in search.feature_tables]
    best_candidate = max(validation_scores, key=validation_scores.__getitem__)
    results.tables += [
        Table(f"{task_name}: the best validation score of single signals", ["Signal", "Features", *grids], rows),
        Table(
            f"{task_name}: the test of {best_candidate}",
            ["", *signal_scores],
            [["single", *signal_scores.values()], ["grouped", *case_scores.values()]],
        ),
    ]
    results.plots.append(Bars(f"{task_name}: balanced accuracy over {split_count} splits", mean_scores))


def _score_repeated_splits(
    search: ModelSearch, signals: _SignalMetadata, splits: list[Split], run: StudyRun
) -> Estimate:
    """Return the mean of the splits' per-case scores. The interval resamples parent shapes, which the splits share."""
    split_results, log_progress = [], run.create_progress_logger("Repeated splits")
    for split_index, (train_rows, test_rows) in enumerate(splits):
        _, (y_pred,) = search.select_and_predict(signals.labels[None], signals.groups, train_rows, test_rows)
        case_columns = signals.vote_by_case(test_rows, y_pred)
        split_results.append([*case_columns, np.full(len(case_columns[0]), split_index)])
        log_progress(len(split_results) / len(splits))
    case_labels, case_votes, case_groups, case_split_indices = np.hstack(split_results)
    split_sizes = np.bincount(case_split_indices)

    def compute_mean_score(y_true: Array, y_pred: Array, split_indices: Array) -> float:
        drawn_splits, case_counts = np.unique(split_indices, return_counts=True)
        masks = (split_indices == split_index for split_index in drawn_splits)
        scores = np.array([balanced_accuracy(y_true[mask], y_pred[mask]) for mask in masks])
        # A split's weight is the fraction of its cases that the bootstrap drew.
        weights, is_defined = case_counts / split_sizes[drawn_splits], np.isfinite(scores)
        return float(np.average(scores[is_defined], weights=weights[is_defined])) if is_defined.any() else np.nan

    return bootstrap(
        compute_mean_score, case_labels, case_votes, case_split_indices, groups=case_groups, draws=run.draw_count
    )


def _score_shuffled_labels(
    search: ModelSearch, signals: _SignalMetadata, splits: list[Split], run: StudyRun
) -> Estimate:
    """Return the mean per-case score over `_SHUFFLE_COUNT` permutations of each split's training labels."""
    scores, rng, log_progress = [], np.random.default_rng(run.seed), run.create_progress_logger("Shuffled labels")
    for split_index, (train_rows, test_rows) in enumerate(splits):
        label_sets = np.tile(signals.labels, (_SHUFFLE_COUNT, 1))
        _, first_indices, case_indices = np.unique(signals.case_ids[train_rows], return_index=True, return_inverse=True)
        label_sets[:, train_rows] = rng.permuted(label_sets[:, train_rows[first_indices]], axis=1)[:, case_indices]
        for y_pred in search.select_and_predict(label_sets, signals.groups, train_rows, test_rows)[1]:
            scores.append(balanced_accuracy(*signals.vote_by_case(test_rows, y_pred)[:2]))
        log_progress((split_index + 1) / len(splits))
    return bootstrap(np.mean, np.array(scores)[np.isfinite(scores)], draws=run.draw_count)
