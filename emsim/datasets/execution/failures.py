"""The retry policy: which worker retries a failed sample, when retries end, and which workers are excluded.

One failure does not show whether the sample or the worker is at fault. It is attributed to the worker once another
worker has solved that sample, and to the sample once healthy workers have reproduced it.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from emsim.datasets.execution.cluster import WorkerInfo

_ATTEMPT_COUNT = 3
_DETERMINISTIC_ATTEMPT_COUNT = 2
_MAX_ATTEMPTED_WORKERS = 10  # bounds the attempts on a large cluster where no worker has solved a sample yet
_MAX_WORKER_FAULTS = 3
_MAX_UNEXPLAINED_FAILURES = 8
_SAME_WORKER_DELAY_S = 0.5
_PENDING_WORKER_TIMEOUT_S = 600


@dataclass(frozen=True)
class Failure:
    """One failed attempt at a sample."""

    cause: str
    is_deterministic: bool = False
    """Whether emsim itself rejected the sample, as it would on any healthy worker."""
    crash_progress: float | None = None
    """If the worker died, the fraction of the sample that it had solved."""
    task_error: Exception | None = None
    """An error outside the solve, such as in writing a shard. If it persists, it stops the run."""


@dataclass
class _Attempt:
    worker: WorkerInfo
    failure: Failure
    time_s: float = field(default_factory=time.monotonic)


@dataclass
class _WorkerHistory:
    has_solved: bool = False
    failed_samples: set[int] = field(default_factory=set)
    """The samples that failed since the worker's last success, except those whose retries are exhausted."""
    fault_count: int = 0
    """The number of `failed_samples` that another worker has solved."""

    @property
    def is_suspect(self) -> bool:
        return len(self.failed_samples) >= _MAX_WORKER_FAULTS


class FailureTracker:
    """Records the failed attempts. Workers are identified by name, which is stable across restarts."""

    def __init__(self) -> None:
        self._attempts: dict[int, list[_Attempt]] = {}
        self._histories: defaultdict[str, _WorkerHistory] = defaultdict(_WorkerHistory)
        self._retry_queue: dict[int, None] = {}
        self.excluded_names: set[str] = set()

    @property
    def queued_samples(self) -> list[int]:
        """The failed samples that are waiting for a retry."""
        return list(self._retry_queue)

    def record_failure(self, sample: int, worker: WorkerInfo, failure: Failure) -> None:
        attempts = self._attempts.setdefault(sample, [])
        max_progress = max((attempt.failure.crash_progress or 0 for attempt in attempts), default=0)
        if (
            failure.crash_progress or 0
        ) > max_progress + 1e-3:  # the checkpoints advanced, so the job reached its walltime
            self._clear_attempts(sample)
        self._attempts.setdefault(sample, []).append(_Attempt(worker, failure))
        self._histories[worker.name].failed_samples.add(sample)
        self._retry_queue[sample] = None

    def record_success(self, samples: Collection[int], worker: WorkerInfo) -> list[tuple[WorkerInfo, Failure]]:
        """Record that `worker` solved `samples`. Return the newly excluded workers, each with its last failure."""
        newly_excluded = []
        if samples:
            self._histories[worker.name] = _WorkerHistory(has_solved=True)
        for sample in filter(self._attempts.__contains__, samples):
            for name, attempt in {attempt.worker.name: attempt for attempt in self._attempts.pop(sample)}.items():
                history = self._histories[name]
                history.fault_count += sample in history.failed_samples
                if history.fault_count >= _MAX_WORKER_FAULTS and name not in self.excluded_names:
                    self.excluded_names.add(name)
                    newly_excluded.append((attempt.worker, attempt.failure))
        return newly_excluded

    def accepts_new_samples(self, worker: WorkerInfo) -> bool:
        """Return whether `worker` is below the limit of unexplained failures.

        Without that limit, a worker that fails immediately would consume all samples while a healthy one solves its
        first.
        """
        return len(self._histories[worker.name].failed_samples) < _MAX_UNEXPLAINED_FAILURES

    def assign_retry(
        self, sample: int, workers: Collection[WorkerInfo], idle_workers: Iterable[WorkerInfo]
    ) -> WorkerInfo | None:
        """Dequeue `sample` and return one of `idle_workers`, or None while all preferred `workers` are busy."""
        attempts = self._attempts[sample]
        attempted_worker_names = {attempt.worker.name for attempt in attempts}
        attempted_hosts = {attempt.worker.host for attempt in attempts}
        last_attempt = attempts[-1]
        is_due = (
            last_attempt.failure.is_deterministic
            or time.monotonic() - last_attempt.time_s > _SAME_WORKER_DELAY_S * len(attempts)
        )
        preferences: tuple[Callable[[WorkerInfo], bool], ...] = (
            lambda worker: worker.host not in attempted_hosts and not self._histories[worker.name].is_suspect,
            lambda worker: worker.name not in attempted_worker_names and not self._histories[worker.name].is_suspect,
            lambda worker: worker.name not in attempted_worker_names and self._histories[worker.name].has_solved,
            lambda worker: worker.name not in attempted_worker_names,
            lambda worker: (
                is_due and not self._has_exhausted_attempts(sample) and not self._histories[worker.name].is_suspect
            ),
            lambda worker: is_due and not self._has_exhausted_attempts(sample),
        )
        for is_preferred in preferences:
            if any(map(is_preferred, workers)):
                if selected_worker := next(filter(is_preferred, idle_workers), None):
                    del self._retry_queue[sample]
                return selected_worker
        return None

    def pop_exhausted_samples(
        self, workers: Collection[WorkerInfo], expects_workers: bool, running_samples: Iterable[int]
    ) -> dict[int, Failure]:
        """Remove and return the queued samples that no further attempt is likely to solve, each with its failure."""
        has_first_attempts = any(sample not in self._attempts for sample in running_samples)
        exhausted_samples = {
            sample: self._summarise_attempts(sample)
            for sample in self._retry_queue
            if self._has_exhausted_attempts(sample)
            and self._is_sample_at_fault(sample, workers, expects_workers, has_first_attempts)
        }
        for sample in exhausted_samples:
            del self._retry_queue[sample]
            self._clear_attempts(sample)
        return exhausted_samples

    def _summarise_attempts(self, sample: int) -> Failure:
        """Return the last failure on a healthy worker, or the last failure if no worker was healthy."""
        attempts = self._attempts[sample]
        failure = min(reversed(attempts), key=lambda attempt: not self._is_healthy(attempt.worker.name)).failure
        if failure.crash_progress is None:
            return failure
        crash_count = sum(attempt.failure.crash_progress is not None for attempt in attempts)
        return Failure(f"its worker died {crash_count} times. Give it more memory, or a longer walltime.")

    def _is_healthy(self, name: str) -> bool:
        return self._histories[name].has_solved and not self._histories[name].is_suspect

    def _count_required_attempts(self, sample: int) -> int:
        is_deterministic = all(attempt.failure.is_deterministic for attempt in self._attempts[sample])
        return _DETERMINISTIC_ATTEMPT_COUNT if is_deterministic else _ATTEMPT_COUNT

    def _has_exhausted_attempts(self, sample: int) -> bool:
        attempts = [attempt for attempt in self._attempts[sample] if attempt.worker.name not in self.excluded_names]
        return len(attempts) >= self._count_required_attempts(sample)

    def _is_sample_at_fault(
        self, sample: int, workers: Collection[WorkerInfo], expects_workers: bool, has_first_attempts: bool
    ) -> bool:
        attempts = self._attempts[sample]
        attempted_worker_names = {attempt.worker.name for attempt in attempts}
        healthy_count = sum(map(self._is_healthy, attempted_worker_names))
        if healthy_count >= self._count_required_attempts(sample):
            return True
        if any(worker.name not in attempted_worker_names for worker in workers):
            # A running first attempt may identify a healthy worker.
            if len(attempted_worker_names) < _MAX_ATTEMPTED_WORKERS or has_first_attempts:
                return False
            return not any(
                worker.name not in attempted_worker_names and self._histories[worker.name].has_solved
                for worker in workers
            )
        has_timed_out = time.monotonic() - attempts[0].time_s > _PENDING_WORKER_TIMEOUT_S
        return bool(healthy_count) or not expects_workers or has_timed_out

    def _clear_attempts(self, sample: int) -> None:
        for attempt in self._attempts.pop(sample):
            self._histories[attempt.worker.name].failed_samples.discard(sample)
