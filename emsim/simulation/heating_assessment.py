"""The choice of the cases and frequencies at which an exposure assessment solves the steady temperature rise."""

from functools import partial

import numpy as np

from emsim.core.constants import Complexes
from emsim.exposure.mesh_metrics import ExposureMetrics
from emsim.exposure.standards.limits import Quantity
from emsim.exposure.standards.verdict import PowerReference
from emsim.exposure.temperature import Excitation, TemperatureRise
from emsim.fdtd.monitors.field_results import MIN_RESOLVED_POWER
from emsim.thermal.heating import TissueHeating

# A rise averages SAR over about √(k/B), which is 6-14 mm. The sides of the two cubes, 10 and 22 mm, bracket that.
_QUANTITIES = Quantity.SAR_1G, Quantity.SAR_10G, Quantity.ABSORBED_1CM2
_MIN_FRACTION = 0.5  # a case is solved if one of its quantities reaches this fraction of the maximum over the cases


def find_hottest_case(
    heating: TissueHeating,
    metrics: ExposureMetrics,
    cases: dict[str, Complexes],
    reference: PowerReference,
    power_w: float,
) -> TemperatureRise:
    """Return the highest steady rise of `cases` at the time-averaged `power_w`, which is for `reference`.

    A case is a matrix (source, column) of amplitudes. It is solved at the frequencies where its SAR and its absorbed
    power density peak. If it has several columns, their hottest combination is used. Such a case must contain the
    other cases, which are then not solved.
    """
    combined_cases = {case: matrix for case, matrix in cases.items() if matrix.shape[1] > 1}
    excitations = []
    for quantity in _QUANTITIES:
        case_metrics = [
            metrics.find_max_metric(case, quantity, reference, 0, np.inf) for case in combined_cases or cases
        ]
        max_value = max((metric.value for metric in case_metrics if metric), default=0)
        excitations += [
            Excitation(metric.frequency_hz, np.multiply(metric.amplitudes, power_w**0.5), metric.case)
            for metric in case_metrics
            if metric and metric.value >= _MIN_FRACTION * max_value
        ]

    def scale_mixing_matrix(matrix: Complexes, frequency_hz: float) -> Complexes:
        if reference == "accepted":
            acceptance = heating.tissue_fields.compute_acceptance(frequency_hz)
            fractions, eigenvectors = np.linalg.eigh(matrix.conj().T @ acceptance @ matrix)
            matrix = matrix @ eigenvectors / np.sqrt(fractions.clip(MIN_RESOLVED_POWER))
        return np.asarray(matrix * power_w**0.5)

    rises = [
        heating.find_hottest([item for item in excitations if item.name == case], partial(scale_mixing_matrix, matrix))
        for case, matrix in combined_cases.items()
        if any(item.name == case for item in excitations)
    ]
    return max(rises, key=lambda rise: rise.peak_c) if rises else heating.find_hottest(excitations)
