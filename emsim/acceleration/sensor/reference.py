"""A full solve of the sensor with a reference body, which also gives the sensor's equivalent currents.

The equivalent currents are what the field needs, in the sensor's box, to satisfy Maxwell's equations of the background:

    I = -K v / (jω μ0) - jω ε M v

v holds the voltages along the mesh edges (V), I the currents along them (A), ε is the background's permittivity (F/m)
and ω the angular frequency (rad/s). K is the mesh's curl-curl matrix (1/m), and M is each edge's dual area over its
length (m). I includes the currents of metal, substrates, ports and all their subcell models.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, cast

import numpy as np

from emsim.acceleration.persistent_cache import run_cached_jobs
from emsim.acceleration.sensor.lattice import CurrentTransfer, Lattice
from emsim.acceleration.sensor.partition import SIDE_SIGNS, Partition
from emsim.core.constants import EPSILON_0, MM, Array, Complexes, Floats
from emsim.core.files import compute_content_hash
from emsim.fdtd.conductors.loss.impedance import MU_0
from emsim.fdtd.dielectrics.dispersion_correction import compute_permittivity_scales
from emsim.fdtd.grid import Grid, get_transverse_axes
from emsim.fdtd.kernels.stepper import Stepper
from emsim.fdtd.mesh.generation import make_grid
from emsim.fdtd.model import Model, discretise_on_grid, require_solve_memory
from emsim.fdtd.monitors.ringdown import RingdownFilter
from emsim.fdtd.monitors.spectra import choose_sampling_steps
from emsim.fdtd.monitors.zone_monitor import FieldDecayMonitor
from emsim.fdtd.solver.checkpoints import compute_digest
from emsim.fdtd.solver.port_response import ExcitationSource
from emsim.fdtd.solver.scattering import ExtraThreadCounter, FdtdSolver
from emsim.fdtd.sources.pulse import Pulse
from emsim.scene.solution import ProgressCallback

_BASIS_FREQUENCY_COUNT = 64
_BASIS_TOLERANCE = 1e-4  # the smallest relative singular value of the currents that is kept
_MAX_TOLERANCE = 5e-3  # of S; a draft's own would take all of the error that the audit allows
_SKETCH_SIZE = 16
_SNAPSHOTS_PER_BLOCK = 32
_MIN_JUNCTION_RATIO = 0.6  # of the width of the cell that joins two meshes, to that of its neighbour


@dataclass(frozen=True, eq=False)
class ReferenceSolution:
    s: Complexes
    """(frequency, receiver, transmitter)"""
    basis: Floats
    """Real current patterns on the sensor's lattice: (pattern, edge)."""
    coefficients: Complexes
    """The weights of the patterns for 1 W incident: (frequency, pattern, transmitter)."""
    error: float
    """A bound on the relative error of S from ending the run: the tolerance, unless the run missed it."""
    update_count: float


def build_reference_model(partition: Partition, shared_lines: Lattice | None, threads: int) -> Model:
    """Discretise a reference scene, with `shared_lines`, in the sensor's frame, in place of its own around the sensor.

    A resonance moves with the mesh, and the difference between two references must come from their bodies alone.
    """
    layout = partition.layout.remove_inclusions()
    grid = make_grid(layout)
    require_solve_memory(layout, grid)
    if shared_lines:
        shared_lines, bounds_mm = shared_lines.translate_lines(partition.origin_mm), grid.get_interior_bounds().T
        inner_lines = [
            lines[(low < lines) & (lines < high)]
            for lines, (low, high) in zip(shared_lines.lines, bounds_mm, strict=True)
        ]
        grid = replace(grid, lines=tuple(map(_splice_lines, grid.lines, inner_lines)))
    scales = compute_permittivity_scales(layout, grid)
    # Without zones, the run may end by extrapolation.
    return discretise_on_grid(replace(layout, zones=(), calibration=()), grid, threads, scales)


def get_sensor_lines(partition: Partition, grid: Grid, margin_mm: float) -> Lattice:
    """Return the lines of `grid` in the sensor's frame, up to `margin_mm` but at least a cell beyond its box."""
    nodes = grid.find_nearest_nodes(partition.bounds_mm) + SIDE_SIGNS
    low_mm, high_mm = partition.bounds_mm + SIDE_SIGNS * margin_mm
    lines = [
        lines[
            min(nodes[0, axis], lines.searchsorted(low_mm[axis])) : max(
                nodes[1, axis] + 1, lines.searchsorted(high_mm[axis])
            )
        ]
        for axis, lines in enumerate(grid.lines)
    ]
    return Lattice(lines).translate_lines(-partition.origin_mm)


def _splice_lines(outer_lines: Floats, inner_lines: Floats) -> Floats:
    low_mm, high_mm = inner_lines[[0, -1]] + _MIN_JUNCTION_RATIO * (inner_lines[[0, -1]] - inner_lines[[1, -2]])
    return np.concatenate([outer_lines[outer_lines < low_mm], inner_lines, outer_lines[outer_lines > high_mm]])


def solve_reference(
    model: Model,
    source_lines: Lattice,
    lattice: Lattice,
    threads: int,
    count_extra_threads: ExtraThreadCounter,
    progress: ProgressCallback,
) -> ReferenceSolution:
    """Solve `model`, and transfer its currents within `source_lines` to `lattice`. Both are in the scene's frame."""
    with _ReferenceSolver(model, threads, count_extra_threads) as solver:

        def excite_source(source_index: int) -> dict[str, Array]:
            with tempfile.TemporaryFile() as file:  # the snapshots could take as much memory as the fields
                recorder = _CurrentRecorder(model, solver.stepper, source_lines, lattice, file)
                column = solver.excite_source(source_index, progress, zone_monitor=cast(FieldDecayMonitor, recorder))
                return column | recorder.compute_currents(source_index)

        key_values = [solver.cache_key, *source_lines.lines, *lattice.lines, *_hash_source_files()]
        columns = run_cached_jobs(
            {
                compute_digest([*key_values, index]): partial(excite_source, index)
                for index in range(len(model.sources))
            },
            lambda: progress(0),
        )
    owners = np.repeat(np.arange(len(columns)), [len(column["basis"]) for column in columns])
    coefficients = np.concatenate([column["coefficients"] for column in columns], axis=1)
    return ReferenceSolution(
        s=np.stack([column["s"] for column in columns], axis=-1),
        basis=np.concatenate([column["basis"] for column in columns]),
        coefficients=coefficients[..., None] * (owners[:, None] == np.arange(len(columns))),
        error=max(solver.tolerance, *(float(column["error"]) for column in columns)),
        update_count=model.reduced_grid.cell_count * sum(float(column["steps"]) for column in columns),
    )


def _hash_source_files() -> list[str]:
    """Return the hashes of the code that turns a discretised scene into currents, since the cache outlives upgrades."""
    package = Path(__file__).parents[2]
    directories = "acceleration/sensor", "fdtd/kernels", "fdtd/monitors", "fdtd/solver", "fdtd/sources"
    return [compute_content_hash(path) for name in directories for path in sorted((package / name).glob("*.py"))]


class _ReferenceSolver(FdtdSolver):
    def __init__(self, model: Model, threads: int, count_extra_threads: ExtraThreadCounter) -> None:
        super().__init__(model, threads, count_extra_threads=count_extra_threads)
        self.tolerance = self._tolerance = min(self._tolerance, _MAX_TOLERANCE)


class _CurrentRecorder:
    """Records K v and M v, transferred to the lattice. The time loop drives it like a monitor of field decay."""

    recording_file = None

    def __init__(self, model: Model, stepper: Stepper, source: Lattice, lattice: Lattice, file: IO[bytes]) -> None:
        self._model, self._file, self._to_host = model, file, stepper.to_host
        grid, self._transfer = model.grid, CurrentTransfer(source, lattice)
        # The curl-curl stencil reads one more node on each side.
        first_node = grid.find_nearest_nodes(np.array([lines[0] for lines in source.lines])) - 1
        self._box = Lattice([grid.lines[axis][first_node[axis] :][: len(source.lines[axis]) + 2] for axis in range(3)])
        edges = self._box.list_edges() + np.array([0, *first_node])
        field_indices, signs = model.reduced_grid.get_field_indices(edges)
        self._read_fields = stepper.create_field_reader(field_indices)
        self._voltage_weights = signs * grid.get_edge_sizes(edges)[0] * MM
        self._widths_m = np.ix_(*(np.diff(lines) * MM for lines in self._box.lines))
        self._dual_widths_m = np.ix_(*(np.convolve(np.diff(lines), [0.5, 0.5]) * MM for lines in self._box.lines))
        self._edge_count = len(lattice.list_edges())
        self._sketch_matrix = np.random.default_rng(0).standard_normal((self._edge_count, _SKETCH_SIZE), np.float32)
        self._sketches = [np.zeros(_SKETCH_SIZE)]

    def has_decayed(self) -> bool:
        return True

    def add_snapshot(self) -> None:
        voltages = self._box.split_components(self._to_host(self._read_fields()) * self._voltage_weights)
        widths, dual_widths, interior = self._widths_m, self._dual_widths_m, (slice(1, -1),) * 3
        curls, terms = [], []
        for c in range(3):
            a, b = get_transverse_axes(c)
            fluxes = np.diff(voltages[b], axis=a) - np.diff(voltages[a], axis=b)
            curls.append(fluxes * (dual_widths[c] / widths[a]) / widths[b])
        for a in range(3):
            b, c = get_transverse_axes(a)
            stiffness = np.diff(curls[c], axis=b, prepend=0, append=0) - np.diff(curls[b], axis=c, prepend=0, append=0)
            mass = voltages[a] * (dual_widths[b] / widths[a]) * dual_widths[c]
            terms.append(np.array([stiffness[interior], mass[interior]]))
        snapshot = self._transfer.transfer_components(terms).astype(np.float32)
        self._file.write(snapshot.data)
        self._sketches.append(snapshot[1] @ self._sketch_matrix)

    def compute_currents(self, source_index: int) -> dict[str, Array]:
        """Return the currents as real patterns, and their coefficients (frequency, pattern)."""
        weights = self._compute_snapshot_weights(source_index)
        selection = np.unique(np.linspace(0, len(weights) - 1, _BASIS_FREQUENCY_COUNT).round().astype(int))
        real_weights = np.concatenate([weights[selection].real, weights[selection].imag])
        currents = np.zeros((len(real_weights), self._edge_count))
        for columns, rows in self._read_blocks():
            currents += real_weights[:, columns] @ rows
        eigenvalues, eigenvectors = np.linalg.eigh(currents @ currents.T)
        is_kept = eigenvalues > _BASIS_TOLERANCE**2 * eigenvalues[-1]
        basis = (eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])).T @ currents
        coefficients = sum(weights[:, columns] @ (rows @ basis.T) for columns, rows in self._read_blocks())
        return {"basis": basis.astype(np.float32), "coefficients": np.asarray(coefficients)}

    def _compute_snapshot_weights(self, source_index: int) -> Complexes:
        """Return the matrix (frequency, row) that turns the recorded rows into the currents for 1 W incident."""
        model, sketch = self._model, np.array(self._sketches)
        layout, frequencies_hz = model.layout, model.layout.frequencies_hz
        pulse, interval_steps = (
            Pulse(frequencies_hz, model.step_s),
            choose_sampling_steps(frequencies_hz, model.step_s)[1],
        )
        ringdown_filter = RingdownFilter.fit_record(sketch / np.abs(sketch).max(), pulse.step_count // interval_steps)
        j_omega = 2j * np.pi * frequencies_hz
        sums = ringdown_filter.compute_spectrum(np.eye(len(sketch)), j_omega.imag * interval_steps * model.step_s)[
            :, 1:
        ]
        gains = ExcitationSource(model, source_index, pulse).compute_field_gains(frequencies_hz) * interval_steps
        permittivities = EPSILON_0 * layout.materials[layout.background].compute_permittivity(frequencies_hz)
        factors = -gains * np.array([1 / (j_omega * MU_0), j_omega * permittivities])
        return np.asarray((sums[..., None] * factors.T[:, None]).reshape(len(frequencies_hz), -1))

    def _read_blocks(self) -> Iterator[tuple[slice, Floats]]:
        """Yield the indices and the values of consecutive recorded rows."""
        self._file.seek(0)
        start = 0
        while content := self._file.read(2 * _SNAPSHOTS_PER_BLOCK * self._edge_count * 4):
            rows = np.frombuffer(content, np.float32).reshape(-1, self._edge_count)
            yield slice(start, start := start + len(rows)), rows.astype(float)
