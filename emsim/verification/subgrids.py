"""Random scenes for subgrids: two small antennas on or near tissue, and a subgrid that is placed by index."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from emsim.core.constants import Floats, Integers
from emsim.fdtd.dielectrics.dispersion_correction import compute_permittivity_scales
from emsim.fdtd.grid import Grid, SubgridBox
from emsim.fdtd.mesh.generation import make_grid
from emsim.fdtd.model import Model
from emsim.fdtd.subgrid.discretisation import discretise_with_subgrids
from emsim.fdtd.subgrid.stepper import SubgridStepper, open_port_stepper
from emsim.scene.layout import Layout
from emsim.simulation.expansion import expand_scene
from emsim.simulation.scene import Scene
from emsim.verification.resonators import build_metal_walls

Table = dict[str, Any]

_BODY_RADIUS_MM = 9


def draw_subgrid_scene(seed: int) -> Scene:
    """Return two antennas at 0.3-2 mm from a ball or a half-space of fat under skin.

    Any six consecutive seeds combine both bodies with an aligned strip, a tilted strip and a tilted wire.
    """
    rng = np.random.default_rng(seed)
    is_ball, kind = seed % 2 == 0, ("aligned strip", "tilted strip", "tilted wire")[seed % 3]
    skin_mm, radius_mm = rng.uniform(1, 2), _BODY_RADIUS_MM
    if is_ball:
        ball = {"shape": "sphere", "center_mm": (0, 0, 0)}
        objects: list[Table] = [
            ball | {"material": "skin", "radius_mm": radius_mm},
            ball | {"material": "fat", "radius_mm": radius_mm - skin_mm},
        ]
        surface_points_mm, normals = np.array([[0, 0, radius_mm], [0, 0, -radius_mm]]), np.array([1, -1])
    else:
        slab = {"shape": "box", "min_mm": (-radius_mm, -6, -6), "unbounded": ("-x", "+x", "-y", "+y", "-z")}
        objects = [
            slab | {"material": "skin", "max_mm": (radius_mm, 6, 0)},
            slab | {"material": "fat", "max_mm": (radius_mm, 6, -skin_mm)},
        ]
        surface_points_mm, normals = np.array([[-radius_mm, 0, 0], [radius_mm, 0, 0]]), np.array([1, 1])
    ports = []
    for point_mm, normal in zip(surface_points_mm, normals, strict=True):
        angles_deg = np.zeros(3) if kind == "aligned strip" else rng.uniform((-15, -15, -40), (15, 15, 40))
        axes = Rotation.from_euler("xyz", angles_deg, degrees=True).as_matrix()
        arm_mm, gap_mm, width_mm = rng.uniform(4, 6), rng.uniform(0.4, 0.8), rng.uniform(1.5, 2.5)
        height_mm = rng.uniform(0.3, 2) + arm_mm * abs(axes[2, 1]) + width_mm / 2 * abs(axes[2, 0])
        centre_mm = point_mm + np.append(rng.uniform(-1, 1, 2), normal * height_mm)
        for sign in (-1, 1):
            start_mm, end_mm = sign * gap_mm / 2, sign * arm_mm
            if kind == "tilted wire":
                ends = {"start_mm": centre_mm + start_mm * axes[:, 1], "end_mm": centre_mm + end_mm * axes[:, 1]}
                objects.append({"shape": "wire", "radius_mm": width_mm / 20} | _convert_to_tuples(ends))
            else:
                corners_mm = [(-width_mm / 2, start_mm), (width_mm / 2, start_mm)]
                corners_mm += [(x_mm, end_mm) for x_mm, _ in reversed(corners_mm)]
                strip = {"shape": "polygon", "material": "metal", "points_mm": corners_mm, "span_mm": (0, 0)}
                objects.append(strip | _convert_to_tuples({"rotation_deg": angles_deg, "offset_mm": centre_mm}))
        gap = {"start_mm": centre_mm - gap_mm / 2 * axes[:, 1], "end_mm": centre_mm + gap_mm / 2 * axes[:, 1]}
        side = {} if kind == "tilted wire" else {"side_mm": width_mm * axes[:, 0]}
        ports.append(_convert_to_tuples(gap | side) | {"impedance_ohm": 300})
    return Scene.model_validate(
        {
            "solver": "fdtd",
            "description": f"{kind}, {'ball' if is_ball else 'half-space'}",
            "frequencies": {"start_ghz": 2, "stop_ghz": 4, "count": 9},
            "objects": objects,
            "ports": ports,
            "mesh": {"margin_mm": 10},
        }
    )


def _convert_to_tuples(vectors: dict[str, Floats]) -> Table:
    return {key: tuple(vector.tolist()) for key, vector in vectors.items()}


def discretise_with_box(layout: Layout, grid: Grid, node_bounds: Integers, cell_counts: Integers) -> Model:
    """Discretise `layout` on `grid`, with a uniform subgrid of `cell_counts` cells between the nodes `node_bounds`."""
    lines = tuple(
        low_mm + (high_mm - low_mm) * np.arange(-1, count + 2) / count
        for (low_mm, high_mm), count in zip(grid.get_node_positions(node_bounds).T, cell_counts, strict=True)
    )
    grid = replace(grid, boxes=(SubgridBox(node_bounds, Grid(lines, np.ones((2, 3), int))),))
    return discretise_with_subgrids(layout, grid, 1, compute_permittivity_scales(layout, grid))


def draw_subgrid_cavity(seed: int) -> Model:
    """Return 12³ coarse cells with a random subgrid, whose interface crosses a ball and which contains a tilted wire.

    Any four consecutive seeds combine closed or open boundaries with a lossless dielectric or muscle. The coarse
    step is fixed near its Courant limit, so that the subgrid takes several substeps.
    """
    rng = np.random.default_rng(seed)
    is_closed, is_lossy = seed % 2 == 0, seed % 4 >= 2
    ball = {"shape": "sphere", "material": "muscle" if is_lossy else "ceramic", "radius_mm": rng.uniform(4, 6)}
    offset_mm = rng.uniform(1, 2, 3)
    wire = _convert_to_tuples({"start_mm": 12 - offset_mm, "end_mm": 12 + offset_mm})
    lines_mm = np.tile(np.linspace(0.0, 24, 13), (3, 1))
    lines_mm[:, 1::2] += rng.uniform(-0.3, 0.3, (3, 6))
    scene = Scene.model_validate(
        {
            "solver": "fdtd",
            "frequencies": {"start_ghz": 2, "stop_ghz": 3.5, "count": 11},
            "materials": {"ceramic": {"permittivity": rng.uniform(2, 30), "tissue": False}},
            "objects": [
                ball | {"center_mm": tuple(rng.uniform((15, 10, 7), (17, 14, 9)))},
                {"shape": "wire", "radius_mm": rng.uniform(0.02, 0.2)} | wire,
                *build_metal_walls((24,) * 3) * is_closed,
            ],
            "ports": [{"start_mm": (4, 4, 16), "end_mm": (4, 4, 20), "floating": True, "impedance_ohm": 1e6}],
            "mesh": {"absorber_cells": 4, "time_step_ps": 2.8}
            | _convert_to_tuples(dict(zip(("x_mm", "y_mm", "z_mm"), lines_mm, strict=True))),
        }
    )
    grid = make_grid(layout := expand_scene(scene).layout)
    return discretise_with_box(
        layout, grid, grid.absorber_cell_counts[0] + np.array([[3], [9]]), rng.integers(8, 15, 3)
    )


def measure_subgrid_levels(model: Model, step_count: int) -> Floats:
    """Return the rms field and material state of all grids in each tenth of `step_count` free steps of the coarse grid.

    The port is first driven by noise without DC, which excites the modes of all frequencies.
    """
    stepper, source_gains, _ = open_port_stepper(model, 1)
    assert isinstance(stepper, SubgridStepper)
    with stepper:
        stepper.reset_state(source_gains[0])
        noise = np.random.default_rng(0).standard_normal(500)
        stepper.advance_steps(np.diff(noise, prepend=0, append=0)[:, None])
        states, powers = [stepper.state, *(run.stepper.state for run in stepper.runs)], []
        all_fields = [array for state in states for array in (state.fields, state.couplings, state.poles)]
        for _ in range(500):
            stepper.advance_steps(np.zeros((step_count // 500, 1)))
            powers.append(sum(np.sum(fields.astype(float) ** 2) for fields in all_fields))
    return np.asarray(np.sqrt(np.reshape(powers, (10, -1)).mean(axis=1)))
