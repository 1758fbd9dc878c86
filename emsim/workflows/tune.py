"""Optimises an antenna's dimensions for the lowest reflection in a band."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from emsim.core.constants import GHZ, Floats, Mask
from emsim.core.decibels import to_decibels
from emsim.core.devices import resolve_device
from emsim.core.errors import ConvergenceError, EmsimError, InputError
from emsim.core.expressions import is_number
from emsim.core.machine import get_core_count
from emsim.core.output_kinds import TUNED_SCENE
from emsim.core.outputs import Output, Writer, prepare_output, write_outputs
from emsim.datasets.execution.cluster import start_local_cluster
from emsim.datasets.execution.generation import ProgressCallback
from emsim.datasets.execution.sizing import configure_local_pool, estimate_requirements
from emsim.datasets.recipes.command_inputs import collect_scene_inputs
from emsim.datasets.recipes.loading import Source, load_recipe, load_scene
from emsim.scene.toml_files import format_toml, require_toml_suffix
from emsim.simulation.result import Result
from emsim.simulation.scene import Scene
from emsim.simulation.simulator import Simulator
from emsim.workflows.match_search import MatchSearch, create_initial_points
from emsim.workflows.tuning_result import TUNING_HISTORY, TuningResult, TuningRun, format_history
from emsim.workflows.varied_keys import get_current_value, resolve_varied_keys

_DEFAULT_RELATIVE_RANGE = 0.3
_RESOLUTION_DIGIT_COUNT = 4

Bounds = Mapping[str, tuple[float, float] | None] | Sequence[str]


@dataclass(frozen=True)
class _Parameter:
    """One entry of `bounds`. It maps [0, 1] to its limits."""

    name: str
    signs: dict[str, int]
    """The sign with which each key path takes the value."""
    low: float
    high: float
    start: float
    """The scene's own value as a fraction of the range, or 0.5 if that is outside the range."""

    def get_value(self, fraction: float) -> float:
        """The value is rounded to about 10⁻⁴ of the range, so that the tuned scene has short numbers."""
        digit_count = _RESOLUTION_DIGIT_COUNT - math.ceil(math.log10(self.high - self.low))
        return min(max(round(float(self.low + fraction * (self.high - self.low)), digit_count), self.low), self.high)


def _parse_parameters(bounds: Iterable[tuple[str, Any]], scene: Scene) -> list[_Parameter]:
    """Return a parameter for each name and its limits. Limits of None are a range around the scene's value."""
    bounds = list(bounds)
    # A hyphen inside a material's name, as in materials.dense-tumour.permittivity_scale, is not a sign.
    terms = [re.findall(r"(?i)([+-]?)\s*(materials\.[^.]+\.[^+-]+|[^+-]+)", name) for name, _ in bounds]
    if not terms or not all(terms):
        raise InputError("bounds", "names no key", "Give a variable or a key path, with its limits.")
    key_paths = iter(resolve_varied_keys((key for items in terms for _, key in items), scene))
    parameters = []
    for (name, limits), items in zip(bounds, terms, strict=True):
        signs = {next(key_paths): -1 if sign == "-" else 1 for sign, _ in items}
        first_key, first_sign = next(iter(signs.items()))
        value = first_sign * value if is_number(value := get_current_value(scene, first_key)) else math.nan
        if limits is None:
            if not abs(value) > 0:
                raise InputError(name, "has no value from which a range follows", "Check the key, and give its limits.")
            limits = sorted(round(value * (1 + sign * _DEFAULT_RELATIVE_RANGE), 12) for sign in (-1, 1))
        if not (np.shape(limits) == (2,) and all(map(is_number, limits)) and 0 < limits[1] - limits[0] < math.inf):
            raise InputError(
                name, f"has the limits {limits!r:.60}, which are not a range", "Give a low and a higher value."
            )
        low, high = map(float, limits)
        parameters.append(
            _Parameter(name, signs, low, high, (value - low) / (high - low) if low <= value <= high else 0.5)
        )
    return parameters


def _simulate_candidate(scene: Scene | EmsimError, threads: int, device: str) -> Result | EmsimError:
    if isinstance(scene, EmsimError):
        return scene
    try:
        result = Simulator(threads, device=device).simulate(scene)
    except EmsimError as error:
        return error
    return (
        result
        if result.quality["converged"]
        else ConvergenceError("a run", "did not converge", "Raise mesh.max_steps.")
    )


def _simulate_batch(
    scenes: list[Scene | EmsimError], workers: int | None, device: str
) -> Iterator[Result | EmsimError]:
    """Yield the result of each scene, from as many processes as the cores and the memory allow."""
    first_scene = next((scene for scene in scenes if isinstance(scene, Scene)), None)
    if first_scene is None:
        raise scenes[0]  # type: ignore[misc]
    requirements = estimate_requirements(load_recipe(first_scene), resolve_device(device))
    pool_config = configure_local_pool(
        requirements if requirements.gpu_memory_bytes else replace(requirements, thread_count=1), len(scenes), workers
    )
    task_count = pool_config.worker_count * pool_config.tasks_per_worker
    threads = max(1, get_core_count() // task_count)
    if task_count == 1:
        yield from (_simulate_candidate(scene, threads, device) for scene in scenes)
        return
    with start_local_cluster(pool_config) as cluster:
        futures = [cluster.client.submit(_simulate_candidate, scene, threads, device, pure=False) for scene in scenes]
        yield from map(cluster.wait_for_result, futures)


def _select_band(scene: Scene, band_ghz: tuple[float, float]) -> tuple[Scene, Mask]:
    """Return the scene and a mask of its frequencies in the band. If it has none there, the band's ends are added."""
    frequencies_ghz, (low_ghz, high_ghz) = (scene.frequencies.to_hz() / GHZ).round(9), band_ghz
    if not frequencies_ghz[0] - 1e-9 <= low_ghz <= high_ghz <= frequencies_ghz[-1] + 1e-9:
        cause = f"{low_ghz:g} to {high_ghz:g} GHz is not covered by the scene's frequencies"
        remedy = f"Give the lower end first, within {frequencies_ghz[0]:g} to {frequencies_ghz[-1]:g} GHz."
        raise InputError("band_ghz", cause, remedy)
    if (in_band := (low_ghz - 1e-9 <= frequencies_ghz) & (frequencies_ghz <= high_ghz + 1e-9)).any():
        return scene, in_band
    return _select_band(
        scene.replace(frequencies={"values_ghz": np.union1d(frequencies_ghz, band_ghz).tolist()}), band_ghz
    )


class _Tuning:
    """The runs of one search."""

    def __init__(self, scene: Scene, parameters: list[_Parameter], in_band: Mask, port: int, goal_db: float) -> None:
        self.scene, self.parameters, self.port = scene, parameters, port
        self.search = MatchSearch(scene.frequencies.to_hz(), in_band, 10 ** (goal_db / 20))
        self.history: list[TuningRun] = []
        self.best: tuple[TuningRun, Result] | None = None

    def get_values(self, point: Floats) -> dict[str, float]:
        return {item.name: item.get_value(fraction) for item, fraction in zip(self.parameters, point, strict=True)}

    def build_settings(self, values: Mapping[str, float]) -> dict[str, float]:
        return {key: sign * values[item.name] for item in self.parameters for key, sign in item.signs.items()}

    def build_candidate(self, point: Floats) -> Scene | EmsimError:
        """Return the scene at `point`, or the reason why those values are invalid."""
        try:
            scene = load_scene(self.scene, self.build_settings(self.get_values(point)))
        except EmsimError as error:
            return error
        if scene.frequencies != self.scene.frequencies:
            raise InputError("frequencies", "depend on a varied value", "Give them as fixed numbers.")
        return scene

    def add_run(self, point: Floats, result: Result | EmsimError) -> None:
        if isinstance(result, EmsimError):
            self.search.add_run(point, None)
            self.history.append(TuningRun(self.get_values(point), math.nan, None, str(result)))
            return
        reflection = np.atleast_2d(result.s[..., self.port - 1, self.port - 1]).astype(complex)
        self.search.add_run(point, reflection)
        worst_db = to_decibels(reflection[:, self.search.in_band]).max(axis=1)
        self.history.append(
            run := TuningRun(self.get_values(point), float(worst_db.max()), reflection[worst_db.argmax()])
        )
        if not self.best or run.worst_db < self.best[0].worst_db:
            self.best = run, result


def tune(
    scene: Source,
    bounds: Bounds,
    band_ghz: tuple[float, float] | float,
    *,
    output: str | Path | None = None,
    history: str | Path | None = None,
    port: int = 1,
    runs: int = 60,
    goal_db: float = -30,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> TuningResult:
    """Find the values within `bounds` that minimise a port's highest reflection in a band.

    Args:
        scene: A `Scene`, a `Result`, a TOML file or a catalogue name.
        bounds: The (low, high) limits of each varied variable or key path. With None for the limits, or with a list of
            keys, each range is 30 % on either side of the scene's value. Keys that are joined by "+" take one value,
            and one that follows "-" takes its negative.
        band_ghz: One frequency, or the (low, high) ends of the band. It must lie within the scene's frequencies.
        output: A .toml file for the scene with the best values.
        history: A .csv file for the values and the reflection of each run. It is also written after an interruption.
        port: The port to match, counted from 1.
        runs: The maximum number of simulations.
        goal_db: The reflection at which the search ends. It also ends at a minimum that is below -10 dB.
        settings: Values to override, by key path, such as `{"mesh.cell_mm": 2}`.
        workers: The number of local worker processes for the first runs. The default follows from the cores and memory.
        device: Where to solve: "cpu", "cuda", or "auto", which is the CPU.
        progress: A function that is called with the completed and the maximum number of simulations.
    """
    if output:
        require_toml_suffix(output)
    if history and Path(history).suffix.lower() != ".csv":
        raise InputError(str(history), "is not the name of a table", "End it in .csv.")
    if runs < 1:
        raise InputError("runs", f"cannot be {runs}", "Give at least 1.")
    if not goal_db < 0:
        raise InputError("goal_db", f"cannot be {goal_db:g}", "Give a negative level, such as -20.")
    base_scene = load_scene(scene, settings)
    parameters = _parse_parameters(
        bounds.items() if isinstance(bounds, Mapping) else ((key, None) for key in bounds), base_scene
    )
    base_scene.require_solvable()
    if not 1 <= port <= base_scene.port_count or base_scene.plane_wave:
        port_count = 0 if base_scene.plane_wave else base_scene.port_count
        raise InputError(
            "port", f"cannot be {port}", f"The scene has {port_count} driven port{'s' * (port_count != 1)}."
        )
    low_ghz, high_ghz = np.ravel(band_ghz)[[0, -1]].astype(float).tolist()
    base_scene, in_band = _select_band(base_scene, (low_ghz, high_ghz))
    inputs = collect_scene_inputs(scene, base_scene, settings)
    scene_output = prepare_output(output, TUNED_SCENE, inputs) if output else None
    history_output = prepare_output(history, TUNING_HISTORY, inputs) if history else None

    tuning = _Tuning(base_scene, parameters, in_band, port, goal_db)
    writers: dict[Output, Writer] = {}
    if history_output:
        writers[history_output] = lambda path: path.write_bytes(format_history(tuning.history).encode())
    try:
        _run_search(tuning, runs, workers, device, progress or (lambda completed_count, total: None))
    except KeyboardInterrupt:
        write_outputs(writers if tuning.history else {})
        raise
    assert tuning.best
    best_run, best_result = tuning.best
    best_settings = tuning.build_settings(best_run.values)
    try:
        best_scene = load_scene(scene, {**(settings or {}), **best_settings})  # it has only the user's own keys
    except InputError:  # a varied key lies inside a default, which only the loaded scene has
        best_scene = load_scene(base_scene, best_settings)
    if scene_output:
        text = format_toml(best_scene.to_tables(), scene_output.path.parent)
        writers[scene_output] = lambda path: path.write_text(text, encoding="utf-8")
    write_outputs(writers)
    return TuningResult(
        values=best_run.values,
        worst_db=best_run.worst_db,
        scene=best_scene,
        runs=len(tuning.history),
        result=replace(best_result, scene=load_scene(base_scene, best_settings)),
        history=tuning.history,
        bounds={item.name: (item.low, item.high) for item in parameters},
        band_ghz=(low_ghz, high_ghz),
        port=port,
    )


def _run_search(
    tuning: _Tuning, max_run_count: int, workers: int | None, device: str, progress: ProgressCallback
) -> None:
    """Simulate the initial points side by side, and then each step of the search on all cores."""
    points = create_initial_points(np.array([item.start for item in tuning.parameters]))[:max_run_count]
    errors: list[EmsimError] = []

    def iterate_steps() -> Iterator[tuple[Floats, Result | EmsimError]]:
        if not tuning.best:
            raise errors[0]
        for point in islice(tuning.search.iterate_points(), max_run_count - len(points)):
            yield point, _simulate_candidate(tuning.build_candidate(point), get_core_count(), device)

    initial_results = _simulate_batch(list(map(tuning.build_candidate, points)), workers, device)
    for point, result in chain(zip(points, initial_results, strict=True), iterate_steps()):
        errors += [result] if isinstance(result, EmsimError) else []
        tuning.add_run(point, result)
        progress(len(tuning.history), max_run_count)
    progress(len(tuning.history), len(tuning.history))
