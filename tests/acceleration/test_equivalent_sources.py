"""Antennas that are solved apart from the body, against exact solutions and the solve on one mesh."""

import os

import numpy as np
import pytest

import emsim
from emsim.acceleration import persistent_cache
from emsim.acceleration.equivalent_sources import body_runs, method
from emsim.acceleration.equivalent_sources.delay_fit import choose_solved_frequencies, interpolate_spectra
from emsim.acceleration.equivalent_sources.dipoles import FieldSamples, Medium
from emsim.acceleration.equivalent_sources.interpolation import ClusterInterpolator
from emsim.core.constants import MM
from emsim.simulation import antenna_plan, equivalent_source_plan, equivalent_source_results
from emsim.simulation.expansion import expand_scene
from emsim.simulation.methods import choose_plan
from emsim.simulation.separation import separate_scene
from emsim.verification import exact
from emsim.verification.cases import compute_relative_error
from emsim.verification.current_elements import SOURCE_IMPEDANCE_OHM, create_element_port
from emsim.verification.scanners import draw_separated_case, solve_apart

DIPOLE = {"kind": "dipole", "length_mm": 24, "radius_mm": 0.5}
TANK = emsim.Scene(
    solver="fdtd",
    accuracy="draft",
    background="bath",
    frequencies={"values_ghz": [1, 1.3, 1.6]},
    materials={"bath": {"permittivity": 20, "conductivity_s_m": 0.3, "tissue": False}},
    objects=[{"shape": "sphere", "material": "fat-high", "center_mm": (3, 0, 2), "radius_mm": 13}],
    tumours=[{"diameter_mm": 9, "center_mm": (4, 2, 1)}],
    calibration=["twin", "empty"],
    array={"count": 2, "radius_mm": 36, "center_mm": (0, 0, 0), "antenna": DIPOLE},
)


@pytest.fixture
def ignore_costs(monkeypatch):
    monkeypatch.setattr(equivalent_source_plan, "estimate_single_mesh_updates", lambda *_, **__: np.inf)


@pytest.mark.parametrize("permittivity", [1, 25 - 17j])
def test_dipole_fields_match_the_closed_form(permittivity):
    generator, frequency_hz = np.random.default_rng(0), 3e9
    points_mm, directions = generator.uniform(-150, 150, (40, 3)), generator.standard_normal((40, 3))
    moment = generator.standard_normal(3)
    medium = Medium(np.array([frequency_hz]), exact.compute_wavenumber([permittivity], frequency_hz))
    fields = medium.radiate_moments(FieldSamples(points_mm, directions), np.zeros((1, 3)), moment[None, :, None])
    expected = [
        -exact.compute_dipole_z21(permittivity, frequency_hz, point_mm * MM, moment, direction)
        for point_mm, direction in zip(points_mm, directions, strict=True)
    ]
    is_resolved = np.abs(medium.wavenumbers.imag) * np.linalg.norm(points_mm, axis=1) * MM < 15
    np.testing.assert_allclose(fields.ravel()[is_resolved], np.compress(is_resolved, expected), rtol=1e-3)


def test_clusters_interpolate_a_field_from_fewer_samples():
    generator = np.random.default_rng(1)
    points_mm = generator.uniform((-30, -30, 20), (30, 30, 21), (20_000, 3))
    components, medium = generator.integers(3, size=len(points_mm)), Medium(np.array([5e9]), np.array([105 - 5j]))
    interpolator = ClusterInterpolator(points_mm, components, np.zeros((1, 3)), 0.106)
    at_samples, expected = (
        medium.radiate_moments(samples, np.zeros((1, 3)), np.ones((1, 3, 1)))[0].real
        for samples in (interpolator.samples, FieldSamples(points_mm, np.eye(3)[components]))
    )
    assert len(at_samples) < len(expected) / 2
    assert compute_relative_error(interpolator.interpolate_values(at_samples), expected) < 2e-3
    transposed_product = interpolator.anterpolate_values(expected).T @ at_samples
    assert transposed_product == pytest.approx(expected.T @ interpolator.interpolate_values(at_samples), rel=1e-3)


@pytest.mark.parametrize(("max_delay_s", "is_resolved"), [(4e-9, True), (14e-9, False)])
def test_interpolation_reports_echoes_that_its_frequencies_miss(max_delay_s, is_resolved):
    generator, frequencies_hz = np.random.default_rng(2), np.linspace(1e9, 8e9, 1001)
    delays_s, amplitudes = generator.uniform(0, max_delay_s, 30), generator.standard_normal((30, 4))
    solved_hz = choose_solved_frequencies(frequencies_hz, 4e-9)
    solved, expected = (np.exp(-2j * np.pi * np.outer(f, delays_s)) @ amplitudes for f in (solved_hz, frequencies_hz))
    values, estimate = interpolate_spectra(solved_hz, solved, frequencies_hz)
    assert len(solved_hz) < 100
    assert (compute_relative_error(values, expected) < 0.003) == (estimate < 0.003) == is_resolved


@pytest.mark.slow
def test_tilted_elements_around_a_layered_sphere_match_the_mie_series():
    assert draw_separated_case(4).evaluate(accuracy="draft").error < 0.04


def test_coupling_in_a_lossy_medium_matches_the_closed_form():
    scene = draw_separated_case(1001).scene.replace(objects=(), accuracy="draft")
    solution, frequencies_hz = solve_apart(scene), scene.frequencies.to_hz()
    geometry, medium = solution.geometry, expand_scene(scene).layout.materials[scene.background]
    elements = list(map(exact.CurrentElement, geometry["port_position_m"], 2 * MM * geometry["port_axis"]))
    expected_ohm = [exact.compute_medium_z21(medium.compute_permittivity(f), f, *elements) for f in frequencies_hz]
    assert compute_relative_error(solution.s[:, 1, 0] * SOURCE_IMPEDANCE_OHM / 2, expected_ohm) < 0.02


@pytest.mark.slow
@pytest.mark.usefixtures("ignore_costs")
def test_result_matches_one_mesh_and_does_not_depend_on_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EMSIM_CACHE_DIRECTORY", str(tmp_path))
    scene = TANK.replace(mesh={"refinement": 1.6})
    result = emsim.simulate(scene, threads=1)
    expected = emsim.simulate(TANK.replace(shortcuts=False, mesh={"refinement": 2.1}), threads=1)
    assert result.quality["uses_equivalent_sources"] and not expected.quality["uses_equivalent_sources"]
    assert {key: type(value) for key, value in result.quality.items()} == {
        key: type(value) for key, value in expected.quality.items()
    }
    np.testing.assert_equal(result.geometry, expected.geometry)
    assert compute_relative_error(result.s, expected.s) < 0.02
    for name in ("twin", "empty"):
        changes = (item.s - item.references[name] for item in (result, expected))
        assert compute_relative_error(*changes) < 0.05

    sorted(tmp_path.glob("*-port-0.*"))[0].write_bytes(b"truncated")
    np.testing.assert_array_equal(emsim.simulate(scene.replace(calibration=()), threads=2).s, result.s)


@pytest.mark.slow
def test_antennas_reach_the_limit_of_a_refined_mesh_within_their_estimate():
    scene = TANK.replace(objects=(), tumours=(), calibration=(), array=TANK.array.replace(radius_mm=15))
    solution = solve_apart(scene)
    coarse, converged = (emsim.simulate(scene.replace(shortcuts=False, mesh={"refinement": r})) for r in (1, 2.5))
    error = compute_relative_error(solution.s, converged.s)
    assert error < min(0.02, 2 * solution.quality["method_error"], compute_relative_error(coarse.s, converged.s) / 2)


@pytest.mark.slow
def test_cache_distinguishes_antennas_and_media():
    scene = TANK.replace(objects=(), tumours=(), calibration=(), array=None, antennas=[{"design": DIPOLE}])
    variants = [
        scene,
        scene.replace(antennas=[{"design": DIPOLE | {"impedance_ohm": 60}}]),
        scene.replace(materials={"bath": {"permittivity": 20, "conductivity_s_m": 0.35}}),
        scene.replace(frequencies={"values_ghz": [1, 1.2, 1.6]}),
    ]
    for variant in variants:
        tilted = variant.replace(antennas=[variant.antennas[0].replace(rotation_deg=(20, 30, 40))])
        assert np.abs(solve_apart(tilted).s - emsim.simulate(variant.replace(shortcuts=False)).s).max() < 0.008


@pytest.mark.slow
def test_many_views_need_few_solves(monkeypatch):
    run_count, illuminate_body = 0, body_runs.BodyRunner.illuminate_body

    def count_run(*arguments):
        nonlocal run_count
        run_count += 1
        return illuminate_body(*arguments)

    monkeypatch.setattr(body_runs.BodyRunner, "illuminate_body", count_run)
    vector_m, bearings_deg = np.array([0, 2 * MM, 0]), np.arange(0, 360, 10)
    array = {"kind": "rotating", "transmitter_deg": bearings_deg, "receiver_deg": [60], "relative": True}
    antenna = {"ports": [create_element_port(exact.CurrentElement(np.zeros(3), vector_m))]}
    scene = emsim.Scene(
        solver="fdtd",
        accuracy="draft",
        frequencies={"values_ghz": [2, 3, 4]},
        materials={"ball": {"permittivity": 6, "conductivity_s_m": 0.5, "tissue": True}},
        calibration=["empty"],
        objects=[{"shape": "sphere", "material": "ball", "center_mm": (4, 0, 0), "radius_mm": 12}],
        array=array | {"radius_mm": 90, "center_mm": (0, 0, 0), "antenna": antenna},
    )
    solution = solve_apart(scene)
    assert run_count <= len(bearings_deg) / 3
    expanded = expand_scene(scene)
    plan = equivalent_source_plan.EquivalentSourcePlan(expanded, separate_scene(expanded), None)
    assert plan._estimate_run_count() == pytest.approx(run_count, rel=0.25)
    for view in (0, 13, 22):
        positions_m = solution.geometry["port_position_m"][view] - (4 * MM, 0, 0)
        elements = list(map(exact.CurrentElement, positions_m, 2 * MM * solution.geometry["port_axis"][view]))
        expected_ohm = [
            exact.compute_sphere_z21([12 * MM], [scene.materials["ball"].compute_permittivity(f), 1], f, *elements)
            - exact.compute_medium_z21(1, f, *elements)
            for f in (2e9, 3e9, 4e9)
        ]
        change = (solution.s - solution.references["empty"])[view, :, 1, 0]
        assert compute_relative_error(change * SOURCE_IMPEDANCE_OHM / 2, expected_ohm) < 0.06


@pytest.mark.slow
def test_further_illuminations_change_the_result_by_less_than_the_estimate(monkeypatch):
    monkeypatch.setattr(equivalent_source_results, "_estimate_antenna_mesh_error", lambda *_: 0)
    scene = TANK.replace(tumours=(), calibration=["empty"], array=TANK.array.replace(radius_mm=29))
    first = solve_apart(scene)
    monkeypatch.setattr(method.BodySolution, "return_error", property(lambda self: len(self.illuminations) < 4))
    monkeypatch.setitem(method.TARGET_ERRORS, "draft", 1e-12)
    monkeypatch.setattr(equivalent_source_results, "_get_max_error", lambda _: 1)
    monkeypatch.setattr(antenna_plan, "TARGET_ERRORS", {"draft": 0.01})
    second = solve_apart(scene)
    assert second.quality["steps"] > 1.9 * first.quality["steps"]
    changes = (item.s - item.references["empty"] for item in (first, second))
    assert compute_relative_error(*changes) < 2 * first.quality["method_error"] < 0.03


@pytest.mark.slow
@pytest.mark.usefixtures("ignore_costs")
def test_rejected_result_falls_back_to_one_mesh(monkeypatch):
    monkeypatch.setattr(equivalent_source_results, "_MAX_ERROR_FACTOR", 0)
    scene = TANK.replace(tumours=(), calibration=())
    result = emsim.simulate(scene)
    assert not result.quality["uses_equivalent_sources"]
    np.testing.assert_array_equal(result.s, emsim.simulate(scene.replace(shortcuts=False)).s)


def test_choice_follows_cost_and_clearance_but_not_the_tumour():
    def choose_sample_plan(scene):
        return choose_plan(expand_scene(scene), lambda _: scene)

    thin_monopole = {"kind": "monopole", "length_mm": 20, "ground_mm": 4, "radius_mm": 0.5}
    scene = TANK.replace(array=TANK.array.replace(count=10, radius_mm=50, antenna=thin_monopole))
    (name, plan), (_, healthy_plan) = (
        choose_sample_plan(scene.replace(tumours=[scene.tumours[0].replace(present=value)])) for value in (True, False)
    )
    assert name == "equivalent_sources" and plan.update_count == healthy_plan.update_count
    np.testing.assert_equal(plan.grid.lines, healthy_plan.grid.lines)
    exposure = {"fields": {"frequencies_ghz": [1.3], "sar": True}}
    for changes in (
        {"shortcuts": False},
        {"mesh": {"cell_mm": 1}},
        {"array": scene.array.replace(radius_mm=22)},
        exposure,
    ):
        assert choose_sample_plan(scene.replace(**changes)) is None


def test_unwritable_cache_is_bypassed(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EMSIM_CACHE_DIRECTORY", str(tmp_path / "file/cache"))
    assert persistent_cache.run_cached_jobs({"key": lambda: {"x": np.ones(1)}}, lambda: None)[0]["x"] == 1
    assert "not cached" in caplog.text


def test_cache_evicts_only_its_least_recently_used_solutions(tmp_path, monkeypatch):
    monkeypatch.setenv("EMSIM_CACHE_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(persistent_cache, "MAX_PERSISTENT_BYTES", 20_000)
    (tmp_path / "users-own.npz").write_bytes(bytes(30_000))
    for age, key in enumerate("abac"):
        persistent_cache.run_cached_jobs({key: lambda: {"x": np.ones(1000)}}, lambda: None)
        os.utime(tmp_path / f"{key}.solution.npz", (age, age))
    assert {path.name for path in tmp_path.iterdir()} == {"a.solution.npz", "c.solution.npz", "users-own.npz"}
