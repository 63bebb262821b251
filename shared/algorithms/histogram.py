"""Counts in bins."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import pandas as pd

from fedmq.shared import checks
from fedmq.shared.algorithms.crosstab import Cells, crosstab, index_of, value_counts
from fedmq.shared.algorithms.describe import usual_range
from fedmq.shared.algorithms.groups import ONE_GROUP, Grouping, grouping
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, TableStep, Vector
from fedmq.shared.errors import ConfigError
from fedmq.shared.privacy.gate import Gate

Bins = int | Sequence[float]
_MAX_BINS = 10_000


@dataclass(frozen=True)
class Histogram(TableStep):
    """As in NumPy, a bin has its left edge, and the last also its right one."""

    name = "histogram"
    column: str
    edges: Vector
    grouping: Grouping = ONE_GROUP

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        rows = rows.complete(gate, self.column, *self.grouping.columns)
        values, size = rows.numbers(self.column), len(self.edges)
        # The rows outside the bins are a cell too, here the first: anyone can subtract.
        bins = (np.searchsorted(self.edges, values, side="right") - (values == self.edges[-1])) % size
        cells = Cells(rows, [bins, self.grouping.numbered(rows)], [size, len(self.grouping.groups)])
        cells.require(gate, "A bin, or what lies outside them,", "Use wider `bins`")
        return {"counts": cells.rows[1:]}


def histogram(nodes: Nodes, column: str, bins: Bins | None, by: str | None) -> pd.Series | pd.DataFrame:
    if bins is None or not nodes.schema.is_numeric(column):
        return crosstab(nodes, column, by, None) if by else value_counts(nodes, column)
    if isinstance(bins, Integral):
        count = checked_count(bins)
        edges = [-math.inf, *round_steps(*usual_range(nodes, column), count)[1:-1], math.inf]
    else:
        edges = checked_edges(bins, least=2)
    groups = grouping(nodes, by)
    counts, index = nodes.sum(Histogram(column, np.array(edges), groups))["counts"], _intervals(edges, column)
    return pd.DataFrame(counts, index, groups.index) if by else pd.Series(counts[:, 0], index, name="count")


def _intervals(edges: list[float], column: str) -> pd.Index:
    intervals = list(pd.IntervalIndex.from_breaks(edges, "left"))
    if math.isfinite(edges[-1]):
        intervals[-1] = pd.Interval(edges[-2], edges[-1], "both")
    return index_of(intervals, column)


def checked_count(bins: Integral) -> int:
    checks.number("bins", bins, lambda n: 1 <= n <= _MAX_BINS, f"from 1 to {_MAX_BINS:,}, or the edges")
    return int(bins)


def checked_edges(bins: Bins, least: int) -> list[float]:
    try:
        edges = [float(edge) for edge in bins]  # type: ignore[union-attr]
    except (TypeError, ValueError):
        edges = []
    if len(edges) > _MAX_BINS + 1:
        raise ConfigError(f"There can be at most {_MAX_BINS:,} bins, and these are {len(edges):,} edges.")
    if len(edges) < least or not (np.diff(edges) > 0).all():
        raise ConfigError(f"bins must be a count, or the bins' edges in rising order, not {reprlib.repr(bins)}.")
    return edges


def round_steps(low: float, high: float, count: int) -> list[float]:
    digits = 1 - math.floor(math.log10((high - low) / count))
    return [round(float(edge), digits) for edge in np.linspace(low, high, count + 1)]
