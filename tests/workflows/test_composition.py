"""Objects in place of paths, the round trip through TOML, and the display of objects."""

import tomllib
from pathlib import Path

import numpy as np
import pytest

import emsim
from tests.scene.test_expressions import STRIP_SCENE

ROD_TABLES = {
    "description": "<b>A rod</b>",
    "solver": "mom",
    "accuracy": "draft",
    "frequencies": {"values_ghz": [1]},
    "variables": {"radius_mm": 10},
    "objects": [{"shape": "circle", "material": "fat", "center_mm": [0, 0], "radius_mm": "radius_mm"}],
    "probes": {"count": 2, "radius_mm": "4 * radius_mm"},
}


@pytest.fixture(autouse=True)
def enter_empty_directory(cli):
    Path("strip.toml").write_text(STRIP_SCENE)


@pytest.mark.parametrize("name", ["strip.toml", "pifa", "xets-fat", "tumour-maps", "lymph-nodes-a", "breast-density"])
def test_scene_and_recipe_round_trip_through_toml(name):
    scene, recipe = emsim.load_scene(name, sample=0), emsim.load_recipe(name)
    scene.to_toml("scene.toml")
    recipe.to_toml("recipe.toml")
    assert emsim.load_scene("scene.toml") == scene and emsim.load_scene("scene.toml").to_toml() == scene.to_toml()
    assert emsim.load_recipe("recipe.toml") == recipe == emsim.load_recipe(tomllib.loads(recipe.to_toml()))
    assert emsim.load_recipe("recipe.toml").draw(1)[0] == recipe.draw(1)[0]
    assert all(len(repr(item)) <= 300 and "\n" not in repr(item) for item in (scene, recipe))


def test_written_scene_keeps_its_expressions_and_finds_its_files():
    np.save("labels.npy", np.ones((2, 2), int))
    pixels = emsim.Voxels(path="labels.npy", materials={1: "fat"}, voxel_mm="radius_mm / 5")
    text = emsim.Scene(**ROD_TABLES | {"objects": [pixels]}).to_toml("copies/rod.toml")
    scene = emsim.load_scene("copies/rod.toml", {"radius_mm": 20})
    assert 'path = "../labels.npy"' in text and scene.list_input_files() == [Path("labels.npy").resolve()]
    assert scene.objects[0].voxel_mm == (4,)
    with pytest.raises(emsim.StorageError, match="exists, and is not"):
        scene.to_toml("strip.toml")


def test_a_result_and_a_dataset_stand_for_their_files():
    result = emsim.simulate(ROD_TABLES, "rod.h5")
    with emsim.open_dataset("rod.h5") as dataset:
        for source in (result, dataset, "rod.h5"):
            assert emsim.load_scene(source, {"radius_mm": 5}).probes.radius_mm == 20
        pages = [item._repr_html_() for item in (result.scene, emsim.load_recipe(result), dataset)]
    assert "&lt;b&gt;A rod" in pages[0] and all(page.startswith("<table>") and "<b>A" not in page for page in pages)


def test_a_result_is_exported_like_its_file():
    result = emsim.simulate(ROD_TABLES)
    for name in ("rod.h5", "rod.npz", "rod.toml"):
        emsim.export(result, name)
    assert emsim.verify("rod.h5")["bit_identical"] and emsim.info(result)["samples"] == 1
    assert np.array_equal(np.load("rod.npz")["s"][0, 0], result.s) and emsim.load_scene("rod.toml") == result.scene
