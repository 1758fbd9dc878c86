"""The sim-to-real study: its scans beside full solves, and its use of the measured files."""

import json
import shutil

import numpy as np
import pytest

import emsim
from emsim.studies.sim_to_real.measured_scans import MeasuredScans
from emsim.studies.sim_to_real.ring_fields import RingFields
from tests.support.runs import start_threaded_cluster
from tests.support.scenes import compute_relative_error
from tests.support.synthetic_datasets import draw_complex_noise


@pytest.fixture(scope="module", name="scheduler")
def start_scheduler():
    with start_threaded_cluster(1) as address:
        yield address


@pytest.mark.slow
@pytest.mark.parametrize(("roll_deg", "wall"), [(0, "magnetic"), (90, "electric")])
def test_fields_of_one_antenna_give_the_scans_of_a_full_solve(roll_deg, wall, scheduler, tmp_path):
    """The antennas lie along the axes, so that the mesh has the symmetry that the study assumes.

    The tolerance covers the interpolation of the recorded field, the two meshes, and the echo from the skin.
    """
    settings = {"phantom.radius_mm": 30, "array.radius_mm": 36, "array.count": 1, "array.angle_deg": 90}
    settings |= {"array.roll_deg": roll_deg, "symmetry.x": wall, "mesh.cell_mm": 2.5, "fields.step_mm": 2}
    settings |= {"fields.min_mm": [0, -38, -6], "fields.max_mm": [38, 38, 30]}
    recipe = emsim.load_recipe("sim-to-real", settings, "tiny")
    with emsim.generate(recipe, tmp_path / "fields", scheduler=scheduler) as dataset:
        fields = RingFields.from_dataset(dataset, 0)
    pair = {"kind": "rotating", "transmitter_deg": [90], "receiver_deg": [180], "radius_mm": 36, "roll_deg": roll_deg}
    scene = fields.scene.replace(
        array=pair | {"antenna": fields.scene.array.antenna},
        tumours=[{"diameter_mm": 10, "center_mm": [-6, 0, 13]}],
        calibration=["twin"],
        symmetry={},
        fields=None,
        inclusion_bounds=None,
    )
    result = emsim.simulate(scene)
    antennas, twin_s = fields.locate_antennas(1e3 * result.geometry["port_position_m"]), result.references["twin"]
    s = fields.compute_tumour_free_s(*antennas, np.array([[0, 1], [1, 0]]))
    centres_mm, signals = fields.compute_tumour_signals(
        np.array([0, 6, 13]), 5, emsim.MATERIALS["tumour"], np.array([15]), antennas
    )
    assert centres_mm[0] == pytest.approx([-6, 0, 13])
    assert compute_relative_error(s, twin_s[:, [0, 1], [1, 0]]) < 0.1
    assert compute_relative_error(signals[0], result.s - twin_s) < 0.15


def test_pair_of_scans_gives_the_change_but_for_a_multiple_of_the_scan(tmp_path):
    rng, bearings_rad = np.random.default_rng(0), 2 * np.pi * np.arange(5) / 5
    positions_mm = 50 * np.column_stack([np.cos(bearings_rad), np.sin(bearings_rad), np.zeros(5)])
    channels = np.array([[0, 1], [1, 2], [2, 3], [3, 4], [0, 4]])
    reference, change = draw_complex_noise(rng, 1, (2, 1, 4, 5))
    partner = np.roll(reference + change, -1, -1) * reference / np.roll(reference, -1, -1)
    scans = MeasuredScans(tmp_path, None, None, None, positions_mm, channels, reference + change, partner)
    multiples = (scans.recover_changes() - change) / reference
    assert np.abs(multiples - multiples[..., :1]).max() < 1e-4


@pytest.mark.slow
def test_measured_tumours_affect_only_their_own_rows(reference_data, scheduler, tmp_path):
    directory = tmp_path / "scans"
    with pytest.raises(emsim.InputError, match="--measurements"):
        emsim.reproduce("sim-to-real", tmp_path / "run", size="tiny")
    directory.mkdir()
    for path in (reference_data / "brigid").glob("*.csv"):
        if not path.name.startswith("B") or path.name.startswith(("B0_P0_", "B0_P3_", "B0_P5_")):
            shutil.copyfile(path, directory / path.name)

    def predict_positions_mm():
        emsim.reproduce("sim-to-real", tmp_path / "run", size="tiny", measurements=directory, scheduler=scheduler)
        tables = json.loads((tmp_path / "run/findings.json").read_text())["tables"]
        return {
            row[1]: row[2:5] for table in tables if table["title"] == "Each measured tumour" for row in table["rows"]
        }

    positions_mm = predict_positions_mm()
    for path in directory.glob("B0_P5_*"):
        path.unlink()
    (directory / "ground_truth.csv").write_text("phantom,plug,x_mm,y_mm,z_mm\nB0,3,-40,0,10\n")
    assert positions_mm.keys() == {3, 5} and predict_positions_mm()[3] == pytest.approx(positions_mm[3], abs=0.01)
