"""The samples of one anatomy or family, and identical samples, share a split however the recipe draws them."""

import numpy as np
import pytest
import trimesh

import emsim
from emsim.datasets.recipes.splits import assign_splits
from emsim.scene.series import Series
from emsim.simulation.expansion import expand_scene
from emsim.simulation.scene import SERIES_BY_LIST

MOM_KEYS = {"solver": "mom", "frequencies": {"values_ghz": [1]}, "probes": {"count": 4, "radius_mm": 100}}
TUMOURS = [{"count": [0, 1], "diameter_mm": {"uniform": [4, 8]}}]
RADII_MM = [20, 22, 24, 26, 28]
JITTER_MM = [{"uniform": [-2, 2]}, 0]


def create_circle(radius_mm, material="fat", center_mm=(0, 0)):
    return {"shape": "circle", "material": material, "center_mm": list(center_mm), "radius_mm": radius_mm}


def assert_grouped_by(recipe, identify_group, group_count):
    groups, splits = assign_splits(recipe)
    identities = [identify_group(recipe.draw(index)[0]) for index in range(recipe.sample_count)]
    assert len(set(identities)) == len(set(zip(identities, groups, splits, strict=True))) == group_count
    assert len(set(groups)) == group_count and set(splits) == {0, 1, 2}


@pytest.mark.parametrize(
    "objects",
    [
        [create_circle(RADII_MM)],
        [create_circle({"choice": RADII_MM}, center_mm=JITTER_MM)],
        [create_circle({"stratified": RADII_MM}, material={"choice": ["fat", "fat-high"]})],
        [create_circle({"integers": [20, 24]})],
        [{"choice": [create_circle(radius, center_mm=(x, 0)) for radius in RADII_MM for x in (0, 1)]}],
        {"choice": [[create_circle(radius), create_circle(9, "gland-low")] for radius in RADII_MM]},
    ],
)
def test_listed_shapes_form_one_group_each(objects):
    recipe = emsim.Recipe(**MOM_KEYS, objects=objects, tumours=TUMOURS, count=80)
    assert_grouped_by(recipe, lambda scene: scene.objects[0].radius_mm, 5)


@pytest.mark.parametrize(
    "phantom",
    [
        {"kind": "hemisphere", "radius_mm": RADII_MM},
        {"choice": [{"kind": "hemisphere", "radius_mm": radius} for radius in (*RADII_MM, 20.0)]},
    ],
)
def test_listed_phantoms_form_one_group_each(phantom):
    recipe = emsim.Recipe(solver="fdtd", frequencies={"values_ghz": [1]}, phantom=phantom, tumours=TUMOURS, count=80)
    assert_grouped_by(recipe, lambda scene: scene.phantom.radius_mm, 5)


def test_listed_material_definitions_form_one_group_each():
    tables = [{"permittivity": value, "conductivity_s_m": 0.1} for value in (4, 5, 6, 7)]
    recipe = emsim.Recipe(
        **MOM_KEYS, materials={"fat": {"choice": tables}}, objects=[create_circle(20)], tumours=TUMOURS, count=60
    )
    assert_grouped_by(recipe, lambda scene: scene.materials["fat"], 4)


def test_mesh_files_are_grouped_by_content_at_any_scale(tmp_path):
    paths = [tmp_path / f"p{index}.stl" for index in range(5)]
    for index, path in enumerate(paths):
        trimesh.creation.icosphere(1, radius=15 + index % 4).export(path)
    body = {"shape": "mesh", "path": {"choice": paths}, "unit": "mm", "material": "fat", "scale": {"uniform": [1, 2]}}
    recipe = emsim.Recipe(solver="fdtd", frequencies={"values_ghz": [1]}, objects=[body], tumours=TUMOURS, count=60)
    assert_grouped_by(recipe, lambda scene: scene.objects[0].path.read_bytes(), 4)


def test_slices_within_one_layer_of_voxels_are_one_group(tmp_path):
    np.savez(tmp_path / "block.npz", labels=np.ones((20, 20, 6), np.uint8))
    phantom = {"kind": "label-volume", "path": tmp_path / "block.npz", "voxel_mm": 2, "materials": {1: "fat"}}
    recipe = emsim.Recipe(**MOM_KEYS, phantom=phantom | {"slice_mm": {"uniform": [-6, 6]}}, count=60)
    assert_grouped_by(recipe, lambda scene: scene.phantom.slice_mm // 2, 6)


@pytest.mark.parametrize(
    "keys",
    [
        {"tumours": TUMOURS},
        {"tumours": [{"present": {"values": [True, False]}, "diameter_mm": {"uniform": [4, 8]}}]},
        {"tumours": TUMOURS, "materials": {"tumour": {"permittivity": {"uniform": [40, 60]}, "conductivity_s_m": 1}}},
        {"tumours": TUMOURS, "materials": {"unused": {"permittivity": {"uniform": [40, 60]}}}},
        {"tumours": TUMOURS, "group_by": []},
        {"tumours": TUMOURS, "measurement": {"gain_db": 0}},
    ],
)
def test_healthy_samples_of_one_anatomy_are_in_training_split(keys):
    recipe = emsim.Recipe(**MOM_KEYS, objects=[create_circle(20)], count=100, **keys)
    is_healthy = np.array([not recipe.draw(index)[0].tumours[0].present for index in range(100)])
    groups, splits = assign_splits(recipe)
    assert set(splits[is_healthy]) == {0} and len(set(groups)) == 51
    assert np.bincount(splits[~is_healthy]) == pytest.approx([40, 5, 5], abs=2)
    assert np.array_equal(assign_splits(recipe.replace(count=37))[1], splits[:37])


def test_noise_makes_healthy_samples_distinct():
    recipe = emsim.Recipe(
        **MOM_KEYS, objects=[create_circle(20)], tumours=TUMOURS, measurement={"noise_db": -60}, count=40
    )
    assert len(set(assign_splits(recipe)[0])) == 40


def test_repeated_tumour_grid_repeats_its_splits():
    tumour = {"diameter_mm": [4, 5, 6], "center_mm": [[0, 3, 6], 0], "spicules": {"choice": [0]}}
    recipe = emsim.Recipe(**MOM_KEYS, objects=[create_circle(20)], tumours=[tumour], count=45)
    assert_grouped_by(recipe, lambda scene: tuple(expand_scene(scene).tumours), 9)


def test_too_few_patients_are_rejected_by_default():
    with pytest.raises(emsim.EmsimError, match=r"2 groups by phantom\.path"):
        assign_splits(emsim.load_recipe("lisbon-2d", {"phantom.path": {"choice": ["first", "second"]}}))


def test_listed_shapes_are_grouped_when_inner_object_is_continuous():
    tank = create_circle(80, "oil")
    inner_object = create_circle({"uniform": [3, 5]}, "blood", JITTER_MM)
    for keys in ({}, {"tumours": TUMOURS}):
        recipe = emsim.Recipe(
            **MOM_KEYS,
            materials={"oil": {"permittivity": 3, "tissue": False}},
            objects=[tank, create_circle(RADII_MM), inner_object],
            count=60,
            **keys,
        )
        assert_grouped_by(recipe, lambda scene: scene.objects[1].radius_mm, 5)


def test_patient_group_is_independent_of_holder_file():
    def create_body(material, paths):
        return {"shape": "mesh", "path": {"choice": paths}, "unit": "mm", "material": material}

    recipe = emsim.Recipe(
        solver="fdtd",
        frequencies={"values_ghz": [1]},
        materials={"plastic": {"permittivity": 2.5}},
        objects=[create_body("plastic", ["a.stl", "b.stl"]), create_body("fat", ["p0.stl", "p1.stl", "p2.stl"])],
        count=40,
    )
    assert_grouped_by(recipe, lambda scene: scene.objects[1].path, 3)


def test_samples_with_identical_results_share_a_split(tmp_path):
    inner_object = create_circle(4, {"values": ["tumour", "fat"]}, JITTER_MM)
    recipe = emsim.Recipe(**MOM_KEYS, accuracy="draft", objects=[create_circle(20), inner_object], count=30)
    with emsim.generate(recipe, tmp_path, workers=1) as dataset:
        is_healthy = ~dataset.labels["tumour_present"][:]
        assert set(dataset.split[is_healthy]) == {"train"} and len(set(dataset.group[is_healthy])) == 1
        assert len(set(dataset.group[~is_healthy])) == 15 and len(set(dataset.split[~is_healthy])) == 3


def test_drawn_materials_tables_form_one_group_each():
    tables = [{"gel": {"permittivity": value}} for value in (5, 6, 8)]
    recipe = emsim.Recipe(**MOM_KEYS, materials={"values": tables}, objects=[create_circle(20, "gel")], count=9)
    assert_grouped_by(recipe, lambda scene: scene.materials["gel"], 3)


def test_declared_series_expands_pairs_and_groups_by_family(monkeypatch):
    def list_members(index):
        return [{"center_mm": [x, 0], "diameter_mm": 3 + index} for x in (-8, 8)]

    series = Series(size=8, get_family=lambda index: index // 2, list_members=list_members)
    monkeypatch.setitem(SERIES_BY_LIST, "tumours", {"case": series})
    recipe = emsim.Recipe(**MOM_KEYS, objects=[create_circle(20)], tumours=[{"case": {"values": list(range(8))}}])
    assert [tumour.center_mm for tumour in recipe.draw(0)[0].tumours] == [(-8, 0), (8, 0)]
    assert_grouped_by(recipe, lambda scene: (scene.tumours[0].diameter_mm - 3) // 2, 4)
    for item, message in (({"case": 8}, "from 0 to 7"), ({"case": 0, "diameter_mm": 4}, "mixed with diameter_mm")):
        with pytest.raises(emsim.EmsimError, match=message):
            emsim.load_recipe(recipe, {"tumours": [item]})
