"""The field type that accepts any phantom in `registry`."""

from typing import Annotated

from emsim.materials.model import MaterialName
from emsim.phantoms import registry
from emsim.phantoms.anatomy import Phantom
from emsim.scene.kinds import collect_kinds, create_union_schema

PHANTOM_CLASSES = collect_kinds(registry, Phantom)  # type: ignore[type-abstract]
SEEDED_KINDS = tuple(kind for kind, phantom_class in PHANTOM_CLASSES.items() if "seed" in phantom_class.model_fields)
"""The kinds for which a recipe draws a `seed` for each sample."""
MATERIAL_KEYS = frozenset({"material", "materials"}).union(
    key
    for phantom_class in PHANTOM_CLASSES.values()
    for key, field in phantom_class.model_fields.items()
    if field.annotation is MaterialName  # type: ignore[comparison-overlap]
)
"""The keys of phantoms, objects and lesions whose values name materials."""

AnyPhantom = Annotated[Phantom, create_union_schema(PHANTOM_CLASSES.values())]
