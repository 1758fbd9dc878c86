"""The metasurface analysis, on data in which the density class and a tumour each shift a known part of S11."""

from itertools import product

import numpy as np
import pytest
from torch import nn

from emsim.learn.network_training import ARCHITECTURES, Architecture
from emsim.learn.networks.dense import Comparator
from tests.support.study_analyses import (
    get_headline_scores,
    get_table,
    get_table_scores,
    list_checkpoints,
    run_analysis,
)
from tests.support.synthetic_datasets import TEST, TRAIN, VALIDATION, draw_complex_noise, write_dataset

TUMOUR_SHIFT, ANATOMY_SHIFT = 0.1, 0.01


def build_linear_head_comparator(input_shape, output_shape, width):
    """Replace the paper's head, whose layers of 4 and 6 ReLUs converge erratically on so few samples."""
    comparator = Comparator(input_shape, output_shape, 4 * width)
    comparator.head = nn.Linear(comparator.head[0][0].in_features, output_shape[0])
    return comparator


def analyse_breasts(output_directory, dataset_name, has_test_signal):
    """Each split has four breasts of each of two density classes, each with and without a tumour."""
    samples = product([TRAIN, VALIDATION, TEST], [1, 4], range(4), [0, 1])
    splits, density_classes, breast_indices, has_tumour = np.array(list(samples)).T
    s11 = 0.3 + draw_complex_noise(np.random.default_rng(0), 1e-4, (len(splits), 6))
    s11[:, :3] += 0.05 * density_classes[:, None] + ANATOMY_SHIFT * (breast_indices[:, None] % 2)
    s11[:, 3:] += TUMOUR_SHIFT * (has_tumour * (has_test_signal | (splits != TEST)))[:, None]
    breast_ids = np.arange(len(splits)) // 2
    columns = {
        "s": s11[:, None, :, None, None],
        "labels/tumour_present": has_tumour == 1,
        "labels/density_class": density_classes,
        "parameters/phantom.seed": breast_ids,
    }
    axes = {"frequency": np.linspace(1.3e9, 1.45e9, 6)}
    dataset = write_dataset(output_directory / dataset_name, columns, axes, groups=breast_ids, splits=splits)
    with pytest.MonkeyPatch.context() as patch:
        # The paper's learning rate would require thousands of steps.
        hyperparameters = {"learning_rate": 0.003, "batch_size": 16}
        patch.setitem(
            ARCHITECTURES, "comparator", Architecture(build_linear_head_comparator, "classes", hyperparameters)
        )
        return run_analysis("metasurface", {"metasurface": dataset}, output_directory, max_epochs=25)


@pytest.fixture(scope="module", name="output_directory")
def create_output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("metasurface")


@pytest.fixture(scope="module", name="results")
def analyse_consistent_data(output_directory):
    return analyse_breasts(output_directory, "consistent", has_test_signal=True)


@pytest.mark.slow
def test_comparator_recovers_density_class_and_tumour(results):
    for column_name in ("Accuracy", "Balanced accuracy", "Detection"):
        scores = get_table_scores(results, "Each combination", column_name)
        assert scores == pytest.approx(dict.fromkeys(["classes 1", "classes 4", "classes 1, 4"], 1), abs=0.05)
    assert get_headline_scores(results)["all classes, with noise: detection"] > 0.95


def test_shuffled_labels_score_at_chance(results):
    assert get_headline_scores(results)["all classes, shuffled labels: detection"] == pytest.approx(0.5, abs=0.1)


def test_s11_changes_match_the_injected_shifts(results):
    changes = [row[1:] for row in get_table(results, "The greatest change").rows]
    np.testing.assert_allclose(changes, [[TUMOUR_SHIFT, ANATOMY_SHIFT]] * 2, atol=1e-3)


def test_test_rows_are_scored_but_not_fitted(results, output_directory):
    expected_checkpoints = list_checkpoints(output_directory)
    null_results = analyse_breasts(output_directory, "no-test-signal", has_test_signal=False)
    assert list_checkpoints(output_directory) == expected_checkpoints
    # Every test pair looks healthy, and one in four is.
    for column_name, expected_score in (("Detection", 0.5), ("Accuracy", 0.25)):
        scores = get_table_scores(null_results, "Each combination", column_name)
        assert list(scores.values()) == pytest.approx([expected_score] * 3, abs=0.1)
