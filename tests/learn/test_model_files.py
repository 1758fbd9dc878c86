"""The model file format: migration from emsim 0.1, agreement with the fitting libraries, and validation."""

import io
import json
import pickle
import shutil
from zipfile import ZipFile

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import emsim
from emsim.learn.classical.conversion import fit_classifier
from emsim.learn.classifiers import CLASSIFIERS
from emsim.learn.persistence.model_files import load_model, save_model
from emsim.learn.training import MODELS
from tests.support.release_models import extract_release_models

RELEASE_MODELS = [*MODELS, *(f"{name}-three-classes" for name in CLASSIFIERS), "lda-fourier", "lda-waveform"]


@pytest.fixture(scope="module", name="release_directory")
def extract_release_directory(tmp_path_factory):
    return extract_release_models(tmp_path_factory.mktemp("release"))


def rewrite_archive(path, edit_members):
    with ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    edit_members(members)
    with ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def encode_array(values):
    np.save(buffer := io.BytesIO(), values)
    return buffer.getvalue()


def edit_array(name, edit):
    def edit_members(members):
        members[f"{name}.npy"] = encode_array(edit(np.load(io.BytesIO(members[f"{name}.npy"]))))

    return edit_members


def set_item(name, index, value):
    def assign_item(values):
        values[index] = value
        return values

    return edit_array(name, assign_item)


def edit_header(**fields):
    return lambda members: members.update({"header.json": json.dumps(json.loads(members["header.json"]) | fields)})


def set_network_options(**options):
    return edit_header(network={"options": options, "epochs": 3, "seed": 0, "converged": False})


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASE_MODELS)
def test_release_model_predicts_the_same_before_and_after_saving(name, release_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("emsim.learn.network_training._HAS_BFLOAT16", False)
    model_path = release_directory / name / "model.skops"
    original_bytes, original_paths = model_path.read_bytes(), set(model_path.parent.iterdir())
    with np.load(release_directory / "predictions.npz") as predictions:
        expected = predictions[name]
    migrated_model = load_model(model_path.parent)
    save_model(migrated_model, tmp_path)
    for model in (migrated_model, load_model(tmp_path)):
        actual = emsim.learn.predict(model, release_directory / "dataset.h5")["prediction"]
        assert actual.dtype == expected.dtype
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
        else:
            np.testing.assert_array_equal(actual, expected)
    np.testing.assert_equal(load_model(tmp_path).scores, migrated_model.scores)
    assert migrated_model.scores
    assert model_path.read_bytes() == original_bytes and set(model_path.parent.iterdir()) == original_paths


def test_training_into_a_release_directory_keeps_its_file(release_directory, tmp_path):
    directory = shutil.copytree(release_directory / "forest", tmp_path / "forest")
    with pytest.raises(emsim.EmsimError, match="contains another model"):
        emsim.learn.train("svm", release_directory / "dataset.h5", directory)
    trained_model = emsim.learn.train("forest", release_directory / "dataset.h5", directory)
    assert (directory / "model.skops").read_bytes() == (release_directory / "forest/model.skops").read_bytes()
    assert load_model(directory).missing_target_counts == trained_model.missing_target_counts != {}


@pytest.mark.slow
def test_training_resumes_a_release_checkpoint(release_directory, tmp_path):
    directory, progress_fractions = shutil.copytree(release_directory / "lstm", tmp_path / "lstm"), []
    options = {"features": "statistics", "progress": progress_fractions.append}
    with pytest.raises(emsim.EmsimError, match="trained for 10 epochs"):
        emsim.learn.train("lstm", release_directory / "dataset.h5", directory, epochs=1, **options)
    emsim.learn.train("lstm", release_directory / "dataset.h5", directory, epochs=12, **options)
    assert progress_fractions == [11 / 12, 1]


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize(("class_count", "dtype"), [(2, np.float32), (4, np.float64)])
def test_array_classifier_agrees_with_its_library(name, class_count, dtype):
    """Overlapping classes give tied votes, and rounded features put samples exactly on XGBoost's thresholds."""
    rng = np.random.default_rng(class_count)
    labels = rng.permutation(np.minimum(np.arange(1080) % (class_count + 1), class_count - 1))
    inputs = np.round(3 * rng.normal(size=(len(labels), 12)) + labels[:, None] * rng.normal(size=12)).astype(dtype)
    expected = make_pipeline(StandardScaler(), CLASSIFIERS[name](1)).fit(inputs[:80], labels[:80]).predict(inputs)
    classifier = fit_classifier(name, inputs[:80], labels[:80], 1)
    classifier.validate_parameters(12, class_count)
    assert len(set(expected)) == class_count
    np.testing.assert_array_equal(classifier.predict(inputs), expected)


def declare_oversized_array(members):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10_000,) * 3})
    members["frequency_hz.npy"] = header.getvalue()


@pytest.mark.parametrize(
    ("name", "edit_members", "cause"),
    [
        ("tree", edit_header(format_version=3, new_field=1), "newer model format 3.*Upgrade emsim"),
        ("tree", edit_header(name="builtins.eval"), "model name"),
        ("tree", edit_header(targets=[]), "targets"),
        ("tree", edit_header(features="statistics"), "input_mean has shape"),
        ("tree", edit_header(positive_class="cancer"), "positive_class"),
        ("tree", set_item("estimator/children", (0, 0), 0), "child index"),
        ("tree", set_item("estimator/children", (0, 1), -1), "child index"),
        ("tree", set_item("estimator/children", (0, 1), 10**9), "child index"),
        ("tree", set_item("estimator/split_features", 0, 128), "feature index"),
        ("tree", set_item("estimator/split_features", 0, -1), "feature index"),
        ("tree", set_item("estimator/thresholds", 0, np.nan), "not finite"),
        ("tree", edit_array("estimator/children", lambda values: values * 1.0), "dtype float64"),
        ("tree", edit_array("estimator/leaf_scores", lambda values: values[1:]), "leaf_scores has shape"),
        ("tree", edit_array("classes", lambda values: values[:1]), "fewer than two"),
        ("tree", edit_array("classes", lambda values: values.astype(object)), "classes.npy"),
        ("tree", declare_oversized_array, "values that it declares"),
        ("tree", lambda members: members.pop("estimator/roots.npy"), "roots is missing"),
        ("xgboost", set_item("estimator/roots", (0, -1), 10**6), "root indices"),
        ("knn", set_item("estimator/sample_classes", 0, 7), "sample_classes"),
        ("knn", set_item("estimator/neighbour_count", (), 1000), "neighbour_count"),
        ("svm", set_item("estimator/support_counts", 0, 1000), "support_counts"),
        ("lda", set_item("estimator/input_scale", 0, 0), "input_scale"),
        ("qda", set_item("estimator/variances", (0, 0), -1), "variance is negative"),
        ("dnn", edit_array("estimator/weights/2.weight", np.transpose), "2.weight has shape"),
        ("dnn", set_item("estimator/weights/2.bias", 0, np.inf), "not finite"),
        ("abfs", set_item("estimator/output_scale", 0, 0), "scale is not positive"),
        ("unet", edit_array("x_mm", lambda values: values[1:]), "has shape"),
        ("modal-net", set_network_options(width=8, depth=10**9), "weights are too few"),
    ],
)
def test_invalid_model_is_rejected_on_loading(name, edit_members, cause, release_directory, tmp_path):
    save_model(load_model(release_directory / name), tmp_path)
    rewrite_archive(tmp_path / "model.npz", edit_members)
    with pytest.raises(emsim.EmsimError, match=cause):
        load_model(tmp_path)


def test_release_tree_with_a_cycle_is_rejected(release_directory, tmp_path):
    def link_root_to_itself(members):
        for name in (name for name, content in members.items() if name.endswith(".npy") and b"left_child" in content):
            set_item(name.removesuffix(".npy"), "left_child", 0)(members)

    model_path = shutil.copy(release_directory / "tree/model.skops", tmp_path)
    rewrite_archive(model_path, link_root_to_itself)
    with pytest.raises(emsim.EmsimError, match="child index"):
        load_model(model_path)


@pytest.mark.parametrize("file_name", ["model.skops", "model.npz"])
def test_corrupt_bytes_give_an_error_or_the_same_predictions(file_name, release_directory, tmp_path):
    dataset, rng = emsim.open_dataset(release_directory / "dataset.h5"), np.random.default_rng(0)
    model = load_model(shutil.copy(release_directory / "tree/model.skops", tmp_path))
    save_model(model, tmp_path)
    original_bytes, expected, error_count = (tmp_path / file_name).read_bytes(), model.predict(dataset), 0
    for offset in rng.integers(len(original_bytes), size=200):
        (tmp_path / file_name).write_bytes(
            original_bytes[:offset] + bytes([original_bytes[offset] ^ 255]) + original_bytes[offset + 1 :]
        )
        try:
            np.testing.assert_array_equal(load_model(tmp_path / file_name).predict(dataset), expected)
        except emsim.EmsimError:
            error_count += 1
    assert error_count > 100


def test_setup_omits_the_directories_of_antenna_files(release_directory, tmp_path):
    def get_hardware(path):
        return {"antenna": {"layers": [{"path": path}]}}

    save_model(load_model(release_directory / "lda"), tmp_path)
    rewrite_archive(tmp_path / "model.npz", edit_header(hardware=get_hardware("/home/user/top.dxf")))
    assert load_model(tmp_path).setup.hardware == get_hardware("top.dxf")


def test_predictions_cannot_replace_the_model(cli, release_directory):
    command = ("predict", release_directory / "lda", release_directory / "dataset.h5")
    assert "reserved for a saved model" in cli(*command, "-o", release_directory / "lda/model.npz", status=1)


def test_foreign_files_are_rejected(cli, release_directory, tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps({}))
    (tmp_path / "truncated").write_bytes((release_directory / "svm/model.skops").read_bytes()[:5000])
    with ZipFile(tmp_path / "function", "w") as archive:
        archive.writestr(
            "schema.json", '{"__loader__": "FunctionNode", "__module__": "builtins", "__class__": "print"}'
        )
    for path in ("pickle", "truncated", "function", release_directory / "predictions.npz"):
        assert "not a model that emsim saved" in cli("predict", path, release_directory / "dataset.h5", status=1)
