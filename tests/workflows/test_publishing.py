"""Publishing a dataset: its credits and metadata, copies with new splits or noise, and regenerated subsets."""

import json
import shutil
import tomllib
import warnings
from functools import partial

import numpy as np
import pytest

import emsim
from emsim.datasets.execution import generation
from emsim.datasets.storage.publication import read_publication
from tests.support.paths import DATA_DIRECTORY
from tests.support.runs import RODS_RECIPE, read_all_arrays, start_threaded_cluster
from tests.support.synthetic_datasets import write_dataset_rows

PUBLICATION = tomllib.loads("""
title = "Rods <b>"
authors = ["Ada Núñez", "Li Wei"]
license = "CC-BY-4.0"
citation = "@misc{rods, title = {Rods}}"
credits = "Phantoms by A. Colleague."
version = "1.0.0"
published = 2027-01-07
""")
TABLES = tomllib.loads(RODS_RECIPE) | PUBLICATION | {"split": {"train": 0.5, "validation": 0.25, "test": 0.25}}


@pytest.fixture(scope="module")
def generate():
    with start_threaded_cluster(1) as address:
        yield partial(emsim.generate, scheduler=address)


@pytest.fixture(scope="module")
def dataset(generate, tmp_path_factory):
    with generate(TABLES, tmp_path_factory.mktemp("rods")) as generated_dataset:
        yield generated_dataset


@pytest.fixture
def forbid_solves(monkeypatch):
    def fail_test(*args, **kwargs):
        pytest.fail("a cluster was started")

    return partial(monkeypatch.setattr, generation.ExecutionOptions, "start_cluster", fail_test)


def load_croissant(path):
    """Return the metadata that mlcroissant's validator reads. It raises an error for an invalid file."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # from its use of rdflib
        import mlcroissant

        return mlcroissant.Dataset(path).metadata


@pytest.mark.slow
def test_croissant_file_passes_the_validator(dataset, cli, tmp_path):
    cli("export", dataset.path.parent, "-o", "croissant.json")
    cli("export", dataset.path.parent, "-o", "croissant.json")
    metadata = load_croissant(tmp_path / "croissant.json")
    assert not metadata.issues.report() and [person.name for person in metadata.creators] == PUBLICATION["authors"]
    assert metadata.license == ["https://spdx.org/licenses/CC-BY-4.0.html"]
    fields = {field.name: field for field in metadata.record_sets[0].fields}
    assert fields.keys() == set(dataset.names) and fields["s"].array_shape_tuple == (1, 2, 4, 4, 2)
    assert str(dataset.path.parent.parent) not in (tmp_path / "croissant.json").read_text()
    for name in ("slices", "imported"):
        (path,) = emsim.export(DATA_DIRECTORY / f"release-0.1/{name}.h5", tmp_path / name, format="croissant")
        assert load_croissant(path).name == name


def test_card_lists_the_publication_and_the_credits_of_each_anatomy(dataset, tmp_path):
    emsim.info(dataset, card=tmp_path / "card.html")
    card = (tmp_path / "card.html").read_text()
    assert all(text in card for text in ("Rods &lt;b&gt;", "Ada Núñez, Li Wei", "CC-BY-4.0", "by A. Colleague"))
    phantoms = {"choice": [{"kind": "wisconsin"}, {"kind": "lisbon-breast"}]}
    rows, zeros = [{"s": np.ones((1, 1, 1, 1), np.complex64), "quality/usable": np.array(True)}], np.zeros(1, int)
    tables = {"solver": "mom", "phantom": phantoms}
    with write_dataset_rows(tmp_path / "cohort", rows, {"frequency": np.ones(1)}, zeros, zeros, tables) as cohort:
        text = json.dumps(read_publication(cohort)["credits"])
    assert "Zastrow" in text and text.count("Pelicano") == 2 and "Med. Phys." not in text


@pytest.mark.parametrize(
    "changes",
    [
        {"split": {"train": 0.75, "test": 0.25, "seed": 2}},
        {"measurement": {"snr_db": {"uniform": [10, 30]}, "seed": 9}, "count": 8},
    ],
)
def test_new_splits_or_noise_need_no_solve_and_equal_a_new_run(dataset, generate, forbid_solves, tmp_path, changes):
    generate(TABLES | changes, tmp_path / "solved").close()
    forbid_solves()
    for _ in range(2):
        with emsim.generate(dataset, tmp_path / "derived", settings=changes) as derived:
            assert np.array_equal(derived.s_clean[:], dataset.s_clean[: len(derived)])
            assert read_all_arrays(derived.path) == read_all_arrays(tmp_path / "solved/dataset.h5")
            assert read_all_arrays(derived.path) != read_all_arrays(dataset.path)
    assert emsim.verify(tmp_path / "derived", samples=1)["bit_identical"]


def test_release_dataset_takes_new_noise(forbid_solves, cli):
    forbid_solves()
    source = DATA_DIRECTORY / "release-0.1/ball.h5"
    assert "Reused the solves" in cli("generate", source, "-o", "noisy", "--set", "measurement.noise_db=-20")
    with emsim.open_dataset("noisy") as noisy, emsim.open_dataset(source) as original:
        assert np.array_equal(noisy.s_clean[:], original.s[:]) and 0.05 < np.std(noisy.s[:] - original.s[:]) < 0.2
    emsim.verify("noisy", samples=0)


def test_publication_is_updated_in_place_and_splits_are_not(dataset, forbid_solves, tmp_path):
    shutil.copy(dataset.path, tmp_path)
    forbid_solves()
    with emsim.generate(TABLES | {"authors": "C. New"}, tmp_path) as updated:
        assert updated.recipe["authors"] == ["C. New"] and emsim.verify(updated, against=dataset)["bit_identical"]
    with pytest.raises(emsim.InputError, match=r"split.train was 0.5 .* -o NEW_DIRECTORY --set split="):
        emsim.generate(TABLES, tmp_path, split={"train": 1})


def test_release_dataset_is_compared_with_a_regenerated_subset(generate, tmp_path):
    source = DATA_DIRECTORY / "release-0.1/slices.h5"
    with generate(source, tmp_path, count=2) as subset:
        # The seeds now give other breasts, so the recipes are accepted as equal and the samples differ.
        for dataset, other in ((source, subset), (subset, source)):
            with pytest.raises(emsim.InputError, match=r"sample 0: .* differs"):
                emsim.verify(dataset, against=other)


def test_verify_accepts_a_regenerated_subset(dataset, generate, tmp_path):
    with generate(dataset, tmp_path / "subset", count=2) as subset:
        for summary in (emsim.verify(dataset, against=subset), emsim.verify(subset, against=dataset)):
            assert summary["compared"] == 2 and summary["bit_identical"]
    with (
        generate(dataset, tmp_path / "other", count=2, seed=1) as other,
        pytest.raises(emsim.InputError, match=r"sample 0: .* differs"),
    ):
        emsim.verify(dataset, against=other)
