"""The interface between the choice of a 3D method and the methods."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from emsim.scene.layout import Layout
from emsim.scene.solution import ProgressCallback, Solution
from emsim.simulation.background_cache import BackgroundCache
from emsim.simulation.scene import Scene

if TYPE_CHECKING:  # 2D scenes do not import the FDTD solver
    from emsim.fdtd.grid import Grid


@dataclass(frozen=True)
class SolveContext:
    """The resources of a solve, and the other samples of its dataset."""

    threads: int
    checkpoint_directory: Path | None
    background_directory: Path | None
    background_cache: BackgroundCache
    get_peers: Callable[[], Sequence[Scene]] | None = None
    """Returns other draws of the inclusions in the same background. They do not depend on the dataset's count."""
    draw_sample: Callable[[int], Scene] | None = None
    """Returns the scene of any sample index of the dataset. It is None for a scene that is solved by itself."""


class MethodPlan(Protocol):
    """One method's plan for one scene. It must not depend on the inclusions, on timings or on what is cached."""

    @property
    def update_count(self) -> float:
        """The estimated cost of this sample in cell updates, with its share of the work that samples have in common."""

    @property
    def setup_update_count(self) -> float:
        """The whole cost of the work that samples have in common, of which `update_count` has a share."""

    @property
    def sample_update_count(self) -> float:
        """The cost of this sample without that share."""

    @property
    def sample_mesh(self) -> "tuple[Layout, Grid]":
        """The layout and the grid on which a sample spends its time. A forecast times a few steps on them."""

    def estimate_memory_bytes(self) -> float:
        """Return the peak memory of a sample's solve."""

    def solve_scene(self, progress: ProgressCallback) -> Solution | None:
        """Return the solution, or None if the method's error estimate exceeds its bound.

        The quality metrics must be those of `FdtdDriver`, and "method_error", the estimated relative error.
        """
