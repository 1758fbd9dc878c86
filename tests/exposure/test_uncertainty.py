"""Tests of the uncertainty budget, against separate solves of the perturbed scenes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emsim
from emsim.exposure.perturbations import extend_domain, raise_tissue_permittivity, scale_tissue
from emsim.exposure.standards.budget import Budget, Term
from emsim.exposure.standards.limits import Quantity
from emsim.exposure.standards.verdict import ExposureMetric, select_max_metric
from emsim.fdtd.mesh.generation import make_grid
from emsim.geometry.translation import translate_geometry
from emsim.simulation.expansion import expand_scene
from tests.exposure.scenes import create_dipole_scene


def test_bounds_combine_as_rectangular_distributions():
    """The expanded uncertainty of four independent uniform errors covers 95 % of their sum."""
    bounds = {Term.MESH: 0.04, Term.POSITION: 0.05, Term.TISSUE: 0.03, Term.BOUNDARIES: 0.04}
    errors = np.random.default_rng(0).uniform(-1, 1, (100_000, 4)) @ list(bounds.values())
    assert Budget(bounds).standard_uncertainty == pytest.approx(errors.std(), rel=0.01)
    assert 0.95 < np.mean(abs(errors) < Budget(bounds).expanded_uncertainty) < 0.97
    assert Budget({Term.TISSUE: 0.03}).expanded_uncertainty == np.inf


@given(st.lists(st.tuples(st.floats(0.5, 1), st.floats(0.01, 1), st.floats(0, 0.15)), min_size=1, max_size=5))
def test_maximum_has_the_highest_upper_bound_of_its_cases(rows):
    metrics = [
        ExposureMetric(value, Budget({Term.MESH: bound}, excess), 1e9, (0, 0, 0), 10, "", (1,), ())
        for value, bound, excess in rows
    ]
    max_metric = select_max_metric(metrics)
    assert max_metric.value == max(metric.value for metric in metrics)
    assert max_metric.upper_bound == pytest.approx(max(metric.upper_bound for metric in metrics))


@pytest.mark.parametrize(
    "definition",
    [
        {"base": "skin", "permittivity_scale": 0.9, "conductivity_scale": 1.2},
        {"permittivity": 40, "conductivity_s_m": 0.5, "loss_tangent": 0.2},
        {"table": {"frequencies_ghz": [0.5, 2], "permittivity": [50, 45], "conductivity_s_m": [0.7, 1.4]}},
    ],
)
def test_tissue_perturbations_change_only_the_stated_property(definition):
    material = definition | {"tissue": True, "density_kg_m3": 1000}
    layout = expand_scene(create_dipole_scene(0, materials={"gel": material}, background="gel")).layout
    original, scaled, raised = (
        complex(item.materials["gel"].compute_permittivity(1e9))
        for item in (layout, scale_tissue(layout, 1.05), raise_tissue_permittivity(layout, 1.05))
    )
    assert (scaled, raised) == pytest.approx((1.05 * original, original + 0.05 * original.real))


def test_extended_domain_keeps_its_lines_and_gains_a_quarter_wavelength():
    layout = expand_scene(create_dipole_scene(0)).layout
    grid = make_grid(layout)
    extended_grid, interior_mm = extend_domain(layout, grid), grid.get_interior_bounds()
    assert np.abs(extended_grid.get_interior_bounds() - interior_mm).min() >= 299.79 / 4
    for lines, extended_lines, (low_mm, high_mm) in zip(grid.lines, extended_grid.lines, interior_mm.T, strict=True):
        assert np.array_equal(*(item[(low_mm <= item) & (item <= high_mm)] for item in (lines, extended_lines)))


def test_translated_geometry_matches_moved_shape():
    offset_mm, axis_mm = np.array([1.0, -2, 0.5]), np.linspace(-9, 9, 20)
    translated = translate_geometry(emsim.Sphere(material="fat", center_mm=(0, 0, 0), radius_mm=6), offset_mm)
    expected = emsim.Sphere(material="fat", center_mm=offset_mm.tolist(), radius_mm=6)
    assert np.array_equal(*(item.rasterise_mask(axis_mm, axis_mm, axis_mm) for item in (translated, expected)))
    assert np.array_equal(translated.get_bounds(), expected.get_bounds())


@pytest.mark.slow
def test_budget_matches_separate_solves_and_costs_under_five_runs():
    scene = create_dipole_scene(0, symmetry={"x": "magnetic", "y": "electric"})
    scene = scene.replace(mesh=scene.mesh.replace(cell_mm=2.4))

    def solve_peak(settings):
        return emsim.sar(scene, settings=settings, frequency_ghz=1, second_mesh=False).peak_10g_w_kg

    result = emsim.sar(scene, frequency_ghz=1, position_tolerance_mm=0.5, device_tolerance=0.07)
    bounds = result.metrics[Quantity.SAR_10G].budget.bounds
    farther_w_kg = solve_peak({"antennas[0].center_mm[2]": 10})
    assert bounds[Term.POSITION] == pytest.approx((result.peak_10g_w_kg / farther_w_kg) ** (0.5 / 2) - 1, rel=0.2)
    corner_changes = [
        solve_peak({"materials.muscle": {"permittivity_scale": 1.05, "conductivity_scale": scale}})
        / result.peak_10g_w_kg
        - 1
        for scale in (0.95, 1.05)
    ]
    assert bounds[Term.TISSUE] == pytest.approx(np.abs(corner_changes).max(), rel=0.2)
    assert set(bounds) == set(Term) and bounds[Term.DEVICE] == 0.07
    update_counts = {row["run"]: row["cells"] * row["steps"] for row in result.mesh_statistics}
    assert len(update_counts) == 6 and sum(update_counts.values()) < 5 * update_counts["main mesh"]
