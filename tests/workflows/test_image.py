"""`emsim image` and `emsim.image`, with radar."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

import emsim
from emsim.core.constants import LIGHT_SPEED

FREQUENCY_HZ = np.linspace(1.5e9, 4.5e9, 31)
TUMOURS_M = np.array([[-0.035, 0.02, 0.012], [0.005, -0.022, 0.048], [0.04, 0.038, 0.015], [-0.012, -0.01, 0.03]])
FRAME = Rotation.random(rng=1000)


def write_merit_scans(directory, tumours_m, index):
    """Write scans of point scatterers in a cup, at 0° and 36°, with a direct path that is 30 dB stronger."""
    rings = [(10, 9, 0), (10, 32, 18), (5, 58, 12)]
    angles_deg = [(start + 360 * n / count, -elevation) for count, elevation, start in rings for n in range(count)]
    positions_m = Rotation.from_euler("ZY", angles_deg, degrees=True).apply([0.07, 0, 0])
    first, second = np.triu_indices(len(positions_m), 1)
    directory.mkdir()
    np.savetxt(directory / "frequencies.csv", FREQUENCY_HZ)
    np.savetxt(directory / "antenna_locations.csv", FRAME.apply(positions_m), "%.4f", ",")
    np.savetxt(directory / "channel_names.csv", np.column_stack([first, second]) + 1, "%d", ",")
    wavenumbers, rng = 2 * np.pi * index * FREQUENCY_HZ[:, None] / LIGHT_SPEED, np.random.default_rng(0)
    direct = 3 * np.exp(-1j * wavenumbers * np.linalg.norm(positions_m[first] - positions_m[second], axis=1))
    table = ["file,tumour_x_mm,tumour_y_mm,tumour_z_mm"]
    for number, tumour_m in enumerate(tumours_m):
        for angle_deg in (0, 36):
            centre_m = Rotation.from_euler("z", angle_deg, degrees=True).apply(tumour_m)
            distances_m = cdist([centre_m], positions_m)[0]
            fields = 0.02 * np.exp(-1j * wavenumbers * distances_m) / distances_m
            s = direct + fields[:, first] * fields[:, second] + rng.normal(0, 0.05, (*direct.shape, 2)) @ [1, 1j]
            name = f"phantom{number}_p{angle_deg:03}.csv"
            (directory / name).write_text("\n".join(",".join(f"{z:.4f}" for z in row) for row in s).replace("j", "i"))
            table.append(",".join([name, *map(str, 1000 * FRAME.apply(centre_m))]))
    (directory / "labels.csv").write_text("\n".join(table))


@pytest.fixture(scope="module", name="cup")
def import_cup_scans(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cup")
    write_merit_scans(directory / "scans", TUMOURS_M, 3.5)
    return emsim.import_measurements(directory / "scans", directory / "data")


@pytest.fixture(scope="module", name="slice_path")
def simulate_slice(tmp_path_factory):
    scene = emsim.Scene(
        solver="mom",
        accuracy="draft",
        frequencies={"start_ghz": 1, "stop_ghz": 4, "count": 10},
        objects=[{"shape": "circle", "material": "fat-median", "center_mm": (3, -2), "radius_mm": 40}],
        tumours=[{"diameter_mm": 8, "center_mm": (-14, 19)}],
        probes={"count": 12, "radius_mm": 110},
        calibration=["twin"],
    )
    emsim.simulate(scene, path := tmp_path_factory.mktemp("slice") / "slice.h5")
    return path


@pytest.mark.slow
def test_default_locates_tumours_anywhere_in_the_frame_of_each_rotated_scan(cup):
    images = emsim.image(cup, sample=[0, 3, 4])
    assert set(images["artefact_removal"]) == {"rotation"}
    assert images["localisation_error_m"].max() < 0.005
    assert images["medium_permittivity"] == pytest.approx(3.5**2, rel=0.2)
    for image, peak_m in zip(images["intensity"], images["peak_position_m"], strict=True):
        indices = np.unravel_index(image.argmax(), image.shape)
        brightest_m = [images[axis][index] for axis, index in zip("xyz", indices, strict=True)]
        np.testing.assert_allclose(peak_m, brightest_m, atol=np.diff(images["x"]).max() / 2)


def test_images_do_not_depend_on_the_workers_or_the_selection(cup):
    options = {"method": "das", "background_permittivity": 12.25, "voxel_mm": 6}
    images = emsim.image(cup, sample=[1, 2, 3], workers=3, **options)
    assert np.array_equal(images["intensity"][1], emsim.image(cup[[2]], workers=1, **options)["intensity"][0])


@pytest.mark.parametrize("method", [None, "das", "dmas", "least-squares"])
def test_radar_finds_a_simulated_tumour_through_two_media(method, slice_path):
    images = emsim.image(slice_path, method=method, image_size_mm=100, voxel_mm=2)
    assert np.linalg.norm(images["peak_position_m"][0] - (-0.014, 0.019)) < 0.004
    assert images["body_radius_m"][0] == pytest.approx(0.04, abs=0.004)
    assert images["scr_db"][0] > 0


def test_image_does_not_depend_on_labels(slice_path, tmp_path):
    with h5py.File(shutil.copy(slice_path, tmp_path), "r+") as file:
        file["labels/tumour_center_m"][...] *= -1
    images = [emsim.image(path, voxel_mm=5) for path in (slice_path, tmp_path / slice_path.name)]
    assert np.array_equal(images[0]["intensity"], images[1]["intensity"])
    assert images[0]["localisation_error_m"] < 0.005 < 0.04 < images[1]["localisation_error_m"]


def test_central_scatterer_without_a_body_is_not_removed_as_an_artefact():
    scene = emsim.Scene(
        solver="mom",
        background="liquid",
        materials={"liquid": {"permittivity": 9}},
        frequencies={"values_ghz": [1, 1.5, 2]},
        objects=[{"shape": "circle", "material": "tumour", "center_mm": (1, 0), "radius_mm": 3}],
        probes={"count": 8, "radius_mm": 60},
    )
    images = emsim.image(emsim.simulate(scene), background_permittivity=9)
    np.testing.assert_allclose(images["peak_position_m"][0], (0.001, 0), atol=5e-4)


def test_command_writes_arrays_and_a_picture_and_keeps_other_files(slice_path, cli):
    output = cli("image", slice_path, "-o", "a.npz", "--method", "das", "--image-size-mm", 80, "--voxel-mm", 4)
    assert all(text in output for text in ("das radar", "twin", "localisation error", "a.png"))
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    with np.load("a.npz") as arrays:
        assert arrays["intensity"].shape == (1, 20, 20)
        np.testing.assert_allclose(arrays["x"][[0, -1]], (-0.038, 0.038))
    np.savez("own.npz", values=[1])
    assert "not a file of images" in cli("image", slice_path, "-o", "own.npz", status=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "dams"}, "Did you mean 'd"),
        ({"method": "das", "regulariser": "tikhonov"}, "does not apply to the method das"),
        ({"method": "born", "artefact_removal": "svd"}, "does not apply to the method born"),
        ({"background_permittivity": float("nan")}, "cannot be nan"),
        ({"image_size_mm": -5}, "cannot be -5"),
        ({"voxel_mm": 1e-4}, "at most 16,777,216 voxels"),
        ({"artefact_removal": "adipose"}, "needs a reference scan"),
        ({"reference_sample": 7}, "is not in the dataset"),
        ({"output": "image.png"}, "is not a .npz file"),
    ],
)
def test_invalid_options_are_refused(options, message, slice_path):
    with pytest.raises(emsim.InputError, match=message):
        emsim.image(slice_path, **options)


def test_touchstone_scans_are_refused_for_lack_of_positions(tmp_path):
    (tmp_path / "scan.s1p").write_text("# GHz S MA R 50\n2 0.1 0\n3 0.5 90\n")
    with pytest.raises(emsim.InputError, match="has no antenna positions"):
        emsim.image(emsim.import_measurements(tmp_path, tmp_path / "data"))


def test_default_locates_measured_tumours(reference_data, tmp_path):
    """benchmarks/radar.py has all 55."""
    dataset = emsim.import_measurements(reference_data / "merit", tmp_path / "data")
    peaks_m = emsim.image(dataset, sample=[1, 3])["peak_position_m"]
    assert np.linalg.norm(peaks_m - [(0.015, 0, 0.0346), (0.015, 0, 0.0303)], axis=1).max() < 0.01


@pytest.mark.slow
def test_measured_manitoba_scan_shows_one_tumour_with_and_without_its_reference(reference_data, tmp_path):
    dataset = emsim.import_measurements(reference_data / "manitoba", tmp_path / "data")
    assert dataset.s.shape == (3, 72, 1001, 1, 1)
    peaks_m = [emsim.image(dataset, sample=1, reference_sample=index)["peak_position_m"][0] for index in (None, 0)]
    assert np.linalg.norm(peaks_m[0] - peaks_m[1]) < 0.006
    assert 0.02 < np.linalg.norm(peaks_m[1]) < 0.06


@pytest.mark.slow
def test_model_trained_on_images_is_saved_with_its_grid_and_ignores_the_twin(tmp_path):
    recipe = emsim.Recipe(
        solver="mom",
        accuracy="draft",
        count=16,
        background="liquid",
        materials={"liquid": {"permittivity": 5, "tissue": False}},
        frequencies={"values_ghz": [1.5, 2.5]},
        objects=[{"shape": "circle", "material": "fat-median", "center_mm": (0, 0), "radius_mm": 30}],
        tumours=[{"count": {"values": [0, 1]}, "diameter_mm": 10}],
        probes={"count": 8, "radius_mm": 50},
        calibration=["twin"],
    )
    dataset = emsim.generate(recipe, tmp_path / "data", workers=1)
    emsim.learn.train("tree", dataset, tmp_path / "model", features="image")
    model = emsim.learn.load_model(tmp_path / "model")
    predictions = emsim.learn.predict(model, dataset, split="test")["prediction"]
    assert np.array_equal(predictions, dataset["test"].labels["tumour_present"][:])
    with h5py.File(shutil.copy(dataset.path, tmp_path), "r+") as file:
        file["s_twin"][...] = 0
    features = [model.features.extract_features(data[:2]) for data in (dataset, emsim.open_dataset(tmp_path))]
    assert features[0].shape == (2, 32 * 32 + 1)
    assert np.array_equal(*features)
