"""The grid of values of a stored sweep."""

from collections.abc import Mapping
from typing import Any

from emsim.core.parametric_values import KeyPath, format_key_path, is_distribution, iterate_values


def find_sweep_grid(tables: Mapping[str, Any]) -> dict[KeyPath, list[Any]]:
    """Return the values of each swept key, or {} if the recipe is not a sweep.

    The keys are in the order in which they vary with the sample index, the fastest first.
    """
    if tables.get("design") != "sweep":
        return {}
    grid = {path: item["values"] for path, item in iterate_values(tables) if is_distribution(item) and "values" in item}
    return {key_path: grid[key_path] for key_path in sorted(grid, key=format_key_path)}
