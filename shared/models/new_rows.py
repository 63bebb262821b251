"""New patients' rows, in a model's columns. They have no outcome yet, and other columns may be absent or faulty.

Such a column gets a stand-in, so that the plan's `data` runs as it did in training. It is an error only if the model
turns out to need it.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np

from fedmq.shared.data import literals
from fedmq.shared.data.spelling import Label, Places, Spelled, name_key
from fedmq.shared.data.table import BOOLEAN, DATE, INTEGER, TEXT, Series, Table
from fedmq.shared.errors import DataError
from fedmq.shared.models.description import Description
from fedmq.shared.models.stand_in_scans import ANOTHER, BLANK, blank
from fedmq.shared.serde.messages import Column
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

_MOST_LITERALS, _LONGEST_LABEL = 48, 60
_NUMBERS = (1, 0, 2, 3, 10**6, -(10**6), np.nan)
_DATES = (10**15, 0, 4 * 10**15, -2 * 10**15, None)  # in microseconds since 1970


@dataclass(frozen=True)
class NewRows:
    """`table` has the columns that are sound, and `absent` the others, each with the given columns that it lacks.

    `faults` says what is wrong with one that was given. `choices` says which of its `stand_ins` a column has. `numbers`
    are the rows' places in what was given, from 1. `scratch` is a folder for stand-ins that are files.
    """

    description: Description
    table: Table
    absent: Mapping[str, Sequence[str]]
    faults: Mapping[str, str]
    numbers: Array
    scratch: Path | None = None
    choices: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, given: Table, description: Description, scratch: Path | None = None) -> Self:
        """Where `given` has `declared` a column's labels, any other is a fault."""
        inputs, lacking, rows = description.inputs, dict[str, list[str]](), given.rows
        made = Spelled({change.name: change for change in description.derivations})
        columns = description.setup.columns
        given, faults = _without_faults(given, [one for one in columns if one.name not in made], description)
        if made:
            from fedmq.shared.models import deriving  # It loads DuckDB.

            given, lacking = deriving.derived(replace(given, identifier=None), description)
            given, more = _without_faults(given, [one for one in columns if one.name in made], description)
            faults |= more
        names = [column.name for column in description.schema]
        table = Table(
            {name: given.columns[name] for name in names if name in given.columns},
            inputs.data_type,
            shape=next((one.shape for one in columns if one.name in inputs.files), ()),
            paths=inputs.files,
            identifier=inputs.identifier,
            pixel_range=given.pixel_range,
        )
        sources = Spelled(lacking)
        absent = {name: sources.get(name, [name]) for name in names if name not in table.columns}
        return cls(description, table, absent, Spelled(faults), np.arange(1, rows + 1), scratch)

    def __len__(self) -> int:
        return len(self.numbers)

    def subset(self, rows: Sequence[int] | Array) -> Self:
        return replace(self, table=self.table.subset(np.asarray(rows)), numbers=self.numbers[np.asarray(rows)])

    def without(self, names: Collection[str]) -> Self:
        absent = {**self.absent, **{name: [name] for name in names}}
        columns = {name: series for name, series in self.table.columns.items() if name not in absent}
        return replace(self, table=replace(self.table, columns=columns), absent=absent)

    def choosing(self, names: Collection[str], choice: int) -> Self:
        return replace(self, choices={**self.choices, **dict.fromkeys(names, choice)})

    def stand_ins(self, column: Column) -> Sequence[Label | None]:
        """Values that the plan is likely to take, and to treat differently if it reads them at all."""
        description = self.description
        if column.name in description.inputs.files:
            is_named = named_in(description.setup.source, [column.name])
            return [ANOTHER, BLANK] if is_named and self._scans() and self.scratch else [None]
        if column.type == DATE:
            return _DATES
        known = [*description.categories.get(column.name, ()), *description.labels.classes]
        known = list(dict.fromkeys([*known, *labels_in(description.setup.source)]))
        own = [value for value in known if isinstance(value, str) == (column.type == TEXT)][:_MOST_LITERALS]
        return [*own, "0", "1", None] if column.type == TEXT else [*_NUMBERS, *own]

    def stand_in(self, column: Column) -> Label | None:
        values = self.stand_ins(column)
        return values[self.choices.get(column.name, 0) % len(values)]

    def filled(self) -> Table:
        absent = (column for column in self.description.schema if column.name in self.absent)
        stand_ins = {column.name: self._filling(column) for column in absent}
        return replace(self.table, columns=self.table.columns | stand_ins)

    def _filling(self, column: Column) -> Series:
        value = self.stand_in(column)
        if value is None or column.name not in self.description.inputs.files:
            return _constant(column, value, len(self))
        return blank(self._scans()[0], self.scratch) if self.scratch and value == BLANK else self._scans()[0]

    def _scans(self) -> list[Series]:
        """The columns of files in which every row has one."""
        given = (self.table.columns[name] for name in self.description.inputs.files if name not in self.absent)
        return [series for series in given if not series.missing().any()]

    def require(self, names: Collection[str]) -> None:
        sources = dict.fromkeys(source for name in names for source in self.absent.get(name, ()))
        if faulty := [source for source in sources if source in self.faults]:
            raise DataError(self.faults[faulty[0]])
        if sources:
            raise DataError(f"The model needs the column {listed(map(repr, sources))}, which is missing.")


@lru_cache(8)
def labels_in(source: str) -> Sequence[Label]:
    """What a plan's text compares with, and then its other short texts."""
    texts = sorted(text for text in literals.quoted(source) if isinstance(text, str) and len(text) <= _LONGEST_LABEL)
    return list(dict.fromkeys([*literals.compared(source), *texts]))


def named_in(source: str, columns: Iterable[str]) -> list[str]:
    """Those that a plan's text spells out, in quotes or as an attribute."""
    words = set(map(name_key, [*labels_in(source), *literals.attributes(source)]))
    return [name for name in columns if name_key(name) in words]


def _without_faults(table: Table, columns: Sequence[Column], description: Description) -> tuple[Table, dict[str, str]]:
    kept, faults = dict(table.columns), {}
    known = Spelled({**table.declared, **description.recipe.categories})
    for column in (one for one in columns if one.name in table.columns):
        own = table.columns.own(column.name)
        if not len(kept[own].present):  # A column without any value may have been read as any type.
            kept[own] = _constant(column, None, table.rows)
        elif fault := _fault(kept[own], column, known.get(own), is_file=column.name in description.inputs.files):
            faults[column.name] = fault
            del kept[own]
    return replace(table, columns=kept), faults


def _fault(series: Series, column: Column, known: Sequence[Label] | None, is_file: bool) -> str | None:
    def at(wrong: Array, problem: str) -> str | None:
        rows = np.flatnonzero(wrong.reshape(len(wrong), -1).any(axis=1))
        value = str(series.plain(rows[:1])[0])[:80] if len(rows) else ""
        return f"In row {rows[0] + 1:,}, {column.name!r} is {value!r}, {problem}." if len(rows) else None

    present = ~series.missing()
    if series.type != column.type and {series.type, column.type} & {TEXT, DATE}:
        words = present & ~np.array([_is_number(value) for value in series.plain()])
        return at(words if words.any() else present, f"and the model takes {column.type} values there")
    if not is_file and (shape := series.values.shape[1:]) != tuple(column.shape):
        return f"Each row of {column.name!r} has the shape {shape}, and the model takes {tuple(column.shape)}."
    if known is not None:
        places = Places(known)
        unknown = [label for label in series.counted()[0].tolist() if label not in places]
        problem = f"which the model does not know. It knows {listed(map(repr, known))}"
        return at(series.plain() == unknown[0], problem) if unknown else None
    if column.type == BOOLEAN:
        return at(present & (series.values != 0) & (series.values != 1), "and the model takes true or false, 1 or 0")
    return at(np.isinf(series.values), "which is no number") if series.values.dtype.kind == "f" else None


def _constant(column: Column, value: Label | None, rows: int) -> Series:
    if column.type == TEXT:
        return Series(TEXT, np.full(rows, -1 if value is None else 0), json.dumps([] if value is None else [value]))
    if column.type == DATE:
        return Series(DATE, np.full(rows, np.iinfo(np.int64).min if value is None else value, np.int64))
    number = np.nan if value is None else value
    is_exact = column.type in (INTEGER, BOOLEAN) and isinstance(number, int) and abs(number) < 2**63
    dtype = (np.int64 if column.type == INTEGER else np.bool_) if is_exact else np.float64
    return Series(column.type, np.broadcast_to(np.array(number).astype(dtype), (rows, *column.shape)))


def _is_number(value: object) -> bool:
    try:
        float(str(value))
    except ValueError:
        return False
    return True
