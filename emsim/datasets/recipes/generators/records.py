"""The JSON record of a generated scene, which a dataset stores to detect a changed generator and to solve it again.

It holds the hashes of input files and voxel arrays. The dataset stores small voxel arrays beside it, as arrays.
"""

import hashlib
import json
import math
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numpy as np

from emsim.core.constants import Array
from emsim.core.files import compute_content_hash
from emsim.core.spec import Spec
from emsim.scene.voxels import Voxels
from emsim.simulation.scene import Scene

_HASH_KEY = "sha256"
_ARRAY_KEYS = ("labels", "permittivity", "conductivity_s_m")
_TAG_KEYS = ("kind", "shape")
_RELATIVE_TOLERANCE = 1e-9  # NumPy's functions round differently on different processors


@cache
def _get_defaults(spec_class: type[Spec]) -> dict[str, Any]:
    """Return the default of each stored field. A tag has none, because it selects the class."""
    return {
        name: None if name in _TAG_KEYS else field.get_default(call_default_factory=True)
        for name, field in spec_class.model_fields.items()
        if not field.exclude
    }


def encode_value(value: Any) -> Any:
    """Return a spec, or any value of one, as JSON types. Keys that have their defaults are omitted."""
    if isinstance(value, float | str | int | None):
        return value
    if isinstance(value, tuple | list):
        return [encode_value(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): encode_value(item) for key, item in value.items()}
    if isinstance(value, Path):
        return value.name
    is_voxels, spec_class = isinstance(value, Voxels), cast(Hashable, type(value))
    return {
        name: _hash_array(item) if is_voxels and _is_nested_tuple(item) else encode_value(item)
        for name, default in _get_defaults(spec_class).items()
        if (item := getattr(value, name)) is not None and item != default
    }


def _is_nested_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and bool(value) and isinstance(value[0], tuple)


def _hash_array(values: tuple[Any, ...] | Array) -> dict[str, Any]:
    """Hash the values in single precision, which hides differences of rounding between processors."""
    try:
        array = np.array(values, complex).astype(np.complex64)
    except (ValueError, TypeError):  # the expansion of the scene reports it, with its location
        array = np.empty(0, np.complex64)
    return {_HASH_KEY: hashlib.sha256(array).hexdigest(), "shape": list(array.shape)}


def compute_short_digest(value: Any) -> str:
    """Return 64 bits of the hash of JSON types."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def create_record(scene: Scene) -> str:
    tables = encode_value(scene)
    if files := scene.list_input_files():
        tables["inputs"] = {_HASH_KEY: [compute_content_hash(file) for file in files]}
    return json.dumps(tables, separators=(",", ":"))


def collect_voxel_arrays(scene: Scene) -> dict[str, Array]:
    """Return the valid inline arrays of the scene's voxel objects, by their key paths."""
    arrays = {}
    for index, item in enumerate(scene.objects):
        for key in _ARRAY_KEYS if isinstance(item, Voxels) else ():
            with suppress(ValueError):  # the expansion of the scene reports it, with its location
                if _is_nested_tuple(values := getattr(item, key)) and (array := np.array(values)).dtype.kind in "biufc":
                    arrays[f"objects.{index}.{key}"] = array
    return arrays


def restore_tables(record: str, arrays: Mapping[str, Array]) -> dict[str, Any] | None:
    """Return the scene's tables, or None if it has input files, or voxel arrays that are not among `arrays`."""
    tables: dict[str, Any] = json.loads(record)
    for index, item in enumerate(tables.get("objects", ())):
        for key in _ARRAY_KEYS:
            if isinstance(item.get(key), dict):
                if (array := arrays.get(f"objects.{index}.{key}")) is None or _hash_array(array) != item[key]:
                    return None
                item[key] = array
    return None if "inputs" in tables else tables


def describe_changes(stored: Any, current: Any, key_path: str = "") -> Iterator[str]:
    """Describe each difference between two values of JSON types that exceeds rounding."""
    if isinstance(stored, dict) and isinstance(current, dict):
        if _HASH_KEY in stored and stored != current:
            yield f"the contents of {key_path} differ"
            return
        for key in stored | current:
            yield from describe_changes(stored.get(key), current.get(key), f"{key_path}.{key}".lstrip("."))
    elif isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        for index, pair in enumerate(zip(stored, current, strict=True)):
            yield from describe_changes(*pair, f"{key_path}[{index}]")
    elif stored != current and not (
        isinstance(stored, float)
        and isinstance(current, float)
        and math.isclose(stored, current, rel_tol=_RELATIVE_TOLERANCE, abs_tol=1e-12)
    ):
        yield f"{key_path} was {json.dumps(stored):.70} and is now {json.dumps(current):.70}"
