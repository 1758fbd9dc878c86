"""Decimal marks and digit grouping in the cells of a table."""

import re
from collections import defaultdict

from emsim.core.errors import InputError

_CANDIDATE_PATTERN = re.compile(r"[-+−]?[.,]?\d[-+−\d.,' eE×x·^]{0,60}")
_POWER_OF_TEN_PATTERN = re.compile(r" ?[×x·] ?10\^")
_GROUP_SEPARATORS = {".": ",' ", ",": ".' "}
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}([{separators}])\d{{3}}(\3\d{{3}})*|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    )
    for mark, separators in _GROUP_SEPARATORS.items()
}
_TRANSLATIONS = {mark: str.maketrans(mark, ".", separators) for mark, separators in _GROUP_SEPARATORS.items()}
_LOCALE_MARKS = {",": ".", "\t": ".", ";": ","}
"""The decimal mark that each delimiter implies."""


def normalise_numbers(rows: list[list[str]], delimiter: str, location: str) -> None:
    """Rewrite each number of `rows` in place, with a decimal point and no digit grouping.

    `1,234` and `1.234` each have two interpretations. The other numbers of the column select one, or else those of the
    table. Failing that, the mark is decimal if `delimiter` implies it, and is otherwise rejected as ambiguous.
    """
    column_marks: dict[int, set[str]] = defaultdict(set)
    ambiguous_cells = []
    for row in rows:
        for column_index, cell in enumerate(row):
            if cell.isdigit() or not _CANDIDATE_PATTERN.fullmatch(cell):
                continue
            interpretations = _list_interpretations(cell)
            if len(distinct_values := set(interpretations.values())) == 1:
                row[column_index] = distinct_values.pop()
                if len(interpretations) == 1:
                    column_marks[column_index].update(interpretations)
            elif interpretations:
                ambiguous_cells.append((row, column_index, interpretations))
    table_marks = set().union(*column_marks.values())
    for row, column_index, interpretations in ambiguous_cells:
        decimal_marks = (
            column_marks.get(column_index) or table_marks or {_LOCALE_MARKS[delimiter]} & set(row[column_index])
        )
        if len(decimal_marks) != 1:
            cause = (
                f"'{row[column_index]}' in column {column_index + 1} may mean {' or '.join(interpretations.values())}"
            )
            raise InputError(location, cause, "Save the table as .xlsx, or without thousands separators.")
        row[column_index] = interpretations[next(iter(decimal_marks))]


def _list_interpretations(cell: str) -> dict[str, str]:
    """Return the number that `cell` represents under each decimal mark for which it is well formed."""
    text = _POWER_OF_TEN_PATTERN.sub("e", cell.replace("−", "-"))
    return {
        mark: text.translate(_TRANSLATIONS[mark])
        for mark, pattern in _NUMBER_PATTERNS.items()
        if pattern.fullmatch(text)
    }
