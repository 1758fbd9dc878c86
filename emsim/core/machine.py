"""The CPU core count and the memory limit of this process."""

import os
from pathlib import Path

import psutil

from emsim.core.errors import ResourceError

_MAX_UNCHECKED_BYTES = 2**28  # smaller requests skip the query of the memory limit


def get_core_count() -> int:
    """Return the number of cores in this process's affinity mask, which on a cluster node may be a subset."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_memory_limit_bytes() -> int:
    """Return the minimum of physical memory, the cgroup limits (set by containers and Slurm) and `ulimit -v`."""
    limits_bytes = [psutil.virtual_memory().total]
    if (
        hasattr(psutil, "RLIMIT_AS")
        and (address_limit := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY
    ):
        memory_info = psutil.Process().memory_info()
        limits_bytes.append(
            address_limit - (memory_info.vms - memory_info.rss)
        )  # libraries and thread stacks reserve address space
    cgroup_list_path = Path("/proc/self/cgroup")
    for line in cgroup_list_path.read_text().splitlines() if cgroup_list_path.exists() else []:
        cgroup_path = Path(line.split(":", 2)[2])
        for directory in (cgroup_path, *cgroup_path.parents):
            for relative_path in (f"{directory}/memory.max", f"/memory{directory}/memory.limit_in_bytes"):
                limit_path = Path("/sys/fs/cgroup" + relative_path)
                if limit_path.exists() and (limit_text := limit_path.read_text().strip()).isdigit():
                    limits_bytes.append(int(limit_text))
    return int(min(limits_bytes))


def require_memory(required_bytes: float, location: str, job_description: str, remedy: str) -> None:
    """Raise ResourceError if `required_bytes` exceeds 90 % of the memory limit."""
    if required_bytes > _MAX_UNCHECKED_BYTES and required_bytes > 0.9 * (limit_bytes := get_memory_limit_bytes()):
        cause = (
            f"{job_description} would need {required_bytes / 1e9:,.1f} GB of memory, "
            f"and this process may use {limit_bytes / 1e9:.1f} GB"
        )
        raise ResourceError(location, cause, remedy)
