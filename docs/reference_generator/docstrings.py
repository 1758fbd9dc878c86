"""Reads docstrings. Python discards those of attributes, so they are parsed from the source."""

import ast
import inspect
import re
import textwrap
from functools import cache
from itertools import pairwise


def collapse_whitespace(text):
    return " ".join(text.split())


@cache
def _read_own_attribute_docstrings(owner_class):
    if not owner_class.__module__.startswith(("emsim.", "docs.")):
        return {}
    statements = ast.parse(textwrap.dedent(inspect.getsource(owner_class))).body[0].body
    return {
        assignment.target.id: collapse_whitespace(successor.value.value)
        for assignment, successor in pairwise(statements)
        if isinstance(assignment, ast.AnnAssign) and isinstance(successor, ast.Expr)
    }


def get_attribute_docstring(owner_class, name):
    """Return the docstring of the attribute in the nearest class that has one, or an empty string."""
    docstrings = (_read_own_attribute_docstrings(base_class).get(name) for base_class in owner_class.__mro__)
    return next(filter(None, docstrings), "")


def parse_docstring(documented_object):
    """Return the text before `Args:`, and the description of each parameter after it. Nothing is inherited."""
    text, _, parameter_text = inspect.cleandoc(documented_object.__doc__ or "").partition("\nArgs:\n")
    entries = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", parameter_text, re.MULTILINE)
    return text.strip(), {name: collapse_whitespace(description) for name, description in entries}
