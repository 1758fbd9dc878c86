"""A dataset's estimate of its mesh error: which samples are checked, and how the estimate is stored and resumed."""

import re
import shutil
import tomllib

import h5py
import pytest

import emsim
from emsim.datasets.execution import mesh_checks
from emsim.datasets.execution.mesh_check_plan import plan_mesh_checks
from emsim.datasets.recipes.loading import load_recipe
from emsim.datasets.storage.checksums import compute_file_digest
from emsim.simulation.mesh_check import check_mesh
from tests.support.runs import RODS_RECIPE, read_all_arrays, start_threaded_cluster

TABLES = tomllib.loads(RODS_RECIPE) | {"frequencies": {"values_ghz": [1]}, "calibration": ["twin"], "count": 60}


@pytest.fixture(name="generate")
def create_generate_command(cli, tmp_path):
    """Yield a function that runs `emsim generate` on a recipe that can just afford one check."""
    (tmp_path / "rods.toml").write_text(
        RODS_RECIPE.replace("[1, 2]", "[1]").replace("count = 12", 'count = 60\ncalibration = ["twin"]')
    )
    with start_threaded_cluster(1) as address:
        yield lambda *arguments: cli("generate", "rods.toml", "--scheduler", address, *arguments)


def read_mesh_error(path):
    with emsim.open_dataset(path) as dataset:
        return dataset.mesh_error


@pytest.mark.parametrize(("name", "count"), [("tumour-maps", 50), ("ball-3d", 40)])
def test_plan_names_min_count_that_affords_check(name, count):
    recipe = load_recipe(name, {"accuracy": "draft"}, count=count)
    min_count = int(re.fullmatch(r".*too small.* count of ([\d,]+)", plan_mesh_checks(recipe).cause)[1])
    assert not plan_mesh_checks(recipe.replace(count=min_count - 1)).samples
    (sample,) = plan_mesh_checks(recipe.replace(count=min_count)).samples
    assert any(tumour.present for tumour in recipe.draw(sample)[0].tumours)


def test_full_solves_afford_check_at_ten_times_its_cost():
    """A check takes 2·(1 + 1.5⁴) excitations. The dataset takes 4 for its background and for every second sample."""
    recipe = load_recipe("ball-3d", {"shortcuts": False}, count=59)
    assert len(plan_mesh_checks(recipe).samples) == 1 and not plan_mesh_checks(recipe.replace(count=58)).samples
    assert len(plan_mesh_checks(recipe.replace(count=10**6)).samples) == 3
    assert "fixes the lines" in plan_mesh_checks(recipe.replace(mesh={"steps": 1000})).cause


@pytest.mark.slow
def test_sharded_and_extended_runs_store_same_estimate(generate, cli, tmp_path):
    assert "not estimated, because the dataset is too small" in generate("-o", "extended", "--count", 5)
    assert re.search(r"mesh_checks +1\n.*mesh_check_seconds", generate("--dry-run"), re.DOTALL)
    with h5py.File("extended/dataset.h5", "r+") as file:  # as an earlier release wrote it
        del file.attrs["mesh_error"]
        file.attrs["digest"] = compute_file_digest(file)
    assert read_mesh_error("extended") == {} and "mesh_error" not in cli("info", "extended")
    assert "% of the tumour's signal (from 1 sample on" in generate("-o", "extended")

    generate("-o", "sharded", "--shard", "0/2")
    (check_path,) = tmp_path.glob("sharded/shards/mesh-check-*")
    check_path.write_bytes(check_path.read_bytes()[:-9])
    assert "ends last" in generate("-o", "sharded", "--shard", "1/2")
    assert "Solved" not in generate("-o", "sharded", "--shard", "0/2")
    assert [path.name for path in tmp_path.glob("sharded/*")] == ["dataset.h5"]
    assert read_all_arrays("sharded/dataset.h5") == read_all_arrays("extended/dataset.h5")
    errors = check_mesh(emsim.Recipe(**TABLES).draw(1)[0], 1, "cpu")
    assert read_mesh_error("sharded") == read_mesh_error("extended") == errors | {"checks": [{"sample": 1} | errors]}
    assert "% of S" in cli("info", "sharded") and "bit_identical" in cli("verify", "sharded", "--samples", 1)


@pytest.mark.slow
def test_failed_check_keeps_dataset_and_is_tried_again(generate, monkeypatch):
    def exhaust_memory(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(mesh_checks, "check_sample_mesh", exhaust_memory)
        assert "not estimated, because sample 1 failed: MemoryError" in generate("-o", "out")
    shutil.copy("out/dataset.h5", "unchecked.h5")
    assert "% of S" in generate("-o", "out")
    assert read_all_arrays("out/dataset.h5") == read_all_arrays("unchecked.h5")
    monkeypatch.setattr(mesh_checks, "run_mesh_checks", exhaust_memory)
    assert "% of S" in generate("-o", "out")
