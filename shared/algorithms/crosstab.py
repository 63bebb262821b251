"""Tables of counts by label. A table with one small cell is refused whole, since its margins would give that away."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedmq.shared.algorithms.categories import Levels, categories
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, TableStep
from fedmq.shared.errors import DataError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

MAX_CELLS = 1_000_000


@dataclass(frozen=True)
class Crosstab(TableStep):
    name = "crosstab"
    columns: Sequence[str]
    levels: Levels

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        rows = rows.complete(gate, *self.columns)
        axes = [rows.numbered(column, self.levels[column]) for column in self.columns]
        table = Cells(rows, axes, [len(self.levels[column]) for column in self.columns])
        table.require(gate, f"A cell of {' by '.join(self.columns)}", "Use broader categories, or `where`")
        return {"counts": table.rows}


class Cells:
    """The rows and the patients in each cell of a table. `axes` has each row's place on each axis, or -1 for none."""

    def __init__(self, rows: Rows, axes: Sequence[Array], shape: Sequence[int]) -> None:
        if (size := math.prod(shape)) > MAX_CELLS:
            raise DataError(f"The table would have more than {MAX_CELLS:,} cells. Use `bins`, or broader categories.")
        listed = np.min(axes, axis=0) >= 0
        cells = np.zeros(listed.sum(), np.int64)
        for axis, length in zip(axes, shape, strict=True):
            cells = cells * length + axis[listed]
        self.rows = np.bincount(cells, minlength=size).reshape(shape)
        self.patients = rows.patients[listed].by_cell(cells, size).reshape(shape)
        self.unlisted = rows.patients[~listed].count()

    def require(self, gate: Gate, what: str, remedy: str) -> None:
        gate.require_cells(self.patients, what, remedy, unlisted=self.unlisted)


def crosstab(nodes: Nodes, a: str, b: str) -> pd.DataFrame:
    levels = categories(nodes, [a, b], complete=[a, b]).levels
    counts = nodes.sum(Crosstab([a, b], levels))["counts"]
    return pd.DataFrame(counts, pd.Index(levels[a], name=a), pd.Index(levels[b], name=b))


def value_counts(nodes: Nodes, column: str) -> pd.Series:
    levels = categories(nodes, [column]).levels
    return pd.Series(
        nodes.sum(Crosstab([column], levels))["counts"], pd.Index(levels[column], name=column), name="count"
    )
