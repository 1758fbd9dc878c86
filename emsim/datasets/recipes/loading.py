"""Loads scenes and recipes from files, datasets and the catalogue."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from emsim.core.errors import EmsimError, InputError, suggest_name
from emsim.core.io_errors import attach_path, retry_transient_errors
from emsim.core.parametric_values import contains_distribution
from emsim.datasets.recipes.extremes import list_tables
from emsim.datasets.recipes.generators.sources import load_stored_generator
from emsim.datasets.recipes.recipe import RECIPE_KEYS, Recipe
from emsim.datasets.recipes.settings import qualify_settings, require_used_variables
from emsim.datasets.recipes.template import MEASUREMENT_KEY, is_seed, iterate_distributions, parse_template
from emsim.datasets.storage.generated import GENERATOR_KEY
from emsim.datasets.storage.input_locations import locate_tables
from emsim.datasets.storage.reader import DATASET_FILE, Dataset, open_dataset
from emsim.scene.toml_files import apply_settings, list_catalogue_entries, merge_tables, read_toml, validate_tables
from emsim.simulation.result import Result
from emsim.simulation.scene import Scene
from emsim.simulation.scene_references import resolve_references
from emsim.simulation.scene_tables import convert_to_tables

Source = Scene | Recipe | Dataset | Result | Mapping[str, Any] | str | Path


def load_scene(source: Source, settings: Mapping[str, Any] | None = None, sample: int | None = None) -> Scene:
    """Return the validated scene of a file or catalogue entry.

    Args:
        source: A `Scene`, `Recipe`, `Dataset` or `Result`, the path of one, a catalogue name, or a dict of tables.
        settings: Values to override, by key path, such as `{"mesh.cell_mm": 2}`.
        sample: The index of the sample to draw. It is required if `source` is a recipe.
    """
    tables, _ = read_tables(source, None, settings or {})
    if isinstance(source, Dataset) or is_dataset_path(source):
        _require_same_anatomy(Path(_describe_source(source)))
    if GENERATOR_KEY in tables and sample is not None:
        return load_scene(load_recipe(source).draw(sample)[0], settings)
    with add_error_context(source):
        if not is_recipe(tables):
            return validate_tables(Scene, tables)
        if sample is None:
            raise InputError("the file", "is a recipe of many scenes", "Generate it, or choose one with --sample.")
        return validate_tables(Recipe, tables).draw(sample)[0]


def _require_same_anatomy(path: Path) -> None:
    """Reject a dataset whose seeds now give other breasts than those that it stores."""
    with open_dataset(path, incomplete=True) as dataset:
        kind = dataset.recipe.get("phantom", {}).get("kind")
        version = json.loads(dataset.attributes["versions"])["emsim"]
    if version.startswith("0.1.") and kind in ("synthetic-breast", "breast-slice"):
        cause = f"was made by emsim {version}, in which a seed gave another {kind}, so its scenes cannot be rebuilt"
        raise InputError(str(path), cause, f"Use emsim {version} for that. `emsim generate` makes new anatomy from it.")


def load_recipe(
    source: Source,
    settings: Mapping[str, Any] | None = None,
    size: str | None = None,
    *,
    count: int | None = None,
    seed: int | None = None,
) -> Recipe:
    """Return the validated recipe of a file, dataset or catalogue entry. A plain scene is a recipe of one sample.

    Args:
        source: A `Scene`, `Recipe`, `Dataset` or `Result`, the path of one, a catalogue name, or a dict of tables.
        settings: Values to override, by key path, such as `{"mesh.cell_mm": 2}`.
        size: The name of one of the recipe's `sizes`. The default is "quick" if the recipe has sizes.
        count: The number of samples, which overrides the recipe's.
        seed: The seed of the draws, which overrides the recipe's.
    """
    overrides = {key: value for key, value in (("count", count), ("seed", seed)) if value is not None}
    tables, _ = read_tables(source, size, {**(settings or {}), **overrides})
    with add_error_context(source):
        if GENERATOR_KEY in tables and (isinstance(source, Dataset) or is_dataset_path(source)):
            return load_stored_generator(source, {**(settings or {}), **overrides})
        recipe = validate_tables(Recipe, tables)
        recipe.check_extremes()
    return recipe


@contextmanager
def add_error_context(source: object) -> Iterator[None]:
    """Prefix the location of any EmsimError with the name of `source`."""
    try:
        yield
    except EmsimError as error:
        raise error.prefix_location(_describe_source(source)) from error


def _describe_source(source: object) -> str:
    if isinstance(source, Scene | Recipe | Result | Mapping):
        return f"the {'recipe' if isinstance(source, Recipe) else 'scene'}"
    return str(source.path if isinstance(source, Dataset) else source)


@retry_transient_errors
def read_tables(source: Source, size: str | None, settings: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Return the tables of `source` with `size` and `settings` applied, and the name of the size that was used."""
    tables, source_name = _read_source(source), _describe_source(source)
    sizes = tables.pop("sizes", {})
    if not isinstance(sizes, dict) or not all(isinstance(size_overrides, dict) for size_overrides in sizes.values()):
        raise InputError(f"{source_name}: sizes", "is not a table of tables", "Write [sizes.quick] and [sizes.paper].")
    size = size or ("quick" if sizes else None)
    if size and size not in sizes:
        remedy = suggest_name(size, sizes) if sizes else "Omit --size, and use --count."
        raise InputError(source_name, f"defines no size '{size}'", remedy)
    merge_tables(tables, sizes.get(size, {}))
    with add_error_context(source):
        settings, new_variables = qualify_settings(tables, settings)
    apply_settings(tables, {key: convert_to_tables(value) for key, value in settings.items()})
    tables = resolve_references(tables)
    with add_error_context(source):
        require_used_variables(tables, new_variables)
    return tables, size


def _read_source(source: Source) -> dict[str, Any]:
    match source:
        case Result():
            return _read_source(source.scene)
        case Scene():  # with its defaults, so that a recipe of it draws no seed
            return source.to_tables(with_defaults=True, with_classes=True)
        case Recipe():
            return source.to_tables()
        case Dataset():
            return read_stored_tables(source.path)
        case Mapping():
            return dict(convert_to_tables(source))
        case str() | Path():
            with attach_path(Path(source)):
                return read_stored_tables(Path(source)) if is_dataset_path(source) else read_toml(source)
    raise InputError("the scene", f"cannot be {source!r:.60}", "Give a Scene, a Recipe, a path or a catalogue name.")


def is_dataset_path(source: object) -> bool:
    """Return whether `source` names a dataset. A directory without a dataset does not shadow a catalogue entry."""
    if not isinstance(source, str | Path):
        return False
    path = Path(source)
    is_dataset_directory = path.is_dir() and (
        str(source) not in list_catalogue_entries() or (path / DATASET_FILE).exists()
    )
    return is_dataset_directory or path.suffix.lower() == ".h5"


def read_stored_tables(path: Path) -> dict[str, Any]:
    with open_dataset(path, incomplete=True) as dataset:
        if not dataset.recipe:
            raise InputError(str(path), "holds measurements, and no recipe", "Name a recipe or a generated dataset.")
        return locate_tables(dataset)


def is_recipe(tables: dict[str, Any]) -> bool:
    has_tumour_count = any("count" in tumour for tumour in list_tables(tables, "tumours"))
    if has_tumour_count or any(key in tables for key in (*RECIPE_KEYS, MEASUREMENT_KEY)):
        return True
    return any(
        not is_seed(key_path) for key_path, _ in iterate_distributions(parse_template(deepcopy(tables)), ())
    ) or contains_distribution(tables)
