"""Copies a scanner of the catalogue into the tables of a scene or recipe."""

from typing import Any

from emsim.core.errors import InputError, suggest_name
from emsim.core.parametric_values import OPTION_KEYS, is_distribution
from emsim.materials.overrides import complete_definition
from emsim.phantoms.anatomy import Phantom
from emsim.phantoms.kinds import PHANTOM_CLASSES
from emsim.scene.toml_files import list_catalogue_entries, read_toml

_SCANNER_KEYS = ("solver", "frequencies", "background", "calibration", "array", "probes")
_REPLACED_KEYS = {
    "values_ghz": ("start_ghz", "stop_ghz", "count"),
    "standoff_mm": ("radius_mm", "clearance_mm"),
    "radius_mm": ("standoff_mm", "conform"),
    "transmitters_mm": ("count", "radius_mm"),
    "receivers_mm": ("receiver_count", "receiver_radius_mm"),
}
"""For a key that the user gives, the preset's keys of the same table that it excludes."""


def list_scanner_names() -> list[str]:
    return [name for name, path in list_catalogue_entries().items() if path.parent.name == "scanners"]


def read_scanner(name: Any, location: str) -> dict[str, Any]:
    """Return the tables of the scanner `name`, which the user gave at the key `location`."""
    if not isinstance(name, str) or name.lower() not in list_scanner_names():
        cause = f"{name!r:.60} is not the name of one scanner"
        raise InputError(location, cause, suggest_name(str(name)[:60], list_scanner_names()))
    return read_toml(list_catalogue_entries()[name.lower()])


def merge_scanner(tables: dict[str, Any]) -> dict[str, Any]:
    """Replace the key `scanner` by that scanner's keys. The scene's own keys take precedence.

    A 2D scanner takes the middle cross-section of a voxel phantom that has no `slice_mm`. In a 3D scanner the patient
    lies on a table, so a phantom without `chest` has a flat one.
    """
    tables = dict(tables)
    preset = read_scanner(tables.pop("scanner"), "scanner")
    for key in _SCANNER_KEYS:
        if key in preset:
            tables[key] = _override_table(preset[key], tables[key]) if key in tables else preset[key]
    if "materials" in preset and isinstance(materials := tables.get("materials", {}), dict):
        given_materials = {str(name).lower(): definition for name, definition in materials.items()}
        tables["materials"] = {
            name: definition for name, definition in materials.items() if str(name).lower() not in preset["materials"]
        } | {
            name: complete_options(name, given_materials[name], base) if name in given_materials else base
            for name, base in preset["materials"].items()
        }
    if tables.get("cohort") and tables["solver"] != "mom":
        tables["phantom"] = _override_table({"kind": "synthetic-breast"}, tables.get("phantom") or {})
    if "phantom" in tables:
        defaults = {"slice_mm": 0} if tables["solver"] == "mom" else {"chest": "flat"}
        tables["phantom"] = _add_phantom_defaults(tables["phantom"], defaults)
    return tables


def merge_instrument(measurement: dict[str, Any]) -> dict[str, Any]:
    """Replace the key `preset` of a [measurement] table by that scanner's errors. Its own keys take precedence."""
    defaults: dict[str, Any] = read_scanner(measurement["preset"], "measurement.preset")["measurement"]
    return defaults | {key: value for key, value in measurement.items() if key != "preset"}


def complete_options(name: Any, definition: Any, base: dict[str, Any]) -> Any:
    """Complete the `definition` of the material `name`, or each of its options, with the keys of `base`."""
    if not is_distribution(definition):
        return complete_definition(name, definition, base)
    return {
        key: [complete_definition(name, option, base) for option in items] if key in OPTION_KEYS else items
        for key, items in definition.items()
    }


def _override_table(base: Any, changes: Any) -> Any:
    """Return `base` with the keys of `changes`, or `changes` alone if that is a value or a table of another kind."""
    if not (isinstance(base, dict) and isinstance(changes, dict)) or is_distribution(changes):
        return changes
    if changes.get("kind", base.get("kind")) != base.get("kind") or ("ports" in changes and "kind" in base):
        return changes
    replaced_keys = {replaced_key for key in changes for replaced_key in _REPLACED_KEYS.get(key, ())}
    return {key: value for key, value in base.items() if key not in replaced_keys} | {
        key: _override_table(base.get(key), value) for key, value in changes.items()
    }


def _add_phantom_defaults(phantom: Any, defaults: dict[str, Any]) -> Any:
    """Give a phantom, or its table, those of `defaults` that its kind has and that it does not set."""
    if isinstance(phantom, Phantom):
        unset_keys = type(phantom).model_fields.keys() - phantom.model_fields_set
        return phantom.replace(**{key: value for key, value in defaults.items() if key in unset_keys})
    if not isinstance(phantom, dict) or not (phantom_class := PHANTOM_CLASSES.get(str(phantom.get("kind")))):
        return phantom
    return {key: value for key, value in defaults.items() if key in phantom_class.model_fields} | phantom
