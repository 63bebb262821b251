"""A node's rows as the step of an analysis sees them: as its part of the pooled table, so that its sums add up."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedmq.shared.algorithms.analysis import Call
from fedmq.shared.data.reader import compared_texts, respelled
from fedmq.shared.data.table import BOOLEAN, DATE, FLOAT, INTEGER, TEXT, Series, Table
from fedmq.shared.serde.messages import Column
from fedmq.shared.serde.tensors import Array


def as_pooled(table: Table, patients: Array, text: str, call: Call) -> Table:
    """With the cohort's columns and types, and with each label as an argument or a comparison spells it.

    Its identifier is the number of the row's patient, since a column could carry any more into statistics.
    """
    names = {column.name for column in call.columns}
    written = [*compared_texts(text), *(one for one in _texts(list(call.arguments.values())) if one not in names)]
    columns = {}
    for column in call.columns:
        series, own = table.columns.get(column.name) or _missing(column, table.rows), table.columns.own(column.name)
        columns[own] = series if own in table.paths else _typed(respelled(series, written), column.type)
    if table.identifier:
        columns[table.identifier] = Series(INTEGER, patients)
    return replace(table, columns=columns)


def _missing(column: Column, rows: int) -> Series:
    """For one that only other nodes have."""
    gap = {TEXT: -1, DATE: np.iinfo(np.int64).min}.get(column.type, np.nan)
    return Series(column.type, np.broadcast_to(gap, (rows, *column.shape)))


def _typed(series: Series, kind: str) -> Series:
    """Integers and booleans with gaps stay floats."""
    if series.type in (TEXT, DATE) or series.values.ndim > 1 or kind == BOOLEAN:
        return series
    is_whole = kind == INTEGER and (series.values.dtype.kind != "f" or (series.whole and not series.missing().any()))
    values = series.values.astype(np.int64 if is_whole else np.float64, copy=False)
    return replace(series, type=INTEGER if is_whole else FLOAT, values=values)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple | set):
        for inner in value.items() if isinstance(value, dict) else value:
            yield from _texts(inner)
