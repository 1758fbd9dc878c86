"""Datasets from a function or a sequence: storing, sharding, resuming and detecting a changed generator."""

from functools import partial

import numpy as np
import pytest

import emsim
from tests.support.runs import read_all_arrays, start_threaded_cluster

SAMPLE_COUNT = 12


def build_sample(index, rng, changed_index=None, change="", failing_index=None):
    if index == failing_index:
        raise KeyError("no such patient")
    is_changed = index == changed_index
    permittivity = rng.uniform(2, 6, (5, 4)) + (is_changed and change == "pixels")
    scene = emsim.Scene(
        solver="mom",
        accuracy="draft",
        frequencies={"values_ghz": [1]},
        probes={"count": 4, "radius_mm": 60 + (is_changed and change == "probes")},
        objects=[emsim.Voxels(permittivity=permittivity, voxel_mm=5)],
        labels={"property_maps_ghz": [1]},
    )
    labels = {"map": permittivity, "name": f"phantom {index + (is_changed and change == 'label')}"}
    return emsim.Sample(scene, labels, f"patient-{index % 5}{'b' * (is_changed and change == 'group')}")


@pytest.fixture(scope="module")
def generate():
    with start_threaded_cluster(1) as address:
        yield partial(emsim.generate, scheduler=address, count=SAMPLE_COUNT, seed=3)


@pytest.fixture(scope="module")
def dataset(generate, tmp_path_factory):
    with generate(build_sample, tmp_path_factory.mktemp("generated")) as generated_dataset:
        yield generated_dataset


def test_dataset_holds_the_generators_scenes_labels_and_groups(dataset):
    sample = build_sample(7, np.random.default_rng([3, 7]))
    assert np.array_equal(dataset.s[7, 0], emsim.simulate(sample.scene).s)
    assert np.array_equal(dataset.labels["map"][7], sample.labels["map"]) and dataset.labels["name"][7] == "phantom 7"
    np.testing.assert_allclose(dataset.labels["permittivity"][:, 0], dataset.labels["map"][:], rtol=1e-6)
    groups = dataset.parameters["group"][:]
    assert groups[7] == "patient-2" and len(set(zip(groups, dataset.split, strict=True))) == 5
    assert set(dataset.split) == {"train", "validation", "test"}
    assert np.array_equal(dataset.parameters["objects.0.permittivity"][7], sample.labels["map"])
    assert (
        emsim.load_scene(dataset, sample=7).objects == sample.scene.objects and emsim.verify(dataset)["bit_identical"]
    )


def test_input_files_are_stored_as_hashes_and_a_change_is_detected(generate, tmp_path):
    np.save(path := tmp_path / "patient.npy", np.full((4, 4), 3.0))
    scene = build_sample(0, np.random.default_rng(0)).scene
    scenes = [scene.replace(objects=[emsim.Voxels(path=path, permittivity="map", voxel_mm=5)])]
    with generate(scenes, tmp_path / "data", count=1) as dataset:
        assert "only the hashes" in emsim.verify(dataset)["not_solved"]
        assert str(tmp_path).encode() not in dataset.path.read_bytes()
    np.save(path, np.full((4, 4), 4.0))
    with pytest.raises(emsim.InputError, match="the contents of inputs differ"):
        generate(scenes, tmp_path / "data", count=1)


def test_sequence_shards_and_extension_give_the_same_arrays(dataset, generate, tmp_path):
    samples = [build_sample(index, np.random.default_rng([3, index])) for index in range(SAMPLE_COUNT)]
    generate(samples, tmp_path / "sequence", count=None).close()
    generate(build_sample, tmp_path / "parts", count=3).close()
    assert generate(build_sample, tmp_path / "parts", shard="1/2") is None
    generate(build_sample, tmp_path / "parts", shard="0/2").close()
    for name in ("sequence", "parts"):
        assert read_all_arrays(tmp_path / name / "dataset.h5") == read_all_arrays(dataset.path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("pixels", r"the contents of objects\[0\].permittivity differ"),
        ("probes", "probes.radius_mm was 60.0 and is now 61.0"),
        ("label", "the label 'name' differs"),
        ("group", "the group was 'patient-4' and is now 'patient-4b'"),
    ],
)
def test_change_of_one_stored_sample_is_detected(dataset, generate, change, message):
    content = dataset.path.read_bytes()
    with pytest.raises(emsim.InputError, match=f"holds other samples than the generator .* in sample 9, {message}"):
        generate(partial(build_sample, changed_index=9, change=change), dataset.path.parent, count=20)
    assert dataset.path.read_bytes() == content


def test_last_shard_detects_a_change_in_another_shard(generate, tmp_path):
    generate(partial(build_sample, changed_index=9, change="pixels"), tmp_path, shard="1/2")
    with pytest.raises(emsim.InputError, match="in sample 9"):
        generate(build_sample, tmp_path, shard="0/2")
    assert not (tmp_path / "dataset.h5").exists()


def test_error_of_the_function_fails_one_sample_until_it_is_corrected(dataset, generate, tmp_path):
    with pytest.raises(emsim.StorageError, match=r"sample 6: .*test_generator_runs.py: raised KeyError: 'no such"):
        generate(partial(build_sample, failing_index=6), tmp_path)
    generate(build_sample, tmp_path).close()
    assert read_all_arrays(tmp_path / "dataset.h5") == read_all_arrays(dataset.path)


def test_identical_samples_with_text_labels_share_the_training_split(generate, tmp_path):
    scene = build_sample(0, np.random.default_rng(0)).scene
    samples = [emsim.Sample(scene, {"name": "same", "tags": ["a", "b"]}, index) for index in range(3)]
    with generate(samples, tmp_path, count=3) as dataset:
        assert dataset.split.tolist() == ["train"] * 3


def test_too_few_groups_are_rejected_before_any_solve(generate, tmp_path):
    with pytest.raises(emsim.InputError, match="'validation' would be empty, as the samples form 1 group"):
        generate(lambda index, rng: emsim.Sample(build_sample(index, rng).scene, group="one"), tmp_path / "data")
    assert not (tmp_path / "data").exists()
