"""The scenes of one `emsim.sar` call: each sample of a cohort, with each combination of the varied values."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from emsim.core.display import format_value
from emsim.core.errors import EmsimError, InputError
from emsim.datasets.recipes.loading import Source, add_error_context, is_recipe, load_recipe, load_scene, read_tables
from emsim.datasets.storage.input_names import InputNames, assign_input_names
from emsim.scene.toml_files import apply_settings, parse_key_path
from emsim.simulation.scene import Scene
from emsim.workflows.varied_keys import list_values, resolve_varied_keys

MAX_VARIANT_COUNT = 1000
_PLACEMENT_KEYS = ("standoff_mm", "tilt_deg", "roll_deg", "angle_deg", "azimuth_deg")


class SceneVariant(NamedTuple):
    name: str
    """It is empty for a scene that is assessed by itself."""
    values: dict[str, Any]
    scene: Scene


@dataclass(frozen=True, eq=False)
class SarInputs:
    """The variants, and the inputs that produce them. Only the scenes contain absolute paths."""

    variants: list[SceneVariant]
    tables: dict[str, Any]
    """The scene, or the recipe of a cohort."""
    varied_values: dict[str, list[Any]]
    sample_count: int | None
    input_names: InputNames


def load_variants(
    source: Source,
    settings: Mapping[str, Any] | None,
    sample_index: int | None,
    varied_values: Mapping[str, Iterable[Any]],
    sample_count: int | None,
) -> SarInputs:
    """Return the first `sample_count` samples of `source`, or else its one scene, with each of `varied_values`."""
    if sample_count is not None and (sample_index is not None or not isinstance(sample_count, int) or sample_count < 1):
        raise InputError("count", "is not a positive whole number, or is given with sample", "Give one of the two.")
    grid = {
        key: [_normalise_value(key, item) for item in list_values(key, items)] for key, items in varied_values.items()
    }
    if (variant_count := (sample_count or 1) * prod(map(len, grid.values()))) > MAX_VARIANT_COUNT:
        cause = f"has {variant_count:,} variants, and the limit is {MAX_VARIANT_COUNT:,}"
        raise InputError("the worst case", cause, "Give fewer values, or a lower count.")
    if sample_count:
        recipe = load_recipe(source, settings)
        with add_error_context(source):
            tables, samples = recipe.to_tables(), [recipe.draw(index) for index in range(sample_count)]
    elif sample_index is None and is_recipe(read_tables(source, None, settings or {})[0]):
        with add_error_context(source):
            remedy = "Choose one with --sample, or assess the first N as a cohort with --count N."
            raise InputError("the file", "is a recipe of many scenes", remedy)
    else:
        # A loaded copy of a Scene would list all its defaults.
        scene = source if isinstance(source, Scene) and not settings else load_scene(source, settings, sample_index)
        tables, samples = scene.to_tables(), [(scene, {})]
    combinations = [dict(zip(grid, items, strict=True)) for items in product(*grid.values())]
    with add_error_context(source):
        scenes = [_apply_values(scene, values) for (scene, _), values in product(samples, combinations)]
    value_tables = [{_get_last_key(key): items} for key, items in grid.items()]
    names = assign_input_names(
        {"inputs": [tables, *value_tables]}, sorted({file for scene in scenes for file in scene.list_input_files()})
    )
    grid = {key: names.anonymise_tables(table).popitem()[1] for key, table in zip(grid, value_tables, strict=True)}
    variants = []
    for scene, ((index, (_, parameters)), items) in zip(
        scenes, product(enumerate(samples), product(*grid.values())), strict=True
    ):
        values = dict(zip(grid, items, strict=True))
        name_parts = [f"sample {index}"] * bool(sample_count) + [f"{key}={format_value(values[key])}" for key in values]
        drawn_values = {key: _to_json_value(names.anonymise_values(value)) for key, value in parameters.items()}
        variants.append(SceneVariant(", ".join(name_parts), drawn_values | values, scene))
    return SarInputs(variants, names.anonymise_tables(tables), grid, sample_count, names)


def _get_last_key(key: str) -> str:
    return str((parse_key_path(key) or [key])[-1])


def _normalise_value(key: str, value: Any) -> Any:
    """Return `value` with its paths absolute."""
    table: dict[str, Any] = {}
    apply_settings(table, {_get_last_key(key): value})
    return table.popitem()[1]


def _to_json_value(value: np.ndarray) -> Any:
    """Return a drawn value as plain data. One that does not apply is None."""
    return None if value.dtype.kind == "f" and np.isnan(value).any() else value.tolist()


def _apply_values(scene: Scene, values: Mapping[str, Any]) -> Scene:
    """Return `scene` with `values`. A placement key alone applies to every antenna and array that has a stand-off."""
    if not values:
        return scene
    placements = {f"antennas[{index}]": antenna for index, antenna in enumerate(scene.antennas)} | {
        "array": scene.array
    }
    keys, items = [], []
    for key, value in values.items():
        targets = [key]
        if (name := key.strip().lower()) in _PLACEMENT_KEYS and name not in scene.variables:
            targets = [
                f"{location}.{name}"
                for location, placement in placements.items()
                if placement and placement.standoff_mm is not None and hasattr(placement, name)
            ]
            if not targets:
                remedy = "Place the antenna with standoff_mm, or vary a variable or a key path."
                raise InputError(key, "is varied, but no antenna that is placed by standoff_mm has this key", remedy)
        keys += targets
        items += [value] * len(targets)
    settings = dict(zip(resolve_varied_keys(keys, scene), items, strict=True))
    try:
        return load_scene(scene, settings)
    except EmsimError as error:
        raise InputError(error.location.removeprefix("the scene: "), error.cause, error.remedy) from error
