"""The division of a layout into the sensor and the body, which a gap of background medium separates."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from emsim.core.constants import Floats
from emsim.core.spec import Spec
from emsim.fdtd.solver.checkpoints import compute_digest
from emsim.geometry.base import Geometry, has_overlap, merge_bounds
from emsim.geometry.plate import Plate
from emsim.geometry.surface import Surface
from emsim.scene.layout import Body, Layout

SIDE_SIGNS = np.array([[-1], [1]])
_MAX_RASTER_POINTS = 96  # along each axis, in the search for the body's nearest point
_POSITION_KEYS = {"start_mm", "end_mm", "min_mm", "max_mm"}
_POSITION_DECIMALS = 6


@dataclass(frozen=True, eq=False)
class Partition:
    """A layout whose `sensor_bodies`, ports and loads lie in the box `bounds_mm`. The rest of it is the body."""

    layout: Layout
    sensor_bodies: tuple[Body, ...]
    bounds_mm: Floats

    @property
    def origin_mm(self) -> Floats:
        """The origin of the sensor's frame, which is parallel to the scene's."""
        return np.asarray(self.bounds_mm.mean(axis=0))

    @cached_property
    def body_layout(self) -> Layout:
        """The layout without the sensor."""
        bodies = tuple(body for body in self.layout.bodies if body not in self.sensor_bodies)
        return replace(self.layout, bodies=bodies, ports={}, loads={})

    @cached_property
    def gap_mm(self) -> float:
        """The margin by which the sensor's box can grow before it meets the body, but at most half its longest side."""
        gap_mm = float(np.ptp(self.bounds_mm, axis=0).max()) / 2
        for zone in self.layout.zones:
            if zone.is_object or zone.includes_background:
                gap_mm = min(gap_mm, _compute_box_gap_mm(self.bounds_mm, zone.bounds_mm))
        for body in self.body_layout.background_bodies:
            for _ in range(2):  # the second search covers a smaller region, with closer points
                gap_mm = min(gap_mm, self._search_gap_mm(body.geometry, gap_mm))
        return max(gap_mm, 0.0)

    def _search_gap_mm(self, geometry: Geometry, max_gap_mm: float) -> float:
        region = self.bounds_mm + SIDE_SIGNS * max(max_gap_mm, 0)
        if not has_overlap(region, bounds := geometry.get_extended_bounds()):
            return max_gap_mm
        axes = [np.linspace(low, high, _MAX_RASTER_POINTS) for low, high in np.clip(bounds, *region).T]
        indices = np.zeros((_MAX_RASTER_POINTS,) * 3, np.int32)
        geometry.rasterise_materials(indices, axes[0], axes[1], axes[2], 1)
        # The surface may lie up to one spacing nearer than the nearest point inside it.
        x, y, z = np.ix_(
            *(
                np.maximum(low - points, points - high) - (points[1] - points[0])
                for points, (low, high) in zip(axes, self.bounds_mm.T, strict=True)
            )
        )
        return float(np.maximum(np.maximum(x, y), z)[indices > 0].min(initial=max_gap_mm))

    @cached_property
    def sensor_digest(self) -> str | None:
        """A hash of the sensor in its own frame and of the solver's settings, or None if a geometry has no hash."""
        layout = self.layout
        values: list[object] = [layout.frequencies_hz, layout.materials[layout.background], layout.accuracy]
        values += [layout.mesh, layout.symmetry, layout.device]
        for element in layout.lumped_elements.values():
            values += self._describe_spec(element)
        for body in self.sensor_bodies:
            if (geometry_values := self._describe_geometry(body.geometry)) is None:
                return None
            values += [*geometry_values, body.conductivity_s_m, body.mixture_table.weights]
            values += [layout.materials.get(name) for name in body.mixture_table.materials]
        return compute_digest(values)

    def _describe_geometry(self, geometry: Geometry) -> list[object] | None:
        if isinstance(geometry, Plate):
            pose = geometry.pose
            placement = [self._to_sensor_frame(pose.origin), pose.axes.round(9) + 0.0, pose.bend_radius_mm]
            return [geometry.outline.wkb, geometry.height_range_mm, *placement]
        if isinstance(geometry, Surface):
            return [self._to_sensor_frame(geometry.vertices), geometry.faces]
        return self._describe_spec(geometry) if isinstance(geometry, Spec) else None

    def _describe_spec(self, spec: Spec) -> list[object]:
        """Describe a shape, port or load. One without the usual position keys equals only an untranslated copy."""
        table = spec.model_dump(exclude={"name"}, exclude_none=True)
        positions = [table.pop(key) for key in sorted(_POSITION_KEYS & table.keys())] or [np.zeros(3)]
        if "side_mm" in table:  # a difference of positions, whose rounding error depends on them
            table["side_mm"] = (np.round(table["side_mm"], _POSITION_DECIMALS) + 0.0).tolist()
        return [table, self._to_sensor_frame(np.array(positions))]

    def _to_sensor_frame(self, points_mm: Floats) -> Floats:
        return np.asarray(np.round(points_mm - self.origin_mm, _POSITION_DECIMALS) + 0.0)  # the sum turns -0 into 0


def partition_layout(layout: Layout) -> Partition | None:
    """Return the partition, or None if the layout has no bounded sensor with a separate body.

    The sensor consists of the ports, the loads, the metal, and each dielectric other than tissue that touches its box.
    """
    if not layout.ports or any(body.is_metal and body.is_inclusion for body in layout.bodies):
        return None
    sensor_bodies = {body for body in layout.bodies if body.is_metal}
    candidates = {
        body
        for body, is_tissue in zip(layout.bodies, layout.compute_tissue_body_mask(), strict=True)
        if not (is_tissue or body.is_inclusion)
    }
    while True:
        bounds_mm = merge_bounds(
            [element.get_bounds() for element in layout.lumped_elements.values()]
            + [body.geometry.get_extended_bounds() for body in sensor_bodies]
        )
        touching = {body for body in candidates if has_overlap(body.geometry.get_extended_bounds(), bounds_mm)}
        if touching <= sensor_bodies:
            break
        sensor_bodies |= touching
    # Without shortcuts a grid has no subgrids, so that currents are recorded and driven on one lattice.
    partition = Partition(
        replace(layout, shortcuts=False), tuple(body for body in layout.bodies if body in sensor_bodies), bounds_mm
    )
    is_valid = np.isfinite(bounds_mm).all() and partition.body_layout.background_bodies and partition.sensor_digest
    return partition if is_valid else None


def _compute_box_gap_mm(first_bounds: Floats, second_bounds: Floats) -> float:
    return float(np.maximum(first_bounds[0] - second_bounds[1], second_bounds[0] - first_bounds[1]).max())
