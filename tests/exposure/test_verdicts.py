"""Tests of verdicts with passive resonators, tissue at the domain's boundary, whole-body phantoms and bursts."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import pyvista
from hypothesis import given
from hypothesis import strategies as st

import emsim
from emsim.core.constants import EPSILON_0, LIGHT_SPEED
from emsim.exposure.band_search import find_resonances, predict_peak
from emsim.exposure.conditions import Conditions
from emsim.exposure.mesh_metrics import ExposureMetrics
from emsim.exposure.standards.budget import Term
from emsim.exposure.standards.limits import Quantity, list_steady_limits
from tests.exposure.scenes import NUMERICAL_BUDGET, NUMERICAL_BUDGET_OPTIONS
from tests.support.paths import DATA_DIRECTORY
from tests.support.resonator_scenes import compare_with_reference, sample_resonator_scene
from tests.support.scenes import create_wire_dipole

pytestmark = pytest.mark.slow

SCENE_DIRECTORY = DATA_DIRECTORY / "exposure"
SYMMETRIC_SETTINGS = {"accuracy": "draft", "symmetry": {"x": "magnetic", "y": "electric"}}


def test_peak_is_found_at_passive_tag_resonance():
    """4.7 W/kg is from a long run with many frequencies at normal accuracy, and is accurate to about 10 %."""
    settings = {"accuracy": "draft", "mesh": {"refinement": 0.6, "margin_mm": 10, "absorber_cells": 4}}
    result = emsim.sar(SCENE_DIRECTORY / "passive-tag.toml", settings=settings, incident_mw=1000, second_mesh=False)
    assert result.peak_1g_w_kg == pytest.approx(4.7, rel=0.1) and result.mesh_statistics[0]["converged"]


@pytest.mark.parametrize("seed", [2, 3])
def test_random_resonator_never_passes_over_the_reference_limit(seed):
    for check in compare_with_reference(seed)["checks"]:
        assert check["verdict"] != "pass" and not check["doubts"]
        assert check["value"] == pytest.approx(check["reference_value"], rel=0.01)


def test_unconverged_resonator_is_inconclusive():
    scene = sample_resonator_scene(7)
    scene = scene.replace(mesh=scene.mesh.replace(max_steps=1500))
    result = emsim.sar(scene, incident_w_m2=1e-3, second_mesh=False)
    assert result.verdict == "inconclusive" and "the run did not converge" in result.inconclusive_reasons


def test_frequency_is_recorded_if_its_field_cannot_be_interpolated(monkeypatch):
    monkeypatch.setattr("emsim.simulation.exposure_assessment._MIN_RECORDED_COUNT", 2)
    metrics_by_run: list[ExposureMetrics] = []
    evaluate_cases = ExposureMetrics.evaluate_cases

    def record_metrics(*arguments):
        metrics_by_run.append(evaluate_cases(*arguments))
        return metrics_by_run[-1]

    monkeypatch.setattr(ExposureMetrics, "evaluate_cases", record_metrics)
    emsim.sar(sample_resonator_scene(8), second_mesh=False)
    assert metrics_by_run[0].list_convergence_failures() == ["the search of the band did not converge"]
    assert not metrics_by_run[-1].list_convergence_failures()


@given(st.floats(1.05, 1.95), st.floats(5, 300), st.floats(0.1, 10))
def test_band_search_finds_resonance_of_any_row(resonance_hz, quality_factor, height):
    def compute_power(frequencies_hz):
        return height / (1 + (2 * quality_factor * (frequencies_hz / resonance_hz - 1)) ** 2)

    band_hz, recorded_hz = np.linspace(1, 2, 4001), np.linspace(1, 2, 7)
    powers = np.column_stack([1 / band_hz, compute_power(band_hz)])
    selected_hz = np.union1d(recorded_hz, find_resonances(band_hz, powers, recorded_hz))
    assert compute_power(selected_hz).max() > height - 0.035 * max(height, 1)
    peak_hz, ratio = predict_peak(selected_hz, compute_power(selected_hz))
    assert (peak_hz, ratio * compute_power(selected_hz).max()) == pytest.approx((resonance_hz, height), rel=1e-6)


def compute_half_space_sar(mass_g, frequency_hz, permittivity_scale=1, conductivity_scale=1):
    """Return T·(1 - exp(-2αL)) / (ρL) in W/kg for 1 W/m², in the liquid of half-space.toml.

    T is the transmittance, α the attenuation constant in 1/m, L the cube's side in m and ρ the density in kg/m³.
    """
    omega, side_m = 2 * np.pi * frequency_hz, (mass_g * 1e-6) ** (1 / 3)
    refractive_index = np.sqrt(40 * permittivity_scale - 1.8j * conductivity_scale / (omega * EPSILON_0))
    transmittance = 1 - abs((1 - refractive_index) / (1 + refractive_index)) ** 2
    alpha = -refractive_index.imag * omega / LIGHT_SPEED
    return transmittance * (1 - np.exp(-2 * alpha * side_m)) / (1000 * side_m)


@pytest.mark.parametrize(("half_width_mm", "depth_mm"), [(12, 20), (2, 2)])
def test_half_space_labels_match_closed_form(half_width_mm, depth_mm):
    settings = {
        "objects[0].min_mm": [-half_width_mm, -half_width_mm, -depth_mm],
        "objects[0].max_mm": [half_width_mm, half_width_mm, 0],
        "plane_wave.polarisation": "y",
        "mesh": {f"{axis}_mm": np.linspace(-18, 18, 19).tolist() for axis in "xy" if depth_mm > 2},
    }
    labels = emsim.simulate(emsim.load_scene(SCENE_DIRECTORY / "half-space.toml", SYMMETRIC_SETTINGS | settings)).labels
    for mass_g in (1, 10):
        assert labels[f"sar_peak_{mass_g}g_w_kg"].item() == pytest.approx(compute_half_space_sar(mass_g, 2.45e9), 0.06)


def test_half_space_passes_and_its_map_has_no_peak_at_the_boundary(tmp_path):
    settings = SYMMETRIC_SETTINGS | {"plane_wave.polarisation": "y"}
    result = emsim.sar(
        SCENE_DIRECTORY / "half-space.toml",
        settings=settings,
        incident_w_m2=90,
        standards="icnirp",
        vtk=tmp_path / "sar.vtr",
    )
    assert result.verdict == "pass"
    assert result.peak_10g_w_kg == pytest.approx(90 * compute_half_space_sar(10, 2.45e9), rel=0.04)
    budget, expected_w_kg = result.metrics[Quantity.SAR_10G].budget, compute_half_space_sar(10, 2.45e9)
    corners_w_kg = [compute_half_space_sar(10, 2.45e9, *scales) for scales in product((0.95, 1.05), repeat=2)]
    assert budget.bounds[Term.TISSUE] == pytest.approx(max(corners_w_kg) / expected_w_kg - 1, rel=0.2)
    assert budget.bounds[Term.POSITION] == 0
    assert abs(90 * expected_w_kg / result.peak_10g_w_kg - 1) < budget.expanded_uncertainty
    assert pyvista.read(tmp_path / "sar.vtr")["sar_10g_w_kg"].max() == pytest.approx(result.peak_10g_w_kg, rel=0.01)


def test_margin_in_background_tissue_contains_10g_cube():
    arms, port = create_wire_dipole((0, 0, 0), length_mm=8)
    scene = emsim.Scene(
        solver="fdtd", accuracy="draft", frequencies={"values_ghz": [2.45]}, background="muscle", objects=arms,
        ports=[port], symmetry={"x": "magnetic", "y": "magnetic"}, fields={"frequencies_ghz": [2.45], "sar": True},
    )  # fmt: skip
    result, labels = emsim.sar(scene, incident_mw=1, **NUMERICAL_BUDGET), emsim.simulate(scene).labels
    assert result.verdict == "pass"
    assert labels["sar_peak_10g_w_kg"].item() == pytest.approx(1e3 * result.peak_10g_w_kg, rel=0.05)
    assert 0.7 * result.absorbed_w < 0.01 * result.peak_10g_w_kg < result.absorbed_w  # the cube contains the source
    with pytest.raises(emsim.EmsimError, match=r"mesh\.margin_mm"):
        emsim.simulate(scene.replace(mesh={"margin_mm": 5}))


def test_whole_body_phantom_has_conclusive_verdict():
    settings = {"mesh.refinement": 0.7, "symmetry.y": "electric"}
    whole_body_result, block_result = (
        emsim.sar(
            SCENE_DIRECTORY / "whole-block.toml",
            settings=settings,
            incident_mw=100,
            body_mass_kg=mass_kg,
            **NUMERICAL_BUDGET,
        )
        for mass_kg in (0.343, None)
    )
    assert whole_body_result.verdict == block_result.verdict == "pass"
    assert whole_body_result.facts()["whole_body_w_kg"] == pytest.approx(whole_body_result.absorbed_w / 0.343)
    assert (
        block_result.scale_metric(block_result.metrics[Quantity.SAR_10G])
        <= whole_body_result.peak_10g_w_kg
        < 0.1 * block_result.metrics[Quantity.SAR_10G].upper_bound
    )


def test_cropped_scan_is_a_truncated_phantom_unless_it_is_the_whole_body():
    scan = emsim.Voxels(labels=np.ones((8, 8, 8), np.uint8), voxel_mm=6, materials={1: "fat"})
    arms, port = create_wire_dipole((30, 21, 0), length_mm=50, gap_mm=3)
    scene = emsim.Scene(
        solver="fdtd", accuracy="draft", frequencies={"values_ghz": [2.45]}, objects=[scan, *arms], ports=[port],
        mesh={"cell_mm": 3.6},
    )  # fmt: skip
    reason = "the peak lies at the edge of a truncated phantom"
    assert reason in emsim.sar(scene, second_mesh=False).inconclusive_reasons
    assert reason not in emsim.sar(scene, second_mesh=False, body_mass_kg=0.1).inconclusive_reasons


def test_duty_cycle_requires_burst_duration_and_applies_burst_limits(cli):
    command = (
        "sar",
        SCENE_DIRECTORY / "burst.toml",
        "--incident-mw",
        1200,
        "--duty-cycle",
        0.0278,
        "--frequency-ghz",
        2.5,
    )
    command += (
        "--set",
        "symmetry={x='magnetic',y='electric'}",
        "--set",
        "mesh.refinement=0.7",
        *NUMERICAL_BUDGET_OPTIONS,
    )
    for standard in ("icnirp", "ieee"):
        assert "--burst-duration-s" in cli(*command, "--standard", standard, status=1)
    cli(*command, "--burst-duration-s", 10, "-o", "long.json", status=4)
    standards = json.loads(Path("long.json").read_text())["standards"]
    steady_check, burst_check = standards["icnirp"]["checks"]
    assert (steady_check["verdict"], burst_check["verdict"], standards["ieee"]["verdict"]) == ("pass", "fail", "pass")
    assert (burst_check["value"], burst_check["limit"]) == pytest.approx((0.26, 0.15), rel=0.05)
    cli(*command, "--burst-duration-s", 0.01, "--standard", "icnirp")


@given(st.floats(0.05, 500), st.floats(0.002, 0.99), st.sampled_from([("trunk", 0.72, 0.05), ("limb", 1.44, 0.025)]))
def test_burst_limit_is_for_the_worst_interval(duration_s, duty_cycle, region_parameters):
    region, energy_kj_kg, offset = region_parameters
    conditions = Conditions(duty_cycle=duty_cycle, burst_duration_s=duration_s, standards="icnirp", region=region)
    steady_limit, burst_limit = conditions.list_limits(np.array([2e9]))
    starts_s = np.arange(0, 360, duration_s / duty_cycle)
    ends_s = np.minimum(starts_s + duration_s, 360)
    on_times_s = np.cumsum(ends_s - starts_s)
    expected = (on_times_s / 1e3 / (energy_kj_kg * (offset + (1 - offset) * np.sqrt(ends_s / 360)))).max()
    assert conditions.compute_time_factor(burst_limit) / burst_limit.value == pytest.approx(expected)
    assert conditions.compute_time_factor(steady_limit) == pytest.approx(on_times_s[-1] / 360)


def test_burst_duration_is_not_required_where_no_limit_applies():
    for standard, frequency_hz in (("fcc", 2e9), ("icnirp", 3e8)):
        conditions = Conditions(duty_cycle=0.25, standards=standard)
        (limit,) = conditions.list_limits(np.array([frequency_hz]))
        assert conditions.compute_time_factor(limit) == pytest.approx(0.25)


def test_ear_has_the_head_limit_under_icnirp():
    actual = {
        standard: list_steady_limits(standard, "public", "ear")[0].value for standard in ("fcc", "icnirp", "ieee")
    }
    assert actual == {"fcc": 4, "icnirp": 2, "ieee": 4}
