"""The resources that a recipe's scenes require, and the number of workers that a machine can run."""

from dataclasses import dataclass
from functools import partial

from emsim.core.devices import CONTEXT_BYTES, Device, GpuDevice, list_gpus, require_gpu_memory
from emsim.core.errors import ResourceError
from emsim.core.machine import get_core_count, get_memory_limit_bytes, require_memory
from emsim.datasets.recipes.recipe import Recipe, map_valid_scenes
from emsim.datasets.recipes.template import MEASUREMENT_KEY, is_seed
from emsim.simulation.planning import PROCESS_BYTES, estimate_solve_bytes

# Each 3D worker first solves the background, so a small dataset is fastest on few multi-threaded workers.
# Meshing is single-threaded, so a large dataset is fastest on one worker per core.
_THREADS_PER_3D_WORKER = 4
_SINGLE_THREAD_SAMPLES_PER_CORE = 8
_USABLE_MEMORY_FRACTION = 0.8
_MAX_SIZED_SCENES = 24
_CONCURRENT_PORTS_BYTES = 4e8  # the GPU memory of a small scene whose ports are solved concurrently
_MAX_3D_TASKS_PER_GPU = 4  # some tasks build their meshes while others run time steps
_MAX_2D_BATCH_SIZE, _MAX_BATCH_BYTES = 32, 1.5e9


@dataclass(frozen=True)
class ResourceRequirements:
    """The resources that one worker requires."""

    memory_bytes: float
    thread_count: int
    gpu_memory_bytes: float = 0
    """The GPU memory of one scene, or 0 if it is solved on the CPU."""
    batch_size: int = 1
    """The number of samples that are solved in one batch."""
    min_scene_bytes: float = 0
    """The memory of the smallest scene. With less memory than this, every sample fails."""

    @property
    def device(self) -> Device:
        return "cuda" if self.gpu_memory_bytes else "cpu"

    def compute_reserved_bytes(self) -> float:
        return self.memory_bytes / _USABLE_MEMORY_FRACTION

    def compute_max_worker_count(self, memory_bytes: float) -> int:
        return int(min(memory_bytes / self.compute_reserved_bytes(), 2**31))

    def choose_worker_count(
        self, available_core_count: int, memory_bytes: float, sample_count: int, requested_count: int | None = None
    ) -> int:
        """Return the worker count for a machine, limited by its memory and by `sample_count`."""
        memory_limited_count = max(1, self.compute_max_worker_count(memory_bytes))
        if requested_count is not None and not 1 <= min(requested_count, sample_count) <= memory_limited_count:
            worker_gb = self.memory_bytes / 1e9
            cause = (
                f"cannot be {requested_count}: memory allows 1 to {memory_limited_count} workers of {worker_gb:.1f} GB"
            )
            raise ResourceError("workers", cause, "Set workers within that range, or omit it.")
        default_count = (
            available_core_count
            if sample_count >= _SINGLE_THREAD_SAMPLES_PER_CORE * available_core_count
            else max(1, available_core_count // self.thread_count)
        )
        max_worker_count = min(requested_count or default_count, sample_count, memory_limited_count)
        if requested_count or self.thread_count == 1:
            return max_worker_count
        # All workers have the same thread count, so choose the worker count that leaves the fewest cores idle.
        return max(
            range(max(1, max_worker_count // 2), max_worker_count + 1),
            key=lambda worker_count: (available_core_count // worker_count * worker_count, worker_count),
        )


@dataclass(frozen=True)
class WorkerPoolConfig:
    """The configuration of the workers on one machine."""

    worker_count: int
    tasks_per_worker: int = 1
    """The number of tasks that each worker runs concurrently."""
    gpus: tuple[GpuDevice, ...] = ()
    """The GPUs, which are assigned to the workers round-robin."""


def configure_local_pool(
    requirements: ResourceRequirements, sample_count: int, requested_count: int | None
) -> WorkerPoolConfig:
    """Return the worker configuration for this machine.

    With GPUs, a 3D recipe has one worker per GPU. A 2D recipe has one per core, because drawing a sample takes longer
    than solving it.
    """
    require_memory(
        requirements.min_scene_bytes, "mesh", "each sample", "Check the sizes and units, or use a coarser mesh."
    )
    if not requirements.gpu_memory_bytes:
        return WorkerPoolConfig(
            requirements.choose_worker_count(get_core_count(), get_memory_limit_bytes(), sample_count, requested_count)
        )
    require_gpu_memory(requirements.gpu_memory_bytes, "the largest scene")
    usable_gpu_bytes = min(gpu.usable_bytes for gpu in list_gpus())
    max_worker_count = len(list_gpus()) * max(
        1, int(usable_gpu_bytes / (CONTEXT_BYTES + requirements.batch_size * requirements.gpu_memory_bytes))
    )
    if min(requested_count or 0, sample_count) > max_worker_count:
        cause = f"cannot be {requested_count}: the GPUs' memory allows {max_worker_count}"
        raise ResourceError("workers", cause, "Use fewer workers, or omit the option.")
    if requirements.thread_count == 1:
        return WorkerPoolConfig(
            min(
                requirements.choose_worker_count(
                    get_core_count(),
                    get_memory_limit_bytes(),
                    -(-sample_count // requirements.batch_size),
                    requested_count,
                ),
                max_worker_count,
            ),
            1,
            list_gpus(),
        )
    worker_count = requirements.choose_worker_count(
        get_core_count(),
        get_memory_limit_bytes(),
        sample_count,
        requested_count
        or max(1, min(len(list_gpus()), requirements.compute_max_worker_count(get_memory_limit_bytes()))),
    )
    tasks_per_gpu = (usable_gpu_bytes / -(-worker_count // len(list_gpus())) - CONTEXT_BYTES) / max(
        requirements.gpu_memory_bytes, _CONCURRENT_PORTS_BYTES
    )
    tasks_per_worker = min(
        _MAX_3D_TASKS_PER_GPU,
        tasks_per_gpu,
        requirements.compute_max_worker_count(get_memory_limit_bytes()) / worker_count,
        -(-sample_count // worker_count),
    )
    return WorkerPoolConfig(worker_count, max(1, int(tasks_per_worker)), list_gpus())


def estimate_requirements(recipe: Recipe, device: Device = "cpu") -> ResourceRequirements:
    """Return the requirements of the largest scene among the recipe's extremes.

    Tumours and nodes do not change the mesh.
    """
    is_shared = recipe.shares_backgrounds and recipe.draw(0)[0].solver == "fdtd"
    keys = [
        key
        for key, key_path in recipe.key_paths.items()
        if not is_seed(key_path)
        if not (key in recipe.inclusion_keys or key_path[0] == MEASUREMENT_KEY)
        or (is_shared and key_path[-1] in ("diameter_mm", "length_mm", "radius_mm", "count"))
    ]
    scenes = list(dict.fromkeys(recipe.list_extreme_scenes(keys)))
    sampled_scenes = scenes[:: -(-len(scenes) // _MAX_SIZED_SCENES)]
    estimate_bytes = partial(estimate_solve_bytes, is_shared=is_shared, draw_sample=lambda index: recipe.draw(index)[0])
    scene_bytes = map_valid_scenes(estimate_bytes, sampled_scenes)
    max_scene_bytes = max(scene_bytes)
    if scenes[0].solver == "mom":
        batch_size = (
            max(1, min(int(_MAX_BATCH_BYTES / (max_scene_bytes + 1)), _MAX_2D_BATCH_SIZE)) if device == "cuda" else 1
        )
        return ResourceRequirements(
            PROCESS_BYTES + batch_size * max_scene_bytes,
            1,
            (max_scene_bytes + 1) * (device == "cuda"),
            batch_size,
            min(scene_bytes),
        )
    gpu_memory_bytes = (
        max(map_valid_scenes(partial(estimate_bytes, is_shared=False, field_copy_count=2), sampled_scenes))
        if device == "cuda"
        else 0
    )
    return ResourceRequirements(
        PROCESS_BYTES + max_scene_bytes, _THREADS_PER_3D_WORKER, gpu_memory_bytes, min_scene_bytes=min(scene_bytes)
    )
