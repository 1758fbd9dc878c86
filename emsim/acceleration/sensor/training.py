"""Builds the reduced model of a cohort's sensor, and audits it with each reference solve that it adds."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from emsim.acceleration.sensor.body_response import BodyMesh, BodyRecords, BodySolver
from emsim.acceleration.sensor.lattice import Lattice
from emsim.acceleration.sensor.partition import SIDE_SIGNS, Partition
from emsim.acceleration.sensor.patterns import PatternSet, compute_real_factor, sample_body_points
from emsim.acceleration.sensor.reduced_model import ReducedModel, compute_peak_error
from emsim.acceleration.sensor.reference import (
    ReferenceSolution,
    build_reference_model,
    get_sensor_lines,
    solve_reference,
)
from emsim.core.constants import MM, Array, Complexes, Floats
from emsim.fdtd.mesh.generation import make_grid
from emsim.fdtd.propagation import get_centre_frequency_hz
from emsim.fdtd.solver.excitation import is_differential
from emsim.fdtd.solver.scattering import ExtraThreadCounter
from emsim.fdtd.subgrid.cost import CostModel
from emsim.scene.solution import ProgressCallback, scale_progress

_logger = logging.getLogger(__name__)

MAX_REFERENCE_COUNT = 10
# The audit's bounds. A tumour's signal is quadratic in the currents, so its relative error is twice theirs.
_MAX_S_ERROR, _MAX_CURRENT_ERROR = 0.01, 0.02
_MAX_MISMATCH_FRACTION = 0.1  # of the change of S between references; a tumour's signal would differ by as much
_MAX_UNDRIVEN_FRACTION = 0.01  # of the currents' squared norm, which is also the share of the neglected block of G
_MIN_SAVING = 2  # the cost of a full solve over that of a body's solves
_TAPERED_LENGTH_FACTOR = 1.5  # a full run with zones or calibration avoids extrapolation, so it outlasts a reference
_LATTICE_MARGIN, _LATTICE_PITCH = 1 / 3, 1 / 2  # fractions of the smallest gap
_MIN_LATTICE_NODES, _LATTICE_NODES_PER_WAVELENGTH = 4, 20
_SHARED_MARGIN_CELLS = 4  # the subcell models of metal read the mesh up to about three of its largest cells away


@dataclass(frozen=True, eq=False)
class SensorModel:
    """A reduced model, with its patterns and the outcome of its audit."""

    reduced_model: ReducedModel
    lattice: Lattice
    patterns: Floats
    """(pattern, edge). The first `driven_count` are driven."""
    empty_s: Complexes
    """S of the sensor alone. It has no elements unless the calibration needs it."""
    audit_error: float
    """The error of S of the last reference, as predicted from the others."""
    audit_distance: float
    """The distance from that reference to the nearest other one."""
    convergence_error: float
    """The largest error of the references' S from ending their runs."""

    @property
    def driven_count(self) -> int:
        return int(self.reduced_model.responses.shape[2])

    def estimate_error(self, response: Complexes) -> float:
        """Return the estimated relative error of S for a body with `response`.

        The audited body was the one farthest from the references. For one that lies farther still, the error of the
        stationary formula grows with the square of the distance.
        """
        base_index, distance = self.reduced_model.find_nearest_reference(response)
        audit_error = self.audit_error * max(1, distance / max(self.audit_distance, np.finfo(float).eps)) ** 2
        return max(audit_error, self.reduced_model.estimate_spread(response, base_index), self.convergence_error)

    def to_arrays(self) -> dict[str, Array]:
        scalars = np.array([self.audit_error, self.audit_distance, self.convergence_error])
        lines = dict(zip("xyz", self.lattice.lines, strict=True))
        return (
            vars(self.reduced_model) | lines | {"patterns": self.patterns, "empty_s": self.empty_s, "scalars": scalars}
        )

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> Self:
        reduced_model = ReducedModel(*(arrays[field.name] for field in fields(ReducedModel)))
        lattice = Lattice([arrays[axis] for axis in "xyz"])
        return cls(reduced_model, lattice, arrays["patterns"], arrays["empty_s"], *arrays["scalars"].tolist())


@dataclass(frozen=True, eq=False)
class Trainer:
    """Chooses references among `candidates`, which have one sensor and different bodies."""

    candidates: Sequence[Partition]
    threads: int
    count_extra_threads: ExtraThreadCounter

    def train_model(self, progress: ProgressCallback) -> SensorModel | None:
        """Return the model, or None if it saves too little, is inconsistent, or fails its last audit.

        The first reference has the smallest gap, so that its mesh around the sensor also suits the others. Each further
        one is the body that differs most from the earlier ones.
        """
        first = min(self.candidates, key=lambda partition: partition.gap_mm)
        lattice, pattern_set = self._create_pattern_set(first)
        solve_candidate = self._create_reference_solver(first, lattice)
        partitions, references = [first], list[ReferenceSolution]()
        while len(references) < len(partitions):
            report_progress = scale_progress(progress, 1 - 0.7 ** len(references), 0.3 * 0.7 ** len(references))
            references.append(solve_candidate(partitions[len(references)], report_progress))
            pattern_set.add_reference(references[-1])
            patterns, currents, driven_count = _order_patterns(pattern_set)
            if len(references) == 1:
                pattern_updates = 2 * CostModel(first.layout).estimate_cost(BodyMesh(first).grid) / currents.shape[-1]
                saving = references[0].update_count / (driven_count * pattern_updates)
                saving *= _TAPERED_LENGTH_FACTOR if is_differential(first.layout) else 1
                _logger.debug("A full solve costs %.1f times as much as the %d solves of a body", saving, driven_count)
                if saving < _MIN_SAVING:
                    return None
                partitions = self._order_candidates(first, lattice, patterns[:1], report_progress)
                continue
            responses = [
                self._solve_body(partition, lattice, patterns, driven_count, report_progress).compute_responses(
                    first.layout.frequencies_hz
                )
                for partition in partitions[: len(references)]
            ]
            model = ReducedModel(np.array([reference.s for reference in references]), currents, np.array(responses))
            s_change, mismatch = model.measure_consistency()
            if mismatch > max(_MAX_MISMATCH_FRACTION * s_change, 2 * max(item.error for item in references)):
                _logger.debug("The meshes disagree by %.2g about a change of S of %.2g", mismatch, s_change)
                return None
            s_error, current_error, distance = _audit_last_reference(model)
            _logger.debug(
                "Sensor reference %d: %d of %d patterns driven, errors %.2g in S and %.2g in the currents",
                *(len(references), driven_count, len(patterns), s_error, current_error),
            )
            if s_error <= _MAX_S_ERROR and current_error <= _MAX_CURRENT_ERROR:
                empty_s = np.zeros(0, complex)
                if "empty" in first.layout.calibration:
                    sensor = replace(first, layout=replace(first.layout, bodies=first.sensor_bodies, zones=()))
                    references.append(solve_candidate(sensor, lambda _: progress(1)))
                    empty_s = references[-1].s
                convergence_error = max(reference.error for reference in references)
                return SensorModel(
                    model, lattice, patterns.astype(np.float32), empty_s, s_error, distance, convergence_error
                )
        return None

    def _create_pattern_set(self, first: Partition) -> tuple[Lattice, PatternSet]:
        layout, rng = first.layout, np.random.default_rng(0)
        background = layout.materials[layout.background]
        wavelength_mm = 2 * np.pi / abs(background.compute_wavenumber(float(layout.frequencies_hz[-1]))) / MM
        pitch_mm = min(_LATTICE_PITCH * first.gap_mm, wavelength_mm / _LATTICE_NODES_PER_WAVELENGTH)
        bounds_mm = first.bounds_mm - first.origin_mm + SIDE_SIGNS * _LATTICE_MARGIN * first.gap_mm
        node_counts = np.maximum(np.ptp(bounds_mm, axis=0) // pitch_mm + 2, _MIN_LATTICE_NODES).astype(int)
        lattice = Lattice(list(map(np.linspace, *bounds_mm, node_counts)))
        points_mm = np.concatenate([sample_body_points(partition, rng) for partition in self.candidates])
        wavenumber = background.compute_wavenumber(get_centre_frequency_hz(layout.frequencies_hz)) * MM
        return lattice, PatternSet(lattice, points_mm, wavenumber)

    def _create_reference_solver(
        self, first: Partition, lattice: Lattice
    ) -> Callable[[Partition, ProgressCallback], ReferenceSolution]:
        """Return a function that solves a candidate on the mesh lines that `first` has around the sensor."""
        grid = make_grid(first.layout)
        source_lines = get_sensor_lines(first, grid, _LATTICE_MARGIN * first.gap_mm)
        max_cell_mm = max(float(np.diff(lines).max()) for lines in source_lines.lines)
        shared_lines = get_sensor_lines(first, grid, _SHARED_MARGIN_CELLS * max_cell_mm)

        def solve_candidate(partition: Partition, progress: ProgressCallback) -> ReferenceSolution:
            model = build_reference_model(partition, shared_lines, self.threads)
            source, target = (item.translate_lines(partition.origin_mm) for item in (source_lines, lattice))
            return solve_reference(model, source, target, self.threads, self.count_extra_threads, progress)

        return solve_candidate

    def _solve_body(
        self, partition: Partition, lattice: Lattice, patterns: Floats, driven_count: int, progress: ProgressCallback
    ) -> BodyRecords:
        solver = BodySolver(BodyMesh(partition), lattice, patterns, self.threads)
        return solver.solve_background(driven_count, lambda _: progress(1))

    def _order_candidates(
        self, first: Partition, lattice: Lattice, patterns: Floats, progress: ProgressCallback
    ) -> list[Partition]:
        """Return the candidates in farthest-first order of their response to `patterns`, starting with `first`."""
        responses = np.array(
            [
                self._solve_body(partition, lattice, patterns, len(patterns), progress)
                .compute_responses(first.layout.frequencies_hz)
                .ravel()
                for partition in self.candidates
            ]
        )
        order = [self.candidates.index(first)]
        while len(order) < min(len(responses), MAX_REFERENCE_COUNT):
            distances = np.linalg.norm(responses[:, None] - responses[order], axis=2).min(axis=1)
            distances[order] = -1
            order.append(int(distances.argmax()))
        return [self.candidates[index] for index in order]


def _order_patterns(pattern_set: PatternSet) -> tuple[Floats, Complexes, int]:
    """Return the patterns in decreasing order of weight, the references' currents, and the number to drive."""
    currents = pattern_set.compute_currents()
    rotation = np.linalg.svd(compute_real_factor(list(currents)))[2]
    currents = rotation @ currents
    energies = np.sum(np.abs(currents) ** 2, axis=(1, 3))
    remainders = 1 - np.cumsum(energies, axis=1) / energies.sum(axis=1, keepdims=True)
    return (
        rotation @ pattern_set.patterns,
        currents,
        int(np.argmax(remainders.max(axis=0) <= _MAX_UNDRIVEN_FRACTION)) + 1,
    )


def _audit_last_reference(model: ReducedModel) -> tuple[float, float, float]:
    """Predict the last reference from the others. Return the errors of S and of the currents, and its distance."""
    others = model.select_references(list(range(len(model.s) - 1)))
    base_index, distance = others.find_nearest_reference(model.responses[-1])
    s, currents = others.predict_result(model.responses[-1], base_index)
    current_error = np.linalg.norm(currents - model.currents[-1]) / np.linalg.norm(model.currents[-1])
    return compute_peak_error(s, model.s[-1]), float(current_error), distance
