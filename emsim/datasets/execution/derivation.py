"""Gives stored samples new splits, measurement effects or publication keys, without solving them again."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from emsim.core.constants import Floats, Integers
from emsim.core.errors import InputError, StorageError
from emsim.core.files import write_atomically
from emsim.core.io_errors import path_exists, retry_transient_errors
from emsim.datasets.execution.generator_runs import assign_generator_splits, read_stored_recipe
from emsim.datasets.recipes.generators.generator_recipe import GeneratorRecipe
from emsim.datasets.recipes.loading import load_recipe
from emsim.datasets.recipes.recipe import Recipe
from emsim.datasets.recipes.splits import assign_splits
from emsim.datasets.recipes.template import MEASUREMENT_KEY
from emsim.datasets.storage.checksums import compute_file_digest, require_valid_digest, verify_row_checksums
from emsim.datasets.storage.columns import iterate_row_blocks
from emsim.datasets.storage.duplicates import merge_duplicate_groups
from emsim.datasets.storage.generated import GROUP_PARAMETER
from emsim.datasets.storage.input_locations import read_stored_inputs
from emsim.datasets.storage.input_names import InputNames
from emsim.datasets.storage.publication import PUBLICATION_KEYS
from emsim.datasets.storage.reader import DATASET_FILE, Dataset, list_sample_arrays, open_dataset, read_physical_scales
from emsim.datasets.storage.rows import Row
from emsim.datasets.storage.versions import list_provenance_changes
from emsim.datasets.storage.writer import (
    create_hdf5_file,
    embed_input,
    finalise_dataset,
    initialise_file,
    write_rows,
)

_DERIVED_KEYS = ("split", "group_by", MEASUREMENT_KEY)
_DESCRIPTIVE_KEYS = ("description", *PUBLICATION_KEYS)


def _list_changed_keys(stored_tables: Mapping[str, Any], tables: Mapping[str, Any]) -> set[str]:
    return {key for key in stored_tables.keys() | tables.keys() if stored_tables.get(key) != tables.get(key)} - {
        "count"
    }


def require_same_derived_keys(output_directory: Path, attributes: Mapping[str, Any]) -> None:
    """Raise InputError if the directory's dataset differs from `attributes` only in what needs no new solve."""
    stored_tables = read_stored_recipe(output_directory) if path_exists(output_directory / DATASET_FILE) else None
    changed_keys = _list_changed_keys(stored_tables, json.loads(attributes["recipe"])) if stored_tables else set()
    if (changed_keys := changed_keys - set(_DESCRIPTIVE_KEYS)) and changed_keys <= set(_DERIVED_KEYS):
        key, stored_attributes = min(changed_keys), {**attributes, "recipe": json.dumps(stored_tables)}
        changes = "; ".join(list_provenance_changes(stored_attributes, attributes)[:5])
        remedy = f"To reuse its solves, run: emsim generate {output_directory} -o NEW_DIRECTORY --set {key}=..."
        raise InputError(str(output_directory), f"contains samples with a different provenance: {changes}", remedy)


@retry_transient_errors
def derive_dataset(source_path: Path, recipe: Recipe, output_directory: Path) -> int:
    """Write the dataset of `recipe` from the samples of the dataset that it was loaded from, if they are the same.

    Return the count that `output_directory` then has, or 0 if its samples must be solved. An unchanged recipe is always
    solved, because it serves to check the source.
    """
    stored_recipe, tables = load_recipe(source_path), recipe.to_tables()
    changed_keys = _list_changed_keys(stored_recipe.to_tables(), tables)
    has_new_measurement = MEASUREMENT_KEY in changed_keys
    if not changed_keys or not changed_keys <= {*_DERIVED_KEYS, *_DESCRIPTIVE_KEYS}:
        return 0
    if has_new_measurement and (recipe.solved_measurement_keys or stored_recipe.solved_measurement_keys):
        return 0
    with open_dataset(source_path, incomplete=True) as source:
        sample_count, inputs = min(recipe.sample_count, stored_recipe.sample_count), read_stored_inputs(source)
        new_tables = inputs.tables | {key: tables.get(key) for key in changed_keys} | {"count": sample_count}
        new_tables = {key: value for key, value in new_tables.items() if value is not None}
        if path_exists(output_directory / DATASET_FILE) or path_exists(output_directory / "shards"):
            is_finished = path_exists(output_directory / DATASET_FILE)
            return sample_count if is_finished and read_stored_recipe(output_directory) == new_tables else 0
        require_valid_digest(source)
        row_count = int(np.searchsorted(source.sample, sample_count))
        if not row_count or not verify_row_checksums(source, range(row_count)).all():
            raise StorageError(str(source.path), "has missing or damaged samples", "Check it with `emsim verify`.")
        attributes = {key: value for key, value in source.attributes.items() if key != "digest"}
        attributes |= {"recipe": json.dumps(new_tables), "input_locations": attributes.get("input_locations", "{}")}
        attributes |= {"input_hashes": json.dumps(inputs.hashes), "input_bytes": json.dumps(inputs.sizes)}
        failures = {
            sample: inputs.legacy_names.anonymise_message(cause)
            for sample, cause in source.failures.items()
            if sample < sample_count
        }
        samples = source.sample[:row_count]
        groups, splits = _assign_splits(source, recipe.replace(count=sample_count))
        with write_atomically(output_directory / DATASET_FILE) as path, create_hdf5_file(path) as file:
            initialise_file(file, attributes, samples, read_physical_scales(source.file))
            for start_row, rows in _iterate_rows(source, row_count, inputs.legacy_names):
                if has_new_measurement:
                    rows = [
                        _replace_measurement(recipe, int(sample), row, source.frequency)
                        for sample, row in zip(samples[start_row:], rows, strict=False)
                    ]
                write_rows(file, start_row, rows)
            for digest, content in source.file["inputs"].items():
                embed_input(file, digest, content[:].tobytes())
            finalise_dataset(file, *merge_duplicate_groups(file, groups[samples], splits[samples]), failures)
    return sample_count


def _assign_splits(source: Dataset, recipe: Recipe) -> tuple[Integers, Integers]:
    if not isinstance(recipe, GeneratorRecipe):
        return assign_splits(recipe)
    groups = dict(zip(source.sample.tolist(), source.parameters[GROUP_PARAMETER][:], strict=True))
    return assign_generator_splits(recipe, groups)


def _iterate_rows(source: Dataset, row_count: int, names: InputNames) -> Iterator[tuple[int, list[Row]]]:
    """Yield the index of the first row of each block, and its rows."""
    columns = [source.get_column(name) for name in list_sample_arrays(source.file)]
    row_bytes = sum(column.row_bytes + 128 for column in columns)  # each array of a row is also a Python object
    for block in iterate_row_blocks(row_count, row_bytes):
        arrays = {column.name: column[block] for column in columns}
        rows = ({name: array[row, ...] for name, array in arrays.items()} for row in range(block.stop - block.start))
        yield block.start, list(map(names.anonymise_row, rows))


def _replace_measurement(recipe: Recipe, index: int, row: Row, frequency_hz: Floats) -> Row:
    """Return the row that `solve_sample` gives for measurement effects that move no sensor."""
    row = {name: value for name, value in row.items() if not name.startswith(f"parameters/{MEASUREMENT_KEY}")}
    s_clean = row.pop("s_clean", row["s"])
    measurement, parameters = recipe.draw_measurement(index)
    if not measurement:
        return row | {"s": s_clean}
    has_probes = "geometry/receiver_position_m" in row
    parameters[f"{MEASUREMENT_KEY}.offset_mm"] = np.zeros((sum(s_clean.shape[-2:]), 2) if has_probes else (1, 3))
    row |= {f"parameters/{name}": value for name, value in parameters.items()}
    return row | {"s_clean": s_clean, "s": measurement.apply_drift_and_noise(s_clean, recipe.seed, index, frequency_hz)}


@retry_transient_errors
def update_publication(dataset_path: Path, tables: Mapping[str, Any]) -> None:
    """Give the dataset the publication keys and the description of `tables`, unless that has no publication key."""
    if tables.keys().isdisjoint(PUBLICATION_KEYS):
        return
    inode = dataset_path.stat().st_ino
    with open_dataset(dataset_path, incomplete=True) as dataset:
        stored_tables = dataset.recipe
        new_tables = {key: value for key, value in stored_tables.items() if key not in _DESCRIPTIVE_KEYS}
        new_tables |= {key: tables[key] for key in _DESCRIPTIVE_KEYS if key in tables}
        if new_tables == stored_tables:
            return
        require_valid_digest(dataset)
    with write_atomically(dataset_path) as temporary_path:
        shutil.copyfile(dataset_path, temporary_path)
        with h5py.File(temporary_path, "r+", locking=False) as file:
            file.attrs["recipe"] = json.dumps(new_tables)
            file.attrs["digest"] = compute_file_digest(file)
        if dataset_path.stat().st_ino != inode:
            raise StorageError(str(dataset_path), "was replaced by another run", "Run the same command again.")
