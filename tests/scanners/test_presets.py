"""The scanners of the catalogue."""

import numpy as np
import pytest

import emsim
from emsim.core.constants import ETA_0
from emsim.scanners.presets import list_scanner_names
from emsim.simulation.expansion import expand_scene
from emsim.simulation.hardware import locate_tissue
from tests.support.runs import start_threaded_cluster

# Tissues of low permittivity allow large cells.
SMALL_BREAST = {"kind": "hemisphere", "radius_mm": 20, "skin_mm": 3, "skin_material": "fat", "gland_material": "fat"}
SHORT_HORN = {"flare_mm": 20, "aperture_width_mm": 44, "aperture_height_mm": 30, "gap_mm": 4}
REDUCED_ARRAYS = {
    "manitoba": {
        "transmitter_deg": [0],
        "receiver_deg": [90],
        "radius_mm": 28,
        "clearance_mm": 2,
        "antenna": SHORT_HORN,
    },
    "brigid": {"counts": [2], "angles_deg": [90], "starts_deg": [0], "radius_mm": 24},
    "dartmouth": {"count": 1, "radius_mm": 34},
    "mammowave": {"transmitter_deg": [0], "receiver_deg": [180], "radius_mm": 40, "receiver_radius_mm": 30},
    "maria": {"count": 1, "angle_deg": 180, "azimuths_deg": [0], "radius_mm": 26},
    "tsar": {"counts": [1], "angles_deg": [90], "standoff_mm": 8},
}


@pytest.fixture(scope="module", name="scheduler")
def start_scheduler():
    with start_threaded_cluster(1) as address:
        yield address


def get_port_positions_mm(scene):
    return np.array(
        [[port.get_centre_line().mean(axis=0) for port in view.ports.values()] for view in expand_scene(scene).views]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", list_scanner_names())
def test_preset_makes_a_dataset_in_which_the_tumour_shows(name, scheduler, tmp_path):
    recipe = {"scanner": name, "accuracy": "draft", "calibration": ["twin"], "measurement": {"preset": name}}
    recipe |= {"tumours": [{"diameter_mm": 12, "material": "axilla-lung"}], "shortcuts": False}
    if name in REDUCED_ARRAYS:
        recipe |= {"phantom": SMALL_BREAST, "array": REDUCED_ARRAYS[name] | {"apex_distance_mm": 12}}
        recipe |= {"frequencies": {"values_ghz": [1, 2, 3]}, "labels": {"size_mm": [40] * 3, "shape": [8] * 3}}
        recipe |= {"mesh": {"cell_mm": 4, "absorber_cells": 6}}
    else:
        recipe |= {"phantom": {"kind": "breast-slice"}, "frequencies": {"values_ghz": [1]}}
    with emsim.generate(recipe, tmp_path / "dataset", scheduler=scheduler) as dataset:
        assert dataset.labels["tumour_present"][0] and dataset.quality["usable"][0]
        s_clean = dataset.s_clean[0]
        assert 1e-5 < np.linalg.norm(s_clean - dataset.s_twin[0]) / np.linalg.norm(s_clean) < 0.5
        assert 0 < np.linalg.norm(dataset.s[0] - s_clean) / np.linalg.norm(s_clean) < 0.1
        assert "scanner" not in dataset.recipe and "preset" not in dataset.recipe["measurement"]


@pytest.mark.parametrize(
    ("name", "view_count", "port_count"),
    [
        ("manitoba", 72, 2),
        ("brigid", 1, 24),
        ("dartmouth", 1, 16),
        ("mammowave", 800, 2),
        ("maria", 2, 60),
        ("tsar", 140, 1),
    ],
)
def test_one_key_gives_the_published_counts(name, view_count, port_count):
    scene = emsim.Scene(scanner=name.upper(), phantom={"preset": "hemisphere"})
    assert (scene.view_count, scene.port_count) == (view_count, port_count)
    assert emsim.load_scene(scene.to_tables()) == scene


def test_brigid_has_the_measured_antenna_positions(reference_data):
    expected_mm = 1e3 * np.loadtxt(reference_data / "brigid/antenna_locations.csv", delimiter=",")
    scene = emsim.Scene(scanner="brigid", phantom={"kind": "hemisphere", "radius_mm": 69})
    assert get_port_positions_mm(scene)[0] == pytest.approx(expected_mm, abs=0.51)  # the file is rounded to 1 mm
    assert scene.frequencies.to_hz() == pytest.approx(np.loadtxt(reference_data / "brigid/frequencies.csv"))


@pytest.mark.parametrize("radius_mm", [40, 75, 100])
def test_rigid_ring_rises_only_as_far_as_its_clearance_requires(radius_mm):
    array = {"count": 4, "radius_mm": 76, "apex_distance_mm": 60, "clearance_mm": 3, "antenna": {"length_mm": 20}}
    scene = emsim.Scene(scanner="dartmouth", phantom={"kind": "hemisphere", "radius_mm": radius_mm}).replace(
        array=array
    )
    positions_mm = get_port_positions_mm(scene)[0]
    assert np.hypot(*positions_mm[:, :2].T) == pytest.approx(76)
    # The nearest part of a dipole's box is 3.25 mm nearer to the axis, and 13 mm lower.
    contact_height_mm = np.sqrt(radius_mm**2 - 72.75**2) + 13 if radius_mm > 73 else -np.inf
    assert positions_mm[:, 2] == pytest.approx(max(radius_mm - 60, contact_height_mm) + 0.5, abs=0.51)


def test_cup_stays_clear_of_an_unbounded_chest():
    slab = {"kind": "slab", "unbounded": ["-x", "+x", "-y", "+y", "-z"]}
    expanded = expand_scene(emsim.Scene(scanner="brigid", phantom=slab))
    points_mm = np.concatenate([antenna.sample_points_mm for antenna in expanded.hardware[0].antennas])
    assert 0.5 <= points_mm[:, 2].min() < 2 and locate_tissue(
        expanded.layout, None
    ).find_apex_height() == pytest.approx(0, abs=1e-3)


def test_scene_keys_override_the_preset():
    scene = emsim.load_scene(
        {"scanner": "dartmouth", "phantom": SMALL_BREAST, "frequencies": {"values_ghz": [1.3]}},
        {"array.standoff_mm": 5, "array.antenna.length_mm": 30, "materials.glycerin-bath.conductivity_scale": 0.5},
    )
    assert (scene.array.count, scene.array.radius_mm, scene.array.antenna.kind) == (16, None, "monopole")
    assert scene.materials["glycerin-bath"].compute_permittivity(1.3e9) == pytest.approx(22 - 8.3j, abs=0.05)
    assert emsim.Scene(scanner="fresnel", phantom={"preset": "breast-fatty"}).phantom.slice_mm == 0
    assert emsim.load_scene({"scanner": "maria", "cohort": "screening"}, sample=0).phantom.chest == "flat"
    assert (
        emsim.Scene(scanner="maria", phantom=emsim.SyntheticBreast(density_class=1, chest="curved")).phantom.chest
        == "curved"
    )
    for name in ("manitobba", {"choice": ["maria", "tsar"]}):
        with pytest.raises(emsim.InputError, match=r"scanner: .* is not the name of one scanner"):
            emsim.load_recipe({"scanner": name})


@pytest.mark.slow
def test_manitoba_horn_has_the_gain_of_its_data_sheet(reference_data):
    frequency_ghz, expected_dbi = np.loadtxt(reference_data / "manitoba/gain.csv", delimiter=",", skiprows=1).T
    scene = emsim.load_scene("ridged-horn", {"accuracy": "draft", "fields.step_deg": 10})
    assert scene.antennas[0].design == emsim.Scene(scanner="manitoba").array.antenna
    fields = emsim.simulate(scene).fields
    intensities_w = np.sum(np.abs(fields["far_field_v"][0, :, 0, 0]) ** 2, axis=-1) / (2 * ETA_0)
    gains_dbi = 10 * np.log10(4 * np.pi * intensities_w / fields["accepted_w"][0])
    assert gains_dbi == pytest.approx(np.interp(scene.fields.frequencies_ghz, frequency_ghz, expected_dbi), abs=1.5)
