"""Estimates the range of a generator's inclusions from some of its scenes, and gives each scene its bounds.

A recipe derives those bounds from its distributions. With them, the mesh does not depend on a sample's inclusions.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np

from emsim.core.constants import Floats
from emsim.core.errors import EmsimError, InputError
from emsim.core.spec import FrozenDict, Point3, Spec, Table
from emsim.datasets.recipes.extremes import collect_names
from emsim.datasets.recipes.generators.object_roles import (
    InclusionRule,
    compute_host_bounds,
    get_geometry,
    get_material,
    infer_inclusion_rule,
    list_material_names,
)
from emsim.datasets.recipes.generators.records import encode_value
from emsim.datasets.recipes.object_zones import LESION_CLASSES
from emsim.geometry.base import merge_bounds, pad_to_3d
from emsim.materials.model import Material
from emsim.materials.tissues import BUILT_IN_MATERIALS, Tissue
from emsim.phantoms.lesions.nodes import LymphNode, compute_max_node_radius_mm
from emsim.phantoms.lesions.tumours import Tumour, compute_max_tumour_radius_mm
from emsim.simulation.scene import Scene

_MARGIN = 0.25
"""The fraction of an observed range that is added at each end.

A uniform draw lies beyond that margin of n others with the probability 2 (1 + _MARGIN)¹⁻ⁿ / (n + 1): 6e-5 for n = 32.
"""
_MIN_FREQUENT_COUNT = 4  # a count of inclusions that is seen less often may lie in the tail of its distribution
_MAX_LESION_COUNT = 64
_CORNER_SIGNS = np.array([[-1], [1]])
_TOLERANCE_MM = 1e-9


class _Inclusions:
    """The inclusions of one scene, whether present or not."""

    def __init__(self, scene: Scene, rule: InclusionRule) -> None:
        self.scene, self.indices = scene, rule.find_inclusions(scene)
        self.objects = [scene.objects[index] for index in self.indices]
        self.object_names = {name for item in self.objects for name in list_material_names(item)}
        self.lesion_names = {tumour.material.lower() for tumour in scene.tumours}
        self.lesion_names |= {name.lower() for node in scene.nodes for name in node.list_possible_materials()}
        self.counts = len(self.objects), len(scene.tumours), len(scene.nodes)

    def list_boxes(self) -> list[Floats]:
        """Return the bounds in mm of each inclusion whose position is given."""
        spheres: list[tuple[Sequence[float] | None, float]] = [
            (node.center_mm, compute_max_node_radius_mm(node.long_mm or 0)) for node in self.scene.nodes
        ]
        for tumour in self.scene.tumours:
            size_mm, spicule_ratio = tumour.diameter_mm or tumour.length_mm or 0, tumour.spicule_ratio
            radius_mm = compute_max_tumour_radius_mm(
                size_mm, tumour.ratios or [1], spicule_ratio * bool(tumour.spicules), tumour.irregularity
            )
            spheres.append((tumour.center_mm, radius_mm))
        return [get_geometry(item).get_bounds() for item in self.objects] + [
            pad_to_3d(center_mm) + _CORNER_SIGNS * pad_to_3d([radius_mm] * self.scene.dimensions)
            for center_mm, radius_mm in spheres
            if center_mm
        ]

    def list_widths_mm(self) -> list[float]:
        widths_mm = [
            float(get_geometry(item).get_feature_sizes()[: self.scene.dimensions].min()) for item in self.objects
        ]
        widths_mm += [tumour.min_width_mm for tumour in self.scene.tumours]
        widths_mm += [node.short_mm or 0 for node in self.scene.nodes]
        return [width_mm for width_mm in widths_mm if width_mm > 0]

    def find_exclusive_materials(self) -> dict[str, Material]:
        """Return the materials that the scene defines, and that only its inclusions use."""
        scene = self.scene
        names = (self.object_names | self.lesion_names) & {name.lower() for name in scene.materials}
        if not names:
            return {}
        names -= {scene.background.lower()}
        for index, item in enumerate(scene.objects):
            if index not in self.indices:
                names -= set(list_material_names(item))
        if scene.phantom or scene.antennas or scene.array:
            names -= collect_names(encode_value([scene.phantom, scene.antennas, scene.array]))
            names -= {name for name in names & BUILT_IN_MATERIALS.keys() if self._may_be_implicit(name)}
        return {key.lower(): material for key, material in scene.materials.items() if key.lower() in names}

    def _may_be_implicit(self, name: str) -> bool:
        """Return whether a phantom or an antenna may use the built-in material `name` without naming it."""
        phantom = self.scene.phantom
        if self.scene.material_roles.get_tissue_class(name) not in LESION_CLASSES:
            return True
        is_patient = bool(phantom and phantom.list_input_files())
        return is_patient and (
            getattr(phantom, "own_tumours", None) == "keep" or bool(self.objects or self.scene.nodes)
        )


class InclusionRanges(Spec):
    """What the inclusions of a generator may be. The defaults describe a generator without any."""

    rule: InclusionRule = InclusionRule()
    slot_counts: tuple[int, int, int] = (0, 0, 0)
    """The numbers of inclusion objects, tumours and nodes that the labels allow for."""
    bounds_mm: tuple[Point3, Point3] | None = None
    """The box that contains the inclusions whose positions are given, with a margin."""
    is_within_host: bool = False
    """Whether each of those lies within the bounds of its scene's other objects."""
    smallest_mm: float | None = None
    longest_node_mm: float | None = None
    object_materials: tuple[str, ...] = ()
    lesion_materials: tuple[str, ...] = ()
    """The materials of the tumours and the nodes."""
    extreme_materials: Table[str, Material] = FrozenDict()
    """They stand for the materials that the scenes define for their inclusions alone."""
    overridden_materials: tuple[str, ...] = ()
    """The built-in materials that the scenes redefine for their inclusions alone."""
    absent_node: LymphNode | None = None

    @classmethod
    def from_scenes(cls, scenes: Sequence[Scene], is_exhaustive: bool) -> Self:
        """Return the ranges of `scenes`. Unless `is_exhaustive`, other scenes may have more inclusions."""
        if not (scenes := [scene for scene in scenes if scene.inclusion_bounds is None]):
            return cls()
        rule = infer_inclusion_rule(scenes)
        all_inclusions = [_Inclusions(scene, rule) for scene in scenes]
        counts = np.array([inclusions.counts for inclusions in all_inclusions])
        max_counts = counts.max(axis=0)
        is_rare = ((counts == max_counts).sum(axis=0) < _MIN_FREQUENT_COUNT) & (max_counts > 1) & (not is_exhaustive)
        exclusive_materials = [inclusions.find_exclusive_materials() for inclusions in all_inclusions]
        extremes = _select_extreme_materials(scenes, exclusive_materials)

        def list_materials(name_sets: Iterable[set[str]]) -> tuple[str, ...]:
            names = set[str]()
            for used_names, definitions in zip(name_sets, exclusive_materials, strict=True):
                names |= (used_names - definitions.keys()) | (
                    extremes.keys() if used_names & definitions.keys() else set()
                )
            return tuple(sorted(names))

        nodes = [node for scene in scenes for node in scene.nodes]
        node_lengths_mm = [node.long_mm for node in nodes if node.long_mm]
        return cls(
            rule=rule,
            slot_counts=np.maximum(max_counts, np.minimum(2 * max_counts, _MAX_LESION_COUNT) * is_rare).tolist(),
            **_measure_extent(all_inclusions),
            smallest_mm=min((width for item in all_inclusions for width in item.list_widths_mm()), default=None),
            longest_node_mm=max(node_lengths_mm) + _MARGIN * np.ptp(node_lengths_mm) if node_lengths_mm else None,
            object_materials=list_materials(inclusions.object_names for inclusions in all_inclusions),
            lesion_materials=list_materials(inclusions.lesion_names for inclusions in all_inclusions),
            extreme_materials=extremes,
            overridden_materials=tuple(sorted(set().union(*exclusive_materials) & BUILT_IN_MATERIALS.keys())),
            absent_node=nodes[0].replace(present=False) if nodes else None,
        )

    def has_slots_for(self, scene: Scene) -> bool:
        """Return whether the labels allow for the inclusions of `scene`."""
        counts = _Inclusions(scene, self.rule).counts
        return scene.inclusion_bounds is not None or bool(np.less_equal(counts, self.slot_counts).all())

    def contains_scene(self, scene: Scene) -> bool:
        """Return whether the inclusions of `scene` lie in their zone, and are at least half as wide as the smallest."""
        if scene.inclusion_bounds is not None:
            return True
        inclusions = _Inclusions(scene, self.rule)
        zone_mm = self._compute_zone(inclusions)
        return all(zone_mm is not None and _is_inside(box, zone_mm) for box in inclusions.list_boxes()) and all(
            2 * width_mm >= (self.smallest_mm or np.inf) for width_mm in inclusions.list_widths_mm()
        )

    def _compute_zone(self, inclusions: _Inclusions) -> Floats | None:
        """Return the box in mm that the mesh must allow for. It depends on the scene's anatomy, but on no inclusion."""
        if self.bounds_mm is None:
            return None
        zone_mm = np.array(self.bounds_mm)
        host_mm = compute_host_bounds(inclusions.scene, inclusions.indices) if self.is_within_host else None
        if host_mm is None:
            return zone_mm
        # The pixels of a 2D scene cover the host in any case.
        return host_mm if inclusions.scene.dimensions == 2 else np.clip(zone_mm, *host_mm)

    def compute_scene_changes(self, scene: Scene) -> dict[str, Any]:
        """Return the fields that give `scene` the mesh and the label shapes of the generator's other scenes."""
        if scene.inclusion_bounds is not None or not any(self.slot_counts):
            return {}
        inclusions = _Inclusions(scene, self.rule)
        object_slot_count, tumour_slot_count, node_slot_count = self.slot_counts
        zone_mm, sampled_names = self._compute_zone(inclusions), self._list_sampled_materials(inclusions)
        bounds: dict[str, Any] = {"sampled_materials": sampled_names}
        changes: dict[str, Any] = {"inclusion_bounds": bounds}
        if self.extreme_materials:
            changes["materials"] = self.extreme_materials | scene.materials

        def select_defined(names: Iterable[str]) -> list[str]:
            return [name for name in names if name in self.extreme_materials or get_material(scene, name)] or ["tumour"]

        if object_slot_count and zone_mm is not None:
            zone = {"min_mm": zone_mm[0].tolist(), "max_mm": zone_mm[1].tolist(), "smallest_mm": self.smallest_mm}
            zone["materials"] = select_defined(self.object_materials)
            indices = [*inclusions.indices, *[None] * (object_slot_count - len(inclusions.indices))]
            bounds["object_zones"] = [zone | {"index": index} for index in indices]
        if tumour_slot_count or node_slot_count:
            materials = select_defined(self.lesion_materials)
            bounds |= {"zone_materials": materials, "smallest_tumour_mm": self.smallest_mm}
            bounds["longest_node_mm"] = self.longest_node_mm
            if zone_mm is not None:
                bounds |= {"zone_min_mm": zone_mm[0].tolist(), "zone_max_mm": zone_mm[1].tolist()}
            if (missing_count := tumour_slot_count - len(scene.tumours)) > 0:
                absent_tumour = Tumour(diameter_mm=self.smallest_mm, material=materials[0], present=False)
                changes["tumours"] = scene.tumours + (absent_tumour,) * missing_count
            if self.absent_node and (missing_count := node_slot_count - len(scene.nodes)) > 0:
                changes["nodes"] = scene.nodes + (self.absent_node.replace(material=materials[0]),) * missing_count
        return changes

    def require_slots(self, scene: Scene) -> None:
        """Raise InputError if `scene` has more tumours or nodes than the labels of the other samples allow for."""
        if scene.inclusion_bounds is not None:
            return
        object_count = len(self.rule.find_inclusions(scene)) if self.rule.has_lesions else 0
        counts = {"objects": object_count, "tumours": len(scene.tumours), "nodes": len(scene.nodes)}
        for (key, count), slot_count in zip(counts.items(), self.slot_counts, strict=True):
            if count > slot_count:
                cause = f"has {count} lesion{'s' * (count > 1)}, but the dataset's labels allow for {slot_count}"
                remedy = "Generate a new dataset, in which one of the first 64 samples has the largest number."
                raise InputError(key, cause, remedy)

    def _list_sampled_materials(self, inclusions: _Inclusions) -> list[str]:
        """Return the materials for which the extremes stand.

        One that is faster than all of them is omitted, so that it shortens the time step.
        """
        definitions = inclusions.find_exclusive_materials() if self.extreme_materials else {}
        names = definitions.keys() | (
            set(self.overridden_materials) - inclusions.object_names - inclusions.lesion_names
        )
        if inclusions.scene.solver == "fdtd" and definitions:
            min_permittivity = min(map(_get_limit_permittivity, self.extreme_materials.values()))
            names -= {name for name, item in definitions.items() if _get_limit_permittivity(item) < min_permittivity}
        return sorted(names)


def _is_inside(box_mm: Floats, outer_box_mm: Floats) -> bool:
    return bool(np.all(_CORNER_SIGNS * (box_mm - outer_box_mm) <= _TOLERANCE_MM))


def _measure_extent(all_inclusions: Sequence[_Inclusions]) -> dict[str, Any]:
    """Return the fields `bounds_mm` and `is_within_host`."""
    boxes, is_within_host = list[Floats](), True
    for inclusions in all_inclusions:
        if scene_boxes := inclusions.list_boxes():
            host_mm = compute_host_bounds(inclusions.scene, inclusions.indices)
            is_within_host &= host_mm is not None and _is_inside(merge_bounds(scene_boxes), host_mm)
            boxes += scene_boxes
    if not boxes:
        return {}
    bounds_mm = merge_bounds(boxes) + _MARGIN * _CORNER_SIGNS * np.ptp(boxes, axis=0)
    return {"bounds_mm": bounds_mm.tolist(), "is_within_host": is_within_host}


def _get_limit_permittivity(material: Material) -> float:
    """Return the permittivity at the highest frequencies, which limits the time step."""
    permittivity = material.permittivity or min(material.table.permittivity if material.table else ())
    return permittivity * (material.permittivity_scale or 1)


def _select_extreme_materials(
    scenes: Sequence[Scene], materials_by_scene: Sequence[dict[str, Material]]
) -> dict[str, Material]:
    """Return the materials with the least and the greatest permittivity and loss at the ends of the band.

    Each has the tissue class of its original. A further one is faster than all, by `_MARGIN` of their range.
    """
    tissue_classes: dict[Material, Tissue] = {}
    for scene, definitions in zip(scenes, materials_by_scene, strict=True):
        for name, material in definitions.items():
            if tissue_classes.get(material) != Tissue.TUMOUR:
                tissue_classes[material] = scene.material_roles.get_tissue_class(name)
    properties, band_hz = {}, scenes[0].frequencies.to_hz()[[0, -1]]
    for material, tissue_class in tissue_classes.items():
        with suppress(EmsimError):  # its sample reports a table that does not cover the band
            values = material.compute_permittivity(band_hz)
            is_tumour = tissue_class == Tissue.TUMOUR
            properties[material] = [_get_limit_permittivity(material), *values.real, *values.imag, is_tumour]
    if not properties:
        return {}
    materials, table = list(properties), np.array(list(properties.values()))
    extremes = [
        materials[index].replace(tissue_class=tissue_classes[materials[index]].name.lower())
        for index in dict.fromkeys([*table.argmin(axis=0), *table.argmax(axis=0)])
    ]
    if margin := _MARGIN * float(np.ptp(table[:, 0])):
        extremes.append(Material(permittivity=max(float(table[:, 0].min()) - margin, 1), tissue=extremes[0].tissue))
    return {f"inclusion (extreme {ordinal})": material for ordinal, material in enumerate(extremes, start=1)}
