"""Materials that scale another one. The reference is the unscaled material, or a table of its scaled values."""

import numpy as np
import pytest

import emsim
from emsim.fdtd.model import fit_materials
from emsim.materials.debye_fit import build_debye_basis
from emsim.simulation.expansion import expand_scene

FREQUENCIES_HZ = np.array([1e9, 3e9, 8e9])
SCALES = {"permittivity_scale": 1.1, "conductivity_scale": 0.9}


def scale_permittivity(name):
    permittivity = emsim.MATERIALS[name].compute_permittivity(FREQUENCIES_HZ)
    return 1.1 * permittivity.real + 0.9j * permittivity.imag


def create_scene(solver="mom", **materials):
    tables = {"solver": solver, "frequencies": {"values_ghz": [1, 3, 8]}, "accuracy": "draft", "materials": materials}
    if solver == "fdtd":
        return emsim.load_scene(
            tables | {"objects": [emsim.Sphere(material="sample", center_mm=(0, 0, 0), radius_mm=4)]}
        )
    disc = emsim.Circle(material="sample", center_mm=(0, 0), radius_mm=4)
    return emsim.load_scene(tables | {"objects": [disc], "probes": {"count": 2, "radius_mm": 40}})


@pytest.mark.parametrize("name", ["tumour", "gland-maximum", "skin", "fr4", "copper"])
def test_both_parts_are_scaled_at_every_frequency(name):
    material = emsim.Material(base=name, **SCALES)
    for item in (material, material.prepare_for_solver(), emsim.Material(base="fat", **SCALES).replace(base=name)):
        assert item.compute_permittivity(FREQUENCIES_HZ) == pytest.approx(scale_permittivity(name), rel=1e-12)
        assert item.density_kg_m3 == emsim.MATERIALS[name].density_kg_m3


def test_2d_result_equals_that_of_the_tabulated_values():
    permittivity = scale_permittivity("tumour")
    conductivity_s_m = -permittivity.imag * 2 * np.pi * FREQUENCIES_HZ * 8.854187817e-12
    table = {"frequencies_ghz": [1, 3, 8], "permittivity": permittivity.real, "conductivity_s_m": conductivity_s_m}
    result = emsim.simulate(create_scene(sample={"base": "Tumour", **SCALES}))
    assert result.s == pytest.approx(emsim.simulate(create_scene(sample={"table": table})).s, rel=1e-4)
    assert result.labels["tumour_present"]


def test_3d_fit_follows_the_scaled_values():
    layout = expand_scene(create_scene("fdtd", sample={"base": "tumour", **SCALES})).layout
    fit = fit_materials(layout)
    coefficients = fit.coefficients[list(layout.materials).index("sample")]
    fitted_permittivity = build_debye_basis(FREQUENCIES_HZ, fit.relaxation_times_s) @ coefficients
    assert fitted_permittivity == pytest.approx(scale_permittivity("tumour"), rel=0.02)


def test_a_material_follows_its_base_in_the_scene():
    scene = create_scene(Fatty={"permittivity": 5, "conductivity_s_m": 0.1}, sample={"base": "fatty", **SCALES})
    changed_scene = emsim.load_scene(scene, {"materials.fatty.permittivity": 10})
    assert changed_scene.materials["sample"].compute_permittivity(1e9).real == pytest.approx(11)
    assert changed_scene.material_roles.get_tissue_class("sample") == emsim.Tissue.FAT


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ({"base": "tumor"}, "materials.sample.base: unknown material 'tumor'. Did you mean 'tumour'"),
        ({"base": "sample"}, "materials.sample.base: 'sample' is itself derived"),
        ({"base": "tumour", "permittivity": 50}, "materials.sample.permittivity: is ambiguous"),
        ({"base": "tumour", "permittivity": 50, "conductivity_s_m": 1}, "materials.sample.base: is mixed"),
        ({"base": "fat", "permittivity_scale": 0.1}, "materials.sample.permittivity_scale: gives a relative permitt"),
        ({"base": "fat", "conductivity_scale": -1}, "materials.sample.conductivity_scale: should be greater"),
    ],
)
def test_invalid_derivation_names_the_key(definition, message):
    with pytest.raises(emsim.InputError, match=message):
        expand_scene(create_scene(sample=definition))
