"""Reads BRIGID's scans, and recovers the change that a tumour makes from each pair of them."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from emsim.core.constants import MM, Complexes, Floats, Integers
from emsim.core.errors import InputError
from emsim.formats import merit
from emsim.formats.tables.cell_values import parse_column
from emsim.formats.tables.spreadsheets import read_cells

TRUTH_FILE_NAME = "ground_truth.csv"
_TRUTH_COLUMNS = ("phantom", "plug", "x_mm", "y_mm", "z_mm")
_SCAN_PATTERN = re.compile(r"(.+)_p(\d+)_p036\.csv", re.IGNORECASE)
_RING_TOLERANCE_MM = 2
_INTERPOLATION_RIDGE = 1e-2  # the power outside the delays of `resample_spectra`, relative to that inside


@dataclass(frozen=True, eq=False)
class MeasuredScans:
    """The scans NAME_Pn_p036.csv and their partners NAME_Pn_p000.csv. The plug n = 0 has no tumour."""

    directory: Path
    phantoms: np.typing.NDArray[np.str_]
    plugs: Integers
    frequency_hz: Floats
    positions_mm: Floats
    channels: Integers
    """The two antennas of each channel."""
    s: Complexes
    """The axes are (scan, frequency, channel)."""
    partner_s: Complexes

    @cached_property
    def orbits(self) -> list[Integers]:
        """The cycles of channels in which each is followed by the next pair anticlockwise around its ring."""
        x_mm, y_mm, z_mm = self.positions_mm.T
        bearings_rad = np.arctan2(y_mm, x_mm)
        gaps_rad = (bearings_rad - bearings_rad[:, None] - 1e-6) % (2 * np.pi)
        next_antennas = np.where(np.abs(z_mm - z_mm[:, None]) < _RING_TOLERANCE_MM, gaps_rad, np.inf).argmin(axis=1)
        indices = {frozenset(pair): index for index, pair in enumerate(self.channels.tolist())}
        next_channels = [indices.get(frozenset(pair), -1) for pair in next_antennas[self.channels].tolist()]
        if sorted(next_channels) != list(range(len(next_channels))):
            cause = "has channels whose next pair around the ring is not measured"
            raise InputError(str(self.directory), cause, "Use scans of the BRIGID scanner.")
        orbits: list[list[int]] = []
        for index in range(len(next_channels)):
            if not any(index in orbit for orbit in orbits):
                orbits.append(orbit := [index])
                while next_channels[orbit[-1]] != index:
                    orbit.append(next_channels[orbit[-1]])
        return [np.array(orbit) for orbit in orbits]

    def recover_changes(self) -> Complexes:
        """Return the change x of each scan from its phantom without a tumour, but for one unknown in each orbit.

        The published partner of channel c is P_c = ρ_c S_n, where n is the next channel of its orbit and ρ_c is their
        ratio without the tumour. So S_c - P_c = x_c - ρ_c x_n, which is solved for the x of least norm.
        """
        changes = np.zeros(self.s.shape, np.complex64)
        for orbit in self.orbits:
            s, partner_s, identity = self.s[..., orbit], self.partner_s[..., orbit], np.eye(len(orbit))
            next_s = np.roll(s, -1, axis=-1)
            norms = np.maximum(np.hypot(np.abs(next_s), np.abs(partner_s)), np.finfo(np.float32).tiny)
            matrices = (next_s / norms)[..., None] * identity - (partner_s / norms)[..., None] * np.roll(identity, 1, 1)
            left, values, right = np.linalg.svd(matrices)
            # The last singular vector is the tumour-free scan, which the pair does not determine.
            components = np.einsum("...ci,...c->...i", left[..., :-1].conj(), (s - partner_s) * next_s / norms)
            components /= np.maximum(values[..., :-1], 1e-6)
            changes[..., orbit] = np.einsum("...ic,...i->...c", right[..., :-1, :].conj(), components)
        return changes

    def read_true_positions_mm(self) -> Floats:
        """Return the centre (scan, axis) of each tumour, or NaN for a scan that the table does not list."""
        path = self.directory / TRUTH_FILE_NAME
        header, *rows = read_cells(path)
        names = [name.strip().lower() for name in header]
        if not set(_TRUTH_COLUMNS) <= set(names) or any(len(row) < len(names) for row in rows):
            raise InputError(str(path), "lacks a column or a value", f"Give the columns {', '.join(_TRUTH_COLUMNS)}.")
        phantoms, *columns = ([row[names.index(name)] for row in rows] for name in _TRUTH_COLUMNS)
        table = np.column_stack([parse_column(*item) for item in zip(_TRUTH_COLUMNS[1:], columns, strict=True)])
        if table.dtype.kind not in "iuf":
            raise InputError(str(path), "has a plug or a coordinate that is not a number", "Correct it.")
        centres_mm = {(phantom.strip().upper(), row[0]): row[1:] for phantom, row in zip(phantoms, table, strict=True)}
        return np.array(
            [centres_mm.get(key, np.full(3, np.nan)) for key in zip(self.phantoms, self.plugs, strict=True)]
        )


def list_scan_files(directory: Path) -> dict[str, Path]:
    """Return the files by their names in lower case. Raise InputError unless they are all that the study needs."""
    if not directory.is_dir():
        raise InputError(str(directory), "is not a directory", "Name the directory of the measured scans.")
    files = {path.name.lower(): path for path in sorted(directory.iterdir())}
    matches = [match for name in files if (match := _SCAN_PATTERN.fullmatch(name))]
    for name in (*merit.METADATA_FILE_NAMES, TRUTH_FILE_NAME, *(_name_partner(match[0]) for match in matches)):
        if name not in files:
            raise InputError(str(directory), f"has no file {name}", "Add it.")
    if {int(match[2]) == 0 for match in matches} != {False, True}:
        cause = "needs scans without a tumour, NAME_P0_p036.csv, and scans with one, such as NAME_P1_p036.csv"
        raise InputError(str(directory), cause, "Add them.")
    return files


def _name_partner(file_name: str) -> str:
    return file_name.removesuffix("p036.csv") + "p000.csv"


def read_measured_scans(directory: Path) -> MeasuredScans:
    files = list_scan_files(directory)
    matches = [match for name in files if (match := _SCAN_PATTERN.fullmatch(name))]
    paths = [files[name] for match in matches for name in (match[0], _name_partner(match[0]))]
    frequency_hz, rows = merit.read_scans(files, paths)
    scans = []
    for row in rows:
        channels, positions_mm = row["geometry/channels"], row["geometry/port_position_m"][0] / MM
        scans.append(row["s"][0][:, channels[:, 1], channels[:, 0]])
    phantoms, plugs = np.array([match[1].upper() for match in matches]), np.array([int(match[2]) for match in matches])
    s, partner_s = np.array(scans[::2]), np.array(scans[1::2])
    return MeasuredScans(directory, phantoms, plugs, frequency_hz, positions_mm, channels, s, partner_s)


def resample_spectra(s: Complexes, frequency_hz: Floats, new_hz: Floats, delays_s: tuple[float, float]) -> Complexes:
    """Return the part of `s` (..., frequency, channel) that arrives between two delays, at the frequencies `new_hz`.

    It is the Wiener estimate for echoes that are uniform over the delays, whose covariance between two frequencies Δf
    apart is sinc(Δf T) exp(-j2π Δf τ), for the span T and the mean τ of the delays.
    """

    def compute_covariance(first_hz: Floats) -> Complexes:
        offsets_hz = first_hz[:, None] - frequency_hz
        return np.asarray(np.sinc(offsets_hz * np.ptp(delays_s)) * np.exp(-2j * np.pi * offsets_hz * np.mean(delays_s)))

    inverse = np.linalg.inv(compute_covariance(frequency_hz) + _INTERPOLATION_RIDGE * np.eye(len(frequency_hz)))
    return np.asarray((compute_covariance(new_hz) @ inverse).astype(np.complex64) @ s)
