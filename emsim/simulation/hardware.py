"""Positions a scene's antennas for each view, and checks them for overlap with tissue and with each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, permutations

import numpy as np

from emsim.antennas.arrays import AnyArray
from emsim.antennas.board import Board
from emsim.antennas.placement import PlacedAntenna, TissueRegion
from emsim.core.constants import Floats
from emsim.core.errors import EmsimError, InputError
from emsim.geometry.base import has_overlap, merge_bounds
from emsim.geometry.pose import Pose
from emsim.phantoms.anatomy import SphericalSurface
from emsim.scene.layout import Body, Layout, MixtureTable
from emsim.scene.ports import Load, Port, WavePort

_MAX_PENETRATION_MM = 0.05  # an antenna that lies on the skin may extend this far into it


@dataclass(frozen=True, eq=False)
class Hardware:
    """The bodies, ports and loads of all antennas in one view."""

    bodies: list[Body] = field(default_factory=list)
    ports: dict[str, Port | WavePort] = field(default_factory=dict)
    loads: dict[str, Load] = field(default_factory=dict)
    antennas: Sequence["PosedAntenna"] = ()
    """The antennas, in the order of their ports."""


@dataclass(frozen=True, eq=False)
class PosedAntenna:
    name: str
    board: Board
    pose: Pose
    sample_points_mm: Floats


def build_hardware(
    antennas: Sequence[PlacedAntenna], array: AnyArray | None, layout: Layout, dome: SphericalSurface | None
) -> list[Hardware]:
    """Return the hardware of each view. `layout` contains only the phantom and the objects."""
    if not antennas and not array:
        return [Hardware()]
    tissue, fixed_antennas = locate_tissue(layout, dome), []
    for index, antenna in enumerate(antennas):
        name = f"antennas[{index}]"
        try:
            board, pose = antenna.design.board(), antenna.resolve_pose(tissue)
            fixed_antennas.append(_create_posed_antenna(name, board, pose, tissue, antenna.embedded))
        except EmsimError as error:
            if error.location == name:
                raise
            raise error.prefix_location(name) from error
    views = [fixed_antennas]
    if array:
        try:
            board, poses_by_view = array.antenna.board(), array.compute_poses(tissue)
        except EmsimError as error:
            raise error.prefix_location("array") from error
        views = []
        for view_index, poses in enumerate(poses_by_view):
            suffix = f" in view {view_index}" if len(poses_by_view) > 1 else ""
            array_antennas = [
                _create_posed_antenna(f"antenna {index + 1} of the array{suffix}", board, pose, tissue, array.embedded)
                for index, pose in enumerate(poses)
            ]
            views.append(fixed_antennas + array_antennas)
    for view_antennas in views:
        _require_no_overlap(view_antennas)
    return [_collect_hardware(view_antennas) for view_antennas in views]


def locate_tissue(layout: Layout, dome: SphericalSurface | None) -> TissueRegion:
    """Return the region of the tissue bodies, relative to which antennas are placed. The background is excluded."""
    is_tissue = layout.is_tissue & (np.arange(len(layout.is_tissue)) > 0)
    boxes = [body.geometry.get_bounds() for body in compress(layout.bodies, layout.compute_tissue_body_mask())]
    center_mm = np.array([0, 0, dome.apex_mm - dome.radius_mm if dome and np.isfinite(dome.radius_mm) else 0.0])
    return TissueRegion(
        lambda points: is_tissue[layout.sample_material_indices(points)],
        merge_bounds(boxes) if boxes else None,
        center_mm,
    )


def _create_posed_antenna(name: str, board: Board, pose: Pose, tissue: TissueRegion, is_embedded: bool) -> PosedAntenna:
    """Sample the antenna at `pose`. Unless `is_embedded`, raise InputError if it lies in tissue."""
    points_mm = board.sample_points(pose)
    if not is_embedded and tissue.bounds is not None:
        interior_points_mm = points_mm[tissue.contains_points(points_mm)]
        for offset_mm in _MAX_PENETRATION_MM * np.concatenate([np.eye(3), -np.eye(3)]):
            interior_points_mm = interior_points_mm[tissue.contains_points(interior_points_mm + offset_mm)]
        if len(interior_points_mm):
            remedy = "Move it, or give it a standoff_mm. If that is intended, set embedded = true."
            raise InputError(name, "lies in tissue", remedy)
    return PosedAntenna(name, board, pose, points_mm)


def _require_no_overlap(antennas: list[PosedAntenna]) -> None:
    """Raise InputError if a point of one antenna lies within the footprint and the height range of another."""
    boxes = {antenna: merge_bounds([antenna.sample_points_mm]) + np.array([[-1e-6], [1e-6]]) for antenna in antennas}
    for first, second in permutations(antennas, 2):
        if has_overlap(boxes[first], boxes[second]):
            import shapely

            pose, first_points_mm, second_points_mm = first.pose, first.sample_points_mm.T, second.sample_points_mm.T
            hull = shapely.multipoints(np.column_stack(pose.project_to_plane(*first_points_mm))).convex_hull.buffer(
                1e-6
            )
            is_in_footprint = shapely.intersects_xy(hull, *pose.project_to_plane(*second_points_mm))
            first_heights_mm = pose.compute_height(*first_points_mm)
            second_heights_mm = pose.compute_height(*second_points_mm)[is_in_footprint]
            if (
                is_in_footprint.any()
                and second_heights_mm.min() <= first_heights_mm.max() + 1e-6
                and second_heights_mm.max() >= first_heights_mm.min() - 1e-6
            ):
                raise InputError(first.name, f"overlaps {second.name}", "Move them apart, or use fewer antennas.")


def _collect_hardware(antennas: list[PosedAntenna]) -> Hardware:
    hardware = Hardware(antennas=antennas)
    for antenna in antennas:
        name, parts = antenna.name, antenna.board.build_components(antenna.pose)
        # An antenna's part has the class OTHER, whatever the class of its material.
        hardware.bodies.extend(
            Body(f"{name} ({part_name})", geometry, MixtureTable.from_material(material))
            for part_name, geometry, material in parts.geometries
        )
        for index, port in enumerate(parts.ports):
            port_name = f"{name}, ports[{index}]" if len(parts.ports) > 1 else name
            hardware.ports[port_name] = port.replace(feed=f"{name}: {port.feed}") if port.feed else port
        hardware.loads.update({f"{name}, loads[{index}]": load for index, load in enumerate(parts.loads)})
    return hardware
