"""The breast-density analysis, on data with a known signal or with none."""

from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from sklearn.model_selection import TunedThresholdClassifierCV

from emsim.studies import breast_density
from emsim.studies.band_search import predict_with_bands, select_best_bands
from tests.support.study_analyses import get_headline_scores, get_table, get_table_scores, run_analysis
from tests.support.synthetic_datasets import draw_complex_noise, write_dataset


@pytest.fixture(autouse=True)
def reduce_threshold_count(monkeypatch):
    """The default search over 100 thresholds would take most of each test's time."""
    monkeypatch.setattr(breast_density, "TunedThresholdClassifierCV", partial(TunedThresholdClassifierCV, thresholds=9))


def analyse_scans(directory, s, density_classes, has_cancer, groups=None, max_epochs=None):
    """`s` has the axes (sample, frequency, receiver). Its frequencies are 1, 2, 3, … GHz."""
    columns = {
        "s": s[:, None, :, :, None],
        "labels/density_class": density_classes,
        "labels/cancer_present": has_cancer,
    }
    dataset = write_dataset(
        directory / "data", columns, {"frequency": 1e9 * np.arange(1, s.shape[1] + 1)}, groups=groups
    )
    return run_analysis("breast-density", {"breast-density": dataset}, directory, max_epochs)


def get_cancer_scores(results):
    """Return (sensitivity, specificity), by the density and by whether the classifier receives it."""
    return {tuple(row[:2]): (row[4].value, row[5].value) for row in get_table(results, "Cancer").rows}


@pytest.mark.slow
def test_analysis_recovers_the_injected_band_and_shuffled_labels_score_at_chance(tmp_path):
    """Density classes 3 and 4 have a ripple at 3 and 4 GHz. Cancer adds one at 5 and 6 GHz."""
    indices = np.arange(160)
    density_classes, has_cancer = 1 + indices % 4, indices // 4 % 4 == 0
    ripples = np.column_stack([np.ones(160), 1 + (density_classes >= 3), 1 + has_cancer])
    s = np.kron(ripples, [1, -1])[:, :, None] * [1 + 1j, 0.3j] + draw_complex_noise(
        np.random.default_rng(0), 0.02, (160, 6, 2)
    )
    results = analyse_scans(tmp_path, s, density_classes, has_cancer, max_epochs=6)
    scores = get_headline_scores(results)
    assert scores.pop("shuffled labels: accuracy") == pytest.approx(0.5, abs=0.25)
    assert scores.pop("with noise: accuracy") > 0.9
    assert scores == {"SVM on the best sub-bands: accuracy": 1, "SVM on the best sub-bands: balance rate": 0}
    assert get_table(results, "The sub-bands").rows == [(1, "3-4")]
    assert min(get_table_scores(results, "Classifiers", "Accuracy").values()) > 0.9
    assert min(get_table_scores(results, "Features", "Accuracy").values()) > 0.9
    assert np.min(list(get_cancer_scores(results).values())) > 0.9


def test_patient_fingerprints_without_a_signal_score_at_chance(tmp_path, monkeypatch):
    """A patient's samples share their S and labels, so any patient on both sides of a split would score 1."""
    monkeypatch.setattr(breast_density, "_CLASSICAL_MODELS", ("knn", "svm", "tree"))
    monkeypatch.setattr(breast_density, "select_best_bands", select_spy := Mock(wraps=select_best_bands))
    monkeypatch.setattr(breast_density, "predict_with_bands", predict_spy := Mock(wraps=predict_with_bands))
    groups = np.arange(240) // 3
    s = draw_complex_noise(np.random.default_rng(0), 1, (80, 4, 4))[groups]
    results = analyse_scans(tmp_path, s, 1 + groups % 4, groups // 4 % 2 == 0, groups)
    assert get_headline_scores(results)["SVM on the best sub-bands: accuracy"] <= 0.75
    for title in ("Classifiers", "Features"):
        accuracies = list(get_table_scores(results, title, "Accuracy").values())
        assert max(accuracies) < 0.85 and np.mean(accuracies) == pytest.approx(0.5, abs=0.15)
    assert np.mean(list(get_cancer_scores(results).values())) == pytest.approx(0.5, abs=0.15)

    assert select_spy.call_count == 3
    for selection, prediction in zip(select_spy.call_args_list, predict_spy.call_args_list, strict=True):
        folds, test_rows = selection.args[2], prediction.args[3]
        for fold_train_rows, fold_test_rows in folds:
            assert not np.isin(groups[fold_test_rows], groups[fold_train_rows]).any()
            assert not np.isin(groups[test_rows], groups[np.r_[fold_train_rows, fold_test_rows]]).any()
        assert len(folds) == 4


def test_band_scaling_ignores_test_rows():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(80, 3)), rng.integers(2, size=80)
    arguments = [features], labels, np.arange(40), np.arange(40, 80), [(0,)]
    expected = predict_with_bands(*arguments)
    features[-1, 0] = 1e4
    np.testing.assert_array_equal(predict_with_bands(*arguments)[:, :-1], expected[:, :-1])
