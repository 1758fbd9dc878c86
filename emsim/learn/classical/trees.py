"""Ensembles of decision trees as flat arrays. A single tree, a forest and boosted trees all take this form."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from emsim.core.compilation import compile_kernel
from emsim.core.constants import Array
from emsim.learn.archives import ArraySchema

LEAF = -1
"""Both child indices of a leaf."""
SCHEMA: ArraySchema = {
    "roots": ("i", ("forests", "trees")),
    "children": ("i", ("nodes", 2)),
    "split_features": ("i", ("nodes",)),
    "thresholds": ("f", ("nodes",)),
    "leaf_scores": ("f", ("nodes", "classes")),
}
_BLOCK_SAMPLE_COUNT = 64  # so that a block's inputs and one tree stay in the CPU cache together


class Tree(NamedTuple):
    """One row for each node, with the root first. A sample goes to child 0 if its feature is <= the threshold."""

    children: Array
    split_features: Array
    thresholds: Array
    leaf_scores: Array


def concatenate_trees(forests: Sequence[Sequence[Tree]]) -> dict[str, Array]:
    """Return the arrays of `SCHEMA`, for forests of equal size."""
    trees = [tree for forest in forests for tree in forest]
    node_counts = np.array([len(tree.children) for tree in trees])
    roots = np.cumsum(node_counts) - node_counts
    arrays = dict(zip(Tree._fields, map(np.concatenate, zip(*trees, strict=True)), strict=True))
    arrays["children"] = arrays["children"] + np.repeat(roots, node_counts)[:, None] * (arrays["children"] >= 0)
    return arrays | {"roots": roots.reshape(len(forests), -1)}


def validate_trees(arrays: Mapping[str, Array]) -> None:
    """Check indices, which the kernel does not. A child must follow its parent in one tree, which excludes cycles."""
    roots, children = arrays["roots"].ravel(), arrays["children"]
    ends = np.append(roots[1:], len(children))
    if roots[0] != 0 or np.any(ends <= roots):
        raise ValueError(f"the root indices do not increase from 0 within the {len(children)} nodes")
    splits = np.flatnonzero((children != LEAF).any(axis=1))
    tree_ends = np.repeat(ends, ends - roots)[splits]
    if np.any((children[splits] <= splits[:, None]) | (children[splits] >= tree_ends[:, None])):
        raise ValueError("a child index is outside its tree, or does not follow its parent")
    features, feature_count = arrays["split_features"][splits], len(arrays["input_mean"])
    if np.any((features < 0) | (features >= feature_count)):
        raise ValueError(f"a split's feature index is outside 0 to {feature_count - 1}")


def score_trees(arrays: Mapping[str, Array], inputs: Array) -> Array:
    """Return the mean over forests of their trees' mean leaf score, with the shape (sample, class).

    The precision and the order of summation are those of scikit-learn and XGBoost, so ties resolve identically.
    """
    inputs = np.ascontiguousarray(inputs, np.float32)
    nodes = [arrays[name] for name in Tree._fields]
    forest_scores = [_sum_leaf_scores(inputs, roots, *nodes) / len(roots) for roots in arrays["roots"]]
    return np.asarray(np.mean(forest_scores, axis=0))


@compile_kernel()
def _sum_leaf_scores(
    inputs: Array, roots: Array, children: Array, split_features: Array, thresholds: Array, leaf_scores: Array
) -> Array:
    """The samples of a block descend a tree together, one level at a time, so no branch depends on the data."""
    scores = np.zeros((len(inputs), leaf_scores.shape[1]), leaf_scores.dtype)
    # Unsigned indices avoid Numba's check for negative indices.
    nodes, active_rows = np.empty(_BLOCK_SAMPLE_COUNT, np.uint32), np.empty(_BLOCK_SAMPLE_COUNT, np.uint32)
    for start in range(0, len(inputs), _BLOCK_SAMPLE_COUNT):
        block, block_scores = inputs[start : start + len(nodes)], scores[start : start + len(nodes)]
        for root in roots:
            for sample in range(len(block)):
                nodes[sample], active_rows[sample] = root, sample
            active_count = len(block) if children[root, 0] != LEAF else 0
            while active_count:
                previous_count, active_count = active_count, 0
                for index in range(previous_count):
                    row = active_rows[index]
                    node = nodes[row]
                    child_slot = np.uint32(block[row, np.uint32(split_features[node])] > thresholds[node])
                    child = np.uint32(children[node, child_slot])
                    nodes[row], active_rows[np.uint32(active_count)] = child, row
                    active_count += children[child, 0] != LEAF
            for class_index in range(scores.shape[1]):
                for sample in range(len(block)):
                    block_scores[sample, class_index] += leaf_scores[nodes[sample], class_index]
    return scores
