"""No stored file, log, dataset card or export contains an absolute path, and the inputs can still be located."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import trimesh

import emsim
from emsim.datasets.execution import generation, worker
from emsim.datasets.storage import writer
from emsim.datasets.storage.checksums import compute_file_digest
from emsim.datasets.storage.input_names import InputNames, list_paths
from tests.support.runs import read_all_arrays, start_threaded_cluster

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
PATIENTS = ("Jane Doe", "Zoë Roe", "Mary Major")
PRIVATE_WORDS = ("alice", "Jane", "Roe", "Major", "pytest-")
RECIPE = """
solver = "mom"
accuracy = "draft"
frequencies = { values_ghz = [1] }
probes = { count = 3, radius_mm = 60 }
count = 3

[[objects]]
shape = "pixels"
path = { values = ["Jane Doe/mri.npy", "Zoë Roe/mri.npy", "Mary Major/mri.npy"] }
voxel_mm = 2
materials = { 1 = "muscle" }
"""


@pytest.fixture(name="scheduler_address", scope="module")
def start_cluster():
    with start_threaded_cluster(1) as address:
        yield address


@pytest.fixture(name="recipe_path")
def write_recipe(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for size, patient in enumerate(PATIENTS, start=2):
        (tmp_path / "alice" / patient).mkdir(parents=True)
        np.save(tmp_path / "alice" / patient / "mri.npy", np.ones((size, size), int))
    (tmp_path / "alice/recipe.toml").write_text(RECIPE, encoding="utf-8")
    return tmp_path / "alice/recipe.toml"


def assert_anonymous(*paths):
    files = [file for path in map(Path, paths) for file in (path, *path.rglob("*")) if file.is_file()]
    assert files
    for file in files:
        content = file.read_bytes()
        if file.suffix == ".html":  # an image's Base64 text can contain a word by chance
            content = b"".join(line for line in content.splitlines() if b"base64" not in line)
        for word in PRIVATE_WORDS:
            assert not any(word.encode(encoding) in content for encoding in ("utf-8", "utf-16-le", "utf-32-le")), (
                file,
                word,
            )


def test_outputs_are_anonymised_and_inputs_are_located(recipe_path, scheduler_address, cli, monkeypatch):
    command = ("generate", recipe_path, "-o", "out", "--scheduler", scheduler_address)
    cli(*command, "--shard", "0/2")
    assert_anonymous("out")
    cli(*command)
    cli("info", "out")
    for suffix in ("npz", "mat"):
        cli("export", "out", "-o", f"out/export.{suffix}")
    assert_anonymous("out")
    with emsim.open_dataset("out") as dataset:
        names = dataset.parameters["objects.0.path"][:].tolist()
    assert names == ["mri.npy", "directory-2/mri.npy", "directory-3/mri.npy"]

    Path("far/away").mkdir(parents=True)
    shutil.copy("out/dataset.h5", "far/away/copy.h5")
    monkeypatch.chdir("far/away")
    assert emsim.verify("copy.h5")["bit_identical"]
    assert emsim.load_scene("copy.h5", sample=1).objects[0].path == recipe_path.parent / PATIENTS[1] / "mri.npy"
    emsim.generate("copy.h5", "again", scheduler=scheduler_address).close()
    assert read_all_arrays("again/dataset.h5") == read_all_arrays("copy.h5")
    assert "Solved 2 samples" in cli("generate", "again", "-o", "again", "--count", 5, "--scheduler", scheduler_address)


def test_inputs_located_by_hash_are_recorded_in_index(recipe_path, scheduler_address, cli, monkeypatch, tmp_path):
    emsim.generate(recipe_path, "out", scheduler=scheduler_address).close()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other-state"))
    assert "--inputs" in cli("verify", "out", status=1)
    Path("flat").mkdir()
    for index, patient in enumerate(PATIENTS):
        shutil.copy(recipe_path.parent / patient / "mri.npy", f"flat/{index}.bin")
    emsim.generate("out", "again", inputs="flat", scheduler=scheduler_address).close()
    assert (
        read_all_arrays("again/dataset.h5") == read_all_arrays("out/dataset.h5")
        and emsim.verify("again")["bit_identical"]
    )


def test_run_resumes_after_inputs_are_moved(recipe_path, scheduler_address, cli):
    cli("generate", recipe_path, "-o", "out", "--scheduler", scheduler_address, "--shard", "0/3")
    recipe_path.parent.rename("moved")
    assert "Solved 2 samples" in cli("generate", "moved/recipe.toml", "-o", "out", "--scheduler", scheduler_address)
    assert emsim.verify("out")["bit_identical"]


def test_failure_messages_and_worker_logs_are_anonymised(recipe_path, scheduler_address, cli, monkeypatch):
    solve_sample = worker.solve_sample

    def fail_second_sample(loaded_recipe, index, *args, **kwargs):
        if index == 1:
            path = loaded_recipe.draw(index)[0].objects[0].path
            raise emsim.EmsimError(str(path), f"conflicts with {path.with_name('x.raw')}", "See /scratch/alice/log.")
        return solve_sample(loaded_recipe, index, *args, **kwargs)

    monkeypatch.setattr(worker, "solve_sample", fail_second_sample)
    output = cli("generate", recipe_path, "-o", "out", "--scheduler", scheduler_address, status=4)
    assert "sample 1: directory-2/mri.npy: conflicts with x.raw. See log." in output
    log_text = "".join(path.read_text() for path in Path("out/shards").glob("emsim-worker-*.log"))
    assert "Sample 1 failed\nTraceback" in log_text and "conflicts with x.raw" in log_text
    assert "Solved with mom" not in log_text
    cli("-v", "generate", recipe_path, "-o", "out", "--scheduler", scheduler_address, "--count", 4, status=4)
    assert any("Solved with mom" in path.read_text() for path in Path("out/shards").glob("emsim-worker-*.log"))
    cli("info", "out")
    assert_anonymous("out")
    monkeypatch.setattr(worker, "solve_sample", solve_sample)
    cli("generate", recipe_path, "-o", "out", "--scheduler", scheduler_address, "--count", 4)
    assert not Path("out/shards").exists()


def test_single_result_and_imported_dataset_are_anonymised(recipe_path, cli):
    trimesh.creation.box((6, 6, 6)).export(recipe_path.with_name("cube.stl"))
    cube = {"shape": "mesh", "material": "fat-median", "path": str(recipe_path.with_name("cube.stl")), "unit": "mm"}
    port = {"min_mm": [0, 0, 6], "max_mm": [1, 0, 6], "axis": "x", "floating": True}
    scene = emsim.Scene(
        solver="fdtd",
        accuracy="draft",
        background="muscle",
        frequencies={"values_ghz": [2]},
        objects=[cube],
        ports=[port],
    )
    emsim.simulate(scene, "single.h5")
    assert emsim.load_scene("single.h5") == scene
    recipe_path.with_name("cube.stl").unlink()
    assert emsim.verify("single.h5")["bit_identical"]
    for index in range(3):
        (recipe_path.parent / PATIENTS[0] / f"{index}.s1p").write_text(f"# GHz S RI R 50\n1 0.{index} 0\n2 0.2 0\n")
    (recipe_path.parent / "labels.csv").write_text("file,size\n0.s1p,1\n1.s1p,2\n2.s1p,3\n")
    cli("import", recipe_path.parent / PATIENTS[0], "--labels", recipe_path.parent / "labels.csv", "-o", "imported")
    assert_anonymous("single.h5", "imported")


def test_legacy_dataset_with_absolute_paths_verifies_and_exports_anonymised(recipe_path, scheduler_address, cli):
    def keep_paths(tables, files):
        return InputNames({path: path for path in list_paths(tables)}, {str(file): file for file in files})

    with pytest.MonkeyPatch.context() as patch:  # as emsim 0.1 wrote it
        for module in (generation, writer):
            patch.setattr(module, "assign_input_names", keep_paths)
        emsim.generate(recipe_path, "old", scheduler=scheduler_address).close()
    with h5py.File("old/dataset.h5", "r+") as file:
        del file.attrs["input_locations"]
        file.attrs["digest"] = compute_file_digest(file)
        assert "Jane" in file.attrs["recipe"] and b"Jane" in file["parameters/objects.0.path"][0]
    assert emsim.verify("old")["bit_identical"]
    cli("info", "old", "--card", "card.html")
    cli("export", "old", "-o", "export.npz")
    recipe_path.parent.rename("moved")
    emsim.generate("old", "new", inputs="moved", scheduler=scheduler_address).close()
    assert emsim.verify("new", against="old")["largest_difference"] == 0
    assert_anonymous("card.html", "export.npz", "new")
