"""The mesh check of a dataset's sample, by the method that solves the dataset."""

from collections.abc import Callable

import numpy as np

from emsim.core.constants import Complexes
from emsim.core.devices import Device
from emsim.simulation.expansion import expand_scene
from emsim.simulation.mesh_check import ASSUMED_ORDERS, check_mesh, estimate_check_cost
from emsim.simulation.mesh_refinement import REFINEMENT_RATIO, estimate_mesh_error, refine_scene
from emsim.simulation.method_plan import MethodPlan
from emsim.simulation.scene import Scene
from emsim.simulation.simulator import Simulator


def _choose_sample_plan(draw_sample: Callable[[int], Scene], index: int, shares_background: bool) -> MethodPlan | None:
    if (scene := draw_sample(index)).solver != "fdtd":
        return None
    from emsim.simulation.methods import choose_plan  # 2D scenes do not import the FDTD solver

    choice = choose_plan(expand_scene(scene), draw_sample, shares_background)
    return choice[1] if choice else None


def estimate_planned_check_cost(
    draw_sample: Callable[[int], Scene], index: int, shares_background: bool
) -> float | None:
    """Return the cost of checking a sample, in samples, or None if it is solved on one mesh of the whole scene."""
    if not (plan := _choose_sample_plan(draw_sample, index, shares_background)):
        return None
    finer_setup_cost = REFINEMENT_RATIO**4 * plan.setup_update_count / max(plan.sample_update_count, 1)
    return estimate_check_cost(expand_scene(draw_sample(index)).layout) + finer_setup_cost


def check_sample_mesh(
    draw_sample: Callable[[int], Scene], index: int, shares_background: bool, thread_count: int, device: Device
) -> dict[str, float]:
    """Return the errors of `check_mesh`. A method with its own meshes solves all ports and views on finer ones."""
    if not _choose_sample_plan(draw_sample, index, shares_background):
        return check_mesh(draw_sample(index), thread_count, device, index)

    def solve_quantities(ratio: float) -> dict[str, Complexes]:
        def draw_refined_sample(other_index: int) -> Scene:
            return refine_scene(draw_sample(other_index).replace(calibration=("twin",)), ratio)

        result = Simulator(thread_count, device=device).simulate(
            draw_refined_sample(index), draw_sample=draw_refined_sample
        )
        transmission = result.s * (1 - np.eye(result.s.shape[-1]))
        return {"s": result.s, "signal": result.s - result.references["twin"], "transmission": transmission}

    coarse, fine = solve_quantities(1), solve_quantities(REFINEMENT_RATIO)
    return {
        name: estimate_mesh_error(
            float(np.linalg.norm(values - coarse[name]) / np.linalg.norm(values)),
            REFINEMENT_RATIO,
            ASSUMED_ORDERS["fdtd"],
            is_coarser_mesh=True,
        )
        for name, values in fine.items()
        if values.any()
    }
