"""A small recipe, and helpers to run the command line and compare datasets."""

import subprocess
import sys
import time
from contextlib import contextmanager

import h5py
import psutil

RODS_RECIPE = """
solver = "mom"
accuracy = "draft"
frequencies = { values_ghz = [1, 2] }
probes = { count = 4, radius_mm = 60 }
labels = { size_mm = [60, 60], shape = [24, 24] }
measurement = { noise_db = -60, gain_db = 0.2 }
count = 12

[[objects]]
shape = "circle"
material = { stratified = ["fat-median", "gland-median"] }
center_mm = [0, 0]
radius_mm = { uniform = [14, 20] }

[[tumours]]
count = [0, 1]
diameter_mm = 8
"""
EMSIM_COMMAND = [sys.executable, "-m", "emsim"]


def read_all_arrays(path):
    arrays_by_name = {}
    with h5py.File(path) as file:
        file.visititems(
            lambda name, item: arrays_by_name.update({name: item[()]}) if isinstance(item, h5py.Dataset) else None
        )
    return {
        name: value.tolist() if value.dtype == object else value.tobytes() for name, value in arrays_by_name.items()
    }


def start_emsim(*arguments, **options):
    command = [*EMSIM_COMMAND, *map(str, arguments)]
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def wait_for_exit(process, expected_status=0):
    try:
        output = process.communicate(timeout=120)[0]
    finally:
        if process.poll() is None:
            process.kill()
    assert process.returncode == expected_status and "Traceback" not in output, output
    return output


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def have_processes_exited(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_alive, processes))


def list_shards(output_directory):
    return sorted(output_directory.glob("shards/[0-9]*.h5"))


def get_shard_samples(shard_paths):
    return {sample for path in shard_paths for sample in range(*map(int, path.name.split("-")[:2]))}


@contextmanager
def start_threaded_cluster(worker_count):
    """Yield a scheduler's address.

    The workers are named from 0, and are threads of this process, so tests can patch them.
    """
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    options |= {"processes": False, "protocol": "tcp://", "threads_per_worker": 1, "memory_limit": 0}
    with LocalCluster(n_workers=worker_count, **options) as cluster:
        yield cluster.scheduler_address
