"""Detects samples whose results are identical although their parameters differ, and assigns them to one split."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

import h5py
import numpy as np

from emsim.core.constants import Array, Integers
from emsim.datasets.storage.columns import iterate_row_blocks


def merge_duplicate_groups(file: h5py.File, groups: Integers, splits: Integers) -> tuple[Integers, Integers]:
    """Return `groups` and `splits` after merging the groups that contain rows with equal S and labels.

    A merged group that spans several splits moves to the first split in use.
    """
    group_pairs = [(groups[rows[0]], groups[row]) for rows in _find_duplicate_rows(file, groups) for row in rows[1:]]
    if not group_pairs:
        return groups, splits
    from scipy.sparse import coo_array, csgraph  # slow to import, and seldom needed

    group_count = int(groups.max()) + 1
    graph = coo_array((np.ones(len(group_pairs)), tuple(np.transpose(group_pairs))), shape=(group_count, group_count))
    components = csgraph.connected_components(graph, directed=False)[1]
    first_groups = np.unique(components, return_index=True)[1]
    merged_groups = first_groups[components[groups]]
    first_rows, inverse = np.unique(merged_groups, return_index=True, return_inverse=True)[1:]
    spans_splits = np.isin(merged_groups, merged_groups[splits != splits[first_rows][inverse]])
    return merged_groups, np.where(spans_splits, splits.min(), splits)


def _encode_label(value: Array | bytes) -> bytes:
    """h5py reads text as bytes, or as an object array of them."""
    array = np.asarray(value)
    return repr(array.tolist()).encode() if array.dtype.kind in "OS" else array.tobytes()


def _find_duplicate_rows(file: h5py.File, groups: Integers) -> Iterable[list[int]]:
    """Yield the lists of identical rows, among the rows whose S occurs in more than one group."""
    s, labels, rows_by_digest = file["s"], list(file["labels"].values()), defaultdict(list)
    blocks = list(iterate_row_blocks(len(s), s.nbytes // len(s)))
    # Rows whose bit patterns have a unique sum cannot be duplicates, and summing is ten times as fast as hashing.
    sums = np.concatenate([s[block].reshape(block.stop - block.start, -1).view(np.uint64).sum(1) for block in blocks])
    _, sum_indices, sum_counts = np.unique(sums, return_inverse=True, return_counts=True)
    for block in blocks:
        if len(offsets := np.flatnonzero(sum_counts[sum_indices[block]] > 1)):
            for offset, values in zip(offsets.tolist(), s[block][offsets], strict=True):
                rows_by_digest[hashlib.sha256(values).digest()].append(block.start + offset)
    for rows in rows_by_digest.values():
        rows_by_labels = defaultdict(list)
        for row in rows if len(set(groups[rows])) > 1 else ():
            rows_by_labels[hashlib.sha256(b"".join(_encode_label(label[row]) for label in labels)).digest()].append(row)
        yield from rows_by_labels.values()
