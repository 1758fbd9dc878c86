"""Reading tables from delimited text files and workbooks, and writing CSV files with formulas escaped."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path

from emsim.core.errors import InputError
from emsim.core.files import translate_read_errors
from emsim.formats.tables.number_formats import normalise_numbers
from emsim.formats.tables.workbooks import Cell, read_workbook
from emsim.formats.text_files import read_text, require_file_size

Rows = list[list[str]]

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_XLSX_SUFFIXES = (".xlsx", ".xlsm")
WORKBOOK_SUFFIXES = (*_XLSX_SUFFIXES, ".xls", ".xlsb", ".ods", ".numbers")
MAX_TABLE_BYTES = 2**28
_MEMORY_FACTOR = 48  # Python strings and lists, per byte of a file of short cells
_SENTINEL = "\0"


def read_cells(path: Path, is_expected_sheet: Callable[[Rows], bool] = bool, sheet_name: str = "") -> Rows:
    """Read the non-empty rows of a delimited text file or a workbook. Numbers get a decimal point and no grouping.

    Of several worksheets, the one called `sheet_name` is read, or else the only one that `is_expected_sheet`.
    """
    suffix = path.suffix.lower()
    with translate_read_errors(path, "an Excel workbook" if suffix in _XLSX_SUFFIXES else "a table"):
        require_file_size(path, MAX_TABLE_BYTES, 1 if suffix in WORKBOOK_SUFFIXES else _MEMORY_FACTOR, "Split it.")
        if suffix not in WORKBOOK_SUFFIXES:
            return _read_delimited(path)
        if suffix not in _XLSX_SUFFIXES:
            raise InputError(str(path), f"is a {suffix} workbook, which is not supported", "Save it as .xlsx.")
        sheets = {name: _format_sheet(cells, path) for name, cells in read_workbook(path).items()}
    sheet_names = [name for name, rows in sheets.items() if rows]
    sheet_names = [name for name in sheet_names if name.casefold() == sheet_name.casefold()] or sheet_names
    sheet_names = [name for name in sheet_names if is_expected_sheet(sheets[name])] or sheet_names
    if len(sheet_names) > 1:
        cause = f"has several worksheets that could be the table: {', '.join(sheet_names):.200}"
        raise InputError(str(path), cause, "Hide the others, or save that worksheet as a separate file.")
    return sheets[sheet_names[0]] if sheet_names else []


def _normalise_text(text: str) -> str:
    """Apply NFKC normalisation. It flattens superscripts, so a caret is first inserted into each power of ten."""
    return unicodedata.normalize("NFKC", re.sub("10(?=[⁻⁺⁰¹²³⁴-⁹])", "10^", text)).replace("\0", "")


def _format_sheet(cells: list[list[Cell]], path: Path) -> Rows:
    rows = [[_normalise_text(cell).strip() if isinstance(cell, str) and cell else "" for cell in row] for row in cells]
    normalise_numbers(rows, "\t", str(path))
    for row, source_row in zip(rows, cells, strict=True):
        for column_index, cell in enumerate(source_row):
            if isinstance(cell, float):
                row[column_index] = repr(cell).removesuffix(".0")
    return [row for row in rows if any(row)]


def _read_delimited(path: Path) -> Rows:
    text = _normalise_text(read_text(path))
    try:
        # A title or a punctuation mark may split a few rows, but the actual delimiter splits the majority.
        rows_by_delimiter = {delimiter: _split_rows(text[:100_000], delimiter) for delimiter in "\t;"}
        delimiter = next(
            (
                candidate
                for candidate, rows in rows_by_delimiter.items()
                if 2 * sum(len(row) > 1 for row in rows) > len(rows)
            ),
            ",",
        )
        rows = _split_rows(f"{text}\n{_SENTINEL}", delimiter)
    except csv.Error as error:
        raise ValueError(str(error)) from error
    if (last_row := rows.pop()) != [_SENTINEL]:
        raise InputError(str(path), f"has an unclosed quotation mark before {last_row[-1][:30]!r}", "Close it.")
    normalise_numbers(rows, delimiter, str(path))
    return rows


def _split_rows(text: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return [row for row in ([cell.strip() for cell in row] for row in reader) if any(row)]


def write_cells(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Write a CSV file. Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe."""
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell for cell in row]
            for row in rows
        )
