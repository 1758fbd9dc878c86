"""The choice of frequencies at which a band's exposure is evaluated."""

from itertools import pairwise

import numpy as np

from emsim.core.constants import Floats

_MAX_EXCESS_FRACTION = 0.03  # of the largest power in any row


def find_quadrature_nodes(frequencies_hz: Floats, powers: Floats, known_hz: Floats) -> list[float]:
    """Return the frequencies to add to `known_hz`, so that linear interpolation gives each row's mean power."""
    threshold = _MAX_EXCESS_FRACTION * float(
        np.trapezoid(powers, frequencies_hz, axis=0).max() / np.ptp(frequencies_hz)
    )
    return find_resonances(frequencies_hz, np.hstack([powers, -powers]), known_hz, threshold)


def find_resonances(frequencies_hz: Floats, powers: Floats, known_hz: Floats, threshold: float = 0) -> list[float]:
    """Return the frequencies to add to `known_hz`, so that no row of `powers` (frequency, row) peaks between them.

    Each interval is split recursively where a row most exceeds its linear interpolation between the interval's ends,
    until that excess is at most `threshold`, or by default _MAX_EXCESS_FRACTION of the largest power.
    """
    known_indices = np.interp(known_hz, frequencies_hz, np.arange(len(frequencies_hz))).round().astype(int)
    indices = np.union1d(known_indices, [0, len(frequencies_hz) - 1])
    intervals, threshold = list(pairwise(indices)), threshold or _MAX_EXCESS_FRACTION * float(powers.max())
    added_hz = []
    while intervals:
        first_index, last_index = intervals.pop()
        excess = (
            powers[first_index : last_index + 1]
            - np.linspace(powers[first_index], powers[last_index], last_index + 1 - first_index)
        ).max(axis=1)
        if excess.max() > threshold:
            peak_index = first_index + excess.argmax()
            added_hz.append(float(frequencies_hz[peak_index]))
            intervals += [(first_index, peak_index), (peak_index, last_index)]
    return added_hz


def predict_peak(frequencies_hz: Floats, values: Floats) -> tuple[float, float]:
    """Return the frequency of the highest interpolated peak, and its ratio to the largest of `values`.

    `frequencies_hz` are ascending. A single resonance has the value v(f) = A / (1 + 4Q²·(f/f_r - 1)²), with the height
    A, quality factor Q and frequency f_r in Hz, so y = max(values) / v is exactly a parabola in f. That parabola is
    fitted to the points (f0, y0), (f1, y1) and (f2, y2) around each local maximum, and its vertex gives the peak.
    """
    best_peak = float(frequencies_hz[values.argmax()]), 1.0
    if len(values) < 3 or not values.min() > 0:
        return best_peak
    padded_values = np.pad(values, 1)
    for index in np.flatnonzero((values >= padded_values[:-2]) & (values >= padded_values[2:])).tolist():
        first_index = min(max(index - 1, 0), len(values) - 3)
        (f0, f1, f2) = frequencies_hz[first_index : first_index + 3]
        (y0, y1, y2) = values.max() / values[first_index : first_index + 3]
        slope = (y1 - y0) / (f1 - f0)
        curvature = ((y2 - y1) / (f2 - f1) - slope) / (f2 - f0)
        if curvature > 0 and f0 < (vertex_hz := (f0 + f1 - slope / curvature) / 2) < f2:
            minimum = y0 + (vertex_hz - f0) * (slope + curvature * (vertex_hz - f1))
            best_peak = max(best_peak, (float(vertex_hz), 1 / max(float(minimum), 1e-3)), key=lambda peak: peak[1])
    return best_peak
