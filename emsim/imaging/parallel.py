"""Imaging of many rows on several threads. The kernels, the FFTs and BLAS release the GIL."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait

from threadpoolctl import threadpool_limits

from emsim.scene.solution import ProgressCallback, ignore_progress

_POLL_INTERVAL_S = 0.25


def map_rows[Value](
    compute_row: Callable[[int, ProgressCallback], Value],
    row_count: int,
    worker_count: int,
    report_rows: Callable[[float], None] = ignore_progress,
) -> Iterator[Value]:
    """Yield `compute_row(row, report_progress)` for each row, in order. `report_rows` takes the completed row count."""
    fractions: dict[int, float] = {}
    is_cancelled = threading.Event()

    def run_row(row: int) -> Value:
        def report_progress(fraction: float) -> None:
            if is_cancelled.is_set():
                raise CancelledError
            fractions[row] = fraction

        return compute_row(row, report_progress)

    executor, futures = ThreadPoolExecutor(worker_count), deque[Future[Value]]()
    with threadpool_limits(1 if min(worker_count, row_count) > 1 else None):
        try:
            for row in range(row_count):
                next_rows = range(row + len(futures), min(row + 4 * worker_count, row_count))
                futures.extend(executor.submit(run_row, next_row) for next_row in next_rows)
                while wait([futures[0]], _POLL_INTERVAL_S).not_done:
                    report_rows(row + 0.99 * sum(fractions.copy().values()))
                fractions.pop(row, None)
                yield futures.popleft().result()
                report_rows(row + 1)
        finally:
            is_cancelled.set()
            executor.shutdown(cancel_futures=True)
