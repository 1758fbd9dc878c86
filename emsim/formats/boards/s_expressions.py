"""The s-expressions of KiCad files."""

import re
from collections.abc import Iterator
from typing import Any

from emsim.formats.boards.shapes import parse_number

MAX_NESTING_DEPTH = 32
_TOKEN = re.compile(r'[()]|"(?:[^"\\]|\\.)*+"?|[^\s()]+', re.DOTALL)


class Node(list[Any]):
    """A list whose first item is its name. The other items are strings and nodes."""

    def find_all(self, *names: str) -> Iterator["Node"]:
        return (item for item in self if isinstance(item, Node) and item and item[0] in names)

    def find_child(self, name: str) -> "Node":
        """Return the first child called `name`, or an empty node."""
        return next(self.find_all(name), Node())

    def get_words(self, name: str) -> list[str]:
        """Return the strings in the child called `name`."""
        return [item for item in self.find_child(name)[1:] if isinstance(item, str)]

    def get_numbers(self, name: str) -> list[float]:
        """Return the numbers in the child called `name`, without flags such as `locked`."""
        return [parse_number(word) for word in self.get_words(name) if not word[:1].isalpha()]

    def get_number(self, name: str, default: float = 0) -> float:
        return next(iter(self.get_numbers(name)), default)

    def has_flag(self, name: str) -> bool:
        """Return whether the node has `name`, `(name)` or `(name yes)`, which are the forms of different versions."""
        return name in self or (bool(self.find_child(name)) and self.get_words(name) != ["no"])


def parse_s_expression(text: str) -> Node:
    """Return the one list that `text` holds."""
    if not text.endswith(")"):
        raise ValueError("it is truncated")
    stack = [Node()]
    for token in _TOKEN.findall(text):
        if token == "(":
            if len(stack) > MAX_NESTING_DEPTH:
                raise ValueError(f"it is nested more than {MAX_NESTING_DEPTH} deep")
            stack[-1].append(node := Node())
            stack.append(node)
        elif token != ")":
            stack[-1].append(token[1:-1] if token[0] == '"' else token)
        elif stack.pop() is not None and not stack:
            raise ValueError("it has an unmatched closing parenthesis")
    if len(stack) > 1:
        raise ValueError("it is truncated")
    if len(stack[0]) != 1 or not isinstance(root := stack[0][0], Node):
        raise ValueError("it is not one list in parentheses")
    return root
