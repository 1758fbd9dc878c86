"""Finished samples survive killed processes, concurrent runs, corruption and a full disk."""

import json
import random
import resource
import shlex
import shutil
import signal
import subprocess
import time
from functools import partial

import h5py
import numpy as np
import pytest

import emsim
from emsim.datasets.execution.sizing import ResourceRequirements
from emsim.datasets.storage.shard_store import ShardStore
from emsim.datasets.storage.versions import NUMERICS_VERSIONS
from tests.support import worker_faults
from tests.support.runs import (
    EMSIM_COMMAND,
    RODS_RECIPE,
    get_shard_samples,
    have_processes_exited,
    list_shards,
    read_all_arrays,
    start_emsim,
    wait_for_exit,
    wait_until,
)
from tests.support.scenes import create_current_element, create_liquid_scene

pytestmark = pytest.mark.slow

SAMPLE_COUNT = 300


@pytest.fixture(name="recipe_path", scope="module")
def write_recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "rods.toml"
    path.write_text(RODS_RECIPE.replace("count = 12", f"count = {SAMPLE_COUNT}"))
    return path


@pytest.fixture(name="reference_directory", scope="module")
def generate_reference_dataset(recipe_path):
    emsim.generate(recipe_path, recipe_path.parent / "out", workers=1).close()
    return recipe_path.parent / "out"


@pytest.fixture(name="partial_directory", scope="module")
def generate_first_shard(recipe_path):
    assert "ends last" in wait_for_exit(
        start_emsim("generate", recipe_path, "-o", recipe_path.parent / "half", "--shard", "0/2")
    )
    return recipe_path.parent / "half"


def assert_matches_reference(output_directory, reference_directory):
    assert read_all_arrays(output_directory / "dataset.h5") == read_all_arrays(reference_directory / "dataset.h5")
    assert [item.name for item in output_directory.iterdir()] == ["dataset.h5"]


def test_finished_samples_persist_after_client_and_workers_are_killed(recipe_path, reference_directory, tmp_path):
    rng, command = random.Random(0), ("generate", recipe_path, "-o", tmp_path, "--workers", 2)
    finished_samples = set()
    for _ in range(2):
        with start_emsim(*command) as client:
            wait_until(lambda: get_shard_samples(list_shards(tmp_path)) > finished_samples)  # noqa: B023
            time.sleep(rng.uniform(0, 0.1))
            workers = client.children(recursive=True)
            client.kill()
        wait_until(lambda: have_processes_exited(workers), 10)  # noqa: B023
        assert get_shard_samples(list_shards(tmp_path)) > finished_samples and len(workers) == 2
        finished_samples = get_shard_samples(list_shards(tmp_path))
    with pytest.raises(emsim.EmsimError, match="same generate command"):
        emsim.open_dataset(tmp_path)

    client = start_emsim(*command)
    wait_until(lambda: get_shard_samples(list_shards(tmp_path)) > finished_samples)
    for worker in client.children():
        time.sleep(rng.uniform(0, 0.03))
        worker.kill()
    assert f"Solved {SAMPLE_COUNT - len(finished_samples)} samples" in wait_for_exit(client)
    assert_matches_reference(tmp_path, reference_directory)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_stops_workers_and_sockets_listen_on_loopback(recipe_path, tmp_path, signal_number):
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores SIGINT
    client = start_emsim(
        "generate", recipe_path, "-o", tmp_path, "--count", 10**4, "--workers", 2, preexec_fn=restore_sigint
    )
    wait_until(lambda: list_shards(tmp_path))
    workers = client.children(recursive=True)
    sockets = [
        connection
        for process in (client, *workers)
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    ]
    client.send_signal(signal_number)
    client.wait(15)
    assert "Aborted" in wait_for_exit(client, expected_status=1) and have_processes_exited(workers)
    assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}


def test_3d_sample_resumes_from_port_checkpoint(tmp_path, monkeypatch, cli):
    worker_faults.install_worker_fault(monkeypatch, tmp_path, worker_faults.crash_on_second_excitation)
    scene = create_liquid_scene(ports=[create_current_element((7 * n, n, 0), "z") for n in range(4)], accuracy="draft")
    with emsim.generate(scene, "out") as dataset:
        assert np.array_equal(dataset.s[0, 0], emsim.simulate(scene).s)
    assert (tmp_path / worker_faults.EXCITATION_LOG).read_text() == "xxxx" and len(list(tmp_path.glob("out/*"))) == 1


def test_concurrent_sharded_and_full_runs_match_reference(recipe_path, reference_directory, tmp_path):
    option_lists = (["--shard", "1/2"], ["--shard", "2/2"], [], ["--count", SAMPLE_COUNT // 2])
    processes = [
        start_emsim("generate", recipe_path, "-o", tmp_path, "--workers", 1, *options) for options in option_lists
    ]
    for process in processes:
        wait_for_exit(process)
    assert_matches_reference(tmp_path, reference_directory)


def test_second_recipe_in_same_directory_is_rejected(recipe_path, tmp_path):
    processes = [
        start_emsim("generate", recipe_path, "-o", tmp_path, "--count", 8, "--workers", 1, "--seed", seed)
        for seed in (0, 1)
    ]
    outputs = [process.communicate(timeout=120)[0] for process in processes]
    statuses = [process.returncode for process in processes]
    assert sorted(statuses) == [0, 1] and "seed was" in outputs[statuses.index(1)]
    assert emsim.verify(tmp_path, samples=8)["bit_identical"]


def test_slow_merge_does_not_replace_larger_dataset(reference_directory, partial_directory, tmp_path, monkeypatch):
    shutil.copytree(partial_directory, tmp_path, dirs_exist_ok=True)
    attributes = json.loads((tmp_path / "shards/made-by.json").read_text())
    slow_store, fast_store = ShardStore(tmp_path, attributes), ShardStore(tmp_path, attributes)

    def finish_concurrent_merge(shard_store, failures):  # runs just after the slow run's last check of dataset.h5
        monkeypatch.undo()
        shutil.copy(reference_directory / "dataset.h5", tmp_path)
        assert fast_store.finish_dataset(np.arange(SAMPLE_COUNT), np.zeros(SAMPLE_COUNT, int), None)
        return False

    monkeypatch.setattr(ShardStore, "_contains_any_sample", finish_concurrent_merge)
    assert slow_store.finish_dataset(np.arange(5), np.zeros(5, int), None)
    assert_matches_reference(tmp_path, reference_directory)


def test_corrupt_shards_are_regenerated(recipe_path, reference_directory, partial_directory, tmp_path, cli):
    shutil.copytree(partial_directory, tmp_path, dirs_exist_ok=True)
    truncated_path, corrupted_path = list_shards(tmp_path)[:2]
    truncated_path.write_bytes(truncated_path.read_bytes()[:999])
    with h5py.File(corrupted_path) as file:
        offset = file["s"].id.get_offset()
    content = bytearray(corrupted_path.read_bytes())
    content[offset] ^= 1
    corrupted_path.write_bytes(content)
    lost_count = len(get_shard_samples([truncated_path, corrupted_path]))
    assert "seed was 0 and is now 1" in cli("generate", recipe_path, "-o", tmp_path, "--seed", 1, status=1)
    assert f"Solved {SAMPLE_COUNT // 2 + lost_count} samples" in cli("generate", recipe_path, "-o", tmp_path)
    assert_matches_reference(tmp_path, reference_directory)


def test_corrupt_dataset_rows_are_detected_and_regenerated(recipe_path, reference_directory, tmp_path, cli):
    path = shutil.copy(reference_directory / "dataset.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        file["s"][7, 0, 0, 0, 0] *= 1.0001
        file["labels/tissue"].id.write_direct_chunk((9, 0, 0), b"not compressed")
    assert "2 samples do not match their hashes: 7, 9" in cli("verify", tmp_path, status=1)
    assert "Solved 2 samples" in cli("generate", recipe_path, "-o", tmp_path)
    assert_matches_reference(tmp_path, reference_directory)
    with h5py.File(path, "r+") as file:
        file["split"][0] = "test"
    for command in (("verify", tmp_path), ("generate", recipe_path, "-o", tmp_path)):
        assert "does not match its hash" in cli(*command, status=1)


def test_different_numerics_version_is_rejected(recipe_path, reference_directory, monkeypatch, cli):
    monkeypatch.setitem(NUMERICS_VERSIONS, "mom", NUMERICS_VERSIONS["mom"] + 1)
    assert "the solver version was" in cli("generate", recipe_path, "-o", reference_directory, status=1)


def test_file_size_limit_aborts_merge_and_preserves_shards(
    recipe_path, reference_directory, partial_directory, tmp_path, cli
):
    shutil.copytree(partial_directory, tmp_path, dirs_exist_ok=True)
    limit_bytes = (reference_directory / "dataset.h5").stat().st_size * 9 // 10
    command = ("generate", recipe_path, "-o", tmp_path)
    client = start_emsim(
        *command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, limit_bytes))
    )
    assert "disk is full" in wait_for_exit(client, expected_status=1) and not (tmp_path / "dataset.h5").exists()
    assert "Solved" not in cli(*command)
    assert_matches_reference(tmp_path, reference_directory)


def test_full_disk_stops_run_and_preserves_shards(recipe_path, reference_directory, tmp_path, cli):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("a small disk needs a mount namespace")
    (tmp_path / "small").mkdir()
    command = shlex.join([*EMSIM_COMMAND, "generate", str(recipe_path), "-o", "small/out"])
    script = f"mount -t tmpfs -o size=300k none small && {command}; cp -r small/out out"
    process = subprocess.run(["unshare", "-rm", "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "disk is full (No space left" in process.stderr and "Traceback" not in process.stderr
    stored_count = len(get_shard_samples(list_shards(tmp_path / "out")))
    assert stored_count and f"Solved {SAMPLE_COUNT - stored_count} samples" in cli("generate", recipe_path, "-o", "out")
    assert_matches_reference(tmp_path / "out", reference_directory)


def test_failed_samples_are_recorded_and_have_no_row(recipe_path, cli):
    command = ("generate", recipe_path, "-o", "out", "--count", 8, "--set=tumours[0].count=1")
    command += ("--set=tumours[0].diameter_mm=[50,8,8,8]",)
    assert "sample 4: tumours[0]: does not fit" in cli(*command, status=4)
    with pytest.raises(emsim.EmsimError, match="is incomplete, as 2 failed"):
        emsim.open_dataset("out")
    with emsim.open_dataset("out", incomplete=True) as dataset:
        assert dataset.sample.tolist() == [1, 2, 3, 5, 6, 7] and list(dataset.failures) == [0, 4]
        assert not dataset.attributes["complete"] and np.abs(dataset.s[:]).min() > 0
    assert "2 failed" in cli("verify", "out", status=4)
    assert "failed (tumours[0]" in cli("show", "out", "--sample", 4, status=1)
    assert json.loads(cli("info", "out", "--json"))["failed"] == 2
    assert "Solved 3 samples" in cli(*command, "--count", 12, status=4)


def test_invalid_recipe_leaves_output_directory_empty(recipe_path, cli, tmp_path):
    invalid_options = ("--set=objects[0].material=unobtainium", "--workers=1")
    assert "unknown material" in cli("generate", recipe_path, "-o", "out", *invalid_options, status=1)
    assert not list(tmp_path.glob("out/*"))


def test_sample_that_crashes_worker_is_isolated_and_retried(
    recipe_path, reference_directory, tmp_path, monkeypatch, cli
):
    fault_module = worker_faults.install_worker_fault(monkeypatch, tmp_path, worker_faults.crash_on_first_sample)
    assert "sample 0: its worker died 3 times" in cli("generate", recipe_path, "-o", "out", "--count", 4, status=4)
    fault_module.unlink()
    with emsim.open_dataset("out", incomplete=True) as incomplete_dataset:
        subset = incomplete_dataset[1:]
        assert f"Solved {SAMPLE_COUNT - 3} samples" in cli("generate", recipe_path, "-o", "out")
        assert subset.sample.tolist() == [2, 3] and np.array_equal(subset.s, incomplete_dataset.s[1:])
    assert_matches_reference(tmp_path / "out", reference_directory)


@pytest.mark.parametrize(
    ("memory_gb", "thread_count", "sample_count", "expected_worker_count"),
    [
        (0.6, 1, 10**6, 64),
        (0.6, 1, 3, 3),
        (2, 4, 100, 16),
        (1, 4, 1000, 64),
        (2, 4, 1000, 32),
        (20, 4, 1000, 4),
        (60, 4, 1000, 1),
        (2, 4, 2, 2),
    ],
)
def test_worker_count_maximises_core_use_within_memory_limit(
    memory_gb, thread_count, sample_count, expected_worker_count
):
    assert (
        ResourceRequirements(memory_gb * 1e9, thread_count).choose_worker_count(64, 128e9, sample_count)
        == expected_worker_count
    )
