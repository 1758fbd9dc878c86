"""A fitted classifier as plain arrays, so its predictions do not depend on the version of the fitting library.

Each family computes a score for every class from the standardised features x. The prediction is the first class with
the highest score.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from sklearn.neighbors import KNeighborsClassifier

from emsim.core.constants import Array
from emsim.core.errors import InputError
from emsim.datasets.storage.columns import iterate_row_blocks
from emsim.learn.archives import ArraySchema, validate_arrays
from emsim.learn.classical import trees

Arrays = Mapping[str, Array]


def _score_linear(arrays: Arrays, inputs: Array) -> Array:
    """Return w_k · x + b_k, for the weights w and the bias b of each class k."""
    return np.asarray(inputs @ arrays["weights"].T + arrays["biases"])


def _score_gaussian(arrays: Arrays, inputs: Array) -> Array:
    """Return ln p_k - Σ_i (z_i² / v_ki + ln v_ki) / 2 for each class k.

    p is the prior, v the variances and z = (x - mean_k) rotation_k. Naive Bayes has no rotation.
    """
    scores = []
    with np.errstate(divide="ignore", invalid="ignore"):  # identical training samples give variances of 0
        for index, variances in enumerate(arrays["variances"]):
            offsets = inputs - arrays["means"][index]
            if "rotations" in arrays:
                offsets = offsets @ arrays["rotations"][index]
            np.square(offsets, out=offsets)
            distances = np.divide(offsets, variances, out=offsets).sum(axis=1)
            scores.append(np.log(arrays["priors"][index]) - (distances + np.log(variances).sum()) / 2)
    return np.column_stack(scores)


def _score_neighbours(arrays: Arrays, inputs: Array) -> Array:
    """Return each class's fraction of the nearest training samples. A brute-force `fit` only stores the samples."""
    search = KNeighborsClassifier(int(arrays["neighbour_count"]), algorithm="brute")
    return np.asarray(search.fit(arrays["samples"], arrays["sample_classes"]).predict_proba(inputs))


def _score_support_vectors(arrays: Arrays, inputs: Array) -> Array:
    """Count one-against-one votes. Class i beats class j > i where Σ_n a_n exp(-γ |x - v_n|²) + b > 0.

    The sum is over the support vectors v of both classes. As in LIBSVM, the vectors are sorted by class, and the
    coefficients a of class i against class j are in row j - 1 if j > i, and otherwise in row j.
    """
    vectors, coefficients, counts = arrays["support_vectors"], arrays["coefficients"], arrays["support_counts"]
    class_slices = [slice(end - count, end) for count, end in zip(counts, np.cumsum(counts), strict=True)]
    votes, squared_norms = np.zeros((len(inputs), len(counts)), int), (vectors**2).sum(axis=1)
    for rows in iterate_row_blocks(len(inputs), 8 * max(vectors.shape)):
        block = inputs[rows].astype(float)
        squared_distances = (block**2).sum(axis=1)[:, None] + squared_norms - 2 * (block @ vectors.T)
        similarities = np.exp(-arrays["gamma"] * squared_distances.clip(0))
        weighted_sums = [
            similarities[:, class_columns] @ coefficients[:, class_columns].T for class_columns in class_slices
        ]
        for bias, (i, j) in zip(arrays["biases"], combinations(range(len(counts)), 2), strict=True):
            class_i_wins = weighted_sums[i][:, j - 1] + weighted_sums[j][:, i] + bias > 0
            votes[rows, i] += class_i_wins
            votes[rows, j] += ~class_i_wins
    return votes


def _validate_gaussian(arrays: Arrays) -> None:
    if np.any(arrays["variances"] < 0) or np.any(arrays["priors"] <= 0):
        raise ValueError("a variance is negative, or a prior is not positive")


def _validate_neighbours(arrays: Arrays) -> None:
    if not 1 <= arrays["neighbour_count"] <= len(arrays["samples"]):
        raise ValueError(f"neighbour_count is outside 1 to {len(arrays['samples'])}")


def _validate_support_vectors(arrays: Arrays) -> None:
    counts = arrays["support_counts"].tolist()
    if min(counts) < 0 or sum(counts) != len(arrays["support_vectors"]) or arrays["gamma"] <= 0:
        raise ValueError("support_counts do not add up to the support vectors, or gamma is not positive")


class _Family(NamedTuple):
    schema: ArraySchema
    compute_scores: Callable[[Arrays, Array], Array]
    validate_values: Callable[[Arrays], None] | None = None


_SCALING: ArraySchema = {"input_mean": ("f", ("features",)), "input_scale": ("f", ("features",))}
_GAUSSIAN: ArraySchema = {
    "priors": ("f", ("classes",)),
    "means": ("f", ("classes", "features")),
    "variances": ("f", ("classes", "features")),
}
_ROTATED_GAUSSIAN: ArraySchema = {**_GAUSSIAN, "rotations": ("f", ("classes", "features", "features"))}
_LINEAR: ArraySchema = {"weights": ("f", ("classes", "features")), "biases": ("f", ("classes",))}
_NEIGHBOURS: ArraySchema = {
    "samples": ("f", ("samples", "features")),
    "sample_classes": ("i", ("samples",)),
    "neighbour_count": ("i", ()),
}
_SUPPORT_VECTORS: ArraySchema = {
    "support_vectors": ("f", ("vectors", "features")),
    "support_counts": ("i", ("classes",)),
    "coefficients": ("f", ("other_classes", "vectors")),
    "biases": ("f", ("class_pairs",)),
    "gamma": ("f", ()),
}
_FAMILIES = {
    "lda": _Family(_LINEAR, _score_linear),
    "qda": _Family(_ROTATED_GAUSSIAN, _score_gaussian, _validate_gaussian),
    "naive-bayes": _Family(_GAUSSIAN, _score_gaussian, _validate_gaussian),
    "knn": _Family(_NEIGHBOURS, _score_neighbours, _validate_neighbours),
    "svm": _Family(_SUPPORT_VECTORS, _score_support_vectors, _validate_support_vectors),
    **dict.fromkeys(
        ("tree", "forest", "forest-ensemble", "adaboost", "xgboost"),
        _Family(trees.SCHEMA, trees.score_trees, trees.validate_trees),
    ),
}


@dataclass(frozen=True)
class ArrayClassifier:
    name: str
    """A key of `classifiers.CLASSIFIERS`."""
    arrays: Arrays

    def validate_parameters(self, feature_count: int, class_count: int) -> None:
        """Raise ValueError unless `predict` is safe on these arrays, and gives indices below `class_count`."""
        family, arrays = _FAMILIES[self.name], self.arrays
        schema = {**_SCALING, **family.schema}
        if unknown_names := arrays.keys() - schema.keys():
            raise ValueError(f"the array {min(unknown_names)} does not belong to the model {self.name}")
        sizes = {"other_classes": class_count - 1, "class_pairs": class_count * (class_count - 1) // 2}
        validate_arrays(arrays, schema, features=feature_count, classes=class_count, **sizes)
        if np.any(arrays["input_scale"] <= 0):
            raise ValueError("input_scale is not positive")
        if "sample_classes" in arrays and not np.array_equal(np.unique(arrays["sample_classes"]), range(class_count)):
            raise ValueError(f"sample_classes are not the indices 0 to {class_count - 1}")
        if family.validate_values:
            family.validate_values(arrays)

    def predict(self, inputs: Array) -> Array:
        """Return the class index of each row. Standardisation uses the dtype of `inputs`, as in training."""
        standardised_inputs = inputs - self.arrays["input_mean"].astype(inputs.dtype)
        standardised_inputs /= self.arrays["input_scale"].astype(inputs.dtype)
        if not np.isfinite(standardised_inputs).all():
            raise InputError("s", "gives features that are not finite", "Check the data for extreme values.")
        return np.asarray(_FAMILIES[self.name].compute_scores(self.arrays, standardised_inputs).argmax(axis=1))
