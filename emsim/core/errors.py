"""The exception classes for errors that are reported to the user without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Self


class EmsimError(ValueError):
    """An error that the user can correct: its location, its cause and a remedy.

    Code raises one of the subclasses.
    """

    def __init__(self, location: str, cause: str, remedy: str) -> None:
        super().__init__(location, cause, remedy)
        self.location, self.cause, self.remedy = location, cause, remedy

    def __str__(self) -> str:
        return f"{self.location}: {self.cause}. {self.remedy}"

    def prefix_location(self, outer_location: str) -> Self:
        """Return an error of the same class, whose location is prefixed with `outer_location` (a file or sample)."""
        return type(self)(f"{outer_location}: {self.location}", self.cause, self.remedy)


class InputError(EmsimError):
    """A scene, recipe, option or input file is invalid."""


class ResourceError(EmsimError):
    """A job needs memory, a device, a library or a worker that is not available."""


class ConvergenceError(EmsimError):
    """A solve became unstable, or did not reach a usable result."""


class StorageError(EmsimError):
    """A stored file is damaged or inconsistent, or an output cannot be written."""


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a remedy for the unknown `name`: the closest of `valid_names`, or else the list of them."""
    candidates = list(valid_names)
    close_matches = get_close_matches(name.lower(), candidates, n=1)
    return f"Did you mean '{close_matches[0]}'?" if close_matches else f"Choose from: {', '.join(candidates)}."
