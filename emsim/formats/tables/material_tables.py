"""Readers of tables of measured tissue properties, and of tables that map labels to materials."""

import math
import re
from collections import Counter
from pathlib import Path

import numpy as np

from emsim.core.constants import EPSILON_0, GHZ, Floats
from emsim.core.errors import InputError, suggest_name
from emsim.formats.tables.cell_values import NUMBER_PATTERN, is_missing, normalise_name
from emsim.formats.tables.spreadsheets import Rows, read_cells

# Tried in this order, since "loss factor (imaginary permittivity)" is not a permittivity.
_HEADING_PATTERNS = {
    "tangent": r"(?<![a-z])tan|losstan",
    "imaginary": r"imag|loss factor|^(e|eps|epsilon|ε|permittivity)[ _]?r?[ _]?(''|\"|′′)",
    "conductivity": r"conduct|sigma|σ",
    "permittivity": r"permitt|dielectric const|^(e|eps|epsilon|ε)[ _]?r?[ _]?['′]?($| |_)|^real",
    "frequency": r"^f($|[ _(\[/])|freq",
    "tissue": r"tissue|material|^name",
}
_UNITS_HZ = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}
_NAMED_SCALES = {"%": 1e-2, "percent": 1e-2, "‰": 1e-3, "ppm": 1e-6}
_POWER_OF_TEN_PATTERN = re.compile(
    r"(?:10(?:\^|\*\*)[({]?([-+]?\d\d?)|(?:(?<!\d)10(?=-\d\b)|(?<![\d.])1e|\be(?=-\d))([-+]?\d\d?))"
)


def _classify_heading(heading: str) -> str | None:
    return next((role for role, pattern in _HEADING_PATTERNS.items() if re.search(pattern, heading.lower())), None)


def _find_header(rows: Rows) -> int | None:
    roles = ({_classify_heading(cell) for cell in row} for row in rows)
    return next(
        (row_index for row_index, row_roles in enumerate(roles) if {"frequency", "permittivity"} <= row_roles), None
    )


def read_tissue_table(path: Path, tissue: str, is_named: bool = False) -> dict[str, list[float]]:
    """Return the keys of a `Tabulated`. If the file has several tissues or `is_named` is set, select `tissue`'s rows.

    A loss column is converted by σ = 2π f ε0 ε'' (S/m), with f in Hz and ε'' = ε' tan δ.
    """
    rows = read_cells(path, lambda sheet: _find_header(sheet) is not None, tissue)
    if (header_index := _find_header(rows)) is None:
        remedy = "Start it with a row such as frequency_ghz,permittivity,conductivity_s_m."
        raise InputError(str(path), "has no header that names a frequency and a permittivity", remedy)
    header, data_rows = rows[header_index], [row for row in rows[header_index + 1 :] if row != rows[header_index]]
    column_indices: dict[str, int] = {}
    for column_index, heading in enumerate(header):
        if (role := _classify_heading(heading)) and column_indices.setdefault(role, column_index) != column_index:
            cause = f"has two columns of {role}: '{header[column_indices[role]]}' and '{heading}'"
            raise InputError(str(path), cause, "Keep one.")
    for row in data_rows:
        if any(row[len(header) :]) or len(row) <= max(column_indices.values()):
            cause = f"the row '{','.join(row):.60}' has {len(row)} cells, and the header has {len(header)}"
            raise InputError(str(path), cause, "Fill or remove it. Decimal commas need semicolons between cells.")
    data_rows = [row + [""] * (len(header) - len(row)) for row in data_rows]
    if data_rows and re.fullmatch(
        r"\W*[kmg]?hz\W*", data_rows[0][column_indices["frequency"]].lower()
    ):  # a row of units
        header = [
            f"{heading} {unit_text}".strip() for heading, unit_text in zip(header, data_rows.pop(0), strict=False)
        ]
    if not data_rows:
        raise InputError(str(path), "has no rows below its header", "Give a row for each frequency.")
    data_rows = _select_tissue(path, header, data_rows, column_indices.get("tissue"), tissue, is_named)

    def parse_values(role: str) -> Floats:
        heading, cells = header[column_indices[role]], [row[column_indices[role]] for row in data_rows]
        for cell in (cell for cell in cells if not (NUMBER_PATTERN.fullmatch(cell) and math.isfinite(float(cell)))):
            cause = f"the column '{heading}' contains '{cell:.40}', which is not a number"
            raise InputError(str(path), cause, "Write plain numbers, with the unit in the header, or remove the row.")
        return np.asarray(np.array(cells, float) * _parse_scale(path, heading, role))

    frequency_hz, permittivity = parse_values("frequency"), parse_values("permittivity")
    if unit_text := re.search(r"([kmg]?)hz", header[column_indices["frequency"]].lower()):
        frequency_hz *= _UNITS_HZ[unit_text[1]]
    elif np.any(frequency_hz < 1e7):  # anything larger can only be in Hz
        raise InputError(str(path), "gives no unit for its frequencies", "Put Hz, MHz or GHz in that heading.")
    if "conductivity" in column_indices:
        if re.search(r"(?<![a-z])[mμudk]s(?![a-z])|cm|mm", header[column_indices["conductivity"]].lower()):
            raise InputError(str(path), "gives the conductivity in another unit than S/m", "Convert it.")
        conductivity_s_m = parse_values("conductivity")
    elif column_indices.keys() & {"imaginary", "tangent"}:
        loss_factor = (
            parse_values("imaginary") if "imaginary" in column_indices else permittivity * parse_values("tangent")
        )
        conductivity_s_m = (
            2 * np.pi * frequency_hz * EPSILON_0 * (-loss_factor if np.all(loss_factor <= 0) else loss_factor)
        )  # in either sign convention
    else:
        raise InputError(str(path), "has no column of loss", "Add the conductivity, ε'' or the loss tangent.")
    row_order = slice(None, None, -1 if np.all(np.diff(frequency_hz) < 0) else 1)
    if np.any(np.diff(frequency_hz[row_order]) <= 0):
        remedy = "Sort the rows. If they are of several tissues, name each row's in a column 'tissue'."
        raise InputError(str(path), "has frequencies that repeat or are not sorted", remedy)
    columns = {
        "frequencies_ghz": frequency_hz / GHZ,
        "permittivity": permittivity,
        "conductivity_s_m": conductivity_s_m,
    }
    return {key: values[row_order].tolist() for key, values in columns.items()}


def _select_tissue(
    path: Path, header: list[str], rows: Rows, tissue_index: int | None, tissue: str, is_named: bool
) -> Rows:
    """Return the rows of `tissue`. A text column that divides the rows into series names tissues, under any heading."""
    for column_index in range(len(header)) if tissue_index is None else [tissue_index]:
        # A name may appear only on the first row of its series.
        name = ""
        names = [name := normalise_name(row[column_index]) or name for row in rows]
        name_counts = Counter(names)
        is_text = not any(is_missing(name) or NUMBER_PATTERN.fullmatch(name) for name in name_counts)
        if normalise_name(tissue) in name_counts and (is_text or column_index == tissue_index):
            return [row for row, name in zip(rows, names, strict=True) if name == normalise_name(tissue)]
        has_series = is_text and len(name_counts) > 1 and min(name_counts.values()) > 1
        if has_series or (column_index == tissue_index and (is_named or len(name_counts) > 1)):
            cause = f"has no rows for '{tissue}' in the column '{header[column_index]}'"
            raise InputError(
                str(path), cause, f"Set table.tissue, or remove the column. {suggest_name(tissue, name_counts)}"
            )
    return rows


def _parse_scale(path: Path, heading: str, role: str) -> float:
    """Return the factor that a heading such as `tan δ (%)` or `f (10⁹ Hz)` applies to its column.

    `tan δ ×10³` is ambiguous, as tables use it both for a multiplier and for a product. So is `f ×10⁻⁹`.
    """
    factors = [_NAMED_SCALES[name] for name in re.findall("|".join(_NAMED_SCALES), heading.lower())]
    text = heading.lower().replace("−", "-").replace("–", "-")
    if power_match := _POWER_OF_TEN_PATTERN.search(text):
        factors.append(10.0 ** int(power_match[1] or power_match[2]))
    has_other_factor = re.search(r"(?:[×*·/]|(?<![a-z])x) ?[01]\.?0|\b1000", _POWER_OF_TEN_PATTERN.sub("", text))
    if has_other_factor or len(factors) > 1 or any((factor > 1) != (role == "frequency") for factor in factors):
        raise InputError(str(path), f"the heading '{heading}' has an ambiguous scale factor", "Give unscaled values.")
    return factors[0] if factors else 1.0


def _is_integer(cell: str) -> bool:
    try:
        return float(cell).is_integer()
    except ValueError:
        return False


def read_label_table(path: Path) -> dict[str, str]:
    """Return the material name for each label. A table of two columns needs no header."""
    rows, label_column, material_column = read_cells(path, lambda sheet: any(map(_is_integer, sheet[-1]))), 0, 1
    header_index = -1
    for row_index, row in enumerate(rows):
        label_columns, material_columns = (
            [column_index for column_index, cell in enumerate(row) if re.fullmatch(pattern, cell.lower())]
            for pattern in (r"(label|id|index|value|number)s?([ _]\w+)?", r"(material|tissue|name)s?([ _]name)?")
        )
        if label_columns and material_columns:
            if (
                len(
                    label_columns := [
                        column_index for column_index in label_columns if row[column_index].lower().startswith("label")
                    ]
                    or label_columns
                )
                > 1
            ):
                cause = f"could have its labels under '{row[label_columns[0]]}' or '{row[label_columns[1]]}'"
                raise InputError(str(path), cause, "Name one column 'label'.")
            header_index, label_column = row_index, label_columns[0]
            material_column = next(
                (column_index for column_index in material_columns if row[column_index].lower().startswith("material")),
                material_columns[0],
            )
            break
    materials_by_label: dict[str, str] = {}
    for row in rows[header_index + 1 :]:
        label, material_name = (
            row[column_index] if column_index < len(row) else "" for column_index in (label_column, material_column)
        )
        if not _is_integer(label) or not material_name or (header_index < 0 and any(row[2:])):
            cause = f"the row '{','.join(row):.60}' is not an integer and a material"
            raise InputError(str(path), cause, "Give it the header label,material and such rows as 1,skin.")
        if materials_by_label.setdefault(str(int(float(label))), material_name.lower()) != material_name.lower():
            raise InputError(str(path), f"gives label {label} two materials", "Keep one.")
    if not materials_by_label:
        raise InputError(str(path), "has no rows", "Give it such rows as 1,skin.")
    return materials_by_label
