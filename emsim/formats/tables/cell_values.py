"""Type inference and missing values for a table's columns."""

import re

import numpy as np

from emsim.core.constants import Array
from emsim.core.errors import InputError
from emsim.formats.tables.spreadsheets import FORMULA_PREFIXES

BOOLEAN_VALUES = {"true": True, "yes": True, "false": False, "no": False}
UNITS = frozenset({"mm", "cm", "m", "um", "μm", "mm2", "cm2", "mm3", "cm3", "ml", "g", "kg", "deg", "°", "%", "years"})
NUMBER_PATTERN = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)", re.IGNORECASE | re.ASCII)
_INTEGER_PATTERN = re.compile(r"[-+]?\d+", re.ASCII)
_QUANTITY_PATTERN = re.compile(r"([-+]?\d+(?:\.\d+)?) ?(\D\S*)", re.ASCII)
_MISSING_MARKERS = frozenset({"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null"})
_MISSING_NUMBER_MARKERS = _MISSING_MARKERS | {
    "none",
    "-",
    "–",
    "—",
    "?",
    ".",
}  # in a column of text, these may be classes
_MAX_CODE_COUNT = 10


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING_MARKERS


def normalise_name(cell: str) -> str:
    """Return the comparison key of a name, which is equal for "Benign", "benign" and "benign."."""
    return " ".join(cell.casefold().split()).rstrip(".")


def parse_column(heading: str, cells: list[str]) -> Array:
    """Parse a column as booleans, integers, floats or text.

    A missing value is NaN among booleans or numbers, and "" among text.
    """
    lowercase_cells = [cell.lower() for cell in cells]
    if all(lowercase_cell in BOOLEAN_VALUES for lowercase_cell in lowercase_cells):
        return np.array([BOOLEAN_VALUES[lowercase_cell] for lowercase_cell in lowercase_cells])
    present_cells = [
        lowercase_cell for lowercase_cell in lowercase_cells if lowercase_cell not in _MISSING_NUMBER_MARKERS
    ]
    if present_cells and all(lowercase_cell in BOOLEAN_VALUES for lowercase_cell in present_cells):
        return np.array([BOOLEAN_VALUES.get(lowercase_cell, np.nan) for lowercase_cell in lowercase_cells], float)
    number_texts = _strip_unit(heading, present_cells)
    if (present_cells or "nan" in lowercase_cells) and all(map(NUMBER_PATTERN.fullmatch, number_texts.values())):
        if all(map(_INTEGER_PATTERN.fullmatch, number_texts.values())):
            integer_texts = {number_text.lstrip("+") for number_text in number_texts.values()}
            # Identifiers that conversion would merge or round, such as 01 and 1, stay text.
            if max(map(len, integer_texts), default=0) > 18 or len(set(map(int, integer_texts))) < len(integer_texts):
                return _parse_text(cells)
            if len(present_cells) == len(lowercase_cells):
                return np.array([number_texts[lowercase_cell] for lowercase_cell in lowercase_cells], np.int64)
        return np.array([number_texts.get(lowercase_cell, "nan") for lowercase_cell in lowercase_cells], float)
    _reject_non_numeric_cells(heading, present_cells)
    return _parse_text(cells)


def parse_identifiers(cells: list[str]) -> Array:
    """Return integers if every cell is one in canonical form, and otherwise text, so 01, 1 and 1.10 stay distinct."""
    if all(re.fullmatch(r"0|[1-9][0-9]{0,17}", cell) for cell in cells):
        return np.array(cells, np.int64)
    return _parse_text(cells)


def _parse_text(cells: list[str]) -> Array:
    texts = [cell[1:] if cell[:1] == "'" and cell[1:].startswith(FORMULA_PREFIXES) else cell for cell in cells]
    # A class is spelt as it first appears, and without a full stop if it ever appears so.
    spellings: dict[str, str] = {}
    for text in sorted(texts, key=lambda text: text.endswith(".")):
        spellings.setdefault(normalise_name(text), "" if is_missing(text) else text)
    return np.array([spellings[normalise_name(text)] for text in texts], object)


def _strip_unit(heading: str, cells: list[str]) -> dict[str, str]:
    """Map each cell to its number, if the column contains only numbers and one unit; and otherwise to itself."""
    quantities = {cell: match for cell in cells if (match := _QUANTITY_PATTERN.fullmatch(cell)) and match[2] in UNITS}
    if not quantities or not all(cell in quantities or NUMBER_PATTERN.fullmatch(cell) for cell in cells):
        return {cell: cell for cell in cells}
    if len(units := {match[2] for match in quantities.values()} | (UNITS & set(heading.split("_")))) > 1:
        cause = f"mixes the units {' and '.join(sorted(units))}"
        raise InputError(f"column '{heading}'", cause, "Write plain numbers in one unit.")
    return {cell: quantities[cell][1] if cell in quantities else cell for cell in cells}


def _reject_non_numeric_cells(heading: str, cells: list[str]) -> None:
    """Reject text in a column of measurements, which would make it categorical. Codes such as 3, 4 and 4a are valid."""
    numeric_cells = [cell for cell in cells if NUMBER_PATTERN.fullmatch(cell)]
    has_unit = not UNITS.isdisjoint(heading.split("_"))
    is_measurement = (
        has_unit or len(set(numeric_cells)) > _MAX_CODE_COUNT or not all(map(_INTEGER_PATTERN.fullmatch, numeric_cells))
    )
    if is_measurement and numeric_cells and 2 * len(numeric_cells) >= len(cells):
        invalid_cell = next(cell for cell in cells if not NUMBER_PATTERN.fullmatch(cell))
        cause = f"contains '{invalid_cell:.40}' among numbers"
        raise InputError(f"column '{heading}'", cause, "Write a plain number, or leave the cell empty.")
