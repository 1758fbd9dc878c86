"""The keys of `--set` and `--vary`. Each is a key path, or the name of a variable."""

from collections.abc import Iterable, Mapping
from typing import Any

from emsim.core.errors import InputError, suggest_name
from emsim.core.expressions import VARIABLES_KEY
from emsim.core.parametric_values import format_key_path
from emsim.datasets.recipes.recipe import RECIPE_KEYS
from emsim.datasets.recipes.template import MEASUREMENT_KEY, find_template_expressions
from emsim.scene.toml_files import parse_key_path
from emsim.simulation.scene import Scene
from emsim.simulation.scene_tables import normalise_variables, require_used_names


def qualify_key(key: str, variable_names: Iterable[str]) -> str:
    """Return the key path that `key` denotes. A top-level key takes precedence over a variable of the same name."""
    key_path, top_level_keys = parse_key_path(key), [*Scene.model_fields, *RECIPE_KEYS, MEASUREMENT_KEY]
    if len(key_path) == 1 and key_path[0] not in top_level_keys and (variable_names := list(variable_names)):
        if key_path[0] not in variable_names:
            suggestion = suggest_name(key, [*variable_names, *top_level_keys])
            raise InputError(key, "is neither a key nor a variable", suggestion)
        key_path = (VARIABLES_KEY, *key_path)
    return format_key_path(key_path) or key


def qualify_settings(tables: dict[str, Any], settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return `settings` by key path, and the names of the variables that they add to `tables`."""
    if variables := normalise_variables(tables):
        tables[VARIABLES_KEY] = variables
    qualified_settings = {qualify_key(key, variables): value for key, value in settings.items()}
    return qualified_settings, [name for name in list_variable_names(qualified_settings) if name not in variables]


def list_variable_names(keys: Iterable[str]) -> list[str]:
    """Return the variables among the key paths `keys`."""
    return [str(path[1]) for path in map(parse_key_path, keys) if len(path) == 2 and path[0] == VARIABLES_KEY]


def require_used_variables(tables: dict[str, Any], names: list[str]) -> None:
    """Raise InputError if a variable of `names` occurs in no expression, since changing it would have no effect."""
    if names:
        require_used_names(names, find_template_expressions(tables))
