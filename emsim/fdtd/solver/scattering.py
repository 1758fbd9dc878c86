"""The S-matrix of a model: each source is excited until its column of S and the recorded fields have converged."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from threading import Event
from typing import IO, Self

import numpy as np

from emsim.core.constants import MM, Array, Complexes, Floats, Integers
from emsim.core.errors import InputError
from emsim.fdtd.grid import Grid, get_edge_nodes
from emsim.fdtd.kernels.stepper_factory import choose_run_concurrency
from emsim.fdtd.model import Model
from emsim.fdtd.monitors.field_results import FieldRecorder
from emsim.fdtd.monitors.spectra import compute_min_step_count
from emsim.fdtd.monitors.surface_currents import CURRENT_KEY, build_surface_currents
from emsim.fdtd.monitors.zone_monitor import FieldDecayMonitor
from emsim.fdtd.settings import ACCURACY_SETTINGS
from emsim.fdtd.solver.checkpoints import compute_digest, load_or_compute_arrays
from emsim.fdtd.solver.excitation import Excitation, is_differential
from emsim.fdtd.solver.port_response import PortResponse
from emsim.fdtd.solver.terminations import Terminations, compute_error_gain
from emsim.fdtd.sources.ports import PortEdges
from emsim.fdtd.subgrid.stepper import open_port_stepper
from emsim.scene.layout import Layout
from emsim.scene.network_quality import compute_network_quality
from emsim.scene.solution import ProgressCallback, Solution, ignore_progress

_logger = logging.getLogger(__name__)

MAX_STEP_COUNT = 5_000_000
_MAX_RINGDOWN_PERIODS = 400  # at mid-band; by then, the ring-down filter has all its taps
_TOLERANCE_SAFETY_FACTOR = 2  # divides the tolerance, so that the same step count also converges with a tumour
_MAX_ZONE_TOLERANCE = 6e-3  # of a zone's peak field; above it, echoes are unconverged at any accuracy

ColumnArrays = dict[str, Array]
"""The results of one excitation: "s", "error", "steps", "shorter", "is_forecast", and its field results."""

ExtractorFactory = Callable[[FieldRecorder], Callable[[PortResponse], None]]
"""May register further regions with the monitor. The callback that it returns reads them after each excitation."""

ExtraThreadCounter = Callable[[], int]
"""Returns the number of additional threads that a run may currently use."""


@dataclass(frozen=True)
class FdtdSolution(Solution):
    step_counts: tuple[int, ...] = ()
    """The number of time steps of each excitation."""
    is_forecast: tuple[bool, ...] = ()
    truncation_changes: Complexes | None = None
    """The change of S at each of two truncations of the record: (truncation, frequency, receiver, transmitter)."""


def compute_checked_min_steps(layout: Layout, grid: Grid, step_s: float) -> int:
    """Return an excitation's minimum step count. Raise InputError above MAX_STEP_COUNT, unless mesh.steps is set."""
    step_count = compute_min_step_count(layout, step_s)
    if step_count > MAX_STEP_COUNT and not layout.mesh.steps:
        cause = f"limits the time step to {step_s * 1e12:.3g} ps, so that a run would take over {step_count:,} steps"
        raise InputError(grid.limiting_feature, cause, "Check its size, or make it larger.")
    return step_count


def compute_max_step_count(layout: Layout, step_s: float, min_step_count: int) -> int:
    """Return the step count at which an excitation ends, whether or not it has converged."""
    max_ringdown_steps = int(_MAX_RINGDOWN_PERIODS / (layout.frequencies_hz[[0, -1]].mean() * step_s))
    return layout.mesh.max_steps or min(min_step_count + max_ringdown_steps, MAX_STEP_COUNT)


def count_min_steps(model: Model) -> int:
    """Return an excitation's minimum step count, and apply `compute_checked_min_steps` to each grid of `model`."""
    coarse_count, *_ = (compute_checked_min_steps(model.layout, part.grid, part.step_s) for part in model.list_parts())
    return coarse_count


class FdtdSolver:
    """Owns the stepper and the field recorder of one model, and runs any number of excitations on them."""

    def __init__(
        self,
        model: Model,
        thread_count: int,
        create_extractor: ExtractorFactory | None = None,
        count_extra_threads: ExtraThreadCounter = int,
    ) -> None:
        self._thread_count, self._count_spare_threads = thread_count, count_extra_threads
        layout = model.layout
        self.model, self._min_step_count = model, count_min_steps(model)
        self._max_step_count = compute_max_step_count(layout, model.step_s, self._min_step_count)
        self._tolerance = ACCURACY_SETTINGS[layout.accuracy].convergence_tolerance / compute_error_gain(model)
        self._expected_step_count = self._min_step_count
        self.recorder = FieldRecorder(model, layout.fields) if layout.fields else None
        self._extract_fields = create_extractor(self.recorder) if create_extractor and self.recorder else None
        self.stepper, self._source_gains, self._voltage_weights = open_port_stepper(model, thread_count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stepper.__exit__()

    @cached_property
    def cache_key(self) -> str:
        """A digest of all inputs that determine the results."""
        layout = self.model.layout
        constants = [
            array for grid in self.stepper.list_constants() for array in grid._replace(source_gains=np.empty(0))
        ]
        zone_bounds = [zone.bounds_mm for zone in layout.zones]
        settings = (
            layout.frequencies_hz,
            layout.fields,
            layout.mesh.steps,
            self._min_step_count,
            self._max_step_count,
            self._tolerance,
            is_differential(layout),
        )
        return compute_digest(
            [*constants, self._source_gains, self._voltage_weights, *zone_bounds, *settings, layout.device]
        )

    def create_zone_monitor(
        self, blocks: Integers | None = None, recording_file: IO[bytes] | None = None
    ) -> FieldDecayMonitor:
        """Create the monitor of field decay in the zones. It also records `blocks` to `recording_file`, if given."""
        model, tolerance = self.model, min(3 * self._tolerance, _MAX_ZONE_TOLERANCE)
        return FieldDecayMonitor(
            model.layout, model.grid, model.reduced_grid, self.stepper, tolerance, blocks, recording_file
        )

    def excite_source(
        self,
        source_index: int,
        report_progress: ProgressCallback,
        step_count: int | None = None,
        min_step_count: int = 0,
        zone_monitor: FieldDecayMonitor | None = None,
    ) -> ColumnArrays:
        """Run one excitation and return its results.

        With `step_count` it takes exactly that many steps, converged or not. Otherwise it takes at least
        `min_step_count` steps, and continues until S and the fields have converged.
        """
        layout, recorder = self.model.layout, self.recorder
        step_count = layout.mesh.steps or step_count
        zone_monitor = zone_monitor or (
            self.create_zone_monitor() if layout.zones and not step_count and not min_step_count else None
        )
        self.stepper.reset_state(self._source_gains[source_index])
        step_limits = (
            (step_count, step_count) if step_count else (min_step_count or self._min_step_count, self._max_step_count)
        )
        excitation = Excitation(
            self.model,
            self.stepper,
            self._voltage_weights,
            source_index,
            recorder.monitor if recorder else None,
            zone_monitor,
            step_limits,
            self._tolerance / (_TOLERANCE_SAFETY_FACTOR if is_differential(layout) and not min_step_count else 1),
        )
        expected_step_count = step_count or max(step_limits[0], self._expected_step_count)

        def report_step(completed_steps: int) -> None:
            self.stepper.thread_count = self._thread_count + self._count_spare_threads()
            report_progress(min(completed_steps / expected_step_count, 0.99))

        estimate = excitation.run_until_converged(report_step)
        self._expected_step_count, response = excitation.step_count, estimate.response
        error = estimate.error if excitation.step_count >= self._min_step_count else max(estimate.error, 1.0)
        _logger.debug("Source %d: %d steps, relative error %.2g", source_index, excitation.step_count, error)
        if error > self._tolerance and excitation.has_stopped_early and estimate.field_filter:
            # The filter's own steps revealed an error, and the running sums cannot be resumed.
            return self.excite_source(source_index, report_progress, min_step_count=excitation.step_count)
        column = {
            "s": estimate.s.values,
            "is_forecast": np.array(estimate.is_extrapolated),
            "error": np.array(error),
            "steps": np.array(excitation.step_count),
            "shorter": estimate.s.changes,
        }
        if recorder:
            if not layout.changes_terminations:  # otherwise the results need the fields of all excitations
                column |= recorder.collect_results(response.compute_s(recorder.axes["frequency"]), source_index)
            if self._extract_fields:
                self._extract_fields(response)
        return column


def solve_model(
    model: Model,
    thread_count: int = 1,
    step_counts: Sequence[int] | None = None,
    report_progress: ProgressCallback = ignore_progress,
    checkpoint_directory: Path | None = None,
    create_extractor: ExtractorFactory | None = None,
    min_step_counts: Sequence[int] | None = None,
    count_extra_threads: ExtraThreadCounter = int,
) -> FdtdSolution:
    """Return the S-matrix and the field results of `model`.

    `step_counts` (exact) and `min_step_counts` have one value for each source, where 0 means no constraint.
    """
    source_count, field_axes = len(model.sources), {}
    terminations = Terminations(model, create_extractor) if model.layout.changes_terminations else None
    if terminations and model.layout.fields:
        create_extractor = terminations.create_extractor
    # The extractor writes to one shared object, so its excitations run sequentially.
    concurrency = (
        1
        if create_extractor
        else min(source_count, choose_run_concurrency(model.reduced_grid.cell_count, model.layout.device))
    )
    progress_fractions, columns, stop_event = [0.0] * source_count, dict[int, ColumnArrays](), Event()

    def report_source_progress(source_index: int, fraction: float) -> None:
        if stop_event.is_set():
            raise CancelledError
        progress_fractions[source_index] = fraction
        if source_index % concurrency == 0:
            report_progress(sum(progress_fractions) / source_count)

    def excite_sources(first_source_index: int) -> None:
        with FdtdSolver(model, thread_count, create_extractor, count_extra_threads) as solver:
            field_axes.update(solver.recorder.axes if solver.recorder else {})
            for source_index in range(first_source_index, source_count, concurrency):
                step_limits = (
                    step_counts[source_index] if step_counts else None,
                    min_step_counts[source_index] if min_step_counts else 0,
                )
                compute_column = partial(
                    solver.excite_source, source_index, partial(report_source_progress, source_index), *step_limits
                )
                if checkpoint_directory and not create_extractor:
                    compute_column = partial(
                        load_or_compute_arrays,
                        checkpoint_directory / f"{compute_digest([solver.cache_key, source_index, step_limits])}.npz",
                        compute_column,
                    )
                columns[source_index], progress_fractions[source_index] = compute_column(), 1

    with ThreadPoolExecutor(concurrency) as pool:
        worker_results = pool.map(excite_sources, range(1, concurrency))
        try:
            excite_sources(0)
            list(worker_results)
        finally:  # cancel the other threads, so that Ctrl-C or an error takes effect immediately
            stop_event.set()
    report_progress(1.0)
    ordered_columns = [columns[source_index] for source_index in range(source_count)]
    if not terminations:
        return assemble_solution(model, ordered_columns, field_axes)
    solution = assemble_solution(model, terminations.combine_columns(ordered_columns), field_axes)
    geometry = solution.geometry | terminations.describe_ports()
    return replace(solution, quality=solution.quality | terminations.quality, geometry=geometry)


def solve_column(
    model: Model, source_index: int, thread_count: int, step_count: int | None, min_step_count: int
) -> ColumnArrays:
    """Return the results of one source. If the ports' terminations change, that takes all excitations."""
    if not model.layout.changes_terminations:
        with FdtdSolver(model, thread_count) as solver:
            return solver.excite_source(source_index, ignore_progress, step_count, min_step_count)
    count = len(model.sources)
    run = solve_model(model, thread_count, [step_count or 0] * count, min_step_counts=[min_step_count] * count)
    column = {"error": run.quality["convergence"], "steps": max(run.step_counts), "is_forecast": any(run.is_forecast)}
    return {name: np.array(value) for name, value in column.items()} | {"s": run.s[..., source_index]}


def assemble_solution(model: Model, columns: Sequence[ColumnArrays], field_axes: dict[str, Floats]) -> FdtdSolution:
    """Combine the results of all excitations into one solution, with its quality metrics."""
    layout = model.layout
    stacked_arrays = {name: np.array([column[name] for column in columns]) for name in columns[0]}
    s, truncation_changes = (np.moveaxis(stacked_arrays.pop(name), 0, -1) for name in ("s", "shorter"))
    errors, step_counts, is_forecast = map(stacked_arrays.pop, ("error", "steps", "is_forecast"))
    return FdtdSolution(
        s=s,
        quantity="port waves and E of a plane wave" if layout.plane_wave else "port S-parameters",
        quality={
            "converged": bool(errors.max() <= ACCURACY_SETTINGS[layout.accuracy].convergence_tolerance),
            "convergence": float(errors.max()),
            **({} if layout.plane_wave else compute_network_quality(s)),
            "material_fit_error": float(model.fit.max_relative_errors.max()),
            "cells": model.cell_count,
            "subgrids": len(model.subgrids),
            "steps": int(step_counts.sum()),
            "time_step_s": model.step_s,
        },
        geometry=_describe_receivers(layout, model.grid, model.receivers),
        currents=build_surface_currents(model, stacked_arrays.pop(CURRENT_KEY, None)),
        fields=stacked_arrays,
        field_axes=field_axes,
        step_counts=tuple(step_counts.tolist()),
        is_forecast=tuple(is_forecast.tolist()),
        truncation_changes=truncation_changes,
    )


def _describe_receivers(layout: Layout, grid: Grid, receivers: Sequence[PortEdges]) -> dict[str, Floats]:
    """Return the position (m), axis and reference impedance (ohms) of each receiver."""
    positions_mm = [
        np.mean([layout.ports[name].get_bounds() for name in feed], axis=(0, 1)) for feed in layout.feed_port_names
    ]
    directions = [layout.ports[feed[0]].get_direction() for feed in layout.feed_port_names]
    if layout.plane_wave:
        probe = receivers[-1]
        positions_mm.append(
            grid.get_node_positions(get_edge_nodes(probe.edges[probe.voltage_weights > 0])).mean(axis=(0, 1))
        )
        directions.append(np.eye(3)[layout.plane_wave.axis_indices[1]])
    return {
        "port_position_m": np.array(positions_mm) * MM,
        "port_axis": np.array(directions),
        "reference_impedance_ohm": np.array([receiver.impedance_ohm for receiver in receivers]),
    }
