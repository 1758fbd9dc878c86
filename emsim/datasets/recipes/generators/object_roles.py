"""Determines which objects of a generator's scenes are inclusions, by the rules that `object_zones` has for recipes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from emsim.core.constants import Floats
from emsim.core.spec import Spec
from emsim.datasets.recipes.object_zones import LESION_CLASSES
from emsim.geometry.base import Geometry, merge_bounds, pad_to_3d
from emsim.geometry.shapes import Circle, Ellipse, Ellipsoid, Shape, Sphere, Wire
from emsim.materials.model import Material
from emsim.materials.tissues import BUILT_IN_MATERIALS
from emsim.scene.mesh_object import MeshObject
from emsim.scene.voxels import Voxels
from emsim.simulation.scene import AnyObject, Scene


class InclusionRule(Spec):
    """The objects that are inclusions. It applies to every sample of a generator."""

    has_lesions: bool = False
    """Whether every object of tumour or node tissue is one."""
    indices: tuple[int, ...] = ()
    """The indices of the other inclusions in `objects`."""
    has_variable_count: bool = False
    """Whether all objects after the last of `indices` are inclusions too."""

    def find_inclusions(self, scene: Scene) -> list[int]:
        last_index = self.indices[-1] if self.has_variable_count else len(scene.objects)
        return [
            index
            for index, item in enumerate(scene.objects)
            if index in self.indices or index > last_index or (self.has_lesions and _is_lesion(scene, item))
            if _is_dielectric(scene, item)
        ]


def get_material(scene: Scene, name: str) -> Material | None:
    """Return the scene's definition of a material, or else the built-in one."""
    name = name.lower()
    return next((item for key, item in scene.materials.items() if key.lower() == name), BUILT_IN_MATERIALS.get(name))


def get_geometry(item: AnyObject) -> Geometry:
    assert not isinstance(item, Voxels)
    return item.build_body("objects").geometry if isinstance(item, MeshObject) else item


def list_material_names(item: AnyObject) -> list[str]:
    """Return the names of the object's materials in lower case. A map of permittivity has none."""
    names = [getattr(item, "material", None), *(getattr(item, "materials", None) or {}).values()]
    return [name.lower() for name in names if name]


def _get_single_material(scene: Scene, item: AnyObject) -> Material | None:
    """Return the material of an object that is not an array of voxels, a wire, or of several materials."""
    names = [] if isinstance(item, Voxels | Wire) else list_material_names(item)
    return get_material(scene, names[0]) if len(names) == 1 else None


def _is_dielectric(scene: Scene, item: AnyObject) -> bool:
    """Return whether `item` is a shape of one material, which is not metal."""
    return (material := _get_single_material(scene, item)) is not None and not material.is_conductor


def may_be_tissue(scene: Scene, item: AnyObject) -> bool:
    materials = (get_material(scene, name) for name in list_material_names(item))
    return isinstance(item, Voxels) or (
        not isinstance(item, Wire)
        and any(material and not material.is_conductor and material.tissue is not False for material in materials)
    )


def _is_lesion(scene: Scene, item: AnyObject) -> bool:
    names = [] if isinstance(item, Voxels) else list_material_names(item)
    return len(names) == 1 and scene.material_roles.get_tissue_class(names[0]) in LESION_CLASSES


def get_array_shape(item: Voxels) -> list[int]:
    """Return the shape of the inline arrays, or [] if they are in a file."""
    values, shape = item.labels or item.permittivity, []
    while isinstance(values, tuple) and values:
        shape.append(len(values))
        values = values[0]
    return shape


def _get_object_bounds(item: AnyObject) -> Floats | None:
    """Return the bounds in mm, or None if they are known only from a file or the object is invalid."""
    if isinstance(item, Shape):
        return item.get_bounds()
    if not isinstance(item, Voxels) or not item.voxel_mm:
        return None
    shape = get_array_shape(item)
    if len(shape) not in (2, 3) or len(item.voxel_mm) not in (1, len(shape)):
        return None
    half_size_mm = pad_to_3d((np.multiply(shape, item.voxel_mm) / 2).tolist())
    return np.asarray(pad_to_3d(item.center_mm or (0, 0)) + np.array([[-1], [1]]) * half_size_mm)


def compute_host_bounds(scene: Scene, inclusion_indices: Sequence[int]) -> Floats | None:
    """Return the bounds in mm of the objects in which inclusions may lie, or None if the scene has none."""
    boxes = [
        bounds_mm
        for index, item in enumerate(scene.objects)
        if index not in inclusion_indices and may_be_tissue(scene, item)
        if (bounds_mm := _get_object_bounds(item)) is not None
    ]
    return merge_bounds(boxes) if boxes else None


def _is_small_object(scene: Scene, index: int) -> bool:
    """Return whether an object is rounded or conducts, and lies over a phantom or an object twice as wide."""
    item = scene.objects[index]
    if not isinstance(item, Shape) or not may_be_tissue(scene, item):
        return False
    material = get_material(scene, item.material)
    assert material
    is_tissue_like = material.tissue or material.conductivity_s_m or material.poles or material.table
    if not (is_tissue_like or isinstance(item, Sphere | Ellipsoid | Circle | Ellipse)):
        return False
    hosts = [host for host in scene.objects[:index] if may_be_tissue(scene, host)]
    return bool(scene.phantom) or any(2 * _measure_width_mm(item) <= _measure_width_mm(host) for host in hosts)


def _measure_width_mm(item: AnyObject) -> float:
    """An object from a file is a patient's, so it counts as large."""
    if isinstance(item, Shape):
        return float(item.get_feature_sizes().max())
    return np.inf if (bounds_mm := _get_object_bounds(item)) is None else float(np.ptp(bounds_mm, axis=0).max())


def _describe_object(scene: Scene, index: int) -> Any:
    if index >= len(scene.objects):
        return None
    item = scene.objects[index]
    return item, _get_single_material(scene, item)


def _is_varied(values: Sequence[Any]) -> bool:
    return any(value != values[0] for value in values)


def infer_inclusion_rule(scenes: Sequence[Scene]) -> InclusionRule:
    """Return the lesions if the scenes have any that vary, and otherwise the small objects that vary."""
    lesion_indices = [
        [index for index, item in enumerate(scene.objects) if _is_lesion(scene, item)] for scene in scenes
    ]
    lesions = [
        [_describe_object(scene, index) for index in indices]
        for scene, indices in zip(scenes, lesion_indices, strict=True)
    ]
    has_variable_count = _is_varied([len(scene.objects) for scene in scenes])
    max_count = max(len(scene.objects) for scene in scenes)
    small_indices = [
        index
        for index in range(max_count)
        if _is_varied([_describe_object(scene, index) for scene in scenes])
        if all(_is_small_object(scene, index) for scene in scenes if index < len(scene.objects))
    ]
    if _is_varied(lesions) or any(scene.tumours or scene.nodes for scene in scenes):
        # An object that is a lesion in some samples and of another tissue in others is an inclusion in all of them.
        shared_indices = set().union(*lesion_indices) if not has_variable_count else set[int]()
        return InclusionRule(has_lesions=True, indices=tuple(sorted(shared_indices & set(small_indices))))
    return InclusionRule(
        has_lesions=not (small_indices or lesions[0]),  # so that a lesion in a later sample is noticed
        indices=tuple(small_indices),
        has_variable_count=has_variable_count and max_count - 1 in small_indices,
    )
