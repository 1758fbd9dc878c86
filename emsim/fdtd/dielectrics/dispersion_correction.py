"""Correction of the mean numerical dispersion over the band.

The Yee scheme's dispersion relation is Σ (2/Δ_a)² sin²(k n_a Δ_a / 2) = ε (2/cΔt)² sin²(ωΔt / 2), for a wave with the
unit direction n, the wavenumber k (rad/mm) and the angular frequency ω (rad/s), on cells of widths Δ_a (mm) with the
time step Δt (s). To second order, the effective permittivity is too high by the fraction

    (k² Σ n_a⁴ Δ_a² - (ωΔt)²) / 12

so the wave is always too slow. Removing the mean of this error over directions and the band leaves under half of the
largest phase error. Like the error, the correction is proportional to Δ².
"""

import numpy as np

from emsim.core.constants import MM, Floats
from emsim.fdtd.grid import Grid
from emsim.fdtd.propagation import list_source_boxes
from emsim.fdtd.settings import ACCURACY_SETTINGS
from emsim.geometry.base import compute_midpoints, merge_bounds
from emsim.materials.debye_fit import DebyeFit, build_debye_basis
from emsim.materials.model import Material
from emsim.scene.layout import Layout

_DIRECTION_MEAN = 0.6  # the mean of Σ n_a⁴, which ranges from 1/3 on a diagonal to 1 along an axis
_FREQUENCY_COUNT = 9
_MIN_RIDGE = 3e-3  # so that the terms tend to those of the fit as the mesh is refined


def _compute_correction_frequency_hz(frequencies_hz: Floats) -> float:
    """Return the frequency of zero mean error. It is near the top of the band, since the phase error grows as f³."""
    return float(np.sqrt(frequencies_hz[[0, -1]] ** 2 @ [0.15, 0.85]))


def compute_permittivity_scales(layout: Layout, grid: Grid) -> Floats:
    """Return the factor 1 - 0.6 Re(k²) Δ² / 12 on each material's permittivity, with Δ from where it may lie."""
    # Materials are keyed by their permittivity, so that equal materials get the same factor under any name.
    permittivity_keys = {
        name: material.compute_permittivity(layout.frequencies_hz[[0, -1]]).tobytes()
        for name, material in layout.materials.items()
    }
    bounds_by_key: dict[bytes, list[Floats]] = {permittivity_keys[layout.background]: [layout.compute_content_bounds()]}
    material_regions = [
        (body.geometry.get_bounds(), body.mixture_table.materials)
        for body in layout.background_bodies
        if not body.is_metal
    ]
    for bounds, names in material_regions + [(zone.bounds_mm, zone.materials) for zone in layout.zones]:
        for name in names:
            bounds_by_key.setdefault(permittivity_keys[name], []).append(bounds)
    default_regions = [zone.bounds_mm for zone in layout.zones] or [layout.compute_content_bounds()]
    scales, source_bounds = [], merge_bounds(list_source_boxes(layout))
    for name, material in layout.materials.items():
        bounds = merge_bounds(bounds_by_key.get(permittivity_keys[name], default_regions))
        bounds, max_width_mm = _find_strong_field_cells(layout, material, bounds, source_bounds)
        mean_squared_cell_mm2 = _compute_mean_squared_width(grid, bounds, max_width_mm)
        wavenumber = material.compute_wavenumber(_compute_correction_frequency_hz(layout.frequencies_hz)) * MM
        scales.append(1 - _DIRECTION_MEAN * max((wavenumber**2).real, 0) * mean_squared_cell_mm2 / 12)
    return np.array(scales)


def correct_debye_terms(fit: DebyeFit, permittivity_scales: Floats, frequencies_hz: Floats) -> Floats:
    """Return each material's Debye terms with its scale s from `compute_permittivity_scales`: (material, term).

    The mesh's error is proportional to the complex k², so s suits only the correction frequency f_c. It would detune
    the bottom of the band, where a body of low loss resonates. A material with poles can follow the whole target

        ε(f) · (1 - (1 - s) · k²(f) / Re k²(f_c))

    Its terms take the factors s · (1 + δ) that minimise |A δ - r|² + λ² |δ|², where |A δ - r| is the rms relative
    error of ε over the band. With λ ≥ 2 |r|, |δ| is at most 1/4, so the material stays passive.
    """
    terms = fit.coefficients * permittivity_scales[:, None]
    has_poles = fit.coefficients[:, 2:].any(axis=1)
    coefficients, scales = fit.coefficients[has_poles], permittivity_scales[has_poles, None]
    band_hz = np.linspace(frequencies_hz[0], frequencies_hz[-1], _FREQUENCY_COUNT)
    band_hz = np.append(band_hz, _compute_correction_frequency_hz(frequencies_hz))
    parts = build_debye_basis(band_hz, fit.relaxation_times_s) * coefficients[:, None]  # (material, frequency, term)
    permittivities = parts.sum(axis=2)
    squares = permittivities * band_hz**2  # proportional to k²
    weight = len(band_hz) ** -0.5
    residuals = weight * (1 - scales) * (1 - squares / squares[:, -1:].real)
    matrices = parts * (scales * weight / permittivities)[..., None]
    ridges = np.maximum(2 * np.linalg.norm(residuals, axis=1), _MIN_RIDGE)[:, None, None] ** 2 * np.eye(terms.shape[1])
    adjoints = matrices.conj().swapaxes(1, 2)
    changes = np.linalg.solve((adjoints @ matrices).real + ridges, (adjoints @ residuals[..., None]).real)
    terms[has_poles] *= 1 + changes[..., 0]
    return np.asarray(terms)


def compute_time_step_correction(frequencies_hz: Floats, step_s: float) -> float:
    """Return the factor 1 + (ωΔt)² / 12 on every permittivity, which cancels the time step's part of the error."""
    return 1 + (2 * np.pi * _compute_correction_frequency_hz(frequencies_hz) * step_s) ** 2 / 12


def _find_strong_field_cells(
    layout: Layout, material: Material, bounds: Floats, source_bounds: Floats
) -> tuple[Floats, float]:
    """Return the part of `bounds`, and the largest cell width in mm, that hold a strong field in `material`.

    The automatic mesh is coarser elsewhere. Those cells would overcorrect the ones that determine the result.
    """
    mesh = layout.mesh
    if mesh.cell_mm or any(mesh.get_lines_mm(axis) for axis in range(3)):
        return bounds, np.inf
    wavelength_mm = 2 * np.pi / abs(material.compute_wavenumber(layout.frequencies_hz[-1]) * MM)
    near_bounds = np.clip(np.clip(source_bounds, *bounds) + np.outer([-1, 1], np.full(3, wavelength_mm)), *bounds)
    return near_bounds, wavelength_mm / ACCURACY_SETTINGS[layout.accuracy].large_cells_per_wavelength / mesh.refinement


def _compute_mean_squared_width(grid: Grid, bounds: Floats, max_width_mm: float) -> float:
    """Return Σ Δ³ / Σ Δ in mm² over the cell widths Δ within `bounds`, which weights each axis by its length.

    A cell that is wider than `max_width_mm` counts as that wide.
    """
    cubed_width_sum = width_sum = 0.0
    for axis, lines in enumerate(grid.lines):
        widths = grid.get_cell_widths(axis)
        crossed_widths = widths[
            np.abs(compute_midpoints(lines) - bounds[:, axis].mean()) < (np.ptp(bounds[:, axis]) + widths) / 2 + 1e-9
        ].clip(max=max_width_mm)
        cubed_width_sum = cubed_width_sum + float(np.sum(crossed_widths**3))
        width_sum = width_sum + float(np.sum(crossed_widths))
    return float(cubed_width_sum / width_sum) if width_sum else 0.0
