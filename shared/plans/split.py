"""Which of a node's rows are held out. That depends on the data and the share alone, never on a seed."""

import numpy as np

from fedmq.shared import seeds
from fedmq.shared.errors import DataError, PolicyError
from fedmq.shared.serde.tensors import Array
from fedmq.shared.table import Table


def split(table: Table, holdout: float, group: str | None, min_rows: int = 1) -> tuple[Array, Array]:
    """The indices of the training rows and of the held-out rows, each in the table's order.

    Rows, or whole groups, are ranked by a hash, and the first are held out until the share is met as nearly as it
    can be. A group's hash is that of its value, so it keeps its side when the file is sorted anew.
    """
    rows = np.arange(table.rows)
    if not holdout:
        return rows, rows[:0]
    ranks = _scrambled(rows) if group is None else _group_ranks(table, group, rows)
    distinct, sizes = np.unique(ranks, return_counts=True)
    if len(distinct) < 2:
        what = f"values of {group!r}" if group else "rows"
        raise DataError(f"The dataset has fewer than two {what}, so none can be held out.")
    last = np.abs(np.cumsum(sizes)[:-1] - holdout * table.rows).argmin()
    held = ranks <= distinct[last]
    if group and len(distinct) < min_rows and min(held.sum(), (~held).sum()) < min_rows:
        raise PolicyError(f"{group!r} has so few values that splitting by it would single rows out (min_rows).")
    return rows[~held], rows[held]


def _group_ranks(table: Table, group: str, rows: Array) -> Array:
    table.require([group])
    series = table.columns[group]
    if series.values.ndim > 1:
        raise DataError(f"{group!r} has several values for each row, so it cannot be a group.")
    _, first, inverse = np.unique(series.values, return_index=True, return_inverse=True)
    names = [f"{value:.17g}" if isinstance(value, float) else str(value) for value in series.plain(first).tolist()]
    hashes = np.array([seeds.derive("group", name) for name in names], np.uint64)
    return np.where(series.missing(rows), _scrambled(rows), hashes[inverse])  # A row without a group stands alone.


def _scrambled(numbers: Array) -> Array:
    """The SplitMix64 finaliser (Steele et al. 2014), cut to the 63 bits that a group's hash has."""
    mixed = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return (mixed ^ (mixed >> np.uint64(31))) >> np.uint64(1)
