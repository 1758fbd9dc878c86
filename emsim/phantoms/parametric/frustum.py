"""The axilla of the lymph-nodes study: a conical frustum with a depression in one side."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from emsim.core.constants import Floats
from emsim.core.errors import InputError
from emsim.core.spec import Count, Length, NonNegative
from emsim.geometry.solids import ImplicitSolid, compute_uniform_directions
from emsim.materials.roles import MaterialRoles
from emsim.materials.tissues import Tissue
from emsim.phantoms.anatomy import Anatomy, Phantom
from emsim.scene.layout import Body, MixtureTable

_PLANE_HEIGHT_FRACTIONS = (0.27, 0.42, 0.57, 0.72)  # fractions of the height, from the base
_HOLLOW_NORMAL = np.array([1, 1]) / 2**0.5
_HOLLOW_TANGENT = np.array([-1, 1]) / 2**0.5


class AxillaFrustum(Phantom):
    """A frustum about z, with the selected `plane` at z = 0. The depression faces the quadrant x > 0, y > 0."""

    kind: Literal["axilla-frustum"] = "axilla-frustum"
    material: str = "axilla-fat"
    """The name of the frustum's material."""
    base_diameter_mm: Length = 260
    """The diameter of the base."""
    top_diameter_mm: Length = 120
    """The diameter of the top."""
    height_mm: Length = 150
    """The distance from the base to the top."""
    hollow_depth_mm: NonNegative = 18
    """The depth of the depression."""
    hollow_width_mm: Length = 35
    """The distance from the centre of the depression at which its depth falls to 1/e."""
    plane: Annotated[Count, Field(le=len(_PLANE_HEIGHT_FRACTIONS))] = 1
    """The level that lies at z = 0, counted from the base."""
    node_depth_mm: Length = 34
    """The distance from each of the three node sites to the nearest surface."""
    site_spacing_mm: Length = 25
    """The distance between neighbouring node sites."""

    @model_validator(mode="after")
    def _check_hollow_depth(self) -> Self:
        if 2 * self.hollow_depth_mm >= min(self.base_diameter_mm, self.top_diameter_mm):
            raise InputError("hollow_depth_mm", "reaches the axis", "Make it shallower.")
        return self

    def get_default_label_grid(self) -> tuple[tuple[float, ...], tuple[int, ...]]:
        return (280, 280, 40), (187, 187, 27)

    def _compute_level(self, x: Floats, y: Floats, z: Floats) -> Floats:
        """Return a level function in mm, which is positive inside the side wall and approximates the distance to it:

            R(z) - √(x² + y²) - D exp(-(t² + n² / 9) / W²)

        R is the frustum's radius, D is `hollow_depth_mm` and W is `hollow_width_mm`. t and n are the tangential and
        radial distances from the centre of the depression on the undeformed wall.
        """
        height_fraction = _PLANE_HEIGHT_FRACTIONS[self.plane - 1] + z / self.height_mm
        radius_mm = (self.base_diameter_mm + height_fraction * (self.top_diameter_mm - self.base_diameter_mm)) / 2
        hollow_distance_squared = (x - radius_mm * _HOLLOW_NORMAL[0]) ** 2 + (y - radius_mm * _HOLLOW_NORMAL[1]) ** 2
        # The Gaussian must stay near 1 over the depression's depth, so its radial width is three times as large.
        hollow_distance_squared = (
            hollow_distance_squared - 8 / 9 * (x * _HOLLOW_NORMAL[0] + y * _HOLLOW_NORMAL[1] - radius_mm) ** 2
        )
        return np.asarray(
            radius_mm
            - np.hypot(x, y)
            - self.hollow_depth_mm * np.exp(-hollow_distance_squared / self.hollow_width_mm**2)
        )

    def build_anatomy(self, has_added_tumours: bool, roles: MaterialRoles) -> Anatomy:
        max_radius_mm = max(self.base_diameter_mm, self.top_diameter_mm) / 2
        min_z_mm = -_PLANE_HEIGHT_FRACTIONS[self.plane - 1] * self.height_mm
        bounds = np.array(
            [[-max_radius_mm, -max_radius_mm, min_z_mm], [max_radius_mm, max_radius_mm, min_z_mm + self.height_mm]]
        )
        wall_slope = abs(self.base_diameter_mm - self.top_diameter_mm) / (2 * self.height_mm)
        max_gradient = np.hypot(1, wall_slope) * (1 + self.hollow_depth_mm / self.hollow_width_mm)
        geometry = ImplicitSolid(lambda x, y, z: self._compute_level(x, y, z) / max_gradient, bounds)
        palette = MixtureTable.from_material(self.material, roles.get_tissue_class(self.material, Tissue.FAT))
        body = Body("phantom", geometry, palette, is_host=True)
        sites_mm = tuple(self._find_node_site(offset * self.site_spacing_mm, max_radius_mm) for offset in (-1, 0, 1))
        return Anatomy((body,), bounds, {"plane": self.plane}, node_sites_mm=sites_mm)

    def _find_node_site(self, offset_mm: float, max_radius_mm: float) -> Floats:
        """Return the outermost point at which a sphere of radius `node_depth_mm` lies inside the wall.

        The search follows a line along the depression's normal, at the tangential distance `offset_mm` from its centre.
        """
        line_points = (
            offset_mm * _HOLLOW_TANGENT + np.arange(max_radius_mm, -max_radius_mm, -0.25)[:, None] * _HOLLOW_NORMAL
        )
        line_points = np.pad(line_points, ((0, 0), (0, 1)))
        sphere_points = line_points[:, None] + self.node_depth_mm * compute_uniform_directions(3, 300)
        is_contained = self._compute_level(*np.moveaxis(sphere_points, -1, 0)).min(axis=1) >= 0
        if not is_contained.any():
            raise InputError("phantom.node_depth_mm", "is deeper than the phantom allows", "Make it smaller.")
        return np.asarray(line_points[is_contained.argmax()])
