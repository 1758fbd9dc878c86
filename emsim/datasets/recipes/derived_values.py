"""Expressions in a recipe. One of constant variables becomes its number, and one of drawn variables a `DerivedValue`.

A derived value is a distribution at its own key path. The bounds of the inclusions, the groups and the splits therefore
treat it exactly like a distribution that is written there.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

from emsim.core.errors import InputError
from emsim.core.expressions import VARIABLES_KEY, Expression, Variables, is_number
from emsim.core.parametric_values import (
    KeyPath,
    find_expressions,
    format_key_path,
    is_distribution,
    mark_expressions,
    replace_expressions,
)
from emsim.datasets.recipes.distributions import Distribution, draw_unit_uniform, parse_distribution

Assignment = dict[str, Any]
"""A value for each of some drawn variables, by name."""

_MAX_ENUMERATED_COUNT = 1024
_MAX_CORNER_DIMENSION = 6
_INTERIOR_POINT_COUNT = 32
_MIN_SEARCH_STEP = 2**-12


class DerivedValue(Distribution):
    """The value of an expression that depends on drawn variables."""

    expression: str
    location: str
    variables: Any
    """The recipe's `Variables`."""
    inputs: dict[str, Any]
    """The distribution of each drawn variable on which the value depends."""

    def evaluate(self, assignment: Mapping[str, Any]) -> int | float:
        values = {name: assignment[name] for name in self.inputs}
        return self.variables.evaluate(self.expression, self.location, values)  # type: ignore[no-any-return]

    def uses_variable(self, variable_name: str) -> bool:
        return variable_name in self.variables.collect_dependencies(self.expression, self.location)

    @cached_property
    def _assignments_by_limit(self) -> dict[int | float, Assignment]:
        """For each possible value if there are few, and else for the two limits, an assignment that gives it."""
        if self._is_enumerable:
            levels = product(*(_list_levels(distribution) for distribution in self.inputs.values()))
            assignments = [dict(zip(self.inputs, values, strict=True)) for values in levels]
        else:
            assignments = [self._find_extreme(sign) for sign in (1, -1)]
        return {self.evaluate(assignment): assignment for assignment in assignments}

    @cached_property
    def _is_enumerable(self) -> bool:
        return (
            0 < prod(len(_list_levels(distribution)) for distribution in self.inputs.values()) <= _MAX_ENUMERATED_COUNT
        )

    @property
    def options(self) -> tuple[Any, ...]:
        return self.list_limits() if self._is_enumerable else ()

    @property
    def is_class(self) -> bool:
        return any(distribution.is_class for distribution in self.inputs.values())

    def list_limits(self) -> tuple[Any, ...]:
        return tuple(self._assignments_by_limit)

    def get_assignment(self, limit: Any) -> Assignment:
        """Return values of the variables that give `limit`, which is one of `list_limits`."""
        return self._assignments_by_limit[limit]

    def _find_extreme(self, sign: int) -> Assignment:
        """Return the assignment that minimises `sign` times the value.

        An expression such as r · cos(angle) has its extremes inside the ranges of its variables. A compass search
        therefore starts from the best of the corners and of some interior points of their box.
        """

        def create_assignment(fractions: tuple[float, ...]) -> Assignment:
            items = zip(self.inputs.items(), fractions, strict=True)
            return {name: _interpolate_limits(distribution, fraction) for (name, distribution), fraction in items}

        def compute_cost(fractions: tuple[float, ...]) -> float:
            return sign * self.evaluate(create_assignment(fractions))

        dimension = len(self.inputs)
        points = list(product((0.0, 1.0), repeat=dimension)) if dimension <= _MAX_CORNER_DIMENSION else []
        points += [
            tuple(draw_unit_uniform(0, index, name) for name in self.inputs) for index in range(_INTERIOR_POINT_COUNT)
        ]
        (cost, point), step = min((compute_cost(point), point) for point in points), 0.5
        while step >= _MIN_SEARCH_STEP:
            previous_cost = cost
            for axis, direction in product(range(dimension), (-1, 1)):
                neighbour = (*point[:axis], min(max(point[axis] + direction * step, 0), 1), *point[axis + 1 :])
                if neighbour != point and (neighbour_cost := compute_cost(neighbour)) < cost:
                    cost, point = neighbour_cost, neighbour
            step /= 1 if cost < previous_cost else 2
        return create_assignment(point)


def _list_levels(distribution: Distribution) -> tuple[Any, ...] | range:
    """Return the values of a discrete distribution, or () for a continuous one."""
    if distribution.integers:
        low, high = distribution.integers
        return range(low, min(high, low + _MAX_ENUMERATED_COUNT) + 1)
    return distribution.options


def _interpolate_limits(distribution: Distribution, fraction: float) -> Any:
    if distribution.options:
        return sorted(distribution.options)[round(fraction * (len(distribution.options) - 1))]
    low, high = distribution.list_limits()
    value = low * (1 - fraction) + high * fraction
    return round(value) if distribution.integers else value


def resolve_expressions(tables: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Return `tables` and the variables' `definitions`, with a number or a `DerivedValue` for each expression."""
    definitions = {name: {"values": item} if isinstance(item, list) else item for name, item in definitions.items()}
    drawn_names = frozenset(name for name, item in definitions.items() if is_distribution(item))
    variables = Variables(definitions, drawn_names)

    def evaluate_constant(expression: Expression, key_path: KeyPath) -> int | float:
        location = format_key_path(key_path)
        if names := variables.list_drawn_names(expression, location):
            cause = f"is part of a distribution, and depends on the drawn variable '{names[0]}'"
            remedy = (
                f'Draw a fraction as a variable of its own, and write an expression such as "fraction * {names[0]}".'
            )
            raise InputError(location, cause, remedy)
        return variables.evaluate(expression, location)

    def resolve_value(value: Any, key_path: KeyPath) -> Any:
        if isinstance(value, Expression):
            if not (names := variables.list_drawn_names(value, location := format_key_path(key_path))):
                return variables.evaluate(value, location)
            inputs = {name: distributions[name] for name in names}
            return DerivedValue.model_construct(expression=value, location=location, variables=variables, inputs=inputs)
        if is_distribution(value):
            return replace_expressions(value, evaluate_constant, key_path)
        if isinstance(value, dict):
            return {key: resolve_value(item, (*key_path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [resolve_value(item, (*key_path, index)) for index, item in enumerate(value)]
        return value

    definitions = {name: mark_expressions(item, float) for name, item in definitions.items()}
    distributions = {}
    for name in sorted(drawn_names):
        key_path = (VARIABLES_KEY, name)
        distributions[name] = parse_distribution(resolve_value(definitions[name], key_path), key_path)
        if not all(is_number(limit) and abs(limit) < 1e300 for limit in distributions[name].list_limits()):
            raise InputError(format_key_path(key_path), "has an option that is not a number", "Give only numbers.")
    if not definitions and not find_expressions(tables):
        return tables
    return dict(resolve_value(tables | {VARIABLES_KEY: definitions | distributions}, ()))


def draw_derived_value(value: DerivedValue, draw_variable: Callable[[KeyPath, Distribution], Any]) -> int | float:
    """Return `value` for the sample whose variables `draw_variable` returns."""
    return value.evaluate({name: draw_variable((VARIABLES_KEY, name), item) for name, item in value.inputs.items()})
