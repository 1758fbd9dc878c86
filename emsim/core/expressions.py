"""Arithmetic expressions, and the named variables that they refer to.

The syntax tree is checked against a list of arithmetic nodes, and simpleeval then evaluates it, so no code runs. The
arithmetic is decimal with 40 digits, and only the result is rounded to a float. Therefore "0.1 + 0.2" equals 0.3, and
two faces that are equal algebraically coincide exactly.
"""

import ast
import decimal
import keyword
import math
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from numbers import Integral, Real
from typing import Any, NamedTuple

from simpleeval import SimpleEval

from emsim.core.errors import InputError, suggest_name

VARIABLES_KEY = "variables"
MAX_EXPRESSION_LENGTH = 1000
MAX_EXPRESSION_DEPTH = 100
MAX_VARIABLE_COUNT = 1000

_CONTEXT = decimal.Context(prec=40, Emax=300, Emin=-300)
_NAME_PATTERN = re.compile(r"[a-z_][a-z0-9_]*")
_EQUIVALENT_SYMBOLS = str.maketrans({"^": "**", "−": "-", "×": "*", "·": "*"})
_SYNTAX_REMEDY = "Use only numbers, variables, parentheses, + - * / // % ^ and functions such as sqrt and max."


class Expression(str):
    """A string at a key that expects a number."""

    __slots__ = ()


def _wrap_float_function(function: Callable[..., float]) -> Callable[..., Decimal]:
    """The result is rounded to 15 digits and to 15 decimals, so that cos(pi / 2) is 0 and cos(pi / 3) is 0.5."""
    return lambda *arguments: Decimal(f"{round(function(*map(float, arguments)), 15):.15g}")


def _floor_divide(dividend: Decimal, divisor: Decimal) -> Decimal:
    return +Decimal(math.floor(dividend / divisor))  # Decimal's own // rounds towards zero


_PI = Decimal("3.141592653589793238462643383279502884197")
_CONSTANTS = {"pi": _PI}
_OPERATORS: dict[type[ast.AST], Callable[..., Decimal]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: _floor_divide,
    ast.Mod: lambda dividend, divisor: dividend - divisor * _floor_divide(dividend, divisor),
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
FUNCTIONS: dict[str, Callable[..., Decimal]] = {
    "abs": abs,
    "min": min,
    "max": max,
    "round": lambda value, digit_count=0: round(value, int(digit_count)),
    "floor": lambda value: +Decimal(math.floor(value)),
    "ceil": lambda value: +Decimal(math.ceil(value)),
    "sqrt": lambda value: value.sqrt(),
    "hypot": lambda first, *others: sum((value * value for value in others), first * first).sqrt(),
    "exp": lambda value: value.exp(),
    "log": lambda value: value.ln(),
    "log10": lambda value: value.log10(),
    "radians": lambda angle_deg: angle_deg * _PI / 180,
    "degrees": lambda angle_rad: angle_rad * 180 / _PI,
    **{
        name: _wrap_float_function(getattr(math, name))
        for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")
    },
}


class ParsedExpression(NamedTuple):
    tree: ast.expr
    names: frozenset[str]
    """The variables and constants that it refers to, in lower case."""


def parse_expression(text: str, location: str) -> ParsedExpression:
    """Return the syntax tree of `text`. Raise InputError at `location` unless it is arithmetic."""
    try:
        return _parse_arithmetic(text)
    except InputError as error:
        raise InputError(location, f"the expression {text!r:.80} {error.cause}", error.remedy) from None


@lru_cache(maxsize=4096)
def _parse_arithmetic(text: str) -> ParsedExpression:
    split_remedy = "Define parts of it as variables."
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise InputError("", f"has more than {MAX_EXPRESSION_LENGTH:,} characters", split_remedy)
    source = " ".join(text.lower().translate(_EQUIVALENT_SYMBOLS).split())
    if character := re.search(r"[^a-z0-9_+\-*/%(),. ]", source):
        raise InputError("", f"is not arithmetic, because it contains {character[0]!r}", _SYNTAX_REMEDY)
    try:
        with warnings.catch_warnings(action="error", category=SyntaxWarning):
            tree = ast.parse(source, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):  # the parser raises the last two for deep nesting
        has_suffix = re.search(r"\b[\d.]+ ?[a-df-z]", source)
        remedy = "Write * for a product. A number takes no unit, because the key's name gives it."
        raise InputError("", "is not arithmetic", remedy if has_suffix else _SYNTAX_REMEDY) from None
    names, pending_nodes = set(), [(tree, 1)]
    while pending_nodes:
        node, depth = pending_nodes.pop()
        if depth > MAX_EXPRESSION_DEPTH:
            raise InputError("", f"is nested more than {MAX_EXPRESSION_DEPTH} deep", split_remedy)
        if isinstance(node, ast.Name):
            names.add(node.id)
        pending_nodes += [(operand, depth + 1) for operand in _list_operands(node)]
    return ParsedExpression(tree, frozenset(names))


def _list_operands(node: ast.expr) -> list[ast.expr]:
    """Return the operands of an arithmetic node. Raise InputError for any other node."""
    match node:
        case ast.Name() | ast.Constant(int() | float()):
            return []
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return [operand]
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return [left, right]
        case ast.Call(ast.Name(name), arguments, []):
            if name not in FUNCTIONS:
                raise InputError("", f"calls the unknown function '{name}'", suggest_name(name, FUNCTIONS))
            return arguments
        case ast.Tuple():
            raise InputError("", "is not arithmetic", "Numbers take a decimal point, and a list takes brackets.")
        case ast.Attribute(ast.Name("variables"), name):
            raise InputError("", "is not arithmetic", f"Write a variable by its name alone, as {name}.")
    raise InputError("", "is not arithmetic", _SYNTAX_REMEDY)


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _convert_to_decimal(value: Any) -> Decimal:
    """A float becomes its shortest decimal form, which is the number as it was written."""
    return Decimal(int(value) if isinstance(value, Integral) else repr(float(value)))


class Variables:
    """A scene's variables. Each is a number, an expression, or a value that is supplied for each sample."""

    def __init__(self, definitions: Mapping[str, Any], drawn_names: frozenset[str] = frozenset()) -> None:
        """Check the names and dependencies, and evaluate the variables that depend on none of `drawn_names`."""
        if len(definitions) > MAX_VARIABLE_COUNT:
            raise InputError(VARIABLES_KEY, f"has more than {MAX_VARIABLE_COUNT:,} entries", "Define fewer.")
        self._constants = {name: value for name, value in _CONSTANTS.items() if name not in definitions}
        self._expressions: dict[str, str] = {}
        self._dependencies: dict[str, frozenset[str]] = {name: frozenset() for name in definitions}
        """For each variable, itself and its transitive dependencies, as far as they vary between samples."""
        for name, definition in definitions.items():
            _check_variable(name, definition, name in drawn_names)
        direct_dependencies = {
            name: sorted(self._list_names(definition, f"{VARIABLES_KEY}.{name}")) if isinstance(definition, str) else []
            for name, definition in definitions.items()
        }
        try:
            order = list(TopologicalSorter(direct_dependencies).static_order())
        except CycleError as error:
            cycle = error.args[1][::-1]
            cause = f"is cyclic: {' → '.join(cycle):.200}"
            raise InputError(f"{VARIABLES_KEY}.{cycle[0]}", cause, "Give one of these variables a number.") from None
        for name in order:
            inherited_names = frozenset[str]().union(*(self._dependencies[key] for key in direct_dependencies[name]))
            if inherited_names or name in drawn_names:
                self._dependencies[name] = inherited_names | {name}
                self._expressions |= {name: definitions[name]} if inherited_names else {}
            elif isinstance(definitions[name], str):
                self._constants[name] = _evaluate(definitions[name], f"{VARIABLES_KEY}.{name}", self._constants)
            else:
                self._constants[name] = _convert_to_decimal(definitions[name])

    def _list_names(self, expression: str, location: str) -> frozenset[str]:
        """Return the variables that `expression` names. Raise InputError for an unknown one."""
        names = parse_expression(expression, location).names
        for name in sorted(names - self._dependencies.keys() - _CONSTANTS.keys()):
            remedy = f"Give a number, or define {name} under [{VARIABLES_KEY}]."
            remedy = f"{suggest_name(name, self._dependencies):.300} {remedy}" if self._dependencies else remedy
            raise InputError(location, f"unknown variable '{name}' in the expression {expression!r:.80}", remedy)
        return frozenset(names & self._dependencies.keys())

    def collect_dependencies(self, expression: str, location: str) -> frozenset[str]:
        """Return the variables that differ between samples and on which `expression` depends, directly or not."""
        return frozenset[str]().union(*(self._dependencies[name] for name in self._list_names(expression, location)))

    def list_drawn_names(self, expression: str, location: str) -> list[str]:
        """Return the drawn variables on which `expression` depends."""
        return sorted(self.collect_dependencies(expression, location) - self._expressions.keys())

    def evaluate(self, expression: str, location: str, drawn_values: Mapping[str, Any] | None = None) -> int | float:
        """Return the value of `expression`, as an int if it is whole. `location` is its key path, for errors."""
        dependencies, values = self.collect_dependencies(expression, location), self._constants
        if dependencies:
            values = values | {name: _convert_to_decimal(value) for name, value in (drawn_values or {}).items()}
            for name, definition in self._expressions.items():  # in topological order
                if name in dependencies:
                    values[name] = _evaluate(definition, f"{VARIABLES_KEY}.{name}", values)
        result = _evaluate(expression, location, values)
        return int(result) if result == result.to_integral_value() and abs(result) < 2**63 else float(result)


def _check_variable(name: str, definition: Any, is_drawn: bool) -> None:
    location = f"{VARIABLES_KEY}.{name}"
    if not _NAME_PATTERN.fullmatch(name):
        raise InputError(location, "is not a valid name", "Use letters, digits and _, and start with a letter.")
    if keyword.iskeyword(name) or name == "path":  # every key named "path" is resolved as a file
        raise InputError(location, "is a reserved name", f"Choose another, such as {name}_mm.")
    if not (is_drawn or isinstance(definition, str) or (is_number(definition) and abs(definition) < 1e300)):
        remedy = "Give a finite number or an expression. In a recipe, it may also be a distribution of numbers."
        raise InputError(location, f"cannot be {definition!r:.60}", remedy)


def _evaluate(expression: str, location: str, values: Mapping[str, Decimal]) -> Decimal:
    tree, names = parse_expression(expression, location)
    evaluator = SimpleEval(_OPERATORS, FUNCTIONS, values)
    evaluator.nodes[ast.Constant] = lambda node: +_convert_to_decimal(node.value)  # + rounds it to the context
    remedy = "Correct the expression, or the values of its variables."
    try:
        with decimal.localcontext(_CONTEXT):
            if (result := +evaluator.eval(expression, tree)).is_finite():
                return Decimal(result)
        cause = "is infinite"
    except TypeError:
        cause, remedy = "gives a function the wrong number of arguments", "Correct the call."
    except ZeroDivisionError:
        cause = "divides by zero"
    except (decimal.Overflow, OverflowError):
        cause = "is too large"
    except (ArithmeticError, ValueError):
        cause = "is undefined"
    assignments = ", ".join(f"{name} = {float(values[name]):g}" for name in sorted(names))
    raise InputError(
        location, f"the expression {expression!r:.80} {cause}{f' for {assignments}' * bool(names)}", remedy
    )
