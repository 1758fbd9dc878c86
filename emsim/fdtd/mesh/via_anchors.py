"""The mesh lines that conductors ask for. The many vias that stitch ground planes together ask for almost none."""

from collections.abc import Iterator

import numpy as np

from emsim.core.constants import Floats
from emsim.fdtd.conductors.conductor import CONTACT_TOLERANCE_MM, Conductor
from emsim.fdtd.conductors.stitching import list_stitching_vias
from emsim.fdtd.mesh.grading import Anchor
from emsim.geometry.plate import Plate

_MIN_ROW_COUNT = 4


def get_conductor_anchors(conductors: list[Conductor], axis: int) -> Iterator[Anchor]:
    """Yield the positions along `axis` of the faces of metal.

    A row of stitching vias is a wall, which gets a line unless that would make a thin cell. So does the outer face of a
    foil in a stack of plates, since the corrections at the rims keep the thickness of a foil that lies on one line.
    """
    stitching_vias = {via for via in list_stitching_vias(conductors) if via.extents.argmax() != axis}
    foils = {
        conductor: conductor.corners[:, axis]
        for conductor in conductors
        if isinstance(plate := conductor.geometry, Plate) and plate.pose.normal_axis == axis
    }
    for conductor in conductors:
        if conductor not in stitching_vias:
            outer_face_mm = _find_outer_face_mm(conductor, foils) if conductor in foils else None
            for face_mm in conductor.get_face_coordinates(axis):
                yield Anchor(face_mm, face_mm != outer_face_mm, conductor.name)
    positions_mm, counts = np.unique(np.round([via.corners[0, axis] for via in stitching_vias], 6), return_counts=True)
    yield from (Anchor(position_mm, False, "a row of vias") for position_mm in positions_mm[counts >= _MIN_ROW_COUNT])


def _find_outer_face_mm(foil: Conductor, faces_by_plate: dict[Conductor, Floats]) -> float | None:
    """Return the face that looks away from the nearest parallel plate, or None if there is no such plate."""
    low_mm, high_mm = faces_by_plate[foil]
    other_lows_mm, other_highs_mm = np.array(list(faces_by_plate.values())).T
    gaps_mm = np.array([low_mm - other_highs_mm, other_lows_mm - high_mm])
    below_mm, above_mm = np.where(gaps_mm > CONTACT_TOLERANCE_MM, gaps_mm, np.inf).min(axis=1)
    if high_mm - low_mm <= CONTACT_TOLERANCE_MM or not high_mm - low_mm < min(below_mm, above_mm) / 2 < np.inf:
        return None
    return float(high_mm if below_mm < above_mm else low_mm)
