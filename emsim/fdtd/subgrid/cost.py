"""The cost of a grid with its subgrids, and the time steps that minimise it."""

from collections.abc import Sequence

import numpy as np

from emsim.core.constants import LIGHT_SPEED, MM, Floats
from emsim.fdtd.grid import Grid
from emsim.fdtd.kernels.lanes import LANES
from emsim.fdtd.model import fit_materials
from emsim.fdtd.monitors.spectra import compute_min_step_count
from emsim.fdtd.propagation import PropagationMedia, get_centre_frequency_hz
from emsim.fdtd.settings import ACCURACY_SETTINGS
from emsim.geometry.base import find_overlaps
from emsim.scene.layout import Layout

SWEEP_STEPS = 8
"""The coarse steps in one time-skewed sweep. The tile that contains a box is wider than it by this many rows."""

# Costs in cell updates of the plain solver, which `benchmarks/subgrids.py costs` measures.
_STREAMED_CELL_COST = 2  # of a cell that is updated once in each sweep, and has left the L2 cache by the next
_CACHED_CELL_COUNT = 4e4  # that fit in the L2 cache
_INTERFACE_EDGE_COST = 2
_CALL_COST = 2e4  # of starting a subgrid's substeps from Python


class CostModel:
    """Estimates the cost of solving one layout on any grid, without discretising it."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        permittivities = dict(zip(layout.materials, fit_materials(layout).coefficients[:, 0], strict=True))
        regions: list[tuple[Floats, tuple[str, ...]]] = [
            (np.array([[-np.inf] * 3, [np.inf] * 3]), (layout.background,))
        ]
        regions += [(zone.bounds_mm, zone.materials) for zone in layout.zones]
        regions += [
            (body.geometry.get_extended_bounds(), body.mixture_table.materials)
            for body in layout.background_bodies
            if not body.is_metal
        ]
        self._region_bounds = np.array([bounds for bounds, _ in regions])
        self._min_permittivities = np.array([min(permittivities[name] for name in names) for _, names in regions])
        step_s = 1e-3 / layout.frequencies_hz[-1]
        self._duration_s = compute_min_step_count(layout, step_s) * step_s * len(layout.feed_port_names)

    def estimate_cost(self, grid: Grid) -> float:
        """Return the cell updates of the shortest possible solve of all ports, with each step at the Courant limit."""
        step_s, substep_counts = choose_time_step(
            self._layout, grid, list(map(self._estimate_step_s, grid.list_grids()))
        )
        return float(_estimate_step_cost(grid, substep_counts) * self._duration_s / step_s)

    def _estimate_step_s(self, grid: Grid) -> float:
        """Return the Courant limit of the smallest cells in the fastest material that may lie in `grid`."""
        permittivity = self._min_permittivities[find_overlaps(self._region_bounds, grid.get_interior_bounds())].min()
        wavenumber = np.linalg.norm([1 / np.diff(lines).min() for lines in grid.lines])
        return float(np.sqrt(permittivity) * MM / (LIGHT_SPEED * wavenumber))


def _estimate_step_cost(grid: Grid, substep_counts: Sequence[int]) -> float:
    """Return the cost in cell updates of one step of `grid`, with the substeps of its subgrids."""
    nx, ny, chunk_count = grid.chunk_shape
    is_streamed_row, cost = np.zeros((nx, ny) if grid.boxes else (0, 0), bool), float(nx * ny * chunk_count * LANES)
    for box, substep_count in zip(grid.boxes, substep_counts, strict=True):
        (low_i, low_j, _), (high_i, high_j, _) = box.node_bounds
        is_streamed_row[low_i : high_i + SWEEP_STEPS, low_j : high_j + SWEEP_STEPS] = True
        cell_count = float(np.prod(box.grid.chunk_shape, dtype=float)) * LANES
        edge_count = 4 * float(np.dot(box.grid.shape, np.roll(box.grid.shape, 1)))
        substep_cost = cell_count + _estimate_streaming_cost(cell_count) + _INTERFACE_EDGE_COST * edge_count
        cost += _CALL_COST + substep_count * substep_cost
    return cost + _estimate_streaming_cost(float(is_streamed_row.sum()) * chunk_count * LANES)


def _estimate_streaming_cost(cell_count: float) -> float:
    return (_STREAMED_CELL_COST - 1) * max(cell_count - _CACHED_CELL_COUNT, 0)


def choose_time_step(
    layout: Layout, grid: Grid, stable_steps_s: Sequence[float], is_fixed: bool = False
) -> tuple[float, list[int]]:
    """Return the cheapest coarse step in seconds, and each subgrid's substep count.

    `stable_steps_s` has the largest step of each grid. With `is_fixed`, the coarse step is `stable_steps_s[0]`.
    """
    max_step_s, *fine_steps_s = stable_steps_s

    def count_substeps(step_s: float) -> list[int]:
        return [int(np.ceil(step_s / fine_step_s - 1e-9)) for fine_step_s in fine_steps_s]

    if not is_fixed and grid.boxes:
        max_step_s = min(max_step_s, _compute_accurate_step_s(layout, grid))
        multiples_s = [max_step_s // step_s * step_s for step_s in fine_steps_s if step_s <= max_step_s]
        max_step_s = min(
            [max_step_s, *multiples_s], key=lambda step_s: _estimate_step_cost(grid, count_substeps(step_s)) / step_s
        )
    return max_step_s, count_substeps(max_step_s)


def _compute_accurate_step_s(layout: Layout, grid: Grid) -> float:
    """Return the coarse step Δt at which the interfaces absorb `convergence_tolerance` of a wave's power.

    A wave of angular frequency ω loses about the fraction (ωΔt)² / 12. The near field of a dipole raises that by
    1 + (kR)⁻² + (kR)⁻⁴ at the distance R, for the background's wavenumber k. R is the mean half-width of a box.
    """
    frequencies_hz = np.array([get_centre_frequency_hz(layout.frequencies_hz), layout.frequencies_hz[-1]])
    media = PropagationMedia.from_layout(layout)
    radius_mm = min(np.ptp(box.grid.get_interior_bounds(), axis=0).mean() / 2 for box in grid.boxes)
    phases = np.abs([media.compute_background_wavenumber(frequency_hz) for frequency_hz in frequencies_hz]) * radius_mm
    loss_rates = (2 * np.pi * frequencies_hz) ** 2 / 12 * (1 + phases**-2 + phases**-4)
    return float(np.sqrt(ACCURACY_SETTINGS[layout.accuracy].convergence_tolerance / loss_rates.max()))
