"""The datasets that emsim 0.1.0 wrote can be read completely, and their recipes reproduce them."""

import json
import runpy

import numpy as np
import pytest

import emsim
from emsim.learn.targets import find_applicable_rows
from tests.support.paths import DATA_DIRECTORY

RELEASE_DIRECTORY = DATA_DIRECTORY / "release-0.1"


@pytest.mark.parametrize("name", ["slices", "ball", "imported"])
def test_release_dataset_matches_hashes_and_verifies(name):
    hash_arrays = runpy.run_path(str(RELEASE_DIRECTORY / "make_datasets.py"))["hash_arrays"]
    with emsim.open_dataset(RELEASE_DIRECTORY / f"{name}.h5") as dataset:
        assert hash_arrays(dataset) == json.loads((RELEASE_DIRECTORY / f"{name}.json").read_text())
        sample_count = len(dataset)
    summary = emsim.verify(RELEASE_DIRECTORY / f"{name}.h5", samples=4 if name == "imported" else 0)
    assert summary["samples_matching_hashes"] == sample_count
    assert not summary.get("solved_again")


def test_recomputing_release_slices_reports_that_their_seeds_give_other_breasts():
    with pytest.raises(emsim.EmsimError, match=r"differs when it is solved again.* the solver version was"):
        emsim.verify(RELEASE_DIRECTORY / "slices.h5", samples=4)


def test_scene_of_a_release_slice_is_not_rebuilt_with_other_anatomy(cli):
    path = RELEASE_DIRECTORY / "slices.h5"
    assert "a seed gave another breast-slice" in cli("simulate", path, "--sample", 1, status=1)
    cli("show", path, "--sample", 1, "-o", "stored.png")


def test_recomputing_3d_release_dataset_names_the_changed_solver_version():
    with pytest.raises(emsim.EmsimError, match=r"s: differs by 0\.0\d+ .* the solver version was"):
        emsim.verify(RELEASE_DIRECTORY / "ball.h5", samples=1)


def test_release_dataset_parameters_of_absent_tumours_are_not_applicable():
    with emsim.open_dataset(RELEASE_DIRECTORY / "slices.h5") as dataset:
        counts = dataset.labels["tumour_count"][:]
        for name, min_count in (("0.count", 0), ("0.material", 1), ("0.diameter_mm", 1), ("0.1.diameter_mm", 2)):
            assert np.array_equal(find_applicable_rows(dataset, [f"parameters/tumours.{name}"]), counts >= min_count)
