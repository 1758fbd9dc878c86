"""Reading and validation of the plain arrays of a model file. Invalid content raises ValueError."""

from collections.abc import Mapping
from math import prod
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy_format

from emsim.core.constants import Array

ArraySchema = Mapping[str, tuple[str, tuple[str | int, ...]]]
"""Each array's allowed NumPy dtype kinds and its shape. A named dimension has the same size in all arrays."""


def read_array(archive: ZipFile, member_name: str) -> Array:
    """Read an .npy member. Its declared shape is checked against its size before any allocation."""
    with archive.open(member_name) as member:
        if npy_format.read_magic(member) != (1, 0):
            raise ValueError(f"{member_name} is not in .npy format 1.0")
        shape, _, dtype = npy_format.read_array_header_1_0(member)
        if member.tell() + prod(shape) * dtype.itemsize != archive.getinfo(member_name).file_size:
            raise ValueError(f"{member_name} does not contain the {shape} values that it declares")
        member.seek(0)
        return npy_format.read_array(member, allow_pickle=False)


def validate_arrays(arrays: Mapping[str, Array], schema: ArraySchema, **known_sizes: int) -> None:
    """Require each array of `schema` to be present, non-empty, finite, and of the stated dtype kind and shape."""
    sizes = dict(known_sizes)
    for name, (dtype_kinds, dimensions) in schema.items():
        if name not in arrays:
            raise ValueError(f"the array {name} is missing")
        values = arrays[name]
        is_supported = values.dtype.isnative and (values.dtype.kind != "f" or values.dtype.itemsize in (4, 8))
        if values.dtype.kind not in dtype_kinds or not is_supported:
            raise ValueError(f"{name} has the unsupported dtype {values.dtype}")
        for dimension, size in zip(dimensions, values.shape, strict=False):
            if isinstance(dimension, str):
                sizes.setdefault(dimension, size)
        expected_shape = tuple(sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in dimensions)
        if values.shape != expected_shape:
            raise ValueError(f"{name} has shape {values.shape}, expected {expected_shape}")
        if not values.size or (values.dtype.kind == "f" and not np.isfinite(values).all()):
            raise ValueError(f"{name} is empty or not finite")


def add_prefix(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {f"{prefix}/{name}": values for name, values in arrays.items()}


def select_prefix(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Invert `add_prefix`. Arrays with other prefixes are omitted."""
    return {name.removeprefix(f"{prefix}/"): values for name, values in arrays.items() if name.startswith(f"{prefix}/")}
