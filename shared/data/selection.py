"""Which of a node's rows meet a cohort's inclusion criteria."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedmq.shared.data.spelling import Spelled
from fedmq.shared.data.table import DATE, TEXT, Table
from fedmq.shared.errors import DataError, PolicyError
from fedmq.shared.serde.messages import Criterion
from fedmq.shared.serde.tensors import Array

_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def included(table: Table, criteria: Sequence[Criterion], min_rows: int) -> Array:
    """A mask. A missing value meets no criterion."""
    kept = np.ones(table.rows, bool)
    for criterion in criteria:
        kept &= _meets(table, criterion)
    # Comparing with the whole dataset would show the rows that are left out, so they must be many too.
    if criteria and (kept.sum() < min_rows or 0 < (~kept).sum() < min_rows):
        raise PolicyError(
            f"`where` must keep at least {min_rows} rows here (min_rows), and leave out none or as many. "
            "Change the criterion, or leave this node out."
        )
    return kept


def _meets(table: Table, criterion: Criterion) -> Array:
    table.require([criterion.column])
    series, op = table.columns[criterion.column], criterion.op
    given: list[Any] = list(criterion.value) if isinstance(criterion.value, tuple) else [criterion.value]
    texts = [isinstance(value, str) for value in given]
    if series.values.ndim > 1 or not all(text == (series.type in (TEXT, DATE)) for text in texts):
        raise DataError(f"{criterion.column!r} is {series.type} here, and cannot be compared with {criterion.value!r}.")
    if series.type == TEXT:
        if op in _ORDER:
            raise DataError(f"{criterion.column!r} is text here, which has no order. Use ==, !=, in or not in.")
        numbers = Spelled({label: number for number, label in enumerate(series.categories)})
        given = [numbers.get(label, -2) for label in given]
    elif series.type == DATE:
        try:
            given = list(np.array(given, "datetime64[us]").view(np.int64))
        except ValueError:
            raise DataError(
                f"{criterion.column!r} is a date. Write one as 2024-12-31, not {criterion.value!r}."
            ) from None
    meets = (
        _ORDER[op](series.values, given[0]) if op in _ORDER else np.isin(series.values, given) == (op in ("==", "in"))
    )
    return meets & ~series.missing(np.arange(table.rows))
