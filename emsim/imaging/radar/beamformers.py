"""The radar methods. Each returns an intensity for each point, given the echoes and the plausible media."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse.linalg import LinearOperator, lsqr

from emsim.core.constants import Complexes, Floats
from emsim.imaging.radar.echoes import Echoes, EchoTable, compute_taper
from emsim.imaging.radar.media import Medium

_LEAST_SQUARES_ITERATION_COUNT = 8
_MAX_EXPLAINED_FRACTION = 0.999
_OUTLIER_RATIO = 2
_WHITENING_FLOOR = 0.25
_DEPTH_EXPONENT = 0.75
"""It and the two constants above were chosen on the development data of benchmarks/radar.py."""


def build_table(echoes: Echoes, media: Sequence[Medium], points_m: Floats, is_tapered: bool) -> EchoTable:
    array = echoes.channels.array
    max_distance_m = array.radii_m.max() + np.linalg.norm(points_m - array.centre_m, axis=1).max()
    frequency_count = len(echoes.frequency_hz)
    weights = compute_taper(frequency_count) if is_tapered else np.ones(frequency_count)
    return EchoTable(echoes, weights, max(medium.compute_max_path_m(max_distance_m) for medium in media))


def sum_channels(echoes: Echoes, medium: Medium, points_m: Floats) -> tuple[Complexes, Complexes]:
    """Return Σ_k b_k and Σ_k b_k², where b_k is the mean over f of d_k(f) exp(j 2π f τ_k)."""
    table = build_table(echoes, [medium], points_m, is_tapered=False)
    blocks = [table.sum_echoes(rays, medium.antenna_path_m) for rays in table.iterate_rays(medium, points_m, False)]
    sums, square_sums = map(np.concatenate, zip(*blocks, strict=True))
    return sums, square_sums


def compute_das(echoes: Echoes, medium: Medium, points_m: Floats) -> Floats:
    """Delay-and-sum: I = |Σ_k b_k|² / K², over the K channels."""
    return np.abs(sum_channels(echoes, medium, points_m)[0] / len(echoes.channels)) ** 2


def compute_dmas(echoes: Echoes, medium: Medium, points_m: Floats) -> Floats:
    """Delay-multiply-and-sum: I = |Σ_{k<l} b_k b_l|², for spectra that are scaled to a root mean square of 1.

    The sum equals ((Σ b)² - Σ b²) / 2, and is divided by its number of terms. Without the scaling, the fourth power of
    a weak echo would underflow single precision.
    """
    scale = np.sqrt(np.mean(np.abs(echoes.spectra) ** 2)) or 1
    sums, square_sums = sum_channels(replace(echoes, spectra=echoes.spectra / scale), medium, points_m)
    return np.abs((sums**2 - square_sums) / max(len(echoes.channels) * (len(echoes.channels) - 1), 1)) ** 2


def compute_least_squares(echoes: Echoes, medium: Medium, points_m: Floats) -> Floats:
    """Return |x|², for the complex reflectivities x that minimise Σ_k Σ_f |d_k(f) - Σ_r x(r) exp(-j 2π f τ_k(r))|².

    LSQR's first iterate is delay-and-sum, and each further one removes more of its side lobes. The iteration count
    regularises the solution. After rotation subtraction, the model includes the negative echo of the rotated scan.
    """
    table = build_table(echoes, [medium], points_m, is_tapered=False)
    blocks = list(table.iterate_rays(medium, points_m, True))
    block_offsets = np.cumsum([len(rays.paths_m) for rays in blocks])[:-1]

    def synthesise_spectra(reflectivities: Complexes) -> Complexes:
        parts = zip(blocks, np.split(reflectivities.ravel(), block_offsets), strict=True)
        return np.sum([table.synthesise_spectra(rays, medium.antenna_path_m, part) for rays, part in parts], 0).ravel()

    def back_project(spectra: Complexes) -> Complexes:
        signals = table.transform_spectra(spectra.reshape(echoes.spectra.shape))
        return np.concatenate([table.sum_echoes(rays, medium.antenna_path_m, signals)[0] for rays in blocks])

    operator = LinearOperator((echoes.spectra.size, len(points_m)), synthesise_spectra, back_project, dtype=complex)
    return np.asarray(np.abs(lsqr(operator, echoes.spectra.ravel(), iter_lim=_LEAST_SQUARES_ITERATION_COUNT)[0]) ** 2)


def condition_spectra(echoes: Echoes) -> Echoes:
    """Flatten the spectrum that all channels share, and then limit the outliers in each channel.

    `_WHITENING_FLOOR` limits the gain at weak frequencies, which may hold only noise.
    """
    powers = np.mean(np.abs(echoes.spectra) ** 2, axis=0)
    if not powers.any():
        return echoes
    spectra = echoes.spectra / np.sqrt(powers / powers.mean() + _WHITENING_FLOOR)
    powers = np.abs(spectra) ** 2
    limits = _OUTLIER_RATIO**2 * np.median(powers, axis=1, keepdims=True) + 1e-12 * powers.max()
    return replace(echoes, spectra=spectra / np.sqrt(1 + powers / limits))


def compute_log_likelihood(explained_fractions: Floats) -> Floats:
    """Return -ln(1 - c), which is proportional to the log-likelihood ratio of a fit in noise of unknown power."""
    return np.asarray(-np.log1p(-_MAX_EXPLAINED_FRACTION * explained_fractions))


def compute_matched_filter(echoes: Echoes, media: Sequence[Medium], points_m: Floats, depths: Floats) -> Floats:
    """Return -E ln(1 - c) D^(γ (1 - max c)) for each scatterer model and medium, as (hypothesis, point).

    c is the fraction of the energy E that one scatterer explains. The two models are scaled to the same maximum.
    `depths` holds D, which falls from 1 to 0 towards the antennas and the chest wall. There a few channels dominate the
    model, so that it fits any clutter in them. The exponent removes this prior as the fit becomes exact.
    """
    table = build_table(condition_spectra(echoes), media, points_m, is_tapered=True)

    def fit_scatterer(medium: Medium) -> Floats:
        blocks = table.iterate_rays(medium, points_m, True)
        return np.hstack([table.fit_scatterer(rays, medium.antenna_path_m) for rays in blocks])

    fractions = np.stack([fit_scatterer(medium) for medium in media], axis=1)
    images = compute_log_likelihood(fractions) * depths ** (_DEPTH_EXPONENT * (1 - fractions.max()))
    maxima = np.maximum(images.max(axis=(1, 2), keepdims=True), 1e-300)
    return np.asarray(table.energy / len(echoes.channels) * maxima[0] * (images / maxima)).reshape(-1, len(points_m))


SINGLE_MEDIUM_METHODS: dict[str, Callable[[Echoes, Medium, Floats], Floats]] = {
    "das": compute_das,
    "dmas": compute_dmas,
    "least-squares": compute_least_squares,
}
