"""The disk cache of background solutions, which all workers share.

A lease file with a heartbeat marks a file that a worker is computing. Locks are not used, because they are unreliable
on network file systems. A lease only avoids duplicate work: every file is deterministic and is written atomically.
"""

import os
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path

from psutil import pid_exists

MAX_CACHE_BYTES = 2**36
_HEARTBEAT_INTERVAL_S, _LEASE_TIMEOUT_S = 1.0, 8.0
_POLL_COUNT = 10  # per heartbeat interval
_MAX_EXTRA_THREADS = 7  # more threads give a run little speed-up
_activity = ContextVar("activity", default="")


def get_background_activity() -> str:
    """Return this thread's shared-background status for a progress message, or an empty string."""
    return _activity.get()


@contextmanager
def _set_activity(activity: str) -> Iterator[None]:
    token = _activity.set(activity)
    try:
        yield
    finally:
        _activity.reset(token)


def create_missing_files(
    jobs: Mapping[Path, Callable[[], object]], on_wait: Callable[[], None] | None, threads: int = 0
) -> None:
    """Run the job of each missing file that no other worker has leased.

    With `on_wait`, block until the leased files exist, and offer `threads` to the other workers on this host meanwhile.
    """
    last_heartbeats: dict[Path, tuple[int, float]] = {}
    while missing_paths := [path for path in jobs if not path.exists()]:
        for path in missing_paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            lease_path = path.with_suffix(".claim")
            # Host clocks are not synchronised, so a lease is valid while st_mtime_ns changes within the timeout.
            with suppress(FileNotFoundError):
                heartbeat_ns = lease_path.stat().st_mtime_ns
                if last_heartbeats.setdefault(lease_path, (heartbeat_ns, time.monotonic()))[0] != heartbeat_ns:
                    last_heartbeats[lease_path] = heartbeat_ns, time.monotonic()
                if time.monotonic() - last_heartbeats[lease_path][1] > _LEASE_TIMEOUT_S:
                    lease_path.unlink()
            try:
                lease_path.touch(exist_ok=False)
            except FileExistsError:
                continue
            with _hold_lease(lease_path), _set_activity("solving a shared background"):
                if not path.exists():
                    jobs[path]()
            break
        else:
            if on_wait is None:
                return
            with _set_activity("waiting for a shared background"):
                on_wait()
            idle_marker_path = missing_paths[0].with_name(f"{socket.gethostname()}_{os.getpid()}_{threads}.idle")
            idle_marker_path.touch()
            try:
                for _ in range(_POLL_COUNT):
                    time.sleep(
                        0 if all(path.exists() for path in missing_paths) else _HEARTBEAT_INTERVAL_S / _POLL_COUNT
                    )
            finally:
                idle_marker_path.unlink(missing_ok=True)


def create_idle_thread_counter(directory: Path) -> Callable[[], int]:
    """Return a function that gives one run's share of the threads that idle workers on this host offer."""

    @lru_cache(maxsize=1)
    def count_idle_threads(interval_index: float) -> int:
        idle_workers = [file.stem.rsplit("_", 2) for file in directory.glob("*.idle")]
        idle_thread_count = sum(
            int(count) for host, pid, count in idle_workers if host == socket.gethostname() and pid_exists(int(pid))
        )
        return min(idle_thread_count // max(len(list(directory.glob("*-*.claim"))), 1), _MAX_EXTRA_THREADS)

    return lambda: count_idle_threads(time.monotonic() // _HEARTBEAT_INTERVAL_S)


@contextmanager
def _hold_lease(lease_path: Path) -> Iterator[None]:
    stop_event = threading.Event()

    def renew_lease() -> None:
        while not stop_event.wait(_HEARTBEAT_INTERVAL_S):
            with suppress(OSError):
                os.utime(lease_path)

    threading.Thread(target=renew_lease, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()
        lease_path.unlink(missing_ok=True)


def evict_recordings(cache_directory: Path, active_directory: Path, required_bytes: float) -> None:
    """Delete the field recordings of the least recently used backgrounds until `required_bytes` fit in the cache."""
    active_directory.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # another worker is evicting concurrently
        directories = sorted(
            (directory for directory in cache_directory.iterdir() if directory != active_directory),
            key=lambda directory: directory.stat().st_mtime,
        )
        sizes_bytes = [sum(file.stat().st_size for file in directory.glob("[!.]*.tape")) for directory in directories]
        limit_bytes = min(MAX_CACHE_BYTES, (shutil.disk_usage(cache_directory).free + sum(sizes_bytes)) / 2)
        while directories and sum(sizes_bytes) + required_bytes > limit_bytes:
            sizes_bytes.pop(0)
            for recording_path in directories.pop(0).glob("*.tape"):
                recording_path.unlink(missing_ok=True)
