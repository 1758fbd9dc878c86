"""Converts between a scene's specs and its tables, which keep the expressions and the users' antenna designs."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from pathlib import PurePath
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from emsim.antennas.board import Antenna
from emsim.antennas.designs import is_user_design
from emsim.antennas.user_designs import (
    STORED_KIND_PREFIX,
    build_board,
    find_design_class,
    format_stored_kind,
    get_design_source,
    is_design_class,
)
from emsim.core.errors import InputError, suggest_name
from emsim.core.expressions import VARIABLES_KEY, Expression, Variables, parse_expression
from emsim.core.parametric_values import (
    TAG_KEYS,
    KeyPath,
    find_expressions,
    format_key_path,
    iterate_values,
    mark_fields,
    replace_expressions,
)
from emsim.core.spec import Spec
from emsim.materials.derivation import resolve_scene_bases

Sources = Mapping[KeyPath, Any]
"""What was written at each key path whose value is computed: an expression, or the table of a derived material."""

_DESIGN_LIST_KEYS = ("antennas", "array")


def normalise_variables(tables: dict[str, Any]) -> dict[str, Any]:
    """Return the definitions of the variables in `tables`, with their names in lower case."""
    definitions = tables.get(VARIABLES_KEY, {})
    if not isinstance(definitions, Mapping):
        raise InputError(VARIABLES_KEY, "is not a table", "Write it as variables = { width_mm = 2 }.")
    normalised_definitions = {str(name).lower(): definition for name, definition in definitions.items()}
    if len(normalised_definitions) < len(definitions):
        raise InputError(VARIABLES_KEY, "has two names that differ only in case", "Rename one.")
    return normalised_definitions


def evaluate_tables(tables: dict[str, Any], model: type[BaseModel]) -> tuple[dict[str, Any], Sources]:
    """Return the tables of a scene with a number in place of each expression, and what they replace."""
    definitions = normalise_variables(tables)
    tables = mark_fields(tables | ({VARIABLES_KEY: definitions} if VARIABLES_KEY in tables else {}), model)
    sources: dict[KeyPath, Any] = dict(find_expressions(tables))
    if isinstance(materials := tables.get("materials"), dict):
        tables["materials"] = resolve_scene_bases(materials)
        sources |= {
            ("materials", name): convert_to_tables(item)
            for name, item in materials.items()
            if item is not tables["materials"][name]
        }
    if definitions or sources:
        variables = Variables(definitions)
        tables = replace_expressions(tables, lambda text, key_path: variables.evaluate(text, format_key_path(key_path)))
    return tables, sources


def convert_to_tables(
    value: Any,
    sources: Sources | None = None,
    key_path: KeyPath = (),
    *,
    with_defaults: bool = False,
    with_classes: bool = True,
) -> Any:
    """Convert specs, arrays and paths to tables, lists and strings, with each of `sources` at its key path.

    Args:
        value: The value at `key_path` of a scene.
        sources: The scene's expressions and derived materials.
        key_path: The key path of `value`.
        with_defaults: Whether to include the fields that were not set. Otherwise, an omitted seed stays omitted.
        with_classes: Whether a user's design gives its class and its fields, or else its board.
    """
    if sources and key_path in sources:
        return str(source) if isinstance(source := sources[key_path], Expression) else deepcopy(source)
    if source := get_design_source(value):
        value, sources = (source.design, sources) if with_classes and source.design else (value, None)
    if isinstance(value, Spec):
        # A material's `base` supplies the fields that were not set.
        has_all_fields = with_defaults and "base" not in value.model_fields_set
        table = {
            key: item
            for key in sorted(type(value).model_fields, key=lambda key: key not in TAG_KEYS)
            if (isinstance(item := getattr(value, key), str) and key in TAG_KEYS)
            or has_all_fields
            or key in value.model_fields_set
        }
        value = table | {"kind": type(value)} if is_user_design(value) else table
    options = {"with_defaults": with_defaults, "with_classes": with_classes}
    if isinstance(value, Mapping):
        return {
            str(key): convert_to_tables(item, sources, (*key_path, key), **options)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list | tuple | range):
        return [
            item
            if type(item) is float and not sources
            else convert_to_tables(item, sources, (*key_path, index), **options)
            for index, item in enumerate(value)
        ]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return str(value) if isinstance(value, PurePath) else value


def restore_sources(scene: Spec, sources: Sources, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that give `scene` with `changes`, and with its expressions wherever a table is not replaced.

    A changed list or table may contain items of the scene, as in `objects=[*scene.objects, box]`. They keep theirs.
    """
    values = {key: getattr(scene, key) for key in scene.model_fields_set} | dict(changes)
    for key in {str(key_path[0]) for key_path in sources}:
        old_value, value = getattr(scene, key), values[key]
        if key == VARIABLES_KEY and isinstance(value, Mapping):
            # A variable that is passed with its computed value, as in `scene.variables | {...}`, keeps its expression.
            values[key] = {
                name: sources.get((key, name), item) if item is old_value.get(name) else item
                for name, item in value.items()
            }
        elif value is old_value:
            values[key] = convert_to_tables(value, sources, (key,))
        elif isinstance(value, list | tuple | Mapping) and isinstance(old_value, tuple | Mapping):
            old_items = old_value.items() if isinstance(old_value, Mapping) else enumerate(old_value)
            tables = {
                id(item): convert_to_tables(item, sources, (key, item_key))
                for item_key, item in old_items
                if isinstance(item, Spec)
            }
            values[key] = (
                {name: tables.get(id(item), item) for name, item in value.items()}
                if isinstance(value, Mapping)
                else [tables.get(id(item), item) for item in value]
            )
    return values


def require_used_names(names: Iterable[str], expressions: Mapping[KeyPath, Any]) -> None:
    """Raise InputError if a variable of `names` occurs in none of `expressions`, so that its value has no effect."""
    used_names = {
        name
        for key_path, text in expressions.items()
        if isinstance(text, Expression)
        for name in parse_expression(text, format_key_path(key_path)).names
    }
    for name in names:
        if name not in used_names:
            remedy = suggest_name(name, sorted(used_names)) if used_names else f'Write "{name}" in place of a number.'
            raise InputError(f"{VARIABLES_KEY}.{name}", "is used in no expression", remedy)


def _list_design_tables(tables: dict[str, Any]) -> list[tuple[KeyPath, dict[str, Any]]]:
    return [
        (key_path, item)
        for key in _DESIGN_LIST_KEYS
        for key_path, item in iterate_values(tables.get(key), (key,))
        if isinstance(item, dict) and "kind" in item
    ]


def store_design_classes(tables: dict[str, Any]) -> None:
    """Replace each user's design in `tables` by its board, or by its stored kind if its fields are not constant."""
    for _, table in _list_design_tables(tables):
        if is_design_class(design_class := table["kind"]):
            try:
                design: Antenna = design_class.model_validate({key: table[key] for key in table.keys() - {"kind"}})
                board_table = convert_to_tables(build_board(design), with_classes=False)
            except ValidationError:  # each sample validates its own values
                table["kind"] = format_stored_kind(design_class)
            else:
                table.clear()
                table |= board_table


def load_design_classes(tables: dict[str, Any]) -> dict[str, Any]:
    """Return `tables` with the class in place of each stored kind of a user's design."""

    def list_stored_designs() -> list[tuple[KeyPath, dict[str, Any]]]:
        return [item for item in _list_design_tables(tables) if str(item[1]["kind"]).startswith(STORED_KIND_PREFIX)]

    if list_stored_designs():
        tables = deepcopy(tables)
        for key_path, table in list_stored_designs():
            try:
                table["kind"] = find_design_class(table["kind"])
            except InputError as error:
                raise InputError(format_key_path((*key_path, "kind")), error.cause, error.remedy) from None
            for name in table["kind"].model_fields:  # the keys of a TOML file are read in lower case
                if name not in table and name.lower() in table:
                    table[name] = table.pop(name.lower())
    return tables
