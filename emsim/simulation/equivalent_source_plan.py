"""The plan that solves a scene's antennas and its body apart: when it applies, what it costs, and its result."""

import logging
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod

import numpy as np

from emsim.acceleration.bare_body import BareBody
from emsim.acceleration.equivalent_sources.body_mesh import (
    build_huygens_surface,
    find_body_nodes,
    is_unbounded,
    list_boundary_points,
    make_body_grid,
)
from emsim.acceleration.equivalent_sources.body_solver import MAX_CACHED_BYTES, choose_batch_bytes
from emsim.acceleration.equivalent_sources.delay_fit import choose_solved_frequencies
from emsim.acceleration.equivalent_sources.dipoles import Medium
from emsim.acceleration.equivalent_sources.illuminations import choose_combinations, sample_surface
from emsim.acceleration.equivalent_sources.method import CoupledSolver, add_central_port
from emsim.acceleration.equivalent_sources.scanner import PlacedModel, Scanner
from emsim.acceleration.equivalent_sources.stiffness import compute_edge_midpoints_mm
from emsim.acceleration.equivalent_sources.wall import Wall, find_wall
from emsim.core.constants import Floats, Mask
from emsim.core.errors import InputError, ResourceError
from emsim.core.machine import require_memory
from emsim.fdtd.grid import Grid
from emsim.fdtd.kernels.stepper import TIME_BLOCK_STEPS
from emsim.fdtd.model import estimate_memory_bytes, fit_materials
from emsim.fdtd.monitors.zone_monitor import estimate_snapshot_count
from emsim.fdtd.propagation import estimate_round_trip_time_s
from emsim.geometry.base import merge_bounds
from emsim.scene.layout import Layout
from emsim.scene.solution import ProgressCallback, Solution, scale_progress
from emsim.simulation.antenna_plan import MIN_DISTANCE_FRACTION, AntennaPlan
from emsim.simulation.equivalent_source_results import assemble_empty_solution, solve_separated_scene
from emsim.simulation.expansion import ExpandedScene
from emsim.simulation.method_plan import SolveContext
from emsim.simulation.separation import SeparatedScene, is_separable, separate_scene
from emsim.simulation.update_counts import (
    DISCRETISATION_UPDATES_PER_CELL,
    SAMPLES_PER_SETUP,
    estimate_run_updates,
    estimate_single_mesh_updates,
)

_logger = logging.getLogger(__name__)

_MIN_SAVING_RATIO = 1.5
_MAX_SUBGRID_SAVING_RATIO = 100  # a plan that saves more than this on one mesh is not compared with subgrids
_MIN_LONE_UPDATES = 5e8  # the limit below, for an antenna that is only turned into its own frame
_MIN_UPDATES = 2e9  # of the solve on one mesh, under which the fixed costs of coupling leave no saving
_PLANNING_LINE_COUNT = 64  # along each axis, on which the gap to the body is measured
_DURATION_FACTOR = 1.5  # the length of a response over the time of its last direct echo
# Costs in cell updates: of a driven edge in one step, of one sample's field from a node before the skeleton drops most
# nodes, and of planning a solve.
_EDGE_UPDATES, _GREEN_UPDATES, _FIXED_UPDATES = 2, 1, 2e8
_INCLUSION_FRACTION = 0.75  # of a dataset's samples, of which between half and all have an inclusion
_WALL_GREEN_UPDATES = 3  # in place of `_GREEN_UPDATES`, above a layered wall
_MIN_COMPRESSED_COUNT, _TRIAL_FREQUENCY_COUNT = 5, 5
_MAX_DIRECT_EDGE_COUNT, _EDGES_PER_SAMPLE = 1e5, 5
_MEMORY_REMEDY = 'Check the sizes and their units, lower the highest frequency, or use accuracy = "draft".'


def plan_equivalent_sources(expanded: ExpandedScene, context: SolveContext) -> "EquivalentSourcePlan | None":
    """Return the plan if the antennas lie in the background, clear of each other and of the body, and it saves work."""
    try:
        if not is_separable(expanded):
            return None
        if (rival_updates := estimate_single_mesh_updates(expanded, context)) < _MIN_LONE_UPDATES:
            return None
        plan = EquivalentSourcePlan(expanded, separate_scene(expanded, context.draw_sample), context)
        if (rival_updates < _MIN_UPDATES and not plan.is_lone_antenna) or not plan.has_clearance:
            return None
        if _MIN_SAVING_RATIO * plan.update_count < rival_updates < _MAX_SUBGRID_SAVING_RATIO * plan.update_count:
            rival_updates = estimate_single_mesh_updates(expanded, context, with_subgrids=True)
        return plan if _MIN_SAVING_RATIO * plan.update_count < rival_updates else None
    except (InputError, ResourceError) as error:  # the solve on one mesh reports it, if it is the scene's own fault
        _logger.debug("The antennas cannot be solved apart: %s", error)
        return None


def _create_medium(layout: Layout, frequencies_hz: Floats) -> Medium:
    background = layout.materials[layout.background]
    return Medium(frequencies_hz, np.array([background.compute_wavenumber(value) for value in frequencies_hz]))


@dataclass(frozen=True, eq=False)
class EquivalentSourcePlan:
    expanded: ExpandedScene
    scene: SeparatedScene
    context: SolveContext

    @cached_property
    def _background(self) -> Layout:
        return self.scene.body.remove_inclusions()

    @property
    def _has_body(self) -> bool:
        return bool(self._background.bodies or self._background.zones)

    @property
    def is_lone_antenna(self) -> bool:
        return not self._has_body and len(self.scene.views[0]) == 1

    @cached_property
    def _wall(self) -> Wall | None:
        """The layers that the Green's function includes, if there is also a bounded body to mesh."""
        wall = find_wall(self._background, self.scene.antenna_bounds_mm)
        return wall if wall and wall.scatterer.bodies else None

    @property
    def _scatterer(self) -> Layout:
        """The bodies that the Huygens surface encloses."""
        return self._wall.scatterer if self._wall else self._background

    @cached_property
    def _gaps_mm(self) -> Floats:
        """The distance from each placement to the body or to its wall."""
        if not (wall := self._wall):
            return self._scatterer_gaps_mm
        heights_mm = [wall.compute_heights_mm(item.box_points_mm[:, wall.axis]).min() for item in self.scene.placements]
        return np.minimum(self._scatterer_gaps_mm, heights_mm)

    @cached_property
    def _coarse_nodes(self) -> tuple[Grid, Mask]:
        """A coarse grid for planning, and its nodes that lie in `_scatterer`."""
        bounds_mm = self._scatterer.compute_content_bounds()
        if is_unbounded(self._scatterer):
            bounds_mm = merge_bounds([bounds_mm, self.scene.antenna_bounds_mm])
        step_mm = np.ptp(bounds_mm, axis=0).max() / _PLANNING_LINE_COUNT
        lines_mm = tuple(np.arange(low - 1.5 * step_mm, high + 2 * step_mm, step_mm) for low, high in bounds_mm.T)
        return Grid(lines_mm, np.zeros((2, 3), int)), find_body_nodes(self._scatterer, lines_mm)

    @cached_property
    def _scatterer_gaps_mm(self) -> Floats:
        """The distance from each placement to `_scatterer`, to within a cell of the coarse grid."""
        if not self._has_body:
            return np.full(len(self.scene.placements), np.inf)
        grid, is_body = self._coarse_nodes
        points_mm = grid.get_node_positions(np.argwhere(is_body))
        return np.array([placement.compute_distance_mm(points_mm) for placement in self.scene.placements])

    @property
    def has_clearance(self) -> bool:
        return bool(np.all(np.minimum(self._gaps_mm / 2, self.scene.neighbour_distances_mm) > self._min_distances_mm))

    @property
    def _min_distances_mm(self) -> Floats:
        return np.array([MIN_DISTANCE_FRACTION * item.antenna.half_size_mm for item in self.scene.placements])

    @cached_property
    def grid(self) -> Grid:
        gap_mm = float(self._scatterer_gaps_mm.min())
        return make_body_grid(self._background, self.scene.antenna_bounds_mm, gap_mm, is_unbounded(self._scatterer))

    @cached_property
    def _antenna_plans(self) -> list[AntennaPlan]:
        scene, plans = self.scene, []
        for antenna in scene.antennas:
            is_placed = [item.antenna is antenna for item in scene.placements]
            gap_mm, distance_mm = (
                float(item[is_placed].min()) for item in (self._gaps_mm, scene.neighbour_distances_mm)
            )
            plans.append(AntennaPlan(antenna, gap_mm, distance_mm, scene.is_shared, self.context.threads))
        return plans

    def estimate_memory_bytes(self) -> float:
        """Return the memory of the largest solve. The body's adds the sources and the records of its surface."""
        sizes_bytes = [plan.estimate_memory_bytes() for plan in self._antenna_plans]
        if self._has_body:
            snapshot_count = estimate_snapshot_count(add_central_port(self._background))
            # The sources span about a third of the run, and a record is held twice while it is joined.
            surface_bytes = 4 * self._estimate_edge_count() * (snapshot_count / 3 + 2 * TIME_BLOCK_STEPS)
            surface_bytes += 4 * self._estimate_sample_count() * 3 * snapshot_count + MAX_CACHED_BYTES / 2
            if (view_count := len(self.scene.views)) > 1:
                field_count = self._estimate_run_count() * self._estimate_frequency_count()
                field_bytes = 8 * field_count * self._estimate_sample_count()
                surface_bytes += min(field_bytes, choose_batch_bytes(self.grid, view_count))
            pole_count = len(fit_materials(self._background).relaxation_times_s)
            sizes_bytes.append(estimate_memory_bytes(self._background, self.grid, pole_count) + surface_bytes)
        return max(sizes_bytes)

    def _estimate_sample_count(self) -> float:
        """Return the points at which Green's functions are evaluated. Only a fine surface is interpolated."""
        edge_count = self._estimate_edge_count()
        return min(edge_count, max(_MAX_DIRECT_EDGE_COUNT, edge_count / _EDGES_PER_SAMPLE))

    def _estimate_edge_count(self) -> float:
        """Return the edges of a Huygens surface with two thirds of the area of the domain: 4 for each cell's face."""
        interior_shape = self.grid.shape - self.grid.absorber_cell_counts.sum(axis=0)
        return (
            4 * 2 * float(interior_shape @ np.roll(interior_shape, 1)) * (1 if is_unbounded(self._scatterer) else 2 / 3)
        )

    def _estimate_antenna_updates(self) -> float:
        return sum(plan.estimate_updates() for plan in self._antenna_plans)

    def _estimate_frequency_count(self) -> int:
        return len(choose_solved_frequencies(self._background.frequencies_hz, self._estimate_echo_duration_s()))

    def _estimate_run_count(self) -> int:
        """Return the number of illuminations that current elements in place of the ports would be compressed to."""
        layout = self._background
        ports = [
            (item.pose, item.antenna.layout.ports[feed[0]])
            for item in self.scene.placements
            for feed in item.antenna.layout.feed_port_names
        ]
        if len(ports) < _MIN_COMPRESSED_COUNT:
            return len(ports)
        low_hz, high_hz = layout.frequencies_hz[[0, -1]]
        medium = _create_medium(layout, np.linspace(low_hz, high_hz, _TRIAL_FREQUENCY_COUNT))
        samples = sample_surface(list_boundary_points(*self._coarse_nodes))
        fields = [
            medium.radiate_moments(
                samples.transform_to_local(pose),
                port.get_bounds().mean(axis=0, keepdims=True),
                np.tile(port.get_direction()[:, None], (_TRIAL_FREQUENCY_COUNT, 1, 1)),
            )
            for pose, port in ports
        ]
        weights = choose_combinations(np.concatenate(fields, axis=2, dtype=complex))
        return len(ports if weights is None else weights)

    def _estimate_body_updates(self) -> float:
        if not self._has_body:
            return 0.0
        grid, scene = self.grid, self.scene
        edge_count = self._estimate_edge_count()
        run_updates = estimate_run_updates(add_central_port(self._background), grid)
        run_count = self._estimate_run_count()
        node_count = sum(
            prod(item.antenna.create_box(item.antenna.half_size_mm).node_counts) for item in scene.placements
        )
        frequency_count = self._estimate_frequency_count()
        solve_updates = run_count * run_updates * (1 + _EDGE_UPDATES * edge_count / grid.cell_count)
        green_updates = _WALL_GREEN_UPDATES if self._wall else _GREEN_UPDATES
        solve_updates += green_updates * self._estimate_sample_count() * node_count * frequency_count + _FIXED_UPDATES
        solve_updates += DISCRETISATION_UPDATES_PER_CELL * grid.cell_count
        calibration = self.expanded.scene.calibration
        inclusion_fraction = bool(self._background.zones) * (_INCLUSION_FRACTION if scene.is_shared else 1)
        solve_count = 1 + inclusion_fraction * (1 if "twin" in calibration else 1 / run_count)
        return solve_updates * (
            solve_count + ("empty" in calibration and bool(self._background.remove_tissue().bodies))
        )

    @cached_property
    def setup_update_count(self) -> float:
        return self._estimate_antenna_updates() if self.scene.is_shared else 0.0

    @cached_property
    def sample_update_count(self) -> float:
        return self._estimate_body_updates() + (0 if self.scene.is_shared else self._estimate_antenna_updates())

    @property
    def update_count(self) -> float:
        return self.setup_update_count / SAMPLES_PER_SETUP + self.sample_update_count

    @property
    def sample_mesh(self) -> tuple[Layout, Grid]:
        return (self._background, self.grid) if self._has_body else self._antenna_plans[0].meshes[0]

    def _estimate_echo_duration_s(self) -> float:
        return _DURATION_FACTOR * estimate_round_trip_time_s(self.expanded.layout)

    def build_scanner(self, progress: ProgressCallback) -> Scanner | None:
        """Return the antennas' models at their poses, or None if an antenna's own mesh leaves no room around it."""
        layout, scene, memoise = self._background, self.scene, self.context.background_cache.memoise
        plans, ringing_progress = self._antenna_plans, scale_progress(progress, 0, 0.1)
        ringing_s = max(memoise(plan.key, partial(plan.measure_ringing_s, ringing_progress)) for plan in plans)
        if not np.isfinite(ringing_s):
            return None
        frequencies_hz = choose_solved_frequencies(
            layout.frequencies_hz, self._estimate_echo_duration_s() + 2 * ringing_s
        )
        medium, models = _create_medium(layout, frequencies_hz), {}
        for index, plan in enumerate(plans):
            model_progress = scale_progress(progress, 0.1 + 0.9 * index / len(plans), 0.9 / len(plans))
            key = plan.key, len(frequencies_hz)
            models[plan.antenna] = memoise(key, partial(plan.build_model, medium, model_progress))
        placed_models = [PlacedModel(models[item.antenna], item.pose) for item in scene.placements]
        return Scanner(medium, placed_models, scene.views, memoise)

    def prepare_solver(self, progress: ProgressCallback) -> CoupledSolver | None:
        """Return the solver of the scene's body, or None if the Huygens surface passes too near an antenna."""
        layout, grid, placements = self._background, self.grid, self.scene.placements
        require_memory(
            self.estimate_memory_bytes(), "mesh", f"{' × '.join(map(str, grid.shape))} cells", _MEMORY_REMEDY
        )
        is_body = find_body_nodes(self._scatterer, grid.lines)
        surface = build_huygens_surface(self._scatterer, grid, is_body)
        points_mm = compute_edge_midpoints_mm(grid, surface.edges)
        distances_mm = np.array([item.compute_distance_mm(points_mm) for item in placements])
        if np.any(distances_mm < self._min_distances_mm) or not (scanner := self.build_scanner(progress)):
            return None
        body = BareBody(layout, grid, self.context.threads)
        return CoupledSolver(scanner, layout, body, surface, list_boundary_points(grid, is_body), self._wall)

    def solve_scene(self, progress: ProgressCallback) -> Solution | None:
        if not self._has_body:
            scanner = self.build_scanner(progress)
            return assemble_empty_solution(self.expanded, scanner) if scanner else None
        antenna_fraction = 0.05 if self.scene.is_shared else self._estimate_antenna_updates() / self.update_count
        if not (solver := self.prepare_solver(scale_progress(progress, 0, antenna_fraction))):
            return None
        report_progress = scale_progress(progress, antenna_fraction, 1 - antenna_fraction)
        return solve_separated_scene(self.expanded, self.scene, solver, self.context, report_progress)
