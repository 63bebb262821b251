"""New patients, as a plan's `data` is given them. They have no outcome yet, and may lack other columns.

What is absent gets a stand-in, so that `data` runs as it did in training. `Model` checks that no score rests on one.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from fedmq.shared.data import literals
from fedmq.shared.data.reader import Names, Reader
from fedmq.shared.data.source import Source
from fedmq.shared.data.spelling import Label, Places, Spelled
from fedmq.shared.data.table import BOOLEAN, DATE, INTEGER, TEXT, Series, Table
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.models.description import Description
from fedmq.shared.serde.messages import Column
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

if TYPE_CHECKING:
    import pandas as pd

_MOST_LITERALS = 32
_NUMBERS = (1, 0, 2, 3, 10**6, -(10**6), np.nan)
_DATES = (10**15, 0, 4 * 10**15, -2 * 10**15)  # in microseconds since 1970


@dataclass(frozen=True)
class NewRows:
    """`table` has the model's columns that were given, and `absent` the others, each with the columns that it lacks.

    `choices` says which of its `stand_ins` a column has. `numbers` are the rows' places in what was given, from 1.
    """

    description: Description
    table: Table
    absent: Mapping[str, Sequence[str]]
    numbers: Array
    choices: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, given: Table, description: Description) -> Self:
        inputs, lacking, rows = description.inputs, dict[str, list[str]](), given.rows
        if description.derivations:
            from fedmq.shared.models import deriving  # It loads DuckDB.

            given, lacking = deriving.derived(replace(given, identifier=None), description)
        columns, absent = {}, {}
        for column in schema(description):
            if column.name in given.columns:
                columns[column.name] = given.columns[column.name]
            else:
                absent[column.name] = Spelled(lacking).get(column.name, [column.name])
        table = Table(
            columns,
            inputs.data_type,
            shape=next((one.shape for one in description.setup.columns if one.name in inputs.files), ()),
            paths=inputs.files,
            identifier=inputs.identifier,
            pixel_range=given.pixel_range,
        )
        return cls(description, table, absent, np.arange(1, rows + 1))

    def __len__(self) -> int:
        return len(self.numbers)

    def subset(self, rows: Array) -> Self:
        return replace(self, table=self.table.subset(rows), numbers=self.numbers[rows])

    def choosing(self, names: Collection[str], choice: int) -> Self:
        return replace(self, choices={**self.choices, **dict.fromkeys(names, choice)})

    @cached_property
    def _categories(self) -> Spelled[Sequence[Label]]:
        return Spelled({**self.description.labels.categories, **self.description.recipe.categories})

    def stand_ins(self, column: Column) -> Sequence[Label | None]:
        """Values that the plan is likely to take, and to treat differently if it reads them at all."""
        description = self.description
        if column.name in description.inputs.files:
            return [None]
        if column.type == DATE:
            return _DATES
        compared = literals.compared(description.setup.source)
        known = dict.fromkeys([*self._categories.get(column.name, ()), *description.labels.classes, *compared])
        own = [value for value in known if isinstance(value, str) == (column.type == TEXT)][:_MOST_LITERALS]
        return [*own, "0", "1", None] if column.type == TEXT else [*_NUMBERS, *own]

    def filled(self) -> Table:
        columns = dict(self.table.columns)
        for column in schema(self.description):
            if column.name in self.absent:
                values = self.stand_ins(column)
                value = values[self.choices.get(column.name, 0) % len(values)]
                columns[column.name] = _constant(column, value, len(self))
            elif columns[column.name].type != column.type and column.name != self.table.identifier:
                columns[column.name] = self._retyped(column)
        return replace(self.table, columns=columns)

    def require(self, names: Collection[str]) -> None:
        """Raises unless these columns were given, each with labels that the model knows."""
        if absent := [source for name in names if name in self.absent for source in self.absent[name]]:
            raise DataError(f"The model needs the column {listed(map(repr, dict.fromkeys(absent)))}, which is missing.")
        encoded = Spelled(self.description.recipe.categories)
        for name in (name for name in names if name in encoded):
            series, known = self.table.columns[name], Places(encoded[name])
            if unknown := [label for label in series.counted()[0].tolist() if label not in known]:
                row = self.numbers[np.argmax(series.plain() == unknown[0])]
                raise DataError(
                    f"In row {row:,}, {name!r} is {unknown[0]!r}, which the model does not know. "
                    f"It knows {listed(map(repr, encoded[name]))}."
                )

    def _retyped(self, column: Column) -> Series:
        """A column without any value may have been read as any type."""
        series = self.table.columns[column.name]
        if not {series.type, column.type} & {TEXT, DATE}:
            return series
        if not len(present := series.present):
            return _constant(column, None, len(self))
        at = next((row for row in present if not _is_number(series.plain(row))), present[0])
        raise DataError(
            f"In row {self.numbers[at]:,}, {column.name!r} is {str(series.plain(at))!r}, "
            f"and the model takes {column.type} values there."
        )


def schema(description: Description) -> list[Column]:
    """The columns that the plan had in training."""
    identifier = description.inputs.identifier
    return [*description.setup.columns, *([Column(identifier, TEXT)] if identifier else [])]


class NewReader(Reader):
    """It gives a stand-in for any target: the number of `classes` that each row has, or else the chosen one.

    `taken` has the columns that the plan has asked for as features.
    """

    def __init__(self, rows: NewRows, classes: Array | None = None) -> None:
        super().__init__(rows.filled(), rows.description.setup)
        self.rows, self._classes = rows, classes
        self.taken, self.has_given_a_frame = list[str](), False

    def frame(self, rows: Array) -> "pd.DataFrame":
        self.has_given_a_frame = True
        return super().frame(rows)

    def features(self, rows: Array, targets: Sequence[str], features: Names | None, dtype: type[np.floating]) -> Array:
        names = [self.table.columns.own(name) for name in self._feature_names(targets, features)]
        taken = [self._raw.columns.own(self.rows.description.recipe.origin(name)) for name in names]
        self.rows.require(list(dict.fromkeys(taken)))
        self.taken += taken
        for name in (name for name in names if name in self.table.columns):
            values = self.table.columns[name].values
            if (gaps := ~np.isfinite(values).reshape(len(values), -1).all(axis=1)).any():
                raise DataError(f"Row {self.rows.numbers[gaps.argmax()]:,} has no value in {name!r}.")
        return super().features(rows, targets, features, dtype)

    def target(self, rows: Array, name: str, numbered: bool) -> Array:
        name = self._types.own(name)
        self.targets[name] = kind = self._types.get(name, INTEGER)
        labels = Spelled(self.rows.description.labels.categories).get(name, ("0",))
        if kind == TEXT:
            numbers = (np.zeros(len(rows), np.int64) if self._classes is None else self._classes) % len(labels)
            return numbers if numbered else np.array(labels, object)[numbers]
        choices = self.rows.stand_ins(Column(name, kind))
        chosen = np.nan_to_num(np.full(len(rows), choices[self.rows.choices.get(name, 0) % len(choices)]))
        dtype = {INTEGER: np.int64, BOOLEAN: np.bool_}.get(kind, np.float64)
        return (chosen if self._classes is None else self._classes).astype(dtype)


class NewSource(Source):
    def __init__(self, reader: NewReader, rows: int, training: bool = False) -> None:
        super().__init__(reader, np.arange(rows), training, path=None)

    @property
    def path(self) -> Path:
        raise ConfigError("This plan reads its dataset's own file, with source.path, so it cannot be given other rows.")


def _constant(column: Column, value: Label | None, rows: int) -> Series:
    if column.type == TEXT:
        return Series(TEXT, np.full(rows, -1 if value is None else 0), json.dumps([] if value is None else [value]))
    if column.type == DATE:
        return Series(DATE, np.full(rows, np.iinfo(np.int64).min if value is None else value, np.int64))
    number = np.nan if value is None else value
    is_exact = column.type in (INTEGER, BOOLEAN) and isinstance(number, int)
    dtype = (np.int64 if column.type == INTEGER else np.bool_) if is_exact else np.float64
    return Series(column.type, np.broadcast_to(np.array(number).astype(dtype), (rows, *column.shape)))


def _is_number(value: object) -> bool:
    try:
        float(str(value))
    except ValueError:
        return False
    return True
