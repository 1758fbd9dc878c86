"""Default output names under runs/, which two sources with the same stem do not share.

Empty files under runs/.sources/ record which source uses each name. The record is not in the output, because outputs
are passed on, and a hash of a path would confirm a guess at a patient's name.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from emsim.core.io_errors import list_directory, path_exists
from emsim.core.output_kinds import OutputKind
from emsim.core.outputs import Inputs, Output, get_file_format

_RUNS_DIRECTORY = Path("runs")
_PENDING_SUFFIX = ".pending"


def choose_default_file(sources: Sequence[str | Path], suffix: str, kind: OutputKind) -> Path:
    """runs/STEM`suffix`, unless that file belongs to other `sources`, or is not a replaceable output of `kind`."""
    path, source_id = _get_default_path(sources[0], suffix), _hash_paths(sources)
    alternative = path.with_stem(f"{path.stem}-{source_id}")
    output = Output(path, kind, Inputs([Path(source) for source in sources]), get_file_format(path))
    is_available = not path_exists(alternative) and not output.find_conflict() and _reserve_name(path, [source_id])
    return path if is_available else alternative


def choose_default_directory(source: str | Path, suffix: str = "") -> Path:
    """runs/STEM`suffix`, unless that directory belongs to another source.

    A copy of a recipe counts as the same source, so that it resumes the dataset. A dataset or model directory rejects
    anything that was made differently.
    """
    path, source_ids = _get_default_path(source, suffix), [_hash_paths([source])]
    if path.resolve() == Path(source).resolve():
        return path  # a dataset is extended in place
    if Path(source).is_file():
        with Path(source).open("rb") as file:
            source_ids.append(_hash_bytes(file.read(2**24)))
    alternative = path.with_name(f"{path.name}-{source_ids[0]}")
    return path if not path_exists(alternative) and _reserve_name(path, source_ids) else alternative


def _get_default_path(source: str | Path, suffix: str) -> Path:
    return _RUNS_DIRECTORY / (Path(source).resolve().stem + suffix)


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def _hash_paths(sources: Sequence[str | Path]) -> str:
    """The paths are relative, so that a project directory can be moved."""
    return _hash_bytes(b"\0".join(os.fsencode(os.path.relpath(Path(source).resolve())) for source in sources))


def _reserve_name(path: Path, source_ids: Sequence[str]) -> bool:
    """Whether `path` is free for this command: no other source's command has written it, or is running."""
    record = _RUNS_DIRECTORY / ".sources" / _hash_bytes(os.fsencode(path.name)) / "-".join(source_ids)
    pending_record = record.with_suffix(_PENDING_SUFFIX)
    new_directories = [directory for directory in record.parents if not path_exists(directory)]
    with suppress(OSError):  # writing the output reports an unwritable directory
        record.parent.mkdir(parents=True, exist_ok=True)
        pending_record.touch()
    is_free = True
    for other_record in list_directory(record.parent):
        if other_record.suffix != _PENDING_SUFFIX and not path_exists(path):
            other_record.unlink(missing_ok=True)  # its output has been moved or deleted
        elif set(other_record.stem.split("-")).isdisjoint(source_ids):
            is_free = False
    initial_time_ns = _get_modification_time_ns(path)

    def release_name() -> None:
        with suppress(OSError):
            if is_free and _get_modification_time_ns(path) != initial_time_ns:
                pending_record.replace(record)
                return
            pending_record.unlink()
            for directory in new_directories:
                directory.rmdir()

    click.get_current_context().call_on_close(release_name)
    return is_free


def _get_modification_time_ns(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path_exists(path) else None
