"""Collects every TOML table that a scene, a recipe or a cluster file can contain, with its keys."""

import inspect
import json
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel

from docs.reference_generator.docstrings import get_attribute_docstring
from docs.reference_generator.markdown import create_anchor
from docs.reference_generator.reader_keys import READER_KEYS
from docs.reference_generator.value_types import convert_annotation, list_nested_specs
from emsim.datasets.execution.queues import Queue
from emsim.datasets.recipes.distributions import Distribution
from emsim.datasets.recipes.recipe import Recipe
from emsim.simulation.scene import Scene

_ROOTS = {
    Scene: ("scene", "Top-level keys"),
    Recipe: ("recipes", "Top-level keys"),
    Distribution: ("recipes", "Distributions"),
    Queue: ("cluster", "Top-level keys"),
}
"""The page and the heading of each table that is not the value of a key."""
_PAGE_BY_SCENE_KEY = {
    "materials": "materials",
    "objects": "objects",
    **dict.fromkeys(("phantom", "tumours", "nodes"), "phantoms"),
    **dict.fromkeys(("ports", "loads", "plane_wave", "probes"), "sources"),
    **dict.fromkeys(("antennas", "array"), "antennas"),
}


@dataclass(frozen=True)
class Key:
    name: str
    schema: dict
    is_required: bool
    default: object
    description: str

    @property
    def is_discriminator(self):
        """Whether the key selects the table's class, as `shape = "box"` does."""
        return self.name in ("kind", "shape") and self.default in self.schema.get("enum", ())

    def format_default(self):
        if self.is_required:
            return "required"
        return "" if self.default is None or self.is_discriminator else f"`{json.dumps(self.default)}`"


@dataclass(frozen=True)
class Table:
    spec_class: type
    keys: list[Key]
    page: str
    key_path: tuple[str, ...]
    heading: str

    @property
    def kind(self):
        return _get_kind(self.keys)

    @property
    def url(self):
        return f"{self.page}.md#{create_anchor(self.heading)}"


def _get_kind(keys):
    return next((key.default for key in keys if key.is_discriminator), None)


def list_keys(spec_class):
    """Return the fields of `spec_class`, with its own before the inherited ones, and then its `READER_KEYS`."""
    declared_names = dict.fromkeys(name for base in spec_class.__mro__ for name in inspect.get_annotations(base))
    names = [name for name in declared_names if name in spec_class.model_fields and name != "scene_json"]
    keys = [_create_key(spec_class, name) for name in names]
    reader_classes = [model for base_class, model in READER_KEYS.items() if issubclass(spec_class, base_class)]
    return keys + [key for model in reader_classes for key in list_keys(model)]


def _create_key(spec_class, name):
    field = spec_class.model_fields[name]
    schema = convert_annotation(Annotated[field.annotation, None, *field.metadata])
    if (spec_class, name) == (Recipe, "group_by"):  # the model's validator wraps a single key in a list
        schema = {"anyOf": [schema["items"], schema]}
    default = None if field.is_required() or field.default_factory else field.default
    if isinstance(default, BaseModel) or default in ((), {}):
        default = None
    description = get_attribute_docstring(spec_class, name)
    if not description and name in ("kind", "shape") and "enum" in schema:
        description = "Selects this kind of table."
    return Key(name, schema, field.is_required(), default, description)


def collect_tables():
    """Return the table of each spec class. A class that several keys accept is listed under its shortest key path."""
    tables = [Table(root, list_keys(root), page, (), heading) for root, (page, heading) in _ROOTS.items()]
    for parent in tables:  # breadth-first: the loop also visits the tables that it appends
        for key in parent.keys:
            for spec_class in list_nested_specs(key.schema):
                if all(table.spec_class is not spec_class for table in tables):
                    tables.append(_create_table(spec_class, parent, key))
    return {table.spec_class: table for table in tables}


def _create_table(spec_class, parent, parent_key):
    keys = list_keys(spec_class)
    page = _PAGE_BY_SCENE_KEY.get(parent_key.name, parent.page) if parent.spec_class is Scene else parent.page
    key_path = (*parent.key_path, parent_key.name, *["NAME"] * (parent_key.schema.get("type") == "object"))
    heading = ": ".join(filter(None, [f"`{'.'.join(key_path)}`", _get_kind(keys)]))
    return Table(spec_class, keys, page, key_path, heading)
