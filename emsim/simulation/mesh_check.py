"""The mesh check: the error of one scene's S and of its inclusions' signal, from a solve on a finer mesh."""

from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from emsim.core.constants import Complexes
from emsim.core.devices import Device
from emsim.core.errors import ConvergenceError
from emsim.scene.layout import Layout
from emsim.simulation.expansion import expand_scene
from emsim.simulation.mesh_refinement import NOMINAL_ORDER, REFINEMENT_RATIO, estimate_mesh_error, refine_scene
from emsim.simulation.scene import Scene
from emsim.simulation.simulator import Simulator

ASSUMED_ORDERS = {"fdtd": (1 + NOMINAL_ORDER) / 2, "mom": NOMINAL_ORDER}
"""Two meshes show no order. A 3D scene mixes second-order errors with first-order ones from edges and films."""


def has_inclusions(layout: Layout) -> bool:
    return any(body.is_inclusion for body in layout.bodies)


def estimate_check_cost(layout: Layout) -> float:
    """Return the cost of `check_mesh`, in units of one excitation (3D) or one solve (2D) on the scene's own mesh.

    The finer mesh has r times as many cells along each axis. In 3D it takes r times as many time steps, and in 2D a
    further factor r covers the growth of the transforms and of the iteration count.
    """
    return (1 + REFINEMENT_RATIO ** (3 if layout.probes else 4)) * (1 + has_inclusions(layout))


def check_mesh(scene: Scene, thread_count: int, device: Device, excitation_index: int = 0) -> dict[str, float]:
    """Return the estimated relative errors, in the 2-norm over frequencies and ports, on the mesh of `scene`.

    The keys are "s", "transmission" for the entries between different 3D ports, and "signal" for the change that the
    inclusions make. A quantity that the scene lacks has no key. A 3D scene is solved for one excitation: the one
    nearest to its inclusions, or else number `excitation_index`, counted cyclically through the views and ports.
    """
    scene = scene.replace(fields=None)
    with threadpool_limits(1):
        if scene.solver == "mom":
            simulator, scene = Simulator(thread_count, device=device), scene.replace(calibration=("twin",))
            results = (simulator.simulate(refine_scene(scene, ratio)) for ratio in (1, REFINEMENT_RATIO))
            coarse, fine = ({"s": item.s, "signal": item.s - item.references["twin"]} for item in results)
        else:
            views = expand_scene(scene, device).views
            view, source = _choose_excitation(views, excitation_index)
            coarse, fine = (
                _solve_column(replace(views[view], mesh=refine_scene(scene, ratio).mesh), source, thread_count)
                for ratio in (1, REFINEMENT_RATIO)
            )
    return {
        name: estimate_mesh_error(
            float(np.linalg.norm(values - coarse[name]) / np.linalg.norm(values)),
            REFINEMENT_RATIO,
            ASSUMED_ORDERS[scene.solver],
            is_coarser_mesh=True,
        )
        for name, values in fine.items()
        if values.any()
    }


def _choose_excitation(views: list[Layout], excitation_index: int) -> tuple[int, int]:
    """Return the indices of a view and of a source."""
    from emsim.acceleration.audit import select_worst_case_samples  # 2D scenes do not import the FDTD solver

    source_count = 1 if views[0].plane_wave else len(views[0].feed_port_names)
    if not views[0].plane_wave and has_inclusions(views[0]):
        return select_worst_case_samples([views], 1)[0][:2]
    return excitation_index % len(views), excitation_index % source_count


def _solve_column(layout: Layout, source: int, thread_count: int) -> dict[str, Complexes]:
    """Return the quantities of `check_mesh` for one source, from solves of the whole domain."""
    from emsim.fdtd.settings import ACCURACY_SETTINGS
    from emsim.fdtd.solver.scattering import ColumnArrays, solve_column
    from emsim.fdtd.subgrid.discretisation import discretise_cheapest

    def excite_source(solved_layout: Layout, step_count: int | None = None, min_step_count: int = 0) -> ColumnArrays:
        model = discretise_cheapest(solved_layout, thread_count, shares_background=True)
        column = solve_column(model, source, thread_count, step_count, min_step_count)
        if column["error"] > ACCURACY_SETTINGS[layout.accuracy].convergence_tolerance:
            raise ConvergenceError("a run", "did not converge", "Raise mesh.max_steps.")
        return column

    twin = excite_source(layout.remove_inclusions())
    s = twin["s"]
    if has_inclusions(layout):  # with equal step counts, the truncation errors cancel in the signal
        s = excite_source(layout, None if twin["is_forecast"] else int(twin["steps"]), int(twin["steps"]))["s"]
    quantities = {"s": s, "signal": s - twin["s"]}
    return quantities if layout.plane_wave else quantities | {"transmission": np.delete(s, source, axis=1)}
