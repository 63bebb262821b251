"""Where a table starts, and what its columns are called."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fedmq.node.datasets import limits
from fedmq.node.datasets.tables import dates, missing, numbers
from fedmq.node.datasets.tables.sheet import Row, unwrapped
from fedmq.node.state.reading import Reading
from fedmq.shared.data import spelling
from fedmq.shared.errors import DataError

_MEASURE = r"(?:[x×*]? ?10(?:[\^*e]\d+|[³⁶⁹]|¹²)|[kdcmµμunpf]?(?:g|l|m|mol|eq|i?u|s|hz|pa|gy|bq|v|cal))\^?[23²³]?"
_SPAN = r"y|yrs?|years?|months?|w(?:ee)?ks?|d|days?|h|hrs?|hours?|min|sec"
_NAMED = r"%|°?[cf]|mm ?hg|bpm|beats|cells|lbs?|in|ft|[€$£]|eur|usd|gbp|chf|units?|count|n|score|points|1\.73 ?m[2²]"
_ONE_UNIT = f"(?:{_MEASURE}|{_SPAN}|{_NAMED})"
_UNIT = re.compile(
    rf"[(\[]\D.*[)\]]|/?{_ONE_UNIT}(?:/{_ONE_UNIT})*|[ymd]{{2,4}}[-/.]m{{2}}[-/.][ymd]{{2,4}}|mm/dd/y+", re.IGNORECASE
)
_NO_UNIT = re.compile(r"[-–—]*")


@dataclass(frozen=True)
class Header:
    """`line` is None if the file has no header. `written` has its cells, which --columns may have replaced."""

    names: list[str]
    line: int | None
    written: list[str]
    units_line: int | None
    first_row: int  # the line from which on rows are data


def find(sample: list[Row], reading: Reading) -> Header:
    """`sample` has the first rows that have content."""
    sample = [(line, list(map(unwrapped, cells))) for line, cells in sample]
    start = 0 if reading.header else _first_full_row(sample)
    (line, first), below = sample[start], [cells for _, cells in sample[start + 1 :]]
    is_data = not reading.header and _is_data(line, first, below, reading)
    # Below a shorter line, which could be the real header, a name must not also be a value of its column.
    is_data = is_data or (start > 0 and len(sample[start - 1][1]) > 1 and _has_its_labels(first, below))
    if is_data and not reading.columns:
        raise DataError(
            f"Line {line} holds values, not the names of the columns. Give the names with --columns, "
            f"or --header {line} if those are the names."
        )
    if is_data:
        while start and not _is_title(sample[start - 1], below, reading):
            start -= 1
        names = _given(reading.columns, max(len(cells) for _, cells in sample[start:]), most=limits.COLUMNS)
        return Header(names, line=None, written=[], units_line=None, first_row=sample[start][0])
    has_units = bool(below) and sample[start + 1][0] not in reading.keep and _are_units(below[0], first, below[1:])
    units_line = sample[start + 1][0] if has_units else None
    names = _given(reading.columns, len(first), most=max(map(len, below), default=0)) if reading.columns else first
    return Header(names, line=line, written=first, units_line=units_line, first_row=(units_line or line) + 1)


def _given(names: list[str], width: int, most: int) -> list[str]:
    if not width <= len(names) <= max(width, most):
        raise DataError(f"--columns gives {len(names)} names, and the table has {width} columns.")
    return list(names)


def _first_full_row(rows: list[Row]) -> int:
    """Where the table starts: at the first row that is nearly as full as most. Titles and comments are shorter."""
    filled = [sum(map(bool, cells)) for _, cells in rows]
    usual = _commonest(filled)
    widest = _commonest([len(cells) for _, cells in rows])
    for position, (_, cells) in enumerate(rows):
        is_comment = bool(cells) and cells[0].startswith("#") and len(cells) < widest
        # pandas leaves the names of its index empty.
        named = len(cells) if len(cells) == 2 and not cells[0] else filled[position]
        if named > usual * 0.6 and len(cells) >= min(usual, widest) and not is_comment:
            return position
    return 0


def _commonest(counts: list[int]) -> int:
    """The number that occurs most often. Of several, the greatest."""
    times = Counter(counts)
    return max(times, key=lambda number: (times[number], number))


def _is_title(row: Row, others: list[list[str]], reading: Reading) -> bool:
    """In a file without a header, whether a short row above the others is no patient with many values missing."""
    line, cells = row
    if line in reading.keep or any(map(_is_value, cells)) or _has_its_labels(cells, others):
        return False
    if not cells[0].startswith("#") and " " not in cells[0]:
        raise DataError(f"Line {line} could be a title, or a patient. Say --skip {line} or --keep {line}.")
    return True


def _is_value(cell: str) -> bool:
    return numbers.is_number(cell) or dates.is_date(cell)


def _present(cells: Iterable[str]) -> list[str]:
    return [cell for cell in cells if not missing.among_values(cell)]


def _is_data(line: int, first: list[str], others: list[list[str]], reading: Reading) -> bool:
    """Whether the first row has numbers wherever the rest have them. Years that count up are names all the same."""
    if line in reading.keep:
        return True
    if not reading.columns and first[-1][:1].isalpha() and not any(map(_is_value, first)):  # only for speed
        return False
    columns = [(head, _present(cells)) for head, *cells in itertools.zip_longest(first, *others, fillvalue="")]
    heads = _present(head for head, cells in columns if all(map(_is_value, cells)) and (cells or not others))
    if heads and reading.columns:
        return any(map(_is_value, heads)) and (all(map(_is_value, heads)) or not others)
    if heads:
        are_numbers = all(map(numbers.is_number, heads))  # Dates are the names in a table with a column for each day.
        return are_numbers and not _count_in_steps(heads)
    if not reading.columns or list(map(spelling.name_key, first)) == list(map(spelling.name_key, reading.columns)):
        return False
    if _has_its_labels(first, others):
        return True
    raise DataError(
        f"Line {line} could hold the names of the columns, or values. Say --header {line} or --keep {line}."
    )


def _has_its_labels(row: list[str], others: list[list[str]]) -> bool:
    """Whether a cell of the row also stands below it, in a line that is not the same row once more."""
    columns = itertools.zip_longest(row, *(cells for cells in others if cells != row), fillvalue="")
    return any(cell and cell in below for cell, *below in columns)


def _count_in_steps(cells: list[str]) -> bool:
    """Whether the cells are three or more integers at equal steps, such as 2020, 2021, 2022."""
    if len(cells) < 3 or not all(cell.isdecimal() for cell in cells) or cells[0] == cells[1]:
        return False
    return len(set(np.diff([float(cell) for cell in cells]))) == 1


def _are_units(row: list[str], names: list[str], others: list[list[str]]) -> bool:
    """Whether the row has only dashes, and units above numbers or dates. A merged name reaches into it too."""
    row = ["" if cell in names[at : at + 1] else cell for at, cell in enumerate(row)]
    if len(names) < 2 or not any(row) or not all(_UNIT.fullmatch(cell) or _NO_UNIT.fullmatch(cell) for cell in row):
        return False
    for cell, *below in itertools.zip_longest(row, *others, fillvalue=""):
        are_values = 2 * sum(map(_is_value, below)) > len(_present(below))
        is_label = bool(cell) and cell in below and not are_values
        is_missing = missing.among_values(cell.strip("()[]")) and not _NO_UNIT.fullmatch(cell)
        if is_label or is_missing or not (are_values or cell[:1] in "([" or _NO_UNIT.fullmatch(cell)):
            return False
    return any(_is_value(cell) for cells in others for cell in cells)
