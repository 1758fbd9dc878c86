"""The steps that only a generator needs: comparing it with the stored samples, and splitting by their groups."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from emsim.core.constants import Array, Integers
from emsim.core.errors import EmsimError, InputError
from emsim.core.io_errors import list_directory, path_exists, retry_transient_errors
from emsim.datasets.recipes.generators.generator_recipe import GeneratorRecipe
from emsim.datasets.recipes.generators.records import describe_changes
from emsim.datasets.recipes.generators.survey import FIRST_SAMPLE_COUNT
from emsim.datasets.recipes.groups import has_noise
from emsim.datasets.recipes.loading import add_error_context
from emsim.datasets.recipes.splits import assign_splits, require_filled_splits, split_by_identity
from emsim.datasets.storage.columns import iterate_row_blocks
from emsim.datasets.storage.generated import GROUP_PARAMETER, SCENE_PARAMETER
from emsim.datasets.storage.reader import DATASET_FILE, SPLITS, Dataset, StructureError
from emsim.datasets.storage.shard_store import ShardStore

_LABEL_TOLERANCE = 1e-6  # NumPy's functions round differently on different processors

_logger = logging.getLogger(__name__)


@retry_transient_errors
def read_stored_recipe(output_directory: Path) -> dict[str, Any] | None:
    """Return the recipe of the samples in `output_directory`, or None if it has none."""
    shard_paths = sorted(path for path in list_directory(output_directory / "shards") if path.match("[0-9]*.h5"))
    # A concurrent run deletes a shard only after it has written the dataset. A damaged file is reported later.
    for path in (*shard_paths, output_directory / DATASET_FILE):
        with suppress(FileNotFoundError, StructureError), Dataset(path) as dataset, dataset.check_structure():
            return dataset.recipe
    return None


def assign_generator_splits(recipe: GeneratorRecipe, groups: Mapping[int, str]) -> tuple[Integers, Integers]:
    """Return each sample's group ID and split index. A sample that `groups` lacks has failed, and is its own group."""
    survey = recipe.survey
    is_by_scene = survey.group_level == "scene" and not survey.has_groups
    if recipe.design == "sweep":
        return assign_splits(recipe)
    if is_by_scene and has_noise(recipe):
        return split_by_identity(recipe, None)
    return split_by_identity(
        recipe, lambda index: groups.get(index, index), survey.reserved_group if is_by_scene else None
    )


class GeneratorRun:
    """Compares each stored sample with the generator once, and assigns the splits when all samples are stored."""

    def __init__(self, recipe: GeneratorRecipe, shard_store: ShardStore, sample_range: range) -> None:
        self._recipe, self._shard_store, self._sample_range = recipe, shard_store, sample_range

    def check_generator(self, is_subset: bool) -> None:
        """Raise InputError if the generator has changed in this run's range or in the first samples, or is invalid."""
        recipe, first_range = self._recipe, range(min(FIRST_SAMPLE_COUNT, self._sample_range.start))
        for sample_range in (first_range, self._sample_range):
            self._read_groups(sample_range, [sample_range])
        with add_error_context("sample 0"):
            recipe.check_extremes()
            recipe.draw(0)[0].require_solvable()
        if not is_subset and recipe.design != "sweep" and (recipe.split or recipe.sample_count >= len(SPLITS)):
            self._require_enough_groups()

    def _require_enough_groups(self) -> None:
        """Raise InputError if a split would be empty. Samples are drawn only until each split has a group."""
        recipe, groups = self._recipe, {}
        is_by_patient = recipe.survey.has_groups or recipe.survey.group_level == "patient"
        if not (recipe.split or is_by_patient):
            return
        for index in range(recipe.sample_count):
            with suppress(EmsimError):
                groups[index] = str(recipe.draw_sample(index).parameters[GROUP_PARAMETER])
            if len(set(groups.values())) > len(SPLITS):
                return
        require_filled_splits(recipe, *assign_generator_splits(recipe, groups))

    def assign_splits(self) -> tuple[Integers, Integers] | None:
        """Return the groups and splits after checking the other runs' samples, or None if any sample is pending."""
        all_samples, own_range = range(self._recipe.sample_count), self._sample_range
        if self._shard_store.find_pending_ranges(self._shard_store.list_stored_ranges(range(0)), all_samples):
            return None
        groups = self._read_groups(all_samples, [all_samples[: own_range.start], all_samples[own_range.stop :]])
        if len(groups.keys() | self._shard_store.read_failures().keys()) < len(all_samples):  # a shard was corrupt
            return None
        return assign_generator_splits(self._recipe, groups)

    @retry_transient_errors
    def _read_groups(self, sample_range: range, checked_ranges: Iterable[range]) -> dict[int, str]:
        """Return the group of each stored sample in `sample_range`, and check those in `checked_ranges`."""
        while sample_range:
            groups: dict[int, str] = {}
            paths = [(item.path, item.samples) for item in self._shard_store.list_stored_ranges(sample_range)]
            try:
                for path, stored_range in paths:
                    if not (samples := _intersect_ranges(stored_range, sample_range)):
                        continue
                    with Dataset(path) as dataset:
                        rows = np.searchsorted(dataset.sample, samples)
                        groups |= zip(samples, dataset.parameters[GROUP_PARAMETER][rows], strict=True)
                        for checked_range in checked_ranges:
                            self._check_samples(dataset, _intersect_ranges(samples, checked_range))
            except FileNotFoundError:
                if all(path_exists(path) for path, _ in paths):  # otherwise a concurrent run has merged a shard
                    raise
            else:
                return groups
        return {}

    def _check_samples(self, dataset: Dataset, samples: range) -> None:
        names = [f"parameters/{SCENE_PARAMETER}", f"parameters/{GROUP_PARAMETER}"]
        columns = [dataset[name] for name in (*names, *(f"labels/{name}" for name in self._recipe.survey.label_types))]
        rows = np.searchsorted(dataset.sample, samples)
        for block in iterate_row_blocks(len(rows), sum(column.row_bytes for column in columns)):
            _logger.info("comparing the generator with the stored samples")
            blocks = [column[rows[block]] for column in columns]
            for index, record, group, *labels in zip(samples[block], *blocks, strict=True):
                for change in self._describe_changes(index, record, group, labels):
                    cause = f"holds other samples than the generator now gives: in sample {index}, {change}"
                    remedy = "Restore the generator, or use another output directory."
                    raise InputError(str(self._shard_store.path), cause, remedy)
            _logger.info("")

    def _describe_changes(self, index: int, record: str, group: str, labels: list[Array]) -> Iterator[str]:
        recipe = self._recipe
        try:
            sample = recipe.get_sample(index)
            current_record, current_labels = recipe.describe_sample(sample)
            if current_record != record:
                yield from describe_changes(json.loads(record), json.loads(current_record))
            elif (current_group := recipe.identify_group(sample, record)) != group:
                yield f"the group was {group!r} and is now {current_group!r}"
        except EmsimError as error:
            yield str(error).rstrip(".")
            return
        for (name, value), stored_value in zip(current_labels.items(), labels, strict=True):
            if not (
                np.allclose(value, stored_value, _LABEL_TOLERANCE, 0, equal_nan=True)
                if value.dtype.kind in "fc"
                else np.array_equal(value, stored_value)
            ):
                yield f"the label {name!r} differs"


def _intersect_ranges(first_range: range, second_range: range) -> range:
    return range(max(first_range.start, second_range.start), min(first_range.stop, second_range.stop))
