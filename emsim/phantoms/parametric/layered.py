"""Skin, fat and gland in layers: the hemisphere, its sector, and flat and curved slabs."""

from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from emsim.core.constants import Floats
from emsim.core.errors import InputError
from emsim.core.spec import Length, NonNegative, Number, Spec
from emsim.geometry.base import Faces, Geometry
from emsim.geometry.shapes import Box
from emsim.geometry.solids import ImplicitSolid
from emsim.materials.model import MaterialName
from emsim.materials.roles import MaterialRoles
from emsim.materials.tissues import Tissue
from emsim.phantoms.anatomy import Anatomy, Phantom, SphericalSurface
from emsim.scene.layout import Body, MixtureTable


class _LayeredPhantom(Phantom):
    skin_mm: Length = 2
    """The thickness of the outer layer, the skin."""
    fat_mm: Length = 8
    """The thickness of the fat under the skin."""
    skin_material: MaterialName = "skin"
    """The name of the outer layer's material."""
    fat_material: MaterialName = "breast-fat"
    """The name of the second layer's material."""
    gland_material: MaterialName = "breast-gland"
    """The name of the material that fills the rest."""

    def _build_layers(
        self, total_depth_mm: float, build_geometry: Callable[[float], Geometry], roles: MaterialRoles
    ) -> tuple[Body, ...]:
        """Return the skin, fat and gland. `build_geometry(depth_mm)` gives the region deeper than `depth_mm`."""
        if self.skin_mm + self.fat_mm >= total_depth_mm:
            raise InputError("phantom.fat_mm", "leaves no depth for gland", "Make skin_mm or fat_mm thinner.")
        layers = [
            (depth_mm, MixtureTable.from_material(material, roles.get_tissue_class(material, default_class)))
            for depth_mm, material, default_class in (
                (0.0, self.skin_material, Tissue.SKIN),
                (self.skin_mm, self.fat_material, Tissue.FAT),
                (self.skin_mm + self.fat_mm, self.gland_material, Tissue.GLAND),
            )
        ]
        class_names = [Tissue(mixture_table.tissue_classes[0]).name.lower() for _, mixture_table in layers]
        names = [
            f"{name} layer {layer_number}" if class_names.count(name) > 1 else name
            for layer_number, name in enumerate(class_names, start=1)
        ]
        return tuple(
            Body(f"phantom ({name})", build_geometry(depth_mm), mixture_table, is_host=depth_mm > 0)
            for name, (depth_mm, mixture_table) in zip(names, layers, strict=True)
        )


class Sector(Spec):
    """A part of a hemisphere: a slab in x and a wedge about +z, without a cylinder about the x axis."""

    width_mm: Length = 30
    """The width along x."""
    angle_deg: Annotated[Number, Field(gt=0, le=180)] = 90
    """The opening angle of the wedge."""
    inner_radius_mm: NonNegative = 13
    """The radius of the omitted cylinder."""


class Hemisphere(_LayeredPhantom):
    """A layered hemisphere with its base on the plane z = 0 and its apex on +z."""

    kind: Literal["hemisphere"] = "hemisphere"
    radius_mm: Length = 50
    """The outer radius of the skin."""
    sector: Sector | None = None
    """Keeps only a wedge around +z, which needs fewer cells."""

    def get_default_label_grid(self) -> tuple[tuple[float, ...], tuple[int, ...]]:
        return (128, 128, 128), (128, 128, 128)

    def build_anatomy(self, has_added_tumours: bool, roles: MaterialRoles) -> Anatomy:
        sector = self.sector or Sector(width_mm=2 * self.radius_mm, angle_deg=180, inner_radius_mm=0)
        sine, cosine = np.sin(np.radians(sector.angle_deg / 2)), np.cos(np.radians(sector.angle_deg / 2))

        def build_geometry(depth_mm: float) -> Geometry:
            radius_mm = self.radius_mm - depth_mm

            def compute_level(x: Floats, y: Floats, z: Floats) -> Floats:
                wedge_level = np.minimum(radius_mm - np.sqrt(x**2 + y**2 + z**2), z * sine - np.abs(y) * cosine)
                cylinder_level = np.hypot(y, z) - sector.inner_radius_mm if sector.inner_radius_mm else np.inf
                return np.asarray(np.minimum(wedge_level, cylinder_level))

            half_width_x_mm, half_width_y_mm = min(sector.width_mm / 2, radius_mm), radius_mm * sine
            return ImplicitSolid(
                compute_level,
                np.array(
                    [
                        [-half_width_x_mm, -half_width_y_mm, sector.inner_radius_mm * cosine],
                        [half_width_x_mm, half_width_y_mm, radius_mm],
                    ]
                ),
            )

        bodies = self._build_layers(self.radius_mm - sector.inner_radius_mm, build_geometry, roles)
        return Anatomy(
            bodies, bodies[0].geometry.get_bounds(), reference_surface=SphericalSurface(self.radius_mm, self.radius_mm)
        )


class Slab(_LayeredPhantom):
    """A layered slab below z = 0, with its surface through the origin. `radius_mm` makes the surface spherical."""

    kind: Literal["slab"] = "slab"
    size_mm: tuple[Length, Length] = (40, 40)
    """The size along x and y."""
    depth_mm: Length = 30
    """The total thickness, along z."""
    radius_mm: Length | None = None
    """The radius of curvature of the surface. By default the slab is flat."""
    unbounded: Faces = ()
    """The faces through which a flat slab extends to infinity."""

    def get_default_label_grid(self) -> tuple[tuple[float, ...], tuple[int, ...]]:
        return (96, 96, 96), (96, 96, 96)

    def build_anatomy(self, has_added_tumours: bool, roles: MaterialRoles) -> Anatomy:
        (x, y), radius_mm = np.array(self.size_mm) / 2, self.radius_mm
        if "+z" in self.unbounded or (radius_mm and self.unbounded):
            raise InputError("phantom.unbounded", "is valid only for a flat slab's sides and bottom", "Remove it.")

        def build_geometry(depth_mm: float) -> Geometry:
            if not radius_mm:
                return Box(
                    material="", min_mm=(-x, -y, -self.depth_mm), max_mm=(x, y, -depth_mm), unbounded=self.unbounded
                )
            bounds = np.array([[-x, -y, -self.depth_mm], [x, y, -depth_mm]])
            return ImplicitSolid(
                lambda x, y, z: radius_mm - depth_mm - np.sqrt(x**2 + y**2 + (z + radius_mm) ** 2), bounds
            )

        bodies = self._build_layers(min(self.depth_mm, radius_mm or np.inf), build_geometry, roles)
        return Anatomy(
            bodies, bodies[0].geometry.get_bounds(), reference_surface=SphericalSurface(0, radius_mm or np.inf)
        )
