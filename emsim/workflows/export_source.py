"""Exports from which emsim reads the same object again: a scene or recipe as TOML, and a result as HDF5."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from emsim.core.output_kinds import SIMULATION
from emsim.core.outputs import prepare_output
from emsim.datasets.recipes.command_inputs import collect_scene_inputs
from emsim.datasets.recipes.loading import Source, is_recipe, load_recipe, load_scene, read_tables
from emsim.datasets.storage.result_files import write_result
from emsim.scene.toml_files import write_toml
from emsim.simulation.result import Result


def export_toml(source: Source, output: Path, sample: int | None, settings: Mapping[str, Any] | None) -> Path:
    """Write the recipe of `source`, or its scene if it has only one or if `sample` is given."""
    scene = load_scene(source, settings, sample or 0)
    is_whole_recipe = sample is None and is_recipe(read_tables(source, None, settings or {})[0])
    tables = load_recipe(source, settings).to_tables() if is_whole_recipe else scene.to_tables()
    write_toml(tables, output, collect_scene_inputs(source, scene, settings))
    return output


def export_result(result: Result, output: Path) -> Path:
    inputs = collect_scene_inputs(result, result.scene, None)
    prepare_output(output, SIMULATION, inputs).write(lambda path: write_result(result, path))
    return output
