"""The files that are sent to a board's manufacturer: the role of each, and the board that they describe together."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from emsim.core.errors import InputError
from emsim.core.files import require_file
from emsim.formats.boards.excellon import DrillTargets, place_holes, read_excellon
from emsim.formats.boards.gerber import read_gerber
from emsim.formats.boards.model import XY, CircuitBoard, Hole, Pad, StackLayer
from emsim.geometry.plate import Outline

_HEADER_BYTES = 2**16
_MAX_SIBLING_COUNT = 500
_BOTTOM_ORDER = 1000
_OUTLINE_NAME = re.compile(r"\.(gko|gm1|gml|oln)$|edge[._ ]cuts|outline|profile")


class DrillSource(NamedTuple):
    path: Path
    digit_counts: tuple[int, int] | None = None
    offset_mm: XY | None = None


@dataclass(frozen=True)
class FabricationFiles:
    copper_paths: list[Path]
    """From top to bottom."""
    outline_path: Path | None
    drill_paths: list[Path]


def _read_header(path: Path) -> str:
    require_file(path)
    with path.open("rb") as file:
        data = file.read(_HEADER_BYTES)
    return data.decode(json.detect_encoding(data), "replace")


def is_gerber(path: Path) -> bool:
    """Return whether the file is a Gerber file, by its content or else by its suffix."""
    has_gerber_suffix = re.fullmatch(r"\.(gbr|ger|gko|g[tb][losp]|gm?\d+|gml|art|pho)", path.suffix.lower())
    return bool(has_gerber_suffix or re.search(r"%\s*FS[LTD]?[AI][NG\d]*X\d\dY\d\d|\A\s*G04.*\*", _read_header(path)))


def is_excellon(path: Path) -> bool:
    has_drill_suffix = path.suffix.lower() in (".drl", ".xln", ".exc")
    return has_drill_suffix or bool(re.search(r"^\s*M48\s*$", _read_header(path), re.MULTILINE | re.IGNORECASE))


def _get_file_function(path: Path) -> str:
    match = re.search(r"FileFunction[,:] ?([^*]*)", _read_header(path))
    return match[1].lower() if match else ""


def is_board_outline(path: Path) -> bool:
    """Return whether a Gerber file is a board's outline, by its X2 attribute or else by its name."""
    function = _get_file_function(path)
    return function.startswith("profile") if function else bool(_OUTLINE_NAME.search(path.name.lower()))


def _get_copper_order(path: Path) -> int | None:
    """Return a number that increases from the top copper layer to the bottom one, or None for another layer."""
    if function := _get_file_function(path):
        return int(match[1]) if (match := re.match(r"copper,l(\d{1,2})", function)) else None
    name = path.name.lower()
    if re.search(r"\.(gtl|cmp|top)$|f[._]cu|copper_top|top_?copper", name):
        return 0
    if re.search(r"\.(gbl|sol|bot)$|b[._]cu|copper_bottom|bottom_?copper", name):
        return _BOTTOM_ORDER
    match = re.search(r"in(\d{1,2})[._]cu|\.g[lp]?(\d{1,2})l?$", name)
    return int(match[1] or match[2]) if match else None


def find_fabrication_files(path: Path) -> FabricationFiles:
    """Return the files of the board that the Gerber or drill file `path` belongs to.

    They lie in its directory. If that holds several boards, they are those whose names start most like its own.
    """
    candidates = [file for file in sorted(path.parent.iterdir())[:_MAX_SIBLING_COUNT] if file.is_file()]
    roles: dict[Path, int | str | None] = {}
    for file in dict.fromkeys([path, *candidates]):
        try:
            if is_gerber(file):
                roles[file] = "outline" if is_board_outline(file) else _get_copper_order(file)
            elif is_excellon(file):
                roles[file] = "drill"
        except PermissionError:
            continue

    def measure_similarity(file: Path) -> int:
        pairs = enumerate(zip(file.name + "\0", path.name + "\1", strict=False))
        return next(index for index, (first, second) in pairs if first != second)

    paths_by_role = {role: file for file in sorted(roles, key=measure_similarity) if (role := roles[file]) is not None}
    copper_paths = [paths_by_role[order] for order in sorted(role for role in paths_by_role if isinstance(role, int))]
    if roles.get(path) is None:  # a file of unknown purpose is taken as the only copper
        return FabricationFiles([path], paths_by_role.get("outline"), [])
    min_similarity = min(map(measure_similarity, copper_paths), default=0) - 1
    drill_paths = [
        file for file, role in roles.items() if role == "drill" and measure_similarity(file) >= min_similarity
    ]
    return FabricationFiles(copper_paths, paths_by_role.get("outline"), drill_paths)


def read_board_outline(path: Path) -> Outline:
    if not (outline := read_gerber(path).enclosed_area).area:
        raise InputError(str(path), "contains no closed outline", "Export the board's outline as one closed line.")
    return outline


def read_copper(path: Path, board_outline: Outline | None) -> Outline:
    """Return the copper of a Gerber file. That of a negative file is what it leaves of `board_outline`."""
    image = read_gerber(path)
    if not image.is_negative:
        return image.area
    if board_outline is None:
        raise InputError(str(path), "is a negative image, whose extent is unknown", "Give the board's outline or size.")
    return board_outline - image.area


def _list_pads(copper_paths: Sequence[Path]) -> list[Pad]:
    """Return the named pads of the Gerber files of the copper layers."""
    pads: dict[tuple[str, XY], Pad] = {}
    for index, path in enumerate(copper_paths):
        for pad in read_gerber(path).pads:
            pads.setdefault((pad.name, pad.position), replace(pad, shapes={})).shapes[index] = pad.shapes[0]
    return list(pads.values())


def _read_holes(
    sources: Sequence[DrillSource], outline: Outline, copper_layers: Sequence[Outline], gerber_paths: Sequence[Path]
) -> list[Hole]:
    """Return the holes of drill files in the frame of the Gerber files.

    A file without plated holes has no pads to be placed by, so it takes the origin of the others.
    """
    pad_positions = np.array([position for path in gerber_paths for position in read_gerber(path).flash_positions])
    shapely.prepare(list(copper_layers))
    targets, holes, common_offset = DrillTargets(outline, copper_layers, pad_positions), [], None
    files = [(source, read_excellon(source.path, source.digit_counts)) for source in sources]
    for is_plated in (True, False):
        for source, readings in files:
            if any(hole.is_plated for hole in readings[0]) == is_plated:
                offset = source.offset_mm or (None if is_plated else common_offset)
                placed_holes, common_offset = place_holes(source.path, readings, targets, offset and [offset])
                holes += placed_holes
    return holes


def read_gerber_board(
    layers: Sequence[tuple[str | None, str, float, Path | None]],
    outline_path: Path | None,
    drills: Sequence[DrillSource],
) -> CircuitBoard:
    """Return the board whose `layers` each have a name, a material, a thickness in mm and, if copper, a Gerber file."""
    paths = [path for *_, path in layers if path]
    if outline_paths := [path for path in paths if is_board_outline(path)]:
        raise InputError(str(outline_paths[0]), "is the board's outline, and not copper", "Give it as outline.path.")
    if outline_path:
        outline = read_board_outline(outline_path)
    elif (drawn_area := shapely.GeometryCollection([read_gerber(path).area for path in paths])).area:
        outline = drawn_area.envelope
    else:
        raise InputError(str(paths[0]), "draws nothing", "Name the Gerber files of the copper layers.")
    stack_layers, copper_layers = list[StackLayer](), list[Outline]()
    for name, material, thickness_mm, path in layers:
        copper, index = read_copper(path, outline) if path else None, len(copper_layers)
        copper_name = "F.Cu" if index == 0 else "B.Cu" if index == len(paths) - 1 else f"In{index}.Cu"
        copper_layers += [copper] if path else []
        default_name = copper_name if path else f"dielectric {len(stack_layers) - index + 1}"
        stack_layers.append(StackLayer(name or default_name, thickness_mm, copper, material))
    return CircuitBoard(stack_layers, outline, _read_holes(drills, outline, copper_layers, paths), _list_pads(paths))
