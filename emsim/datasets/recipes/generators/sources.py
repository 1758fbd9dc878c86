"""Builds the recipe of a function, of a sequence of samples, or of the scenes that such a dataset has stored."""

import logging
from collections.abc import Iterable, Mapping, Sized
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from emsim.core.errors import EmsimError, InputError, suggest_name
from emsim.core.spec import Spec
from emsim.datasets.recipes.generators.functions import (
    LOCATION,
    GeneratorFunction,
    SampleGetter,
    call_generator,
    convert_to_sample,
    get_listed_sample,
    pickle_generator,
)
from emsim.datasets.recipes.generators.generator_recipe import GeneratorRecipe, read_survey
from emsim.datasets.recipes.generators.records import restore_tables
from emsim.datasets.recipes.generators.sample import Sample
from emsim.datasets.recipes.generators.survey import Survey, require_deterministic_generator, survey_generator
from emsim.datasets.recipes.recipe import LICENCE_ALIAS, RECIPE_KEYS, Recipe
from emsim.datasets.recipes.template import MEASUREMENT_KEY
from emsim.datasets.storage.generated import GENERATOR_KEY, GROUP_PARAMETER, SCENE_PARAMETER
from emsim.datasets.storage.reader import Dataset, open_dataset
from emsim.scene.toml_files import apply_settings, validate_tables
from emsim.simulation.result import Result
from emsim.simulation.scene import Scene
from emsim.simulation.scene_tables import convert_to_tables

Generator = GeneratorFunction | Iterable[Sample | Scene]

_DATASET_KEYS = (*RECIPE_KEYS, MEASUREMENT_KEY)

_logger = logging.getLogger(__name__)


def is_generator(source: object) -> bool:
    is_other_source = isinstance(source, str | Path | Spec | Mapping | Dataset | Result)
    return not is_other_source and (callable(source) or isinstance(source, Iterable) or hasattr(source, "__getitem__"))


def _apply_dataset_settings(tables: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of `tables` that are not a scene's, with `settings`."""
    dataset_tables = {key: tables[key] for key in _DATASET_KEYS if key in tables}
    apply_settings(dataset_tables, {key: convert_to_tables(value) for key, value in settings.items()})
    for key in dataset_tables.keys() - {*_DATASET_KEYS, LICENCE_ALIAS}:
        if key in Scene.model_fields:
            raise InputError(key, "is a key of the scenes, which come from a generator", "Set it in the generator.")
        raise InputError(key, "unknown key", suggest_name(key, _DATASET_KEYS))
    return dataset_tables


def _list_samples(source: Any, count: int | None) -> list[Sample]:
    if count is None and not isinstance(source, Sized):
        raise InputError("count", "is missing, and an iterator has no length", "Give count, or a list of samples.")
    samples = []
    for index, item in enumerate(islice(source, len(source) if count is None else count)):
        try:
            samples.append(convert_to_sample(item))
        except EmsimError as error:
            raise error.prefix_location(f"sample {index}") from error
    if len(samples) < (count or 1):
        raise InputError(LOCATION, f"has {len(samples):,} samples, but count is {count or 1:,}", "Give more samples.")
    return samples


def load_generator(
    source: Generator, settings: Mapping[str, Any], stored_tables: Mapping[str, Any] | None = None
) -> GeneratorRecipe:
    """Return the recipe of a function or a sequence. The survey in `stored_tables`, if any, replaces a new one."""
    tables = _apply_dataset_settings({}, settings)
    options = validate_tables(Recipe, tables)
    get_sample: SampleGetter
    remote_getter = None
    if is_function := callable(source) and not isinstance(source, Sized):
        assert callable(source)
        if options.count is None:
            raise InputError("count", "is missing", "Give the number of samples to draw from the function.")
        get_sample = partial(call_generator, source, options.seed)
        try:
            require_deterministic_generator(get_sample)
        except EmsimError as error:
            raise error.prefix_location("sample 0") from error
        if not (remote_getter := pickle_generator(get_sample, source)):
            _logger.warning("The generator is too large to pickle, or cannot be, so this process draws all samples.")
    else:
        samples = _list_samples(source, options.count)
        get_sample, tables["count"] = partial(get_listed_sample, samples), len(samples)
    if stored_tables and GENERATOR_KEY in stored_tables:
        survey = read_survey(stored_tables)
    else:
        survey = survey_generator(get_sample, options.count or tables["count"], not is_function)
    return GeneratorRecipe.from_tables(tables, survey, get_sample, remote_getter)


def read_scene_tables(dataset: Dataset, survey: Survey, row: int) -> dict[str, Any] | None:
    """Return the tables of a row's scene, or None if the dataset holds only the hashes of some of its inputs."""
    arrays = {name: dataset[f"parameters/{name}"][row] for name in survey.array_types}
    return restore_tables(dataset[f"parameters/{SCENE_PARAMETER}"][row], arrays)


def _read_sample(dataset: Dataset, survey: Survey, index: int) -> Sample:
    if not (tables := read_scene_tables(dataset, survey, row := dataset.find_row(index))):
        cause = "has input files or large voxel arrays, of which the dataset holds only the hashes"
        raise InputError("the scene", cause, "Call emsim.generate with the generator that made it.")
    labels = {name: np.asarray(dataset[f"labels/{name}"][row]) for name in survey.label_types}
    return Sample(validate_tables(Scene, tables), labels, dataset[f"parameters/{GROUP_PARAMETER}"][row])


def load_stored_generator(source: Any, settings: Mapping[str, Any]) -> GeneratorRecipe:
    """Return the recipe that draws the stored samples of a generator's dataset."""
    with open_dataset(source, incomplete=True) as dataset:
        stored_tables = dataset.recipe
    tables, survey = _apply_dataset_settings(stored_tables, settings), read_survey(stored_tables)
    get_sample = partial(_read_sample, Dataset(dataset.path), survey)
    recipe = GeneratorRecipe.from_tables(tables, survey, get_sample, None)
    if recipe.sample_count > stored_tables["count"] or recipe.seed != stored_tables["seed"]:
        key = "count" if recipe.seed == stored_tables["seed"] else "seed"
        cause = f"needs new scenes, but the dataset holds only the {stored_tables['count']:,} that its generator gave"
        raise InputError(key, cause, "Call emsim.generate with that generator.")
    return recipe
