"""Summaries as text and as HTML tables, for the terminal and for notebooks."""

from collections.abc import Mapping
from html import escape
from typing import Any

_CELL_STYLE = 'style="text-align: left; vertical-align: top"'


def format_value(value: Any) -> str:
    """Return a value of a summary as text. Floats have five significant digits, and nested lists have parentheses."""
    if isinstance(value, list | tuple):
        return ", ".join(f"({format_value(item)})" if isinstance(item, list) else format_value(item) for item in value)
    if isinstance(value, complex):
        return f"{value.real:.4g} {'-' if value.imag < 0 else '+'} {abs(value.imag):.4g}j"
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def render_html_table(summary: Mapping[str, Any], title: str = "") -> str:
    """Return `summary` as an HTML table for `_repr_html_`. A nested mapping is a nested table. All text is escaped."""
    rows = "".join(
        f"<tr><th {_CELL_STYLE}>{escape(str(name))}</th><td {_CELL_STYLE}>"
        f"{render_html_table(value) if isinstance(value, Mapping) else escape(format_value(value))}</td></tr>"
        for name, value in summary.items()
    )
    caption = f"<caption {_CELL_STYLE}><b>{escape(title)}</b></caption>" if title else ""
    return f"<table>{caption}{rows}</table>"
