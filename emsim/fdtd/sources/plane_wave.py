"""A plane wave, excited by a current sheet that spans the whole mesh.

The sheet extends through the lateral absorbing layers to walls that are electric where E is normal to them, and
magnetic where H is. The wave is therefore exactly uniform, also over unbounded layers, and scattered waves are
absorbed.
"""

from collections.abc import Sequence

import numpy as np

from emsim.core.constants import ETA_0, LIGHT_SPEED, MM, Complexes, Floats
from emsim.core.errors import InputError
from emsim.fdtd.grid import UNIT_STEPS, Grid
from emsim.fdtd.sources.ports import PortEdges
from emsim.materials.model import Material
from emsim.scene.layout import Body
from emsim.scene.ports import PlaneWave


def _get_sheet_index(wave: PlaneWave, grid: Grid) -> int:
    """Return the index of the sheet's mesh line, which is the inner face of the absorbing layer."""
    propagation_axis = wave.axis_indices[0]
    return int(
        grid.absorber_cell_counts[0, propagation_axis]
        if wave.propagation_sign > 0
        else grid.shape[propagation_axis] - grid.absorber_cell_counts[1, propagation_axis]
    )


def discretise_current_sheet(
    wave: PlaneWave, bodies: Sequence[Body], scene_centre_mm: Floats, grid: Grid
) -> tuple[PortEdges, Floats]:
    """Return the probe, and the current density in A/m² on each of its edges for a sheet current of 1 A/m.

    The probe contains all edges of the sheet, and measures only the edge in line with `scene_centre_mm`.
    """
    (propagation_axis, electric_axis, _), line_index = wave.axis_indices, _get_sheet_index(wave, grid)
    has_wall = grid.absorber_cell_counts == 0
    has_wall[int(wave.propagation_sign > 0), propagation_axis] = False
    body_ranges_mm = [body.geometry.get_extended_bounds()[:, propagation_axis] for body in bodies]
    if has_wall.any() or any(
        low_mm <= grid.lines[propagation_axis][line_index] <= high_mm for low_mm, high_mm in body_ranges_mm
    ):
        cause = "would start inside an object, or run along a metal wall"
        raise InputError("plane_wave", cause, "Keep the side of incidence free of objects and metal walls.")
    nodes = (
        np.argwhere(np.ones(np.where(UNIT_STEPS[propagation_axis], 1, grid.shape)))
        + line_index * UNIT_STEPS[propagation_axis]
    )
    edges = np.column_stack([np.full(len(nodes), electric_axis), nodes])
    is_probe_edge = np.all(
        (nodes == grid.find_nearest_nodes(scene_centre_mm)) | (UNIT_STEPS[propagation_axis] > 0), axis=1
    )
    ones = np.ones(len(edges))
    return PortEdges(edges, is_probe_edge * 1.0, ones, 0 * ones, ETA_0), ones / (
        grid.get_dual_widths(propagation_axis)[line_index] * MM
    )


def compute_incident_field(
    wave: PlaneWave, background: Material, grid: Grid, frequencies_hz: Floats
) -> tuple[Complexes, Complexes]:
    """Return E on the sheet, and the complex root of the power density at the origin, for a sheet current of 1 A/m.

        E = η0 / (2 n cos(kΔ/2))     √S = E exp(-jkd) √(Re n · Re cos(kΔ/2) / (2 η0))

    The background has the refractive index n and the wavenumber k in rad/mm. Δ is the dual cell width at the sheet, and
    d the distance from the sheet to the origin, in mm. E is in V/m and S in W/m². The sheet radiates equally to both
    sides, which gives the factor 1/2.
    """
    propagation_axis, line_index = wave.axis_indices[0], _get_sheet_index(wave, grid)
    refractive_index = np.sqrt(background.compute_permittivity(frequencies_hz))
    wavenumber = 2 * np.pi * frequencies_hz / LIGHT_SPEED * refractive_index * MM
    # E and H are staggered by half a cell, so the power flux has the factor cos(kΔ/2).
    staggering_factor = np.cos(wavenumber * grid.get_dual_widths(propagation_axis)[line_index] / 2)
    sheet_field = ETA_0 / refractive_index / 2 / staggering_factor
    origin_field = sheet_field * np.exp(
        1j * wavenumber * wave.propagation_sign * grid.lines[propagation_axis][line_index]
    )
    return sheet_field, origin_field * np.sqrt(refractive_index.real * staggering_factor.real / (2 * ETA_0))
