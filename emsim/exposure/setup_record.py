"""The record of a solved model that a report needs: its mesh, bodies, materials and ports."""

from typing import Any

import numpy as np
from scipy.spatial import KDTree

from emsim.core.constants import AXES, EPSILON_0, GHZ, MM
from emsim.exposure.tissue_fields import TissueFields
from emsim.fdtd.conductors.conductor import list_conductors
from emsim.fdtd.settings import ACCURACY_SETTINGS
from emsim.geometry.solids import compute_uniform_directions
from emsim.geometry.volume import find_bounding_slices

_CANDIDATE_COUNT = 50
_DIRECTION_COUNT = 400  # about 10° apart, which overestimates a distance by under 1 %


def describe_model(tissue_fields: TissueFields, frequency_hz: float) -> dict[str, Any]:
    """Return JSON-serialisable tables. The materials and ports are evaluated at `frequency_hz`."""
    layout, tissue_mesh = tissue_fields.model.layout, tissue_fields.mesh
    tissue_spans = zip(tissue_mesh.lines_mm, find_bounding_slices(tissue_mesh.is_tissue), strict=True)
    tissue_lines_mm = [lines[span.start : span.stop + 1] for lines, span in tissue_spans]
    tissue_widths_mm, grid = np.concatenate(list(map(np.diff, tissue_lines_mm))), tissue_fields.model.grid
    widths_mm = np.concatenate(list(map(np.diff, grid.lines)))
    return {
        "frequency_ghz": frequency_hz / GHZ,
        "mesh": {
            "accuracy": layout.accuracy,
            "refinement": layout.mesh.refinement,
            "shape": list(grid.shape),
            "cell_range_mm": [float(widths_mm.min()), float(widths_mm.max())],
            "tissue_cell_range_mm": [float(tissue_widths_mm.min()), float(tissue_widths_mm.max())],
            "time_step_ps": tissue_fields.model.step_s * 1e12,
            "domain_mm": grid.get_interior_bounds().tolist(),
            "absorber_cells": grid.absorber_cell_counts[1].tolist(),
            "metal_walls": [f"{'-+'[side]}{AXES[axis]}" for side, axis in np.argwhere(grid.absorber_cell_counts == 0)],
            "symmetry": {AXES[axis]: wall for axis, wall in layout.symmetry.get_walls_by_axis().items()},
        },
        "stopping_rule": {
            "tolerance": ACCURACY_SETTINGS[layout.accuracy].convergence_tolerance,
            "estimated_error": tissue_fields.run.quality["convergence"],
            "fixed_steps": layout.mesh.steps,
        },
        "tissue_bounds_mm": [[float(lines[end]) for lines in tissue_lines_mm] for end in (0, -1)],
        "open_sides": [f"{'-+'[side]}{AXES[axis]}" for side, axis in np.argwhere(tissue_mesh.is_open_side)],
        "background": layout.background,
        "separation_mm": None if layout.plane_wave else _measure_separation_mm(tissue_fields),
        "bodies": [
            {
                "name": body.name,
                "materials": list(body.mixture_table.materials),
                "is_tissue": has_tissue,
                "size_mm": np.ptp(body.geometry.get_bounds(), axis=0).tolist(),
            }
            for body, has_tissue in zip(layout.bodies, layout.compute_tissue_body_mask(), strict=True)
        ],
        "materials": _describe_materials(tissue_fields, frequency_hz),
        **_describe_ports(tissue_fields, frequency_hz),
    }


def _describe_materials(tissue_fields: TissueFields, frequency_hz: float) -> dict[str, dict[str, Any]]:
    """Return the properties of the materials. A tissue that an anatomy names but does not contain is left out."""
    model, layout, rows = tissue_fields.model, tissue_fields.model.layout, {}
    fractions = layout.mix_material_values(dict(zip(layout.materials, np.eye(len(layout.materials)), strict=True)))
    volumes_mm3 = tissue_fields.mesh.material_volumes_mm3.sum(axis=0) @ fractions
    for (name, material), error, volume_mm3 in zip(
        layout.materials.items(), model.fit.max_relative_errors, volumes_mm3, strict=True
    ):
        if name in layout.used_material_names and (volume_mm3 or not material.tissue):
            permittivity = complex(material.compute_permittivity(frequency_hz))
            rows[name] = {
                "is_tissue": bool(material.tissue),
                "permittivity": permittivity.real,
                "conductivity_s_m": abs(permittivity.imag) * 2 * np.pi * frequency_hz * EPSILON_0,
                "density_kg_m3": material.density_kg_m3,
                "fit_error": float(error),
            }
    return rows


def _describe_ports(tissue_fields: TissueFields, frequency_hz: float) -> dict[str, Any]:
    """Return each port's position, impedance and reflection in dB, at `frequency_hz` and over the scene's band."""
    layout, run = tissue_fields.model.layout, tissue_fields.run
    if layout.plane_wave:
        return {"plane_wave": layout.plane_wave.model_dump(mode="json"), "ports": []}
    reflections_db = 20 * np.log10(np.abs(np.diagonal(run.s, axis1=1, axis2=2)).clip(1e-10))
    ports = [
        {
            "position_mm": (position_m / MM).tolist(),
            "impedance_ohm": float(np.real(np.mean(impedance_ohm))),
            "reflection_db": float(np.interp(frequency_hz, layout.frequencies_hz, port_reflections_db)),
            "band_reflection_db": port_reflections_db.round(3).tolist(),
        }
        for position_m, impedance_ohm, port_reflections_db in zip(
            run.geometry["port_position_m"], run.geometry["reference_impedance_ohm"], reflections_db.T, strict=False
        )
    ]
    return {"ports": ports, "band_ghz": (layout.frequencies_hz / GHZ).round(9).tolist()}


def _measure_separation_mm(tissue_fields: TissueFields) -> float:
    """Return the distance from the nearest metal or port to the tissue, rounded to 0.1 mm.

    The cells select the nearest points, and bisection finds the radius at which a sphere about one touches tissue.
    """
    model, mesh, layout = tissue_fields.model, tissue_fields.mesh, tissue_fields.model.layout
    nodes = np.concatenate([np.argwhere(model.metal.edges.any(axis=0)), *(port.edges[:, 1:] for port in model.ports)])
    points_mm = model.grid.get_node_positions(nodes)
    if layout.is_tissue[layout.sample_material_indices(points_mm)].any():
        return 0.0
    distances_mm = KDTree(mesh.compute_cell_centres(mesh.surface.cells)).query(points_mm)[0]
    nearest_points_mm = points_mm[distances_mm.argsort()[:_CANDIDATE_COUNT], None]
    directions = np.concatenate([np.eye(3), -np.eye(3), compute_uniform_directions(3, _DIRECTION_COUNT)])
    low_mm, high_mm = 0.0, float(distances_mm.min())
    while high_mm - low_mm > 0.02:
        radius_mm = (low_mm + high_mm) / 2
        material_indices = layout.sample_material_indices((nearest_points_mm + radius_mm * directions).reshape(-1, 3))
        low_mm, high_mm = (low_mm, radius_mm) if layout.is_tissue[material_indices].any() else (radius_mm, high_mm)
    wire_radius_mm = max((conductor.radius_mm or 0 for conductor in list_conductors(layout.bodies)), default=0)
    return max(round(low_mm - wire_radius_mm, 1), 0.0)
