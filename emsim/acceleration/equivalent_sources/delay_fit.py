"""Short impulse responses that have a given spectrum, for the synthesis of sources and for interpolation."""

from dataclasses import dataclass

import numpy as np

from emsim.core.constants import Complexes, Floats

_LENGTH_RATIO = 1.2
_MIN_TAP_COUNT, _MAX_TAP_COUNT = 6, 2000
_SOURCE_RIDGE, _INTERPOLATION_RIDGE = 3e-3, 1e-3
_MIN_FREQUENCY_COUNT = 12
_TAPS_PER_PERIOD = 3  # at the highest frequency
_WINDOW_FRACTION = 0.8  # of 1 / Δf
_LEAD_FRACTION = 0.12  # of the taps, which precede the first arrival because the band's edges smear it


@dataclass(frozen=True, eq=False)
class DelayFit:
    """The ridge regression of real taps h_m at `delays_s` τ_m, so that H(f) = Σ h_m exp(-j2πf τ_m)."""

    delays_s: Floats
    matrix: Floats
    """Converts the real parts of H, followed by its imaginary parts, to the taps."""
    residual: float

    def compute_taps(self, spectra: Complexes) -> Floats:
        """Return the taps (delay, channel) of `spectra` (frequency, channel)."""
        parts = np.concatenate([spectra.real, spectra.imag])
        return np.asarray(self.matrix.astype(parts.dtype) @ parts)

    def compute_phases(self, frequencies_hz: Floats) -> Complexes:
        """Return the matrix (frequency, delay) that converts taps to their spectrum."""
        return np.asarray(np.exp(-2j * np.pi * np.outer(frequencies_hz, self.delays_s)))


def fit_delays(
    frequencies_hz: Floats, spectra: Complexes, interval_s: float, first_arrival_s: float, tap_count: int, ridge: float
) -> DelayFit:
    """Return the fit with `tap_count` taps, `interval_s` apart, and its relative residual for `spectra`.

    Each channel of `spectra` (frequency, channel) has the same weight in the residual. `ridge`, relative to the largest
    singular value, bounds the response between and beyond the frequencies.
    """
    parts = np.concatenate([spectra.real, spectra.imag]).astype(float)
    parts /= np.linalg.norm(parts, axis=0).clip(1e-300)
    delays_s = first_arrival_s + interval_s * (np.arange(tap_count) - 1 - int(_LEAD_FRACTION * tap_count))
    radians = -2 * np.pi * np.outer(frequencies_hz, delays_s)
    design = np.concatenate([np.cos(radians), np.sin(radians)])
    left, singular_values, right = np.linalg.svd(design, full_matrices=False)
    matrix = (right.T * (singular_values / (singular_values**2 + (ridge * singular_values[0]) ** 2))) @ left.T
    residual = np.linalg.norm(design @ (matrix @ parts) - parts) / np.sqrt(parts.shape[1])
    return DelayFit(delays_s, matrix, float(residual))


def fit_shortest_delays(
    frequencies_hz: Floats, spectra: Complexes, interval_s: float, first_arrival_s: float, tolerance: float
) -> DelayFit:
    """Return the shortest fit whose residual is at most `tolerance`.

    Taps that span 1 / Δf, for the least spacing Δf of the frequencies, can match any spectra, so that is the limit.
    """
    max_tap_count, tap_count = 1 / (np.diff(frequencies_hz, prepend=0).min() * interval_s), _MIN_TAP_COUNT
    while True:
        fit = fit_delays(frequencies_hz, spectra, interval_s, first_arrival_s, tap_count, _SOURCE_RIDGE)
        if fit.residual <= tolerance or tap_count >= min(float(max_tap_count), _MAX_TAP_COUNT):
            return fit
        tap_count = int(_LENGTH_RATIO * tap_count) + 1


def choose_solved_frequencies(frequencies_hz: Floats, duration_s: float) -> Floats:
    """Return `frequencies_hz`, or else fewer equally spaced ones that determine a response of `duration_s`.

    Their count is rounded up to a power of √2, so that the samples of a dataset share their antennas' models.
    """
    min_count = _MIN_FREQUENCY_COUNT + np.ptp(frequencies_hz) * duration_s / (_WINDOW_FRACTION * (1 - _LEAD_FRACTION))
    count = round(2 ** (np.ceil(2 * np.log2(min_count)) / 2))
    return frequencies_hz if count >= len(frequencies_hz) else np.linspace(frequencies_hz[0], frequencies_hz[-1], count)


def interpolate_spectra(solved_hz: Floats, spectra: Complexes, frequencies_hz: Floats) -> tuple[Complexes, float]:
    """Return `spectra` (frequency, ...) of causal responses at `frequencies_hz`, and the estimated relative error.

    The taps span less than 1 / Δf, so the fit is overdetermined, and its residual shows what they omit.
    """
    if len(solved_hz) == len(frequencies_hz):
        return spectra, 0.0
    interval_s, channels = 1 / (_TAPS_PER_PERIOD * solved_hz[-1]), spectra.reshape(len(spectra), -1)
    tap_count = int(_WINDOW_FRACTION / ((solved_hz[1] - solved_hz[0]) * interval_s))
    fit = fit_delays(solved_hz, channels, interval_s, 0, tap_count, _INTERPOLATION_RIDGE)
    values = fit.compute_phases(frequencies_hz) @ fit.compute_taps(channels)
    return values.reshape(-1, *spectra.shape[1:]), fit.residual / (1 - _WINDOW_FRACTION) ** 0.5
