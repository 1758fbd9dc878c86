"""The FDTD runs of one antenna in its own frame, which record its equivalent currents as dipole moments.

The equivalent current is the residual of the background medium's wave equation,

    -jωμ0 J = curl curl E - k² E

which vanishes away from the antenna, and includes every model of metal, dielectric, load and source. The runs record
both terms on the right in time, projected on the Lagrange polynomials of a `ChebyshevBox`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from emsim.acceleration.equivalent_sources.interpolation import ChebyshevBox
from emsim.acceleration.equivalent_sources.stiffness import (
    build_stiffness_matrix,
    compute_edge_midpoints_mm,
    compute_edge_volumes_m3,
)
from emsim.acceleration.persistent_cache import Arrays
from emsim.core.constants import MM, Floats, Integers
from emsim.fdtd.coefficients import make_constants
from emsim.fdtd.grid import UNIT_STEPS
from emsim.fdtd.kernels.stepper_factory import open_stepper
from emsim.fdtd.model import Model
from emsim.fdtd.monitors.spectra import TimeRecord, Truncation, choose_sampling_steps, compute_min_step_count
from emsim.fdtd.solver.port_response import ExcitationSource, PortResponse
from emsim.fdtd.sources.pulse import Pulse
from emsim.geometry.base import compute_midpoints
from emsim.scene.solution import ProgressCallback

_MAX_PERIODS = 600  # at mid-band, after which a run ends unconverged
_MONITORED_CHANNEL_COUNT = 48
_WAVES_PER_PATTERN = 12
_SIDE_SIGNS = np.array([[-1], [1]])


class AntennaRunner:
    """Excites an antenna through a port, or with a random current on a box around it."""

    def __init__(self, model: Model, box: ChebyshevBox, threads: int) -> None:
        self.model, self.box, self._threads = model, box, threads
        self.pulse = Pulse(model.layout.frequencies_hz, model.step_s)
        self._block_steps, self.snapshot_steps = choose_sampling_steps(model.layout.frequencies_hz, model.step_s)
        grid = model.grid
        modified_locations = [model.electric_corrections.locations, model.magnetic_corrections.locations]
        nodes = np.concatenate(
            [grid.find_nearest_nodes(model.layout.compute_content_bounds()) + _SIDE_SIGNS]
            + [locations[:, 1:] + step for locations in modified_locations for step in (0, 1)]
        )
        self._window = np.array([nodes.min(axis=0), nodes.max(axis=0)])
        self._sheet = np.array([grid.absorber_cell_counts[0], grid.shape - grid.absorber_cell_counts[1]]) - _SIDE_SIGNS

    @property
    def has_clearance(self) -> bool:
        """Whether the illuminating box lies outside the edges that carry the antenna's equivalent current."""
        return bool(np.all(_SIDE_SIGNS * (self._sheet - self._window) > 0))

    @cached_property
    def sheet_edges(self) -> Integers:
        """The edges on the surface of the illuminating box."""
        edges = _list_box_edges(self._sheet)
        is_on_face = (edges[:, None, 1:] == self._sheet).any(axis=1) & (UNIT_STEPS[edges[:, 0]] == 0)
        return np.asarray(edges[is_on_face.any(axis=1)])

    def compute_sheet_moments(self, pattern_index: int) -> Floats:
        """Return the moment in A·m of each of `sheet_edges`, for a smooth random surface current.

        It is a sum of waves, whose wavenumbers reach the medium's and at least one and a half periods across the box.
        """
        grid, layout, edges = self.model.grid, self.model.layout, self.sheet_edges
        rng, points_mm = np.random.default_rng(pattern_index), compute_edge_midpoints_mm(grid, edges)
        wavenumber = abs(layout.materials[layout.background].compute_wavenumber(layout.frequencies_hz[-1])) * MM
        max_wavenumber = max(wavenumber, 3 * np.pi / float(np.ptp(points_mm, axis=0).max()))
        wave_vectors = rng.standard_normal((3, _WAVES_PER_PATTERN))
        wave_vectors *= max_wavenumber * rng.random(_WAVES_PER_PATTERN) / np.linalg.norm(wave_vectors, axis=0)
        waves = np.cos(points_mm @ wave_vectors + rng.uniform(0, 2 * np.pi, _WAVES_PER_PATTERN))
        currents_a_m = np.sum(waves * rng.standard_normal((3, _WAVES_PER_PATTERN))[edges[:, 0]], axis=1)
        normal_axes = ((edges[:, None, 1:] == self._sheet).any(axis=1) & (UNIT_STEPS[edges[:, 0]] == 0)).argmax(axis=1)
        thicknesses_m = grid.get_dual_sizes(edges[:, 1:])[np.arange(len(edges)), normal_axes] * MM
        return np.asarray(currents_a_m * compute_edge_volumes_m3(grid, edges) / thicknesses_m)

    def excite_port(self, port_index: int, tolerance: float, progress: ProgressCallback) -> Arrays:
        """Return the record of `_run_source` for a source of 1 V, and "s", the port's column of S."""
        record, voltages = self._run_source(self.model.sources[port_index], tolerance, progress)
        response = PortResponse(ExcitationSource(self.model, port_index, self.pulse), voltages)
        return record | {"s": response.compute_s(self.model.layout.frequencies_hz)}

    def excite_sheet(self, pattern_index: int, tolerance: float, progress: ProgressCallback) -> Arrays:
        volumes_m3 = compute_edge_volumes_m3(self.model.grid, self.sheet_edges)
        source = self.sheet_edges, -self.compute_sheet_moments(pattern_index) / volumes_m3
        return self._run_source(source, tolerance, progress)[0]

    def _run_source(
        self, source: tuple[Integers, Floats], tolerance: float, progress: ProgressCallback
    ) -> tuple[Arrays, Floats]:
        """Return a record, and the ports' voltages at mid-step.

        The record has "terms", the tapered projections (snapshot, term, component × node) from time 0, and "error".
        """
        model, frequencies_hz = self.model, self.model.layout.frequencies_hz
        constants, source_gains, voltage_weights = make_constants(replace(model, sources=[source]))
        port_columns = np.flatnonzero(voltage_weights.any(axis=0))
        check_step = min_step_count = compute_min_step_count(model.layout, model.step_s)
        max_step_count = min_step_count + _MAX_PERIODS / (frequencies_hz[[0, -1]].mean() * model.step_s)
        snapshots: list[Floats] = [np.zeros((2, self.box.get_nodes_mm().size))]
        voltages = [np.zeros((1, len(voltage_weights)))]
        step_count = 0
        with open_stepper(constants, self._threads, model.layout.device) as stepper:
            read_fields = stepper.create_field_reader(model.reduced_grid.get_field_indices(self._projection.edges)[0])
            stepper.reset_state(source_gains[0])
            while True:
                signals = self.pulse.compute_voltages(step_count, step_count + self._block_steps)[:, None]
                voltages.append(stepper.advance_steps(signals)[:, port_columns] @ voltage_weights[:, port_columns].T)
                step_count += self._block_steps
                if step_count % self.snapshot_steps:
                    continue
                snapshots.append(self._projection.project_fields(stepper.to_host(read_fields())))
                progress(1 - 0.5 ** (step_count / min_step_count))
                if step_count >= check_step:
                    terms = np.array(snapshots)
                    windows = self.pulse.compute_windows(self.snapshot_steps * np.arange(len(terms)), step_count)
                    error = self._estimate_error(terms, windows)
                    if not error > tolerance or step_count >= max_step_count:
                        break
                    check_step = step_count * 11 // 10
        all_voltages = np.concatenate(voltages)
        record = {"terms": terms * windows[:, :1, None], "error": np.array(error)}
        return record, (all_voltages[1:] + all_voltages[:-1]) / 2

    def _estimate_error(self, terms: Floats, windows: Floats) -> float:
        """Return the largest relative truncation error in the band, of the strongest channels of both terms.

        A charge that relaxes slowly in a lossy medium has no curl, so only the second term shows it.
        """
        layout = self.model.layout
        low_hz, high_hz = layout.frequencies_hz[[0, -1]]
        wavenumber = abs(layout.materials[layout.background].compute_wavenumber((low_hz + high_hz) / 2))
        samples = np.hstack([terms[:, 0], wavenumber**2 * terms[:, 1]])
        channels = np.argsort(-np.linalg.norm(samples, axis=0), kind="stable")[:_MONITORED_CHANNEL_COUNT]
        record = TimeRecord(samples[:, channels], self.snapshot_steps * self.model.step_s, windows, pooled_axis=1)
        spectrum = record.estimate_spectrum(record.sample_band(low_hz, high_hz, 2, Truncation()), Truncation(), 0)
        return float((np.linalg.norm(spectrum.errors, axis=1) / np.linalg.norm(spectrum.values, axis=1)).max())

    @cached_property
    def _projection(self) -> "_Projection":
        grid, outer_window = self.model.grid, self._window + _SIDE_SIGNS
        stiffness, edges = build_stiffness_matrix(grid, _list_box_edges(outer_window, lists_faces=True))
        rows = np.flatnonzero(
            np.all((edges[:, 1:] >= self._window[0]) & (edges[:, 1:] + UNIT_STEPS[edges[:, 0]] <= self._window[1]), 1)
        )
        lines_mm = [lines[low : high + 1] for lines, (low, high) in zip(grid.lines, self._window.T, strict=True)]
        weights = [
            [
                self.box.compute_axis_weights(axis, compute_midpoints(lines) if axis == component else lines)
                for axis, lines in enumerate(lines_mm)
            ]
            for component in range(3)
        ]
        return _Projection(edges, rows, stiffness[rows], compute_edge_volumes_m3(grid, edges[rows]), weights)


@dataclass(frozen=True, eq=False)
class _Projection:
    """Projects both terms of the equivalent current in a window of the grid on the polynomials of a box."""

    edges: Integers
    """The edges that are read, which include a layer around the window."""
    window_rows: Integers
    stiffness: Any
    volumes_m3: Floats
    weights: list[list[Floats]]
    """The Lagrange polynomials, by field component and axis."""

    def project_fields(self, fields: Floats) -> Floats:
        """Return (term, component × node), from E on `edges`."""
        terms = np.array([self.stiffness @ fields.astype(float), self.volumes_m3 * fields[self.window_rows]])
        moments, start = [], 0
        for x, y, z in self.weights:
            stop = start + len(x) * len(y) * len(z)
            values = (x.T @ terms[:, start:stop].reshape(2, len(x), -1)).reshape(2, -1, len(y), len(z))
            moments.append((y.T @ values @ z).reshape(2, -1))
            start = stop
        return np.concatenate(moments, axis=1)


def _list_box_edges(node_bounds: Integers, lists_faces: bool = False) -> Integers:
    """Return the edges, or the faces, of the closed box between two nodes, in lexicographic order."""
    groups = []
    for component, unit_step in enumerate(UNIT_STEPS):
        shape = np.ptp(node_bounds, axis=0) + (unit_step if lists_faces else 1 - unit_step)
        groups.append(np.insert(node_bounds[0] + np.argwhere(np.ones(shape, bool)), 0, component, axis=1))
    return np.concatenate(groups)
