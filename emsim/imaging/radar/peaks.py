"""The peak of an image, and the smoothing that moves it to the centre of the positions that fit the data."""

import numpy as np
from scipy import fft, ndimage

from emsim.core.constants import Floats
from emsim.imaging.radar.grids import Axes

_POSTERIOR_EXPONENT = 8
_MEAN_EXPONENT = 4
"""Both exponents were chosen on the development phantoms of benchmarks/radar.py."""


def smooth_by_uncertainty(images: Floats) -> Floats:
    """Combine the images (m, x, y, ...) of several hypotheses m, and blur them by the uncertainty of the peak.

        I = (G * mean_m I_m⁴)^(1/4)

    G is a Gaussian with the covariance of the peak's half-maximum region, weighted by mean_m I_m⁸. If an array resolves
    one direction poorly, the peak is a ridge, and errors in the model decide where along it the maximum lies. The
    maximum of I lies near the ridge's centroid, which has the least expected error. A sharp peak does not move.
    """
    if not (maximum := images.max()):
        return np.asarray(images[0])
    image = np.mean((images / maximum) ** _MEAN_EXPONENT, axis=0)
    regions = ndimage.label(image > image.max() / 2**_MEAN_EXPONENT, np.ones((3,) * image.ndim))[0]
    is_peak = regions == regions.flat[image.argmax()]
    weights = np.mean((images[:, is_peak] / maximum) ** _POSTERIOR_EXPONENT, axis=0)
    covariance = np.cov(np.nonzero(is_peak), aweights=weights, ddof=0)
    half_widths = np.minimum(np.ceil(5 * np.sqrt(covariance.diagonal())), np.array(image.shape) - 1).astype(int)
    offsets = np.moveaxis(np.indices(2 * half_widths + 1), 0, -1) - half_widths
    kernel = np.exp(-0.5 * np.sum(offsets @ np.linalg.inv(covariance + 0.01 * np.eye(image.ndim)) * offsets, axis=-1))
    shape = [fft.next_fast_len(size, True) for size in image.shape + half_widths]
    smoothed = fft.irfftn(fft.rfftn(image, shape) * fft.rfftn(kernel / kernel.sum(), shape), shape)
    smoothed = smoothed[tuple(slice(start, start + size) for start, size in zip(half_widths, image.shape, strict=True))]
    return np.asarray(maximum * np.where(image > 0, np.maximum(smoothed, 0), 0) ** (1 / _MEAN_EXPONENT))


def locate_peak(image: Floats, axes_m: Axes) -> Floats:
    """Return the position of the maximum in m, interpolated by a parabola along each axis. It is NaN for zeros."""
    if not image.any():
        return np.full(len(axes_m), np.nan)
    indices, position_m = np.unravel_index(image.argmax(), image.shape), []
    for axis, (index, coordinates_m) in enumerate(zip(indices, axes_m, strict=True)):
        offset = 0.0
        if 0 < index < len(coordinates_m) - 1:
            before, peak, after = np.moveaxis(image, axis, -1)[indices[:axis] + indices[axis + 1 :]][
                index - 1 : index + 2
            ]
            if min(before, after) > 0 and before + after < 2 * peak:
                offset = (before - after) / (2 * (before - 2 * peak + after))
        position_m.append(np.interp(index + offset, np.arange(len(coordinates_m)), coordinates_m))
    return np.array(position_m)
