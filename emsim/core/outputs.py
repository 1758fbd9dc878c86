"""Writing of user-specified output files, for all commands. docs/outputs.md states the rules.

`prepare_output` rejects a path before any work is done, and `write_outputs` then writes all files or none.
"""

import errno
import logging
import os
import re
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from emsim.core.errors import StorageError
from emsim.core.files import compute_content_hash, write_atomically
from emsim.core.io_errors import attach_path, find_os_error, path_exists, retry_transient_errors
from emsim.core.output_kinds import OutputKind
from emsim.core.output_marks import IncompleteWriteError, add_mark, read_mark

Writer = Callable[[Path], object]
"""A function that writes a file's contents to a temporary path with the same suffix."""

_PARSER_ERRORS = (OSError, ValueError, TypeError, LookupError, RuntimeError, zipfile.BadZipFile, zlib.error)

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """The files that a command reads."""

    paths: Collection[Path] = ()
    named_hashes: Collection[tuple[str, str]] = ()
    """The name and SHA-256 of each file that a dataset was made from. A dataset does not store their paths."""

    def includes_file(self, path: Path) -> bool:
        if any(path_exists(input_path) and path.samefile(input_path) for input_path in self.paths):
            return True
        input_hashes = {digest for name, digest in self.named_hashes if name in (path.name, path.resolve().name)}
        return bool(input_hashes) and compute_content_hash(path) in input_hashes


NO_INPUTS = Inputs()


@dataclass(frozen=True, eq=False)
class Output:
    path: Path
    kind: OutputKind
    inputs: Inputs
    file_format: str

    @retry_transient_errors
    def find_conflict(self) -> str | None:
        """Return the reason why the file at `path` must not be replaced, or None if it is replaceable or absent."""
        if not path_exists(self.path):
            return None
        if not stat.S_ISREG((file_status := self.path.stat()).st_mode):
            return "is a directory or a special file"
        if self.inputs.includes_file(self.path):
            return "is an input of this command"
        with attach_path(self.path):
            mark = read_mark(self.path, self.file_format)
            if mark and not mark.is_unchanged:
                return "has been modified since emsim wrote it"
            if mark.kind_name == self.kind.name if mark else not file_status.st_size or self._has_expected_structure():
                return None
        return f"exists, and is not {self.kind.description} that emsim wrote"

    def _has_expected_structure(self) -> bool:
        recogniser = self.kind.recognisers.get(self.file_format)
        try:
            return bool(recogniser and recogniser(self.path))
        except _PARSER_ERRORS as error:
            if find_os_error(error):
                raise
            return False

    def require_replaceable(self) -> None:
        if conflict := self.find_conflict():
            raise StorageError(str(self.path), conflict, "It was left unchanged. Choose another output, or move it.")

    def write(self, writer: Writer) -> None:
        write_outputs({self: writer})


def get_file_format(path: Path) -> str:
    file_name = re.sub(r"\.(ts|s\d+p)$", ".touchstone", re.sub(r"\.htm$", ".html", path.name.lower()))
    return "nii.gz" if file_name.endswith(".nii.gz") else file_name.rpartition(".")[2]


def prepare_output(
    path: str | Path, kind: OutputKind, inputs: Inputs = NO_INPUTS, file_format: str | None = None
) -> Output:
    """Check that `path` is writable, and that any existing file there is an earlier output of `kind`."""
    output = Output(Path(path), kind, inputs, file_format or get_file_format(Path(path)))
    output.require_replaceable()
    require_writable_path(output.path)
    return output


def require_writable_path(path: Path) -> None:
    """Test write access with a one-byte temporary file in the nearest existing ancestor directory of `path`."""
    directory = next(filter(path_exists, path.resolve().parents))
    try:
        with tempfile.TemporaryFile(buffering=0, dir=directory) as file:
            file.write(b"\0")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_outputs(writers: Mapping[Output, Writer]) -> None:
    """Replace the files only after every one has been written, verified and marked."""
    with ExitStack() as stack:
        for output, writer in writers.items():
            _logger.debug("Writing %s as %s.", output.path, output.file_format)
            temporary_path = stack.enter_context(write_atomically(output.path))
            _write_marked_file(output, writer, temporary_path)
        for output in writers:
            output.require_replaceable()  # a file may have appeared during a long run


def _write_marked_file(output: Output, writer: Writer, temporary_path: Path) -> None:
    """Write, mark and flush one file.

    VTK's XML writers and Pillow's JPEG writer can fail silently, so `add_mark` checks for the end marker.
    """
    temporary_path.touch()
    try:
        writer(temporary_path)
        add_mark(temporary_path, output.file_format, output.kind.name)
    except (IncompleteWriteError, OSError) as error:
        # VTK's other writers delete an incomplete file, and give no errno.
        if isinstance(error, OSError) and (error.errno or path_exists(temporary_path)):
            raise
        raise OSError(errno.ENOSPC, "Incomplete write, as on a full disk", str(output.path)) from error
    with temporary_path.open("rb+") as file:
        os.fsync(file.fileno())
