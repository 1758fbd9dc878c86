"""Renders the JSON Schema of scene and recipe files, in draft 7, which editors support.

No key is required, because a size, a preset or `--set` can supply any of them.
"""

import json

from docs.reference_generator.docstrings import collapse_whitespace, parse_docstring
from emsim.datasets.execution.queues import Queue
from emsim.datasets.recipes.distributions import Distribution
from emsim.datasets.recipes.recipe import CONSTANT_KEYS, RECIPE_KEYS, Recipe
from emsim.scene.toml_files import DISTRIBUTION_NAMES
from emsim.simulation.scene import Scene

_OPTION_KEYS = ("choice", "values", "stratified")


def _create_reference(name):
    return {"$ref": f"#/definitions/{name}"}


def _convert_value(schema, can_vary):
    """Return `schema` with references in place of spec classes and, if `can_vary`, with a recipe's alternatives."""
    literal = _convert_literal(schema, can_vary)
    if not can_vary or not schema:
        return literal
    options = literal.get("anyOf", [literal])
    if schema.get("type") in ("number", "integer", "boolean"):
        return {"anyOf": [literal, {"type": "array", "items": literal}, _create_reference("Distribution")]}
    if any(option.get("type") == "number" for option in schema.get("anyOf", ())):
        return {
            "anyOf": [
                *options,
                {"type": "array", "items": {"type": ["number", "string"]}},
                _create_reference("Distribution"),
            ]
        }
    if any("$ref" in option for option in options):  # unknown keys are also rejected in each option of a distribution
        option_lists = {"properties": {name: {"items": literal} for name in _OPTION_KEYS}}
        return {"anyOf": [*options, {"allOf": [_create_reference("Distribution"), option_lists]}]}
    return {"anyOf": [*options, _create_reference("Distribution")]}


def _convert_literal(schema, can_vary):
    if "spec" in schema:
        return _create_reference(schema["spec"].__name__)
    if schema.get("type") in ("number", "integer"):  # a string is an expression; the limits apply only to numbers
        return schema | {"type": [schema["type"], "string"]}
    if "anyOf" in schema:
        return {"anyOf": [_convert_literal(option, can_vary) for option in schema["anyOf"]]}
    return schema | {
        keyword: [_convert_value(item, can_vary) for item in child]
        if isinstance(child := schema[keyword], list)
        else _convert_value(child, can_vary)
        for keyword in ("items", "additionalProperties")
        if keyword in schema
    }


def _convert_key(key, table):
    top_level_key = (*table.key_path, key.name)[0]
    can_vary = table.spec_class is not Distribution and top_level_key not in (*RECIPE_KEYS, *CONSTANT_KEYS)
    if top_level_key == "sizes":
        schema = {"type": "object", "additionalProperties": {"$ref": "#"}}
    else:
        schema = _convert_value(key.schema, can_vary)
    default = {} if key.default is None or key.is_discriminator else {"default": key.default}
    # Draft 7 ignores the siblings of $ref.
    return {"description": key.description} | default | ({"allOf": [schema]} if "$ref" in schema else schema)


def _convert_table(table):
    return {
        "description": collapse_whitespace(parse_docstring(table.spec_class)[0]),
        "type": "object",
        "additionalProperties": False,
        "properties": {key.name: _convert_key(key, table) for key in table.keys},
    }


def _format_json(value, indent="", is_property_map=False):
    """Return JSON with one line for each key of a table, so that a change gives a short diff."""
    if not isinstance(value, dict):
        return json.dumps(value)
    lines = [
        f"{indent} {json.dumps(name)}: "
        + (json.dumps(item) if is_property_map else _format_json(item, indent + " ", name == "properties"))
        for name, item in value.items()
    ]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def render_schema(tables):
    definitions = {cls.__name__: _convert_table(table) for cls, table in tables.items() if cls is not Queue}
    definitions["Distribution"]["anyOf"] = [{"required": [name]} for name in DISTRIBUTION_NAMES]
    scene, recipe = definitions.pop(Scene.__name__), definitions.pop(Recipe.__name__)
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "emsim scene or recipe"} | scene
    schema |= {"properties": scene["properties"] | recipe["properties"], "definitions": definitions}
    return _format_json(schema) + "\n"
