"""Lists the input files of a command's scene, recipe or dataset, which its outputs must not overwrite."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from emsim.core.outputs import Inputs
from emsim.datasets.recipes.loading import Source, is_dataset_path, read_tables
from emsim.datasets.storage.input_locations import read_stored_inputs
from emsim.datasets.storage.input_names import list_paths
from emsim.datasets.storage.reader import DATASET_FILE, Dataset
from emsim.simulation.scene import Scene


def collect_scene_inputs(source: Source, scene: Scene, settings: Mapping[str, Any] | None) -> Inputs:
    """Return `source`, the files of any of its samples, and the files of `scene`, which was loaded from it."""
    paths = [*scene.list_input_files(), *map(Path, list_paths(read_tables(source, None, settings or {})[0]))]
    if isinstance(source, Dataset):
        paths.append(source.path)
    elif isinstance(source, str | Path):
        paths += [Path(source), Path(source, DATASET_FILE)] if is_dataset_path(source) else [Path(source)]
    return Inputs(paths)


def collect_dataset_inputs(dataset: Dataset) -> Inputs:
    hashes = read_stored_inputs(dataset).hashes
    return Inputs([dataset.path], [(Path(name).name, digest) for name, digest in hashes.items()])
