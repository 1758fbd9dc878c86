"""Separates a scene into its antennas, each in its own frame, and the body that they illuminate."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from emsim.acceleration.equivalent_sources.interpolation import ChebyshevBox, choose_node_counts, compute_box_distances
from emsim.antennas.placement import PlacedAntenna
from emsim.core.constants import MM, Floats
from emsim.core.errors import EmsimError
from emsim.core.files import compute_content_hash
from emsim.fdtd.mesh.generation import compute_default_margin_mm
from emsim.fdtd.propagation import PropagationMedia
from emsim.fdtd.settings import ACCURACY_SETTINGS
from emsim.fdtd.solver.checkpoints import compute_digest
from emsim.geometry.base import merge_bounds
from emsim.geometry.pose import Pose
from emsim.scene.layout import Layout
from emsim.scene.parts import Mesh
from emsim.simulation.expansion import ExpandedScene, expand_scene
from emsim.simulation.hardware import PosedAntenna
from emsim.simulation.scene import Scene

_MARGIN_FACTOR = 1.5  # of the default margin; an antenna is solved once, and its mesh must hold the illuminating box
_FIXED_MESH_KEYS = "cell_mm", "min_mm", "max_mm", "x_mm", "y_mm", "z_mm", "time_step_ps"
_TRIAL_DRAW_COUNT = 8
_NODE_TOLERANCE = 3e-3
_MIN_THICKNESS_FRACTION = 0.02  # of an antenna's size
_BOX_POINT_COUNT = 5  # along each axis of an antenna's box, for the distance between two antennas


@dataclass(frozen=True, eq=False)
class IsolatedAntenna:
    """One design in its own frame, alone in the background."""

    layout: Layout
    key: str
    """A digest of the layout's inputs."""

    @cached_property
    def bounds_mm(self) -> Floats:
        return self.layout.compute_content_bounds()

    @property
    def half_size_mm(self) -> float:
        return float(np.ptp(self.bounds_mm, axis=0).max() / 2)

    @property
    def max_wavenumber(self) -> float:
        """The background's |k| at the highest frequency, in rad/mm."""
        layout = self.layout
        return abs(layout.materials[layout.background].compute_wavenumber(layout.frequencies_hz[-1])) * MM

    def create_box(self, distance_mm: float) -> ChebyshevBox:
        """Return the nodes that represent the antenna's currents at `distance_mm` or more from it."""
        counts = choose_node_counts(np.ptp(self.bounds_mm, axis=0), self.max_wavenumber, distance_mm, _NODE_TOLERANCE)
        # Two distinct nodes along each axis represent a loop of current around a sheet or a thin dielectric.
        bounds_mm = self.bounds_mm + np.array([[-1], [1]]) * _MIN_THICKNESS_FRACTION * self.half_size_mm
        return ChebyshevBox(bounds_mm, tuple(max(count, 2) for count in counts))


@dataclass(frozen=True, eq=False)
class Placement:
    antenna: IsolatedAntenna
    pose: Pose

    @cached_property
    def box_points_mm(self) -> Floats:
        """Points that fill the antenna's box, in world coordinates."""
        axes_mm = np.linspace(self.antenna.bounds_mm[0], self.antenna.bounds_mm[1], _BOX_POINT_COUNT).T
        return np.asarray(self.pose.origin + np.stack(np.meshgrid(*axes_mm), -1).reshape(-1, 3) @ self.pose.axes.T)

    def compute_distance_mm(self, points_mm: Floats) -> float:
        """Return the least distance from the antenna's box to `points_mm`, which are in world coordinates."""
        local_points_mm = (points_mm - self.pose.origin) @ self.pose.axes
        return float(compute_box_distances(self.antenna.bounds_mm, local_points_mm).min(initial=np.inf))


@dataclass(frozen=True, eq=False)
class SeparatedScene:
    body: Layout
    """The scene without its antennas. It has the inclusions."""
    placements: list[Placement]
    """The distinct placements of all views."""
    views: list[list[int]]
    """For each view, the indices of its placements, in the order of their ports."""
    is_shared: bool
    """Whether other samples of a dataset have the same antennas."""

    @cached_property
    def antennas(self) -> list[IsolatedAntenna]:
        return list(dict.fromkeys(placement.antenna for placement in self.placements))

    @cached_property
    def antenna_bounds_mm(self) -> Floats:
        return merge_bounds([placement.box_points_mm for placement in self.placements])

    @cached_property
    def neighbour_distances_mm(self) -> Floats:
        """For each placement, the distance to the nearest other antenna of a view that it is in."""
        distances_mm = np.full(len(self.placements), np.inf)
        for view in self.views:
            for index in view if len(view) > 1 else ():
                points_mm = np.concatenate([self.placements[other].box_points_mm for other in view if other != index])
                distances_mm[index] = min(distances_mm[index], self.placements[index].compute_distance_mm(points_mm))
        return distances_mm


def is_separable(expanded: ExpandedScene) -> bool:
    """Return whether the scene has antennas, and no source, result, wall or mesh that needs the whole domain."""
    scene = expanded.scene
    has_fixed_mesh = any(getattr(scene.mesh, key) for key in _FIXED_MESH_KEYS)
    has_wall = any(
        body.is_metal and not np.isfinite(body.geometry.get_extended_bounds()).all() for body in expanded.layout.bodies
    )
    needs_whole_domain = scene.ports or scene.loads or has_fixed_mesh or has_wall or not scene.can_share_background
    return bool(expanded.hardware[0].antennas) and not needs_whole_domain


def separate_scene(expanded: ExpandedScene, draw_sample: Callable[[int], Scene] | None = None) -> SeparatedScene:
    """Return the parts of a scene that `is_separable`. `draw_sample` returns the samples of its dataset, if any."""
    scene, layout, hardware_bodies = expanded.scene, expanded.layout, set(expanded.hardware[0].bodies)
    bodies = tuple(body for body in layout.bodies if body not in hardware_bodies)
    is_shared = bool(draw_sample and _has_repeated_scanner(scene, draw_sample))
    antennas, placements, views = dict[object, IsolatedAntenna](), dict[object, Placement](), []
    indices: dict[object, int] = {}
    for hardware in expanded.hardware:
        views.append(view := list[int]())
        for posed in hardware.antennas:
            design_key = posed.board, posed.pose.bend_radius_mm
            if design_key not in antennas:
                antennas[design_key] = _isolate_antenna(scene, layout, posed)
            key = (
                antennas[design_key],
                *((values.round(6) + 0.0).tobytes() for values in (posed.pose.origin, posed.pose.axes)),
            )
            placements.setdefault(key, Placement(antennas[design_key], Pose(posed.pose.origin, posed.pose.axes)))
            view.append(indices.setdefault(key, len(indices)))
    body_layout = replace(layout, bodies=bodies, ports={}, loads={}, calibration=(), shortcuts=False)
    return SeparatedScene(body_layout, list(placements.values()), views, is_shared)


def _isolate_antenna(scene: Scene, layout: Layout, posed: PosedAntenna) -> IsolatedAntenna:
    margin_mm = scene.mesh.margin_mm or compute_default_margin_mm(
        PropagationMedia.from_layout(layout), ACCURACY_SETTINGS[scene.accuracy]
    )
    isolated_scene = Scene(
        solver="fdtd",
        frequencies=scene.frequencies,
        background=scene.background,
        accuracy=scene.accuracy,
        materials=scene.materials,
        antennas=(PlacedAntenna(design=posed.board, bend_radius_mm=posed.pose.bend_radius_mm),),
        shortcuts=False,
        mesh=Mesh(
            refinement=scene.mesh.refinement,
            margin_mm=_MARGIN_FACTOR * margin_mm,
            absorber_cells=scene.mesh.absorber_cells,
        ),
    )
    isolated_layout = expand_scene(isolated_scene, layout.device).layout
    # Only the materials that the antenna uses enter the key, and they may be metal, which the layout does not list.
    used_names = {scene.background, *posed.board.list_material_names()}
    materials = sorted(
        (name.lower(), item.model_dump_json())
        for name, item in scene.materials.items()
        if name.lower() in map(str.lower, used_names)
    )
    input_hashes = [compute_content_hash(path) for path in isolated_scene.list_input_files()]
    description = isolated_scene.model_dump_json(exclude={"materials"})
    return IsolatedAntenna(isolated_layout, compute_digest([description, materials, input_hashes, layout.device]))


def _has_repeated_scanner(scene: Scene, draw_sample: Callable[[int], Scene]) -> bool:
    """Return whether two of a dataset's first samples have the antennas and the background of `scene`."""
    description, match_count = describe_scanner(scene), 0
    for index in range(_TRIAL_DRAW_COUNT if description else 0):
        with suppress(EmsimError, IndexError):  # an invalid sample reports its own error
            match_count += describe_scanner(draw_sample(index)) == description
        if match_count > 1:
            return True
    return False


def describe_scanner(scene: Scene) -> Hashable:
    """Return a value that two scenes share if they share their antennas' models, or None if the body bends those."""
    groups = [*scene.antennas, *([scene.array] if scene.array else [])]
    if any(group.conform for group in groups):
        return None
    designs = [item.design if isinstance(item, PlacedAntenna) else item.antenna for item in groups]
    part_names = [name for design in designs for name in design.board().list_material_names()]
    return *designs, scene.frequencies, *(scene.materials.get(name) for name in (scene.background, *part_names))
