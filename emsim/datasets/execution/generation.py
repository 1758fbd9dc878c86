"""Building or resuming a dataset."""

import logging
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from emsim.core.devices import CONTEXT_BYTES, Device, parse_device, resolve_device
from emsim.core.errors import InputError, StorageError
from emsim.core.io_errors import DISK_FULL_ERRNOS, TRANSIENT_OR_MISSING_ERRNOS, retry_transient_errors
from emsim.core.machine import get_core_count
from emsim.datasets.execution.cluster import Cluster, connect_to_cluster, start_local_cluster
from emsim.datasets.execution.derivation import derive_dataset, require_same_derived_keys, update_publication
from emsim.datasets.execution.generator_runs import GeneratorRun, read_stored_recipe
from emsim.datasets.execution.mesh_check_plan import plan_mesh_checks
from emsim.datasets.execution.queues import Queue, load_queue, start_queue_cluster
from emsim.datasets.execution.sizing import ResourceRequirements, configure_local_pool, estimate_requirements
from emsim.datasets.recipes.generators.generator_recipe import GeneratorRecipe
from emsim.datasets.recipes.generators.sources import Generator, is_generator, load_generator
from emsim.datasets.recipes.loading import Source, add_error_context, is_dataset_path, load_recipe
from emsim.datasets.recipes.measurement import Measurement
from emsim.datasets.recipes.recipe import Recipe, Split
from emsim.datasets.recipes.splits import assign_splits
from emsim.datasets.recipes.template import MEASUREMENT_KEY
from emsim.datasets.storage.checksums import require_valid_digest
from emsim.datasets.storage.input_locations import MIRROR_PREFIX, mirror_inputs
from emsim.datasets.storage.input_names import InputNames, assign_input_names, transform_paths
from emsim.datasets.storage.mesh_errors import MeshCheckPlan
from emsim.datasets.storage.reader import DATASET_FILE, SPLITS, Dataset, open_dataset
from emsim.datasets.storage.shard_store import ShardStore, find_missing_ranges
from emsim.datasets.storage.writer import build_provenance
from emsim.simulation.planning import describe_scene

ProgressCallback = Callable[[float, int], None]
"""Receives the number of finished samples and the total."""

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExecutionOptions:
    """The options that select the workers, the device and the range of samples."""

    workers: int | None = None
    scheduler: str | None = None
    cluster: Queue | Mapping[str, Any] | str | Path | None = None
    shard: str | None = None
    device: str = "auto"

    def __post_init__(self) -> None:
        given_options = [f"--{name}" for name in ("workers", "scheduler", "cluster") if getattr(self, name) is not None]
        if len(given_options) > 1:
            raise InputError(given_options[0], f"cannot be combined with {given_options[1]}", "Give only one of them.")
        self.resolve_device()

    @property
    def is_local(self) -> bool:
        return self.scheduler is None and self.cluster is None

    def resolve_device(self) -> Device:
        """Return the device. Its availability is checked only for a local run; remote workers check their GPUs."""
        return (resolve_device if self.is_local else parse_device)(self.device)

    def _parse_shard(self) -> tuple[int, int]:
        """Return the shard's index and the shard count. Job arrays are 0-based or 1-based, so n of n is shard 0."""
        if self.shard is None:
            return 0, 1
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", self.shard)
        if not match or not int(match[2]) or int(match[1]) > int(match[2]):
            raise InputError("--shard", f"cannot be '{self.shard}'", "Write i/n, with i from 0 to n-1 or from 1 to n.")
        return int(match[1]) % int(match[2]), int(match[2])

    def get_sample_range(self, sample_count: int) -> range:
        """Return the samples of this shard."""
        shard_index, shard_count = self._parse_shard()
        return range(sample_count * shard_index // shard_count, sample_count * (shard_index + 1) // shard_count)

    def get_checked_samples(self, plan: MeshCheckPlan) -> tuple[int, ...]:
        """Return the samples whose mesh this shard checks. The checks are dealt to the shards in turn."""
        shard_index, shard_count = self._parse_shard()
        return plan.samples[shard_index::shard_count]

    def estimate_worker_requirements(self, recipe: Recipe) -> ResourceRequirements:
        with add_error_context("sample 0"):
            return estimate_requirements(recipe, self.resolve_device())

    def start_cluster(
        self, requirements: ResourceRequirements, sample_count: int, output_directory: Path
    ) -> AbstractContextManager[Cluster]:
        if self.scheduler:
            return connect_to_cluster(self.scheduler)
        if self.cluster is None:
            return start_local_cluster(configure_local_pool(requirements, sample_count, self.workers))
        queue = load_queue(self.cluster).add_gpu_request(requirements)
        return start_queue_cluster(queue, queue.compute_job_size(requirements, sample_count), output_directory / "logs")


@dataclass
class GenerationReport:
    path: Path | None = None
    """The dataset file, or None while other shards are unfinished."""
    solved_count: int = 0
    reused_count: int = 0
    """The number of samples that were taken from another dataset."""
    failed_count: int = 0
    unusable_count: int = 0
    """The number of solved samples that are unconverged or not passive."""
    worker_count: int = 0
    elapsed_s: float = 0
    solver_seconds: float = 0
    """The solver time, summed over the workers."""


def generate(
    recipe: Source | Generator,
    output: str | Path,
    *,
    size: str | None = None,
    count: int | None = None,
    seed: int | None = None,
    split: Split | Mapping[str, float] | None = None,
    measurement: Measurement | Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    cluster: Queue | Mapping[str, Any] | str | Path | None = None,
    shard: str | None = None,
    inputs: str | Path | None = None,
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> Dataset | Any:
    """Build, resume or extend the dataset `output`/dataset.h5, and return it open.

    If samples fail, the rest are stored and an error is raised.

    Args:
        recipe: A `Recipe`, a `Scene`, a TOML file, a catalogue name, or a dataset to generate again. Or a generator: a
            function from an index and a `numpy.random.Generator` to a `Sample` or a `Scene`, or a sequence of those.
        output: The dataset's directory.
        size: The name of one of the recipe's `sizes`. The default is "quick" if the recipe has sizes.
        count: The number of samples, which overrides the recipe's. A function requires it.
        seed: The seed of the draws, which overrides the recipe's.
        split: The fractions of the splits, which override the recipe's.
        measurement: The measurement effects, which override the recipe's.
        settings: Values to override, by key path, such as `{"mesh.cell_mm": 2}`. For a generator, they are keys of a
            recipe that a scene does not have, such as `authors`.
        workers: The number of local worker processes. The default follows from the cores and the memory.
        scheduler: The address of a running Dask scheduler. An alternative to `workers` and `cluster`.
        cluster: A cluster file, or a dict of its keys. The workers are submitted to that job queue.
        shard: "I/N", to solve only part I of N. The result is then None, except in the call that ends last.
        inputs: A directory in which to search, by hash, for the input files, if `recipe` is a dataset.
        device: Where to solve: "cpu", "cuda", or "auto", which is the CPU.
        progress: A function that is called with the completed and the total number of samples.
    """
    options, output_directory = ExecutionOptions(workers, scheduler, cluster, shard, device), Path(output)
    overrides = {"count": count, "seed": seed, "split": split, MEASUREMENT_KEY: measurement}
    settings = {key: value for key, value in overrides.items() if value is not None} | {
        key: value for key, value in (settings or {}).items() if overrides.get(key) is None
    }
    source: Any = recipe
    if not is_generator(source):
        loaded_recipe = load_recipe(source, settings, size)
    elif size:
        raise InputError("size", "does not apply to a generator", "Give count.")
    else:
        loaded_recipe = source = load_generator(source, settings, read_stored_recipe(output_directory))
    report = generate_from_source(loaded_recipe, source, inputs, output_directory, options, progress)
    return open_dataset(output) if report.path else None


def generate_from_source(
    recipe: Recipe,
    source: Source,
    search_directory: str | Path | None,
    output_directory: Path,
    options: ExecutionOptions,
    progress: ProgressCallback | None,
) -> GenerationReport:
    """Build the dataset of `recipe`. If that was loaded from a dataset, reuse its solves where they apply."""
    source_path = source.path if isinstance(source, Dataset) else source
    reused_count, is_subset = 0, False
    if isinstance(source_path, str | Path) and is_dataset_path(source_path) and not output_directory.is_file():
        reused_count = derive_dataset(Path(source_path), recipe, output_directory)
        if reused_count == recipe.sample_count:
            return GenerationReport(output_directory.resolve() / DATASET_FILE, reused_count=reused_count)
        with open_dataset(source_path, incomplete=True) as dataset:
            is_subset = recipe.sample_count < len(dataset)
    with resolve_stored_inputs(recipe, source, search_directory, output_directory) as resolved_recipe:
        report = build_dataset(resolved_recipe, output_directory, options, progress, is_subset)
    return replace(report, reused_count=reused_count)


@contextmanager
def resolve_stored_inputs(
    recipe: Recipe, source: Source, search_directory: str | Path | None, output_directory: Path
) -> Iterator[Recipe]:
    """Yield `recipe`. If `source` is a dataset, its original inputs are located by hash.

    Inputs that have moved are mirrored under `output_directory` until the context exits.
    """
    source = source.path if isinstance(source, Dataset) else source
    if not isinstance(source, str | Path) or not is_dataset_path(source):
        if search_directory is not None:
            raise InputError("--inputs", "applies only to a dataset", "Use --set to change the paths in a recipe.")
        yield recipe
        return
    is_new_directory = not output_directory.exists()
    mirror_directory = output_directory.resolve() / f"{MIRROR_PREFIX}{uuid.uuid4().hex[:8]}"

    @retry_transient_errors
    def find_inputs() -> dict[str, str]:
        shutil.rmtree(mirror_directory, ignore_errors=True)
        with open_dataset(source, incomplete=True) as dataset:
            require_valid_digest(dataset)
            return mirror_inputs(
                dataset,
                recipe.to_tables(),
                None if search_directory is None else Path(search_directory),
                mirror_directory,
            )

    try:
        mirrored_paths = find_inputs()
        yield (
            recipe.replace(**transform_paths(recipe.to_tables(), lambda path: mirrored_paths.get(path, path)))
            if mirrored_paths
            else recipe
        )
    finally:
        shutil.rmtree(mirror_directory, ignore_errors=True)
        if is_new_directory:
            with suppress(OSError):  # the directory is not empty
                output_directory.rmdir()


def plan_generation(recipe: Recipe, options: ExecutionOptions) -> dict[str, Any]:
    """Return the summary and the cost forecast of a dry run, after all checks that need no full solve."""
    total_count = recipe.sample_count
    summary: dict[str, Any] = {"samples": total_count, "seed": recipe.seed}
    if recipe.design != "sweep" and not isinstance(recipe, GeneratorRecipe):
        splits = assign_splits(recipe)[1]
        summary["split"] = {name: int(np.count_nonzero(splits == index)) for index, name in enumerate(SPLITS)}
    sample_count = max(1, len(options.get_sample_range(total_count)))
    with add_error_context("sample 0"):
        scene_summary = describe_scene(recipe.draw(0)[0])
    requirements, available_core_count = options.estimate_worker_requirements(recipe), get_core_count()
    if options.cluster is not None:
        available_core_count, worker_count, job_memory_bytes = (
            load_queue(options.cluster).add_gpu_request(requirements).compute_job_size(requirements, sample_count)
        )
        summary["each_job"] = {
            "cores": available_core_count,
            "workers": worker_count,
            "memory_gb": job_memory_bytes / 1e9,
        }
    elif not (options.scheduler and requirements.gpu_memory_bytes):  # the GPUs are on the scheduler's workers
        worker_count = configure_local_pool(requirements, sample_count, options.workers).worker_count
    if requirements.gpu_memory_bytes:
        scene_summary["gpu_memory_gb"] = (CONTEXT_BYTES + requirements.batch_size * requirements.gpu_memory_bytes) / 1e9
        if not options.is_local:  # this machine may have no GPU for a timing trial
            return summary | scene_summary
    if not scene_summary.get("ports", 1) and not recipe.draw(0)[0].plane_wave:
        return summary | scene_summary
    from emsim.datasets.execution.forecast import forecast_cost  # imports the solvers

    plan = plan_mesh_checks(recipe)
    scene_summary["mesh_checks"] = len(plan.samples) or f"none, because {plan.cause}"
    forecast_key = "forecast" if options.cluster is None else "forecast_for_one_job"
    return (
        summary
        | scene_summary
        | {
            forecast_key: forecast_cost(
                recipe,
                sample_count,
                requirements,
                worker_count,
                min(max(available_core_count // worker_count, 1), get_core_count()),
                options.get_checked_samples(plan),
            )
        }
    )


def build_dataset(
    recipe: Recipe,
    output_directory: Path,
    options: ExecutionOptions,
    progress: ProgressCallback | None = None,
    is_subset: bool = False,
) -> GenerationReport:
    """Solve the missing samples of the selected range, and write dataset.h5 if no other samples are missing.

    If `is_subset`, the samples are the first of another dataset, so a split may be empty.
    """
    start_time_s, sample_count = time.perf_counter(), recipe.sample_count
    sample_range = options.get_sample_range(sample_count)
    # A generator's groups are known only when its samples are stored.
    assignment = None if isinstance(recipe, GeneratorRecipe) else assign_splits(recipe, is_subset)
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(str(output_directory), "is a file", "Name a directory for the dataset.")
    if assignment:
        recipe.draw(0)[0].require_solvable()
    input_paths = retry_transient_errors(recipe.list_input_files)()
    recipe = retry_transient_errors(recipe.add_label_grid)()
    shard_store = ShardStore(output_directory.resolve(), build_provenance(recipe.to_tables(), input_paths))
    inputs = assign_input_names(recipe.to_tables(), input_paths)
    require_same_derived_keys(output_directory, shard_store.attributes)
    if (stored_count := shard_store.read_stored_count()) > sample_count:
        cause = f"count={sample_count} is less than the {stored_count} samples that are already stored"
        raise InputError(str(output_directory), cause, f"Set count >= {stored_count}, or use another output directory.")
    generator_run = GeneratorRun(recipe, shard_store, sample_range) if isinstance(recipe, GeneratorRecipe) else None
    if generator_run:
        generator_run.check_generator(is_subset)

    def finish_dataset() -> bool:
        groups_and_splits = generator_run.assign_splits() if generator_run else assignment
        return groups_and_splits is not None and shard_store.finish_dataset(*groups_and_splits, inputs, plan)

    report, plan = GenerationReport(), retry_transient_errors(plan_mesh_checks, TRANSIENT_OR_MISSING_ERRNOS)(recipe)
    checked_samples, progress = options.get_checked_samples(plan), progress or (lambda finished_count, total: None)
    solve_missing_samples = partial(
        _solve_missing_samples, recipe, inputs, shard_store, sample_range, checked_samples, options, report, progress
    )
    try:
        solve_missing_samples()
        # The merge may detect a corrupt shard. One outside this job's range is left to the job that owns it.
        while not (is_finished := finish_dataset()):
            pending_ranges = shard_store.find_pending_ranges(shard_store.list_stored_ranges(sample_range), sample_range)
            if not pending_ranges and shard_store.read_mesh_checks().keys() >= set(checked_samples):
                break
            solve_missing_samples()
        if is_finished:
            update_publication(shard_store.dataset_path, recipe.to_tables())
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS:
            raise
        remedy = "Finished samples are kept. Free some disk space, and run the same command again."
        raise StorageError(str(output_directory), f"the disk is full ({error.strerror})", remedy) from error
    finally:
        shard_store.remove_unused_directory()
    report.path, report.elapsed_s = (
        shard_store.dataset_path if is_finished else None,
        time.perf_counter() - start_time_s,
    )
    return report


def _solve_missing_samples(
    recipe: Recipe,
    inputs: InputNames,
    shard_store: ShardStore,
    sample_range: range,
    checked_samples: Sequence[int],
    options: ExecutionOptions,
    report: GenerationReport,
    progress: ProgressCallback,
) -> None:
    """Solve the samples of `sample_range` that are not stored, and then check the mesh of `checked_samples`.

    Samples and checks that failed in an earlier run are tried again.
    """
    shard_ranges, checks = shard_store.list_stored_ranges(sample_range), shard_store.read_mesh_checks()
    missing_ranges = find_missing_ranges(shard_ranges, sample_range)
    unchecked_samples = [sample for sample in checked_samples if sample not in checks or "cause" in checks[sample]]
    if not missing_ranges and not unchecked_samples:
        return
    missing_count = sum(map(len, missing_ranges))
    requirements = retry_transient_errors(options.estimate_worker_requirements, TRANSIENT_OR_MISSING_ERRNOS)(recipe)
    _logger.debug("Solving %d of %d samples; one worker requires %s", missing_count, len(sample_range), requirements)
    shard_store.create_manifest()

    def report_progress(finished_count: float) -> None:
        progress(len(sample_range) - missing_count + finished_count, len(sample_range))

    with options.start_cluster(requirements, max(missing_count, 1), shard_store.path) as cluster:
        from emsim.datasets.execution.dispatch import Dispatcher  # imports Dask while the workers start
        from emsim.datasets.execution.mesh_checks import run_mesh_checks

        is_new_dataset = not shard_ranges and options.shard is None
        dispatcher = Dispatcher(cluster, recipe, inputs, requirements, shard_store, missing_ranges, is_new_dataset)
        dispatcher.run_tasks(report_progress)
        show_status = partial(report_progress, missing_count)
        run_mesh_checks(cluster, recipe, inputs, shard_store, unchecked_samples, requirements.device, show_status)
    progress(len(sample_range), len(sample_range))
    report.solved_count += dispatcher.processed_count - dispatcher.failed_count
    report.failed_count += dispatcher.failed_count
    report.unusable_count += dispatcher.unusable_count
    report.worker_count = max(report.worker_count, dispatcher.max_slot_count, 1)
    report.solver_seconds += dispatcher.solver_seconds
    pending_ranges = shard_store.find_pending_ranges(shard_store.list_stored_ranges(range(0)), sample_range)
    if missing_ranges and pending_ranges == missing_ranges:
        remedy = "Use an output directory on a file system that all machines share."
        raise StorageError(str(shard_store.path), "contains none of the shards that the workers wrote", remedy)
