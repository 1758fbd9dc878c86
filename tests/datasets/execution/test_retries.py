"""The back-off, and the policy that retries failed samples and excludes workers."""

import errno
import os
import random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from emsim.core import io_errors
from emsim.datasets.execution import failures
from emsim.datasets.execution.cluster import WorkerInfo
from emsim.datasets.execution.failures import Failure, FailureTracker


def test_back_off_doubles_and_is_not_multiplied_by_nesting(monkeypatch):
    delays_s = []
    monkeypatch.setattr(io_errors.time, "sleep", delays_s.append)

    def raise_os_error(error_code):
        raise OSError(error_code, os.strerror(error_code))

    retry = io_errors.retry_transient_errors
    for error_code in (errno.ESTALE, errno.EACCES, errno.ENOENT):
        with pytest.raises(OSError, match=os.strerror(error_code)):
            retry(retry(raise_os_error))(error_code)
    assert delays_s == pytest.approx([0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4])


@given(
    st.integers(0, 2**32), st.integers(1, 4), st.integers(0, 9), st.integers(1, 3), st.sampled_from([0, 0.2, 0.7, 1])
)
@example(0, 2, 24, 1, 0.7)
def test_only_invalid_samples_exhaust_retries_and_only_faulty_workers_are_excluded(
    seed, healthy_worker_count, faulty_worker_count, host_count, failing_sample_fraction
):
    """Simulates the dispatcher's loop. A solve takes 100 times as long as a failure."""
    rng, tracker = random.Random(seed), FailureTracker()
    workers = [
        WorkerInfo(f"{index}", f"{index}", f"{index % host_count}", 1)
        for index in range(healthy_worker_count + faulty_worker_count)
    ]
    faulty_workers = set(workers[healthy_worker_count:])
    failing_samples = {index for index in range(30) if rng.random() < failing_sample_fraction}
    new_samples, running_tasks, solved_samples, exhausted_samples = list(range(30)), {}, set(), set()
    simulated_time = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(failures, "_SAME_WORKER_DELAY_S", -1)
        while True:
            active_workers = [worker for worker in workers if worker.name not in tracker.excluded_names]
            exhausted_samples |= tracker.pop_exhausted_samples(
                active_workers, False, [task[1] for task in running_tasks.values()]
            ).keys()
            idle_workers = [worker for worker in active_workers if worker not in running_tasks]
            assignments = []
            for sample in tracker.queued_samples:
                if selected_worker := tracker.assign_retry(sample, active_workers, idle_workers):
                    idle_workers.remove(selected_worker)
                    assignments.append((selected_worker, sample))
            assignments += [
                (worker, new_samples.pop())
                for worker in idle_workers
                if new_samples and tracker.accepts_new_samples(worker)
            ]
            for selected_worker, sample in assignments:
                is_failure = selected_worker in faulty_workers or sample in failing_samples
                running_tasks[selected_worker] = (
                    simulated_time + rng.uniform(1, 2) * (1 if is_failure else 100),
                    sample,
                    is_failure,
                )
            if not running_tasks:
                break
            finished_worker = min(running_tasks, key=running_tasks.get)
            simulated_time, sample, is_failure = running_tasks.pop(finished_worker)
            if is_failure:
                tracker.record_failure(sample, finished_worker, Failure("error"))
            else:
                solved_samples.add(sample)
                tracker.record_success([sample], finished_worker)
    assert exhausted_samples == failing_samples and solved_samples == set(range(30)) - failing_samples
    assert tracker.excluded_names <= {worker.name for worker in faulty_workers}
