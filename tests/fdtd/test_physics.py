"""The 3D solver against independent reference solutions, at the default accuracy unless a test sets another."""

import numpy as np
import pytest

import emsim
from emsim.verification import exact
from tests.support.scenes import (
    compute_impedance_matrix,
    compute_relative_error,
    create_current_element,
    create_liquid_scene,
    create_medium_case,
    create_slab_case,
    create_sphere_case,
    create_wire_dipole,
    find_resonance_ghz,
)

pytestmark = pytest.mark.slow

# Mirror planes quarter the cost of a scene whose two current elements lie on the z axis, by their direction.
SYMMETRY_BY_AXIS = {"x": {"x": "electric", "y": "magnetic"}, "z": {"x": "magnetic", "y": "magnetic"}}

SHADOW_FAILURE = pytest.mark.xfail(
    raises=AssertionError,
    strict=True,
    reason="3.2 % off where the direct and scattered waves nearly cancel; see docs/validation.md",
)


def compute_z21_error(case):
    """Return the relative error of the simulated Z21 for a case (scene, exact Z21)."""
    scene, expected = case
    result = emsim.simulate(scene)
    assert result.quality["converged"]
    return compute_relative_error(compute_impedance_matrix(result)[:, 1, 0], np.array(expected))


@pytest.mark.parametrize("axis", "xz")
@pytest.mark.parametrize("background", ["liquid", "muscle"])
def test_z21_in_lossy_medium_matches_hertzian_dipole(background, axis):
    assert compute_z21_error(create_medium_case(background, axis)) < 0.02


@pytest.mark.parametrize(("background", "axis"), [("liquid", "x"), ("liquid", "z"), ("air", "x")])
def test_z21_through_dispersive_slab_matches_sommerfeld_integral(background, axis):
    assert compute_z21_error(create_slab_case(background, axis)) < 0.02


def test_z21_through_subcell_film_matches_sommerfeld_integral():
    assert compute_z21_error(create_slab_case("muscle", "z", "fat", thickness_mm=0.05)) < 0.02


@pytest.mark.parametrize(
    ("background", "axis"),
    [("liquid", "x"), ("liquid", "z"), ("air", "z"), pytest.param("air", "x", marks=SHADOW_FAILURE)],
)
def test_z21_across_layered_sphere_matches_mie_series(background, axis):
    assert compute_z21_error(create_sphere_case(background, axis, symmetry=SYMMETRY_BY_AXIS[axis])) < 0.02


@pytest.mark.parametrize(("create_case", "min_order"), [(create_slab_case, 1.8), (create_sphere_case, 1.6)])
def test_z21_error_converges_at_expected_order(create_case, min_order):
    """With finer cells, the 0.1 % difference between a 1 mm element and a point source would dominate the error."""
    cell_sizes_mm, errors = [1, 0.5] if create_case is create_slab_case else [1.5, 1, 0.7], []
    for cell_mm in cell_sizes_mm:
        overrides = {"mesh": {"cell_mm": cell_mm, "margin_mm": 8}, "frequencies": {"values_ghz": [2, 3]}}
        errors.append(
            compute_z21_error(create_case("liquid", "x", accuracy="fine", symmetry=SYMMETRY_BY_AXIS["x"], **overrides))
        )
    assert np.polyfit(np.log(cell_sizes_mm), np.log(errors), 1)[0] > min_order


def test_strip_dipole_resonance_matches_converged_openems():
    result = emsim.simulate("dipole-on-block", settings={"symmetry": {"y": "magnetic", "z": "electric"}})
    assert find_resonance_ghz(result.frequency_hz, result.s[:, 0, 0]) == pytest.approx(2.525, rel=0.015)


@pytest.mark.parametrize(
    ("length_mm", "radius_mm", "permittivity"), [(58, 0.02, 1), (58, 0.25, 1), (58, 1, 1), (22, 0.25, 10)]
)
def test_wire_dipole_impedance_matches_integral_equation(length_mm, radius_mm, permittivity):
    arms, feed = create_wire_dipole((0, 0, 0), length_mm=length_mm, radius_mm=radius_mm)
    frequencies_ghz = 141 / length_mm / permittivity**0.5 * np.linspace(0.8, 1.2, 9)
    scene = create_liquid_scene(
        materials={"liquid": {"permittivity": permittivity}},
        objects=arms,
        ports=[feed],
        frequencies={"values_ghz": frequencies_ghz},
    )
    actual = compute_impedance_matrix(emsim.simulate(scene))[:, 0, 0]
    expected = np.array(
        [
            exact.compute_wire_dipole_impedance(
                length_mm * 1e-3, radius_mm * 1e-3, 2e-3, frequency_ghz * 1e9, permittivity, 200
            )
            for frequency_ghz in frequencies_ghz
        ]
    )
    assert np.interp(0, actual.imag, frequencies_ghz) == pytest.approx(
        np.interp(0, expected.imag, frequencies_ghz), rel=0.01
    )
    assert np.abs((actual - 50) / (actual + 50) - (expected - 50) / (expected + 50)).max() < 0.025


@pytest.mark.parametrize("load_ohm", [1e-3, 50, 300, 1e9])
def test_s_matches_circuit_theory_for_matched_open_and_short_loads(load_ohm):
    """Two adjacent ports lie between electrically small plates, so that the second acts as a lumped load."""
    plates = [emsim.Box(material="metal", min_mm=(0, 0, z), max_mm=(0.4, 0.4, z)) for z in (0, 0.05)]
    ports = [
        emsim.Port(min_mm=(x, 0, 0), max_mm=(x, 0.4, 0.05), axis="z", impedance_ohm=impedance_ohm)
        for x, impedance_ohm in ((0, 50), (0.4, load_ohm))
    ]
    scene = create_liquid_scene(
        background="air", objects=plates, ports=ports, frequencies={"values_ghz": [0.3, 0.6]},
        mesh={"cell_mm": 0.1, "margin_mm": 0.3, "absorber_cells": 4},
    )  # fmt: skip
    s = emsim.simulate(scene).s
    assert s[:, 0, 0] == pytest.approx((load_ohm - 50) / (load_ohm + 50), abs=0.03)
    assert np.abs(s[:, 0, 0]) == pytest.approx(abs(load_ohm - 50) / (load_ohm + 50), abs=0.01)
    assert np.abs(s[:, 1, 0]) == pytest.approx(2 * np.sqrt(50 * load_ohm) / (load_ohm + 50), rel=0.002)


@pytest.mark.parametrize("seed", range(4))
def test_s_is_reciprocal_and_passive(seed):
    rng = np.random.default_rng(seed)
    ellipsoid = emsim.Ellipsoid(
        material="muscle", center_mm=rng.uniform(-3, 3, 3), radii_mm=rng.uniform(5, 9, 3),
        rotation_deg=rng.uniform(0, 90, 3),
    )  # fmt: skip
    objects, ports = [ellipsoid], []
    for axis, center_mm in zip("xyz", ((0, 16, 2), (3, 0, 17), (-16, -4, 0)), strict=True):
        arms, feed = create_wire_dipole(
            center_mm, axis, length_mm=rng.uniform(14, 24), impedance_ohm=rng.uniform(10, 200)
        )
        objects, ports = objects + arms, [*ports, feed]
    result = emsim.simulate(create_liquid_scene(objects=objects, ports=ports, accuracy="draft"))
    s = result.s
    assert np.abs(s - s.swapaxes(1, 2)).max() < 2e-4 < np.abs(s[:, 1, 0]).max() / 10
    assert result.quality["passivity"] == pytest.approx(np.linalg.svd(s)[1].max(), rel=1e-5)
    assert result.quality["passivity"] < 1


def test_run_terminates_on_convergence_and_is_unconverged_at_max_steps():
    scene = emsim.load_scene("dipole")
    result = emsim.simulate(scene)
    reference = emsim.simulate(scene.replace(mesh={"steps": 4 * result.quality["steps"]}))
    assert np.abs(result.s - reference.s).max() < 2e-3 and result.quality["converged"]
    capped_result = emsim.simulate(scene.replace(mesh={"max_steps": result.quality["steps"] // 2}))
    assert capped_result.quality["steps"] == result.quality["steps"] // 2 and not capped_result.quality["converged"]


def test_run_length_includes_late_echo():
    """The port voltage decays long before the echo from a metal wall, which equals the field of the image source."""
    wall = emsim.Box(material="metal", min_mm=(150, 0, 0), max_mm=(150, 0, 0), unbounded=("-y", "+y", "-z", "+z"))
    scene = create_liquid_scene(
        materials={"liquid": {"permittivity": 4}},
        objects=[wall],
        ports=[create_current_element((0, 0, 0), "z"), create_current_element((0, 0, 40), "z")],
    )
    moment = (0, 0, 1e-3)
    direct_impedance, image_impedance = (
        np.array(
            [
                exact.compute_dipole_z21(4, frequency_hz, (x, 0, 0.04), moment, moment)
                for frequency_hz in scene.frequencies.to_hz()
            ]
        )
        for x in (0, 0.3)
    )
    assert (
        compute_relative_error(
            compute_impedance_matrix(emsim.simulate(scene))[:, 1, 0] - direct_impedance, -image_impedance
        )
        < 0.1
    )
