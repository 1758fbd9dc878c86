"""Describes a scene's contents, mesh and memory requirement without solving it."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from emsim.core.constants import GHZ, Floats
from emsim.core.machine import get_core_count
from emsim.geometry.base import compute_midpoints
from emsim.materials.tissues import METAL
from emsim.phantoms.lesions.nodes import compute_max_node_radius_mm
from emsim.scene.layout import Layout
from emsim.simulation.expansion import expand_scene
from emsim.simulation.result_size import estimate_result_bytes, require_result_memory
from emsim.simulation.scene import Scene

_MAX_SAMPLE_POINT_COUNT = 3e8  # for material volumes; a larger mesh is fine enough without subdivision
PROCESS_BYTES = 3e8  # Python and its libraries
_NODE_WIDTH_RATIO = 1.25  # the mean width of the widest standard node, divided by the bounding radius of the longest


def estimate_solve_bytes(
    scene: Scene, is_shared: bool = False, field_copy_count: int = 1, draw_sample: Callable[[int], Scene] | None = None
) -> float:
    """Return the memory in bytes that solving `scene` needs.

    With `is_shared`, it also covers a perturbation solve for any tumours and nodes of the scene's sizes.
    `draw_sample` returns the samples of the scene's dataset, if it has one.
    """
    require_result_memory(scene)
    return estimate_result_bytes(scene) + _estimate_solver_bytes(scene, is_shared, field_copy_count, draw_sample)


def _estimate_solver_bytes(
    scene: Scene, is_shared: bool, field_copy_count: int, draw_sample: Callable[[int], Scene] | None
) -> float:
    layout = (expanded := expand_scene(scene)).layout
    if scene.solver == "mom":
        from emsim.mom import pixels

        return (
            pixels.estimate_memory_bytes(layout.probes, float(np.prod(pixels.compute_lattice_extent(layout)[2])))
            if layout.bodies
            else 0
        )
    from emsim.acceleration.perturbation import estimate_perturbation_bytes
    from emsim.fdtd.model import estimate_memory_bytes, fit_materials
    from emsim.fdtd.subgrid.planning import choose_grid
    from emsim.simulation.methods import choose_plan

    if choice := choose_plan(expanded, draw_sample, is_shared):
        return field_copy_count * choice[1].estimate_memory_bytes()
    grid = choose_grid(layout, is_shared)
    full_solve_bytes = estimate_memory_bytes(
        layout, grid, len(fit_materials(layout).relaxation_times_s), field_copy_count
    )
    if not (is_shared and layout.zones and scene.can_share_background):
        return full_solve_bytes
    inclusion_widths_mm = [tumour.diameter_mm or tumour.length_mm or 0 for tumour in scene.tumours]
    inclusion_widths_mm += [
        _NODE_WIDTH_RATIO * compute_max_node_radius_mm(scene.effective_bounds.longest_node_mm or 0) for _ in scene.nodes
    ]
    inclusion_widths_mm += [
        float(np.mean(body.geometry.get_feature_sizes()))
        for body in layout.bodies
        if body.is_inclusion and body.is_object
    ]
    return max(full_solve_bytes, estimate_perturbation_bytes(layout, grid, inclusion_widths_mm))


def describe_scene(scene: Scene) -> dict[str, Any]:
    """Run every check that precedes a solve, and return a summary of the mesh, its cost and its contents."""
    require_result_memory(scene)
    expanded = expand_scene(scene)
    layout = expanded.layout
    summary: dict[str, Any] = {
        "solver": scene.solver,
        "accuracy": scene.accuracy,
        "frequencies": len(layout.frequencies_hz),
        "band_ghz": (layout.frequencies_hz[[0, -1]] / GHZ).tolist(),
        "background": layout.background,
    }
    if len(expanded.views) > 1:
        summary["views"] = len(expanded.views)
    if expanded.tumours:
        summary["tumours"] = {str(index): asdict(tumour) for index, tumour in enumerate(expanded.tumours)}
    if expanded.nodes:
        summary["nodes"] = {str(index): asdict(node.dimensions) for index, node in enumerate(expanded.nodes)}
    summary |= expanded.anatomy.labels if expanded.anatomy else {}
    summary |= _describe_2d_layout(layout) if scene.solver == "mom" else _describe_3d_layout(layout)
    return summary | {"memory_gb": summary.get("memory_gb", PROCESS_BYTES / 1e9) + estimate_result_bytes(scene) / 1e9}


def _describe_2d_layout(layout: Layout) -> dict[str, Any]:
    from emsim.mom.pixels import build_pixel_lattice, estimate_memory_bytes

    assert layout.probes
    summary: dict[str, Any] = {
        "transmitters": len(layout.probes.get_transmitter_positions_mm()),
        "receivers": len(layout.probes.get_receiver_positions_mm()),
    }
    if not layout.bodies:
        return summary | {"areas_mm2": {}}
    pixels = build_pixel_lattice(layout)
    return summary | {
        "pixels": [len(pixels.x_mm), len(pixels.y_mm)],
        "pixel_mm": pixels.size_mm,
        "memory_gb": (PROCESS_BYTES + estimate_memory_bytes(layout.probes, len(pixels.x_mm) * len(pixels.y_mm))) / 1e9,
        "areas_mm2": _compute_material_volumes(
            layout, [pixels.x_mm, pixels.y_mm, np.array([-0.5, 0.5])], subdivision_count=8
        ),
    }


def _describe_3d_layout(layout: Layout) -> dict[str, Any]:
    from emsim.fdtd.mesh.generation import make_grid
    from emsim.fdtd.model import estimate_memory_bytes
    from emsim.fdtd.monitors.field_results import build_field_axes
    from emsim.fdtd.solver.scattering import count_min_steps
    from emsim.fdtd.subgrid.discretisation import discretise_cheapest
    from emsim.fdtd.subgrid.summary import describe_subgrids

    model = discretise_cheapest(layout, get_core_count())
    grid, domain_mm = model.grid, model.grid.get_interior_bounds()
    if layout.fields:
        build_field_axes(layout, model.grid, layout.fields)
    cell_widths_mm = np.concatenate([np.diff(lines) for part in grid.list_grids() for lines in part.lines])
    volume_grid = make_grid(layout) if grid.boxes else grid  # it resolves the bodies in the subgrids too
    interior_lines_mm = [
        lines_mm[(domain_mm[0, axis] <= lines_mm) & (lines_mm <= domain_mm[1, axis])]
        for axis, lines_mm in enumerate(volume_grid.lines)
    ]
    subdivision_count = int(np.clip((_MAX_SAMPLE_POINT_COUNT / volume_grid.cell_count) ** (1 / 3), 1, 4))
    return {
        "ports": len(model.ports),
        "mesh": list(grid.shape),
        "cells": model.cell_count,
        "cell_mm": [cell_widths_mm.min(), cell_widths_mm.max()],
        "domain_mm": domain_mm.tolist(),
        "time_step_ps": model.step_s * 1e12,
        "time_step_limited_by": grid.limiting_feature,
        "least_steps_per_port": count_min_steps(model) if model.sources else 0,
        **describe_subgrids(model),
        "debye_poles": len(model.fit.relaxation_times_s),
        "material_fit_error": model.fit.max_relative_errors.max(),
        "memory_gb": (PROCESS_BYTES + estimate_memory_bytes(layout, grid, len(model.fit.relaxation_times_s))) / 1e9,
        "volumes_mm3": _compute_material_volumes(layout, interior_lines_mm, subdivision_count),
    }


def _compute_material_volumes(layout: Layout, lines_mm: list[Floats], subdivision_count: int) -> dict[str, float]:
    """Return the volume in mm³ (in 2D, the area in mm²) of each material in the bodies, within `lines_mm`.

    The bodies are sampled as the solver samples them, with `subdivision_count` points per cell at curved surfaces.
    """
    body_indices = range(len(layout.bodies))
    x, y, z = (
        layout.subdivide_axis(axis, lines_mm[axis], subdivision_count if len(lines_mm[axis]) > 2 else 1, body_indices)
        for axis in range(3)
    )
    if layout.probes:
        z = lines_mm[2]
    areas_mm2 = np.outer(np.diff(y), np.diff(z)).ravel()
    volumes_by_index = np.zeros(layout.material_offsets[-1])
    for center_mm, width_mm in zip(compute_midpoints(x), np.diff(x), strict=True):
        material_indices = layout.rasterise_materials(
            np.array([center_mm]), compute_midpoints(y), compute_midpoints(z), body_indices
        )
        volumes_by_index += width_mm * np.bincount(material_indices.ravel(), areas_mm2, len(volumes_by_index))
    volumes_by_material: dict[str, float] = {}
    for body, start_index in zip(layout.bodies, layout.material_offsets, strict=False):
        body_volumes = (
            volumes_by_index[start_index : start_index + len(body.mixture_table.weights)] @ body.mixture_table.weights
        )
        for name, volume in zip(body.mixture_table.materials, body_volumes, strict=True):
            volumes_by_material[name] = volumes_by_material.get(name, 0.0) + float(volume)
    return {name: volume for name, volume in volumes_by_material.items() if volume or name == METAL}
