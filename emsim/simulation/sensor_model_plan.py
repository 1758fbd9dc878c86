"""Plans and solves the samples of a cohort with the reduced model of their common sensor."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from emsim.acceleration.audit import MAX_SIGNAL_ERROR
from emsim.acceleration.cache import create_idle_thread_counter, create_missing_files
from emsim.acceleration.sensor.body_response import BodyMesh, BodyRecords, BodySolver
from emsim.acceleration.sensor.partition import Partition, partition_layout
from emsim.acceleration.sensor.reduced_model import compute_peak_error
from emsim.acceleration.sensor.training import SensorModel, Trainer
from emsim.core.constants import MM, Array
from emsim.core.devices import Device
from emsim.core.errors import ConvergenceError, EmsimError, InputError, ResourceError
from emsim.core.files import compute_content_hash
from emsim.fdtd.grid import Grid
from emsim.fdtd.mesh.generation import make_grid
from emsim.fdtd.model import estimate_memory_bytes, fit_materials
from emsim.fdtd.settings import ACCURACY_SETTINGS
from emsim.fdtd.solver.checkpoints import compute_digest, load_or_compute_arrays
from emsim.fdtd.solver.scattering import FdtdSolution
from emsim.scene.layout import Layout
from emsim.scene.network_quality import compute_network_quality
from emsim.scene.solution import ProgressCallback, Solution, ignore_progress, scale_progress
from emsim.simulation.background_cache import BackgroundCache
from emsim.simulation.expansion import ExpandedScene, expand_scene
from emsim.simulation.fdtd_driver import FdtdDriver, compute_background_key, compute_difference_quality
from emsim.simulation.method_plan import SolveContext
from emsim.simulation.scene import Scene
from emsim.simulation.separation import describe_scanner
from emsim.simulation.update_counts import DISCRETISATION_UPDATES_PER_CELL, SAMPLES_PER_SETUP, estimate_run_updates

_logger = logging.getLogger(__name__)

_DRAW_COUNT = 12
_MIN_BODY_COUNT = 6  # distinct ones among the draws; fewer are cheaper to solve in full
_MAX_FEED_COUNT = 4
_MAX_FREQUENCY_RATIO = 3  # a wider band needs too many patterns
_MIN_COST_RATIO = 1  # of a full run, if it did not ring, to the two runs of one pattern
_MIN_GAP_RATIO = 0.7  # of a sample's gap to the smallest of the draws, for which the lattice is made
_MAX_ERROR = 0.02
# Typical values for the estimates of cost: the patterns driven for each feed, the references, and the length of a
# reference's run over that of a run without ringing.
_DRIVEN_COUNT, _REFERENCE_COUNT, _RINGING_FACTOR = 2.5, 4, 3


def plan_sensor_model(expanded: ExpandedScene, context: SolveContext) -> "SensorModelPlan | None":
    """Return the plan if the scene is a sample of a cohort whose bodies face one sensor across a gap."""
    try:
        if not context.draw_sample or not (partition := _find_partition(expanded)):
            return None
        scenes = _draw_scenes(context.draw_sample)
        if _count_bodies(expanded, scenes) < _MIN_BODY_COUNT:
            return None
        cohort = _Cohort(scenes, context, expanded.layout.device)
        plan = SensorModelPlan(expanded, BodyMesh(partition), make_grid(partition.layout), cohort)
        is_cheaper = plan.full_update_count >= _MIN_COST_RATIO * plan.pattern_update_count
        return plan if plan.mesh.resolves_gap and is_cheaper else None
    except (InputError, ResourceError) as error:  # the full solve reports it, if it is the scene's own fault
        _logger.debug("The body cannot be solved without its sensor: %s", error)
        return None


def _draw_scenes(draw_sample: Callable[[int], Scene]) -> list[Scene]:
    scenes = []
    for index in range(_DRAW_COUNT):
        with suppress(EmsimError):  # an invalid sample reports its own error
            scenes.append(draw_sample(index))
    return scenes


def _count_bodies(expanded: ExpandedScene, scenes: Sequence[Scene]) -> int:
    """Estimate, without expanding them, how many distinct backgrounds among `scenes` have the sample's sensor."""
    layout = expanded.layout
    object_bodies = [body for body in layout.bodies if body.is_object]

    def describe_sensor(scene: Scene) -> object:
        metal = [item for item, body in zip(scene.objects, object_bodies, strict=False) if body.is_metal]
        return describe_scanner(scene), scene.ports, scene.loads, metal

    def describe_background(scene: Scene) -> str:
        excluded_keys: dict[str, Any] = {"tumours": True, "nodes": True, "materials": set(layout.sampled_materials)}
        excluded_keys["objects"] = {index for index, body in enumerate(object_bodies) if body.is_inclusion}
        return scene.model_dump_json(exclude=excluded_keys)

    sensor = describe_sensor(expanded.scene)
    return len({describe_background(scene) for scene in scenes if describe_sensor(scene) == sensor})


def _find_partition(expanded: ExpandedScene) -> Partition | None:
    """Return the partition of a scene whose results the reduced model can give."""
    layout = expanded.layout
    if len(expanded.views) > 1 or layout.fields or layout.plane_wave or layout.mesh.steps:
        return None
    if layout.changes_terminations or layout.wave_ports:
        return None
    if 2 in layout.symmetry.get_walls_by_axis():  # such a plane must stay at the start of a chunk of the mesh
        return None
    is_wideband = layout.frequencies_hz[-1] > _MAX_FREQUENCY_RATIO * layout.frequencies_hz[0]
    if is_wideband or len(layout.feed_port_names) > _MAX_FEED_COUNT or not (partition := partition_layout(layout)):
        return None
    if "empty" in layout.calibration and layout.remove_inclusions().remove_tissue().bodies != partition.sensor_bodies:
        return None
    return partition if partition.gap_mm else None


@dataclass(frozen=True, eq=False)
class _Cohort:
    """Fixed draws of a dataset, without their inclusions, and the files that its workers derive from them."""

    scenes: Sequence[Scene]
    context: SolveContext
    device: Device

    @cached_property
    def directory(self) -> Path:
        hashes = [compute_content_hash(path) for scene in self.scenes for path in scene.list_input_files()]
        key = compute_digest([*(scene.model_dump_json() for scene in self.scenes), *hashes, self.device])
        return (
            self.context.background_directory or self.context.background_cache.temporary_directory
        ) / f"sensor-{key}"

    def contains_sample(self, partition: Partition) -> bool:
        """Return whether enough draws have the sample's sensor, and its gap is not much smaller than theirs."""
        survey = self.load_shared_arrays("survey", self._survey_draws, ignore_progress)
        gaps_mm = survey["gaps_mm"][survey["digests"] == partition.sensor_digest]
        return len(gaps_mm) >= _MIN_BODY_COUNT and partition.gap_mm >= _MIN_GAP_RATIO * gaps_mm.min()

    def _survey_draws(self) -> dict[str, Array]:
        rows = [(partition.sensor_digest, partition.gap_mm) for partition in self._iterate_partitions()]
        return {"digests": np.array([row[0] for row in rows], str), "gaps_mm": np.array([row[1] for row in rows])}

    def _iterate_partitions(self) -> Iterator[Partition]:
        """Yield the partition of each distinct background."""
        keys = set[str]()
        for scene in self.scenes:
            with suppress(InputError):
                expanded = expand_scene(scene, self.device)
                if (key := compute_background_key(expanded)) not in keys and (partition := _find_partition(expanded)):
                    keys.add(key)
                    if BodyMesh(partition).resolves_gap:
                        yield replace(partition, layout=partition.layout.remove_inclusions())

    def load_model(self, sensor_digest: str | None, progress: ProgressCallback) -> SensorModel | None:
        def train_model() -> dict[str, Array]:
            candidates = [item for item in self._iterate_partitions() if item.sensor_digest == sensor_digest]
            trainer = Trainer(candidates, self.context.threads, create_idle_thread_counter(self.directory))
            try:
                return model.to_arrays() if (model := trainer.train_model(progress)) else {}
            except (InputError, ConvergenceError) as error:  # the draw's own sample reports it
                _logger.debug("A reference of the sensor's model cannot be solved: %s", error)
                return {}

        arrays = self.load_shared_arrays(f"model-{sensor_digest}", train_model, progress)
        return SensorModel.from_arrays(arrays) if arrays else None

    def load_signal_error(self, model: SensorModel, sensor_digest: str | None) -> float:
        """Return the relative error of `s - s_twin` against a full solve, on the first draw with an inclusion.

        It is infinite if the model solves no such draw.
        """

        def audit_signal() -> dict[str, Array]:
            for scene in self.scenes:
                with suppress(InputError, ConvergenceError):  # the draw's own sample reports it
                    expanded = expand_scene(scene.replace(calibration=("twin",)), self.device)
                    layout, partition = expanded.layout, _find_partition(expanded)
                    has_inclusions = len(layout.background_bodies) < len(layout.bodies)
                    if not (has_inclusions and partition and partition.sensor_digest == sensor_digest):
                        continue
                    plan = SensorModelPlan(expanded, BodyMesh(partition), make_grid(partition.layout), self)
                    if plan.mesh.resolves_gap and (actual := plan.solve_with_model(model, ignore_progress)):
                        driver = FdtdDriver(self.context.threads, None, None, BackgroundCache())
                        expected = driver.solve_scene(expanded, ignore_progress, None)
                        signal, expected_signal = (run.s - run.references["twin"] for run in (actual, expected))
                        if expected_norm := np.linalg.norm(expected_signal):
                            return {"error": np.array(np.linalg.norm(signal - expected_signal) / expected_norm)}
            return {"error": np.array(np.inf)}

        return float(self.load_shared_arrays(f"signal-{sensor_digest}", audit_signal, ignore_progress)["error"])

    def load_shared_arrays(
        self, name: str, compute_arrays: Callable[[], dict[str, Array]], progress: ProgressCallback
    ) -> dict[str, Array]:
        """Return the named arrays, which one worker computes while any other that needs them waits."""
        path = self.directory / f"{name}.npz"
        create_missing_files(
            {path: lambda: load_or_compute_arrays(path, compute_arrays)}, lambda: progress(0), self.context.threads
        )
        return load_or_compute_arrays(path, compute_arrays)


@dataclass(frozen=True, eq=False)
class SensorModelPlan:
    expanded: ExpandedScene
    mesh: BodyMesh
    full_grid: Grid
    cohort: _Cohort

    @cached_property
    def full_update_count(self) -> float:
        """The cost of a solve with the sensor, if it did not ring."""
        return estimate_run_updates(self.expanded.layout, self.full_grid)

    @cached_property
    def pattern_update_count(self) -> float:
        """The cost of the runs with and without the body, for one pattern of each feed."""
        return 2 * estimate_run_updates(self.expanded.layout, self.mesh.grid)

    @property
    def sample_update_count(self) -> float:
        # A background takes two runs, and inclusions a third. Samples that share a background take about one each.
        run_count = 1.5 if self.cohort.context.get_peers else 2 + bool(self.expanded.layout.zones) / 2
        run_updates = _DRIVEN_COUNT * self.pattern_update_count / 2
        return run_count * (run_updates + DISCRETISATION_UPDATES_PER_CELL * self.mesh.grid.cell_count)

    @property
    def setup_update_count(self) -> float:
        """Each draw is driven with one pattern, and each new reference has all references driven again."""
        pattern_count = _DRAW_COUNT + _DRIVEN_COUNT * _REFERENCE_COUNT * (_REFERENCE_COUNT + 1) / 2
        full_count = _REFERENCE_COUNT + 2 * bool(self.expanded.layout.zones)  # a signal's audit takes two
        return full_count * _RINGING_FACTOR * self.full_update_count + pattern_count * self.pattern_update_count

    @property
    def update_count(self) -> float:
        return self.sample_update_count + self.setup_update_count / SAMPLES_PER_SETUP

    @property
    def sample_mesh(self) -> tuple[Layout, Grid]:
        return self.mesh.layout.remove_inclusions(), self.mesh.grid

    def estimate_memory_bytes(self) -> float:
        layout, pole_count = self.expanded.layout, len(fit_materials(self.expanded.layout).relaxation_times_s)
        body_bytes = 2 * estimate_memory_bytes(layout, self.mesh.grid, pole_count)
        return max(estimate_memory_bytes(layout, self.full_grid, pole_count), body_bytes)

    def solve_scene(self, progress: ProgressCallback) -> Solution | None:
        """Solve the body alone. The background, and no inclusion, decides the reference and any rejection."""
        sensor_digest = self.mesh.partition.sensor_digest
        if not self.cohort.contains_sample(self.mesh.partition):
            return None
        if not (model := self.cohort.load_model(sensor_digest, scale_progress(progress, 0, 0.5))):
            return None
        if self.expanded.layout.zones and (
            not (signal_error := self.cohort.load_signal_error(model, sensor_digest)) <= MAX_SIGNAL_ERROR
        ):
            _logger.debug("The sensor's model changes a signal by %.2g, above %.2g", signal_error, MAX_SIGNAL_ERROR)
            return None
        return self.solve_with_model(model, progress)

    def solve_with_model(self, model: SensorModel, progress: ProgressCallback) -> Solution | None:
        """Return the sample's solution, or None if its estimated error is too large."""
        layout, context = self.expanded.layout, self.cohort.context
        solver = BodySolver(self.mesh, model.lattice, model.patterns, context.threads)

        def solve_background() -> dict[str, Array]:
            return solver.solve_background(model.driven_count, scale_progress(progress, 0.5, 0.3)).to_arrays()

        background = BodyRecords.from_arrays(
            self.cohort.load_shared_arrays(compute_background_key(self.expanded), solve_background, ignore_progress)
            if context.get_peers  # other samples have the same background
            else solve_background()
        )
        response = background.compute_responses(layout.frequencies_hz)
        base_index = model.reduced_model.find_nearest_reference(response)[0]
        run = background_run = self._build_solution(model, background, base_index)
        assert run.truncation_changes is not None
        error = model.estimate_error(response) + compute_peak_error(run.s + run.truncation_changes[0], run.s)
        if not error <= _MAX_ERROR:
            _logger.debug("The estimated error of the sensor's model is %.2g, above %.2g", error, _MAX_ERROR)
            return None
        if len(layout.background_bodies) < len(layout.bodies):
            records = solver.solve_inclusions(background, scale_progress(progress, 0.8, 0.2))
            run = self._build_solution(model, records, base_index)
        quality = run.quality | (compute_difference_quality(run, background_run, None) if layout.zones else {})
        references = {"twin": background_run.s, "empty": model.empty_s}
        return replace(
            run,
            quality=quality | {"method_error": error},
            references={name: references[name] for name in layout.calibration},
        )

    def _build_solution(self, model: SensorModel, records: BodyRecords, base_index: int) -> FdtdSolution:
        layout = self.expanded.layout
        responses = (records.compute_responses(layout.frequencies_hz, truncation) for truncation in range(3))
        s = np.array([model.reduced_model.predict_result(response, base_index).s for response in responses])
        feeds = [[layout.ports[name] for name in feed] for feed in layout.feed_port_names]
        positions_mm = [np.mean([port.get_bounds() for port in feed], axis=(0, 1)) for feed in feeds]
        return FdtdSolution(
            s=s[0],
            quantity="port S-parameters",
            quality={
                "converged": model.convergence_error <= ACCURACY_SETTINGS[layout.accuracy].convergence_tolerance,
                "convergence": model.convergence_error,
                **compute_network_quality(s[0]),
                "material_fit_error": float(fit_materials(layout).max_relative_errors.max()),
                "cells": self.mesh.grid.cell_count,
                "subgrids": 0,
                "steps": records.count_steps(layout.frequencies_hz),
                "time_step_s": records.step_s,
            },
            geometry={
                "port_position_m": np.array(positions_mm) * MM,
                "port_axis": np.array([feed[0].get_direction() for feed in feeds]),
                "reference_impedance_ohm": np.array([feed[0].impedance_ohm for feed in feeds]),
            },
            is_forecast=(False,) * len(feeds),
            truncation_changes=np.diff(s, axis=0),
        )
