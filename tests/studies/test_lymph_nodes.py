"""The lymph-nodes analysis, on data with a known signal or with none, and the study's groups and pairs."""

from collections import Counter

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import emsim
from emsim.datasets.recipes.splits import assign_splits
from emsim.phantoms.lesions.nodes import compute_standard_model, list_pair_members
from emsim.studies import lymph_nodes, node_search
from emsim.studies.node_search import ModelSearch
from tests.support.study_analyses import get_headline_scores, get_table, get_table_scores, run_analysis
from tests.support.synthetic_datasets import draw_complex_noise, write_dataset

KNN_GRIDS = {"knn": {"n_neighbors": [1], "metric": ["euclidean"]}}


def analyse_nodes(directory, study, sweeps, metastatic_counts, groups):
    """`sweeps` has the axes (sample, view, frequency)."""
    columns = {
        "s": sweeps[..., None, None],
        "labels/metastatic_node_count": metastatic_counts,
        "parameters/nodes.0.model": np.arange(len(sweeps)),
    }
    axes = {"frequency": np.linspace(2e9, 3e9, sweeps.shape[-1])}
    return run_analysis(study, {study: write_dataset(directory / "data", columns, axes, groups=groups)}, directory)


def test_search_finds_the_informative_signal_type_and_shuffled_labels_score_at_chance(tmp_path):
    """The classes are complex conjugates, so their real parts and magnitudes have the same distribution."""
    groups = np.arange(48) // 12
    is_metastatic = np.arange(48) % 2
    noise = draw_complex_noise(np.random.default_rng(0), 0.01, (48, 2, 8))
    sweeps = 0.3 + 0.1j * (2 * is_metastatic - 1)[:, None, None] + noise
    results = analyse_nodes(tmp_path, "lymph-nodes-a", sweeps, is_metastatic, groups)
    scores = get_headline_scores(results)
    assert scores.pop("A: mean of 1 splits, shuffled labels") == pytest.approx(0.5, abs=0.1)
    assert list(scores.values()) == [1, 1, 1]
    validation_scores = {tuple(row[:2]): row[2:] for row in get_table(results, "A: the best validation").rows}
    assert validation_scores["imaginary", "raw"] == [1] * 7
    assert max(validation_scores["real", "raw"] + validation_scores["absolute", "raw"]) < 0.7


def test_tasks_select_their_node_counts_and_vote_over_views(tmp_path, monkeypatch):
    """S changes only if both nodes are metastatic. In one case in six, view 0 of 3 has the S of the other class."""
    monkeypatch.setattr(lymph_nodes, "_FULL_GRIDS", {"knn": {"n_neighbors": [9], "metric": ["euclidean"]}})
    monkeypatch.setattr(node_search, "SIGNAL_TYPES", ("real",))
    indices = np.arange(144)
    metastatic_counts = indices % 3
    has_signal = (metastatic_counts == 2)[:, None] ^ ((indices // 3 % 6 == 0)[:, None] & (np.arange(3) == 0))
    sweeps = 0.3 + 0.1 * has_signal[..., None] + draw_complex_noise(np.random.default_rng(0), 0.01, (144, 3, 4))
    results = analyse_nodes(tmp_path, "lymph-nodes-c", sweeps, metastatic_counts, indices // 36)
    assert get_table_scores(results, "C, H-M2: the test", "accuracy") == pytest.approx(
        {"single": 17 / 18, "grouped": 1}
    )
    assert get_headline_scores(results)["C, H-M1: grouped, on one split"] == pytest.approx(0.5, abs=0.2)


def test_group_fingerprints_without_a_signal_score_at_chance(tmp_path, monkeypatch):
    """The samples of a group share their S and label, so any group on both sides of a split would score 1."""
    monkeypatch.setattr(lymph_nodes, "_FULL_GRIDS", KNN_GRIDS)
    monkeypatch.setattr(node_search, "SIGNAL_TYPES", ("real",))
    groups = np.arange(480) // 5
    sweeps = draw_complex_noise(np.random.default_rng(0), 0.1, (96, 1, 8))[groups]
    results = analyse_nodes(tmp_path, "lymph-nodes-a", sweeps, groups % 2, groups)
    assert max(get_headline_scores(results).values()) <= 0.75
    validation_scores = [row[2] for row in get_table(results, "A: the best validation").rows]
    assert np.mean(validation_scores) == pytest.approx(0.5, abs=0.1)


def test_scaling_pca_and_selection_ignore_test_rows():
    rng, train_rows, test_rows = np.random.default_rng(0), np.arange(40), np.arange(40, 80)
    features, label_sets, groups = rng.normal(size=(80, 5)), rng.integers(2, size=(1, 80)), np.arange(80) // 10

    def run_search():
        tables = {("real", method): features for method in ("raw", "pca")}
        search = ModelSearch(tables, KNN_GRIDS | {"svm": {"C": [1]}}, [2], 0)
        return search.select_and_predict(label_sets, groups, train_rows, test_rows)

    expected_scores, expected_predictions = run_search()
    features[-1, 0], label_sets[:, test_rows] = 1e4, 1 - label_sets[:, test_rows]
    scores, predictions = run_search()
    np.testing.assert_array_equal(scores, expected_scores)
    np.testing.assert_array_equal(predictions[:, :-1], expected_predictions[:, :-1])


def test_neighbour_predictions_match_scikit_learn():
    rng = np.random.default_rng(0)
    features, label_sets = rng.standard_normal((60, 5)), rng.integers(0, 2, (2, 60))
    grids = {"knn": {"n_neighbors": [1, 2, 5], "metric": ["cityblock", "euclidean"]}}
    search = ModelSearch({("real", "raw"): features}, grids, [], 0)
    predictions = search.predict_with_candidates(search.list_candidates(), label_sets, np.arange(40), np.arange(40, 60))
    for candidate, y_pred in zip(search.list_candidates(), predictions, strict=True):
        pipeline = make_pipeline(StandardScaler(), KNeighborsClassifier(**dict(candidate.hyperparameters)))
        assert np.array_equal(y_pred[1], pipeline.fit(features[:40], label_sets[1, :40]).predict(features[40:]))


@pytest.mark.parametrize("recipe_name", ["lymph-nodes-a", "lymph-nodes-b", "lymph-nodes-c"])
def test_each_parent_shape_belongs_to_one_split(recipe_name):
    recipe = emsim.load_recipe(recipe_name, size="paper")
    parent_splits = {
        (compute_standard_model(node.model)[0], split)
        for index, split in enumerate(assign_splits(recipe)[1])
        for node in recipe.draw(index)[0].nodes
    }
    assert len(parent_splits) == 28 and {split for _, split in parent_splits} == {0, 2}


def test_standard_pairs_match_the_papers_class_counts():
    pairs = [[node["model"] for node in list_pair_members(pair_index)] for pair_index in range(40)]
    assert sorted(np.ravel(pairs)) == list(range(80))
    assert Counter(first_model % 2 + second_model % 2 for first_model, second_model in pairs) == {0: 13, 1: 14, 2: 13}
