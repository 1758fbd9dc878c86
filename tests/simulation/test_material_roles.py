"""A material's tissue class and malignancy are stated, or inferred from a name that is not ambiguous."""

import numpy as np
import pytest

import emsim
from emsim import Tissue
from emsim.simulation.expansion import expand_scene
from emsim.simulation.labels import compute_labels

MOM_KEYS = {"solver": "mom", "frequencies": {"values_ghz": [1]}, "probes": {"count": 4, "radius_mm": 100}}
PROPERTIES = {"permittivity": 40, "conductivity_s_m": 1}
HOST = {"shape": "circle", "material": "fat", "center_mm": [0, 0], "radius_mm": 20}


def create_scene_keys(name, radius_mm=4, **role):
    inclusion = HOST | {"material": name, "radius_mm": radius_mm}
    return MOM_KEYS | {"accuracy": "draft", "materials": {name: PROPERTIES | role}, "objects": [HOST, inclusion]}


@pytest.mark.parametrize(
    "name", ["non-cancerous", "Not_Malignant", "tumour-free", "noncancerous", "fat without tumor", "skinless"]
)
def test_negated_name_is_rejected_unless_class_is_stated(name):
    with pytest.raises(emsim.EmsimError, match=rf"(?i)materials\.{name}: .*ambiguous.*tissue_class"):
        emsim.load_recipe(emsim.Recipe(**create_scene_keys(name, {"uniform": [3, 5]})))
    with pytest.raises(ValueError, match="tissue_class"):
        emsim.Scene(**create_scene_keys(name))
    assert not expand_scene(emsim.Scene(**create_scene_keys(name, tissue_class="gland"))).tumours


@pytest.mark.parametrize(
    ("name", "role", "expected_class", "expected_malignancy"),
    [
        ("gel", {}, Tissue.OTHER, []),
        ("lossless-fat", {}, Tissue.FAT, []),
        ("non-metastatic-node", {}, Tissue.NODE, []),
        ("tumour-mimic", {"tissue_class": "other"}, Tissue.OTHER, []),
        ("gel", {"tissue_class": "tumour"}, Tissue.TUMOUR, [True]),
        ("gel", {"tissue_class": "tumour", "malignant": False}, Tissue.TUMOUR, [False]),
        ("benign", {"malignant": True}, Tissue.TUMOUR, [True]),
        ("non-cancerous", {"tissue_class": "tumour"}, Tissue.TUMOUR, [False]),
        ("not-benign", {"tissue_class": "tumour"}, Tissue.TUMOUR, [True]),
    ],
)
def test_stated_role_overrides_name(name, role, expected_class, expected_malignancy):
    expanded = expand_scene(emsim.Scene(**create_scene_keys(name, **role)))
    assert expanded.layout.tissue_classes[-1] == expected_class
    assert [tumour.malignant for tumour in expanded.tumours] == expected_malignancy


def test_stated_role_does_not_change_s():
    default_s, stated_s = (
        emsim.simulate(emsim.Scene(**create_scene_keys("gel", **role))).s for role in ({}, {"tissue_class": "muscle"})
    )
    assert np.array_equal(default_s, stated_s)


def test_stated_role_applies_to_listed_tumours_layers_and_label_volumes(tmp_path):
    materials = {"tumour": {"malignant": False}, "gel": PROPERTIES | {"tissue_class": "tumour", "malignant": False}}
    scene = emsim.Scene(**MOM_KEYS, materials=materials, objects=[HOST], tumours=[{"diameter_mm": 6}])
    labels = compute_labels(expand_scene(scene))
    assert labels["tumour_present"] and not labels["cancer_present"]

    np.savez(tmp_path / "block.npz", labels=np.pad(np.full((4, 4, 4), 2), 4, constant_values=1))
    phantom = emsim.LabelVolume(path=tmp_path / "block.npz", voxel_mm=2, materials={1: "fat", 2: "gel"}, slice_mm=0)
    assert not expand_scene(emsim.Scene(**MOM_KEYS, materials={"gel": PROPERTIES}, phantom=phantom)).tumours
    (tumour,) = expand_scene(emsim.Scene(**MOM_KEYS, materials=materials, phantom=phantom)).tumours
    assert not tumour.malignant

    slab_scene = emsim.Scene(
        solver="fdtd",
        frequencies={"values_ghz": [1]},
        materials={"filler": PROPERTIES | {"tissue_class": "other"}},
        phantom=emsim.Slab(fat_material="filler"),
    )
    assert expand_scene(slab_scene).layout.tissue_classes.tolist()[1:] == [Tissue.SKIN, Tissue.OTHER, Tissue.GLAND]


def test_drawn_tissue_class_gives_constant_label_shapes():
    recipe = emsim.load_recipe(emsim.Recipe(**create_scene_keys("gel", tissue_class={"values": ["gland", "tumour"]})))
    healthy_labels, tumour_labels = (compute_labels(expand_scene(recipe.draw(index)[0])) for index in range(2))
    assert not healthy_labels["tumour_present"] and tumour_labels["tumour_present"]
    assert all(healthy_labels[name].shape == label.shape for name, label in tumour_labels.items())
