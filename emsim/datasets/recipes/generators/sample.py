"""The Sample that a user's generator returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from emsim.core.constants import Array
from emsim.core.errors import InputError
from emsim.simulation.scene import Scene


@dataclass(frozen=True, eq=False)
class Sample:
    """One sample of a generator: a scene, with your own labels and group."""

    scene: Scene
    """The scene to solve."""
    labels: Mapping[str, Any] = field(default_factory=dict)
    """Numbers, flags, text or arrays by name, which are stored under `labels/`. None marks a missing value."""
    group: str | int | None = None
    """The patient or other origin of the sample. Samples of one group share a split. The default is the anatomy."""

    def __post_init__(self) -> None:
        if not isinstance(self.scene, Scene):
            raise InputError("Sample.scene", f"is a {type(self.scene).__name__}", "Give an emsim.Scene.")
        if not isinstance(labels := {} if self.labels is None else self.labels, Mapping):
            raise InputError("Sample.labels", f"is a {type(labels).__name__}", "Give a dict of values by name.")
        if not isinstance(self.group, str | int | np.integer | None) or not _is_valid_text(str(self.group)):
            raise InputError("Sample.group", f"cannot be {self.group!r:.60}", "Give an integer or a non-empty string.")
        # The labels are copied, because a generator may reuse its buffers.
        arrays = {name: _convert_label(name, value) for name, value in labels.items() if value is not None}
        object.__setattr__(self, "labels", arrays)

    def __repr__(self) -> str:
        return f"Sample({self.scene!r}, labels={list(self.labels)}, group={self.group!r})"


def _is_valid_text(text: str) -> bool:
    """Return whether HDF5 can store `text` as a name: it is not empty, and has no NUL and no surrogate."""
    return bool(text) and "\0" not in text and text.encode(errors="ignore").decode() == text


def _convert_label(name: object, value: Any) -> Array:
    """Return `value` as an array of numbers or flags, or as an object array of strings."""
    if not isinstance(name, str) or "/" in name or not _is_valid_text(name.strip(". ")):
        raise InputError("Sample.labels", f"has the name {name!r:.60}", "Name each label by a string without a slash.")
    location, remedy = f"labels[{name!r}]", "Give a number, a flag, a string, or a rectangular array of one of these."
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value).copy()
    except (ValueError, TypeError) as error:
        raise InputError(location, "is not a rectangular array", remedy) from error
    if array.dtype.kind in "UTO" and all(isinstance(item, str) for item in array.flat):
        array = array.astype(object)
        if not _is_valid_text(" ".join(["", *array.flat, ""])):
            raise InputError(location, "contains a NUL character or invalid Unicode", "Remove it.")
    elif array.dtype.kind not in "biufc":
        raise InputError(location, f"cannot be {value!r:.60}", remedy)
    if not array.size:
        raise InputError(location, "is an empty array", "Pad it with NaN to a shape that all samples share.")
    return array
