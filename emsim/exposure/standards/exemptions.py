"""The FCC's exemptions from a routine evaluation. They are taken from documents that quote the rules."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from emsim.core.constants import GHZ, Floats
from emsim.exposure.standards.limits import Region, has_relaxed_limit

_DIPOLE_GAIN_DBI = 2.15  # the reference of the effective radiated power (ERP)


@dataclass(frozen=True)
class Exemption:
    rule: str
    scope: str
    """The frequencies and distances that the rule covers."""
    distance_mm: float
    mean_power_mw: float | None
    """The total incident power, averaged over time. It is None if no power was given."""
    threshold_mw: float | None
    """The largest exempt mean power, or None outside `scope`."""
    limits_erp: bool = False

    @property
    def applies(self) -> bool | None:
        if not self.threshold_mw:
            return False
        return None if self.mean_power_mw is None else self.mean_power_mw <= self.threshold_mw

    @property
    def max_gain_dbi(self) -> float | None:
        """The antenna gain up to which the ERP meets the threshold too, if the rule applies and limits the ERP."""
        if not (self.limits_erp and self.applies and self.threshold_mw and self.mean_power_mw):
            return None
        return _DIPOLE_GAIN_DBI + 10 * float(np.log10(self.threshold_mw / self.mean_power_mw))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"applies": self.applies, "max_gain_dbi": self.max_gain_dbi}


def compute_sar_based_threshold_mw(frequencies_ghz: Floats, distance_mm: float) -> Floats:
    """Return P·min(d / 200, 1)^x in mW, with P = min(2040·f, 3060) and x = log10(P·√f / 60); f in GHz, d in mm."""
    far_threshold_mw = np.minimum(2040 * frequencies_ghz, 3060)
    exponent = np.log10(far_threshold_mw * np.sqrt(frequencies_ghz) / 60)
    return np.asarray(far_threshold_mw * min(distance_mm / 200, 1) ** exponent)


def list_exemptions(
    sources: Sequence[tuple[Floats, float]], mean_power_mw: float | None, distance_mm: float, region: Region
) -> list[Exemption]:
    """Return each rule for `sources`, which are the frequencies in Hz and the fraction of the power of each source.

    A source counts at the frequency of its lowest threshold, and the sources' ratios to their thresholds must add up
    to at most 1. `distance_mm` is from the nearest metal to the body.
    """

    def compute_total_threshold_mw(
        compute_thresholds_mw: Callable[[Floats], Floats], min_ghz: float, max_distance_mm: float
    ) -> float | None:
        frequencies_ghz = np.concatenate([frequencies_hz for frequencies_hz, _ in sources]) / GHZ
        if not (min_ghz <= frequencies_ghz.min() <= frequencies_ghz.max() <= 6 and 5 <= distance_mm <= max_distance_mm):
            return None
        return float(1 / sum(fraction / compute_thresholds_mw(hz / GHZ).min() for hz, fraction in sources))

    exclusion_index = 7.5 if has_relaxed_limit("fcc", region) else 3.0  # the largest (mW / mm)·√GHz
    return [
        Exemption("47 CFR 1.1307(b)(3)(i)(A)", "any frequency and distance", distance_mm, mean_power_mw, 1.0),
        Exemption(
            "47 CFR 1.1307(b)(3)(i)(B)",
            "0.3-6 GHz, at 5-400 mm",
            distance_mm,
            mean_power_mw,
            compute_total_threshold_mw(lambda ghz: compute_sar_based_threshold_mw(ghz, distance_mm), 0.3, 400),
            limits_erp=True,
        ),
        Exemption(
            "KDB 447498 D01 v06, the older test exclusion",
            "0.1-6 GHz, at 5-50 mm",
            distance_mm,
            mean_power_mw,
            compute_total_threshold_mw(lambda ghz: exclusion_index * distance_mm / np.sqrt(ghz), 0.1, 50),
        ),
    ]
