"""A user's subclasses of `Antenna`, in tables.

In memory, the table of such a design has the class as its `kind`. A stored recipe has a name in its place, which is
looked up among the classes that the reading program has defined. No file therefore causes an import or runs code.
"""

import hashlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, Self

from emsim.antennas.board import Antenna, Board
from emsim.core.errors import InputError

STORED_KIND_PREFIX = "python:"
_SOURCE_KEY = "_design_source"


@dataclass(frozen=True)
class DesignSource:
    """The design from which a board was built. Pickling omits it, so that a worker does not need the class."""

    design: Antenna | None

    def __reduce__(self) -> tuple[Any, ...]:
        return DesignSource, (None,)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def build_board(design: Antenna) -> Board:
    """Return the board of a user's design. It records the design, so that the design's fields can still be varied."""
    if not isinstance(board := design.board(), Board):
        raise InputError(f"{type(design).__name__}.board()", f"returned {board!r:.60}", "Return an emsim.Board.")
    board = board.replace()  # the method may return a shared instance
    vars(board)[_SOURCE_KEY] = DesignSource(design)
    return board


def get_design_source(value: object) -> DesignSource | None:
    return vars(value).get(_SOURCE_KEY) if isinstance(value, Board) else None


def is_design_class(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Antenna)


def format_stored_kind(design_class: type[Antenna]) -> str:
    """Return the class's name with a hash of its code, so that a dataset does not resume with a changed design."""
    parts: list[object] = [(name, field.default) for name, field in design_class.model_fields.items()]
    pending_functions = [
        getattr(member, "fget", member)
        for base in design_class.__mro__
        if issubclass(base, Antenna) and not base.__module__.startswith("emsim.")
        for name, member in sorted(vars(base).items())
        if not name.startswith(("__", "model_"))
    ]
    visited_functions = set()
    for function in pending_functions:  # the loop also visits the helper functions that it appends
        if isinstance(function, FunctionType) and function not in visited_functions:
            visited_functions.add(function)
            parts += _iterate_code_parts(function.__code__)
            for value in _list_referenced_values(function):
                if isinstance(value, int | float | str | tuple):
                    parts.append(value)
                elif getattr(value, "__module__", None) == function.__module__:
                    pending_functions.append(value)
    return (
        f"{STORED_KIND_PREFIX}{design_class.__name__.lower()}:{hashlib.sha256(repr(parts).encode()).hexdigest()[:12]}"
    )


def _iterate_code_parts(code: CodeType) -> Iterator[object]:
    """Yield the instructions, names and constants, which do not depend on comments or line numbers."""
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code_parts(constant)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _list_referenced_values(function: FunctionType) -> list[Any]:
    references = inspect.getclosurevars(function)
    return [value for _, value in sorted({**references.globals, **references.nonlocals}.items())]


def find_design_class(stored_kind: str) -> type[Antenna]:
    """Return the class that this program has defined, and for which `format_stored_kind` gives `stored_kind`."""
    class_name = stored_kind.removeprefix(STORED_KIND_PREFIX).partition(":")[0]
    subclasses = Antenna.__subclasses__()
    for subclass in subclasses:  # the loop also visits the subclasses that it appends
        if subclass.__name__.lower() == class_name and format_stored_kind(subclass) == stored_kind:
            return subclass
        subclasses += subclass.__subclasses__()
    cause = (
        f"is the Python class '{class_name:.60}', which this program has not defined, or has defined with other code"
    )
    raise InputError("kind", cause, "Use the Python API after the definition of that class.")
