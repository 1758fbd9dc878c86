"""A worker's log file, which is stored beside the shards."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

task_logger = logging.getLogger("emsim.datasets.execution.task")
"""Logs the start, the failures and the end of each task. The log file receives these records with or without -v."""


class _LogFileHandler(logging.Handler):
    """Appends the records of the creating thread to a file.

    The file is opened for each record, because the client may delete it at any time. A failed write is ignored, so
    that logging cannot fail a task.
    """

    def __init__(self, path: Path, anonymise_message: Callable[[str], str], is_verbose: bool) -> None:
        super().__init__()
        self._path, self._anonymise_message, self._is_verbose = path, anonymise_message, is_verbose
        self._thread_id = threading.get_ident()
        self.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        is_enabled = self._is_verbose or record.name == task_logger.name or record.levelno >= logging.WARNING
        if is_enabled and record.thread == self._thread_id:
            with suppress(OSError), self._path.open("a", encoding="utf-8", errors="replace") as file:
                file.write(f"{self._anonymise_message(self.format(record))}\n")


@contextmanager
def log_to_file(path: Path, anonymise_message: Callable[[str], str], is_verbose: bool) -> Iterator[None]:
    """Append this thread's task records and warnings to `path`, and the solvers' stages too if `is_verbose`.

    `anonymise_message` removes the directories from the paths in each message and traceback.
    """
    root_logger, handler = logging.getLogger("emsim"), _LogFileHandler(path, anonymise_message, is_verbose)
    # The level is not restored, because a task in another thread may still depend on it.
    if not (logger := root_logger if is_verbose else task_logger).isEnabledFor(logging.DEBUG):
        logger.setLevel(logging.DEBUG)
    root_logger.addHandler(handler)
    try:
        yield
    finally:
        root_logger.removeHandler(handler)
