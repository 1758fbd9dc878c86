"""The log that --verbose prints."""

import logging
import sys

import click

LOG_FORMAT = "%(asctime)s %(name)s: %(message)s"


class _StderrHandler(logging.Handler):
    """Looks up sys.stderr for each record, because the progress bar replaces that stream while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def start_verbose_logging(context: click.Context) -> None:
    """Print emsim's DEBUG and INFO records to standard error until the command ends."""
    logger, handler = logging.getLogger("emsim"), _StderrHandler()
    previous_level = logger.level
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    handler.addFilter(lambda record: record.levelno < logging.WARNING)  # the progress display prints warnings
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)

    def restore_logger() -> None:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)

    context.find_root().call_on_close(restore_logger)
