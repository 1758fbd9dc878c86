"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import json
from pathlib import Path
from typing import Any

import click

from emsim.cli import calibration, datasets, design, imaging, learning
from emsim.cli.diagnostics import CommandGroup
from emsim.cli.options import (
    path_type,
    sample_option,
    settings_option,
)
from emsim.core.errors import EmsimError

_MAX_LISTED_FILES = 20
_SCHEMA_FILE = "scene.schema.json"

_subject_argument = click.argument(
    "subject", metavar="DIR|SCENE", help="A dataset, a TOML file of a scene or recipe, or a name from `emsim list`."
)


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="emsim")
def main() -> None:
    """Simulate microwave breast sensing, and generate labelled datasets.

    RECIPE and SCENE are a TOML file, or a name from `emsim list`.
    """


@main.command("info")
@click.argument(
    "subject",
    metavar="DIR|SCENE",
    help="A dataset, a TOML file of a scene or recipe, a CAD, board or mesh file, or a name from `emsim list`.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, and write a card only with --card.")
@click.option("-o", "--card", type=path_type, help="An .html file for a dataset's card.  [default: DIR/card.html]")
@settings_option
@sample_option
def describe_subject(
    subject: str, as_json: bool, card: Path | None, settings: dict[str, Any], sample: int | None
) -> None:
    """Describe a dataset and write its card, or check a scene and describe its mesh."""
    from emsim.cli.default_names import choose_default_file
    from emsim.cli.terminal import print_summary
    from emsim.core.output_kinds import CARD
    from emsim.core.outputs import prepare_output
    from emsim.datasets.recipes.loading import is_dataset_path
    from emsim.workflows import inspection

    if not card and not as_json and is_dataset_path(subject):
        path = Path(subject)
        card = path / "card.html" if path.is_dir() else path.with_name(f"{path.stem}-card.html")
        try:
            prepare_output(card, CARD)
        except (EmsimError, OSError):  # the user has a file of that name, or the data is read-only
            card = choose_default_file([subject], "-card.html", CARD)
    summary = inspection.info(subject, sample=sample, settings=settings, card=card)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        print_summary(
            {name: value for name, value in summary.items() if value != {}} | ({"card": card} if card else {})
        )


@main.command("show")
@click.argument(
    "subject",
    metavar="RESULT|SCENE",
    help="A result's .h5 file, a dataset, a Touchstone file, a scene or recipe, a CAD, board or mesh file, or a name "
    "from `emsim list`.",
)
@click.option("-o", "--output", type=path_type, help="A .png, .jpg, .svg or .pdf file.  [default: runs/NAME.png]")
@click.option(
    "--plot",
    multiple=True,
    metavar="NAME",
    help="A plot of a result: s, smith, impedance, matrix, pattern, pattern-map, near-field, currents, tissue or "
    "permittivity. May be repeated.  [default: those that the result has data for]",
)
@click.option("--port", type=int, help="The port that is excited, or that the cross-sections pass through.")
@click.option("--frequency-ghz", type=float, help="The frequency of the fields and markers.  [default: the best match]")
@click.option("--plane", help="The one plane to draw: xy, xz or yz, or a position in mm such as z=1.5.")
@click.option("--zoom", default=1.0, help="The magnification about the port.")
@click.option("--mesh", is_flag=True, help="Draw the solver's cells and its whole domain.")
@click.option("--view", default=0, help="The position of a moving array, counted from 0.")
@settings_option
@sample_option
@click.option("--window", is_flag=True, help="Open a 3D scene in an interactive window instead.")
def show_subject(subject: str, output: Path | None, window: bool, **options: Any) -> None:
    """Draw a scene's cross-sections, or plot a result or a sample of a dataset."""
    from emsim.cli.default_names import choose_default_file
    from emsim.core.output_kinds import FIGURE
    from emsim.workflows.plotting import show

    if window:
        from emsim.datasets.recipes.loading import load_scene
        from emsim.simulation.expansion import expand_scene
        from emsim.visualisation.surface_plot import open_window

        open_window(expand_scene(load_scene(subject, options["settings"], options["sample"] or 0)).layout)
        return

    output = output or choose_default_file([subject], ".png", FIGURE)
    show(subject, output, **options)
    click.echo(f"Wrote {output}")


@main.command("export")
@_subject_argument
@click.option("-o", "--output", type=path_type, required=True, help="A file, or with --format a directory.")
@click.option(
    "--format",
    type=click.Choice(["npz", "mat", "touchstone", "merit", "croissant"], case_sensitive=False),
    help="The format of an exported dataset.  [default: from the output's suffix]",
)
@click.option("--split", help="Only this split of a dataset.  [default: all usable samples]")
@click.option(
    "--frequency-ghz", type=float, help="Also write a scene's permittivity and conductivity at this frequency."
)
@click.option(
    "--voxel-mm", type=float, help="The voxel size of a scene's maps.  [default: the model's own, or 1/200 of its size]"
)
@settings_option
@sample_option
def export_subject(subject: str, output: Path, **options: Any) -> None:
    """Write a dataset or a scene's anatomy for other programs.

    A dataset goes to .npz, .mat, Touchstone or MERIT's CSV. A scene goes to .stl, .vti, .vtk, .nii, .nii.gz, .npz,
    .mat, .msh, .inp, .nas or .vtu.
    """
    from emsim.datasets.recipes.loading import is_dataset_path
    from emsim.workflows import inspection

    files = inspection.export(subject, output, **options)
    for written_path in files if len(files) <= _MAX_LISTED_FILES else [f"{len(files):,} files in {output}"]:
        click.echo(f"Wrote {written_path}")
    if (
        is_dataset_path(subject)
        and options["sample"] is None
        and (unusable_summary := datasets.describe_unusable_samples(Path(subject)))
    ):
        click.echo(f"Left out: {unusable_summary}.", err=True)


@main.command("fetch")
@click.argument("ids", nargs=-1, required=True, help="The ID of each phantom, such as 012204, or `all`.")
@click.option(
    "-o",
    "--output",
    type=path_type,
    default="runs/wisconsin",
    show_default=True,
    help="The parent of the phantoms' directories.",
)
@click.option("--url", help="A mirror of the Wisconsin repository.")
def fetch_phantoms(ids: tuple[str, ...], output: Path, url: str | None) -> None:
    """Download Wisconsin breast phantoms by ID, or `all` nine."""
    from emsim.cli.terminal import open_progress_bar
    from emsim.phantoms.mri import download

    for phantom_id in download.WISCONSIN_IDS if ids == ("all",) else ids:
        with open_progress_bar(phantom_id, "files") as progress:
            phantom_directory = download.fetch(phantom_id, output, url or download.WISCONSIN_URL, progress)
        click.echo(f"Fetched {phantom_directory}")


@main.command("list")
def list_catalogue() -> None:
    """List the recipes, scanners, antennas and phantoms that come with emsim."""
    from emsim.cli.terminal import print_summary
    from emsim.scene.toml_files import list_catalogue_entries, read_toml

    descriptions_by_category: dict[str, dict[str, str]] = {}
    for name, path in list_catalogue_entries().items():
        descriptions_by_category.setdefault(path.parent.name, {})[name] = read_toml(path)["description"]
    print_summary(descriptions_by_category)


@main.command("schema")
def print_schema() -> None:
    """Print the JSON Schema of scene and recipe files, with which an editor completes and checks their keys."""
    package_directory = Path(__file__).parents[1]
    schema_path = package_directory / _SCHEMA_FILE
    if not schema_path.is_file():  # a source checkout; building the wheel copies the file into the package
        schema_path = package_directory.parent / "docs" / "reference" / _SCHEMA_FILE
    click.echo(schema_path.read_text(encoding="ascii"), nl=False)


for command in (*calibration.COMMANDS, *datasets.COMMANDS, *design.COMMANDS, *imaging.COMMANDS, *learning.COMMANDS):
    main.add_command(command)
