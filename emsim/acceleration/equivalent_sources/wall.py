"""Unbounded bodies that form plane layers, such as a chest wall, and the bounded part that differs from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from emsim.core.constants import LIGHT_SPEED, MM, Complexes, Floats, Integers
from emsim.geometry.base import merge_bounds
from emsim.geometry.pose import Pose
from emsim.geometry.shapes import Box
from emsim.geometry.volume import Volume, find_bounding_indices
from emsim.scene.layout import Body, Layout

_MIN_HEIGHT_WAVELENGTHS = 1 / 3  # of the antennas above the wall, which exceeds the size of any cell in it


@dataclass(frozen=True, eq=False)
class Wall:
    """Layers under the background. They are normal to the world's `axis`."""

    layout: Layout
    axis: int
    pose: Pose
    """Its origin lies on the top face, and its third axis points up, into the background."""
    depths_mm: Floats
    """The depth of each layer's top face, from 0. The last layer is a half-space."""
    material_indices: list[int]

    def compute_heights_mm(self, coordinates_mm: Floats) -> Floats:
        """Return the height above the wall of world coordinates along `axis`."""
        return np.asarray((coordinates_mm - self.pose.origin[self.axis]) * self.pose.axes[self.axis, 2])

    def compute_wavenumbers(self, frequency_hz: float) -> Complexes:
        """Return k in rad/mm of the background, and then of each layer."""
        permittivities = self.layout.compute_permittivities(frequency_hz)[[0, *self.material_indices]]
        return np.asarray(np.sqrt(permittivities + 0j) * (2 * np.pi * frequency_hz * MM / LIGHT_SPEED))

    @cached_property
    def scatterer(self) -> Layout:
        """Bounded bodies that contain all that differs from the layers, and all possible inclusions.

        The part inside the wall is one box. Only the geometry of the result has a meaning.
        """
        layout, bodies = self.layout, []
        boxes = [zone.bounds_mm for zone in layout.zones]
        for body in layout.bodies:
            if not _is_unbounded(body):
                bodies.append(body)
                boxes.append(body.geometry.get_bounds())
            elif isinstance(volume := body.geometry, Volume):
                is_different = volume.material_indices != _get_corner_column(volume, self.axis)
                if is_different.any():
                    geometry = replace(volume, material_indices=is_different.view(np.uint8), unbounded=())
                    bodies.append(replace(body, geometry=geometry))
                    boxes.append(volume.origin_mm + volume.voxel_mm * find_bounding_indices(is_different))
        if buried_boxes := [box for box in boxes if self.compute_heights_mm(box[:, self.axis]).min() < 0]:
            bounds_mm = merge_bounds(buried_boxes)
            is_above = self.compute_heights_mm(bounds_mm[:, self.axis]) > 0
            bounds_mm[is_above, self.axis] = self.pose.origin[self.axis]
            box = Box(material="", min_mm=tuple(bounds_mm[0]), max_mm=tuple(bounds_mm[1]))
            bodies.append(Body("the wall", box, layout.mixture_tables[0]))
        return replace(layout, bodies=tuple(bodies))


def find_wall(layout: Layout, antenna_bounds_mm: Floats) -> Wall | None:
    """Return the wall, if all unbounded bodies of `layout` are layers on one side of the antennas."""
    bodies = [body for body in layout.bodies if _is_unbounded(body)]
    for axis, sign in product(range(3), (1, -1)):
        if not bodies or not all(_is_layered(body, axis) for body in bodies):
            continue
        planes_mm = [planes for body in bodies if (planes := body.geometry.get_boundary_planes(axis)) is not None]
        heights_mm = np.unique(sign * np.concatenate([*planes_mm, antenna_bounds_mm[:, axis]]))[::-1]
        limits_mm = np.concatenate([heights_mm[:1] + 1, heights_mm, heights_mm[-1:] - 1])
        points_mm = np.tile(layout.compute_content_bounds()[0] - 1, (len(heights_mm) + 1, 1))
        points_mm[:, axis] = sign * (limits_mm[1:] + limits_mm[:-1]) / 2
        material_indices = layout.sample_material_indices(points_mm)
        if material_indices[0] or not len(faces := np.flatnonzero(np.diff(material_indices))):
            continue
        top_mm = heights_mm[faces[0]]
        pose = Pose(sign * top_mm * np.eye(3)[axis], np.roll(np.eye(3), axis + 1, axis=0) * (1, sign, sign))
        wall = Wall(layout, axis, pose, top_mm - heights_mm[faces], material_indices[faces + 1].tolist())
        wavelength_mm = 2 * np.pi / np.abs(wall.compute_wavenumbers(layout.frequencies_hz[-1])).max()
        if wall.compute_heights_mm(antenna_bounds_mm[:, axis]).min() > _MIN_HEIGHT_WAVELENGTHS * wavelength_mm:
            return wall
    return None


def _is_unbounded(body: Body) -> bool:
    return not np.isfinite(body.geometry.get_extended_bounds()).all()


def _get_corner_column(volume: Volume, axis: int) -> Integers:
    return volume.material_indices[*(slice(None if other == axis else 1) for other in range(3))]


def _is_layered(body: Body, axis: int) -> bool:
    """Return whether the material of `body` depends only on the coordinate along `axis`, outside its bounds."""
    geometry, is_infinite = body.geometry, np.isinf(body.geometry.get_extended_bounds())
    if not np.delete(is_infinite, axis, axis=1).all():
        return False
    if not isinstance(geometry, Volume):
        return isinstance(geometry, Box)
    column = _get_corner_column(geometry, axis)
    return all(
        np.all(geometry.material_indices.take(-side, face_axis) == column.take(-side, face_axis))
        for side, face_axis in np.argwhere(is_infinite)
    )
