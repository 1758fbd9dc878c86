"""Reading a stored dataset."""

import atexit
import errno
import io
import json
import mmap
import os
import re
import resource
import stat
import traceback
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from math import prod
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, overload
from weakref import WeakSet

import h5py
import numpy as np

from emsim.core.constants import GHZ, Array, Floats, Integers
from emsim.core.display import render_html_table
from emsim.core.errors import EmsimError, InputError, StorageError, suggest_name
from emsim.core.extras import require_extra
from emsim.core.io_errors import TRANSIENT_ERRNOS, attach_path, find_os_error, path_exists, retry_transient_errors
from emsim.datasets.storage.columns import RowReader, iterate_row_blocks
from emsim.datasets.storage.mesh_errors import MESH_ERROR_ATTRIBUTE
from emsim.datasets.storage.units import DIMENSIONLESS, get_unit

if TYPE_CHECKING:
    from emsim.scanners.instrument import Instrument

DATASET_FILE = "dataset.h5"
FORMAT_VERSION = 1
S_NAMES = ("s", "s_clean", "s_displaced", "s_twin", "s_empty")
GROUPS = ("labels", "parameters", "quality", "geometry", "fields")
SPLITS = ("train", "validation", "test")
EXCLUDED = "excluded"
"""The split of a sample that is stored, but unconverged or not passive."""
UNSPLIT = ""
"""The split of a usable sample of a sweep."""
STORED_SPLITS = (*SPLITS, UNSPLIT, EXCLUDED)
_PARSER_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError, IndexError, zlib.error)
"""The errors that h5py and NumPy raise for a damaged file, and also for a failed read or allocation."""


class StructureError(Exception):
    """A file was read successfully, but its HDF5 structure or contents are invalid."""


class _Stream(io.FileIO):
    """A file that retries transient read errors. It is closed when the last array that reads from it is released."""

    error: OSError | None = None
    """The error of the last failed read. HDF5 may report it as a missing object or an invalid structure."""

    def _read_once(self, buffer: Any) -> int | None:
        return super().readinto(buffer)

    _read = retry_transient_errors(_read_once, TRANSIENT_ERRNOS - {errno.ESTALE})  # a stale handle must be opened again

    def readinto(self, buffer: Any) -> int | None:
        try:
            return self._read(buffer)
        except OSError as error:
            error.filename = os.fspath(self.name)
            self.error = find_os_error(error)
            raise

    def __del__(self) -> None:
        self.close()


def _map_file(stream: _Stream) -> mmap.mmap | None:
    """Memory-map `stream`.

    Return None if the file system cannot, or under `ulimit -v`, where a map would exhaust the address space.
    """
    if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        with suppress(OSError):
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    return None


def list_sample_arrays(file: h5py.File) -> list[str]:
    """Return the names of the simulated or measured arrays, which have one row per sample."""
    names = [name for name in S_NAMES if name in file]
    return names + [f"{group}/{name}" for group in GROUPS for name in file[group]]


def read_physical_scales(file: h5py.File) -> dict[str, Array]:
    """Return the dimension scales that have a unit. All samples share them."""
    return {
        name: array[:]
        for name, array in file.items()
        if array.attrs.get("units", DIMENSIONLESS) != DIMENSIONLESS and array.is_scale
    }


class _FileHandle:
    """One process's handle to a file.

    HDF5 reads through a Python stream, which avoids its file locks: they fail on network file systems.
    """

    def __init__(self, path: Path, samples: Integers | None) -> None:
        self.pid, self._samples, self._path = os.getpid(), samples, path
        self.stream = _Stream(path)
        self._row_readers: dict[str, RowReader] = {}
        _OPEN_HANDLES.add(self)

    @cached_property
    def file(self) -> h5py.File:
        try:
            return h5py.File(self.stream)
        except BaseException as error:
            # The frames reference a property list that references the stream. HDF5 crashes at exit if that list
            # outlives the interpreter.
            traceback.clear_frames(error.__traceback__)
            raise

    @cached_property
    def _memory_map(self) -> mmap.mmap | None:
        return _map_file(self.stream)

    @cached_property
    def stored_samples(self) -> Integers:
        return np.asarray(self.file["sample"][:])

    def close(self) -> None:
        if "file" in vars(self):
            self.file.close()

    def get_row_reader(self, name: str) -> RowReader:
        if name not in self._row_readers:
            self._row_readers[name] = RowReader(self.file[name], self._memory_map)
        return self._row_readers[name]

    @cached_property
    def names(self) -> list[str]:
        return [*list_sample_arrays(self.file), "sample", "split", "group"]

    @cached_property
    def rows(self) -> Integers:
        """The file rows of the selected samples.

        They are looked up by sample index, because another run may have inserted rows since the selection was made.
        """
        stored_samples = self.stored_samples
        if self._samples is None or np.array_equal(self._samples, stored_samples):
            return np.arange(len(stored_samples))
        if not np.isin(self._samples, stored_samples).all():
            raise StorageError(str(self._path), "was replaced by another dataset", "Open it again.")
        return np.asarray(np.searchsorted(stored_samples, self._samples))


_OPEN_HANDLES: WeakSet[_FileHandle] = WeakSet()
"""Weak references to this process's handles, which are used only to close them at exit."""


@atexit.register
def _close_open_handles() -> None:
    """Close the open files. HDF5 would otherwise call their Python streams after interpreter shutdown, and crash."""
    for handle in list(_OPEN_HANDLES):
        handle.close()


class Column:
    """A lazy array whose first axis is the sample. It supports NumPy indexing, and reads only when indexed."""

    def __init__(self, dataset: "Dataset", name: str) -> None:
        self._dataset, self.name = dataset, name

    def __repr__(self) -> str:
        return f"Column({self.name!r}, {self.shape}, {self.dtype})"

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self._dataset._handle.get_row_reader(self.name).shape[1:])

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dataset._handle.get_row_reader(self.name).dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def units(self) -> str:
        """The unit, such as "mm". It is "1" for ratios, counts, flags and text."""
        return get_unit(self.name)

    @property
    def row_bytes(self) -> int:
        return prod(self.shape[1:]) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, key: Any) -> Any:
        keys = key if isinstance(key, tuple) else (key,)
        row_key, *trailing_keys = (slice(None), *keys) if not keys or keys[0] is Ellipsis else keys
        handle = self._dataset._handle
        rows = handle.rows[row_key]
        values = handle.get_row_reader(self.name).read_rows(rows.ravel(), tuple(trailing_keys))
        return values.reshape((*rows.shape, *values.shape[1:])) if rows.ndim else values[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __iter__(self) -> Iterator[Any]:
        for block in iterate_row_blocks(len(self), self.row_bytes):
            yield from self[block]


class Dataset:
    """Some or all of a file's samples.

    Each process opens the file separately, so a Dataset can be forked and pickled.
    """

    def __init__(self, path: Path, samples: Integers | None = None) -> None:
        self.path, self._samples = path, samples
        self._cached_handle: _FileHandle | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "_samples": self._samples, "_cached_handle": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: object, traceback: TracebackType | None) -> None:
        read_error = self._cached_handle.stream.error if self._cached_handle else None
        self.close()
        if read_error and isinstance(error, _PARSER_ERRORS) and not find_os_error(error):
            raise read_error

    def __len__(self) -> int:
        return len(self._handle.rows)

    def __repr__(self) -> str:
        return f"Dataset({str(self.path)!r}, s={self.s.shape})"

    def _repr_html_(self) -> str:
        """It reads only the file's metadata, so a large dataset is displayed at once."""
        summary = {
            "path": str(self.path),
            "s": dict(zip(("samples", "views", "frequencies", "receivers", "transmitters"), self.s.shape, strict=True)),
            "band_ghz": (self.frequency[[0, -1]] / GHZ).tolist(),
            "quantity": self.attributes["quantity"],
            **{group: list(self.file[group]) for group in ("labels", "parameters", "fields") if len(self.file[group])},
        }
        return render_html_table(summary, "Dataset")

    @overload
    def __getitem__(self, key: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, key: slice | list[int] | Array) -> "Dataset": ...
    @overload
    def __getitem__(self, key: str) -> Any: ...
    def __getitem__(self, key: Any) -> Any:
        """Select rows or an array, as `dataset[key]`.

        Args:
            key: An integer returns that row's arrays by name, and an array's name returns a `Column`. A split's name, a
                slice, a list of rows or a mask returns a `Dataset` of those rows.
        """
        if isinstance(key, str) and key not in (*SPLITS, EXCLUDED):
            if key not in self.names:
                raise InputError(key, "is neither a split nor an array", suggest_name(key, [*SPLITS, *self.names]))
            return Column(self, key)
        if isinstance(key, int | np.integer):
            return {name: self.get_column(name)[key] for name in self.names}
        return Dataset(self.path, self.get_column("sample")[self.indices(key) if isinstance(key, str) else key])

    def close(self) -> None:
        """Close the file. A `with` statement does this at its end."""
        if self._cached_handle:
            self._cached_handle.close()
        self._cached_handle = None

    @property
    def _handle(self) -> _FileHandle:
        if not self._cached_handle or self._cached_handle.pid != os.getpid():
            self._cached_handle = _FileHandle(self.path, self._samples)
        return self._cached_handle

    @contextmanager
    def check_structure(self) -> Iterator[None]:
        """Raise a StructureError if the block fails on the file's contents, but not if a read or allocation failed."""
        stream = self._handle.stream
        stream.error = None
        try:
            with attach_path(self.path):
                yield
        except _PARSER_ERRORS as error:
            if isinstance(error, EmsimError) or find_os_error(error):
                raise
            if re.search(r"allocation failed|(can't|unable to) allocate", str(error)):
                raise MemoryError(f"{self.path}: {error}") from error
            raise StructureError(str(error)) from error
        finally:
            if stream.error:
                raise stream.error

    @property
    def name(self) -> str:
        """The name of the dataset's directory, or of a file that is not called dataset.h5."""
        return self.path.parent.name if self.path.name == DATASET_FILE else self.path.stem

    @property
    def file(self) -> h5py.File:
        """The whole HDF5 file, regardless of the selected samples."""
        return self._handle.file

    @property
    def names(self) -> list[str]:
        """The names of the arrays whose first axis is the sample."""
        return self._handle.names

    def get_column(self, name: str) -> Column:
        """Return one array, which is read only when it is indexed.

        Args:
            name: One of `names`, such as "labels/tumour_present".
        """
        if name not in self.names and name != "checksum":
            raise InputError(name, "is not an array of this dataset", suggest_name(name, self.names))
        return Column(self, name)

    def _get_group_columns(self, group: str) -> dict[str, Column]:
        return {name: Column(self, f"{group}/{name}") for name in self.file[group]}

    @property
    def s(self) -> Column:
        """The scattering data, with axes (sample, view, frequency, receiver, transmitter)."""
        return Column(self, "s")

    @property
    def s_twin(self) -> Column:
        """S of the same scene without tumours and nodes."""
        return self._get_calibration_column("twin")

    @property
    def s_empty(self) -> Column:
        """S of the same scene without any tissue."""
        return self._get_calibration_column("empty")

    def _get_calibration_column(self, name: str) -> Column:
        if f"s_{name}" not in self.names:
            raise InputError(str(self.path), f"has no array s_{name}", f'Generate it with calibration = ["{name}"].')
        return Column(self, f"s_{name}")

    @property
    def s_clean(self) -> Column:
        """S without the recipe's measurement effects."""
        return Column(self, "s_clean" if "s_clean" in self.names else "s")

    @property
    def frequency(self) -> Floats:
        """The frequencies of `s`, in Hz."""
        return np.asarray(self.file["frequency"])

    @property
    def labels(self) -> dict[str, Column]:
        """The labels by name, such as `tumour_present`."""
        return self._get_group_columns("labels")

    @property
    def parameters(self) -> dict[str, Column]:
        """The drawn values by key path, such as `tumours.0.diameter_mm`."""
        return self._get_group_columns("parameters")

    @property
    def quality(self) -> dict[str, Column]:
        """The quality metrics by name, such as `usable`."""
        return self._get_group_columns("quality")

    @property
    def geometry(self) -> dict[str, Column]:
        """The positions of the ports or probes, and the ports' axes and reference impedances."""
        return self._get_group_columns("geometry")

    @property
    def fields(self) -> dict[str, Column]:
        """The recorded fields and powers by name."""
        return self._get_group_columns("fields")

    @property
    def sample(self) -> Integers:
        """The sample index of each row."""
        return self._handle.stored_samples[self._handle.rows]

    @property
    def split(self) -> Array:
        """The name of each row's split."""
        return np.asarray(Column(self, "split"), dtype=str)

    @property
    def group(self) -> Integers:
        """The ID of each row's group. The samples of a group share a split."""
        return np.asarray(Column(self, "group"))

    @property
    def attributes(self) -> dict[str, Any]:
        """The file's attributes, such as `versions` and `digest`."""
        return dict(self.file.attrs)

    @property
    def recipe(self) -> dict[str, Any]:
        """The tables of the stored recipe. It is empty for imported measurements."""
        return dict(json.loads(self.file.attrs["recipe"]))

    @property
    def mesh_error(self) -> dict[str, Any]:
        """The estimated relative errors of the mesh, under "s", "transmission" and "signal".

        "cause" says why there are none. The dict is empty for measurements, single results and older datasets.
        """
        return dict(json.loads(self.file.attrs.get(MESH_ERROR_ATTRIBUTE, "{}")))

    @property
    def failures(self) -> dict[int, str]:
        """The cause of each failure, by sample index. A failed sample has no row."""
        failures = self.file["failures"]
        return dict(zip(failures["failed_sample"][:].tolist(), failures["cause"].asstr()[:], strict=True))

    def count_unconverged_samples(self) -> int:
        return int(np.count_nonzero(~self.quality["converged"][:])) if "converged" in self.quality else 0

    def count_excluded_samples(self) -> int:
        return int(np.count_nonzero(~self.quality["usable"][:]))

    def usable(self) -> "Dataset":
        """Return the samples that are converged and passive."""
        mask: Array = self.quality["usable"][:]
        return self[mask]

    def find_row(self, sample_index: int) -> int:
        """Return the row of a sample. It differs from `sample_index` in a subset, and after a failed sample.

        Args:
            sample_index: The sample's index in the recipe.
        """
        if (rows := np.flatnonzero(self.sample == sample_index)).size:
            return int(rows[0])
        if sample_index in self.failures:
            raise InputError(
                f"sample {sample_index}", f"failed ({self.failures[sample_index]})", "Choose another sample."
            )
        remedy = f"Choose from {self.sample.min()} to {self.sample.max()}."
        raise InputError(f"sample {sample_index}", "is not in the dataset", remedy)

    def indices(self, split: str) -> Integers:
        """Return the row indices of one split.

        Args:
            split: "train", "validation", "test" or "excluded".
        """
        if split not in (valid_splits := (*SPLITS, EXCLUDED)):
            raise InputError("split", f"cannot be '{split}'", suggest_name(split, valid_splits))
        if not (rows := np.flatnonzero(self.split == split)).size and split != EXCLUDED:
            if UNSPLIT in self.split:
                raise InputError(str(self.path), "is a sweep, which has no splits", "Use the whole dataset.")
            raise InputError("split", f"'{split}' is empty", "Generate more samples; `emsim info` counts them.")
        return rows

    def _select_training_columns(self, names: tuple[str, ...]) -> dict[str, Column]:
        if excluded_count := self.count_excluded_samples():
            cause = f"{excluded_count:,} of these samples are unconverged or not passive"
            raise InputError(str(self.path), cause, 'Take a split, such as dataset["train"], or dataset.usable().')
        return {name: self.get_column(name) for name in names or ("s", *(f"labels/{name}" for name in self.labels))}

    def to_numpy(self, *names: str) -> dict[str, Array]:
        """Read arrays into memory, and return them by name. All selected samples must be usable.

        Args:
            names: The arrays to read. The default is `s` and the labels.
        """
        return {name: column[:] for name, column in self._select_training_columns(names).items()}

    def to_torch(self, *names: str, measurement: "Instrument | Mapping[str, Any] | None" = None) -> Any:
        """Return a `torch.utils.data.Dataset`. All selected samples must be usable.

        Args:
            names: The arrays that each item holds. The default is `s` and the labels.
            measurement: Noise and drift that replace the stored ones in `s`, as a `Measurement` or its table. The
                result's `set_epoch(epoch)` draws them anew.
        """
        require_extra("torch", "torch")
        from emsim.datasets.storage.torch_view import Resampling, TorchView

        columns = self._select_training_columns(names)
        if measurement is None:
            return TorchView(columns, len(self))
        if "s" not in columns:
            raise InputError("measurement", "changes the array s, which is not among the names", 'Add "s".')
        columns["s"] = self.get_column("s_displaced") if "s_displaced" in self.names else self.s_clean
        resampling = Resampling.create(measurement, int(self.attributes.get("seed", 0)), self.sample, self.frequency)
        return TorchView(columns, len(self), resampling)

    def to_xarray(self) -> Any:
        """Return an `xarray.DataTree` with the file's layout and lazily read arrays.

        A sweep has one dimension for each swept key in place of `sample`, and NaN for a sample that failed.
        """
        require_extra("xarray", "xarray")
        from emsim.datasets.storage.xarray_view import build_data_tree

        return build_data_tree(self.file, {name: self.get_column(name) for name in self.names}, self.attributes)


@retry_transient_errors
def open_dataset(path: str | Path | Dataset, split: str | None = None, *, incomplete: bool = False) -> Dataset:
    """Open a dataset for lazy reading.

    Args:
        path: A dataset's directory, any .h5 file that emsim wrote, or a `Dataset`, whose whole file is opened again.
        split: "train", "validation", "test" or "excluded", to select only those samples.
        incomplete: Whether to accept a dataset in which some samples failed.
    """
    path = path.path if isinstance(path, Dataset) else path
    file = Path(path, DATASET_FILE) if path_exists(Path(path, DATASET_FILE)) else Path(path)
    if not path_exists(file) or not stat.S_ISREG(file.stat().st_mode):
        is_unfinished = Path(path, "shards").is_dir()
        resume_remedy = "Run the same generate command again to finish it, or run its remaining shards."
        remedy = resume_remedy if is_unfinished else "Check the path."
        raise InputError(str(path), "contains no finished dataset", remedy)
    dataset = Dataset(file.resolve())
    try:
        with dataset.check_structure():
            format_version = dataset.file.attrs.get("format_version")
            is_supported = format_version is not None and format_version <= FORMAT_VERSION
            if is_supported:
                failures, dataset._samples = dataset.failures, dataset.sample
    except StructureError as error:
        dataset.close()
        raise StorageError(str(file), "is damaged, or not an HDF5 file", "Restore it, or move it.") from error
    except BaseException:
        dataset.close()
        raise
    if not is_supported:
        cause = "was not written by emsim" if format_version is None else f"has the newer format {format_version}"
        raise InputError(str(file), cause, "Check the path, or upgrade emsim.")
    if failures and not incomplete:
        first_sample, first_cause = min(failures.items())
        cause = f"is incomplete, as {len(failures):,} failed, such as sample {first_sample}: {first_cause}".rstrip(".")
        raise StorageError(str(file), cause, "Generate it again, or read the rest with incomplete=True.")
    return dataset[dataset.indices(split)] if split else dataset
