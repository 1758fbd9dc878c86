"""Recognition of the boxes and flat prisms among the shells of a triangle mesh."""

from weakref import WeakKeyDictionary

import numpy as np
import shapely

from emsim.core.constants import Floats, Integers
from emsim.geometry.base import Geometry
from emsim.geometry.plate import Plate
from emsim.geometry.pose import Pose, compute_perpendicular_basis, find_aligned_axis
from emsim.geometry.shapes import Box
from emsim.geometry.surface import Surface

DECIMAL_COUNT = 5
"""Coordinates in mm are rounded to this many decimals, which removes the error of a file's single precision."""

_MAX_SHELL_COUNT = 500
_MAX_SHEET_COUNT = 16
_TOLERANCE_MM = 1e-4

_parts_by_surface = WeakKeyDictionary[Surface, dict[str, list[Geometry]]]()


def split_surface(surface: Surface, material: str) -> list[Geometry]:
    """Return the shells of `surface`, each as a box, a plate or a mesh. A surface with a cavity is not split.

    The result is cached for as long as `surface` exists.
    """
    parts_by_material = _parts_by_surface.setdefault(surface, {})
    if material not in parts_by_material:
        parts_by_material[material] = _find_parts(surface, material)
    return parts_by_material[material] or [surface]


def _find_parts(surface: Surface, material: str) -> list[Geometry]:
    """Return no parts if `surface` stays whole, because a reference to it would keep its cache entry alive."""
    from scipy.sparse import coo_array  # slow to import
    from scipy.sparse.csgraph import connected_components

    vertices, faces = surface.vertices, surface.faces
    graph = coo_array((np.ones(faces.size), (faces.ravel(), np.roll(faces, 1, axis=1).ravel())), (len(vertices),) * 2)
    shell_indices = np.unique(connected_components(graph, directed=False)[1][faces[:, 0]], return_inverse=True)[1]
    volumes = np.bincount(shell_indices, np.linalg.det(vertices[faces] - vertices.mean(axis=0)))
    if len(volumes) > _MAX_SHELL_COUNT or volumes.min() * volumes.max() <= 0:
        return []
    parts: list[Geometry] = []
    for shell_index in range(len(volumes)):
        vertex_indices, shell_faces = np.unique(faces[shell_indices == shell_index], return_inverse=True)
        shell_vertices = vertices[vertex_indices]
        if part := _recognise_prism(shell_vertices, shell_faces, material):
            parts.append(part)
        elif len(volumes) > 1:
            parts.append(Surface(shell_vertices, shell_faces))
    return parts


def split_flat_sheets(vertices: Floats, faces: Integers) -> list[Plate]:
    """Return a plate of no thickness for each plane of an open surface, or none if the surface is curved."""
    triangles, sheets = vertices[faces], list[Plate]()
    while len(triangles) and len(sheets) < _MAX_SHEET_COUNT:
        area_vectors = np.cross(*np.diff(triangles, axis=1).swapaxes(0, 1))
        if not (areas := np.linalg.norm(area_vectors, axis=1)).any():
            return sheets
        normal, origin = area_vectors[areas.argmax()] / areas.max(), triangles[areas.argmax(), 0]
        is_in_plane = np.abs((triangles - origin) @ normal).max(axis=1) < _TOLERANCE_MM
        axis = find_aligned_axis(normal)
        axes = np.column_stack([*compute_perpendicular_basis(normal), normal])
        axes = axes if axis is None else np.roll(np.eye(3), axis + 1, axis=0)
        points = (triangles[is_in_plane] @ axes).round(12 if axis is None else DECIMAL_COUNT) + 0.0
        outline = shapely.union_all(shapely.buffer(shapely.polygons(points[..., :2]), 0))
        sheets.append(Plate(outline.simplify(_TOLERANCE_MM / 10), (points[0, 0, 2],) * 2, Pose(np.zeros(3), axes)))
        triangles = triangles[~is_in_plane]
    return [] if len(triangles) else sheets


def _recognise_prism(vertices: Floats, faces: Integers, material: str) -> Box | Plate | None:
    """Return the shell as a box, or as a plate if it is an extrusion that is flat or has only aligned faces."""
    area_vectors = np.cross(*np.diff(vertices[faces], axis=1).swapaxes(0, 1))
    areas = np.linalg.norm(area_vectors, axis=1)
    # The normal of a prism is an eigenvector of Σ A n nᵀ over its triangles.
    for normal in np.linalg.eigh(area_vectors.T @ (area_vectors / np.maximum(areas, 1e-30)[:, None]))[1].T[::-1]:
        heights = vertices @ normal
        is_top = heights > heights.max() - _TOLERANCE_MM
        if is_top.all() or not np.all(is_top | (heights < heights.min() + _TOLERANCE_MM)):
            continue
        axis = int(np.abs(normal).argmax())
        if is_aligned := np.ptp(vertices[is_top, axis]) < _TOLERANCE_MM:
            axes = np.roll(np.eye(3), axis + 1, axis=0)
        else:
            axes = np.column_stack([*compute_perpendicular_basis(normal), normal])
        points = (vertices @ axes).round(DECIMAL_COUNT if is_aligned else 12) + 0.0
        top, bottom = (
            shapely.union_all(shapely.make_valid(shapely.polygons(points[faces[mask[faces].all(axis=1)], :2])))
            for mask in (is_top, ~is_top)
        )
        outline = shapely.simplify(top.buffer(0), _TOLERANCE_MM / 10)
        # Triangles that overlap, as in a fan over a concave polygon, do not cover their union.
        is_covered = abs(areas[is_top[faces].all(axis=1)].sum() / 2 - outline.area) < _TOLERANCE_MM * outline.length
        if not is_covered or (outline ^ bottom.buffer(0)).area > _TOLERANCE_MM * outline.length:
            continue
        plate = Plate(outline, (points[:, 2].min(), points[:, 2].max()), Pose(np.zeros(3), axes))
        if plate.is_rectilinear and outline.equals(outline.envelope):
            min_mm, max_mm = plate.get_bounds()
            return Box(material=material, min_mm=tuple(min_mm), max_mm=tuple(max_mm))
        if plate.thickness_mm < plate.hydraulic_diameter_mm / 2:
            return plate
    return None
