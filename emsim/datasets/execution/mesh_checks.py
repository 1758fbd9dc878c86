"""Runs a dataset's mesh checks on the workers, and stores their outcomes."""

import logging
from collections.abc import Callable, Sequence
from itertools import groupby
from math import ceil

from distributed import KilledWorker

from emsim.core.devices import Device
from emsim.core.errors import EmsimError, ResourceError
from emsim.core.io_errors import TRANSIENT_OR_MISSING_ERRNOS, retry_transient_errors
from emsim.datasets.execution.cluster import Cluster, WorkerInfo
from emsim.datasets.execution.worker import require_same_setup
from emsim.datasets.recipes.recipe import Recipe
from emsim.datasets.storage.input_names import InputNames
from emsim.datasets.storage.mesh_errors import MeshCheck
from emsim.datasets.storage.shard_store import ShardStore
from emsim.simulation.mesh_refinement import REFINEMENT_RATIO
from emsim.simulation.sample_mesh_check import check_sample_mesh

_logger = logging.getLogger(__name__)


def _check_sample(
    recipe: Recipe, inputs: InputNames, shard_store: ShardStore, sample: int, thread_count: int, device: Device
) -> MeshCheck:
    """Run on a worker. A failure becomes the check's "cause", because it must not cost the user the dataset."""
    require_same_setup(shard_store, inputs)
    try:
        return retry_transient_errors(check_sample_mesh, TRANSIENT_OR_MISSING_ERRNOS)(
            lambda index: recipe.draw(index)[0], sample, recipe.shares_backgrounds, thread_count, device
        )
    except Exception as error:
        return {"cause": str(error) if isinstance(error, EmsimError) else repr(error)}


def _select_workers(cluster: Cluster, dimensions: int) -> list[WorkerInfo]:
    """Return one of every rᵈ workers on each host, because a check needs the memory of that many samples."""
    workers = sorted(cluster.workers.values(), key=lambda worker: worker.host)
    stride = ceil(REFINEMENT_RATIO**dimensions)
    host_workers = (list(group) for _, group in groupby(workers, lambda worker: worker.host))
    return [worker for group in host_workers for worker in group[::stride][: max(1, len(group) // stride)]]


def run_mesh_checks(
    cluster: Cluster,
    recipe: Recipe,
    inputs: InputNames,
    shard_store: ShardStore,
    samples: Sequence[int],
    device: Device,
    report_progress: Callable[[], None],
) -> None:
    """Check each of `samples` on workers that are otherwise idle."""
    pending_samples, dimensions = list(samples), recipe.draw(0)[0].dimensions
    while pending_samples:
        _logger.info("estimating the mesh error")
        report_progress()
        cluster.poll_workers(len(pending_samples))
        # Without a worker yet, Dask assigns the task to the first that connects.
        addresses = [[worker.address] for worker in _select_workers(cluster, dimensions)] or [[]]
        starting_samples, pending_samples = pending_samples[: len(addresses)], pending_samples[len(addresses) :]
        thread_count = cluster.allocate_threads(0, len(starting_samples))
        futures = [
            cluster.client.submit(
                _check_sample,
                *(recipe.select_samples([sample]), inputs, shard_store, sample, thread_count, device),
                pure=False,
                **({"workers": address, "allow_other_workers": True} if address else {}),
            )
            for sample, address in zip(starting_samples, addresses, strict=False)
        ]
        for sample, future in zip(starting_samples, futures, strict=True):
            try:
                check = cluster.wait_for_result(future)
            except ResourceError as error:
                if not isinstance(error.__cause__, KilledWorker):
                    raise
                check = {"cause": "the worker process died"}
            if "cause" in check:
                check["cause"] = inputs.anonymise_message(check["cause"], shard_store.path)
            shard_store.write_mesh_check({"sample": sample} | check)
    _logger.info("")
