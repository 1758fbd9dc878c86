"""Atomic writes, translation of read errors, and content hashes of files."""

import hashlib
import logging
import os
import stat
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from emsim.core.errors import EmsimError, InputError, StorageError
from emsim.core.io_errors import TRANSIENT_ERRNOS, attach_path, find_os_error

_TEMPORARY_NAME_LENGTH = 60  # at up to 4 bytes per character, the name stays within the 255-byte limit

_TIMESTAMP_RESOLUTION_S = 2  # that of FAT, the coarsest in use

_logger = logging.getLogger(__name__)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds.

    A symbolic link is followed, and a replaced file's mode and owner are preserved. `core.outputs` decides whether a
    user-specified output file may be replaced.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    target_path = path.resolve() if path.is_symlink() else path
    temporary_path = target_path.with_name(
        f".part-{uuid.uuid4().hex[:8]}-{path.name.lower()[-_TEMPORARY_NAME_LENGTH:]}"
    )
    try:
        with attach_path(path):
            if file_status := _get_replaced_status(path):
                temporary_path.touch(0o600)
            yield temporary_path
            with temporary_path.open("rb+") as file:
                if file_status:
                    _copy_permissions(file_status, file.fileno())
                os.fsync(file.fileno())
        temporary_path.replace(target_path)
    except OSError as error:
        if str(error.filename) == str(temporary_path):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):  # it has been renamed, or could not be created
            temporary_path.unlink()


def _get_replaced_status(path: Path) -> os.stat_result | None:
    try:
        file_status = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(file_status.st_mode):
        raise StorageError(str(path), "is a directory or a special file", "Move it, or choose another output.")
    return file_status


def _copy_permissions(status: os.stat_result, descriptor: int) -> None:
    """Apply the owner, group and mode in `status` to the open file `descriptor`, where the system permits.

    Only root can change the owner, and some file systems have no modes. If the group cannot be set, the group
    permissions are cleared.
    """
    for user_id, group_id in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, user_id, group_id)
    has_same_group = os.fstat(descriptor).st_gid == status.st_gid
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode) & ~(0 if has_same_group else stat.S_IRWXG))


def require_file(path: Path) -> None:
    """Raise InputError unless `path` is a regular file. Unlike `Path.is_file`, this propagates I/O errors."""
    missing_file_error = InputError(
        str(path), "no such file", "Check the path; in a TOML file it is relative to that file's directory."
    )
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise missing_file_error from error
    if not stat.S_ISREG(mode):
        raise missing_file_error


@contextmanager
def translate_read_errors(path: Path, format_name: str) -> Iterator[None]:
    """Require that `path` exists, and convert a parser's exception into an InputError that names `format_name`."""
    require_file(path)
    _logger.debug("Reading %s as %s.", path.name, format_name)
    try:
        yield
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        # A transient I/O error stays an OSError, so that callers which skip invalid input do not skip this file.
        if (os_error := find_os_error(error)) and os_error.errno in TRANSIENT_ERRNOS:
            with attach_path(path):
                raise os_error from None
        if isinstance(error, EmsimError):
            raise
        detail = str(error).strip().rsplit("\n", 1)[-1].rstrip(".")
        remedy = "Check that it is complete, and of that format."
        raise InputError(str(path), f"cannot be read as {format_name} ({detail})", remedy) from error


def compute_content_hash(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal. The file is read again only if it may have changed."""
    require_file(path)
    file_status = path.stat()
    # Every write updates st_ctime, which no program can set, but two writes within one clock tick share a value.
    if time.time() - file_status.st_ctime < _TIMESTAMP_RESOLUTION_S:
        return _hash_file(path)
    return _hash_file_version(
        path, (file_status.st_dev, file_status.st_ino, file_status.st_size, file_status.st_ctime_ns)
    )


@lru_cache(maxsize=4096)
def _hash_file_version(path: Path, version: tuple[int, ...]) -> str:
    return _hash_file(path)


def _hash_file(path: Path) -> str:
    with attach_path(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
