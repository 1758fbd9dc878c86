"""The exposure assessment of a scene: each view is solved, and its metrics are compared with the limits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from emsim.core.constants import GHZ, Floats
from emsim.core.devices import Device
from emsim.core.errors import InputError
from emsim.exposure.assessment import Assessment
from emsim.exposure.conditions import Conditions
from emsim.exposure.drive import Drive
from emsim.exposure.limit_checks import SceneExposure, ViewGroup
from emsim.exposure.maps import SarMap, compute_cell_powers, compute_sar_map
from emsim.exposure.setup_record import describe_model
from emsim.exposure.standards.exemptions import Exemption, list_exemptions
from emsim.exposure.standards.limits import MAX_FREQUENCY_HZ, RANGE_EDGES_HZ, Quantity, list_steady_limits
from emsim.exposure.summation import PatternSums
from emsim.exposure.temperature import TemperatureHistory, TemperatureRise
from emsim.exposure.uncertainty import BudgetRuns, Run
from emsim.scene.layout import Layout
from emsim.scene.parts import Frequencies
from emsim.scene.solution import ProgressCallback, scale_progress
from emsim.simulation.expansion import expand_scene
from emsim.simulation.exposure_runs import ViewSolver
from emsim.simulation.scene import Scene
from emsim.thermal.properties import require_thermal_properties

_MIN_RECORDED_COUNT, _MIN_BAND_POINT_COUNT = 7, 401


@dataclass(frozen=True, eq=False)
class ExposurePlan:
    """A scene that has been checked against the conditions, before any solve."""

    views: list[Layout]
    drive: Drive
    frequencies_hz: Floats
    """The frequencies at which fields are recorded."""
    covers_band: bool
    """Whether the band between `frequencies_hz` is assessed too."""


def plan_exposure(scene: Scene, conditions: Conditions, device: Device) -> ExposurePlan:
    """Expand `scene`, and raise InputError if it cannot be assessed under `conditions`."""
    solved_scene, frequencies_hz, covers_band = _plan_frequencies(scene, conditions)
    source_names = ["the plane wave"] if scene.plane_wave else [f"port {i + 1}" for i in range(scene.port_count)]
    drive = Drive.from_conditions(conditions, source_names, scene.view_count, scene.frequencies.to_hz())
    conditions.list_limits(frequencies_hz, drive.build_scan())  # rejects a duty cycle that lacks its burst duration
    views = expand_scene(solved_scene, device).views
    if conditions.temperature:
        require_thermal_properties(views[0])
    return ExposurePlan(views, drive, frequencies_hz, covers_band)


def assess_exposure(
    scene: Scene, conditions: Conditions, thread_count: int, progress: ProgressCallback, device: Device
) -> Assessment:
    """Solve each view of `scene`, and check the worst view and excitation against each limit of `conditions`."""
    plan = plan_exposure(scene, conditions, device)
    results, group_size = _ViewResults(), plan.drive.summed_view_count
    with threadpool_limits(1):
        for start in range(0, len(plan.views), group_size):
            results.add_group(plan, range(start, start + group_size), thread_count, progress)
    exposure = SceneExposure(plan.drive, results.groups, bool(scene.plane_wave))
    checks, metrics = exposure.check_limits(plan.frequencies_hz), exposure.collect_metrics()
    progress(1.0)
    assert results.sar_map
    return Assessment(
        conditions=conditions,
        is_plane_wave=exposure.is_plane_wave,
        checks=checks,
        metrics=metrics,
        metrics_by_case=exposure.collect_case_metrics(),
        spectrum=exposure.collect_spectrum(),
        sar_map=results.sar_map,
        mesh_statistics=results.mesh_statistics,
        setup=max(results.setups, key=lambda item: item[0])[1] | {"cycle_s": plan.drive.cycle_s or None},
        source_ratios=exposure.compute_source_ratios(checks),
        exemptions=_list_exemptions(exposure, [setup["separation_mm"] for _, setup in results.setups]),
        temperature=results.temperature,
        temperature_history=results.temperature_history,
    )


@dataclass(eq=False)
class _ViewResults:
    """The metrics of all views, and the maps of the most exposed one."""

    groups: list[ViewGroup] = field(default_factory=list)
    mesh_statistics: list[dict[str, Any]] = field(default_factory=list)
    setups: list[tuple[float, dict[str, Any]]] = field(default_factory=list)
    """The peak 1 g SAR and the description of each view."""
    sar_map: SarMap | None = None
    temperature: TemperatureRise | None = None
    temperature_history: TemperatureHistory | None = None

    def add_group(self, plan: ExposurePlan, view_indices: range, thread_count: int, progress: ProgressCallback) -> None:
        """Solve the views that transmit in turn, or a single view."""
        drive, conditions, view_count = plan.drive, plan.drive.conditions, len(plan.views)
        runs_by_prefix, sums = dict[str, BudgetRuns](), None
        for view_index in view_indices:
            view_progress = scale_progress(progress, view_index / view_count, 1 / view_count)
            solver = ViewSolver(drive, plan.frequencies_hz, plan.covers_band, thread_count, view_progress)
            tissue_fields, runs = solver.solve_view(plan.views[view_index])
            runs_by_prefix[prefix := f"view {view_index}, " * (view_count > 1)] = runs
            self.mesh_statistics += [row | {"view": view_index} for row in solver.statistics]
            metric = solver.find_peak_metric(Run.MAIN)
            setup = describe_model(tissue_fields, metric.frequency_hz)
            self.setups.append(
                (metric.value, setup | {"view": view_index, "position_tolerance_mm": runs.position_tolerance_mm})
            )
            if drive.is_summed:
                sums = sums or PatternSums(drive, tissue_fields, [plan.views[index] for index in view_indices])
                sums.add_view(tissue_fields, runs.metrics[Run.MAIN])
            if conditions.temperature:
                from emsim.simulation.drive_heating import solve_heating  # compiles the heat solver's kernels

                rise, history = solve_heating(drive, tissue_fields, runs.metrics[Run.MAIN])
                if not self.temperature or rise.peak_c > self.temperature.peak_c:
                    self.temperature, self.temperature_history = rise, history
        self.groups.append(group := ViewGroup(runs_by_prefix, sums.find_peaks() if sums else None))
        if sums and group.summed_peaks:
            pattern_metrics = group.iterate_pattern_metrics(Quantity.SAR_1G, conditions.power_reference, 0, np.inf)
            pattern_index, metric = max(enumerate(pattern_metrics), key=lambda item: item[1].value)
            mesh, powers_w = sums.mesh, sums.get_total_powers_w(pattern_index, conditions.power_reference)
        else:
            metric = replace(metric, case=prefix + metric.case)
            mesh, powers_w = tissue_fields.mesh, compute_cell_powers(tissue_fields, metric)
        if not self.sar_map or metric.value > self.sar_map.metric.value:
            self.sar_map = compute_sar_map(mesh, powers_w * conditions.duty_cycle * (conditions.power_w or 1), metric)


def _list_exemptions(exposure: SceneExposure, separations_mm: Sequence[float]) -> list[Exemption]:
    """Return the FCC's exemptions. They are for the available power, which is the incident one."""
    drive, conditions = exposure.drive, exposure.drive.conditions
    if exposure.is_plane_wave or "fcc" not in conditions.standards:
        return []
    local_limit, mean_power_mw = list_steady_limits("fcc", conditions.population, conditions.region)[0], None
    if conditions.power_w:
        given_metric, incident_metric = (
            exposure.find_mean_metric(Quantity.ABSORBED, reference, 0, np.inf)
            for reference in (conditions.power_reference, "incident")
        )
        assert given_metric and incident_metric
        time_factor = conditions.compute_time_factor(local_limit, drive.build_scan())
        mean_power_mw = round(1e3 * conditions.power_w * time_factor * given_metric.value / incident_metric.value, 9)
    sources = [(drive.frequencies_hz, 1.0)]
    if conditions.sources:
        sources = [(item.frequencies_hz, item.share) for item in drive.list_patterns(drive.frequencies_hz)[0].emissions]
    return list_exemptions(sources, mean_power_mw, min(separations_mm), conditions.region)


def _plan_frequencies(scene: Scene, conditions: Conditions) -> tuple[Scene, Floats, bool]:
    """Return the scene to solve, the frequencies in Hz to record, and whether the band between them is assessed too."""
    if scene.solver != "fdtd":
        raise InputError("solver", "exposure needs a 3D scene", 'Use solver = "fdtd".')
    scene.require_solvable()
    if conditions.power_w and bool(conditions.incident_w_m2) != bool(scene.plane_wave):
        raise InputError(
            "the power",
            "does not match the scene's source",
            "Give incident_w_m2 for a plane wave, and accepted_mw or incident_mw for ports.",
        )
    band_hz, requested_hz = scene.frequencies.to_hz(), np.array(conditions.requested_ghz) * GHZ
    if band_hz[-1] > MAX_FREQUENCY_HZ:
        raise InputError("frequencies", "exceed 300 GHz, where the limits end", "Lower them.")
    if np.any((requested_hz < band_hz[0] * (1 - 1e-9)) | (requested_hz > band_hz[-1] * (1 + 1e-9))):
        cause = f"lies outside the scene's {band_hz[0] / GHZ:g}-{band_hz[-1] / GHZ:g} GHz"
        remedy = "Choose a frequency in that band, or widen the scene's frequencies."
        raise InputError("sources" if conditions.sources else "frequency_ghz", cause, remedy)
    if len(requested_hz) or len(band_hz) == 1:
        return scene.replace(fields=None), np.unique((requested_hz if len(requested_hz) else band_hz).round()), False
    range_edges_hz = [edge_hz for edge_hz in RANGE_EDGES_HZ if band_hz[0] < edge_hz < band_hz[-1]]
    recorded_count = _MIN_RECORDED_COUNT + int(3 * max(np.log2(band_hz[-1] / band_hz[0] / 3), 0))
    dense_frequencies = Frequencies(
        start_ghz=band_hz[0] / GHZ, stop_ghz=band_hz[-1] / GHZ, count=max(len(band_hz), _MIN_BAND_POINT_COUNT)
    )
    return (
        scene.replace(fields=None, frequencies=dense_frequencies),
        np.union1d(np.geomspace(band_hz[0], band_hz[-1], recorded_count).round(), np.array(range_edges_hz)),
        True,
    )
