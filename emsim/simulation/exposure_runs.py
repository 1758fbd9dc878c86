"""The runs of one view of an exposure assessment: the main mesh, a second mesh, and the perturbations of the budget."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from emsim.core.constants import GHZ, Floats
from emsim.core.errors import EmsimError
from emsim.exposure.drive import Drive
from emsim.exposure.maps import compute_cell_powers
from emsim.exposure.margin import add_averaging_margin
from emsim.exposure.mesh_metrics import ExposureMetrics
from emsim.exposure.perturbations import TissueShift, extend_domain, raise_tissue_permittivity, scale_tissue
from emsim.exposure.standards.limits import INCIDENT_COUNTERPARTS, Quantity
from emsim.exposure.standards.verdict import ExposureMetric
from emsim.exposure.tissue_fields import TissueFields
from emsim.exposure.uncertainty import BudgetRuns, Run
from emsim.fdtd.dielectrics.dispersion_correction import compute_permittivity_scales
from emsim.fdtd.grid import Grid
from emsim.fdtd.mesh.generation import make_grid
from emsim.fdtd.model import discretise_layout, discretise_on_grid, require_solve_memory
from emsim.scene.layout import Layout
from emsim.scene.parts import Fields
from emsim.scene.solution import ProgressCallback, scale_progress
from emsim.simulation.mesh_refinement import estimate_mesh_error, is_refinable

_MAIN_MESH_REFINEMENT = 1.2  # on the default mesh, absorption in wet tissue is 2 % too high
_CELL_RATIOS = 2, 1.4, 1.2, 1 / 1.4
"""The second mesh's cell size over the main one's. The first ratio that can represent the scene is used."""
_MIN_REFINEMENT, _MAX_REFINEMENT = 0.25, 16
_ASSUMED_ORDER = 1  # under the scheme's order, because a verdict needs a bound on the error
_MAX_DEFAULT_POSITION_TOLERANCE_MM = 0.5  # surfaces are located within their cells, so large cells do not misplace them
_MAX_ADDED_COUNT, _MAX_ATTEMPT_COUNT = 12, 3  # frequencies added per attempt, and attempts per run
_PROGRESS_RANGES = {
    Run.SECOND: (0, 0.08),
    Run.SCALED_TISSUE: (0.08, 0.08),
    Run.RAISED_PERMITTIVITY: (0.16, 0.08),
    Run.SHIFTED_TISSUE: (0.24, 0.08),
    Run.EXTENDED_DOMAIN: (0.32, 0.08),
    Run.MAIN: (0.4, 0.59),
}

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _BaseRun:
    """What the perturbed runs take from the run that they are compared with."""

    run: Run
    layout: Layout
    grid: Grid
    recorded_hz: Floats
    shift: TissueShift | None


@dataclass(eq=False)
class ViewSolver:
    """Solves the runs of one view. With `covers_band`, the band between `frequencies_hz` is assessed too."""

    drive: Drive
    frequencies_hz: Floats
    covers_band: bool
    thread_count: int
    progress: ProgressCallback
    statistics: list[dict[str, Any]] = field(default_factory=list)
    """The purpose, cell count, step count and convergence of each run."""
    _metrics: dict[Run, ExposureMetrics] = field(default_factory=dict)
    _failures: list[str] = field(default_factory=list)

    def solve_view(self, view: Layout) -> tuple[TissueFields, BudgetRuns]:
        """Return the fields on the main mesh, and the metrics of all runs."""
        conditions, recorded_hz = self.drive.conditions, self.frequencies_hz
        mesh = add_averaging_margin(view).mesh
        mesh = mesh.replace(refinement=min(mesh.refinement * _MAIN_MESH_REFINEMENT, _MAX_REFINEMENT))
        layout = replace(view, mesh=mesh, fields=_create_fields(recorded_hz))
        require_solve_memory(layout, grid := make_grid(layout))
        if not conditions.second_mesh:
            return self._solve_run(Run.MAIN, layout, grid, recorded_hz), BudgetRuns(self._metrics)
        cell_ratio, base = self._solve_second_mesh(layout)
        if is_second_mesh_cheaper := base.grid.cell_count < grid.cell_count:
            self._solve_perturbations(base)
        recorded_hz = np.union1d(recorded_hz, np.round([self.find_peak_metric(Run.SECOND).frequency_hz]))
        tissue_fields = self._solve_run(Run.MAIN, layout, grid, recorded_hz)
        main_base = self._describe_base(Run.MAIN, tissue_fields)
        if not is_second_mesh_cheaper:
            self._solve_perturbations(base := main_base)
        if (tolerance_mm := conditions.position_tolerance_mm) is None:
            cell_mm = abs(main_base.shift.offset_mm) if main_base.shift else 0
            tolerance_mm = min(cell_mm / 2, _MAX_DEFAULT_POSITION_TOLERANCE_MM)
        return tissue_fields, BudgetRuns(
            self._metrics,
            base.run,
            estimate_mesh_error(1, max(cell_ratio, 1 / cell_ratio), _ASSUMED_ORDER, is_coarser_mesh=cell_ratio < 1),
            conditions.tissue_tolerance,
            tolerance_mm,
            base.shift.normal_distance_mm if base.shift else np.inf,
            conditions.device_tolerance,
            tuple(self._failures),
        )

    def find_peak_metric(self, run: Run) -> ExposureMetric:
        """Return the highest 1 g SAR of the assessed cases in `run`."""
        metrics = (
            self._metrics[run].find_max_metric(case, Quantity.SAR_1G, self.drive.conditions.power_reference, 0, np.inf)
            for case in self.drive.assessed_cases
        )
        return max(filter(None, metrics), key=lambda metric: metric.value)

    def _solve_second_mesh(self, main_layout: Layout) -> tuple[float, _BaseRun]:
        """Return the first of `_CELL_RATIOS` at which the scene can be solved, and that run.

        Given lines cannot be scaled, so their second mesh is an automatic one. Its true ratio is then unknown, and the
        largest ratio, which gives the smallest estimate, is not used.
        """
        mesh, errors = main_layout.mesh, []
        for cell_ratio in _CELL_RATIOS[0 if is_refinable(mesh) else 1 :]:
            if _MIN_REFINEMENT <= (refinement := mesh.refinement / cell_ratio) <= _MAX_REFINEMENT:
                if cell_ratio < 1:  # an error of the main mesh is raised before this expensive run
                    discretise_layout(main_layout, self.thread_count)
                cleared_settings = dict.fromkeys(("x_mm", "y_mm", "z_mm", "steps", "time_step_ps"))
                layout = replace(main_layout, mesh=mesh.replace(refinement=refinement, **cleared_settings))
                try:
                    tissue_fields = self._solve_run(Run.SECOND, layout, make_grid(layout), self.frequencies_hz)
                    return cell_ratio, self._describe_base(Run.SECOND, tissue_fields)
                except EmsimError as error:
                    _logger.debug("No second mesh at a cell ratio of %.3g: %s", cell_ratio, error)
                    errors.append(error)
        raise errors[-1]

    def _describe_base(self, run: Run, tissue_fields: TissueFields) -> _BaseRun:
        metric, model = self.find_peak_metric(run), tissue_fields.model
        powers_w = compute_cell_powers(tissue_fields, metric)
        shift = TissueShift.from_absorption(tissue_fields.mesh, powers_w, np.array(metric.position_mm))
        return _BaseRun(run, model.layout, model.grid, tissue_fields.frequencies_hz, shift)

    def _iterate_perturbations(self, base: _BaseRun) -> Iterator[tuple[Run, Callable[[], tuple[Layout, Grid]]]]:
        """Yield each perturbed run that can change the exposure, with a function that returns its layout and grid."""
        conditions, layout, grid, shift = self.drive.conditions, base.layout, base.grid, base.shift
        if conditions.tissue_tolerance:
            factor = 1 + conditions.tissue_tolerance
            yield Run.SCALED_TISSUE, lambda: (scale_tissue(layout, factor), grid)
            yield Run.RAISED_PERMITTIVITY, lambda: (raise_tissue_permittivity(layout, factor), grid)
        if shift and conditions.position_tolerance_mm != 0:
            yield Run.SHIFTED_TISSUE, lambda: (shift.translate_tissue(layout), grid)
        if grid.absorber_cell_counts.any():
            yield Run.EXTENDED_DOMAIN, lambda: (layout, extend_domain(layout, grid))

    def _solve_perturbations(self, base: _BaseRun) -> None:
        permittivity_scales = compute_permittivity_scales(base.layout, base.grid)
        for run, perturb_model in self._iterate_perturbations(base):
            try:
                self._solve_run(run, *perturb_model(), base.recorded_hz, permittivity_scales)
            except EmsimError as error:
                self._failures.append(f'the run "{run.value}" failed ({error.location}: {error.cause})')

    def _solve_run(
        self, run: Run, layout: Layout, grid: Grid, recorded_hz: Floats, permittivity_scales: Floats | None = None
    ) -> TissueFields:
        """Solve `layout` on `grid` and store its metrics. A frequency that cannot be interpolated is then recorded."""
        drive, progress = self.drive, scale_progress(self.progress, *_PROGRESS_RANGES[run])
        limits = drive.conditions.list_limits(self.frequencies_hz, drive.build_scan())
        needs_incident_field = run in (Run.MAIN, Run.SECOND, Run.SHIFTED_TISSUE) and any(
            limit.quantity in INCIDENT_COUNTERPARTS for limit in limits
        )
        scales = compute_permittivity_scales(layout, grid) if permittivity_scales is None else permittivity_scales
        for attempt_index in range(_MAX_ATTEMPT_COUNT):
            require_solve_memory(layout := replace(layout, fields=_create_fields(recorded_hz)), grid)
            tissue_fields = TissueFields(
                discretise_on_grid(layout, grid, self.thread_count, scales),
                self.thread_count,
                scale_progress(progress, 1, 0) if attempt_index else progress,
                covers_band=self.covers_band,
                body_mass_kg=drive.conditions.body_mass_kg,
            )
            if needs_incident_field:
                tissue_fields.solve_without_body(scale_progress(progress, 1, 0))
            metrics = ExposureMetrics.evaluate_cases(tissue_fields, drive.cases, drive.assessed_cases)
            if run == Run.MAIN and self.covers_band and drive.conditions.sweep_duration_s:
                metrics.evaluate_sweep(tissue_fields, drive.cases, drive.frequencies_hz)
            _logger.debug("Solved the run '%s', with %d recorded frequencies", run.value, len(recorded_hz))
            if not (unresolved_hz := metrics.list_unresolved_hz()):
                break
            recorded_hz = np.union1d(recorded_hz, np.round(unresolved_hz[:_MAX_ADDED_COUNT]))
        self._metrics[run] = metrics
        counts = {key: tissue_fields.run.quality[key] for key in ("cells", "steps")}
        self.statistics.append({"run": run.value, **counts, "converged": tissue_fields.is_converged})
        return tissue_fields


def _create_fields(recorded_hz: Floats) -> Fields:
    return Fields(frequencies_ghz=tuple(recorded_hz / GHZ), sar=True)
