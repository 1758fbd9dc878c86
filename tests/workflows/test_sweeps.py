"""Sweeps of 2D scenes and with failed samples, the legend of a comparison, and the checks of `info`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import emsim
from tests.core.test_outputs import RELEASE_DIRECTORY
from tests.support.runs import RODS_RECIPE

SCENE = """
solver = "mom"
accuracy = "draft"
frequencies = { values_ghz = [1, 2] }
probes = { transmitters_mm = [[60, 0]], receivers_mm = [[0, 60], [-60, 0]] }
objects = [{ shape = "circle", material = "fat", center_mm = [0, 0], radius_mm = 20 }]
tumours = [{ diameter_mm = 6 }]
"""


@pytest.fixture(autouse=True)
def scene_file(cli):
    Path("rod.toml").write_text(SCENE)


def test_a_2d_sweep_is_plotted(cli):
    cli("sweep", "rod.toml", "--vary", "objects[0].radius_mm=15,20", "--workers", 1)
    with Image.open("runs/rod-sweep/sweep.png") as image:
        assert image.format == "PNG"
    assert [len(axes.lines) for axes in emsim.compare("runs/rod-sweep").axes] == [2, 2]


def test_a_sweep_with_a_failed_sample_plots_the_others(cli):
    output = cli("sweep", "rod.toml", "--vary", "objects[0].radius_mm=15,2,20", "--workers", 1, "-o", "out", status=4)
    assert "sample 1: " in output and "1 failed" in output and Path("out/sweep.png").stat().st_size
    labels = [text.get_text() for text in emsim.compare("out").axes[0].get_legend().texts]
    assert labels == ["objects.0.radius_mm = 15.0", "objects.0.radius_mm = 20.0"]


@pytest.mark.parametrize("second_key", ["objects[0].radius_mm", "Objects.0.radius_mm"])
@pytest.mark.parametrize(("command", "values"), [(["sweep"], "15,20"), (["tune", "--band-ghz", "1"], "15:20")])
def test_a_repeated_key_is_rejected(command, values, second_key, cli):
    options = ("--vary", f"objects[0].radius_mm={values}", "--vary", f"{second_key}={values}")
    assert "is varied more than once" in cli(*command, "rod.toml", *options, status=1)
    assert not Path("runs").exists()


def test_the_legend_names_every_file():
    emsim.simulate(RELEASE_DIRECTORY / "antenna.toml", "result.h5")
    files = ["_x.s1p", "a/y.s1p", "b/y.s1p"]
    for file in files:
        emsim.export("result.h5", file)
    assert [text.get_text() for text in emsim.compare("result.h5", files).axes[0].get_legend().texts][1:] == files


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("measurement.noise_dbm=-60", "measurement.noise_dbm: unknown key"),
        ("measurement.gain_db={uniform=[1,21]}", "measurement.gain_db"),
    ],
)
def test_info_rejects_what_generate_rejects(setting, message, cli):
    Path("rods.toml").write_text(RODS_RECIPE)
    for command in ("info", "generate"):
        assert message in cli(command, "rods.toml", "--set", setting, status=1)


@pytest.mark.slow
def test_an_extended_sweep_solves_only_the_new_samples_and_has_a_dimension_for_each_key():
    settings = {"variables": {"radius_mm": 20}, "objects[0].radius_mm": "radius_mm"}
    scene, completed_counts = emsim.load_scene("rod.toml", settings), []
    emsim.sweep(scene, {"radius_mm": [20, 15]}, "out", workers=1).close()
    with pytest.raises(emsim.InputError, match="accuracy was"):
        emsim.sweep(scene.replace(accuracy="fine"), {"radius_mm": [17]}, "out")
    with pytest.raises(emsim.StorageError, match="2 failed"):  # the tumour does not fit into a radius of 2 mm
        values = {"radius_mm": np.array([2, 17.5]), "background": ["fat"]}
        emsim.sweep(scene, values, "out", workers=1, progress=lambda count, _: completed_counts.append(count))
    assert min(completed_counts) >= 2 and sorted(path.name for path in Path("out").iterdir()) == ["dataset.h5"]
    with emsim.open_dataset("out", incomplete=True) as dataset:
        s = dataset.to_xarray()["s"].compute()
        assert set(dataset.split) == {""} and emsim.verify(dataset, samples=6)
    assert s.dims[:3] == ("background", "radius_mm", "view") and s.radius_mm.values.tolist() == [2, 15, 17.5, 20]
    assert s.radius_mm.units == "mm" and s.sel(radius_mm=2).isnull().all()
    for background, radius_mm in (("air", 15), ("air", 20), ("fat", 17.5)):
        expected = emsim.simulate(scene, settings={"radius_mm": radius_mm, "background": background}).s
        assert s.sel(background=background, radius_mm=radius_mm, view=0).values == pytest.approx(expected, rel=1e-5)
