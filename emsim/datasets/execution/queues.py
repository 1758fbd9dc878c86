"""Workers that run as Slurm, PBS or SGE jobs. A job that reaches its walltime is replaced."""

import datetime
import getpass
import math
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from emsim.core.errors import InputError, ResourceError
from emsim.core.extras import require_extra
from emsim.core.files import write_atomically
from emsim.core.io_errors import path_exists, retry_transient_errors
from emsim.core.spec import Count, Positive, Spec
from emsim.datasets.execution.cluster import WORKER_ENVIRONMENT, Cluster, WorkerInfo, start_scheduler
from emsim.datasets.execution.sbatch import SbatchOptions, parse_sbatch_options
from emsim.datasets.execution.sizing import ResourceRequirements
from emsim.datasets.recipes.loading import add_error_context
from emsim.scene.toml_files import read_toml, validate_tables

# These values are written into the job script. A directive is a comment line, so it must not contain a newline.
ShellWord = Annotated[str, Field(pattern=r"^\w[\w.@:,+=/-]*$", max_length=200)]
Directive = Annotated[str, Field(pattern=r"""^-[\w .@:,+=/&|*%!()"'\[\]-]+$""", max_length=200)]

_LISTING_INTERVAL_S = 10
_MAX_FAILED_STARTS = 3
_MAX_SUBMISSIONS_PER_POLL = 20


class Queue(Spec):
    """The cluster file. `cores`, `memory_gb` and `walltime` apply to each job."""

    kind: Literal["slurm", "pbs", "sge"]
    """The job scheduler."""
    jobs: Annotated[Count, Field(le=10_000)] = 1
    """The number of jobs to keep in the queue."""
    cores: Annotated[Count, Field(le=4096)] | None = None
    """The cores of one job. The default is 1 in 2D, and 4 in 3D."""
    memory_gb: Annotated[Positive, Field(le=1e5)] | None = None
    """The memory of one job, which limits the number of its workers. The default is what they need, plus 25 %."""
    walltime: Annotated[str, Field(pattern=r"^(\d+-)?\d+:\d\d:\d\d$")] = "04:00:00"
    """The time limit of one job, as HH:MM:SS or D-HH:MM:SS."""
    queue: ShellWord | None = None
    """The queue or partition. By default the job scheduler chooses it."""
    account: ShellWord | None = None
    """The account to charge. By default the job scheduler chooses it."""
    interface: ShellWord | None = None
    """The network interface that the nodes share, such as "ib0". The default is that of this machine's host name."""
    parallel_environment: ShellWord = "smp"
    """The parallel environment, for SGE."""
    directives: tuple[Directive, ...] = ()
    """Further options for the job script's header, such as "--qos=long"."""

    def parse_sbatch_options(self) -> SbatchOptions:
        return parse_sbatch_options(self.directives) if self.kind == "slurm" else SbatchOptions({})

    def add_gpu_request(self, requirements: ResourceRequirements) -> Self:
        """Return this queue with a GPU request if the workers require one. Only Slurm has a default directive."""
        if not requirements.gpu_memory_bytes or self.parse_sbatch_options().count_gpus():
            return self
        if self.kind == "slurm":
            return self.replace(directives=(*self.directives, "--gpus=1"))
        if not any(re.search(r"(^| )-l .*gpu", directive.lower()) for directive in self.directives):
            raise InputError("directives", "ask for no GPU", 'Add the one that your site uses, such as "-l ngpus=1".')
        return self

    def compute_job_size(self, requirements: ResourceRequirements, sample_count: int) -> tuple[int, int, float]:
        """Return a job's core count, worker count and memory in bytes. Directives take precedence over keys."""
        options = self.parse_sbatch_options()
        core_count = options.count_cores() or self.cores or requirements.thread_count
        memory_bytes, memory_key = options.get_memory_bytes(core_count), f"directives: --{options.memory_option}"
        if not memory_bytes and self.memory_gb:
            memory_bytes, memory_key = self.memory_gb * 1e9, "memory_gb"
        if memory_bytes and requirements.compute_max_worker_count(memory_bytes) < 1:
            required_gb = requirements.compute_reserved_bytes() / 1e9
            cause = f"gives a job {memory_bytes / 1e9:.3g} GB, and one worker needs {required_gb:.1f} GB"
            raise InputError(memory_key, cause, "Increase it, or omit it.")
        samples_per_job = (
            1
            if requirements.gpu_memory_bytes and requirements.thread_count > 1
            else math.ceil(sample_count / self.jobs)
        )
        worker_count = requirements.choose_worker_count(core_count, memory_bytes or math.inf, samples_per_job)
        return core_count, worker_count, memory_bytes or worker_count * requirements.compute_reserved_bytes()


def load_queue(source: Queue | Mapping[str, Any] | str | Path) -> Queue:
    if isinstance(source, Queue | Mapping):
        return source if isinstance(source, Queue) else validate_tables(Queue, source)
    if not path_exists(Path(source)) or Path(source).is_dir():
        raise InputError(str(source), "no such file", "Name a TOML file that describes the cluster.")
    tables = read_toml(source)
    if isinstance(walltime := tables.get("walltime"), datetime.time):  # TOML parses an unquoted HH:MM:SS as a time
        tables["walltime"] = walltime.strftime("%H:%M:%S")
    with add_error_context(source):
        return validate_tables(Queue, tables)


def make_job(
    queue: Queue, job_size: tuple[int, int, float], address: str, name: str, log_directory: Path, key_path: Path
) -> Any:
    """Return a dask-jobqueue job. That library does no shell quoting, so the arguments are quoted here."""
    from dask_jobqueue.pbs import PBSJob
    from dask_jobqueue.sge import SGEJob
    from dask_jobqueue.slurm import SLURMJob

    core_count, worker_count, memory_bytes = job_size
    environment = WORKER_ENVIRONMENT | {"DASK_LOGGING__DISTRIBUTED": "warning"}
    options, log_path = queue.parse_sbatch_options(), shlex.quote(str(log_directory / f"{name}.log"))
    redirection = f"exec >{log_path}" if "error" in options.values else f"exec >{log_path} 2>&1"
    prologue = [] if "output" in options.values else [redirection]
    prologue += [f"export {variable}={value}" for variable, value in environment.items()]
    # The last occurrence of an option applies. Dask's memory limit is disabled, because it would kill a worker that is
    # within the job's limit.
    arguments = ["--nthreads", "1", "--memory-limit", "0", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    arguments += ["--tls-ca-file", f"{key_path}.crt", "--tls-cert", f"{key_path}.crt", "--tls-key", str(key_path)]
    arguments += [
        "--preload",
        "emsim.datasets.execution.security",
        "--preload-nanny",
        "emsim.datasets.execution.security",
    ]
    queue_options: dict[str, Any] = {"project" if queue.kind == "sge" else "account": queue.account}
    directives = ["-o /dev/null"] + {"slurm": [], "pbs": ["-j oe", "-V"], "sge": ["-V", "-S /bin/bash"]}[queue.kind]
    if queue.kind == "sge":  # SGE's memory request is per core
        queue_options["resource_spec"] = f"h_rss={math.ceil(memory_bytes / core_count / 2**20)}M"
        directives += [f"-pe {queue.parallel_environment} {core_count}"] * (core_count > 1)
    days, _, clock_time = queue.walltime.rpartition("-")
    hours, _, minutes_and_seconds = clock_time.partition(":")
    return {"slurm": SLURMJob, "pbs": PBSJob, "sge": SGEJob}[queue.kind](
        address,
        name=name,
        job_name="emsim",
        queue=queue.queue,
        walltime=f"{24 * int(days or 0) + int(hours):02d}:{minutes_and_seconds}",
        cores=core_count,
        processes=worker_count,
        memory=str(math.ceil(memory_bytes)),
        interface=queue.interface,
        python=f"{shlex.quote(sys.executable)} -P",
        job_script_prologue=prologue,
        worker_extra_args=[shlex.quote(argument) for argument in arguments],
        job_extra_directives=[*directives, *queue.directives],
        job_directives_skip=options.list_replaced_defaults(),
        **queue_options,
    )


@dataclass
class _SubmittedJob:
    job_id: str
    cluster: str | None
    """The Slurm cluster that accepted the job, if several share one database."""
    has_connected: bool = False
    unlisted_count: int = 0
    excluded_workers: set[str] = field(default_factory=set)


def _run_queue_command(command: list[str], cluster: str | None) -> "subprocess.CompletedProcess[str]":
    """Run `command` for `cluster`, without the user's default squeue and scancel filters, which could hide jobs."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    selection = [f"--clusters={cluster}"] if cluster else []
    return subprocess.run([command[0], *selection, *command[1:]], capture_output=True, text=True, env=environment)


class QueueWorkerPool(Cluster):
    """Workers that run in queue jobs, which this class submits and replaces.

    dask-jobqueue's clusters do not replace a job that has several workers, or one that never connects.
    """

    extra_task_count = 0
    drain_timeout_s = 0

    def __init__(
        self, client: Any, queue: Queue, job_size: tuple[int, int, float], log_directory: Path, key_path: Path
    ) -> None:
        super().__init__(client)
        self._queue, self._job_size, self._log_directory, self._key_path = queue, job_size, log_directory, key_path
        self._jobs: dict[str, _SubmittedJob] = {}
        self._last_listing_time_s = self._last_rejection_time_s = -math.inf
        self._failed_start_count, self._has_any_job_connected = 0, False

    @property
    def expects_workers(self) -> bool:
        return not self.workers or not all(job.has_connected for job in self._jobs.values())

    def describe_wait(self) -> str:
        pending_count = sum(not job.has_connected for job in self._jobs.values())
        if not pending_count:
            return "waiting to submit a job"
        return f"waiting for {pending_count} queued job{'s' * (pending_count > 1)} to start"

    def exclude_worker(self, worker: WorkerInfo) -> None:
        """Cancel the job of `worker` if all of its workers are excluded. The next poll replaces it."""
        if job := self._jobs.get(name := worker.dask_name.split("-")[0]):
            job.excluded_workers.add(worker.dask_name)
            if len(job.excluded_workers) == self._job_size[1]:
                self._cancel_jobs([self._jobs.pop(name)])

    def allocate_threads(self, busy_thread_count: int, starting_count: int) -> int:
        return self._job_size[0] // self._job_size[1]

    def _update_workers(self, slots_by_address: dict[str, int], remaining_sample_count: int) -> None:
        for worker in list(self.client.cluster.scheduler.workers.values()):
            if submitted_job := self._jobs.get(str(worker.name).split("-")[0]):
                submitted_job.has_connected, self._failed_start_count, self._has_any_job_connected = True, 0, True
        if self._jobs and time.monotonic() - self._last_listing_time_s > _LISTING_INTERVAL_S:
            self._remove_ended_jobs()
        target_job_count = min(self._queue.jobs, math.ceil(remaining_sample_count / self._job_size[1]))
        for _ in range(min(target_job_count - len(self._jobs), _MAX_SUBMISSIONS_PER_POLL)):
            if time.monotonic() - self._last_rejection_time_s > _LISTING_INTERVAL_S:
                self._submit_job()

    def _submit_job(self) -> None:
        name = uuid.uuid4().hex[:12]
        job = make_job(
            self._queue, self._job_size, self.client.scheduler.address, name, self._log_directory, self._key_path
        )
        try:
            with job.job_file() as script_path:
                process = subprocess.run([job.submit_command, script_path], capture_output=True, text=True)
        except OSError as error:
            process = subprocess.CompletedProcess([], 1, "", str(error))
        match = re.search(r"Submitted batch job (\d+)", process.stdout) or re.search(r"(\d+)", process.stdout)
        if match and not process.returncode:
            self._jobs[name] = _SubmittedJob(match[1], self._queue.parse_sbatch_options().parse_cluster(process.stdout))
            return
        self._last_rejection_time_s = time.monotonic()
        # After a successful submission, a rejection is probably a job limit or a controller restart, and is retried.
        if not self._jobs and not self._has_any_job_connected:
            cause = f"rejected the job ({' '.join((process.stderr or process.stdout).split())})"
            raise ResourceError(job.submit_command, cause, "Check the cluster file against the queue's settings.")

    def _remove_ended_jobs(self) -> None:
        command = ["squeue", "--noheader", "--all", "--format=%i"] if self._queue.kind == "slurm" else ["qstat"]
        listings = {
            cluster: _run_queue_command([*command, "-u", getpass.getuser()], cluster)
            for cluster in {job.cluster for job in self._jobs.values()}
        }
        self._last_listing_time_s = time.monotonic()
        listed_job_ids = {
            cluster: set(re.findall(r"^\s*(\d+)", listing.stdout, re.MULTILINE))
            for cluster, listing in listings.items()
            if not listing.returncode  # a busy controller is queried again at the next listing
        }
        for name, submitted_job in list(self._jobs.items()):
            if submitted_job.cluster not in listed_job_ids:
                continue
            # A job that was submitted just now may not be listed yet.
            submitted_job.unlisted_count = (
                0 if submitted_job.job_id in listed_job_ids[submitted_job.cluster] else submitted_job.unlisted_count + 1
            )
            if submitted_job.unlisted_count > (not submitted_job.has_connected):
                self._failed_start_count += not self._jobs.pop(name).has_connected
                if self._failed_start_count >= _MAX_FAILED_STARTS * self._queue.jobs and not self.slot_count:
                    log_path = self._queue.parse_sbatch_options().values.get(
                        "output", f"{self._log_directory / name}.log"
                    )
                    remedy = f"See {log_path}, and check interface in the cluster file."
                    raise ResourceError("the jobs", "end before their workers connect to the scheduler", remedy)

    def cancel_all_jobs(self) -> None:
        self._cancel_jobs(self._jobs.values())

    def _cancel_jobs(self, jobs: Iterable[_SubmittedJob]) -> None:
        job_ids_by_cluster = defaultdict(list)
        for job in jobs:
            job_ids_by_cluster[job.cluster].append(job.job_id)
        for cluster, job_ids in job_ids_by_cluster.items():
            _run_queue_command(["scancel" if self._queue.kind == "slurm" else "qdel", *job_ids], cluster)


def _write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


@contextmanager
def start_queue_cluster(queue: Queue, job_size: tuple[int, int, float], log_directory: Path) -> Iterator[Cluster]:
    """Start a scheduler for queue jobs. Other users can reach it, so it requires TLS with a per-run key."""
    require_extra("cluster", "dask_jobqueue")
    from distributed.utils import get_ip_interface

    from emsim.datasets.execution.security import create_credentials

    try:
        host = get_ip_interface(queue.interface) if queue.interface else socket.gethostbyname(socket.gethostname())
    except ValueError as error:
        raise InputError(
            "interface", str(error).rstrip("."), "Name an interface that all nodes have, such as ib0."
        ) from error
    credentials = create_credentials()
    log_directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        key_path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".key-", dir=log_directory)), "key")
        for path, text in ((key_path, credentials.key), (Path(f"{key_path}.crt"), credentials.certificate)):
            retry_transient_errors(_write_text)(path, text)
        client = stack.enter_context(start_scheduler(host, credentials))
        cluster = QueueWorkerPool(client, queue, job_size, log_directory, key_path)
        stack.callback(cluster.cancel_all_jobs)
        yield cluster
