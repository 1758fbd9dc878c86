"""Finds the expressions and distributions in a spec's tables. Annotations determine where a number is expected."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeAliasType, Union, get_args, get_origin

from pydantic import BaseModel

from emsim.core.errors import InputError
from emsim.core.expressions import Expression, parse_expression

KeyPath = tuple[str | int, ...]

DISTRIBUTION_NAMES = ("uniform", "log_uniform", "normal", "log_normal", "integers", "choice", "values", "stratified")
OPTION_KEYS = ("choice", "values", "stratified")
TAG_KEYS = ("kind", "shape")


def is_distribution(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(value[kind], list) for kind in value.keys() & DISTRIBUTION_NAMES)


def format_key_path(key_path: KeyPath) -> str:
    """Format a key path as, for example, `objects[0].radius_mm`."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in key_path).lstrip(".")


class _ValueType(NamedTuple):
    """What a key accepts, over all alternatives of its annotations."""

    is_number: bool
    is_text: bool
    list_items: tuple[Any, ...]
    table_items: tuple[Any, ...]
    models: tuple[type[BaseModel], ...]


def _iterate_alternatives(annotation: Any) -> Iterator[Any]:
    origin = get_origin(annotation)
    if isinstance(annotation, TypeAliasType):
        yield from _iterate_alternatives(annotation.__value__)
    elif origin in (Annotated, Union, UnionType):
        for argument in get_args(annotation)[: 1 if origin is Annotated else None]:
            yield from _iterate_alternatives(argument)
    elif origin is Literal:
        yield from map(type, get_args(annotation))
    else:
        yield annotation


def _iterate_built_in_subclasses(model: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for subclass in model.__subclasses__():
        if subclass.__module__.startswith("emsim."):
            yield subclass
            yield from _iterate_built_in_subclasses(subclass)


@cache
def _describe_type(annotations: tuple[Any, ...]) -> _ValueType:
    types = [alternative for annotation in annotations for alternative in _iterate_alternatives(annotation)]
    models = [item for item in types if isinstance(item, type) and issubclass(item, BaseModel)]
    # An abstract class, such as Antenna, stands for the classes in its registry.
    models += [item for model in models if model.__abstractmethods__ for item in _iterate_built_in_subclasses(model)]
    return _ValueType(
        float in types or int in types,
        str in types or Path in types or Any in types,
        tuple(item for sequence in types if get_origin(sequence) in (tuple, list) for item in get_args(sequence)),
        tuple(get_args(item)[1] for item in types if get_origin(item) is dict),
        tuple(models),
    )


@cache
def _describe_fields(models: tuple[type[BaseModel], ...], tag: str | None) -> dict[str, _ValueType]:
    """Return the type of each field of the model that `tag` selects, or else of all `models`."""
    tagged_models = [
        model
        for model in models
        if any(tag in get_args(model.model_fields[key].annotation) for key in TAG_KEYS if key in model.model_fields)
    ]
    annotations: dict[str, list[Any]] = {}
    for model in tagged_models or models:
        for name, field in model.model_fields.items():
            annotations.setdefault(name, []).append(field.annotation)
    return {name: _describe_type(tuple(items)) for name, items in annotations.items()}


def mark_expressions(value: Any, annotation: Any) -> Any:
    """Return a copy of `value` in which each string is an `Expression` where `annotation` expects a number."""
    return _mark_value(value, _describe_type((annotation,)))


def mark_fields(table: dict[str, Any], model: type[BaseModel]) -> dict[str, Any]:
    """Like `mark_expressions`, for a table that is not itself a distribution, whatever its keys are."""
    field_types = _describe_fields((model,), None)
    return {key: _mark_value(item, field_types[key]) if key in field_types else item for key, item in table.items()}


def _mark_value(value: Any, value_type: _ValueType) -> Any:
    if isinstance(value, str):
        return Expression(value) if _is_expression(value, value_type) else value
    if isinstance(value, list | tuple):
        item_type = _describe_type(value_type.list_items) if value_type.list_items else value_type
        if item_type.is_text:
            return value
        items = [item if type(item) in (float, int) else _mark_value(item, item_type) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, dict):
        return value
    if is_distribution(value):
        return {
            key: [_mark_value(option, value_type) for option in item]
            if key in OPTION_KEYS and isinstance(item, list)
            else mark_expressions(item, float)
            for key, item in value.items()
        }
    if value_type.table_items:
        return {key: _mark_value(item, _describe_type(value_type.table_items)) for key, item in value.items()}
    tag = value.get("kind", value.get("shape"))
    if isinstance(tag, type) and issubclass(tag, BaseModel):  # a user's antenna design
        return mark_fields(value, tag)
    field_types = _describe_fields(value_type.models, tag if isinstance(tag, str) and len(tag) < 64 else None)
    return {key: _mark_value(item, field_types[key]) if key in field_types else item for key, item in value.items()}


def _is_expression(text: str, value_type: _ValueType) -> bool:
    if value_type.is_text:
        return False
    if value_type.is_number:
        try:
            float(text)  # Pydantic reads it, and reports a value that is not finite
        except ValueError:
            return True
        return False
    # Some keys take one number in place of a list.
    item_type = _describe_type(value_type.list_items)
    return item_type.is_number and _is_expression(text, item_type) and is_arithmetic(text)


def is_arithmetic(text: str) -> bool:
    try:
        parse_expression(text, "")
    except InputError:
        return False
    return True


def iterate_values(value: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield `value`, and every table, list and other value in it, with its key path. Plain numbers are skipped."""
    yield key_path, value
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in (float, int):
                yield from iterate_values(item, (*key_path, key))


def find_expressions(value: Any) -> dict[KeyPath, Expression]:
    """Return the expressions that `mark_expressions` has marked in `value`, by key path."""
    return {key_path: item for key_path, item in iterate_values(value) if isinstance(item, Expression)}


def contains_distribution(value: Any) -> bool:
    return any(is_distribution(item) for _, item in iterate_values(value))


def replace_expressions(value: Any, replace: Callable[[Expression, KeyPath], Any], key_path: KeyPath = ()) -> Any:
    """Return a copy of `value` with the result of `replace` in place of each marked expression."""
    if isinstance(value, Expression):
        return replace(value, key_path)
    if isinstance(value, dict):
        return {key: replace_expressions(item, replace, (*key_path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [replace_expressions(item, replace, (*key_path, index)) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    return value
