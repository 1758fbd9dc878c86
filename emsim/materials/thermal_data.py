"""The thermal properties of the built-in tissues, with their sources."""

from typing import NamedTuple

THERMAL_KEYS = ("thermal_conductivity_w_mk", "heat_capacity_j_kgk", "perfusion_w_m3k")


class ThermalRecord(NamedTuple):
    """One tissue's values of `THERMAL_KEYS`.

    A source's blood flow w in ml/(min kg) is converted to B = w ρ ρ_b c_b / 6e7 in W/(m³ K), where ρ is the tissue's
    density, and blood has ρ_b = 1050 kg/m³ and c_b = 3617 J/(kg K).
    """

    thermal_conductivity_w_mk: float
    heat_capacity_j_kgk: float
    perfusion_w_m3k: float
    source: str


_ITIS = "IT'IS Foundation, Tissue Properties Database V5.0"

_SKIN = ThermalRecord(0.372, 3391, 7466, f"{_ITIS}: skin")
_FAT = ThermalRecord(0.211, 2348, 1886, f"{_ITIS}: fat")
_BREAST_FAT = ThermalRecord(0.209, 2348, 2710, f"{_ITIS}: breast fat")
_BREAST_GLAND = ThermalRecord(0.335, 2960, 9877, f"{_ITIS}: breast gland")
_MUSCLE = ThermalRecord(0.495, 3421, 2535, f"{_ITIS}: muscle")
_NODE = ThermalRecord(0.46, 3739, 30225, f"{_ITIS}: lymph node")
# The database's editions give blood flows of 401 and 5688 ml/(min kg). The lower one gives the higher temperature.
_LUNG = ThermalRecord(0.387, 3886, 9999, "IT'IS Foundation, Tissue Properties Database, edition unknown: lung")
_TUMOUR = ThermalRecord(
    0.511, 3610, 17470, "Camilleri et al., Sensors 22:3894, as public code transcribes it (the paper was not checked)"
)
_BREAST_MIXED = ThermalRecord(0.272, 2654, 6294, f"Assumed: the mean of breast fat and breast gland ({_ITIS})")

THERMAL_RECORDS = {
    **dict.fromkeys(("skin", "skin-wet", "axilla-skin"), _SKIN),
    **dict.fromkeys(("fat", "fat-infiltrated", "axilla-fat"), _FAT),
    **dict.fromkeys(("breast-fat", "fat-minimum", "fat-low", "fat-median", "fat-high"), _BREAST_FAT),
    **dict.fromkeys(("breast-gland", "gland-low", "gland-median", "gland-high", "gland-maximum"), _BREAST_GLAND),
    "breast-mixed": _BREAST_MIXED,
    **dict.fromkeys(("tumour", "tumour-low", "tumour-high"), _TUMOUR),
    **dict.fromkeys(("muscle", "axilla-muscle"), _MUSCLE),
    **dict.fromkeys(("node-healthy", "node-metastatic"), _NODE),
    **dict.fromkeys(("lung", "axilla-lung"), _LUNG),
    "blood": ThermalRecord(0.517, 3617, 664300, f"{_ITIS}: blood"),
    "bone-cortical": ThermalRecord(0.32, 1313, 1207, f"{_ITIS}: cortical bone"),
    "bone-cancellous": ThermalRecord(0.313, 2274, 2237, f"{_ITIS}: cancellous bone"),
}
"""By the name of the built-in material."""
