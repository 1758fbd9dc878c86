"""The rise over time under a periodic pattern of heat sources, from a reduced model that needs no time steps."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from emsim.core.constants import Floats, Integers, Mask
from emsim.thermal.network import HeatNetwork

_RATE_RATIO = 3  # of successive shifts of the basis
_MAX_RATE_HZ = 100  # heat diffuses about 30 µm in tissue in this time, so faster heating is adiabatic
_TOLERANCE = 2e-4  # of each shifted system, relative to its peak rise
_SAMPLE_COUNT = 32  # the least number of times in a history
_CYCLE_SAMPLE_COUNT = 16


@dataclass(frozen=True, eq=False)
class Schedule:
    """Phases that repeat from t = 0 until `duration_s`. A time is a cycle index and an offset in that cycle."""

    phase_durations_s: Floats
    duration_s: float

    @cached_property
    def _boundaries_s(self) -> Floats:
        return np.concatenate([[0], np.cumsum(self.phase_durations_s)])

    @property
    def period_s(self) -> float:
        return float(self._boundaries_s[-1])

    def select_times(self, is_heated: Mask) -> tuple[Floats, Floats]:
        """Return the cycle indices and offsets in s at which to evaluate the rise, in ascending order.

        The rise at any point grows from cycle to cycle, so its peak is in the last period. That period is sampled at
        the end of each phase, and within the phases if there are few.
        """
        last_cycle, last_offset_s = divmod(self.duration_s, self.period_s)
        phase_count = len(self.phase_durations_s)
        is_short = last_cycle * phase_count <= _SAMPLE_COUNT
        sampled_period_count = max(last_cycle, 1) if is_short else 1
        part_count = max(int(np.ceil(_SAMPLE_COUNT / (2 - is_short) / (phase_count * sampled_period_count))), 2)
        boundaries_s = self._boundaries_s.clip(0, self.duration_s)
        offsets_s = np.interp(
            np.arange(1, phase_count * part_count + 1) / part_count, np.arange(phase_count + 1), boundaries_s
        )
        first_cycle = 0 if is_short else last_cycle - 1
        times = [(0.0, 0.0), (last_cycle, last_offset_s)]
        for cycle in first_cycle + np.arange(last_cycle - first_cycle + 1):
            is_selected = (offsets_s < last_offset_s) | (cycle < last_cycle)
            is_selected &= is_short | (offsets_s >= last_offset_s) | (cycle == last_cycle)
            times += [(cycle, offset_s) for offset_s in offsets_s[is_selected]]
        if not is_short:
            cycles = np.floor(first_cycle * np.linspace(0, 1, _CYCLE_SAMPLE_COUNT, endpoint=False) ** 2)
            times += [(cycle, self._boundaries_s[1:][is_heated][-1]) for cycle in cycles]
        cycles, offsets_s = np.unique(times, axis=0).T
        return cycles, offsets_s

    def compute_responses(self, rates_hz: Floats, phases: Integers, cycles: Floats, offsets_s: Floats) -> Floats:
        """Return y (time, rate) in s, where dy/dt + λ y = 1 during `phases` and 0 otherwise, with y(0) = 0.

        With the period p, the earlier cycles add up to a geometric series:

            y(n p + t) = y(t) + y(p) exp(-λ t) (1 - exp(-λ n p)) / (1 - exp(-λ p))
        """
        ends_s = np.append(offsets_s, self.period_s)[:, None]
        first_cycle_responses_s = np.zeros((len(ends_s), len(rates_hz)))
        for start_s, stop_s in zip(self._boundaries_s[phases], self._boundaries_s[phases + 1], strict=True):
            heated_s, elapsed_s = ends_s.clip(start_s, stop_s) - start_s, (ends_s - stop_s).clip(0)
            first_cycle_responses_s -= np.expm1(-rates_hz * heated_s) / rates_hz * np.exp(-rates_hz * elapsed_s)
        series = np.expm1(-rates_hz * self.period_s * cycles[:, None]) / np.expm1(-rates_hz * self.period_s)
        return np.asarray(
            first_cycle_responses_s[:-1] + first_cycle_responses_s[-1] * np.exp(-rates_hz * ends_s[:-1]) * series
        )


def compute_modes(network: HeatNetwork, powers_w: Floats, schedule: Schedule) -> tuple[Floats, Floats]:
    """Return the decay rates λ in 1/s and the rates of rise u (mode, node) in K/s of the response to `powers_w`.

    The rise is Σ u y, with y from `Schedule.compute_responses`. The modes are those of the Galerkin projection on a
    rational Krylov space (Ruhe, 1984). The space contains
    (K + s C)⁻¹ P for shifts s that span the schedule's time scales, C⁻¹ P for the adiabatic limit, and the constant
    vector, which makes the projection conserve heat.
    """
    min_rate_hz = min(1 / schedule.duration_s, _MAX_RATE_HZ) / _RATE_RATIO
    min_time_s = min(float(schedule.phase_durations_s.min()), schedule.duration_s / 8)
    max_rate_hz = min(_RATE_RATIO / min_time_s, _MAX_RATE_HZ)
    shift_count = int(np.ceil(np.log(max_rate_hz / min_rate_hz) / np.log(_RATE_RATIO))) + 1
    basis = _Basis(network, shift_count + 2)
    basis.add_vector(np.ones_like(powers_w))
    basis.add_vector(powers_w / network.capacities_j_k)
    for rate_hz in np.geomspace(max_rate_hz, min_rate_hz, shift_count):
        # Only the part of the solution that the basis lacks is solved for.
        coefficients = np.linalg.solve(basis.matrix + rate_hz * np.eye(len(basis.matrix)), basis.vectors @ powers_w)
        rises_k = coefficients @ basis.vectors
        residuals_w = powers_w - network.compute_heat_flows(rises_k, rate_hz)
        basis.add_vector(network.solve_rises(residuals_w, _TOLERANCE, rate_hz, float(rises_k.max())))
    rates_hz, eigenvectors = np.linalg.eigh(basis.matrix)
    modes_k_s = (eigenvectors * (basis.vectors @ powers_w @ eigenvectors)).T @ basis.vectors
    return rates_hz.clip(1e-9 * min_rate_hz), modes_k_s  # insulated tissue has the rate 0


class _Basis:
    """Vectors V with V C Vᵀ = I, and the projected matrix V K Vᵀ."""

    def __init__(self, network: HeatNetwork, max_size: int) -> None:
        self._network, self._buffer = network, np.empty((max_size, len(network.sinks_w_k)))
        self.vectors, self.matrix = self._buffer[:0], np.zeros((0, 0))

    def add_vector(self, vector: Floats) -> None:
        capacities_j_k = self._network.capacities_j_k
        initial_squared_norm = vector @ (capacities_j_k * vector)
        for _ in range(2):  # the second pass of Gram-Schmidt removes the rounding error of the first
            vector = vector - self.vectors @ (capacities_j_k * vector) @ self.vectors
        if (squared_norm := vector @ (capacities_j_k * vector)) <= 1e-20 * initial_squared_norm:
            return
        self.vectors = self._buffer[: len(self.vectors) + 1]
        self.vectors[-1] = vector / np.sqrt(squared_norm)
        self.matrix = np.pad(self.matrix, (0, 1))
        self.matrix[-1] = self.matrix[:, -1] = self.vectors @ self._network.compute_heat_flows(self.vectors[-1])
