"""Reading saved models of format 1, the skops archives of emsim 0.1, which carry no version number.

The archive's schema.json describes a tree of Python objects. It is decoded as data only: no class that it names is
imported or constructed, so the result does not depend on the installed scikit-learn, XGBoost or skops. The
class and attribute names below are those of emsim 0.1, and do not follow renames in the current code.
"""

import io
import json
from types import SimpleNamespace
from typing import Any
from zipfile import ZipFile

import numpy as np

from emsim.core.constants import Array
from emsim.learn.archives import add_prefix, read_array
from emsim.learn.classical.conversion import CONVERTERS, convert_booster, convert_neighbours, convert_scaler

SCHEMA_MEMBER = "schema.json"
_FEATURE_NAMES = {
    "Spectra": "spectra",
    "FourierFeatures": "fourier",
    "Statistics": "statistics",
    "WaveformFeatures": "waveform",
    "Matrices": "matrices",
    "Streams": "streams",
    "BandFeatures": "bands",
}
_UBJSON_DTYPES = {b"i": ">i1", b"U": ">u1", b"I": ">i2", b"l": ">i4", b"L": ">i8", b"d": ">f4", b"D": ">f8"}
_UBJSON_CONSTANTS = {b"T": True, b"F": False, b"Z": None}


def migrate_format_1(archive: ZipFile) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the header and arrays of format 2, which the caller validates."""
    model = _decode_node(json.loads(archive.read(SCHEMA_MEMBER)), archive)
    setup, feature_parameters = model.setup, dict(vars(model.features))
    header = {
        "name": model.name,
        "targets": model.targets,
        "features": _FEATURE_NAMES[feature_parameters.pop("class_name")],
        "feature_parameters": feature_parameters,
        "quantity": setup.quantity,
        "hardware": setup.hardware,
        "origin": model.origin,
        "scores": model.scores,
    }
    arrays = {"frequency_hz": setup.frequency_hz, "measured": setup.measured} | add_prefix("geometry", setup.geometry)
    if model.classes is not None:
        arrays["classes"] = model.classes
        if len(model.classes) == 2:  # emsim 0.1 always scored the second class as positive
            header["positive_class"] = model.classes[1].item()
    if model.map_axes_mm:
        arrays["x_mm"], arrays["y_mm"] = model.map_axes_mm
    if model.estimator.class_name == "Network":
        header["network"], estimator_arrays = _migrate_network(model.estimator)
    else:
        estimator_arrays = _migrate_pipeline(model.name, model.estimator)
    return header, arrays | add_prefix("estimator", estimator_arrays)


def _migrate_network(network: Any) -> tuple[dict[str, Any], dict[str, Array]]:
    arrays = {"history": network.history_} | add_prefix("weights", network.weights_)
    arrays["input_mean"], arrays["input_scale"] = network.input_spread_
    if hasattr(network, "typical_"):
        arrays["feature_median"], arrays["feature_scale"] = network.typical_
        arrays["output_mean"], arrays["output_scale"] = network.output_spread_
    if hasattr(network, "prior_"):
        arrays["prior_logit"] = np.array(network.prior_)
    header = {"options": network.options or {}, "epochs": network.epochs, "seed": network.seed}
    return header | {"converged": network.settled_}, arrays


def _migrate_pipeline(name: str, pipeline: Any) -> dict[str, Array]:
    """Convert a scaler and a classifier, from the private attributes of scikit-learn 1.9 and XGBoost 3.2."""
    (_, scaler), (_, classifier) = pipeline.steps
    if name == "svm":
        classifier.gamma, classifier.n_support_ = classifier._gamma, classifier._n_support
    if name == "knn":
        arrays = convert_neighbours(classifier._fit_X, classifier._y, classifier.n_neighbors)
    elif name == "xgboost":
        stream = io.BytesIO(classifier._Booster.handle)
        arrays = convert_booster(_decode_ubjson(stream, stream.read(1))["Model"])
    else:
        arrays = CONVERTERS[name](classifier)
    return convert_scaler(scaler) | arrays


def _decode_node(node: dict[str, Any], archive: ZipFile) -> Any:
    """Decode a schema node. An object becomes a namespace of its stored attributes and its `class_name`."""
    match node["__loader__"]:
        case "JsonNode":
            return json.loads(node["content"])
        case "ListNode" | "TupleNode":
            return [_decode_node(item, archive) for item in node["content"]]
        case "DictNode":
            return {key: _decode_node(item, archive) for key, item in node["content"].items()}
        case "NdArrayNode":
            return read_array(archive, node["file"])
        case "BytearrayNode":
            return archive.read(node["file"])
        case "ObjectNode":
            attributes = _decode_node(node["content"], archive) if "content" in node else {}
            return SimpleNamespace(attributes, class_name=node["__class__"])
        case "TreeNode":
            state = _decode_node(node["content"], archive)
            nodes = state["nodes"]
            return SimpleNamespace(
                children_left=nodes["left_child"],
                children_right=nodes["right_child"],
                feature=nodes["feature"],
                threshold=nodes["threshold"],
                value=state["values"],
            )
        case loader:
            raise ValueError(f"{SCHEMA_MEMBER} contains a {loader!r:.40}, which emsim never saved")


def _decode_ubjson(stream: io.BytesIO, marker: bytes) -> Any:
    """Decode the value that starts with `marker`, in the subset of Universal Binary JSON that XGBoost writes."""
    if marker in _UBJSON_DTYPES:
        return _read_numbers(stream, marker, 1).item()
    if marker in _UBJSON_CONSTANTS:
        return _UBJSON_CONSTANTS[marker]
    if marker == b"S":
        return _read_string(stream, stream.read(1))
    if marker == b"{":
        items = {}
        while (marker := stream.read(1)) != b"}":
            key = _read_string(stream, marker)
            items[key] = _decode_ubjson(stream, stream.read(1))
        return items
    if marker == b"[":  # followed by "#" and the count, or by "$", the item type, "#" and the count
        item_marker = stream.read(2)[:1] if stream.read(1) == b"$" else None
        count = _read_length(stream, stream.read(1))
        if item_marker:
            return _read_numbers(stream, item_marker, count)
        return [_decode_ubjson(stream, stream.read(1)) for _ in range(count)]
    raise ValueError(f"the XGBoost model has the unknown UBJSON marker {marker!r}")


def _read_numbers(stream: io.BytesIO, marker: bytes, count: int) -> Array:
    dtype = np.dtype(_UBJSON_DTYPES[marker])
    return np.frombuffer(stream.read(count * dtype.itemsize), dtype, count).astype(dtype.newbyteorder("="))


def _read_length(stream: io.BytesIO, marker: bytes) -> int:
    return int.from_bytes(stream.read(np.dtype(_UBJSON_DTYPES[marker]).itemsize))


def _read_string(stream: io.BytesIO, length_marker: bytes) -> str:
    return stream.read(_read_length(stream, length_marker)).decode()
