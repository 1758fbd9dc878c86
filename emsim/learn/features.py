"""Features of whole scans. The input `s` is complex, with the axes (sample, view, frequency, receiver, transmitter).

Model files store the constructor parameters by name.
"""

from typing import Any, Self

import numpy as np
from scipy.fft import fft
from scipy.stats import entropy
from sklearn.base import BaseEstimator, TransformerMixin

from emsim.core.constants import Array, Complexes, Floats
from emsim.core.decibels import to_decibels
from emsim.core.errors import InputError


class Extractor(TransformerMixin, BaseEstimator):
    """A stateless transformer. A sample's features depend only on that sample, so they can be computed in blocks."""

    def fit(self, s: Array, y: Array | None = None) -> Self:
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags


def split_into_sub_bands(frequency_count: int, band_count: int) -> list[slice]:
    if frequency_count < band_count:
        cause = f"are too few, at {frequency_count}, for {band_count} sub-bands"
        raise InputError("frequencies", cause, f"Use at least {band_count} frequencies, or other features.")
    return [
        slice(frequency_count * index // band_count, frequency_count * (index + 1) // band_count)
        for index in range(band_count)
    ]


class Spectra(Extractor):
    """All real and imaginary parts of a sample, flattened to one row."""

    def transform(self, s: Complexes) -> Array:
        return np.stack([s.real, s.imag], axis=1).reshape(len(s), -1)


class Matrices(Extractor):
    """(sample, channel, receiver, transmitter), with a real and an imaginary channel for each view and frequency."""

    def transform(self, s: Complexes) -> Array:
        return np.stack([s.real, s.imag], axis=3).reshape(len(s), -1, *s.shape[3:])


class Streams(Extractor):
    """(sample, 3, point): the frequency index scaled to [0, 1], the magnitude, and the unwrapped phase in radians."""

    def transform(self, s: Complexes) -> Array:
        sweep_fraction = np.broadcast_to(np.linspace(0, 1, s.shape[2])[:, None, None], s.shape)
        return np.stack([sweep_fraction, np.abs(s), np.unwrap(np.angle(s), axis=2)], axis=1).reshape(len(s), 3, -1)


class BandFeatures(Extractor):
    """(sample, sub-band, feature): each port's resonance index and depth in dB, and each pair's mean |S| in dB."""

    def __init__(self, bands: int = 6) -> None:
        self.bands = bands

    def transform(self, s: Complexes) -> Array:
        if s.shape[3] != s.shape[4]:
            cause = f"has {s.shape[3]} receivers and {s.shape[4]} transmitters, so it has no reflection coefficients"
            raise InputError("s", cause, "Choose another model.")
        band_features = []
        for band in split_into_sub_bands(s.shape[2], self.bands):
            reflections_db = to_decibels(np.diagonal(s[:, :, band], axis1=3, axis2=4))
            means_db = to_decibels(np.abs(s[:, :, band]).mean(axis=2, dtype=float))[:, :, *np.tril_indices(s.shape[3])]
            columns = [locate_resonance(np.moveaxis(reflections_db, 2, -1)), reflections_db.min(axis=2), means_db]
            band_features.append(np.concatenate(columns, axis=2).reshape(len(s), -1))
        return np.stack(band_features, axis=1)


def locate_resonance(curves: Floats) -> Floats:
    """Return the fractional index of each curve's minimum along the last axis.

    A tumour shifts a resonance by far less than one frequency step. For the smallest sample y[n], the parabola through
    it and its neighbours has its vertex at n + (y[n-1] - y[n+1]) / (2 (y[n-1] - 2 y[n] + y[n+1])).
    """
    min_index, last_index = curves.argmin(axis=-1, keepdims=True), curves.shape[-1] - 1
    y_previous, y_min, y_next = (
        np.take_along_axis(curves, np.clip(min_index + step, 0, last_index), -1) for step in (-1, 0, 1)
    )
    denominator = 2 * (y_previous - 2 * y_min + y_next)
    has_vertex = (denominator > 0) & (min_index > 0) & (min_index < last_index)
    offset = np.divide(y_previous - y_next, denominator, out=np.zeros_like(denominator), where=has_vertex)
    return np.asarray((min_index + offset)[..., 0])


class FourierFeatures(Extractor):
    """The features of the breast-density study: for each transmitter, a DFT over frequency and one over receivers.

    Each component gives the mean and standard deviation of its magnitude and phase along the untransformed axis.
    """

    def __init__(self, components: int = 40, parts: tuple[str, ...] = ("magnitude", "phase")) -> None:
        self.components, self.parts = components, parts

    def transform(self, s: Complexes) -> Array:
        if s.shape[2] < 2:
            remedy = "Use at least 2 frequencies, or other features."
            raise InputError("frequencies", "are too few for Fourier features", remedy)
        s = s - s.mean(axis=2, keepdims=True)
        # After the mean is subtracted, spectral component 0 is only rounding error.
        spectral_dft = fft(s, axis=2)[:, :, 1 : self.components + 1]
        angular_dft = fft(s, axis=3)[:, :, :, : self.components]
        function_by_part: dict[str, Any] = {"magnitude": np.abs, "phase": np.angle}
        statistics: tuple[Any, ...] = (np.mean, np.std)
        columns = [
            statistic(function_by_part[part](dft), axis=reduced_axis).reshape(len(s), -1)
            for dft, reduced_axis in ((spectral_dft, 3), (angular_dft, 2))
            for part in self.parts
            for statistic in statistics
        ]
        return np.concatenate(columns, axis=1)


class Statistics(Extractor):
    """The mean, standard deviation, minimum, maximum, median, range and Shannon entropy of each transmitter's |S|."""

    def transform(self, s: Complexes) -> Array:
        magnitudes = np.abs(s).reshape(len(s), -1, s.shape[-1]) + 1e-30
        statistics: tuple[Any, ...] = (np.mean, np.std, np.min, np.max, np.median, np.ptp, entropy)
        return np.concatenate([statistic(magnitudes, axis=1) for statistic in statistics], axis=1)
