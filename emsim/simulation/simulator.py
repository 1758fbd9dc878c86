"""Solves one scene with the solver that it names."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from threadpoolctl import ThreadpoolController

from emsim.core.batching import Batcher
from emsim.core.constants import MM
from emsim.core.devices import parse_device, resolve_device
from emsim.core.machine import get_core_count
from emsim.scene.solution import ProgressCallback, ignore_progress
from emsim.simulation.background_cache import BackgroundCache
from emsim.simulation.expansion import expand_scene
from emsim.simulation.labels import compute_label_axes, compute_labels
from emsim.simulation.method_plan import SolveContext
from emsim.simulation.near_field_2d import add_near_field
from emsim.simulation.result import Result
from emsim.simulation.result_size import require_result_memory
from emsim.simulation.scene import Scene

if TYPE_CHECKING:
    from emsim.simulation.fdtd_driver import PeerSource

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Simulator:
    """The immutable settings with which scenes are solved, and the cache that successive solves share."""

    threads: int | None = None
    """The thread count of a 3D solve. The default is the number of cores."""
    checkpoints: Path | None = None
    """The directory in which each finished 3D excitation is stored, if any."""
    backgrounds: Path | None = None
    """The directory of the shared backgrounds. The default is a temporary directory that the cache owns."""
    device: str = "auto"
    background_cache: BackgroundCache = field(default_factory=BackgroundCache)
    blas_controller: ThreadpoolController = field(default_factory=ThreadpoolController)
    batcher: Batcher = field(default_factory=Batcher)

    def __post_init__(self) -> None:
        resolve_device(self.device)  # raises before any solve if the device is not available

    def simulate(
        self,
        scene: Scene,
        progress: ProgressCallback = ignore_progress,
        peers: "PeerSource | None" = None,
        draw_sample: Callable[[int], Scene] | None = None,
    ) -> Result:
        """Solve `scene`. `peers` returns other scenes with the same background, and enables perturbation solves.

        `draw_sample` returns any sample of the scene's dataset, and enables methods whose set-up the samples share.
        """
        device = parse_device(self.device)
        scene.require_solvable()
        require_result_memory(scene)
        # With one BLAS thread, the order of summation does not depend on the core count.
        with self.blas_controller.limit(limits=1):
            expanded = expand_scene(scene, device)
            labels = compute_labels(expanded)
            start_time_s = time.perf_counter()
            if scene.solver == "mom":  # each solver is imported only for the scenes that use it
                from emsim.mom.solver import solve_layout

                solution = solve_layout(expanded.layout, progress, scene.shortcuts, self.batcher)
                solution = add_near_field(solution, expanded.layout)
            else:
                from emsim.simulation.methods import solve_3d_scene

                thread_count = self.threads or get_core_count()
                context = SolveContext(
                    thread_count, self.checkpoints, self.backgrounds, self.background_cache, peers, draw_sample
                )
                solution = solve_3d_scene(expanded, context, progress)
            elapsed_s = time.perf_counter() - start_time_s
        _logger.debug("Solved with %s on %s in %.3f s: %s", scene.solver, device, elapsed_s, solution.quality)
        label_axes_m = {name: axis * MM for name, axis in zip("xyz", compute_label_axes(expanded), strict=False)}
        exposure = {f"sar_{key}": values.reshape(-1, *values.shape[-2:]) for key, values in solution.exposure.items()}
        return Result(
            scene=scene,
            frequency_hz=expanded.layout.frequencies_hz,
            s=solution.s.astype(np.complex64),
            quantity=solution.quantity,
            quality=solution.quality | {"on_gpu": device == "cuda"},
            labels=labels | exposure,
            geometry=solution.geometry,
            label_axes_m=label_axes_m,
            fields=dict(solution.fields),
            field_axes=solution.field_axes,
            currents=solution.currents,
            solver_seconds=elapsed_s,
            references={name: s.astype(np.complex64) for name, s in solution.references.items()},
        )
