"""Solves a body under a scanner, with further illuminations until the returning waves are resolved."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from emsim.acceleration.bare_body import BareBody
from emsim.acceleration.equivalent_sources.body_mesh import HuygensSurface
from emsim.acceleration.equivalent_sources.body_solver import BodyResponses, BodySolver
from emsim.acceleration.equivalent_sources.illuminations import Illumination, IlluminationBasis, sample_surface
from emsim.acceleration.equivalent_sources.scanner import Scanner, ViewSolution
from emsim.acceleration.equivalent_sources.stiffness import compute_edge_midpoints_mm
from emsim.acceleration.equivalent_sources.wall import Wall
from emsim.acceleration.equivalent_sources.wall_fields import WallFields
from emsim.core.constants import Complexes, Floats
from emsim.fdtd.model import Model
from emsim.fdtd.monitors.spectra import compute_min_step_count
from emsim.fdtd.settings import ACCURACY_SETTINGS
from emsim.scene.layout import Layout
from emsim.scene.ports import Port
from emsim.scene.solution import ProgressCallback, ignore_progress, scale_progress

TARGET_ERRORS = {"draft": 0.01, "normal": 0.005, "fine": 0.0025}
"""For each accuracy, the target of each of the method's relative errors."""

_MAX_ROUND_COUNT = 3
_PILOT_TOLERANCE_FACTOR = 1 / 3  # so that its step count also converges with other illuminations and with inclusions


@dataclass(frozen=True, eq=False)
class BodySolution:
    """The runs of one body, and the views that follow from them."""

    illuminations: list[Illumination]
    responses: BodyResponses
    views: list[ViewSolution]
    step_s: float

    @property
    def nbytes(self) -> int:
        return sum(item.surface_fields.nbytes for item in self.illuminations) + 3 * sum(
            view.amplitudes.nbytes for view in self.views
        )

    @property
    def return_error(self) -> float:
        """ρ², the relative error of omitting the reactions between currents outside the span of the illuminations."""
        return max(float(view.residuals.max()) ** 2 for view in self.views)


def add_central_port(layout: Layout) -> Layout:
    """Return the body with a port at its centre, for the estimates of travel times, which start from the ports."""
    centre_mm = layout.compute_content_bounds().mean(axis=0)
    return replace(
        layout, ports={"centre": Port(start_mm=tuple(centre_mm), end_mm=tuple(np.add(centre_mm, (0, 0, 1e-3))))}
    )


class CoupledSolver:
    """Solves the bodies of one background, which share a grid, a time step and their illuminations."""

    def __init__(
        self,
        scanner: Scanner,
        background: Layout,
        body: BareBody,
        surface: HuygensSurface,
        boundary_points_mm: Floats,
        wall: Wall | None,
    ) -> None:
        self.scanner, self._background, self.body, self._surface = scanner, background, body, surface
        self._boundary_points_mm, self.wall, grid = boundary_points_mm, wall, body.grid
        if wall:
            sources_mm = np.concatenate([item.world_nodes_mm for item in scanner.antennas])
            points_mm = compute_edge_midpoints_mm(grid, surface.edges)
            wall_fields = WallFields(wall, scanner.medium, sources_mm, grid.lines[wall.axis], points_mm)
            scanner = replace(scanner, wall_fields=wall_fields)
        self._basis = IlluminationBasis(scanner, sample_surface(boundary_points_mm))
        self._solver = BodySolver(scanner, grid, surface, body.threads)
        self._tolerance = ACCURACY_SETTINGS[background.accuracy].convergence_tolerance
        self._target_error = TARGET_ERRORS[background.accuracy]

    def solve_fixtures(self, fixtures: Layout, wall: Wall | None) -> BodySolution:
        """Solve a subset of the background's bodies on the same mesh. `wall` is that of the subset."""
        solver = CoupledSolver(self.scanner, fixtures, self.body, self._surface, self._boundary_points_mm, wall)
        return solver.solve_background()

    @cached_property
    def _first_amplitudes(self) -> list[Complexes]:
        """The antennas' currents in each view, without the body but with any layered wall."""
        return [view.amplitudes for view in self._basis.scanner.solve_empty_views()]

    @cached_property
    def first_illuminations(self) -> list[Illumination]:
        illuminations = self._basis.create_illuminations(self._first_amplitudes)
        return self._basis.compress_illuminations(illuminations) or illuminations

    def _run_pilot(self, model: Model, progress: ProgressCallback) -> BodyResponses:
        """Run the first illumination of the background `model`. Its step count is the least of all other runs."""
        responses, min_step_count = (
            BodyResponses(),
            compute_min_step_count(add_central_port(model.layout), model.step_s),
        )
        tolerance = _PILOT_TOLERANCE_FACTOR * self._tolerance
        self._solver.add_responses(
            responses, model, self.first_illuminations[:1], [min_step_count], tolerance, progress
        )
        return responses

    def solve_background(self, progress: ProgressCallback = ignore_progress) -> BodySolution:
        """Solve the body without inclusions, in rounds. Each adds the currents that the last one left unresolved."""
        model, illuminations = self.body.discretise_variant(self._background), self.first_illuminations
        responses = self._run_pilot(model, scale_progress(progress, 0, pilot_fraction := 0.8 / len(illuminations)))
        previous_amplitudes = self._first_amplitudes
        report_progress = scale_progress(progress, pilot_fraction, 0.8 - pilot_fraction)
        for round_index in range(_MAX_ROUND_COUNT):
            step_counts = responses.step_counts[:1] * len(illuminations)
            solution = self._solve_body(responses, model, illuminations, step_counts, self._tolerance, report_progress)
            if solution.return_error <= self._target_error:
                break
            corrections = [
                (view.amplitudes - amplitudes) * (view.residuals**2 > self._target_error / 2)
                for view, amplitudes in zip(solution.views, previous_amplitudes, strict=True)
            ]
            previous_amplitudes = [view.amplitudes for view in solution.views]
            additions = self._basis.create_illuminations(corrections)
            if len(receivers := illuminations[0].receivers) == len(self.scanner.antennas):
                additions = [replace(item, receivers=receivers) for item in additions]
            illuminations = illuminations + additions
            report_progress = scale_progress(progress, 0.8 + 0.1 * round_index, 0.1)
        return solution

    def solve_sample(self, layout: Layout, background: BodySolution, progress: ProgressCallback) -> BodySolution:
        """Solve with the illuminations and step counts of `background`, so that their errors cancel in a difference."""
        illuminations, step_counts = background.illuminations, background.responses.step_counts
        return self._solve_body(
            BodyResponses(), self.body.discretise_variant(layout), illuminations, step_counts, np.inf, progress
        )

    def solve_without_background(
        self, layout: Layout, progress: ProgressCallback
    ) -> tuple[BodySolution, BodyResponses] | None:
        """Return the solution of the first round and the background's pilot, or None if more rounds may be needed.

        The margin of a factor of two makes this the round at which `solve_background` stops, whatever the inclusions.
        """
        illuminations = self.first_illuminations
        pilot_fraction = 1 / (len(illuminations) + 1)
        pilot = self._run_pilot(
            self.body.discretise_variant(self._background), scale_progress(progress, 0, pilot_fraction)
        )
        solution = self._solve_body(
            BodyResponses(),
            self.body.discretise_variant(layout),
            illuminations,
            pilot.step_counts * len(illuminations),
            self._tolerance,
            scale_progress(progress, pilot_fraction, 1 - pilot_fraction),
        )
        return (solution, pilot) if solution.return_error <= self._target_error / 2 else None

    def _solve_body(
        self,
        responses: BodyResponses,
        model: Model,
        illuminations: list[Illumination],
        min_step_counts: Sequence[int],
        tolerance: float,
        progress: ProgressCallback,
    ) -> BodySolution:
        if len(responses.reactions) < len(illuminations):
            self._solver.add_responses(responses, model, illuminations, min_step_counts, tolerance, progress)
        views = [
            self._basis.solve_view(view, illuminations, responses.reactions) for view in range(len(self.scanner.views))
        ]
        return BodySolution(illuminations, responses, views, model.step_s)
