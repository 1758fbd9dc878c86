"""Forecasts the time, memory and disk space that a recipe requires."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

from threadpoolctl import threadpool_limits

from emsim.acceleration.audit import choose_audit_count, select_worst_case_samples
from emsim.acceleration.cache import MAX_CACHE_BYTES
from emsim.core.errors import EmsimError
from emsim.datasets.execution.sizing import ResourceRequirements
from emsim.datasets.recipes.recipe import Recipe
from emsim.simulation.cost_estimation import (
    estimate_fdtd_cost,
    estimate_mom_seconds,
    measure_seconds,
    measure_update_seconds,
)
from emsim.simulation.expansion import ExpandedScene, expand_scene, expand_valid_scenes
from emsim.simulation.labels import compute_labels
from emsim.simulation.mesh_check import estimate_check_cost
from emsim.simulation.method_plan import MethodPlan
from emsim.simulation.methods import choose_plan
from emsim.simulation.result_size import count_channels, count_field_values, count_s_values

_MAX_DRAW_COUNT, _TRIAL_COUNT = 24, 4
_STARTUP_S, _CLIENT_BYTES, _FILE_OVERHEAD_BYTES = 2.0, 1.9e8, 6e4


def forecast_cost(
    recipe: Recipe,
    sample_count: int,
    requirements: ResourceRequirements,
    worker_count: int,
    thread_count: int,
    checked_samples: Sequence[int],
) -> dict[str, Any]:
    """Return the forecast for workers as fast as this machine. Invalid samples are omitted from the trials."""
    recipe = recipe.add_label_grid()
    samples: list[ExpandedScene] = []
    for index in range(min(sample_count, _MAX_DRAW_COUNT)):
        with suppress(EmsimError):
            scene = recipe.draw(index)[0]
            if scene.solver == "mom" or len(samples) < 2 * _TRIAL_COUNT:
                samples.append(expand_scene(scene, requirements.device))
    first_sample, background_bytes = samples[0], 0.0
    check_cost = sum(estimate_check_cost(expand_scene(recipe.draw(index)[0]).layout) for index in checked_samples)
    choices = [
        choose_plan(sample, lambda index: recipe.draw(index)[0], recipe.shares_backgrounds)
        for sample in samples
        if sample.scene.solver == "fdtd"
    ]
    plans = [choice[1] for choice in choices if choice]
    with threadpool_limits(1):
        if plans and len(plans) == len(choices):
            solve_time_s, excitation_s = _estimate_planned_cost(plans, sample_count, first_sample, thread_count)
        elif first_sample.scene.solver == "mom":
            excitation_s = estimate_mom_seconds([sample.scene for sample in samples], requirements.device)
            solve_time_s = sample_count * excitation_s
        else:
            solve_time_s, excitation_s, background_bytes = _estimate_fdtd_cost(
                recipe, sample_count, samples, worker_count, thread_count
            )
            if plans:
                planned_time_s = _estimate_planned_cost(plans, sample_count, first_sample, thread_count)[0]
                solve_time_s += (planned_time_s - solve_time_s) * len(plans) / len(choices)
    # A 3D check uses the threads of all local workers, and a 2D check has one thread.
    check_time_s = check_cost * excitation_s / (worker_count if first_sample.scene.solver == "fdtd" else 1)
    dataset_bytes = _FILE_OVERHEAD_BYTES + sample_count * _estimate_row_bytes(recipe, first_sample)
    plain_method = (
        "shared background" if recipe.shares_backgrounds and first_sample.scene.can_share_background else "whole domain"
    )
    if None in choices:
        from emsim.fdtd.subgrid.planning import choose_grid  # 2D recipes do not import the FDTD solver

        is_shared = recipe.shares_backgrounds and first_sample.scene.can_share_background
        plain_method += " with subgrids" * bool(choose_grid(first_sample.layout, is_shared).boxes)
    methods = dict.fromkeys(choice[0].replace("_", " ") if choice else plain_method for choice in choices)
    return {
        **({"method": " or ".join(methods)} if methods else {}),
        "workers": worker_count,
        "seconds": round(_STARTUP_S + solve_time_s / worker_count + check_time_s),
        **({"mesh_check_seconds": round(check_time_s)} if checked_samples else {}),
        "memory_gb": (_CLIENT_BYTES + worker_count * requirements.memory_bytes) / 1e9,
        "dataset_gb": dataset_bytes / 1e9,
        "disk_while_running_gb": (2 * dataset_bytes + min(background_bytes, MAX_CACHE_BYTES)) / 1e9,
    }


def _estimate_planned_cost(
    plans: Sequence[MethodPlan], sample_count: int, first_sample: ExpandedScene, thread_count: int
) -> tuple[float, float]:
    """Return one worker's seconds for all samples, and for the unit of `estimate_check_cost`, which is one sample."""
    scene, update_s = first_sample.scene, measure_update_seconds(*plans[0].sample_mesh, thread_count)
    sample_s = update_s * fmean(plan.sample_update_count for plan in plans)
    sample_s += measure_seconds(lambda: compute_labels(expand_scene(scene)))
    return update_s * plans[0].setup_update_count + sample_count * sample_s, sample_s


def _estimate_fdtd_cost(
    recipe: Recipe, sample_count: int, samples: list[ExpandedScene], worker_count: int, thread_count: int
) -> tuple[float, float, float]:
    """Return one worker's seconds for all samples and for one excitation, and the bytes of the shared backgrounds."""
    scene, views = samples[0].scene, samples[0].views
    inclusion_layouts = [
        sample.views[len(views) // 3] for sample in samples if any(body.is_inclusion for body in sample.layout.bodies)
    ]
    is_shared = recipe.shares_backgrounds and scene.can_share_background
    trial_layouts = inclusion_layouts[:_TRIAL_COUNT] if is_shared else []
    audit_cases = (
        select_worst_case_samples(expand_valid_scenes(recipe.list_peer_scenes(0), views[0].device), 1, len(views) // 3)
        if trial_layouts
        else []
    )
    cost = estimate_fdtd_cost(
        views[len(views) // 3].remove_inclusions(),
        trial_layouts,
        audit_cases[0][2] if audit_cases else None,
        thread_count,
    )
    excitation_s = cost.setup_seconds + cost.excitation_seconds
    background_count = min(recipe.background_count, sample_count)
    inclusion_sample_count = sample_count * len(inclusion_layouts) / len(samples)
    background_time_s = (
        len(views)
        * cost.full_solve_seconds
        * (1 + ("empty" in scene.calibration and any(views[0].compute_tissue_body_mask())))
    )
    overhead_s = sample_count * measure_seconds(lambda: compute_labels(expand_scene(scene)))
    measurement = recipe.draw_measurement(0)[0]
    if measurement and measurement.apply_position_error(scene, recipe.seed, 0)[0] is not scene:
        overhead_s += (sample_count + inclusion_sample_count) * len(views) * cost.full_solve_seconds
    if not is_shared:  # each worker then solves every background separately
        return (
            overhead_s
            + min(background_count * worker_count, sample_count) * background_time_s
            + inclusion_sample_count * len(views) * cost.full_solve_seconds,
            excitation_s,
            0,
        )
    # Every worker meshes each view.
    audit_time_s = choose_audit_count(len(views), cost.source_count) * excitation_s
    background_time_s += audit_time_s + (worker_count - 1) * len(views) * cost.setup_seconds
    recording_bytes = background_count * len(views) * cost.recording_bytes
    return (
        overhead_s
        + background_count * background_time_s
        + inclusion_sample_count * len(views) * cost.perturbation_seconds,
        excitation_s,
        recording_bytes,
    )


def _estimate_row_bytes(recipe: Recipe, sample: ExpandedScene) -> float:
    scene = sample.scene
    s_array_count = 1 + len(scene.calibration) + bool(recipe.draw_measurement(0)[0])
    solution_bytes = 8 * (s_array_count * count_s_values(scene) + count_field_values(scene))
    geometry_bytes = 32 * scene.view_count * sum(count_channels(scene))
    label_bytes = sum(
        len(zlib.compress(label.tobytes(), 1)) if label.size > 100 else label.nbytes
        for label in compute_labels(sample).values()
    )
    return float(solution_bytes + geometry_bytes + label_bytes + 8 * len(recipe.distributions) + 200)
