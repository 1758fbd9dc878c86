"""The shape and dtype that each of a user's labels, and each stored voxel array, has in all samples."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import prod

import numpy as np

from emsim.core.constants import Array
from emsim.core.errors import InputError
from emsim.core.spec import Spec

Labels = Mapping[str, Array]


class LabelType(Spec):
    shape: tuple[int, ...]
    dtype: str


def infer_label_types(labels_by_index: Mapping[int, Labels]) -> dict[str, LabelType]:
    """Return the type that holds each label of all samples. One that some samples lack must hold NaN, or be text."""
    label_types = {}
    for name in sorted({name for labels in labels_by_index.values() for name in labels}):
        values = {index: labels[name] for index, labels in labels_by_index.items() if name in labels}
        first_index, first_value = next(iter(values.items()))
        for index, value in values.items():
            if value.shape != first_value.shape or (value.dtype == object) != (first_value.dtype == object):
                cause = (
                    f"is {_describe_value(value)} in sample {index}, "
                    f"but {_describe_value(first_value)} in sample {first_index}"
                )
                raise InputError(f"labels[{name!r}]", cause, "Give it one shape in all samples, padded with NaN.")
        dtypes: Sequence[np.dtype] = list({value.dtype for value in values.values()})
        dtype = np.result_type(*dtypes, *([np.float32] if len(values) < len(labels_by_index) else []))
        label_types[name] = LabelType(shape=first_value.shape, dtype=dtype.name)
    return label_types


def infer_array_types(arrays_by_sample: Iterable[Mapping[str, Array]], max_size: int) -> dict[str, LabelType]:
    """Return the types of the arrays that have one shape, of at most `max_size` values, wherever they occur."""
    types: defaultdict[str, set[tuple[tuple[int, ...], np.dtype]]] = defaultdict(set)
    for arrays in arrays_by_sample:
        for name, array in arrays.items():
            types[name].add((array.shape, array.dtype))
    return {
        name: LabelType(shape=shape, dtype=np.result_type(*(dtype for _, dtype in items)).name)
        for name, items in sorted(types.items())
        if len(shapes := {item[0] for item in items}) == 1 and prod(shape := shapes.pop()) <= max_size
    }


def convert_arrays(arrays: Mapping[str, Array], array_types: Mapping[str, LabelType]) -> dict[str, Array]:
    """Return `arrays` in `array_types`, with zeros for each one that is missing or does not fit."""
    converted_arrays = {}
    for name, array_type in array_types.items():
        array, dtype = arrays.get(name), np.dtype(array_type.dtype)
        if array is None or array.shape != array_type.shape or not _can_convert(array, dtype):
            array = np.zeros(array_type.shape)
        converted_arrays[name] = array.astype(dtype, copy=False)
    return converted_arrays


def _describe_value(value: Array | LabelType) -> str:
    kind = "text" if value.dtype == "object" else str(value.dtype)
    return f"{kind} of shape {value.shape}" if value.shape else kind


def convert_labels(labels: Labels, label_types: Mapping[str, LabelType]) -> dict[str, Array]:
    """Return `labels` in `label_types`, with NaN or "" for each missing one. No value is changed."""
    remedy = "Give each label one shape and dtype in all samples, with float values and NaN where one can be missing."
    for name in labels.keys() - label_types.keys():
        raise InputError(f"labels[{name!r}]", "is absent from the samples that defined the dataset's labels", remedy)
    arrays = {}
    for name, label_type in label_types.items():
        dtype, location = np.dtype(label_type.dtype), f"labels[{name!r}]"
        if name not in labels and dtype.kind not in "Ofc":
            raise InputError(location, f"is missing, which the dataset's {dtype} cannot represent", remedy)
        value = (
            labels[name] if name in labels else np.full(label_type.shape, "" if dtype.kind == "O" else np.nan, dtype)
        )
        if value.shape != label_type.shape or not _can_convert(value, dtype):
            cause = f"is {_describe_value(value)}, which does not fit the dataset's {_describe_value(label_type)}"
            raise InputError(location, cause, remedy)
        arrays[name] = value.astype(dtype, copy=False)
    return arrays


def _can_convert(value: Array, dtype: np.dtype) -> bool:
    if value.dtype == dtype or "O" in (value.dtype.kind, dtype.kind):
        return bool(value.dtype == dtype)
    if value.dtype.kind == "c" and dtype.kind != "c":
        return False
    with np.errstate(all="ignore"):
        return np.array_equal(value.astype(dtype), value, equal_nan=True)
