"""Loads, feeds, lines, copper, mirror planes and the plane wave, against circuit theory and exact solutions."""

import numpy as np
import pytest

import emsim
from emsim.verification import exact
from tests.support.scenes import (
    compute_impedance_matrix,
    compute_permittivities,
    compute_relative_error,
    create_wire_dipole,
    find_resonance_ghz,
)

pytestmark = pytest.mark.slow

BAND = {"start_ghz": 1.5, "stop_ghz": 3.5, "count": 21}
SIDES = ("-x", "+x", "-y", "+y")


def simulate_draft_scene(**scene_options):
    return emsim.simulate(emsim.Scene(**{"solver": "fdtd", "frequencies": BAND, "accuracy": "draft"} | scene_options))


def make_dipole_pair(**second_options):
    (arms, port) = create_wire_dipole((0, 0, 0), length_mm=56)
    (second_arms, second_port) = create_wire_dipole((12, 0, 0), length_mm=50, **second_options)
    return arms + second_arms, port, second_port


@pytest.mark.parametrize(
    ("element_values", "circuit"),
    [
        ({"resistance_ohm": 120}, "series"),
        ({"capacitance_pf": 1}, "series"),
        ({"inductance_nh": 4}, "series"),
        ({"resistance_ohm": 20, "inductance_nh": 8, "capacitance_pf": 0.6}, "series"),
        ({"resistance_ohm": 400, "inductance_nh": 3, "capacitance_pf": 1.2}, "parallel"),
    ],
)
def test_loaded_input_impedance_matches_circuit_theory(element_values, circuit):
    objects, port, second_port = make_dipole_pair()
    scene_options = {"mesh": {"cell_mm": 2}, "objects": objects, "accuracy": "normal"}
    two_port_result = simulate_draft_scene(ports=[port, second_port], **scene_options)
    load = emsim.Load(
        start_mm=second_port.start_mm, end_mm=second_port.end_mm, radius_mm=0.25, circuit=circuit, **element_values
    )
    loaded_result = simulate_draft_scene(
        ports=[port], loads=[load], fields={"frequencies_ghz": [2.5], "far_field": False}, **scene_options
    )
    impedances, complex_frequency = compute_impedance_matrix(two_port_result), 2j * np.pi * two_port_result.frequency_hz
    impedance_functions = {
        "resistance_ohm": lambda resistance_ohm: resistance_ohm + 0 * complex_frequency,
        "inductance_nh": lambda inductance_nh: complex_frequency * inductance_nh * 1e-9,
        "capacitance_pf": lambda capacitance_pf: 1e12 / (complex_frequency * capacitance_pf),
    }
    element_impedances = np.array([impedance_functions[key](value) for key, value in element_values.items()])
    load_impedance_ohm = (
        element_impedances.sum(axis=0) if circuit == "series" else 1 / (1 / element_impedances).sum(axis=0)
    )
    assert (
        compute_relative_error(
            loaded_result.input_impedance_ohm()[:, 0],
            impedances[:, 0, 0] - impedances[:, 0, 1] ** 2 / (impedances[:, 1, 1] + load_impedance_ohm),
        )
        < 0.005
    )
    assert loaded_result.fields["power_balance"] == pytest.approx(1, abs=0.01)


def test_feed_network_equals_weighted_sum_of_its_ports():
    objects, port, second_port = make_dipole_pair(impedance_ohm=75)
    scene_options = {"objects": objects, "mesh": {"cell_mm": 2}, "accuracy": "normal"}
    two_port_s = simulate_draft_scene(ports=[port, second_port], **scene_options).s
    ports = [port.replace(feed="a"), second_port.replace(feed="a", weight=-2)]
    feed_result = simulate_draft_scene(ports=ports, fields={"frequencies_ghz": [2.5]}, **scene_options)
    weights = np.array([1, -2]) / 5**0.5
    assert (
        feed_result.s.shape[1:] == (1, 1)
        and np.abs(feed_result.s[:, 0, 0] - two_port_s @ weights @ weights).max() < 2e-3
    )
    assert feed_result.fields["power_balance"] == pytest.approx(1, abs=0.01)


def test_resistive_wire_loss_matches_skin_effect():
    design = emsim.Dipole(length_mm=60, radius_mm=0.1, metal="poor")
    result = simulate_draft_scene(
        antennas=[{"design": design}], materials={"poor": {"permittivity": 1, "conductivity_s_m": 1e5}},
        fields={"frequencies_ghz": [2.5]}, accuracy="normal",
    )  # fmt: skip
    resistance_ohm_m = np.sqrt(np.pi * 2.5e9 * exact.MU0 / 1e5) / (2 * np.pi * 1e-4)
    loss_resistance_ohm = resistance_ohm_m * 0.06 / 2  # for a sinusoidal current on half a wavelength
    assert 1 - result.fields["radiation_efficiency"] == pytest.approx(
        loss_resistance_ohm / (73 + loss_resistance_ohm), rel=0.08
    )
    assert result.fields["power_balance"] == pytest.approx(1, abs=0.01)


def test_unbounded_microstrip_is_matched_at_its_characteristic_impedance():
    """Hammerstad's formula gives this line 50 ohms."""
    objects = [
        emsim.Box(material="board", min_mm=(0, 0, 0), max_mm=(0, 0, 0.794), unbounded=SIDES),
        emsim.Box(material="metal", min_mm=(0, 0, 0), max_mm=(0, 0, 0), unbounded=(*SIDES, "-z")),
        emsim.Box(material="metal", min_mm=(-1.23, 0, 0.794), max_mm=(1.23, 10, 0.794), unbounded=("+y",)),
    ]
    port = emsim.Port(min_mm=(-1.23, 0, 0), max_mm=(1.23, 0, 0.794), axis="z")
    result = simulate_draft_scene(
        objects=objects, ports=[port], materials={"board": {"permittivity": 2.2}}, accuracy="normal"
    )
    assert np.abs(result.s).max() < 0.05


def test_coax_fed_monopole_has_half_the_dipole_impedance():
    """An opening with b/a = 2.3 is equivalent to a gap of about the shield's diameter. The ground is unbounded."""
    ground = emsim.Box(material="metal", min_mm=(0, 0, 0), max_mm=(0, 0, 0), unbounded=SIDES)
    port = emsim.Port(start_mm=(0, 0, 0), end_mm=(0, 0, 29), radius_mm=0.5, outer_radius_mm=1.15)
    fields = {"frequencies_ghz": [2.4], "far_field": False}
    band = {"start_ghz": 2, "stop_ghz": 2.8, "count": 17}
    result = simulate_draft_scene(objects=[ground], ports=[port], fields=fields, frequencies=band, accuracy="normal")
    expected_ohm = np.array(
        [
            exact.compute_wire_dipole_impedance(0.058, 5e-4, 1.5e-3, frequency_hz, 1, 200) / 2
            for frequency_hz in result.frequency_hz
        ]
    )
    assert np.abs(result.s[:, 0, 0] - (expected_ohm - 50) / (expected_ohm + 50)).max() < 0.05
    assert result.fields["power_balance"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("radius_mm", "angles_deg"), [(0.1, (37, 0, 0)), (0.25, (60, 0, 25)), (0.15, (15, 0, 50)), (1.2, (35, 0, 0))]
)
def test_oblique_dipole_resonance_matches_integral_equation(radius_mm, angles_deg):
    antenna = {"design": emsim.Dipole(length_mm=58, radius_mm=radius_mm), "rotation_deg": angles_deg}
    result = simulate_draft_scene(
        antennas=[antenna],
        shortcuts=False,
        accuracy="normal",
        frequencies={"start_ghz": 2.2, "stop_ghz": 2.7, "count": 6},
    )
    expected_ohm = np.array(
        [
            exact.compute_wire_dipole_impedance(0.058, radius_mm * 1e-3, 2e-3, frequency_hz, 1, 200)
            for frequency_hz in result.frequency_hz
        ]
    )
    resonance_hz, expected_hz = (
        np.interp(0, impedances.imag, result.frequency_hz)
        for impedances in (result.input_impedance_ohm()[:, 0], expected_ohm)
    )
    assert resonance_hz == pytest.approx(expected_hz, rel=0.02)


@pytest.mark.parametrize("angles_deg", [(30, 0, 0), (0, 45, 0)])
def test_tilted_patch_resonance_matches_aligned_patch(angles_deg):
    def simulate_resonance_ghz(rotation_deg, accuracy):
        antenna = {"design": emsim.Patch(margin_mm=6), "rotation_deg": rotation_deg}
        result = simulate_draft_scene(
            antennas=[antenna],
            frequencies={"start_ghz": 2, "stop_ghz": 2.9, "count": 91},
            accuracy=accuracy,
            shortcuts=False,
        )
        return find_resonance_ghz(result.frequency_hz, result.s[:, 0, 0])

    assert simulate_resonance_ghz(angles_deg, "draft") == pytest.approx(
        simulate_resonance_ghz((0, 0, 0), "normal"), rel=0.02
    )


@pytest.fixture(name="full_solve", scope="module")
def solve_without_symmetry():
    field_options = {"frequencies_ghz": [2.45], "min_mm": (-5, -9, -9), "max_mm": (5, 9, 9), "step_mm": 3}
    mesh_options = {"y_mm": np.arange(-35, 36), "z_mm": np.arange(-47, 48), "cell_mm": 2}
    scene = emsim.load_scene("dipole-on-block").replace(accuracy="draft", fields=field_options, mesh=mesh_options)
    return scene, emsim.simulate(scene)


@pytest.mark.parametrize(
    "symmetry_planes", [{"y": "magnetic"}, {"z": "electric"}, {"y": "magnetic", "z": "electric"}], ids=str
)
def test_symmetry_planes_reduce_cell_count_and_preserve_results(full_solve, symmetry_planes):
    scene, full_result = full_solve
    reduced_result = emsim.simulate(scene.replace(symmetry=symmetry_planes))
    assert reduced_result.quality["cells"] * 2 ** len(symmetry_planes) == full_result.quality["cells"]
    assert np.abs(reduced_result.s - full_result.s).max() < 1e-3
    for name in ("e_v_m", "h_a_m", "far_field_v", "absorbed_w"):
        assert compute_relative_error(reduced_result.fields[name], full_result.fields[name]) < 2e-3


@pytest.mark.parametrize(
    ("symmetry_planes", "asymmetric_feature"),
    [({"x": "magnetic"}, "tissue"), ({"y": "electric"}, "port 1"), ({"z": "magnetic"}, "port 1")],
)
def test_invalid_symmetry_plane_is_rejected(symmetry_planes, asymmetric_feature):
    with pytest.raises(emsim.EmsimError, match=f"symmetry.*{asymmetric_feature}.* mirror image"):
        emsim.info("dipole-on-block", settings={"symmetry": symmetry_planes, "accuracy": "draft"})


def test_plane_wave_reflection_from_layers_matches_transmission_line_model():
    slab = emsim.Slab(size_mm=(4, 4), depth_mm=14, unbounded=(*SIDES, "-z"))
    result = simulate_draft_scene(phantom=slab, plane_wave={}, accuracy="normal", mesh={"margin_mm": 6})
    probe_height_m, material_names = result.geometry["port_position_m"][0, 2], ["skin", "breast-fat", "breast-gland"]
    expected = [
        1
        + exact.compute_stack_reflection(
            compute_permittivities(material_names, frequency_hz), [2e-3, 8e-3], frequency_hz
        )
        * np.exp(-2j * exact.compute_wavenumber(1, frequency_hz) * probe_height_m)
        for frequency_hz in result.frequency_hz
    ]
    assert np.abs(result.s[:, 0, 0] - expected).max() < 0.01
