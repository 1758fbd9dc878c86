"""Measured scans between reading and storing, and the search for their files."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from emsim.core.constants import Floats
from emsim.core.errors import InputError
from emsim.datasets.storage.rows import Row
from emsim.formats.tables.spreadsheets import WORKBOOK_SUFFIXES

_TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScanSet:
    """The scans of one import. `rows` reads them one at a time."""

    input_paths: list[Path]
    names: list[str]
    frequency_hz: Floats
    rows: Iterator[Row]
    columns: dict[str, list[str]]
    """The cells of the labels, by heading."""
    table_path: Path | None
    """The user's label table."""
    person_ids: list[str]
    """They define the groups if the user's table does not."""
    attributes: Mapping[str, str] = field(default_factory=dict)


def list_visible_files(directory: Path, paths: Iterable[Path]) -> list[Path]:
    """Return the files among `paths` in natural order, without hidden files and Excel's lock files."""
    files = [
        path
        for path in paths
        if path.is_file() and not any(part.startswith((".", "~$")) for part in path.relative_to(directory).parts)
    ]
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(path).lower()))


def is_touchstone_file(path: Path) -> bool:
    return bool(re.fullmatch(r"\.(ts|s\d+p)", path.suffix.lower()))


def find_label_table(directory: Path, files: Iterable[Path], can_hold_other_csv: bool) -> Path | None:
    """Return the one table named `labels` among `files`, if any. Another table that may hold the labels is an error."""
    tables = [
        file
        for file in files
        if file.suffix.lower() in _TABLE_SUFFIXES or (file.suffix.lower() == ".txt" and "label" in file.name.lower())
    ]
    if len(defaults := [file for file in tables if file.stem.lower() == "labels"]) == 1:
        return defaults[0]
    if candidates := defaults or [
        file for file in tables if not (can_hold_other_csv and file.suffix.lower() == ".csv")
    ]:
        cause = f"holds {' and '.join(file.name for file in candidates[:2])}, which may be the labels"
        raise InputError(str(directory), cause, "Name the label table with --labels, or move the file.")
    return None


def warn_of_ignored_tables(tables: list[Path]) -> None:
    if tables:
        _logger.warning(
            "Not imported, as they are not scans: %s. --labels names a label table.",
            ", ".join(table.name for table in tables),
        )
