"""A dataset as a node keeps it: named, typed arrays of equal length, which map from a file without parsing."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from fedmq.shared.errors import DataError
from fedmq.shared.serde.tensors import Array
from fedmq.shared.spelling import Spelled
from fedmq.shared.text import listed

INTEGER, FLOAT, BOOLEAN, DATE, TEXT = "integer", "float", "boolean", "date", "text"
TABLE, ARRAYS, IMAGES, SCANS = "table", "arrays", "images", "scans"


@dataclass(frozen=True)
class Series:
    """One column, or an array with a row along its first axis.

    Missing numbers and booleans are NaN, so such a column is stored as floats whatever its type. Dates are
    microseconds. Text is an index into `labels`, a JSON list, or -1 where it is missing.
    """

    type: str
    values: Array
    labels: str = "[]"

    @cached_property
    def categories(self) -> list[str]:
        return json.loads(self.labels)

    @property
    def whole(self) -> bool:
        """Whether it is a column of floats that might as well be integers."""
        if self.type != FLOAT or self.values.ndim > 1:
            return False
        present = self.values[~np.isnan(self.values)]
        return bool(len(present) and np.abs(present).max() < np.float64(2**31) and not (present % 1).any())

    def plain(self, rows: Array) -> Array:
        """These rows, as pandas would hold them."""
        values = self.values[rows]
        if self.type == TEXT:
            return np.array([*self.categories, None], dtype=object)[values]
        return values.view("datetime64[us]") if self.type == DATE else values

    def missing(self, rows: Array) -> Array:
        if self.type == TEXT:
            return self.values[rows] < 0
        return np.isnat(self.plain(rows)) if self.type == DATE else np.isnan(self.values[rows])


@dataclass(frozen=True)
class Table:
    """`columns` finds a name in any spelling. Those in `paths` name files, and `shape` is what all images have.

    `declared` has the categories that the owner has stated, for a dataset in which none may be discovered.
    """

    columns: Any
    data_type: str = TABLE
    shape: tuple[int, ...] = ()
    paths: tuple[str, ...] = ()
    identifier: str | None = None
    declared: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", Spelled[Series](self.columns))

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> Self:
        return cls({name: Series(*fields) for name, fields in tree.pop("columns").items()}, **tree)

    def tree(self) -> dict[str, Any]:
        return vars(self) | {"columns": {name: (s.type, s.values, s.labels) for name, s in self.columns.items()}}

    @property
    def rows(self) -> int:
        return next((len(series.values) for series in self.columns.values()), 0)

    def require(self, names: Sequence[str]) -> None:
        if absent := [name for name in names if name not in self.columns]:
            raise DataError(
                f"The dataset has no column {listed(map(repr, absent))}. Its columns: {listed(self.columns, 30)}."
            )
