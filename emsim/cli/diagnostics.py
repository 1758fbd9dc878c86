"""Error messages and logging for all commands, with the options --debug and --verbose."""

from typing import Any

import click

from emsim.core.errors import EmsimError

_DEBUG_KEY, _VERBOSE_KEY = "emsim.debug", "emsim.verbose"


def _enable_tracebacks(context: click.Context, option: click.Parameter, is_enabled: bool) -> None:
    if is_enabled:
        context.meta[_DEBUG_KEY] = True


def _enable_logging(context: click.Context, option: click.Parameter, is_enabled: bool) -> None:
    if not is_enabled or context.meta.get(_VERBOSE_KEY):
        return
    context.meta[_VERBOSE_KEY] = True
    from emsim.cli.verbose_logging import start_verbose_logging  # importing logging would slow down --help

    start_verbose_logging(context)


def _create_diagnostic_options() -> list[click.Parameter]:
    flags = (
        (["-v", "--verbose"], _enable_logging, "Log each stage to standard error."),
        (["--debug"], _enable_tracebacks, "Show the traceback of an error, with its cause."),
    )
    return [
        click.Option(names, is_flag=True, expose_value=False, callback=callback, help=help_text)
        for names, callback, help_text in flags
    ]


def _format_error(error: Exception) -> str | None:
    """Return the message of an error that the user can correct, or None for a defect, which keeps its traceback."""
    if isinstance(error, EmsimError):
        return str(error)
    # Under `ulimit -v`, the dynamic loader reports a library that does not fit in these words.
    if isinstance(error, MemoryError) or "failed to map segment" in str(error):
        cause = f"out of memory ({error})" if str(error) else "out of memory"
        return f"{cause}. Use a smaller job, or raise the memory limit."
    if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
        path = error.filename or "standard output or a temporary file"
        cause = f"{path}: {error.strerror}" if error.errno else str(error)
        return f"{cause}. Check the path, its permissions and the free disk space."
    return None


class CommandGroup(click.Group):
    """Accepts the diagnostic options before or after a command's name, and prints errors without a traceback."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params += _create_diagnostic_options()

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        cmd.params += _create_diagnostic_options()
        super().add_command(cmd, name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (EmsimError, MemoryError, ImportError, OSError) as error:
            if ctx.meta.get(_DEBUG_KEY) or not (message := _format_error(error)):
                raise
            raise click.ClickException(message) from error
