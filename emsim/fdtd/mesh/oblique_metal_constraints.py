"""The cell sizes that curved and oblique metal requires."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, permutations
from typing import TYPE_CHECKING

import numpy as np

from emsim.core.constants import Floats
from emsim.fdtd.conductors.conductor import CONTACT_TOLERANCE_MM, MAX_FOIL_FRACTION, Conductor
from emsim.fdtd.conductors.sheets import measure_clearance_mm
from emsim.fdtd.grid import UNIT_STEPS
from emsim.fdtd.mesh.aligned_metal_constraints import get_aligned_metal_constraints
from emsim.fdtd.mesh.constraints import MIN_CELL_FRACTION, CellSizeConstraint
from emsim.fdtd.settings import AccuracySettings
from emsim.geometry.base import merge_bounds
from emsim.geometry.plate import Plate
from emsim.geometry.pose import find_aligned_axis
from emsim.geometry.shapes import Cylinder, Ellipsoid, Sphere
from emsim.scene.layout import Body

if TYPE_CHECKING:
    from emsim.geometry.mesh_features import MeshFeatures


def get_oblique_metal_constraints(
    bodies: Sequence[Body], conductors: list[Conductor], settings: AccuracySettings
) -> Iterator[CellSizeConstraint]:
    """Yield the constraints that resolve each curved or oblique conductor other than a wire."""
    plate_bodies = _list_recognised_plates(bodies, conductors)
    yield from get_aligned_metal_constraints(plate_bodies, [], settings)
    for body in (*bodies, *plate_bodies):
        if (
            body.is_metal
            and isinstance(body.geometry, Plate)
            and not (body.geometry.is_rectilinear or _is_long_prism(body.geometry))
        ):
            yield from (
                (bounds, cell_mm, body.name) for bounds, cell_mm in _get_outline_constraints(body.geometry, settings)
            )
    for conductor in conductors:
        if (
            conductor.radius_mm
            or conductor.is_aligned
            or (isinstance(conductor.geometry, Plate) and not _is_long_prism(conductor.geometry))
        ):
            continue
        if (features := conductor.mesh_features) and features.is_rectilinear:
            constraints = _get_flat_face_constraints(conductor, settings)
        elif features and conductor.is_foil_mesh:
            constraints = _get_foil_constraints(conductor, features, settings)
        else:
            constraints = _get_solid_constraints(conductor, settings)
        yield from ((bounds, cell_mm, conductor.name) for bounds, cell_mm in constraints)


def _is_long_prism(plate: Plate) -> bool:
    """Return whether a curved outline is extruded along an axis by more than its size, so that it is a rod or tube."""
    return plate.pose.normal_axis is not None and not plate.is_rectilinear and plate.thickness_mm > plate.max_extent_mm


def _list_recognised_plates(bodies: Sequence[Body], conductors: list[Conductor]) -> list[Body]:
    """Return a body for each plate that was given as another shape. Coplanar ones are merged, to reveal their slots."""
    plates: list[tuple[Body, Plate]] = []
    for conductor in conductors:
        body, plate = bodies[conductor.body_index], conductor.geometry
        if isinstance(plate, Plate) and not isinstance(body.geometry, Plate):
            for index, (other_body, other_plate) in enumerate(plates):
                if merged_plate := other_plate.merge_coplanar(plate):
                    plates[index] = other_body, merged_plate
                    break
            else:
                plates.append((body, plate))
    return [replace(body, geometry=plate) for body, plate in plates]


def _get_solid_constraints(conductor: Conductor, settings: AccuracySettings) -> Iterator[tuple[Floats, Floats | float]]:
    """Resolve a solid's curvature. Its sharp edges, at which the conformal method has a lower order, need more."""
    geometry, features = conductor.geometry, conductor.mesh_features
    size_mm, extrusion_axis = float(np.ptp(geometry.get_bounds(), axis=0).max()), None
    width_mm, is_smooth = float(geometry.get_feature_sizes().min()), isinstance(geometry, Sphere | Ellipsoid)
    if isinstance(geometry, Ellipsoid):  # a flat one needs no cells across its thickness
        width_mm = 2 * float(np.median(geometry.radii_mm))
    elif isinstance(geometry, Cylinder):
        width_mm, extrusion_axis = 2 * geometry.radius_mm, find_aligned_axis(geometry.get_direction_and_length()[0])
    elif isinstance(geometry, Plate):
        extrusion_axis = geometry.pose.normal_axis
    elif features:
        # The width of a wall is the size of its cross-section, and that of a rod is twice its mean thickness.
        width_mm = float(np.median(conductor.extents)) if features.is_shell else 2 * features.mean_thickness_mm
        is_smooth, extrusion_axis = not features.has_sharp_edges, features.extrusion_axis
    smooth_cell_mm = min(size_mm / settings.cells_along_metal, width_mm / settings.cells_across_oblique)
    edge_cell_mm = size_mm / settings.cells_along_oblique
    if extrusion_axis is None:
        yield conductor.corners, smooth_cell_mm if is_smooth else min(smooth_cell_mm, edge_cell_mm)
        return
    is_axial = UNIT_STEPS[extrusion_axis] > 0
    yield conductor.corners, np.where(is_axial, np.inf, smooth_cell_mm)
    for face_mm in conductor.get_face_coordinates(extrusion_axis):
        yield np.full((2, 3), face_mm), np.where(is_axial, min(edge_cell_mm, 2 * smooth_cell_mm), np.inf)


def _get_foil_constraints(
    conductor: Conductor, features: "MeshFeatures", settings: AccuracySettings
) -> Iterator[tuple[Floats, Floats | float]]:
    """Give a curved foil the cells of a plate with the same area and perimeter, and resolve its slots."""
    from emsim.geometry.mesh_features import cast_rays  # imports Numba

    size_mm = float(conductor.extents.max())
    segments, directions, _ = features.find_rims(2 * features.mean_thickness_mm)
    lengths_mm = np.linalg.norm(segments[:, 1] - segments[:, 0], axis=1)
    hydraulic_diameter_mm = 4 * features.areas.sum() / lengths_mm.sum() if len(segments) else np.inf
    cell_mm = min(size_mm / settings.cells_along_oblique, hydraulic_diameter_mm / settings.cells_across_oblique)
    yield conductor.corners, cell_mm
    if len(segments):
        origins = segments.mean(axis=1) + features.mean_thickness_mm * directions  # clear of a bevelled rim
        widths_mm = cast_rays([conductor.geometry], origins, directions, 2 * cell_mm) + features.mean_thickness_mm
        if (is_slot := np.isfinite(widths_mm)).any():
            slot_cell_mm = max(float(np.median(widths_mm[is_slot])) / 2, MIN_CELL_FRACTION * size_mm)
            yield merge_bounds(list(segments[is_slot])), slot_cell_mm


def _get_flat_face_constraints(
    conductor: Conductor, settings: AccuracySettings
) -> Iterator[tuple[Floats, Floats | float]]:
    """Refine the cells beside the faces of a rectilinear mesh. The two faces of a foil count as one."""
    size_mm = float(conductor.extents.max())
    for axis in range(3):
        faces_mm = conductor.get_face_coordinates(axis)
        distances_mm = np.abs(faces_mm - faces_mm[:, None])
        spacings_mm = np.where(distances_mm > MAX_FOIL_FRACTION * size_mm, distances_mm, np.inf).min(1, initial=np.inf)
        for face_mm, spacing_mm in zip(faces_mm, spacings_mm, strict=True):
            cell_mm = min(size_mm / settings.cells_along_metal, spacing_mm / settings.cells_across_flat)
            yield np.full((2, 3), face_mm), np.where(UNIT_STEPS[axis], cell_mm, np.inf)


def _get_outline_constraints(plate: Plate, settings: AccuracySettings) -> Iterator[tuple[Floats, Floats | float]]:
    """Refine the cells along an oblique outline, and refine them further at narrow features."""
    cell_mm = min(
        plate.max_extent_mm / settings.cells_along_oblique, plate.hydraulic_diameter_mm / settings.cells_across_oblique
    )
    yield from _refine_edges(plate, plate.get_bounds(), cell_mm)
    min_cell_mm = max(cell_mm / 3, MIN_CELL_FRACTION * plate.max_extent_mm)
    while cell_mm > min_cell_mm:
        narrow_features = plate.find_narrow_features(cell_mm * max(settings.cells_across_oblique / 2.5, 1.6))
        cell_mm = cell_mm / 2**0.5
        for feature in narrow_features:
            yield from _refine_edges(plate, feature.get_bounds(), cell_mm)
    # A meshed slot is at least one cell wide, so the cell size must follow the slot's width.
    while cell_mm > CONTACT_TOLERANCE_MM and (slots := plate.find_uniform_slots(cell_mm := cell_mm / 2)):
        for slot in slots:
            yield from _refine_edges(plate, slot.get_bounds(), cell_mm)


def _refine_edges(plate: Plate, bounds: Floats, cell_mm: float) -> Iterator[tuple[Floats, Floats | float]]:
    """Refine the cells at the part of the outline within `bounds`. An edge on a mesh line needs none along itself."""
    if (normal_axis := plate.pose.normal_axis) is None:
        yield bounds, cell_mm
        return
    yield bounds, np.where(UNIT_STEPS[normal_axis], cell_mm, np.inf)
    edges = np.sort(plate.outline_edges, axis=1).round(7)
    edges = edges[np.all((edges[:, 0] <= bounds[1] + cell_mm) & (edges[:, 1] >= bounds[0] - cell_mm), axis=1)]
    for axis, other_axis in permutations(np.delete(range(3), normal_axis)):
        positions_mm = edges[:, :, other_axis]
        is_on_line = (np.ptp(positions_mm, axis=1) == 0) & np.isin(
            positions_mm[:, 0], plate.find_straight_edges(other_axis)
        )
        ranges_mm = np.clip(edges[~is_on_line, :, axis], *bounds[:, axis])
        for range_mm in _merge_ranges(ranges_mm, 2 * cell_mm):
            yield np.where(UNIT_STEPS[axis], range_mm[:, None], bounds), np.where(UNIT_STEPS[axis], cell_mm, np.inf)


def _merge_ranges(ranges_mm: Floats, min_gap_mm: float) -> Floats:
    """Return the union of `ranges_mm`, (range, end), without the gaps under `min_gap_mm`."""
    starts_mm, stops_mm = np.sort(ranges_mm, axis=0).T
    gap_indices = np.flatnonzero(starts_mm[1:] - stops_mm[:-1] >= min_gap_mm)
    return np.column_stack([[*starts_mm[:1], *starts_mm[gap_indices + 1]], [*stops_mm[gap_indices], *stops_mm[-1:]]])


def get_tilted_gap_constraints(conductors: list[Conductor]) -> Iterator[CellSizeConstraint]:
    """Yield the constraints that give each gap between two tilted plates, or beside a foil, at least one cell."""
    for conductor in conductors:
        if conductor.is_foil_mesh:
            yield from _get_foil_gap_constraints(conductor, conductors)
    tilted_plates = [
        (conductor.name, conductor.geometry)
        for conductor in conductors
        if isinstance(conductor.geometry, Plate) and conductor.geometry.pose.normal_axis is None
    ]
    for (name, plate), (other_name, other_plate) in combinations(tilted_plates, 2):
        if np.isfinite(distance_mm := measure_clearance_mm(plate, other_plate)):
            # A tilted sheet occupies the nodes within half a cell diagonal of it.
            diagonal_factor = np.abs(plate.pose.compute_normals(plate.sample_points())).sum(axis=1).max()
            overlap_bounds = (
                np.sort(np.concatenate([plate.get_bounds(), other_plate.get_bounds()]), axis=0)[1:3]
                + np.array([[-2], [2]]) * distance_mm
            )
            yield overlap_bounds, 0.95 * distance_mm / diagonal_factor, f"the gap between {name} and {other_name}"


def _get_foil_gap_constraints(foil: Conductor, conductors: list[Conductor]) -> Iterator[CellSizeConstraint]:
    """Resolve the median gap between a foil and the sheets that it faces, which may include itself."""
    from emsim.geometry.mesh_features import cast_rays  # imports Numba

    features, size_mm = foil.mesh_features, float(foil.extents.max())
    assert features
    is_face = features.thicknesses_mm < 2 * features.mean_thickness_mm
    origins, normals = features.centroids[is_face], features.normals[is_face]
    sheets = [other.geometry for other in conductors if other.is_foil_mesh or isinstance(other.geometry, Plate)]
    gaps_mm = cast_rays(sheets, origins, normals, size_mm / 4)
    if (is_gap := np.isfinite(gaps_mm) & (gaps_mm > features.mean_thickness_mm)).any():
        cell_mm = 0.95 * float(np.median(gaps_mm[is_gap] / np.abs(normals[is_gap]).sum(axis=1)))
        yield foil.corners, max(cell_mm, MIN_CELL_FRACTION * size_mm), f"the gap beside {foil.name}"
