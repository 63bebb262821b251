"""A dataset as a node keeps it: named, typed arrays of equal length, which map from a file without parsing."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fedmq.shared.data.spelling import Label, Spelled
from fedmq.shared.errors import DataError, PolicyError
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed, suggestion

INTEGER, FLOAT, BOOLEAN, DATE, TEXT = "integer", "float", "boolean", "date", "text"
TABLE, ARRAYS, IMAGES, SCANS = "table", "arrays", "images", "scans"
# Of all that an unsettled column can look like: a record number by its name, one by its values alone, and free text.
RECORD_NUMBER, CODE, OWN_TEXT = "a record number", "a code for each patient", "text of each patient's own"
NODE = "node()"  # in the place of a column: the site
_EVERY = slice(None)


@dataclass(frozen=True)
class Series:
    """One column, or an array with a row along its first axis.

    Missing numbers and booleans are NaN, so such a column is stored as floats whatever its type. Dates are
    microseconds since 1970, in UTC if they have a `zone`. Text is an index into `labels`, a JSON list, or -1 where it
    is missing. `description` is a variable label, as statistical packages have them.
    """

    type: str
    values: Array
    labels: str = "[]"
    zone: str | None = None
    description: str = ""

    @cached_property
    def categories(self) -> list[str]:
        return json.loads(self.labels)

    @property
    def whole(self) -> bool:
        """Whether it is a column of floats that might as well be integers."""
        if self.type != FLOAT or self.values.ndim > 1:
            return False
        if (np.floor(first := self.values[:100]) < first).any():  # only for speed
            return False
        present = self.values[~np.isnan(self.values)]
        return bool(len(present) and np.abs(present).max() < np.float64(2**31) and (np.floor(present) == present).all())

    def plain(self, rows: Array | slice = _EVERY) -> Array:
        """These rows, as pandas would hold them."""
        values = self.values[rows]
        if self.type == TEXT:
            return np.array([*self.categories, None], dtype=object)[values]
        return values.view("datetime64[us]") if self.type == DATE else values

    @property
    def present(self) -> Array:
        """The rows that have a value."""
        return np.flatnonzero(~self.missing())

    def counted(self) -> tuple[Array, Array]:
        """Its distinct values in order, as `plain` gives them, and how many rows have each."""
        rows = self.present
        _, first, counts = np.unique(self.values[rows], return_index=True, return_counts=True)
        return self.plain(rows[first]), counts

    def as_texts(self) -> tuple[list[str], Array]:
        """Its distinct values, in which 7 and 7.0 are both "7", and for each row an index into those."""
        _, first, codes = np.unique(self.values, return_index=True, return_inverse=True)
        values = self.plain(first).tolist()
        return [f"{value:.17g}" if isinstance(value, float) else str(value) for value in values], codes

    def subset(self, rows: Array) -> "Series":
        """Only these rows, and only the labels that they have."""
        values = self.values[rows]
        if self.type != TEXT:
            return replace(self, values=values)
        used = np.unique(values[values >= 0])
        codes = np.where(values < 0, -1, np.searchsorted(used, values)).astype(values.dtype)
        return replace(self, values=codes, labels=json.dumps([self.categories[code] for code in used]))

    def missing(self, rows: Array | slice = _EVERY) -> Array:
        if self.type == TEXT:
            return self.values[rows] < 0
        return np.isnat(self.plain(rows)) if self.type == DATE else np.isnan(self.values[rows])


@dataclass(frozen=True)
class Table:
    """`columns` finds a name in any spelling. Those in `paths` name files, and `shape` is what all images have.

    `declared` has the categories that the owner has stated, for a dataset in which none may be discovered.
    `unsettled` has the columns that seem to identify patients and await the owner's word, each with what it looks like.
    `is_whole_file` says that the file which it was read from holds nothing more. Without an `identifier`, `patients`
    may still say which rows are one patient's, by a number for each row that is no column. `pixel_range` has the values
    that become 0 and 1 in images of more than 8 bits, if the owner gave them. `orientation` is that of all its scans.
    One that was prepared from another keeps that one's `content_keys`, so that no row changes its side of a holdout.
    """

    columns: Any
    data_type: str = TABLE
    shape: tuple[int, ...] = ()
    paths: tuple[str, ...] = ()
    identifier: str | None = None
    declared: Mapping[str, tuple[Label, ...]] = field(default_factory=dict)
    unsettled: Mapping[str, str] = field(default_factory=dict)
    is_whole_file: bool = False
    patients: Array | None = None
    pixel_range: tuple[float, float] | None = None
    orientation: str = ""
    content_keys: Array | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", Spelled[Series](self.columns))

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> Self:
        return cls({name: Series(*parts) for name, parts in tree.pop("columns").items()}, **tree)

    def tree(self) -> dict[str, object]:
        columns = {name: (s.type, s.values, s.labels, s.zone, s.description) for name, s in self.columns.items()}
        return {one.name: getattr(self, one.name) for one in fields(Table)} | {"columns": columns}

    @property
    def rows(self) -> int:
        return next((len(series.values) for series in self.columns.values()), 0)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of a row's value, in each column that has an array or an image there."""
        arrays = {name: series.values.shape[1:] for name, series in self.columns.items() if series.values.ndim > 1}
        return arrays | dict.fromkeys(self.paths if self.shape else (), tuple(self.shape))

    @property
    def who(self) -> Series | None:
        """What is equal in the rows of one patient, if anything is known to be."""
        if self.identifier:
            return self.columns[self.identifier]
        return None if self.patients is None else Series(INTEGER, self.patients)

    def subset(self, rows: Array) -> Self:
        columns = {name: series.subset(rows) for name, series in self.columns.items()}
        patients, keys = (None if array is None else array[rows] for array in (self.patients, self.content_keys))
        return replace(self, columns=columns, patients=patients, content_keys=keys)

    def only(self, names: Collection[str]) -> Self:
        """These columns, and its identifier."""
        named = Spelled(dict.fromkeys(names))
        columns = {name: series for name, series in self.columns.items() if name in named or name == self.identifier}
        if not columns:
            raise DataError(no_such_column(list(names), self.columns))
        return replace(
            self,
            columns=columns,
            paths=tuple(name for name in self.paths if name in columns),
            declared={name: labels for name, labels in self.declared.items() if name in columns},
            unsettled={name: kind for name, kind in self.unsettled.items() if name in columns},
        )

    def located(self, folder: str | None) -> Self:
        """With its paths, which are stored relative to a folder, made absolute."""
        columns = dict(self.columns)
        for name in self.paths:
            paths = [f"{folder}/{path}" for path in columns[name].categories]
            columns[name] = replace(columns[name], labels=json.dumps(paths))
        return replace(self, columns=columns)

    def require(self, names: Sequence[str]) -> None:
        if absent := [name for name in names if name not in self.columns]:
            raise DataError(no_such_column(absent, self.columns))

    def require_impersonal(self, name: str, consequence: str) -> None:
        self.require([name])
        own = self.columns.own(name)
        if own in (self.identifier, *self.paths):
            raise PolicyError(f"{name!r} identifies patients or files, so {consequence}.")
        if kind := self.unsettled.get(own):
            raise PolicyError(f"{name!r} looks like {kind}, so {consequence}.")


def no_such_column(absent: Sequence[str], columns: Collection[str]) -> str:
    hint = f' For the site, write "{NODE}".' if absent[0] == "node" else suggestion(str(absent[0]), columns)
    return f"The dataset has no column {listed(map(repr, absent))}.{hint} Its columns: {listed(columns, 30)}."
