"""Conversion of a fitted scikit-learn or XGBoost classifier to an `ArrayClassifier`, by documented attributes only."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.special import logit
from sklearn.preprocessing import StandardScaler

from emsim.core.constants import Array
from emsim.core.errors import InputError
from emsim.learn.classical.array_classifier import ArrayClassifier
from emsim.learn.classical.trees import LEAF, Tree, concatenate_trees
from emsim.learn.classifiers import CLASSIFIERS

_MAX_QDA_FEATURE_COUNT = 4096


def fit_classifier(name: str, inputs: Array, class_indices: Array, seed: int) -> ArrayClassifier:
    """Standardise `inputs`, and fit `CLASSIFIERS[name]` to them."""
    if name == "qda" and inputs.shape[1] > _MAX_QDA_FEATURE_COUNT:
        raise InputError(
            name,
            f"accepts at most {_MAX_QDA_FEATURE_COUNT:,} features, not {inputs.shape[1]:,}",
            "Use --features statistics.",
        )
    classifier, scaler = CLASSIFIERS[name](seed), StandardScaler()
    try:
        inputs = scaler.fit_transform(inputs)
        if name == "svm":  # the value of gamma="scale", which a fitted SVC does not expose
            classifier.set_params(gamma=1 / (inputs.shape[1] * inputs.var(dtype=float) or 1))
        classifier.fit(inputs, class_indices)
    except ValueError as error:
        raise InputError(name, str(error).rstrip("."), "Add samples, or choose another model.") from error
    if name == "knn":
        arrays = convert_neighbours(inputs, class_indices, min(classifier.n_neighbors, (len(inputs) + 1) // 2))
    elif name == "xgboost":
        arrays = convert_booster(json.loads(classifier.get_booster().save_raw("json")))
    else:
        arrays = CONVERTERS[name](classifier)
    return ArrayClassifier(name, convert_scaler(scaler) | arrays)


def convert_scaler(scaler: Any) -> dict[str, Array]:
    return {"input_mean": scaler.mean_, "input_scale": scaler.scale_}


def convert_neighbours(samples: Array, class_indices: Array, neighbour_count: int) -> dict[str, Array]:
    return {"samples": samples, "sample_classes": class_indices, "neighbour_count": np.array(neighbour_count)}


def convert_booster(model: Mapping[str, Any]) -> dict[str, Array]:
    """Convert a model in XGBoost's JSON schema. Each tree adds to the margin of one class."""
    base_margins = np.array(json.loads(model["learner"]["learner_model_param"]["base_score"]), np.float32, ndmin=1)
    booster = model["learner"]["gradient_booster"]["model"]
    is_binary = model["learner"]["objective"]["name"] == "binary:logistic"
    if is_binary:  # its base score is a probability, and the margin of class 0 is always 0
        base_margins = np.array([0, logit(base_margins[0])], np.float32)
    trees = [Tree(np.full((1, 2), LEAF), np.zeros(1, int), np.zeros(1), base_margins[None])]
    for tree, class_index in zip(booster["trees"], booster["tree_info"], strict=True):
        values = np.asarray(tree["split_conditions"], np.float32)  # a split's threshold, or a leaf's margin
        leaf_scores = np.zeros((len(values), len(base_margins)), np.float32)
        leaf_scores[:, class_index + is_binary] = values
        children = np.column_stack([tree["left_children"], tree["right_children"]])
        thresholds = np.nextafter(values.astype(float), -np.inf)  # XGBoost tests with <, and `Tree` with <=
        trees.append(Tree(children, np.asarray(tree["split_indices"]), thresholds, leaf_scores))
    return concatenate_trees([trees])


def _convert_lda(lda: Any) -> dict[str, Array]:
    """With two classes, scikit-learn stores the score of class 1 relative to class 0."""
    padding = (int(len(lda.coef_) == 1), 0)
    return {"weights": np.pad(lda.coef_, (padding, (0, 0))), "biases": np.pad(lda.intercept_, padding)}


def _convert_qda(qda: Any) -> dict[str, Array]:
    variances, rotations = np.stack(qda.scalings_), np.stack(qda.rotations_)
    return {"priors": qda.priors_, "means": qda.means_, "variances": variances, "rotations": rotations}


def _convert_naive_bayes(classifier: Any) -> dict[str, Array]:
    return {"priors": classifier.class_prior_, "means": classifier.theta_, "variances": classifier.var_}


def _convert_svm(svm: Any) -> dict[str, Array]:
    sign = -1 if len(svm.n_support_) == 2 else 1  # with two classes, scikit-learn negates LIBSVM's decision function
    return {
        "support_vectors": svm.support_vectors_,
        "support_counts": svm.n_support_,
        "coefficients": sign * svm.dual_coef_,
        "biases": sign * svm.intercept_,
        "gamma": np.array(svm.gamma, float),
    }


def _extract_tree(classifier: Any) -> Tree:
    tree = classifier.tree_
    return Tree(
        np.column_stack([tree.children_left, tree.children_right]), tree.feature, tree.threshold, tree.value[:, 0]
    )


def _convert_bagged_forests(ensemble: Any) -> dict[str, Array]:
    """Convert bagged forests, each of which was fitted on a different permutation of the features."""
    forests = []
    for forest, feature_order in zip(ensemble.estimators_, ensemble.estimators_features_, strict=True):
        trees = [_extract_tree(classifier) for classifier in forest.estimators_]
        for index, tree in enumerate(trees):
            features, is_split = tree.split_features.copy(), tree.split_features >= 0
            features[is_split] = feature_order[features[is_split]]
            trees[index] = tree._replace(split_features=features)
        forests.append(trees)
    return concatenate_trees(forests)


def _convert_adaboost(ensemble: Any) -> dict[str, Array]:
    """SAMME: a tree of weight w adds w to the class that it predicts, and -w / (K - 1) to the other K - 1."""
    trees = []
    # Boosting that stops early leaves more weights than trees.
    for classifier, weight in zip(ensemble.estimators_, ensemble.estimator_weights_, strict=False):
        tree = _extract_tree(classifier)
        class_count = tree.leaf_scores.shape[1]
        is_predicted = tree.leaf_scores.argmax(axis=1)[:, None] == np.arange(class_count)
        trees.append(tree._replace(leaf_scores=np.where(is_predicted, weight, -1 / (class_count - 1) * weight)))
    return concatenate_trees([trees])


CONVERTERS: dict[str, Callable[[Any], dict[str, Array]]] = {
    "lda": _convert_lda,
    "qda": _convert_qda,
    "naive-bayes": _convert_naive_bayes,
    "svm": _convert_svm,
    "tree": lambda tree: concatenate_trees([[_extract_tree(tree)]]),
    "forest": lambda forest: concatenate_trees([[_extract_tree(tree) for tree in forest.estimators_]]),
    "forest-ensemble": _convert_bagged_forests,
    "adaboost": _convert_adaboost,
}
