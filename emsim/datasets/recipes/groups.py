"""Determines which samples must share a split: those of one anatomy or family, or else identical samples."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from emsim.core.files import compute_content_hash
from emsim.datasets.recipes.extremes import Table, collect_names, iterate_leaves
from emsim.datasets.recipes.object_zones import list_object_draws
from emsim.datasets.recipes.recipe import Recipe
from emsim.datasets.recipes.template import MEASUREMENT_KEY, PHANTOM_SEED_KEY, needs_seed
from emsim.formats.image_files import list_image_files
from emsim.geometry.volume import Volume
from emsim.phantoms.kinds import MATERIAL_KEYS
from emsim.phantoms.voxel_phantom import VoxelPhantom
from emsim.scene.toml_files import KeyPath
from emsim.simulation.scene import SERIES_BY_LIST

_POSE_KEYS = ("center_mm", "offset_mm", "rotation_deg")
_WARP_KEYS = ("warp_mm", "warp_seed")
_NUMERICAL_KEYS = ("accuracy", "description", "mesh", "shortcuts")
_MIN_VARIANT_COUNT = 3  # one for each split


class Grouping(NamedTuple):
    keys: tuple[str, ...]
    """The varied keys that determine the group. If there are none, only identical samples share a group."""
    identify_group: Callable[[int], object] | None
    """Maps a sample index to a value that is equal within a group. None if each sample is its own group."""
    is_by_patient: bool = False
    reserved_identity: object = None
    """The identity of the samples without any tumour or node, if all of those are identical."""


def select_grouping(recipe: Recipe) -> Grouping:
    """Group by `group_by`, or else by the first of these that varies: patient, family of a series, shape, tissue."""
    if recipe.group_by:
        return Grouping(recipe.group_by, partial(_identify_by_keys, recipe, recipe.group_by), is_by_patient=True)
    if recipe.group_by is None:
        anatomy_keys = _list_anatomy_keys(recipe)
        if keys := _find_patient_keys(recipe, anatomy_keys):
            return Grouping(keys, partial(_identify_patient, recipe, keys, cache(_identify_file)), True)
        if keys := _find_warp_keys(recipe):  # all samples are deformations of one patient
            return Grouping(keys, lambda index: None)
        if keys := _find_series_keys(recipe.key_paths):
            return Grouping(keys, partial(_identify_by_keys, recipe, keys), is_by_patient=True)
        if keys := _find_shape_keys(recipe, anatomy_keys) or _find_tissue_keys(recipe, anatomy_keys):
            if any(_is_unique(recipe, key) for key in keys):
                return Grouping(keys, None)
            return Grouping(keys, partial(_identify_anatomy, recipe, keys, _create_slice_locator(recipe)))
    return _group_identical_samples(recipe)


def _list_anatomy_keys(recipe: Recipe) -> list[str]:
    """Return the varied keys of the phantom, and of the objects that may be tissue and are not inclusions."""
    object_indices = {draws.index for draws in list_object_draws(recipe.template) if draws.may_be_tissue}
    object_indices -= set(recipe.envelope.object_indices)
    return [
        key
        for key, key_path in recipe.key_paths.items()
        if key_path[0] in ("phantom", PHANTOM_SEED_KEY)
        or (key_path[0] == "objects" and (len(key_path) == 1 or key_path[1] in object_indices))
    ]


def _get_field(key_path: KeyPath) -> str | None:
    """Return the key within the phantom or object, or None if that is drawn whole."""
    depth = 1 if key_path[0] == "phantom" else 2
    return str(key_path[depth]) if len(key_path) > depth else None


def _find_patient_keys(recipe: Recipe, anatomy_keys: list[str]) -> tuple[str, ...]:
    if keys := tuple(key for key in ("phantom", "phantom.path", PHANTOM_SEED_KEY) if key in recipe.distributions):
        return keys
    file_keys = [
        key
        for key in anatomy_keys
        if recipe.key_paths[key][-1] == "path"
        or len({repr(_find_paths(option)) for option in recipe.distributions[key].options}) > 1
    ]
    # The first file of tissue identifies the patient. Other files, such as a holder's, are drawn independently of it.
    tissue_paths = [("objects", draws.index) for draws in list_object_draws(recipe.template) if draws.is_tissue_like]
    file_keys.sort(
        key=lambda key: (recipe.key_paths[key][:2] not in tissue_paths, _get_body_index(recipe.key_paths[key]))
    )
    return tuple(file_keys[:1])


def _find_warp_keys(recipe: Recipe) -> tuple[str, ...]:
    return tuple(key for key in recipe.key_paths if key.removeprefix("phantom.") in _WARP_KEYS)


def _find_series_keys(key_paths: Mapping[str, KeyPath]) -> tuple[str, ...]:
    """Return the varied keys that index a series, in the first item of a list."""
    series_paths = {(list_name, 0, key) for list_name, series_by_key in SERIES_BY_LIST.items() for key in series_by_key}
    return tuple(key for key, key_path in key_paths.items() if key_path in series_paths)


def _get_body_index(key_path: KeyPath) -> int:
    """Return the index of the object that the key belongs to, or -1 for the phantom, which precedes them."""
    return int(key_path[1]) if key_path[0] == "objects" and len(key_path) > 1 else -1


def _find_shape_keys(recipe: Recipe, anatomy_keys: list[str]) -> tuple[str, ...]:
    """Return the keys of the anatomy's shape.

    A shape from a list is one anatomy, even if a later body is drawn from a range.
    """
    fields = {key: _get_field(recipe.key_paths[key]) or "" for key in anatomy_keys}
    keys = [key for key, field in fields.items() if field not in (*_POSE_KEYS, "name", *MATERIAL_KEYS)]
    body_indices = {key: _get_body_index(recipe.key_paths[key]) for key in keys}
    first_unique_index = min((body_indices[key] for key in keys if _is_unique(recipe, key)), default=np.inf)
    return tuple(key for key in keys if body_indices[key] < first_unique_index) or tuple(keys)


def _find_tissue_keys(recipe: Recipe, anatomy_keys: list[str]) -> tuple[str, ...]:
    """Return the keys of the anatomy's materials and inner objects, if they give enough variants.

    A stratified key is a class that every split must contain, so it is excluded.
    """
    all_draws = [draws for draws in list_object_draws(recipe.template) if draws.may_be_tissue]
    all_draws = [draws for draws in all_draws if draws.index not in recipe.envelope.object_indices]
    inner_indices = {draws.index for draws in all_draws[0 if "phantom" in recipe.template else 1 :]}
    material_names = collect_names(recipe.template.get("phantom")).union(*(draws.material_names for draws in all_draws))
    keys = [
        key
        for key, key_path in recipe.key_paths.items()
        if (key in anatomy_keys and (_get_field(key_path) in MATERIAL_KEYS or key_path[1] in inner_indices))
        or (key_path[0] == "materials" and len(key_path) > 1 and str(key_path[1]).lower() in material_names)
        if not recipe.distributions[key].is_class
    ]
    variant_count = prod(len(recipe.distributions[key].options) or _MIN_VARIANT_COUNT for key in keys)
    return tuple(keys) if variant_count >= _MIN_VARIANT_COUNT else ()


def _is_continuous(recipe: Recipe, key: str) -> bool:
    """Return whether the key has a continuous range. `slice_mm` does not, because it selects a layer of voxels."""
    return not (recipe.distributions[key].options or recipe.distributions[key].integers or key == "phantom.slice_mm")


def _is_unique(recipe: Recipe, key: str) -> bool:
    """Return whether every sample has a different value for this key."""
    return _is_continuous(recipe, key) and not recipe.applicability.is_conditional(recipe.key_paths[key], 0)


def _identify_by_keys(recipe: Recipe, keys: Iterable[str], index: int) -> object:
    """Return the values of `keys` in one sample. An index into a series is replaced by its family."""

    def identify(key: str) -> object:
        if not recipe.applicability.is_applicable(recipe.key_paths[key], 0, recipe.create_chooser(index)):
            return None
        value = recipe.draw_value(index, key)[0]
        match recipe.key_paths[key]:
            case (str(list_name), int(), str(item_key)) if item_key in SERIES_BY_LIST.get(list_name, ()):
                return SERIES_BY_LIST[list_name][item_key].get_family(value)
        return value

    return [identify(key) for key in keys]


def _find_paths(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [value["path"]] if isinstance(value.get("path"), str) else []
    return [path for item in value for path in _find_paths(item)] if isinstance(value, list) else []


def _identify_file(file_name: str) -> object:
    """Return the content hashes of a file, so that a copy under another name is the same patient."""
    path = Path(file_name)
    return (
        [compute_content_hash(component_path) for component_path in list_image_files(path)]
        if path.is_file()
        else path.resolve()
    )


def _identify_patient(
    recipe: Recipe, keys: tuple[str, ...], identify_file: Callable[[str], object], index: int
) -> object:
    """Return a value that is equal for one patient, whichever side, pose and other values are drawn."""
    values = {key: recipe.draw_value(index, key)[0] for key in keys}
    paths = [
        path
        for key, value in values.items()
        for path in ([value] if recipe.key_paths[key][-1] == "path" else _find_paths(value))
    ]
    if paths:
        return [identify_file(path) for path in paths]
    phantom = values.get("phantom")
    if isinstance(phantom, dict) and not needs_seed(phantom):
        return [phantom.get("kind"), phantom["seed"]] if "seed" in phantom else _describe_shape(phantom)
    return _describe_shape(list(values.values()))


def _describe_shape(value: Any) -> object:
    """Return a canonical form of `value`, which ignores the pose, the order of keys and the letter case."""
    if isinstance(value, dict):
        return sorted(
            (key, _describe_shape(item)) for key, item in value.items() if key not in (*_POSE_KEYS, *_WARP_KEYS, "name")
        )
    if isinstance(value, list):
        return [_describe_shape(item) for item in value]
    return float(value) if isinstance(value, int) else value.lower() if isinstance(value, str) else value


def _create_slice_locator(recipe: Recipe) -> Callable[[float], int]:
    """Return a function from a height in mm to the index of its layer of voxels."""

    @cache
    def load_volume() -> Volume:
        scene = recipe.draw(0)[0]
        assert isinstance(scene.phantom, VoxelPhantom)
        volume = (
            scene.phantom.replace(slice_mm=None)
            .build_anatomy(bool(scene.tumours), scene.material_roles)
            .bodies[0]
            .geometry
        )
        assert isinstance(volume, Volume)
        return volume

    return lambda height_mm: int(load_volume().find_voxel_indices(2, np.array([height_mm]))[0])


def _identify_anatomy(
    recipe: Recipe, keys: tuple[str, ...], locate_slice: Callable[[float], int], index: int
) -> object:
    def identify(key: str) -> object:
        value = recipe.draw_value(index, key)[0]
        if key == "objects":
            inclusion_indices = [
                zone["index"] for zone in recipe.envelope.create_sample_bounds(value).get("object_zones", ())
            ]
            value = [item for object_index, item in enumerate(value) if object_index not in inclusion_indices]
        return locate_slice(value) if key == "phantom.slice_mm" else _describe_shape(value)

    return [identify(key) for key in keys]


def has_noise(recipe: Recipe) -> bool:
    """Return whether the measurement effects make every sample distinct."""
    effects = recipe.template.get(MEASUREMENT_KEY) or {}
    if not isinstance(effects, dict):
        return any(iterate_leaves(effects))
    # A noise level of 0 dB adds noise, whereas a standard deviation of 0 has no effect.
    values = [value for key, value in effects.items() if key != "seed"]
    return any(iterate_leaves(values)) or bool({"noise_db", "snr_db"} & effects.keys())


def _group_identical_samples(recipe: Recipe) -> Grouping:
    applicability = recipe.applicability
    keys = [
        key
        for key, key_path in recipe.key_paths.items()
        if key_path[0] not in (*_NUMERICAL_KEYS, MEASUREMENT_KEY)
        and key_path[-1] not in ("name", "malignant", "tissue_class")
        if not (key_path[0] in ("tumours", "nodes") and key_path[2] in ("count", "present"))
    ]
    if has_noise(recipe) or any(_is_unique(recipe, key) for key in keys):
        return Grouping((), None)
    lesions = list(applicability.iterate_lesions())
    key_copies = [
        (key, copy_index) for key in keys for copy_index in range(applicability.count_copies(recipe.key_paths[key]))
    ]

    def identify(index: int) -> object:
        choose_value = recipe.create_chooser(index)
        present_lesions = [lesion for lesion in lesions if applicability.is_present(*lesion, choose_value)]
        values = []
        for key, copy_index in key_copies:
            if applicability.is_applicable(recipe.key_paths[key], copy_index, choose_value):
                if _is_continuous(recipe, key):
                    return index
                value = recipe.draw_value(index, key, copy_index)[0]
                is_material = recipe.key_paths[key][-1] in MATERIAL_KEYS
                values.append(_resolve_material(recipe.template, value) if is_material else value)
        return present_lesions, values

    is_lesion_optional = bool(lesions) and all(applicability.may_be_absent(*lesion) for lesion in lesions)
    has_one_background = all(
        applicability.is_conditional(recipe.key_paths[key], copy_index) for key, copy_index in key_copies
    )
    return Grouping((), identify, reserved_identity=([], []) if is_lesion_optional and has_one_background else None)


def _resolve_material(template: Table, name: Any) -> object:
    """Return the definition of a material that the recipe defines, so that two names for it compare equal."""
    materials = template.get("materials")
    return materials.get(name, name) if isinstance(materials, dict) and isinstance(name, str) else name
