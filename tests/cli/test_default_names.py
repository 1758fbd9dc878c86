"""Two sources with the same stem get different default outputs, and one source always gets the same."""

import shutil
from pathlib import Path

import click
import pytest

import emsim
from emsim.cli import main
from emsim.cli.default_names import choose_default_file
from emsim.core.output_kinds import SIMULATION
from tests.support.runs import start_threaded_cluster

SCENE = """
solver = "mom"
accuracy = "draft"
frequencies = {{ values_ghz = [1] }}
probes = {{ count = 2, radius_mm = 60 }}
objects = [{{ shape = "circle", material = "fat", center_mm = [0, 0], radius_mm = {} }}]
"""


@pytest.fixture(autouse=True)
def scenes(cli):
    for name, radius_mm in (("a", 10), ("b", 12)):
        Path(name).mkdir()
        Path(name, "scene.toml").write_text(SCENE.format(radius_mm))


def read_radii_mm(pattern):
    radii_mm = {}
    for path in Path("runs").glob(pattern):
        with emsim.open_dataset(path) as dataset:
            radii_mm[path.name] = dataset.recipe["objects"][0]["radius_mm"]
    return radii_mm


def test_each_scene_has_a_separate_result(cli):
    cli("simulate", "a/scene.toml")
    assert "runs/scene-" in cli("simulate", "b/scene.toml")
    cli("simulate", "b/scene.toml", "--set", "objects[0].radius_mm=13")
    cli("simulate", Path("a/scene.toml").resolve(), "--set", "objects[0].radius_mm=11")
    radii_mm = read_radii_mm("*.h5")
    assert radii_mm.pop("scene.h5") == 11 and list(radii_mm.values()) == [13]


def test_a_name_is_released_once_its_output_has_been_moved(cli):
    for name in "aba":
        assert "runs/scene.h5" in cli("simulate", f"{name}/scene.toml")
        shutil.move("runs/scene.h5", f"{name}/result.h5")


def test_a_name_is_reserved_while_another_command_runs(cli):
    with click.Context(main):
        assert choose_default_file(["a/scene.toml"], ".h5", SIMULATION) == Path("runs/scene.h5")
        assert "runs/scene-" in cli("simulate", "b/scene.toml")


def test_a_default_name_avoids_an_input_and_a_foreign_file(cli):
    cli("simulate", "a/scene.toml", "-o", "runs/s.h5")
    cli("simulate", "runs/s.h5", "--set", "objects[0].radius_mm=15")
    radii_mm = read_radii_mm("*.h5")
    assert radii_mm.pop("s.h5") == 10 and list(radii_mm.values()) == [15]
    Path("runs/s.png").write_text("The user's own file.")
    assert "runs/s-" in cli("show", "runs/s.h5")
    assert Path("runs/s.png").read_text() == "The user's own file."


def test_a_failed_command_reserves_no_name(cli):
    cli("simulate", "a/scene.toml", "--set", "solver=none", status=1)
    assert not Path("runs").exists()


def test_each_recipe_has_a_separate_dataset(cli):
    shutil.copytree("a", "copy")
    with start_threaded_cluster(1) as scheduler:
        for recipe in ("a/scene.toml", "b/scene.toml", "copy/scene.toml"):
            cli("generate", recipe, "--scheduler", scheduler)
        assert "runs/scene/dataset.h5 holds 2" in cli("generate", "runs/scene", "--count", 2, "--scheduler", scheduler)
    radii_mm = read_radii_mm("scene*")
    assert radii_mm.pop("scene") == 10 and list(radii_mm.values()) == [12]
