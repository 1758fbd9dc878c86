"""Fast random access to the rows of one HDF5 array."""

import mmap
import zlib
from collections.abc import Iterator
from math import prod
from typing import Any

import h5py
import numpy as np

from emsim.core.constants import Array, Integers

BLOCK_BYTES = 2**23


class RowReader:
    """Reads rows from a memory map if the storage layout allows it. HDF5 selections are ten times slower."""

    def __init__(self, array: h5py.Dataset, memory_map: mmap.mmap | None) -> None:
        self._array, self._memory_map = array, memory_map
        self.shape: tuple[int, ...] = array.shape
        self.dtype: np.dtype[Any] = array.dtype
        self._mapped_array: Array | None = None
        self._chunk_extents: Integers | None = None
        if memory_map and self.dtype.kind != "O" and (offset := array.id.get_offset()) is not None:
            self._mapped_array = np.frombuffer(memory_map, self.dtype, array.size, offset).reshape(self.shape)
        has_only_gzip_filter = array.compression == "gzip" and array.id.get_create_plist().get_nfilters() == 1
        self._has_gzip_row_chunks = has_only_gzip_filter and array.chunks == (1, *self.shape[1:])

    def read_rows(self, rows: Integers, trailing_keys: tuple[Any, ...] = ()) -> Array:
        """Return `rows` in the given order, with `trailing_keys` applied to the remaining axes."""
        keys = (slice(None), *trailing_keys)
        is_basic_indexing = all(isinstance(key, int | slice) for key in trailing_keys)
        if self._mapped_array is not None:
            if is_basic_indexing:  # basic indexing returns a view, so only the selected elements are read
                return np.asarray(self._mapped_array[keys][rows])
            return np.asarray(self._mapped_array[rows][keys])
        if self._memory_map and self._has_gzip_row_chunks:
            values = np.empty((len(rows), *self.shape[1:]), self.dtype)
            for row, (offset, byte_count) in zip(values, self._get_chunk_table()[rows].tolist(), strict=True):
                row[...] = np.frombuffer(
                    zlib.decompress(self._memory_map[offset : offset + byte_count]), self.dtype
                ).reshape(row.shape)
            return values[keys]
        return self._read_blocks(rows, keys) if is_basic_indexing else self._read_blocks(rows, keys[:1])[keys]

    def _read_blocks(self, rows: Integers, keys: tuple[Any, ...]) -> Array:
        """Read `rows` through HDF5, one block at a time to bound memory. `keys` contains only integers and slices."""
        source = self._array.asstr() if self.dtype.kind == "O" else self._array
        row_shape = np.empty((0, *self.shape[1:]), bool)[keys].shape[1:]
        values = np.empty((len(rows), *row_shape), self.dtype)
        rows_per_block = max(1, BLOCK_BYTES // max(prod(self.shape[1:]) * self.dtype.itemsize, 256))
        order = np.argsort(rows, kind="stable")
        for positions in (
            np.split(order, np.flatnonzero(np.diff(rows[order] // rows_per_block)) + 1) if len(rows) else ()
        ):
            first_row, last_row = rows[positions[[0, -1]]]
            if last_row - first_row < 64 * len(positions):
                values[positions] = source[first_row : last_row + 1][keys][rows[positions] - first_row]
            else:
                unique_rows, inverse = np.unique(rows[positions], return_inverse=True)
                values[positions] = source[unique_rows][keys][inverse]
        return values

    def _get_chunk_table(self) -> Integers:
        """Return the byte offset and the compressed size of each row's chunk, with shape (row, 2)."""
        if self._chunk_extents is None:
            table = np.zeros((self.shape[0], 2), int)

            def record_chunk(chunk: Any) -> None:
                table[chunk.chunk_offset[0]] = chunk.byte_offset, chunk.size

            self._array.id.chunk_iter(record_chunk)
            self._chunk_extents = table
        return self._chunk_extents


def iterate_row_blocks(row_count: int, row_bytes: int) -> Iterator[slice]:
    """Yield consecutive slices of `row_count` rows, each of at most BLOCK_BYTES or a single row."""
    rows_per_block = max(1, BLOCK_BYTES // max(row_bytes, 256))
    return (slice(start, min(start + rows_per_block, row_count)) for start in range(0, row_count, rows_per_block))
