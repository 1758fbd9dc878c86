"""Assigns samples to groups, and groups to the train, validation and test splits."""

import hashlib
from collections.abc import Callable, Iterable
from itertools import chain

import numpy as np

from emsim.core.constants import Integers
from emsim.core.errors import InputError
from emsim.core.machine import require_memory
from emsim.datasets.recipes.distributions import draw_permutation, draw_unit_uniform
from emsim.datasets.recipes.groups import select_grouping
from emsim.datasets.recipes.recipe import Recipe, Split
from emsim.datasets.storage.reader import SPLITS, STORED_SPLITS, UNSPLIT

DEFAULT_SPLIT = Split(train=0.8, validation=0.1, test=0.1)
_BYTES_PER_SAMPLE = 140  # the peak of `assign_splits` by tracemalloc, with both groups and strata
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2


def assign_group_ids(items: Iterable[object]) -> tuple[Integers, Integers]:
    """Return an ID for each item, in order of first appearance, and the index at which each ID first appears."""
    digests = (hashlib.blake2b(repr(item).encode(), digest_size=8).digest() for item in items)
    _, first_indices, unique_indices = np.unique(np.fromiter(digests, "S8"), return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_indices))[unique_indices], np.sort(first_indices)


def assign_splits(recipe: Recipe, is_subset: bool = False) -> tuple[Integers, Integers]:
    """Return each sample's group ID, and its split as an index into `STORED_SPLITS`.

    If `is_subset`, the samples are the first of a larger dataset, and may leave a split empty.
    """
    require_memory(_BYTES_PER_SAMPLE * recipe.sample_count, "count", "splitting the samples", "Use a smaller count.")
    if recipe.design == "sweep":
        return np.arange(recipe.sample_count), np.full(recipe.sample_count, STORED_SPLITS.index(UNSPLIT), np.int8)
    grouping = select_grouping(recipe)
    group_ids, split_indices = split_by_identity(recipe, grouping.identify_group, grouping.reserved_identity)
    # By default an empty split is an error only for too few patients, so that a trial of one or two samples can run.
    is_strict = recipe.split or recipe.group_by or (grouping.is_by_patient and recipe.sample_count >= len(SPLITS))
    if is_strict and not is_subset:
        criterion = f" by {', '.join(grouping.keys)}" if grouping.keys else ", each of identical samples"
        require_filled_splits(recipe, group_ids, split_indices, criterion)
    return group_ids, split_indices


def require_filled_splits(recipe: Recipe, group_ids: Integers, split_indices: Integers, criterion: str = "") -> None:
    for index, name in enumerate(SPLITS):
        if getattr(recipe.split or DEFAULT_SPLIT, name) and index not in split_indices:
            group_count = len(np.unique(group_ids))
            cause = f"'{name}' would be empty, as the samples form {group_count} group{'s' * (group_count > 1)}"
            remedy = "Add groups, name another group_by, or ask for fewer splits, as with --set 'split={train=1}'."
            raise InputError("split", cause + criterion, remedy)


def split_by_identity(
    recipe: Recipe, identify_group: Callable[[int], object] | None, reserved_identity: object = None
) -> tuple[Integers, Integers]:
    """Return each sample's group ID and split index. `Grouping` describes the arguments."""
    split = recipe.split or DEFAULT_SPLIT
    group_ids: Integers = np.arange(recipe.sample_count)
    first_indices = group_ids
    if identify_group:
        # The first group is in the first split, so that a sample which recurs throughout is used for training.
        reserved_identities = [] if reserved_identity is None else [reserved_identity]
        group_ids, first_indices = assign_group_ids(
            chain(reserved_identities, map(identify_group, range(recipe.sample_count)))
        )
        group_ids, first_indices = group_ids[len(reserved_identities) :], first_indices - len(reserved_identities)
    strata = None
    if stratified_keys := [key for key, distribution in recipe.distributions.items() if distribution.stratified]:
        strata = assign_group_ids(
            [recipe.draw_value(int(index), key)[0] for key in stratified_keys if index >= 0] for index in first_indices
        )[0]
    seed = recipe.seed if split.seed is None else split.seed
    return group_ids, split_groups(len(first_indices), split, seed, strata, reserved_identity is not None)[group_ids]


def split_groups(
    group_count: int, split: Split, seed: int, strata: Integers | None = None, has_reserved_group: bool = False
) -> Integers:
    """Return the split index of each group.

    Group n of stratum k has the phase (u + (n + k√2) φ) mod 1, where φ = (√5 - 1) / 2 and u is drawn from `seed`. The
    cumulative fractions of `split` divide [0, 1) among the splits. This meets the fractions closely at every count, in
    every stratum and in every class of a grid. No group depends on a later one, so the assignment is stable when the
    count increases.
    """
    steps = np.arange(group_count, dtype=float)
    if strata is not None:
        sort_order = np.argsort(strata, kind="stable")
        steps[sort_order] = np.arange(group_count) - np.searchsorted(strata[sort_order], strata[sort_order])
        steps += strata * 2**0.5
    fractions = np.array([getattr(split, name) for name in SPLITS])
    used_splits = np.flatnonzero(fractions)
    phases = (
        draw_unit_uniform(seed, 0, "split") * (split.train if split.seed is None else 1) + steps * _INVERSE_GOLDEN_RATIO
    ) % 1
    split_indices = used_splits[np.searchsorted(np.cumsum(fractions[used_splits])[:-1], phases, side="right")].astype(
        np.int8
    )
    # Each of the first groups takes a different split, by swapping with the first group that has that split.
    first_splits = used_splits
    if split.seed is not None:  # otherwise the same two groups would be held out for every seed
        order = draw_permutation(len(used_splits) - has_reserved_group, seed, 0, "first splits")
        first_splits = used_splits[[0] * has_reserved_group + [position + has_reserved_group for position in order]]
    for group_id, split_index in enumerate(first_splits[:group_count]):
        split_indices[group_id + np.flatnonzero(split_indices[group_id:] == split_index)[:1]] = split_indices[group_id]
        split_indices[group_id] = split_index
    return split_indices
