"""Institut Fresnel's 2D scattering measurements of 2001 and 2005, calibrated to the fields of unit line sources.

A row holds the source index, the receiver index, the frequency in GHz, and the real and imaginary parts of the total
and of the incident field, with time as exp(+jωt). The files do not state the antenna positions, so they are inferred
from the indices.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import hankel2

from emsim.core.constants import GHZ, LIGHT_SPEED, Array, Complexes, Floats, Integers
from emsim.core.errors import InputError
from emsim.core.files import translate_read_errors
from emsim.formats.text_files import read_text, require_file_size

QUANTITY = "scattered Ez"
_TEXT_SUFFIXES = (".txt", ".dat", ".csv", ".tsv")
_COLUMN_COUNT = 7
_MAX_FILE_BYTES = 2**25
_MEMORY_FACTOR = 24  # Python floats and lists, per byte of the file
_MAX_FREQUENCY_COUNT = 256
_BAND_GHZ = (0.1, 100)
_MIN_SEPARATION_DEG = 60
"""The smallest angle between a source and a receiver that the positioners reach."""
_CALIBRATION_HALF_ANGLE_DEG = 5
"""Within this angle of the direction opposite to the source, the horns' patterns are nearly flat."""


class _Rig(NamedTuple):
    """Two concentric rings of equally spaced positions. Index 1 is on +x, and indices increase anticlockwise."""

    source_count: int
    source_radius_m: float
    receiver_count: int
    receiver_radius_m: float

    def compute_separations_deg(self) -> Floats:
        """Return the angle from each source to each receiver, in [0, 360), as (receiver, source)."""
        receiver_angles_deg = np.arange(self.receiver_count) * 360 / self.receiver_count
        return (receiver_angles_deg[:, None] - np.arange(self.source_count) * 360 / self.source_count) % 360


# Belkebir and Saillard, Inverse Problems 17:1565 (2001); Geffrin, Sabouroux and Eyraud, ibid. 21:S117 (2005).
_RIGS = (_Rig(36, 0.72, 72, 0.76), _Rig(8, 1.67, 360, 1.67), _Rig(18, 1.67, 360, 1.67))


def is_fresnel_file(path: Path) -> bool:
    """Return whether `path` is an .exp file, or a text file whose first data rows have the same columns."""
    if not path.is_file() or path.suffix.lower() not in _TEXT_SUFFIXES:
        return path.is_file() and path.suffix.lower() == ".exp"
    if path.stat().st_size > _MAX_FILE_BYTES:
        return False
    rows = [row for line in read_text(path, "replace").split("\n", 64)[:64] if (row := _parse_row(line))]
    return 2 * sum(len(row) == _COLUMN_COUNT and row[0].is_integer() and row[1].is_integer() for row in rows) > len(
        rows
    )


def read_scans(paths: Sequence[Path]) -> tuple[Floats, Iterator[dict[str, Array]]]:
    """Return the frequencies in Hz, and a dataset row for each file. Pairs that were not measured are NaN."""
    frequencies_hz, first_row = _read_scan(paths[0])

    def generate_rows() -> Iterator[dict[str, Array]]:
        yield first_row
        for path in paths[1:]:
            other_frequencies_hz, row = _read_scan(path)
            if row["s"].shape != first_row["s"].shape or not np.array_equal(other_frequencies_hz, frequencies_hz):
                cause = f"has other antennas or frequencies than {paths[0].name}"
                raise InputError(str(path), cause, "Import it by itself.")
            yield row

    return frequencies_hz, generate_rows()


def _read_scan(path: Path) -> tuple[Floats, dict[str, Array]]:
    with translate_read_errors(path, "an Institut Fresnel file"):
        require_file_size(path, _MAX_FILE_BYTES, _MEMORY_FACTOR, "Import fewer frequencies.")
        header, table, line_numbers = _parse_table(read_text(path, "replace"), path)
    _require_tm_polarisation(header, path)
    sources, receivers = table[:, :2].T.astype(np.int64) - 1
    frequencies_ghz, frequency_indices = np.unique(table[:, 2], return_inverse=True)
    if len(frequencies_ghz) > _MAX_FREQUENCY_COUNT:
        raise InputError(str(path), f"has more than {_MAX_FREQUENCY_COUNT} frequencies", "Check its third column.")
    rig = _identify_rig(sources, receivers, path)
    shape = len(frequencies_ghz), rig.receiver_count, rig.source_count
    flat_indices = np.ravel_multi_index((frequency_indices, receivers, sources), shape)
    if len(first_rows := np.unique(flat_indices, return_index=True)[1]) < len(table):
        line_number = np.delete(line_numbers, first_rows)[0]
        cause = f"repeats a source, receiver and frequency in line {line_number}"
        raise InputError(str(path), cause, "Keep one measurement in each file.")
    row_counts = np.unique(sources, return_counts=True)[1]
    if len(row_counts) > 1 and row_counts[-1] < row_counts[:-1].min():
        cause = f"is incomplete: its last source has {row_counts[-1]:,} rows, and the first has {row_counts[0]:,}"
        raise InputError(str(path), cause, "Download it again.")
    total, incident = fields = np.full((2, *shape), complex(np.nan, np.nan))
    fields.reshape(2, -1)[:, flat_indices] = (table[:, 3::2] + 1j * table[:, 4::2]).T
    receivers_m = _compute_ring_positions_m(rig.receiver_count, rig.receiver_radius_m)
    sources_m = _compute_ring_positions_m(rig.source_count, rig.source_radius_m)
    distances_m = np.linalg.norm(receivers_m[:, None] - sources_m, axis=-1)
    s = _calibrate_fields(total, incident, frequencies_ghz, distances_m, rig.compute_separations_deg(), path)
    geometry = {"geometry/receiver_position_m": receivers_m[None], "geometry/transmitter_position_m": sources_m[None]}
    return frequencies_ghz * GHZ, {"s": s[None].astype(np.complex64), **geometry}


def _split_cells(line: str) -> list[str]:
    """Split at white space, semicolons or commas. A comma is a decimal mark if the others give all the columns."""
    text = line.partition("#")[0].replace('"', " ").replace("−", "-").strip(" \t,;")
    cells = text.replace(";", " ").split()
    if len(cells) == _COLUMN_COUNT:
        return [cell.strip(",").replace(",", ".") for cell in cells]
    return text.replace(";", " ").replace(",", " ").split()


def _parse_row(line: str) -> list[float] | None:
    """Return the numbers of a line, or None if it has other text."""
    try:
        return [float(cell) for cell in _split_cells(line)]
    except ValueError:
        return None


def _parse_table(text: str, path: Path) -> tuple[str, Floats, Integers]:
    """Return the text above the data, the rows, and the line number of each row."""
    lines = text.split("\n")
    rows_by_line: dict[int, list[float]] = {}
    for line_number, line in enumerate(lines, start=1):
        if (row := _parse_row(line)) and len(row) == _COLUMN_COUNT:
            rows_by_line[line_number] = row
        elif row != [] and (rows_by_line or re.match(r"[\s\"]*\d+[\s,;\"]+\d+[\s,;\"]+\d", line)):
            cause = f"does not have {_COLUMN_COUNT} numbers in line {line_number}: {line.strip()[:100]!r}"
            raise InputError(str(path), cause, "Correct that line, or download the file again.")
    if not rows_by_line:
        remedy = "Use a 2D file of 2001 or 2005. Those of the 3D database are not supported."
        raise InputError(str(path), f"has no row of {_COLUMN_COUNT} numbers", remedy)
    if _is_last_number_cut(lines[-1]):
        raise InputError(str(path), "is incomplete: it ends inside its last number", "Download it again.")
    table, line_numbers = np.array(list(rows_by_line.values())), np.array(list(rows_by_line))
    min_ghz, max_ghz = _BAND_GHZ
    for is_valid, fault in (
        (np.abs(table).max(axis=1) < 1e30, "a number that is not finite, or too large,"),
        (np.isin(table[:, :2], np.arange(1, 361)).all(axis=1), "an antenna index that is not a whole number in 1-360"),
        ((min_ghz <= table[:, 2]) & (table[:, 2] <= max_ghz), f"a frequency outside {min_ghz}-{max_ghz} GHz"),
    ):
        if not is_valid.all():
            raise InputError(str(path), f"has {fault} in line {line_numbers[~is_valid][0]}", "Correct that line.")
    return "\n".join(lines[: line_numbers[0] - 1]), table, line_numbers


def _is_last_number_cut(line: str) -> bool:
    """Return whether the last number lacks digits of the exponent that all other fields of `line` have."""
    lengths = [len(cell.lower().partition("e")[2]) for cell in _split_cells(line)[3:]]
    return len(lengths) > 1 and lengths[-1] < min(lengths[:-1])


def _require_tm_polarisation(header: str, path: Path) -> None:
    """The header states the polarisation. Without one, the file's name does, as in rectTE_8f."""
    if match := re.search(r"polari[sz]ation\W*(T[EM])\b", header, re.IGNORECASE):
        is_te = match[1].upper() == "TE"
    else:
        is_te = bool(re.search(r"(?<![A-Z])TE(?![A-Za-z])|(?i:(rect|ext|int|diel|^|[\W_])te([\W_]|$))", path.stem))
    if is_te:
        cause = "has TE polarisation, and the 2D solver models only TM, with E along the target's axis"
        raise InputError(str(path), cause, "Import the TM file of this target.")


def _identify_rig(sources: Integers, receivers: Integers, path: Path) -> _Rig:
    """Return the rig on which every pair of zero-based indices can be measured."""
    for rig in _RIGS:
        if sources.max() < rig.source_count and receivers.max() < rig.receiver_count:
            separations_deg = rig.compute_separations_deg()[receivers, sources]
            if np.abs(separations_deg - 180).max() <= 180 - _MIN_SEPARATION_DEG:
                return rig
    cause = "has antenna indices that fit neither the rig of 2001 (36 sources) nor that of 2005 (8 or 18 sources)"
    raise InputError(str(path), cause, "Keep the original indices of the sources and the receivers.")


def _compute_ring_positions_m(count: int, radius_m: float) -> Floats:
    angles_rad = 2 * np.pi * np.arange(count) / count
    return np.asarray(radius_m * np.column_stack([np.cos(angles_rad), np.sin(angles_rad)]))


def _calibrate_fields(
    total: Complexes,
    incident: Complexes,
    frequencies_ghz: Floats,
    distances_m: Floats,
    separations_deg: Floats,
    path: Path,
) -> Complexes:
    """Return the scattered field S (frequency, receiver, source) of the sources H = H0⁽²⁾(kρ).

        S = (E_total - E_incident) / c,    c = Σ conj(H) E_incident / Σ |H|²

    k is the wavenumber in air and ρ the distance from source to receiver. The sums are over the receivers opposite to
    the source, so c is one least-squares factor for each source and frequency.
    """
    is_opposite = np.isfinite(incident) & (np.abs(separations_deg - 180) <= _CALIBRATION_HALF_ANGLE_DEG)
    phases = 2 * np.pi * frequencies_ghz[:, None, None] * GHZ / LIGHT_SPEED * distances_m
    model = np.zeros_like(incident)
    model[is_opposite] = hankel2(0, phases[is_opposite])
    correlations = np.sum(model.conj() * np.nan_to_num(incident), axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        s = (total - incident) / correlations * np.sum(np.abs(model) ** 2, axis=1, keepdims=True)
        is_invalid = np.isfinite(total) & ~(np.abs(s) < 1e30)
    for frequency_index, _, source in np.argwhere(is_invalid)[:1]:
        cause = f"has no incident field opposite to source {source + 1} at {frequencies_ghz[frequency_index]:g} GHz"
        raise InputError(str(path), cause, "Keep those rows, because the calibration needs them.")
    return np.asarray(s)
