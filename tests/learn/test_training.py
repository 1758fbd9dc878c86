"""Missing targets, the positive class, set-up checks on imported data, and what training may overwrite."""

import resource
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

import emsim
from emsim.learn.targets import choose_positive_class
from tests.support.release_models import extract_release_models


@pytest.fixture(scope="module", name="dataset_path")
def extract_release_dataset(tmp_path_factory):
    return extract_release_models(tmp_path_factory.mktemp("release")) / "dataset.h5"


def copy_with_labels(dataset_path, path, **labels):
    with h5py.File(shutil.copy(dataset_path, path), "r+") as file:
        for name, values in labels.items():
            file[f"labels/{name}"] = values.astype(h5py.string_dtype()) if values.dtype.kind == "U" else values
    return emsim.open_dataset(path)


def count_by_split(dataset, mask):
    return {name: np.count_nonzero(mask & (dataset.split == name)) for name in ("train", "validation", "test")}


def write_merit_scans(directory, shift_m=0.0):
    """Write and import twelve scans of two antennas. Every third has no class, and S determines the other classes."""
    directory.mkdir()
    np.savetxt(directory / "frequencies.csv", [1e9, 2e9], "%g")
    np.savetxt(directory / "antenna_locations.csv", [[0.05 + shift_m, 0, 0], [-0.05, 0, 0]], "%g", ",")
    np.savetxt(directory / "channel_names.csv", [[1, 1], [1, 2], [2, 1], [2, 2]], "%d", ",")
    rows = ["file,patient,class,grade,split"]
    for index in range(12):
        np.savetxt(directory / f"scan{index}.csv", np.full((2, 4), 0.1 * (index % 3) + 0.001 * index), "%g", ",")
        labels = (",", "cancer,2", "healthy,1")[index % 3]
        rows.append(f"scan{index},p{index},{labels},{'train' if index < 9 else 'test'}")
    (directory / "labels.csv").write_text("\n".join(rows))
    return emsim.import_measurements(directory, directory.with_suffix(".dataset"))


@pytest.mark.parametrize(
    ("model_name", "values"),
    [("svm", ["", "benign", "malignant"]), ("tree", [np.nan, 0, 1]), ("dnn", [np.nan, 2, 5]), ("abfs", [np.nan, 2, 5])],
)
def test_missing_targets_equal_removing_those_samples(model_name, values, dataset_path, tmp_path):
    indices = np.random.default_rng(0).integers(3, size=72)
    dataset = copy_with_labels(dataset_path, tmp_path / "data.h5", finding=np.array(values)[indices])
    options = {"target": "finding"} | ({"epochs": 2} if model_name in ("dnn", "abfs") else {})
    model = emsim.learn.train(model_name, dataset, **options)
    expected = emsim.learn.train(model_name, dataset[indices > 0], **options)
    assert model.missing_target_counts == count_by_split(dataset, indices == 0)
    np.testing.assert_equal(model.scores, expected.scores)
    np.testing.assert_array_equal(model.predict(dataset), expected.predict(dataset))
    if model_name != "abfs":
        assert model.classes.tolist() == values[1:] and model.positive_class == values[2]


def test_vector_and_slot_targets_can_be_missing(dataset_path, tmp_path):
    node_count = np.arange(72) % 3
    labels = {"node_count": node_count, "node_metastatic": np.column_stack([node_count == 2, node_count < 0])}
    dataset = copy_with_labels(dataset_path, tmp_path / "data.h5", **labels)
    model = emsim.learn.train("lda", dataset, target="node_metastatic")
    assert model.missing_target_counts == count_by_split(dataset, node_count == 0)
    model = emsim.learn.train("abfs", dataset, target=["tumour_center_m", "objects.0.radius_mm"], epochs=1)
    assert model.missing_target_counts == count_by_split(dataset, ~dataset.labels["tumour_present"][:])


def test_missing_target_is_an_error_only_in_the_train_split(dataset_path, tmp_path):
    split, flags = emsim.open_dataset(dataset_path).split, np.arange(72) % 2
    labels = {name: np.where(split == name, flags, np.nan) for name in ("train", "test")}
    dataset = copy_with_labels(dataset_path, tmp_path / "data.h5", **labels)
    assert emsim.learn.train("comparator", dataset, target="train", epochs=1).scores == {}
    with pytest.raises(emsim.EmsimError, match="fewer than two samples with this target: 0 of 37"):
        emsim.learn.train("svm", dataset, target="test")


@pytest.mark.parametrize(
    ("classes", "requested", "expected"),
    [
        ([False, True], None, True),
        ([False, True], "false", False),
        ([1, 2], "1", 1),
        (["benign", "malignant"], None, "malignant"),
        (["Cancer", "other"], None, "Cancer"),
        (["carcinoma", "normal"], None, "carcinoma"),
        (["tumour", "tumour-low"], None, "tumour"),
        (["a", "b"], None, "b"),
        (["a", "b", "c"], None, None),
    ],
)
def test_positive_class_follows_request_then_name_then_order(classes, requested, expected):
    assert choose_positive_class(np.array(classes), requested) == expected


def test_sensitivity_is_the_recall_of_the_positive_class(cli, dataset_path):
    test_split = emsim.open_dataset(dataset_path, "test")
    recalls = []
    for positive_class in (True, False):
        stdout = cli("train", "naive-bayes", dataset_path, "--positive-class", positive_class, "-o", "model")
        assert ["positive", "class", str(positive_class)] in [line.split() for line in stdout.splitlines()]
        assert "any lesion, benign or malignant" in stdout
        model = emsim.learn.load_model("model")
        is_positive = test_split.labels["tumour_present"][:] == positive_class
        recalls.append(np.mean(model.predict(test_split)[is_positive] == positive_class))
        assert model.scores["sensitivity"]["value"] == pytest.approx(recalls[-1])
    assert recalls[0] != recalls[1]
    assert "cannot be 'yes'" in cli("train", "svm", dataset_path, "--positive-class", "yes", status=1)


def test_three_classes_have_no_sensitivity_when_the_test_split_lacks_one(dataset_path, tmp_path):
    original_dataset = emsim.open_dataset(dataset_path)
    classes = original_dataset.labels["tumour_present"][:].astype(int)
    classes[original_dataset.indices("train")[0]] = 2
    dataset = copy_with_labels(dataset_path, tmp_path / "data.h5", grade=classes)
    assert emsim.learn.train("knn", dataset, target="grade").scores.keys() == {"accuracy", "balanced_accuracy"}


@pytest.mark.parametrize(("target", "positive_class"), [("class", "cancer"), ("grade", 2)])
def test_blank_cells_of_a_label_table_are_missing(target, positive_class, cli, tmp_path):
    dataset = write_merit_scans(tmp_path / "scans")
    stdout = cli("train", "tree", dataset.path, "--target", target, "-o", "model")
    assert "4 samples to which the target does not apply (3 train, 1 test)" in stdout
    model = emsim.learn.load_model("model")
    assert model.positive_class == positive_class and model.scores["accuracy"]["value"] == 1
    (limitation,) = model.list_limitations(dataset, dataset["train"].sample)
    assert "missing in 3 of these samples" in limitation


@pytest.mark.parametrize("quantity", ["measured S-parameters", "port S-parameters"])
def test_antenna_positions_of_imported_data_are_checked(quantity, tmp_path):
    """The model is trained on imported data, or on data that is marked as the 3D solver marks its results."""
    with h5py.File(shutil.copy(write_merit_scans(tmp_path / "scans").path, tmp_path / "training.h5"), "r+") as file:
        file.attrs["quantity"] = quantity
    model = emsim.learn.train("tree", tmp_path / "training.h5")
    assert model.predict(write_merit_scans(tmp_path / "near", 5e-5))[1:3].tolist() == ["cancer", "healthy"]
    with pytest.raises(emsim.EmsimError, match=r"port_position_m.*differs by 3 mm"):
        model.predict(write_merit_scans(tmp_path / "far", 3e-3))

    (tmp_path / "touchstone").mkdir()
    (tmp_path / "touchstone/scan.s2p").write_text("# GHz S RI R 50\n" + "".join(f"{f}{' 0.1 0' * 4}\n" for f in (1, 2)))
    dataset = emsim.import_measurements(tmp_path / "touchstone", tmp_path / "imported")
    assert model.predict(dataset).tolist() == ["cancer"]
    assert "positions were not checked" in model.list_limitations(dataset, dataset.sample)[0]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_lower_epoch_limit_preserves_model_and_checkpoint(cli, dataset_path, tmp_path):
    command = ("train", "dnn", dataset_path, "-o", tmp_path / "net", "--epochs")
    cli(*command, 4)
    expected = read_files(tmp_path / "net")
    assert "trained for 4 epochs" in cli(*command, 1, status=1)
    assert read_files(tmp_path / "net") == expected

    del expected[tmp_path / "net/model.npz"]
    (tmp_path / "net/model.npz").unlink()  # as after an interrupted run
    cli(*command, 1)
    assert len(emsim.learn.load_model("net").estimator.history_) == 1
    assert read_files(tmp_path / "net/checkpoints") == expected != {}


@pytest.mark.slow
def test_full_disk_prints_one_error_line_and_preserves_files(dataset_path, tmp_path):
    """The command runs in a subprocess, to include the interpreter's output at exit."""
    emsim.learn.train("dnn", dataset_path, tmp_path, epochs=1)
    expected = read_files(tmp_path)
    script = f"import resource, emsim.cli; resource.setrlimit({resource.RLIMIT_FSIZE}, (8192, 8192)); emsim.cli.run()"
    command = [sys.executable, "-B", "-c", script, "train", "dnn", dataset_path, "-o", tmp_path, "--epochs", "2"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 1
    messages = [line for line in process.stderr.splitlines() if not line.endswith("%")]  # without progress lines
    assert len(messages) == 1 and ".pt: File too large" in messages[0], process.stderr
    assert read_files(tmp_path) == expected


def test_tumour_material_target_omits_samples_without_a_tumour(tmp_path):
    recipe = emsim.Recipe(
        solver="mom",
        accuracy="draft",
        frequencies={"values_ghz": [1]},
        count=40,
        phantom={"kind": "breast-slice", "density_class": 1},
        probes={"count": 4, "radius_mm": 110},
        tumours=[{"present": [False, True], "diameter_mm": 12, "material": {"choice": ["tumour", "tumour-low"]}}],
    )
    with emsim.generate(recipe, tmp_path / "data", workers=1) as dataset:
        model = emsim.learn.train("svm", dataset, tmp_path / "model", target="tumours.0.material")
    assert sum(model.missing_target_counts.values()) == 20
