"""The temperature rise of one view, for the way in which its ports are driven."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from emsim.exposure.drive import Drive, Emission, Pattern
from emsim.exposure.mesh_metrics import ExposureMetrics
from emsim.exposure.standards.limits import Quantity
from emsim.exposure.summation import iterate_weights
from emsim.exposure.temperature import Excitation, TemperatureHistory, TemperatureRise
from emsim.exposure.tissue_fields import TissueFields
from emsim.simulation.heating_assessment import find_hottest_case
from emsim.thermal.heating import Dwell, TissueHeating


def solve_heating(
    drive: Drive, tissue_fields: TissueFields, metrics: ExposureMetrics
) -> tuple[TemperatureRise, TemperatureHistory | None]:
    """Return the steady rise at the mean power, and the rise over time if the power varies or has a duration.

    A view of a moving scan is heated as if the scan stayed there, which is an upper bound.
    """
    conditions = drive.conditions
    heating = TissueHeating(tissue_fields, conditions.heat_transfer_w_m2k)
    reference, mean_power_w = conditions.power_reference, conditions.duty_cycle * (conditions.power_w or 1)

    def list_excitations(emission: Emission) -> list[Excitation]:
        excitations = []
        for frequency_hz, weight in iterate_weights(emission, metrics.frequencies_hz, 0, np.inf):
            amplitudes = metrics.get_peaks(emission.case, reference, frequency_hz)[Quantity.SAR_1G].amplitudes
            excitations.append(Excitation(frequency_hz, amplitudes * (weight * mean_power_w) ** 0.5, emission.case))
        return excitations

    def add_peaks(pattern: Pattern, quantity: Quantity) -> float:
        return sum(
            weight * metrics.get_peaks(emission.case, reference, frequency_hz)[quantity].value
            for emission in pattern.emissions
            for frequency_hz, weight in iterate_weights(emission, metrics.frequencies_hz, 0, np.inf)
        )

    if drive.is_summed:
        patterns = replace(drive, summed_view_count=1).list_patterns(metrics.frequencies_hz)
        candidates = dict.fromkeys(
            max(patterns, key=lambda pattern: add_peaks(pattern, quantity))
            for quantity in (Quantity.SAR_1G, Quantity.SAR_10G)
        )
        rises = {
            pattern: heating.solve_steady(
                [item for emission in pattern.emissions for item in list_excitations(emission)]
            )
            for pattern in candidates
        }
        pattern, rise = max(rises.items(), key=lambda item: item[1].peak_c)
        port_excitations = [list_excitations(replace(emission, share=1)) for emission in pattern.emissions]
    else:
        cases = {case: drive.cases[case] for case in drive.assessed_cases}
        rise, port_excitations = find_hottest_case(heating, metrics, cases, reference, mean_power_w), []
    if not (dwells := _build_dwells(drive, rise.excitations, port_excitations)):
        return rise, None
    duration_s, period_s = conditions.heating_duration_s, sum(dwell.duration_s for dwell in dwells)
    return rise, heating.solve_transient(dwells, duration_s and duration_s / period_s)


def _build_dwells(
    drive: Drive, mean_excitations: Sequence[Excitation], port_excitations: Sequence[Sequence[Excitation]]
) -> list[Dwell]:
    """Return one period of the drive, or nothing if it is constant and has no duration.

    `mean_excitations` are at the mean power, and so are those of each port alone. Where bursts and a scan have
    different lengths, the shorter of the two is averaged. A sweep is always averaged.
    """
    conditions, duty_cycle = drive.conditions, drive.conditions.duty_cycle
    burst_s = conditions.build_burst_train(drive.build_scan()).burst_duration_s
    has_bursts = duty_cycle < 1 and bool(conditions.burst_duration_s or drive.cycle_s)

    def amplify(excitations: Sequence[Excitation]) -> list[Excitation]:
        return [
            Excitation(item.frequency_hz, np.divide(item.amplitudes, duty_cycle**0.5), item.name)
            for item in excitations
        ]

    if len(drive.dwells_s) > 1 and not (has_bursts and burst_s > drive.cycle_s * (1 + 1e-9)):
        port_dwells = zip(drive.dwells_s, port_excitations, strict=True)
        if has_bursts and np.isclose(burst_s, sum(drive.dwells_s), atol=0):
            return [
                *(Dwell(time_s, amplify(items)) for time_s, items in port_dwells),
                Dwell(burst_s / duty_cycle - burst_s),
            ]
        return [Dwell(time_s / duty_cycle, items) for time_s, items in port_dwells]
    if has_bursts:
        return [Dwell(burst_s, amplify(mean_excitations)), Dwell(burst_s / duty_cycle - burst_s)]
    return [Dwell(conditions.heating_duration_s, mean_excitations)] if conditions.heating_duration_s else []
