"""How the ports are driven: together or in turn, and at one frequency or at several."""

from dataclasses import dataclass

import numpy as np

from emsim.core.constants import GHZ, Complexes, Floats
from emsim.core.errors import InputError
from emsim.exposure.conditions import Conditions
from emsim.exposure.mesh_metrics import WORST_CASE
from emsim.exposure.standards.bursts import BurstTrain

_GIVEN_CASE = "the given excitation"


@dataclass(frozen=True, eq=False)
class Emission:
    """An excitation case that has the fraction `share` of the mean power, divided equally among `frequencies_hz`."""

    case: str
    frequencies_hz: Floats
    share: float

    def select_frequencies(self, low_hz: float, high_hz: float) -> Floats:
        return self.frequencies_hz[(low_hz <= self.frequencies_hz) & (self.frequencies_hz <= high_hz)]


@dataclass(frozen=True, eq=False)
class Pattern:
    """Emissions whose absorbed powers add."""

    name: str
    emissions: tuple[Emission, ...]

    def find_range_hz(self, low_hz: float, high_hz: float) -> tuple[float, float] | None:
        """Return the lowest and highest frequency that is emitted from `low_hz` to `high_hz`, if there is one."""
        frequencies_hz = np.concatenate([emission.select_frequencies(low_hz, high_hz) for emission in self.emissions])
        return (float(frequencies_hz.min()), float(frequencies_hz.max())) if len(frequencies_hz) else None


@dataclass(frozen=True, eq=False)
class Drive:
    """The excitation cases of a scene, and how they add over time."""

    conditions: Conditions
    cases: dict[str, Complexes]
    """The amplitudes (source, column) of each case. With several columns, their worst combination counts."""
    assessed_cases: tuple[str, ...]
    frequencies_hz: Floats
    """The frequencies that the conditions name, or else those of the scene."""
    dwells_s: tuple[float, ...]
    """The dwell time of each port, if they transmit in turn."""
    summed_view_count: int
    """The number of views that transmit in turn, or 1 if each view is assessed by itself."""

    @staticmethod
    def from_conditions(conditions: Conditions, source_names: list[str], view_count: int, band_hz: Floats) -> "Drive":
        """`source_names` has a name for each port or for the plane wave, and `band_hz` the scene's frequencies."""
        source_count, excitation, dwells_s = len(source_names), conditions.excitation, conditions.dwell_s
        identity_matrix = np.eye(source_count, dtype=complex)
        cases = {name: identity_matrix[:, [index]] for index, name in enumerate(source_names)}
        if len(dwells_s) not in (0, 1, source_count):
            raise InputError("dwell_s", f"has {len(dwells_s)} times for {source_count} ports", "Give one, or one each.")
        if (max_port := max((source.port for source in conditions.sources), default=1)) > source_count:
            raise InputError("sources", f"names port {max_port}, but the scene has {source_count}", "Count from 1.")
        requested_ghz = conditions.requested_ghz
        frequencies_hz = np.unique(np.round(np.array(requested_ghz) * GHZ if requested_ghz else band_hz))
        summed_view_count = view_count if dwells_s else 1
        if summed_view_count > 1 and len(frequencies_hz) > 1 and not (requested_ghz or conditions.sweep_duration_s):
            remedy = "Give --sweep-duration-s if the scanner sweeps its band, or else --frequency-ghz."
            raise InputError("dwell_s", f"adds {view_count} views, which needs their frequencies", remedy)
        if isinstance(excitation, tuple):
            if len(excitation) != source_count:
                cause = f"has {len(excitation)} amplitudes for {source_count} ports"
                raise InputError("excitation", cause, "Give one per port.")
            cases[_GIVEN_CASE] = np.array(excitation)[:, None] / np.linalg.norm(excitation)
        elif excitation == "worst" and source_count > 1 and not (dwells_s or conditions.sources):
            cases[WORST_CASE] = identity_matrix
        assessed_cases = (_GIVEN_CASE,) if _GIVEN_CASE in cases else tuple(cases)
        if conditions.sources:
            assessed_cases = tuple(dict.fromkeys(source_names[source.port - 1] for source in conditions.sources))
        dwells_s *= source_count if len(dwells_s) == 1 else 1
        return Drive(conditions, cases, assessed_cases, frequencies_hz, dwells_s, summed_view_count)

    @property
    def is_summed(self) -> bool:
        """Whether several emissions add. Otherwise the source stays at its worst case and frequency."""
        return bool(self.dwells_s or self.conditions.sweep_duration_s or self.conditions.sources)

    @property
    def cycle_s(self) -> float:
        """The on-time after which a scan or sweep repeats, or 0 without one."""
        return max(sum(self.dwells_s) * self.summed_view_count, self.conditions.sweep_duration_s or 0)

    def build_scan(self, mean_to_peak_ratio: float = 1) -> BurstTrain | None:
        """Return bursts that bound the energy of the scan or sweep in every interval, or None without one.

        Let P be the highest exposure at any instant, and C the highest energy of one cycle. An interval of n cycles
        and a further r seconds holds at most n·C + min(C, r·P). So do bursts of the power P and the duration C / P.
        `mean_to_peak_ratio` is C / P as a fraction of the cycle.
        """
        ratio = min(mean_to_peak_ratio, 1) or 1
        return BurstTrain(ratio, ratio * self.cycle_s) if self.cycle_s else None

    def list_patterns(self, evaluated_hz: Floats) -> list[Pattern]:
        """Return the alternative patterns of one view. Without a sweep, a scan may use any of `evaluated_hz`."""
        case_names, is_sweep = list(self.cases), bool(self.conditions.sweep_duration_s)
        if sources := self.conditions.sources:
            total_mw = sum(source.incident_mw for source in sources)
            emissions = (
                Emission(case_names[item.port - 1], np.round([item.frequency_ghz * GHZ]), item.incident_mw / total_mw)
                for item in sources
            )
            return [Pattern("all sources", tuple(emissions))]
        if not self.dwells_s:
            return [
                Pattern(f"{case}, swept", (Emission(case, self.frequencies_hz, 1),)) for case in self.assessed_cases
            ]
        shares = np.divide(self.dwells_s, sum(self.dwells_s) * self.summed_view_count).tolist()
        return [
            Pattern(
                "the scan" + ", swept" * is_sweep,
                tuple(Emission(case, frequencies_hz, share) for case, share in zip(case_names, shares, strict=True)),
            )
            for frequencies_hz in ([self.frequencies_hz] if is_sweep else evaluated_hz[:, None])
        ]
