"""A Dask cluster on this machine, or a connection to a running one."""

import json
import logging
import math
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from emsim.core.errors import EmsimError, ResourceError
from emsim.core.machine import get_core_count
from emsim.datasets.execution.sizing import WorkerPoolConfig

if TYPE_CHECKING:
    from emsim.datasets.execution.security import Credentials

WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # Otherwise glibc returns each freed work array to the kernel, and the next one causes page faults.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",  # its HTTP server has no authentication
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
}
_SCHEDULER_SETTINGS = {
    "worker.profile.enabled": False,
    "admin.tick.interval": "1s",
    "admin.low-level-log-length": 100,
    "scheduler.http.routes": [],
    "scheduler.allowed-failures": 0,  # the dispatcher retries the tasks of a crashed worker
}
_MAX_FAILED_STARTS = 5
_POLL_INTERVAL_S = 0.5
_NO_WORKER_WARNING_S = 3

_logger = logging.getLogger(__name__)


def create_scheduler_lost_error() -> EmsimError:
    return ResourceError(
        "the scheduler", "has stopped, or has cancelled this run's tasks", "Run the same command to resume."
    )


@dataclass(frozen=True)
class WorkerInfo:
    address: str
    dask_name: str
    host: str
    thread_count: int

    @property
    def name(self) -> str:
        """An identifier that, unlike the address, is stable across restarts."""
        return f"worker {self.dask_name} on {self.host}"


class Cluster:
    """A Dask cluster whose workers this run does not manage."""

    extra_task_count = 1  # an adaptive cluster scales up only while tasks are queued
    drain_timeout_s = 5
    """How long a failed run waits for its running tasks. It is 0 where the workers are stopped with the run."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.workers: dict[str, WorkerInfo] = {}
        """The workers at the last poll, by address."""
        self.slot_count = 0
        """The number of tasks that could run concurrently at the last poll."""
        self._last_poll_time_s = -_POLL_INTERVAL_S
        self._affinities: dict[str, tuple[str, frozenset[int]]] = {}
        self._threads_per_task = 1
        self._warning_time_s = time.monotonic() + _NO_WORKER_WARNING_S

    @property
    def expects_workers(self) -> bool:
        """Whether workers are known to be starting or queued."""
        return not self.workers

    def describe_wait(self) -> str:
        return f"waiting for {'another' if self.workers else 'a'} worker to connect to {self.client.scheduler.address}"

    def exclude_worker(self, worker: WorkerInfo) -> None:
        """Release the resources of a worker that receives no more tasks. An external worker is left running."""

    def request_poll(self) -> None:
        self._last_poll_time_s = -_POLL_INTERVAL_S

    def poll_workers(self, remaining_sample_count: int) -> None:
        """Update `workers` and `slot_count`, and replace lost workers.

        Calls within _POLL_INTERVAL_S of a poll return immediately if there are workers.
        """
        if time.monotonic() - self._last_poll_time_s > (_POLL_INTERVAL_S if self.slot_count else 0):
            try:
                slots_by_address = self.client.nthreads()
                self._update_workers(slots_by_address, remaining_sample_count)
                if self.workers.keys() != slots_by_address.keys():
                    self.workers = self._identify_workers()
            except (OSError, AttributeError) as error:  # client.scheduler is None after the connection is lost
                if self.client.status == "running" and not isinstance(error, ConnectionError):
                    raise
                raise create_scheduler_lost_error() from error
            self.slot_count, self._last_poll_time_s = sum(slots_by_address.values()), time.monotonic()

    def _identify_workers(self) -> dict[str, WorkerInfo]:
        identities = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
        return {
            address: WorkerInfo(address, str(identity["name"]), identity["host"], identity["nthreads"])
            for address, identity in identities.items()
        }

    def _update_workers(self, slots_by_address: dict[str, int], remaining_sample_count: int) -> None:
        if slots_by_address:
            self._warning_time_s = time.monotonic() + _NO_WORKER_WARNING_S
        elif time.monotonic() > self._warning_time_s:
            self._warning_time_s = math.inf
            message = "The scheduler at %s has no workers. The run waits for one; start it with `dask worker`."
            _logger.warning(message, self.client.scheduler.address)
        if new_addresses := list(slots_by_address.keys() - self._affinities.keys()):
            self._affinities |= self.client.run(_get_cpu_affinity, workers=new_addresses, on_error="ignore")
        slots_by_affinity: Counter[tuple[str, frozenset[int]]] = Counter()
        for address in slots_by_address.keys() & self._affinities.keys():
            slots_by_affinity[self._affinities[address]] += slots_by_address[address]
        self._threads_per_task = max(
            1, min((len(cores) // slot_count for (_, cores), slot_count in slots_by_affinity.items()), default=1)
        )

    def allocate_threads(self, busy_thread_count: int, starting_count: int) -> int:
        """Return the thread count for the next of `starting_count` tasks. Running tasks use `busy_thread_count`."""
        return self._threads_per_task

    def wait_for_result(self, future: Any) -> Any:
        """Return the result of `future`. Workers are polled while it is pending, so that a crash cannot block it."""
        from distributed import KilledWorker

        while True:
            try:
                return future.result(timeout=1)
            except TimeoutError:
                self.poll_workers(1)
            except KilledWorker as error:
                raise ResourceError("a worker", "was killed", "If memory ran out, use fewer --workers.") from error


def _get_cpu_affinity() -> tuple[str, frozenset[int]]:
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(get_core_count())
    return socket.gethostname(), frozenset(cores)


class LocalWorkerPool(Cluster):
    """Workers on this machine. They are started with `subprocess`, so a user's script needs no `__main__` guard."""

    extra_task_count = 0
    drain_timeout_s = 0

    def __init__(self, pool_config: WorkerPoolConfig) -> None:
        super().__init__(None)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._connection_line = b""
        self._worker_indices = set(range(pool_config.worker_count))
        self._pool_config = pool_config
        self._expected_slot_count = pool_config.worker_count * pool_config.tasks_per_worker
        self._failed_start_count = 0

    @property
    def expects_workers(self) -> bool:
        return self.slot_count < self._expected_slot_count

    def describe_wait(self) -> str:
        return "waiting for the workers to start"

    def exclude_worker(self, worker: WorkerInfo) -> None:
        """Stop `worker`, so that the other workers can use its cores and memory."""
        index = int(worker.dask_name)
        self._worker_indices.discard(index)
        self._expected_slot_count = len(self._worker_indices) * self._pool_config.tasks_per_worker
        if process := self._processes.pop(index, None):
            with process:
                process.kill()

    def start_workers(self) -> None:
        """Start the missing workers. They import their libraries while they wait for the scheduler's address."""
        command = [
            sys.executable,
            "-P",
            "-m",
            "emsim.datasets.execution.worker",
            str(self._pool_config.tasks_per_worker),
        ]
        environment = os.environ | WORKER_ENVIRONMENT | {"DASK_LOGGING__DISTRIBUTED": "critical"}
        environment["PYTHONPATH"] = os.pathsep.join(entry or os.curdir for entry in sys.path)
        for worker_index in sorted(self._worker_indices - self._processes.keys()):
            if gpus := self._pool_config.gpus:
                environment["CUDA_VISIBLE_DEVICES"] = gpus[worker_index % len(gpus)].visible_device_id
            process = subprocess.Popen(
                [*command, str(worker_index)], 0, stdin=subprocess.PIPE, env=environment, start_new_session=True
            )
            self._processes[worker_index] = process
            if self.client:
                self._send_connection_details(process)

    def connect_workers(self, client: Any, credentials: "Credentials") -> None:
        """Send the scheduler's address and `credentials` through a pipe. Other users could read a command line."""
        self.client = client
        self._connection_line = f"{json.dumps([client.scheduler.address, vars(credentials)])}\n".encode()
        for process in self._processes.values():
            self._send_connection_details(process)

    def _send_connection_details(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin
        with suppress(BrokenPipeError):  # the next poll detects that the process has exited
            process.stdin.write(self._connection_line)

    def stop_workers(self) -> None:
        for process in self._processes.values():
            with process:
                process.kill()

    def poll_workers(self, remaining_sample_count: int) -> None:
        if self.slot_count < self._expected_slot_count:
            self.request_poll()
        super().poll_workers(remaining_sample_count)

    def _update_workers(self, slots_by_address: dict[str, int], remaining_sample_count: int) -> None:
        self._failed_start_count *= not slots_by_address
        for worker_index in [
            worker_index for worker_index, process in self._processes.items() if process.poll() is not None
        ]:
            with self._processes.pop(worker_index) as process:
                self._failed_start_count += 1
            if self._failed_start_count > _MAX_FAILED_STARTS * self._pool_config.worker_count:
                remedy = "If memory ran out, use fewer --workers. The same command resumes the run."
                raise ResourceError("the workers", f"exit during startup, with status {process.returncode}", remedy)
        self.start_workers()

    def allocate_threads(self, busy_thread_count: int, starting_count: int) -> int:
        """Divide the free cores among the starting tasks, so that the last samples use those of idle workers."""
        return max(
            1,
            (get_core_count() - busy_thread_count)
            // max(1, starting_count + self._expected_slot_count - max(self.slot_count, 1)),
        )


@contextmanager
def start_scheduler(host: str, credentials: "Credentials") -> Iterator[Any]:
    """Start a scheduler in this process, and yield its client. It accepts only peers that present `credentials`."""
    import dask
    from distributed import Client, LocalCluster

    with (
        dask.config.set({f"distributed.{key}": value for key, value in _SCHEDULER_SETTINGS.items()}),
        LocalCluster(
            n_workers=0,
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
            host=host,
            protocol="tls://",
            security=credentials.build_security(),
        ) as scheduler,
        Client(scheduler, set_as_default=False) as client,
    ):
        yield client


@contextmanager
def start_local_cluster(pool_config: WorkerPoolConfig) -> Iterator[Cluster]:
    """Start a scheduler and workers that listen only on the loopback interface."""
    cluster = LocalWorkerPool(pool_config)
    with ExitStack() as stack:
        stack.callback(cluster.stop_workers)
        cluster.start_workers()
        from emsim.datasets.execution.security import create_credentials  # imports Dask while the workers start

        credentials = create_credentials()
        client = stack.enter_context(start_scheduler("127.0.0.1", credentials))
        stack.callback(cluster.stop_workers)  # runs first, so that the scheduler does not wait for busy workers
        cluster.connect_workers(client, credentials)
        yield cluster


@contextmanager
def connect_to_cluster(address: str) -> Iterator[Cluster]:
    from distributed import Client
    from distributed.utils import silence_logging_cmgr

    from emsim.datasets.execution.security import IsolatedSecurity

    try:
        security = IsolatedSecurity() if address.startswith("tls://") else None  # from Dask's configuration
        client = Client(address, timeout=10, set_as_default=False, security=security)
    except (OSError, ValueError, TypeError) as error:
        remedy = "Give the scheduler's address as tcp://HOST:PORT."
        raise ResourceError(address, "no Dask scheduler responds at this address", remedy) from error
    with silence_logging_cmgr(logging.CRITICAL), client:
        yield Cluster(client)
