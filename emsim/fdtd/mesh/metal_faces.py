"""The gaps and strips between the axis-aligned faces of metal, whether boxes, plates or cuts create those faces."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely

from emsim.core.constants import Floats
from emsim.fdtd.conductors.conductor import CONTACT_TOLERANCE_MM, Conductor
from emsim.fdtd.conductors.cuts import Cut
from emsim.fdtd.mesh.constraints import MIN_CELL_FRACTION
from emsim.geometry.plate import Plate
from emsim.geometry.shapes import Box


class _Face(NamedTuple):
    """A rectangle or segment of a conductor's surface, whose outward normal has `sign` along `axis`."""

    axis: int
    sign: int
    bounds: Floats
    conductor: Conductor
    cut_description: str = ""


@dataclass(frozen=True, eq=False)
class Spacing:
    """The distance along `axis` from a face to the nearest opposite face, across a gap or through a strip."""

    axis: int
    face_bounds: Floats
    width_mm: float
    is_gap: bool
    conductor: Conductor
    other_conductor: Conductor
    name: str


def find_spacings(conductors: list[Conductor], cuts: list[Cut]) -> Iterator[Spacing]:
    """Yield the narrowest gap and the narrowest strip at each plane that contains a face."""
    all_faces = [face for conductor in conductors for face in _list_conductor_faces(conductor)]
    all_faces += [face for cut in cuts for face in _list_cut_faces(cut)]
    for axis in range(3):
        faces = [face for face in all_faces if face.axis == axis and np.isfinite(face.bounds[0, axis])]
        narrowest: dict[tuple[bool, float, float], Spacing] = {}
        for face, other_face, width_mm, is_gap in _pair_faces(faces, axis):
            plane_mm = 0.0 if is_gap else face.bounds[0, face.conductor.extents.argmin()]
            key = is_gap, face.bounds[0, axis], plane_mm
            if key not in narrowest or width_mm < narrowest[key].width_mm:
                name = _describe_gap(face, other_face) if is_gap else face.conductor.name
                narrowest[key] = Spacing(
                    axis, face.bounds, width_mm, is_gap, face.conductor, other_face.conductor, name
                )
        yield from narrowest.values()


def _pair_faces(faces: list[_Face], axis: int) -> Iterator[tuple[_Face, _Face, float, bool]]:
    """Yield each face, the nearest opposite face in front of it or behind it, their distance, and whether in front.

    Faces of two conductors are opposite if their lateral offset is at most their distance. Faces of one conductor must
    overlap by `MIN_CELL_FRACTION` of its size, so that a minute notch or spur does not set the time step.
    """
    bounds = np.array([face.bounds for face in faces]).reshape(-1, 2, 3)
    signs, conductor_ids = np.array([face.sign for face in faces]), np.array([id(face.conductor) for face in faces])
    lateral_bounds = np.ascontiguousarray(np.delete(bounds, axis, axis=2).transpose(1, 2, 0))
    for index, face in enumerate(faces):
        distances_mm = face.sign * (bounds[:, 0, axis] - face.bounds[0, axis])
        low, high = lateral_bounds[..., index, None]
        overlaps_mm = np.minimum(high, lateral_bounds[1]) - np.maximum(low, lateral_bounds[0])
        is_same = conductor_ids == conductor_ids[index]
        is_opposite = (signs != face.sign) & (-overlaps_mm.min(axis=0) <= np.abs(distances_mm))
        is_opposite &= ~is_same | (
            (overlaps_mm.min(axis=0) >= -CONTACT_TOLERANCE_MM)
            & (overlaps_mm.max(axis=0) > MIN_CELL_FRACTION * _get_size_mm(face.conductor))
        )
        # The smallest extent of a conductor is its thickness, which the mesh may reduce to a sheet.
        has_strip = is_same & (axis != face.conductor.extents.argmin())
        for is_gap, widths_mm in ((True, distances_mm), (False, -distances_mm * has_strip)):
            if len(indices := np.flatnonzero(is_opposite & (widths_mm > CONTACT_TOLERANCE_MM))):
                nearest_index = indices[widths_mm[indices].argmin()]
                yield face, faces[nearest_index], float(widths_mm[nearest_index]), is_gap


def _describe_gap(face: _Face, other_face: _Face) -> str:
    lower, upper = (face.conductor.name, other_face.conductor.name)[:: face.sign]
    if lower == upper:
        return face.cut_description or other_face.cut_description or lower
    return f"the gap between {lower} and {upper}"


def _get_size_mm(conductor: Conductor) -> float:
    return float(np.ptp(conductor.geometry.get_bounds(), axis=0).max())


def _get_side_bounds(bounds: Floats, side: int, axis: int) -> Floats:
    return np.where(np.arange(3) == axis, bounds[side], bounds)


def _list_conductor_faces(conductor: Conductor) -> Iterator[_Face]:
    """Yield the faces of a box or an aligned wire, or the two sides and the straight rims of an aligned plate."""
    geometry, axes = conductor.geometry, [0, 1, 2] if conductor.is_aligned else []
    if isinstance(geometry, Plate) and geometry.pose.normal_axis is not None:
        axes = [geometry.pose.normal_axis]
        yield from _list_rim_faces(conductor, geometry, geometry.pose.normal_axis)
    for axis in axes:
        for side in (0, 1):
            yield _Face(axis, 2 * side - 1, _get_side_bounds(conductor.corners, side, axis), conductor)


def _list_rim_faces(conductor: Conductor, plate: Plate, normal_axis: int) -> Iterator[_Face]:
    """Yield the rims of `plate` that get mesh lines."""
    rim_positions_mm = [plate.find_straight_edges(axis) for axis in range(3)]
    for ring in shapely.get_rings(shapely.orient_polygons(shapely.simplify(plate.outline, 1e-8))):
        points = shapely.get_coordinates(ring)
        vertices = plate.pose.to_world(np.insert(points, 2, 0, axis=1)).round(7)
        steps = np.diff(points, axis=0)
        normals = np.column_stack([steps[:, 1], -steps[:, 0]]) @ plate.pose.axes[:, :2].T  # the metal is on the left
        for axis in range(3):
            positions_mm = vertices[:, axis]
            is_rim = (positions_mm[:-1] == positions_mm[1:]) & np.isin(positions_mm[1:], rim_positions_mm[axis])
            for index in np.flatnonzero(is_rim):
                bounds = np.sort(vertices[index : index + 2], axis=0)
                bounds[:, normal_axis] = conductor.corners[:, normal_axis]
                yield _Face(axis, int(np.sign(normals[index, axis])), bounds, conductor)


def _list_cut_faces(cut: Cut) -> Iterator[_Face]:
    """Yield the faces that a box cuts into metal other than a wire."""
    if isinstance(cut.body.geometry, Box) and not cut.conductor.radius_mm:
        for axis in range(3):
            for side in (0, 1):
                if np.any(np.abs(cut.faces[axis] - cut.bounds[side, axis]) <= CONTACT_TOLERANCE_MM):
                    bounds = _get_side_bounds(cut.bounds, side, axis)
                    yield _Face(axis, 1 - 2 * side, bounds, cut.conductor, cut.description)
