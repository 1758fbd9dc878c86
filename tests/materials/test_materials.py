"""Built-in tissue properties, Debye fits and material overrides."""

import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emsim
from emsim import MATERIALS, Material, Pole
from emsim.materials.built_in import BREAST_CURVE_NAMES
from emsim.materials.debye_fit import build_debye_basis, fit_debye
from emsim.verification.exact import EPS0

BREAST_MATERIALS = tuple(MATERIALS[name] for name in ("fat-median", "gland-median", "tumour", "skin"))


def compute_permittivity_and_conductivity(material, frequency_hz):
    permittivity = material.compute_permittivity(frequency_hz)
    return permittivity.real, -2 * np.pi * frequency_hz * EPS0 * permittivity.imag


REFERENCE_VALUES = [
    *zip(BREAST_CURVE_NAMES, [1] * 8, [2.422, 4.075, 4.812, 7.617, 36.406, 48.836, 53.884, 66.719],
         [0.0031, 0.0279, 0.0458, 0.1030, 0.5636, 0.8851, 1.0031, 1.5789], strict=True),
    *zip(BREAST_CURVE_NAMES, [6] * 8, [2.381, 3.725, 4.393, 6.767, 32.649, 42.368, 46.724, 60.070],
         [0.0170, 0.1862, 0.2621, 0.5617, 3.5790, 5.3922, 6.1154, 7.2609], strict=True),
    ("tumour-low", 3, 49.37, 2.201), ("tumour", 3, 53.90, 2.452), ("tumour-high", 3, 57.85, 2.608),
    ("breast-mixed", 3, 37.89, 1.579),
]  # fmt: skip


@pytest.mark.parametrize(("name", "frequency_ghz", "permittivity", "conductivity"), REFERENCE_VALUES)
def test_breast_tissue_matches_reference_values(name, frequency_ghz, permittivity, conductivity):
    actual = compute_permittivity_and_conductivity(MATERIALS[name], frequency_ghz * 1e9)
    assert actual == pytest.approx((permittivity, conductivity), rel=3e-4, abs=6e-5)


def test_gabriel_tissues_reproduce_the_ifac_table(reference_data):
    material_names = {"skin_dry": "skin", "skin_wet": "skin-wet", "breast_fat": "breast-fat", "fat": "fat"}
    material_names |= {
        "muscle": "muscle",
        "blood": "blood",
        "bone_cortical": "bone-cortical",
        "bone_cancellous": "bone-cancellous",
    }
    with (reference_data / "tissues/ifac_tabulated_1-100GHz.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["tissue"] in material_names]
    assert len({row["tissue"] for row in rows}) >= 7
    for row in rows:
        actual = compute_permittivity_and_conductivity(
            MATERIALS[material_names[row["tissue"]]], float(row["frequency"])
        )
        assert actual == pytest.approx((float(row["relative_permitivity"]), float(row["conductivity"])), rel=1e-3)


def test_loss_tangent_and_table_evaluate_to_expected_permittivity():
    assert Material(permittivity=8, loss_tangent=0.1).compute_permittivity(3e9) == pytest.approx(8 - 0.8j)
    table = Material(table={"frequencies_ghz": [1, 3], "permittivity": [10, 20], "conductivity_s_m": [1, 2]})
    assert compute_permittivity_and_conductivity(table, 1.5e9) == pytest.approx((12.5, 1.25))


@pytest.mark.parametrize(
    ("band_hz", "max_pole_count"),
    [((1e9, 4e9), 2), ((2e9, 6e9), 2), ((1e9, 9e9), 3), ((8e9, 14e9), 2), ((0.5e9, 20e9), 4)],
)
def test_fit_meets_tolerance_and_reports_actual_error(band_hz, max_pole_count):
    frequencies_hz = np.linspace(*band_hz, 201)
    exact_spectra = np.array([material.compute_permittivity(frequencies_hz) for material in BREAST_MATERIALS])
    pole_counts = []
    for tolerance in (2e-2, 5e-3, 2e-3):
        fit = fit_debye(BREAST_MATERIALS, *band_hz, tolerance)
        relative_errors = np.abs(
            fit.coefficients @ build_debye_basis(frequencies_hz, fit.relaxation_times_s).T / exact_spectra - 1
        ).max(axis=1)
        assert relative_errors.max() <= 1.02 * tolerance
        assert relative_errors == pytest.approx(fit.max_relative_errors, rel=0.05)
        pole_counts.append(len(fit.relaxation_times_s))
    assert pole_counts == sorted(pole_counts) and pole_counts[1] <= max_pole_count


def test_fit_uses_minimum_pole_count():
    assert len(fit_debye((Material(permittivity=4, conductivity_s_m=1),), 1e9, 9e9, 1e-3).relaxation_times_s) == 0
    assert len(fit_debye(BREAST_MATERIALS, 2e9, 2e9, 1e-3).relaxation_times_s) == 0
    single_pole_fit = fit_debye((MATERIALS["axilla-skin"], MATERIALS["axilla-fat"]), 1e9, 20e9, 1e-3)
    assert single_pole_fit.relaxation_times_s == pytest.approx([13e-12], rel=1e-3)


def test_low_loss_fit_preserves_loss_tangent():
    fit = fit_debye((Material(permittivity=3.5, loss_tangent=0.003),), 1e9, 6e9, 5e-3)
    frequencies_hz = np.linspace(1e9, 6e9, 9)
    actual = build_debye_basis(frequencies_hz, fit.relaxation_times_s) @ fit.coefficients[0]
    assert -actual.imag / actual.real == pytest.approx(0.003, rel=0.06)


@given(st.floats(1, 60), st.floats(0, 3), st.floats(0, 70), st.floats(2, 300), st.floats(0, 0.3), st.floats(1.1, 8))
def test_cole_cole_fit_is_passive_and_within_tolerance(eps_inf, conductivity, delta, tau_ps, alpha, band_ratio):
    material = Material(
        permittivity=eps_inf, conductivity_s_m=conductivity, poles=[Pole(delta=delta, tau_ps=tau_ps, alpha=alpha)]
    )
    fit = fit_debye((material,), 1e9, band_ratio * 1e9, 5e-3)
    assert fit.coefficients.min() >= 0 and fit.coefficients[0, 0] >= 1
    assert fit.max_relative_errors[0] <= 5e-3


def load_material(name, settings, source="patch"):
    overrides = {f"materials.{name}.{key}": value for key, value in settings.items()}
    return emsim.load_scene(source, overrides).materials[name]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("fr4", {"permittivity": 4.5}),
        ("ro4003", {"loss_tangent": 0.01}),
        ("copper", {"conductivity_s_m": 1e7}),
        ("tumour", {"density_kg_m3": 1100}),
    ],
)
def test_built_in_material_override_preserves_other_properties(name, settings):
    assert load_material(name, settings) == MATERIALS[name].replace(**settings)


def test_preset_material_override_preserves_other_properties():
    settings = {"phantom": {"preset": "axilla-frustum"}, "materials.study-fat.permittivity": 9}
    expected = emsim.load_scene("axilla-frustum").materials["study-fat"].replace(permittivity=9)
    assert emsim.load_scene("patch", settings).materials["study-fat"] == expected


@pytest.mark.parametrize("key", ["permittivity", "conductivity_s_m", "loss_tangent"])
def test_partial_override_of_dispersive_material_is_rejected(key):
    with pytest.raises(emsim.EmsimError, match=rf"materials\.tumour\.{key}: is ambiguous"):
        load_material("tumour", {key: 2})


def test_complete_definition_replaces_built_in_material():
    definition = {"permittivity": 57, "conductivity_s_m": 0}
    assert load_material("tumour", definition) == Material(**definition)


def test_fit_error_above_max_fit_error_is_rejected():
    table = {"frequencies_ghz": [1, 4], "permittivity": [4, 3.2], "conductivity_s_m": [0, 0]}
    settings = {"materials.substrate": {"table": table}, "accuracy": "draft"}
    with pytest.raises(emsim.EmsimError, match=r"materials\.substrate: is not causal.*max_fit_error is 0\.03"):
        emsim.info("patch", settings=settings)
    summary = emsim.info("patch", settings=settings | {"materials.substrate.max_fit_error": 0.1})
    assert 0.03 < summary["material_fit_error"] < 0.1


def test_sampled_preset_material_override_preserves_other_properties():
    overrides = {"Coupling-Liquid": {"values": [{"permittivity": 12}, {"permittivity": 14}]}}
    recipe = emsim.Recipe(
        solver="fdtd", frequencies={"values_ghz": [1]}, phantom={"preset": "breast-dense"}, materials=overrides
    )
    expected = emsim.load_scene("breast-dense").materials["coupling-liquid"].replace(permittivity=14)
    assert list(recipe.draw(1)[0].materials.values()) == [expected]
