"""Labels describe the simulated scene, and the anatomy and the mesh are independent of them."""

from collections import Counter

import metaimageio
import numpy as np
import pytest
import trimesh

import emsim
from emsim import Tissue
from emsim.fdtd.model import discretise_layout
from emsim.materials.roles import infer_tissue_class
from emsim.simulation.expansion import expand_scene
from emsim.simulation.labels import compute_labels
from tests.phantoms.test_volumes import MATERIALS_BY_LABEL, create_sphere_labels
from tests.support.scenes import create_wire_dipole

MOM_KEYS = {"solver": "mom", "frequencies": {"values_ghz": [1]}, "probes": {"count": 4, "radius_mm": 100}}
FDTD_KEYS = {"solver": "fdtd", "frequencies": {"values_ghz": [1, 3]}, "accuracy": "draft"}
FAT_SPHERE = {"shape": "sphere", "material": "fat-median", "center_mm": [0, 0, 0], "radius_mm": 30}
RING_ARRAY = {"count": 2, "radius_mm": 40, "antenna": {"length_mm": 22}}


def create_circle(material, radius_mm):
    return emsim.Circle(material=material, center_mm=(0, 0), radius_mm=radius_mm)


@pytest.mark.parametrize(
    "phantom",
    [
        emsim.BreastSlice(),
        {"choice": [{"kind": "breast-slice", "density_class": 1}, {"kind": "breast-slice"}]},
        {"preset": "breast-slice"},
    ],
)
def test_seeds_differ_between_samples_for_each_phantom_syntax(phantom):
    recipe = emsim.load_recipe(emsim.Recipe(phantom=phantom, tumours=[emsim.Tumour(diameter_mm=8)], **MOM_KEYS))
    scenes = [recipe.draw(index)[0] for index in range(6)]
    assert len({scene.phantom.seed for scene in scenes}) == len({scene.tumours[0].seed for scene in scenes}) == 6


def test_partial_grid_keeps_label_independent_of_anatomy():
    value_lists = {"density_class": [1, 2, 3, 4], "rotation_deg": list(range(10)), "skin_mm": [1.5, 1.7, 2, 2.2, 2.5]}
    recipe = emsim.Recipe(
        phantom={"kind": "breast-slice", **value_lists}, tumours=[{"diameter_mm": 8, "count": [0, 1]}], **MOM_KEYS
    )
    scenes = [recipe.draw(index)[0] for index in range(200)]
    counts = Counter((scene.phantom.density_class, scene.tumours[0].present) for scene in scenes)
    assert len(counts) == 8 and min(counts.values()) >= 15


@pytest.mark.parametrize(
    "keys",
    [
        {"tumours": [{"diameter_mm": 8, "material": {"values": ["tumour-low", "tumour-high"]}}]},
        {
            "tumours": [{"diameter_mm": 8}],
            "materials": {"tumour": {"permittivity": {"uniform": [30, 60]}, "conductivity_s_m": 0}},
        },
        {"tumours": [{"diameter_mm": {"uniform": [5, 9]}, "center_mm": [{"uniform": [-9, 9]}, 0, 0]}]},
        {"nodes": [{"long_mm": {"values": [20, 34]}, "short_mm": 12, "center_mm": [{"values": [0, 9]}, 0, 0]}]},
        {
            "objects": [
                FAT_SPHERE,
                FAT_SPHERE | {"material": "tumour", "radius_mm": [3, 6], "center_mm": [[0, 9], 0, 0]},
            ]
        },
    ],
)
def test_mesh_depends_on_recipe_bounds_and_not_on_drawn_values(keys):
    recipe = emsim.Recipe(**{"objects": [FAT_SPHERE], "array": RING_ARRAY, **FDTD_KEYS, **keys})
    models = [discretise_layout(expand_scene(recipe.draw(index)[0]).layout) for index in range(4)]
    assert len({(np.concatenate(model.grid.lines).tobytes(), model.step_s) for model in models}) == 1


def test_tumours_do_not_overlap_liquid_or_antennas():
    immersed_scene = emsim.Scene(
        materials={"oil": {"permittivity": 3}},
        objects=[create_circle("oil", 80), create_circle("skin", 42), create_circle("fat", 40)],
        **MOM_KEYS,
    )
    for seed in range(20):
        (tumour,) = expand_scene(immersed_scene.replace(tumours=[{"diameter_mm": 8, "seed": seed}])).tumours
        assert np.hypot(*tumour.center_mm) < 36
    arms, feed = create_wire_dipole((0, 0, 0), length_mm=22)
    with pytest.raises(emsim.EmsimError, match="antenna"):
        expand_scene(
            emsim.Scene(
                objects=[FAT_SPHERE, *arms],
                ports=[feed],
                tumours=[{"diameter_mm": 9, "center_mm": (0, 0, 8)}],
                **FDTD_KEYS,
            )
        )


def test_tumour_can_lie_in_fat_background():
    scene = emsim.Scene(background="fat", tumours=[{"diameter_mm": 8, "center_mm": (0, 0, -20)}], **FDTD_KEYS)
    assert emsim.info(scene.replace(accuracy="normal"))["volumes_mm3"]["tumour"] == pytest.approx(
        np.pi / 6 * 8**3, rel=0.01
    )


def test_object_of_tumour_tissue_is_labelled():
    tumour_object = emsim.Circle(material="tumour", center_mm=(5, -3), radius_mm=6)
    labels = compute_labels(expand_scene(emsim.Scene(phantom=emsim.BreastSlice(), objects=[tumour_object], **MOM_KEYS)))
    assert labels["tumour_present"] and labels["tumour_mask"].any()
    assert (*labels["tumour_center_m"][0], *labels["tumour_diameter_m"]) == pytest.approx(
        (0.005, -0.003, 0.012), rel=1e-3
    )
    names = ["Malignant", "tumor_in_fat", "fibroglandular", "fatty", "sulfate"]
    assert list(map(infer_tissue_class, names)) == [Tissue.TUMOUR, Tissue.TUMOUR, Tissue.GLAND, Tissue.FAT, None]


def test_node_label_follows_material_before_size():
    scene = emsim.load_scene("lymph-node", {"nodes[0].material": "node-metastatic"})
    assert compute_labels(expand_scene(scene))["node_metastatic"].tolist() == [True]


def test_label_grid_contains_every_tumour_of_recipe():
    phantom = {"kind": "hemisphere", "radius_mm": {"values": [50, 90]}}
    recipe = emsim.Recipe(phantom=phantom, tumours=[{"diameter_mm": 16, "depth_mm": 20}], **FDTD_KEYS).add_label_grid()
    for index in range(2):
        assert compute_labels(expand_scene(recipe.draw(index)[0]))["tumour_mask"].sum() == pytest.approx(
            np.pi / 6 * 16**3, rel=0.03
        )
    narrow_grid_scene = recipe.draw(0)[0].replace(labels={"size_mm": (64, 64, 64), "shape": (64, 64, 64)})
    with pytest.raises(emsim.EmsimError, match="cut off"):
        compute_labels(expand_scene(narrow_grid_scene))


def test_label_volume_reports_native_tumour_and_detects_changed_data_file(tmp_path):
    def write_labels(labels):
        metaimageio.write(tmp_path / "ball.mhd", labels.T, ElementSpacing=(0.5, 0.4, 0.6))

    write_labels(create_sphere_labels())
    phantom = emsim.LabelVolume(path=tmp_path / "ball.mhd", materials=MATERIALS_BY_LABEL)
    scene = emsim.Scene(phantom=phantom, **FDTD_KEYS)
    assert expand_scene(scene).tumours
    assert not expand_scene(scene.replace(tumours=[{"diameter_mm": 4, "present": False}])).tumours
    assert not expand_scene(scene.replace(objects=[FAT_SPHERE | {"radius_mm": 11.5}])).tumours

    slice_scene = emsim.Scene(phantom=phantom.replace(slice_mm=0), **MOM_KEYS)
    emsim.generate(slice_scene, tmp_path / "out").close()
    write_labels(np.minimum(create_sphere_labels(), 2))
    with pytest.raises(emsim.EmsimError, match=r"ball\.raw was"):
        emsim.generate(slice_scene, tmp_path / "out", count=2)


def test_recipe_and_scene_objects_are_accepted_as_sources():
    recipe = emsim.Recipe(objects=[create_circle("fat", 20).model_dump() | {"radius_mm": [10, 20]}], **MOM_KEYS)
    assert emsim.info(recipe.replace(accuracy="fine"), sample=1)["accuracy"] == "fine"
    assert emsim.info(recipe.draw(0)[0], settings={"accuracy": "draft"})["accuracy"] == "draft"
    with pytest.raises(emsim.EmsimError, match="cannot be drawn whole"):
        emsim.load_recipe(recipe, {"tumours": {"values": [[], [{"diameter_mm": 4}]]}})
    with pytest.raises(emsim.EmsimError, match="within"):
        emsim.load_recipe(recipe, {"objects[0].radius_mm": {"normal": [10, 3]}})


def test_foil_of_any_shape_is_meshed_as_sheet(tmp_path):
    scene, bottom_mm, top_mm = emsim.load_scene("patch", {"accuracy": "draft"}), 1.524, 1.559
    trimesh.creation.box(bounds=[(-16, -20, bottom_mm), (16, 20, top_mm)]).export(tmp_path / "foil.stl")
    for foil in (
        emsim.Cylinder(material="metal", start_mm=(0, 0, bottom_mm), end_mm=(0, 0, top_mm), radius_mm=19),
        emsim.MeshObject(material="metal", path=tmp_path / "foil.stl", unit="mm"),
    ):
        assert emsim.info(scene.replace(objects=[*scene.objects[:2], foil]))["cell_mm"][0] > 0.5


def test_zone_material_without_tumour_does_not_change_mesh():
    scene = emsim.Scene(objects=[FAT_SPHERE], **FDTD_KEYS)
    assert emsim.info(scene.replace(mesh={"zone_materials": ["tumour"]}))["mesh"] == emsim.info(scene)["mesh"]


def test_cancer_present_is_false_for_benign_lesions():
    benign_material = {"benign-lesion": emsim.MATERIALS["tumour-low"]}
    scene = emsim.Scene(objects=[create_circle("fat", 30)], materials=benign_material, **MOM_KEYS)
    for changes, expected in (
        ({"tumours": [{"diameter_mm": 8}]}, True),
        ({"tumours": [{"diameter_mm": 8, "malignant": False}]}, False),
        ({"tumours": [{"diameter_mm": 8, "material": "benign-lesion"}]}, False),
        ({"objects": [create_circle("fat", 30), create_circle("benign-lesion", 4)]}, False),
        ({"objects": [create_circle("fat", 30), create_circle("tumour", 4)]}, True),
    ):
        labels = compute_labels(expand_scene(scene.replace(**changes)))
        assert labels["tumour_present"] and labels["cancer_present"] == expected
    recipe = emsim.load_recipe("breast-density")
    for index in range(12):
        scene, parameters = recipe.draw(index)
        assert compute_labels(expand_scene(scene))["cancer_present"] == bool(parameters["tumours.0.count"])


def test_inapplicable_parameters_are_stored_as_missing():
    tumour = {"count": [0, 1, 2], "diameter_mm": [6, 8], "material": {"choice": ["tumour", "tumour-low"]}}
    materials = {"tumour": {"permittivity": {"uniform": [40, 60]}, "conductivity_s_m": 1}}
    recipe = emsim.Recipe(objects=[create_circle("fat", 30)], tumours=[tumour], materials=materials, **MOM_KEYS)
    for index in range(18):
        scene, parameters = recipe.draw(index)
        for prefix, drawn_tumour in zip(("tumours.0", "tumours.0.1"), scene.tumours, strict=True):
            stored_values = [parameters[f"{prefix}.{key}"].item() for key in ("diameter_mm", "seed", "material")]
            expected = (
                [drawn_tumour.diameter_mm, drawn_tumour.seed, drawn_tumour.material]
                if drawn_tumour.present
                else [np.nan, np.nan, ""]
            )
            np.testing.assert_equal(stored_values, expected)
        is_used = any(drawn_tumour.present and drawn_tumour.material == "tumour" for drawn_tumour in scene.tumours)
        assert np.isfinite(parameters["materials.tumour.permittivity"]) == is_used
        assert parameters["tumours.0.count"] == sum(drawn_tumour.present for drawn_tumour in scene.tumours)


def test_layer_has_class_of_its_material_and_hosts_tumours():
    phantom = emsim.Slab(gland_material="muscle", fat_material="filler")
    scene = emsim.Scene(
        phantom=phantom,
        materials={"filler": {"permittivity": 5}},
        tumours=[{"diameter_mm": 8, "depth_mm": 20}],
        **FDTD_KEYS,
    )
    expanded = expand_scene(scene)
    assert expanded.layout.list_part_names() == ["background", "skin", "fat", "muscle", "tumour"]
    assert Tissue.GLAND not in compute_labels(expanded)["tissue"]


def test_label_shapes_are_constant_when_anatomy_may_be_tumour_tissue(tmp_path):
    np.savez(tmp_path / "map.npz", labels=np.pad(np.full((4, 4), 2), 4, constant_values=1))
    drawn_material = {"values": ["gland-median", "tumour"]}
    pixels = {
        "shape": "pixels",
        "path": tmp_path / "map.npz",
        "voxel_mm": 2,
        "materials": {1: "fat", 2: drawn_material},
    }
    for keys in (
        MOM_KEYS | {"objects": [pixels]},
        FDTD_KEYS | {"phantom": {"kind": "slab", "gland_material": drawn_material}},
    ):
        healthy_labels, tumour_labels = (
            compute_labels(expand_scene(emsim.Recipe(**keys).draw(index)[0])) for index in range(2)
        )
        assert {name: label.shape for name, label in healthy_labels.items()} == {
            name: label.shape for name, label in tumour_labels.items()
        }
        assert not healthy_labels["tumour_present"] and tumour_labels["tumour_present"]


def test_parameters_of_unused_material_are_stored_as_missing():
    materials = {"a": {"permittivity": {"uniform": [4, 6]}}, "b": {"permittivity": 7}}
    body = create_circle("a", 20).model_dump() | {"material": {"values": ["a", "b"]}}
    recipe = emsim.Recipe(objects=[body], materials=materials, **MOM_KEYS)
    assert [np.isnan(recipe.draw(index)[1]["materials.a.permittivity"]) for index in range(2)] == [False, True]
