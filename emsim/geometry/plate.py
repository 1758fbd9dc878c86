"""A 2D outline extruded between two heights, at a pose: a metal sheet, a substrate or a prism."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import shapely

from emsim.core.constants import Floats, Mask
from emsim.geometry.base import Solid
from emsim.geometry.pose import Pose

Outline = Any
"""A Shapely Polygon or MultiPolygon."""


def build_outline(rings: Sequence[Any]) -> Outline:
    """Return the region that lies inside an odd number of `rings` (the even-odd rule)."""
    outline = shapely.Polygon()
    for ring in rings:
        polygons = shapely.get_parts(shapely.make_valid(shapely.Polygon(ring)))
        outline = outline ^ shapely.union_all([polygon for polygon in polygons if polygon.area])
    return outline


@dataclass(frozen=True, eq=False)
class Plate(Solid):
    outline: Outline
    height_range_mm: tuple[float, float]
    """The minimum and maximum of the local coordinate w."""
    pose: Pose

    def __post_init__(self) -> None:
        shapely.prepare(self.outline)

    def get_dimension_count(self) -> int:
        return 3

    @property
    def thickness_mm(self) -> float:
        return self.height_range_mm[1] - self.height_range_mm[0]

    @property
    def hydraulic_diameter_mm(self) -> float:
        """4 · area / perimeter: a circle's diameter, a square's side, twice a long strip's width."""
        return float(4 * self.outline.area / self.outline.length)

    @cached_property
    def max_extent_mm(self) -> float:
        """The longest side of the bounding box of any connected component of the outline."""
        component_bounds = shapely.bounds(shapely.get_parts(self.outline))
        return float((component_bounds[:, 2:] - component_bounds[:, :2]).max())

    def split_components(self) -> list["Plate"]:
        """Return one plate for each connected component of the outline."""
        return [replace(self, outline=polygon) for polygon in shapely.get_parts(self.outline) if polygon.area]

    def merge_coplanar(self, other: "Plate") -> "Plate | None":
        """Return the union with `other`, or None unless both are flat and lie between the same two planes."""
        heights_mm = self.pose.compute_height(*other.sample_points().T)
        is_coplanar = np.allclose([heights_mm.min(), heights_mm.max()], self.height_range_mm, rtol=0, atol=1e-4)
        if self.pose.bend_radius_mm or not is_coplanar or np.ptp(heights_mm) > other.thickness_mm + 1e-4:
            return None

        def project_points(points: Floats) -> Floats:
            return np.column_stack(
                self.pose.project_to_plane(*other._to_world_points(points, other.height_range_mm[:1]).T)
            )

        return replace(self, outline=self.outline | shapely.transform(other.outline, project_points))

    def _to_world_points(self, points: Floats, heights_mm: Sequence[float]) -> Floats:
        """Return the world coordinates of the local points (u, v) at each of `heights_mm`."""
        return self.pose.to_world(np.concatenate([np.insert(points, 2, w, axis=1) for w in heights_mm]))

    def sample_points(self, heights_mm: Sequence[float] | None = None) -> Floats:
        """Return world points on the outline's boundary and interior, on both faces or at `heights_mm`."""
        min_u, min_v, max_u, max_v = self.outline.bounds
        u, v = np.meshgrid(np.linspace(min_u, max_u, 21), np.linspace(min_v, max_v, 21))
        is_inside = shapely.contains_xy(self.outline, u, v)
        boundary_points = shapely.get_coordinates(
            shapely.segmentize(self.outline, max(max_u - min_u, max_v - min_v) / 40)
        )
        return self._to_world_points(
            np.concatenate([boundary_points, np.column_stack([u[is_inside], v[is_inside]])]),
            heights_mm or self.height_range_mm,
        )

    @cached_property
    def _bounds(self) -> Floats:
        points = self.sample_points()
        # The extremum of a bent plate may lie between the sample points, so the bounds are padded.
        padding_mm = (
            (np.ptp(points, axis=0).max() / 20) ** 2 / self.pose.bend_radius_mm if self.pose.bend_radius_mm else 0
        )
        return np.array([points.min(axis=0) - padding_mm, points.max(axis=0) + padding_mm])

    def get_bounds(self) -> Floats:
        return self._bounds

    def get_feature_sizes(self) -> Floats:
        """Return the hydraulic diameter for each axis, but the thickness along an axis-aligned plate's normal."""
        sizes_mm = np.full(3, self.hydraulic_diameter_mm if self.thickness_mm else 0.0)
        if self.pose.normal_axis is not None:
            sizes_mm[self.pose.normal_axis] = self.thickness_mm
        return sizes_mm

    @cached_property
    def outline_edges(self) -> Floats:
        """The outline's edges in world coordinates, as (edge, endpoint, axis)."""
        rings = shapely.get_rings(shapely.get_parts(shapely.simplify(self.outline, 1e-8)))
        ring_vertices = [
            self._to_world_points(shapely.get_coordinates(ring), self.height_range_mm[:1]) for ring in rings
        ]
        return np.concatenate([np.stack([ring[:-1], ring[1:]], axis=1) for ring in ring_vertices])

    @cached_property
    def is_rectilinear(self) -> bool:
        """Whether every face is normal to an axis."""
        edge_extents = np.abs(np.diff(self.outline_edges, axis=1)[:, 0])
        return self.pose.normal_axis is not None and bool(np.all(np.sort(edge_extents, axis=1)[:, 1] < 1e-7))

    def find_straight_edges(self, axis: int) -> Floats:
        """Return the coordinates of an axis-aligned plate's straight edges that are normal to `axis`."""
        if self.pose.normal_axis in (None, axis):
            return np.empty(0)
        edge_extents = np.abs(np.diff(self.outline_edges, axis=1)[:, 0])
        is_straight = (edge_extents[:, axis] < 1e-7) & (
            self.is_rectilinear | (edge_extents.max(axis=1) > self.max_extent_mm / 25)
        )
        return np.unique(self.outline_edges[is_straight, 0, axis].round(7))

    def get_flat_face_coordinates(self, axis: int) -> Floats:
        return self.get_bounds()[:, axis] if axis == self.pose.normal_axis else self.find_straight_edges(axis)

    def _extract_narrow_features(self, width_mm: float, sign: int) -> tuple[list[Outline], bool]:
        """Return the traces (sign -1) or slots (sign +1) under `width_mm`, and whether removing them alters topology.

        They are the residue of a morphological opening (-1) or closing (+1) of the outline.
        """
        offset_outline = self.outline.buffer(sign * width_mm / 2, join_style="mitre")
        filtered_outline = shapely.make_valid(
            offset_outline.buffer(-sign * width_mm / 2, join_style="mitre"), method="structure"
        )
        residue = shapely.difference(*(filtered_outline, self.outline)[::sign], grid_size=1e-6)
        features = [polygon for polygon in shapely.get_parts(residue) if polygon.area > 0.05 * width_mm**2]
        return features, _count_rings(filtered_outline) != _count_rings(self.outline)

    def find_narrow_features(self, width_mm: float) -> Iterator["Plate"]:
        """Yield the traces and slots under `width_mm` that are long, or whose removal would alter the topology."""
        for sign in (-1, 1):
            features, changes_topology = self._extract_narrow_features(width_mm, sign)
            yield from (
                replace(self, outline=feature)
                for feature in features
                if changes_topology or feature.length > 8 * width_mm
            )

    def find_uniform_slots(self, width_mm: float) -> list["Plate"]:
        """Return the long slots that are under `width_mm` along their whole length, unlike a cusp or a taper."""
        slots = [slot for slot in self._extract_narrow_features(width_mm, 1)[0] if slot.length > 8 * width_mm]
        wider_slots = self._extract_narrow_features(2 * width_mm, 1)[0] if slots else []
        return [
            replace(self, outline=slot)
            for slot in slots
            if slot.area > 0.8 * sum(wider_slot.area for wider_slot in wider_slots if wider_slot.intersects(slot))
        ]

    def estimate_signed_distance(self, x: Floats, y: Floats, z: Floats) -> Floats:
        w = self.pose.compute_height(x, y, z)
        distances_mm = np.minimum(np.minimum(w - self.height_range_mm[0], self.height_range_mm[1] - w), 0)
        return np.broadcast_to(distances_mm, np.broadcast_shapes(x.shape, y.shape, z.shape))

    def is_in_outline(self, points: Floats) -> Mask:
        """Test whether the footprint of each world point (n, 3) lies inside the outline or on it."""
        return np.asarray(shapely.intersects_xy(self.outline, *self.pose.project_to_plane(*points.T)))

    def contains_points(self, x: Floats, y: Floats, z: Floats) -> Mask:
        is_inside = self.estimate_signed_distance(x, y, z) >= 0
        if self.pose.normal_axis is not None:
            return np.asarray(is_inside & shapely.intersects_xy(self.outline, *self.pose.project_to_plane(x, y, z)))
        candidate_points = (np.broadcast_to(coordinates, is_inside.shape)[is_inside] for coordinates in (x, y, z))
        is_inside[is_inside] = shapely.intersects_xy(self.outline, *self.pose.project_to_plane(*candidate_points))
        return is_inside


def _count_rings(outline: Outline) -> int:
    return len(shapely.get_rings(shapely.get_parts(outline)))
