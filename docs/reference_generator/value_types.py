"""Converts the annotation of a field to a JSON Schema of its literal values, and such a schema to English."""

import datetime
import json
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator
from pydantic.fields import FieldInfo

from emsim.antennas.board import Antenna
from emsim.antennas.designs import DESIGN_CLASSES
from emsim.core.spec import MAX_LENGTH_MM
from emsim.phantoms.anatomy import Phantom
from emsim.phantoms.kinds import PHANTOM_CLASSES

_REGISTRIES = {Antenna: DESIGN_CLASSES, Phantom: PHANTOM_CLASSES}
_SCALAR_TYPES = {
    datetime.date: "string",
    float: "number",
    complex: "number",
    int: "integer",
    bool: "boolean",
    str: "string",
    Path: "string",
}
_LIMITS = {
    "gt": ("exclusiveMinimum", ">"),
    "ge": ("minimum", "≥"),
    "lt": ("exclusiveMaximum", "<"),
    "le": ("maximum", "≤"),
}
_UNLISTED_LIMITS = (MAX_LENGTH_MM, -MAX_LENGTH_MM, 2**63)
"""The limits of every length and every integer, which would otherwise be repeated in most rows."""


def convert_annotation(annotation):
    """Return the JSON Schema of `annotation`, in which a nested spec is {"spec": its class}."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return convert_annotation(annotation.__value__)
    if origin is Annotated:
        return _apply_metadata(convert_annotation(arguments[0]), arguments[1:])
    if origin in (Union, UnionType):
        options = [convert_annotation(argument) for argument in arguments if argument is not NoneType]
        return {"anyOf": options} if len(options) > 1 else options[0]
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin is tuple:
        return _convert_tuple(arguments)
    if origin is dict:
        return _convert_dict(*arguments)
    if annotation is Any:
        return {}
    if annotation in _REGISTRIES:
        return {"anyOf": [{"spec": spec_class} for _, spec_class in sorted(_REGISTRIES[annotation].items())]}
    return {"spec": annotation} if issubclass(annotation, BaseModel) else {"type": _SCALAR_TYPES[annotation]}


def _convert_tuple(item_annotations):
    if item_annotations[-1] is Ellipsis:
        return {"type": "array", "items": convert_annotation(item_annotations[0])}
    items = list(map(convert_annotation, item_annotations))
    is_homogeneous = items.count(items[0]) == len(items)
    return {
        "type": "array",
        "items": items[0] if is_homogeneous else items,
        "minItems": len(items),
        "maxItems": len(items),
    }


def _convert_dict(key_annotation, value_annotation):
    schema = {"type": "object", "additionalProperties": convert_annotation(value_annotation)}
    if key_annotation is str:
        return schema
    # A table from label to material may instead be { path = "labels.csv" }.
    key_pattern = r"[-+]?\d+" if key_annotation is int else "|".join(get_args(key_annotation))
    return schema | {"propertyNames": {"pattern": f"^({key_pattern}|path)$"}}


def _apply_metadata(schema, metadata):
    is_array = schema.get("type") == "array"
    keywords = {attribute: keyword for attribute, (keyword, _) in _LIMITS.items()} | {"pattern": "pattern"}
    keywords |= {"min_length": "minItems", "max_length": "maxItems"} if is_array else {}
    constraints = [item for entry in metadata for item in (entry.metadata if isinstance(entry, FieldInfo) else [entry])]
    schema = schema | {
        keyword: limit
        for constraint in constraints
        for attribute, keyword in keywords.items()
        if (limit := getattr(constraint, attribute, None)) is not None
    }
    accepts_scalar = is_array and any(
        isinstance(item, BeforeValidator) and isinstance(item.func(1), list | tuple) for item in constraints
    )
    return {"anyOf": [schema["items"], schema]} if accepts_scalar else schema


def list_nested_specs(schema):
    """Return the spec classes of the tables that a value can be, or can directly contain."""
    if "spec" in schema:
        return [schema["spec"]]
    children = schema.get("anyOf") or [schema.get("items"), schema.get("additionalProperties")]
    return [spec_class for child in children if isinstance(child, dict) for spec_class in list_nested_specs(child)]


def describe_type(schema, format_link, is_plural=False):
    """Return a phrase such as "list of 3 numbers > 0". `format_link` returns the link to a spec class's table."""
    suffix = "s" * is_plural
    if "spec" in schema:
        return f"{format_link(schema['spec'])} table{suffix}"
    if options := schema.get("anyOf"):
        if all("spec" in option for option in options):
            return f"table{suffix}: " + ", ".join(format_link(option["spec"]) for option in options)
        return ", or ".join(describe_type(option, format_link, is_plural) for option in options)
    if "enum" in schema:
        *other_values, last_value = (f"`{json.dumps(value)}`" for value in schema["enum"])
        return " or ".join(filter(None, [", ".join(other_values), last_value]))
    match schema.get("type", "value"):
        case "array":
            item_schemas = schema["items"] if isinstance(schema["items"], list) else [schema["items"]]
            item_text = describe_type(item_schemas[0], format_link, is_plural=True)
            if schema.get("minItems") == 1 and "maxItems" not in schema:
                return f"non-empty list{suffix} of {item_text}"
            return f"list{suffix} of {_describe_length(schema)}{item_text}"
        case "object" if "propertyNames" in schema:
            return 'table from label to material, or `{ path = "FILE" }`'
        case "object":
            value_schema = schema["additionalProperties"]
            return (
                f"{describe_type(value_schema, format_link, is_plural=True)}, by name"
                if value_schema
                else f"table{suffix}"
            )
        case type_name:
            return f"{type_name}{suffix} {_describe_limits(schema)}".strip()


def _describe_length(schema):
    min_length, max_length = schema.get("minItems"), schema.get("maxItems")
    if min_length and max_length:
        return f"{min_length} " if min_length == max_length else f"{min_length} to {max_length:,} "
    return f"at least {min_length} " if min_length else f"up to {max_length:,} " if max_length else ""


def _describe_limits(schema):
    return " and ".join(
        f"{operator}\N{NO-BREAK SPACE}{schema[keyword]:{',' if isinstance(schema[keyword], int) else 'g'}}"
        for keyword, operator in _LIMITS.values()
        if keyword in schema and schema[keyword] not in _UNLISTED_LIMITS
    )
