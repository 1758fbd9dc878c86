"""Options and exit statuses that several commands share."""

from pathlib import Path
from typing import Any

import click

UNCONVERGED_STATUS = 3
INCOMPLETE_STATUS = 4


def _parse_settings(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    from emsim.scene.toml_files import parse_setting

    return dict(map(parse_setting, texts))


settings_option = click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", callback=_parse_settings,
    help="Override a value of the TOML file, as in phantom.side=left. May be repeated.",
)  # fmt: skip
scene_argument = click.argument("scene", help="A TOML file, or a name from `emsim list`.")
sample_option = click.option("--sample", type=click.IntRange(0), help="The index of one sample of a recipe or dataset.")
device_type = click.Choice(["auto", "cpu", "cuda"])
device_option = click.option("--device", type=device_type, default="auto", help="Where to solve. auto is the CPU.")
workers_option = click.option(
    "--workers", type=click.IntRange(1), help="The number of local worker processes.  [default: from cores and memory]"
)
path_type = click.Path(path_type=Path)


def exit_if_unconverged(count: int) -> None:
    if count:
        click.echo(
            f"{count} did not converge, and quality/converged says which. Raise mesh.max_steps or the accuracy.",
            err=True,
        )
        raise SystemExit(UNCONVERGED_STATUS)
