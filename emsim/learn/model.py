"""A trained model, with its preprocessing and the measurement set-up of its training data."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from emsim.core.constants import Array, Floats
from emsim.core.errors import InputError
from emsim.datasets.storage.reader import Dataset
from emsim.learn.classical.array_classifier import ArrayClassifier
from emsim.learn.examples import extract_features
from emsim.learn.image_features import ImageFeatures
from emsim.learn.network_training import ARCHITECTURES, Network, Task
from emsim.learn.setups import Setup
from emsim.learn.targets import ClassValue, find_applicable_rows


def get_task(model_name: str) -> Task:
    return ARCHITECTURES[model_name].task if model_name in ARCHITECTURES else "classes"


def extract_inputs(dataset: Dataset, features: Any) -> Array:
    """Apply a transformer of S, or `ImageFeatures`, which also need the antenna positions and the reference scans."""
    if isinstance(features, ImageFeatures):
        return features.extract_features(dataset)
    return extract_features(dataset, features.transform)


@dataclass
class Model:
    """A trained model, with its preprocessing and the measurement set-up of its training data."""

    name: str
    """The kind of model, such as "svm" or "unet"."""
    targets: tuple[str, ...]
    """The names of the dataset's arrays that the model predicts."""
    setup: Setup
    features: Any
    estimator: Network | ArrayClassifier
    classes: Array | None
    """The classes of a classifier, or None for another model."""
    map_axes_mm: tuple[Floats, Floats] | None
    origin: str
    """A fingerprint of the training data and options."""
    scores: dict[str, Any]
    """The scores on the test split, each with its 95 % interval."""
    positive_class: ClassValue | None = None
    """In binary classification, the class that sensitivity and the F1 score refer to."""
    missing_target_counts: dict[str, int] = field(default_factory=dict)
    """For each split, the number of samples that were omitted because a target is missing."""

    def predict(self, dataset: Dataset) -> Array:
        """Return a class, values or a map for each sample. The comparator reads consecutive rows as (left, right).

        Args:
            dataset: Usable samples with the measurement set-up of the training data.
        """
        self.setup.require_compatible_dataset(dataset)
        if excluded_count := dataset.count_excluded_samples():
            raise InputError(
                str(dataset.path), f"has {excluded_count:,} unusable samples", "Select a split, or dataset.usable()."
            )
        inputs = extract_inputs(dataset, self.features)
        if self.name == "comparator":
            if len(inputs) % 2:
                raise InputError(
                    str(dataset.path),
                    f"has an odd sample count, {len(inputs)}",
                    "Order the samples in (left, right) pairs.",
                )
            inputs = inputs.reshape(-1, 2, *inputs.shape[1:])
        predictions = np.asarray(self.estimator.predict(inputs))
        return predictions if self.classes is None else self.classes[predictions]

    def list_limitations(self, dataset: Dataset, sample_ids: Array) -> list[str]:
        """Return the warnings that apply to the predictions for `sample_ids`."""
        limitations = []
        if not self.setup.can_compare_positions(dataset):
            limitations.append(
                "Antenna positions were not checked, because the model or the data does not record them."
            )
        names = [name for name in self.targets if name in dataset.names]
        if missing_count := np.count_nonzero(
            ~find_applicable_rows(dataset, names) & np.isin(dataset.sample, sample_ids)
        ):
            limitations.append(
                f"The target is missing in {missing_count:,} of these samples. Leave them out of any score: "
                "where a target does not apply, its prediction has no meaning."
            )
        return limitations
