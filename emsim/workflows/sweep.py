"""Parameter sweeps: a dataset with every combination of some values, which can be extended by further values."""

import hashlib
import logging
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from emsim.core.errors import InputError, StorageError
from emsim.core.expressions import is_number
from emsim.core.files import write_atomically
from emsim.core.parametric_values import format_key_path
from emsim.datasets.execution.generation import ExecutionOptions, ProgressCallback, build_dataset
from emsim.datasets.recipes.loading import Source, load_recipe, load_scene
from emsim.datasets.recipes.recipe import Recipe
from emsim.datasets.storage.checksums import require_valid_digest, verify_row_checksums
from emsim.datasets.storage.input_names import assign_input_names
from emsim.datasets.storage.reader import DATASET_FILE, Dataset, list_sample_arrays, open_dataset, read_physical_scales
from emsim.datasets.storage.rows import name_parameter_arrays
from emsim.datasets.storage.shard_store import ShardStore
from emsim.datasets.storage.sweep_grid import find_sweep_grid
from emsim.datasets.storage.writer import build_provenance
from emsim.simulation.scene import Scene
from emsim.workflows.varied_keys import get_current_value, list_values, remove_repeats, resolve_varied_keys

Grid = dict[str, list[Any]]
"""The values of each swept key path."""

_logger = logging.getLogger(__name__)


def sweep(
    scene: Source,
    values: Mapping[str, Iterable[Any]],
    output: str | Path,
    *,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> Dataset:
    """Generate a dataset with a sample for every combination of `values`, and return it open.

    If `output` holds a sweep of the same scene, that is extended: it keeps its values, and gains the new ones. If
    samples fail, the rest are stored and an error is raised.

    Args:
        scene: A `Scene`, a `Result`, a TOML file or a catalogue name.
        values: The values of each varied variable or key path, such as `{"length_mm": [50, 60]}`.
        output: The dataset's directory.
        settings: Values to override, by key path, such as `{"mesh.cell_mm": 2}`.
        workers: The number of local worker processes. The default follows from the cores and the memory.
        device: Where to solve: "cpu", "cuda", or "auto", which is the CPU.
        progress: A function that is called with the completed and the total number of samples.
    """
    build_sweep(
        scene, values.items(), Path(output), settings=settings, workers=workers, device=device, progress=progress
    )
    return open_dataset(output)


def build_sweep(
    scene: Source,
    values: Iterable[tuple[str, Any]],
    output_directory: Path,
    *,
    settings: Mapping[str, Any] | None,
    workers: int | None,
    device: str,
    progress: ProgressCallback | None,
) -> None:
    # Loading it as a Scene fixes its seeds, so that only the swept keys differ.
    base_scene, values, options = load_scene(scene, settings), list(values), ExecutionOptions(workers, device=device)
    if not values:
        raise InputError("values", "names no key", "Give a variable or a key path, with its values.")
    key_paths = resolve_varied_keys((key for key, _ in values), base_scene)
    grid = {key_path: list_values(*item) for key_path, item in zip(key_paths, values, strict=True)}
    if stored_grid := _read_stored_grid(output_directory):
        grid = _merge_grids(stored_grid, grid, base_scene)
    if stored_grid and grid != stored_grid:
        _extend_sweep(base_scene, stored_grid, grid, output_directory, options, progress)
    else:
        build_dataset(_create_recipe(base_scene, grid), output_directory, options, progress)


def _create_recipe(scene: Scene, grid: Grid) -> Recipe:
    return load_recipe(scene, {key: {"values": values} for key, values in grid.items()} | {"design": "sweep"})


def _read_stored_grid(output_directory: Path) -> Grid:
    if not (output_directory / DATASET_FILE).is_file():
        return {}
    with open_dataset(output_directory, incomplete=True) as dataset:
        return {
            format_key_path(key_path).lower(): values for key_path, values in find_sweep_grid(dataset.recipe).items()
        }


def _merge_grids(stored_grid: Grid, grid: Grid, scene: Scene) -> Grid:
    """Return the grid with the values of both. A list that gains numbers is sorted."""
    merged_grid = dict(stored_grid)
    for key, values in grid.items():
        stored_values = stored_grid.get(key) or [get_current_value(scene, key)]
        if stored_values == [None]:
            raise InputError(key, "has no value in the stored sweep", "Check the key, or use another output directory.")
        merged_values = remove_repeats([*stored_values, *values])
        is_sortable = len(merged_values) > len(stored_values) and all(map(is_number, merged_values))
        merged_grid[key] = sorted(merged_values) if is_sortable else merged_values
    return merged_grid


def _create_store(recipe: Recipe, directory: Path) -> ShardStore:
    return ShardStore(directory.resolve(), build_provenance(recipe.to_tables(), recipe.list_input_files()))


def _extend_sweep(
    scene: Scene,
    stored_grid: Grid,
    grid: Grid,
    output_directory: Path,
    options: ExecutionOptions,
    progress: ProgressCallback | None,
) -> None:
    """Build the larger sweep in a subdirectory, from which the same call resumes, and then replace the stored one."""
    stored_recipe, recipe = (_create_recipe(scene, item).add_label_grid() for item in (stored_grid, grid))
    directory = output_directory / f"extension-{hashlib.sha256(recipe.scene_json.encode()).hexdigest()[:12]}"
    with open_dataset(output_directory, incomplete=True) as dataset:
        _create_store(stored_recipe, output_directory).require_same_provenance(dataset.attributes)
        require_valid_digest(dataset)
        stored_digest = dataset.attributes["digest"]
        _copy_samples(dataset, stored_recipe, recipe, _create_store(recipe, directory))
    build_dataset(recipe, directory, options, progress)
    with write_atomically(output_directory / DATASET_FILE) as temporary_path:
        shutil.copyfile(directory / DATASET_FILE, temporary_path)
        with open_dataset(output_directory, incomplete=True) as dataset:
            if dataset.attributes["digest"] != stored_digest:
                raise StorageError(str(dataset.path), "was changed by another run", "Run the same command again.")
    shutil.rmtree(directory)


def _copy_samples(dataset: Dataset, stored_recipe: Recipe, recipe: Recipe, store: ShardStore) -> None:
    """Store each intact row of `dataset` as the sample of `recipe` that has an equal scene, and so an equal mesh."""
    is_intact = verify_row_checksums(dataset, range(len(dataset)))
    rows_by_scene = {
        stored_recipe.draw(int(sample))[0]: row for row, sample in enumerate(dataset.sample) if is_intact[row]
    }
    inputs = assign_input_names(recipe.to_tables(), recipe.list_input_files())
    names, scales = list_sample_arrays(dataset.file), read_physical_scales(dataset.file)
    store.create_manifest()
    copied_count = 0
    for sample in range(recipe.sample_count):
        scene, parameters = recipe.draw(sample)
        if (row := rows_by_scene.get(scene)) is not None:
            arrays = {name: dataset[name][row : row + 1][0, ...] for name in names}
            arrays |= inputs.anonymise_row(name_parameter_arrays(parameters))
            store.write_shard(sample, [arrays], dataset.attributes["quantity"], scales)
            copied_count += 1
    if not copied_count:
        _logger.warning("The new values change the mesh or the label grid of all samples, so all are solved again.")
