"""Readers of NumPy and MATLAB arrays, and the size limits that apply to every volume."""

import math
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from emsim.core.constants import Array
from emsim.core.errors import InputError, suggest_name
from emsim.core.files import translate_read_errors
from emsim.core.machine import require_memory

MAX_DECOMPRESSED_BYTES = 4 * 2**30
MAX_VOXEL_COUNT = 2**29
LABEL_WORKING_BYTES = 8
"""The memory per voxel of a label map, beyond the file's data: its label, material index and temporary masks."""
_SIZE_REMEDY = "Crop or resample it."
_TYPE_REMEDY = "Save it without NaN, text or a struct."


def require_array_size(path: Path, shape: Sequence[int], item_bytes: int) -> None:
    """Check the `shape` in a file's header against the voxel limit and the memory, before any allocation."""
    if (voxel_count := math.prod(shape)) > MAX_VOXEL_COUNT:
        raise InputError(str(path), f"has more than {MAX_VOXEL_COUNT:,} voxels", _SIZE_REMEDY)
    byte_count = voxel_count * (item_bytes + LABEL_WORKING_BYTES)
    require_memory(byte_count, str(path), f"its {voxel_count:,} voxels", _SIZE_REMEDY)


@contextmanager
def open_zip_member(path: Path, suffixes: tuple[str, ...]) -> Iterator[tuple[str, IO[bytes]]]:
    """Yield the name and a stream of the only member of a zip archive whose name ends in one of `suffixes`."""
    with zipfile.ZipFile(path) as archive:
        members = [
            member
            for member in archive.infolist()
            if member.filename.lower().endswith(suffixes) and not Path(member.filename).name.startswith(".")
        ]
        if len(members) != 1:
            cause = f"contains {len(members)} files that end in {' or '.join(suffixes)}"
            raise InputError(str(path), cause, "Extract it, and give the path of one file.")
        if members[0].file_size > MAX_DECOMPRESSED_BYTES:
            raise InputError(str(path), "decompresses to more than 4 GiB", _SIZE_REMEDY)
        with archive.open(members[0]) as stream:
            yield Path(members[0].filename).name, stream


def read_array(path: Path, variable: str | None, working_bytes: int = 0) -> Array:
    """Read an array from a .npy, .npz or MATLAB (before v7.3) file. Nothing is unpickled.

    `working_bytes` is the memory that the caller will need for each element, beyond that of a label map.
    """
    with translate_read_errors(path, "a NumPy or MATLAB array"), path.open("rb") as file:
        if path.suffix.lower() == ".mat":
            array = read_mat_variable(path, file, variable, working_bytes)
        elif path.suffix.lower() == ".npy":
            array = _read_npy(path, file, working_bytes)
        else:
            with zipfile.ZipFile(file) as archive:
                members = {name.removesuffix(".npy"): name for name in archive.namelist()}
                with archive.open(members[_select_variable(path, variable, members)]) as member:
                    array = _read_npy(path, member, working_bytes)
    if array.dtype.kind not in "biufc" or not np.isfinite(array).all():
        raise InputError(str(path), "is not a plain array of finite numbers", _TYPE_REMEDY)
    return array


def _select_variable(path: Path, variable: str | None, names: Collection[str]) -> str:
    if (name := variable or (next(iter(names)) if len(names) == 1 else "")) not in names:
        cause = f"has no variable '{name}'" if name else f"contains {len(names)} variables, and none is named"
        raise InputError(str(path), cause, suggest_name(name, names))
    return name


def _read_npy(path: Path, stream: IO[bytes], working_bytes: int) -> Array:
    npy_format = np.lib.format
    try:
        read_header = (
            npy_format.read_array_header_1_0
            if npy_format.read_magic(stream) == (1, 0)
            else npy_format.read_array_header_2_0
        )
        shape, _, dtype = read_header(stream)
    except Exception as error:  # NumPy propagates the exceptions of Python's tokeniser and of the decompressor
        raise ValueError(str(error)) from error
    require_array_size(path, shape, dtype.itemsize + working_bytes)
    stream.seek(0)
    return np.asarray(npy_format.read_array(stream, allow_pickle=False))


def read_mat_variable(path: Path, stream: IO[bytes], variable: str | None, working_bytes: int = 0) -> Array:
    """Read `variable` from a MATLAB file, without decompressing the other variables."""
    from scipy.io import loadmat, matlab, whosmat

    try:
        variables = {name: (shape, matlab_class) for name, shape, matlab_class in whosmat(stream) if name[:2] != "__"}
        shape, matlab_class = variables[name := _select_variable(path, variable, variables)]
        if matlab_class not in ("double", "single", "logical") and "int" not in matlab_class:
            raise InputError(str(path), f"stores '{name}' as {matlab_class}, not as a plain array", _TYPE_REMEDY)
        require_array_size(path, shape, np.dtype(matlab_class.replace("logical", "bool")).itemsize + working_bytes)
        return np.asarray(loadmat(stream, variable_names=[name])[name])
    except NotImplementedError as error:
        raise InputError(str(path), "is a MATLAB v7.3 file", "Save it with the option -v7.") from error
    except (matlab.MatReadError, IndexError, TypeError) as error:
        raise ValueError(str(error)) from error
