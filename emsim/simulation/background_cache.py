"""The in-memory cache of solved 3D backgrounds."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:  # 2D scenes do not import the FDTD solver
    from emsim.acceleration.shared_background import SharedBackground
    from emsim.fdtd.solver.scattering import ColumnArrays, FdtdSolution

_MAX_ENTRY_COUNT = 64
_MAX_VALUE_BYTES, _VALUE_OVERHEAD_BYTES = 2**27, 1000

BackgroundKey = tuple[str, Path | None, bool]
"""The digest of a background, the directory of its files, and whether it is recorded for perturbation solves."""


@dataclass(eq=False)
class SolvedBackground:
    """The solves of one background. Each list has one item per view."""

    background_runs: "list[FdtdSolution]"
    shared: "SharedBackground | None" = None
    empty_runs: "list[ColumnArrays]" = field(default_factory=list)


def _measure_bytes(value: object) -> int:
    return _VALUE_OVERHEAD_BYTES + int(getattr(value, "nbytes", 0))


class BackgroundCache:
    """A least-recently-used cache of solved backgrounds. It is not thread-safe."""

    def __init__(self) -> None:
        self._entries: dict[BackgroundKey, SolvedBackground] = {}
        self._values: dict[Hashable, Any] = {}
        self._value_bytes = 0

    def get(self, key: BackgroundKey) -> SolvedBackground | None:
        return self._entries.get(key)

    def put(self, key: BackgroundKey, background: SolvedBackground) -> None:
        """Store `background` as the most recently used entry, and evict the oldest entry of a full cache."""
        self._entries.pop(key, None)
        self._entries[key] = background
        if len(self._entries) > _MAX_ENTRY_COUNT:
            del self._entries[next(iter(self._entries))]

    def memoise[T](self, key: Hashable, compute_value: Callable[[], T]) -> T:
        """Return the value of `key`, which must identify all inputs of `compute_value`. Recent values are kept."""
        if key in self._values:
            self._values[key] = self._values.pop(key)
        else:
            self._values[key] = value = compute_value()
            self._value_bytes += _measure_bytes(value)
            while self._value_bytes > _MAX_VALUE_BYTES and len(self._values) > 1:
                self._value_bytes -= _measure_bytes(self._values.pop(next(iter(self._values))))
        return cast(T, self._values[key])

    @cached_property
    def temporary_directory(self) -> Path:
        """The default directory for shared backgrounds. It is deleted when the cache is garbage-collected."""
        directory = Path(tempfile.mkdtemp(prefix="emsim-"))
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        return directory
