"""The standard apertures and the aperture macros of Gerber files, in the file's own unit.

The primitives and their parameters are those of the Gerber Layer Format Specification (Ucamco).
"""

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import shapely

from emsim.formats.boards.shapes import (
    create_circle,
    create_polygon,
    create_rounded_rectangle,
    parse_number,
    transform_shape,
)
from emsim.geometry.plate import Outline

_MAX_EXPRESSION_LENGTH = 500
_MAX_POLYGON_VERTEX_COUNT = 360
_MAX_RING_COUNT = 100
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def build_standard_aperture(template: str, parameters: Sequence[float], unit_mm: float) -> Outline:
    """Return the circle (C), rectangle (R), obround (O) or polygon (P) with its optional hole, in mm."""
    sizes_mm = [value * unit_mm for value in parameters]
    if template == "C":
        shape, hole_sizes_mm = create_circle(sizes_mm[0]), sizes_mm[1:]
    elif template == "P":
        shape, hole_sizes_mm = _create_regular_polygon(parameters[1], sizes_mm[0]), sizes_mm[3:]
        shape = transform_shape(shape, angle_deg=parameters[2] if len(parameters) > 2 else 0)
    else:
        radius_mm = np.inf if template == "O" else 0
        shape, hole_sizes_mm = create_rounded_rectangle(sizes_mm[0], sizes_mm[1], radius_mm), sizes_mm[2:]
    if not (hole_sizes_mm and shape.area):
        return shape
    hole = create_rounded_rectangle(*hole_sizes_mm[:2]) if len(hole_sizes_mm) > 1 else create_circle(hole_sizes_mm[0])
    return shape - hole if hole.area else shape


def build_macro_aperture(statements: Sequence[str], parameters: Sequence[float], unit_mm: float) -> Outline:
    """Return the shape of a macro in mm. A primitive with the exposure 0 erases only the macro's earlier ones."""
    variables, shape = dict(enumerate(parameters, 1)), shapely.Polygon()
    for statement in statements:
        if re.match(r"0(?![\d,])|$", statement):  # a comment
            continue
        if statement.startswith("$"):
            name, _, expression = statement[1:].partition("=")
            variables[int(name)] = _evaluate_expression(expression, variables)
            continue
        code, *values = (_evaluate_expression(text, variables) for text in statement.rstrip(", ").split(","))
        is_exposed = code in (6, 7) or values.pop(0) != 0
        primitive, angle_deg = _build_primitive(int(code), [*values, 0, 0, 0], unit_mm)
        if primitive.area:
            primitive = transform_shape(primitive, angle_deg=angle_deg)
            shape = shape | primitive if is_exposed else shape - primitive
    return shape


def _build_primitive(code: int, values: list[float], unit_mm: float) -> tuple[Outline, float]:
    """Return a primitive, and its rotation in degrees about the macro's origin. `values` excludes the exposure."""
    mm = [value * unit_mm for value in values]
    match code:
        case 1:
            return create_circle(mm[0], (mm[1], mm[2])), values[3]
        case 2 | 20:
            return shapely.LineString([mm[1:3], mm[3:5]]).buffer(mm[0] / 2, cap_style="flat"), values[5]
        case 21:
            return transform_shape(create_rounded_rectangle(mm[0], mm[1]), (mm[2], mm[3])), values[4]
        case 22:
            return shapely.box(mm[2], mm[3], mm[2] + mm[0], mm[3] + mm[1]), values[4]
        case 4:
            stop = 2 * int(values[0]) + 3
            return create_polygon(np.reshape(mm[1:stop], (-1, 2))), values[stop]
        case 5:
            return transform_shape(_create_regular_polygon(values[0], mm[3]), (mm[1], mm[2])), values[4]
        case 6:
            diameters_mm = mm[2] - 2 * (mm[3] + mm[4]) * np.arange(min(values[5], _MAX_RING_COUNT))
            rings = [create_circle(outer_mm) - create_circle(outer_mm - 2 * mm[3]) for outer_mm in diameters_mm]
            return transform_shape(shapely.union_all([*rings, _create_cross(mm[7], mm[6])]), (mm[0], mm[1])), values[8]
        case 7:
            thermal = create_circle(mm[2]) - create_circle(mm[3]) - _create_cross(2 * mm[2], mm[4])
            return transform_shape(thermal, (mm[0], mm[1])), values[5]
    raise ValueError(f"the macro primitive {code} is unknown")


def _create_cross(length_mm: float, width_mm: float) -> Outline:
    if length_mm <= 0 or width_mm <= 0:
        return shapely.Polygon()
    return create_rounded_rectangle(length_mm, width_mm) | create_rounded_rectangle(width_mm, length_mm)


def _create_regular_polygon(vertex_count: float, diameter_mm: float) -> Outline:
    if not 3 <= vertex_count <= _MAX_POLYGON_VERTEX_COUNT:
        raise ValueError(f"a polygon cannot have {vertex_count:g} vertices")
    angles_rad = 2 * np.pi * np.arange(int(vertex_count)) / int(vertex_count)
    return create_polygon(diameter_mm / 2 * np.column_stack([np.cos(angles_rad), np.sin(angles_rad)]))


def _evaluate_expression(text: str, variables: Mapping[int, float]) -> float:
    """Evaluate + - x / and parentheses on numbers and on the variables $1, $2 and so on, whose default is 0."""
    if len(text) > _MAX_EXPRESSION_LENGTH or not re.fullmatch(r"[-+xX/()$.\d\s]+", text):
        raise ValueError(f"{text!r:.40} is not a macro expression")
    source = re.sub(
        r"\$(\d+)|[\d.]+",
        lambda match: f" {variables.get(int(match[1]), 0.0) if match[1] else float(match[0])!r} ",
        text.lower().replace("x", "*"),
    )

    def evaluate_node(node: Any) -> float:
        match node:
            case ast.Constant(value=float(value)):
                return value
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
                return _OPERATORS[type(operation)](evaluate_node(left), evaluate_node(right))
            case ast.UnaryOp(operation, operand):
                return _OPERATORS[type(operation)](evaluate_node(operand))
        raise SyntaxError

    try:
        return parse_number(repr(evaluate_node(ast.parse(source.strip(), mode="eval").body)))
    except (SyntaxError, ZeroDivisionError) as error:
        raise ValueError(f"the macro expression {text!r:.40} cannot be evaluated") from error
