"""Which of a node's rows meet a cohort's inclusion criteria."""

import operator
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import numpy as np

from fedmq.shared.data import zones
from fedmq.shared.data.spelling import Places
from fedmq.shared.data.split import split
from fedmq.shared.data.table import DATE, TEXT, Table
from fedmq.shared.errors import DataError, PolicyError
from fedmq.shared.serde.messages import Criterion, Selection, Side
from fedmq.shared.serde.tensors import Array

_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def included(table: Table, criteria: Sequence[Criterion]) -> Array:
    """A mask. A missing value meets no criterion."""
    kept = np.ones(table.rows, bool)
    for criterion in criteria:
        kept &= _meets(table, criterion)
    return kept


def selected(table: Table, selection: Selection, min_rows: int) -> Array:
    """A mask of the rows that meet the criteria and lie on the selection's side of the holdout."""
    kept = included(table, selection.where)
    if selection.side != Side.EVERY:
        sides = split(table, selection.holdout, selection.group, min_rows)
        kept[sides.held_out if selection.side == Side.TRAINING else sides.training] = False
    return kept


def require_impersonal(table: Table, name: str, consequence: str) -> None:
    table.require([name])
    own = table.columns.own(name)
    if own in (table.identifier, *table.paths):
        raise PolicyError(f"{name!r} identifies patients or files, so {consequence}.")
    if kind := table.unsettled.get(own):
        raise PolicyError(f"{name!r} looks like {kind}, so {consequence}.")


def _meets(table: Table, criterion: Criterion) -> Array:
    require_impersonal(table, criterion.column, "`where` cannot select by it")
    series, op = table.columns[criterion.column], criterion.op
    given: list[Any] = list(criterion.value) if isinstance(criterion.value, tuple) else [criterion.value]
    texts = [isinstance(value, str) for value in given]
    if series.values.ndim > 1 or not all(text == (series.type in (TEXT, DATE)) for text in texts):
        raise DataError(f"{criterion.column!r} is {series.type} here, and cannot be compared with {criterion.value!r}.")
    if series.type == TEXT:
        if op in _ORDER:
            raise DataError(f"{criterion.column!r} is text here, which has no order. Use ==, !=, in or not in.")
        numbers = Places(series.categories)
        given = [numbers.get(label, -2) for label in given]
    elif series.type == DATE:
        given = [_instant(text, series.zone, criterion.column) for text in given]
    meets = (
        _ORDER[op](series.values, given[0]) if op in _ORDER else np.isin(series.values, given) == (op in ("==", "in"))
    )
    return meets & ~series.missing()


def _instant(text: str, zone: str | None, column: str) -> int:
    """A date or a time as a column in that zone stores it. One without a zone is in the column's, as in pandas."""
    try:
        has_time = "T" in text or " " in text.strip()
        moment = datetime.fromisoformat(text) if has_time else np.datetime64(text, "us").item()
    except ValueError:
        moment = None
    if not isinstance(moment, datetime):
        raise DataError(f"{column!r} is a date. Write one as 2024-12-31, not {text!r}.")
    if moment.tzinfo and zone is None:
        raise DataError(
            f"{column!r} has no time zone here, so it cannot be compared with {text!r}. Leave the zone out."
        )
    if not moment.tzinfo and zone == zones.SEVERAL:
        raise DataError(f"{column!r} has several time zones here. Give one, as in 2024-12-31T00:00+01:00.")
    return zones.microseconds(moment, zone)
