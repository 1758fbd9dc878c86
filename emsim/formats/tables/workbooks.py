"""The cells of Excel workbooks."""

import re
import zipfile
from functools import reduce
from pathlib import Path
from typing import Any

from emsim.core.errors import InputError
from emsim.core.machine import require_memory

MAX_XML_BYTES = 2**27
MAX_CELL_COUNT = 2**24
_BYTES_PER_CELL = 64
_VALUE_CELL_PATTERN = re.compile(rb"""<(?:\w+:)?c\s[^<>]*?\br=["']([A-Z]{1,7})(\d{1,10})["'][^<>]*(?<!/)>""")
_SIZE_REMEDY = "Copy the table alone into a new workbook."

Cell = str | float
"""Text as it was typed, or a number that the workbook stores as one."""


def read_workbook(path: Path) -> dict[str, list[list[Cell]]]:
    """Return the rows of each visible worksheet, by name. A cell merged over several rows fills each of them."""
    import python_calamine as calamine

    _require_workbook_size(path)
    sheets = {}
    try:
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as workbook:
            for metadata in workbook.sheets_metadata:
                is_visible = metadata.visible == calamine.SheetVisibleEnum.Visible
                if is_visible and metadata.typ == calamine.SheetTypeEnum.WorkSheet:
                    sheets[metadata.name] = _read_rows(
                        workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
                    )
    except calamine.CalamineError as error:
        raise ValueError(str(error)) from error
    return sheets


def _require_workbook_size(path: Path) -> None:
    """Check the size first: calamine allocates a sheet's bounding rectangle, and aborts the process if that fails."""
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.lower().endswith((".xml", ".rels"))]
        if (xml_bytes := sum(member.file_size for member in members)) > MAX_XML_BYTES:
            raise InputError(str(path), f"decompresses to more than {MAX_XML_BYTES >> 20} MiB", _SIZE_REMEDY)
        require_memory(8 * xml_bytes, str(path), "reading it", _SIZE_REMEDY)
        cell_count = 0
        for member in members:
            if references := _VALUE_CELL_PATTERN.findall(archive.read(member)):
                last_column = max({letters for letters, _ in references}, key=lambda letters: (len(letters), letters))
                column_count = reduce(lambda total, letter: 26 * total + letter - ord("A") + 1, last_column, 0)
                cell_count += column_count * max(int(digits) for _, digits in references)
    if cell_count > MAX_CELL_COUNT:
        cause = f"has values that span {cell_count:,} cells, and the limit is {MAX_CELL_COUNT:,}"
        raise InputError(str(path), cause, _SIZE_REMEDY)
    require_memory(_BYTES_PER_CELL * cell_count, str(path), "reading it", _SIZE_REMEDY)


def _read_rows(sheet: Any) -> list[list[Cell]]:
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (first_row, column_index), (last_row, _) in sheet.merged_cell_ranges:
        for row in rows[first_row + 1 : last_row + 1]:
            row[column_index : column_index + 1] = rows[first_row][column_index : column_index + 1]
    # An error cell has its text, such as #N/A, in `value`.
    return [[cell if type(cell) is float else str(getattr(cell, "value", cell)) for cell in row] for row in rows]
