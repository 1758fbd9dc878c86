"""Recognition of the vias that stitch planes together. Each shares its current with many others, so it may move to the
nearest node, even if another via lies there.
"""

from collections.abc import Iterator

import numpy as np
import shapely

from emsim.core.constants import Array, Integers, Mask
from emsim.fdtd.conductors.conductor import CONTACT_TOLERANCE_MM, Conductor
from emsim.geometry.plate import Plate

_MIN_STITCHING_COUNT = 8  # fewer vias on a plate may be the short circuit of a resonator, whose position matters


def list_stitching_vias(conductors: list[Conductor]) -> list[Conductor]:
    vias = [wire for wire in conductors if wire.radius_mm and wire.is_aligned]
    return [via for via, is_stitching in zip(vias, _find_stitching_vias(vias, conductors), strict=True) if is_stitching]


def remove_stitching_vias(conductors: list[Conductor]) -> list[Conductor]:
    stitching_vias = set(list_stitching_vias(conductors))
    return [conductor for conductor in conductors if conductor not in stitching_vias]


def measure_stitched_sizes(conductors: list[Conductor]) -> dict[Conductor, float]:
    """Return the largest extent of each plate, or of any plate that a via joins it to, in mm."""
    vias = [wire for wire in conductors if wire.radius_mm and wire.is_aligned]
    joints = {plate: indices[is_joined] for plate, indices, _, is_joined in _list_crossings(vias, conductors)}
    via_sizes_mm = np.zeros(len(vias))
    for plate, indices in joints.items():
        np.maximum.at(via_sizes_mm, indices, plate.extents.max())
    return {plate: float(via_sizes_mm[indices].max(initial=plate.extents.max())) for plate, indices in joints.items()}


def _list_crossings(
    vias: list[Conductor], conductors: list[Conductor]
) -> Iterator[tuple[Conductor, Integers, Array, Mask]]:
    """Yield each aligned plate, with the vias that cross its plane: their indices, points, and whether they join it."""
    corners = np.reshape([via.corners for via in vias], (-1, 2, 3))
    via_axes = np.ptp(corners, axis=1).argmax(axis=1)
    for conductor in conductors:
        if isinstance(plate := conductor.geometry, Plate) and (normal_axis := plate.pose.normal_axis) is not None:
            low_mm, high_mm = conductor.corners[:, normal_axis] + (-CONTACT_TOLERANCE_MM, CONTACT_TOLERANCE_MM)
            is_crossing = (corners[:, 0, normal_axis] <= high_mm) & (corners[:, 1, normal_axis] >= low_mm)
            indices = np.flatnonzero(is_crossing & (via_axes == normal_axis))
            points = shapely.points(*plate.pose.project_to_plane(*corners[indices, 0].T))
            yield conductor, indices, points, shapely.dwithin(plate.outline, points, CONTACT_TOLERANCE_MM)


def _find_stitching_vias(vias: list[Conductor], conductors: list[Conductor]) -> Mask:
    """Return whether each via joins plates that all have many vias, and passes through no opening in another."""
    if len(vias) < _MIN_STITCHING_COUNT:
        return np.zeros(len(vias), bool)
    plate_counts, needs_anchor = np.zeros(len(vias), int), np.zeros(len(vias), bool)
    for conductor, indices, points, is_joined in _list_crossings(vias, conductors):
        assert isinstance(conductor.geometry, Plate)
        is_in_opening = ~is_joined & shapely.intersects(shapely.Polygon(conductor.geometry.outline.exterior), points)
        plate_counts[indices[is_joined]] += 1
        needs_anchor[indices[is_in_opening | (is_joined & (is_joined.sum() < _MIN_STITCHING_COUNT))]] = True
    return (plate_counts >= 2) & ~needs_anchor
