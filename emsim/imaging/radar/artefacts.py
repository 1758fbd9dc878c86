"""Artefact removals that need no second scan. Each estimates the skin's echo and the coupling from other channels."""

from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist

from emsim.core.constants import LIGHT_SPEED
from emsim.core.errors import InputError
from emsim.imaging.radar.echoes import Echoes, compute_phasors, compute_taper

_MAX_SVD_RANK = 8
_NEIGHBOUR_COUNT, _TAP_OFFSETS = 6, (-0.25, 0, 0.25)
"""The adaptive filter's inputs: channels, and delays in units of 1 / bandwidth."""
_RIDGE = 1e-3


def subtract_average(echoes: Echoes) -> Echoes:
    """Subtract the mean of the channels that have the same geometry."""
    if not echoes.channels.is_symmetric:
        cause = "'average' needs channels of equal geometry, and these antennas do not lie on rings about one axis"
        raise InputError("artefact_removal", cause, "Use svd, adaptive or a reference scan.")
    offsets = echoes.channels.group_offsets
    means = np.add.reduceat(echoes.spectra, offsets[:-1]) / np.diff(offsets)[:, None]
    return replace(echoes, spectra=echoes.spectra - np.repeat(means, np.diff(offsets), axis=0))


def subtract_rotated_channels(echoes: Echoes) -> Echoes:
    """Subtract the scan as a rotation by one antenna spacing would measure it."""
    if not (rotation := echoes.channels.find_rotated_channels()):
        cause = "'rotation' needs a rotated scan, or an array that a rotation maps onto itself"
        raise InputError("artefact_removal", cause, "Import scans named NAME_p000 and NAME_p036, or use svd.")
    angle_rad, indices = rotation
    return replace(echoes, spectra=echoes.spectra - echoes.spectra[indices], partner_angle_rad=-angle_rad)


def remove_singular_components(echoes: Echoes) -> Echoes:
    """Remove the leading singular components of each group's matrix, up to the largest drop between singular values."""
    _require_frequencies(echoes, "svd")
    parts = []
    for spectra in np.split(echoes.spectra, echoes.channels.group_offsets[1:-1]):
        left, values, right = np.linalg.svd(spectra, full_matrices=False)
        leading_values = np.maximum(values[: min(len(values) // 4, _MAX_SVD_RANK) + 1], 1e-300)
        rank = np.argmax(leading_values[:-1] / leading_values[1:]) + 1 if len(leading_values) > 1 else 1
        parts.append(left[:, rank:] * values[rank:] @ right[rank:])
    return replace(echoes, spectra=np.concatenate(parts))


def subtract_adaptive_prediction(echoes: Echoes) -> Echoes:
    """Subtract an FIR prediction from the group's nearest channels, fitted by least squares over the skin echo.

    The skin echo is the strongest pulse of the group. The fit covers one pulse length, 1 / bandwidth, on each side.
    """
    _require_frequencies(echoes, "adaptive")
    channels, frequency_hz = echoes.channels, echoes.frequency_hz
    pulse_length_m = LIGHT_SPEED / np.ptp(frequency_hz)
    paths_m = np.arange(-1, len(frequency_hz) - 2, 0.25)[:4096] * pulse_length_m
    transform = compute_taper(len(frequency_hz))[:, None] * compute_phasors(frequency_hz, paths_m)
    taps = compute_phasors(frequency_hz, pulse_length_m * np.array(_TAP_OFFSETS)).T
    midpoints_m, results = channels.array.positions_m[channels.pairs].mean(axis=1), echoes.spectra.copy()
    for group in np.split(np.arange(len(channels)), channels.group_offsets[1:-1]):
        spectra = echoes.spectra[group]
        peak_m = paths_m[np.sum(np.abs(spectra @ transform) ** 2, axis=0).argmax()]
        window = transform[:, np.abs(paths_m - peak_m) <= pulse_length_m]
        distances_m = cdist(midpoints_m[group], midpoints_m[group]) - np.eye(len(group))
        for index, neighbours in zip(group, np.argsort(distances_m)[:, 1 : _NEIGHBOUR_COUNT + 1], strict=True):
            inputs = (spectra[neighbours, None] * taps).reshape(-1, len(frequency_hz))
            results[index] -= np.linalg.lstsq((inputs @ window).T, results[index] @ window, _RIDGE)[0] @ inputs
    return replace(echoes, spectra=results)


def _require_frequencies(echoes: Echoes, name: str) -> None:
    if len(echoes.frequency_hz) < 4:
        cause = f"'{name}' needs at least 4 frequencies, and the scan has {len(echoes.frequency_hz)}"
        raise InputError("artefact_removal", cause, "Use average, or a reference scan.")


SINGLE_SCAN_REMOVALS = {
    "average": subtract_average,
    "rotation": subtract_rotated_channels,
    "svd": remove_singular_components,
    "adaptive": subtract_adaptive_prediction,
}
