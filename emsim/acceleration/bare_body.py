"""The solve of a body without its antennas, which the equivalent sources and the sensor model drive differently."""

from collections.abc import Callable, Iterator
from itertools import count

from emsim.core.constants import Array
from emsim.fdtd.dielectrics.dispersion_correction import compute_permittivity_scales
from emsim.fdtd.grid import Grid
from emsim.fdtd.model import Model, discretise_on_grid
from emsim.fdtd.monitors.spectra import choose_sampling_steps
from emsim.scene.layout import Layout


class BareBody:
    """The grid of a body's `background`. Its variants share that grid and its correction of the dispersion."""

    def __init__(self, background: Layout, grid: Grid, threads: int) -> None:
        self.grid, self.threads = grid, threads
        self._permittivity_scales = compute_permittivity_scales(background, grid)

    def discretise_variant(self, layout: Layout) -> Model:
        """Discretise the background with inclusions added, or with bodies removed."""
        return discretise_on_grid(layout, self.grid, self.threads, self._permittivity_scales)


def iterate_snapshots(model: Model, advance_steps: Callable[[int, int], Array]) -> Iterator[tuple[int, Array]]:
    """Yield the step count and the probes' fields, on the device, at each snapshot after time 0 and without end.

    `advance_steps(start, stop)` drives one time block, and returns the probes' fields as (step, probe).
    """
    block_steps, snapshot_steps = choose_sampling_steps(model.layout.frequencies_hz, model.step_s)
    for step_count in count(block_steps, block_steps):
        traces = advance_steps(step_count - block_steps, step_count)
        if step_count % snapshot_steps == 0:
            yield step_count, traces[-1]
