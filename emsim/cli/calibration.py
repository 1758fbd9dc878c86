"""The command that calibrates a simulated scanner against measurements."""

from pathlib import Path

import click

from emsim.cli.options import path_type


@click.command("calibrate")
@click.argument("simulated", type=path_type, help="A dataset or a result of references without a tumour.")
@click.argument("measured", type=path_type, help="An imported dataset of the same references, in the same order.")
@click.option("-o", "--output", type=path_type, required=True, metavar="DIR", help="The directory for the results.")
@click.option(
    "--reference",
    "references",
    multiple=True,
    metavar="NAME",
    help="The file name or sample index of a tumour-free scan in MEASURED. It can be repeated.  [default: all]",
)
@click.option(
    "--apply-to",
    type=path_type,
    metavar="DATASET",
    help="A simulated dataset to write to the output, as the real scanner would measure it.",
)
def calibrate_scanner(
    simulated: Path, measured: Path, output: Path, references: tuple[str, ...], apply_to: Path | None
) -> None:
    """Map a simulated scanner onto a real one, and report what still differs."""
    from emsim.cli.terminal import print_summary
    from emsim.workflows.calibrate import REPORT_FILE, calibrate

    result = calibrate(simulated, measured, output, references=references, apply_to=apply_to)
    summary = {"residual": result.residuals}
    if len(result.held_out_residuals):
        summary["residual"] = result.residuals | {"of a held-out reference": float(result.held_out_residuals.mean())}
    print_summary(summary | ({"share that arrives": result.arrival_shares} if result.arrival_shares else {}))
    click.echo(f"Wrote {output / REPORT_FILE}" + (f" and the dataset {output}" if apply_to else ""))


COMMANDS = (calibrate_scanner,)
