"""Counts in bins."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import pandas as pd

from fedmq.shared import checks
from fedmq.shared.algorithms.crosstab import value_counts
from fedmq.shared.algorithms.describe import usual_range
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

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        rows = rows.complete(gate, self.column)
        values, size = rows.numbers(self.column), len(self.edges)
        # The rows outside the bins are a cell too, here the first: anyone can subtract.
        cells = (np.searchsorted(self.edges, values, side="right") - (values == self.edges[-1])) % size
        gate.require_cells(rows.patients.by_cell(cells, size), "A bin, or what lies outside them,", "Use wider `bins`")
        return {"counts": np.bincount(cells, minlength=size)[1:]}


def histogram(nodes: Nodes, column: str, bins: Bins | None) -> pd.Series:
    if bins is None or not nodes.schema.is_numeric(column):
        return value_counts(nodes, column)
    if isinstance(bins, Integral):
        count = checked_count(bins)
        edges = [-math.inf, *round_steps(*usual_range(nodes, column), count)[1:-1], math.inf]
    else:
        edges = checked_edges(bins, least=2)
    counts = nodes.sum(Histogram(column, np.array(edges)))["counts"]
    return pd.Series(counts, pd.IntervalIndex.from_breaks(edges, "left", column), name="count")


def checked_count(bins: Integral) -> int:
    checks.number("bins", bins, lambda n: 1 <= n <= _MAX_BINS, f"from 1 to {_MAX_BINS:,}, or the edges")
    return int(bins)


def checked_edges(bins: Bins, least: int) -> list[float]:
    try:
        edges = [float(edge) for edge in bins]  # type: ignore[union-attr]
    except (TypeError, ValueError):
        edges = []
    if not least <= len(edges) <= _MAX_BINS + 1 or not (np.diff(edges) > 0).all():
        raise ConfigError(f"bins must be a count, or the bins' edges in rising order, not {bins!r}.")
    return edges


def round_steps(low: float, high: float, count: int) -> list[float]:
    digits = 1 - math.floor(math.log10((high - low) / count))
    return [round(float(edge), digits) for edge in np.linspace(low, high, count + 1)]
