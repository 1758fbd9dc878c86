"""Complete runs, through the command line and the Python API."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import xarray
from distributed import LocalCluster
from skrf import Network

import emsim
from emsim.core.compilation import compile_inline, compile_kernel
from emsim.scene.toml_files import list_catalogue_entries
from tests.support.runs import read_all_arrays
from tests.support.scenes import create_wire_dipole, is_cheap_to_discretise


@pytest.fixture(name="maps_dataset", scope="module")
def generate_maps_dataset(tmp_path_factory):
    with emsim.generate("tumour-maps", tmp_path_factory.mktemp("maps"), count=16, workers=2) as dataset:
        yield dataset


def test_generated_dataset_has_documented_layout(maps_dataset):
    assert [item.name for item in maps_dataset.path.parent.iterdir()] == ["dataset.h5"]
    assert maps_dataset.s.shape == (16, 1, 1, 30, 30) and maps_dataset.s.dtype == np.complex64
    assert maps_dataset.frequency.tolist() == [1e9] and maps_dataset.quality["converged"][:].all()
    assert maps_dataset.labels["tumour_mask"].shape == maps_dataset.labels["tissue"].shape == (16, 108, 108)
    assert np.linalg.norm(maps_dataset.geometry["receiver_position_m"], axis=-1) == pytest.approx(0.12)
    assert (
        maps_dataset.parameters["phantom.density_class"][:].tolist() == maps_dataset.labels["density_class"][:].tolist()
    )
    assert maps_dataset.attributes["format_version"] == 1 and maps_dataset.recipe["count"] == 16
    assert sorted(np.concatenate([maps_dataset.indices(name) for name in ("train", "validation", "test")])) == list(
        range(16)
    )
    assert np.array_equal(pickle.loads(pickle.dumps(maps_dataset)).s[3], maps_dataset.s[3])


def test_xarray_opens_dataset_without_emsim(maps_dataset):
    with xarray.open_datatree(maps_dataset.path, engine="h5netcdf") as tree:
        assert tree["s"].dims == ("sample", "view", "frequency", "receiver", "transmitter")
        assert np.array_equal(tree["s"], maps_dataset.s)
        assert tree["labels/tumour_mask"].dims == ("sample", "x", "y")


def test_labels_match_solved_scenes(maps_dataset):
    x, y = np.meshgrid(maps_dataset.file["x"], maps_dataset.file["y"], indexing="ij")
    assert maps_dataset.labels["tumour_present"][:].sum() == 8
    for index in range(16):
        centres_m = maps_dataset.labels["tumour_center_m"][index]
        diameters_m = maps_dataset.labels["tumour_diameter_m"][index]
        disc_masks = np.hypot(x[..., None] - centres_m[:, 0], y[..., None] - centres_m[:, 1]) <= diameters_m / 2
        assert np.array_equal(disc_masks.any(axis=-1), maps_dataset.labels["tumour_mask"][index])
        assert np.isfinite(diameters_m).sum() == maps_dataset.labels["tumour_count"][index]
    repeated_result = emsim.simulate(emsim.Recipe(**maps_dataset.recipe).draw(5)[0])
    assert np.array_equal(repeated_result.s, maps_dataset.s[5, 0])


@pytest.mark.slow
def test_extended_single_worker_dataset_is_bit_identical(maps_dataset, cli):
    cli("generate", "tumour-maps", "--count", 5, "--workers", 1, "-o", "out")
    assert "Solved 11 samples" in cli("generate", "tumour-maps", "--count", 16, "--workers", 1, "-o", "out")
    assert read_all_arrays("out/dataset.h5") == read_all_arrays(maps_dataset.path)
    assert "Solved" not in cli("generate", "tumour-maps", "--count", 16, "-o", "out")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_external_scheduler_dataset_is_bit_identical(maps_dataset, tmp_path):
    with LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        emsim.generate("tumour-maps", tmp_path, count=16, scheduler=cluster.scheduler_address).close()
    assert read_all_arrays(tmp_path / "dataset.h5") == read_all_arrays(maps_dataset.path)


def test_existing_dataset_is_not_overwritten(maps_dataset, cli, tmp_path):
    shutil.copytree(maps_dataset.path.parent, tmp_path / "out")
    assert "probes.radius_mm was 120 and is now 130" in cli(
        "generate", "tumour-maps", "--count", 16, "--set", "probes.radius_mm=130", "-o", "out", status=1
    )
    assert "count=4 is less than the 16 samples" in cli("generate", "tumour-maps", "--count", 4, "-o", "out", status=1)
    assert "is not the result of one simulation" in cli("simulate", "breast-slice", "-o", "out/dataset.h5", status=1)
    assert read_all_arrays("out/dataset.h5") == read_all_arrays(maps_dataset.path)


@pytest.mark.slow
def test_generate_runs_in_script_without_main_guard(tmp_path):
    script_path = tmp_path / "make.py"
    script_path.write_text("import emsim\nprint(len(emsim.generate('tumour-maps', 'out', count=2)))")
    process = subprocess.run([sys.executable, script_path], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (process.stdout, process.stderr) == ("2\n", "")


@pytest.mark.slow
def test_3d_step_count_and_mesh_are_independent_of_tumour(cli):
    cli(
        "generate",
        "ball-3d",
        "--set",
        "accuracy=draft",
        "--set=array.count=1",
        "--set=frequencies.stop_ghz=2",
        "-o",
        "out",
    )
    with emsim.open_dataset("out") as dataset:
        assert dataset.labels["tumour_present"][:].tolist() == [False, True, False, True]
        for name in ("cells", "steps", "time_step_s"):
            assert len(set(dataset.quality[name])) == 1
        s = dataset.s[:]
        assert np.array_equal(s[0], s[2]) and np.abs(s[1] - s[0]).max() > 1e-3
        volumes_mm3 = dataset.labels["tumour_mask"][:].sum(axis=(1, 2, 3))
        assert volumes_mm3[1::2] == pytest.approx(
            np.pi / 6 * (dataset.labels["tumour_diameter_m"][1::2, 0] * 1e3) ** 3, rel=0.04
        )
    cli("show", "out", "-o", "sample.png")


@pytest.mark.parametrize(("name", "second_ohm"), [("pair.s2p", 50), ("pair.s2p", 75), ("pair.ts", 75)])
def test_touchstone_output_matches_result(tmp_path, name, second_ohm):
    scene = emsim.load_scene("dipole", {"accuracy": "draft"})
    arms, feed = create_wire_dipole((30, 0, 0), length_mm=50, impedance_ohm=second_ohm)
    result = emsim.simulate(scene.replace(objects=[*scene.objects, *arms], ports=[*scene.ports, feed]), tmp_path / name)
    network = Network()
    network.read_touchstone(tmp_path / name)
    assert network.s == pytest.approx(result.s, abs=1e-6) and network.f == pytest.approx(result.frequency_hz)
    assert network.z0[0].tolist() == [50, second_ohm]


def test_simulate_info_and_show_commands_produce_consistent_outputs(cli, maps_dataset, tmp_path):
    cli("simulate", "dipole")
    summary = json.loads(cli("info", "runs/dipole.h5", "--json"))
    assert (summary["samples"], summary["frequencies"], summary["quantity"]) == (1, 201, "port S-parameters")
    with emsim.open_dataset("runs/dipole.h5") as dataset:
        assert np.array_equal(emsim.simulate(emsim.Scene(**dataset.recipe)).s, dataset.s[0, 0])
    assert json.loads(cli("info", maps_dataset.path, "--json"))["classes"]["density_class"] == dict.fromkeys("1234", 4)
    for index, source in enumerate(("runs/dipole.h5", maps_dataset.path, "dipole", "tumour-maps")):
        cli("show", source, "-o", f"{index}.png")
        assert (tmp_path / f"{index}.png").read_bytes().startswith(b"\x89PNG")
    assert "did not converge" in cli("simulate", "dipole", "--set", "mesh.max_steps=300", status=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        name
        for name, path in list_catalogue_entries().items()
        if "set phantom.path" not in path.read_text() and path.parent.name != "scanners"  # those have their own tests
    ],
)
def test_every_catalogue_entry_is_listed_and_valid(cli, monkeypatch, name):
    """Large scenes are only meshed. The volumes are slow, and test_mesh.py checks them against closed forms."""
    monkeypatch.setattr("emsim.simulation.planning._compute_material_volumes", lambda *_, **__: {})
    assert name in cli("list")
    if is_cheap_to_discretise(name):
        assert json.loads(cli("info", name, "--json", "--set", "accuracy=draft"))["memory_gb"] > 0


def test_help_imports_no_heavy_library():
    code = "import sys, emsim.cli; print({'numpy', 'pydantic', 'rich'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_editing_inlined_module_invalidates_kernel_cache(tmp_path):
    (tmp_path / "outer.py").write_text(
        f"import inner\nfrom {compile_kernel.__module__} import {compile_kernel.__name__} as compile_kernel\n"
        "@compile_kernel(inner)\ndef call_inner(): return inner.get_value()\n"
        "print(call_inner(), sum(call_inner.stats.cache_hits.values()))"
    )
    outputs = []
    for value in (1, 1, 22):
        (tmp_path / "inner.py").write_text(
            f"from {compile_inline.__module__} import {compile_inline.__name__} as inline\n"
            f"@inline\ndef get_value(): return {value}"
        )
        outputs.append(subprocess.run([sys.executable, tmp_path / "outer.py"], capture_output=True, text=True).stdout)
    assert outputs == ["1 0\n", "1 1\n", "22 0\n"]
