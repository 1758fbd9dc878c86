"""The names under which a dataset stores what a Python generator gave."""

from collections.abc import Mapping
from typing import Any

GENERATOR_KEY = "generator"
"""The key of the stored recipe that holds the generator's survey."""
SCENE_PARAMETER, GROUP_PARAMETER = "scene", "group"
"""The arrays under `parameters/` that hold each sample's scene as JSON, and the name of its group."""


def list_user_labels(recipe_tables: Mapping[str, Any]) -> list[str]:
    """Return the names of the labels that a dataset's generator gave, which may be those of built-in labels."""
    return list(recipe_tables.get(GENERATOR_KEY, {}).get("label_types", ()))
