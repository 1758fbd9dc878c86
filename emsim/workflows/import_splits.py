"""The groups and splits of imported scans. No person, and no repeated scan, lies in two splits."""

import hashlib
import logging
import re
from collections.abc import Mapping, Sequence

import numpy as np

from emsim.core.constants import Complexes, Integers, Mask
from emsim.core.errors import InputError, suggest_name
from emsim.datasets.recipes.splits import DEFAULT_SPLIT, split_groups
from emsim.datasets.storage.reader import EXCLUDED, SPLITS
from emsim.formats.tables.cell_values import (
    BOOLEAN_VALUES,
    NUMBER_PATTERN,
    UNITS,
    is_missing,
    normalise_name,
    parse_identifiers,
)
from emsim.formats.tables.label_table import normalise_heading

Columns = Mapping[str, list[str]]

FILE_COLUMN = "file"
_PERSON = "patient|pat|subject|subj|participant|person|volunteer|individual|donor|phantom"
_IDENTIFIER = "id|uid|identifier|no|nr|num|number|name|code|pseudonym"
_PERSON_HEADING = re.compile(rf"(({_IDENTIFIER})_)?({_PERSON})s?(_?({_IDENTIFIER}))?|mrn")
# A column whose heading has one of these words, and none of the words above, describes a scan and names nobody.
_ATTRIBUTE_WORD = re.compile(
    r"(class|label|target|category|diagnosis|pathology|histology|finding|result|outcome|status|condition|type|grade"
    r"|stage|birads|rads|density|tumou?r|lesion|cancer|malignant|benign|healthy|size|diameter|radius|depth|volume"
    r"|count|age|sex|gender|weight|height|bmi|side|laterality|quadrant|position|angle|rotation|view|plane|repeat"
    r"|repetition|temperature|date|time|note|comment|remark|material|permittivity|conductivity|x|y|z)s?"
)
_CLASS_VALUE = re.compile(
    rf"{'|'.join(BOOLEAN_VALUES)}|[01]|benign|malignant|healthy|tumou?r|cancer|normal|control|positive|negative|left|right"
)
_SPLIT_SPELLINGS = {"training": "train", "val": "validation", "valid": "validation", "testing": "test"}
_GROUP_BY_REMEDY = (
    f"Name the column that identifies the person with --group-by COLUMN, or give --group-by {FILE_COLUMN} "
    "if every scan is of a different person."
)

_logger = logging.getLogger(__name__)


def select_group_column(columns: Columns, group_by: str | None) -> str | None:
    """Return the column that identifies the person; None if no column can. An ambiguous table is an error."""
    if group_by is None:
        name = _infer_group_column(columns)
    elif (name := normalise_heading(group_by)) not in columns:
        if name == FILE_COLUMN:
            return None
        remedy = suggest_name(name, [*columns, FILE_COLUMN])
        raise InputError("group_by", f"'{group_by}' is not a column of the label table", remedy)
    if name is not None and any(map(is_missing, columns[name])):
        raise InputError(f"column '{name}'", "has an empty cell or NA", "Give every file its person or group.")
    return name


def _infer_group_column(columns: Columns) -> str | None:
    person_columns = [
        name for name in columns if _PERSON_HEADING.fullmatch(name) and not _has_class_values(columns[name])
    ]
    if len({_assign_indices(parse_identifiers(columns[name]).tolist()).tobytes() for name in person_columns}) == 1:
        return person_columns[0]
    if list(columns)[:2] == ["split", "group"] and not person_columns and all(map(str.isdecimal, columns["group"])):
        return "group"  # the table of `emsim export`
    candidates = person_columns or [
        name for name in columns if name != "split" and _is_person_candidate(name, columns[name])
    ]
    if candidates == ["group"]:
        # It holds identifiers, such as p1 or 17, if there are enough for the splits and another column has the labels.
        cells = columns["group"]
        has_labels = bool(columns.keys() - {"group", "split"})
        if has_labels and len(set(cells)) >= len(SPLITS) and all(re.search(r"\d", cell) for cell in cells):
            return "group"
    if candidates:
        names = " or ".join(f"'{name}'" for name in candidates[:6])
        raise InputError("group_by", f"is required, since the column {names} may identify the person", _GROUP_BY_REMEDY)
    return None


def _has_class_values(cells: list[str]) -> bool:
    return all(is_missing(cell) or _CLASS_VALUE.fullmatch(cell.lower()) for cell in cells)


def _is_person_candidate(name: str, cells: list[str]) -> bool:
    """A column without repeats cannot join two scans, so it makes no difference whether it names persons."""
    values = [normalise_name(cell) for cell in cells if not is_missing(cell)]
    if len(set(values)) == len(values) or _has_class_values(values):
        return False
    words = name.split("_")
    has_codes = len(set(values)) >= len(SPLITS) and all(re.fullmatch(r"[a-z]+[-_ ]?\d+", value) for value in values)
    if has_codes or any(re.fullmatch(f"{_IDENTIFIER}|{_PERSON}", word) for word in words):
        return True
    is_real = all(map(NUMBER_PATTERN.fullmatch, values)) and not all(float(value).is_integer() for value in values)
    return not is_real and not any(word in UNITS or _ATTRIBUTE_WORD.fullmatch(word) for word in words)


def _assign_indices(values: Sequence[object]) -> Integers:
    """Return an index for each distinct value, in order of first appearance."""
    indices: dict[object, int] = {}
    return np.array([indices.setdefault(value, len(indices)) for value in values])


def parse_splits(cells: list[str]) -> Integers:
    """Return indices into `SPLITS`, with -1 for a scan that the table excludes."""
    names = [_SPLIT_SPELLINGS.get(cell.lower(), cell.lower()) for cell in cells]
    for name in (name for name in names if name not in (*SPLITS, EXCLUDED)):
        raise InputError("split", f"cannot be '{name}'", suggest_name(name, SPLITS))
    return np.array([-1 if name == EXCLUDED else SPLITS.index(name) for name in names])


def hash_scan(s: Complexes) -> bytes:
    """Hash S quantised to 2⁻³⁰ of its maximum, so that a copy in another number format has the same hash."""
    parts = np.nan_to_num(np.stack([s.real, s.imag])).astype(float)
    exponent = int(np.frexp(np.abs(parts).max())[1])
    quantised = np.rint(np.ldexp(parts, 30 - exponent)).astype(np.int32)
    return hashlib.blake2b(quantised.tobytes() + str(exponent).encode()).digest()


def assign_groups(person_ids: Sequence[object], scan_hashes: Sequence[bytes]) -> Integers:
    """Return the connected components of scans that share a person or a hash, numbered by first appearance."""
    from scipy.sparse import coo_array, csgraph

    scan_count = len(person_ids)
    edges = _assign_indices(person_ids), scan_count + _assign_indices(scan_hashes)
    _, components = csgraph.connected_components(
        coo_array((np.ones(scan_count), edges), (2 * scan_count,) * 2), directed=False
    )
    return _assign_indices(components[edges[0]].tolist())


def require_disjoint_splits(splits: Integers, keys: Sequence[object], file_names: Sequence[str]) -> None:
    """Scans with equal `keys`, which are persons or scan hashes, must have equal `splits`."""
    first_rows: dict[object, int] = {}
    for row in np.flatnonzero(splits >= 0).tolist():
        if splits[row] != splits[first_row := first_rows.setdefault(keys[row], row)]:
            subject = "identical scans" if isinstance(keys[row], bytes) else f"'{keys[row]}'"
            cause = f"puts {subject} in two splits ({file_names[first_row]} and {file_names[row]})"
            raise InputError("split", cause, "Give both files the same split, or remove the column.")


def draw_splits(groups: Integers, is_usable: Mask, seed: int, has_labels: bool) -> Integers:
    """Every split gets a usable scan. With too few groups for that, unlabelled scans all go to the first split."""
    usable_groups = np.unique(groups[is_usable])
    group_splits = np.zeros(groups.max() + 1, int)
    if len(usable_groups) >= len(SPLITS):
        group_splits[usable_groups] = split_groups(len(usable_groups), DEFAULT_SPLIT, seed)
    elif has_labels and np.count_nonzero(is_usable) >= len(SPLITS):
        cause = (
            f"'{SPLITS[len(usable_groups)]}' would be empty, as the usable scans form only {len(usable_groups)} "
            f"group{'s' * (len(usable_groups) > 1)} of the same person or identical data"
        )
        remedy = "Add scans of other persons, give another --group-by, or add a column 'split' to the label table."
        raise InputError("split", cause, remedy)
    elif len(usable_groups) and len(groups) > 1:
        _logger.warning("The scans form too few groups for three splits, so all usable ones are in '%s'.", SPLITS[0])
    return group_splits[groups]
