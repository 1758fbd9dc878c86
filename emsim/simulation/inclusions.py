"""Adds the inclusions to a layout. A dataset is labelled by them, so their zones shape the mesh instead of them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from emsim.core.constants import Floats
from emsim.core.errors import InputError
from emsim.geometry.base import compute_midpoints, merge_bounds, pad_to_3d
from emsim.geometry.volume import Volume
from emsim.materials.tissues import Tissue
from emsim.phantoms.anatomy import Anatomy, Lesion
from emsim.phantoms.lesions.containment import compute_host_mask
from emsim.phantoms.lesions.nodes import (
    MIN_NODE_WIDTH_MM,
    LymphNode,
    PlacedNode,
    compute_max_node_radius_mm,
    place_nodes,
)
from emsim.phantoms.lesions.tumours import Tumour, place_tumours
from emsim.scene.inclusion_bounds import InclusionBounds
from emsim.scene.layout import Body, Layout, Zone
from emsim.simulation.scene import Scene

_CORNER_SIGNS = np.array([[-1], [1]])  # a centre plus this times a half-width gives the lower and upper corners
_BOUNDS_TOLERANCE_MM = 1e-9


def add_inclusions(
    scene: Scene, layout: Layout, anatomy: Anatomy | None
) -> tuple[Layout, list[Lesion], list[PlacedNode]]:
    """Return `layout` with the scene's inclusions and their zones, all simulated tumours, and the placed nodes.

    The tumours are those of `scene.tumours`, then the bodies of tumour tissue, and then the patient's own.
    """
    limits = scene.effective_bounds
    layout, object_zones = _mark_object_inclusions(layout, limits, scene.dimensions)
    layout = _remove_sampled_materials(layout, len(anatomy.bodies) if anatomy else 0)
    tumour_bodies, zones, added_tumours = list_tumour_bodies(layout.bodies, anatomy), [], []
    is_background_host = bool(scene.tumours or scene.nodes) and bool(compute_host_mask(layout.remove_inclusions())[0])
    if scene.tumours:
        host_anatomy = anatomy or Anatomy(
            (), _compute_tumour_bounds(scene.tumours, layout.background_bodies, limits, scene.dimensions)
        )
        min_width_mm = limits.smallest_tumour_mm or min(tumour.min_width_mm for tumour in scene.tumours)
        drawn_names = [tumour.material for tumour in scene.tumours]
        materials = _list_zone_materials(drawn_names, limits.zone_materials, layout.sampled_materials)
        zones.append(Zone("the smallest tumour", host_anatomy.tumour_bounds, materials, min_width_mm))
        placements = place_tumours(scene.tumours, layout, host_anatomy, scene.dimensions)
        layout = replace(layout, bodies=layout.bodies + tuple(body for body, _ in placements))
        added_tumours = [tumour for _, tumour in placements]
    nodes = []
    if scene.nodes:
        nodes = place_nodes(scene.nodes, layout, anatomy)
        zones += _create_node_zones(
            scene.nodes, anatomy.node_sites_mm if anatomy else (), limits, layout.sampled_materials
        )
    zones = [replace(zone, includes_background=is_background_host) for zone in zones]
    layout = replace(layout, bodies=layout.bodies + tuple(node.body for node in nodes), zones=(*zones, *object_zones))

    existing_tumours = [_measure_tumour(layout, body.geometry.get_bounds(), body) for body in tumour_bodies]
    for tumour in (anatomy.native_lesions or ()) if anatomy else ():
        bounds_mm = pad_to_3d(tumour.center_mm) + _CORNER_SIGNS * pad_to_3d([2 * tumour.diameter_mm] * scene.dimensions)
        # A later object may cover a patient's tumour.
        if not scene.objects or _measure_tumour(layout, bounds_mm, layout.bodies[0]):
            existing_tumours.append(tumour)
    return layout, added_tumours + [tumour for tumour in existing_tumours if tumour], nodes


def list_tumour_bodies(bodies: Sequence[Body], anatomy: Anatomy | None) -> list[Body]:
    """Return the bodies that contain tumour tissue, except a phantom's volume, which lists its own tumours."""
    volumes = [body.geometry for body in anatomy.bodies if isinstance(body.geometry, Volume)] if anatomy else []
    return [
        body
        for body in bodies
        if Tissue.TUMOUR in body.mixture_table.tissue_classes and not any(body.geometry is volume for volume in volumes)
    ]


def _mark_object_inclusions(layout: Layout, limits: InclusionBounds, dimensions: int) -> tuple[Layout, list[Zone]]:
    """Set `is_inclusion` on the objects that have a zone, and return the zones, which shape the mesh instead."""
    bodies, sampled_names = list(layout.bodies), layout.sampled_materials
    # The zone of an object that this sample lacks has a negative key.
    zones_by_object = {
        -1 - zone_index if zone.index is None else zone.index: Zone(
            "the zone of an object" if zone.index is None else f"objects[{zone.index}]",
            np.array([zone.min_mm, zone.max_mm]),
            _list_zone_materials([], zone.materials, sampled_names),
            zone.smallest_mm,
            includes_background=True,
            is_object=True,
        )
        for zone_index, zone in enumerate(limits.object_zones)
    }
    object_bodies = [(body_index, body) for body_index, body in enumerate(bodies) if body.is_object]
    for object_index, (body_index, body) in enumerate(object_bodies):
        if body.is_metal or isinstance(body.geometry, Volume):
            continue
        bounds_mm = body.geometry.get_bounds()
        if Tissue.TUMOUR in body.mixture_table.tissue_classes and (
            limits.smallest_tumour_mm or "twin" in layout.calibration
        ):
            zone_bounds_mm = _get_zone_bounds(limits)
            default_zone = Zone(
                body.name,
                bounds_mm if zone_bounds_mm is None else zone_bounds_mm,
                _list_zone_materials([], limits.zone_materials, sampled_names),
                limits.smallest_tumour_mm or float(body.geometry.get_feature_sizes()[:dimensions].min()),
                includes_background=True,
                is_object=True,
            )
            zones_by_object.setdefault(object_index, default_zone)
        if zone := zones_by_object.get(object_index):
            # A zone that the user gave need not contain its object.
            is_outside = np.any(_CORNER_SIGNS * (bounds_mm - zone.bounds_mm) > _BOUNDS_TOLERANCE_MM)
            zones_by_object[object_index] = replace(
                zone,
                bounds_mm=merge_bounds([zone.bounds_mm, bounds_mm]) if is_outside else zone.bounds_mm,
                materials=_list_zone_materials(body.mixture_table.materials, zone.materials, sampled_names),
            )
            bodies[body_index] = replace(body, is_inclusion=True)
    return replace(layout, bodies=tuple(bodies)), list(zones_by_object.values())


def _remove_sampled_materials(layout: Layout, phantom_body_count: int) -> Layout:
    """Replace each sampled material in the phantom's mixture tables by the background.

    A patient's table still lists the material of the tumours that were removed, and that must not shape the mesh.
    """
    if not layout.sampled_materials:
        return layout
    bodies = list(layout.bodies)
    for index, body in enumerate(bodies[:phantom_body_count]):
        names = tuple(
            name if name in layout.fixed_materials else layout.background for name in body.mixture_table.materials
        )
        bodies[index] = replace(body, mixture_table=replace(body.mixture_table, materials=names))
    return replace(layout, bodies=tuple(bodies))


def _list_zone_materials(
    drawn_names: Sequence[str], bounding_names: Sequence[str] | None, sampled_names: frozenset[str]
) -> tuple[str, ...]:
    """Return the sorted materials of a zone. If there are `bounding_names`, they stand for the `sampled_names`."""
    names = {name.lower() for name in (*drawn_names, *(bounding_names or ()))}
    return tuple(sorted(names - sampled_names if bounding_names else names))


def _get_zone_bounds(limits: InclusionBounds) -> Floats | None:
    min_mm, max_mm = limits.zone_min_mm, limits.zone_max_mm
    return np.array([min_mm, max_mm]) if min_mm and max_mm else None


def _compute_tumour_bounds(
    tumours: Sequence[Tumour], background_bodies: Sequence[Body], limits: InclusionBounds, dimensions: int
) -> Floats:
    """Return the box in mm in which tumours may lie, in a scene without a phantom.

    It contains the dielectric bodies, and either the zone of `limits` or the tumours that have a `center_mm`.
    """
    boxes = [body.geometry.get_bounds() for body in background_bodies if not body.is_metal]
    if (zone_bounds_mm := _get_zone_bounds(limits)) is not None:
        boxes.append(zone_bounds_mm)
    else:
        positioned_tumours = [tumour for tumour in tumours if len(tumour.center_mm or ()) == dimensions]
        boxes += [tumour.build_geometry(tumour.center_mm or ())[0].get_bounds() for tumour in positioned_tumours]
    if not boxes:
        remedy = "Add a [phantom] or an object of tissue, or give center_mm."
        raise InputError("tumours", "have no body to lie in", remedy)
    return merge_bounds(boxes)


def _create_node_zones(
    nodes: Sequence[LymphNode], sites_mm: Sequence[Floats], limits: InclusionBounds, sampled_names: frozenset[str]
) -> list[Zone]:
    """Return zones that contain any standard node, at any site and at each node's centre."""
    max_length_mm = max(limits.longest_node_mm or 0, *(node.long_mm or 0 for node in nodes))
    corner_offsets_mm = _CORNER_SIGNS * compute_max_node_radius_mm(max_length_mm)
    boxes = [site_mm + corner_offsets_mm for site_mm in sites_mm] if any(node.site for node in nodes) else []
    if (zone_bounds_mm := _get_zone_bounds(limits)) is not None:
        boxes.append(zone_bounds_mm)
    unbounded_nodes = [node for node in nodes if not node.site and (zone_bounds_mm is None or not node.center_mm)]
    boxes += [np.array(node.center_mm or (0, 0, 0)) + corner_offsets_mm for node in unbounded_nodes]
    widths_mm = [MIN_NODE_WIDTH_MM, limits.smallest_tumour_mm, *(node.short_mm for node in nodes)]
    drawn_names = [name for node in nodes for name in node.list_possible_materials()]
    materials = _list_zone_materials(drawn_names, limits.zone_materials, sampled_names)
    return [Zone("the smallest node", box, materials, min(filter(None, widths_mm))) for box in boxes]


def _measure_tumour(layout: Layout, bounds_mm: Floats, body: Body) -> Lesion | None:
    """Return the centroid and size of the tumour tissue of `body` within `bounds_mm` that no later body covers."""
    dimensions = body.geometry.get_dimension_count()
    points_per_axis = 400 if dimensions == 2 else 80
    axes_mm = [
        compute_midpoints(np.linspace(low_mm, high_mm, points_per_axis + 1 if axis < dimensions else 2))
        for axis, (low_mm, high_mm) in enumerate(bounds_mm.T)
    ]
    body_index = layout.bodies.index(body)
    start_index, stop_index = layout.material_offsets[body_index : body_index + 2]
    material_indices = layout.rasterise_materials(axes_mm[0], axes_mm[1], axes_mm[2])
    is_in_body = (start_index <= material_indices) & (material_indices < stop_index)
    tumour_points = np.nonzero(is_in_body & (layout.tissue_classes[material_indices] == Tissue.TUMOUR))
    if not (point_count := len(tumour_points[0])):
        return None
    center_mm = tuple(float(axes_mm[axis][tumour_points[axis]].mean()) for axis in range(dimensions))
    volume = point_count * float(np.prod(np.ptp(bounds_mm, axis=0)[:dimensions] / points_per_axis))  # mm² in 2D
    is_malignant = body.mixture_table.compute_malignant_mask(layout.material_roles)
    return Lesion.from_size(center_mm, volume, bool(is_malignant[material_indices[tumour_points] - start_index].any()))
