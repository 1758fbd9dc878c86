"""Tests of scans, sweeps and simultaneous sources, against sums of separately solved maps, and of the exemptions."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emsim
from emsim.exposure.conditions import Conditions
from emsim.exposure.drive import Drive
from emsim.exposure.standards.exemptions import list_exemptions
from tests.exposure.scenes import create_dipole_scene


def average_sum(results, weights, mass_g=1):
    """Return the peak average of the weighted sum of the local SAR of `results`, which share one mesh."""
    sar_map = results[0].sar_map
    local_w_kg = sum(weight * result.sar_map.local_w_kg for result, weight in zip(results, weights, strict=True))
    return emsim.exposure.average_sar(
        local_w_kg, sar_map.density_kg_m3, list(map(np.diff, sar_map.lines_mm)), mass_g
    ).peak


@pytest.fixture(scope="module")
def port_results():
    """Each port of a pair of dipoles alone, at 1 W accepted."""
    options = {"frequency_ghz": 1, "accepted_mw": 1000, "second_mesh": False}
    return [
        emsim.sar(create_dipole_scene(-12, 12), excitation=excitation, **options) for excitation in ((1, 0), (0, 1))
    ]


@pytest.mark.slow
def test_antennas_in_turn_add_by_their_dwell_times(port_results):
    options = {"frequency_ghz": 1, "accepted_mw": 1000, "second_mesh": False, "temperature": True}
    result = emsim.sar(create_dipole_scene(-12, 12), dwell_s=(30, 10), **options)
    assert result.peak_1g_w_kg == pytest.approx(average_sum(port_results, (0.75, 0.25)), rel=1e-3)
    assert result.absorbed_w == pytest.approx(
        np.dot([item.absorbed_w for item in port_results], (0.75, 0.25)), rel=1e-4
    )
    checks = {check.limit.key: check for check in result.checks if check.limit.standard == "ieee"}
    assert checks["peak_10g_w_kg"].value == pytest.approx(result.peak_10g_w_kg)  # 360 s hold whole cycles
    assert checks["burst_peak_10g_kj_kg"].value == pytest.approx(1e-4 * port_results[0].peak_10g_w_kg, rel=0.01)
    assert result.temperature.heat_flows_w["absorbed"] == pytest.approx(result.absorbed_w, rel=1e-3)
    assert 1.001 < result.temperature_history.peak_c / result.peak_temperature_rise_c < 1.2


@pytest.mark.slow
def test_views_in_turn_add_on_a_common_mesh():
    scan = {"kind": "scan", "antenna": create_dipole_scene(0).antennas[0].design, "facing": (0, 0, -1)}
    scene = create_dipole_scene(array=scan | {"path_mm": [(-12, 0, 8), (12, 0, 8)]})
    options = {"frequency_ghz": 1, "second_mesh": False}
    views = [emsim.sar(scene, settings={"array.path_mm": [point]}, **options) for point in scene.array.path_mm]
    result = emsim.sar(scene, dwell_s=1, **options)
    assert result.peak_10g_w_kg == pytest.approx(average_sum(views, (0.5, 0.5), 10), rel=0.03)
    assert result.facts()["tissues"]["muscle"]["absorbed_w"] == pytest.approx(views[0].absorbed_w, rel=1e-3)
    assert result.peak_10g_w_kg < 0.8 * views[0].peak_10g_w_kg and result.setup["cycle_s"] == 2


@pytest.mark.slow
def test_sweep_of_many_points_matches_mean_of_recorded_frequencies():
    scene = create_dipole_scene(0, frequencies={"start_ghz": 0.8, "stop_ghz": 1.4, "count": 61})
    scene = scene.replace(symmetry={"x": "magnetic", "y": "electric"})
    result = emsim.sar(scene, sweep_duration_s=0.01, second_mesh=False)
    recorded = emsim.sar(scene, frequency_ghz=np.linspace(0.8, 1.4, 61), second_mesh=False)
    assert len(result.spectrum["frequency_ghz"]) < 30
    assert result.absorbed_w == pytest.approx(recorded.spectrum["absorbed_w"].mean(), rel=0.02)
    assert result.peak_10g_w_kg == pytest.approx(recorded.spectrum["peak_10g_w_kg"].mean(), rel=0.03)


@pytest.mark.slow
def test_sources_on_both_sides_of_6_ghz_add_their_ratios(cli, tmp_path):
    create_dipole_scene(
        frequencies={"values_ghz": [5.5, 6.5]},
        objects=[emsim.Box(material="fat", min_mm=(-16, -12, -20), max_mm=(16, 12, 0))],
        antennas=[{"design": emsim.Dipole(length_mm=20, gap_mm=4), "center_mm": (x_mm, 0, 6)} for x_mm in (-6, 6)],
        mesh={"cell_mm": 2.4, "margin_mm": 6, "absorber_cells": 4},
    ).to_toml(tmp_path / "pair.toml")

    def assess(*options):
        cli("sar", "pair.toml", "--no-second-mesh", "-o", "result.json", *options, status=5)
        return json.loads((tmp_path / "result.json").read_text())

    alone = [
        assess("--excitation", excitation, "--frequency-ghz", frequency_ghz, "--incident-mw", power_mw)
        for excitation, frequency_ghz, power_mw in (("1,0", 5.5, 30), ("0,1", 6.5, 10))
    ]
    summary = assess("--source", "1:5.5:30", "--source", "2:6.5:10")
    for name, standard in summary["standards"].items():
        ratios = [check["value"] / check["limit"] for item in alone for check in item["standards"][name]["checks"]]
        assert standard["source_ratios"] == pytest.approx(ratios, rel=0.01)
        assert standard["total_exposure_ratio"] == pytest.approx(sum(ratios), rel=0.01)
        assert standard["checks"][-1]["quantity"] == "summed_ratio"
        assert standard["checks"][-1]["value"] == pytest.approx(sum(ratios), rel=0.02)


@given(st.integers(0, 10**6))
def test_scan_checks_bound_every_interval_of_the_true_sequence(seed):
    """One position receives a random power from each port. The sequence is integrated in steps of 1 s."""
    rng = np.random.default_rng(seed)
    dwells_s, powers = rng.integers(1, 60, 4), rng.uniform(0, 1, 4) ** 4
    burst_s, pause_s = rng.integers(1, 200), rng.choice([0, rng.integers(1, 200)])
    conditions = Conditions(
        dwell_s=dwells_s.tolist(),
        burst_duration_s=burst_s,
        duty_cycle=burst_s / (burst_s + pause_s),
        standards="icnirp",
    )
    drive = Drive.from_conditions(conditions, list("abcd"), 1, np.array([2e9]))
    scan = drive.build_scan(dwells_s @ powers / dwells_s.sum() / powers.max())
    is_on = np.arange(20_000) % (burst_s + pause_s) < burst_s
    energies = np.cumsum(is_on * np.repeat(powers, dwells_s)[np.cumsum(is_on) % dwells_s.sum()])
    intervals_s = np.arange(1, 361)
    max_energies = np.array([(energies[length:] - energies[:-length]).max() for length in intervals_s])
    max_ratio = (max_energies / (720 * (0.05 + 0.95 * np.sqrt(intervals_s / 360)))).max()
    steady_ratio, burst_ratio = (
        powers.max() * conditions.compute_time_factor(limit, scan) / limit.value
        for limit in conditions.list_limits(np.array([2e9]), scan)
    )
    assert max_energies[-1] / 720 <= steady_ratio * (1 + 1e-9)
    assert max_ratio * (1 - 1e-9) <= burst_ratio < 2 * max_ratio


@pytest.mark.parametrize(
    ("frequency_ghz", "distance_mm", "expected_mw"),
    [(2.45, 5, [1, 2.74, 9.58]), (0.915, 10, [1, 22.6, 31.4]), (2.45, 300, [1, 3060, 0]), (2.45, 4, [1, 0, 0]),
     (7, 10, [1, 0, 0])],
)  # fmt: skip
def test_exemption_thresholds(frequency_ghz, distance_mm, expected_mw):
    exemptions = list_exemptions([(np.array([1e9 * frequency_ghz]), 1)], 2, distance_mm, "trunk")
    assert [item.threshold_mw or 0 for item in exemptions] == pytest.approx(expected_mw, rel=3e-3)
    assert [item.applies for item in exemptions] == [False, *map(bool, expected_mw[1:])]


def test_exemption_of_several_sources_adds_their_ratios():
    sources = [(np.array([2.45e9]), 0.5), (np.array([0.915e9]), 0.5)]
    exemption = list_exemptions(sources, 7, 10, "trunk")[1]
    assert 7 / exemption.threshold_mw == pytest.approx(3.5 / 10.3 + 3.5 / 22.6, rel=5e-3)
    assert exemption.max_gain_dbi == pytest.approx(2.15 + 10 * np.log10(exemption.threshold_mw / 7))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--dwell-s 1 --dwell-s 2", "2 times for 1 ports"),
        ("--dwell-s 1 --excitation 1@0", "in turn"),
        ("--source 2:2.45:1", "names port 2"),
        ("--source 1:9:1", "outside"),
        ("--source 1:2.45", "PORT:GHZ:MW"),
        ("--source 1:2.45:1 --incident-mw 1", "their own frequencies and powers"),
        ("--heating-duration-s 5", "without temperature"),
        ("--temperature --set materials.block={permittivity=5,tissue=true,density_kg_m3=1}", "materials.block"),
        ("--vary standoff_mm=1,2", "no antenna that is placed by standoff_mm"),
        ("--vary mesh.cell_mm=1:2:2000", "the limit is 1,000"),
        ("--vary mesh.cell_mm=1,2 --vary mesh.cell_mm=3", "more than once"),
        ("--vary mesh.cell_mm=1,-2", "mesh.cell_mm"),
        ("--count 2 --sample 0", "one of the two"),
        ("--set objects[0].min_mm[0]={uniform=[0,1]}", "--count"),
    ],
)
def test_invalid_drive_or_worst_case_is_rejected(cli, arguments, expected_message):
    assert expected_message in cli("sar", "dipole-on-block", *arguments.split(), status=1)
