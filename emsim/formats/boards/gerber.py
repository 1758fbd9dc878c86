"""The image of a Gerber file (RS-274X, X2 and X3), as a Shapely geometry in mm.

gerbonara 1.6.3 is not used, because it silently draws one copy of a step-and-repeat block, ignores the rotation,
mirroring and scaling of apertures, and rejects block apertures.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise, product
from math import dist, pi
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from emsim.core.errors import InputError
from emsim.core.files import compute_content_hash, translate_read_errors
from emsim.formats.boards.apertures import build_macro_aperture, build_standard_aperture
from emsim.formats.boards.model import XY, Pad
from emsim.formats.boards.shapes import (
    MAX_COORDINATE_MM,
    compute_sweep_rad,
    create_polygon,
    dilate_shape,
    fill_outline,
    merge_shapes,
    parse_number,
    sample_arc,
    transform_shape,
)
from emsim.formats.text_files import read_text, require_file_size
from emsim.geometry.plate import Outline

MAX_BOARD_FILE_BYTES = 2**25
MAX_OBJECT_COUNT = 200_000
MAX_VERTEX_COUNT = 4_000_000
_MEMORY_FACTOR = 40
SIZE_REMEDY = "Export only the part of the board that holds the antenna."
_COMMAND = re.compile(r"\s*(?:(G0?4(?!\d)[^*]*)\*|%([^%]*)%|([^*%]*)\*)")
_OPERATION = re.compile(
    r"(?:N\d+)?((?:G\d\d?)*)" + "".join(rf"(?:{axis}([-+]?[\d.]+))?" for axis in "XYIJ") + r"(?:D(\d+))?(M\d\d?)?"
)
_IGNORED_COMMAND = re.compile(r"TA|IN|LN|IC|IJ|PF|G0?4|IPPOS|ASAXBY|IR0+$|(OF|MI)([AB][-+]?[0.]*)*$|SF([AB]1\.?0*)*$")


class _Object(NamedTuple):
    shape: Outline
    is_dark: bool
    centre_line: Any = None
    """The LineString of a stroke or of a region's contour, or the Point of a flash."""


@dataclass(frozen=True, eq=False)
class GerberImage:
    objects: list[_Object]
    pads: list[Pad]
    """The flashes that an X2 file attributes to a component's pin, on the copper layer 0."""
    is_negative: bool

    @cached_property
    def area(self) -> Outline:
        """The dark area. A clear object erases the objects before it."""
        shapes = np.array([item.shape for item in self.objects], object)
        is_dark = np.array([item.is_dark for item in self.objects], bool)
        clear_indices = np.flatnonzero(~is_dark)
        tree = shapely.STRtree(shapes[clear_indices])
        for index in np.flatnonzero(is_dark[: clear_indices.max(initial=0)]):
            overlaps = clear_indices[tree.query(shapes[index], "intersects")]
            shapes[index] -= merge_shapes(list(shapes[overlaps[overlaps > index]]))
        return merge_shapes(list(shapes[is_dark]))

    @cached_property
    def enclosed_area(self) -> Outline:
        """The area inside the centre lines of the strokes, which is how a board's outline is drawn."""
        return fill_outline([item.centre_line for item in self.objects if item.centre_line is not None])

    @property
    def flash_positions(self) -> list[XY]:
        return [item.centre_line.coords[0] for item in self.objects if isinstance(item.centre_line, shapely.Point)]


@contextmanager
def open_board_file(path: Path, format_name: str) -> Iterator[str]:
    """Yield the text of a board's file, and convert the exceptions of its parser into an InputError."""
    with translate_read_errors(path, format_name):
        require_file_size(path, MAX_BOARD_FILE_BYTES, _MEMORY_FACTOR, SIZE_REMEDY)
        if not (text := read_text(path, errors="replace").strip("\0 \t\n")):
            raise ValueError("it is empty")
        try:
            yield text
        except (LookupError, ArithmeticError, TypeError, shapely.errors.ShapelyError) as error:
            raise ValueError(f"it has invalid or missing values: {error}") from error


def read_gerber(path: Path) -> GerberImage:
    return _read_cached_gerber(path, compute_content_hash(path))


@lru_cache(maxsize=32)
def _read_cached_gerber(path: Path, content_hash: str) -> GerberImage:
    """`content_hash` is used only as part of the cache key."""
    with open_board_file(path, "Gerber") as text:
        if not re.search(r"M0?[02]\s*\*", text[-1000:]):
            raise ValueError("it is truncated, as it does not end with M02")
        plotter, position = _Plotter(path), 0
        while not plotter.is_finished:
            match = _COMMAND.match(text, position)
            try:
                if not match:
                    raise ValueError("a command is not closed")
                if match[2] is not None:
                    plotter.run_extended_command(match[2].replace("\n", ""))
                elif match[3]:
                    plotter.run_operation("".join(match[3].split()))
            except (ValueError, LookupError) as error:
                if isinstance(error, InputError):
                    raise
                line_number = text.count("\n", 0, match.end() if match else position) + 1
                cause = "a value is missing" if isinstance(error, LookupError) else error
                raise ValueError(f"line {line_number}: {cause}") from error
            position = match.end()
        is_negative = plotter.is_negative or bool(re.search(r"FilePolarity[,:] ?Negative", text[:5000]))
        image = GerberImage(plotter.objects, plotter.pads, is_negative)
        _ = image.area  # evaluated here, so that an error names the file
        return image


@dataclass
class _Plotter:
    """The graphics state, and the objects that the commands so far have drawn."""

    path: Path
    objects: list[_Object] = field(default_factory=list)
    pads: list[Pad] = field(default_factory=list)
    macros: dict[str, list[str]] = field(default_factory=dict)
    apertures: dict[int, list[_Object]] = field(default_factory=dict)
    circle_diameters_mm: dict[int, float] = field(default_factory=dict)
    open_blocks: list[tuple[int, int]] = field(default_factory=list)
    """The aperture number and the first object's index of each block aperture that is being defined."""
    repetition: tuple[int, list[XY]] | None = None
    """The first object's index, and the offsets, of the open step-and-repeat statement."""
    attributes: dict[str, list[str]] = field(default_factory=dict)
    unit_mm: float | None = None
    digit_counts: tuple[int, int] | None = None
    omits_trailing_zeros: bool = False
    is_incremental: bool = False
    is_negative: bool = False
    is_finished: bool = False
    is_dark: bool = True
    is_single_quadrant: bool = False
    interpolation: int = 1
    last_operation: int = 2
    aperture_number: int = 0
    mirroring: str = "N"
    rotation_deg: float = 0
    scale: float = 1
    position: XY = (0, 0)
    contour: list[XY] | None = None
    vertex_count: int = 0

    def run_extended_command(self, text: str) -> None:
        statements = [statement.strip() for statement in text.split("*")]
        for index, statement in enumerate(statements):
            if statement.startswith("AM"):
                self.macros[statement[2:]] = statements[index + 1 :]
                return
            if statement and not _IGNORED_COMMAND.match(statement):
                self._run_statement(statement[:2], statement[2:].strip())

    def _run_statement(self, code: str, text: str) -> None:
        if code == "FS" and (match := re.fullmatch(r"([LTD]?)([AI]?)[NG\d]*X(\d)(\d)Y\3\4[ZDM\d]*", text)):
            self.omits_trailing_zeros, self.is_incremental = match[1] == "T", match[2] == "I"
            self.digit_counts = int(match[3]), int(match[4])
        elif code == "MO" and text in ("MM", "IN"):
            self.unit_mm = 1 if text == "MM" else 25.4
        elif code == "AD" and (match := re.fullmatch(r"D(\d+)([^,]+),?(.*)", text)):
            parameters = [parse_number(value) for value in match[3].upper().strip(", ").split("X") if value]
            self._define_aperture(int(match[1]), match[2].strip(), parameters)
        elif code == "LP" and text in ("D", "C"):
            self.is_dark = text == "D"
        elif code == "LM" and text in ("N", "X", "Y", "XY"):
            self.mirroring = text
        elif code == "LR":
            self.rotation_deg = parse_number(text)
        elif code == "LS":
            self.scale = parse_number(text)
        elif code == "IP" and text == "NEG":
            self.is_negative = True
        elif code == "SR":
            self._set_repetition({name: parse_number(value) for name, value in re.findall(r"([XYIJ])([^XYIJ]+)", text)})
        elif code == "AB" and text:
            self.open_blocks.append((int(text[1:]), len(self.objects)))
        elif code == "AB":
            number, start = self.open_blocks.pop()
            self.apertures[number], self.objects = self.objects[start:], self.objects[:start]
        elif code in ("TF", "TO"):
            name, *values = text.split(",")
            self.attributes[name] = values
        elif code == "TD":
            self.attributes = {name: values for name, values in self.attributes.items() if text and name != text}
        else:
            raise ValueError(f"the command {code + text!r:.40} is not supported")

    def _define_aperture(self, number: int, template: str, parameters: list[float]) -> None:
        self.circle_diameters_mm.pop(number, None)
        if template in self.macros:
            self._reserve_objects(len(self.macros[template]), 0)
            shape = build_macro_aperture(self.macros[template], parameters, self._get_unit_mm())
        elif template in ("C", "R", "O", "P"):
            shape = build_standard_aperture(template, parameters, self._get_unit_mm())
            if template == "C":
                self.circle_diameters_mm[number] = parameters[0] * self._get_unit_mm()
        else:
            raise ValueError(f"the aperture macro {template!r:.40} is not defined")
        self.apertures[number] = [_Object(shape, True, shapely.Point(0, 0))]

    def _set_repetition(self, values: dict[str, float]) -> None:
        """Close the open step-and-repeat statement, and open one with the counts X and Y and the pitches I and J."""
        if self.repetition:
            start, offsets = self.repetition
            block = self.objects[start:]
            self._reserve_objects(len(block) * len(offsets), _count_vertices(block) * len(offsets))
            for offset in offsets:
                self.objects += _transform_objects(block, offset)
        x_count, y_count = int(values.get("X", 1)), int(values.get("Y", 1))
        if min(x_count, y_count) < 1:
            raise ValueError("a step-and-repeat count is below 1")
        self._reserve_objects(x_count * y_count, 0)
        offsets = [
            (i * values.get("I", 0) * self._get_unit_mm(), j * values.get("J", 0) * self._get_unit_mm())
            for i, j in product(range(x_count), range(y_count))
            if i or j
        ]
        self.repetition = (len(self.objects), offsets) if offsets else None

    def _reserve_objects(self, object_count: int, vertex_count: int) -> None:
        self.vertex_count += vertex_count + object_count
        if len(self.objects) + object_count > MAX_OBJECT_COUNT or self.vertex_count > MAX_VERTEX_COUNT:
            cause = f"draws more than {MAX_OBJECT_COUNT:,} objects or {MAX_VERTEX_COUNT:,} vertices"
            raise InputError(str(self.path), cause, SIZE_REMEDY)

    def _get_unit_mm(self) -> float:
        if not self.unit_mm:
            raise ValueError("no unit is set, with %MOMM*% or %MOIN*%")
        return self.unit_mm

    def _parse_coordinate(self, text: str | None) -> float:
        if not text:
            return 0
        if not self.digit_counts:
            raise ValueError("no coordinate format is set, with %FS")
        integer_count, decimal_count = self.digit_counts
        if self.omits_trailing_zeros:
            decimal_count = len(text.lstrip("+-")) - integer_count
        value_mm = float(text if "." in text else f"{text}e{-decimal_count}") * self._get_unit_mm()
        if not abs(value_mm) <= MAX_COORDINATE_MM:
            raise ValueError(f"the coordinate {text:.20} is out of range")
        return value_mm

    def run_operation(self, text: str) -> None:
        if not (match := _OPERATION.fullmatch(text)):
            raise ValueError(f"the command {text!r:.40} is not supported")
        modes, x, y, i, j, code, end_code = match.groups()
        for mode in modes.split("G")[1:]:
            self._set_mode(int(mode))
        if code and int(code) >= 10:
            self.aperture_number = int(code)
        elif code or x or y or i or j:
            self.last_operation = int(code) if code else self.last_operation
            start, end = self.position, (self._parse_coordinate(x), self._parse_coordinate(y))
            if self.is_incremental:
                self.position = start[0] + end[0], start[1] + end[1]
            else:
                self.position = end[0] if x else start[0], end[1] if y else start[1]
            if self.last_operation == 1:
                self._draw_segment(start, (self._parse_coordinate(i), self._parse_coordinate(j)))
            elif self.last_operation == 3:
                self._flash_aperture()
            elif self.last_operation != 2:
                raise ValueError(f"the operation D{code} is unknown")
            elif self.contour:
                self._close_contour()
        if end_code and int(end_code[1:]) != 1:
            self._set_repetition({})
            self.is_finished = True

    def _set_mode(self, mode: int) -> None:
        if mode in (1, 2, 3):
            self.interpolation = mode
        elif mode in (36, 37):
            self._close_contour()
            self.contour = [] if mode == 36 else None
        elif mode in (70, 71):
            self.unit_mm = 25.4 if mode == 70 else 1
        elif mode in (74, 75):
            self.is_single_quadrant = mode == 74
        elif mode in (90, 91):
            self.is_incremental = mode == 91
        elif mode not in (54, 55):
            raise ValueError(f"the mode G{mode} is not supported")

    def _close_contour(self) -> None:
        if self.contour:
            self._add_objects([_Object(create_polygon(self.contour), self.is_dark, shapely.LineString(self.contour))])
        self.contour = []

    def _add_objects(self, objects: list[_Object]) -> None:
        self._reserve_objects(len(objects), _count_vertices(objects))
        self.objects += objects

    def _get_aperture(self, offset: XY) -> list[_Object]:
        if self.aperture_number not in self.apertures:
            raise ValueError(f"the aperture D{self.aperture_number} is not defined")
        scales = self.scale * (-1) ** ("X" in self.mirroring), self.scale * (-1) ** ("Y" in self.mirroring)
        return _transform_objects(self.apertures[self.aperture_number], offset, self.rotation_deg, scales)

    def _flash_aperture(self) -> None:
        objects = [item._replace(is_dark=item.is_dark == self.is_dark) for item in self._get_aperture(self.position)]
        self._add_objects(objects)
        if len(pin := self.attributes.get(".P", [])) > 1 and len(objects) == 1 and not self.open_blocks:
            net = "".join(self.attributes.get(".N", [])[:1])
            self.pads.append(Pad(pin[0], pin[1], self.position, {0: objects[0].shape}, net))

    def _draw_segment(self, start: XY, centre_offset: XY) -> None:
        points = [self.position]
        if self.interpolation != 1 and any(centre_offset):
            points = self._sample_arc(start, centre_offset)
        if self.contour is not None:
            self._reserve_objects(0, len(points))
            self.contour += points if self.contour else [start, *points]
            return
        line = shapely.LineString([start, *points])
        if self.aperture_number in self.circle_diameters_mm:
            shape = dilate_shape(line, self.circle_diameters_mm[self.aperture_number] * abs(self.scale))
        else:  # the Minkowski sum, which is exact for a convex aperture
            corners = shapely.get_coordinates([item.shape for item in self._get_aperture((0, 0))])
            hulls = [shapely.multipoints(np.vstack([corners + a, corners + b])) for a, b in pairwise(line.coords)]
            shape = merge_shapes(list(shapely.convex_hull(hulls)))
        self._add_objects([_Object(shape, self.is_dark, line)])

    def _sample_arc(self, start: XY, centre_offset: XY) -> list[XY]:
        """In single-quadrant mode the offset has no signs, and the centre is that of an arc of at most 90°."""
        end, signs = self.position, (1, -1) if self.is_single_quadrant else (1,)
        if self.is_single_quadrant and start == end:
            return [end]
        centres = [(start[0] + a * centre_offset[0], start[1] + b * centre_offset[1]) for a, b in product(signs, signs)]
        arcs = [(centre, compute_sweep_rad(start, end, centre, self.interpolation == 2)) for centre in centres]
        centre, sweep_rad = min(
            arcs, key=lambda arc: (abs(arc[1]) > 0.55 * pi, abs(dist(arc[0], start) - dist(arc[0], end)))
        )
        return sample_arc(start, end, centre, sweep_rad)


def _count_vertices(objects: list[_Object]) -> int:
    return int(shapely.get_num_coordinates([item.shape for item in objects]).sum())


def _transform_objects(objects: list[_Object], offset: XY, angle_deg: float = 0, scale: XY = (1, 1)) -> list[_Object]:
    geometries = np.array([(item.shape, item.centre_line) for item in objects], object).reshape(-1, 2)
    return [
        _Object(shape, item.is_dark, centre_line)
        for item, (shape, centre_line) in zip(
            objects, transform_shape(geometries, offset, angle_deg, scale), strict=True
        )
    ]
