"""The table that assigns labels to measurement files."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from emsim.core.errors import InputError
from emsim.formats.tables.spreadsheets import read_cells

_FILE_HEADINGS = ("file", "filename", "file_name", "path", "scan", "name")


def normalise_heading(heading: str) -> str:
    return re.sub(r"\W+", "_", heading.lower()).strip("_")


def read_file_labels(
    path: Path, directory: Path, measurement_paths: Sequence[Path]
) -> tuple[list[Path], dict[str, list[str]]]:
    """Return `measurement_paths` in the table's order, and its other columns. Each file must have exactly one row."""
    paths_by_name: dict[str, set[Path]] = {}
    for file_path in measurement_paths:
        relative_path = file_path.relative_to(directory)
        for path_variant in (relative_path, relative_path.with_suffix("")):
            for alias in (path_variant.as_posix(), path_variant.name):
                paths_by_name.setdefault(unicodedata.normalize("NFKC", alias).lower(), set()).add(file_path)

    def find_matching_files(cell: str) -> set[Path]:
        cell_path = PureWindowsPath(cell.lower())  # it accepts both path separators
        return paths_by_name.get(cell_path.as_posix()) or paths_by_name.get(cell_path.name, set())

    rows = read_cells(path, lambda sheet: any(find_matching_files(cell) for row in sheet for cell in row))
    match_counts = Counter(
        column_index for row in rows for column_index, cell in enumerate(row) if find_matching_files(cell)
    )
    if not match_counts:
        raise InputError(str(path), f"names none of the files in {directory}", "Give it a column of their names.")
    # Files named 1, 2 and 3 may also match a numeric column, so a column with a file heading takes precedence.
    file_heading_columns = [
        column_index
        for row in rows[:10]
        for column_index, cell in enumerate(row)
        if normalise_heading(cell) in _FILE_HEADINGS and match_counts[column_index]
    ]
    file_column = max(file_heading_columns or match_counts, key=match_counts.__getitem__)
    rows = [row + [""] * (file_column + 1 - len(row)) for row in rows]
    first_data_index = next(row_index for row_index, row in enumerate(rows) if find_matching_files(row[file_column]))
    header_candidates = [
        row_index
        for row_index in range(first_data_index)
        if normalise_heading(rows[row_index][file_column]) in _FILE_HEADINGS
    ]
    # Without a known heading, the header is the first row above the data with the most non-empty cells.
    header_index = (
        header_candidates[-1]
        if header_candidates
        else max(range(first_data_index), key=lambda row_index: sum(map(bool, rows[row_index])), default=None)
    )
    if header_index is None:
        raise InputError(str(path), "has no header", "Add a first row that names the columns, such as file,class.")
    header, data_rows = [normalise_heading(cell) for cell in rows[header_index]], rows[header_index + 1 :]
    for name in (name for name, count in Counter(header).items() if name and count > 1):
        raise InputError(str(path), f"has two columns called '{name}'", "Rename one.")

    ordered_paths: list[Path] = []
    for row in data_rows:
        if not row[file_column]:
            cause = f"the row '{','.join(row):.60}' names no file"
            raise InputError(str(path), cause, "Remove it. A unit belongs in the heading.")
        if len(matches := find_matching_files(row[file_column])) != 1:
            cause = f"'{row[file_column]}' is the name of {len(matches)} files in {directory}"
            raise InputError(str(path), cause, "Give the file's path relative to that directory, or remove the row.")
        if any(
            cell
            for column_index, cell in enumerate(row)
            if column_index >= len(header) or not (header[column_index] or column_index == 0)
        ):
            cause = f"the row of '{row[file_column]}' has a value under no heading"
            raise InputError(str(path), cause, "Name the column, or quote values that contain a comma.")
        ordered_paths += matches
    row_counts = Counter(ordered_paths)
    for file_path in (file_path for file_path in measurement_paths if row_counts[file_path] != 1):
        cause = f"has {row_counts[file_path]} rows for {file_path.relative_to(directory)}"
        raise InputError(str(path), cause, "Give each file one row, or move it out of the directory.")
    column_indices = {
        name: column_index for column_index, name in enumerate(header) if name and column_index != file_column
    }
    return ordered_paths, {
        name: [row[column_index] if column_index < len(row) else "" for row in data_rows]
        for name, column_index in column_indices.items()
    }
