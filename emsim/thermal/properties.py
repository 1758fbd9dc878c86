"""The thermal properties of a layout's tissues."""

from typing import Any, NamedTuple

import numpy as np

from emsim.core.constants import Floats
from emsim.core.errors import InputError
from emsim.materials.model import Material
from emsim.materials.thermal_data import THERMAL_KEYS, THERMAL_RECORDS
from emsim.scene.layout import Layout


class ThermalCoefficients(NamedTuple):
    """The coefficients of Pennes's equation for each material index. They are 0 for all that is not tissue."""

    conductivities_w_mk: Floats
    capacities_j_m3k: Floats
    perfusions_w_m3k: Floats


def _resolve_values(material: Material) -> dict[str, float]:
    """Return the thermal keys that `material` or its `thermal_base` gives."""
    base = THERMAL_RECORDS.get(material.thermal_base or "")
    return {
        key: value
        for owner in (base, material)
        for key in THERMAL_KEYS
        if (value := getattr(owner, key, None)) is not None
    }


def _describe_source(values: dict[str, float]) -> str:
    """Return the source of `values`. It is found from the values, so that a changed value is never cited."""
    equal_keys = {
        record.source: [key for key in THERMAL_KEYS if getattr(record, key) == values[key]]
        for record in THERMAL_RECORDS.values()
    }
    source, keys = max(equal_keys.items(), key=lambda item: len(item[1]))
    match [key for key in THERMAL_KEYS if key not in keys]:
        case []:
            return source
        case [changed_key]:
            return f"{source}; {changed_key} is given in the scene"
    return "Given in the scene"


def require_thermal_properties(layout: Layout) -> dict[str, dict[str, Any]]:
    """Return the thermal properties, density and source of each tissue material that `layout` uses.

    Raises InputError for a tissue that lacks a thermal property.
    """
    layout.require_tissue_declarations()
    rows = {}
    for name in sorted(layout.used_material_names):
        if not (material := layout.materials[name]).tissue:
            continue
        values = _resolve_values(material)
        if missing_keys := [key for key in THERMAL_KEYS if key not in values]:
            cause = f"is tissue, but lacks {', '.join(missing_keys)}, which the temperature rise requires"
            remedy = 'Give the values, or take those of a built-in tissue with, for example, thermal_base = "muscle".'
            raise InputError(f"materials.{name}", cause, remedy)
        rows[name] = values | {"density_kg_m3": material.density_kg_m3, "source": _describe_source(values)}
    return rows


def compute_thermal_coefficients(layout: Layout) -> ThermalCoefficients:
    """Return k, ρc and B for each material index. All three are per volume, so they mix by volume fraction."""
    values = dict.fromkeys(layout.materials, np.zeros(3))
    for name, row in require_thermal_properties(layout).items():
        conductivity, specific_capacity, perfusion = (row[key] for key in THERMAL_KEYS)
        values[name] = np.array([conductivity, specific_capacity * row["density_kg_m3"], perfusion])
    return ThermalCoefficients(*(layout.mix_material_values(values).T * ~layout.is_metal))
