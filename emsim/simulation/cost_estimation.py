"""Estimates a scene's solve time on this machine from short trial runs."""

import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from emsim.acceleration.audit import compute_relative_error, is_within_cost_limit, list_paddings, select_padding
from emsim.acceleration.edge_sources import EdgeDriver
from emsim.acceleration.perturbation import (
    Background,
    SubdomainPadding,
    estimate_perturbation_seconds,
    solve_perturbation,
)
from emsim.core.devices import Device
from emsim.core.errors import EmsimError
from emsim.fdtd.dielectrics.dispersion_correction import compute_permittivity_scales
from emsim.fdtd.grid import Grid
from emsim.fdtd.kernels.stepper import TIME_BLOCK_STEPS, Stepper
from emsim.fdtd.model import Model, discretise_on_grid
from emsim.fdtd.monitors.spectra import choose_sampling_steps
from emsim.fdtd.monitors.zone_monitor import FieldRecording, find_zone_blocks
from emsim.fdtd.solver.scattering import FdtdSolver, compute_checked_min_steps
from emsim.fdtd.subgrid.discretisation import discretise_cheapest
from emsim.mom.pixels import choose_pixel_size_mm
from emsim.mom.sweep import MIN_INTERPOLATED_FREQUENCIES
from emsim.scene.layout import Layout
from emsim.scene.solution import ignore_progress
from emsim.simulation.expansion import expand_scene
from emsim.simulation.scene import Scene
from emsim.simulation.simulator import Simulator

_PILOT_CELLS, _PILOT_UPDATES = 4e5, 2e10
_MIN_PILOT_SCALE = 0.4


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def estimate_mom_seconds(scenes: Sequence[Scene], device: Device) -> float:
    """Return the mean solve time of 2D scenes. A long sweep is estimated from its lowest third and 3 frequencies."""
    simulator, first_scene = Simulator(1, device=device), scenes[0]
    frequencies_ghz = first_scene.frequencies.to_hz() / 1e9
    simulator.simulate(first_scene.replace(frequencies={"values_ghz": frequencies_ghz[:1]}))  # loads the kernels
    if len(frequencies_ghz) < MIN_INTERPOLATED_FREQUENCIES and device == "cuda":
        return min(
            measure_seconds(lambda: simulator.batcher.map_batched(simulator.simulate, scenes)) for _ in range(2)
        ) / len(scenes)
    if len(frequencies_ghz) < MIN_INTERPOLATED_FREQUENCIES:
        durations_s: list[float] = []
        for scene in scenes:
            if sum(durations_s) < 3:
                durations_s.append(measure_seconds(partial(simulator.simulate, scene)))
        return float(np.mean(durations_s))
    trial_frequencies_ghz = frequencies_ghz[len(frequencies_ghz) * np.array([1, 3, 5]) // 6]
    mesh = first_scene.mesh.replace(cell_mm=choose_pixel_size_mm(expand_scene(first_scene).layout))
    seconds_per_frequency = (
        measure_seconds(
            lambda: simulator.simulate(
                first_scene.replace(frequencies={"values_ghz": trial_frequencies_ghz}, mesh=mesh)
            )
        )
        / 3
    )
    if not first_scene.shortcuts:
        return seconds_per_frequency * len(frequencies_ghz)
    lowest_third_ghz = np.linspace(frequencies_ghz[0], frequencies_ghz[0] + np.ptp(frequencies_ghz) / 3, 200)
    solve_count = simulator.simulate(
        first_scene.replace(frequencies={"values_ghz": lowest_third_ghz}, calibration=())
    ).quality["solved_frequencies"]
    return float(seconds_per_frequency * min(2.2 * solve_count, len(frequencies_ghz)))


@dataclass(frozen=True)
class FdtdCost:
    """The estimated cost of one view."""

    setup_seconds: float
    excitation_seconds: float
    source_count: int
    perturbation_seconds: float
    """The perturbation solves of all sources."""
    recording_bytes: float

    @property
    def full_solve_seconds(self) -> float:
        return self.setup_seconds + self.source_count * self.excitation_seconds


def estimate_fdtd_cost(
    background: Layout, samples: Sequence[Layout], worst_case_sample: Layout | None, threads: int
) -> FdtdCost:
    """Time perturbation solves of `samples`, with the padding that the audit of `worst_case_sample` would select."""
    duration_s, padding = _run_pilot(background, worst_case_sample, threads)
    start_time = time.perf_counter()
    with FdtdSolver(model := discretise_cheapest(background, threads, bool(samples)), threads) as solver:
        setup_seconds = time.perf_counter() - start_time
        block_step_count = (
            choose_sampling_steps(background.frequencies_hz, model.step_s)[0] if background.zones else TIME_BLOCK_STEPS
        )
        seconds_per_step = _measure_step_seconds(solver.stepper, block_step_count, model.update_count)
    step_count, source_count = duration_s / model.step_s, len(model.sources)
    if not samples:
        return FdtdCost(setup_seconds, seconds_per_step * step_count, source_count, 0, 0)
    perturbation_seconds = [
        estimate_perturbation_seconds(
            layout, model.grid, padding or list_paddings(background)[0], duration_s, source_count, threads
        )
        for layout in (samples[0], *samples)
    ]
    block_count = len(find_zone_blocks(background, model.grid))
    recording_bytes = (
        source_count
        * step_count
        / choose_sampling_steps(background.frequencies_hz, model.step_s)[1]
        * block_count
        * FieldRecording.BLOCK_DTYPE.itemsize
    )
    return FdtdCost(
        setup_seconds,
        seconds_per_step * step_count,
        source_count,
        float(np.mean(perturbation_seconds[1:])),
        recording_bytes,
    )


def measure_update_seconds(layout: Layout, grid: Grid, threads: int) -> float:
    """Return the time of one cell update on `grid`."""
    model = discretise_on_grid(layout, grid, threads, compute_permittivity_scales(layout, grid))
    edge = np.array([[0, *np.floor_divide(grid.shape, 2)]])
    with EdgeDriver(model, edge, threads).stepper as stepper:
        block_step_count = choose_sampling_steps(layout.frequencies_hz, model.step_s)[0]
        return _measure_step_seconds(stepper, block_step_count, grid.cell_count) / grid.cell_count


def _measure_step_seconds(stepper: Stepper, block_step_count: int, cell_count: int) -> float:
    stepper.reset_state(np.zeros(1))
    stepper.advance_steps(np.zeros((1, 1)))  # loads the kernel
    repeat_count = int(np.clip(1e9 / (cell_count * block_step_count), 1, 20))
    return measure_seconds(
        lambda: [stepper.advance_steps(np.zeros((block_step_count, 1))) for _ in range(repeat_count)]
    ) / (repeat_count * block_step_count)


def _run_pilot(
    background: Layout, worst_case_sample: Layout | None, threads: int
) -> tuple[float, SubdomainPadding | None]:
    """Estimate the run's duration (s) and the audit's padding from a run on a coarse mesh."""
    model = discretise_cheapest(background, threads, bool(worst_case_sample))
    if background.mesh.steps:
        return background.mesh.steps * model.step_s, None
    target_scale = (_PILOT_CELLS / model.update_count) ** (1 / 3)
    for scale in np.unique(np.clip([target_scale, 1.5 * target_scale], _MIN_PILOT_SCALE, 1)):
        with suppress(EmsimError):  # the mesh is too coarse to represent the scene
            mesh = background.mesh.replace(refinement=max(background.mesh.refinement * scale, 0.25), time_step_ps=None)
            pilot_model = discretise_cheapest(replace(background, mesh=mesh), threads, bool(worst_case_sample))
            max_step_count = int(_PILOT_UPDATES / pilot_model.update_count)
            if max_step_count > compute_checked_min_steps(pilot_model.layout, pilot_model.grid, pilot_model.step_s):
                pilot_model = replace(
                    pilot_model, layout=replace(pilot_model.layout, mesh=mesh.replace(max_steps=max_step_count))
                )
                if not worst_case_sample:
                    with FdtdSolver(pilot_model, threads) as solver:
                        return float(solver.excite_source(0, ignore_progress)["steps"] * pilot_model.step_s), None
                paddings = [
                    padding
                    for padding in list_paddings(background)
                    if is_within_cost_limit(padding, worst_case_sample, model.grid, model.step_s, threads)
                ]
                return _run_pilot_audit(pilot_model, replace(worst_case_sample, mesh=mesh), paddings, threads)
    return 1.4 * compute_checked_min_steps(model.layout, model.grid, model.step_s) * model.step_s, None


def _run_pilot_audit(
    pilot_model: Model, worst_case_sample: Layout, paddings: Sequence[SubdomainPadding], threads: int
) -> tuple[float, SubdomainPadding]:
    """Audit on the coarse mesh, with the largest padding as the reference in place of a full solve."""
    with FdtdSolver(pilot_model, threads) as solver, tempfile.NamedTemporaryFile() as file:
        blocks = find_zone_blocks(pilot_model.layout, pilot_model.grid)
        duration_s = float(
            solver.excite_source(0, ignore_progress, zone_monitor=solver.create_zone_monitor(blocks, file.file))[
                "steps"
            ]
            * pilot_model.step_s
        )
        file.flush()
        background = Background(
            pilot_model.grid,
            pilot_model.barriers,
            pilot_model.step_s,
            np.ones(1),
            [FieldRecording(Path(file.name), blocks)],
        )
        solve_with_padding = cache(
            lambda padding: solve_perturbation(worst_case_sample, background, padding, [0], threads, ignore_progress)
        )
        padding_index = select_padding(
            paddings,
            lambda padding: compute_relative_error(solve_with_padding(padding), solve_with_padding(paddings[-1])),
        )[0]
    return duration_s, paddings[max(padding_index, 0)]
