"""Renders commands.md from the click commands."""

import inspect
import re

import click

from docs.reference_generator.markdown import format_code_block, format_page, format_prose, format_table
from emsim.cli import main

_INTRODUCTION = """\
`emsim COMMAND --help` prints the same information. [Commands and Python](../interfaces.md) gives the conventions that
all commands share, and their exit statuses."""


def _format_parameter(parameter, context):
    metavar = parameter.make_metavar(context)
    if isinstance(parameter, click.Argument):
        syntax = metavar
    else:
        syntax = ", ".join(parameter.opts + parameter.secondary_opts) + ("" if parameter.is_flag else f" {metavar}")
    description, stated_default = re.fullmatch(r"(.*?)(?: *\[default: (.*)\])?", parameter.help or "").groups()
    default = parameter.to_info_dict()["default"]
    if parameter.required:
        default_text = "required"
    elif parameter.secondary_opts:
        default_text = f"`{(parameter.opts if default else parameter.secondary_opts)[0]}`"
    else:
        default_text = stated_default or ("" if default is None or default is False else f"`{default}`")
    return f"`{syntax.removesuffix(' RANGE')}`", default_text, description


def _format_parameters(parameters, context):
    rows = [_format_parameter(parameter, context) for parameter in parameters]
    return format_table(("Argument or option", "Default", "Meaning"), rows)


def render_command_page():
    root_context = click.Context(main, info_name="emsim", **main.context_settings)
    common_options = main.get_params(root_context)
    common_names = {option.name for option in common_options}
    index_rows, sections = [], []
    for name, command in sorted(main.commands.items()):
        context = click.Context(command, root_context, info_name=name)
        description = inspect.cleandoc(command.help)
        index_rows.append((f"[`emsim {name}`](#emsim-{name})", description.splitlines()[0]))
        sections += [
            f"## `emsim {name}`",
            format_code_block(" ".join([context.command_path, *command.collect_usage_pieces(context)])),
            format_prose(description),
            _format_parameters([item for item in command.params if item.name not in common_names], context),
        ]
    return format_page(
        "Commands",
        format_prose(_INTRODUCTION),
        format_table(("Command", "Purpose"), index_rows),
        "## Common options",
        "`--version` follows `emsim` directly. The others may also follow a command's name.",
        _format_parameters(common_options, root_context),
        *sections,
    )
