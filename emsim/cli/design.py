"""The commands that solve one scene, or vary an antenna."""

from pathlib import Path
from typing import Any

import click

from emsim.cli.datasets import exit_if_samples_unusable
from emsim.cli.exposure import sar
from emsim.cli.options import (
    device_option,
    exit_if_unconverged,
    path_type,
    sample_option,
    scene_argument,
    settings_option,
    workers_option,
)
from emsim.cli.value_lists import parse_numbers, parse_sweep_values
from emsim.core.errors import InputError


@click.command("simulate")
@scene_argument
@click.option("-o", "--output", type=path_type, help="A .h5, .sNp or .ts file.  [default: runs/SCENE.h5]")
@settings_option
@sample_option
@click.option(
    "--threads", type=click.IntRange(1, 1024), help="The thread count of the 3D solver.  [default: all cores]"
)
@device_option
@click.option("--converge", is_flag=True, help="Refine the mesh until S converges, and report the error and the order.")
@click.option("--tolerance", default=0.02, show_default=True, help="The allowed error of S, for --converge.")
def simulate_scene(
    scene: str,
    output: Path | None,
    settings: dict[str, Any],
    sample: int | None,
    threads: int | None,
    device: str,
    converge: bool,
    tolerance: float,
) -> None:
    """Solve one scene."""
    from emsim.cli.default_names import choose_default_file
    from emsim.cli.terminal import open_progress_bar, print_summary
    from emsim.core.output_kinds import SIMULATION
    from emsim.workflows.simulate import simulate

    output = output or choose_default_file([scene], ".h5", SIMULATION)
    with open_progress_bar(Path(scene).stem) as progress:
        result = simulate(
            scene,
            output,
            settings=settings,
            sample=sample,
            threads=threads,
            device=device,
            converge=tolerance if converge else None,
            progress=lambda fraction: progress(fraction, 1),
        )
    print_summary(result.summarise() | {"seconds": round(result.solver_seconds, 2), "written": str(output)})
    exit_if_unconverged(int(not result.quality["converged"]))


@click.command("sweep")
@scene_argument
@click.option(
    "--vary",
    multiple=True,
    required=True,
    metavar="KEY=A,B,C|FIRST:LAST:COUNT",
    help="A variable or key path, with a list of values or COUNT evenly spaced ones. May be repeated.",
)
@click.option(
    "-o",
    "--output",
    type=path_type,
    help="The dataset's directory. A sweep that is already there is extended.  [default: runs/SCENE-sweep]",
)
@settings_option
@workers_option
@device_option
def sweep_parameters(scene: str, vary: tuple[str, ...], output: Path | None, **options: Any) -> None:
    """Solve every combination of some values, and plot the curves."""
    from emsim.cli.default_names import choose_default_directory
    from emsim.cli.terminal import open_progress_bar
    from emsim.core.output_kinds import FIGURE
    from emsim.core.outputs import prepare_output
    from emsim.datasets.storage.reader import open_dataset
    from emsim.workflows.plotting import compare
    from emsim.workflows.sweep import build_sweep

    values = list(map(parse_sweep_values, vary))
    output = output or choose_default_directory(scene, "-sweep")
    plot = prepare_output(output / "sweep.png", FIGURE)
    with open_progress_bar(Path(scene).stem, "runs") as progress:
        build_sweep(scene, values, output, progress=progress, **options)
    with open_dataset(output, incomplete=True) as dataset:
        compare(dataset, output=plot.path)
    click.echo(f"Wrote {dataset.path} and {plot.path}")
    exit_if_samples_unusable(dataset.path)


def _parse_bounds(texts: tuple[str, ...]) -> dict[str, tuple[float, float] | None]:
    bounds: dict[str, tuple[float, float] | None] = {}
    for key, separator, text in (item.partition("=") for item in texts):
        if key in bounds:
            raise InputError(key, "is varied more than once", "Give each key once.")
        limits = parse_numbers("--vary", text, (2,), "KEY=LOW:HIGH") if separator else None
        bounds[key] = (limits[0], limits[1]) if limits else None
    return bounds


@click.command("tune")
@scene_argument
@click.option(
    "--vary",
    multiple=True,
    required=True,
    metavar="KEY[=LOW:HIGH]",
    help="A variable or key path, and its limits, which default to 30 % on either side of its value. KEY may be A+B "
    "for equal values, or A-B for opposite ones. May be repeated.",
)
@click.option("--band-ghz", required=True, metavar="LOW[:HIGH]", help="The band in which the reflection is minimised.")
@click.option(
    "-o",
    "--output",
    type=path_type,
    help="A file NAME.toml for the best scene. The runs go to NAME-history.csv and NAME-history.png.  "
    "[default: runs/SCENE-tuned.toml]",
)
@click.option("--port", default=1, show_default=True, help="The port to match, counted from 1.")
@click.option(
    "--runs", type=click.IntRange(1), default=60, show_default=True, help="The maximum number of simulations."
)
@click.option("--goal-db", default=-30.0, show_default=True, help="The reflection at which the search ends.")
@settings_option
@workers_option
@device_option
def tune_antenna(scene: str, vary: tuple[str, ...], band_ghz: str, output: Path | None, **options: Any) -> None:
    """Find the values that match a port best over a band, and plot the search."""
    from emsim.cli.default_names import choose_default_file
    from emsim.cli.terminal import open_progress_bar, print_summary
    from emsim.core.output_kinds import FIGURE, TUNED_SCENE
    from emsim.core.outputs import prepare_output
    from emsim.workflows.tune import tune

    bounds, band = _parse_bounds(vary), parse_numbers("--band-ghz", band_ghz, (1, 2), "LOW:HIGH")
    output = output or choose_default_file([scene], "-tuned.toml", TUNED_SCENE)
    history, plot = (output.parent / f"{output.stem}-history{suffix}" for suffix in (".csv", ".png"))
    prepare_output(plot, FIGURE)
    with open_progress_bar(Path(scene).stem, "runs") as progress:
        tuned = tune(scene, bounds, (band[0], band[-1]), output=output, history=history, progress=progress, **options)
    print_summary(tuned.summarise() | {"written": [str(output), str(history), str(plot)]})
    tuned.plot(plot)
    if tuned.worst_db > -10:
        click.echo("The reflection exceeds -10 dB. Widen the range, vary another key, or raise --runs.", err=True)
    for key, value in tuned.values.items():
        if value in tuned.bounds[key] and tuned.worst_db > options["goal_db"]:
            click.echo(f"{key} is at its limit of {value:g}. A wider range may match better.", err=True)


@click.command("compare")
@click.argument("result", type=path_type, help="A dataset's directory, or a .h5 file that emsim wrote.")
@click.argument("files", nargs=-1, type=path_type, help="Touchstone files with as many ports as the result.")
@click.option("-o", "--output", type=path_type, help="An image file.  [default: runs/RESULT-compared.png]")
@click.option("--sample", type=click.IntRange(0), help="The index of one sample of a dataset.")
def compare_results(result: Path, files: tuple[Path, ...], output: Path | None, sample: int | None) -> None:
    """Plot a stored result beside measured, CST or HFSS Touchstone FILES."""
    from emsim.cli.default_names import choose_default_file
    from emsim.core.output_kinds import FIGURE
    from emsim.workflows.plotting import compare

    output = output or choose_default_file([result], "-compared.png", FIGURE)
    compare(result, files, output=output, sample=sample)
    click.echo(f"Wrote {output}")


COMMANDS = (simulate_scene, sar, sweep_parameters, tune_antenna, compare_results)
