"""Solves one sample of a recipe, and builds its stored row."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from emsim.core.errors import ConvergenceError
from emsim.datasets.recipes.applicability import encode_optional
from emsim.datasets.recipes.recipe import Recipe
from emsim.datasets.storage.rows import Row, make_row
from emsim.scene.solution import ProgressCallback, ignore_progress, scale_progress
from emsim.simulation.labels import collect_seeded_values
from emsim.simulation.result import Result
from emsim.simulation.simulator import Simulator


@dataclass(frozen=True)
class SolvedSample:
    row: Row
    result: Result
    solver_seconds: float


def solve_sample(
    recipe: Recipe, index: int, simulator: Simulator, progress: ProgressCallback = ignore_progress
) -> SolvedSample:
    """Solve sample `index`, and apply the recipe's measurement effects.

    If those displace the antennas or change the liquid, both the nominal and the displaced scene are solved.
    """
    scene, parameters, labels = recipe.draw_sample(index)
    measurement, measurement_parameters = recipe.draw_measurement(index)
    displaced_scene = scene
    if measurement:
        displaced_scene, measurement_parameters["measurement.offset_mm"] = measurement.apply_position_error(
            scene, recipe.seed, index
        )
        displaced_scene, offset_c = measurement.apply_temperature_error(displaced_scene, recipe.seed, index)
        if "temperature_c" in recipe.solved_measurement_keys:
            measurement_parameters["measurement.temperature_offset_c"] = np.array(offset_c)
    progress_fraction = 1 if displaced_scene is scene else 0.5
    result = displaced_result = simulator.simulate(
        scene,
        scale_progress(progress, 0, progress_fraction),
        partial(recipe.list_peer_scenes, index) if recipe.shares_backgrounds else None,
        lambda other_index: recipe.draw(other_index)[0],
    )
    solver_seconds = result.solver_seconds
    if displaced_scene is not scene:
        displaced_result = simulator.simulate(
            displaced_scene,
            scale_progress(progress, progress_fraction, progress_fraction),
            draw_sample=lambda other_index: recipe.draw(other_index)[0],
        )
        solver_seconds += displaced_result.solver_seconds
    seeded_values = collect_seeded_values(scene, recipe.has_one_phantom_kind)
    row = make_row(result, seeded_values | parameters | measurement_parameters)
    row |= {f"labels/{name}": value for name, value in labels.items()}
    applicability = recipe.applicability
    if any(
        key_path[0] == "nodes" and applicability.may_be_absent(key_path, copy_index)
        for key_path, copy_index in applicability.iterate_lesions()
    ):
        is_occupied = np.isfinite(row["labels/node_long_axis_m"])
        row |= {
            name: encode_optional(row[name], is_occupied) for name in ("labels/node_metastatic", "labels/node_parent")
        }
    if measurement:
        displaced_row = make_row(displaced_result, {})
        measured_s = measurement.apply_drift_and_noise(displaced_row["s"], recipe.seed, index, result.frequency_hz)
        row |= {"s_clean": row["s"], "s": measured_s}
        row |= {"s_displaced": displaced_row["s"]} if recipe.solved_measurement_keys else {}
        row |= {name: np.asarray(row[name] & displaced_row[name]) for name in ("quality/converged", "quality/usable")}
    if not np.isfinite(row["s"]).all():
        raise ConvergenceError("s", "is not finite", "Check the scene with `emsim simulate --sample`.")
    return SolvedSample(row, result, solver_seconds)
