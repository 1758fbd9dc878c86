"""Batches one expensive step across concurrent calls of code that is written for a single sample.

A GPU is efficient only if it solves the 2D systems of many samples together. Each sample's sequence of solves depends
on its earlier results: the adaptive sweep chooses the next frequency, and a single-precision solve may be repeated in
double precision. Plain batched calls would require every function from `solve_sample` down to the Krylov solver to be a
generator. Threads suspend the unchanged call stack instead. Solves on the CPU use no threads: outside `map_batched`,
`submit_request` is a direct call.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Batcher:
    """Runs each job in a thread until it finishes or submits a request, and then processes the requests in batches.

    Only one job runs at a time. The batches depend only on the jobs, and not on the scheduling of the threads.
    """

    def __init__(self) -> None:
        self._state_changed, self._thread_state = threading.Condition(), threading.local()
        self._execution_lock = threading.Lock()  # concurrent jobs would only contend for the GIL
        self._running_count = 0
        self._pending_requests: dict[int, tuple[Callable[[list[Any]], Sequence[Any]], Any, Future[Any]]] = {}

    def map_batched[Item, Value](self, job: Callable[[Item], Value], items: Sequence[Item]) -> list[Future[Value]]:
        """Call `job` on each of `items`, batching their requests, and return the completed futures in order."""

        def run_job(job_index: int) -> Value:
            self._thread_state.job_index = job_index
            try:
                with self._execution_lock:
                    return job(items[job_index])
            finally:
                with self._state_changed:
                    self._running_count -= 1
                    self._state_changed.notify()

        self._running_count = len(items)
        with ThreadPoolExecutor(len(items)) as pool:
            futures = [pool.submit(run_job, job_index) for job_index in range(len(items))]
            # Batches run in the calling thread, because CuPy caches FFT plans and cuBLAS handles per thread.
            with self._state_changed:
                while self._running_count:
                    self._state_changed.wait_for(lambda: len(self._pending_requests) == self._running_count)
                    self._process_pending_requests()
        return futures

    def submit_request[Request, Response](
        self, process_batch: Callable[[list[Request]], Sequence[Response]], request: Request
    ) -> Response:
        """Return the response to `request`. Requests with equal `process_batch` functions form one batch."""
        if not hasattr(self._thread_state, "job_index"):
            return process_batch([request])[0]
        future: Future[Response] = Future()
        with self._state_changed:
            self._pending_requests[self._thread_state.job_index] = process_batch, request, future
            self._state_changed.notify()
        self._execution_lock.release()
        try:
            return future.result()
        finally:
            self._execution_lock.acquire()

    def _process_pending_requests(self) -> None:
        pending = [self._pending_requests.pop(job_index) for job_index in sorted(self._pending_requests)]
        for process_batch in dict.fromkeys(function for function, _, _ in pending):
            batch = [(request, future) for function, request, future in pending if function == process_batch]
            # A failed batch is repeated one request at a time. An invalid request then fails alone, and a batch that
            # exceeds the memory may fit individually.
            if len(batch) == 1 or not _try_process_batch(process_batch, batch):
                for request, future in batch:
                    try:
                        future.set_result(process_batch([request])[0])
                    except Exception as error:
                        future.set_exception(error)


def _try_process_batch[Request, Response](
    process_batch: Callable[[list[Request]], Sequence[Response]], batch: list[tuple[Request, Future[Response]]]
) -> bool:
    """Set the result of each future in `batch`. Return False, and set none, if `process_batch` raises."""
    try:
        responses = process_batch([request for request, _ in batch])
    except Exception:
        return False
    for (_, future), response in zip(batch, responses, strict=True):
        future.set_result(response)
    return True
