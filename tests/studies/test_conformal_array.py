"""The conformal-array analysis, on data in which each target changes |S| in one sub-band."""

from itertools import product

import numpy as np
import pytest

import emsim
from emsim.fdtd.model import discretise_layout
from emsim.learn.network_training import ARCHITECTURES
from emsim.learn.training import GRID_TARGETS
from emsim.simulation.expansion import expand_scene
from emsim.studies.conformal_array import _score_predictions, derive_test_recipes
from tests.support.study_analyses import (
    get_headline_scores,
    get_table,
    get_table_scores,
    list_checkpoints,
    run_analysis,
)
from tests.support.synthetic_datasets import TEST, TRAIN, VALIDATION, write_dataset

TARGET_NAMES = ("angle_deg", "depth_mm", "length_mm")
TARGET_CENTRES, TARGET_HALF_RANGES = np.array([0, 20, 10]), np.array([30, 10, 6])
AXES = {"frequency": np.linspace(8e9, 11e9, 6)}


def write_tumours(directory, normalised_targets, splits, test_sign):
    """Write targets in [-1, 1]. Sub-bands 0, 2 and 4 change by 3 dB per unit, times `test_sign` in the test split."""
    levels_db = np.full((len(normalised_targets), 6), -10.0)
    levels_db[:, ::2] += 3 * np.where(np.equal(splits, TEST), test_sign, 1).reshape(-1, 1) * normalised_targets
    targets = TARGET_CENTRES + TARGET_HALF_RANGES * normalised_targets
    columns = {f"parameters/{name}": values for name, values in zip(GRID_TARGETS, targets.T, strict=True)}
    columns["s"] = 10 ** (levels_db[:, None, :, None, None] / 20)
    return write_dataset(directory, columns, AXES, splits=splits, recipe_tables={"phantom": {}, "tumours": [{}]})


def write_six_antenna_scans(directory):
    """Write a healthy sample, and tumours at 30° and -30° that double S21 and add 10 % to S65."""
    s = np.full((3, 1, 6, 6, 6), 0.1)
    s[1, ..., 1, 0], s[2, ..., 5, 4] = 0.2, 0.11
    columns = {
        "s": s,
        "labels/tumour_present": [False, True, True],
        "parameters/tumours.0.angle_deg": [0.0, 30.0, -30.0],
    }
    return write_dataset(directory, columns, AXES, splits=TEST)


def analyse_tumours(output_directory, dataset_name, test_sign):
    rng, data_directory = np.random.default_rng(0), output_directory / dataset_name
    grid_targets = np.array(list(product(np.linspace(-1, 1, 5), repeat=3)))
    splits = rng.permutation(np.repeat([TRAIN, VALIDATION, TEST], [96, 14, 15]))
    datasets = {
        "conformal-array": write_tumours(data_directory / "grid", grid_targets, splits, test_sign),
        "off-grid": write_tumours(data_directory / "off-grid", rng.uniform(-1, 1, (40, 3)), TEST, test_sign),
        "six-antennas": write_six_antenna_scans(data_directory / "six-antennas"),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in ("abfs", "se", "cbam", "transformer"):  # a higher learning rate converges in 60 steps
            patch.setitem(ARCHITECTURES[name].hyperparameters, "learning_rate", 0.01)
        return run_analysis("conformal-array", datasets, output_directory, max_epochs=20)


@pytest.fixture(scope="module", name="output_directory")
def create_output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("conformal")


@pytest.fixture(scope="module", name="results")
def analyse_consistent_data(output_directory):
    return analyse_tumours(output_directory, "consistent", 1)


@pytest.mark.slow
@pytest.mark.parametrize("target_name", TARGET_NAMES)
def test_regressors_recover_the_target_and_shuffled_labels_do_not(target_name, results):
    r_squared = get_table_scores(results, "Each network", f"{target_name} r_squared")
    assert r_squared.pop("abfs, shuffled labels") < 0.35
    assert len(r_squared) == 11 and min(r_squared.values()) > 0.65


def test_depth_table_partitions_the_off_grid_errors(results):
    intervals, tumour_counts, angle_errors_deg, *_ = zip(*get_table(results, "ABFS, by depth").rows, strict=True)
    assert intervals == ("10-15", "15-20", "20-25", "25-30") and sum(tumour_counts) == 40
    pooled_error_deg = np.sqrt(np.average(np.square(angle_errors_deg), weights=tumour_counts))
    assert pooled_error_deg == pytest.approx(get_headline_scores(results)["abfs: angle_deg rmse"])


def test_transmission_changes_match_the_injected_ratios(results):
    expected = [[60, 0, 0, 0, 0, 20 * np.log10(1.1)], [120, 20 * np.log10(2), 0, 0, 0, 0]]
    np.testing.assert_allclose(get_table(results, "Change in dB").rows, expected, atol=1e-5)


def test_test_rows_are_scored_but_not_fitted(results, output_directory):
    expected_checkpoints = list_checkpoints(output_directory)
    inverted_results = analyse_tumours(output_directory, "inverted", -1)
    assert list_checkpoints(output_directory) == expected_checkpoints
    # An exact estimate of -y gives R² = 1 - 4 = -3.
    r_squared = get_table_scores(inverted_results, "Each network", "depth_mm r_squared")
    assert r_squared["abfs"] < -2 and r_squared["abfs, on the grid's test split"] < -2


@pytest.mark.parametrize(
    ("prediction", "expected_dice"),
    [([0, 20, 10], 1), ([0, 25, 10], 5 / 16), ([np.degrees(5 / 30), 20, 10], 5 / 16), ([0, 20, 5], 2 / 9)],
)
def test_dice_matches_the_overlap_of_spheres(prediction, expected_dice):
    scores = _score_predictions(np.array([[0, 20, 10]]), np.array([[prediction]]), 50, [1, 1, 1], draw_count=1)
    assert scores["dice"].value == pytest.approx(expected_dice, abs=0.01)


@pytest.mark.slow
def test_quick_mesh_resolves_six_octagram_ports():
    recipe = derive_test_recipes(emsim.load_recipe("conformal-array", size="quick"))["six-antennas"]
    assert len(discretise_layout(expand_scene(recipe.draw(0)[0]).layout).ports) == 6
