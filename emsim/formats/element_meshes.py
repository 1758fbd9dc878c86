"""Surface and volume meshes of Gmsh, Abaqus, Nastran and VTK, through meshio. Each group of cells is a part."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import redirect_stderr
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from emsim.core.constants import Floats, Integers
from emsim.core.errors import EmsimError, InputError, suggest_name
from emsim.core.extras import require_extra
from emsim.core.files import translate_read_errors
from emsim.formats.mesh_files import MAX_MESH_BYTES, Part, PartFile, require_triangle_count, require_valid_vertices
from emsim.formats.text_files import read_text, require_file_size

MESHIO_FORMATS = {".msh": "gmsh", ".inp": "abaqus", ".nas": "nastran", ".bdf": "nastran", ".vtu": "vtu", ".vtk": "vtk"}
MAX_GROUP_COUNT = 1000
_MEMORY_FACTOR = 12
_GROUP_ARRAYS = ("gmsh:physical", "nastran:ref", "material", "tissue", "label", "CellEntityIds")
_CELL_FACES: dict[str, list[tuple[int, ...]]] = {
    "triangle": [(0, 1, 2)],
    "quad": [(0, 1, 2, 3)],
    "tetra": [(0, 2, 1), (0, 1, 3), (1, 2, 3), (0, 3, 2)],
    "pyramid": [(0, 3, 2, 1), (0, 1, 4), (1, 2, 4), (2, 3, 4), (3, 0, 4)],
    "wedge": [(0, 2, 1), (3, 4, 5), (0, 1, 4, 3), (1, 2, 5, 4), (2, 0, 3, 5)],
    "hexahedron": [(0, 3, 2, 1), (4, 5, 6, 7), (0, 1, 5, 4), (1, 2, 6, 5), (2, 3, 7, 6), (3, 0, 4, 7)],
}
"""The faces of each type of cell, all with the same orientation. A cell of higher order starts with these corners."""

GroupKey = tuple[tuple[str, ...], int]
"""The names of a group, and the dimension of its cells."""


def read_element_mesh(path: Path, group_array: str | None = None) -> PartFile:
    """Return the boundary of each group of volume cells, and the triangles of each group of surface cells."""
    file_format = MESHIO_FORMATS[path.suffix.lower()]
    with translate_read_errors(path, f"a {file_format.replace('vtu', 'VTK').replace('vtk', 'VTK')} mesh"):
        require_file_size(path, MAX_MESH_BYTES, _MEMORY_FACTOR, "Export a coarser mesh, or only its surfaces.")
        if not path.stat().st_size:
            raise ValueError("it is empty")
        require_extra("mesh", "meshio")
        parts: list[Part] = []
        try:
            with redirect_stderr(io.StringIO()):  # meshio prints its warnings
                meshes = list(_read_meshes(path, file_format))
            for mesh, outer_names in meshes:
                parts += _build_parts(path, mesh, outer_names, group_array)
        except (EmsimError, OSError):
            raise
        except Exception as error:  # meshio checks little, so a damaged file raises any exception
            raise ValueError(str(error) or "its structure is invalid") from error
        if not parts:
            raise ValueError("it contains no surface or volume cells")
    return PartFile(parts)


def _read_meshes(path: Path, file_format: str) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """Yield each mesh of the file, and the name of its Abaqus part. `meshio.read` would exit on an error."""
    read = import_module(f"meshio.{file_format}").read
    if file_format == "abaqus":
        yield from ((read(io.StringIO(text)), names) for text, names in _split_abaqus_parts(read_text(path, "replace")))
    elif file_format == "nastran":
        text = read_text(path, "replace").upper()
        if not re.search(r"^ENDDATA", text, re.MULTILINE):
            raise ValueError("it is truncated, as it has no ENDDATA")
        if re.search(r"^INCLUDE", text, re.MULTILINE):
            raise ValueError("it includes other files")
        mesh = read(io.StringIO("BEGIN BULK\n" + text.rpartition("BEGIN BULK")[2] + "\nENDDATA\n"))
        if np.any(mesh.point_data.get("nastran:ref", 0)):
            raise ValueError("its grid points are in local coordinate systems")
        yield mesh, ()
    else:
        if file_format == "gmsh" and b"$EndElements" not in path.read_bytes():
            raise ValueError("it is truncated, as it has no $EndElements")
        yield read(str(path)), ()


def _split_abaqus_parts(text: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield the text and name of each part, in a form that meshio reads correctly.

    meshio keeps only the last *Node block, and assumes that each *Element block has a set with a name of its own.
    """
    text = re.sub(r"(?m)^(\*\*.*)?\n", "", text + "\n")
    if re.search(r"(?im)^\*include", text):
        raise ValueError("it includes other files")
    instances = [name.lower() for name in re.findall(r"(?im)^\*instance\b.*part\s*=\s*([^,\n]+)", text)]
    if re.search(r"(?im)^\*instance\b.*\n[^*]*[1-9]", text) or len(set(instances)) < len(instances):
        raise ValueError("it moves or repeats instances of parts; write it without parts and assemblies")
    block_indices = count()

    def name_element_block(match: re.Match[str]) -> str:
        options = dict(
            re.findall(
                r"(?i)(type|elset)\s*=\s*([^,]+)",
                re.sub(r"(?i)type|elset(?=\s*=)", lambda key: key[0].upper(), match[0]),
            )
        )
        element_type = re.sub(r"^(?:DC|AC|EMC)3D", "C3D", options.get("TYPE", "").strip().upper())
        return f"*ELEMENT, TYPE={element_type}, ELSET={options.get('ELSET', '').strip()}@{next(block_indices)}"

    for section in re.split(r"(?im)^(?=\*(?:part|assembly|instance|end (?:part|instance))\b)", text):
        blocks = re.findall(r"(?im)^\*(node|element|elset)[ \t]*((?:,.*)?\n(?:[^*].*\n)*)", section)
        if any(keyword.lower() == "element" for keyword, _ in blocks):
            nodes = "".join(body.partition("\n")[2] for keyword, body in blocks if keyword.lower() == "node")
            cells = "".join(f"*{keyword}{body}" for keyword, body in blocks if keyword.lower() != "node")
            name = re.match(r'(?i)\*(?:part|instance).*name\s*=\s*"?([^,"\n]+)', section)
            yield (
                f"*NODE\n{nodes}" + re.sub(r"(?im)^\*element.*", name_element_block, cells),
                (name[1],) if name else (),
            )


def _list_groups(path: Path, mesh: Any, group_array: str | None) -> Iterator[tuple[int, Integers, tuple[str, ...]]]:
    """Yield the index of a block of cells, the indices of one group's cells in it, and the group's names."""
    arrays = {
        name: [np.ravel(values) for values in blocks]
        for name, blocks in mesh.cell_data.items()
        if all(np.size(values) == len(block) for values, block in zip(blocks, mesh.cells, strict=True))
        if name != "gmsh:geometrical"
    }
    integer_names = [name for name, blocks in arrays.items() if all(np.all(values % 1 == 0) for values in blocks)]
    if group_array and group_array not in integer_names:
        remedy = suggest_name(group_array, integer_names) if integer_names else "Remove group_array."
        raise InputError(str(path), f"has no integer cell data '{group_array}'", remedy)
    array_name = group_array or next((name for name in (*_GROUP_ARRAYS, *integer_names) if name in integer_names), None)
    if array_name and not group_array and array_name not in _GROUP_ARRAYS and len(integer_names) > 1:
        cause = "has several integer arrays that could hold the groups"
        raise InputError(str(path), cause, f"Set group_array to one of: {', '.join(integer_names)}.")
    group_names = {(int(tag[0]), int(tag[1])): name for name, tag in mesh.field_data.items() if np.shape(tag) == (2,)}
    for block_index, block in enumerate(mesh.cells):
        if array_name:
            tags = arrays[array_name][block_index].astype(int)
            if len(unique_tags := np.unique(tags)) > MAX_GROUP_COUNT:
                raise InputError(str(path), f"has over {MAX_GROUP_COUNT} groups in '{array_name}'", "Set group_array.")
            for tag in unique_tags:
                name = group_names.get((tag, block.dim))
                yield block_index, np.flatnonzero(tags == tag), (name, str(tag)) if name else (str(tag),)
            continue
        # Sets may overlap. Cells that lie in the same sets form a group, which has their names from the smallest set.
        sets = {
            name: blocks[block_index]
            for name, blocks in sorted(
                mesh.cell_sets.items(), key=lambda item: ("@" in item[0], sum(map(len, item[1])))
            )
            if len(blocks) > block_index and np.ndim(blocks[block_index][:1]) == 1
        }
        memberships = np.zeros((len(block), len(sets) + 1), bool)
        for column, indices in enumerate(sets.values()):
            memberships[np.asarray(indices, int), column] = True
        patterns, pattern_indices = np.unique(memberships, axis=0, return_inverse=True)
        for index, pattern in enumerate(patterns):
            names = [name.partition("@")[0].strip('"') for name, is_in in zip(sets, pattern, strict=False) if is_in]
            yield block_index, np.flatnonzero(pattern_indices == index), tuple(dict.fromkeys(filter(None, names)))


def _build_parts(path: Path, mesh: Any, outer_names: tuple[str, ...], group_array: str | None) -> Iterator[Part]:
    points = np.zeros((len(mesh.points), 3))
    points[:, : mesh.points.shape[1]] = mesh.points
    faces_by_group: dict[GroupKey, list[Integers]] = defaultdict(list)
    for block_index, cell_indices, names in _list_groups(path, mesh, group_array):
        if (block := mesh.cells[block_index]).dim < 2:
            continue
        if (cell_type := block.type.rstrip("0123456789")) not in _CELL_FACES:
            raise ValueError(f"it has cells of the type {block.type}, which is not supported")
        require_valid_vertices(points, cells := block.data[cell_indices].astype(np.int64))
        faces = _list_cell_faces(points, cells, cell_type)
        faces_by_group[(*names, *outer_names) or ("mesh",), block.dim].append(faces)
    has_volumes = any(dimension == 3 for _, dimension in faces_by_group)
    for (names, dimension), face_blocks in faces_by_group.items():
        faces = np.concatenate(face_blocks)
        faces = _select_boundary_faces(faces) if dimension == 3 else faces
        triangles = np.concatenate([faces[:, :3], faces[faces[:, 3] >= 0][:, [0, 2, 3]]])
        require_triangle_count(path, len(triangles))
        vertex_indices, triangles = np.unique(triangles, return_inverse=True)
        if len(triangles):
            yield Part(names, points[vertex_indices], triangles, dimension == 3, has_volumes and dimension == 2)


def _list_cell_faces(points: Floats, cells: Integers, cell_type: str) -> Integers:
    """Return the faces as (face, 4), with -1 as the last corner of a triangle. Those of a volume cell face outwards.

    A quadrilateral starts at its lowest index, so that the two cells that share it split it along the same diagonal.
    """
    is_inverted: Any = np.zeros(len(cells), bool)
    if len(corner_lists := _CELL_FACES[cell_type]) > 1:
        centres = points[cells].mean(axis=1, keepdims=True)
        triples = [(corners[0], *corners[i : i + 2]) for corners in corner_lists for i in range(1, len(corners) - 1)]
        is_inverted = sum(np.linalg.det(points[cells[:, triple]] - centres) for triple in triples) < 0
    blocks = []
    for corners in corner_lists:
        faces = np.where(is_inverted[:, None], cells[:, corners[::-1]], cells[:, corners])
        faces = np.take_along_axis(faces, (faces.argmin(axis=1)[:, None] + np.arange(len(corners))) % len(corners), 1)
        blocks.append(np.pad(faces, ((0, 0), (0, 4 - len(corners))), constant_values=-1))
    return np.concatenate(blocks)


def _select_boundary_faces(faces: Integers) -> Integers:
    """Return the faces that belong to only one cell."""
    keys = np.sort(faces, axis=1)
    order = np.lexsort(keys.T)
    is_distinct = np.concatenate([[True], (keys[order[1:]] != keys[order[:-1]]).any(axis=1), [True]])
    return np.asarray(faces[order[is_distinct[1:] & is_distinct[:-1]]])


def write_element_mesh(path: Path, points: Floats, groups: Mapping[str, tuple[str, Integers]], suffix: str) -> None:
    """Write `groups`, each a type of cell and its cells, with their names and with numbers from 1."""
    import meshio

    file_format, blocks = MESHIO_FORMATS[suffix], list(groups.values())
    tags = [np.full(len(cells), index + 1, np.int32) for index, (_, cells) in enumerate(blocks)]
    mesh = meshio.Mesh(points, blocks)
    if file_format == "gmsh":
        mesh.cell_data = {"gmsh:physical": tags, "gmsh:geometrical": tags}
        mesh.field_data = {name: np.array([i + 1, mesh.cells[i].dim]) for i, name in enumerate(groups)}
        meshio.write(path, mesh, "gmsh22", binary=False, float_fmt=".9g")
        return
    if file_format == "abaqus":
        mesh.cell_sets = {
            name: [np.arange(len(cells) * (i == j)) for j, (_, cells) in enumerate(blocks)]
            for i, name in enumerate(groups)
        }
    else:
        mesh.cell_data = {"nastran:ref" if file_format == "nastran" else "material": tags}
    meshio.write(path, mesh, file_format)
