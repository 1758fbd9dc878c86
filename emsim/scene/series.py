"""Numbered series of standard samples, such as shapes or pairs of shapes, and the families of related ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Series:
    """Declares a key of a list item, such as `nodes[0].pair`, whose value is an index into a standard series.

    A recipe that varies the key keeps each family in one split. `simulation.scene.SERIES_BY_LIST` registers it.
    """

    size: int
    """The valid indices are 0 to size - 1."""
    get_family: Callable[[int], int]
    """Maps an index to its family: the samples that are too similar to lie in different splits."""
    list_members: Callable[[int], Sequence[Mapping[str, Any]]] | None = None
    """For a series of pairs or larger sets, maps an index to the keys of each member.

    A recipe replaces the item by one item for each member, which also has the item's other keys.
    """
