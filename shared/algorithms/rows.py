"""The rows that a step is about, as columns of numbers and labels, and as counts of patients."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from fedmq.shared.data.spelling import Label, Places
from fedmq.shared.data.table import BOOLEAN, DATE, INTEGER, TEXT, Series, Table
from fedmq.shared.errors import DataError, PolicyError
from fedmq.shared.privacy.gate import Gate, weight_classes
from fedmq.shared.serde.tensors import Array

_T = TypeVar("_T")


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

    def behind(self, rows: Array) -> Array:
        """The fewest patients that each of these numbers of rows can be of."""
        through = np.sort(np.bincount(self.numbers))[::-1].cumsum()
        return np.where(rows > 0, np.minimum(np.searchsorted(through, rows) + 1, max(self.count(), 1)), 0)

    def rarer_side(self, values: Array, gate: Gate) -> Array:
        if not self.repeat:  # only for speed
            by_value = np.unique(values, return_counts=True)[1]
            return gate.rarer_side(by_value, len(values) - by_value.max(initial=0))
        distinct, codes = np.unique(values, return_inverse=True)
        by_value = self.by_cell(codes, len(distinct))
        unusual = self[codes != by_value.argmax()].count() if len(distinct) else 0
        return gate.rarer_side(by_value, unusual)

    def largest(self, values: Array) -> Array:
        """Each patient's largest value."""
        if not self.repeat:
            return values
        largest = np.full(self.numbers.max(initial=-1) + 1, -np.inf)
        np.maximum.at(largest, self.numbers, values)
        return largest[np.bincount(self.numbers) > 0]

    def magnitudes(self, values: Array) -> Array:
        """The patients in each class of weight, by their distance from zero and by that from the median."""
        centres = (0.0, np.median(values) if len(values) else 0.0)
        distances = (self.largest(abs(values - centre)) for centre in centres)
        return np.array([weight_classes(np.log(one[one != 0])) for one in distances])

    def runs(self, values: Array, least: int, most: int) -> Iterator[slice]:
        """Sorted values, in about `most` runs or fewer. Each has `least` patients, and none parts equal values."""
        start, size = 0, max(least, len(values) // most)
        while start < len(values):
            stop = start
            while stop < len(values) and self[start:stop].count() < least:
                stop = int(np.searchsorted(values, values[min(stop + size, len(values)) - 1], side="right"))
            if self[stop : stop + 10 * size].count() < least and self[stop:].count() < least:
                stop = len(values)
            yield slice(start, stop)
            start = stop


@dataclass(frozen=True)
class Rows:
    """Some rows of a table. A step may read any column but those that identify patients or files.

    The researcher has made the `derived` columns, with `any_expression` or else only by plain ones and by models.
    """

    table: Table
    indices: Array
    patients: Patients
    node: str = ""
    derived: frozenset[str] = frozenset()
    any_expression: bool = False
    _memory: dict[str, tuple[Hashable, Any]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, table: Table, node: str = "") -> "Rows":
        """All of them, for a model's predictions, to which it makes no difference whose they are."""
        every = np.arange(table.rows)
        return cls(table, every, Patients(every, repeat=False), node)

    def __getitem__(self, kept: Array | slice) -> "Rows":
        return replace(self, indices=self.indices[kept], patients=self.patients[kept])

    def remembered(self, purpose: str, key: Hashable, make: Callable[[], _T]) -> _T:
        """What `make` gives, which must follow from `key`. An algorithm's next step then need not work it out again."""
        if purpose not in self._memory or self._memory[purpose][0] != key:
            self._memory.pop(purpose, None)  # so that there never are two
            self._memory[purpose] = key, make()
        return self._memory[purpose][1]

    def is_derived(self, name: str) -> bool:
        return self.table.columns.own(name) in self.derived

    def __len__(self) -> int:
        return len(self.indices)

    def present(self, *names: str) -> "Rows":
        """The rows that have a value in all of these columns."""
        kept = np.ones(len(self), bool)
        for name in names:
            kept &= ~self.missing(name)
        return self[kept]

    def complete(self, gate: Gate, *names: str) -> "Rows":
        """Like `present`. There may be no such patients, but not just a few."""
        rows = self.present(*names)
        gate.require_complete(rows.patients.count(), ", ".join(map(repr, names)))
        return rows

    def missing(self, name: str) -> Array:
        return self._column(name).missing(self.indices)

    def floats(self, name: str) -> Array:
        """With NaN where a value is missing."""
        if (series := self._series(name)).type in (TEXT, DATE):
            raise DataError(f"{name!r} is {series.type} here, and numbers are needed.")
        return series.values[self.indices].astype(np.float64, copy=False)

    def numbers(self, name: str) -> Array:
        if not np.isfinite(values := self.floats(name)).all():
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
        numbers = Places(levels)
        if (series := self._series(name)).type == TEXT and len(series.categories) <= len(self):  # only for speed
            places = np.array([*(numbers.get(label, -1) for label in series.categories), -1], np.int64)
            return places[series.values[self.indices]]
        codes, labels = self.labels(name)
        return np.array([numbers.get(label, -1) for label in labels], np.int64)[codes]

    def clusters(self, name: str) -> Array:
        """Equal numbers for equal values, counted from 0. This alone may read the identifier."""
        return np.unique(self._column(name).values[self.indices], return_inverse=True)[1]

    def require_genuine(self, name: str) -> None:
        """For a step that gives single values. A model's coefficients can spell out a whole record in one number."""
        if self.is_derived(name) and not self.any_expression:
            raise PolicyError(
                f"Single values of {name!r}, such as its quantiles or its times, need a study, since it is derived. "
                "Begin one with `cohort.study(directory, title=...)`."
            )

    def _series(self, name: str) -> Series:
        self.table.require_impersonal(name, "there are no statistics of it")
        return self._column(name)

    def _column(self, name: str) -> Series:
        self.table.require([name])
        if (series := self.table.columns[name]).values.ndim > 1:
            raise DataError(f"{name!r} has several values for each row.")
        return series
