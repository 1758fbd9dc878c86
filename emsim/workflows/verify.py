"""Checks a dataset against its checksums, and against new solves of its recipe."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from emsim.core.constants import Array
from emsim.core.errors import InputError, StorageError
from emsim.core.io_errors import retry_transient_errors
from emsim.datasets.execution.generation import ProgressCallback, resolve_stored_inputs
from emsim.datasets.execution.samples import solve_sample
from emsim.datasets.recipes.distributions import draw_unit_uniform
from emsim.datasets.recipes.generators.generator_recipe import read_survey
from emsim.datasets.recipes.generators.sources import read_scene_tables
from emsim.datasets.recipes.loading import add_error_context, load_recipe
from emsim.datasets.storage.checksums import require_valid_digest, verify_row_checksums
from emsim.datasets.storage.generated import GENERATOR_KEY
from emsim.datasets.storage.input_locations import read_stored_inputs
from emsim.datasets.storage.input_names import assign_input_names
from emsim.datasets.storage.reader import Dataset, open_dataset
from emsim.datasets.storage.rows import Row
from emsim.datasets.storage.versions import list_version_changes, serialise_versions
from emsim.simulation.simulator import Simulator

ROUNDING_TOLERANCE = 1e-4
"""The allowed difference of S between machines, relative to the largest |S| of the sample."""


@retry_transient_errors
def verify(
    path: str | Path | Dataset,
    *,
    samples: int = 3,
    against: str | Path | Dataset | None = None,
    inputs: str | Path | None = None,
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> dict[str, Any]:
    """Check every hash of a dataset, and solve a few samples again. Return a summary, or raise an error on a mismatch.

    Args:
        path: A `Dataset`, its directory, or its .h5 file.
        samples: The number of samples to solve again from the stored recipe.
        against: Another dataset. Every sample of the smaller one is compared with the other, and none is solved.
        inputs: A directory in which to search, by hash, for the input files that the dataset used.
        device: Where to solve: "cpu", "cuda", or "auto", which is the CPU.
        progress: A function that is called with the completed and the total number of samples.
    """
    with open_dataset(path, incomplete=True) as dataset:
        require_valid_digest(dataset)
        if (corrupt_samples := dataset.sample[~verify_row_checksums(dataset, range(len(dataset)))]).size:
            listed_samples = ", ".join(map(str, corrupt_samples[:10]))
            cause = f"{len(corrupt_samples):,} samples do not match their hashes: {listed_samples}"
            remedy = "Restore it, or run its generate command again, which solves them anew."
            raise StorageError(str(dataset.path), cause, remedy)
        summary: dict[str, Any] = {"path": str(dataset.path), "samples_matching_hashes": len(dataset)}
        if against is not None:
            verify(against, samples=0)
            with open_dataset(against, incomplete=True) as other_dataset:
                summary |= _compare_datasets(dataset, other_dataset, progress)
        elif samples and dataset.recipe:
            summary |= _recompute_samples(dataset, samples, inputs, Simulator(device=device), progress)
        return summary


def _read_emsim_version(dataset: Dataset) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", json.loads(dataset.attributes["versions"])["emsim"])]


def _compare_datasets(dataset: Dataset, other_dataset: Dataset, progress: ProgressCallback | None) -> dict[str, Any]:
    """Compare the samples of the smaller dataset with the same samples of the other."""
    # The older dataset has the role of the stored one, whose values that do not apply need not be missing.
    other_dataset, dataset = sorted((other_dataset, dataset), key=_read_emsim_version)
    samples, rows, other_rows = np.intersect1d(dataset.sample, other_dataset.sample, return_indices=True)
    remedy = "Generate the one from the other."
    if len(samples) < min(len(dataset), len(other_dataset)):
        raise InputError(str(other_dataset.path), "holds other samples", remedy)
    # A sample moves to the first split if a later one is identical to it, so the splits of a subset may differ.
    has_same_splits = np.array_equal(dataset.split[rows], other_dataset.split[other_rows])
    split_keys = [[member.recipe.get(key) for key in ("split", "group_by")] for member in (dataset, other_dataset)]
    if not has_same_splits and (len(dataset) == len(other_dataset) or split_keys[0] != split_keys[1]):
        raise InputError(str(other_dataset.path), "holds other splits", remedy)
    version_differences = list_version_changes(other_dataset.attributes["versions"], dataset.attributes["versions"])
    # A later version may add labels and parameters.
    optional_prefixes = ("quality/", "labels/", "parameters/") if version_differences else ("quality/",)
    unmatched_names = set(dataset.names) ^ set(other_dataset.names)
    if not all(name.startswith(optional_prefixes) for name in unmatched_names) or not np.array_equal(
        dataset.frequency, other_dataset.frequency
    ):
        raise InputError(str(other_dataset.path), "holds other arrays or frequencies", remedy)
    checksums, other_checksums = (member.file["checksum"][:] for member in (dataset, other_dataset))
    differing_indices, max_difference = np.flatnonzero(checksums[rows] != other_checksums[other_rows]), 0.0
    names, other_names = (read_stored_inputs(member).legacy_names for member in (dataset, other_dataset))
    for compared_count, index in enumerate(differing_indices, start=1):
        row = {name: np.asarray(value) for name, value in dataset[int(rows[index])].items()}
        with add_error_context(f"sample {samples[index]}"):
            other_row = other_names.anonymise_row(other_dataset[int(other_rows[index])])
            difference = _compare_rows(other_row, names.anonymise_row(row), version_differences)
        max_difference = max(max_difference, difference)
        if progress:
            progress(compared_count, len(differing_indices))
    summary: dict[str, Any] = {"compared": len(samples), "bit_identical": not differing_indices.size}
    summary |= {"largest_difference": max_difference} | ({} if has_same_splits else {"same_splits": False})
    return summary | ({"changed_since": version_differences} if version_differences else {})


def _recompute_samples(
    dataset: Dataset,
    sample_count: int,
    inputs: str | Path | None,
    simulator: Simulator,
    progress: ProgressCallback | None,
) -> dict[str, Any]:
    # Stratified sampling of the rows, seeded by the dataset's digest.
    strata = np.array_split(np.arange(len(dataset)), min(sample_count, len(dataset)))
    rows = [
        int(stratum[int(draw_unit_uniform(0, int(stratum[0]), dataset.attributes["digest"]) * len(stratum))])
        for stratum in strata
    ]
    if GENERATOR_KEY in dataset.recipe and not all(
        read_scene_tables(dataset, read_survey(dataset.recipe), row) for row in rows
    ):
        cause = "the dataset holds only the hashes of its scenes' input files or large voxel arrays"
        remedy = "Call emsim.generate with its generator and a small count, and verify against that"
        return {"solved_again": [], "not_solved": f"{cause}. {remedy}"}
    version_differences = list_version_changes(
        dataset.attributes["versions"], serialise_versions(dataset.recipe["solver"])
    )
    sample_indices, differences = dataset.sample[rows].tolist(), []
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        resolve_stored_inputs(load_recipe(dataset.path), dataset.path, inputs, Path(temporary_directory)) as recipe,
    ):
        stored_names = read_stored_inputs(dataset).legacy_names
        names = assign_input_names(recipe.to_tables(), recipe.list_input_files())
        for row, sample_index in zip(rows, sample_indices, strict=True):
            with add_error_context(f"sample {sample_index}"):
                recomputed_row = names.anonymise_row(solve_sample(recipe, sample_index, simulator).row)
                differences.append(
                    _compare_rows(stored_names.anonymise_row(dataset[row]), recomputed_row, version_differences)
                )
            if progress:
                progress(len(differences), len(rows))
    summary = {
        "solved_again": sample_indices,
        "bit_identical": not any(differences),
        "largest_difference": max(differences),
    }
    return summary | ({"changed_since": version_differences} if version_differences else {})


def _is_absent_from_older_version(name: str, value: Array, stored: Row) -> bool:
    """Whether `name` is an array added since, or a value that does not apply, which 0.1.0 stored as if it did."""
    is_missing = np.isnan(value).any() if value.dtype.kind == "f" else value.dtype.kind in "OU" and (value == "").all()
    return name.startswith(("labels/", "parameters/")) and (
        name not in stored
        or bool(is_missing and (name.startswith("parameters/") or np.asarray(stored[name]).dtype != value.dtype))
    )


def _compare_rows(stored_row: Row, recomputed_row: Row, version_differences: list[str]) -> float:
    """Return the largest relative difference of S, its references and the fields. Labels and draws must be equal."""
    remedy = (
        f"Since it was made, {'; '.join(version_differences)}."
        if version_differences
        else "It was not made by its recipe alone."
    )
    differences = {}
    for name, value in recomputed_row.items():
        if (version_differences or name not in stored_row) and _is_absent_from_older_version(name, value, stored_row):
            continue
        is_solved = name == "s" or name.startswith(("s_", "fields/", "labels/sar_"))
        if is_solved or name.startswith(("labels/", "parameters/", "geometry/")):
            stored_value = np.asarray(stored_row.get(name, ()), value.dtype)
            if stored_value.shape != value.shape:
                raise InputError(name, "has another shape when it is solved again", remedy)
            if is_solved:
                expected, actual = np.nan_to_num(stored_value), np.nan_to_num(value)
                # A value in decibels is already relative, and may be near 0.
                scale = 10 if name.endswith("_dbi") else np.abs(expected).max() or 1
                differences[name] = float(np.abs(actual - expected).max() / scale)
            elif not (
                np.allclose(stored_value, value, 1e-9, 1e-12, True)
                if value.dtype.kind in "fc"
                else (stored_value == value).all()
            ):
                raise InputError(name, "differs when it is solved again", remedy)
    tolerance = ROUNDING_TOLERANCE
    # Rounding can change the step at which a run stops. Each run's convergence estimate then adds to the tolerance.
    if any(
        np.any(stored_row.get(name) != recomputed_row.get(name)) for name in ("quality/steps", "quality/iterations")
    ):
        tolerance += float(stored_row["quality/convergence"] + recomputed_row["quality/convergence"])
    for name, difference in differences.items():
        if not difference <= tolerance:
            cause = f"differs by {difference:.2g} when it is solved again, where {tolerance:.2g} is allowed"
            raise InputError(name, cause, remedy)
    return max(differences.values())
