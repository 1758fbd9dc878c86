"""`emsim train` and `emsim predict`, and their Python functions."""

from collections import Counter
from importlib import import_module

import numpy as np
import pytest

import emsim
from emsim.learn.classifiers import CLASSIFIERS
from emsim.learn.examples import sample_left_right_pairs
from tests.support.synthetic_datasets import generate_without_solver


@pytest.fixture(scope="module", name="dataset")
def generate_breast_dataset(tmp_path_factory):
    recipe = emsim.load_recipe("metasurface", {"array.standoff_mm": 5, "frequencies.count": 8}, "paper")
    return generate_without_solver(recipe, tmp_path_factory.mktemp("breasts") / "data")


def test_pairs_are_balanced_and_use_different_breasts(dataset):
    test_split = dataset["test"]
    has_tumour = test_split.labels["tumour_present"][:]
    pairs = sample_left_right_pairs(test_split, has_tumour, 0)
    assert set(Counter(map(tuple, has_tumour[pairs])).values()) == {len(pairs) // 4}
    assert not np.ptp(test_split.labels["density_class"][:][pairs], axis=1).any()
    assert np.ptp(test_split.parameters["phantom.height_mm"][:][pairs], axis=1).all()


@pytest.mark.slow
@pytest.mark.parametrize("model_name", [*CLASSIFIERS, "dnn", "lstm", "cnn"])
def test_saved_classifier_predicts_the_test_labels(model_name, dataset, tmp_path):
    emsim.learn.train(model_name, dataset, tmp_path, epochs=None if model_name in CLASSIFIERS else 8)
    predictions = emsim.learn.predict(tmp_path, dataset, split="test")
    assert np.array_equal(predictions["prediction"], dataset["test"].labels["tumour_present"][:])


def test_scaling_is_fitted_on_the_train_split_only(dataset):
    input_mean = emsim.learn.train("svm", dataset).estimator.arrays["input_mean"]
    np.testing.assert_allclose(input_mean[:8], dataset["train"].s[:].real.mean(axis=0).ravel(), rtol=1e-5)


@pytest.mark.slow
def test_cli_trains_and_applies_a_comparator_and_a_regressor(cli, dataset):
    cli("train", "comparator", dataset.path, "--epochs", 1, "-o", "pairs")
    assert f"{len(dataset) // 2} predictions" in cli("predict", "pairs", dataset.path, "-o", "pairs.csv")
    assert "rmse" in cli("train", "abfs", dataset.path, "--target", "phantom.height_mm", "--epochs", 1, "-o", "height")
    cli("predict", "height", dataset.path, "-o", "height.csv")
    assert np.loadtxt("height.csv", delimiter=",", skiprows=1)[:, 1].mean() == pytest.approx(60, abs=5)


def test_classifier_trains_on_imported_scans(cli, reference_data, tmp_path):
    rows = "B0_P3_p000,a,train\nB0_P3_p036,b,train\nB0_P5_p000,a,test\nB0_P5_p036,b,test"
    (tmp_path / "labels.csv").write_text(f"file,class,split\n{rows}\n")
    cli("import", reference_data / "merit", "--labels", "labels.csv", "-o", "merit")
    cli("train", "knn", "merit", "-o", "model")
    assert emsim.learn.predict("model", "merit", split="train")["prediction"].tolist() == ["a", "b"]


def test_errors_name_the_invalid_argument(cli, dataset, monkeypatch):
    assert "Did you mean 'unet'" in cli("train", "u-net", dataset.path, status=1)
    assert "no label or parameter 'tumour_mask'" in cli("train", "unet", dataset.path, status=1)
    assert "not one class" in cli("train", "svm", dataset.path, "--target", "tumours.0.diameter_mm", status=1)
    assert "Did you mean 'metasurface'" in cli("reproduce", "meta-surface", status=1)
    monkeypatch.setattr("emsim.core.extras.find_spec", lambda name: None)
    assert "'emsim[learn]'" in cli("train", "svm", dataset.path, status=1)


def test_documented_modules_are_importable():
    for name in ("features", "waveforms", "reduction", "classifiers", "networks", "imaging"):
        import_module(f"emsim.learn.{name}")
    assert import_module("emsim.learn.fitting").Network("dnn").task == "classes"
    assert emsim.learn.metrics.accuracy(np.array([0, 1]), np.array([1, 1])) == 0.5
