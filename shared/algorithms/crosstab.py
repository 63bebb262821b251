"""Tables of counts by label. A table with one small cell is refused whole, since its margins would give that away."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedmq.shared.algorithms.categories import Levels, categories
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, TableStep
from fedmq.shared.errors import DataError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import inert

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


def require_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise DataError(f"The table would have more than {MAX_CELLS:,} cells. Use `bins`, or broader categories.")


class Cells:
    """The rows and the patients in each cell of a table. `axes` has each row's place on each axis, or -1 for none."""

    def __init__(self, rows: Rows, axes: Sequence[Array], shape: Sequence[int]) -> None:
        require_size(size := math.prod(shape))
        listed = np.min(axes, axis=0) >= 0
        cells = np.zeros(listed.sum(), np.int64)
        for axis, length in zip(axes, shape, strict=True):
            cells = cells * length + axis[listed]
        self._listed, self._cells, self._patients = listed, cells, rows.patients[listed]
        self.rows = np.bincount(cells, minlength=size).reshape(shape)
        self.patients = self._patients.by_cell(cells, size).reshape(shape)
        self.unlisted = rows.patients[~listed].count()

    def patients_once(self, axis: int) -> Array:
        """Like `patients`, but a patient with rows at several places along this axis counts at only one of them."""
        if not self._patients.repeat:  # only for speed
            return self.patients
        stride = math.prod(self.rows.shape[axis + 1 :])
        elsewhere = self._cells - self._cells // stride % self.rows.shape[axis] * stride
        first = np.unique(self._patients.numbers * self.rows.size + elsewhere, return_index=True)[1]
        return np.bincount(self._cells[first], minlength=self.rows.size).reshape(self.rows.shape)

    def total(self, values: Array) -> Array:
        """The sum in each cell of a value for each row."""
        sums = np.bincount(self._cells, values[self._listed], self.rows.size)
        return sums.astype(np.float64).reshape(self.rows.shape)

    def require(self, gate: Gate, what: str, remedy: str) -> None:
        gate.require_cells(self.patients, what, remedy, unlisted=self.unlisted)


def crosstab(nodes: Nodes, a: str, b: str, by: str | None) -> pd.DataFrame:
    counts, [*groups, rows, columns] = _counts(nodes, [by, a, b] if by else [a, b])
    index = pd.MultiIndex.from_product([*groups, rows]) if by else rows
    return pd.DataFrame(counts.reshape(len(index), len(columns)), index, columns)


def value_counts(nodes: Nodes, column: str) -> pd.Series:
    counts, [index] = _counts(nodes, [column])
    return pd.Series(counts, index, name="count")


def _counts(nodes: Nodes, columns: list[str]) -> tuple[Array, list[pd.Index]]:
    levels = categories(nodes, columns, complete=columns).levels
    return nodes.sum(Crosstab(columns, levels))["counts"], [index_of(levels[column], column) for column in columns]


def index_of(labels: Iterable[object], name: str | None = None) -> pd.Index:
    """Every label and name in a result's DataFrame comes by way of this, since another member may have written it."""
    return pd.Index(list(map(inert, labels)), name=inert(name))
