"""What stands below a table and is no patient: totals, other summaries, and remarks.

A row is a total only if its numbers follow from the rows above, since "total" is also a kind of resection.
"""

import re
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from fedmq.node.datasets.tables import numbers
from fedmq.node.datasets.tables.sheet import Row
from fedmq.shared.data import spelling
from fedmq.shared.data.table import FLOAT, INTEGER, TEXT, Series
from fedmq.shared.errors import DataError
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

TAIL = 20  # rows that are looked at
TOTAL, REMARK, _WORDS = "a total", "a remark", "a few words"
_SUMS = r"(\S+ ){0,3}(sub-?)?tota(ls?|le|al)( \w+){0,2}|(gesamt|zwischen)?summe|sum|(ins)?gesamt|all|overall"
_SUMMARY = re.compile(rf"({_SUMS}|mean|average|moyenne|mittelwert|promedio)\s*(\(n ?=.*\))?\s*:?", re.IGNORECASE)
# These could be names or codes, so they count only below a line that `_SUMMARY` matches.
_FURTHER = re.compile(
    r"(s\.?d\.?|std\.?( ?dev\.?)?|sem?|median|iqr|min(imum)?|max(imum)?|n|count|range)\s*:?", re.IGNORECASE
)
_REMARK = re.compile(
    r"[#*]+ |\*\w+ |(sources?|notes?|quelle|total)\s*:"
    r"|(exported|generated|created) \w|page \d|\(?\d+ (rows?|records?)\b",
    re.IGNORECASE,
)
_MANY_ROWS = 10


def candidates(tail: Sequence[Row], keep: Sequence[int]) -> list[tuple[Row, str]]:
    """The last rows of `tail` that could be a total or a remark by their text alone, each with which."""
    found: list[tuple[Row, str]] = []
    for end in range(len(tail), 1, -1):
        kind = _kind_of_last(tail[:end]) if tail[end - 1][0] not in keep else None
        if not kind:
            break
        found.insert(0, (tail[end - 1], kind))
    return found


def first_patient(found: Sequence[tuple[Row, str]], columns: Sequence[Series], mark: str | None) -> int | None:
    """The line of the first candidate that is a patient after all, if any is. `columns` has the rows above them."""
    below_a_total = False
    for (line, cells), kind in found:
        if kind != TOTAL:
            is_patient = _has_label(columns[0], cells[0])
            if kind == _WORDS and not is_patient:
                raise _either(line, cells[0], "a remark")
        else:
            is_patient = not (below_a_total and _lead(cells)[1]) and not _is_total(line, cells, columns, mark)
            below_a_total = True
        if is_patient:
            return line
    return None


def require_no_total_within(columns: Sequence[Series], lines: Array, keep: Sequence[int]) -> None:
    """Refuse a table that has a total above its rows, or subtotals between them."""
    amounts = [series.values for series in columns if series.type in (INTEGER, FLOAT)]
    for series in columns[:3]:
        codes = [code for code, label in enumerate(series.categories) if re.fullmatch(_SUMS, label, re.IGNORECASE)]
        rows = np.flatnonzero(np.isin(series.values, codes) if codes else [])
        if not len(rows) or lines[rows[0]] in keep:
            continue
        first = rows[0]
        summed = slice(first) if first else slice(1, rows[1] if len(rows) > 1 else None)
        checked = [values for values in amounts if not np.isnan(values[first])]
        adding_up = [values for values in checked if np.isclose(np.nansum(values[summed]), values[first], atol=0)]
        if len(adding_up) == len(checked) and any(np.count_nonzero(values[summed] > 0) > 1 for values in adding_up):
            raise DataError(
                f"Line {lines[first]} is the total of other rows. Leave out each such line with --skip "
                f"({listed(lines[rows].tolist())}), or say --keep {lines[first]} if it is a patient."
            )


def _lead(cells: list[str]) -> tuple[int, str]:
    """The place and text of a row's label, which is its first cell with content unless that is a number."""
    place, cell = next((place, cell) for place, cell in enumerate(cells) if cell)
    return (place, "") if numbers.is_number(cell) else (place, cell)


def _kind_of_last(tail: Sequence[Row]) -> str | None:
    *above, (line, cells) = tail
    _, label = _lead(cells)
    labels_above = [_lead(row)[1] for _, row in reversed(above)]
    summary_above = next((one for one in labels_above if not _FURTHER.fullmatch(one)), "")
    if _SUMMARY.fullmatch(label) or (_FURTHER.fullmatch(label) and _SUMMARY.fullmatch(summary_above)):
        return TOTAL
    if not label:
        is_alone_unlabelled = not cells[0] and all(row[0] for _, row in above)
        return TOTAL if is_alone_unlabelled and len(above) >= _MANY_ROWS - 1 else None
    body = [(number, row) for number, row in above if len(row) > 1 and not _REMARK.match(row[0])]
    if not body or not cells[0]:
        return None
    if _REMARK.match(label) and len(cells) <= max(1, len(body[-1][1]) // 2) and not any(map(numbers.is_number, cells)):
        return REMARK
    is_unlike_its_column = len(cells) == 1 and " " in label and not any(" " in row[0] for _, row in body)
    rows_between = sum(number > body[-1][0] for number, _ in above)
    is_set_off = line - body[-1][0] > rows_between + 1
    if not is_unlike_its_column:
        return None
    words = len(label.split())
    return REMARK if is_set_off or words > 3 else _WORDS if words == 3 else None


def _is_total(line: int, cells: list[str], columns: Sequence[Series], mark: str | None) -> bool:
    """Whether the row sums up the table, or else is a patient. Raises if it could be either."""
    place, label = _lead(cells)
    cells = cells + [""] * (len(columns) - len(cells))
    stated = [
        (number, series.values[~np.isnan(series.values)].astype(np.float64))
        for cell, series in zip(cells, columns, strict=True)
        if _is_numeric(series) and (number := numbers.value_of(cell, mark)) is not None and number.is_finite()
    ]
    sums = [_agrees(number, values.sum()) for number, values in stated]
    # No patient has a value that is nearly the sum of all the others.
    too_large = [values.min() >= 0 and 2 * values.max() < values.sum() < 2 * float(number) for number, values in stated]
    if not label:
        return all(sums) and any(too_large) and columns[0].present.size == len(columns[0].values)
    if columns[place].type != TEXT and columns[place].present.size:
        return True
    means = [_agrees(number, values.mean()) for number, values in stated]
    counts = [_agrees(number, len(values)) for number, values in stated]
    rows = len(columns[0].values)
    counts_a_text = any(
        cell == str(rows) and series.type == TEXT and not any(map(numbers.is_number, series.categories))
        for cell, series in zip(cells, columns, strict=True)
    )
    follows = (bool(stated) or counts_a_text) and all(map(any, zip(sums, means, counts, strict=True)))
    has_gaps = any(not cell and not series.missing().any() for cell, series in zip(cells, columns, strict=True))
    has_new_decimals = any(number % 1 and not (values % 1).any() for number, values in stated)
    is_above_all = any(number > values.max() and is_sum for (number, values), is_sum in zip(stated, sums, strict=True))
    is_unlike_a_patient = has_gaps or has_new_decimals or counts_a_text or any(too_large)
    is_label = _has_label(columns[place], label)
    is_no_chance = is_unlike_a_patient or is_above_all or sum(means) > 2
    if follows and (any(too_large) or (is_no_chance and not is_label)):
        return True
    if not any(too_large) and (is_label or not (follows or is_unlike_a_patient)):
        return False
    raise _either(line, label, "a summary")


def _either(line: int, label: str, what: str) -> DataError:
    return DataError(
        f"Line {line} starts with {label[:40]!r}, and could be {what} or a patient. "
        f"Say --skip {line} to leave it out, or --keep {line}."
    )


def _is_numeric(series: Series) -> bool:
    return series.type in (INTEGER, FLOAT) and not series.missing().all()


def _has_label(series: Series, cell: str) -> bool:
    return cell in spelling.Places(series.categories)


def _agrees(stated: Decimal, exact: float) -> bool:
    """Whether the stated number is the exact one, rounded to the decimals that it has."""
    last_digit = 10.0 ** min(0, int(stated.as_tuple().exponent))
    return abs(float(stated) - exact) <= last_digit / 2 + abs(exact) * 1e-9
