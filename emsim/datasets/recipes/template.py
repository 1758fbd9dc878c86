"""A template is a scene's tables with distributions in them. This module parses one, and fills it for a sample."""

from collections.abc import Callable, Iterator
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ValidationError

from emsim.core.errors import InputError, suggest_name
from emsim.core.expressions import VARIABLES_KEY, Expression
from emsim.core.parametric_values import (
    DISTRIBUTION_NAMES,
    KeyPath,
    contains_distribution,
    find_expressions,
    format_key_path,
    is_distribution,
    mark_expressions,
    mark_fields,
)
from emsim.datasets.recipes.derived_values import DerivedValue, draw_derived_value, resolve_expressions
from emsim.datasets.recipes.distributions import Distribution, parse_distribution
from emsim.datasets.recipes.extremes import has_distribution, list_tables
from emsim.datasets.recipes.measurement import Measurement
from emsim.datasets.recipes.parameter_bounds import EMPTY_ENVELOPE, InclusionEnvelope
from emsim.materials.derivation import add_tissue_class, resolve_scene_bases
from emsim.materials.tissues import BUILT_IN_MATERIALS
from emsim.phantoms.kinds import SEEDED_KINDS
from emsim.scene.toml_files import get_nested_value, resolve_key_path
from emsim.simulation.scene import SERIES_BY_LIST, Scene
from emsim.simulation.scene_tables import load_design_classes, normalise_variables

ValueChooser = Callable[[KeyPath, int, Distribution], Any]
"""Returns the value at a key path, for one copy of a tumour. The copy index is 0 for all other keys."""

MEASUREMENT_KEY = "measurement"  # drawn like the other keys, but not part of a scene
PHANTOM_SEED_KEY = "phantom.seed"  # a top-level key of the template, because the phantom itself may be drawn
WARP_SEED_KEY = "phantom.warp_seed"  # likewise
_SEED_DISTRIBUTION = {"integers": [0, 2**48]}


def parse_template(tables: dict[str, Any]) -> dict[str, Any]:
    """Parse the expressions and distributions, add one for each omitted seed, and convert bare lists to `values`."""
    tables = resolve_expressions(_mark_expressions(load_design_classes(tables)), normalise_variables(tables))
    if isinstance(materials := tables.get("materials"), dict) and not is_distribution(materials):
        tables["materials"] = _resolve_bases(materials)
    for key in ("tumours", "nodes"):
        if is_distribution(tables.get(key)) or any(map(is_distribution, list_tables(tables, key))):
            raise InputError(key, "cannot be drawn whole", "List each once, and vary its keys, or count or present.")
    if needs_seed(tables.get("phantom")):
        tables[PHANTOM_SEED_KEY] = _SEED_DISTRIBUTION
    if any(map(_needs_warp_seed, _list_phantom_tables(tables.get("phantom")))):
        tables[WARP_SEED_KEY] = _SEED_DISTRIBUTION
    for tumour in list_tables(tables, "tumours"):
        if tumour.keys() & {"spicules", "irregularity"} or not tumour.keys() & {"center_mm", "depth_mm"}:
            tumour.setdefault("seed", _SEED_DISTRIBUTION)
        if isinstance(tumour.get("count"), list):
            tumour["count"] = {"values": tumour["count"]}
    template: dict[str, Any] = parse_distributions(tables, ())
    for key_path in _find_bare_lists(template):
        parent = get_nested_value(template, key_path[:-1])
        for option_path, _ in iterate_distributions(parent[key_path[-1]], key_path):
            remedy = "Draw the list's options as a variable of their own, and combine the variables in an expression."
            raise InputError(format_key_path(option_path), "is an option of a list, and is itself drawn", remedy)
        parent[key_path[-1]] = parse_distributions({"values": parent[key_path[-1]]}, key_path)
    return template


def is_seed(key_path: KeyPath) -> bool:
    return key_path[-1] in ("seed", PHANTOM_SEED_KEY, WARP_SEED_KEY)


def _list_phantom_tables(phantom: Any) -> list[dict[str, Any]]:
    """Return the table of the phantom or, if that is drawn whole, the tables among its options."""
    if is_distribution(phantom):
        options = phantom.get("choice") or phantom.get("values") or phantom.get("stratified") or ()
        return [table for option in options for table in _list_phantom_tables(option)]
    return [phantom] if isinstance(phantom, dict) else []


def needs_seed(phantom: Any) -> bool:
    return any(
        "seed" not in table and any(repr(kind) in repr(table.get("kind")) for kind in SEEDED_KINDS)  # it may be drawn
        for table in _list_phantom_tables(phantom)
    )


def _needs_warp_seed(phantom: Any) -> bool:
    return isinstance(phantom, dict) and bool(phantom.get("warp_mm")) and "warp_seed" not in phantom


def _mark_expressions(tables: dict[str, Any]) -> dict[str, Any]:
    """Mark the expressions at the keys of a scene, and at the numeric keys that only a recipe has."""
    tables = mark_fields({key: value for key, value in tables.items() if key != VARIABLES_KEY}, Scene)
    if MEASUREMENT_KEY in tables:
        tables[MEASUREMENT_KEY] = mark_expressions(tables[MEASUREMENT_KEY], Measurement)
    for list_name, keys in {"tumours": ["count"], **SERIES_BY_LIST}.items():
        for item in list_tables(tables, list_name):
            item |= {key: mark_expressions(item[key], int) for key in keys if key in item}
    return tables


def find_template_expressions(tables: dict[str, Any]) -> dict[KeyPath, Expression]:
    """Return the expressions in the tables of a scene or recipe, by key path."""
    variables = {name: mark_expressions(item, float) for name, item in normalise_variables(tables).items()}
    return find_expressions(_mark_expressions(tables) | {VARIABLES_KEY: variables})


def evaluate_constant_keys(values: dict[str, Any], model: type[BaseModel], tables: dict[str, Any]) -> dict[str, Any]:
    """Return the `values` of the keys of `model`, with their expressions evaluated for the variables of `tables`."""
    if not find_expressions(marked_values := mark_fields(values, model)):
        return values
    values = resolve_expressions(marked_values, normalise_variables(tables))
    del values[VARIABLES_KEY]
    for key_path, _ in iterate_distributions(values, ()):
        raise InputError(format_key_path(key_path), "depends on a drawn variable", "Use only constant variables.")
    return values


def _resolve_bases(materials: dict[str, Any]) -> dict[str, Any]:
    """Give each derived material the keys from which the bounds of the inclusions follow."""
    materials = resolve_scene_bases(materials)
    for name, definition in materials.items():
        if isinstance(definition, dict) and "base" in definition:
            base = parse_distributions(definition["base"], ("materials", name, "base"))
            base_names = [str(option).lower() for option in _list_limits(base)]
            for key, item in materials.items():
                is_scene_base = key.lower() in base_names and key.lower() not in BUILT_IN_MATERIALS
                if is_scene_base and (contains_distribution(item) or has_distribution(item)):
                    raise InputError(
                        f"materials.{name}.base", f"is drawn, and '{key}' varies", "Draw only one of the two."
                    )
            materials[name] = add_tissue_class(name, definition, base_names)
    return materials


def parse_distributions(value: Any, key_path: KeyPath) -> Any:
    """Return `value` with each table that describes a distribution replaced by a `Distribution`."""
    if is_distribution(value):
        return parse_distribution(value, key_path)
    if isinstance(value, dict):
        for key, item in value.items() if len(value) == 1 else ():
            if isinstance(item, list) and get_close_matches(key, DISTRIBUTION_NAMES, cutoff=0.8):
                raise InputError(
                    format_key_path((*key_path, key)), "unknown distribution", suggest_name(key, DISTRIBUTION_NAMES)
                )
        return {key: parse_distributions(item, (*key_path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [parse_distributions(item, (*key_path, index)) for index, item in enumerate(value)]
    return value


def iterate_distributions(value: Any, key_path: KeyPath) -> Iterator[tuple[KeyPath, Distribution]]:
    """Yield each distribution in `value`, with its key path."""
    if isinstance(value, Distribution):
        yield key_path, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iterate_distributions(item, (*key_path, key))


def find_variable_uses(template: dict[str, Any]) -> dict[KeyPath, list[KeyPath]]:
    """Return, for each variable that differs between samples, the key paths of the scene that can change with it."""
    distributions = list(iterate_distributions(template, ()))
    derived_values = [
        (key_path, value)
        for key_path, value in distributions
        if isinstance(value, DerivedValue) and key_path[0] != VARIABLES_KEY
    ]
    return {
        variable_path: [key_path for key_path, value in derived_values if value.uses_variable(str(variable_path[1]))]
        for variable_path, _ in distributions
        if variable_path[0] == VARIABLES_KEY
    }


def fill_distributions(value: Any, key_path: KeyPath, copy_index: int, choose_value: ValueChooser) -> Any:
    """Return `value` with each distribution replaced by the result of `choose_value`."""
    if isinstance(value, DerivedValue):  # a variable has one value for all copies
        return draw_derived_value(value, lambda variable_path, variable: choose_value(variable_path, 0, variable))
    if isinstance(value, Distribution):
        return choose_value(key_path, copy_index, value)
    if isinstance(value, dict):
        return {
            key: fill_distributions(item, (*key_path, key), copy_index, choose_value) for key, item in value.items()
        }
    if isinstance(value, list):
        return [
            fill_distributions(item, (*key_path, index), copy_index, choose_value) for index, item in enumerate(value)
        ]
    return value


def _list_limits(value: Any) -> tuple[Any, ...]:
    return value.list_limits() if isinstance(value, Distribution) else (value,)


def build_sample_tables(
    template: dict[str, Any], envelope: InclusionEnvelope, choose_value: ValueChooser
) -> dict[str, Any]:
    """Return the tables of one sample's scene, with the `inclusion_bounds` of `envelope`.

    A tumour with a `count` is listed as often as it can occur, whether or not each copy is present.
    """
    template = {key: value for key, value in template.items() if key != MEASUREMENT_KEY}
    tumours = list_tables(template, "tumours")
    are_tumours_tables = bool(tumours) and len(tumours) == len(template["tumours"])
    tables: dict[str, Any] = fill_distributions(
        template | {"tumours": []} if are_tumours_tables else template, (), 0, choose_value
    )
    for index, tumour in enumerate(tumours if are_tumours_tables else ()):
        counts = _list_limits(tumour.get("count", 1))
        if not all(type(count) is int and 0 <= count <= 64 for count in counts):
            remedy = "Use integers or choice."
            raise InputError(f"tumours[{index}].count", "is not a whole number from 0 to 64", remedy)
        count = fill_distributions(tumour.get("count", 1), ("tumours", index, "count"), 0, choose_value)
        tumour_keys = {key: value for key, value in tumour.items() if key != "count"}
        for copy_index in range(max(*counts, 1)):
            drawn_tumour = fill_distributions(tumour_keys, ("tumours", index), copy_index, choose_value)
            tables["tumours"].append(drawn_tumour if copy_index < count else drawn_tumour | {"present": False})
    for list_name in SERIES_BY_LIST:
        if isinstance(items := tables.get(list_name), list):
            tables[list_name] = [member for item in items for member in _expand_members(list_name, item)]
    seed, phantom = tables.pop(PHANTOM_SEED_KEY, None), tables.get("phantom")
    if seed is not None and isinstance(phantom, dict) and phantom.get("kind") in SEEDED_KINDS:
        tables["phantom"] = {"seed": seed} | phantom
    if (warp_seed := tables.pop(WARP_SEED_KEY, None)) is not None and _needs_warp_seed(tables["phantom"]):
        tables["phantom"] = {"warp_seed": warp_seed} | tables["phantom"]
    sample_bounds = envelope.create_sample_bounds(tables.get("objects"))
    for key, derived_table in (("inclusion_bounds", sample_bounds), ("materials", envelope.materials)):
        if derived_table and isinstance(user_table := tables.get(key, {}), dict):
            tables[key] = derived_table | user_table
    return tables


def _expand_members(list_name: str, item: Any) -> list[Any]:
    """Return the members of the pair or set that `item` selects from a series, or else `[item]`."""
    for key, series in SERIES_BY_LIST[list_name].items():
        if not (series.list_members and isinstance(item, dict) and key in item):
            continue
        shared_values, location = dict(item), f"{list_name}.{key}"
        if type(index := shared_values.pop(key)) is not int or not 0 <= index < series.size:
            cause = f"is {index!r}, which is not a whole number from 0 to {series.size - 1}"
            raise InputError(location, cause, "Give one number, or a distribution of them.")
        members = series.list_members(index)
        if conflicting_keys := sorted({name for member in members for name in member} & shared_values.keys()):
            raise InputError(location, f"is mixed with {conflicting_keys[0]}, which it sets", "Remove one of the two.")
        return [{**shared_values, **member} for member in members]
    return [item]


def _find_bare_lists(template: dict[str, Any]) -> list[KeyPath]:
    """Return the key paths that hold a list where a scene expects a scalar."""
    tables = build_sample_tables(
        template, EMPTY_ENVELOPE, lambda key_path, copy_index, distribution: distribution.evaluate_quantile(0.5)[0]
    )
    template_indices = [
        index
        for index, item in enumerate(list_tables(template, "tumours"))
        for _ in range(max(*_list_limits(item.get("count", 1)), 1))
    ]
    try:
        Scene.model_validate(tables)
    except ValidationError as validation_error:
        errors = [
            error for error in validation_error.errors() if error["type"] in ("float_type", "int_type", "bool_type")
        ]
        key_paths = [resolve_key_path(error["loc"], tables) for error in errors if isinstance(error["input"], list)]
        key_paths = [
            ("tumours", template_indices[int(error_path[1])], *error_path[2:])
            if error_path[0] == "tumours"
            else error_path
            for error_path in key_paths
        ]
        # A key inside a distribution's option is not found.
        return [
            key_path for key_path in dict.fromkeys(key_paths) if isinstance(get_nested_value(template, key_path), list)
        ]
    return []
