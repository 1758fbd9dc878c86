"""The field that a body alone scatters back onto patterns of current, from short solves on the body's own mesh.

The response is G_mn = ∫ J_m · E_n dV, for the pattern J_m and the field E_n that the body scatters from pattern n.
E_n is the difference between two runs on one mesh, with and without the body, so the patterns' own fields cancel.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from emsim.acceleration.bare_body import BareBody, iterate_snapshots
from emsim.acceleration.sensor.lattice import CurrentTransfer, Lattice
from emsim.acceleration.sensor.partition import SIDE_SIGNS, Partition
from emsim.core.constants import MM, Array, Complexes, Floats, Integers
from emsim.fdtd.coefficients import make_constants
from emsim.fdtd.grid import Grid
from emsim.fdtd.kernels.stepper_factory import open_stepper
from emsim.fdtd.mesh.generation import make_grid
from emsim.fdtd.model import Model
from emsim.fdtd.monitors.spectra import TimeRecord, Truncation, choose_sampling_steps, compute_min_step_count
from emsim.fdtd.settings import ACCURACY_SETTINGS
from emsim.fdtd.sources.ports import PortEdges
from emsim.fdtd.sources.pulse import Pulse
from emsim.scene.layout import Layout, Zone
from emsim.scene.solution import ProgressCallback

_CELLS_ACROSS_GAP = 2.6
_STENCIL_GAP_FRACTION = 0.9  # the patterns' stencils reach at most this far into the gap
_MIN_STENCIL_NODES = 3
_TOLERANCE = 1e-3  # of a pattern's response, relative to its peak
_MAX_LENGTH_FACTOR = 8  # times the minimum step count
_CHECK_FREQUENCY_COUNT = 16


@dataclass(frozen=True, eq=False)
class BodyMesh:
    """The mesh of a body without the sensor. It does not depend on the inclusions."""

    partition: Partition

    @cached_property
    def layout(self) -> Layout:
        """The body, with a zone that resolves the gap in place of the sensor."""
        layout, partition = self.partition.body_layout, self.partition
        width_mm = partition.gap_mm / _CELLS_ACROSS_GAP * ACCURACY_SETTINGS[layout.accuracy].cells_across_tumour
        zone = Zone("the sensor", partition.bounds_mm, (layout.background,), width_mm)
        return replace(layout, zones=(*layout.zones, zone), mesh=layout.mesh.replace(time_step_ps=None))

    @cached_property
    def grid(self) -> Grid:
        return make_grid(self.layout)

    @cached_property
    def source_nodes(self) -> Integers:
        """The first and the last node that carry the patterns: (side, axis)."""
        bounds_mm = self.partition.bounds_mm
        reach_mm = bounds_mm + SIDE_SIGNS * _STENCIL_GAP_FRACTION * self.partition.gap_mm
        nodes = []
        for axis, lines in enumerate(self.grid.lines):
            first, last = lines.searchsorted(reach_mm[:, axis]) - (0, 1)
            stencil_first, stencil_last = lines.searchsorted(bounds_mm[:, axis]) + np.array([-2, 1])
            nodes.append((max(first, stencil_first), min(last, stencil_last)))
        absorber_cells = self.grid.absorber_cell_counts
        return np.asarray(np.clip(np.transpose(nodes), absorber_cells[0] + 1, self.grid.shape - absorber_cells[1] - 1))

    @property
    def resolves_gap(self) -> bool:
        """Whether the mesh has enough lines around the sensor to carry the patterns. Explicit lines may not."""
        return bool(np.all(np.diff(self.source_nodes, axis=0) >= _MIN_STENCIL_NODES - 1))


@dataclass(frozen=True, eq=False)
class BodyRecords:
    """For each driven pattern, the reactions (snapshot, pattern) of the runs without and with the body."""

    empty: Sequence[Floats]
    loaded: Sequence[Floats]
    step_s: float

    def count_steps(self, frequencies_hz: Floats) -> int:
        """Return the total number of time steps of the runs with the body."""
        return sum(len(record) - 1 for record in self.loaded) * choose_sampling_steps(frequencies_hz, self.step_s)[1]

    def to_arrays(self) -> dict[str, Array]:
        records = np.array([np.concatenate(self.empty), np.concatenate(self.loaded)])
        return {"records": records, "stops": np.cumsum(list(map(len, self.empty))), "step_s": np.array(self.step_s)}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> Self:
        empty, loaded = (np.split(records, arrays["stops"][:-1]) for records in arrays["records"])
        return cls(empty, loaded, float(arrays["step_s"]))

    def compute_responses(self, frequencies_hz: Floats, truncation: int = 0) -> Complexes:
        """Return G as (frequency, driven pattern, pattern). `truncation` selects a shorter taper of the records."""
        pulse, rows = Pulse(frequencies_hz, self.step_s), []
        for empty, loaded in zip(self.empty, self.loaded, strict=True):
            record = _build_record(loaded - empty, frequencies_hz, self.step_s)
            rows.append(
                replace(record, windows=record.windows[:, truncation:]).compute_spectrum(frequencies_hz, Truncation())
            )
        interval_steps = choose_sampling_steps(frequencies_hz, self.step_s)[1]
        difference_gains = 1 - np.exp(-2j * np.pi * frequencies_hz * interval_steps * self.step_s)
        # A positive source signal raises E, so it is a negative current.
        gains = -interval_steps / (difference_gains * pulse.compute_spectrum(frequencies_hz))
        return np.asarray(np.stack(rows, axis=1) * gains[:, None, None])


def _build_record(samples: Floats, frequencies_hz: Floats, step_s: float) -> TimeRecord:
    """Return the record of the differences of `samples`. They lack the slow tail that the absorbing layer leaves."""
    samples = np.diff(samples, axis=0, prepend=0)
    interval_steps = choose_sampling_steps(frequencies_hz, step_s)[1]
    steps = np.arange(len(samples)) * interval_steps
    windows = Pulse(frequencies_hz, step_s).compute_windows(steps, int(steps[-1]))
    return TimeRecord(samples, interval_steps * step_s, windows, pooled_axis=1)


class BodySolver:
    """Drives a body with `patterns` (pattern, edge), which lie on `lattice` in the sensor's frame."""

    def __init__(self, mesh: BodyMesh, lattice: Lattice, patterns: Floats, threads: int) -> None:
        self._mesh, self._threads, self._body = mesh, threads, BareBody(mesh.layout, mesh.grid, threads)
        grid, (first_node, last_node) = mesh.grid, mesh.source_nodes
        target = Lattice([lines[first_node[axis] : last_node[axis] + 1] for axis, lines in enumerate(grid.lines)])
        transfer = CurrentTransfer(lattice.translate_lines(mesh.partition.origin_mm), target)
        currents = transfer.transfer_components(lattice.split_components(patterns))
        edges = target.list_edges() + np.array([0, *first_node])
        lengths_mm, areas_mm2 = grid.get_edge_sizes(edges)
        volumes_m3 = lengths_mm * areas_mm2 * MM**3
        self._ports = [PortEdges(edges, row * lengths_mm * MM, volumes_m3, np.zeros(len(edges)), 1) for row in currents]

    def solve_background(self, driven_count: int, progress: ProgressCallback) -> BodyRecords:
        """Drive the body, without its inclusions, with each of the first patterns until its response has converged."""
        layout = self._mesh.layout.remove_inclusions()
        models = [self._discretise_layout(item) for item in (replace(layout, bodies=()), layout)]
        step_s = min(model.step_s for model in models)
        min_step_count = compute_min_step_count(self._mesh.partition.layout, step_s)
        frequencies_hz, interval_steps = layout.frequencies_hz, choose_sampling_steps(layout.frequencies_hz, step_s)[1]
        check_frequencies_hz = np.linspace(frequencies_hz[0], frequencies_hz[-1], _CHECK_FREQUENCY_COUNT)
        empty_records, loaded_records = [], []
        with ExitStack() as stack:
            runners = [_PatternRunner(replace(model, step_s=step_s), self._threads, stack) for model in models]
            for pattern_index in range(driven_count):
                snapshots = []
                for pair in zip(*(runner.iterate_snapshots(pattern_index) for runner in runners), strict=True):
                    progress(pattern_index / driven_count)
                    snapshots.append(pair)
                    if (step_count := (len(snapshots) - 1) * interval_steps) < min_step_count:
                        continue
                    empty, loaded = np.swapaxes(snapshots, 0, 1)
                    record = _build_record(loaded - empty, frequencies_hz, step_s)
                    estimate = record.estimate_spectrum(check_frequencies_hz, Truncation(), 0)
                    is_converged = estimate.errors.max() <= _TOLERANCE * np.abs(estimate.values).max()
                    if is_converged or step_count >= _MAX_LENGTH_FACTOR * min_step_count:
                        break
                empty_records.append(empty)
                loaded_records.append(loaded)
        return BodyRecords(empty_records, loaded_records, step_s)

    def solve_inclusions(self, background: BodyRecords, progress: ProgressCallback) -> BodyRecords:
        """Drive the whole body with the first patterns, with the time step and the run lengths of its `background`."""
        model, records = self._discretise_layout(self._mesh.layout), []
        with ExitStack() as stack:
            runner = _PatternRunner(replace(model, step_s=background.step_s), self._threads, stack)
            for pattern_index, empty in enumerate(background.empty):
                snapshots = runner.iterate_snapshots(pattern_index)
                records.append(np.array([next(snapshots) for _ in empty]))
                progress((pattern_index + 1) / len(background.empty))
        return replace(background, loaded=records)

    def _discretise_layout(self, layout: Layout) -> Model:
        sources = [(port.edges, port.current_density) for port in self._ports]
        return replace(self._body.discretise_variant(layout), sources=sources, receivers=self._ports)


class _PatternRunner:
    """The stepper of one model, which `stack` closes."""

    def __init__(self, model: Model, threads: int, stack: ExitStack) -> None:
        constants, self._source_gains, self._probe_weights = make_constants(model)
        self._stepper = stack.enter_context(open_stepper(constants, threads, model.layout.device))
        self._model, self._pulse = model, Pulse(model.layout.frequencies_hz, model.step_s)

    def iterate_snapshots(self, pattern_index: int) -> Iterator[Floats]:
        """Yield the reaction of the field with each pattern, from time 0 and without end."""
        self._stepper.reset_state(self._source_gains[pattern_index])
        yield np.zeros(len(self._probe_weights))
        for _, fields in iterate_snapshots(self._model, self._advance_steps):
            yield self._probe_weights @ self._stepper.to_host(fields)

    def _advance_steps(self, start_step: int, stop_step: int) -> Array:
        return self._stepper.advance_time_block(self._pulse.compute_voltages(start_step, stop_step)[:, None])
