"""Tests of the materials' thermal properties and of their sources."""

import numpy as np
import pytest

import emsim
from emsim.core.errors import InputError
from emsim.materials.thermal_data import THERMAL_KEYS
from emsim.simulation.expansion import expand_scene
from emsim.thermal.properties import compute_thermal_coefficients, require_thermal_properties

GEL = {"permittivity": 50, "conductivity_s_m": 1, "tissue": True, "density_kg_m3": 1000}


def build_layout(name, definition=None):
    tables = {
        "solver": "fdtd",
        "frequencies": {"values_ghz": [1]},
        "materials": {name: definition} if definition else {},
        "objects": [
            {"shape": "sphere", "material": name, "center_mm": [0, 0, 0], "radius_mm": 10},
            {"shape": "sphere", "material": "fr4", "center_mm": [30, 0, 0], "radius_mm": 10},
        ],
        "plane_wave": {"direction": "+x", "polarisation": "z"},
    }
    return expand_scene(emsim.load_scene(tables)).layout


def test_every_built_in_tissue_has_properties_with_a_source():
    for name, material in emsim.MATERIALS.items():
        if material.tissue:
            ((row_name, row),) = require_thermal_properties(build_layout(name)).items()
            assert row_name == name and "scene" not in row["source"]
            assert all(row[key] == getattr(material, key) > 0 for key in THERMAL_KEYS)


@pytest.mark.parametrize(
    ("name", "definition", "perfusion_w_m3k", "source_text"),
    [
        ("wet", {"base": "muscle", "conductivity_scale": 1.1}, 2535, "V5.0: muscle"),
        ("muscle", {"perfusion_w_m3k": 0}, 0, "muscle; perfusion_w_m3k is given in the scene"),
        ("muscle", {"thermal_base": "skin"}, 7466, "V5.0: skin"),
        ("wet", {"base": "muscle", "thermal_base": "Skin"}, 7466, "V5.0: skin"),
        ("gel", GEL | {"thermal_base": "muscle"}, 2535, "V5.0: muscle"),
        ("gel", GEL | dict(zip(THERMAL_KEYS, (0.6, 4000, 0), strict=True)), 0, "Given in the scene"),
    ],
)
def test_source_follows_the_values(name, definition, perfusion_w_m3k, source_text):
    row = require_thermal_properties(build_layout(name, definition))[name]
    assert row["perfusion_w_m3k"] == perfusion_w_m3k and row["source"].endswith(source_text)


@pytest.mark.parametrize("name", ["gel", "muscle"])
def test_tissue_without_properties_is_refused_by_name(name):
    with pytest.raises(InputError, match=f"materials.{name}: is tissue, but lacks heat_capacity_j_kgk, perfusion"):
        require_thermal_properties(build_layout(name, GEL | {"thermal_conductivity_w_mk": 0.5}))


def test_unknown_thermal_base_is_refused():
    with pytest.raises(InputError, match=r"thermal_base.*Did you mean 'muscle'"):
        build_layout("gel", GEL | {"thermal_base": "musle"})


def test_mixed_breast_tissue_lies_between_fat_and_gland():
    layout = expand_scene(emsim.load_scene("breast-scattered")).layout
    perfusions_w_m3k = compute_thermal_coefficients(layout).perfusions_w_m3k
    is_transitional = layout.tissue_classes == emsim.Tissue.TRANSITIONAL
    assert perfusions_w_m3k[is_transitional] == pytest.approx(np.linspace(2710, 9877, is_transitional.sum()))
