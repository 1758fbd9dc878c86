"""Solves 3D scenes so that the samples of one background share a mesh, a time step and a run length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from emsim.acceleration.perturbation import OutsideRecordError
from emsim.acceleration.shared_background import SharedBackground
from emsim.core.constants import MM
from emsim.core.files import compute_content_hash
from emsim.fdtd.dielectrics.dispersion_correction import compute_permittivity_scales
from emsim.fdtd.mesh.generation import make_grid
from emsim.fdtd.model import fit_materials
from emsim.fdtd.monitors.spectra import estimate_truncation_errors
from emsim.fdtd.solver.checkpoints import compute_digest
from emsim.fdtd.solver.scattering import ColumnArrays, FdtdSolution, solve_model
from emsim.fdtd.subgrid.discretisation import discretise_cheapest, discretise_with_subgrids
from emsim.fdtd.subgrid.planning import choose_grid
from emsim.scene.layout import Layout
from emsim.scene.solution import ProgressCallback, Solution, scale_progress, stack_views
from emsim.simulation.background_cache import BackgroundCache, SolvedBackground
from emsim.simulation.expansion import ExpandedScene, expand_valid_scenes
from emsim.simulation.scene import Scene

PeerSource = Callable[[], Sequence[Scene]]
"""Other draws of the inclusions in the same background. They do not depend on the dataset's count."""

_STORED_ROUNDING, _STEPPED_ROUNDING = 1.2e-7, 2e-6  # relative to max |S_pq|: complex64 storage, float32 fields


@dataclass(frozen=True)
class FdtdDriver:
    threads: int
    checkpoint_directory: Path | None
    background_directory: Path | None
    background_cache: BackgroundCache

    def solve_scene(
        self, expanded: ExpandedScene, progress: ProgressCallback, get_peers: PeerSource | None
    ) -> Solution:
        scene, views = expanded.scene, expanded.views
        has_inclusions = any(body.is_inclusion for body in views[0].bodies)
        get_peers = get_peers if scene.can_share_background and views[0].zones else None
        key = compute_background_key(expanded), self.background_directory, bool(get_peers)
        background = self.background_cache.get(key)
        background_fraction = 0.0 if background else 1.0 if not has_inclusions else 0.9 if get_peers else 0.5
        background = background or self._solve_background(
            expanded, key[0], get_peers, scale_progress(progress, 0, background_fraction)
        )
        self.background_cache.put(key, background)
        shared_background = background.shared if background.shared and background.shared.padding else None

        def solve_view(view: int, progress: ProgressCallback) -> Solution:
            background_run = run = background.background_runs[view]
            perturbed_background = shared_background
            if has_inclusions and shared_background:
                try:
                    run = shared_background.solve_sample(view, views[view], progress)
                except OutsideRecordError:
                    perturbed_background = None
            if has_inclusions and not perturbed_background:
                run = self._solve_full_domain(views[view], progress, background_run, bool(get_peers))
            quality = run.quality | (
                compute_difference_quality(run, background_run, perturbed_background) if views[view].zones else {}
            )
            quality["material_fit_error"] = float(fit_materials(views[view]).max_relative_errors.max())
            references = {"twin": background_run.s} | (
                {"empty": background.empty_runs[view]["s"]} if background.empty_runs else {}
            )
            if background.empty_runs:
                quality["converged"] = bool(quality["converged"] and background.empty_runs[view]["converged"])
            return replace(run, quality=quality, references={name: references[name] for name in scene.calibration})

        view_solutions = _map_views(
            len(views), solve_view, scale_progress(progress, background_fraction, 1 - background_fraction)
        )
        return view_solutions[0] if len(view_solutions) == 1 else stack_views(view_solutions)

    def _solve_full_domain(
        self,
        layout: Layout,
        progress: ProgressCallback,
        background_run: FdtdSolution | None = None,
        shares_background: bool = False,
    ) -> FdtdSolution:
        """Run for the background's step counts. A port whose background was extrapolated may run for longer."""
        model = discretise_cheapest(layout, self.threads, shares_background)
        min_step_counts = background_run.step_counts if background_run else None
        step_counts = (
            tuple(
                step_count * (not is_extrapolated)
                for step_count, is_extrapolated in zip(
                    background_run.step_counts, background_run.is_forecast, strict=True
                )
            )
            if background_run
            else None
        )
        if layout.fields and layout.fields.sar:
            from emsim.exposure.tissue_fields import solve_with_exposure  # slow to import

            return solve_with_exposure(model, self.threads, progress, step_counts)
        return solve_model(
            model, self.threads, step_counts, progress, self.checkpoint_directory, min_step_counts=min_step_counts
        )

    def _solve_background(
        self, expanded: ExpandedScene, key: str, get_peers: PeerSource | None, progress: ProgressCallback
    ) -> SolvedBackground:
        background_layouts = [layout.remove_inclusions() for layout in expanded.views]
        background_fraction = 0.6 if "empty" in expanded.scene.calibration else 1.0
        if get_peers:
            directory = self.background_directory or self.background_cache.temporary_directory
            shared_background = SharedBackground(background_layouts, directory / key, self.threads)
            shared_background.solve_background(
                lambda: expand_valid_scenes(get_peers(), expanded.layout.device),
                scale_progress(progress, 0, background_fraction),
            )
            background = SolvedBackground(shared_background.runs, shared_background)
        else:
            background = SolvedBackground(
                _map_views(
                    len(background_layouts),
                    lambda view, report_progress: self._solve_full_domain(background_layouts[view], report_progress),
                    scale_progress(progress, 0, background_fraction),
                )
            )
        if background_fraction < 1:
            view_count = len(background_layouts)
            report_progress = scale_progress(progress, background_fraction, 1 - background_fraction)
            jobs = {
                f"empty-{view}": partial(
                    self._solve_without_tissue,
                    background_layout,
                    background,
                    view,
                    scale_progress(report_progress, view / view_count, 1 / view_count),
                )
                for view, background_layout in enumerate(background_layouts)
            }
            background.empty_runs = (
                background.shared.run_shared_jobs(jobs, lambda: report_progress(0))
                if background.shared
                else [job() for job in jobs.values()]
            )
        return background

    def _solve_without_tissue(
        self, layout: Layout, background: SolvedBackground, view: int, progress: ProgressCallback
    ) -> ColumnArrays:
        """Solve the antennas without tissue, with the background's mesh and time step and at least its step counts."""
        run = background_run = background.background_runs[view]
        if any(layout.compute_tissue_body_mask()):
            grid = (
                choose_grid(layout, bool(background.shared))
                if background_run.quality["subgrids"]
                else make_grid(layout)
            )
            mesh = layout.mesh.replace(time_step_ps=background_run.quality["time_step_s"] * 1e12)
            empty_layout = replace(layout.remove_tissue(), fields=None, mesh=mesh)
            scales = compute_permittivity_scales(layout, grid)
            model = discretise_with_subgrids(empty_layout, grid, self.threads, scales, meshed_layout=layout)
            count_extra_threads = background.shared.count_extra_threads if background.shared else int
            run = solve_model(
                model,
                self.threads,
                None,
                progress,
                self.checkpoint_directory,
                min_step_counts=background_run.step_counts,
                count_extra_threads=count_extra_threads,
            )
        return {"s": run.s, "converged": np.array(run.quality["converged"])}


def _map_views[T](
    view_count: int, solve_view: Callable[[int, ProgressCallback], T], progress: ProgressCallback
) -> list[T]:
    return [solve_view(view, scale_progress(progress, view / view_count, 1 / view_count)) for view in range(view_count)]


def compute_difference_quality(
    run: FdtdSolution, background_run: FdtdSolution, shared_background: SharedBackground | None
) -> dict[str, float | bool]:
    """Return the quality metrics of S - S_background. Its noise floor is the rounding plus the truncation error."""
    assert run.truncation_changes is not None and background_run.truncation_changes is not None
    noise_floors = (_STORED_ROUNDING if shared_background else _STEPPED_ROUNDING) * np.abs(background_run.s).max(axis=0)
    changes = run.truncation_changes - background_run.truncation_changes
    # Extrapolated estimates scatter about the limit, whereas tapered ones approach it monotonically.
    noise_floors = noise_floors + np.where(
        run.is_forecast, np.abs(changes).max(axis=1).sum(axis=0), estimate_truncation_errors(changes)
    )
    if (run.step_counts, run.is_forecast) != (
        background_run.step_counts,
        background_run.is_forecast,
    ):  # their errors do not cancel
        noise_floors = noise_floors + (run.quality["convergence"] + background_run.quality["convergence"]) * np.abs(
            background_run.s
        ).max(axis=0)
    return {
        "noise_floor": float(noise_floors.max()),
        "under_noise": run is not background_run
        and not np.any(np.abs(run.s - background_run.s).max(axis=0) > noise_floors),
        "audit_error": shared_background.audit_error if shared_background else 0.0,
        "local_reach_m": shared_background.padding.distance_mm * MM
        if shared_background and shared_background.padding
        else np.inf,
        "local_spans_body": bool(
            shared_background and shared_background.padding and shared_background.padding.spans_body
        ),
    }


def compute_background_key(expanded: ExpandedScene) -> str:
    """Hash every input of the run without inclusions."""
    scene, layout = expanded.scene, expanded.layout
    zones = [
        (zone.bounds_mm.tolist(), zone.materials, zone.min_width_mm, zone.includes_background) for zone in layout.zones
    ]
    first_index = len(expanded.anatomy.bodies) if expanded.anatomy else 0
    objects = [
        item for item, body in zip(scene.objects, layout.bodies[first_index:], strict=False) if not body.is_inclusion
    ]
    background_scene = scene.replace(
        tumours=(), nodes=(), objects=objects, materials={}, labels=None, description="", inclusion_bounds=None
    )
    input_hashes = [compute_content_hash(path) for path in background_scene.list_input_files()]
    tissue_classes = [layout.material_roles.get_tissue_class(name) for name in layout.fixed_materials]
    materials = [layout.fixed_materials, tissue_classes]
    return compute_digest(
        [background_scene.model_dump_json(), bool(scene.tumours), zones, input_hashes, *materials, layout.device]
    )
