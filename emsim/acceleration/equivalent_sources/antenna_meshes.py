"""The cached runs of one antenna on successively finer meshes, and the limit of its ports' results.

A mesh error detunes a resonant antenna, and enters a transmission twice. The ports' runs are few, so they are repeated
on finer meshes. If the error is proportional to the square of the cell size, the results u₁ and u₂ of two meshes whose
cell sizes have the ratio r give the limit

    u = u₂ + (u₂ - u₁) / (r² - 1)

This is Richardson extrapolation. With an order between 1.5 and 2, its error is at most half of |u₂ - u₁|.
"""

import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from emsim.acceleration.equivalent_sources import antenna_runs, interpolation, stiffness
from emsim.acceleration.equivalent_sources.antenna_runs import AntennaRunner
from emsim.acceleration.equivalent_sources.dipoles import MU_0, FieldSamples, Medium
from emsim.acceleration.equivalent_sources.interpolation import ChebyshevBox
from emsim.acceleration.persistent_cache import Arrays, run_cached_jobs
from emsim.core.constants import Complexes
from emsim.core.files import compute_content_hash
from emsim.fdtd.coefficients import make_constants
from emsim.fdtd.model import Model
from emsim.fdtd.monitors import spectra
from emsim.fdtd.settings import ACCURACY_SETTINGS
from emsim.fdtd.solver import port_response
from emsim.fdtd.solver.checkpoints import compute_digest
from emsim.fdtd.sources import pulse
from emsim.fdtd.sources.fourier_sums import compute_fourier_sums
from emsim.scene.solution import ProgressCallback, ignore_progress, scale_progress

_logger = logging.getLogger(__name__)

MESH_RATIO = 1.5
"""The ratio r of the cell sizes of an antenna's successive meshes."""

_TARGET_ERRORS = {"draft": 0.04, "normal": 0.01, "fine": 0.005}  # of a transmission, by accuracy
_MAX_EXTRAPOLATED_CHANGE = 0.1  # of any entry of S; a resonance that moves further is not linear in the error
_PORT_TOLERANCE_FACTOR = 0.25  # of the accuracy's convergence tolerance
_ILLUMINATION_TOLERANCE = 0.02  # the antenna's scattering is only a correction
_METRIC_SAMPLE_COUNT = 400
_DURATION_ENERGY_FRACTION = 1e-5  # of a record's energy, which remains after its duration


class AntennaMesh:
    """The runs of one antenna on one mesh. Each is cached on disk under a hash of its inputs."""

    def __init__(self, model: Model, box: ChebyshevBox, threads: int) -> None:
        self.runner = AntennaRunner(model, box, threads)
        self._tolerance = _PORT_TOLERANCE_FACTOR * ACCURACY_SETTINGS[model.layout.accuracy].convergence_tolerance

    @cached_property
    def key(self) -> str:
        """A digest of the discretised antenna, and of the code that records its currents."""
        model, box = self.runner.model, self.runner.box
        constants, source_gains, voltage_weights = make_constants(model)
        modules = antenna_runs, interpolation, stiffness, spectra, port_response, pulse
        kernel_paths = sorted((Path(inspect.getfile(pulse)).parents[1] / "kernels").glob("*.py"))
        source_paths = [Path(__file__), *(Path(inspect.getfile(module)) for module in modules), *kernel_paths]
        layout, impedances_ohm = model.layout, [port.impedance_ohm for port in model.ports]
        settings = layout.frequencies_hz, layout.materials[layout.background], layout.device, self._tolerance
        return compute_digest(
            [
                *(*constants, source_gains, voltage_weights, impedances_ohm, *model.grid.lines, model.step_s),
                *(box.bounds_mm, box.node_counts, layout.compute_content_bounds(), *settings),
                *map(compute_content_hash, source_paths),
            ]
        )

    def solve_ports(self, progress: ProgressCallback = ignore_progress) -> list[Arrays]:
        port_count = len(self.runner.model.ports)
        jobs = {
            f"{self.key}-port-{index}": partial(
                self.runner.excite_port,
                index,
                self._tolerance,
                scale_progress(progress, index / port_count, 1 / port_count),
            )
            for index in range(port_count)
        }
        return run_cached_jobs(jobs, lambda: progress(0))

    def measure_ringing_s(self, progress: ProgressCallback) -> float:
        """Return the time for which the ports' currents outlast the centre of the pulse."""
        runner, durations = self.runner, []
        for record in self.solve_ports(progress):
            remaining_energies = np.cumsum(np.sum(record["terms"][::-1, 0] ** 2, axis=1))
            durations.append(np.count_nonzero(remaining_energies > _DURATION_ENERGY_FRACTION * remaining_energies[-1]))
        return float(max(max(durations) * runner.snapshot_steps - runner.pulse.step_count / 2, 0) * runner.model.step_s)

    def solve_illuminations(self, count: int, progress: ProgressCallback) -> list[Arrays]:
        jobs = {
            f"{self.key}-sheet-{index}": partial(
                self.runner.excite_sheet,
                index,
                _ILLUMINATION_TOLERANCE,
                scale_progress(progress, index / count, 1 / count),
            )
            for index in range(count)
        }
        return run_cached_jobs(jobs, lambda: progress(0))

    @cached_property
    def metric_samples(self) -> FieldSamples:
        """Points of the illuminating box. Currents are compared by the field that they radiate there."""
        edges = np.random.default_rng(0).permutation(self.runner.sheet_edges)[:_METRIC_SAMPLE_COUNT]
        return FieldSamples(stiffness.compute_edge_midpoints_mm(self.runner.model.grid, edges), np.eye(3)[edges[:, 0]])

    def compute_moments(self, records: list[Arrays], medium: Medium) -> Complexes:
        """Return the moments in A·m per unit of each record's source, as (frequency, component × node, record)."""
        runner, frequencies_hz = self.runner, medium.frequencies_hz
        radians = 2 * np.pi * frequencies_hz * runner.snapshot_steps * runner.model.step_s
        gains = runner.snapshot_steps / runner.pulse.compute_spectrum(frequencies_hz)
        gains /= -2j * np.pi * frequencies_hz * MU_0
        moments = []
        for record in records:
            curl_term, mass_term = (compute_fourier_sums(record["terms"][:, term], radians) for term in range(2))
            moments.append(gains[:, None] * (curl_term - medium.wavenumbers[:, None] ** 2 * mass_term))
        return np.stack(moments, axis=-1)


@dataclass(frozen=True, eq=False)
class PortSolution:
    """The best estimate of the results of driving each port."""

    key: str
    s: Complexes
    """At the scene's frequencies."""
    moments: Complexes
    """In A·m for a unit wave, at the frequencies of a `Medium`: (frequency, component × node, port)."""
    quality: dict[str, float]
    """The metrics of the runs on the finest mesh."""
    mesh_error: float
    """The estimated relative error of S, or of a transmission between two such antennas if that is larger."""
    errors_by_mesh: Sequence[float]
    """For each mesh, the relative difference of its radiated field from that of `moments`."""


def solve_refined_ports(
    create_mesh: Callable[[int], AntennaMesh], max_mesh_count: int, medium: Medium, progress: ProgressCallback
) -> PortSolution:
    """Solve on the meshes from index 0 until the accuracy's target is met. A single mesh has no error estimate."""
    first_mesh = create_mesh(0)
    model, nodes_mm = first_mesh.runner.model, first_mesh.runner.box.get_nodes_mm()
    volts_per_wave = np.sqrt([8 * port.impedance_ohm for port in model.ports])
    keys, s, moments, fields, error, weight = [], [], [], [], 0.0, 0.0
    for index in range(max_mesh_count):
        mesh = create_mesh(index) if index else first_mesh
        records = mesh.solve_ports(scale_progress(progress, index / max_mesh_count, 1 / max_mesh_count))
        keys.append(mesh.key)
        s.append(np.stack([record["s"] for record in records], axis=-1))
        moments.append(mesh.compute_moments(records, medium) * volts_per_wave)
        fields.append(medium.radiate_moments(first_mesh.metric_samples, nodes_mm, moments[-1]))
        if index:
            s_change, field_change = (np.linalg.norm(u[-1] - u[-2]) / np.linalg.norm(u[-1]) for u in (s, fields))
            is_linear = np.abs(s[-1] - s[-2]).max() <= _MAX_EXTRAPOLATED_CHANGE
            weight = 1 / (MESH_RATIO**2 - 1) if is_linear else 0
            error = float(max(s_change, 2 * field_change)) / (2 if is_linear else 1)
            _logger.debug("Mesh %d changes an antenna's S by %.2g and its field by %.2g", index, s_change, field_change)
            if error <= _TARGET_ERRORS[model.layout.accuracy]:
                break
    limit_s, limit_moments, limit_fields = (u[-1] + weight * (u[-1] - u[-2:][0]) for u in (s, moments, fields))
    quality = {
        "convergence": max(float(record["error"]) for record in records),
        "cells": mesh.runner.model.grid.cell_count,
        "steps": sum(len(record["terms"]) - 1 for record in records) * mesh.runner.snapshot_steps,
        "time_step_s": mesh.runner.model.step_s,
    }
    errors_by_mesh = [float(np.linalg.norm(item - limit_fields) / np.linalg.norm(limit_fields)) for item in fields]
    return PortSolution(compute_digest(keys), limit_s, limit_moments, quality, error, errors_by_mesh)
