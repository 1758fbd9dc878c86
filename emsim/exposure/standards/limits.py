"""The limits of FCC 47 CFR 1.1310, ICNIRP 2020 and IEEE C95.1-2019, from 100 kHz to 300 GHz."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

Standard = Literal["fcc", "icnirp", "ieee"]
Population = Literal["public", "occupational"]
Region = Literal["trunk", "limb", "extremity", "ear"]

STANDARD_NAMES: dict[Standard, str] = {"fcc": "FCC 47 CFR 1.1310", "icnirp": "ICNIRP 2020", "ieee": "IEEE C95.1-2019"}
BRIEF_EXPOSURE_HZ, TRANSITION_HZ, MILLIMETRE_WAVE_HZ, MAX_FREQUENCY_HZ = 400e6, 6e9, 30e9, 300e9
RANGE_EDGES_HZ = BRIEF_EXPOSURE_HZ, TRANSITION_HZ, MILLIMETRE_WAVE_HZ
"""The frequencies at which a limit begins or ends."""
LIMIT_RANGES_HZ = (
    (0, MAX_FREQUENCY_HZ),
    (0, TRANSITION_HZ),
    (BRIEF_EXPOSURE_HZ, TRANSITION_HZ),
    (TRANSITION_HZ, MAX_FREQUENCY_HZ),
    (MILLIMETRE_WAVE_HZ, MAX_FREQUENCY_HZ),
)
"""The ranges of all the limits."""
POPULATION_FACTORS: dict[Population, int] = {"public": 1, "occupational": 5}
_SHORT_AVERAGE_S, _LONG_AVERAGE_S = 360, 1800

# The regions that have the limit of 4 W/kg. ICNIRP counts the ear (pinna) as part of the head.
_RELAXED_REGIONS: dict[Standard, tuple[Region, ...]] = {
    "fcc": ("extremity", "ear"),
    "icnirp": ("limb", "extremity"),
    "ieee": ("limb", "extremity", "ear"),
}


class Quantity(Enum):
    """An exposure quantity, with its label, unit and JSON key."""

    SAR_1G = "peak 1 g SAR", "W/kg", "peak_1g_w_kg"
    SAR_10G = "peak 10 g SAR", "W/kg", "peak_10g_w_kg"
    ABSORBED = "absorbed power", "W", "absorbed_w"
    WHOLE_BODY = "whole-body SAR", "W/kg", "whole_body_w_kg"
    ABSORBED_4CM2 = "absorbed power density, 4 cm²", "W/m²", "absorbed_4cm2_w_m2"
    ABSORBED_1CM2 = "absorbed power density, 1 cm²", "W/m²", "absorbed_1cm2_w_m2"
    INCIDENT_4CM2 = "incident power density, 4 cm²", "W/m²", "incident_4cm2_w_m2"
    INCIDENT_1CM2 = "incident power density, 1 cm²", "W/m²", "incident_1cm2_w_m2"
    SUMMED_RATIO = "SAR ratio plus power density ratio", "", "summed_ratio"

    def __init__(self, label: str, unit: str, key: str) -> None:
        self.label, self.unit, self.key = label, unit, key


AVERAGING_MASSES_G = {Quantity.SAR_1G: 1, Quantity.SAR_10G: 10}
INCIDENT_COUNTERPARTS = {Quantity.INCIDENT_4CM2: Quantity.ABSORBED_4CM2, Quantity.INCIDENT_1CM2: Quantity.ABSORBED_1CM2}
"""The absorbed power density over the same square as each incident one."""
SQUARE_SIDES_MM = {
    Quantity.ABSORBED_4CM2: 20,
    Quantity.ABSORBED_1CM2: 10,
    Quantity.INCIDENT_4CM2: 20,
    Quantity.INCIDENT_1CM2: 10,
}


@dataclass(frozen=True)
class Limit:
    standard: Standard
    quantity: Quantity
    value: float
    """The limit, in `unit`."""
    low_hz: float
    high_hz: float
    """Both ends of the range are included, so that at 6 GHz both SAR and power density are assessed."""
    duration_s: float
    """The interval over which the quantity is averaged or, if `is_energy`, integrated."""
    is_energy: bool = False

    @property
    def key(self) -> str:
        return f"burst_{self.quantity.key.replace('_w_', '_kj_')}" if self.is_energy else self.quantity.key

    @property
    def label(self) -> str:
        return (
            f"{self.quantity.label}, integrated over {self.duration_s:.3g} s" if self.is_energy else self.quantity.label
        )

    @property
    def unit(self) -> str:
        return self.quantity.unit.replace("W", "kJ") if self.is_energy else self.quantity.unit


def list_steady_limits(standard: Standard, population: Population, region: Region) -> list[Limit]:
    """Return the limits of `standard` on time-averaged quantities."""
    if has_relaxed_limit(standard, region):
        local_limit = Quantity.SAR_10G, 4.0
    else:
        local_limit = (Quantity.SAR_1G, 1.6) if standard == "fcc" else (Quantity.SAR_10G, 2.0)
    local_duration_s, whole_body_duration_s = _SHORT_AVERAGE_S, _LONG_AVERAGE_S
    if standard == "fcc":
        local_duration_s = whole_body_duration_s = _LONG_AVERAGE_S if population == "public" else _SHORT_AVERAGE_S
    rows = [
        (*local_limit, 0.0, TRANSITION_HZ, local_duration_s),
        (
            Quantity.WHOLE_BODY,
            0.08,
            0.0,
            MAX_FREQUENCY_HZ if standard == "icnirp" else TRANSITION_HZ,
            whole_body_duration_s,
        ),
    ]
    if standard == "fcc":
        rows += [(Quantity.INCIDENT_4CM2, 10, TRANSITION_HZ, MAX_FREQUENCY_HZ, local_duration_s)]
    else:
        rows += [
            (Quantity.ABSORBED_4CM2, 20, TRANSITION_HZ, MAX_FREQUENCY_HZ, local_duration_s),
            (Quantity.ABSORBED_1CM2, 40, MILLIMETRE_WAVE_HZ, MAX_FREQUENCY_HZ, local_duration_s),
        ]
    population_factor = POPULATION_FACTORS[population]
    return [
        Limit(standard, quantity, value * population_factor, low_hz, high_hz, duration_s)
        for quantity, value, low_hz, high_hz, duration_s in rows
    ]


def has_relaxed_limit(standard: Standard, region: Region) -> bool:
    return region in _RELAXED_REGIONS[standard]
