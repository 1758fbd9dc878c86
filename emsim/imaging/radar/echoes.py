"""Echoes as functions of the optical path, and their sums at image points.

A channel's spectrum d(f) is transformed once to b(L) = Σ_f t(f) d(f) exp(j 2π f L / c), for the optical path L in m and
the weights t. The cost of an image is then one interpolation for each point and channel, for any frequency count.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from emsim.core.compilation import compile_inline, compile_kernel
from emsim.core.constants import LIGHT_SPEED, Complexes, Floats, Integers
from emsim.core.machine import require_memory
from emsim.imaging.radar.channels import Channels
from emsim.imaging.radar.media import Medium

_SAMPLES_PER_PERIOD = 20
"""Of the highest frequency. Linear interpolation then attenuates it by at most 1 - cos(π / 20), or 1.2 %."""
_BLOCK_RAY_COUNT = 2**19
_MAX_PARTNER_CORRELATION = 0.9
"""It bounds the gain of the matched filter on the axis, where rotation subtraction cancels an echo."""


@dataclass(frozen=True, eq=False)
class Echoes:
    """The spectra of a scan after artefact removal."""

    channels: Channels
    frequency_hz: Floats
    spectra: Complexes
    """(channel, frequency)."""
    partner_angle_rad: float | None = None
    """After rotation subtraction, the rotation of the body from this scan to the subtracted one."""

    def select_channels(self, indices: Integers) -> Self:
        return replace(self, channels=self.channels.select_channels(indices), spectra=self.spectra[indices])


class Rays(NamedTuple):
    """The result of `Medium.trace_rays` for a block of points, in the scan and in its rotated partner."""

    paths_m: Floats
    fields: Floats
    partner_paths_m: Floats
    partner_fields: Floats


def compute_taper(frequency_count: int) -> Floats:
    """Return half a period of a sine. It lowers the side lobes of a pulse from -13 dB to -23 dB."""
    return np.sin(np.pi * np.arange(1, frequency_count + 1) / (frequency_count + 1))


def compute_phasors(frequency_hz: Floats, paths_m: Floats) -> Complexes:
    """Return exp(j 2π f L / c) as (frequency, path)."""
    phases_rad = (2 * np.pi * (np.outer(frequency_hz, paths_m) / LIGHT_SPEED % 1)).astype(np.float32)
    return np.asarray(np.cos(phases_rad) + np.complex64(1j) * np.sin(phases_rad))


class EchoTable:
    """b(L) of each channel, for the paths from 0 to `max_path_m`."""

    def __init__(self, echoes: Echoes, weights: Floats, max_path_m: float) -> None:
        self.echoes, self._step_m = echoes, LIGHT_SPEED / echoes.frequency_hz.max() / _SAMPLES_PER_PERIOD
        sample_count = int(max_path_m / self._step_m) + 2
        byte_count = sample_count * (8 * len(echoes.spectra) + 32 * len(weights))
        require_memory(byte_count, "the radar image", "its table of echoes", "Use a smaller image or permittivity.")
        self._phasors = compute_phasors(echoes.frequency_hz, np.arange(sample_count) * self._step_m)
        weights = weights / weights.sum()
        self.energy = float(np.sum(np.abs(echoes.spectra.astype(complex)) ** 2 @ weights))
        self._signals = self.transform_spectra(echoes.spectra * weights)
        self._signs = echoes.channels.array.compute_polarisation_signs(echoes.channels.pairs)
        self._correlations = (_MAX_PARTNER_CORRELATION * weights @ self._phasors.real).astype(np.float32)

    def transform_spectra(self, spectra: Complexes) -> Complexes:
        return spectra.astype(np.complex64) @ self._phasors

    def iterate_rays(self, medium: Medium, points_m: Floats, has_partner: bool) -> Iterator[Rays]:
        """Yield the rays of consecutive blocks of `points_m`. The partner's are empty unless `has_partner`."""
        array, angle_rad = self.echoes.channels.array, self.echoes.partner_angle_rad
        for block_m in np.array_split(points_m, len(points_m) * len(array.positions_m) // _BLOCK_RAY_COUNT + 1):
            paths_m, fields = medium.trace_rays(array, block_m)
            if has_partner and angle_rad is not None:
                rotated_medium = replace(medium, body_centre_m=array.rotate_points(medium.body_centre_m, angle_rad))
                yield Rays(paths_m, fields, *rotated_medium.trace_rays(array, array.rotate_points(block_m, angle_rad)))
            else:
                yield Rays(paths_m, fields, paths_m[:0], fields[:0])

    def _get_scales(self, antenna_path_m: float) -> tuple[np.float32, np.float32]:
        return np.float32(1 / self._step_m), np.float32(antenna_path_m / self._step_m)

    def sum_echoes(
        self, rays: Rays, antenna_path_m: float, signals: Complexes | None = None
    ) -> tuple[Complexes, Complexes]:
        """Return Σ b and Σ b² over the channels at each point. A partner's b at the rotated point is subtracted."""
        signals = self._signals if signals is None else signals
        pairs, scales = self.echoes.channels.pairs, self._get_scales(antenna_path_m)
        return _sum_echoes(signals, pairs, rays.paths_m, rays.partner_paths_m, *scales)

    def synthesise_spectra(self, rays: Rays, antenna_path_m: float, reflectivities: Complexes) -> Complexes:
        """Return the spectra of point scatterers. It is the adjoint of Σ b after `transform_spectra`."""
        signals, pairs = np.zeros_like(self._signals), self.echoes.channels.pairs
        scales, reflectivities = self._get_scales(antenna_path_m), reflectivities.astype(np.complex64)
        _spread_echoes(signals, pairs, rays.paths_m, rays.partner_paths_m, *scales, reflectivities)
        return np.asarray((signals.conj() @ self._phasors.T).conj())

    def fit_scatterer(self, rays: Rays, antenna_path_m: float) -> Floats:
        """Return the fraction of `energy` that a scatterer explains, as (model, point).

        The first model has a free complex amplitude for each group of channels, and the second has one for all.
        """
        channels, scales = self.echoes.channels, self._get_scales(antenna_path_m)
        energies = _fit_scatterer(
            self._signals, self._correlations, channels.pairs, self._signs, channels.group_offsets, *rays, *scales
        )
        return np.asarray(np.minimum(energies / (self.energy or 1), 1))


@compile_inline
def _locate_sample(position: np.float32, sample_count: int) -> tuple[int, np.float32]:
    index = min(max(int(position), 0), sample_count - 2)
    return index, position - np.float32(index)


@compile_inline
def _interpolate_echo(signals: Complexes, channel: int, position: np.float32) -> np.complex64:
    index, fraction = _locate_sample(position, signals.shape[1])
    first, second = signals[channel, index], signals[channel, index + 1]
    return np.complex64(
        complex(first.real + fraction * (second.real - first.real), first.imag + fraction * (second.imag - first.imag))
    )


@compile_inline
def _multiply_fields(fields: Floats, point: int, first_antenna: int, second_antenna: int) -> np.float64:
    product = np.float64(fields[point, first_antenna, 0]) * fields[point, second_antenna, 0]
    for component in range(1, fields.shape[2]):
        product += np.float64(fields[point, first_antenna, component]) * fields[point, second_antenna, component]
    return np.float64(product)


@compile_kernel(fastmath=True)
def _sum_echoes(
    signals: Complexes, pairs: Integers, paths_m: Floats, partner_paths_m: Floats, scale: np.float32, shift: np.float32
) -> tuple[Complexes, Complexes]:
    sums, square_sums = np.zeros(len(paths_m), np.complex128), np.zeros(len(paths_m), np.complex128)
    for p in range(len(paths_m)):
        total, square_total = 0j, 0j
        for k in range(len(pairs)):
            a, b = pairs[k, 0], pairs[k, 1]
            echo = np.complex128(_interpolate_echo(signals, k, (paths_m[p, a] + paths_m[p, b]) * scale + shift))
            if len(partner_paths_m):
                echo -= _interpolate_echo(signals, k, (partner_paths_m[p, a] + partner_paths_m[p, b]) * scale + shift)
            total += echo
            square_total += echo * echo
        sums[p], square_sums[p] = total, square_total
    return sums, square_sums


@compile_kernel(fastmath=True)
def _spread_echoes(
    signals: Complexes,
    pairs: Integers,
    paths_m: Floats,
    partner_paths_m: Floats,
    scale: np.float32,
    shift: np.float32,
    reflectivities: Complexes,
) -> None:
    for sign, scan_paths_m in ((1, paths_m), (-1, partner_paths_m)):
        for p in range(len(scan_paths_m)):
            for k in range(len(pairs)):
                position = (scan_paths_m[p, pairs[k, 0]] + scan_paths_m[p, pairs[k, 1]]) * scale + shift
                index, fraction = _locate_sample(position, signals.shape[1])
                signals[k, index] += sign * (1 - fraction) * reflectivities[p]
                signals[k, index + 1] += sign * fraction * reflectivities[p]


@compile_kernel(fastmath=True)
def _fit_scatterer(
    signals: Complexes,
    correlations: Floats,
    pairs: Integers,
    signs: Floats,
    group_offsets: Integers,
    paths_m: Floats,
    fields: Floats,
    partner_paths_m: Floats,
    partner_fields: Floats,
    scale: np.float32,
    shift: np.float32,
) -> Floats:
    """Return Σ_g |⟨m_g, d_g⟩|² / ⟨m_g, m_g⟩ over the groups g, and the same with all channels as one group.

    The model is m = w exp(-jkL) - w' exp(-jkL'). w is the product of a channel's two fields, and the primed terms are
    the partner's. `correlations` holds the weighted mean of cos(k ΔL) over the frequencies.
    """
    energies = np.zeros((2, len(paths_m)))
    for p in range(len(paths_m)):
        total_real, total_imaginary, total_norm = 0.0, 0.0, 0.0
        for group in range(len(group_offsets) - 1):
            real, imaginary, norm = 0.0, 0.0, 1e-300
            for k in range(group_offsets[group], group_offsets[group + 1]):
                a, b = pairs[k, 0], pairs[k, 1]
                position = (paths_m[p, a] + paths_m[p, b]) * scale + shift
                weight = signs[k] * _multiply_fields(fields, p, a, b)
                echo = _interpolate_echo(signals, k, position)
                real, imaginary, norm = real + weight * echo.real, imaginary + weight * echo.imag, norm + weight**2
                if len(partner_paths_m):
                    partner_position = (partner_paths_m[p, a] + partner_paths_m[p, b]) * scale + shift
                    partner_weight = signs[k] * _multiply_fields(partner_fields, p, a, b)
                    echo = _interpolate_echo(signals, k, partner_position)
                    real, imaginary = real - partner_weight * echo.real, imaginary - partner_weight * echo.imag
                    lag = min(int(abs(position - partner_position) + 0.5), len(correlations) - 1)
                    norm += partner_weight * (partner_weight - 2 * weight * correlations[lag])
            energies[0, p] += (real**2 + imaginary**2) / norm
            total_real, total_imaginary, total_norm = total_real + real, total_imaginary + imaginary, total_norm + norm
        energies[1, p] = (total_real**2 + total_imaginary**2) / total_norm
    return energies
