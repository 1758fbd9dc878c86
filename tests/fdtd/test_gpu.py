"""The GPU back end, without a GPU: in Numba's simulator, compiled to PTX, and with a fake CuPy and driver."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import emsim
from emsim.core import devices
from emsim.core.batching import Batcher
from emsim.datasets.execution.queues import Queue
from emsim.datasets.execution.samples import solve_sample
from emsim.datasets.execution.sizing import ResourceRequirements, configure_local_pool
from emsim.fdtd.kernels.cuda_tiling import compute_tiling
from emsim.simulation.simulator import Simulator
from tests.support.paths import REPOSITORY_ROOT
from tests.support.scenes import SMALL_BALL_SETTINGS, compute_relative_error

if sys.platform == "darwin":
    pytest.skip("NVIDIA's packages have no builds for macOS", allow_module_level=True)

from tests.support.fake_gpu import cupy, sitecustomize

pytestmark = pytest.mark.slow

# The tests run on the latest NumPy, which has removed the one alias that numba-cuda still imports.
ROW_STACK_LAUNCHER = (
    "import runpy, sys, numpy; numpy.row_stack = numpy.vstack; del sys.argv[0];"
    "runpy.run_module(sys.argv[0], run_name='__main__')"
)


@pytest.fixture
def install_fake_gpus(monkeypatch):
    monkeypatch.syspath_prepend(Path(cupy.__file__).parent)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    sitecustomize.install_fakes(monkeypatch.setattr, monkeypatch.setitem)
    devices.list_gpus.cache_clear()
    yield
    devices.list_gpus.cache_clear()


def run_cuda_module(*arguments, **environment):
    """Run a test module in a subprocess in which numba-cuda can be imported, and return the JSON that it prints."""
    command = [sys.executable, "-c", ROW_STACK_LAUNCHER, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, cwd=REPOSITORY_ROOT)
    assert not process.returncode, process.stderr
    return json.loads(process.stdout)


def test_cuda_kernels_match_cpu_kernels_in_simulator():
    """Thread blocks are small, so that there are tile boundaries along every axis and inside a chunk."""
    differences = run_cuda_module("tests.support.cuda_simulation", "22", "3", "5", NUMBA_ENABLE_CUDASIM="1")
    assert len(differences) == 8 and differences.pop("cleared") == 0 and max(differences.values()) < 1e-6


def test_cuda_kernels_compile_to_ptx():
    listings = run_cuda_module("tests.support.cuda_compilation")
    assert len(listings) == 3
    for ptx in listings:
        assert ".entry" in ptx and "st.global." in ptx
        # float64 is slow on most GPUs. Only the RLC branch update, after the tiles' last barrier, may use it.
        assert not re.search(r"(add|sub|mul|fma)[.rn]*\.f64", ptx.rpartition("bar.sync")[0] or ptx)


@pytest.mark.parametrize("shape", [(13, 9, 4), (128, 128, 32), (384, 50, 96), (5, 900, 164), (1, 1, 36)])
def test_tiling_covers_each_cell_once(shape):
    table, width, halo_width = compute_tiling(shape, thread_count=256, max_block_count=264)
    coverage_counts = np.zeros(shape, int)
    for start, stop, j, quad in table:
        coverage_counts[start:stop, j + 1 : j + 256 // width, quad + halo_width : quad + width] += 1
    assert (coverage_counts == 1).all()


@pytest.mark.parametrize("command", ["simulate", "sar", "generate"])
def test_cuda_device_without_gpu_fails_before_writing_files(cli, command, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "--device cpu" in cli(command, "dipole-on-block", "--device", "cuda", status=1)
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert "emsim[gpu]" in cli(command, "dipole-on-block", "--device", "cuda", status=1)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("command", ["simulate", "generate"])
def test_scene_exceeding_gpu_memory_is_rejected(cli, install_fake_gpus, command):
    message = cli(command, "dipole-on-block", "--device", "cuda", "--set", "mesh.cell_mm=0.22", status=1)
    assert "of the Fake GPU, which has 3.0 GB" in message


def test_batched_gpu_slices_match_individual_cpu_solves(install_fake_gpus):
    recipe, simulator = emsim.load_recipe("tumour-maps"), Simulator(device="cuda")
    scenes = [recipe.draw(index)[0] for index in range(8)]
    scenes[3] = scenes[3].replace(frequencies={"values_ghz": [0.5, 1.6]})  # different ranks, and a second batch
    cupy.fft_batch_sizes.clear()
    iteration_difference = 0
    for scene, future in zip(scenes, simulator.batcher.map_batched(simulator.simulate, scenes), strict=True):
        cpu_result = emsim.simulate(scene, device="cpu")
        assert compute_relative_error(future.result().s, cpu_result.s) < 1e-6 and future.result().quality["converged"]
        iteration_difference += abs(future.result().quality["iterations"] - cpu_result.quality["iterations"])
        assert future.result().quality["on_gpu"] and not cpu_result.quality["on_gpu"]
    assert max(cupy.fft_batch_sizes) == 8 and iteration_difference <= 1  # rounding changes a few % of termination tests


def test_shared_backgrounds_and_audits_use_only_gpu_stepper(install_fake_gpus, monkeypatch):
    recipe = emsim.load_recipe("ball-3d", SMALL_BALL_SETTINGS)
    cpu_row = solve_sample(recipe, 1, Simulator(device="cpu")).row
    monkeypatch.setattr("emsim.fdtd.kernels.stepper_factory.CpuStepper", None)
    gpu_row = solve_sample(recipe, 1, Simulator(device="cuda")).row
    assert np.isfinite(gpu_row["quality/local_reach_m"]) and np.array_equal(gpu_row["s"], cpu_row["s"])


def test_failed_request_does_not_affect_its_batch():
    batcher = Batcher()

    def compute_reciprocals(values):
        return [1 / value for value in values]

    futures = batcher.map_batched(
        lambda value: value if value > 4 else batcher.submit_request(compute_reciprocals, value), [2, 0, 5, 4]
    )
    assert isinstance(futures.pop(1).exception(), ZeroDivisionError)
    assert [future.result() for future in futures] == [0.5, 5, 0.25]


def test_concurrent_excitations_match_sequential_ones(install_fake_gpus):
    scene = emsim.load_scene("ball-3d", SMALL_BALL_SETTINGS | {"array.count": 3}, sample=0)
    assert np.array_equal(emsim.simulate(scene, device="cuda").s, emsim.simulate(scene, device="cpu").s)


@pytest.mark.parametrize(("name", "settings"), [("patch", {}), ("dipole", {"fields.frequencies_ghz": [2.4]})])
def test_termination_forecasts_and_monitors_accept_device_arrays(name, settings, install_fake_gpus):
    scene = emsim.load_scene(name, settings | {"accuracy": "draft"})
    assert np.array_equal(emsim.simulate(scene, device="cuda").s, emsim.simulate(scene, device="cpu").s)


def test_each_gpu_has_one_worker_and_samples_record_their_device(install_fake_gpus, tmp_path, monkeypatch):
    (log_directory := tmp_path / "log").mkdir()
    monkeypatch.setenv("FAKE_GPU_LOG", str(log_directory))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    emsim.generate("ball-3d", tmp_path, settings=SMALL_BALL_SETTINGS, count=4, device="cuda").close()
    assert sorted(file.name.split("-")[1] for file in log_directory.iterdir()) == ["3", "5"]
    with emsim.generate("ball-3d", tmp_path, settings=SMALL_BALL_SETTINGS, count=5, device="cpu") as dataset:
        assert dataset.quality["on_gpu"][:].tolist() == [True] * 4 + [False]


def test_batched_gpu_dataset_verifies_on_cpu(install_fake_gpus, tmp_path):
    with emsim.generate("tumour-maps", tmp_path, count=16, device="cuda") as dataset:
        assert dataset.quality["on_gpu"][:].all()
    assert emsim.verify(tmp_path, device="cpu")["largest_difference"] < 2e-6


def test_dry_run_for_remote_gpus_needs_no_local_gpu(cli, tmp_path):
    options = "generate", "tumour-maps", "--device", "cuda", "--dry-run"
    assert "gpu_memory_gb" in cli(*options, "--scheduler", "tcp://127.0.0.1:8786")
    (tmp_path / "pbs.toml").write_text('kind = "pbs"')
    assert "ask for no GPU" in cli(*options, "--cluster", "pbs.toml", status=1)


def test_dry_run_times_slice_batch_on_local_gpu(cli, install_fake_gpus):
    cupy.fft_batch_sizes.clear()
    output = cli("generate", "tumour-maps", "--count", 4, "--device", "cuda", "--dry-run")
    assert re.search(r"seconds +\d", output) and max(cupy.fft_batch_sizes) == 4


def test_worker_and_job_counts_respect_gpu_memory(install_fake_gpus):
    small_requirements = ResourceRequirements(4e8, 4, gpu_memory_bytes=2e8)
    large_requirements = ResourceRequirements(2e9, 4, gpu_memory_bytes=1.5e9)
    assert [
        (pool_config.worker_count, pool_config.tasks_per_worker)
        for pool_config in (
            configure_local_pool(requirements, 99, None) for requirements in (small_requirements, large_requirements)
        )
    ] == [
        (2, 4),
        (2, 1),
    ]
    with pytest.raises(emsim.EmsimError, match="memory allows 2"):
        configure_local_pool(large_requirements, 99, 3)
    queue = Queue(kind="slurm", cores=16).add_gpu_request(large_requirements)
    assert queue.directives == ("--gpus=1",) and queue.compute_job_size(large_requirements, 99)[1] == 1
    with pytest.raises(emsim.EmsimError, match="ask for no GPU"):
        Queue(kind="pbs").add_gpu_request(large_requirements)
