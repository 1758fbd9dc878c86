"""The CSV files of the MERIT imaging toolbox: scans as (frequency, channel) tables, and three metadata files."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from emsim.core.constants import Array, Floats
from emsim.core.errors import InputError
from emsim.formats.tables.spreadsheets import MAX_TABLE_BYTES, read_cells
from emsim.formats.text_files import read_text

FREQUENCIES_FILE_NAME, ANTENNAS_FILE_NAME, CHANNELS_FILE_NAME = METADATA_FILE_NAMES = (
    "frequencies.csv",
    "antenna_locations.csv",
    "channel_names.csv",
)
_MAX_ANTENNA_COUNT = 1024
_MAX_SCAN_BYTES = 2**31
_COMPLEX_TRANSLATION = str.maketrans("iI,−", "jj.-", " ")


def _parse_complex(cell: str) -> complex | None:
    """Parse a cell, or return None. NumPy parenthesises complex numbers; a real one may be an accounting negative."""
    text = cell.translate(_COMPLEX_TRANSLATION).replace("+-", "-")
    try:
        return None if text[:1] == "(" and "j" not in text else complex(text)
    except ValueError:
        return None


def _read_complex_table(path: Path, column_count: int) -> Array:
    """Read a complex array of `column_count` columns, skipping any title or header rows."""
    rows: list[list[complex]] = []
    for cells in read_cells(path):
        while not cells[-1]:
            cells.pop()
        if column_count == 1 and len(cells) == 2 and re.fullmatch(r"\d,\d+e\+?\d+", ",".join(cells), re.IGNORECASE):
            cells = [".".join(cells)]  # a single column has no delimiter, so this comma is a decimal mark
        values = [value for cell in cells if (value := _parse_complex(cell)) is not None]
        if len(values) == len(cells):
            rows.append(values)
        elif rows or (
            values and len(cells) == column_count and 2 * len(values) > column_count
        ):  # not a title or a header
            invalid_cell = next(cell for cell in cells if _parse_complex(cell) is None)
            cause = f"contains '{invalid_cell:.40}', which is not a number, in row {len(rows) + 1} of its data"
            raise InputError(str(path), cause, "Write numbers as -1.5 or 1.5-0.2i.")
    if column_count == 1 and len(rows) == 1:
        rows = [[value] for value in rows[0]]
    if not rows:
        raise InputError(str(path), "contains no row that is entirely numeric", "Remove any column of text.")
    for row_index, row in enumerate(rows):
        if len(row) != column_count or not np.isfinite(row).all():
            cause = (
                f"does not have {column_count} finite number{'s' * (column_count > 1)} "
                f"in row {row_index + 1} of its data"
            )
            raise InputError(str(path), cause, "Check that row.")
    return np.array(rows)


def list_other_tables(metadata_paths: dict[str, Path], paths: Sequence[Path]) -> list[Path]:
    """Return those of `paths` that are not scans: tables of another width that hold no complex number."""
    paths = [path for path in paths if not re.search(r"_p\d+$", path.stem.lower())]
    channel_count = len(_read_complex_table(metadata_paths[CHANNELS_FILE_NAME], 2)) if paths else 0

    def is_other_table(path: Path) -> bool:
        if re.search(r"\d[ij]\b", read_text(path, "replace"), re.IGNORECASE):
            return False
        rows = read_cells(path)
        has_header = len(rows) > 1 and all(_parse_complex(cell) is None for cell in rows[0])
        return has_header and len(rows[0]) > 1 and all(len(row) != channel_count for row in rows)

    return [path for path in paths if path.stat().st_size <= MAX_TABLE_BYTES and is_other_table(path)]


def read_scans(
    metadata_paths: dict[str, Path], scan_paths: Sequence[Path]
) -> tuple[Floats, Iterator[dict[str, Array]]]:
    """Return the frequencies in Hz, and a dataset row for each scan. Antenna pairs that were not measured are NaN."""
    frequency_hz = _read_complex_table(metadata_paths[FREQUENCIES_FILE_NAME], 1)[:, 0].real
    positions_m = _read_complex_table(metadata_paths[ANTENNAS_FILE_NAME], 3).real
    antenna_pairs = _read_complex_table(metadata_paths[CHANNELS_FILE_NAME], 2).real
    if frequency_hz[0] < 1e6 or np.any(np.diff(frequency_hz) <= 0):
        raise InputError(
            str(metadata_paths[FREQUENCIES_FILE_NAME]),
            "is not strictly increasing from at least 1 MHz",
            "Give them in order, in Hz.",
        )
    if len(positions_m) > _MAX_ANTENNA_COUNT or 8 * len(frequency_hz) * len(positions_m) ** 2 > _MAX_SCAN_BYTES:
        cause = f"lists more than {_MAX_ANTENNA_COUNT:,} antennas, or gives scans of over 2 GiB"
        raise InputError(str(metadata_paths[ANTENNAS_FILE_NAME]), cause, "Import fewer antennas or frequencies.")
    if not np.isin(antenna_pairs, np.arange(len(positions_m)) + 1).all() or len(np.unique(antenna_pairs, axis=0)) < len(
        antenna_pairs
    ):
        remedy = f"List each pair once, with antennas numbered from 1 to {len(positions_m)}."
        raise InputError(
            str(metadata_paths[CHANNELS_FILE_NAME]), "repeats a channel or names an unknown antenna", remedy
        )
    channels = antenna_pairs.astype(np.int64) - 1

    def read_scan(path: Path) -> dict[str, Array]:
        if len(signals := _read_complex_table(path, len(channels))) != len(frequency_hz):
            cause = f"has {len(signals)} rows, for {len(frequency_hz)} frequencies"
            raise InputError(str(path), cause, "Give one row for each frequency.")
        s = np.full((1, len(frequency_hz), len(positions_m), len(positions_m)), complex(np.nan, np.nan), np.complex64)
        s[0][:, channels[:, 1], channels[:, 0]] = signals
        return {"s": s, "geometry/port_position_m": positions_m[None], "geometry/channels": channels}

    return frequency_hz, map(read_scan, scan_paths)
