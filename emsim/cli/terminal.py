"""Prints progress and summaries: with a progress bar on a terminal, and as plain lines elsewhere."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import click

from emsim.core.display import format_value

_PROGRESS_LINE_INTERVAL_S = 10


class _StatusHandler(logging.Handler):
    """Prints a run's warnings, and keeps its last informational message, which says what it is waiting for."""

    status = ""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print(record.getMessage(), file=sys.stderr)  # rich redirects this stream, so that the bar stays below
        else:
            self.status = record.getMessage()


@contextmanager
def _capture_status() -> Iterator[_StatusHandler]:
    logger, handler = logging.getLogger("emsim"), _StatusHandler(logging.INFO)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    try:
        yield handler
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


@contextmanager
def open_progress_bar(title: str, unit: str = "") -> Iterator[Callable[[float, float], None]]:
    """Yield a callback that takes the completed and the total amount of work."""

    def format_counts(completed: float, total: float) -> str:
        # The first samples of a 3D dataset can take hours, and be under 1 % of it.
        completed_text = (
            f"{math.floor(100 * completed) / 100:.2f}" if completed < 10 and completed % 1 else f"{int(completed):,}"
        )
        counts = f"{completed_text}/{int(total):,} {unit}" if unit else ""
        return f"{counts} ({handler.status})" if handler.status else counts

    with _capture_status() as handler, _show_progress(title, format_counts) as update_progress:
        yield update_progress


@contextmanager
def _show_progress(
    title: str, format_counts: Callable[[float, float], str]
) -> Iterator[Callable[[float, float], None]]:
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import (
            BarColumn,
            Progress,
            TaskProgressColumn,
            TextColumn,
            TimeElapsedColumn,
            TimeRemainingColumn,
        )

        text_columns = [TextColumn(field, markup=False) for field in ("{task.description}", "{task.fields[counts]}")]
        columns = (
            text_columns[0],
            BarColumn(),
            TaskProgressColumn(),
            text_columns[1],
            TimeElapsedColumn(),
            TimeRemainingColumn(),
        )
        with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bar:
            task = bar.add_task(title, total=None, counts="")
            yield lambda completed, total: bar.update(
                task, completed=completed, total=total, counts=format_counts(completed, total)
            )
        return
    last_print_time, is_finished = time.monotonic(), False

    def print_progress_line(completed: float, total: float) -> None:
        nonlocal last_print_time, is_finished
        if not is_finished and (completed >= total or time.monotonic() - last_print_time > _PROGRESS_LINE_INTERVAL_S):
            last_print_time, is_finished = time.monotonic(), completed >= total
            click.echo(f"{title}: {completed / (total or 1):.0%} {format_counts(completed, total)}".rstrip(), err=True)

    yield print_progress_line


def print_summary(summary: Mapping[str, Any], indent: str = "") -> None:
    width = max(map(len, summary), default=0)
    for name, value in summary.items():
        if isinstance(value, Mapping):
            click.echo(f"{indent}{name}")
            print_summary(value, indent + "  ")
        else:
            click.echo(f"{indent}{name:{width}}  {format_value(value)}")
