"""Submits tasks to the workers, and retries the samples that fail."""

import logging
import queue
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from distributed import KilledWorker

from emsim.core.errors import EmsimError, InputError, ResourceError
from emsim.core.io_errors import DISK_FULL_ERRNOS
from emsim.datasets.execution.cluster import Cluster, WorkerInfo, create_scheduler_lost_error
from emsim.datasets.execution.failures import Failure, FailureTracker
from emsim.datasets.execution.sizing import ResourceRequirements
from emsim.datasets.execution.worker import Task, TaskOutcome, solve_task
from emsim.datasets.recipes.recipe import Recipe
from emsim.datasets.storage.input_names import InputNames
from emsim.datasets.storage.shard_store import ShardStore
from emsim.datasets.storage.writer import InconsistentRunError, RowSchema, require_same_schema

_TASK_DURATION_RANGE_S = (2.0, 60.0)
# Checkpoints are disabled once this many samples are solved, if none took longer than the threshold.
_MIN_CHECKPOINTED_SAMPLES, _CHECKPOINT_THRESHOLD_S = 20, 10.0
_MAX_INITIAL_FAILURES = 100

_logger = logging.getLogger(__name__)


@dataclass
class _Submission:
    task: Task
    worker: WorkerInfo | None
    """None for a spare task, which Dask assigns to any worker."""
    solved_fraction: float = 0
    """The task's progress, in units of samples."""
    activity: str = ""
    outcome: TaskOutcome | None = None


class Dispatcher:
    """Submits only as many tasks as can run concurrently, so that memory does not grow with the sample count.

    Dask's `retries` would repeat a whole task on any worker. Retries are routed with worker restrictions instead.
    """

    def __init__(
        self,
        cluster: Cluster,
        recipe: Recipe,
        inputs: InputNames,
        requirements: ResourceRequirements,
        shard_store: ShardStore,
        missing_ranges: Iterable[range],
        is_new_dataset: bool,
    ) -> None:
        self._cluster, self._recipe, self._inputs, self._shard_store = cluster, recipe, inputs, shard_store
        self._requirements = requirements
        self._pending_ranges = deque(missing_ranges)
        self._is_new_dataset = is_new_dataset
        self._pending_count = self._total_count = sum(map(len, self._pending_ranges))
        self._submissions: dict[int, _Submission] = {}
        self._futures: dict[int, Any] = {}
        self._finished_task_ids: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._task_ids = count()
        self._failure_tracker = FailureTracker()
        self._topic, self._start_time_s = f"emsim-{uuid.uuid4().hex}", time.monotonic()
        self._samples_per_second = self._max_solver_seconds = 0.0
        self._schema: RowSchema | None = None
        self._status = ""
        self.processed_count = self.failed_count = self.unusable_count = self.max_slot_count = 0
        self.solver_seconds = 0.0

    def run_tasks(self, report_progress: Callable[[float], None]) -> None:
        """Process all samples. `report_progress` receives the number of processed samples, including fractions."""
        try:
            self._run_event_loop(report_progress)
        except Exception:
            # A task that outlasted the run would recreate the shard directory, and its log, after the clean-up.
            deadline_s = time.monotonic() + self._cluster.drain_timeout_s
            while time.monotonic() < deadline_s and not all(future.done() for future in self._futures.values()):
                time.sleep(0.02)
            raise

    def _run_event_loop(self, report_progress: Callable[[float], None]) -> None:
        self._cluster.client.subscribe_topic(self._topic, self._handle_event)
        while self.processed_count < self._total_count:
            self._cluster.poll_workers(self._total_count - self.processed_count)
            self.max_slot_count = max(self.max_slot_count, self._cluster.slot_count)
            for task_id, submission in list(self._submissions.items()):
                # Dask would keep a task that is restricted to a lost worker pending indefinitely.
                if submission.worker and submission.worker.address not in self._cluster.workers:
                    self._collect_task(task_id)
            workers = [
                worker
                for worker in self._cluster.workers.values()
                if worker.name not in self._failure_tracker.excluded_names
            ]
            running_samples = (submission.task.samples.start for submission in self._submissions.values())
            exhausted_samples = self._failure_tracker.pop_exhausted_samples(
                workers, self._cluster.expects_workers, running_samples
            )
            for sample, failure in exhausted_samples.items():
                self._store_failure(sample, failure)
            self._submit_tasks(workers)
            self._log_status(self._describe_activity(workers))
            report_progress(
                self.processed_count + sum(submission.solved_fraction for submission in self._submissions.values())
            )
            with suppress(queue.Empty):
                self._collect_task(
                    self._finished_task_ids.get(timeout=0.02 if time.monotonic() - self._start_time_s < 10 else 0.5)
                )
        self._log_status("")

    def _handle_event(self, event: tuple[float, tuple[int, Any]]) -> None:
        """Record a task's progress or outcome. Dask calls this in the client's thread, before the future completes."""
        task_id, payload = event[1]
        if not (submission := self._submissions.get(task_id)):
            return
        if isinstance(payload, dict):
            submission.outcome = TaskOutcome(**payload)
        else:
            submission.solved_fraction, submission.activity = max(submission.solved_fraction, payload[0]), payload[1]

    def _describe_activity(self, workers: list[WorkerInfo]) -> str:
        if not workers or (not self._submissions and self._cluster.expects_workers):
            return self._cluster.describe_wait()
        activities = Counter(submission.activity for submission in self._submissions.values() if submission.activity)
        return ", ".join(
            f"{worker_count} worker{'s' * (worker_count > 1)} {activity}"
            for activity, worker_count in sorted(activities.items())
        )

    def _log_status(self, status: str) -> None:
        if status != self._status:
            self._status = status
            _logger.info("%s", status)

    def _submit_tasks(self, workers: list[WorkerInfo]) -> None:
        """Submit retries to the idle workers first, and then new samples."""
        task_counts = Counter(submission.worker for submission in self._submissions.values())
        idle_workers = [worker for worker in workers for _ in range(worker.thread_count - task_counts[worker])]
        queued_samples = self._failure_tracker.queued_samples
        for sample in queued_samples:
            starting_count = min(len(idle_workers), self._pending_count + len(queued_samples))
            if idle_workers and (worker := self._failure_tracker.assign_retry(sample, workers, idle_workers)):
                idle_workers.remove(worker)
                self._submit_task(range(sample, sample + 1), starting_count, worker, is_stealable=False)
        eligible_workers = list(filter(self._failure_tracker.accepts_new_samples, workers))
        is_unrestricted = len(eligible_workers) == len(self._cluster.workers)
        targets: list[WorkerInfo | None] = [
            worker for worker in idle_workers if self._failure_tracker.accepts_new_samples(worker)
        ]
        targets += [None] * (self._cluster.extra_task_count - task_counts[None] if is_unrestricted else 0)
        slot_count = max(1, sum(worker.thread_count for worker in eligible_workers) + self._cluster.extra_task_count)
        for index, target in enumerate(targets):
            if self._pending_ranges:
                starting_count = min(len(targets) - index, self._pending_count)
                self._submit_task(self._dequeue_samples(slot_count), starting_count, target, is_unrestricted)

    def _compute_task_duration_s(self) -> float:
        """Return 1/15 of the elapsed time, clamped to _TASK_DURATION_RANGE_S.

        A lost task then costs a small fraction of the run, and a long run still writes few shards.
        """
        return min(
            max((time.monotonic() - self._start_time_s) / 15, _TASK_DURATION_RANGE_S[0]), _TASK_DURATION_RANGE_S[1]
        )

    def _dequeue_samples(self, slot_count: int) -> range:
        sample_range = self._pending_ranges.popleft()
        # Tasks shrink towards the end, so that all workers finish together.
        max_sample_count = max(
            self._pending_count // (2 * slot_count),
            min(int(self._samples_per_second * 0.2), -(-self._pending_count // slot_count)),
        )
        samples = sample_range[
            : max(
                self._requirements.batch_size,
                min(int(self._samples_per_second * self._compute_task_duration_s()), max_sample_count),
            )
        ]
        self._pending_count -= len(sample_range)
        self._requeue_ranges(sample_range[len(samples) :])
        return samples

    def _submit_task(self, samples: range, starting_count: int, worker: WorkerInfo | None, is_stealable: bool) -> None:
        busy_thread_count = sum(submission.task.thread_count for submission in self._submissions.values())
        task_id = next(self._task_ids)
        task = Task(
            self._recipe.select_samples(samples),
            self._inputs,
            self._requirements,
            self._shard_store,
            samples,
            1.5 * self._compute_task_duration_s(),
            self._cluster.allocate_threads(busy_thread_count, starting_count),
            self.processed_count - self.failed_count < _MIN_CHECKPOINTED_SAMPLES
            or self._max_solver_seconds > _CHECKPOINT_THRESHOLD_S,
            self._topic,
            task_id,
            _logger.isEnabledFor(logging.DEBUG),
        )
        self._submissions[task_id] = _Submission(task, worker)
        restriction = {"workers": [worker.address], "allow_other_workers": is_stealable} if worker else {}
        self._futures[task_id] = self._cluster.client.submit(solve_task, task, pure=False, **restriction)
        self._futures[task_id].add_done_callback(lambda _: self._finished_task_ids.put(task_id))

    def _requeue_ranges(self, *sample_ranges: range) -> None:
        self._pending_ranges.extendleft(sample_range for sample_range in reversed(sample_ranges) if sample_range)
        self._pending_count += sum(map(len, sample_ranges))

    def _collect_task(self, task_id: int) -> None:
        if task_id not in self._submissions:  # it was collected when its worker disconnected
            return
        submission, future = self._submissions.pop(task_id), self._futures.pop(task_id)
        if future.status == "cancelled":
            raise create_scheduler_lost_error()
        error = future.exception() if future.status == "error" else None
        future.release()
        samples, worker = submission.task.samples, submission.worker or WorkerInfo("", "unknown", "", 0)
        if submission.outcome:
            self._record_outcome(samples, submission.outcome, worker)
        elif error and not isinstance(error, KilledWorker):
            if isinstance(error, InconsistentRunError) or (
                isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS
            ):
                raise error
            cause = str(error) if isinstance(error, EmsimError | OSError) else repr(error)
            self._failure_tracker.record_failure(samples.start, worker, Failure(cause, task_error=error))
            self._requeue_ranges(samples[1:])
        else:
            _logger.debug("Task %d was lost, because %s died or disconnected", task_id, worker.name)
            self._cluster.request_poll()
            self._requeue_after_crash(samples, worker, submission.solved_fraction)

    def _record_outcome(self, samples: range, outcome: TaskOutcome, assigned_worker: WorkerInfo) -> None:
        worker = self._cluster.workers.get(outcome.worker_address, assigned_worker)
        failures = {sample: Failure(cause, is_deterministic) for sample, cause, is_deterministic in outcome.failures}
        solved_samples = [sample for sample in samples[: outcome.processed_count] if sample not in failures]
        for faulty_worker, failure in self._failure_tracker.record_success(solved_samples, worker):
            message = "Excluded %s (%s), which keeps failing samples that other workers solve: %s"
            _logger.warning(message, faulty_worker.name, faulty_worker.address, failure.cause)
            self._cluster.exclude_worker(faulty_worker)
        for sample, failure in failures.items():
            self._failure_tracker.record_failure(sample, worker, failure)
        self._requeue_ranges(samples[outcome.processed_count :])
        self.processed_count = self.processed_count + len(solved_samples)
        self.unusable_count = self.unusable_count + outcome.unusable_count
        self._max_solver_seconds = max(self._max_solver_seconds, outcome.max_solver_seconds)
        self.solver_seconds += outcome.solver_seconds
        self._samples_per_second = len(solved_samples) / outcome.elapsed_s or self._samples_per_second
        self._schema = self._schema or outcome.schema
        if self._schema and outcome.schema:
            require_same_schema(self._schema, outcome.schema)

    def _requeue_after_crash(self, samples: range, worker: WorkerInfo, solved_fraction: float) -> None:
        """Split `samples` into at most 8 ranges and requeue them. Record a failed attempt if it is a single sample."""
        if len(samples) > 1:
            range_length = -(-len(samples) // 8)
            self._requeue_ranges(
                *(samples[start : start + range_length] for start in range(0, len(samples), range_length))
            )
        else:
            self._failure_tracker.record_failure(
                samples.start, worker, Failure("the worker process died", crash_progress=solved_fraction)
            )

    def _store_failure(self, sample: int, failure: Failure) -> None:
        if isinstance(failure.task_error, EmsimError | OSError):
            raise failure.task_error
        if failure.task_error:
            remedy = "Check that all machines have this version of emsim. The same command resumes the run."
            cause = f"failed to run its task ({failure.cause:.300})"
            raise ResourceError("a worker", cause, remedy) from failure.task_error
        self._shard_store.write_failure(sample, self._inputs.anonymise_message(failure.cause, self._shard_store.path))
        self.processed_count, self.failed_count = self.processed_count + 1, self.failed_count + 1
        if self._is_new_dataset and self.failed_count == self.processed_count >= _MAX_INITIAL_FAILURES:
            sample, cause = min(self._shard_store.read_failures().items())
            self._shard_store.delete_failures()
            cause = f"the first {self.processed_count} samples all failed, such as sample {sample}: {cause.rstrip('.')}"
            raise InputError(str(self._shard_store.path), cause, "The run was stopped.")
