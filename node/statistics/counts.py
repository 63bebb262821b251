"""Moments, and tables of counts. A Counter's keys are tuples of labels, and it leaves out the empty cells."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedmq.node.statistics.sample import OR_SECURE, Sample
from fedmq.shared.errors import DataError, PolicyError
from fedmq.shared.serde.tensors import Array

MAX_CELLS = 200_000


def moments(sample: Sample, columns: Sequence[str], centres: Sequence[float]) -> dict[str, Any]:
    """Around `centres`. Asked again around the pooled means, the squares lose nothing to large values."""
    sums = np.zeros((4, len(columns)))
    for at, (name, centre) in enumerate(zip(columns, centres, strict=True)):
        values = sample.numbers(name, sample.complete([name])) - centre
        sums[:, at] = len(values), len(sample.rows) - len(values), values.sum(), values @ values
    return dict(zip(("count", "missing", "sum", "squares"), sums, strict=True))


def histogram(sample: Sample, column: str, edges: Sequence[float]) -> dict[str, Any]:
    values = sample.numbers(column, sample.complete([column]))
    counts = np.histogram(values, edges)[0]
    # The rows outside the bins are a cell too: anyone can subtract.
    sample.require_cells([*counts, len(values) - counts.sum()], "A bin, or what lies outside them,", "Use wider `bins`")
    return {"counts": counts.astype(np.float64)}


def crosstab(sample: Sample, columns: Sequence[str]) -> dict[str, Any]:
    rows = sample.complete(columns)
    cells = _counted([sample.labels(name, rows) for name in columns])
    sample.require_cells(cells.values(), f"A cell of {' by '.join(columns)}", "Use broader categories, or `where`")
    return {"cells": cells}


def categories(sample: Sample, columns: Sequence[str], complete: Sequence[str]) -> dict[str, Any]:
    """Names without counts. One that too few rows bear is kept back."""
    found = Counter[tuple[Any, ...]]()
    for name in columns:
        cells = _counted([sample.labels(name, sample.complete(complete or [name]))])
        found.update((name, label) for (label,), count in cells.items() if count >= sample.min_cell)
    return {"cells": found}


def survival(sample: Sample, time: str, event: str, by: str | None, edges: Sequence[float] | None) -> dict[str, Any]:
    """Cells of (group, time, event). A time moves up to the end of its bin, and one past the last is censored there."""
    if edges is None and sample.min_cell > 1:
        raise PolicyError(f"An exact curve has cells of one patient, below its min_cell. Give `bins`, {OR_SECURE}.")
    rows = sample.complete([time, event, *filter(None, [by])])
    times, events = sample.numbers(time, rows), sample.flags(event, rows)
    if (times < 0).any():
        raise DataError(f"{time!r} has a negative time here.")
    if edges is not None:
        events = events * (times <= edges[-1])
        times = np.array(edges, np.float64)[np.minimum(np.searchsorted(edges, times), len(edges) - 1)]
    distinct, codes = np.unique(times, return_inverse=True)
    groups = sample.labels(by, rows) if by else (np.zeros(len(rows), np.int64), [""])
    cells = _counted([groups, (codes, distinct.tolist()), (events.astype(np.int64), [0, 1])])
    sample.require_cells(cells.values(), "A bin's count of events or of censored rows", "Use wider `bins`")
    return {"cells": cells, "dropped": np.array([len(sample.rows) - len(rows)], np.float64)}


def _counted(columns: Sequence[tuple[Array, list[Any]]]) -> Counter[tuple[Any, ...]]:
    cells, counts = np.unique(np.column_stack([codes for codes, _ in columns]), axis=0, return_counts=True)
    if len(cells) > MAX_CELLS:
        raise DataError(f"The table would have more than {MAX_CELLS:,} cells. Use `bins`, or broader categories.")
    keys = (tuple(labels[code] for code, (_, labels) in zip(cell, columns, strict=True)) for cell in cells.tolist())
    return Counter(dict(zip(keys, counts.tolist(), strict=True)))
