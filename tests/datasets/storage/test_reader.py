"""The reader and its views, the dataset card, and compatibility with the stored format-1 file."""

import json
import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import emsim
from emsim.datasets.storage.writer import build_provenance, write_samples
from tests.support.paths import DATA_DIRECTORY

FORMAT_1_PATH = DATA_DIRECTORY / "format-1.h5"
"""Generated from `RODS_RECIPE` in tests/support/runs.py. Do not regenerate it: a new format gets a new file."""


@pytest.fixture(name="stored_dataset", scope="module")
def open_stored_dataset():
    with emsim.open_dataset(FORMAT_1_PATH) as dataset:
        yield dataset


def read_file_schema(path):
    array_schemas = {}
    with h5py.File(path) as file:

        def record_schema(name, item):
            if isinstance(item, h5py.Dataset):
                array_schemas[name] = item.shape, item.dtype, [dimension.keys() for dimension in item.dims]

        file.visititems(record_schema)
        return array_schemas | {key: type(value) for key, value in file.attrs.items()}


def test_format_1_file_is_readable_and_reproducible(stored_dataset, tmp_path):
    assert emsim.verify(FORMAT_1_PATH, samples=0)["samples_matching_hashes"] == 12
    with emsim.generate(FORMAT_1_PATH, tmp_path) as regenerated_dataset:
        # The values of an absent tumour are NaN since 0.2.0, so its integer seed is stored as a float.
        expected_schema = read_file_schema(FORMAT_1_PATH)
        expected_schema["parameters/tumours.0.seed"] = ((12,), np.dtype(float), [["sample"]])
        assert expected_schema.items() <= read_file_schema(regenerated_dataset.path).items()
        has_tumour = stored_dataset.labels["tumour_present"][:]
        for name in stored_dataset.names:
            if name.startswith(("labels", "parameters", "split", "group")):
                expected = stored_dataset.get_column(name)[:]
                if name.startswith("parameters/tumours.0.") and not name.endswith(".count"):
                    expected = np.where(has_tumour, expected, np.nan)
                np.testing.assert_array_equal(regenerated_dataset.get_column(name), expected, name)
        # The tolerance allows a more accurate solver, but no change of sign, axis order or unit.
        assert np.linalg.norm(regenerated_dataset.s[:] - stored_dataset.s[:]) < 0.05 * np.linalg.norm(stored_dataset.s)


def test_newer_format_version_is_rejected(tmp_path):
    with h5py.File(shutil.copy(FORMAT_1_PATH, tmp_path / "dataset.h5"), "r+") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(emsim.EmsimError, match="newer format 2"):
        emsim.open_dataset(tmp_path)


@given(
    st.sampled_from(["s", "labels/tissue", "labels/tumour_mask", "parameters/objects.0.material", "split", "group"]),
    st.integers(-6, 5) | st.slices(6) | st.lists(st.integers(0, 5)) | st.lists(st.booleans(), min_size=6, max_size=6),
    st.sampled_from([(), (0,), (..., -1), (slice(None), [1, 0])]),
)
def test_column_indexing_matches_numpy(stored_dataset, name, row_key, trailing_keys):
    array, row_order = stored_dataset.file[name], [11, 2, 7, 7, 0, 4]
    all_values = (array.asstr() if array.dtype == object else array)[:][row_order]
    trailing_keys = trailing_keys if all_values.ndim > 1 else ()
    np.testing.assert_array_equal(
        stored_dataset[row_order].get_column(name)[row_key, *trailing_keys],
        all_values[row_key][(slice(None),) * (not isinstance(row_key, int)) + trailing_keys]
        if trailing_keys
        else all_values[row_key],
        strict=all_values.ndim > 1,
    )


def test_dataset_subsets_select_expected_rows(stored_dataset):
    subsets = [emsim.open_dataset(FORMAT_1_PATH, split) for split in ("train", "validation", "test")]
    assert sorted(np.concatenate([subset.sample for subset in subsets])) == list(range(12))
    training_subset = pickle.loads(pickle.dumps(subsets[0]))
    assert set(training_subset.split) == {"train"} and np.array_equal(
        training_subset.s, stored_dataset.s[stored_dataset.indices("train")]
    )
    assert np.array_equal(
        training_subset[1:][0]["labels/tissue"], stored_dataset.labels["tissue"][training_subset.sample[1]]
    )
    assert np.array_equal(training_subset.to_numpy()["s"], training_subset.s) and not np.array_equal(
        training_subset.s, training_subset.s_clean
    )
    with pytest.raises(emsim.EmsimError, match="'test' is empty"):
        training_subset["test"]
    tree = training_subset.to_xarray()
    assert tree["labels/tissue"].dims == ("sample", "x", "y") and tree["s"].chunks
    assert np.array_equal(tree["s"].sel(sample=training_subset.sample[2], frequency=2e9), training_subset.s[2, :, 1])
    assert tree["split"].values.tolist() == training_subset.split.tolist()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_dataloader_workers_return_stored_values(stored_dataset, start_method):
    torch_view = stored_dataset["train"].to_torch("sample", "s", "labels/tumour_mask", "split")
    assert torch_view[0]["s"].dtype == torch.complex64  # so that the file is open before the fork
    loader = torch.utils.data.DataLoader(
        torch_view, 3, shuffle=True, num_workers=2, multiprocessing_context=start_method
    )
    batches = list(loader)
    for batch in batches:
        rows = batch["sample"].numpy()
        assert np.array_equal(batch["s"], stored_dataset.s[rows]) and set(batch["split"]) == {"train"}
        assert np.array_equal(batch["labels/tumour_mask"], stored_dataset.labels["tumour_mask"][rows])
    assert (
        sorted(torch.cat([batch["sample"] for batch in batches]).tolist()) == stored_dataset.indices("train").tolist()
    )


def test_dataset_opens_without_torch_and_to_torch_names_extra():
    code = (
        f"import sys; sys.modules['torch'] = None; import emsim; emsim.open_dataset({str(FORMAT_1_PATH)!r}).to_torch()"
    )
    message = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert message.endswith("torch: is not installed. Run: pip install 'emsim[torch]'\n")


def test_unconverged_and_non_passive_samples_are_excluded_from_splits(tmp_path, cli):
    valid_result = emsim.simulate(emsim.load_scene("dipole", {"accuracy": "draft"}))
    unusable_results = [
        replace(valid_result, quality=valid_result.quality | quality_override)
        for quality_override in ({"converged": False}, {"passivity": 1.05})
    ]
    write_samples(
        tmp_path / "dataset.h5",
        0,
        [(result, {}) for result in (valid_result, *unusable_results)],
        build_provenance({}, []),
    )
    with emsim.open_dataset(tmp_path) as dataset:
        assert dataset.split.tolist() == ["train", "excluded", "excluded"]
        assert len(dataset["train"].to_torch()) == len(dataset.usable()) == 1
        for convert_dataset in (dataset.to_torch, dataset.to_numpy):
            with pytest.raises(emsim.EmsimError, match="2 of these samples"):
                convert_dataset()
    assert "1 did not converge, 1 came out not passive" in cli("verify", tmp_path, status=3)
    cli("export", tmp_path, "-o", "out.npz")
    with np.load("out.npz") as archive:
        assert archive["sample"].tolist() == [0]
    assert "excluded" in cli("generate", "dipole", "--set=accuracy=draft", "--set=mesh.max_steps=100", status=3)


def test_dataset_card_counts_classes_and_escapes_html(stored_dataset, tmp_path, cli):
    with h5py.File(shutil.copy(FORMAT_1_PATH, tmp_path / "dataset.h5"), "r+") as file:
        file.attrs["recipe"] = json.dumps(stored_dataset.recipe | {"description": "<script>{{ 7 * 7 }}</script>"})
    cli("info", tmp_path)
    html = (tmp_path / "card.html").read_text()
    assert "<script" not in html and "&lt;script&gt;{{ 7 * 7 }}" in html and html.count("data:image/png") == 5
    counts = [stored_dataset[split].labels["tumour_present"][:].sum() for split in ("train", "validation", "test")]
    assert re.search("<td>true" + "".join(f"<td>{count}" for count in counts), html)
    assert "this is a scene" in cli("info", "dipole", "-o", "card.html", status=1)
