"""Conversion of a dataset to the inputs and targets of a model."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from emsim.core.constants import Array, Complexes, Integers
from emsim.core.errors import InputError, suggest_name
from emsim.datasets.recipes.measurement import Measurement
from emsim.datasets.storage.columns import iterate_row_blocks
from emsim.datasets.storage.generated import list_user_labels
from emsim.datasets.storage.reader import Dataset

ANATOMY_PARAMETERS, ARRAY_PARAMETERS = ("parameters/phantom", "parameters/file"), "parameters/array."
_PER_LESION_LABELS = ("labels/tumour_center_m", "labels/tumour_diameter_m", "labels/node_")


def extract_features(
    dataset: Dataset, transform: Callable[[Complexes], Array], measurement: Measurement | None = None
) -> Array:
    """Apply `measurement` and then `transform` to the S of every sample, in blocks. Unmeasured channels are zero.

    `s_empty` is subtracted if the dataset has it. `s_twin` is not, because it cannot be measured on a patient.
    """
    sample_ids, feature_blocks = dataset.sample, []
    for block in iterate_row_blocks(len(dataset), dataset.s.row_bytes):
        s = np.nan_to_num(dataset.s[block])
        if measurement:
            scans = zip(s, sample_ids[block], strict=True)
            s = np.stack(
                [measurement.apply_drift_and_noise(scan, 0, int(index), dataset.frequency) for scan, index in scans]
            )
        feature_blocks.append(transform(s - dataset["s_empty"][block] if "s_empty" in dataset.names else s))
    return np.concatenate(feature_blocks)


def resolve_column_name(dataset: Dataset, name: str) -> str:
    """Return the name of a label or parameter with its prefix, "labels/" or "parameters/", which `name` may omit."""
    column_names = [column for column in dataset.names if column.startswith(("labels/", "parameters/"))]
    for candidate in (name, f"labels/{name}", f"parameters/{name}"):
        if candidate in column_names:
            return candidate
    remedy = suggest_name(name, [column.partition("/")[2] for column in column_names])
    raise InputError(str(dataset.path), f"has no label or parameter '{name}'", f"Set --target. {remedy}")


def read_target(dataset: Dataset, name: str) -> Array:
    """Read a label or parameter. A label with a slot for each tumour or node is reduced to its first slot."""
    name = resolve_column_name(dataset, name)
    values = np.asarray(dataset[name][:])
    has_slots = name.startswith(_PER_LESION_LABELS) and name.removeprefix("labels/") not in list_user_labels(
        dataset.recipe
    )
    values = values[:, 0] if has_slots and values.ndim > 1 else values
    return values.astype(str) if values.dtype.kind == "O" else values


def read_regression_targets(dataset: Dataset, names: Sequence[str]) -> Array:
    """Read numeric targets as one array of shape (sample, value)."""
    columns = [read_target(dataset, name) for name in names]
    for name, column in zip(names, columns, strict=True):
        if column.dtype.kind not in "iuf" or column.ndim > 2:
            raise InputError(name, "is not a number or a point", "Choose a numeric --target, or a classifier.")
    return np.column_stack(columns).astype(float)


def encode_columns(dataset: Dataset, *prefixes: str) -> Array:
    """Return a string key for each sample, from all columns with these prefixes. It is empty if no column matches."""
    columns = [dataset[name][:].tolist() for name in dataset.names if name.startswith(prefixes)]
    return np.array([repr(row) for row in zip(*columns, strict=True)] or [""] * len(dataset))


def sample_left_right_pairs(dataset: Dataset, is_diseased: Array, seed: int, max_pair_count: int = 16) -> Integers:
    """Return row indices of shape (pair, side).

    Up to `max_pair_count` pairs are drawn for each density class, stand-off and combination of the two sides' labels.
    The sides are always different breasts, because identical signals would leak the label of a healthy pair.
    """
    stratum_keys = encode_columns(dataset, "labels/density_class", ARRAY_PARAMETERS)
    anatomy_keys = encode_columns(dataset, *ANATOMY_PARAMETERS)
    anatomy_keys = anatomy_keys if anatomy_keys[0] else dataset.sample
    rng, pairs = np.random.default_rng(seed), []
    for stratum_key, *side_labels in product(np.unique(stratum_keys), (False, True), (False, True)):
        left_rows, right_rows = (
            np.flatnonzero((stratum_keys == stratum_key) & (is_diseased == label)) for label in side_labels
        )
        candidate_pairs = np.argwhere(anatomy_keys[left_rows][:, None] != anatomy_keys[right_rows])
        pairs += [(left_rows[i], right_rows[j]) for i, j in rng.permutation(candidate_pairs)[:max_pair_count]]
    if not pairs:
        cause = "has a split with no two breasts of the same density class"
        raise InputError(str(dataset.path), cause, "Add more breasts.")
    return np.array(pairs)
