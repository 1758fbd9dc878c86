"""Selection of the best combination of sub-bands for an SVM with an RBF kernel."""

from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from emsim.core.constants import Array
from emsim.learn.metrics import balanced_accuracy
from emsim.studies.results import Split

BandIndices = tuple[int, ...]


def predict_with_bands(
    band_features: Sequence[Array], labels: Array, train_rows: Array, test_rows: Array, subsets: Sequence[BandIndices]
) -> Array:
    """Fit an SVM for each subset of the bands, and return predictions of shape (subset, test row).

    The kernel is exp(-mean_b |x_b - y_b|² / n_b), for the n_b standardised features of band b in samples x and y.
    Each band's distances are computed once, for all subsets.
    """
    scaled_bands = [StandardScaler().fit(band[train_rows]).transform(band) for band in band_features]
    distances = [euclidean_distances(band, band[train_rows], squared=True) / band.shape[1] for band in scaled_bands]
    predictions = []
    for subset in subsets:
        kernel = np.exp(-np.mean([distances[index] for index in subset], axis=0))
        svm = SVC(kernel="precomputed", class_weight="balanced").fit(kernel[train_rows], labels[train_rows])
        predictions.append(svm.predict(kernel[test_rows]))
    return np.array(predictions)


def select_best_bands(band_features: Sequence[Array], labels: Array, folds: Iterable[Split]) -> BandIndices:
    """Return the subset with the highest balanced accuracy over `folds`. A tie goes to the smaller subset."""
    band_indices = range(len(band_features))
    subsets = [subset for index in band_indices for subset in combinations(band_indices, index + 1)]
    fold_results = [
        (labels[test_rows], predict_with_bands(band_features, labels, train_rows, test_rows, subsets))
        for train_rows, test_rows in folds
    ]
    y_true, predictions = (np.hstack(column) for column in zip(*fold_results, strict=True))
    return subsets[int(np.argmax([balanced_accuracy(y_true, y_pred) for y_pred in predictions]))]
