"""What stands below a table and is no patient: totals, other summaries, and remarks."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedmq.node.datasets.sources.cells import Row, is_number, trimmed
from fedmq.node.state.reading import Notes
from fedmq.shared.data.table import FLOAT, INTEGER, Table
from fedmq.shared.serde.tensors import Array

_TAIL = 20  # rows that are looked at
_SUMMARY = re.compile(
    r"((grand )?totals?|sum|summe|gesamt|totale|totaal|mean|average|moyenne|mittelwert|promedio)\s*(\(n ?=.*\))?\s*:?",
    re.IGNORECASE,
)
# These could be names or codes, so they count only below a line that `_SUMMARY` matches.
_FURTHER = re.compile(
    r"(s\.?d\.?|std\.?( ?dev\.?)?|sem?|median|iqr|min(imum)?|max(imum)?|n|count|range)\s*:?", re.IGNORECASE
)
_REMARK = re.compile(
    r"[#*]|(sources?|notes?|quelle|exported|generated|created|page)\b|\(?\d+ (rows?|records?)\b", re.IGNORECASE
)


def without(rows: Iterator[Row], width: int, notes: Notes) -> Iterator[Row]:
    """The rows, without the totals and remarks at their end. `width` is the number of columns."""
    tail = list(itertools.islice(rows, _TAIL))
    for row in rows:
        tail.append(row)
        yield tail.pop(0)
    while tail and width > 1 and (kind := _kind_of_last([(line, trimmed(cells)) for line, cells in tail])):
        notes.append(f"Line {tail.pop()[0]} is {kind}, and is left out.")
    yield from tail


def without_bare_total(table: Table, lines: Array, notes: Notes) -> Table:
    """The table without its last row, if that has no label and its numbers are the sums of their columns."""
    first, *others = table.columns.values()
    if table.rows < 10:
        return table
    unlabelled_rows = np.flatnonzero(first.missing(np.arange(table.rows))).tolist()
    if unlabelled_rows != [table.rows - 1]:
        return table
    numbers = [one.values for one in others if one.type in (INTEGER, FLOAT) and not np.isnan(one.values[-1])]
    adds_up = all(np.isclose(np.nansum(values[:-1]), values[-1], atol=0) for values in numbers)
    if not adds_up or not any((values > 0).sum() > 9 and not (values < 0).any() for values in numbers):
        return table
    notes.append(f"Line {lines[-1]} is a total, and is left out.")
    return replace(table, columns={name: replace(one, values=one.values[:-1]) for name, one in table.columns.items()})


def _kind_of_last(tail: list[Row]) -> str | None:
    """Whether the last row is "a total" or "a remark". None if it is part of the table."""
    # A row's lead is its first cell that is not empty.
    *leads, lead = (next(filter(None, cells)) for _, cells in tail)
    above = next(itertools.dropwhile(_FURTHER.fullmatch, reversed(leads)), "")
    summarises = _SUMMARY.fullmatch(lead) or (_FURTHER.fullmatch(lead) and _SUMMARY.fullmatch(above))
    if summarises and not any(lead in cells for _, cells in tail[:-1]):
        return "a total"
    # The number of rows at the end that have a single cell.
    alone = len(list(itertools.takewhile(lambda row: len(row[1]) == 1, reversed(tail))))
    if not alone or is_number(lead):
        return None
    body = tail[:-alone]
    double_spaced = len(body) > 1 and tail[1][0] - tail[0][0] > 1
    usual_gap = 2 if double_spaced else 1
    set_off = body and tail[-alone][0] - body[-1][0] > usual_gap
    is_sentence = body and len(lead.split()) > 2 and not any(" " in cells[0] for _, cells in body)
    return "a remark" if _REMARK.match(lead) or set_off or is_sentence else None
