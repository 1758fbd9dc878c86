"""Selects the samples that a dataset solves again on a finer mesh.

The plan follows from operation counts and not from measured times, so every machine and every shard makes the same.
"""

from contextlib import suppress
from math import ceil

import numpy as np

from emsim.core.constants import LIGHT_SPEED, MM
from emsim.core.errors import EmsimError
from emsim.core.io_errors import find_os_error
from emsim.datasets.recipes.recipe import Recipe
from emsim.datasets.storage.mesh_errors import MeshCheckPlan
from emsim.scene.layout import Layout
from emsim.simulation.expansion import expand_scene
from emsim.simulation.mesh_check import estimate_check_cost, has_inclusions
from emsim.simulation.mesh_refinement import REFINEMENT_RATIO, is_refinable
from emsim.simulation.sample_mesh_check import estimate_planned_check_cost
from emsim.simulation.scene import Scene

MAX_COST_FRACTION = 0.1
"""The limit on the cost of the checks, as a fraction of the cost of the samples."""
_MAX_CHECK_COUNT = 3
_DRAW_COUNT = 12  # the first samples, which are the candidates and give the fraction that has inclusions
_TOO_SMALL = "the dataset is too small to afford a solve on a finer mesh"


def plan_mesh_checks(recipe: Recipe) -> MeshCheckPlan:
    """Return as many of the first samples as `MAX_COST_FRACTION` allows. Those with inclusions are preferred.

    Costs are in the unit of `estimate_check_cost`.
    """
    scene, sample_count = recipe.draw(0)[0], recipe.sample_count
    if not is_refinable(scene.mesh):
        return MeshCheckPlan(cause="[mesh] fixes the lines or the time steps")
    excitation_count = scene.view_count * (1 if scene.solver == "mom" or scene.plane_wave else scene.port_count)
    # A sample costs at most two solves, and a check at least the finer one. Small datasets need no layouts.
    if MAX_COST_FRACTION * sample_count * 2 * excitation_count < REFINEMENT_RATIO ** (scene.dimensions + 1):
        return MeshCheckPlan(cause=_TOO_SMALL)
    check_costs, inclusion_samples, trial_layout = dict[int, float](), list[int](), None
    for index in range(_DRAW_COUNT):
        if layout := _expand_sample(recipe, index):
            check_costs[index] = estimate_check_cost(layout)
            if has_inclusions(layout):
                inclusion_samples.append(index)
                trial_layout = trial_layout or layout
    candidates = [index for index in inclusion_samples or check_costs if index < sample_count]
    if not candidates:
        return MeshCheckPlan(cause=_TOO_SMALL if check_costs else f"the first {_DRAW_COUNT} samples are invalid")
    inclusion_fraction = len(inclusion_samples) / len(check_costs)
    if check_cost := estimate_planned_check_cost(lambda n: recipe.draw(n)[0], candidates[0], recipe.shares_backgrounds):
        background_count, sample_cost = 0.0, 1.0
    else:
        background_count, sample_cost = _estimate_solve_counts(recipe, scene, trial_layout, inclusion_fraction)
        check_cost = check_costs[candidates[0]] / excitation_count
    required_solve_count = check_cost / MAX_COST_FRACTION
    solve_count = min(background_count, sample_count) + sample_count * sample_cost
    if check_count := min(int(solve_count / required_solve_count), _MAX_CHECK_COUNT):
        return MeshCheckPlan(tuple(candidates[:check_count]))
    min_sample_count = required_solve_count / (1 + sample_cost)
    if min_sample_count > background_count:
        if not sample_cost:
            return MeshCheckPlan(cause=_TOO_SMALL)
        min_sample_count = (required_solve_count - background_count) / sample_cost
    return MeshCheckPlan(cause=f"{_TOO_SMALL}, which takes a count of {ceil(min_sample_count):,}")


def _expand_sample(recipe: Recipe, index: int) -> Layout | None:
    """Return the layout of the first view, or None if the sample is invalid."""
    try:
        return expand_scene(recipe.draw(index)[0]).layout
    except EmsimError as error:
        if find_os_error(error):
            raise
        return None


def _estimate_solve_counts(
    recipe: Recipe, scene: Scene, trial_layout: Layout | None, inclusion_fraction: float
) -> tuple[float, float]:
    """Return the number of backgrounds that are solved once each, and the further full solves per sample."""
    if scene.solver == "mom":
        return 0, 1 + ("twin" in scene.calibration) * inclusion_fraction
    if trial_layout and recipe.shares_backgrounds and scene.can_share_background:
        with suppress(EmsimError):  # without a valid subdomain, the samples are solved in full
            return recipe.background_count, inclusion_fraction * _estimate_perturbation_cost(trial_layout)
    return recipe.background_count, inclusion_fraction


def _estimate_perturbation_cost(layout: Layout) -> float:
    """Return the cost of a perturbation solve in the smallest subdomain, as a fraction of a full solve."""
    from emsim.acceleration.audit import can_change_metal, list_paddings  # 2D recipes do not import the FDTD solver
    from emsim.acceleration.perturbation import estimate_cost_fraction
    from emsim.fdtd.mesh.generation import make_grid
    from emsim.fdtd.model import fit_materials

    background, grid = layout.remove_inclusions(), make_grid(layout)
    if can_change_metal(background):
        return 1
    # The Courant limit of the smallest cells in the fastest material, which needs no discretisation of the scene.
    wave_speed = LIGHT_SPEED / np.sqrt(fit_materials(layout).coefficients[:, 0].min())
    step_s = MM / wave_speed / np.linalg.norm([1 / grid.get_cell_widths(axis).min() for axis in range(3)])
    return min(estimate_cost_fraction(layout, grid, float(step_s), list_paddings(background)[0], 1), 1)
