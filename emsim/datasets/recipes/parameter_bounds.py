"""Computes the bounds of a recipe's inclusions: its tumours, its nodes, and the objects that count as such.

Each sample's `inclusion_bounds` holds them, so that its mesh depends on the possible draws and not on its own.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from emsim.datasets.recipes.extremes import (
    Table,
    collect_names,
    has_distribution,
    iterate_leaves,
    list_extremes,
    list_tables,
)
from emsim.datasets.recipes.object_zones import (
    LESION_CLASSES,
    ObjectDraws,
    collect_tissue_classes,
    compute_object_zone,
    find_inclusions,
    find_listed_lesions,
    find_varied_materials,
    list_material_extremes,
    list_object_draws,
)
from emsim.materials.tissues import BUILT_IN_MATERIALS, Tissue
from emsim.phantoms.kinds import MATERIAL_KEYS
from emsim.phantoms.lesions.nodes import NODE_MATERIALS, compute_max_node_radius_mm
from emsim.phantoms.lesions.tumours import Tumour, compute_max_tumour_radius_mm, compute_min_tumour_width_mm
from emsim.simulation.labels import NATIVE_TUMOUR_SLOT_COUNT


class InclusionEnvelope(NamedTuple):
    """What the inclusions of a recipe may be, over all of its samples."""

    bounds: Table
    """The keys of `InclusionBounds`. They are validated with each scene, after the keys that they derive from."""
    materials: Table
    """The definitions that represent the extremes of the varied materials."""
    listed_lesions: Sequence[Table] = ()
    """If the list of objects is drawn whole, the objects among its options that are inclusions."""
    optional_materials: frozenset[str] = frozenset()
    """The varied materials that only a drawn name or an inclusion can bring into a sample."""

    def create_sample_bounds(self, objects: Any) -> Table:
        """Return `bounds`, with the index of each zone set to that of its inclusion in one sample's `objects`."""
        if not (self.listed_lesions and isinstance(objects, list) and "object_zones" in self.bounds):
            return self.bounds
        indices = (index for index, item in enumerate(objects) if item in self.listed_lesions)
        zones = [zone | {"index": next(indices, None)} for zone in self.bounds["object_zones"]]
        return self.bounds | {"object_zones": zones}

    @property
    def object_indices(self) -> list[int]:
        """The indices of the objects that are inclusions."""
        return [zone["index"] for zone in self.bounds.get("object_zones", ())]

    @property
    def sampled_materials(self) -> list[str]:
        """The varied materials that only inclusions use."""
        return list(self.bounds.get("sampled_materials", ()))


EMPTY_ENVELOPE = InclusionEnvelope({}, {})


def compute_envelope(template: Table) -> InclusionEnvelope:
    tumours = list_tables(template, "tumours")
    nodes = list_tables(template, "nodes")
    all_draws = list_object_draws(template)
    zones = [(draws, zone) for draws in find_inclusions(template, all_draws) if (zone := compute_object_zone(draws))]
    lesion_materials = [item.get("material", "tumour") for item in tumours]
    lesion_materials += [item.get("material", list(NODE_MATERIALS)) for item in nodes]
    lesion_material_names = collect_names(lesion_materials)
    varied_names = lesion_material_names.union(*(draws.material_names for draws, _ in zones)) & find_varied_materials(
        template
    )
    extremes = {
        name: {
            f"{name} (extreme {ordinal})": item
            for ordinal, item in enumerate(list_material_extremes(template, name), start=1)
        }
        for name in sorted(varied_names)
    }
    inclusion_indices = {draws.index for draws, _ in zones}
    hardware_names = collect_names([template.get("antennas"), template.get("array")])
    if template.keys() & {"antennas", "array"}:  # a design need not name its default substrate
        hardware_names |= {name for name, material in BUILT_IN_MATERIALS.items() if not material.tissue}
    optional_names = frozenset(
        name for name in find_varied_materials(template) - hardware_names if not _may_be_in_phantom(name, template)
    )
    other_objects = [draws.extremes for draws in all_draws if draws.index not in inclusion_indices]
    sampled_names = optional_names - collect_names([template.get("background", "air"), other_objects])

    def list_zone_materials(names: set[str]) -> list[str]:
        return [*sorted(names - sampled_names), *(item for name in sorted(names) for item in extremes.get(name, ()))]

    bounds = _compute_lesion_limits(tumours, nodes)
    if lesion_material_names & varied_names or has_distribution(lesion_materials):
        bounds["zone_materials"] = list_zone_materials(lesion_material_names)
    if zones:
        bounds["object_zones"] = [
            zone | {"materials": list_zone_materials(draws.material_names)} for draws, zone in zones
        ]
    if sampled_names:
        bounds["sampled_materials"] = sorted(sampled_names)
    if slot_count := _count_drawn_tumour_slots(template, all_draws, inclusion_indices):
        bounds["tumour_slot_count"] = slot_count
    materials = {name: item for items in extremes.values() for name, item in items.items()}
    return InclusionEnvelope(bounds, materials, find_listed_lesions(template), optional_names)


def _count_drawn_tumour_slots(template: Table, all_draws: list[ObjectDraws], inclusion_indices: set[int]) -> int:
    """Return the maximum tumour count of the bodies if a draw decides whether the anatomy has tumour tissue, or 0."""

    collect_classes = cache(partial(collect_tissue_classes, template))

    def list_tumour_flags(tables: list[Any]) -> set[bool]:
        flags = set[bool]()
        for table in tables:
            if isinstance(table, dict):
                names = collect_names([table[key] for key in table.keys() & MATERIAL_KEYS])
                class_sets = [collect_classes(name) for name in names]
                flags |= {any(Tissue.TUMOUR in classes for classes in class_sets), {Tissue.TUMOUR} in class_sets}
        return flags

    phantom_flags = list_tumour_flags(list_extremes(template.get("phantom")))
    flags_by_index = {draws.index: list_tumour_flags(draws.extremes) for draws in all_draws}
    if len(phantom_flags) < 2 and all(
        len(flags_by_index[index]) < 2 for index in flags_by_index.keys() - inclusion_indices
    ):
        return 0
    return sum(map(any, flags_by_index.values())) + NATIVE_TUMOUR_SLOT_COUNT * bool(phantom_flags)


def _may_be_in_phantom(name: str, template: Table) -> bool:
    phantoms = [phantom for phantom in list_extremes(template.get("phantom")) if isinstance(phantom, dict)]
    phantom_strings, is_patient = collect_names(phantoms), any("path" in phantom for phantom in phantoms)
    tissue_classes = collect_tissue_classes(template, name)
    if (
        is_patient
        and tissue_classes == {Tissue.TUMOUR}
        and list_tables(template, "tumours")
        and "keep" not in phantom_strings
    ):
        return False  # a patient's own tumours are removed
    is_lesion = tissue_classes <= LESION_CLASSES
    return name in phantom_strings or (bool(phantoms) and name in BUILT_IN_MATERIALS and (is_patient or not is_lesion))


def _compute_lesion_limits(tumours: list[Table], nodes: list[Table]) -> Table:
    """Return the size limits and the zone corners of the tumours and nodes, as keys of `InclusionBounds`."""
    widths_mm = _collect_sizes([node.get("short_mm") for node in nodes])
    bounding_spheres = [
        (node.get("center_mm"), compute_max_node_radius_mm(max(_collect_sizes(node.get("long_mm")), default=0)))
        for node in nodes
    ]
    for tumour in tumours:
        sizes_mm = _collect_sizes(tumour.get("diameter_mm"), tumour.get("length_mm"))
        ratios = _collect_sizes(tumour.get("ratios")) or [1]
        widths_mm += [compute_min_tumour_width_mm(size_mm, ratios) for size_mm in sizes_mm]
        spicule_ratios = _collect_sizes(tumour.get("spicule_ratio", Tumour.model_fields["spicule_ratio"].default))
        spicule_ratio = max(spicule_ratios, default=0) if _collect_sizes(tumour.get("spicules")) else 0
        irregularity = max(_collect_sizes(tumour.get("irregularity")), default=0)
        radius_mm = compute_max_tumour_radius_mm(max(sizes_mm, default=0), ratios, spicule_ratio, irregularity)
        bounding_spheres.append((tumour.get("center_mm"), radius_mm))

    bounds: Table = {"smallest_tumour_mm": min(widths_mm)} if widths_mm else {}
    if node_lengths_mm := _collect_sizes([node.get("long_mm") for node in nodes]):
        bounds["longest_node_mm"] = max(node_lengths_mm)
    corners_mm = [
        np.add(center_mm, sign * radius_mm)
        for center_template, radius_mm in bounding_spheres
        for center_mm in _list_centres(center_template)
        for sign in (-1, 1)
    ]
    if corners_mm and has_distribution([[item[key] for key in item.keys() - {"seed"}] for item in tumours + nodes]):
        bounds |= {
            "zone_min_mm": np.min(corners_mm, axis=0).tolist(),
            "zone_max_mm": np.max(corners_mm, axis=0).tolist(),
        }
    return bounds


def _collect_sizes(*values: Any) -> list[float]:
    return [leaf for leaf in iterate_leaves(list(values)) if isinstance(leaf, int | float) and leaf > 0]


def _list_centres(value: Any) -> list[list[float]]:
    points = [point for point in list_extremes(value) if isinstance(point, list) and len(point) > 1]
    return [[*point, 0][:3] for point in points if all(isinstance(x, int | float) for x in point)]
