"""Wave ports and complex references, against exact guides, lines and circuits."""

from dataclasses import replace

import numpy as np
import pytest
import scipy
import skrf

import emsim
from emsim.core.constants import ETA_0, LIGHT_SPEED, MM
from emsim.fdtd.model import discretise_layout
from emsim.simulation.expansion import expand_scene
from emsim.verification.lines import compute_elliptic_ratio
from emsim.verification.waveguides import Guide, compare_two_port, draw_guide
from tests.fdtd.test_gpu import install_fake_gpus  # noqa: F401 (a fixture)

WIDTH_MM, HEIGHT_MM, LENGTH_MM = 23, 10, 30
PLUG_GUIDE = Guide("rectangular", WIDTH_MM, HEIGHT_MM, LENGTH_MM, (8, 12), plug_span_mm=(12, 17), plug_permittivity=2)


def create_box(material, min_mm, max_mm):
    return emsim.Box(material=material, min_mm=min_mm, max_mm=max_mm)


def create_scene(band_ghz, count=3, **keys):
    frequencies = {"start_ghz": band_ghz[0], "stop_ghz": band_ghz[1], "count": count}
    return emsim.Scene(**{"solver": "fdtd", "accuracy": "draft", "frequencies": frequencies} | keys)


def create_port(z_mm=0, direction="+z", **keys):
    corners = {"min_mm": (0, 0, z_mm), "max_mm": (WIDTH_MM, HEIGHT_MM, z_mm)}
    return {"kind": "wave", "direction": direction} | corners | keys


def create_guide_scene(*objects, band_ghz=(8, 12), wall="metal", **keys):
    guide = [
        create_box(wall, (-1, -1, 0), (WIDTH_MM + 1, HEIGHT_MM + 1, LENGTH_MM)),
        create_box("air", (0, 0, 0), (WIDTH_MM, HEIGHT_MM, LENGTH_MM)),
    ]
    defaults = {
        "materials": {"slab": {"permittivity": 3}},
        "ports": [create_port(), create_port(LENGTH_MM, "-z")],
        "mesh": {"margin_mm": 4, "absorber_cells": 4},
    }
    return create_scene(band_ghz, objects=[*guide, *objects], **defaults | keys)


def solve_scene(scene, **options):
    result = emsim.simulate(scene, threads=1, **options)
    assert result.quality["converged"]
    return result


def solve_mode(scene):
    """Return the first port's mode, without a time-domain solve."""
    layout = expand_scene(scene).layout
    return next(iter(discretise_layout(layout).sheets.values())).compute_spectrum(layout.frequencies_hz)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [3, 13])
def test_plug_matches_exact_two_port(seed):
    guide = draw_guide(seed)
    outcome = compare_two_port(guide.create_scene(), guide)
    assert outcome.is_converged and outcome.error < 0.01


@pytest.mark.parametrize("seed", [2, 6, 9])
def test_empty_guide_reflects_under_minus_40_db(seed):
    guide = replace(draw_guide(seed), plug_span_mm=None)
    assert compare_two_port(guide.create_scene().replace(accuracy="draft"), guide).error < 0.01


@pytest.mark.slow
def test_result_does_not_depend_on_what_lies_behind_the_port():
    lines_mm = {"x_mm": np.arange(-10, 11) * 1.4375, "y_mm": np.arange(-9, 10), "z_mm": np.arange(-6, 37)}
    guides = [
        replace(PLUG_GUIDE, wall_overhang_mm=wall, bore_overhang_mm=bore) for wall, bore in ((0, 0), (4, 0), (4, 2))
    ]
    s = [solve_scene(guide.create_scene(3).replace(mesh=lines_mm | {"absorber_cells": 4})).s for guide in guides]
    assert np.abs(s[1:] - s[0]).max() < 1e-3


def test_copper_guide_has_exact_attenuation_and_field_for_one_watt():
    line = {"min_mm": (WIDTH_MM / 2, 5, 3), "max_mm": (WIDTH_MM / 2, 5, 27), "step_mm": 6}
    result = solve_scene(
        create_guide_scene(wall="copper", fields={"frequencies_ghz": [8, 12], "far_field": False} | line)
    )
    ratios = (LIGHT_SPEED / (2 * WIDTH_MM * MM) / result.frequency_hz) ** 2
    impedances_ohm = ETA_0 / np.sqrt(1 - ratios)
    resistances_ohm = np.sqrt(np.pi * result.frequency_hz * ETA_0 / LIGHT_SPEED / 5.8e7)
    expected_per_m = (
        resistances_ohm * impedances_ohm / (ETA_0**2 * HEIGHT_MM * MM) * (1 + 2 * HEIGHT_MM / WIDTH_MM * ratios)
    )
    assert result.geometry["propagation_constant_per_m"][:, 0].real == pytest.approx(expected_per_m, rel=0.03)
    assert -np.log(np.abs(result.s[:, 1, 0])) / (LENGTH_MM * MM) == pytest.approx(expected_per_m, rel=0.03)
    assert result.geometry["mode_impedance_ohm"][:, 1] == pytest.approx(impedances_ohm, rel=0.01)
    # The field has no standing wave at the edges of the band, where the sheets alone are mismatched.
    expected_v_m = np.sqrt(4 * impedances_ohm[[0, -1], None] / (WIDTH_MM * HEIGHT_MM * MM**2))
    field_ratios = np.abs(result.fields["e_v_m"][:, :, 0, 0, :, 1]) / expected_v_m
    assert np.ptp(field_ratios, axis=-1).max() < 1e-3
    assert field_ratios == pytest.approx(1, abs=0.02)  # the staggering of draft cells adds (βΔ)²/16 + (ωΔt)²/16
    assert result.fields["power_balance"] == pytest.approx(1, abs=1e-3)


def test_lossy_mode_balances_its_power():
    liquid = {"permittivity": 60, "conductivity_s_m": 1}
    keys = {"materials": {"liquid": liquid}, "fields": {"frequencies_ghz": [1], "far_field": False}}
    filling = create_box("liquid", (0, 0, 0), (WIDTH_MM, HEIGHT_MM, 15))
    result = solve_scene(create_guide_scene(filling, band_ghz=(1, 1.5), ports=[create_port()], **keys))
    assert result.fields["power_balance"].item() == pytest.approx(1, abs=0.005)


def test_slab_loaded_guide_matches_transverse_resonance():
    slab_mm = 8
    scene = create_guide_scene(create_box("slab", (0, 0, 0), (slab_mm, HEIGHT_MM, LENGTH_MM)), accuracy="normal")
    for frequency_hz, constant in zip(
        scene.frequencies.to_hz(), solve_mode(scene).propagation_constants_per_m, strict=True
    ):
        wavenumber = 2 * np.pi * frequency_hz / LIGHT_SPEED

        def compute_residual(beta, k=wavenumber):
            slab_k, air_k = np.sqrt(np.array([3, 1]) * k**2 - beta**2 + 0j)
            return (slab_k / np.tan(slab_k * slab_mm * MM) + air_k / np.tan(air_k * (WIDTH_MM - slab_mm) * MM)).real

        expected = scipy.optimize.brentq(compute_residual, 0.97 * constant.imag, 1.03 * constant.imag)
        assert constant.imag == pytest.approx(expected, rel=3e-3)


def test_mode_of_guide_with_round_rod_is_an_eigenmode_of_the_scheme():
    rod = emsim.Cylinder(material="slab", start_mm=(10, 5, 0), end_mm=(10, 5, LENGTH_MM), radius_mm=3)
    result = solve_scene(create_guide_scene(rod, fields={"frequencies_ghz": [8, 12], "far_field": False}))
    expected = np.exp(-result.geometry["propagation_constant_per_m"][:, 0] * LENGTH_MM * MM)
    assert np.abs(result.s[:, 0, 0]).max() < 0.005 and np.abs(result.s[:, 1, 0] - expected).max() < 0.005
    assert result.fields["power_balance"] == pytest.approx(1, abs=1e-3)


def create_line_scene(objects, min_mm, max_mm):
    ports = [
        emsim.WavePort(min_mm=(x_mm, *min_mm), max_mm=(x_mm, *max_mm), direction=direction)
        for x_mm, direction in ((0, "+x"), (10, "-x"))
    ]
    boxes = [create_box(material, (0, *low_mm), (10, *high_mm)) for material, low_mm, high_mm in objects]
    materials, symmetry = {"substrate": {"permittivity": 4.4}}, {"y": "magnetic"}
    return create_scene(
        (1, 6), materials=materials, objects=boxes, ports=ports, symmetry=symmetry, mesh={"margin_mm": 5}
    )


def create_coplanar_metal():
    return [("metal", (low_mm, 0), (high_mm, 0)) for low_mm, high_mm in ((-6, -0.7), (-0.5, 0.5), (0.7, 6))]


def test_microstrip_has_impedance_of_hammerstad_and_jensen():
    objects = [("substrate", (-10, 0), (10, 1)), ("metal", (-10, 0), (10, 0)), ("metal", (-0.95, 1), (0.95, 1))]
    result = solve_scene(create_line_scene(objects, (-8, 0), (8, 7)))
    line = skrf.media.MLine(skrf.Frequency(1, 1, 1, "GHz"), w=1.9 * MM, h=MM, t=None, ep_r=4.4, rho=None, tand=0)
    assert result.geometry["mode_impedance_ohm"][0, 0] == pytest.approx(line.z0[0], rel=0.03)
    assert np.abs(result.s[:, 0, 0]).max() < 0.015 and result.s[0, 1, 0].real > 0.9


def test_coplanar_line_has_impedance_of_conformal_map():
    result = solve_scene(
        create_line_scene([("substrate", (-6, -6), (6, 0)), *create_coplanar_metal()], (-5, -5), (5, 5))
    )
    expected_ohm = ETA_0 / 4 / np.sqrt(2.7) * compute_elliptic_ratio(0.5 / 0.7)
    assert result.geometry["mode_impedance_ohm"][0, 0] == pytest.approx(expected_ohm, rel=0.03)
    assert np.abs(result.s[:, 0, 0]).max() < 0.01


def test_backed_coplanar_line_has_its_grounds_joined():
    objects = [("substrate", (-6, -1), (6, 0)), ("metal", (-6, -1), (6, -1)), *create_coplanar_metal()]
    ratio_sum = 1 / compute_elliptic_ratio(0.5 / 0.7)
    substrate_ratio = 1 / compute_elliptic_ratio(np.tanh(np.pi * 0.5 / 2) / np.tanh(np.pi * 0.7 / 2))
    expected_ohm = ETA_0 / 2 / np.sqrt((ratio_sum + 4.4 * substrate_ratio) * (ratio_sum + substrate_ratio))
    impedances_ohm = solve_mode(create_line_scene(objects, (-4, -1), (4, 4))).impedances_ohm
    assert impedances_ohm[0] == pytest.approx(expected_ohm, rel=0.04)


def test_second_mode_is_reported_with_its_power(caplog):
    result = solve_scene(create_guide_scene(create_box("slab", (0, 0, 12), (8, HEIGHT_MM, 18)), band_ghz=(10, 14.5)))
    missing_powers = 1 - np.sum(np.abs(result.s) ** 2, axis=1)
    assert result.quality["higher_mode_power"] == pytest.approx(missing_powers.max(), abs=0.005)
    assert missing_powers.max() > 0.05 and result.quality["propagating_modes"] == 2 and "higher modes" in caplog.text


def test_given_impedance_renormalises_s():
    modal_result = solve_scene(scene := PLUG_GUIDE.create_scene(3).replace(accuracy="draft"))
    result = solve_scene(
        scene.replace(
            ports=[scene.ports[0].replace(impedance_ohm=300), scene.ports[1].replace(impedance_ohm=400 - 200j)]
        )
    )
    expected = skrf.network.z2s(modal_result.network().z, np.array([300, 400 - 200j]), s_def="power")
    assert np.abs(result.s - expected).max() < 3e-3
    assert result.network().z == pytest.approx(modal_result.network().z, rel=0.02)


def test_complex_reference_gives_power_waves_and_their_fields(tmp_path):
    arms = [emsim.Wire(start_mm=(0, 0, sign), end_mm=(0, 0, 32 * sign), radius_mm=0.25) for sign in (-1, 1)]
    port = emsim.Port(start_mm=(0, 0, -1), end_mm=(0, 0, 1))
    scene = create_scene((2.3, 2.7), objects=arms, ports=[port], fields={"frequencies_ghz": [2.5]})
    plain_result, chip_ohm = solve_scene(scene), 40 - 120j
    result = solve_scene(scene.replace(ports=[port.replace(impedance_ohm=chip_ohm)]), output=tmp_path / "chip.s1p")
    antenna_ohm = plain_result.input_impedance_ohm()[:, 0]
    expected = (antenna_ohm - np.conj(chip_ohm)) / (antenna_ohm + chip_ohm)
    assert np.abs(result.s[:, 0, 0] - expected).max() < 0.005
    assert result.fields["accepted_w"].item() == pytest.approx(1 - abs(expected[1]) ** 2, abs=0.005)
    assert result.fields["gain_dbi"] == pytest.approx(plain_result.fields["gain_dbi"], abs=0.03)
    assert result.input_impedance_ohm()[:, 0] == pytest.approx(antenna_ohm, rel=0.01)
    assert skrf.Network(tmp_path / "chip.s1p").z[:, 0, 0] == pytest.approx(antenna_ohm, rel=0.01)


def test_wave_port_beside_lumped_port_is_reciprocal_and_lossless():
    pin = emsim.Wire(start_mm=(11.5, 1, 23), end_mm=(11.5, 6.5, 23), radius_mm=0.3)
    short = create_box("metal", (0, 0, LENGTH_MM), (WIDTH_MM, HEIGHT_MM, LENGTH_MM))
    feed = emsim.Port(start_mm=(11.5, 0, 23), end_mm=(11.5, 1, 23))
    s = solve_scene(create_guide_scene(pin, short, ports=[feed, create_port()])).s
    assert np.abs(s - s.mT).max() < 2e-3 and np.abs(s.conj().mT @ s - np.eye(2)).max() < 5e-3
    assert np.abs(s[:, 1, 0]).min() > 0.5


def test_device_arrays_give_the_same_result(install_fake_gpus):  # noqa: F811
    scene = create_guide_scene(fields={"frequencies_ghz": [8], "far_field": False})
    assert np.abs(solve_scene(scene, device="cuda").s - solve_scene(scene, device="cpu").s).max() < 1e-5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"band_ghz": (6, 12)}, r"ports\[0\].*cut-off frequency of 6\.5\d? GHz"),
        ({"ports": [create_port(direction="-z")]}, "no guided mode"),
        ({"ports": [create_port(direction="+x")]}, "direction.*rectangle"),
        ({"ports": [create_port(min_mm=(5, 0, 0), max_mm=(18, HEIGHT_MM, 0))]}, "only a part of the guide"),
        ({"ports": [create_port(), create_port(name="copy")]}, "overlaps"),
        ({"ports": [create_port(kind="waves")]}, "unknown kind.*wave"),
        ({"ports": [create_port(reactance_ohm=5)]}, "impedance_ohm: is missing"),
        ({"mesh": {"min_mm": (-5, -5, 0)}, "fields": {"frequencies_ghz": [9]}}, "absorbing layer"),
        ({"plane_wave": {}}, "plane_wave"),
    ],
)
def test_invalid_port_is_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        solve_mode(create_guide_scene(**keys))


def test_scene_with_wave_port_round_trips_and_declines_shared_backgrounds(tmp_path):
    scene = create_guide_scene(variables={"z_mm": 2}, ports=[create_port("z_mm")])
    scene.to_toml(tmp_path / "scene.toml")
    assert emsim.load_scene(tmp_path / "scene.toml") == scene and scene.ports[0].min_mm[2] == 2
    assert not scene.can_share_background
    assert not create_scene((8, 12), antennas=[{"design": emsim.Horn()}]).can_share_background


@pytest.mark.slow
def test_horn_has_directivity_of_its_aperture():
    """The aperture field is TE10 with the quadratic phase of the flare. It omits the diffraction at the rim."""
    horn, wavenumber = emsim.Horn(), 2 * np.pi * 10e9 / LIGHT_SPEED * MM
    result = solve_scene(create_scene((9, 11), antennas=[{"design": horn}], fields={"frequencies_ghz": [10]}))
    positions, efficiency = (np.arange(200) + 0.5) / 200 - 0.5, 1
    for throat_mm, size_mm, profile in (
        (horn.width_mm, horn.aperture_width_mm, np.cos(np.pi * positions)),
        (horn.height_mm, horn.aperture_height_mm, np.ones(200)),
    ):
        phases = wavenumber * np.hypot(horn.flare_mm * size_mm / (size_mm - throat_mm), size_mm * positions)
        efficiency *= abs(np.mean(profile * np.exp(-1j * phases))) ** 2 / np.mean(profile**2)
    expected_dbi = 10 * np.log10(efficiency * wavenumber**2 * horn.aperture_width_mm * horn.aperture_height_mm / np.pi)
    assert result.fields["gain_dbi"].item() == pytest.approx(expected_dbi, abs=1)
    assert result.fields["power_balance"].item() == pytest.approx(1, abs=0.01)


def create_applicator_tables():
    return {
        "solver": "fdtd",
        "accuracy": "draft",
        "frequencies": {"start_ghz": 2.2, "stop_ghz": 2.7, "count": 3},
        "materials": {"ceramic": {"permittivity": 12, "tissue": False}},
        "antennas": [{"design": {"kind": "open-waveguide", "width_mm": 28, "height_mm": 14, "filling": "ceramic"}}],
        "objects": [{"shape": "box", "material": "fat", "min_mm": [-18, -14, 0], "max_mm": [18, 14, 24]}],
        "mesh": {"margin_mm": 10},
    }


@pytest.mark.slow
def test_exposure_of_an_applicator_balances_its_power():
    tables = create_applicator_tables()
    result = solve_scene(emsim.Scene(**tables, fields={"frequencies_ghz": [2.45], "sar": True, "far_field": False}))
    assert result.fields["accepted_w"].item() == pytest.approx(1 - abs(result.s[1, 0, 0]) ** 2, abs=2e-3)
    assert result.fields["power_balance"].item() == pytest.approx(1, abs=0.01)
    assert result.labels["sar_absorbed_w"].item() == pytest.approx(result.fields["absorbed_w"].item(), rel=0.01)


@pytest.mark.slow
def test_dataset_stores_the_mode(tmp_path):
    tumours = [{"diameter_mm": {"uniform": [7, 9]}, "center_mm": [0, 0, 10]}]
    recipe = emsim.Recipe(**create_applicator_tables(), tumours=tumours, calibration=["twin"])
    dataset = emsim.generate(recipe, tmp_path / "dataset", count=2, workers=1)
    assert dataset.geometry["mode_impedance_ohm"].shape == (2, 1, 3, 1) and np.all(dataset.quality["usable"][:])
    assert np.abs(dataset.s[0] - dataset.s[1]).max() > 1e-3


@pytest.mark.slow
def test_scene_with_wave_port_is_drawn(tmp_path):
    emsim.show(create_guide_scene(), tmp_path / "guide.png")
    assert (tmp_path / "guide.png").stat().st_size > 10_000
