"""A scene rasterised on a uniform grid, and the surfaces of its parts, for export and for the 3D view."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import shapely

from emsim.core.constants import EPSILON_0, Array, Floats, Integers
from emsim.core.machine import require_memory
from emsim.fdtd.conductors.conductor import list_conductors
from emsim.fdtd.conductors.cuts import find_cuts
from emsim.geometry.base import merge_bounds
from emsim.geometry.plate import Plate
from emsim.geometry.shapes import Box, Cylinder, Wire
from emsim.geometry.surface import Surface
from emsim.materials.tissues import METAL
from emsim.scene.layout import Body, Layout


@dataclass(frozen=True, eq=False)
class VoxelGrid:
    """The material index of each voxel of a uniform grid over `layout`."""

    layout: Layout
    origin_mm: Floats
    """The lowest corner of the first voxel."""
    voxel_mm: float
    material_indices: Integers

    def compute_maps(self, frequency_hz: float | None) -> dict[str, Array]:
        """Return the map of tissue classes and, if `frequency_hz` is given, those of permittivity and conductivity."""
        maps: dict[str, Array] = {"tissue": self.layout.tissue_classes[self.material_indices]}
        if frequency_hz:
            permittivities = self.layout.compute_permittivities(frequency_hz)
            conductivities_s_m = -2 * np.pi * frequency_hz * EPSILON_0 * permittivities.imag + 0.0
            maps["permittivity"] = permittivities.real.astype(np.float32)[self.material_indices]
            maps["conductivity_s_m"] = conductivities_s_m.astype(np.float32)[self.material_indices]
        return maps


def compute_bounds(bodies: Sequence[Body], core_bounds_mm: Floats) -> Floats:
    """Return the bounds in mm of the dielectric `bodies`, or of all if all are metal.

    An unbounded box is clipped 5 mm outside `core_bounds_mm`, the bounds of the rest of the scene.
    """
    clip_bounds_mm = core_bounds_mm + np.array([[-5], [5]])
    body_bounds_mm = [
        np.clip(body.geometry.get_extended_bounds(), *clip_bounds_mm)
        if isinstance(body.geometry, Box)
        else body.geometry.get_bounds()
        for body in [body for body in bodies if not body.is_metal] or bodies
    ]
    return merge_bounds(body_bounds_mm)


def rasterise_layout(layout: Layout, voxel_mm: float, body_indices: list[int] | None = None) -> VoxelGrid:
    """Rasterise the bodies with `body_indices`, or all dielectric bodies, on voxels of `voxel_mm`."""
    bounds_mm = compute_bounds(layout.bodies, layout.compute_content_bounds())
    shape = np.maximum(np.ceil(np.ptp(bounds_mm, axis=0) / voxel_mm - 1e-6), 1)
    require_memory(40 * shape.prod(), "voxel_mm", f"voxels of {voxel_mm:.3g} mm", "Increase voxel_mm.")
    origin_mm = bounds_mm.mean(axis=0) - shape * voxel_mm / 2
    x, y, z = (
        bounds_mm[:, axis].mean() + voxel_mm * (np.arange(shape[axis]) - (shape[axis] - 1) / 2) for axis in range(3)
    )
    return VoxelGrid(layout, origin_mm, voxel_mm, layout.rasterise_materials(x, y, z, body_indices))


def build_mask_surface(voxel_grid: VoxelGrid, mask: Array) -> Any:
    """Return the closed surface around the voxels in `mask`, as PyVista triangles with outward normals."""
    import pyvista  # slow to import

    values = np.pad(mask, 1).astype(np.float32)
    spacing_mm, origin_mm = (voxel_grid.voxel_mm,) * 3, voxel_grid.origin_mm - voxel_grid.voxel_mm / 2
    image_data = pyvista.ImageData(dimensions=values.shape, spacing=spacing_mm, origin=origin_mm)
    return image_data.contour([0.5], values.ravel("F"), method="flying_edges")


def build_part_surfaces(voxel_grid: VoxelGrid) -> Iterator[tuple[str, Any]]:
    """Yield each part's name and closed surface. Parts do not overlap."""
    layout, part_names = voxel_grid.layout, np.array(voxel_grid.layout.list_part_names())
    for name in dict.fromkeys(part_names[1:]):
        if name != METAL and (mask := (part_names == name)[voxel_grid.material_indices]).any():
            yield name, build_mask_surface(voxel_grid, mask)
    if metal_surfaces := list(build_metal_surfaces(layout)):
        yield METAL, metal_surfaces[0].append_polydata(*metal_surfaces[1:])


def build_metal_surfaces(layout: Layout, voxel_count: int = 150) -> Iterator[Any]:
    """Yield the surface of each metal body, without the regions that later dielectrics remove."""
    cut_indices: dict[int, set[int]] = {}
    for conductor in list_conductors(layout.bodies):
        cuts = find_cuts(layout.bodies, conductor, include_inclusions=True)
        cut_indices.setdefault(conductor.body_index, set()).update(cut.body_index for cut in cuts)
    for metal_index, indices in cut_indices.items():
        if indices:
            from emsim.visualisation.cut_surfaces import subtract_cuts  # imports PyVista

            yield subtract_cuts(layout.bodies[metal_index], [layout.bodies[index] for index in sorted(indices)])
        else:
            yield build_body_surface(layout.bodies[metal_index], voxel_count)


def build_body_surface(body: Body, voxel_count: int = 150) -> Any:
    """Return the surface of `body`, exactly where its shape allows, since metal is often thinner than a voxel.

    Other shapes are rasterised with `voxel_count` voxels along their longest side.
    """
    import pyvista

    geometry = body.geometry
    if isinstance(geometry, Surface):
        return pyvista.PolyData.from_regular_faces(geometry.vertices, geometry.faces)
    if isinstance(geometry, Plate):
        return _build_plate_surface(geometry)
    if isinstance(geometry, Box):
        return pyvista.Box(geometry.get_bounds().T.ravel()).triangulate()
    if isinstance(geometry, Wire | Cylinder):
        direction, length_mm = geometry.get_direction_and_length()
        cylinder = pyvista.Cylinder(
            center=geometry.get_bounds().mean(axis=0), direction=direction, radius=geometry.radius_mm, height=length_mm
        )
        return cylinder.triangulate().clean()
    voxel_grid = rasterise_layout(
        Layout(np.empty(0), {}, "", (replace(body, is_inclusion=False),)),
        float(np.ptp(geometry.get_bounds(), axis=0).max()) / voxel_count,
        [0],
    )
    return build_mask_surface(voxel_grid, voxel_grid.material_indices > 0)


def _build_plate_surface(plate: Plate) -> Any:
    import pyvista

    polygons = plate.outline
    if plate.pose.bend_radius_mm:  # subdivide, so that the triangles approximate the curved surface
        left, bottom, right, top = polygons.bounds
        u, v = np.meshgrid(np.linspace(left, right, 13), np.linspace(bottom, top, 13))
        polygons = shapely.intersection(polygons, shapely.box(u[:-1, :-1], v[:-1, :-1], u[1:, 1:], v[1:, 1:]).ravel())
    triangles = shapely.orient_polygons(shapely.get_parts(shapely.constrained_delaunay_triangles(polygons)))
    corners = np.pad(shapely.get_coordinates(triangles).reshape(-1, 4, 2)[:, :3].reshape(-1, 2), ((0, 0), (0, 1)))
    surface = pyvista.PolyData.from_regular_faces(corners, np.arange(len(corners)).reshape(-1, 3)).clean()
    if plate.thickness_mm:
        surface = (
            surface.extrude((0, 0, plate.thickness_mm), capping=True)
            .triangulate()
            .compute_normals(auto_orient_normals=True)
        )
    surface.points = plate.pose.to_world(surface.points + np.array([0, 0, plate.height_range_mm[0]]))
    return surface
