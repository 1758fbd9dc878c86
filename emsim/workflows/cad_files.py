"""`info` and `show` for a CAD, board or mesh file: what it holds, and a scene to start from."""

import logging
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tomli_w

from emsim.core.errors import InputError
from emsim.formats.mesh_files import Part, PartFile
from emsim.formats.part_files import PART_FILE_SUFFIXES, STEP_SUFFIXES, read_parts
from emsim.materials.tissues import BUILT_IN_MATERIALS, METAL
from emsim.scene.mesh_object import close_parts

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from emsim.formats.boards.fabrication import FabricationFiles
    from emsim.formats.boards.model import CircuitBoard

_KICAD_SUFFIX = ".kicad_pcb"
_COPPER_MM, _BOARD_MM = 0.035, 1.6  # the usual thicknesses, since Gerber files state none
_SCENE_HEADER = 'solver = "fdtd"\naccuracy = "draft"\nfrequencies = { start_ghz = 1, stop_ghz = 6, count = 201 }\n'
_FEED_INSET_MM = 0.3

_logger = logging.getLogger(__name__)


def is_cad_path(subject: object) -> bool:
    """Return whether `subject` is the path of a STEP, mesh, KiCad, Gerber or drill file."""
    if not isinstance(subject, str | Path) or (path := Path(subject)).suffix.lower() in (".toml", ".h5"):
        return False
    if path.suffix.lower() in (*PART_FILE_SUFFIXES, _KICAD_SUFFIX):
        return not path.is_dir()
    if not path.is_file():
        return False
    from emsim.formats.boards.fabrication import is_excellon, is_gerber  # imports Shapely

    return is_gerber(path) or is_excellon(path)


def describe_cad_file(path: Path) -> dict[str, Any]:
    """Return the file's size, its parts or its layers and pads, and under "scene" the TOML of a scene that uses it."""
    if path.suffix.lower() in PART_FILE_SUFFIXES:
        return _describe_parts(path)
    board, files = _read_board(path)
    corners_mm = np.sort(np.reshape(board.outline.bounds, (2, 2)) * (1, board.y_sign), axis=0).round(4) + 0.0
    layers: dict[str, Any] = {}
    for layer in board.layers:
        if layer.copper is not None:
            properties: dict[str, Any] = {"area_mm2": layer.copper.area}
            properties |= {"file": files.copper_paths[board.copper_layers.index(layer)].name} if files else {}
        else:
            properties = {"permittivity": layer.permittivity, "loss_tangent": layer.loss_tangent}
        if layer.copper is not None or not files:
            layers[_to_printable(layer.name)] = properties | ({} if files else {"thickness_mm": layer.thickness_mm})
    hole_counts = Counter(f"{'plated' if h.is_plated else 'bare'} {h.diameter_mm:.3g} mm" for h in board.holes)
    pads: dict[str, Any] = {}
    for pad in sorted(board.pads, key=lambda pad: (pad.name, -max(shape.area for shape in pad.shapes.values()))):
        position = f"({pad.position[0]:.6g}, {pad.position[1] * board.y_sign + 0.0:.6g})"
        pads.setdefault(_to_printable(pad.name), _to_printable(f"{position} {pad.net}".strip()))
    return {
        "format": "Gerber" if files else "KiCad",
        "size_mm": np.ptp(corners_mm, axis=0).round(4).tolist(),
        "min_mm": corners_mm[0].tolist(),
        "max_mm": corners_mm[1].tolist(),
        "layers": layers,
        "holes": dict(sorted(hole_counts.items())),
        "components": {
            reference: _to_printable(value)
            for reference, value in sorted(board.component_values.items())
            if re.fullmatch(r"[RCL]\d+", reference)
        },
        "pads": pads,
    } | ({"scene": _format_board_scene(path, board, files)} if board.copper_layers else {})


def draw_cad_file(path: Path) -> "Figure":
    """Return a figure of each copper layer of a board, or of the parts of a 3D file."""
    from emsim.visualisation.cad_plot import draw_circuit_board, draw_parts  # Matplotlib is slow to import

    if path.suffix.lower() in PART_FILE_SUFFIXES:
        part_file = _read_closed_parts(path)
        return draw_parts(part_file.parts, part_file.unit_mm, path.name)
    return draw_circuit_board(_read_board(path)[0], path.name)


def _to_printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))


def _read_closed_parts(path: Path) -> PartFile:
    """Return the parts, with each surface that is closed by itself as a solid. Reject a STEP file without a solid."""
    part_file, parts = read_parts(path), []
    for part in part_file.parts:
        parts.append(part)
        if not part.is_solid and not part.is_optional:
            with suppress(InputError):
                parts[-1] = Part(part.names, *close_parts(path, (part,)), is_solid=True)
    if path.suffix.lower() in STEP_SUFFIXES and not any(part.is_solid for part in parts):
        parts = [Part(("surfaces",), *close_parts(path, tuple(parts)), is_solid=True)]
    return PartFile(parts, part_file.unit_mm)


def _describe_parts(path: Path) -> dict[str, Any]:
    from emsim.geometry.surface import compute_mass_properties  # imports Numba

    part_file = _read_closed_parts(path)
    unit_mm, suffix = part_file.unit_mm or 1, "_mm" if part_file.unit_mm else ""
    vertices = np.concatenate([part.vertices for part in part_file.parts]) * unit_mm
    parts, materials = {}, {}
    for part in part_file.parts:
        name = _to_printable(part.names[0])
        volume = compute_mass_properties(part.vertices * unit_mm, part.faces)[0]
        properties: dict[str, Any] = (
            {"volume" + suffix + "3" * bool(suffix): volume} if part.is_solid else {"open": True}
        )
        properties[f"size{suffix}"] = (np.ptp(part.vertices, axis=0) * unit_mm).round(6).tolist()
        other_names = [_to_printable(other_name) for other_name in part.names[1:]]
        parts[name if name not in parts else f"{name} (surface)"] = properties | (
            {"also_named": other_names} if other_names else {}
        )
        if not part.is_optional:
            materials[name] = name.lower() if name.lower() in BUILT_IN_MATERIALS else METAL
    item: dict[str, Any] = {"shape": "mesh", "path": str(path)} | ({} if part_file.unit_mm else {"unit": "mm"})
    item |= {"materials": materials} if len(materials) > 1 else {"material": next(iter(materials.values()))}
    checks = "the band, the materials and the unit" if "unit" in item else "the band and the materials"
    return {
        "declared_unit_mm": part_file.unit_mm or "none, so lengths are in the file's own unit",
        f"size{suffix}": np.ptp(vertices, axis=0).round(6).tolist(),
        f"min{suffix}": vertices.min(axis=0).round(6).tolist(),
        f"max{suffix}": vertices.max(axis=0).round(6).tolist(),
        "triangles": sum(len(part.faces) for part in part_file.parts),
        "parts": parts,
        "scene": _format_scene(f"Set {checks}, and add [[ports]].", "objects", item),
    }


def _read_board(path: Path) -> tuple["CircuitBoard", "FabricationFiles | None"]:
    """Return a KiCad board, or the board that a Gerber or drill file forms with the files beside it."""
    import shapely

    from emsim.formats.boards import fabrication
    from emsim.formats.boards.excellon import read_excellon
    from emsim.formats.boards.kicad import read_kicad
    from emsim.formats.boards.model import CircuitBoard

    if path.suffix.lower() == _KICAD_SUFFIX:
        return read_kicad(path), None

    def read_files(files: fabrication.FabricationFiles) -> CircuitBoard:
        layers = [(None, "copper", _COPPER_MM, copper_path) for copper_path in files.copper_paths]
        return fabrication.read_gerber_board(
            layers, files.outline_path, [*map(fabrication.DrillSource, files.drill_paths)]
        )

    if (files := fabrication.find_fabrication_files(path)).copper_paths:
        try:
            return read_files(files), files
        except InputError as error:
            if error.location == str(path):
                raise
            _logger.warning("Only %s is read, because of %s", path.name, error)
    no_files = fabrication.FabricationFiles([], None, [])
    if not fabrication.is_gerber(path):
        if not (holes := read_excellon(path)[0]):
            raise InputError(str(path), "has no holes", "Name a Gerber file of the board instead.")
        extent = shapely.multipoints([hole.start for hole in holes]).buffer(max(hole.diameter_mm for hole in holes) + 1)
        return CircuitBoard([], extent.envelope, holes, []), no_files
    if fabrication.is_board_outline(path):
        return CircuitBoard([], fabrication.read_board_outline(path), [], []), no_files
    files = fabrication.FabricationFiles([path], None, [])
    return read_files(files), files


def _guess_port(board: "CircuitBoard") -> dict[str, Any]:
    """Return the first connector's signal pad, or else the point of the top copper that is nearest to the edge."""
    import shapely

    pads = [pad for pad in board.pads if pad.number == "1" and re.match(r"(J|X|P|CON\w*|SMA|RF)\d", pad.reference)]
    if pads := [pad for pad in pads if "GND" not in pad.net.upper()]:
        return {"pad": min(pad.name for pad in pads)}
    holes = shapely.multipoints(np.reshape([hole.start for hole in board.holes if hole.is_plated], (-1, 2)))
    islands = shapely.get_parts(board.copper_layers[0].copper)
    island = max(islands, key=lambda part: part.area * (0.1 if part.intersects(holes) else 1), default=board.outline)
    end = shapely.get_point(shapely.shortest_line(island, board.outline.boundary), 0)
    x, y = (island & end.buffer(2 * _FEED_INSET_MM)).point_on_surface().coords[0]
    return {"position_mm": [round(x, 3), round(y * board.y_sign, 3)]}


def _format_board_scene(path: Path, board: "CircuitBoard", files: "FabricationFiles | None") -> str:
    design: dict[str, Any] = {"kind": "pcb"}
    if files:
        dielectric_mm = round(_BOARD_MM / max(len(files.copper_paths) - 1, 1), 3)
        design["layers"] = []
        for copper_path in files.copper_paths:
            design["layers"].append({"material": "copper", "thickness_mm": _COPPER_MM, "path": str(copper_path)})
            design["layers"].append({"material": "fr4", "thickness_mm": dielectric_mm})
        design["layers"] = design["layers"][: max(len(design["layers"]) - 1, 2)]
        design |= {"outline": {"path": str(files.outline_path)}} if files.outline_path else {}
        design |= {"drills": [{"path": str(drill)} for drill in files.drill_paths]} if files.drill_paths else {}
    else:
        design["path"] = str(path)
    design["ports"] = [_guess_port(board)]
    checks = "The band, the stack-up and the port are guesses." if files else "The band and the port are guesses."
    remark = f"{checks} crop_min_mm and crop_max_mm crop the board to the antenna."
    return _format_scene(remark, "antennas", {f"design.{key}": value for key, value in design.items()})


def _format_scene(remark: str, list_name: str, keys: dict[str, Any]) -> str:
    lines = [f"{key} = {_format_value(value)}" for key, value in keys.items()]
    return f"\n# {remark}\n{_SCENE_HEADER}\n[[{list_name}]]\n" + "\n".join(lines) + "\n"


def _format_value(value: Any) -> str:
    """Return `value` as TOML with inline tables, which tomli_w writes only if they are short."""
    if isinstance(value, dict):
        keys = [tomli_w.dumps({key: 0}).removesuffix(" = 0\n") for key in value]
        return (
            "{ "
            + ", ".join(f"{key} = {_format_value(item)}" for key, item in zip(keys, value.values(), strict=True))
            + " }"
        )
    if isinstance(value, list):
        is_long = len(value) > 1 and isinstance(value[0], dict)
        items = [_format_value(item) for item in value]
        return "[\n    " + ",\n    ".join(items) + ",\n]" if is_long else f"[{', '.join(items)}]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").rstrip("\n")
