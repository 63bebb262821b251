"""Reads a node's table for a plan: preprocessed, checked, and in the cohort's order and spelling.

A plan sees only a `Source`, which is a reader and a choice of rows.
"""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedmq.shared.data import literals, spelling, zones
from fedmq.shared.data.recipe import Recipe
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.data.table import DATE, INTEGER, TEXT, Series, Table
from fedmq.shared.errors import DataError
from fedmq.shared.serde.messages import Setup
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

if TYPE_CHECKING:
    import pandas as pd

Names = str | Sequence[str]


class Reader:
    """`table` is preprocessed. `targets` has the type of each target that the plan has asked for.

    A frame's labels are spelled as the plan compares with them, unless they `are_spelled` already.
    """

    def __init__(self, table: Table, setup: Setup, are_spelled: bool = False) -> None:
        self._are_spelled = are_spelled
        self._raw = table  # before preprocessing
        self._setup = setup
        recipe = Recipe(**setup.recipe or {})
        self.table = recipe.table(table) if setup.recipe else table
        self._types = Spelled({column.name: column.type for column in recipe.columns(setup.columns)})
        self._shapes = Spelled({column.name: tuple(column.shape) for column in setup.columns})
        self.targets: dict[str, str] = {}

    def frame(self, rows: Array) -> "pd.DataFrame":
        import pandas as pd

        columns = self.table.columns
        # From this node's spelling of each name to the cohort's. Columns that only this node has come last.
        agreed = {columns.own(name): name for name in self._types if name in columns}
        names = agreed | {name: name for name in columns if name not in agreed}
        written = [] if self._are_spelled else compared_texts(self._setup.source)
        values = {name: respelled(columns[own], written).plain(rows) for own, name in names.items()}
        frame = pd.DataFrame({name: list(array) if array.ndim > 1 else array for name, array in values.items()})
        for own, name in names.items():
            if zone := columns[own].zone:
                frame[name] = frame[name].dt.tz_localize("UTC").dt.tz_convert(zones.clock(zone))
        return frame

    def features(self, rows: Array, targets: Sequence[str], features: Names | None, dtype: type[np.floating]) -> Array:
        if not (names := self._feature_names(targets, features)):
            raise DataError("There are no columns left to be features.")
        self._require(names)
        columns = [self.table.columns[name] for name in names]
        shapes = [series.values.shape[1:] for series in columns]
        widths = [int(np.prod(shape)) for shape in shapes]
        x = np.empty((len(rows), sum(widths)), dtype)
        for name, series, start, width in zip(names, columns, np.cumsum([0, *widths]), widths, strict=False):
            if series.type in (TEXT, DATE):
                raise DataError(f"The feature {name!r} is {series.type}. {_LEAVE_OUT}, or {_TO_NUMBERS[series.type]}.")
            values = series.values[rows]
            if not np.isfinite(values).all():
                raise DataError(f"The feature {name!r} has missing or infinite values. {_LEAVE_OUT}, or {_FILL}.")
            x[:, start : start + width] = values.reshape(len(rows), width)
        if len(names) == 1 and shapes[0]:  # A single column of arrays keeps their shape.
            return x.reshape(len(rows), *shapes[0])
        return x

    def target(self, rows: Array, name: str, numbered: bool) -> Array:
        self._require([name])
        series = self.table.columns[name]
        kind = self._types.get(name, series.type)
        if series.type == DATE or (series.type == TEXT) != (kind == TEXT):
            raise DataError(f"The target {name!r} is {series.type} here. It must be numbers on every node, or text.")
        self.targets[self._types.own(name)] = series.type
        if self._raw.columns.get(name, series).missing(rows).any():  # An outcome is never imputed.
            raise DataError(f"The target {name!r} has missing values. Leave those rows out with `cohort.where`.")
        if series.type == TEXT:
            return self._labelled(rows, name, numbered)
        values = series.values[rows]
        if kind == INTEGER and (series.type == INTEGER or series.whole):
            return values.astype(np.int64)
        return values if values.dtype == bool else values.astype(np.float64)

    def _feature_names(self, targets: Sequence[str], features: Names | None) -> list[str]:
        excluded = {self._types.own(name) for name in (*targets, self.table.identifier)}
        return [name for name in self._types if name not in excluded] if features is None else as_list(features)

    def _labelled(self, rows: Array, name: str, numbered: bool) -> Array:
        """Each row's label in the cohort's spelling, or its number."""
        series, labels = self.table.columns[name], self._setup.labels
        # Until the nodes have told each other their labels, each has its own.
        agreed = Spelled(labels.categories).get(name, ()) if labels else series.categories
        numbers = spelling.Places(agreed)
        number_by_category = np.array([numbers.get(label, -1) for label in series.categories], np.int64)
        y = number_by_category[series.values[rows]]
        unknown = y < 0
        if not numbered:
            spelled = np.array([*agreed, None], object)[y]
            return np.where(unknown, series.plain(rows), spelled)
        if unknown.any():
            raise DataError(UNKNOWN_LABEL.format(f"The target {name!r}"))
        return y

    def _require(self, names: list[str]) -> None:
        """Raise unless the table has these columns, with the shapes that the cohort has.

        The error quotes a name only if the cohort has it or the plan's text spells it. A name that the plan computed
        could be a patient's value, given by mistake.
        """

        def may_quote(name: object) -> bool:
            return isinstance(name, str) and (name in self._types or name in literals.quoted(self._setup.source))

        absent = [name for name in names if name not in self.table.columns]
        if not all(map(may_quote, absent)):
            raise DataError("The plan asks for a column that the dataset does not have.", private=listed(absent))
        self.table.require(absent)
        for name in names:
            series, agreed = self.table.columns[name], self._shapes.get(name)
            if agreed and series.type != TEXT and series.values.shape[1:] != agreed:
                raise DataError(
                    f"Each row of {name!r} has the shape {series.values.shape[1:]} here, and {agreed} on another node. "
                    "Take it from source.frame(), and bring it to one shape there."
                )


UNKNOWN_LABEL = (
    "{} has a label that this run does not know. Either no node that started the run has it, or each has it in "
    "fewer rows than its min_cell, and so kept its name back."
)
_LEAVE_OUT = "Leave it out with `features=[...]`"
_FILL = "fill its gaps with `impute=` in the experiment's fedmq.Preprocessor"
_TO_NUMBERS = {TEXT: "name it in `one_hot=` of the experiment's fedmq.Preprocessor", DATE: "`derive` a number from it"}


def compared_texts(source: str) -> list[str]:
    """The texts that a plan compares something with."""
    return [label for label in literals.compared(source) if isinstance(label, str)]


def respelled(series: Series, written: list[str]) -> Series:
    """A text column with its labels spelled as in `written`, wherever one of those is the same label."""
    if series.type != TEXT or not written:
        return series
    labels = spelling.like(series.categories, written)
    return series if labels == series.categories else Series(TEXT, series.values, json.dumps(labels))


def as_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
