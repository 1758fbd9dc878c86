"""Estimates of the work of 3D solves, in cell updates. They depend on neither the machine nor the inclusions."""

import numpy as np

from emsim.core.errors import ResourceError
from emsim.fdtd.grid import Grid
from emsim.fdtd.mesh.generation import make_grid
from emsim.fdtd.subgrid.cost import CostModel
from emsim.fdtd.subgrid.planning import choose_grid
from emsim.scene.layout import Layout
from emsim.simulation.expansion import ExpandedScene
from emsim.simulation.method_plan import SolveContext

SAMPLES_PER_SETUP = 100
"""The number of a dataset's samples that are assumed to share a set-up. The true count must not affect a sample."""
DISCRETISATION_UPDATES_PER_CELL = 500
_LENGTH_FACTOR = 1.5  # a typical step count over the least
_INCLUSION_FRACTION = 0.5  # of the samples of a dataset that has zones
_PERTURBATION_COST_FRACTION = 1 / 25  # of a full solve


def estimate_run_updates(layout: Layout, grid: Grid) -> float:
    """Return the cost of typical runs of all ports of `layout`."""
    return _LENGTH_FACTOR * CostModel(layout).estimate_cost(grid)


def estimate_single_mesh_updates(expanded: ExpandedScene, context: SolveContext, with_subgrids: bool = False) -> float:
    """Return the cost of one sample for `FdtdDriver`, from the first view and one other.

    The search for subgrids can take seconds, so it is made only `with_subgrids`.
    """
    costs = []
    for layout in dict.fromkeys([expanded.views[0], expanded.views[len(expanded.views) // 3]]):
        try:
            grid = choose_grid(layout, bool(context.get_peers)) if with_subgrids else make_grid(layout)
        except ResourceError:
            return np.inf
        costs.append(estimate_run_updates(layout, grid) + DISCRETISATION_UPDATES_PER_CELL * grid.cell_count)
    background_count = 1 + ("empty" in expanded.scene.calibration)
    if context.get_peers and layout.zones:
        solve_count = background_count / SAMPLES_PER_SETUP + _PERTURBATION_COST_FRACTION
    else:
        solve_count = background_count + bool(layout.zones) * (_INCLUSION_FRACTION if context.draw_sample else 1)
    return float(np.mean(costs)) * len(expanded.views) * solve_count
