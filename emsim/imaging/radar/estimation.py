"""Estimates of the medium from a scan: its permittivity, the body's outline and the delay within the antennas."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import least_squares

from emsim.core.constants import LIGHT_SPEED, MM, Complexes, Floats
from emsim.imaging.radar.beamformers import build_table, compute_log_likelihood, condition_spectra
from emsim.imaging.radar.channels import Channels
from emsim.imaging.radar.echoes import Echoes, compute_phasors, compute_taper
from emsim.imaging.radar.media import Medium

TYPICAL_INDEX = 3.0
"""The refractive index of a mostly fatty breast."""
_TISSUE_INDICES = np.geomspace(1.5, 7, 18)
"""From dry fat to gland, in steps of 9 %."""
_MEDIUM_INDICES = np.geomspace(1, 9, 26)
"""From air to water."""
_ECHO_DELAYS = (0, 0.2, 0.4)
"""In pulse lengths. A body in air reverberates, which delays an echo and would be taken for a slower medium."""
_SEARCH_FACTORS = (0.96, 1, 1.04)
_TRANSMISSION_FACTORS = (0.8, 0.86, 0.92, 0.98, 1.04)
"""A transmission's delay includes the antennas', and a tumour reflects from its near side. Both make the index of the
direct paths greater than the index that focuses the echoes."""
_MIN_LIKELIHOOD_RATIO = 1.5
"""The factor by which another index must fit the echoes better than that of the direct paths, to replace it."""
_MAX_ANTENNA_PATH_M = 0.45
_MAX_ANTENNA_PATH_COUNT = 12
_MAX_SEARCH_CHANNEL_COUNT = 192
_MAX_DEFAULT_RADIUS_M = 0.06
_MAX_REFLECTION_ANGLE_RAD = np.radians(50)


@dataclass(frozen=True, eq=False)
class MediumEvidence:
    """What is known of the medium. The spectra are (channel, frequency), and None stands for unknown."""

    background_permittivity: complex | None
    is_homogeneous: bool
    body_permittivity: float | None
    body_radius_m: float | None
    has_antenna_delay: bool
    total_spectra: Complexes
    """The scan as it was measured."""
    empty_spectra: Complexes | None
    """The scan without a body."""
    body_spectra: Complexes | None
    """The body's echoes, without the coupling between the antennas."""


def estimate_media(evidence: MediumEvidence, echoes: Echoes, points_m: Floats) -> list[Medium]:
    """Return similar media that are all plausible. `points_m` is a coarse grid on which the focus is compared."""
    if evidence.background_permittivity is None:
        return _estimate_homogeneous_media(evidence, echoes, points_m)
    channels, frequency_hz = echoes.channels, echoes.frequency_hz
    index = np.sqrt(complex(evidence.background_permittivity))
    medium = Medium(index.real, -2 * np.pi * frequency_hz.mean() / LIGHT_SPEED * index.imag)
    antenna_path_m = _estimate_antenna_path(evidence, echoes, index.real) if evidence.has_antenna_delay else 0.0
    antenna_paths_m = _list_antenna_paths(frequency_hz) if antenna_path_m is None else [antenna_path_m]
    candidates, has_liquid = [medium], index.real > _TISSUE_INDICES[0]
    if not evidence.is_homogeneous:
        if antenna_path_m is not None and _get_unambiguous_path_m(frequency_hz) and not has_liquid:
            antenna_paths_m = [antenna_path_m + delay * _get_pulse_length_m(frequency_hz) for delay in _ECHO_DELAYS]
        outline = None
        if evidence.body_spectra is not None and antenna_path_m is not None:
            outline = _fit_outline(Echoes(channels, frequency_hz, evidence.body_spectra), index.real, antenna_path_m)
        default_radius_m = min(0.8 * float(channels.array.radii_m.min()), _MAX_DEFAULT_RADIUS_M)
        centre_m, radius_m = outline or (channels.array.centre_m, default_radius_m)
        medium = replace(medium, body_centre_m=centre_m, body_radius_m=evidence.body_radius_m or radius_m)
        indices = [evidence.body_permittivity**0.5] if evidence.body_permittivity else [index.real, *_TISSUE_INDICES]
        candidates = [replace(medium, body_index=body_index) for body_index in indices]
    if len(candidates) == len(antenna_paths_m) == 1:
        return [replace(candidates[0], antenna_path_m=antenna_paths_m[0])]
    likelihoods = _score_media(echoes, candidates, antenna_paths_m, points_m)
    # A coupling liquid is chosen to resemble the breast.
    likelihoods *= _compute_priors(candidates, index.real if has_liquid else TYPICAL_INDEX)[:, None]
    medium_index, path_index = np.unravel_index(likelihoods.argmax(), likelihoods.shape)
    medium = replace(candidates[medium_index], antenna_path_m=antenna_paths_m[path_index])
    factors = _SEARCH_FACTORS if len(candidates) > 1 else (1,)
    return [replace(medium, body_index=factor * medium.body_index) for factor in factors]


def _estimate_homogeneous_media(evidence: MediumEvidence, echoes: Echoes, points_m: Floats) -> list[Medium]:
    candidates = [Medium(index) for index in _MEDIUM_INDICES]
    likelihoods = _score_media(echoes, candidates, [0.0], points_m)[:, 0] * _compute_priors(candidates, TYPICAL_INDEX)
    if index := _estimate_transmission_index(replace(echoes, spectra=evidence.total_spectra)):
        is_near = np.abs(np.log(_MEDIUM_INDICES / index / np.mean(_TRANSMISSION_FACTORS))) < 0.13
        if _MIN_LIKELIHOOD_RATIO * likelihoods.max(where=is_near, initial=0) >= likelihoods.max():
            return [Medium(factor * index) for factor in _TRANSMISSION_FACTORS]
    return [Medium(factor * _MEDIUM_INDICES[likelihoods.argmax()]) for factor in _SEARCH_FACTORS]


def _compute_priors(media: Sequence[Medium], expected_index: float) -> Floats:
    """Return factors that prefer `expected_index` by 5 % to one that is 40 % greater, to decide between equal fits."""
    return np.asarray(np.exp(-0.5 * np.log([medium.tissue_index / expected_index for medium in media]) ** 2))


def _score_media(echoes: Echoes, media: Sequence[Medium], antenna_paths_m: Sequence[float], points_m: Floats) -> Floats:
    """Return the matched filter's greatest log-likelihood over `points_m`, as (medium, antenna path)."""
    groups = np.unique(echoes.channels.groups, return_inverse=True)[1]
    stride = max(1, min(len(groups) // _MAX_SEARCH_CHANNEL_COUNT, int(groups.max()) // 4))
    echoes = condition_spectra(echoes.select_channels(np.flatnonzero(groups % stride == 0)))
    longest_media = [replace(medium, antenna_path_m=max(antenna_paths_m)) for medium in media]
    table = build_table(echoes, longest_media, points_m, is_tapered=True)
    fractions = [
        np.max([[table.fit_scatterer(rays, path_m)[0].max() for path_m in antenna_paths_m] for rays in blocks], axis=0)
        for blocks in (table.iterate_rays(medium, points_m, True) for medium in media)
    ]
    return compute_log_likelihood(np.array(fractions))


def _get_pulse_length_m(frequency_hz: Floats) -> float:
    """Return c / bandwidth, which is the resolution in optical path."""
    return LIGHT_SPEED / max(float(np.ptp(frequency_hz)), 1.0)


def _list_antenna_paths(frequency_hz: Floats) -> list[float]:
    count = min(int(4 * _MAX_ANTENNA_PATH_M / _get_pulse_length_m(frequency_hz)) + 1, _MAX_ANTENNA_PATH_COUNT)
    return np.linspace(0, _MAX_ANTENNA_PATH_M, count).tolist()


def _compute_envelopes(echoes: Echoes, max_path_m: float) -> tuple[Floats, Floats]:
    """Return optical paths from 0, and each channel's |b(L)|² scaled to a maximum of 1, as (channel, path)."""
    frequency_hz = echoes.frequency_hz
    paths_m = np.linspace(0, max_path_m, int(max_path_m / _get_pulse_length_m(frequency_hz) * 32) + 64)
    spectra = (echoes.spectra * compute_taper(len(frequency_hz))).astype(np.complex64)
    envelopes = np.abs(spectra @ compute_phasors(frequency_hz, paths_m)).astype(float) ** 2
    return paths_m, envelopes / np.maximum(envelopes.max(axis=1, keepdims=True), 1e-300)


def _get_unambiguous_path_m(frequency_hz: Floats) -> float:
    """Return c / Δf, the period of b(L) for the frequency step Δf."""
    return LIGHT_SPEED / float(np.median(np.diff(frequency_hz))) if len(frequency_hz) > 2 else 0.0


def _correlate_transmissions(echoes: Echoes, paths_m: Floats) -> Floats:
    """Return Σ_k d_k² |b_k(L_k)|² / ‖b_k‖² for each row of `paths_m` (candidate, channel).

    The weight is the squared separation d, because a long path is least affected by the skin and by surface waves.
    """
    grid_m, envelopes = _compute_envelopes(echoes, float(paths_m.max()))
    weights = echoes.channels.separations_m**2 / np.maximum(envelopes.sum(axis=1), 1)
    return np.sum([w * np.interp(p, grid_m, e) for w, p, e in zip(weights, paths_m.T, envelopes, strict=True)], axis=0)


def _has_transmissions(channels: Channels) -> bool:
    return bool(channels.bistatic_angles_rad.max() > np.radians(100))


def _estimate_transmission_index(scan: Echoes) -> float | None:
    """Return the refractive index n for which the pulses that cross the body arrive at the path n d."""
    max_separation_m = scan.channels.separations_m.max()
    if not _has_transmissions(scan.channels) or _get_pulse_length_m(scan.frequency_hz) > 2 * max_separation_m:
        return None
    max_index = min(_MEDIUM_INDICES[-1], _get_unambiguous_path_m(scan.frequency_hz) / max_separation_m)
    if max_index < TYPICAL_INDEX:
        return None
    indices = np.geomspace(1, max_index, 256)
    return float(indices[_correlate_transmissions(scan, np.outer(indices, scan.channels.separations_m)).argmax()])


def _estimate_antenna_path(evidence: MediumEvidence, echoes: Echoes, index: float) -> float | None:
    """Return the optical path that the empty scanner's transmissions have in addition to that between the antennas."""
    frequency_hz, channels = echoes.frequency_hz, echoes.channels
    if _get_unambiguous_path_m(frequency_hz) < _MAX_ANTENNA_PATH_M:
        return 0.0
    if evidence.empty_spectra is None or not _has_transmissions(channels):
        return None
    extra_paths_m = np.linspace(0, min(2 * _MAX_ANTENNA_PATH_M, _get_unambiguous_path_m(frequency_hz)), 256)
    paths_m = extra_paths_m[:, None] + index * channels.separations_m
    return float(
        extra_paths_m[_correlate_transmissions(replace(echoes, spectra=evidence.empty_spectra), paths_m).argmax()]
    )


def _fit_outline(body: Echoes, index: float, antenna_path_m: float) -> tuple[Floats, float] | None:
    """Return the centre and radius of the sphere from which the first echoes come, or None if they are not resolved.

    The reflection point of a nearly monostatic channel lies on the bisector of its two antennas' directions.
    """
    array = body.channels.array
    body = body.select_channels(np.flatnonzero(body.channels.bistatic_angles_rad <= _MAX_REFLECTION_ANGLE_RAD))
    max_path_m = 2 * index * float(array.radii_m.max()) + antenna_path_m
    is_resolved = 2 * _get_pulse_length_m(body.frequency_hz) < max_path_m < _get_unambiguous_path_m(body.frequency_hz)
    if len(body.channels) < 4 or not is_resolved or not body.spectra.any() or array.fitted_centre_m is None:
        return None
    paths_m, envelopes = _compute_envelopes(body, max_path_m)
    is_first_peak = (envelopes > 0.25) & (np.diff(envelopes, append=0) < 0)
    lengths_m = (paths_m[is_first_peak.argmax(axis=1)] - antenna_path_m) / index
    antennas_m = array.positions_m[body.channels.pairs.T] - array.centre_m

    def compute_residuals_mm(parameters_mm: Floats) -> Floats:
        parameters_m = parameters_mm * MM
        offsets_m = antennas_m - parameters_m[:3]
        bisectors = np.sum(offsets_m / np.linalg.norm(offsets_m, axis=2, keepdims=True), axis=0)
        reflections_m = parameters_m[3] * bisectors / np.linalg.norm(bisectors, axis=1, keepdims=True)
        residuals_m = np.linalg.norm(offsets_m - reflections_m, axis=2).sum(axis=0) - lengths_m
        return np.append(residuals_m / MM, 0.3 * parameters_mm[:3])  # a ring does not determine the centre's height

    start_mm = np.array([0, 0, 0, np.median(compute_residuals_mm(np.zeros(4))[:-3]) / 2])
    parameters_m = least_squares(compute_residuals_mm, start_mm, loss="soft_l1", f_scale=5, max_nfev=30).x * MM
    centre_m = array.centre_m + parameters_m[:3]
    radius_m = min(parameters_m[3], 0.99 * np.linalg.norm(array.positions_m - centre_m, axis=1).min())
    return (centre_m, float(radius_m)) if radius_m > 0 else None
