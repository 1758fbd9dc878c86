"""Failing workers and transient I/O errors delay a run, but its dataset is bit-identical to a fault-free run's."""

import errno
import itertools
import os
import random
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from distributed import get_worker

import emsim
from emsim.core import io_errors
from emsim.datasets.execution import failures, worker
from emsim.datasets.storage import reader
from tests.support import worker_faults
from tests.support.runs import RODS_RECIPE, read_all_arrays, start_threaded_cluster

SAMPLE_COUNT = 24
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ResourceWarning")]


@pytest.fixture(name="scheduler_address", scope="module")
def start_cluster():
    with start_threaded_cluster(2) as address:
        yield address


@pytest.fixture(name="recipe_path", scope="module")
def write_recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "rods.toml"
    np.save(path.with_name("block.npy"), np.ones((2, 2), int))
    block_table = (
        'shape = "pixels"\npath = "block.npy"\nvoxel_mm = 2\ncenter_mm = [24, 24]\nmaterials = { 1 = "muscle" }'
    )
    path.write_text(f"{RODS_RECIPE.replace('count = 12', f'count = {SAMPLE_COUNT}')}\n[[objects]]\n{block_table}")
    return path


@pytest.fixture(scope="module", autouse=True)
def isolate_input_index(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(name="expected_arrays", scope="module")
def generate_expected_arrays(recipe_path, scheduler_address):
    emsim.generate(recipe_path, recipe_path.parent / "clean", scheduler=scheduler_address).close()
    return read_all_arrays(recipe_path.parent / "clean/dataset.h5")


@pytest.fixture(name="short_delays")
def shorten_retry_delays(monkeypatch):
    monkeypatch.setattr(io_errors, "RETRY_DELAYS_S", (0.001,) * 7)
    monkeypatch.setattr(failures, "_SAME_WORKER_DELAY_S", 0.001)


def inject_before_solve(monkeypatch, hook):
    solve_sample = worker.solve_sample

    def solve_after_hook(loaded_recipe, index, *args, **kwargs):
        hook(index, get_worker().name)
        return solve_sample(loaded_recipe, index, *args, **kwargs)

    monkeypatch.setattr(worker, "solve_sample", solve_after_hook)


@pytest.mark.parametrize("is_crash", [False, True])
def test_failing_local_worker_is_logged_and_excluded(
    recipe_path, expected_arrays, tmp_path, monkeypatch, cli, caplog, is_crash
):
    worker_faults.install_worker_fault(monkeypatch, tmp_path, worker_faults.fail_in_first_worker, is_crash)
    (tmp_path / worker_faults.FAULT_LOG).touch()
    assert f"Solved {SAMPLE_COUNT} samples" in cli("generate", recipe_path, "-o", "out", "--workers", 2)
    assert read_all_arrays("out/dataset.h5") == expected_arrays
    assert caplog.text.count("Excluded worker") == 1 and "Excluded worker 0 on 127.0.0.1" in caplog.text


def test_worker_that_cannot_write_shards_is_excluded(
    recipe_path, expected_arrays, scheduler_address, short_delays, monkeypatch, caplog, tmp_path
):
    write_shard, fault_semaphore = worker.ShardStore.write_shard, threading.Semaphore(0)

    def write_or_fail(*args):
        if get_worker().name == 1:
            fault_semaphore.release()
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), "shards")
        write_shard(*args)

    monkeypatch.setattr(worker.ShardStore, "write_shard", write_or_fail)
    remaining_waits = iter(range(3))
    inject_before_solve(
        monkeypatch,
        lambda _, worker_name: worker_name == 0 and [fault_semaphore.acquire(timeout=30) for _ in remaining_waits],
    )
    emsim.generate(recipe_path, tmp_path, scheduler=scheduler_address).close()
    assert read_all_arrays(tmp_path / "dataset.h5") == expected_arrays
    assert "Excluded worker 1 " in caplog.text and "Read-only file system" in caplog.text


def test_samples_that_fail_on_all_workers_exclude_no_worker(
    recipe_path, scheduler_address, short_delays, monkeypatch, cli, caplog
):
    failing_samples, attempts = range(2, 20), []

    def fail_selected_samples(index, worker_name):
        if index in failing_samples:
            attempts.append((index, worker_name))
            raise ZeroDivisionError

    inject_before_solve(monkeypatch, fail_selected_samples)
    assert "18 failed" in cli("generate", recipe_path, "-o", "out", "--scheduler", scheduler_address, status=4)
    assert set(attempts) == set(itertools.product(failing_samples, (0, 1))) and "Excluded" not in caplog.text
    assert len(attempts) == 3 * len(failing_samples)


@pytest.mark.parametrize("error_code", [errno.EIO, errno.ESTALE])
def test_transient_io_errors_do_not_change_dataset(
    recipe_path, expected_arrays, scheduler_address, short_delays, monkeypatch, tmp_path, error_code
):
    """Injects errors into the solves and the file system calls of client and workers, in a run and its extension."""
    rng, fault_counts = random.Random(error_code), Counter()

    def raise_random_error(name):
        # Without the limit, an operation that makes hundreds of calls would fail on every attempt.
        if rng.random() < 0.2 and fault_counts[name] < 2:
            fault_counts[name] += 1
            raise OSError(error_code, os.strerror(error_code))

    def patch_with_faults(owner, name, is_affected):
        original_function = getattr(owner, name)

        def call_with_faults(target, *args, **kwargs):
            if is_affected(target):
                raise_random_error(name)
            return original_function(target, *args, **kwargs)

        monkeypatch.setattr(owner, name, call_with_faults)

    inject_before_solve(monkeypatch, lambda *_: raise_random_error("solve"))
    for name in ("stat", "open", "iterdir", "replace", "mkdir", "unlink"):
        patch_with_faults(Path, name, lambda path: path.is_relative_to(tmp_path) or path.suffix == ".npy")
    patch_with_faults(os, "fsync", lambda _: True)
    patch_with_faults(reader._Stream, "_read", lambda _: True)
    for sample_count in (SAMPLE_COUNT // 2, SAMPLE_COUNT):
        emsim.generate(recipe_path, tmp_path, count=sample_count, scheduler=scheduler_address).close()
        faulted_functions = set(fault_counts)
        fault_counts.clear()
    monkeypatch.undo()
    assert (
        faulted_functions >= {"stat", "open", "_read"} and read_all_arrays(tmp_path / "dataset.h5") == expected_arrays
    )


def test_temporarily_missing_input_is_retried(
    recipe_path, expected_arrays, scheduler_address, monkeypatch, tmp_path, caplog
):
    path, hidden_path = recipe_path.with_name("block.npy"), recipe_path.with_name("hidden")
    timer = threading.Timer(1, hidden_path.rename, [path])

    def hide_input(index, _):
        if index == 5 and timer.ident is None:
            path.rename(hidden_path)
            timer.start()

    inject_before_solve(monkeypatch, hide_input)
    emsim.generate(recipe_path, tmp_path, scheduler=scheduler_address).close()
    timer.join()
    assert read_all_arrays(tmp_path / "dataset.h5") == expected_arrays and "Excluded" not in caplog.text


def test_persistent_io_error_stops_run_and_reports_path(recipe_path, scheduler_address, short_delays, monkeypatch, cli):
    fsync = os.fsync

    def fail_in_workers(descriptor):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_in_workers)
    output = cli("generate", recipe_path, "-o", "out", "--scheduler", scheduler_address, status=1)
    assert "out/shards/0000000" in output and "Input/output error" in output and not list(Path("out").iterdir())
