"""The summary of a stored dataset that `emsim info` prints."""

import json
from typing import Any

import numpy as np

from emsim.core.constants import GHZ
from emsim.datasets.storage.mesh_errors import describe_mesh_error
from emsim.datasets.storage.reader import SPLITS, STORED_SPLITS, UNSPLIT, Dataset

_MAX_CLASS_COUNT = 32
_MAX_LISTED_FAILURES = 5


def count_classes(dataset: Dataset) -> dict[str, dict[str, dict[str, int]]]:
    """Return the sample counts by label, value and split, for labels with at most _MAX_CLASS_COUNT values."""
    row_splits, counts = dataset.split, {}
    split_names = [name for name in STORED_SPLITS if name in row_splits]
    for label, column in dataset.labels.items():
        if column.ndim == 1 and column.dtype.kind in "biuO":
            values, value_indices = np.unique(column[:], return_inverse=True)
            if len(values) <= _MAX_CLASS_COUNT:
                counts_by_split = {
                    name: np.bincount(value_indices[row_splits == name], minlength=len(values)) for name in split_names
                }
                counts[label] = {
                    value if isinstance(value, str) else str(value).lower(): {
                        name: int(value_counts[value_index]) for name, value_counts in counts_by_split.items()
                    }
                    for value_index, value in enumerate(values)
                }
    return counts


def summarise_dataset(dataset: Dataset) -> dict[str, Any]:
    sample_count, view_count, frequency_count, receiver_count, transmitter_count = dataset.s.shape
    attributes, row_splits, failures = dataset.attributes, dataset.split, dataset.failures
    classes = {
        label: {value: sum(counts_by_split.values()) for value, counts_by_split in values.items()}
        for label, values in count_classes(dataset).items()
    }
    quality_values = {name: column[:] for name, column in dataset.quality.items() if column.dtype != bool}
    split_counts = {name: int(np.count_nonzero(row_splits == name)) for name in SPLITS}
    return {
        "path": str(dataset.path),
        "samples": sample_count,
        "complete": not failures,
        "failed": len(failures),
        "failures": {str(sample): failures[sample] for sample in list(failures)[:_MAX_LISTED_FAILURES]},
        "quantity": attributes["quantity"],
        "views": view_count,
        "frequencies": frequency_count,
        "band_ghz": (dataset.frequency[[0, -1]] / GHZ).tolist(),
        "receivers": receiver_count,
        "transmitters": transmitter_count,
        **({} if UNSPLIT in row_splits else {"split": split_counts}),
        "groups": len(np.unique(dataset.group)),
        "classes": classes,
        "labels": list(dataset.labels),
        "parameters": list(dataset.parameters),
        "unconverged": dataset.count_unconverged_samples(),
        "excluded": dataset.count_excluded_samples(),
        **({"mesh_error": describe_mesh_error(dataset.mesh_error)} if dataset.mesh_error else {}),
        "quality_range": {
            name: [values.min().item(), values.max().item()]
            for name, values in quality_values.items()
            if np.isfinite(values).all()
        },
        "seed": int(attributes["seed"]),
        "format_version": int(attributes["format_version"]),
        "versions": json.loads(attributes["versions"]),
    }
