"""Training and prediction, for any model and any compatible dataset."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from emsim.core.constants import Array
from emsim.core.errors import InputError, suggest_name
from emsim.core.outputs import require_writable_path
from emsim.datasets.storage.reader import SPLITS, Dataset, open_dataset
from emsim.datasets.storage.result_files import open_result
from emsim.learn import examples, scoring
from emsim.learn.classical.array_classifier import ArrayClassifier
from emsim.learn.classical.conversion import fit_classifier
from emsim.learn.classifiers import CLASSIFIERS
from emsim.learn.features import BandFeatures, FourierFeatures, Matrices, Spectra, Statistics, Streams
from emsim.learn.image_features import IMAGE_FEATURES, ImageFeatures
from emsim.learn.metrics import Estimate
from emsim.learn.model import Model, extract_inputs, get_task
from emsim.learn.network_training import ARCHITECTURES, Network, resolve_torch_device
from emsim.learn.persistence.model_files import MODEL_FILE, find_model_file, load_model, save_model
from emsim.learn.setups import Setup, read_map_axes_mm, require_uniform_ring
from emsim.learn.targets import ClassValue, choose_positive_class, find_applicable_rows
from emsim.learn.waveforms import WaveformFeatures
from emsim.scene.solution import ProgressCallback, ignore_progress
from emsim.simulation.result import Result

MODELS = (*ARCHITECTURES, *CLASSIFIERS)
FEATURES = {"spectra": Spectra, "fourier": FourierFeatures, "statistics": Statistics, "waveform": WaveformFeatures}
GRID_TARGETS = ("tumours.0.angle_deg", "tumours.0.depth_mm", "tumours.0.length_mm")

DatasetSource = Dataset | str | Path

_logger = logging.getLogger(__name__)


class _SplitData(NamedTuple):
    inputs: Array
    targets: Array
    groups: Array


def train(
    model: str,
    data: DatasetSource,
    output: str | Path | None = None,
    *,
    target: str | Sequence[str] = (),
    positive_class: ClassValue | None = None,
    features: str | None = None,
    epochs: int | None = None,
    seed: int = 0,
    device: str = "auto",
    progress: ProgressCallback = ignore_progress,
) -> Model:
    """Fit a model on the train split, stop early on the validation split, and score it on the test split.

    Samples in which a target is missing are omitted from every split.

    Args:
        model: The kind of model, as `emsim train --help` lists them, such as "svm" or "unet".
        data: A `Dataset`, or its path.
        output: A directory for the model, and for the checkpoints from which the same call resumes.
        target: The label or parameter to learn. A regressor takes several. The default depends on the model.
        positive_class: In binary classification, the class that sensitivity refers to. By default it is the class whose
            name means disease, or else the second in sorted order.
        features: For a classifier, "spectra" (the default), "fourier", "statistics" or "waveform". For a classifier, a
            regressor or "unet", also "image", the radar image, or "inversion", the reconstructed property maps.
        epochs: The maximum number of training epochs of a network.
        seed: The seed of the model's initialisation and training.
        device: Where a network runs: "cpu", "cuda", or "auto", which is a GPU if torch finds one.
        progress: A function that is called with the completed fraction of the work.
    """
    if model not in MODELS:
        raise InputError("model", f"cannot be '{model}'", suggest_name(model, MODELS))
    if epochs is not None and (epochs < 1 or model in CLASSIFIERS):
        raise InputError("epochs", f"cannot be {epochs} for {model}", "Omit it, or set it to 1 or more for a network.")
    resolve_torch_device(device)
    dataset, task, output_directory = _resolve_dataset(data), get_task(model), None if output is None else Path(output)
    requested_names = [target] if isinstance(target, str) else target or _choose_default_targets(model, dataset)
    target_names = tuple(examples.resolve_column_name(dataset, name) for name in requested_names)
    training_set = dataset["train"]
    extractor = _create_extractor(model, features, training_set)
    origin = repr((model, dataset.attributes.get("digest"), len(training_set), target_names, features, seed))
    network = None if model in CLASSIFIERS else Network(model, None, epochs, seed, device)
    if output_directory:
        _require_replaceable_model(output_directory, origin, network)

    splits, missing_target_counts = {}, {}
    for split in (name for name in SPLITS if name in dataset.split):
        is_applicable = find_applicable_rows(dataset[split], target_names)
        missing_target_counts[split] = int(np.count_nonzero(~is_applicable))
        if split == "train" and (sample_count := np.count_nonzero(is_applicable)) < 2:
            cause = f"'train' has fewer than two samples with this target: {sample_count} of {len(training_set):,}"
            raise InputError("split", cause, "Add samples, or choose another target.")
        if is_applicable.any():
            splits[split] = _load_split(model, dataset[split][is_applicable], extractor, target_names, seed)
            _logger.debug("The %s split has inputs of shape %s", split, splits[split].inputs.shape)
    classes = None
    if task == "classes":
        classes, splits = _encode_classes(splits, target_names[0])
        positive_class = choose_positive_class(classes, positive_class)
    elif positive_class is not None:
        raise InputError("positive_class", f"does not apply to {model}, which is not a classifier", "Omit it.")
    estimator: Network | ArrayClassifier
    if network is None:
        estimator = fit_classifier(model, *splits["train"][:2], seed)
    else:
        if model == "modal-net":
            require_uniform_ring(training_set)
        validation = splits["validation"][:2] if "validation" in splits else None
        checkpoint_directory = output_directory / "checkpoints" if output_directory else None
        estimator = network.fit(*splits["train"][:2], validation, checkpoint_directory, progress)
    axes_mm = read_map_axes_mm(dataset) if task == "map" else None
    setup = Setup.from_dataset(training_set)
    trained_model = Model(model, target_names, setup, extractor, estimator, classes, axes_mm, origin, {})
    trained_model.positive_class, trained_model.missing_target_counts = positive_class, missing_target_counts
    if "test" in splits:
        scores = _score_model(trained_model, splits["test"])
        trained_model.scores = {name: score._asdict() for name, score in scores.items()}
    if output_directory:
        save_model(trained_model, output_directory)
    return trained_model


def predict(
    model: Model | str | Path, data: DatasetSource | Result, *, split: str | None = None, device: str = "auto"
) -> dict[str, Array]:
    """Return `sample` and `prediction` for each usable sample, and for maps their axes `x_mm` and `y_mm`.

    Args:
        model: A `Model`, or the directory that `train` wrote.
        data: A `Dataset`, its path, or a `Result`. Its measurement set-up must be that of the training data.
        split: The one split to predict. The default is all usable samples.
        device: Where a network runs: "cpu", "cuda", or "auto", which is a GPU if torch finds one.
    """
    if isinstance(data, Result):
        with open_result(data) as dataset:
            return predict(model, dataset, split=split, device=device)
    model, dataset = model if isinstance(model, Model) else load_model(model), _resolve_dataset(data)
    if isinstance(model.estimator, Network):
        model.estimator.device = device
    # Omitting an unusable side of one pair would misalign all later pairs.
    dataset = dataset[dataset.indices(split)] if split else dataset if model.name == "comparator" else dataset.usable()
    if not len(dataset):
        raise InputError(str(dataset.path), "has no usable samples", "See `emsim info`.")
    predictions = model.predict(dataset)
    sample_ids = dataset.sample.reshape(-1, 2) if model.name == "comparator" else dataset.sample
    axes_mm = dict(zip(("x_mm", "y_mm"), model.map_axes_mm or (), strict=False))
    return {"sample": sample_ids, "prediction": predictions} | axes_mm


def _resolve_dataset(source: DatasetSource) -> Dataset:
    return source if isinstance(source, Dataset) else open_dataset(source)


def _require_replaceable_model(directory: Path, origin: str, network: Network | None) -> None:
    """Raise InputError if `directory` has a model of other data or options, or of more than `network.max_epochs`."""
    saved_model = load_model(directory) if find_model_file(directory) else None
    if directory.is_file() or (saved_model and saved_model.origin != origin):
        raise InputError(str(directory), "is a file, or contains another model", "Choose another output directory.")
    require_writable_path(directory / MODEL_FILE)
    if saved_model and network and isinstance(saved_model.estimator, Network):
        epoch_count, max_epochs = len(saved_model.estimator.history_), network.max_epochs
        if epoch_count > max_epochs:
            cause = f"contains a model trained for {epoch_count} epochs, which epochs={max_epochs} would discard"
            raise InputError(str(directory), cause, f"Set --epochs to {epoch_count} or more, or use another directory.")


def _choose_default_targets(model_name: str, dataset: Dataset) -> Sequence[str]:
    if get_task(model_name) == "map":
        return ["tumour_mask"]
    if get_task(model_name) == "values":
        return GRID_TARGETS if dataset.parameters.keys() >= set(GRID_TARGETS) else ["tumour_center_m"]
    return [next((name for name in ("class", "metastatic_node_count") if name in dataset.labels), "tumour_present")]


def _create_extractor(model_name: str, feature_name: str | None, dataset: Dataset) -> Any:
    can_take_images = model_name not in ("comparator", "modal-net")
    if feature_name in IMAGE_FEATURES and can_take_images:
        return ImageFeatures.from_dataset(dataset, feature_name, get_task(model_name))
    if get_task(model_name) == "classes" and model_name != "comparator":
        if feature_name and feature_name not in FEATURES:
            remedy = suggest_name(feature_name, [*FEATURES, *IMAGE_FEATURES])
            raise InputError("features", f"cannot be '{feature_name}'", remedy)
        return FEATURES[feature_name or "spectra"]()
    if feature_name:
        remedy = "Omit --features, or choose image or inversion." if can_take_images else "Omit --features."
        raise InputError("features", f"are fixed for {model_name}", remedy)
    band_features = BandFeatures(min(BandFeatures().bands, len(dataset.frequency)))
    return {"map": Matrices(), "values": band_features, "classes": Streams()}[get_task(model_name)]


def _load_split(model_name: str, dataset: Dataset, extractor: Any, names: Sequence[str], seed: int) -> _SplitData:
    inputs, task = extract_inputs(dataset, extractor), get_task(model_name)
    if task == "values":
        return _SplitData(inputs, examples.read_regression_targets(dataset, names), dataset.group)
    labels = examples.read_target(dataset, names[0])
    if task == "map" and (len(names) > 1 or labels.ndim != 3 or labels.dtype != bool):
        raise InputError(names[-1], "is not one 2D mask", "Use a 2D dataset with labels/tumour_mask.")
    if task == "classes" and (len(names) > 1 or labels.ndim != 1 or (labels.dtype.kind == "f" and np.any(labels % 1))):
        raise InputError(names[-1], "is not one class for each sample", "Choose another target, or the model abfs.")
    if labels.dtype.kind == "f" and np.abs(labels).max() < 2**63:
        labels = labels.astype(np.int64)  # flags and integers are stored as floats where they can be missing
    if model_name != "comparator":
        return _SplitData(inputs, labels, dataset.group)
    if labels.dtype.kind not in "biu":
        remedy = "Choose a target that is true for diseased samples."
        raise InputError(names[0], "is not a flag, which the comparator requires", remedy)
    pairs = examples.sample_left_right_pairs(dataset, labels > 0, seed)
    return _SplitData(inputs[pairs], np.asarray(labels[pairs].any(axis=1)), dataset.group[pairs[:, 0]])


def _encode_classes(splits: dict[str, _SplitData], target_name: str) -> tuple[Array, dict[str, _SplitData]]:
    """Return the sorted training classes, and `splits` with each target replaced by its class index."""
    classes = np.unique(splits["train"].targets)
    if len(classes) < 2 or not all(np.isin(split.targets, classes).all() for split in splits.values()):
        cause = "has only one class in the train split, or a class that the train split lacks"
        raise InputError(target_name, cause, "Add samples.")
    return classes, {
        name: split._replace(targets=np.searchsorted(classes, split.targets)) for name, split in splits.items()
    }


def _score_model(model: Model, split: _SplitData) -> dict[str, Estimate]:
    y_true, y_pred = split.targets, model.estimator.predict(split.inputs)
    # Resampling a single group would give an interval of zero width.
    groups = split.groups if np.ptp(split.groups) else np.arange(len(y_pred))
    if model.map_axes_mm:
        return scoring.score_maps(y_true, y_pred, model.map_axes_mm, groups)
    if model.classes is not None:
        if model.positive_class is None:
            return scoring.score_classification(y_true, y_pred, groups, is_binary=False)
        is_positive = model.classes == model.positive_class
        return scoring.score_classification(is_positive[y_true], is_positive[y_pred], groups)
    value_count = y_pred.shape[1]
    names = model.targets if len(model.targets) == value_count else [f"value {i}" for i in range(value_count)]
    return scoring.score_regression(y_true, y_pred, names, groups)
