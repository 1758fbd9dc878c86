"""The surface of metal after later dielectrics have cut it, by Boolean operations on triangle meshes."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import pyvista
import shapely
from manifold3d import CrossSection, Manifold, ManifoldError, Mesh64, OpType

from emsim.core.constants import Floats
from emsim.core.errors import InputError
from emsim.fdtd.conductors.conductor import CONTACT_TOLERANCE_MM
from emsim.geometry.plate import Plate
from emsim.geometry.pose import compute_perpendicular_basis
from emsim.geometry.shapes import Box, Cylinder, Ellipsoid, Sphere, Wire
from emsim.geometry.surface import Surface
from emsim.geometry.volume import Volume
from emsim.scene.layout import Body

_CIRCLE_SEGMENT_COUNT = 100
_SHEET_THICKNESS_MM = 4 * CONTACT_TOLERANCE_MM  # Boolean operations need a volume, which must survive a touching cut
_SIDE_SIGNS = np.array([[-1], [1]])


def subtract_cuts(metal: Body, dielectrics: Sequence[Body]) -> pyvista.PolyData:
    """Return the closed surface of `metal` minus `dielectrics`."""
    clip_bounds_mm = metal.geometry.get_bounds() + _SIDE_SIGNS
    solids = [_build_solid(body, clip_bounds_mm) for body in dielectrics]
    # Displaced copies remove the film that rounding would leave where a cut is flush with the metal's surface.
    shifts_mm = [CONTACT_TOLERANCE_MM * sign * axis for axis, sign in product(np.eye(3), (-1, 1))]
    cuts = [solid.translate(tuple(shift_mm)) for solid in solids for shift_mm in shifts_mm]
    remainder = Manifold.batch_boolean([_build_solid(metal, metal.geometry.get_bounds()), *cuts], OpType.Subtract)
    # The 3D view sorts whole triangles by depth, which fails for the long ones that a subtraction leaves.
    mesh = remainder.refine_to_length(float(np.ptp(clip_bounds_mm, axis=0).max()) / 20).to_mesh64()
    return pyvista.PolyData.from_regular_faces(np.array(mesh.vert_properties), np.array(mesh.tri_verts, np.int64))


def _build_solid(body: Body, clip_bounds_mm: Floats) -> Manifold:
    """Return `body` as a solid. Boxes and voxels, which may be unbounded, are clipped to `clip_bounds_mm`."""
    match geometry := body.geometry:
        case Box():
            return _build_box(np.clip(geometry.get_extended_bounds(), *clip_bounds_mm))
        case Sphere() | Ellipsoid():
            semi_axes_mm = (
                geometry.radius_mm * np.eye(3)
                if isinstance(geometry, Sphere)
                else geometry.get_rotation_matrix() * geometry.radii_mm
            )
            return Manifold.sphere(1, _CIRCLE_SEGMENT_COUNT).transform(
                np.column_stack([semi_axes_mm, geometry.center_mm])
            )
        case Cylinder() | Wire():
            direction, length_mm = geometry.get_direction_and_length()
            cylinder = Manifold.cylinder(length_mm, geometry.radius_mm, geometry.radius_mm, _CIRCLE_SEGMENT_COUNT)
            return cylinder.transform(
                np.column_stack([*compute_perpendicular_basis(direction), direction, geometry.start_mm])
            )
        case Plate():
            return _build_plate(geometry)
        case Volume():
            return _build_voxels(geometry, clip_bounds_mm)
    assert isinstance(geometry, Surface)  # a phantom's implicit geometry precedes all metal, so it cuts none
    is_inverted = np.linalg.det(geometry.vertices[geometry.faces]).sum() < 0
    faces = np.array(geometry.faces[:, ::-1] if is_inverted else geometry.faces, np.uint64, order="C")
    try:
        return Manifold(Mesh64(np.array(geometry.vertices, float, order="C"), faces))
    except ManifoldError as error:
        cause = f"is not a manifold surface, so the cut metal cannot be drawn ({error})"
        raise InputError(body.name, cause, "Merge its shells in a mesh editor.") from error


def _add_sheet_thickness(bounds_mm: Floats) -> Floats:
    """Widen each zero extent of `bounds_mm`, (2, n), to _SHEET_THICKNESS_MM."""
    return np.asarray(bounds_mm + _SIDE_SIGNS * _SHEET_THICKNESS_MM / 2 * (bounds_mm[0] == bounds_mm[1]))


def _build_box(bounds_mm: Floats) -> Manifold:
    low_mm, high_mm = _add_sheet_thickness(bounds_mm)
    return Manifold.cube(tuple(high_mm - low_mm)).translate(tuple(low_mm))


def _build_plate(plate: Plate) -> Manifold:
    rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(plate.outline)))
    low_mm, high_mm = _add_sheet_thickness(np.array(plate.height_range_mm)[:, None])[:, 0]
    outline = CrossSection([shapely.get_coordinates(ring)[:-1] for ring in rings])
    solid = Manifold.extrude(outline, high_mm - low_mm).translate((0, 0, low_mm))
    if plate.pose.bend_radius_mm:  # subdivide, so that the edges approximate the curved surface
        solid = solid.refine_to_length(plate.max_extent_mm / 30)
    return solid.warp_batch(plate.pose.to_world)


def _build_voxels(volume: Volume, clip_bounds_mm: Floats) -> Manifold:
    """Return the union of one box for each run of occupied voxels along z."""
    planes_mm = [volume.get_boundary_planes(axis) for axis in range(3)]
    planes_mm = [
        np.unique(np.clip([*axis_planes_mm, *volume.get_extended_bounds()[:, axis]], *clip_bounds_mm[:, axis]))
        for axis, axis_planes_mm in enumerate(planes_mm)
    ]
    is_occupied = volume.rasterise_mask(
        *((axis_planes_mm[1:] + axis_planes_mm[:-1]) / 2 for axis_planes_mm in planes_mm)
    )
    runs = np.argwhere(np.diff(is_occupied, axis=2, prepend=False, append=False)).reshape(-1, 2, 3)
    runs[:, 1, :2] += 1
    corners_mm = np.stack([planes_mm[axis][runs[..., axis]] for axis in range(3)], axis=-1)
    return Manifold.batch_boolean([_build_box(bounds) for bounds in corners_mm], OpType.Add)
