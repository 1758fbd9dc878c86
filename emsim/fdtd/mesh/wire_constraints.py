"""The cell sizes that wires, ports and loads require."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from emsim.core.constants import Floats
from emsim.fdtd.conductors.conductor import CONTACT_TOLERANCE_MM, Conductor
from emsim.fdtd.grid import UNIT_STEPS
from emsim.fdtd.mesh.constraints import CellSizeConstraint
from emsim.fdtd.settings import AccuracySettings
from emsim.geometry.base import find_overlaps, merge_bounds
from emsim.scene.ports import LumpedElement, Port

# A wire below this fraction of the largest conductor's size is a via, whose correction is valid in any cell.
_MAX_VIA_FRACTION = 0.1
# The ratios multiply the cell size that `cells_along_metal` sets. They trade cost for accuracy, and bias no result.
_OBLIQUE_CELL_RATIO = 2  # along the whole of an oblique wire that touches no other
_MAX_CELL_RATIO = 3  # at the ends of a slender aligned wire
_MAX_SLENDER_FRACTION = 1 / 16  # the radius per length above which the field varies over the whole cross-section
_MAX_MATCH_RATIO = 1.4
_CELL_RADII = 4  # cells of this many radii give factors near 1, and therefore the longest time step


def get_wire_constraints(conductors: list[Conductor], settings: AccuracySettings) -> Iterator[CellSizeConstraint]:
    """Yield the constraints that resolve the charge at the ends of each wire, and the steps of an oblique one.

    The corrections give a wire its radius in any cell, so its cross-section need not be resolved. The cells follow the
    wire's length or, if it is a short piece of a larger antenna, the length of that antenna's arm.
    """
    wires = [conductor for conductor in conductors if conductor.radius_mm]
    max_conductor_size_mm = max(
        (np.ptp(conductor.geometry.get_bounds(), axis=0).max() for conductor in conductors), default=0
    )
    all_corners = np.array([wire.corners for wire in wires])
    for wire, size_mm in zip(wires, _find_arm_sizes_mm(wires), strict=True):
        bounds, length_mm = wire.geometry.get_bounds(), _get_length_mm(wire)
        if size_mm < _MAX_VIA_FRACTION * max_conductor_size_mm:
            continue
        cell_mm = size_mm / settings.cells_along_metal
        if not wire.is_aligned:
            # A bend lies at the nearest node, so its error is of first order, and it needs smaller cells.
            padded_corners = wire.corners + np.array([[-CONTACT_TOLERANCE_MM], [CONTACT_TOLERANCE_MM]])
            is_isolated = np.count_nonzero(find_overlaps(all_corners, padded_corners)) == 1
            yield bounds, min(cell_mm * (_OBLIQUE_CELL_RATIO if is_isolated else 1), length_mm / 2), wire.name
            continue
        if (radius_mm := wire.radius_mm or 0) <= _MAX_SLENDER_FRACTION * size_mm:
            cell_mm = float(np.clip(_CELL_RADII * radius_mm, cell_mm, _MAX_CELL_RATIO * cell_mm))
        is_axial = np.arange(3) == wire.extents.argmax()
        for corner in wire.corners:
            cells_mm = np.where(is_axial, min(cell_mm, length_mm), cell_mm)
            yield np.where(is_axial, corner, bounds), np.where(np.isfinite(corner), cells_mm, np.inf), wire.name


def match_media_cells(constraints: Iterable[CellSizeConstraint], media_cell_mm: float) -> Iterator[CellSizeConstraint]:
    """Enlarge each cell of a wire that is only slightly below `media_cell_mm`, the smallest that the dielectrics need.

    A wire's lines run through the whole domain, so they would shorten the time step in tissue for little accuracy.
    """
    for bounds, cell_mm, name in constraints:
        yield (
            bounds,
            np.where(cell_mm * _MAX_MATCH_RATIO < media_cell_mm, cell_mm, np.maximum(cell_mm, media_cell_mm)),
            name,
        )


def _get_length_mm(wire: Conductor) -> float:
    """Return the length of the wire's axis, without the parts that continue through the domain's boundary."""
    return float(np.linalg.norm(np.diff(np.clip(wire.corners, *wire.geometry.get_bounds()), axis=0)))


def _find_arm_sizes_mm(wires: list[Conductor]) -> Floats:
    """Return the size of the arm of an antenna that each wire belongs to.

    It is the largest of the wire's length, the length of any wire that is nearer to it than half that length, and half
    the size of the group of wires that it touches, directly or through others.
    """
    bounds = np.array([wire.geometry.get_bounds() for wire in wires]).reshape(-1, 2, 3)
    lengths_mm, labels = np.array([_get_length_mm(wire) for wire in wires]), np.arange(len(wires))
    sizes_mm = lengths_mm.copy()
    for index, (low_mm, high_mm) in enumerate(bounds):
        distances_mm = np.maximum(bounds[:, 0] - high_mm, low_mm - bounds[:, 1]).max(axis=1)
        sizes_mm[index] = lengths_mm[distances_mm < lengths_mm / 2].max(initial=lengths_mm[index])
        labels[np.isin(labels, labels[distances_mm < CONTACT_TOLERANCE_MM])] = labels[index]
    for label in np.unique(labels):
        is_member = labels == label
        sizes_mm[is_member] = np.maximum(
            sizes_mm[is_member], np.ptp(merge_bounds(list(bounds[is_member])), axis=0).max() / 2
        )
    return sizes_mm


def get_lumped_element_constraints(
    lumped_elements: Mapping[str, LumpedElement], settings: AccuracySettings
) -> Iterator[CellSizeConstraint]:
    """Yield the constraints that resolve each coaxial opening, and the gap of each axis-aligned port or load."""
    for name, element in lumped_elements.items():
        if isinstance(element, Port) and element.outer_radius_mm:
            yield element.get_bounds(), element.conductor_spacing_mm / (settings.cells_across_flat + 1), name
        elif element.aligned_axis is not None:
            cell_mm = element.length_mm / settings.cells_across_flat
            yield element.get_bounds(), np.where(UNIT_STEPS[element.aligned_axis], cell_mm, np.inf), name


def get_lumped_gap_constraints(lumped_elements: Mapping[str, LumpedElement]) -> Iterator[CellSizeConstraint]:
    """Yield the constraints that give each port and each load at least one cell."""
    for name, element in lumped_elements.items():
        is_gap_axis = UNIT_STEPS[element.aligned_axis] if element.aligned_axis is not None else 1
        cell_mm = 0.95 ** (element.aligned_axis is None) * element.length_mm / np.abs(element.get_direction()).sum()
        yield element.get_bounds(), np.where(is_gap_axis, cell_mm, np.inf), name
