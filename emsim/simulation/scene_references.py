"""Resolves a scene's references: to a preset in the catalogue, tables in files, built-in materials and classes.

They are resolved when the scene is read, so that a dataset's recipe stores their values.
"""

from copy import deepcopy
from pathlib import Path
from typing import Any

from emsim.core.errors import InputError, suggest_name
from emsim.formats.tables.material_tables import read_label_table, read_tissue_table
from emsim.materials.tissues import BUILT_IN_MATERIALS
from emsim.scanners.presets import complete_options, merge_instrument, merge_scanner
from emsim.scene.toml_files import list_catalogue_entries, merge_tables, read_toml
from emsim.simulation.cohorts import expand_cohort
from emsim.simulation.scene_tables import load_design_classes

_BUILT_IN_TABLES = {
    name: material.model_dump(mode="json", exclude_none=True) for name, material in BUILT_IN_MATERIALS.items()
}


def resolve_references(tables: dict[str, Any]) -> dict[str, Any]:
    """Return a scene's tables with each reference replaced by its values."""
    tables = _merge_preset(tables) if _has_key(tables.get("phantom"), "preset") else dict(tables)
    if tables.get("scanner") is not None:
        tables = merge_scanner(tables)
    tables = expand_cohort(tables)
    if _has_key(tables.get("measurement"), "preset"):
        tables["measurement"] = merge_instrument(tables["measurement"])
    if "phantom" in tables:
        tables["phantom"] = _resolve_label_table(tables["phantom"])
    if isinstance(objects := tables.get("objects"), list | tuple):
        tables["objects"] = [_resolve_label_table(item) for item in objects]
    if isinstance(materials := tables.get("materials"), dict):
        tables["materials"] = {
            name: _apply_override(name, _resolve_tissue_table(name, material), _BUILT_IN_TABLES)
            for name, material in materials.items()
        }
    return load_design_classes(tables)


def _apply_override(name: Any, definition: Any, bases: dict[str, Any]) -> Any:
    """Complete `definition`, or each of its options, with the keys of the material of that name in `bases`."""
    base = bases.get(str(name).lower())
    return complete_options(name, definition, base) if base else definition


def _has_key(table: Any, key: str) -> bool:
    return isinstance(table, dict) and key in table


def _merge_preset(tables: dict[str, Any]) -> dict[str, Any]:
    """Merge in the preset's phantom and materials. The scene's own keys take precedence."""
    phantom = deepcopy(tables["phantom"])
    name = str(phantom.pop("preset"))
    presets = [entry_name for entry_name, path in list_catalogue_entries().items() if "phantom" in read_toml(path)]
    if name.lower() not in presets:
        raise InputError("phantom.preset", f"{name} is not the name of one preset", suggest_name(name, presets))
    preset = read_toml(list_catalogue_entries()[name.lower()])
    preset["phantom"].pop("seed", None)  # in a recipe, each sample draws its own
    merge_tables(preset["phantom"], phantom)
    materials, bases = tables.get("materials", {}), preset.get("materials", {})
    if isinstance(materials, dict):
        given_names = {str(name).lower() for name in materials}
        materials = {name: base for name, base in bases.items() if name not in given_names} | {
            key: _apply_override(key, definition, bases) for key, definition in materials.items()
        }
    return tables | {"phantom": preset["phantom"], "materials": materials}


def _get_table_path(table: Any, location: str, allowed_keys: tuple[str, ...]) -> Path:
    if not isinstance(table["path"], str | Path) or table.keys() - set(allowed_keys):
        raise InputError(
            f"{location}.path", "is not the name of one file, or is mixed with other keys", "Give it alone."
        )
    return Path(table["path"])


def _resolve_label_table(item: Any) -> Any:
    if not (_has_key(item, "materials") and _has_key(item["materials"], "path")):
        return item
    return item | {"materials": read_label_table(_get_table_path(item["materials"], "materials", ("path",)))}


def _resolve_tissue_table(name: str, material: Any) -> Any:
    if not (_has_key(material, "table") and _has_key(table := material["table"], "path")):
        return material
    path = _get_table_path(table, f"materials.{name}.table", ("path", "tissue"))
    return material | {"table": read_tissue_table(path, str(table.get("tissue", name)), "tissue" in table)}
