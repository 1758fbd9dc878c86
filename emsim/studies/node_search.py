"""The lymph-nodes study's search over signal types, features and classifiers, by leave-one-group-out validation."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from joblib import Parallel, delayed
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import LeaveOneGroupOut, ParameterGrid
from sklearn.preprocessing import StandardScaler

from emsim.core.constants import Array, Complexes, Floats
from emsim.learn.classifiers import CLASSIFIERS
from emsim.learn.metrics import balanced_accuracy
from emsim.learn.waveforms import SIGNAL_TYPES, SignalType, WaveformFeatures
from emsim.scene.solution import ProgressCallback, ignore_progress

_MAX_SVM_ITERATIONS = 20_000  # a cubic kernel on one or two components can take minutes to converge

ParameterGrids = Mapping[str, Mapping[str, Sequence[Any]]]
"""The values of each hyperparameter, by classifier name."""
FeatureTables = dict[tuple[str, str], Floats]
"""Arrays of shape (signal, feature), by signal type and feature method."""


class Candidate(NamedTuple):
    signal_type: str
    feature_method: str
    component_count: int
    """The number of principal components, or 0 without PCA."""
    classifier_name: str
    hyperparameters: tuple[tuple[str, Any], ...]

    @property
    def table_key(self) -> tuple[str, str]:
        return self.signal_type, self.feature_method

    def __str__(self) -> str:
        method = f"{self.component_count} principal components" if self.component_count else self.feature_method
        hyperparameters = (f"{key} {value}" for key, value in self.hyperparameters)
        return ", ".join([self.signal_type, method, self.classifier_name, *hyperparameters])


def compute_feature_tables(sweeps: Complexes, frequency_hz: Floats) -> FeatureTables:
    """Compute the features that need no fitting. Each row depends only on its sweep."""
    tables = {}
    for signal_type in SIGNAL_TYPES:
        signals = SignalType(signal_type, frequency_hz).transform(sweeps)
        tables[signal_type, "raw"] = tables[signal_type, "pca"] = signals
        tables[signal_type, "f25"] = WaveformFeatures().transform(signals)
    return tables


@dataclass(frozen=True)
class ModelSearch:
    """The methods take `label_sets` of shape (label set, row), and fit each label set independently."""

    feature_tables: FeatureTables
    grids: ParameterGrids
    component_counts: Sequence[int]
    seed: int
    process_count: int = 1
    progress: ProgressCallback = ignore_progress

    def list_candidates(self) -> list[Candidate]:
        return [
            Candidate(signal_type, method, component_count, classifier_name, tuple(hyperparameters.items()))
            for signal_type, method in self.feature_tables
            for component_count in (self.component_counts if method == "pca" else [0])
            for classifier_name, grid in self.grids.items()
            for hyperparameters in ParameterGrid(grid)
        ]

    def _transform_table(self, table_key: tuple[str, str], train_rows: Array) -> Array:
        """Standardise a feature table, and apply PCA if its method is "pca". Both are fitted on `train_rows` only."""
        features = self.feature_tables[table_key]
        features = StandardScaler().fit(features[train_rows]).transform(features)
        if table_key[1] == "pca":
            component_count = min(max(self.component_counts), *features[train_rows].shape)
            features = PCA(component_count, random_state=self.seed).fit(features[train_rows]).transform(features)
        return np.asarray(features)

    def predict_with_candidates(
        self, candidates: Sequence[Candidate], label_sets: Array, train_rows: Array, test_rows: Array
    ) -> Array:
        """Fit each candidate on `train_rows`, and return predictions of shape (candidate, label set, test row)."""
        table_cache, ranking_cache, predictions = {}, {}, []
        train_label_sets = label_sets[:, train_rows]
        for candidate in candidates:
            if (table_key := candidate.table_key) not in table_cache:
                table_cache[table_key] = self._transform_table(table_key, train_rows)
            features = table_cache[table_key][:, : candidate.component_count or None]
            hyperparameters = dict(candidate.hyperparameters)
            if candidate.classifier_name == "knn":  # one ranking replaces a fit for every k and label set
                if (
                    ranking_key := (table_key, candidate.component_count, hyperparameters["metric"])
                ) not in ranking_cache:
                    distances = cdist(features[test_rows], features[train_rows], hyperparameters["metric"])
                    ranking_cache[ranking_key] = distances.argsort(axis=1, kind="stable")
                neighbour_indices = ranking_cache[ranking_key][:, : hyperparameters["n_neighbors"]]
                predictions.append(train_label_sets[:, neighbour_indices].mean(axis=2) > 0.5)
                continue
            if candidate.classifier_name == "svm":
                hyperparameters["max_iter"] = _MAX_SVM_ITERATIONS
            classifier = CLASSIFIERS[candidate.classifier_name](self.seed).set_params(**hyperparameters)
            x_train, x_test = features[train_rows], features[test_rows]
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                predictions.append(np.array([classifier.fit(x_train, y).predict(x_test) for y in train_label_sets]))
        return np.array(predictions, np.int8)

    def cross_validate_candidates(self, label_sets: Array, groups: Array, rows: Array) -> Floats:
        """Return the leave-one-group-out balanced accuracy on `rows`, with the shape (candidate, label set)."""
        candidates = self.list_candidates()
        predictions = np.empty((len(candidates), len(label_sets), len(rows)), np.int8)
        folds = list(LeaveOneGroupOut().split(rows, groups=groups[rows]))
        picklable_search = replace(self, progress=ignore_progress)
        jobs = (
            delayed(picklable_search.predict_with_candidates)(candidates, label_sets, rows[fold_train], rows[fold_test])
            for fold_train, fold_test in folds
        )
        for fold_index, fold_predictions in enumerate(Parallel(self.process_count, return_as="generator")(jobs)):
            predictions[..., folds[fold_index][1]] = fold_predictions
            self.progress((fold_index + 1) / len(folds))
        return np.array([list(map(balanced_accuracy, label_sets[:, rows], y_pred)) for y_pred in predictions])

    def select_and_predict(
        self, label_sets: Array, groups: Array, train_rows: Array, test_rows: Array
    ) -> tuple[Floats, Array]:
        """Return the validation scores on `train_rows`, and the test predictions of each label set's best candidate."""
        scores, candidates = self.cross_validate_candidates(label_sets, groups, train_rows), self.list_candidates()
        best_candidates = [candidates[index] for index in scores.argmax(axis=0)]
        return scores, self.predict_with_candidates(best_candidates, label_sets, train_rows, test_rows).diagonal().T
