"""The keys that `sweep`, `tune` and `sar` vary."""

from collections.abc import Iterable, Mapping
from typing import Any

from emsim.core.errors import InputError
from emsim.core.expressions import is_number
from emsim.datasets.recipes.settings import list_variable_names, qualify_key, require_used_variables
from emsim.scene.toml_files import get_nested_value, parse_key_path
from emsim.simulation.scene import Scene
from emsim.simulation.scene_tables import convert_to_tables


def resolve_varied_keys(keys: Iterable[str], scene: Scene) -> list[str]:
    """Return the key path of each of `keys`. Raise InputError for a repeated one, or for a variable without effect."""
    key_paths: list[str] = []
    for key in keys:
        if (key_path := qualify_key(key, scene.variables)) in key_paths:
            raise InputError(key, "is varied more than once", "Give each key once, with all of its values.")
        key_paths.append(key_path)
    require_used_variables(scene.to_tables(with_classes=True), list_variable_names(key_paths))
    return key_paths


def list_values(key: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or not (items := list(values)):
        raise InputError(key, f"has the values {values!r:.60}", "Give a list of at least one value.")
    return remove_repeats(convert_to_tables(items))


def remove_repeats(values: list[Any]) -> list[Any]:
    """Numbers that differ only by rounding, such as those from `numpy.linspace`, are the same value."""
    values_by_text: dict[str, Any] = {}
    for value in values:
        is_rounded = is_number(value) and abs(value) < 1e12  # a larger number is a seed
        values_by_text.setdefault(f"{value + 0.0:.12g}" if is_rounded else repr(value), value)
    return list(values_by_text.values())


def get_current_value(scene: Scene, key: str) -> Any:
    """Return the scene's value at the key path `key`, with any expression evaluated, or None if it has none."""
    return get_nested_value(convert_to_tables(scene, with_defaults=True), parse_key_path(key))
