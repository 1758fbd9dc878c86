"""The short description of a scene or recipe, for `repr` and for notebooks. It needs no mesh and reads no file."""

from collections import Counter
from collections.abc import Mapping
from textwrap import shorten
from typing import Any

from emsim.core.display import format_value
from emsim.core.parametric_values import is_distribution

_MAX_TEXT_LENGTH = 70
_MAX_REPR_LENGTH = 300
_LIST_KEYS = ("objects", "tumours", "nodes", "ports", "loads", "antennas")


def describe_value(value: Any) -> str:
    """Return one line for a value, an expression or a distribution."""
    if is_distribution(value):
        text = " ".join(f"{key} [{format_value(item)}]" for key, item in value.items())
    else:
        text = value.__name__ if isinstance(value, type) else format_value(value)
    return shorten(text, _MAX_TEXT_LENGTH, placeholder=" ...")


def _get_kind(table: Any) -> str:
    if not isinstance(table, Mapping):
        return ""
    if is_distribution(table):
        return "drawn"
    return (
        _get_kind(table["design"]) if "design" in table else describe_value(table.get("shape", table.get("kind", "")))
    )


def _describe_frequencies(table: Any) -> str:
    match table:
        case {"values_ghz": [_, _, _, _, *_] as values}:
            return f"{len(values)} from {describe_value(values[0])} to {describe_value(values[-1])} GHz"
        case {"values_ghz": values}:
            return f"{describe_value(values)} GHz"
        case {"start_ghz": start, "stop_ghz": stop, "count": count}:
            return f"{describe_value(count)} from {describe_value(start)} to {describe_value(stop)} GHz"
    return describe_value(table)


def summarise_tables(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Return the main facts of a scene's tables, as text by key."""
    summary: dict[str, Any] = {key: describe_value(tables[key]) for key in ("description", "solver") if key in tables}
    summary["frequencies"] = _describe_frequencies(tables.get("frequencies"))
    summary |= {key: describe_value(tables[key]) for key in ("accuracy", "background") if key in tables}
    summary |= {key: _get_kind(tables[key]) or "ring" for key in ("phantom", "array") if key in tables}
    for key in _LIST_KEYS:
        if isinstance(items := tables.get(key), list) and items:
            counts = Counter(map(_get_kind, items))
            summary[key] = describe_value([f"{count} {kind}".strip() for kind, count in counts.items()])
    if isinstance(materials := tables.get("materials"), Mapping) and materials:
        summary["materials"] = describe_value(list(materials))
    if isinstance(variables := tables.get("variables"), Mapping) and variables:
        summary["variables"] = {name: describe_value(value) for name, value in variables.items()}
    return summary


def format_repr(class_name: str, summary: Mapping[str, Any]) -> str:
    """Return `summary` as one line of at most `_MAX_REPR_LENGTH` characters."""
    parts = [
        f"{key}: {', '.join(f'{name}={item}' for name, item in value.items()) if isinstance(value, dict) else value}"
        for key, value in summary.items()
        if key != "description"
    ]
    return f"{class_name}({shorten('; '.join(parts), _MAX_REPR_LENGTH - len(class_name) - 2, placeholder=' ...')})"
