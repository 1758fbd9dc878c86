"""Material definitions that take the keys that they omit from another material."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from emsim.core.errors import InputError
from emsim.materials.thermal_data import THERMAL_KEYS

_LOSS_KEYS = {"conductivity_s_m", "loss_tangent", "poles"}


def _is_complete(definition: Mapping[str, Any]) -> bool:
    return "table" in definition or ("permittivity" in definition and bool(_LOSS_KEYS & definition.keys()))


def complete_definition(material_name: str, definition: Any, base_definition: Mapping[str, Any]) -> Any:
    """Add to a partial `definition` the keys that it omits, from the existing material with the same name.

    A definition with a base, with a table, or with a permittivity and a loss, is complete and replaces that material.
    """
    overrides = definition.model_dump(exclude_unset=True) if isinstance(definition, BaseModel) else definition
    if not isinstance(overrides, dict) or _is_complete(overrides) or getattr(definition, "base", overrides.get("base")):
        return definition
    return inherit_definition(overrides, material_name, base_definition, f"materials.{material_name}.")


def inherit_definition(
    overrides: Mapping[str, Any], base_name: str, base_definition: Mapping[str, Any], location_prefix: str = ""
) -> dict[str, Any]:
    """Return `base_definition` with `overrides`. Raise InputError if they replace part of a dispersive model."""
    if _is_complete(overrides):
        raise InputError(f"{location_prefix}base", "is mixed with a whole model of its own", "Remove one of the two.")
    if base_definition.get("poles") or base_definition.get("table"):
        # The key could mean one term of the model, or its total at some frequency.
        for key in sorted(overrides.keys() & {"permittivity", "conductivity_s_m", "loss_tangent"}):
            cause = f"is ambiguous by itself, because the permittivity and loss of '{base_name}' vary with frequency"
            remedy = (
                "Give permittivity_scale or conductivity_scale, which keep the dispersion. Or give both permittivity "
                "and conductivity_s_m (0 for no loss), with poles if it is to be dispersive."
            )
            raise InputError(location_prefix + key, cause, remedy)
    replaced_keys = THERMAL_KEYS if overrides.get("thermal_base") else ()
    return {key: value for key, value in base_definition.items() if key not in replaced_keys} | dict(overrides)
