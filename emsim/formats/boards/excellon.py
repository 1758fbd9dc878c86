"""Holes and slots from Excellon drill files, placed on the copper that they belong to."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from emsim.core.constants import Floats
from emsim.core.errors import InputError
from emsim.formats.boards.gerber import SIZE_REMEDY, open_board_file
from emsim.formats.boards.model import XY, Hole
from emsim.formats.boards.shapes import parse_number
from emsim.geometry.plate import Outline

MAX_HOLE_COUNT = 100_000
_MATCH_TOLERANCE_MM = 0.02  # above the rounding of the coarsest usual format, 0.01 mm
_MIN_MATCHED_FRACTION = 0.8  # a via inside a copper pour may have no pad
_MAX_VOTING_HOLE_COUNT = 20
_FORMATS_BY_UNIT = {
    25.4: ((2, 4), (2, 5), (2, 3), (3, 3), (2, 6)),
    1: ((3, 3), (3, 2), (4, 2), (4, 3), (4, 4), (3, 4), (2, 4), (3, 5)),
}
"""The usual counts of integer and decimal digits, by the unit in mm. The first is Excellon's default."""
_COORDINATES = r"(?:X([-+]?[\d.]+))?(?:Y([-+]?[\d.]+))?"
_IGNORED_LINE = re.compile(r"%|M(48|95|47.*|0?6|0?0)|G(90|40|41|42|93X0*Y0*)|F\d+|(FMAT|VER|DETECT|ATC|TCST|ICI,OFF).*")


class _NumberFormat(NamedTuple):
    integer_count: int
    decimal_count: int
    omits_trailing_zeros: bool

    def parse_coordinate(self, text: str) -> float:
        exponent = len(text.lstrip("+-")) - self.integer_count if self.omits_trailing_zeros else self.decimal_count
        return float(text if "." in text else f"{text}e{-exponent}")


@dataclass(frozen=True, eq=False)
class DrillTargets:
    """What the holes of a board must agree with."""

    outline: Outline
    copper_layers: Sequence[Outline]
    pad_positions: Floats
    """The centre of each flash on the copper layers: (flash, 2)."""


def read_excellon(path: Path, digit_counts: tuple[int, int] | None = None) -> list[list[Hole]]:
    """Return the holes in mm for each number format that the file may have, the most likely first."""
    with open_board_file(path, "an Excellon drill file") as text:
        text = text.upper()
        lines = ["".join(line.partition(";")[0].split()) for line in text.split("\n")]
        if not {"M30", "M00"} & set([line for line in lines if line][-3:]):
            raise ValueError("it is truncated, as it does not end with M30")
        _require_hole_count(path, len(lines) // 5)
        if not (unit := re.search(r"^\s*(METRIC|M71|INCH|M72)(.*)", text, re.MULTILINE)):
            raise ValueError("it states no unit, with METRIC or INCH")
        unit_mm = 1 if unit[1] in ("METRIC", "M71") else 25.4
        if pattern := re.search(r",(0+)\.(0+)", unit[2]):
            digit_counts = digit_counts or (len(pattern[1]), len(pattern[2]))
        elif pattern := re.search(r";\s*(?:FILE_)?FORMAT\s*[=:]\s*\{?(\d)[:.](\d)", text):
            digit_counts = digit_counts or (int(pattern[1]), int(pattern[2]))
        # LZ means that leading zeros are kept, and TZ that trailing ones are.
        zero_modes = [True] if "LZ" in unit[2] else [False] if "TZ" in unit[2] else [False, True]
        if re.search(r"^[^;\n]*[XY][-+]?0\d", text, re.MULTILINE):
            zero_modes.reverse()
        formats = [
            _NumberFormat(*counts, zero_mode)
            for counts, zero_mode in product([digit_counts] if digit_counts else _FORMATS_BY_UNIT[unit_mm], zero_modes)
        ]
        if not any(re.search(r"[XY][-+]?0*[1-9]\d*(?![\d.])", line) for line in lines):
            formats = formats[:1]
        readings = dict.fromkeys(tuple(_parse_holes(path, text, unit_mm, number_format)) for number_format in formats)
        return [list(holes) for holes in readings]


def _require_hole_count(path: Path, hole_count: int) -> None:
    if hole_count > MAX_HOLE_COUNT:
        raise InputError(str(path), f"has more than {MAX_HOLE_COUNT:,} holes", SIZE_REMEDY)


def _parse_holes(path: Path, text: str, unit_mm: float, number_format: _NumberFormat) -> list[Hole]:
    span = re.search(r"FILEFUNCTION,PLATED,(\d+),(\d+),(BLIND|BURIED)", text)
    first_layer, last_layer = sorted((int(span[1]) - 1, int(span[2]) - 1)) if span else (0, 0)
    is_plated = not re.search(r"npth|non[-_ ]?plated", path.name, re.IGNORECASE)
    tools: dict[int, Hole] = {}
    holes: list[Hole] = []
    position, tool_number, is_routing, is_tool_down, is_incremental = (0.0, 0.0), 0, False, False, False

    def move_tool(x: str | None, y: str | None, is_relative: bool) -> XY:
        new_x, new_y = (
            number_format.parse_coordinate(value) * unit_mm + is_relative * previous if value else previous
            for value, previous in zip((x, y), position, strict=True)
        )
        if not abs(new_x) + abs(new_y) < 1e12:
            raise ValueError("a coordinate is out of range")
        return new_x, new_y

    def add_hole(start: XY) -> None:
        if tool_number not in tools:
            raise ValueError(f"the tool T{tool_number} has no diameter")
        holes.append(replace(tools[tool_number], start=start, end=position))

    for line_number, full_line in enumerate(text.split("\n"), 1):
        command, _, comment = full_line.partition(";")
        if plating := re.search(r"NON[-_ ]?PLATED|NPTH|PLATED|PTH", comment if "FILENAME" not in comment else ""):
            is_plated = plating[0].startswith("P")
        if not (line := "".join(command.split())) or _IGNORED_LINE.fullmatch(line):
            continue
        try:
            if line == "M30":
                break
            if match := re.match(r"METRIC|M71|INCH|M72", line):
                unit_mm = 1 if match[0].startswith(("ME", "M71")) else 25.4
            elif match := re.fullmatch(r"T(\d+)((?:[BCFHSZ][-+]?[\d.]+)*)", line):
                tool_number = int(match[1])
                if diameter := re.search(r"C([\d.]+)", match[2]):
                    layers = (first_layer, last_layer) if span else None
                    tools[tool_number] = Hole((0, 0), (0, 0), parse_number(diameter[1]) * unit_mm, is_plated, layers)
            elif line in ("G05", "G5", "G81"):
                is_routing = is_tool_down = False
            elif line in ("M15", "M16", "M17"):
                is_tool_down = line == "M15"
            elif line in ("ICI", "ICI,ON", "G91"):
                is_incremental = True
            elif match := re.fullmatch(r"R(\d{1,9})" + _COORDINATES, line):
                _require_hole_count(path, len(holes) + int(match[1]))
                for _ in range(int(match[1])):
                    add_hole(position := move_tool(match[2], match[3], True))
            elif match := re.fullmatch(rf"(G0?[01])?{_COORDINATES}(?:(G85){_COORDINATES})?", line):
                start, position = position, move_tool(match[2], match[3], is_incremental)
                is_routing |= bool(match[1])
                if match[4]:
                    start, position = position, move_tool(match[5], match[6], is_incremental)
                if match[4] or not is_routing or (is_tool_down and start != position):
                    add_hole(start if match[4] or is_routing else position)
            else:
                raise ValueError(f"the command {line!r:.40} is not supported")
        except ValueError as error:
            if isinstance(error, InputError):
                raise
            raise ValueError(f"line {line_number}: {error}") from error
    _require_hole_count(path, len(holes))
    return holes


def shift_holes(holes: Sequence[Hole], offset_mm: XY) -> list[Hole]:
    x, y = offset_mm
    return [
        replace(hole, start=(hole.start[0] + x, hole.start[1] + y), end=(hole.end[0] + x, hole.end[1] + y))
        for hole in holes
    ]


def place_holes(
    path: Path, readings: list[list[Hole]], targets: DrillTargets, offsets_mm: Sequence[XY] | None = None
) -> tuple[list[Hole], XY]:
    """Return the reading of a drill file that fits the copper, in the copper's frame, and the offset to that frame.

    The plated holes must lie on the centres of pads. Where the copper has no such pads, the most likely reading is
    accepted at the first of `offsets_mm`, if each hole then lies on the board, and each plated one on two layers.
    Without `offsets_mm`, the file's origin is searched for.
    """
    if not readings[0]:
        return [], (0, 0)
    pad_positions = np.unique(targets.pad_positions.reshape(-1, 2), axis=0)
    pad_tree = shapely.STRtree(shapely.points(pad_positions))

    def get_centres(holes: list[Hole]) -> Floats:
        return np.array([(hole.start, hole.end) for hole in holes if hole.is_plated]).reshape(-1, 2, 2).mean(axis=1)

    def count_matches(centres: Floats, offset: XY) -> int:
        pairs = pad_tree.query(shapely.points(centres + offset), "dwithin", _MATCH_TOLERANCE_MM)
        return min(len(np.unique(indices)) for indices in pairs)

    def find_fits(offsets_by_reading: Sequence[Sequence[XY]]) -> Iterator[tuple[list[Hole], XY]]:
        """Yield the readings and offsets that put the most holes on pads, if that is enough of them."""
        fits = [
            (count_matches(centres, offset), holes, offset)
            for holes, offsets in zip(readings, offsets_by_reading, strict=True)
            if len(centres := get_centres(holes))
            for offset in offsets
        ]
        min_count = max([_MIN_MATCHED_FRACTION * len(get_centres(readings[0])), *(fit[0] for fit in fits)])
        yield from ((shift_holes(holes, offset), offset) for count, holes, offset in fits if count >= min_count)

    min_x, min_y, max_x, max_y = targets.outline.bounds
    likely_offsets = offsets_mm or [(0, 0), *product((min_x, max_x), (min_y, max_y))]
    if fit := next(find_fits([likely_offsets] * len(readings)), None):
        return fit
    fits = [] if offsets_mm else list(find_fits([_vote_for_offsets(get_centres(r), pad_positions) for r in readings]))
    if len(fits) == 1 and len(get_centres(readings[0])) > 2:  # one or two holes fit some pads by chance
        return fits[0]
    holes = shift_holes(readings[0], likely_offsets[0])
    layer_counts = sum(shapely.intersects_xy(copper, get_centres(holes)) for copper in targets.copper_layers)
    is_on_board = shapely.dwithin(
        targets.outline, shapely.points([hole.start for hole in holes]), [hole.diameter_mm / 2 for hole in holes]
    )
    if offsets_mm and is_on_board.any() and len(readings) == 1:  # a hole off the board may belong to a panel's frame
        return holes, likely_offsets[0]
    if is_on_board.all() and np.all(layer_counts >= min(2, len(targets.copper_layers))):
        return holes, likely_offsets[0]
    if len(fits) == 1:
        return fits[0]
    cause = "has holes that fit the pads in several ways" if fits else "has holes that lie off the board or its pads"
    if len(readings) > 1:
        cause += ", and it does not state its number format"
        remedy = "Give its digits, such as digits = [2, 4], and offset_mm, the position of its origin in the Gerbers."
    else:
        cause += ", so it has another origin than the Gerber files, or belongs to another board"
        remedy = "Give offset_mm, the position of its origin in the Gerber files."
    raise InputError(str(path), cause, remedy)


def _vote_for_offsets(centres: Floats, pad_positions: Floats) -> list[XY]:
    """Return the distinct offsets that move the most of a sample of `centres` onto pads."""
    sample = centres[np.linspace(0, len(centres) - 1, min(len(centres), _MAX_VOTING_HOLE_COUNT)).astype(int)]
    differences = (pad_positions[:, None] - sample).reshape(-1, 2)
    bins = [tuple(row) for row in np.round(differences / _MATCH_TOLERANCE_MM).tolist()]
    offsets_by_bin = dict(zip(bins, differences.tolist(), strict=True))
    offsets: list[XY] = []
    for key, _ in Counter(bins).most_common(50):
        x, y = offsets_by_bin[key]
        if all(abs(x - other[0]) + abs(y - other[1]) > 4 * _MATCH_TOLERANCE_MM for other in offsets):
            offsets.append((x, y))
    return offsets
