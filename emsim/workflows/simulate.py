"""Solves one scene in this process, and stores it as a dataset of one sample or as Touchstone."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from emsim.core.errors import InputError
from emsim.core.output_kinds import SIMULATION
from emsim.core.outputs import prepare_output
from emsim.datasets.recipes.command_inputs import collect_scene_inputs
from emsim.datasets.recipes.loading import Source, load_scene
from emsim.datasets.storage.result_files import write_result
from emsim.datasets.storage.rows import is_usable
from emsim.formats.touchstone import write_touchstone
from emsim.scene.port_references import convert_to_real_references
from emsim.scene.solution import ProgressCallback, ignore_progress
from emsim.simulation.mesh_refinement import refine_mesh
from emsim.simulation.result import Result
from emsim.simulation.scene import Scene
from emsim.simulation.simulator import Simulator


def simulate(
    scene: Source,
    output: str | Path | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    sample: int | None = None,
    threads: int | None = None,
    converge: float | None = None,
    device: str = "auto",
    progress: ProgressCallback = ignore_progress,
) -> Result:
    """Solve one scene in this process.

    Args:
        scene: A `Scene`, a `Recipe`, a `Dataset` or a `Result`, the path of one, or a catalogue name.
        output: A .h5, .sNp or .ts file in which to store the result.
        settings: Values to override, by key path, such as `{"mesh.cell_mm": 2}`.
        sample: The index of the sample to solve, if `scene` is a recipe.
        threads: The number of threads of the 3D solver. The default is the number of cores.
        converge: A tolerance. The mesh is refined, at most three times, until the estimated error of S is below it.
        device: Where to solve: "cpu", "cuda", or "auto", which is the CPU.
        progress: A function that is called with the completed fraction of the work.
    """
    loaded_scene = scene if isinstance(scene, Scene) and not settings else load_scene(scene, settings, sample)
    loaded_scene.require_solvable()
    prepared_output = None
    if output is not None:
        _check_suffix(Path(output), loaded_scene)
        prepared_output = prepare_output(output, SIMULATION, collect_scene_inputs(scene, loaded_scene, settings))
    simulator = Simulator(threads, device=device)
    result = (
        simulator.simulate(loaded_scene, progress)
        if converge is None
        else refine_mesh(loaded_scene, converge, simulator, progress)
    )
    if prepared_output:
        prepared_output.write(lambda path: _write_file(result, path))
    return result


def _write_file(result: Result, path: Path) -> None:
    if path.suffix == ".h5":
        write_result(result, path)
    else:
        s = convert_to_real_references(result.s, result.geometry)
        impedances = result.geometry["reference_impedance_ohm"]
        write_touchstone(path, result.frequency_hz, s, impedances, is_usable(result.quality))


def _check_suffix(path: Path, scene: Scene) -> None:
    suffix, port_count = path.suffix.lower(), scene.port_count
    if path.is_dir() or not re.fullmatch(r"\.(h5|ts|s\d+p)", suffix):
        raise InputError(str(path), "is not a kind of file that emsim writes", "End it in .h5, .sNp or .ts.")
    if suffix != ".h5" and scene.solver == "mom":
        raise InputError(str(path), "Touchstone is for ports, and a 2D scene gives fields", "End it in .h5.")
    if suffix != ".h5" and (scene.plane_wave or scene.view_count > 1):
        raise InputError(str(path), "Touchstone holds no plane wave, and only one view", "End it in .h5.")
    if suffix not in (".h5", ".ts", f".s{port_count}p"):
        raise InputError(
            str(path), f"the scene has {port_count} port{'s' * (port_count > 1)}", f"End it in .s{port_count}p."
        )
