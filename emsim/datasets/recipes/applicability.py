"""Determines which drawn values affect a sample. The size of an absent tumour, for example, does not."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from emsim.core.constants import Array
from emsim.datasets.recipes.distributions import Distribution
from emsim.datasets.recipes.extremes import Table, collect_names, iterate_leaves, list_tables
from emsim.datasets.recipes.parameter_bounds import InclusionEnvelope
from emsim.datasets.recipes.template import (
    PHANTOM_SEED_KEY,
    ValueChooser,
    fill_distributions,
    find_variable_uses,
    needs_seed,
)
from emsim.phantoms.lesions.nodes import NODE_MATERIALS
from emsim.scene.toml_files import KeyPath

_LESION_LISTS = ("tumours", "nodes")
_parse_bool = TypeAdapter(bool).validate_python


@dataclass(frozen=True)
class Applicability:
    template: Table
    envelope: InclusionEnvelope
    _conditional_flags: dict[tuple[KeyPath, int], bool] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def variable_uses(self) -> dict[KeyPath, list[KeyPath]]:
        """For each variable that differs between samples, the key paths whose values depend on it."""
        return find_variable_uses(self.template)

    def count_copies(self, key_path: KeyPath) -> int:
        """Return how often a sample draws this key: once for each copy of a tumour that has a `count`."""
        if key_path[0] != "tumours" or key_path[2] == "count":
            return 1
        return int(max(1, *iterate_leaves(self.template["tumours"][key_path[1]].get("count", 1))))

    def is_conditional(self, key_path: KeyPath, copy_index: int) -> bool:
        """Return whether any sample can be unaffected by this value."""
        if (key_path, copy_index) not in self._conditional_flags:  # each sample asks this for each of its draws
            self._conditional_flags[key_path, copy_index] = self._check_conditional(key_path, copy_index)
        return self._conditional_flags[key_path, copy_index]

    def _check_conditional(self, key_path: KeyPath, copy_index: int) -> bool:
        if uses := self.variable_uses.get(key_path):
            return all(self.is_conditional(use, 0) for use in uses)
        if key_path == (PHANTOM_SEED_KEY,):
            return isinstance(self.template["phantom"], Distribution)
        if key_path[0] == "materials":
            return len(key_path) > 1 and str(key_path[1]).lower() in self._conditional_materials
        if key_path[0] not in _LESION_LISTS or key_path[2] == "count":
            return False
        item = self.template[key_path[0]][key_path[1]]
        if min(iterate_leaves(item.get("count", 1))) <= copy_index:
            return True
        if key_path[2] == "present":
            return False
        may_be_absent = not all(map(_parse_bool, iterate_leaves(item.get("present", True))))
        return may_be_absent or (_needs_spicules(item, key_path) and not all(iterate_leaves(item.get("spicules", 0))))

    def is_applicable(self, key_path: KeyPath, copy_index: int, choose_value: ValueChooser) -> bool:
        """Return whether this value affects the sample whose values `choose_value` returns."""
        if not self.is_conditional(key_path, copy_index):
            return True
        if uses := self.variable_uses.get(key_path):
            return any(
                self.is_applicable(use, index, choose_value) for use in uses for index in range(self.count_copies(use))
            )
        if key_path == (PHANTOM_SEED_KEY,):
            return needs_seed(fill_distributions(self.template["phantom"], ("phantom",), 0, choose_value))
        if key_path[0] == "materials":
            return str(key_path[1]).lower() in self._collect_used_materials(choose_value)
        if key_path[2] == "present":
            return bool(copy_index < self._draw_item_value(key_path[:2], "count", 0, choose_value, 1))
        has_effect = not _needs_spicules(self.template[str(key_path[0])][key_path[1]], key_path)
        return self.is_present(key_path[:2], copy_index, choose_value) and bool(
            has_effect or self._draw_item_value(key_path[:2], "spicules", copy_index, choose_value, 0)
        )

    def is_present(self, item_path: KeyPath, copy_index: int, choose_value: ValueChooser) -> bool:
        """Return whether that copy of a tumour or node is in the sample."""
        is_counted = copy_index < self._draw_item_value(item_path, "count", 0, choose_value, 1)
        return is_counted and _parse_bool(self._draw_item_value(item_path, "present", copy_index, choose_value, True))

    def iterate_lesions(self) -> Iterator[tuple[KeyPath, int]]:
        """Yield the key path and copy index of each tumour and node that a sample may have."""
        for list_name in _LESION_LISTS:
            for index in range(len(list_tables(self.template, list_name))):
                yield from (
                    ((list_name, index), copy_index)
                    for copy_index in range(self.count_copies((list_name, index, "present")))
                )

    def may_be_absent(self, item_path: KeyPath, copy_index: int) -> bool:
        return self.is_conditional((*item_path, "material"), copy_index)

    def _draw_item_value(
        self, item_path: KeyPath, key: str, copy_index: int, choose_value: ValueChooser, default: Any
    ) -> Any:
        item = self.template[str(item_path[0])][item_path[1]]
        return fill_distributions(item.get(key, default), (*item_path, key), copy_index, choose_value)

    @cached_property
    def _conditional_materials(self) -> set[str]:
        """The optional materials, except those that every sample has."""
        objects = self.template.get("objects")
        unconditional_names = (
            [item.get("material") for item in objects if isinstance(item, dict)] if isinstance(objects, list) else []
        )
        unconditional_names += [self.template.get("background", "air")] + [
            self.template[str(item_path[0])][item_path[1]].get(
                "material", "tumour" if item_path[0] == "tumours" else None
            )
            for item_path, copy_index in self.iterate_lesions()
            if not self.may_be_absent(item_path, copy_index)
        ]
        return set(self.envelope.optional_materials) - {
            name.lower() for name in unconditional_names if isinstance(name, str)
        }

    def _collect_used_materials(self, choose_value: ValueChooser) -> set[str]:
        names = [
            fill_distributions(self.template.get(key, "air"), (key,), 0, choose_value)
            for key in ("objects", "background")
        ]
        for item_path, copy_index in self.iterate_lesions():
            if self.is_present(item_path, copy_index, choose_value):
                default_material = "tumour" if item_path[0] == "tumours" else list(NODE_MATERIALS)
                names.append(self._draw_item_value(item_path, "material", copy_index, choose_value, default_material))
        return collect_names(names)


def _needs_spicules(item: Table, key_path: KeyPath) -> bool:
    """Return whether the key has an effect only through a tumour's spicules."""
    has_position = bool(item.keys() & {"center_mm", "depth_mm"})
    return key_path[2] == "spicule_ratio" or (key_path[2] == "seed" and has_position and "irregularity" not in item)


def encode_optional(value: Array, is_applicable: Array | bool) -> Array:
    """Return `value` in a dtype that can represent a missing value: NaN for numbers, and "" for strings."""
    if value.dtype == object:
        return value if is_applicable else np.full(value.shape, "", object)
    return np.where(is_applicable, value, np.nan)
