"""Checkpoint files of finished excitations, keyed by a digest of their inputs."""

import hashlib
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from emsim.core.constants import Array
from emsim.core.files import write_atomically


def compute_digest(values: Iterable[object]) -> str:
    """Return 32 hex digits of the SHA-256 of `values`: of an array's bytes, and of any other value's repr."""
    hasher = hashlib.sha256()
    for value in values:
        hasher.update(np.ascontiguousarray(value).data if isinstance(value, np.ndarray) else repr(value).encode())
    return hasher.hexdigest()[:32]


def load_or_compute_arrays(path: Path, compute_arrays: Callable[[], dict[str, Array]]) -> dict[str, Array]:
    """Return the arrays in the .npz file `path`. If it is missing or corrupt, compute them and write it atomically."""
    with suppress(OSError, EOFError, ValueError, zipfile.BadZipFile), path.open("rb") as file, np.load(file) as archive:
        return dict(archive)
    arrays = compute_arrays()
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, **arrays)
    return arrays
