"""Chooses the method that solves a 3D scene, and falls back to the next one if a method rejects its own result."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

from emsim.scene.solution import ProgressCallback, Solution
from emsim.simulation.background_cache import BackgroundCache
from emsim.simulation.equivalent_source_plan import plan_equivalent_sources
from emsim.simulation.expansion import ExpandedScene
from emsim.simulation.fdtd_driver import FdtdDriver
from emsim.simulation.method_plan import MethodPlan, SolveContext
from emsim.simulation.scene import Scene
from emsim.simulation.sensor_model_plan import plan_sensor_model

_logger = logging.getLogger(__name__)

PLANNERS: Mapping[str, Callable[[ExpandedScene, SolveContext], MethodPlan | None]] = {
    "equivalent_sources": plan_equivalent_sources,
    "sensor_model": plan_sensor_model,
}
"""By method name, the function that returns the method's plan, or None if it does not apply or saves too little."""


def list_plans(expanded: ExpandedScene, context: SolveContext) -> list[tuple[str, MethodPlan]]:
    """Return the name and the plan of each applicable method, in increasing order of cost."""
    if not expanded.scene.shortcuts:
        return []
    plans = [(name, plan) for name, create_plan in PLANNERS.items() if (plan := create_plan(expanded, context))]
    return sorted(plans, key=lambda item: item[1].update_count)


def choose_plan(
    expanded: ExpandedScene, draw_sample: Callable[[int], Scene] | None = None, shares_background: bool = False
) -> tuple[str, MethodPlan] | None:
    """Return the name and the plan that a solve would try first, for its estimates of cost."""
    context = SolveContext(1, None, None, BackgroundCache(), tuple if shares_background else None, draw_sample)
    return next(iter(list_plans(expanded, context)), None)


def solve_3d_scene(expanded: ExpandedScene, context: SolveContext, progress: ProgressCallback) -> Solution:
    """Solve with the cheapest method that accepts its own error estimate, or else on one mesh of the whole scene."""
    for name, plan in list_plans(expanded, context):
        if solution := plan.solve_scene(progress):
            return _add_method_quality(solution, name)
        _logger.info("The method %s did not meet its error bound, so the next method is used", name)
    driver = FdtdDriver(
        context.threads, context.checkpoint_directory, context.background_directory, context.background_cache
    )
    return _add_method_quality(driver.solve_scene(expanded, progress, context.get_peers), None)


def _add_method_quality(solution: Solution, method_name: str | None) -> Solution:
    """Add the metrics that every 3D sample has, so that the samples of one dataset can use different methods."""
    flags = {f"uses_{name}": name == method_name for name in PLANNERS}
    method_error = solution.quality.get("method_error", solution.quality.get("audit_error", 0.0))
    return replace(solution, quality=solution.quality | flags | {"method_error": method_error})
