"""Enumerates the values that a part of a recipe can take over all of its draws."""

from collections.abc import Iterator
from itertools import islice, product
from typing import Any

from emsim.datasets.recipes.derived_values import Assignment, DerivedValue
from emsim.datasets.recipes.distributions import Distribution

Table = dict[str, Any]

_MAX_COMBINATION_COUNT = 1024
_MAX_CORNER_COUNT = 16


def list_tables(tables: Table, key: str) -> list[Table]:
    """Return the tables in the list `tables[key]`, or [] if that is not a list."""
    items = tables.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def list_options(value: Any) -> list[Any]:
    """Return the options of `value` if it is a distribution, and otherwise `[value]`."""
    return list(value.options) if isinstance(value, Distribution) else [value]


def iterate_leaves(value: Any) -> Iterator[Any]:
    """Yield every scalar in `value`, including the limits or options of its distributions."""
    if isinstance(value, Distribution | list | dict):
        items = (
            value.list_limits()
            if isinstance(value, Distribution)
            else value.values()
            if isinstance(value, dict)
            else value
        )
        for item in items:
            yield from iterate_leaves(item)
    else:
        yield value


def collect_names(value: Any) -> set[str]:
    """Return every string in `value`, in lower case."""
    return {leaf.lower() for leaf in iterate_leaves(value) if isinstance(leaf, str)}


def has_distribution(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, Distribution) or any(map(has_distribution, items))


def list_extremes(value: Any) -> list[Any]:
    """Return `value` with its distributions at every combination of their numeric limits, or of their options.

    Above _MAX_COMBINATION_COUNT combinations, the items of a table or list step through their extremes together.
    Values that derive from one variable move together, as the two faces of a box do when its position is drawn.
    """
    if isinstance(value, DerivedValue) or not (derived_values := _list_derived_values(value)):
        return _list_independent_extremes(value)
    distributions = {name: item for derived in derived_values for name, item in derived.inputs.items()}
    corners = _list_independent_extremes(distributions)
    assignments = corners + [
        corner | derived.get_assignment(limit)
        for derived in derived_values
        for limit in _list_independent_extremes(derived)
        for corner in corners[:_MAX_CORNER_COUNT]
    ]
    return [
        extreme
        for assignment in {tuple(assignment.values()): assignment for assignment in assignments}.values()
        for extreme in _list_independent_extremes(_assign_variables(value, assignment))
    ]


def _list_derived_values(value: Any) -> list[DerivedValue]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return (
        [value] if isinstance(value, DerivedValue) else [leaf for item in items for leaf in _list_derived_values(item)]
    )


def _assign_variables(value: Any, assignment: Assignment) -> Any:
    if isinstance(value, dict):
        return {key: _assign_variables(item, assignment) for key, item in value.items()}
    if isinstance(value, list):
        return [_assign_variables(item, assignment) for item in value]
    return value.evaluate(assignment) if isinstance(value, DerivedValue) else value


def _list_independent_extremes(value: Any) -> list[Any]:
    if isinstance(value, Distribution):
        limits = value.list_limits()
        return [min(limits), max(limits)] if all(isinstance(limit, int | float) for limit in limits) else list(limits)
    if isinstance(value, dict):
        return [dict(zip(value, items, strict=True)) for items in _list_independent_extremes(list(value.values()))]
    if not isinstance(value, list):
        return [value]
    extremes_by_item = [_list_independent_extremes(item) for item in value]
    combinations = [list(items) for items in islice(product(*extremes_by_item), _MAX_COMBINATION_COUNT + 1)]
    if len(combinations) <= _MAX_COMBINATION_COUNT:
        return combinations
    return [
        [options[index % len(options)] for options in extremes_by_item]
        for index in range(max(map(len, extremes_by_item)))
    ]
