"""Operating system errors: distinguishing them from invalid data, attaching a path, and retrying transient ones."""

import errno
import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
TRANSIENT_ERRNOS = frozenset(
    {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN, errno.ENFILE}
)
"""The errors that a network file system returns while its server is overloaded, restarting or unreachable."""
TRANSIENT_OR_MISSING_ERRNOS = TRANSIENT_ERRNOS | {errno.ENOENT}
"""The errors to retry for a file that is known to have existed."""
RETRY_DELAYS_S = tuple(0.1 * 2**attempt for attempt in range(7))
_RETRIED_NOTE = "The operation was retried with back-off."

_logger = logging.getLogger(__name__)


def find_os_error(error: BaseException | None) -> OSError | None:
    """Return the failed system call in the exception chain of `error`, if any.

    EINVAL is excluded, because parsers cause it by seeking to an offset that they read from invalid data.
    """
    while error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            return error
        error = error.__cause__ or error.__context__
    return None


def retry_transient_errors[**Parameters, Value](
    operation: Callable[Parameters, Value], errnos: Collection[int] = TRANSIENT_ERRNOS
) -> Callable[Parameters, Value]:
    """Wrap `operation` so that it is retried with exponential back-off while it fails with one of `errnos`.

    An error that has exhausted RETRY_DELAYS_S is not retried again by an enclosing wrapper.
    """

    @wraps(operation)
    def call_with_retries(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Value:
        delays_s = iter(RETRY_DELAYS_S)
        while True:
            try:
                return operation(*args, **kwargs)
            except Exception as error:
                os_error = find_os_error(error)
                if not os_error or os_error.errno not in errnos or _RETRIED_NOTE in getattr(os_error, "__notes__", ()):
                    raise
                if (delay_s := next(delays_s, None)) is None:
                    os_error.add_note(_RETRIED_NOTE)
                    raise
                _logger.debug("Retrying in %.1f s after an I/O error: %s", delay_s, os_error.strerror)
            time.sleep(delay_s)

    return call_with_retries


@contextmanager
def attach_path(path: Path) -> Iterator[None]:
    """Set the filename of an OSError that has none, as after read or fsync on a file descriptor, to `path`."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = str(path)
        raise


@retry_transient_errors
def path_exists(path: Path) -> bool:
    """Return whether `path` exists. Unlike `Path.exists`, this propagates I/O errors."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


@retry_transient_errors
def list_directory(directory: Path) -> list[Path]:
    """Return the paths in `directory`, or [] if it is missing. Unlike `Path.glob`, this propagates I/O errors."""
    try:
        with attach_path(directory):
            return list(directory.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
