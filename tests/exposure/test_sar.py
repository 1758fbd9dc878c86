"""Tests of exposure against exact solutions and published targets, and of the rules of the verdict."""

import csv
import json

import numpy as np
import pytest
import pyvista

import emsim
from emsim.exposure.standards.limits import Quantity, list_steady_limits
from emsim.simulation.exposure_runs import ViewSolver
from emsim.verification import exact
from tests.exposure.scenes import NUMERICAL_BUDGET_OPTIONS
from tests.support.scenes import compute_permittivities, create_wire_dipole

pytestmark = pytest.mark.slow

LATERAL_SIDES = ("-x", "+x", "-y", "+y")
DRAFT_SETTINGS = {"accuracy": "draft"}
DRAFT_ARGUMENTS = (
    "dipole-on-block",
    "--set",
    "accuracy=draft",
    "--set",
    "symmetry.z=electric",
    "--frequency-ghz",
    2.45,
    *NUMERICAL_BUDGET_OPTIONS,
)


@pytest.mark.parametrize(("frequency_mhz", "spacing_mm", "tolerance"), [(3700, 10, 0.05)])
def test_system_check_dipoles_match_published_targets(reference_data, frequency_mhz, spacing_mm, tolerance):
    """Each dipole takes up to a minute, so only benchmarks/system_check.py runs the other rows."""
    with (reference_data / "sar/dipole_flat_phantom_targets.csv").open() as file:
        target = next(
            row
            for row in csv.DictReader(file)
            if [row["frequency_mhz"], row["spacing_mm"]] == [str(frequency_mhz), str(spacing_mm)]
        )
    settings = {"frequency_mhz": frequency_mhz, "spacing_mm": spacing_mm}
    result = emsim.sar("sar-system-check", settings=settings, accepted_mw=1000, second_mesh=False)
    assert result.peak_1g_w_kg == pytest.approx(float(target["sar_1g_per_w"]), rel=tolerance)
    assert result.peak_10g_w_kg == pytest.approx(float(target["sar_10g_per_w"]), rel=tolerance)


def test_dipole_on_block_matches_openems(reference_data):
    reference = json.loads((reference_data / "openems/dipole_0.67.json").read_text())["results"]
    settings = {"symmetry": {"y": "magnetic", "z": "electric"}}
    result = emsim.sar(
        "dipole-on-block", settings=settings, frequency_ghz=2.45, accepted_mw=10, second_mesh=False
    ).facts()
    assert 100 * result["peak_1g_w_kg"] == pytest.approx(reference["iec62704_1g"], rel=0.05)
    assert 100 * result["peak_10g_w_kg"] == pytest.approx(reference["iec62704_10g"], rel=0.05)
    assert 100 * result["absorbed_w"] == pytest.approx(reference["absorbed_over_accepted"], rel=0.05)
    assert result["tissues"]["block"]["mass_g"] == pytest.approx(24 * 42 * 66 / 1e3, rel=1e-4)
    assert result["tissues"]["block"]["absorbed_w"] == pytest.approx(result["absorbed_w"], rel=1e-4)


def test_dispersive_sphere_absorption_matches_mie_series():
    scene = emsim.Scene(
        solver="fdtd", frequencies={"values_ghz": [1, 1.5, 2]}, plane_wave={"direction": "+x", "polarisation": "z"},
        objects=[emsim.Sphere(material="muscle", center_mm=(0, 0, 0), radius_mm=15)],
        symmetry={"y": "magnetic", "z": "electric"},
    )  # fmt: skip
    result = emsim.sar(scene, frequency_ghz=[1, 1.5, 2], second_mesh=False)
    expected = [
        exact.compute_sphere_absorption_m2([0.015], compute_permittivities(["muscle", "air"], hz), hz)
        for hz in (1e9, 1.5e9, 2e9)
    ]
    assert result.spectrum["absorbed_w"] == pytest.approx(expected, rel=0.02)
    assert result.sar_map.tissue_statistics["muscle"]["mass_g"] == pytest.approx(
        1.09e-3 * 4 / 3 * np.pi * 15**3, rel=2e-3
    )


def test_layered_sphere_absorption_matches_mie_series():
    """The couplings at the fat's two surfaces dissipate a part of its loss."""
    radii_mm, names = [12, 13.5, 14], ["muscle", "fat-median", "skin"]
    spheres = [
        emsim.Sphere(material=name, center_mm=(0, 0, 0), radius_mm=radius_mm)
        for name, radius_mm in zip(names, radii_mm, strict=True)
    ]
    scene = emsim.Scene(
        solver="fdtd", frequencies={"values_ghz": [1]}, plane_wave={"direction": "+x", "polarisation": "z"},
        objects=spheres[::-1], symmetry={"y": "magnetic", "z": "electric"},
    )  # fmt: skip
    result = emsim.sar(scene, second_mesh=False)
    expected = exact.compute_sphere_absorption_m2(
        np.multiply(radii_mm, 1e-3), compute_permittivities([*names, "air"], 1e9), 1e9
    )
    assert result.spectrum["absorbed_w"] == pytest.approx([expected], rel=0.02)


def test_absorbed_power_density_matches_layered_slab_transmittance():
    slab = emsim.Slab(size_mm=(2, 2), depth_mm=14, unbounded=(*LATERAL_SIDES, "-z"))
    lines_mm = np.arange(-18, 19.0)
    scene = emsim.Scene(
        solver="fdtd", frequencies={"values_ghz": [7]}, phantom=slab, plane_wave={},
        symmetry={"x": "electric", "y": "magnetic"}, mesh={"x_mm": lines_mm, "y_mm": lines_mm},
    )  # fmt: skip
    result = emsim.sar(scene, incident_w_m2=10, second_mesh=False)
    reflection = exact.compute_stack_reflection(
        compute_permittivities(["skin", "breast-fat", "breast-gland"], 7e9), [2e-3, 8e-3], 7e9
    )
    summary = result.facts()
    for key in ("absorbed_4cm2_w_m2", "absorbed_1cm2_w_m2"):
        assert summary[key] == pytest.approx(10 * (1 - abs(reflection) ** 2), rel=0.02)
    assert result.verdict == "inconclusive" and result.inconclusive_reasons == [
        "no second mesh gave the numerical error"
    ]


def test_incident_power_density_matches_free_space_dipole():
    """Broadside, a half-wave dipole gives 1.64·P / (4πr²), with r between the distances to its centre and its tip."""
    block = emsim.Box(material="fat", min_mm=(40, -16, -16), max_mm=(52, 16, 16))
    arms, port = create_wire_dipole((0, 0, 0), length_mm=21.6, radius_mm=0.1, gap_mm=1, impedance_ohm=72)
    scene = emsim.Scene(
        solver="fdtd", frequencies={"values_ghz": [6.5]}, objects=[block, *arms], ports=[port],
        symmetry={"y": "magnetic", "z": "electric"},
    )  # fmt: skip
    y, z = np.meshgrid(*[np.linspace(-9.5, 9.5, 20)] * 2)
    r = np.sqrt(40.5**2 + y**2 + z**2)
    pattern = np.cos(np.pi / 2 * z / r) ** 2 / (1 - (z / r) ** 2)
    expected = np.mean(1.64 * pattern / (4 * np.pi * (r**2 + 10.8**2 / 2) * 1e-6))
    result = emsim.sar(scene, second_mesh=False)
    assert result.facts()["incident_4cm2_w_m2"] == pytest.approx(expected, rel=0.04)
    assert {check.limit.quantity for check in result.checks} == {Quantity.INCIDENT_4CM2, Quantity.ABSORBED_4CM2}


@pytest.fixture(scope="module")
def dipole_pair_scene():
    block = emsim.Box(material="muscle", min_mm=(0, -32, -30), max_mm=(26, 32, 30))
    antennas = [create_wire_dipole((-9, y, 0), length_mm=length_mm) for y, length_mm in ((-5, 52), (6, 48))]
    return emsim.Scene(
        solver="fdtd", frequencies={"values_ghz": [2.45]}, ports=[port for _, port in antennas], **DRAFT_SETTINGS,
        objects=[block, *(arm for arms, _ in antennas for arm in arms)], symmetry={"z": "electric"},
        mesh={"cell_mm": 3},
    )  # fmt: skip


@pytest.mark.parametrize(("power_option", "amplitudes"), [("incident_mw", (1, 1)), ("accepted_mw", (1, -0.5j))])
def test_worst_case_is_attained_and_bounds_other_excitations(dipole_pair_scene, power_option, amplitudes):
    options = {"second_mesh": False, power_option: 100}
    worst_case = emsim.sar(dipole_pair_scene, **options)
    assert len(worst_case.metrics_by_case) == 3 and worst_case.peak_1g_w_kg > 1.1 * worst_case.scale_metric(
        worst_case.metrics_by_case["port 1"][Quantity.SAR_1G]
    )
    reproduced_case = emsim.sar(
        dipole_pair_scene, excitation=worst_case.metrics[Quantity.SAR_10G].amplitudes, **options
    )
    assert reproduced_case.peak_10g_w_kg == pytest.approx(worst_case.peak_10g_w_kg, rel=1e-4)
    fixed_case = emsim.sar(dipole_pair_scene, excitation=amplitudes, **options)
    assert fixed_case.peak_1g_w_kg <= worst_case.peak_1g_w_kg and fixed_case.absorbed_w <= worst_case.absorbed_w


def test_given_excitation_matches_feed_network(dipole_pair_scene):
    shared_feed_scene = dipole_pair_scene.replace(
        ports=[dipole_pair_scene.ports[0].replace(feed="a"), dipole_pair_scene.ports[1].replace(feed="a", weight=-0.5)]
    )
    excitation_result = emsim.sar(dipole_pair_scene, excitation=(1, -0.5), second_mesh=False)
    assert emsim.sar(shared_feed_scene, second_mesh=False).peak_1g_w_kg == pytest.approx(
        excitation_result.peak_1g_w_kg, rel=0.04
    )


def test_band_search_finds_resonance_between_sampled_frequencies():
    settings = {
        "frequencies": {"start_ghz": 1, "stop_ghz": 4, "count": 2},
        "ports[0].impedance_ohm": 3,
    } | DRAFT_SETTINGS
    settings |= {"symmetry": {"y": "magnetic", "z": "electric"}, "mesh.cell_mm": 2.5}
    result = emsim.sar("dipole-on-block", settings=settings, second_mesh=False)
    dense_result = emsim.sar(
        "dipole-on-block", settings=settings, frequency_ghz=np.linspace(2.3, 2.7, 11), second_mesh=False
    )
    assert result.peak_1g_w_kg == pytest.approx(dense_result.peak_1g_w_kg, rel=0.02)


def test_exit_status_matches_verdict(cli, monkeypatch):
    cached_results, solve_view = [], ViewSolver.solve_view

    def solve_view_once(solver, view):  # every command below needs the same fields
        if not cached_results:
            cached_results.append((solve_view(solver, view), vars(solver)))
        solver._metrics = cached_results[0][1]["_metrics"]
        return cached_results[0][0]

    monkeypatch.setattr(ViewSolver, "solve_view", solve_view_once)
    summary = json.loads(cli("sar", *DRAFT_ARGUMENTS, "--json"))
    max_power_mw, limit_power_mw = summary["largest_power"]["incident_mw"], 1600 / summary["peak_1g_w_kg"]
    assert summary["verdict"] is None and 0.7 * limit_power_mw < max_power_mw < 0.98 * limit_power_mw
    assert "pass" in cli("sar", *DRAFT_ARGUMENTS, "--incident-mw", 0.999 * max_power_mw)
    assert "inside the numerical error" in cli(
        "sar", *DRAFT_ARGUMENTS, "--incident-mw", 0.99 * limit_power_mw, status=5
    )
    assert "fail" in cli("sar", *DRAFT_ARGUMENTS, "--incident-mw", 2 * limit_power_mw, status=4)
    for relaxing_options in (
        ("--duty-cycle", 0.25, "--burst-duration-s", 0.01),
        ("--population", "occupational"),
        ("--region", "extremity"),
    ):
        cli("sar", *DRAFT_ARGUMENTS, "--incident-mw", 2 * limit_power_mw, *relaxing_options)
    cli("sar", *DRAFT_ARGUMENTS, "--incident-mw", 2 * limit_power_mw, "--region", "limb", status=4)
    assert "whole_body_w_kg" in cli(
        "sar", *DRAFT_ARGUMENTS, "--incident-mw", max_power_mw / 2, "--body-mass-kg", 60, "--standard", "icnirp"
    )
    cli(
        "sar",
        *DRAFT_ARGUMENTS,
        "--incident-mw",
        2 * limit_power_mw,
        "--body-mass-kg",
        0.1,
        "--region",
        "extremity",
        status=4,
    )


@pytest.mark.parametrize(
    ("setting", "expected_reason"),
    [
        ("mesh.max_steps=300", "did not converge"),
        ("mesh.min_mm=[-30,-3,-50]", "edge of a truncated phantom"),
        ("mesh.steps=900", "did not converge"),
    ],
)
def test_unconverged_or_truncated_run_is_inconclusive(cli, setting, expected_reason):
    output = cli("sar", *DRAFT_ARGUMENTS, "--incident-mw", 0.001, "--set", setting, status=5)
    assert expected_reason in output and "incident unknown" in output


def test_coupling_liquid_is_excluded_from_tissue():
    liquid = {"permittivity": 10, "conductivity_s_m": 0.5, "tissue": False, "density_kg_m3": 1000}
    settings = {"background": "liquid", "materials.liquid": liquid} | DRAFT_SETTINGS
    result = emsim.sar("dipole-on-block", settings=settings, frequency_ghz=2.45, second_mesh=False)
    assert list(result.sar_map.tissue_statistics) == ["block"]
    assert result.metrics[Quantity.SAR_1G].position_mm[0] == pytest.approx(5, abs=0.3)
    assert result.absorbed_w < 0.3


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--set", "materials.block={permittivity=50,conductivity_s_m=1}"], "whether it is tissue"),
        (["--set", "materials.block={permittivity=50,conductivity_s_m=1,tissue=true}"], "no density"),
        (["--set", "materials.block.tissue=false"], "no tissue"),
        (["--set", "objects[0].max_mm[0]=2"], "too little"),
        (["--incident-mw", 1, "--accepted-mw", 1], "one way"),
        (["--incident-mw", "nan"], "incident_mw"),
        (["--incident-w-m2", 1], "plane wave"),
        (["--frequency-ghz", 9], "outside"),
        (["--duty-cycle", 50], "duty_cycle"),
        (["--excitation", "1,1"], "2 amplitudes"),
        (["--report", "report.pdf"], ".html"),
    ],
)
def test_sar_command_rejects_invalid_input(cli, arguments, expected_message):
    assert expected_message in cli("sar", *DRAFT_ARGUMENTS, *arguments, status=1)


def test_applicable_limits_depend_on_frequency():
    def select_limits(standard, frequency_ghz, population="public"):
        return {
            limit.quantity: limit.value
            for limit in list_steady_limits(standard, population, "trunk")
            if limit.low_hz <= frequency_ghz * 1e9 <= limit.high_hz
        }

    assert select_limits("fcc", 2.4, "occupational") == {Quantity.SAR_1G: 8, Quantity.WHOLE_BODY: 0.4}
    assert select_limits("fcc", 10) == {Quantity.INCIDENT_4CM2: 10}
    assert select_limits("ieee", 6) == {Quantity.SAR_10G: 2, Quantity.WHOLE_BODY: 0.08, Quantity.ABSORBED_4CM2: 20}
    assert select_limits("icnirp", 60) == {
        Quantity.WHOLE_BODY: 0.08,
        Quantity.ABSORBED_4CM2: 20,
        Quantity.ABSORBED_1CM2: 40,
    }


def test_report_escapes_names_and_vtk_matches_json(cli, tmp_path):
    name, material_table = "<script>a&b", "{permittivity=52.7,conductivity_s_m=1.74,tissue=true,density_kg_m3=1000}"
    settings = [f"description={name}", f"materials.{name}={material_table}", f"objects[0].material={name}"]
    output_options = ("--report", "r.html", "--vtk", "r.vtr", "-o", "r.json", "--incident-mw", 5)
    cli(
        "sar", *DRAFT_ARGUMENTS, *output_options, *(argument for setting in settings for argument in ("--set", setting))
    )
    html, summary = (tmp_path / "r.html").read_text(), json.loads((tmp_path / "r.json").read_text())
    assert "<script" not in html and html.count("&lt;script&gt;a&amp;b") >= 3 and "http" not in html.split("base64")[0]
    vtk_grid, relative_error = pyvista.read(tmp_path / "r.vtr"), summary["peaks"]["peak_10g_w_kg"]["relative_error"]
    assert vtk_grid["sar_1g_w_kg"].max() == pytest.approx(summary["peak_1g_w_kg"], rel=1e-4)
    assert (
        1 < vtk_grid["sar_10g_w_kg"].max() / summary["peak_10g_w_kg"] < 1 + relative_error
    )  # a cube beside the block's edge


def test_recipe_stores_sar_labels(tmp_path):
    settings = {
        "fields": {"frequencies_ghz": [2.45], "sar": True},
        "objects[0].min_mm[0]": {"values": [0, 4]},
        "symmetry": {"y": "magnetic", "z": "electric"},
    } | DRAFT_SETTINGS
    with emsim.generate("dipole-on-block", tmp_path, settings=settings, workers=1) as dataset:
        labels = dataset.labels["sar_peak_1g_w_kg"][:]
    del settings["fields"], settings["objects[0].min_mm[0]"]
    assessment = emsim.sar("dipole-on-block", settings=settings, frequency_ghz=2.45, second_mesh=False)
    assert labels.shape == (2, 1, 1, 1) and labels[1] < 0.8 * labels[0]
    assert labels[0].item() == pytest.approx(assessment.peak_1g_w_kg, rel=0.05)


def assess_dipoles_at_7_ghz(objects, centres_mm, **options):
    antennas = [
        {"design": emsim.Dipole(length_mm=18, gap_mm=2.4), "center_mm": centre_mm, "embedded": True}
        for centre_mm in centres_mm
    ]
    scene = emsim.Scene(
        solver="fdtd",
        frequencies={"values_ghz": [7]},
        objects=objects,
        antennas=antennas,
        mesh={"cell_mm": 1.3},
        **DRAFT_SETTINGS,
    )
    return emsim.sar(scene, second_mesh=False, incident_mw=60, **options)


MUSCLE_SPHERE = emsim.Sphere(material="muscle", center_mm=(0, 0, 0), radius_mm=18)


def test_power_density_on_skinless_body_is_independent_of_separate_skin_body():
    skin_sphere = emsim.Sphere(material="skin", center_mm=(0, 0, -32), radius_mm=9)
    single_body_result, two_body_result = (
        assess_dipoles_at_7_ghz(objects, [(0, 0, 23)], standards="icnirp")
        for objects in ([MUSCLE_SPHERE], [MUSCLE_SPHERE, skin_sphere])
    )
    assert two_body_result.facts()["absorbed_4cm2_w_m2"] == pytest.approx(
        single_body_result.facts()["absorbed_4cm2_w_m2"], rel=0.05
    )
    assert len(two_body_result.inconclusive_reasons) == 1


def test_absorbed_power_density_excludes_far_side_illumination():
    cases = assess_dipoles_at_7_ghz(
        [MUSCLE_SPHERE], [(0, 0, 23), (0, 0, -23)], standards="icnirp", excitation=(1, 1)
    ).facts()["cases"]
    key = "absorbed_4cm2_w_m2"
    assert cases["the given excitation"][key] == pytest.approx(cases["port 1"][key] / 2, rel=0.15)


def test_implant_incident_density_is_at_least_absorbed_density():
    summary = assess_dipoles_at_7_ghz([MUSCLE_SPHERE], [(0, 0, 11)]).facts()
    assert summary["incident_4cm2_w_m2"] >= summary["absorbed_4cm2_w_m2"] > 20
