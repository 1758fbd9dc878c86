"""Registries of spec classes, of which a table's `kind` key selects one."""

from collections.abc import Iterable
from functools import reduce
from operator import or_
from types import ModuleType
from typing import Annotated, Any

from pydantic import Field, GetPydanticSchema

from emsim.core.spec import Spec


def collect_kinds[Base: Spec](registry: ModuleType, base_class: type[Base]) -> dict[str, type[Base]]:
    """Return the classes that the module `registry` imports, by the default of their `kind` field."""
    classes: dict[str, type[Base]] = {}
    for name, spec_class in vars(registry).items():
        if name.startswith("_"):
            continue
        location = f"{registry.__name__}.{name}"
        if not (isinstance(spec_class, type) and issubclass(spec_class, base_class)):
            raise TypeError(f"{location} is not a subclass of {base_class.__name__}")
        kind = getattr(spec_class.model_fields.get("kind"), "default", None)
        # The TOML reader converts each `kind` to lower case.
        if not isinstance(kind, str) or kind != kind.lower() or kind in classes:
            raise TypeError(f'{location} needs a field `kind: Literal["name"] = "name"`, with a unique lower-case name')
        classes[kind] = spec_class
    return classes


def create_union_schema(classes: Iterable[type[Spec]]) -> GetPydanticSchema:
    """Return metadata that makes `Annotated[Base, metadata]` validate as the one of `classes` that `kind` selects.

    Type checkers see only `Base`, so they need no static list of the classes.
    """
    union: Any = reduce(or_, classes)
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(Annotated[union, Field(discriminator="kind")]))
