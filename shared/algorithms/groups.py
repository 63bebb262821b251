"""What `by` and `weights` mean to a step, and the count of rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedmq.shared.algorithms.categories import few_labels
from fedmq.shared.algorithms.crosstab import Cells, index_of
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, TableStep
from fedmq.shared.data.spelling import Label
from fedmq.shared.errors import DataError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

MAX_GROUPS = 1_000


@dataclass(frozen=True)
class Grouping:
    """The labels of the column `by`, and the column of `weights`. A row that lacks either is in no group."""

    by: str | None = None
    groups: Sequence[Label] = ("",)
    weights: str | None = None

    def __post_init__(self) -> None:
        require(len(self.groups) <= MAX_GROUPS, "A step has too many groups.")

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.by, self.weights) if name]

    @property
    def index(self) -> pd.Index:
        return index_of(self.groups, self.by)

    def members(self, rows: Rows, gate: Gate) -> Rows:
        """The rows that are in some group, and have weight."""
        if not self.weights:
            return rows.present(*self.columns)
        rows = rows.complete(gate, *self.columns)
        return rows[has_weight(rows, self.weights, gate)]

    def numbered(self, rows: Rows) -> Array:
        return rows.numbered(self.by, self.groups) if self.by else np.zeros(len(rows), np.int64)

    def weights_of(self, rows: Rows) -> Array:
        return rows.numbers(self.weights) if self.weights else np.ones(len(rows))

    def split(self, rows: Rows, gate: Gate) -> list[Rows]:
        if not self.columns:
            return [rows]
        rows = self.members(rows, gate)
        numbers = self.numbered(rows)
        what = f"A group of {self.by!r}" if self.by else "The set of rows with a weight"
        Cells(rows, [numbers], [len(self.groups)]).require(gate, what, "Use broader groups, or `where`")
        groups = [rows[numbers == number] for number in range(len(self.groups))]
        if self.weights:
            classes = np.array([group.patients.magnitudes(self.weights_of(group))[0] for group in groups])
            gate.require_even(classes, f"a group's weights, {self.weights!r}", _TRIM)
        return groups

    def frame(self, figures: Array, index: pd.Index, columns: pd.Index) -> pd.DataFrame:
        """`figures` has a table for each group. With `by`, they stand one below the other."""
        index = pd.MultiIndex.from_product([self.index, index]) if self.by else index
        return pd.DataFrame(figures.reshape(len(index), len(columns)), index, columns)


ONE_GROUP = Grouping()
_TRIM = "Trim the weights, as in derive(weight='least(weight, 20)')"


def has_weight(rows: Rows, name: str, gate: Gate) -> Array:
    """A mask of the rows whose weight is not zero, once the weights have passed the gate.

    The number of these rows must have passed it before, since an error tells something of their values.
    """
    if ((weights := rows.numbers(name)) < 0).any():
        raise DataError(f"{name!r} has a negative value here, so it cannot be a weight.")
    gate.require_rarer_side(rows.patients.rarer_side(weights, gate), f"the weights {name!r}", "Leave them out")
    gate.require_even(rows.patients.magnitudes(weights), f"the weights {name!r}", _TRIM)
    return weights > 0


def grouping(nodes: Nodes, by: str | None, weights: str | None = None, complete: Sequence[str] = ()) -> Grouping:
    """The groups of the rows that also have a value in the `complete` columns."""
    columns = [name for name in (by, weights) if name is not None]
    nodes.schema.require(*columns)
    if by is None:
        return Grouping(weights=weights)
    if not (found := few_labels(nodes, by, [*columns, *complete], MAX_GROUPS)):
        raise DataError(f"{by!r} has more than {MAX_GROUPS:,} values. Derive broader groups from it.")
    if not found.levels[by] and not found.keeping_back:
        raise DataError(f"No row has a value in {by!r} and the other columns.")
    return Grouping(by, found.levels[by], weights)


@dataclass(frozen=True)
class CountRows(TableStep):
    name = "count"
    grouping: Grouping

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        return {"rows": np.array([len(group) for group in self.grouping.split(rows, gate)], np.int64)}


def count(nodes: Nodes, by: str | None) -> int | pd.Series:
    groups = grouping(nodes, by)
    rows = nodes.sum(CountRows(groups))["rows"]
    return pd.Series(rows, groups.index, name="count") if by else int(rows[0])
