"""The temperature rise that a solve's fields cause, for excitations that are simultaneous, alternative or in turn."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from emsim.core.constants import Complexes, Floats
from emsim.exposure.peaks import Absorption, compute_largest_eigenpair
from emsim.exposure.temperature import DEFAULT_HEAT_TRANSFER_W_M2K, TemperatureHistory, TemperatureRise
from emsim.exposure.temperature import Excitation as Excitation
from emsim.exposure.tissue import sum_cells_around_edges
from emsim.exposure.tissue_fields import TissueFields
from emsim.thermal.model import HeatModel

_SEARCH_TOLERANCE = 1e-3  # of a solve that only ranks excitations
_POINT_SOURCE_TOLERANCE = 1e-4  # lower, because the rise has a sharp peak at a point source
_MIN_GAIN = 1.005  # the search of the phases ends when a step raises the peak by a smaller factor
_MAX_STEP_COUNT = 8
_SETTLING_FACTOR = 7  # times the slowest time constant, after which a rise is within 0.1 % of its limit


class Dwell(NamedTuple):
    """A time in which `excitations` are on together, and add incoherently. Without any, it is a pause."""

    duration_s: float
    excitations: Sequence[Excitation] = ()


class TissueHeating:
    """The heat model on the mesh of `tissue_fields`."""

    def __init__(self, tissue_fields: TissueFields, heat_transfer_w_m2k: float = DEFAULT_HEAT_TRANSFER_W_M2K) -> None:
        self.tissue_fields, self.model = tissue_fields, HeatModel(tissue_fields.mesh, heat_transfer_w_m2k)

    def _iterate_absorptions(self, excitations: Sequence[Excitation]) -> Iterator[tuple[Excitation, Absorption]]:
        """Yield each distinct excitation with all sources' absorption, which is computed once for a frequency."""
        for frequency_hz in dict.fromkeys(excitation.frequency_hz for excitation in excitations):
            absorption = self.tissue_fields.compute_snapshot(frequency_hz).absorption
            for excitation in dict.fromkeys(excitations):
                if excitation.frequency_hz == frequency_hz:
                    yield excitation, absorption

    def _sum_powers(self, groups: Sequence[tuple[Excitation, ...]]) -> dict[tuple[Excitation, ...], Floats]:
        """Return the power in W in each cell for each distinct group of excitations that is not empty."""
        sums_w = {group: np.zeros(self.model.mesh.shape, np.float32) for group in groups if group}
        for excitation, absorption in self._iterate_absorptions([item for group in sums_w for item in group]):
            powers_w = _compute_powers(absorption, excitation)
            for group, group_powers_w in sums_w.items():
                if count := group.count(excitation):
                    group_powers_w += count * powers_w
        return dict(sums_w)

    def solve_steady(self, excitations: Sequence[Excitation]) -> TemperatureRise:
        """Return the steady rise for the incoherent sum of `excitations`, such as the time average of a scan."""
        group = tuple(excitations)
        return replace(self.model.solve_steady(self._sum_powers([group])[group]), excitations=group)

    def solve_transient(self, dwells: Sequence[Dwell], cycle_count: float | None = None) -> TemperatureHistory:
        """Return the rise over time while `dwells` repeat `cycle_count` times, or else until the rise is periodic."""
        groups, period_s = [tuple(dwell.excitations) for dwell in dwells], sum(dwell.duration_s for dwell in dwells)
        powers_w = self._sum_powers(groups)
        if cycle_count is None:
            cycle_count = np.ceil(_SETTLING_FACTOR * self.model.estimate_time_constant_s() / period_s) + 1
        phases = [(dwell.duration_s, powers_w.get(group)) for dwell, group in zip(dwells, groups, strict=True)]
        return self.model.solve_transient(phases, cycle_count * period_s)

    def find_hottest(
        self, excitations: Sequence[Excitation], get_mixing_matrix: Callable[[float], Complexes] | None = None
    ) -> TemperatureRise:
        """Return the highest steady rise of the alternative `excitations`.

        `get_mixing_matrix` returns amplitudes (source, column) for a frequency in Hz. With it, the search continues
        from each of `excitations` over all unit-norm combinations of the columns.
        """
        if len(set(excitations)) == 1 and not get_mixing_matrix:
            return self.solve_steady(excitations[:1])
        max_peak_c, hottest_case = -np.inf, None
        for excitation, absorption in self._iterate_absorptions(excitations):
            rises_c = self._estimate_rises(absorption, excitation)
            if get_mixing_matrix:
                mixing_matrix = get_mixing_matrix(excitation.frequency_hz)
                excitation, rises_c = self._search_phases(absorption, mixing_matrix, excitation, rises_c)
            if rises_c.max() > max_peak_c:
                max_peak_c, hottest_case = float(rises_c.max()), (excitation, _compute_powers(absorption, excitation))
        assert hottest_case
        return replace(self.model.solve_steady(hottest_case[1]), excitations=hottest_case[:1])

    def _estimate_rises(self, absorption: Absorption, excitation: Excitation) -> Floats:
        node_powers_w = self.model.distribute_powers(_compute_powers(absorption, excitation))
        return self.model.solve_nodes(node_powers_w, _SEARCH_TOLERANCE)

    def _search_phases(
        self, absorption: Absorption, mixing_matrix: Complexes, excitation: Excitation, rises_c: Floats
    ) -> tuple[Excitation, Floats]:
        """Return the excitation and rises at the local maximum of the peak that an ascent from `excitation` reaches.

        The rise at one node is Σ g P over the cells, where by reciprocity g is the cell's rise for 1 W at that node.
        That sum is a Hermitian form in the amplitudes, whose largest eigenvector heats the node most. The peak then
        moves, and the step is repeated from its new node.
        """
        for _ in range(_MAX_STEP_COUNT):
            node, previous_peak_c = rises_c.argmax(), rises_c.max()
            responses_k_w = self.model.solve_nodes(1.0 * (np.arange(len(rises_c)) == node), _POINT_SOURCE_TOLERANCE)
            weights = absorption.weights * self.model.average_over_cells(responses_k_w)
            form = Absorption(absorption.fields, weights, sum_cells_around_edges(weights)).compute_total_form()
            eigenvector = compute_largest_eigenpair(mixing_matrix.conj().T @ form @ mixing_matrix)[1]
            new_excitation = Excitation(excitation.frequency_hz, mixing_matrix @ eigenvector, excitation.name)
            if (new_rises_c := self._estimate_rises(absorption, new_excitation)).max() > previous_peak_c:
                excitation, rises_c = new_excitation, new_rises_c
            if rises_c.argmax() == node or rises_c.max() < _MIN_GAIN * previous_peak_c:
                break
        return excitation, rises_c


def _compute_powers(absorption: Absorption, excitation: Excitation) -> Floats:
    return absorption.combine_fields(np.array(excitation.amplitudes)[:, None]).powers_w
