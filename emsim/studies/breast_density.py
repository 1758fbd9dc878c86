"""Classification of low or high breast density, and then of cancer, from the scans of a rotating scanner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.model_selection import TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from emsim.core.constants import GHZ, Array, Complexes
from emsim.datasets.recipes.measurement import Measurement
from emsim.datasets.storage.reader import Dataset
from emsim.learn import metrics
from emsim.learn.classifiers import CLASSIFIERS
from emsim.learn.examples import extract_features, read_target
from emsim.learn.features import FourierFeatures, Statistics, split_into_sub_bands
from emsim.learn.metrics import Estimate, bootstrap
from emsim.learn.reduction import BlockReduction
from emsim.studies.band_search import BandIndices, predict_with_bands, select_best_bands
from emsim.studies.results import FIELD_NOISE, FIELD_NOISE_NOTE, Bars, Cell, Split, StudyResults, StudyRun, Table

_CLASSICAL_MODELS = ("knn", "naive-bayes", "svm", "tree", "forest", "forest-ensemble", "xgboost", "adaboost")
_METRICS = {
    "Accuracy": metrics.accuracy,
    "Sensitivity": metrics.sensitivity,
    "Specificity": metrics.specificity,
    "Balance rate": metrics.balance_rate,
}
_PAPER_CANCER_SCORES = {"low": (0.680, 0.606), "high": (0.594, 0.759)}
"""Sensitivity and specificity, by density."""
_MAX_BASELINE_FREQUENCY_COUNT = 100
_THRESHOLD_FOLD_COUNT = 4

Predictor = Callable[[Array, Array], Array]
"""Fits a model on the training rows, and returns its predictions for the test rows."""


@dataclass(frozen=True)
class _CrossValidation:
    labels: Array
    groups: Array
    splits: Sequence[Split]
    run: StudyRun

    def predict_test_folds(self, predictor: Predictor) -> Array:
        """Return the concatenated predictions for the test folds, which are disjoint."""
        fold_predictions, log_progress = [], self.run.create_progress_logger("Test folds")
        for split in self.splits:
            fold_predictions.append(predictor(*split))
            log_progress(len(fold_predictions) / len(self.splits))
        return np.hstack(fold_predictions)

    def score_predictions(self, predictions: Array, row_mask: Array | None = None) -> list[Estimate]:
        """Return `_METRICS` for the output of `predict_test_folds`. `row_mask` restricts the scored dataset rows."""
        rows = np.hstack([test_rows for _, test_rows in self.splits])
        is_scored = np.ones(len(rows), bool) if row_mask is None else row_mask[rows]
        y_true, y_pred, groups = self.labels[rows][is_scored], predictions[is_scored], self.groups[rows][is_scored]
        return [
            bootstrap(metric, y_true, y_pred, groups=groups, draws=self.run.draw_count) for metric in _METRICS.values()
        ]

    def score_predictor(self, predictor: Predictor) -> list[Estimate]:
        return self.score_predictions(self.predict_test_folds(predictor))

    def create_model_predictor(self, model_name: str, inputs: Array, *pipeline_steps: Any) -> Predictor:
        def predict_fold(train_rows: Array, test_rows: Array) -> Array:
            training = inputs[train_rows], self.labels[train_rows]
            if model_name not in CLASSIFIERS:
                max_epochs = self.run.select_by_size(tiny=1, quick=15, paper=50)
                return self.run.train_network(model_name, training, None, max_epochs).predict(inputs[test_rows])
            pipeline = make_pipeline(*pipeline_steps, StandardScaler(), CLASSIFIERS[model_name](self.run.seed))
            return np.asarray(pipeline.fit(*training).predict(inputs[test_rows]))

        return predict_fold

    def create_band_predictor(
        self, band_features: Sequence[Array], labels: Array, selected_bands: list[BandIndices]
    ) -> Predictor:
        """Return a predictor that selects sub-bands within its training rows, and appends them to `selected_bands`."""

        def predict_fold(train_rows: Array, test_rows: Array) -> Array:
            inner_splits = self.run.generate_splits(labels[train_rows], self.groups[train_rows], 4, 4)
            folds = [(train_rows[inner_train], train_rows[inner_test]) for inner_train, inner_test in inner_splits]
            selected_bands.append(select_best_bands(band_features, labels, folds))
            return np.asarray(predict_with_bands(band_features, labels, train_rows, test_rows, selected_bands[-1:])[0])

        return predict_fold


def analyse_datasets(datasets: dict[str, Dataset], run: StudyRun) -> StudyResults:
    (dataset,) = (dataset.usable() for dataset in datasets.values())
    is_dense, has_cancer = read_target(dataset, "density_class") >= 3, read_target(dataset, "cancer_present")
    splits = list(run.generate_splits(is_dense, dataset.group, 5, run.select_by_size(tiny=1, quick=5, paper=5)))
    labels = is_dense.astype(int)
    cross_validation = _CrossValidation(labels, dataset.group, splits, run)
    score_predictor, create_band_predictor = cross_validation.score_predictor, cross_validation.create_band_predictor
    fourier_features = extract_features(dataset, FourierFeatures().transform)
    bands = split_into_sub_bands(len(dataset.frequency), max(1, min(8, len(dataset.frequency) // 2)))

    run.log_message("Searching the sub-bands")
    band_features, selected_bands = _extract_band_features(dataset, bands, None), list[BandIndices]()
    clean_scores = score_predictor(create_band_predictor(band_features, labels, selected_bands))
    noisy_scores = score_predictor(
        create_band_predictor(_extract_band_features(dataset, bands, FIELD_NOISE), labels, [])
    )
    shuffled_scores = score_predictor(create_band_predictor(band_features, run.shuffle_labels(labels), []))
    run.log_message("Comparing classifiers")
    classifier_scores = {
        name: score_predictor(cross_validation.create_model_predictor(name, fourier_features))
        for name in (*_CLASSICAL_MODELS, "dnn", "lstm", "cnn")
    }
    run.log_message("Comparing features")
    feature_predictors = _create_feature_predictors(dataset, cross_validation)
    feature_scores = {name: score_predictor(predictor) for name, predictor in feature_predictors.items()}
    band_names = ["{:.3g}-{:.3g}".format(*dataset.frequency[band][[0, -1]] / GHZ) for band in bands]
    selected_band_names = [", ".join(band_names[index] for index in subset) for subset in selected_bands]
    return StudyResults(
        [
            ("SVM on the best sub-bands: accuracy", 0.7366, clean_scores[0]),
            ("SVM on the best sub-bands: balance rate", 0.57, clean_scores[3]),
            ("with noise: accuracy", None, noisy_scores[0]),
            ("shuffled labels: accuracy", None, shuffled_scores[0]),
        ],
        [
            _tabulate_scores("Classifiers, on the whole band", classifier_scores),
            _tabulate_scores("Features, with 5 nearest neighbours", feature_scores),
            Table(
                "The sub-bands that each training part chose", ["Split", "GHz"], list(enumerate(selected_band_names, 1))
            ),
            _evaluate_cancer_detection(fourier_features, has_cancer, is_dense, dataset.group, run),
        ],
        [
            Bars(f"Accuracy by {category}", {name: row[0] for name, row in scores.items()})
            for category, scores in (("classifier", classifier_scores), ("features", feature_scores))
        ],
        [
            "The paper's scores are from patients, and a synthetic score cannot be compared with them.",
            "High density is the positive class. Chance is an accuracy near 0.5, and a balance rate of 1 or more.",
            FIELD_NOISE_NOTE,
        ],
    )


def _tabulate_scores(title: str, scores: dict[str, list[Estimate]]) -> Table:
    return Table(title, ["", *_METRICS], [[name, *row] for name, row in scores.items()])


def _extract_band_features(dataset: Dataset, bands: Sequence[slice], measurement: Measurement | None) -> list[Array]:
    def transform_bands(s: Complexes) -> Array:
        return np.hstack([FourierFeatures().transform(s[:, :, band]) for band in bands])

    feature_counts = [FourierFeatures().transform(np.nan_to_num(dataset.s[:1, :, band])).shape[1] for band in bands]
    return np.hsplit(extract_features(dataset, transform_bands, measurement), np.cumsum(feature_counts)[:-1])


def _create_feature_predictors(dataset: Dataset, cross_validation: _CrossValidation) -> dict[str, Predictor]:
    extractors: dict[str, Any] = {f"Fourier, {count} components": FourierFeatures(count) for count in (5, 10, 20, 40)}
    extractors |= {f"Fourier, {part} alone": FourierFeatures(parts=(part,)) for part in ("magnitude", "phase")}
    extractors["statistics"] = Statistics()
    create_knn_predictor, run = partial(cross_validation.create_model_predictor, "knn"), cross_validation.run
    predictors = {
        name: create_knn_predictor(extract_features(dataset, extractor.transform))
        for name, extractor in extractors.items()
    }
    stride = -(-len(dataset.frequency) // _MAX_BASELINE_FREQUENCY_COUNT)
    magnitudes = extract_features(
        dataset, lambda s: np.abs(s[:, :, ::stride]).reshape(len(s), -1, s.shape[-1]).swapaxes(1, 2)
    )
    # Compiling UMAP takes longer than a whole tiny run.
    reductions = [("pca", 10), ("pca", 40), ("t-sne", 2)] + [("umap", 2)] * (run.size != "tiny")
    for method, component_count in reductions:
        reduction = BlockReduction(method, component_count, run.seed)
        predictors[f"{method}, {component_count} components"] = create_knn_predictor(magnitudes, reduction)
    return predictors


def _evaluate_cancer_detection(
    inputs: Array, has_cancer: Array, is_dense: Array, groups: Array, run: StudyRun
) -> Table:
    splits = list(run.generate_splits(has_cancer, groups, 5, 5))
    cross_validation = _CrossValidation(has_cancer.astype(int), groups, splits, run)

    def predict_without_density(train_rows: Array, test_rows: Array) -> Array:
        y_train = has_cancer[train_rows]
        if np.bincount(y_train, minlength=2).min() < _THRESHOLD_FOLD_COUNT:
            return np.full(len(test_rows), y_train.mean() > 0.5)
        # Cancer is rare, so at its default threshold the SVM classifies every breast as healthy.
        pipeline = make_pipeline(StandardScaler(), CLASSIFIERS["svm"](run.seed))
        classifier = TunedThresholdClassifierCV(pipeline, cv=_THRESHOLD_FOLD_COUNT).fit(inputs[train_rows], y_train)
        return np.asarray(classifier.predict(inputs[test_rows]))

    def predict_with_density(train_rows: Array, test_rows: Array) -> Array:
        y_pred = np.zeros(len(test_rows), int)
        for density in np.unique(is_dense[test_rows]):
            matching_train_rows, test_mask = train_rows[is_dense[train_rows] == density], is_dense[test_rows] == density
            if matching_train_rows.size:
                y_pred[test_mask] = predict_without_density(matching_train_rows, test_rows[test_mask])
        return y_pred

    pooled_predictions = cross_validation.predict_test_folds(predict_without_density)
    stratified_predictions = cross_validation.predict_test_folds(predict_with_density)
    rows: list[list[Cell]] = []
    for name, row_mask in (("low", ~is_dense), ("high", is_dense)):
        rows.append([name, "no", None, None, *cross_validation.score_predictions(pooled_predictions, row_mask)[1:]])
        stratified_scores = cross_validation.score_predictions(stratified_predictions, row_mask)
        rows.append([name, "yes", *_PAPER_CANCER_SCORES[name], *stratified_scores[1:]])
    columns = ["Density", "Known", "Paper's sensitivity", "Paper's specificity", *list(_METRICS)[1:]]
    return Table("Cancer, by an SVM, with and without the density label", columns, rows)
