"""Merges shards, and an existing dataset, into one file."""

import io
from collections.abc import Buffer, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from emsim.core.constants import Array
from emsim.core.io_errors import attach_path, retry_transient_errors
from emsim.datasets.storage.columns import iterate_row_blocks
from emsim.datasets.storage.reader import DATASET_FILE, Dataset, list_sample_arrays, read_physical_scales
from emsim.datasets.storage.writer import create_sample_array, create_schema_error, initialise_file

_MIN_WRITE_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class ShardRange:
    """A range of consecutive samples, and the file that contains them."""

    samples: range
    path: Path


@dataclass(frozen=True, slots=True)
class _SourceFile:
    """An open file, and the row at which the samples to copy begin."""

    file: h5py.File
    first_row: int
    content: memoryview | None = None
    """The bytes of a shard. Slicing them costs a fraction of a read through HDF5."""


def merge_shards(file: h5py.File, shard_ranges: Sequence[ShardRange], attributes: Mapping[str, Any]) -> None:
    """Copy `shard_ranges`, which are ascending and disjoint, into an empty file. Rows are copied in bounded blocks."""
    samples = np.concatenate(
        [np.arange(shard_range.samples.start, shard_range.samples.stop) for shard_range in shard_ranges]
    )
    with Dataset(shard_ranges[0].path) as first_shard:
        first_file = first_shard.file
        scales = read_physical_scales(first_file)
        initialise_file(file, {"quantity": first_file.attrs["quantity"], **attributes}, samples, scales)
        writers = {
            name: _ArrayWriter(create_sample_array(file, name, first_file[name].shape[1:], first_file[name].dtype))
            for name in (*list_sample_arrays(first_file), "checksum")
        }
    for shard_range in shard_ranges:
        with _open_source(shard_range) as source:
            if differing_names := writers.keys() ^ {*list_sample_arrays(source.file), "checksum"}:
                raise create_schema_error(min(differing_names))
            for name, values in scales.items():
                if not np.array_equal(source.file.get(name), values):
                    raise create_schema_error(name)
            for writer in writers.values():
                writer.append_rows(source, len(shard_range.samples))
    for writer in writers.values():
        writer.flush_rows()


@contextmanager
def _open_source(shard_range: ShardRange) -> Iterator[_SourceFile]:
    """Open a shard, which is small enough to be read at once, or an existing dataset."""
    path, first_sample = shard_range.path, shard_range.samples.start
    if path.name == DATASET_FILE:
        with Dataset(path) as dataset:
            yield _SourceFile(dataset.file, dataset.find_row(first_sample))
        return
    content = read_file(path)
    with h5py.File(io.BytesIO(content)) as file:
        yield _SourceFile(file, first_sample - int(file["sample"][0]), memoryview(content))


@retry_transient_errors
def read_file(path: Path) -> bytes:
    with attach_path(path):
        return path.read_bytes()


class _ArrayWriter:
    """Appends rows to one array. Small blocks are buffered, because each HDF5 write has a fixed cost."""

    def __init__(self, target: h5py.Dataset) -> None:
        self._target, self._name = target, target.name[1:]
        self._row_shape, self._dtype, self._is_chunked = target.shape[1:], target.dtype, bool(target.chunks)
        self._stored_type = target.id.get_type()
        self._row_bytes = prod(self._row_shape) * self._dtype.itemsize
        self._next_row, self._buffer = 0, bytearray()

    def append_rows(self, source: _SourceFile, row_count: int) -> None:
        array = h5py.h5d.open(source.file.id, self._name.encode())
        # Comparing HDF5's types is faster than converting them to NumPy's.
        is_same_type = array.get_type() == self._stored_type or array.dtype.str == self._dtype.str
        if not is_same_type or array.shape[1:] != self._row_shape:
            raise create_schema_error(self._name)
        rows = range(source.first_row, source.first_row + row_count)
        if self._is_chunked:
            self._copy_chunks(array, rows, source.content)
        elif source.content and self._dtype.kind != "O" and (offset := array.get_offset()) is not None:
            content = source.content[offset + rows.start * self._row_bytes : offset + rows.stop * self._row_bytes]
            if len(content) >= _MIN_WRITE_BYTES or len(self._buffer) >= _MIN_WRITE_BYTES:
                self.flush_rows()
            if len(content) >= _MIN_WRITE_BYTES:
                self._write_bytes(content)
            else:
                self._buffer += content
        else:
            self.flush_rows()
            for block in iterate_row_blocks(row_count, self._row_bytes):
                self._write_rows(h5py.Dataset(array)[rows.start + block.start : rows.start + block.stop])

    def flush_rows(self) -> None:
        if self._buffer:
            self._write_bytes(self._buffer)
            self._buffer = bytearray()

    def _write_bytes(self, content: Buffer) -> None:
        self._write_rows(np.frombuffer(content, self._dtype).reshape(-1, *self._row_shape))

    def _write_rows(self, values: Array) -> None:
        self._target[self._next_row : self._next_row + len(values)] = values
        self._next_row += len(values)

    def _copy_chunks(self, array: h5py.h5d.DatasetID, rows: range, content: memoryview | None) -> None:
        """Copy each row's chunk without decompressing it."""
        chunk_origin, write_chunk = (0,) * len(self._row_shape), self._target.id.write_direct_chunk
        if content:
            chunks: list[h5py.h5d.StoreInfo] = []
            array.chunk_iter(chunks.append)  # in the order of the rows
            payloads = (content[offset : offset + size] for _, _, offset, size in chunks[rows.start : rows.stop])
        else:
            payloads = (array.read_direct_chunk((row, *chunk_origin))[1] for row in rows)
        for row, payload in enumerate(payloads, self._next_row):
            write_chunk((row, *chunk_origin), payload)
        self._next_row += len(rows)
