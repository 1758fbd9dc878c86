"""The cell sizes that aligned boxes and rectilinear plates of metal require, and the gaps between them."""

from collections.abc import Iterator, Sequence

import numpy as np

from emsim.core.constants import Floats
from emsim.fdtd.conductors.conductor import CONTACT_TOLERANCE_MM, Conductor
from emsim.fdtd.conductors.stitching import measure_stitched_sizes
from emsim.fdtd.grid import UNIT_STEPS
from emsim.fdtd.mesh.constraints import MIN_CELL_FRACTION, CellSizeConstraint
from emsim.fdtd.mesh.metal_faces import Spacing
from emsim.fdtd.settings import AccuracySettings
from emsim.geometry.plate import Plate
from emsim.scene.layout import Body


def get_aligned_metal_constraints(
    bodies: Sequence[Body], conductors: list[Conductor], settings: AccuracySettings
) -> Iterator[CellSizeConstraint]:
    """Yield the constraints that resolve the rims and corners of each box and rectilinear plate."""
    for body in bodies:
        if body.is_metal and isinstance(body.geometry, Plate) and body.geometry.is_rectilinear:
            yield from (
                (bounds, cell_mm, body.name) for bounds, cell_mm in _get_rim_constraints(body.geometry, settings)
            )
    for conductor in conductors:
        size_mm = float(np.diff(conductor.geometry.get_bounds(), axis=0).max())
        if size_mm <= CONTACT_TOLERANCE_MM or conductor.radius_mm or not conductor.is_aligned:
            continue
        if np.isfinite(conductor.extents).sum() < 2:  # an unbounded slab has no rim, and may be a film of any thickness
            continue
        # The smallest extent may collapse to a sheet. The middle extent is the width, which must be resolved.
        # Along the length, the field of an end extends over about one width.
        width_mm = np.sort(conductor.extents)[1]
        cell_mm = np.minimum(
            size_mm / settings.cells_along_metal,
            np.where(conductor.extents > width_mm, width_mm, width_mm / settings.cells_across_flat),
        )
        for corner in conductor.corners:
            yield np.array([corner, corner]), np.where(np.isfinite(corner), cell_mm, np.inf), conductor.name


def _get_rim_constraints(plate: Plate, settings: AccuracySettings) -> Iterator[tuple[Floats, Floats]]:
    """Refine only the cells beside a rectilinear plate's rims, which lie on mesh lines and are corrected."""
    max_cell_mm = plate.max_extent_mm / settings.cells_along_metal
    for axis in range(3):
        rim_positions_mm = plate.find_straight_edges(axis)
        rim_spacings_mm = np.diff(rim_positions_mm, prepend=-np.inf, append=np.inf)
        cell_sizes_mm = np.clip(
            np.minimum(rim_spacings_mm[:-1], rim_spacings_mm[1:]) / settings.cells_across_flat,
            MIN_CELL_FRACTION * plate.max_extent_mm,
            max_cell_mm,
        )
        for rim_mm, cell_mm in zip(rim_positions_mm, cell_sizes_mm, strict=True):
            yield np.full((2, 3), rim_mm), np.where(UNIT_STEPS[axis], cell_mm, np.inf)
    for face in plate.get_bounds():
        yield np.array([face, face]), np.where(UNIT_STEPS[plate.pose.normal_axis], max_cell_mm, np.inf)


def get_spacing_constraints(
    spacings: list[Spacing], conductors: list[Conductor], settings: AccuracySettings
) -> Iterator[CellSizeConstraint]:
    """Yield the constraints that divide each gap and strip into `cells_across_flat` cells, or fewer if it is narrow.

    The corrections at the rims are accurate for a single cell, so a cell below `MIN_CELL_FRACTION` of the conductor's
    size, and below the narrowest gap, would only shorten the time step. The cells normal to a strip are as small as
    those across it, since the fields of its two rims are not independent at a larger distance. At a gap, the size is
    that of the smaller conductor, and a pad that a via joins to a plane has the plane's size.
    """
    stitched_sizes_mm = measure_stitched_sizes(conductors)
    min_gap_mm = min((spacing.width_mm for spacing in spacings if spacing.is_gap), default=np.inf)
    for spacing in spacings:
        if spacing.conductor.radius_mm or spacing.other_conductor.radius_mm:
            continue
        size_mm = min(
            max(float(conductor.extents.max()), spacing.is_gap * stitched_sizes_mm.get(conductor, 0))
            for conductor in (spacing.conductor, spacing.other_conductor)
        )
        min_cell_mm = max(min(MIN_CELL_FRACTION * size_mm, min_gap_mm), CONTACT_TOLERANCE_MM)
        cell_count = np.clip(round(spacing.width_mm / min_cell_mm), 1, settings.cells_across_flat)
        is_refined_axis = UNIT_STEPS[spacing.axis] > 0
        if not spacing.is_gap:
            is_refined_axis[spacing.conductor.extents.argmin()] = True
        yield spacing.face_bounds, np.where(is_refined_axis, spacing.width_mm / cell_count, np.inf), spacing.name


def get_gap_constraints(spacings: list[Spacing]) -> Iterator[CellSizeConstraint]:
    """Yield the constraints that give each gap at least one cell, regardless of `mesh.cell_mm`."""
    for spacing in spacings:
        if spacing.is_gap:
            yield spacing.face_bounds, np.where(UNIT_STEPS[spacing.axis], spacing.width_mm, np.inf), spacing.name
