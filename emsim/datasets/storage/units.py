"""The unit of each stored array, in the notation of UDUNITS, which xarray and the CF conventions use."""

import re

DIMENSIONLESS = "1"
"""The unit of ratios, counts, flags and text, and of any array whose name gives no unit."""

# The first suffix that matches applies, so a compound unit precedes its last part.
_UNITS_BY_SUFFIX = {
    "s_m": "S m-1",
    "per_m": "m-1",
    "v_m": "V m-1",
    "a_m": "A m-1",
    "w_m2": "W m-2",
    "w_kg": "W kg-1",
    "kg_m3": "kg m-3",
    "w_mk": "W m-1 K-1",
    "j_kgk": "J kg-1 K-1",
    "w_m3k": "W m-3 K-1",
    **{unit: unit for unit in ("m", "m2", "m3", "cm", "cm2", "cm3", "mm", "mm2", "mm3", "um")},
    **{unit: unit for unit in ("s", "ms", "ns", "ps", "kg", "g", "ohm", "rad")},
    **{unit.lower(): unit for unit in ("Hz", "kHz", "MHz", "GHz", "W", "mW", "V", "pF", "nH", "dB", "dBi")},
    "deg": "degree",
    "percent": "percent",
}
_UNITS_BY_NAME = {"x": "m", "y": "m", "z": "m", "frequency": "Hz", "field_frequency": "Hz", "property_frequency": "Hz"}


def get_unit(name: str) -> str:
    """Return the unit that ends the name of an array, such as "mm" for `parameters/objects.0.center_mm.1`."""
    if name in _UNITS_BY_NAME:
        return _UNITS_BY_NAME[name]
    key = re.sub(r"(\.\d+)+$", "", name.lower())
    return next((unit for suffix, unit in _UNITS_BY_SUFFIX.items() if key.endswith(f"_{suffix}")), DIMENSIONLESS)
