"""The commands that make, check and import datasets."""

import signal
from pathlib import Path
from typing import Any

import click

from emsim.cli.options import (
    INCOMPLETE_STATUS,
    UNCONVERGED_STATUS,
    device_option,
    path_type,
    settings_option,
    workers_option,
)

_MAX_LISTED_FAILURES = 5

inputs_option = click.option(
    "--inputs",
    type=path_type,
    metavar="DIR",
    help="A directory in which to search, by hash, for a dataset's input files.",
)


def describe_unusable_samples(path: Path) -> str:
    """Return the number of unusable samples by cause, or an empty string if there are none."""
    from emsim.datasets.storage.reader import open_dataset

    with open_dataset(path, incomplete=True) as dataset:
        unconverged_count = dataset.count_unconverged_samples()
        counts = {
            "failed": len(dataset.failures),
            "did not converge": unconverged_count,
            "came out not passive": dataset.count_excluded_samples() - unconverged_count,
        }
    return ", ".join(f"{count:,} {cause}" for cause, count in counts.items() if count)


def exit_if_samples_unusable(path: Path) -> None:
    from emsim.datasets.storage.reader import open_dataset

    with open_dataset(path, incomplete=True) as dataset:
        failures = dataset.failures
    for sample in list(failures)[:_MAX_LISTED_FAILURES]:
        click.echo(f"sample {sample}: {failures[sample]}", err=True)
    if failures:
        click.echo(
            f"The dataset is incomplete: {describe_unusable_samples(path)}. "
            "The same command tries the failed ones again.",
            err=True,
        )
        raise SystemExit(INCOMPLETE_STATUS)
    if unusable_summary := describe_unusable_samples(path):
        click.echo(f'{unusable_summary}. Their split is "excluded", and quality/usable says which.', err=True)
        raise SystemExit(UNCONVERGED_STATUS)


@click.command("generate")
@click.argument("recipe", help="A TOML file, a name from `emsim list`, or a dataset to generate again.")
@click.option("-o", "--output", type=path_type, help="The dataset's directory.  [default: runs/RECIPE]")
@click.option("--size", help="A size that the recipe defines, such as paper.  [default: quick, if it has sizes]")
@click.option("--count", type=int, help="The number of samples.  [default: the recipe's]")
@click.option("--seed", type=int, help="The seed of the draws.  [default: the recipe's]")
@settings_option
@workers_option
@click.option("--scheduler", metavar="ADDRESS", help="Use this running Dask scheduler.")
@click.option(
    "--cluster",
    type=path_type,
    metavar="FILE",
    help="Submit workers to the Slurm, PBS or SGE queue that this TOML file describes.",
)
@click.option("--shard", metavar="I/N", help="Solve only part I of N. The job that ends last merges all N.")
@inputs_option
@device_option
@click.option(
    "--dry-run",
    is_flag=True,
    help="Check the recipe and describe its first sample, and forecast the time, memory and disk.",
)
def generate_dataset(
    recipe: str,
    output: Path | None,
    size: str | None,
    count: int | None,
    seed: int | None,
    settings: dict[str, Any],
    inputs: Path | None,
    dry_run: bool,
    **placement_options: Any,
) -> None:
    """Build a dataset, resume or extend one, or copy one with new splits or noise."""
    from emsim.cli.default_names import choose_default_directory
    from emsim.cli.terminal import open_progress_bar, print_summary
    from emsim.datasets.execution.generation import (
        ExecutionOptions,
        generate_from_source,
        plan_generation,
        resolve_stored_inputs,
    )
    from emsim.datasets.recipes.loading import is_dataset_path, load_recipe, read_tables
    from emsim.datasets.storage.mesh_errors import describe_mesh_error
    from emsim.datasets.storage.reader import open_dataset
    from emsim.datasets.storage.versions import list_version_changes, serialise_versions

    # A job scheduler ends a job with SIGTERM. Handled as Ctrl-C, it stops the workers and cancels their jobs.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.get_current_context().call_on_close(lambda: signal.signal(signal.SIGTERM, previous_handler))
    loaded_recipe = load_recipe(recipe, settings, size, count=count, seed=seed)
    placement = ExecutionOptions(**placement_options)
    if not size and read_tables(recipe, None, {})[1]:
        click.echo(
            f"Using the quick size, with {loaded_recipe.sample_count:,} samples; --size chooses another.", err=True
        )
    if is_dataset_path(recipe):
        with open_dataset(recipe, incomplete=True) as stored_dataset:
            if version_differences := list_version_changes(
                stored_dataset.attributes["versions"], serialise_versions(stored_dataset.recipe["solver"])
            ):
                click.echo(
                    f"The numbers may differ from those in {recipe}: {'; '.join(version_differences)}.", err=True
                )
    output = output or choose_default_directory(recipe)
    if dry_run:
        with resolve_stored_inputs(loaded_recipe, recipe, inputs, output) as loaded_recipe:
            print_summary(plan_generation(loaded_recipe, placement))
        return
    with open_progress_bar(Path(recipe).stem, "samples") as progress:
        try:
            report = generate_from_source(loaded_recipe, recipe, inputs, output, placement, progress)
        except KeyboardInterrupt:
            click.echo("\nFinished samples are kept, and the same command resumes.", err=True, nl=False)
            raise
    if report.reused_count:
        click.echo(f"Reused the solves of {report.reused_count:,} samples.")
    if report.solved_count:
        solver_fraction = report.solver_seconds / (report.elapsed_s * report.worker_count)
        click.echo(
            f"Solved {report.solved_count:,} samples in {report.elapsed_s:.1f} s, "
            f"{solver_fraction:.0%} of it in the solver."
        )
    if not report.path:
        click.echo(f"Shard {placement.shard} is done. The job that ends last writes the dataset.")
        if report.failed_count:
            click.echo(f"{report.failed_count:,} failed, and {output}/shards/*.failed say why.", err=True)
            raise SystemExit(INCOMPLETE_STATUS)
        if report.unusable_count:
            click.echo(
                f'{report.unusable_count:,} did not converge or are not passive. Their split will be "excluded".',
                err=True,
            )
            raise SystemExit(UNCONVERGED_STATUS)
        return
    with open_dataset(report.path, incomplete=True) as dataset:
        click.echo(f"{report.path} holds {len(dataset):,} samples.")
        if dataset.mesh_error:
            click.echo(f"The mesh error is {describe_mesh_error(dataset.mesh_error)}.")
    exit_if_samples_unusable(report.path)


@click.command("verify")
@click.argument("dataset", metavar="DIR", type=path_type, help="A dataset's directory, or its .h5 file.")
@click.option(
    "--samples", type=click.IntRange(0), default=3, show_default=True, help="The number of samples to solve again."
)
@click.option("--against", type=path_type, metavar="DIR", help="Instead, compare with this dataset, or a subset.")
@inputs_option
@device_option
def verify_dataset(dataset: Path, **options: Any) -> None:
    """Check a dataset's hashes, and solve a few samples again from its recipe."""
    from emsim.cli.terminal import open_progress_bar, print_summary
    from emsim.workflows.verify import verify

    with open_progress_bar("verify", "samples") as progress:
        print_summary(verify(dataset, progress=progress, **options))
    exit_if_samples_unusable(dataset)


@click.command("import")
@click.argument(
    "folder", type=path_type, help="The directory of the measured files, or one file of UM-BMID or Institut Fresnel."
)
@click.option("-o", "--output", type=path_type, help="The dataset's directory.  [default: runs/FOLDER]")
@click.option(
    "--labels", type=path_type, help="A CSV or .xlsx table, with one row for each file.  [default: FOLDER/labels.*]"
)
@click.option("--group-by", metavar="COLUMN", help="The column that identifies the person, or 'file'.")
@click.option(
    "--reference-ohm", type=float, help="Renormalise Touchstone files to this impedance.  [default: the first file's]"
)
@click.option("--generation", type=click.IntRange(1, 3), help="The generation of UM-BMID.  [default: from the names]")
@click.option(
    "--antenna-radius-mm", type=float, help="UM-BMID's radius of the antenna's connector.  [default: ant_rad]"
)
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), default=0, help="The seed of the assignment to splits.")
def import_directory(folder: Path, output: Path | None, **options: Any) -> None:
    """Turn measured Touchstone files, or MERIT, UM-BMID or Institut Fresnel scans, into a dataset."""
    from emsim.cli.default_names import choose_default_directory
    from emsim.workflows.import_measurements import import_measurements

    with import_measurements(folder, output or choose_default_directory(folder), **options) as dataset:
        click.echo(f"{dataset.path} holds {len(dataset):,} samples, grouped by '{dataset.attributes['group_by']}'.")
        exit_if_samples_unusable(dataset.path)


COMMANDS = (generate_dataset, verify_dataset, import_directory)
