"""Markdown that renders alike on GitHub and in Sphinx."""

import re
import textwrap

_NOTICE = (
    "<!-- Generated from the docstrings in emsim/ by docs/generate_reference.py. To update it, run `make docs`. -->"
)


def create_anchor(heading):
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def format_code_block(text):
    return f"```text\n{text}\n```"


def format_prose(text):
    """Wrap each paragraph. One that is indented, or that starts with click's marker \\b, keeps its layout."""
    return "\n\n".join(
        format_code_block(textwrap.dedent(paragraph.removeprefix("\b\n")))
        if paragraph.startswith(("\b", "    "))
        else textwrap.fill(" ".join(paragraph.split()), 120, break_long_words=False, break_on_hyphens=False)
        for paragraph in text.split("\n\n")
    )


def format_table(column_names, rows):
    """Return a table, or an empty string if there are no rows."""
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (column_names, *rows)]
    return "\n".join([lines[0], "|---" * len(column_names) + "|", *lines[1:]]) if rows else ""


def format_page(title, *blocks):
    return "\n\n".join(filter(None, [f"# {title}", _NOTICE, *blocks])) + "\n"
