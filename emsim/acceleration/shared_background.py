"""Samples that differ only in their inclusions: one background solve, and one perturbation solve per sample."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from emsim.acceleration.audit import (
    can_change_metal,
    choose_audit_count,
    compute_relative_error,
    is_within_cost_limit,
    list_paddings,
    select_padding,
    select_worst_case_samples,
)
from emsim.acceleration.cache import MAX_CACHE_BYTES, create_idle_thread_counter, create_missing_files, evict_recordings
from emsim.acceleration.perturbation import Background, SubdomainPadding, solve_perturbation
from emsim.core.constants import Array, Complexes, Integers
from emsim.core.files import write_atomically
from emsim.fdtd.monitors.zone_monitor import FieldRecording, estimate_snapshot_count, find_zone_blocks
from emsim.fdtd.solver.checkpoints import load_or_compute_arrays
from emsim.fdtd.solver.scattering import ColumnArrays, FdtdSolution, FdtdSolver, assemble_solution
from emsim.fdtd.subgrid.discretisation import discretise_cheapest
from emsim.fdtd.subgrid.parts import has_inclusion_in_box
from emsim.scene.layout import Layout
from emsim.scene.network_quality import compute_network_quality
from emsim.scene.solution import ProgressCallback, ignore_progress, scale_progress


class SharedBackground:
    """The runs of all views of one background, cached in `directory`."""

    def __init__(self, background_layouts: list[Layout], directory: Path, threads: int) -> None:
        self._background_layouts, self._directory, self._threads = background_layouts, directory, threads
        self.count_extra_threads = create_idle_thread_counter(directory)
        self.runs: list[FdtdSolution] = []
        self._backgrounds: list[Background] = []
        self.padding: SubdomainPadding | None = None
        """None if the samples need full solves."""
        self.audit_error = 0.0

    def solve_background(
        self, get_peer_views: Callable[[], Iterable[list[Layout]]], progress: ProgressCallback
    ) -> None:
        view_count = len(self._background_layouts)
        marker_paths = [self._directory / f"{view}.done" for view in range(view_count)]

        def solve_and_mark_view(view: int) -> None:
            completed_count = min(sum(marker_path.exists() for marker_path in marker_paths), view_count - 1)
            self._solve_view(view, scale_progress(progress, 0.85 * completed_count / view_count, 0.85 / view_count))
            marker_paths[view].touch()

        # Each worker first leases whole views, and then single ports of the views that are still in progress.
        create_missing_files(
            {marker_path: partial(solve_and_mark_view, view) for view, marker_path in enumerate(marker_paths)}, None
        )
        for view in range(len(self.runs), view_count):
            solve_and_mark_view(view)
        if len(self._backgrounds) == view_count and not any(map(can_change_metal, self._background_layouts)):
            audit_job = {"audit": lambda: self._run_audit(get_peer_views(), scale_progress(progress, 0.85, 0.15))}
            padding_index, self.audit_error = self.run_shared_jobs(audit_job, lambda: progress(0.85))[0][
                "outcome"
            ].tolist()
            self.padding = (
                list_paddings(self._background_layouts[0])[int(padding_index)] if padding_index >= 0 else None
            )

    def run_shared_jobs(
        self, jobs: Mapping[str, Callable[[], ColumnArrays]], on_wait: Callable[[], None]
    ) -> list[ColumnArrays]:
        """Return the result of each named job, which this worker computes or loads from another worker's file."""
        paths = [self._directory / f"{name}.npz" for name in jobs]
        cached_jobs = {
            path: partial(load_or_compute_arrays, path, job) for path, job in zip(paths, jobs.values(), strict=True)
        }
        create_missing_files(cached_jobs, on_wait, self._threads)
        return [job() for job in cached_jobs.values()]

    def _solve_view(self, view: int, progress: ProgressCallback) -> None:
        """Solve every port of one view, and recompute any field recording that the cache has evicted."""
        model = discretise_cheapest(self._background_layouts[view], self._threads, shares_background=True)
        layout, source_count = model.layout, len(model.sources)
        blocks = find_zone_blocks(layout, model.grid)
        recording_bytes = (
            len(self._background_layouts)
            * source_count
            * estimate_snapshot_count(layout)
            * len(blocks)
            * FieldRecording.BLOCK_DTYPE.itemsize
        )
        stems = [self._directory / f"{view}-{source}" for source in range(source_count)]
        with ExitStack() as stack:
            solvers: list[FdtdSolver] = []

            def excite_source(source: int, blocks: Integers | None) -> ColumnArrays:
                solvers[:] = solvers or [
                    stack.enter_context(FdtdSolver(model, self._threads, count_extra_threads=self.count_extra_threads))
                ]
                report_progress = scale_progress(
                    progress, sum(stem.with_suffix(".npz").exists() for stem in stems) / source_count, 1 / source_count
                )
                if blocks is None:
                    return solvers[0].excite_source(source, report_progress)
                evict_recordings(
                    self._directory.parent,
                    self._directory,
                    recording_bytes / len(self._background_layouts) / source_count,
                )
                with (
                    write_atomically(stems[source].with_suffix(".tape")) as temporary_path,
                    temporary_path.open("wb") as recording_file,
                ):
                    return solvers[0].excite_source(
                        source,
                        report_progress,
                        zone_monitor=solvers[0].create_zone_monitor(blocks=blocks, recording_file=recording_file),
                    )

            recorded_blocks = blocks if recording_bytes <= MAX_CACHE_BYTES / 2 and len(blocks) else None
            jobs = {stem.name: partial(excite_source, source, recorded_blocks) for source, stem in enumerate(stems)}
            columns = self.run_shared_jobs(jobs, lambda: progress(0))
            if recorded_blocks is not None:
                create_missing_files(
                    {self._directory / f"{name}.tape": job for name, job in jobs.items()}, lambda: progress(0)
                )
        if view == len(self.runs):
            self.runs.append(assemble_solution(model, columns, {}))
            if recorded_blocks is not None:
                recordings = [FieldRecording(stem.with_suffix(".tape"), blocks) for stem in stems]
                impedances = self.runs[view].geometry["reference_impedance_ohm"]
                self._backgrounds.append(Background(model.grid, model.barriers, model.step_s, impedances, recordings))

    def _solve_perturbation(
        self,
        view: int,
        layout: Layout,
        padding: SubdomainPadding,
        source_indices: Sequence[int],
        progress: ProgressCallback,
    ) -> Complexes:
        while True:
            try:
                os.utime(self._directory)
                return solve_perturbation(
                    layout, self._backgrounds[view], padding, source_indices, self._threads, progress
                )
            except FileNotFoundError:
                self._solve_view(view, ignore_progress)

    def solve_sample(self, view: int, layout: Layout, progress: ProgressCallback) -> FdtdSolution:
        assert self.padding
        background_run = self.runs[view]
        s = background_run.s + self._solve_perturbation(
            view, layout, self.padding, range(len(background_run.step_counts)), progress
        )
        return replace(background_run, s=s, quality=background_run.quality | compute_network_quality(s))

    def _run_audit(self, samples: Iterable[list[Layout]], progress: ProgressCallback) -> dict[str, Array]:
        """Return the index of the padding at which the hardest samples match full solves, and their error."""
        grids = [background.grid for background in self._backgrounds]
        samples = (views for views in samples if not any(map(has_inclusion_in_box, views, grids)))
        cases = select_worst_case_samples(samples, choose_audit_count(len(self.runs), len(self.runs[0].step_counts)))
        expected_changes = []
        for case_index, (view, source, layout) in enumerate(cases):
            background_run = self.runs[view]
            with FdtdSolver(
                discretise_cheapest(layout, self._threads, shares_background=True),
                self._threads,
                count_extra_threads=self.count_extra_threads,
            ) as solver:
                report_progress = scale_progress(progress, case_index / len(cases), 1 / len(cases))
                expected_changes.append(
                    solver.excite_source(source, report_progress, background_run.step_counts[source])["s"]
                    - background_run.s[..., source]
                )

        def compute_max_error(padding: SubdomainPadding) -> float:
            audited_pairs = [(sample_layout, self._backgrounds[view]) for view, _, sample_layout in cases]
            if not all(
                is_within_cost_limit(padding, sample_layout, background.grid, background.step_s, self._threads)
                for sample_layout, background in audited_pairs
            ):
                return np.inf
            changes = (
                self._solve_perturbation(view, sample_layout, padding, [n], ignore_progress)[..., 0]
                for view, n, sample_layout in cases
            )
            return max(map(compute_relative_error, changes, expected_changes))

        return {
            "outcome": np.array(
                select_padding(list_paddings(self._background_layouts[0]) * bool(cases), compute_max_error)
            )
        }
