"""The rows that a step is about, as columns of numbers and labels, and as counts of patients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedmq.shared.data.selection import require_impersonal
from fedmq.shared.data.spelling import Label, Places
from fedmq.shared.data.table import BOOLEAN, DATE, INTEGER, TEXT, Series, Table
from fedmq.shared.errors import DataError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array


@dataclass(frozen=True)
class Patients:
    """Whose each row is, as a number. Unless some `repeat`, each row is another patient's."""

    numbers: Array
    repeat: bool

    @classmethod
    def of(cls, numbers: Array) -> "Patients":
        return cls(numbers, bool(len(numbers)) and np.bincount(numbers).max() > 1)

    def __getitem__(self, rows: Array | slice) -> "Patients":
        return Patients(self.numbers[rows], self.repeat)

    def spread_over(self, size: int) -> "Patients":
        """For `size` rows that a plan has made of these. It is taken to keep their order, and to treat all alike."""
        if size == len(self.numbers):
            return self
        return Patients.of(self.numbers[np.arange(size) * len(self.numbers) // max(size, 1)])

    def count(self) -> int:
        return len(np.unique(self.numbers) if self.repeat else self.numbers)

    def by_cell(self, cells: Array, size: int) -> Array:
        """The patients in each of `size` cells, given each row's cell."""
        if self.repeat and size:
            cells = np.unique(self.numbers.astype(np.int64) * size + cells) % size
        return np.bincount(cells, minlength=size)

    def rarer_side(self, values: Array, gate: Gate) -> Array:
        distinct, codes = np.unique(values, return_inverse=True)
        by_value = self.by_cell(codes, len(distinct))
        unusual = self[codes != by_value.argmax()].count() if len(distinct) else 0
        return gate.rarer_side(by_value, unusual)

    def largest(self, values: Array) -> Array:
        """Each patient's largest value."""
        if not self.repeat:
            return values
        order = np.argsort(values)[::-1]
        return values[order][np.unique(self.numbers[order], return_index=True)[1]]


@dataclass(frozen=True)
class Rows:
    """Some rows of a table. A step may read any column but those that identify patients or files."""

    table: Table
    indices: Array
    patients: Patients

    def __len__(self) -> int:
        return len(self.indices)

    def present(self, *names: str) -> "Rows":
        """The rows that have a value in all of these columns."""
        kept = np.ones(len(self), bool)
        for name in names:
            kept &= ~self._series(name).missing(self.indices)
        return replace(self, indices=self.indices[kept], patients=self.patients[kept])

    def complete(self, gate: Gate, *names: str) -> "Rows":
        """Like `present`. There may be no such patients, but not just a few."""
        rows = self.present(*names)
        gate.require(
            rows.patients.count(),
            gate.fit_for_sums,
            f"Fewer patients than its min_rows, {gate.thresholds.min_rows}, have a value in "
            f"{', '.join(map(repr, names))}. Leave out a column or this node.",
        )
        return rows

    def numbers(self, name: str) -> Array:
        if (series := self._series(name)).type in (TEXT, DATE):
            raise DataError(f"{name!r} is {series.type} here, and numbers are needed.")
        if not np.isfinite(values := series.values[self.indices].astype(np.float64)).all():
            raise DataError(f"{name!r} has an infinite value here.")
        return values

    def flags(self, name: str) -> Array:
        if not np.isin(values := self.numbers(name), (0, 1)).all():
            raise DataError(f"{name!r} must hold only 0 and 1, or true and false.")
        return values

    def labels(self, name: str) -> tuple[Array, list[Label]]:
        """A number for each row, and the label of each number."""
        series = self._series(name)
        distinct, codes = np.unique(series.values[self.indices], return_inverse=True)
        if series.type in (TEXT, DATE):
            plain = Series(series.type, distinct, series.labels).plain(np.arange(len(distinct)))
            return codes, [str(label).removesuffix("T00:00:00.000000") for label in plain]
        return codes, distinct.astype({INTEGER: np.int64, BOOLEAN: bool}.get(series.type, np.float64)).tolist()

    def numbered(self, name: str, levels: Sequence[Label]) -> Array:
        """Each row's place among the labels that the nodes have agreed on, or -1 if its own is not among them."""
        codes, labels = self.labels(name)
        numbers = Places(levels)
        return np.array([numbers.get(label, -1) for label in labels], np.int64)[codes]

    def _series(self, name: str) -> Series:
        require_impersonal(self.table, name, "there are no statistics of it")
        if (series := self.table.columns[name]).values.ndim > 1:
            raise DataError(f"{name!r} has several values for each row.")
        return series
