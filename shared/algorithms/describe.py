"""Counts, means and standard deviations, in two passes, so that large values with a small spread lose nothing."""

import math
from collections.abc import Sequence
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


def describe(nodes: Nodes, columns: Names | None) -> pd.DataFrame:
    """A column that the thresholds withhold is NaN throughout, and is listed in the frame's `attrs["withheld"]`."""
    chosen = nodes.schema.numeric_columns() if columns is None else names(columns)
    table = moments(nodes, chosen)
    table.loc["std"] = np.sqrt(table.loc["squares"] / (table.loc["count"] - 1).where(table.loc["count"] > 1))
    table = table.drop("squares")
    table.attrs["withheld"] = withheld(table)
    return table


def moments(nodes: Nodes, columns: Sequence[str]) -> pd.DataFrame:
    """The count, missing, mean, and squares around that mean, of each column."""
    nodes.schema.require(*columns)
    centres = np.zeros(len(columns))
    with np.errstate(all="ignore"):
        for _ in range(2):
            sums = nodes.sum(Moments(list(columns), centres))
            (count, missing), (total, squares) = sums["sizes"], sums["moments"]
            shift = total / count
            means = centres + shift
            centres = np.nan_to_num(means)
    figures = np.array([count, missing, means, np.maximum(squares - count * shift**2, 0)])
    figures[:, sums["withheld"] > 0] = np.nan
    return pd.DataFrame(figures, ["count", "missing", "mean", "squares"], list(columns))


def withheld(table: pd.DataFrame) -> list[str]:
    return table.columns[table.loc["count"].isna()].tolist()


def require_released(table: pd.DataFrame, remedy: str) -> None:
    if columns := withheld(table):
        raise PolicyError(
            f"The mean of {listed(map(repr, columns))} is withheld: fewer patients than min_rows have a value there, "
            f"or fewer than min_cell differ from the rest. {remedy}."
        )


def usual_range(nodes: Nodes, column: str) -> tuple[float, float]:
    """Two deviations around the mean. The true ends are single patients' values, so nodes do not give them."""
    require_released(table := moments(nodes, [column]), "Give the edges, as `bins`")
    count, _, mean, squares = table[column]
    if not count:
        raise DataError(f"No node has a value in {column!r}.")
    deviation = math.sqrt(squares / count) or 0.5
    return mean - 2 * deviation, mean + 2 * deviation
