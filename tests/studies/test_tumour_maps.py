"""The tumour-maps analysis, on the analytic S of a point scatterer at the centre of each mask."""

from functools import partial

import numpy as np
import pytest

from emsim.learn.network_training import ARCHITECTURES, Architecture
from emsim.learn.networks.maps import DenseUNet
from emsim.learn.networks.modal import ModalNet
from tests.support.study_analyses import get_headline_scores, get_table_scores, list_checkpoints, run_analysis
from tests.support.synthetic_datasets import TEST, TRAIN, VALIDATION, draw_complex_noise, write_dataset

SPLIT_INDICES = np.repeat([TRAIN, VALIDATION, TEST], [192, 32, 64])
AXIS_MM = np.arange(-13, 14) * 3.0
ORBIT_RADIUS_MM = 24


def analyse_point_scatterers(output_directory, dataset_name, test_offset_sign):
    """Every second slice has a tumour. In the test split, the scatterer is at `test_offset_sign` × its position."""
    rng, sample_count = np.random.default_rng(0), len(SPLIT_INDICES)
    has_tumour = np.arange(sample_count) % 2 == 1
    centres_mm = ORBIT_RADIUS_MM * np.exp(2j * np.pi * rng.random(sample_count))
    masks = (np.abs(AXIS_MM[:, None] + 1j * AXIS_MM - centres_mm[:, None, None]) < 7) & has_tumour[:, None, None]
    antennas_mm = 100 * np.exp(2j * np.pi * np.arange(8) / 8)
    scatterers_mm = np.where(SPLIT_INDICES == TEST, test_offset_sign, 1) * centres_mm
    fields = has_tumour[:, None] * np.exp(-0.04j * np.abs(antennas_mm - scatterers_mm[:, None]))
    s = fields[:, :, None] * fields[:, None] + draw_complex_noise(rng, 0.01, (sample_count, 8, 8))
    positions_m = np.tile(np.column_stack([antennas_mm.real, antennas_mm.imag]) / 1000, (sample_count, 1, 1, 1))
    columns = {
        "s": s[:, None, None],
        "labels/tumour_mask": masks,
        "labels/tissue": masks.astype(np.uint8),
        "labels/density_class": 1 + np.arange(sample_count) // 2 % 2,
        "geometry/receiver_position_m": positions_m,
        "geometry/transmitter_position_m": positions_m,
    }
    axes = {"frequency": np.array([1e9]), "x": AXIS_MM / 1000, "y": AXIS_MM / 1000}
    dataset = write_dataset(output_directory / dataset_name, columns, axes, splits=SPLIT_INDICES)
    # Smaller networks and a higher learning rate converge in about 100 steps.
    hyperparameters = {"learning_rate": 0.01, "batch_size": 24}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("emsim.learn.network_training._HAS_BFLOAT16", False)
        for name, module_class in {"unet": DenseUNet, "modal-net": partial(ModalNet, width=32, depth=1)}.items():
            patch.setitem(ARCHITECTURES, name, Architecture(module_class, "map", hyperparameters))
        return run_analysis("tumour-maps", {"tumour-maps": dataset}, output_directory, max_epochs=12)


@pytest.fixture(scope="module", name="output_directory")
def create_output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("maps")


@pytest.fixture(scope="module", name="results")
def analyse_consistent_data(output_directory):
    return analyse_point_scatterers(output_directory, "consistent", 1)


@pytest.mark.slow
@pytest.mark.parametrize("network", ["unet", "modal-net", "unet, with noise", "modal-net, with noise"])
def test_networks_detect_and_locate_the_scatterer(network, results):
    assert get_table_scores(results, "Each network", "accuracy")[network] > 0.9
    assert get_table_scores(results, "Each network", "median_centre_error_mm")[network] < 4
    assert get_table_scores(results, "Each network", "soft_dice")[network] > 0.5


def test_shuffled_labels_score_at_chance(results):
    scores = get_headline_scores(results)
    assert scores["modal-net, shuffled labels: accuracy"] == pytest.approx(0.5, abs=0.15)
    assert scores["modal-net, shuffled labels: soft_dice"] < 0.1


def test_test_rows_are_scored_but_not_fitted(results, output_directory):
    expected_checkpoints = list_checkpoints(output_directory)
    scores = get_headline_scores(analyse_point_scatterers(output_directory, "reflected", -1))
    assert list_checkpoints(output_directory) == expected_checkpoints
    for network in ("unet", "modal-net"):
        assert scores[f"{network}: median_centre_error_mm"] == pytest.approx(2 * ORBIT_RADIUS_MM, abs=4)
