"""Determines which objects of a recipe are inclusions, and the zone that contains every draw of each.

A dataset is labelled by its inclusions, so the decision is made for the whole recipe and never for one sample.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from pydantic import TypeAdapter, ValidationError

from emsim.core.constants import Floats
from emsim.core.errors import EmsimError
from emsim.datasets.recipes.distributions import Distribution
from emsim.datasets.recipes.extremes import (
    Table,
    collect_names,
    has_distribution,
    iterate_leaves,
    list_extremes,
    list_options,
    list_tables,
)
from emsim.geometry.base import Geometry, merge_bounds, pad_to_3d
from emsim.materials.model import Material
from emsim.materials.roles import infer_tissue_class
from emsim.materials.tissues import BUILT_IN_MATERIALS, METAL, Tissue
from emsim.scene.mesh_object import MeshObject
from emsim.scene.voxels import Voxels
from emsim.simulation.scene import AnyObject
from emsim.simulation.scene_references import resolve_references

LESION_CLASSES = frozenset({Tissue.TUMOUR, Tissue.NODE})
_ROUNDED_SHAPES = {"sphere", "ellipsoid", "circle", "ellipse"}
_OBJECT_ADAPTER: TypeAdapter[AnyObject] = TypeAdapter(AnyObject)
_CORNER_SIGNS = np.array([[-1], [1]])


def list_material_extremes(template: Table, name: str) -> list[Table]:
    """Return the complete definitions of the material `name` (in lower case) at its distributions' extremes."""
    materials = template["materials"] if isinstance(template.get("materials"), dict) else {}
    for key, definition in materials.items():
        if key.lower() == name:
            return [
                resolve_references({"materials": {key: item}})["materials"][key] for item in list_extremes(definition)
            ]
    return [BUILT_IN_MATERIALS[name].model_dump(mode="json", exclude_none=True)] if name in BUILT_IN_MATERIALS else []


def collect_tissue_classes(template: Table, name: str) -> set[Tissue]:
    """Return the tissue classes that the material `name` (in lower case) has over all samples."""
    definitions = [
        definition
        for materials in list_options(template.get("materials"))
        if isinstance(materials, dict)
        for key, value in materials.items()
        if key.lower() == name
        for definition in list_options(value)
        if isinstance(definition, dict)
    ]
    if (
        not definitions and name not in BUILT_IN_MATERIALS
    ):  # `Recipe.check` reports an unknown material, with its location
        return {Tissue.OTHER}
    class_names = [leaf for item in definitions for leaf in iterate_leaves(item.get("tissue_class"))] or [None]
    return {
        Tissue.__members__.get(str(class_name).upper(), Tissue.OTHER)
        if class_name
        else infer_tissue_class(name) or Tissue.OTHER
        for class_name in class_names
    }


def find_varied_materials(template: Table) -> set[str]:
    materials = template["materials"] if isinstance(template.get("materials"), dict) else {}
    return {name.lower() for name, definition in materials.items() if has_distribution(definition)}


@dataclass(frozen=True)
class ObjectDraws:
    """The values that one item of `objects` takes over all samples."""

    index: int
    extremes: list[Table]
    is_varied: bool
    is_rotation_varied: bool
    material_names: set[str]
    materials: list[Material]
    tissue_classes: set[Tissue]

    @property
    def shapes(self) -> set[str]:
        return {str(table.get("shape")) for table in self.extremes}

    @property
    def may_be_metal(self) -> bool:
        return (
            "wire" in self.shapes
            or METAL in self.material_names
            or any(material.is_conductor for material in self.materials)
        )

    @property
    def may_be_tissue(self) -> bool:
        return not self.may_be_metal and (
            not self.materials or any(material.tissue is not False for material in self.materials)
        )

    @property
    def is_tissue_like(self) -> bool:
        """Whether a material has `tissue = true`, or has no `tissue` key and is conductive or dispersive."""
        return self.may_be_tissue and any(
            material.tissue is not False
            and (material.tissue or material.conductivity_s_m or material.poles or material.table)
            for material in self.materials
        )

    def may_have_class(self, *classes: Tissue) -> bool:
        return not self.may_be_metal and not self.tissue_classes.isdisjoint(classes)


def find_listed_lesions(template: Table) -> list[Table]:
    """Return the objects of tumour or node tissue among the options of an `objects` list that is drawn whole.

    An object with the same geometry and another material is included.
    """
    if not isinstance(objects := template.get("objects"), Distribution):
        return []
    tables = [
        table for items in objects.options if isinstance(items, list) for table in items if isinstance(table, dict)
    ]
    geometries = [
        table | {"material": None}
        for table in tables
        if "material" in table and collect_tissue_classes(template, str(table["material"]).lower()) & LESION_CLASSES
    ]
    return [table for table in tables if table | {"material": None} in geometries]


def list_object_draws(template: Table) -> list[ObjectDraws]:
    """Return the draws of each item of `objects`.

    If the list is drawn whole, its options count as the draws of each index. Lesions then follow all other objects,
    wherever they are listed, and each of their indices may hold any of them.
    """
    objects, varied_materials = template.get("objects"), find_varied_materials(template)
    is_list_distribution, lesions = isinstance(objects, Distribution), find_listed_lesions(template)
    full_lists = [items for items in list_options(objects) if isinstance(items, list)]
    lists_without_lesions = [[item for item in items if item not in lesions] for items in full_lists]
    items_by_index = [
        [items[index] for items in lists_without_lesions if index < len(items)]
        for index in range(max(map(len, lists_without_lesions), default=0))
    ]
    items_by_index += [lesions] * max((sum(item in lesions for item in items) for items in full_lists), default=0)
    materials: dict[str, list[Material]] = {}
    tissue_classes: dict[str, set[Tissue]] = {}
    all_draws = []
    for index, items in enumerate(items_by_index):
        extremes = [table for item in items for table in list_extremes(item) if isinstance(table, dict)]
        names = collect_names([table.get("material") for table in extremes])
        for name in names - materials.keys():
            materials[name], tissue_classes[name] = [], collect_tissue_classes(template, name)
            with suppress(ValidationError):  # `Recipe.check` reports it, with its location
                materials[name] = [Material.model_validate(item) for item in list_material_extremes(template, name)]
        has_differing_lists = is_list_distribution and (
            items is lesions or items != items[:1] * len(lists_without_lesions)
        )
        all_draws.append(
            ObjectDraws(
                index,
                extremes,
                is_varied=has_distribution(items) or has_differing_lists or bool(names & varied_materials),
                is_rotation_varied=any(
                    isinstance(option, dict) and has_distribution(option.get("rotation_deg")) for option in items
                ),
                material_names=names,
                materials=[material for name in sorted(names) for material in materials[name]],
                tissue_classes={tissue for name in names for tissue in tissue_classes[name]},
            )
        )
    return all_draws


def find_inclusions(template: Table, all_draws: list[ObjectDraws]) -> list[ObjectDraws]:
    """Return the objects that may be tumours or nodes, if any lesion varies, or else the small objects that vary."""
    lesions = [
        draws
        for draws in all_draws
        if draws.may_have_class(Tissue.TUMOUR) or (draws.is_varied and draws.may_have_class(Tissue.NODE))
    ]
    if list_tables(template, "tumours") or list_tables(template, "nodes") or any(draws.is_varied for draws in lesions):
        return lesions
    return [
        draws
        for draws in all_draws
        if draws.is_varied and (draws.is_tissue_like or (draws.may_be_tissue and draws.shapes <= _ROUNDED_SHAPES))
        if not any("path" in table for table in draws.extremes)
        if "phantom" in template or _is_inclusion_sized(draws, all_draws[: draws.index])
    ]


def _is_inclusion_sized(draws: ObjectDraws, earlier_draws: list[ObjectDraws]) -> bool:
    """Return whether, in every sample, the object is at most half as wide as an earlier one that may be tissue."""

    def measure_widths(draws: ObjectDraws) -> list[float]:
        # A body from a file is a patient's, so it counts as large without reading the file.
        if any("path" in table for table in draws.extremes):
            return [np.inf]
        return [
            float(geometry.get_feature_sizes().max()) for geometry in map(_create_geometry, draws.extremes) if geometry
        ] or [0.0]

    width_mm = max(measure_widths(draws))
    return any(
        earlier_object.may_be_tissue and 2 * width_mm <= min(measure_widths(earlier_object))
        for earlier_object in earlier_draws
    )


def compute_object_zone(draws: ObjectDraws) -> Table:
    """Return the keys of the object's `ObjectZone` except `materials`, or {} if none of its draws is valid."""
    boxes, widths_mm = [], list[float]()
    ignored_keys = {"rotation_deg"} if draws.is_rotation_varied else set()
    tables = (
        {key: table[key] for key in sorted(table.keys() - ignored_keys)} | {"material": ""} for table in draws.extremes
    )
    distinct_tables: dict[str, Table] = {repr(table): table for table in tables}
    for table in distinct_tables.values():
        if geometry := _create_geometry(table):
            boxes.append(
                _compute_rotation_bounds(table, geometry) if draws.is_rotation_varied else geometry.get_bounds()
            )
            widths_mm.append(min(table.get("radii_mm", [np.inf])) * 2)
            widths_mm.append(float(geometry.get_feature_sizes()[: geometry.get_dimension_count()].min()))
            if table["shape"] == "cylinder" and draws.is_varied:  # its rim is widest between its ends' extremes
                boxes.append(np.sort([table["start_mm"], table["end_mm"]], axis=0) + _CORNER_SIGNS * table["radius_mm"])
    if not boxes or not 0 < min(widths_mm) < np.inf:
        return {}
    min_mm, max_mm = merge_bounds(boxes).tolist()
    return {"index": draws.index, "min_mm": min_mm, "max_mm": max_mm, "smallest_mm": min(widths_mm)}


def _compute_rotation_bounds(table: Table, geometry: Geometry) -> Floats:
    """Return the box in mm that contains an unrotated object in any rotation about its centre or its own origin."""
    pivot_mm = pad_to_3d(table.get("center_mm") or table.get("offset_mm") or (0, 0, 0))
    radius_mm = max(table.get("radii_mm") or [np.linalg.norm(np.abs(geometry.get_bounds() - pivot_mm).max(axis=0))])
    return np.asarray(pivot_mm + _CORNER_SIGNS * pad_to_3d([radius_mm] * geometry.get_dimension_count()))


def _create_geometry(table: Table) -> Geometry | None:
    try:
        item = _OBJECT_ADAPTER.validate_python(table)
        if isinstance(item, MeshObject):
            return item.build_body("objects").geometry
    except (ValidationError, EmsimError):  # the sample that draws it reports the error, with its location
        return None
    return None if isinstance(item, Voxels) else item
