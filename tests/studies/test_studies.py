"""`emsim reproduce` at the tiny size, from the recipe to the numbers in the report."""

import json

import numpy as np
import pytest
from sklearn.metrics import recall_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import emsim
from emsim.learn.features import FourierFeatures
from emsim.studies import lymph_nodes
from emsim.studies.results import StudyRun
from tests.support.synthetic_datasets import generate_without_solver

pytestmark = pytest.mark.slow


def read_tables(output_directory):
    return json.loads((output_directory / "findings.json").read_text())["tables"]


def read_headline_scores(output_directory):
    return {name: estimate[0] for name, _, estimate in read_tables(output_directory)[0]["rows"]}


@pytest.fixture(scope="module", name="maps_directory")
def reproduce_tumour_maps(tmp_path_factory):
    directory = tmp_path_factory.mktemp("maps")
    emsim.reproduce("tumour-maps", directory, size="tiny", settings={"description": "<script>"}, workers=1)
    return directory


@pytest.fixture(name="reproduce_without_solver")
def create_study_runner(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("emsim.workflows.reproduce.generate", generate_without_solver)

    def reproduce_study(study):
        stdout = cli("reproduce", study, "--size", "tiny", "-o", "run")
        assert "shuffled labels" in stdout and "with noise" in stdout
        return tmp_path / "run"

    return reproduce_study


def test_tumour_maps_report_matches_separate_training(maps_directory):
    html = (maps_directory / "report.html").read_text()
    assert html.count("<img") == 2 and "not for diagnosis" in html and "<script>" not in html
    scores = read_headline_scores(maps_directory)
    assert 0 < scores["modal-net: median_centre_error_mm"] < 75
    expected = emsim.learn.train("modal-net", maps_directory / "tumour-maps", epochs=2).scores
    for name in ("median_centre_error_mm", "soft_dice", "ncc"):
        assert scores[f"modal-net: {name}"] == pytest.approx(expected[name]["value"])
        assert f"{expected[name]['value']:.4g} (" in html


def test_map_model_rejects_a_different_setup(cli, maps_directory):
    dataset_directory = maps_directory / "tumour-maps"
    assert "soft_dice" in cli("train", "modal-net", dataset_directory, "--epochs", 1, "-o", "model")
    cli("predict", "model", dataset_directory, "--split", "test", "-o", "maps.npz")
    assert np.load("maps.npz")["prediction"].shape[1:] == (108, 108)
    for setting, cause in {
        "frequencies.values_ghz=[1.1]": "other frequencies",
        "probes.radius_mm=110": "another geometry",
        "probes.count=16": "other views or channels",
        "materials.coupling-liquid.permittivity=8": "another background",
    }.items():
        cli("simulate", "tumour-maps", "--sample", 0, "--set", setting, "-o", "other.h5")
        assert cause in cli("predict", "model", "other.h5", status=1)
    assert "contains another model" in cli("train", "svm", dataset_directory, "-o", "model", status=1)


def test_breast_density_report_matches_separate_knn_fit(cli, tmp_path):
    assert "shuffled labels" in cli("reproduce", "breast-density", "--size", "tiny", "--workers", 1, "-o", "run")
    assert 0 <= read_headline_scores(tmp_path / "run")["with noise: accuracy"] <= 1
    assert "lstm" in (tmp_path / "run/report.html").read_text()
    with emsim.open_dataset(tmp_path / "run/breast-density") as dataset:
        features, is_dense = FourierFeatures().transform(dataset.s[:]), dataset.labels["density_class"][:] >= 3
        run = StudyRun("tiny", tmp_path, 0, "cpu", None, print)
        ((train_rows, test_rows),) = run.generate_splits(is_dense, dataset.group, 5, 1)
    pipeline = make_pipeline(StandardScaler(), KNeighborsClassifier()).fit(features[train_rows], is_dense[train_rows])
    recalls = recall_score(is_dense[test_rows], pipeline.predict(features[test_rows]), average=None)
    name, _, sensitivity, specificity, _ = read_tables(tmp_path / "run")[1]["rows"][0]
    assert name == "knn" and [specificity[0], sensitivity[0]] == pytest.approx(recalls)


def test_conformal_array_report_has_the_injected_transmission_change(reproduce_without_solver):
    output_directory = reproduce_without_solver("conformal-array")
    assert "six antennas" in (output_directory / "report.html").read_text()
    rows = np.array(read_tables(output_directory)[-1]["rows"])
    assert rows[:, 0].tolist() == [30, 60, 90, 120, 150]
    np.testing.assert_allclose(rows[:, 1:], 20 * np.log10(0.4 / 0.3), atol=0.3)


def test_metasurface_report_has_the_injected_s11_changes(reproduce_without_solver):
    output_directory = reproduce_without_solver("metasurface")
    assert "classes 1, 4" in (output_directory / "report.html").read_text()
    rows = read_tables(output_directory)[-1]["rows"]
    assert len(rows) == 2
    for _, tumour_change, anatomy_change in rows:
        assert 0.1 < tumour_change < 0.15 and 0.01 < anatomy_change < 0.05


def test_lymph_nodes_report_has_perfect_scores_for_separable_classes(reproduce_without_solver, monkeypatch):
    # test_lymph_nodes.py runs all seven classifiers.
    monkeypatch.setattr(
        lymph_nodes, "_FULL_GRIDS", {key: lymph_nodes._FULL_GRIDS[key] for key in ("knn", "naive-bayes")}
    )
    output_directory = reproduce_without_solver("lymph-nodes")
    assert "naive-bayes" in (output_directory / "report.html").read_text()
    scores = read_headline_scores(output_directory)
    for task_name in ("A", "B", "C, H-M2"):
        assert scores[f"{task_name}: grouped, on one split"] == 1
        assert scores[f"{task_name}: mean of 1 splits, shuffled labels"] == pytest.approx(0.5, abs=0.2)
