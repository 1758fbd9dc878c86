"""Prints as JSON the scaled CPU time of one job, for `cohort_costs.py`. It runs under this version and version 0.1.0.

Both versions are scaled in the same way. A few blocks of steps are timed, and a run is taken to last `LENGTH_FACTOR`
times its least step count. A mesh of over `MAX_CELL_COUNT` cells is timed on a slab of its own cells without metal, and
its time step is taken to be the Courant limit of its smallest cells.
"""

import json
import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import numpy as np

import emsim
from emsim.fdtd.grid import Grid
from emsim.fdtd.model import fit_materials

IS_RELEASE = find_spec("emsim.base") is not None
LENGTH_FACTOR = 1.5
MAX_CELL_COUNT, SLAB_CELL_COUNT, MIN_SLAB_THICKNESS = 4e6, 1.5e6, 12
TIMED_UPDATE_COUNT = 2e8
SURVEYED_SAMPLE_COUNT = 4
MAX_AUDIT_COUNT = 3

if IS_RELEASE:
    from emsim.fdtd.dispersion import material_scales as compute_permittivity_scales
    from emsim.fdtd.local import local_seconds as estimate_perturbation_seconds
    from emsim.fdtd.meshing import make_grid
    from emsim.fdtd.spectra import least_steps as compute_min_step_count
    from emsim.simulation.audit import reaches as list_paddings

    from emsim.fdtd.model import discretise_on as discretise_on_grid
    from emsim.fdtd.model import memory_needed as estimate_memory_bytes
    from emsim.fdtd.solver import Solver as FdtdSolver
    from emsim.simulation.expansion import expand as expand_scene
else:
    from emsim.acceleration.audit import list_paddings
    from emsim.acceleration.perturbation import estimate_perturbation_seconds
    from emsim.fdtd.dielectrics.dispersion_correction import compute_permittivity_scales
    from emsim.fdtd.model import discretise_on_grid, estimate_memory_bytes
    from emsim.fdtd.monitors.spectra import compute_min_step_count
    from emsim.fdtd.solver.scattering import FdtdSolver
    from emsim.fdtd.subgrid.cost import CostModel
    from emsim.fdtd.subgrid.planning import choose_grid
    from emsim.simulation.expansion import expand_scene
    from emsim.simulation.methods import choose_plan


@dataclass
class Rates:
    update_s: float
    setup_s_per_cell: float
    step_s: float | None
    """The time step, if the whole mesh was discretised."""


def remove_inclusions(layout):
    return layout.without_incidentals() if IS_RELEASE else layout.remove_inclusions()


def compute_debye_terms(layout):
    return fit_materials(layout).terms if IS_RELEASE else fit_materials(layout).coefficients


def cut_slab(layout, grid):
    """Return the dielectrics with a port of one cell, and the planes of `grid` at a third of its length along x."""
    absorber_cell_counts = (grid.absorber if IS_RELEASE else grid.absorber_cell_counts).copy()
    thickness = max(int(SLAB_CELL_COUNT * grid.shape[0] / grid.cell_count), MIN_SLAB_THICKNESS)
    lines = grid.lines
    if thickness < grid.shape[0] / 2:
        start = grid.shape[0] // 3 - thickness // 2
        absorber_cell_counts[:, 0], lines = 0, (lines[0][start : start + thickness + 1], *lines[1:])
    x, y, z = (item[len(item) // 2 :] for item in lines)
    port = emsim.Port(start_mm=(x[0], y[0], z[0]), end_mm=(x[0], y[0], z[1]), floating=True)
    bodies = tuple(body for body in layout.bodies if not body.is_metal)
    return replace(layout, bodies=bodies, ports={"centre": port}, loads={}), Grid(lines, absorber_cell_counts)


def measure_rates(layout, grid):
    scales = compute_permittivity_scales(layout, grid)
    is_whole = grid.cell_count <= MAX_CELL_COUNT and bool(layout.ports) and not getattr(grid, "boxes", ())
    if not is_whole:
        layout, grid = cut_slab(layout, grid)
    start_s = time.process_time()
    with FdtdSolver(model := discretise_on_grid(layout, grid, 1, scales, False), 1) as solver:
        setup_s, stepper = time.process_time() - start_s, solver.stepper
        reset, advance = (
            (stepper.reset, stepper.advance) if IS_RELEASE else (stepper.reset_state, stepper.advance_steps)
        )
        reset(np.zeros(1))
        advance(np.zeros((1, 1)))  # loads the kernel
        step_count, start_s = 32 * max(int(TIMED_UPDATE_COUNT / grid.cell_count / 32), 1), time.process_time()
        advance(np.zeros((step_count, 1)))
        update_s = (time.process_time() - start_s) / step_count / grid.cell_count
    return Rates(update_s, setup_s / grid.cell_count, model.step_s if is_whole else None)


def count_min_updates(layout, grid, step_s, port_count):
    """Return the cell updates of the shortest run of one port."""
    if not (step_s or IS_RELEASE):
        return CostModel(layout).estimate_cost(grid) / port_count
    if not step_s:
        min_permittivity = compute_debye_terms(layout)[:, 0].min()
        step_s = min_permittivity**0.5 / (2.998e11 * np.linalg.norm([1 / np.diff(item).min() for item in grid.lines]))
    return grid.cell_count * compute_min_step_count(layout, step_s)


def estimate_job(source, size=None, settings=None, scope="dataset", ringing_factor=1):
    """Return the cost of one "solve" of the first sample, of one more "sample", or of the whole "dataset"."""
    recipe = emsim.load_recipe(source, settings, size)
    sample_count, first = recipe.sample_count if scope == "dataset" else 1, expand_scene(recipe.draw(0)[0])
    scene, view = first.scene, len(first.views) // 3
    is_shared = scope != "solve" and recipe.shares_backgrounds and scene.can_share_background
    draw_sample = None if scope == "solve" else lambda index: recipe.draw(index)[0]
    if not IS_RELEASE and (choice := choose_plan(first, draw_sample, is_shared)):
        name, plan = choice
        update_count = sample_count * plan.sample_update_count + (scope == "dataset") * plan.setup_update_count
        seconds = measure_rates(*plan.sample_mesh).update_s * update_count
        method = f"{name.replace('_', ' ')}, {plan.sample_mesh[1].cell_count / 1e6:.1f} M cells"
        return {"seconds": seconds, "bytes": plan.estimate_memory_bytes(), "method": method}

    layout, port_count = remove_inclusions(first.views[view]), scene.port_count
    grid = (make_grid if IS_RELEASE else partial(choose_grid, shares_background=is_shared))(layout)
    rates = measure_rates(layout, grid)
    min_update_count = count_min_updates(layout, grid, rates.step_s, port_count)
    run_s = ringing_factor * LENGTH_FACTOR * min_update_count * rates.update_s
    solve_s = len(first.views) * (rates.setup_s_per_cell * grid.cell_count + port_count * run_s)
    seconds, method = solve_s, "shared background" if is_shared else "whole domain"
    method += " with subgrids" * bool(getattr(grid, "boxes", ())) + f", {grid.cell_count / 1e6:.1f} M cells"
    if scope != "solve":
        indices = np.linspace(0, recipe.sample_count - 1, SURVEYED_SAMPLE_COUNT).astype(int).tolist()
        layouts = [expand_scene(recipe.draw(index)[0]).views[view] for index in indices]
        layouts = [item for item in layouts if len(remove_inclusions(item).bodies) < len(item.bodies)]
        # A recipe whose first sample has no inclusion alternates samples without and with one.
        inclusion_count = sample_count * (1 if len(layout.bodies) < len(first.layout.bodies) else 0.5)
        background_count = sample_count * min(recipe.background_count / recipe.sample_count, 1)
        seconds = background_count * solve_s * (1 + ("empty" in scene.calibration))
        if is_shared:
            duration_s = ringing_factor * LENGTH_FACTOR * compute_min_step_count(layout, 1e-13) * 1e-13
            sample = layouts[len(layouts) // 2]
            sample_grid = (make_grid if IS_RELEASE else partial(choose_grid, shares_background=True))(sample)
            arguments = sample, sample_grid, list_paddings(layout)[1], duration_s, port_count, 1
            solve_s = len(first.views) * estimate_perturbation_seconds(*arguments)
            seconds += background_count * run_s * np.clip(len(first.views) * port_count // 3, 1, MAX_AUDIT_COUNT)
        seconds += inclusion_count * solve_s
        method += f"; {inclusion_count * solve_s / seconds:.0%} for the inclusions"
    return {
        "seconds": seconds,
        "bytes": estimate_memory_bytes(layout, grid, compute_debye_terms(layout).shape[1] - 2),
        "method": method,
        "run_updates": LENGTH_FACTOR * min_update_count,
    }


if __name__ == "__main__":
    print(json.dumps(estimate_job(**json.loads(sys.argv[1])), default=float))
