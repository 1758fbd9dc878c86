"""The choice of the frequencies and of the domain, from the antennas' positions and the data alone."""

import numpy as np

from emsim.core.constants import GHZ, Floats, Integers
from emsim.core.errors import InputError
from emsim.imaging.inversion.domain import Domain, build_cube
from emsim.imaging.inversion.extent import Extent, estimate_extent
from emsim.imaging.inversion.problem_3d import compute_max_cell_mm
from emsim.imaging.inversion.scans import Scan

_FREQUENCY_COUNT_2D, _FREQUENCY_COUNT_3D = 6, 4
_VOXELS_ACROSS_2D, _VOXELS_ACROSS_3D = (40, 80), (20, 40)
_MAX_WAVELENGTHS_ACROSS, _VOXELS_PER_WAVELENGTH = 8, 12  # in 2D, in the background


def locate_free_disc(scan: Scan) -> tuple[Floats, float]:
    """Return the centre in mm of the region that the antennas look at, and its distance from the nearest of them."""
    antennas_mm = scan.antennas_mm
    candidates_mm = np.array([np.zeros(antennas_mm.shape[1]), (antennas_mm.min(axis=0) + antennas_mm.max(axis=0)) / 2])
    clearances_mm = np.linalg.norm(candidates_mm[:, None] - antennas_mm, axis=-1).min(axis=1)
    is_origin_distant = np.linalg.norm(candidates_mm[1]) > np.ptp(antennas_mm, axis=0).max() / 2
    is_enclosed = np.ptp(antennas_mm, axis=0).min() > clearances_mm[1] > 0
    index = int(clearances_mm[1] > 1.2 * clearances_mm[0] or (is_origin_distant and is_enclosed))
    return candidates_mm[index], float(clearances_mm[index])


def estimate_scatterer_extent(scan: Scan) -> Extent:
    """Return the radius in mm of a disc about the centre of `locate_free_disc` that safely holds a 2D scatterer.

    The estimate follows the strongest currents, and misses the rim of a body whose index is below the background's.
    The margins cover that, and the resolution of a quarter of a wavelength.
    """
    center_mm, clearance_mm = locate_free_disc(scan)
    max_radius_mm, wavenumbers = 0.96 * clearance_mm, scan.wavenumbers
    indices = _select_spaced_frequencies(scan.frequencies_hz, 3)
    extent = estimate_extent(scan.s[indices, 0], wavenumbers[indices], scan.receivers_mm - center_mm, max_radius_mm)
    factor = 1.3 if abs(scan.background[0]) < 2 else 1.7
    margin_mm = min(np.pi / 2 / abs(wavenumbers[-1]), 0.6 * extent.radius)
    return extent._replace(radius=min(factor * extent.radius + margin_mm, max_radius_mm))


def _select_spaced_frequencies(frequencies_hz: Floats, count: int) -> Integers:
    """Return the indices of up to `count` frequencies, evenly spaced in √f: hops are short where they matter most."""
    if len(frequencies_hz) <= count:
        return np.arange(len(frequencies_hz))
    targets_hz = np.linspace(frequencies_hz[0] ** 0.5, frequencies_hz[-1] ** 0.5, count) ** 2
    return np.unique(np.abs(frequencies_hz - targets_hz[:, None]).argmin(axis=1))


def choose_frequencies(scan: Scan, width_mm: float) -> Integers:
    """Return the indices of a few frequencies, from a low one up to the highest that the grid resolves."""
    frequencies_hz, wavelength_counts = scan.frequencies_hz, np.abs(scan.wavenumbers) * width_mm / (2 * np.pi)
    if scan.antennas_mm.shape[1] == 2:
        stop = max(int(np.count_nonzero(wavelength_counts <= _MAX_WAVELENGTHS_ACROSS)), 1)
        return _select_spaced_frequencies(frequencies_hz[:stop], _FREQUENCY_COUNT_2D)
    # The highest frequency sets the cost of every solve. Below half of it, small antennas radiate little.
    max_hz = GHZ * compute_max_cell_mm(GHZ) * _VOXELS_ACROSS_3D[1] / width_mm
    stop = max(int(np.count_nonzero(frequencies_hz <= max_hz)), 1)
    start = int(np.count_nonzero(frequencies_hz < 0.499 * frequencies_hz[stop - 1]))
    # In a dispersive background, each frequency needs runs of its own.
    count = 2 if scan.has_dispersive_background else _FREQUENCY_COUNT_3D
    return start + _select_spaced_frequencies(frequencies_hz[start:stop], count)


def choose_voxel_size_mm(scan: Scan, width_mm: float) -> float:
    """Return a voxel size of two significant digits, for a domain of `width_mm` and all of the scan's frequencies."""
    if scan.antennas_mm.shape[1] == 2:
        wavelength_mm = 2 * np.pi / abs(scan.wavenumbers[-1])
        size_mm = width_mm / np.clip(width_mm / wavelength_mm * _VOXELS_PER_WAVELENGTH, *_VOXELS_ACROSS_2D)
    else:  # a whole number of cells
        cell_mm = compute_max_cell_mm(scan.frequencies_hz[-1])
        size_mm = min(cell_mm * np.ceil(width_mm / cell_mm / _VOXELS_ACROSS_3D[1]), width_mm / _VOXELS_ACROSS_3D[0])
    decimals = 1 - int(np.floor(np.log10(size_mm)))
    return round(float(np.floor(size_mm * 10.0**decimals) / 10.0**decimals), decimals)


def build_disc(scan: Scan, radius_mm: float, voxel_mm: float) -> Domain:
    """Return the 2D domain within `radius_mm` of the centre of `locate_free_disc`."""
    domain = build_cube(locate_free_disc(scan)[0], 2 * max(radius_mm, 3 * voxel_mm), voxel_mm)
    distances_mm = np.linalg.norm(domain.points_mm - domain.center_mm, axis=1)
    return domain.restrict_support(distances_mm <= max(radius_mm, 3 * voxel_mm))


def require_resolved_background(scan: Scan, voxel_mm: float, location: str) -> None:
    if (wavelength_mm := 2 * np.pi / abs(scan.wavenumbers[-1])) < 5 * voxel_mm:
        cause = f"the background's wavelength, {wavelength_mm:.3g} mm, is under 5 voxels of {voxel_mm:g} mm"
        raise InputError(location, cause, "Use lower frequencies, smaller voxels or a radar method.")
