"""Model files: a zip archive of a JSON header and .npy arrays. docs/learning.md specifies the format."""

import errno
import json
import lzma
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib.format import write_array
from pydantic import ConfigDict, Field, ValidationError

from emsim.core.constants import Array
from emsim.core.errors import EmsimError, InputError, ResourceError, StorageError
from emsim.core.files import require_file, write_atomically
from emsim.core.machine import require_memory
from emsim.core.spec import NonNegativeInteger, Spec
from emsim.learn import features
from emsim.learn.archives import add_prefix, read_array, select_prefix, validate_arrays
from emsim.learn.classical.array_classifier import ArrayClassifier
from emsim.learn.classifiers import CLASSIFIERS
from emsim.learn.image_features import ImageFeatures
from emsim.learn.model import Model, get_task
from emsim.learn.network_training import ARCHITECTURES, Network
from emsim.learn.persistence.migration import SCHEMA_MEMBER, migrate_format_1
from emsim.learn.persistence.network_arrays import NetworkHeader, decode_network, encode_network
from emsim.learn.setups import Setup
from emsim.learn.targets import ClassValue
from emsim.learn.waveforms import WaveformFeatures

FORMAT_VERSION = 2
MODEL_FILE = "model.npz"
_FORMAT_1_FILE = "model.skops"
_FORMAT_NAME = "emsim model"
_HEADER_MEMBER = "header.json"
_EXTRACTORS = {
    "spectra": features.Spectra,
    "fourier": features.FourierFeatures,
    "statistics": features.Statistics,
    "waveform": WaveformFeatures,
    "matrices": features.Matrices,
    "streams": features.Streams,
    "bands": features.BandFeatures,
    "images": ImageFeatures,
}
# What zipfile, json, NumPy and torch raise on content that is malformed, or of an unexpected type.
_CONTENT_ERRORS = (
    *(OSError, BadZipFile, EOFError, zlib.error, lzma.LZMAError, SyntaxError, TokenError),
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError),
)


class _Score(Spec):
    model_config = ConfigDict(allow_inf_nan=True)

    value: float | None
    low: float | None
    high: float | None


class _Header(Spec):
    """JSON has no NaN, so an undefined score is stored as null."""

    name: str
    targets: tuple[str, ...] = Field(min_length=1)
    features: str
    feature_parameters: dict[str, NonNegativeInteger | float | str | tuple[NonNegativeInteger | float | str, ...]]
    quantity: str
    hardware: dict[str, Any]
    origin: str
    scores: dict[str, _Score]
    positive_class: ClassValue | None = None
    missing_target_counts: dict[str, NonNegativeInteger] = Field(default_factory=dict)
    network: NetworkHeader | None = None


def find_model_file(directory: Path) -> Path | None:
    """Return the model file in `directory`. Training keeps a file of format 1, so the current format has priority."""
    return next((path for name in (MODEL_FILE, _FORMAT_1_FILE) if (path := directory / name).exists()), None)


def save_model(model: Model, directory: Path) -> None:
    header, arrays = _encode_model(model)
    fields = {"format": _FORMAT_NAME, "format_version": FORMAT_VERSION} | json.loads(header.model_dump_json())
    with write_atomically(directory / MODEL_FILE) as temporary_path, ZipFile(temporary_path, "w") as archive:
        with archive.open(_HEADER_MEMBER, "w") as member:
            member.write(json.dumps(fields, indent=1).encode())
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_array(member, values, version=(1, 0), allow_pickle=False)


def load_model(path: str | Path) -> Model:
    """Load and validate a model, from the directory that `emsim train` wrote or from the file in it.

    Args:
        path: The model's directory, or the model file in it.
    """
    path = Path(path)
    model_path = (find_model_file(path) or path / MODEL_FILE) if path.is_dir() else path
    require_file(model_path)
    try:
        with ZipFile(model_path) as archive:
            fields, arrays = _read_archive(archive, model_path)
        return _decode_model(_Header.model_validate(fields), arrays)
    except MemoryError as error:
        remedy = "Use a machine with more memory."
        raise ResourceError(str(model_path), "does not fit in the available memory", remedy) from error
    except _CONTENT_ERRORS as error:
        if isinstance(error, EmsimError) and error.location == str(model_path):
            raise
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # an I/O error; a corrupt offset or compressed stream gives one of these two codes
        cause = f"is damaged, or is not a model that emsim saved ({_describe_error(error)})"
        raise StorageError(str(model_path), cause, "Restore it from a copy, or train it again.") from error


def _describe_error(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first_error = error.errors()[0]
        return f"{'.'.join(map(str, first_error['loc'])) or _HEADER_MEMBER}: {first_error['msg']:.200}"
    description = str(error).partition("\n")[0]
    return f"no entry {description:.200}" if isinstance(error, KeyError) else f"{description:.200}"


def _read_archive(archive: ZipFile, model_path: Path) -> tuple[dict[str, Any], dict[str, Array]]:
    byte_count = sum(member.file_size for member in archive.infolist())
    require_memory(byte_count, str(model_path), "its arrays", "Check the file, or use a machine with more memory.")
    names = archive.namelist()
    if _HEADER_MEMBER not in names:
        if SCHEMA_MEMBER not in names:
            raise ValueError(f"it has no {_HEADER_MEMBER}")
        return migrate_format_1(archive)
    fields = json.loads(archive.read(_HEADER_MEMBER))
    if fields.pop("format") != _FORMAT_NAME:
        raise ValueError(f"its format is not '{_FORMAT_NAME}'")
    if (version := fields.pop("format_version")) > FORMAT_VERSION:
        cause = f"has the newer model format {version}, and this emsim reads formats up to {FORMAT_VERSION}"
        raise InputError(str(model_path), cause, "Upgrade emsim.")
    if version != FORMAT_VERSION:
        raise ValueError(f"format_version cannot be {version}")
    return fields, {name.removesuffix(".npy"): read_array(archive, name) for name in names if name != _HEADER_MEMBER}


def _encode_model(model: Model) -> tuple[_Header, dict[str, Array]]:
    setup, estimator = model.setup, model.estimator
    network, estimator_arrays = (
        encode_network(estimator) if isinstance(estimator, Network) else (None, estimator.arrays)
    )
    header = _Header(
        name=model.name,
        targets=model.targets,
        features=next(name for name, extractor in _EXTRACTORS.items() if type(model.features) is extractor),
        feature_parameters=model.features.get_params(),
        quantity=setup.quantity,
        hardware=setup.hardware,
        origin=model.origin,
        scores=model.scores,
        positive_class=model.positive_class,
        missing_target_counts=model.missing_target_counts,
        network=network,
    )
    arrays = {"frequency_hz": setup.frequency_hz, "measured": setup.measured_mask} | add_prefix(
        "geometry", setup.geometry
    )
    if model.classes is not None:
        arrays["classes"] = model.classes
    if model.map_axes_mm:
        arrays["x_mm"], arrays["y_mm"] = model.map_axes_mm
    return header, arrays | add_prefix("estimator", estimator_arrays)


def _decode_model(header: _Header, arrays: Mapping[str, Array]) -> Model:
    if header.name not in (ARCHITECTURES if header.network else CLASSIFIERS):
        raise ValueError(f"the model name {header.name!r} is unknown")
    setup = _decode_setup(header, arrays)
    extractor = _EXTRACTORS[header.features](**header.feature_parameters)
    if isinstance(extractor, ImageFeatures):
        feature_shape = extractor.get_feature_shape()
    else:
        feature_shape = extractor.transform(np.ones((1, *setup.measured_mask.shape), np.complex64)).shape[1:]
    estimator_arrays, classes, map_axes_mm = select_prefix("estimator", arrays), None, None
    output_shape: tuple[int, ...]
    if (task := get_task(header.name)) == "classes":
        validate_arrays(arrays, {"classes": ("biufU", ("classes",))})
        classes, output_shape = arrays["classes"], arrays["classes"].shape
        if len(np.unique(classes)) < max(2, len(classes)) or header.positive_class not in [None, *classes.tolist()]:
            raise ValueError("classes has fewer than two values, repeats one, or lacks positive_class")
    elif task == "map":
        validate_arrays(arrays, {"x_mm": ("f", ("x",)), "y_mm": ("f", ("y",))})
        map_axes_mm, output_shape = (arrays["x_mm"], arrays["y_mm"]), (len(arrays["x_mm"]), len(arrays["y_mm"]))
    else:
        output_shape = (len(estimator_arrays["output_mean"]),)
    estimator: Network | ArrayClassifier
    if header.network:
        feature_shape = (2, *feature_shape) if header.name == "comparator" else feature_shape
        estimator = decode_network(header.name, header.network, estimator_arrays, feature_shape, output_shape)
    else:
        (feature_count,), estimator = feature_shape, ArrayClassifier(header.name, estimator_arrays)
        estimator.validate_parameters(feature_count, *output_shape)
    scores = {
        name: {key: np.nan if value is None else value for key, value in score} for name, score in header.scores.items()
    }
    return Model(
        name=header.name,
        targets=header.targets,
        setup=setup,
        features=extractor,
        estimator=estimator,
        classes=classes,
        map_axes_mm=map_axes_mm,
        origin=header.origin,
        scores=scores,
        positive_class=header.positive_class,
        missing_target_counts=header.missing_target_counts,
    )


def _decode_setup(header: _Header, arrays: Mapping[str, Array]) -> Setup:
    axes = ("views", "frequencies", "receivers", "transmitters")
    validate_arrays(arrays, {"frequency_hz": ("f", ("frequencies",)), "measured": ("b", axes)})
    geometry = select_prefix("geometry", arrays)
    validate_arrays(geometry, {name: ("if", (2, *bounds.shape[1:])) for name, bounds in geometry.items()})
    return Setup(arrays["frequency_hz"], header.quantity, arrays["measured"], geometry, header.hardware)
