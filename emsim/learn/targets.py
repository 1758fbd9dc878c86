"""Training targets: their missing values, their descriptions and their positive class."""

import re
from collections.abc import Sequence

import numpy as np

from emsim.core.constants import Array
from emsim.core.errors import InputError, suggest_name
from emsim.datasets.storage.reader import Dataset
from emsim.learn.examples import read_target

ClassValue = bool | int | float | str

TARGET_MEANINGS = {
    "labels/tumour_present": "true if there is any lesion, benign or malignant; cancer_present is for malignant ones",
    "labels/cancer_present": "true if there is a malignant lesion",
    "labels/tumour_count": "the number of lesions, benign or malignant",
    "labels/tumour_mask": "the pixels of any lesion, benign or malignant; a sample is positive if it has one",
    "labels/metastatic_node_count": "the number of metastatic lymph nodes",
}
"""These apply to generated datasets only. An imported label is defined by its author."""
_POSITIVE_NAMES = {
    "malignant",
    "cancer",
    "cancerous",
    "metastatic",
    "tumour",
    "tumor",
    "diseased",
    "abnormal",
    "positive",
}
_NEGATIVE_NAMES = {"benign", "healthy", "normal", "control", "negative", "none", "no", "false"}
_NODE_SLOT_LABELS = ("labels/node_metastatic", "labels/node_parent")
"""These fill an unused slot with false and -1, and not with NaN."""


def find_applicable_rows(dataset: Dataset, names: Sequence[str]) -> Array:
    """Return a mask of the rows that have every target in `names`. NaN in any component, or "", is missing."""
    mask = np.ones(len(dataset), bool)
    for name in names:
        if name in _NODE_SLOT_LABELS and "node_count" in dataset.labels:
            mask &= dataset.labels["node_count"][:] > 0
        mask &= _find_present_tumours(dataset, name)
        if dataset[name].dtype.kind in "biu":
            continue
        values = read_target(dataset, name)
        is_present = values != "" if values.dtype.kind == "U" else np.isfinite(values)
        mask &= is_present.reshape(len(values), -1).all(axis=1)
    return mask


def _find_present_tumours(dataset: Dataset, name: str) -> Array | bool:
    """Return a mask of the rows that have the tumour of the parameter `name`. emsim 0.1 also filled the other rows."""
    match = re.fullmatch(r"parameters/(tumours\.\d+)(?:\.(\d+))?\.(?!count$|present$)[a-z].*", name)
    if not match:
        return True
    parameters, tumour_key, copy_index = dataset.parameters, match[1], int(match[2] or 0)
    tumour_count = parameters[f"{tumour_key}.count"][:] if f"{tumour_key}.count" in parameters else copy_index + 1
    presence_column = parameters.get(f"{tumour_key}.{copy_index}.present" if copy_index else f"{tumour_key}.present")
    return np.asarray((copy_index < tumour_count) & (True if presence_column is None else presence_column[:] == 1))


def choose_positive_class(classes: Array, requested_class: ClassValue | None) -> ClassValue | None:
    """Return the class whose recall is the sensitivity, or None for more than two classes.

    The default is the class whose name denotes disease, or the opposite of the class whose name denotes health.
    Otherwise it is the second in sorted order: true, or the greater number.
    """
    values: list[ClassValue] = classes.tolist()
    names = [str(value).casefold() for value in values]
    if requested_class is None:
        disease_scores = [(name in _POSITIVE_NAMES) - (name in _NEGATIVE_NAMES) for name in names]
        return values[int(disease_scores[1] >= disease_scores[0])] if len(values) == 2 else None
    if len(values) != 2:
        raise InputError("positive_class", f"requires two classes, but the target has {len(values)}", "Omit it.")
    if requested_class in values:
        return values[values.index(requested_class)]
    if (name := str(requested_class).casefold()) not in names:
        raise InputError("positive_class", f"cannot be '{requested_class}'", suggest_name(name, map(str, values)))
    return values[names.index(name)]
