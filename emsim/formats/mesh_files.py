"""Closed surfaces from STL, OBJ and PLY files."""

import io
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from emsim.core.constants import Floats, Integers
from emsim.core.errors import InputError
from emsim.core.files import translate_read_errors
from emsim.core.machine import require_memory
from emsim.formats.ply import parse_ply
from emsim.formats.text_files import read_text, require_file_size

MAX_TRIANGLE_COUNT = 5_000_000
MAX_MESH_BYTES = 2**30
_MAX_COORDINATE = 1e10  # trimesh merges vertices as 64-bit multiples of 1e-8
_MEMORY_FACTOR = 6
_BYTES_PER_TRIANGLE = 800  # while the vertices are merged and the edges checked
_STL_HEADER_BYTES, _STL_TRIANGLE_BYTES = 84, 50


@dataclass(frozen=True, eq=False)
class Part:
    """A solid of a CAD file, or a group of a mesh file, as triangles."""

    names: tuple[str, ...]
    """Its own name, and then its other names and those of the assemblies that hold it, from the innermost."""
    vertices: Floats
    faces: Integers
    is_solid: bool
    """True if the triangles are closed and oriented. Other parts may be closed only together, or not at all."""
    is_optional: bool = False
    """True for a surface group of a volume mesh, which usually marks a boundary condition."""


@dataclass(frozen=True, eq=False)
class PartFile:
    parts: list[Part]
    unit_mm: float | None = None
    """The length unit that the file declares."""


def read_closed_surface(path: Path) -> tuple[Floats, Integers]:
    """Return the vertices and triangles. Vertices merge by position, regardless of texture seams and split normals."""
    with translate_read_errors(path, "an STL, OBJ or PLY surface"):
        if not (reader := {".stl": _read_stl, ".obj": _read_obj, ".ply": _read_ply}.get(path.suffix.lower())):
            raise InputError(str(path), "is not an STL, OBJ or PLY file", "Export it as one of those.")
        require_file_size(path, MAX_MESH_BYTES, _MEMORY_FACTOR, "Decimate it.")
        vertices, faces = reader(path)
        if not len(faces):
            raise ValueError("it contains no triangles")
        require_valid_vertices(vertices, faces)
    return close_surface(path, vertices, faces)


def require_valid_vertices(vertices: Floats, faces: Integers) -> None:
    if faces.min() < 0 or faces.max() >= len(vertices) or not (np.abs(vertices[faces]) < _MAX_COORDINATE).all():
        raise ValueError(f"a face has a vertex that is undefined, not finite, or over {_MAX_COORDINATE:g}")


def close_surface(
    path: Path | str, vertices: Floats, faces: Integers, reorient: bool = False
) -> tuple[Floats, Integers]:
    """Merge equal vertices, and raise InputError at the location `path` unless the triangles enclose a volume.

    With `reorient`, triangles that disagree with most of their shell are flipped instead of rejected.
    """
    import trimesh  # slow to import

    mesh = trimesh.Trimesh(vertices, faces)
    mesh.update_faces((mesh.faces != np.roll(mesh.faces, 1, axis=1)).all(axis=1))
    if not len(mesh.faces):
        raise InputError(str(path), "contains only degenerate triangles", "Export it again, in a smaller unit.")
    edges, edge_indices, edge_face_counts = np.unique(
        mesh.edges_sorted @ [len(mesh.vertices), 1], return_inverse=True, return_counts=True
    )
    if (boundary_edges := edges[edge_face_counts % 2 == 1]).size:
        position = ", ".join(f"{value:.4g}" for value in mesh.vertices[boundary_edges[0] // len(mesh.vertices)])
        cause = f"is an open surface: {len(boundary_edges):,} edges lie on holes, one of them at ({position})"
        raise InputError(str(path), cause, "Close the holes, so that it encloses a volume.")
    if np.bincount(edge_indices, directions := np.sign(np.diff(mesh.edges, axis=1))[:, 0]).any():
        if reorient:
            return close_surface(path, mesh.vertices, _orient_faces(mesh.faces, edge_indices, directions))
        cause = "has triangles that face inwards among others that face outwards"
        raise InputError(str(path), cause, "Unify its normals.")
    return np.asarray(mesh.vertices), np.asarray(mesh.faces)


def _orient_faces(faces: Integers, edge_indices: Integers, directions: Integers) -> Integers:
    """Flip the minority of each shell. `edge_indices` and `directions` describe the three sides of each triangle.

    In a graph with a node for each triangle and another for its flipped copy, two nodes are linked if they traverse a
    common edge in opposite directions. Each shell then has two components, one for each consistent orientation.
    """
    from scipy.sparse import coo_array  # slow to import
    from scipy.sparse.csgraph import connected_components

    face_count, (first, second) = len(faces), np.argsort(edge_indices, kind="stable").reshape(-1, 2).T
    neighbours = second // 3 + face_count * (directions[first] == directions[second])
    links = np.array([first // 3, neighbours])
    links = np.hstack([links, (links + face_count) % (2 * face_count)])
    graph = coo_array((np.ones(links.shape[1]), links), (2 * face_count,) * 2)
    labels = connected_components(graph, directed=False)[1].reshape(2, -1)
    votes = np.bincount(labels[0], minlength=labels.max() + 1)[labels] + labels / (2 * face_count)
    return np.where((votes[1] > votes[0])[:, None], faces[:, ::-1], faces)


def require_triangle_count(path: Path, triangle_count: int, max_count: int = MAX_TRIANGLE_COUNT) -> None:
    if triangle_count > max_count:
        cause = f"is too large for the limit of {MAX_TRIANGLE_COUNT:,} triangles"
        raise InputError(str(path), cause, "Decimate it.")
    require_memory(
        _BYTES_PER_TRIANGLE * min(triangle_count, MAX_TRIANGLE_COUNT), str(path), "its triangles", "Decimate it."
    )


def _read_stl(path: Path) -> tuple[Floats, Integers]:
    """Read a text or binary STL. Both may start with "solid", but a binary triangle count's last byte is not text."""
    from trimesh.exchange.stl import load_stl_binary

    with path.open("rb") as file:
        header = file.read(_STL_HEADER_BYTES)
        if len(header) < _STL_HEADER_BYTES or header[-1] >= ord("\t") or header.startswith(b"\xff\xfes\0"):
            return _read_text_stl(path)
        require_triangle_count(path, triangle_count := int.from_bytes(header[-4:], "little"))
        data, trailer = file.read(triangle_count * _STL_TRIANGLE_BYTES), file.read()
    if len(data) < triangle_count * _STL_TRIANGLE_BYTES:
        raise ValueError(f"it is truncated, with {len(data) // _STL_TRIANGLE_BYTES:,} of {triangle_count:,} triangles")
    # Padding and comments are ignored, unless the trailer has the size of more triangles or of a second STL file.
    has_triangle_size = len(trailer) % _STL_TRIANGLE_BYTES in (0, _STL_HEADER_BYTES % _STL_TRIANGLE_BYTES)
    if has_triangle_size and len(trailer) >= 4 * _STL_TRIANGLE_BYTES and len(set(trailer[:1000])) > 2:
        raise ValueError(f"it contains more than the {triangle_count:,} triangles that its header declares")
    mesh_arrays = load_stl_binary(io.BytesIO(header + data))
    return mesh_arrays.get("vertices", np.empty((0, 3))), mesh_arrays.get("faces", np.empty((0, 3), int))


def _read_text_stl(path: Path) -> tuple[Floats, Integers]:
    text = read_text(path, errors="replace").lower()
    if not re.match(r"\s*solid", text):
        raise ValueError("it is neither a text STL nor a binary one")
    if not re.match(r"\s*end ?solid", text.rstrip("\0 \t\n").rpartition("\n")[2]):
        raise ValueError("it is truncated, as its last line is not endsolid")
    require_triangle_count(path, text.count("endloop"))
    coordinates = re.findall(r"\n[ \t]*vertex\s(.*)", text)
    values = np.fromstring(" ".join(coordinates).replace(",", "."), sep=" ")
    if values.size != 3 * len(coordinates) or len(coordinates) != 3 * text.count("endloop"):
        raise ValueError("a facet does not have three vertices of three coordinates")
    return values.reshape(-1, 3), np.arange(len(coordinates)).reshape(-1, 3)


def _read_obj(path: Path) -> tuple[Floats, Integers]:
    """Read an OBJ file. A negative index is relative to its line; trimesh wrongly counts from the file's end."""
    text = "\n" + re.sub(r"#.*|\\[ \t]*\n", " ", read_text(path, errors="replace"))
    require_triangle_count(path, text.count("\nf"))
    require_triangle_count(path, text.count("\nv ") // 3)
    vertex_blocks, index_blocks, polygon_sizes, vertex_count = [np.empty((0, 3))], [np.empty(0, np.int64)], [], 0
    for block in re.finditer(r"(?:\n[ \t]*v[ \t].*)++|((?:\n[ \t]*f[ \t].*)++)", text):
        if block[1]:
            index_text = re.sub(r"/\S*|f", "", block[1])
            indices = np.fromstring(index_text, np.int64, sep=" ")
            index_blocks.append(np.where(indices < 0, indices + vertex_count, indices - 1))
            polygon_sizes += [len(line.split()) for line in index_text[1:].split("\n")]
        else:
            lines = block[0][1:].replace(",", ".").split("\n")
            vertex_blocks.append(np.loadtxt(lines, usecols=(1, 2, 3), ndmin=2))
            vertex_count += len(lines)
    return np.concatenate(vertex_blocks), _triangulate_polygons(
        path, np.concatenate(index_blocks), np.array(polygon_sizes, np.int64)
    )


def _read_ply(path: Path) -> tuple[Floats, Integers]:
    try:
        vertices, indices, polygon_sizes = parse_ply(
            path.read_bytes(), partial(require_triangle_count, path, max_count=3 * MAX_TRIANGLE_COUNT)
        )
    except (LookupError, OverflowError) as error:
        raise ValueError(f"its header or data is invalid: {error}") from error
    return vertices, _triangulate_polygons(path, indices, polygon_sizes)


def _triangulate_polygons(path: Path, indices: Integers, polygon_sizes: Integers) -> Integers:
    """Triangulate each polygon as a fan. Outside a concave polygon, triangles of opposite orientation cancel."""
    if np.any(polygon_sizes < 3) or polygon_sizes.sum() != len(indices):
        raise ValueError("a face has fewer than three vertices; it may be truncated")
    require_triangle_count(path, triangle_count := int((triangle_counts := polygon_sizes - 2).sum()))
    apex_offsets = np.repeat(np.cumsum(polygon_sizes) - polygon_sizes, triangle_counts)
    second_vertex_offsets = (
        np.arange(triangle_count) + 2 * np.repeat(np.arange(len(polygon_sizes)), triangle_counts) + 1
    )
    return np.asarray(indices[np.column_stack([apex_offsets, second_vertex_offsets, second_vertex_offsets + 1])])
