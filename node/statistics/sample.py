"""The rows that a statistic is about, and the owner's thresholds on what may be said of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmq.shared.data.spelling import Spelled
from fedmq.shared.data.table import BOOLEAN, DATE, INTEGER, TEXT, Series, Table
from fedmq.shared.errors import DataError, PolicyError
from fedmq.shared.serde.tensors import Array

OR_SECURE = "or pass secure=True"


@dataclass(frozen=True)
class Sample:
    """`min_rows` and `min_cell` are 1 where a secure sum is exempt from them."""

    table: Table
    rows: Array
    min_rows: int
    min_cell: int
    rows_per_parameter: int

    def series(self, name: str) -> Series:
        self.table.require([name])
        if self.table.columns.own(name) in (self.table.identifier, *self.table.paths):
            raise PolicyError(f"{name!r} identifies patients or files, so there are no statistics of it.")
        if kind := self.table.unsettled.get(self.table.columns.own(name)):
            raise PolicyError(f"{name!r} looks like {kind}, so there are no statistics of it.")
        if (series := self.table.columns[name]).values.ndim > 1:
            raise DataError(f"{name!r} has several values for each row.")
        return series

    def complete(self, names: Sequence[str]) -> Array:
        """The rows that have a value in all of these columns. There may be none, but not just a few."""
        rows = self.rows
        for name in names:
            rows = rows[~self.series(name).missing(rows)]
        if 0 < len(rows) < self.min_rows:
            raise PolicyError(
                f"Fewer rows than its min_rows, {self.min_rows}, have a value in {', '.join(map(repr, names))}. "
                f"Leave out a column or this node, {OR_SECURE}."
            )
        return rows

    def numbers(self, name: str, rows: Array) -> Array:
        if (series := self.series(name)).type in (TEXT, DATE):
            raise DataError(f"{name!r} is {series.type} here, and numbers are needed.")
        if not np.isfinite(values := series.values[rows].astype(np.float64)).all():
            raise DataError(f"{name!r} has an infinite value here.")
        return values

    def flags(self, name: str, rows: Array) -> Array:
        if not np.isin(values := self.numbers(name, rows), (0, 1)).all():
            raise DataError(f"{name!r} must hold only 0 and 1, or true and false.")
        return values

    def labels(self, name: str, rows: Array) -> tuple[Array, list[Any]]:
        """A number for each row, and the label of each number."""
        series = self.series(name)
        distinct, codes = np.unique(series.values[rows], return_inverse=True)
        if series.type in (TEXT, DATE):
            plain = Series(series.type, distinct, series.labels).plain(np.arange(len(distinct)))
            return codes, [str(label).removesuffix("T00:00:00.000000") for label in plain]
        return codes, distinct.astype({INTEGER: np.int64, BOOLEAN: bool}.get(series.type, np.float64)).tolist()

    def numbered(self, name: str, rows: Array, agreed: Sequence[Any]) -> Array:
        codes, labels = self.labels(name, rows)
        numbers = Spelled({label: number for number, label in enumerate(agreed)})
        if not all(label in numbers for label in labels):
            raise DataError(f"{name!r} has a category here that the request does not list.")
        return np.array([numbers[label] for label in labels], np.int64)[codes]

    def require_cells(self, counts: Any, what: str, remedy: str) -> None:
        """The refusal names no cell, since that would be the disclosure."""
        if any(0 < count < self.min_cell for count in counts):
            raise PolicyError(f"{what} has fewer rows than its min_cell, {self.min_cell}. {remedy}, {OR_SECURE}.")
