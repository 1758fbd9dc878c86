"""Only invalid contents are reported as damage, and a user's files in a dataset directory are preserved."""

import errno
import io
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emsim
from emsim.core import io_errors
from emsim.core.files import translate_read_errors
from emsim.datasets.storage import columns, reader
from tests.support.paths import DATA_DIRECTORY
from tests.support.runs import RODS_RECIPE, start_emsim, start_threaded_cluster, wait_for_exit

FORMAT_1_PATH = DATA_DIRECTORY / "format-1.h5"


def test_dataset_larger_than_address_space_is_readable(tmp_path):
    """The file is sparse: only one row of its 8 GB array is allocated."""
    path = shutil.copy(FORMAT_1_PATH, tmp_path / "dataset.h5")
    with h5py.File(path, "r+") as file:
        file.create_dataset("fields/large", (12, 2**14, 10**4), np.float32, fill_time="never")[11, 5] = 7
        expected = file["s"][3].sum()
    code = (
        "import emsim; dataset = emsim.open_dataset('dataset.h5')\n"
        "print(dataset.s[3].sum(), dataset.labels['tissue'][[7, 2]].shape, dataset.fields['large'][11, 5].mean())"
    )
    assert path.stat().st_size > 7e9
    process = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9,) * 2),
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, f"{expected!s} (2, 24, 24) 7.0\n", "")


@given(
    st.sampled_from(["s", "labels/tissue", "split"]),
    st.lists(st.integers(0, 11)),
    st.sampled_from([(), (0,), (..., -1), (slice(None), slice(None, None, -1)), (slice(None), [1, 0])]),
)
def test_rows_read_without_memory_map_match_stored_values(name, rows, trailing_keys):
    with h5py.File(FORMAT_1_PATH) as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(columns, "BLOCK_BYTES", 2000)
        array = file[name]
        trailing_keys = trailing_keys if array.ndim > 1 else ()
        expected = (array.asstr() if array.dtype == object else array)[:][rows][:, *trailing_keys]
        np.testing.assert_array_equal(
            columns.RowReader(array, None).read_rows(np.array(rows, int), trailing_keys), expected, strict=True
        )


@pytest.mark.parametrize("error_code", [errno.EIO, errno.ESTALE])
def test_dataset_read_error_is_reported_as_io_error_with_path(monkeypatch, cli, error_code):
    read_count, first_failed_read = 0, np.inf

    class FailingFile(io.FileIO):
        def readinto(self, buffer):
            nonlocal read_count
            read_count += 1
            if read_count > first_failed_read:
                raise OSError(error_code, os.strerror(error_code))
            return super().readinto(buffer)

    monkeypatch.setattr(reader, "_Stream", type("Stream", (reader._Stream, FailingFile), {}))
    monkeypatch.setattr(io_errors, "RETRY_DELAYS_S", ())
    emsim.verify(FORMAT_1_PATH, samples=0)
    for first_failed_read in np.linspace(0, read_count - 1, 25).astype(int):
        read_count = 0
        output = cli("verify", FORMAT_1_PATH, "--samples", 0, status=1)
        assert f"{FORMAT_1_PATH.resolve()}: {os.strerror(error_code)}" in output, first_failed_read


def test_input_read_error_is_reported_as_io_error():
    with (
        pytest.raises(OSError, match=r"Input/output error.*format-1\.h5"),
        translate_read_errors(FORMAT_1_PATH, "a volume"),
    ):
        try:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        except OSError:
            raise emsim.EmsimError("a parser", "found no header", "Check the file.") from None


def test_truncated_file_is_reported_as_damaged(tmp_path):
    (tmp_path / "dataset.h5").write_bytes(FORMAT_1_PATH.read_bytes()[:5000])
    # This runs in a subprocess, because HDF5 can crash at exit after a failed open.
    assert "is damaged" in wait_for_exit(start_emsim("verify", tmp_path), expected_status=1)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_generate_and_info_preserve_user_files(tmp_path, cli):
    names = ["card.html", ".part-one-dataset.h5", "logs/notes.txt", "shards/made-by.json", "shards/notes.failed"]
    names += ["shards/.part-000000001.txt", "shards/checkpoints/mine.npz", "shards/checkpoints/backgrounds/a/b.tape"]
    for name in names:
        (tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "out" / name).write_text("{}")
    (tmp_path / "rods.toml").write_text(RODS_RECIPE)
    with start_threaded_cluster(1) as scheduler_address:
        cli("generate", "rods.toml", "-o", "out", "--count", 3, "--scheduler", scheduler_address)
    for _ in range(2):  # the second call replaces the card of the first
        assert "runs/out-card.html" in cli("info", "out")
    assert "not a card that emsim wrote" in cli("info", "out", "--card", "out/card.html", status=1)
    files = {str(file.relative_to("out")): file.read_bytes() for file in Path("out").rglob("*") if file.is_file()}
    assert files.pop("dataset.h5") and files == dict.fromkeys(names, b"{}")


@pytest.mark.parametrize("is_hdf5", [False, True])
def test_foreign_dataset_file_is_not_overwritten(tmp_path, cli, is_hdf5):
    path = tmp_path / "dataset.h5"
    if is_hdf5:
        with h5py.File(path, "w") as file:
            file["measurements"] = [1, 2]
    else:
        path.write_text("notes")
    content = path.read_bytes()
    (tmp_path / "rods.toml").write_text(RODS_RECIPE)
    output = cli("generate", "rods.toml", "-o", tmp_path, status=1)
    assert ("not written by emsim" if is_hdf5 else "not an HDF5 file") in output and path.read_bytes() == content
