"""The features of the lymph-nodes study. Each input row is one signal."""

from typing import Any

import numpy as np
from scipy.signal import correlate, find_peaks, peak_widths, periodogram, welch

from emsim.core.constants import Array, Complexes, Floats
from emsim.core.errors import InputError, suggest_name
from emsim.learn.features import Extractor

SIGNAL_TYPES = ("absolute", "real", "imaginary", "time")
_MIN_POINT_COUNT = 4


class SignalType(Extractor):
    """Converts a complex sweep S(f) of N points to a real signal of N points.

    The kind "time" is Re Σ S(f) exp(j 2π f t) / N, for f in Hz and N times t from 0 to `duration_ns`.
    """

    def __init__(self, kind: str, frequency_hz: Floats, duration_ns: float = 5) -> None:
        self.kind, self.frequency_hz, self.duration_ns = kind, frequency_hz, duration_ns

    def transform(self, sweeps: Complexes) -> Floats:
        if self.kind not in SIGNAL_TYPES:
            raise InputError("kind", f"cannot be '{self.kind}'", suggest_name(self.kind, SIGNAL_TYPES))
        if self.kind == "time":
            times_s = np.linspace(0, self.duration_ns * 1e-9, len(self.frequency_hz))
            sweeps = sweeps @ np.exp(2j * np.pi * np.outer(self.frequency_hz, times_s)) / len(times_s)
        signals_by_kind = {"absolute": np.abs(sweeps), "imaginary": sweeps.imag}
        return np.asarray(signals_by_kind.get(self.kind, sweeps.real), float)


class WaveformFeatures(Extractor):
    """Computes 25 shape features of each signal. For whole scans, the signals are the magnitudes of the sweeps."""

    def transform(self, signals: Array) -> Floats:
        rows = np.moveaxis(np.abs(signals), 2, -1) if signals.ndim == 5 else signals
        if rows.shape[-1] < _MIN_POINT_COUNT:
            remedy = f"Use at least {_MIN_POINT_COUNT} frequencies, or other features."
            raise InputError("frequencies", "are too few for waveform features", remedy)
        return np.apply_along_axis(_compute_signal_features, -1, rows.astype(float)).reshape(len(signals), -1)


def _compute_peak_features(signal: Floats) -> list[float]:
    """Return the maximum and its index, and the count, mean height and mean width of the peaks."""
    peak_indices = find_peaks(signal, prominence=1e-9 * np.ptp(signal))[0]
    means = [signal[peak_indices].mean(), peak_widths(signal, peak_indices)[0].mean()] if peak_indices.size else [0, 0]
    return [float(signal.max()), float(signal.argmax()), peak_indices.size, *means]


def _compute_signal_features(signal: Floats) -> list[Any]:
    centred_signal = signal - signal.mean()
    energy = centred_signal @ centred_signal
    autocorrelation = correlate(centred_signal, centred_signal)[len(signal) - 1 :] / (energy or 1)
    power_spectrum = periodogram(signal)[1]
    return [
        *_compute_peak_features(signal),
        *_compute_peak_features(-signal),
        np.ptp(signal),
        signal.var(),
        np.sqrt(np.mean(signal**2)),
        signal.sum(),
        np.abs(signal).sum(),
        signal @ signal,
        np.abs(np.diff(signal)).sum(),
        np.count_nonzero(np.diff(np.signbit(centred_signal))),
        np.abs(autocorrelation).mean(),
        autocorrelation.std(),
        autocorrelation.min(),
        float(np.argmax(autocorrelation < 0.5)),
        welch(signal, nperseg=max(len(signal) // 4, 2))[1].mean(),
        power_spectrum.mean(),
        float(power_spectrum.argmax()),
    ]
