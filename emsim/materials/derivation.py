"""Materials whose `base` is another material of the same scene. `Material` itself resolves a built-in base."""

from collections.abc import Mapping
from typing import Any

from emsim.core.errors import InputError, suggest_name
from emsim.core.parametric_values import contains_distribution
from emsim.materials.built_in import BUILT_IN_DEFINITIONS
from emsim.materials.model import SCALE_KEYS, Material
from emsim.materials.overrides import inherit_definition
from emsim.materials.roles import infer_tissue_class


def resolve_scene_bases(materials: Mapping[str, Any]) -> dict[str, Any]:
    """Return `materials` with the keys of its base in each table whose `base` is not a built-in material."""
    definitions = {str(name).lower(): item for name, item in materials.items()}
    return {name: _resolve_base(str(name), item, definitions) for name, item in materials.items()}


def _resolve_base(name: str, definition: Any, definitions: Mapping[str, Any]) -> Any:
    base_name = definition.get("base") if isinstance(definition, dict) else None
    if not isinstance(base_name, str) or (base_name := base_name.lower()) in BUILT_IN_DEFINITIONS:
        return definition
    location, base = f"materials.{name}.base", definitions.get(base_name)
    if isinstance(base, Material):
        base = base.model_dump(mode="json", exclude_defaults=True)
    if not isinstance(base, dict):
        valid_names = [*BUILT_IN_DEFINITIONS, *sorted(definitions.keys() - {name.lower()})]
        raise InputError(location, f"unknown material '{base_name}'", suggest_name(base_name, valid_names))
    if base.keys() & {"base", *SCALE_KEYS}:
        raise InputError(location, f"'{base_name}' is itself derived or scaled", "Name the original material.")
    if contains_distribution(base):
        remedy = f"Draw a variable, and use it in the keys of '{base_name}'."
        raise InputError(location, f"'{base_name}' contains a distribution", remedy)
    overrides = {key: item for key, item in definition.items() if key != "base"}
    return add_tissue_class(name, inherit_definition(overrides, base_name, base, f"materials.{name}."), [base_name])


def add_tissue_class(name: str, definition: dict[str, Any], base_names: list[str]) -> dict[str, Any]:
    """Return `definition` with the class of its possible bases, if they agree and it has no class of its own."""
    if "tissue_class" in definition or infer_tissue_class(name):
        return definition
    tissue_class, *other_classes = set(map(infer_tissue_class, base_names))
    return (
        definition | {"tissue_class": tissue_class.name.lower()} if tissue_class and not other_classes else definition
    )
