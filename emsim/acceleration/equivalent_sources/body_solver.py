"""The responses of a body to a scanner's illuminations, as reactions with the modes of its antennas."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from emsim.acceleration.equivalent_sources.body_mesh import HuygensSurface
from emsim.acceleration.equivalent_sources.body_runs import BodyRunner
from emsim.acceleration.equivalent_sources.illuminations import Illumination, ModeValues
from emsim.acceleration.equivalent_sources.interpolation import ClusterInterpolator, compute_box_distances
from emsim.acceleration.equivalent_sources.scanner import Scanner
from emsim.acceleration.equivalent_sources.stiffness import compute_edge_midpoints_mm
from emsim.core.constants import MM, Complexes
from emsim.fdtd.grid import Grid
from emsim.fdtd.model import Model
from emsim.scene.solution import ProgressCallback, scale_progress

_logger = logging.getLogger(__name__)

MAX_CACHED_BYTES, _MAX_BLOCK_BYTES = 2**28, 2**21  # of the fields of the modes on the surface
_MIN_BATCH_BYTES, _BATCH_BYTES_PER_CELL = 2**27, 100


def choose_batch_bytes(grid: Grid, view_count: int) -> int:
    """Return the limit on the incident fields of the illuminations whose Green's functions are evaluated together.

    Each batch evaluates those of all views, so a scanner with several views has larger batches.
    """
    return max(_MIN_BATCH_BYTES, _BATCH_BYTES_PER_CELL * grid.cell_count * (view_count > 1))


@dataclass(eq=False)
class BodyResponses:
    """Each list has one item per illumination."""

    reactions: list[ModeValues] = field(default_factory=list)
    step_counts: list[int] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)


class BodySolver:
    """Carries fields between a scanner's antennas and the Huygens surface of a body's grid."""

    def __init__(self, scanner: Scanner, grid: Grid, surface: HuygensSurface, threads: int) -> None:
        self._scanner, self._surface, self._threads = scanner, surface, threads
        self._mode_fields: dict[tuple[int, int], Complexes] = {}
        points_mm = compute_edge_midpoints_mm(grid, surface.edges)
        nodes_mm = np.concatenate([item.world_nodes_mm for item in scanner.antennas])
        wavenumbers, frequencies_hz = scanner.medium.wavenumbers * MM, scanner.medium.frequencies_hz
        wall = scanner.wall_fields
        self._interpolator = ClusterInterpolator(
            points_mm,
            surface.edges[:, 0],
            nodes_mm,
            wall.max_lateral_wavenumber if wall else np.abs(wavenumbers).max(),
            wall.find_levels(points_mm) if wall else 0,
        )
        max_path_mm = wall.min_source_height_mm if wall else np.inf  # a wave may be faster in the wall
        samples, slowness_s_mm = self._interpolator.samples, (wavenumbers.real / (2 * np.pi * frequencies_hz)).min()
        self._first_arrivals_s = [
            slowness_s_mm
            * compute_box_distances(
                np.array([item.model.nodes_mm.min(axis=0), item.model.nodes_mm.max(axis=0)]),
                samples.transform_to_local(item.pose).points_mm,
            ).min(initial=max_path_mm)
            for item in scanner.antennas
        ]

    def add_responses(
        self,
        responses: BodyResponses,
        model: Model,
        illuminations: Sequence[Illumination],
        min_step_counts: Sequence[int],
        tolerance: float,
        progress: ProgressCallback,
    ) -> None:
        """Append the responses of the body `model` to those `illuminations` that `responses` lacks."""
        scanner, samples = self._scanner, self._interpolator.samples
        runner = BodyRunner(model, self._surface, self._interpolator, scanner.medium.frequencies_hz, self._threads)
        batch_bytes = choose_batch_bytes(model.grid, len(scanner.views))
        batch_size = max(batch_bytes // (8 * len(samples) * len(scanner.medium.wavenumbers)), 1)
        first_index, run_fraction = len(responses.reactions), 1 / (len(illuminations) - len(responses.reactions))
        with runner.driver.stepper:
            for start in range(first_index, len(illuminations), batch_size):
                batch = illuminations[start : start + batch_size]
                values = self._compute_incident_fields(batch)
                for column, illumination in enumerate(batch):
                    response = runner.illuminate_body(
                        values[..., column],
                        min(self._first_arrivals_s[index] for index in illumination.amplitudes),
                        min_step_counts[start + column],
                        tolerance,
                        scale_progress(progress, (start + column - first_index) * run_fraction, run_fraction),
                    )
                    _logger.debug(
                        "Illumination %d: %d steps, relative error %.2g",
                        start + column,
                        response.step_count,
                        response.error,
                    )
                    values[..., column] = response.moments
                    responses.step_counts.append(response.step_count)
                    responses.errors.append(response.error)
                responses.reactions += self._receive_moments(batch, values)

    def _iterate_mode_fields(self, index: int) -> Iterator[tuple[slice, Complexes]]:
        """Yield the fields of one antenna's modes as (frequency, sample, mode), for successive rows of the samples."""
        scanner, samples = self._scanner, self._interpolator.samples
        antenna, row_bytes = scanner.antennas[index], 8 * len(scanner.medium.wavenumbers)
        can_cache = row_bytes * len(samples) * sum(item.mode_count for item in scanner.antennas) <= MAX_CACHED_BYTES
        row_count = _MAX_BLOCK_BYTES // (row_bytes * antenna.mode_count) + 1
        for start in range(0, len(samples), row_count):
            rows = slice(start, start + row_count)
            if (fields := self._mode_fields.get((index, start))) is None:
                fields = scanner.radiate_modes(index, samples.select_rows(rows))
            if can_cache:
                self._mode_fields[index, start] = fields
            yield rows, fields

    def _compute_incident_fields(self, batch: Sequence[Illumination]) -> Complexes:
        scanner = self._scanner
        fields = np.zeros((len(scanner.medium.wavenumbers), len(self._interpolator.samples), len(batch)), np.complex64)
        for index, antenna in enumerate(scanner.antennas):
            if any(index in item.amplitudes for item in batch):
                zeros = np.zeros((len(fields), antenna.mode_count))
                amplitudes = np.stack([item.amplitudes.get(index, zeros) for item in batch], -1, dtype=np.complex64)
                for rows, mode_fields in self._iterate_mode_fields(index):
                    fields[:, rows] += mode_fields @ amplitudes
        return fields

    def _receive_moments(self, batch: Sequence[Illumination], moments: Complexes) -> list[ModeValues]:
        reactions = [ModeValues() for _ in batch]
        for index in sorted({index for item in batch for index in item.receivers}):
            parts = [fields.mT @ moments[:, rows] for rows, fields in self._iterate_mode_fields(index)]
            values = np.sum(parts, axis=0, dtype=complex)
            for column, item in enumerate(batch):
                if index in item.receivers:
                    reactions[column][index] = values[..., column]
        return reactions
