"""Arrays that all workers and later runs share, stored in the user's cache directory under a hash of their inputs."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from emsim.acceleration.cache import create_missing_files
from emsim.core.constants import Array
from emsim.fdtd.solver.checkpoints import load_or_compute_arrays

_logger = logging.getLogger(__name__)

MAX_PERSISTENT_BYTES = 2**32

Arrays = dict[str, Array]


def get_cache_directory() -> Path:
    """Return the directory of the cached solutions, which the variable EMSIM_CACHE_DIRECTORY overrides."""
    if directory := os.environ.get("EMSIM_CACHE_DIRECTORY"):
        return Path(directory)
    import pooch  # slow to import

    return Path(pooch.os_cache("emsim")) / "solutions"


def run_cached_jobs(jobs: Mapping[str, Callable[[], Arrays]], on_wait: Callable[[], None]) -> list[Arrays]:
    """Return the result of each job, from the cache if possible. Concurrent workers divide the missing jobs.

    The key of a job must be a digest of all its inputs, so that its result does not depend on the cache's contents.
    """
    directory, results = get_cache_directory(), dict[str, Arrays]()

    def compute_result(key: str) -> Arrays:
        if key not in results:
            results[key] = jobs[key]()
        return results[key]

    def load_result(key: str) -> None:
        path = directory / f"{key}.solution.npz"
        results[key] = load_or_compute_arrays(path, partial(compute_result, key))
        with suppress(OSError):  # the eviction order is that of the last use
            os.utime(path)

    try:
        create_missing_files({directory / f"{key}.solution.npz": partial(load_result, key) for key in jobs}, on_wait)
        has_written = bool(results)
        for key in jobs.keys() - results.keys():
            load_result(key)
        if has_written:
            _evict_solutions(directory)
    except OSError as error:
        _logger.warning("Solutions are not cached in %s: %s", directory, error.strerror)
    return [compute_result(key) for key in jobs]


def _evict_solutions(directory: Path) -> None:
    """Delete the least recently used solutions beyond `MAX_PERSISTENT_BYTES`."""
    with suppress(FileNotFoundError):  # another worker is evicting concurrently
        statuses, total_bytes = {path: path.stat() for path in directory.glob("[!.]*.solution.npz")}, 0
        for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime):
            total_bytes += statuses[path].st_size
            if total_bytes > MAX_PERSISTENT_BYTES:
                path.unlink()
