"""What an owner is shown when a dataset is read again."""

from collections.abc import Collection, Sequence

import numpy as np

from fedmq.shared.data import spelling
from fedmq.shared.data.table import FLOAT, INTEGER, TEXT, Series, Table
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import counted


def in_outline(before: Table, now: Table) -> list[str]:
    """The rows, the columns and their types. This names no value, so it may be kept once the earlier table is gone."""
    found = [f"It had {counted(before.rows, 'row')}, and now has {now.rows:,}."] if before.rows != now.rows else []
    for name in dict.fromkeys([*before.columns, *now.columns]):
        old, new = (table.columns[name].type if name in table.columns else "absent" for table in (before, now))
        if old != new:
            found.append(f"The column {name!r} was {old}, and is now {new}.")
    if before.shape != now.shape:
        found.append(f"The images had the shape {_times(before.shape)}, and now have {_times(now.shape)}.")
    return found


def in_values(before: Table, now: Table, without: Collection[str | None]) -> list[str]:
    """For two readings of one file: how many cells of each column differ, and the first of them."""
    found = []
    for name in before.columns if before.rows == now.rows else ():
        if name in without or name not in now.columns:
            continue
        old, new = before.columns[name], now.columns[name]
        if len(rows := np.flatnonzero(_differing(old, new))):
            found.append(
                f"{name!r} differs in {counted(len(rows), 'row')}. "
                f"Row {rows[0] + 1} was {_shown(old, rows[0])}, and is now {_shown(new, rows[0])}."
            )
    return found


def _times(shape: Sequence[int]) -> str:
    return " × ".join(map(str, shape)) or "none"


def _differing(old: Series, new: Series) -> Array:
    if old.type != new.type and {old.type, new.type} != {INTEGER, FLOAT}:
        return ~(old.missing() & new.missing())
    if old.type == TEXT:
        places = {spelling.plain(label): place for place, label in enumerate(old.categories)}
        codes = np.array([*(places.get(spelling.plain(label), -2) for label in new.categories), -1])
        return codes[new.values] != old.values
    differs = (old.values != new.values) & ~(old.missing() & new.missing())
    return differs.reshape(len(differs), -1).any(axis=1) if differs.ndim > 1 and len(differs) else differs


def _shown(series: Series, row: int) -> str:
    rows = np.array([row])
    if series.values.ndim > 1:
        return "an array"
    if series.missing(rows)[0]:
        return "missing"
    [value] = series.plain(rows).tolist()
    if series.type == TEXT:
        return repr(value[:40])
    return f"{value} UTC" if series.zone else str(value)
