"""Solves a 2D layout at each of its frequencies."""

import logging

import numpy as np
from scipy.special import hankel2

from emsim.core.batching import Batcher
from emsim.core.constants import LIGHT_SPEED, MM, Complexes, Floats, Integers
from emsim.core.errors import InputError
from emsim.mom.pixels import PixelLattice, build_pixel_lattice, compute_min_wavelength_mm
from emsim.mom.scattering import solve_scattering
from emsim.mom.settings import SETTINGS
from emsim.mom.sweep import sweep_frequencies
from emsim.mom.system import Scatterer
from emsim.mom.two_grid import choose_coarsening_factor
from emsim.scene.layout import Layout
from emsim.scene.network_quality import compute_reciprocity_error
from emsim.scene.parts import Probes
from emsim.scene.solution import ProgressCallback, Solution, ignore_progress, scale_progress

_logger = logging.getLogger(__name__)

_SWEEP_TOLERANCE_FACTOR = 30  # times the solver's tolerance, because interpolation amplifies the errors of the solves


def solve_layout(
    layout: Layout,
    report_progress: ProgressCallback = ignore_progress,
    shortcuts: bool = True,
    batcher: Batcher | None = None,
) -> Solution:
    """Return Ez between the probes, with the calibration references.

    `shortcuts` allows frequency interpolation and the two-grid iteration.
    """
    assert layout.probes
    probes, receiver_indices, transmitter_indices = merge_probes(layout.probes)
    matrix_shape = len(receiver_indices), len(transmitter_indices)
    direct_field = compute_direct_field(layout) if layout.is_total_field else None
    tolerance = SETTINGS[layout.accuracy].tolerance
    frequencies_hz, wavenumbers, solve_statistics = layout.frequencies_hz, _compute_wavenumbers(layout), []

    def compute_scattered_field(
        pixels: PixelLattice | None, report_progress: ProgressCallback
    ) -> tuple[Complexes, float]:
        if not pixels:
            return np.zeros((len(frequencies_hz), *matrix_shape), complex), 0.0

        def solve_frequency(frequency_index: int) -> Complexes:
            frequency_hz = frequencies_hz[frequency_index]
            contrast = compute_pixel_contrast(layout.compute_permittivities(frequency_hz), pixels, frequency_hz)
            if not contrast.any():
                return np.zeros(matrix_shape, complex)
            scatterer = Scatterer(contrast, pixels.x_mm, pixels.y_mm, wavenumbers[frequency_index], probes)
            coarsening_factor = 1
            if shortcuts and layout.device == "cpu":
                pixels_per_wavelength = compute_min_wavelength_mm(layout, frequency_hz) / pixels.size_mm
                coarsening_factor = choose_coarsening_factor(contrast.shape, pixels_per_wavelength)
            coupling = solve_scattering(
                scatterer, receiver_indices, transmitter_indices, tolerance, layout.device, batcher, coarsening_factor
            )
            solve_statistics.append((coupling.error, coupling.iteration_count))
            return coupling.matrix

        # The phase along the path from each probe to the scatterer's bounds is known, and is not interpolated.
        standoffs_mm = np.linalg.norm(probes - np.clip(probes, *layout.compute_content_bounds()[:, :2]), axis=1)
        paths_mm = standoffs_mm[receiver_indices, None] + standoffs_mm[transmitter_indices]
        sweep_tolerance = _SWEEP_TOLERANCE_FACTOR * tolerance * shortcuts
        return sweep_frequencies(
            solve_frequency, frequencies_hz, wavenumbers, paths_mm, sweep_tolerance, report_progress
        )

    pixels = build_pixel_lattice(layout) if layout.bodies or layout.zones else None
    reference_layouts = {"twin": layout.remove_inclusions(), "empty": layout.remove_tissue()}
    progress_fraction = 1 / (1 + len(layout.calibration))
    s, interpolation_error = compute_scattered_field(pixels, scale_progress(report_progress, 0, progress_fraction))
    solve_count, references = len(solve_statistics), {}
    for reference_index, name in enumerate(layout.calibration, start=1):
        reference_layout = reference_layouts[name]
        if len(reference_layout.bodies) == len(layout.bodies):
            references[name] = s
        else:
            references[name] = compute_scattered_field(
                build_pixel_lattice(layout, reference_layout) if reference_layout.bodies else None,
                scale_progress(report_progress, reference_index * progress_fraction, progress_fraction),
            )[0]
    report_progress(1.0)
    if direct_field is not None:
        s, references = s + direct_field, {name: reference + direct_field for name, reference in references.items()}
    error = max((error for error, _ in solve_statistics), default=0.0)
    iteration_count = sum(iteration_count for _, iteration_count in solve_statistics)
    _logger.debug(
        "Solved %d of %d frequencies: %d iterations, relative error %.2g",
        solve_count,
        len(frequencies_hz),
        iteration_count,
        error,
    )

    row_by_probe = {probe: index for index, probe in enumerate(receiver_indices)}
    shared_columns = [index for index, probe in enumerate(transmitter_indices) if probe in row_by_probe]
    shared_rows = [row_by_probe[transmitter_indices[index]] for index in shared_columns]
    reciprocal_block = s[:, shared_rows][:, :, shared_columns]
    return Solution(
        s=s,
        quantity=f"{'total' if layout.is_total_field else 'scattered'} Ez",
        quality={
            "converged": bool(error <= tolerance),
            "convergence": error,
            "reciprocity": compute_reciprocity_error(s, reciprocal_block),
            "material_fit_error": 0.0,
            "pixel_m": pixels.size_mm * MM if pixels else np.nan,
            "iterations": iteration_count,
            "solved_frequencies": solve_count,
            "interpolation_error": interpolation_error,
        },
        geometry={
            "transmitter_position_m": layout.probes.get_transmitter_positions_mm() * MM,
            "receiver_position_m": layout.probes.get_receiver_positions_mm() * MM,
        },
        references=references,
    )


def merge_probes(probes: Probes) -> tuple[Floats, Integers, Integers]:
    """Return the distinct positions in mm, and the indices into them of the receivers and of the transmitters."""
    receivers_mm, transmitters_mm = probes.get_receiver_positions_mm(), probes.get_transmitter_positions_mm()
    positions_mm, indices = np.unique(np.concatenate([receivers_mm, transmitters_mm]), axis=0, return_inverse=True)
    return positions_mm, indices.ravel()[: len(receivers_mm)], indices.ravel()[len(receivers_mm) :]


def _compute_wavenumbers(layout: Layout) -> Complexes:
    """Return the background's wavenumber in rad/mm at each frequency."""
    refractive_indices = np.sqrt(layout.materials[layout.background].compute_permittivity(layout.frequencies_hz))
    return np.asarray(2 * np.pi * layout.frequencies_hz / LIGHT_SPEED * MM * refractive_indices.astype(complex))


def compute_direct_field(layout: Layout) -> Complexes:
    """Return the incident Ez as (frequency, receiver, transmitter)."""
    assert layout.probes
    offsets_mm = layout.probes.get_receiver_positions_mm()[:, None] - layout.probes.get_transmitter_positions_mm()
    if (distances_mm := np.linalg.norm(offsets_mm, axis=2)).min() < 1e-6:
        cause = "a receiver lies on a transmitter, where the total field is infinite"
        raise InputError("probes", cause, 'Move the receivers, or use field = "scattered".')
    return np.asarray(hankel2(0, _compute_wavenumbers(layout)[:, None, None] * distances_mm))


def compute_pixel_contrast(permittivities: Complexes, pixels: PixelLattice, frequency_hz: float) -> Complexes:
    """Return χ = k0²·(ε - ε_background) on each pixel, in 1/mm², for the free-space wavenumber k0 in rad/mm.

    `permittivities` has the complex relative permittivity ε of each material index, where index 0 is the background.
    """
    excess_permittivities = permittivities - permittivities[0]
    excess_permittivities[np.abs(excess_permittivities) < 1e-9] = 0
    return pixels.project_values(excess_permittivities * (2 * np.pi * frequency_hz / LIGHT_SPEED * MM) ** 2)
