"""The first table of a study: summaries, histograms and cross-tabulations."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from fedmq.researcher.analytics.pool import Pool, names
from fedmq.shared import checks
from fedmq.shared.errors import ConfigError, DataError

Bins = int | Sequence[float]
_MAX_BINS = 10_000


def describe(pool: Pool, columns: str | Sequence[str] | None) -> pd.DataFrame:
    chosen = pool.numeric_columns() if columns is None else names(columns)
    count, missing, mean, squares = pool.moments(chosen)
    deviation = np.sqrt(squares / np.where(count > 1, count - 1, np.nan))
    return pd.DataFrame([count, missing, mean, deviation], ["count", "missing", "mean", "std"], chosen)


def histogram(pool: Pool, column: str, bins: Bins | None) -> pd.Series:
    if bins is None or not pool.is_numeric(column):
        return _cells(pool, [column]).rename("count")
    if isinstance(bins, Integral):
        low, high = usual_range(pool, column)
        edges = [-math.inf, *_steps(low, high, checked_count(bins))[1:-1], math.inf]
    else:
        edges = checked_edges(bins, least=2)
    counts = pool.sum("histogram", column=column, edges=edges)["counts"]
    return pd.Series(counts.round().astype(int), pd.IntervalIndex.from_breaks(edges, "left", column), name="count")


def crosstab(pool: Pool, a: str, b: str) -> pd.DataFrame:
    cells = _cells(pool, [a, b])
    table = cells.unstack(1, fill_value=0) if len(cells) else pd.DataFrame()
    return table.reindex(index=sorted(table.index), columns=sorted(table.columns))


def usual_range(pool: Pool, column: str) -> tuple[float, float]:
    """Two deviations around the mean. The true ends are single patients' values, so nodes do not give them."""
    [count], _, [mean], [squares] = pool.moments([column])
    if not count:
        raise DataError(f"No node has a value in {column!r}.")
    deviation = math.sqrt(squares / count) or 0.5
    return mean - 2 * deviation, mean + 2 * deviation


def checked_count(bins: Any) -> int:
    checks.number("bins", bins, lambda n: 1 <= n <= _MAX_BINS, f"from 1 to {_MAX_BINS:,}, or the edges")
    return int(bins)


def checked_edges(bins: Any, least: int) -> list[float]:
    try:
        edges = [float(edge) for edge in bins]
    except (TypeError, ValueError):
        edges = []
    if not least <= len(edges) <= _MAX_BINS + 1 or not (np.diff(edges) > 0).all():
        raise ConfigError(f"bins must be a count, or the bins' edges in rising order, not {bins!r}.")
    return edges


def _steps(low: float, high: float, count: int) -> list[float]:
    digits = 1 - math.floor(math.log10((high - low) / count))
    return [round(float(edge), digits) for edge in np.linspace(low, high, count + 1)]


def time_edges(pool: Pool, column: str, bins: Bins) -> list[float]:
    """The ends of the bins. A first edge at 0 only says where the first bin begins."""
    edges = (
        _steps(0, usual_range(pool, column)[1], checked_count(bins))
        if isinstance(bins, Integral)
        else checked_edges(bins, 1)
    )
    return edges[1:] if edges[0] <= 0 and len(edges) > 1 else edges


def _cells(pool: Pool, columns: list[str]) -> pd.Series:
    for column in columns:
        pool.types(column)
    cells = pool.sum("crosstab", columns=columns)["cells"]
    for at, column in enumerate(columns):
        pool.labels(column, (key[at] for key in cells))
    keys = sorted(cells)
    index = pd.MultiIndex.from_tuples(keys, names=columns)
    return pd.Series([cells[key] for key in keys], index if len(columns) > 1 else index.get_level_values(0), np.int64)
