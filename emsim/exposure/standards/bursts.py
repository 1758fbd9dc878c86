"""The limits on brief exposures, for a source that is on in evenly spaced bursts."""

from dataclasses import dataclass, replace
from math import ceil, inf, sqrt

from emsim.exposure.standards.limits import (
    BRIEF_EXPOSURE_HZ,
    MAX_FREQUENCY_HZ,
    MILLIMETRE_WAVE_HZ,
    POPULATION_FACTORS,
    Limit,
    Population,
    Quantity,
    Region,
    Standard,
    has_relaxed_limit,
    list_steady_limits,
)

_IEEE_INTERVAL_S, _IEEE_ENERGY_FRACTION = 0.1, 0.2
_IEEE_FLUENCE_KJ_M2 = 0.2  # for the public, in a pulse of 1 s


@dataclass(frozen=True)
class BurstTrain:
    duty_cycle: float
    burst_duration_s: float
    scan: "BurstTrain | None" = None
    """The bursts that one position in the body receives from a scan, which advances only while the source is on."""

    @property
    def period_s(self) -> float:
        return self.burst_duration_s / self.duty_cycle

    def compute_on_time_s(self, interval_s: float) -> float:
        """Return the longest time for which the source is on in any interval of `interval_s`."""
        period_count, remainder_s = divmod(interval_s, self.period_s)
        on_time_s = period_count * self.burst_duration_s + min(remainder_s, self.burst_duration_s)
        return self.scan.compute_on_time_s(on_time_s) if self.scan else on_time_s

    @property
    def pulse_duration_s(self) -> float:
        """The longest uninterrupted exposure of one position."""
        if not self.scan:
            return self.burst_duration_s
        return min(self.scan.burst_duration_s, self.burst_duration_s if self.duty_cycle < 1 else inf)

    def list_critical_intervals_s(self, max_interval_s: float) -> list[float]:
        """Return the intervals that end with the first burst, with the last whole burst, and at `max_interval_s`.

        With a `scan`, the list also has those of the scan within the on-time of each, and the gate's within those.
        """
        first_burst_s = min(self.burst_duration_s, max_interval_s)
        last_burst_s = first_burst_s + (max_interval_s - first_burst_s) // self.period_s * self.period_s
        intervals_s, gate = [first_burst_s, last_burst_s, max_interval_s], replace(self, scan=None)
        for on_time_s in map(gate.compute_on_time_s, intervals_s.copy()):
            for scan_time_s in self.scan.list_critical_intervals_s(on_time_s) if self.scan else ():
                pause_count = max(ceil(scan_time_s / self.burst_duration_s - 1e-9) - 1, 0)
                elapsed_s = scan_time_s + pause_count * (self.period_s - self.burst_duration_s)
                intervals_s += gate.list_critical_intervals_s(min(elapsed_s, max_interval_s))
        return intervals_s


def list_burst_limits(standard: Standard, population: Population, region: Region, train: BurstTrain) -> list[Limit]:
    """Return the energy limits of `standard`, each for the interval in which `train` is closest to it.

    The FCC has none. IEEE C95.1-2019 allows a fifth of each limit times its averaging time in any 100 ms and, from 30
    GHz, a public fluence of 0.2·√t kJ/m² for a burst of t seconds.
    """
    steady_limits = list_steady_limits(standard, population, region)
    if standard == "icnirp":
        return [
            _find_icnirp_limit(limit, region, train) for limit in steady_limits if limit.quantity != Quantity.WHOLE_BODY
        ]
    if standard == "ieee":
        energies_kj = (_IEEE_ENERGY_FRACTION * limit.value * limit.duration_s / 1e3 for limit in steady_limits)
        fluence_kj_m2 = _IEEE_FLUENCE_KJ_M2 * POPULATION_FACTORS[population] * sqrt(train.pulse_duration_s)
        return [
            *(
                replace(limit, value=energy_kj, duration_s=_IEEE_INTERVAL_S, is_energy=True)
                for limit, energy_kj in zip(steady_limits, energies_kj, strict=True)
            ),
            Limit(
                standard, Quantity.INCIDENT_1CM2, fluence_kj_m2, MILLIMETRE_WAVE_HZ, MAX_FREQUENCY_HZ,
                train.pulse_duration_s, is_energy=True,
            ),
        ]  # fmt: skip
    return []


def _find_icnirp_limit(steady_limit: Limit, region: Region, train: BurstTrain) -> Limit:
    """Return the ICNIRP 2020 energy limit for the worst interval of `train`.

        U(t) = A·[a + (1 - a)·√(t/T)]

    U is the energy in kJ/kg or kJ/m² allowed in any t seconds, T is the averaging time of `steady_limit` in s, A is
    that limit times T, and a is 0.025 for limbs and for 1 cm², and otherwise 0.05. The ratio of the energy of n bursts
    to U is quasi-convex in n, so the worst interval is the first burst, the last whole group of bursts, or T.
    """
    is_limb = steady_limit.quantity == Quantity.SAR_10G and has_relaxed_limit("icnirp", region)
    offset = 0.025 if is_limb or steady_limit.quantity == Quantity.ABSORBED_1CM2 else 0.05
    averaging_s = steady_limit.duration_s

    def compute_energy_kj(interval_s: float) -> float:
        return steady_limit.value * averaging_s / 1e3 * (offset + (1 - offset) * sqrt(interval_s / averaging_s))

    worst_interval_s = max(
        train.list_critical_intervals_s(averaging_s),
        key=lambda interval_s: train.compute_on_time_s(interval_s) / compute_energy_kj(interval_s),
    )
    low_hz = max(steady_limit.low_hz, BRIEF_EXPOSURE_HZ)
    return replace(
        steady_limit,
        value=compute_energy_kj(worst_interval_s),
        low_hz=low_hz,
        duration_s=worst_interval_s,
        is_energy=True,
    )
