"""Separates a generator's scenes, once they have `inclusion_bounds`, into their backgrounds and their inclusions."""

from collections.abc import Sequence
from typing import Any, Literal

from emsim.core.files import compute_content_hash
from emsim.core.spec import FrozenDict, Spec, Table
from emsim.datasets.recipes.extremes import collect_names
from emsim.datasets.recipes.generators.object_roles import get_geometry, may_be_tissue
from emsim.datasets.recipes.generators.records import compute_short_digest, encode_value
from emsim.formats.image_files import list_image_files
from emsim.materials.model import Material
from emsim.phantoms.kinds import MATERIAL_KEYS
from emsim.phantoms.lesions.nodes import LymphNode
from emsim.phantoms.lesions.tumours import Tumour
from emsim.scene.mesh_object import MeshObject
from emsim.simulation.scene import AnyObject, Scene

GroupLevel = Literal["patient", "outline", "anatomy", "scene"]
"""What the samples of a group share, if the generator names no groups."""

_NON_BACKGROUND_KEYS = ("objects", "tumours", "nodes", "materials", "inclusion_bounds", "description", "variables")
_POSE_KEYS = ("center_mm", "offset_mm", "rotation_deg", "name")
_MIN_VARIANT_COUNTS: dict[GroupLevel, int] = {"patient": 2, "outline": 3, "anatomy": 3}


def _list_inclusion_indices(scene: Scene) -> list[int]:
    return [zone.index for zone in scene.effective_bounds.object_zones if zone.index is not None]


def _list_background_objects(scene: Scene) -> list[AnyObject]:
    inclusion_indices = _list_inclusion_indices(scene)
    return [item for index, item in enumerate(scene.objects) if index not in inclusion_indices]


def _encode_with_materials(scene: Scene, value: Any) -> list[Any]:
    """Return `value` as JSON types, with the scene's definitions of the materials that it names or may imply."""
    tables, sampled_names = encode_value(value), scene.effective_bounds.sampled_materials
    names = collect_names(tables)
    materials = {
        name: item
        for name, item in scene.materials.items()
        if name.lower() in names or (scene.phantom and name.lower() not in sampled_names)
    }
    return [tables, encode_value(materials)]


def identify_background(scene: Scene) -> str:
    """Return a digest of the scene without its inclusions."""
    values = [getattr(scene, key) for key in Scene.model_fields if key not in _NON_BACKGROUND_KEYS]
    tables = _encode_with_materials(scene, [values, _list_background_objects(scene)])
    return compute_short_digest([tables, [str(file) for file in scene.list_input_files()]])


def has_inclusions(scene: Scene) -> bool:
    has_lesions = any(tumour.present for tumour in scene.tumours) or any(node.present for node in scene.nodes)
    return has_lesions or bool(_list_inclusion_indices(scene))


def identify_anatomy(scene: Scene, level: GroupLevel) -> str:
    """Return a digest of what the samples of a group share at `level`, which is not "scene"."""
    bodies: list[Spec] = [scene.phantom] if scene.phantom else []
    bodies += [item for item in _list_background_objects(scene) if may_be_tissue(scene, item)]
    if level == "anatomy":
        return compute_short_digest(_encode_with_materials(scene, bodies))
    if level == "outline":
        table = encode_value(bodies[0]) if bodies else {}
        return compute_short_digest({key: table[key] for key in table.keys() - {*_POSE_KEYS, *MATERIAL_KEYS}})
    paths = [path for body in bodies if (path := getattr(body, "path", None))]
    if files := (scene.phantom.list_input_files() if scene.phantom else []) or paths[:1]:
        return compute_short_digest([compute_content_hash(part) for file in files for part in list_image_files(file)])
    return compute_short_digest([getattr(scene.phantom, key, None) for key in ("kind", "seed")])


def select_group_level(scenes: Sequence[Scene]) -> GroupLevel:
    """Return the first level at which `scenes` differ enough, in the order that recipes use."""
    for level, min_variant_count in _MIN_VARIANT_COUNTS.items():
        if len({identify_anatomy(scene, level) for scene in scenes}) >= min_variant_count:
            return level
    return "scene"


class Peer(Spec):
    """The inclusions of one sample. The audit of a shared background tests the worst of a generator's peers."""

    objects: tuple[AnyObject, ...] = ()
    tumours: tuple[Tumour, ...] = ()
    nodes: tuple[LymphNode, ...] = ()
    materials: Table[str, Material] = FrozenDict()

    @staticmethod
    def from_scene(scene: Scene) -> "Peer":
        objects = [scene.objects[index] for index in _list_inclusion_indices(scene)]
        sampled_names = scene.effective_bounds.sampled_materials
        return Peer(
            objects=tuple(item for item in objects if not isinstance(item, MeshObject)),
            tumours=scene.tumours,
            nodes=scene.nodes,
            materials={name: item for name, item in scene.materials.items() if name.lower() in sampled_names},
        )

    def replace_inclusions(self, scene: Scene) -> Scene | None:
        """Return the background of `scene` with these inclusions, or None if they would change its mesh."""
        bounds, background_objects = scene.inclusion_bounds, _list_background_objects(scene)
        if not bounds or len(self.objects) > len(bounds.object_zones):
            return None
        zones = [zone.replace(index=None) for zone in bounds.object_zones]
        for slot_index, item in enumerate(self.objects):
            zone, (min_mm, max_mm) = zones[slot_index], get_geometry(item).get_bounds()
            if any(min_mm < zone.min_mm) or any(max_mm > zone.max_mm):
                return None
            zones[slot_index] = zone.replace(index=len(background_objects) + slot_index)
        materials = {
            name: item for name, item in scene.materials.items() if name.lower() not in bounds.sampled_materials
        }
        sampled_names = sorted({*bounds.sampled_materials, *map(str.lower, self.materials)})
        return scene.replace(
            objects=(*background_objects, *self.objects),
            tumours=self.tumours,
            nodes=self.nodes,
            materials=self.materials | materials,
            inclusion_bounds=bounds.replace(object_zones=zones, sampled_materials=sampled_names),
        )
