"""The hashes of a dataset file: one checksum per sample, and one digest of everything else."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from math import prod
from pathlib import Path

import h5py
import numpy as np

from emsim.core.constants import Array, Mask
from emsim.core.errors import EmsimError, StorageError
from emsim.datasets.storage.columns import RowReader, iterate_row_blocks
from emsim.datasets.storage.reader import Dataset, StructureError, list_sample_arrays


def compute_row_checksums(arrays: Mapping[str, Array]) -> Array:
    """Return the first 8 bytes of the SHA-256 of each row, computed over the arrays in order of name."""
    sorted_arrays = [arrays[name] for name in sorted(arrays)]
    row_count = len(sorted_arrays[0])
    numeric_arrays = [
        np.ascontiguousarray(array).reshape(row_count, -1).view(np.uint8)
        for array in sorted_arrays
        if array.dtype != object
    ]
    text_arrays = [array.reshape(row_count, -1) for array in sorted_arrays if array.dtype == object]
    digests = []
    for row, row_content in enumerate(np.concatenate(numeric_arrays, axis=1)):
        digest = hashlib.sha256(row_content)
        for text_array in text_arrays:
            digest.update("".join(f"{item}\0" for item in text_array[row]).encode())
        digests.append(digest.digest()[:8])
    return np.frombuffer(b"".join(digests), "<u8")


def compute_file_digest(file: h5py.File) -> str:
    """Return the SHA-256 of the attributes, the row checksums, and the arrays that no row checksum covers."""
    digest, checksummed_names = hashlib.sha256(), list_sample_arrays(file)
    for key in sorted(file.attrs.keys() - {"digest"}):
        digest.update(f"{key}={file.attrs[key]}\0".encode())
    names: list[str] = []
    file.visit(names.append)
    for name in sorted(names):
        if not isinstance(array := file[name], h5py.Dataset):
            continue
        digest.update(f"{name} {array.shape} {array.dtype.str}\0".encode())
        for block in () if name in checksummed_names else iterate_row_blocks(len(array), 256):
            values = array[block]
            digest.update(b"\0".join(values) if values.dtype == object else values.tobytes())
    return digest.hexdigest()


def require_valid_digest(dataset: Dataset) -> None:
    """Raise a StorageError unless the file's digest matches. The row checksums are verified separately."""
    with suppress(StructureError):
        with dataset.check_structure():
            is_intact = compute_file_digest(dataset.file) == dataset.attributes["digest"]
        if is_intact:
            return
    raise create_digest_error(dataset.path)


def create_digest_error(path: Path) -> EmsimError:
    cause = "does not match its hash: its recipe, splits, scales or inputs were damaged or edited"
    return StorageError(str(path), cause, "Restore it, or generate the dataset in another directory.")


def verify_row_checksums(dataset: Dataset, rows: range) -> Mask:
    """Return a mask over `rows` that is true where a row of the file matches its checksum."""
    # The memory map is not used, because an I/O error in it would raise SIGBUS.
    columns = {
        name: RowReader(dataset.file[name], None) for name in ("checksum", "sample", *list_sample_arrays(dataset.file))
    }

    def verify_range(row_range: range) -> Mask:
        try:
            with dataset.check_structure():
                arrays = {
                    name: column.read_rows(np.arange(row_range.start, row_range.stop))
                    for name, column in columns.items()
                }
                expected = arrays.pop("checksum")
                return np.asarray(compute_row_checksums(arrays) == expected)
        except StructureError:  # bisect, so that a corrupt chunk does not invalidate the other rows
            midpoint = len(row_range) // 2
            return (
                np.concatenate([verify_range(row_range[:midpoint]), verify_range(row_range[midpoint:])])
                if midpoint
                else np.zeros(1, bool)
            )

    row_bytes = sum(prod(column.shape[1:]) * column.dtype.itemsize for column in columns.values())
    return np.concatenate(
        [np.ones(0, bool), *(verify_range(rows[block]) for block in iterate_row_blocks(len(rows), row_bytes))]
    )
