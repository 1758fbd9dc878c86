"""Amplitudes in decibels."""

import numpy as np

from emsim.core.constants import Array, Floats


def to_decibels(amplitudes: Array) -> Floats:
    """Return 20 log10 |amplitudes|, with a lower limit of -240 dB."""
    return np.asarray(20 * np.log10(np.maximum(np.abs(amplitudes), 1e-12), dtype=float))
