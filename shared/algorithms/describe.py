"""Counts, means and standard deviations, in two passes, so that large values with a small spread lose nothing."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, TableStep, Vector
from fedmq.shared.data.schema import Names, names
from fedmq.shared.errors import DataError, PolicyError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.text import listed


@dataclass(frozen=True)
class Moments(TableStep):
    """For each column: its values, its gaps, and the sum and the squares around its centre. Or else it is withheld."""

    name = "moments"
    columns: Sequence[str]
    centres: Vector

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        counts = np.zeros((3, len(self.columns)), np.int64)
        sizes, moments = np.zeros((2, len(self.columns)), np.int64), np.zeros((2, len(self.columns)))
        for at, column in enumerate(self.columns):
            present = rows.present(column)
            values = present.numbers(column)
            counts[:, at] = present.patients.count(), *present.patients.rarer_side(values, gate)
            deviations = values - self.centres[at]
            sizes[:, at] = len(present), len(rows) - len(present)
            moments[:, at] = deviations.sum(), deviations @ deviations
        allowed = gate.passes(counts, lambda counts: gate.fit_for_sums(counts[0]) & gate.fit_for_means(counts[1:]))
        return {"sizes": sizes * allowed, "moments": np.where(allowed, moments, 0.0), "withheld": ~allowed}


@dataclass(frozen=True)
class Summary:
    """Of one column. `squares` is the sum of squared differences from the mean."""

    count: int
    missing: int
    mean: float
    squares: float

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / (self.count - 1)) if self.count > 1 else math.nan


def describe(nodes: Nodes, columns: Names | None) -> pd.DataFrame:
    """A column that the thresholds withhold is NaN throughout, and is listed in the frame's `attrs["withheld"]`."""
    chosen = nodes.schema.numeric_columns() if columns is None else names(columns)
    found = summaries(nodes, chosen)
    figures = np.full((4, len(chosen)), np.nan)
    for at, column in enumerate(chosen):
        if summary := found.get(column):
            figures[:, at] = summary.count, summary.missing, summary.mean, summary.deviation
    table = pd.DataFrame(figures, ["count", "missing", "mean", "std"], list(chosen))
    table.attrs["withheld"] = [column for column in chosen if column not in found]
    return table


def summaries(nodes: Nodes, columns: Sequence[str]) -> dict[str, Summary]:
    """Of those columns that the thresholds do not withhold."""
    nodes.schema.require(*columns)
    centres = np.zeros(len(columns))
    with np.errstate(all="ignore"):
        for _ in range(2):
            sums = nodes.sum(Moments(list(columns), centres))
            (count, missing), (total, squares) = sums["sizes"], sums["moments"]
            shift = total / count
            means = centres + shift
            centres = np.nan_to_num(means)
    squares = np.maximum(squares - count * shift**2, 0)
    found = map(Summary, count.tolist(), missing.tolist(), means.tolist(), squares.tolist())
    return {column: one for column, one, withheld in zip(columns, found, sums["withheld"], strict=True) if not withheld}


def require_released(columns: Iterable[str], found: Mapping[str, Summary], remedy: str) -> None:
    if withheld := [column for column in columns if column not in found]:
        raise PolicyError(
            f"The mean of {listed(map(repr, withheld))} is withheld: fewer patients than min_rows have a value there, "
            f"or fewer than min_cell differ from the rest. {remedy}."
        )


def usual_range(nodes: Nodes, column: str) -> tuple[float, float]:
    """Two deviations around the mean. The true ends are single patients' values, so nodes do not give them."""
    require_released([column], found := summaries(nodes, [column]), "Give the edges, as `bins`")
    summary = found[column]
    if not summary.count:
        raise DataError(f"No node has a value in {column!r}.")
    deviation = math.sqrt(summary.squares / summary.count) or 0.5
    return summary.mean - 2 * deviation, summary.mean + 2 * deviation
