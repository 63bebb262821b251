"""What a plan's `data` is given of new rows. It reads them as training does, and notes what the plan takes."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd

from fedmq.shared.data.reader import Names, Reader
from fedmq.shared.data.source import Source
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.data.table import BOOLEAN, INTEGER, TEXT, Series
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.models.new_rows import NewRows
from fedmq.shared.models.tripwire import Tripwire
from fedmq.shared.serde.messages import Column
from fedmq.shared.serde.tensors import Array


class NewReader(Reader):
    """A target is always a stand-in, unless it is among the `planted` columns, which take the place of prepared ones.

    `taken` has the columns that the plan has asked for as features. In a frame, the `watched` columns hold no values,
    and it `has_tripped` if the plan has asked for one.
    """

    def __init__(self, rows: NewRows, planted: Mapping[str, Array] = {}, watched: Collection[str] = ()) -> None:
        super().__init__(rows.filled(), rows.description.setup)
        self.rows, self._planted, self._watched = rows, planted, Spelled(dict.fromkeys(watched))
        columns = {name: _series(values, self._types[name]) for name, values in planted.items()}
        self.table = replace(self.table, columns=self.table.columns | columns)
        self.taken, self.has_tripped, self.has_given_a_frame = list[str](), False, False

    def frame(self, rows: Array) -> pd.DataFrame:
        self.has_given_a_frame = True
        frame = super().frame(rows)
        for name in frame:
            if self.rows.description.recipe.origin(name) in self._watched:
                frame[name] = Tripwire(len(rows), self._trip)
        return frame

    def _trip(self) -> NoReturn:
        self.has_tripped = True
        raise DataError("A watched column has no values.")

    def features(self, rows: Array, targets: Sequence[str], features: Names | None, dtype: type[np.floating]) -> Array:
        names = [self.table.columns.own(name) for name in self._feature_names(targets, features)]
        taken = [self._raw.columns.own(self.rows.description.recipe.origin(name)) for name in names]
        self.rows.require(taken)
        self.taken += taken
        for name in (name for name in names if name in self.table.columns):
            values = self.table.columns[name].values
            if (gaps := ~np.isfinite(values).reshape(len(values), -1).all(axis=1)).any():
                raise DataError(f"Row {self.rows.numbers[gaps.argmax()]:,} has no value in {name!r}.")
        return super().features(rows, targets, features, dtype)

    def target(self, rows: Array, name: str, numbered: bool) -> Array:
        name = self._types.own(name)
        self.targets[name] = kind = self._types.get(name, INTEGER)
        if kind == TEXT:
            labels = self.rows.description.categories.get(name, ("0",))
            numbers = np.array([labels.index(one) for one in self._planted.get(name, labels[:1] * len(rows))], np.int64)
            return numbers if numbered else np.array(labels, object)[numbers]
        shape = (len(rows), *self._shapes.get(name, ()))
        chosen = np.nan_to_num(np.full(shape, self.rows.stand_in(Column(name, kind)), np.float64))
        return _typed(self._planted.get(name, chosen), kind)


class NewSource(Source):
    def __init__(self, reader: NewReader, training: bool = False) -> None:
        super().__init__(reader, np.arange(len(reader.rows)), training, path=None)

    @property
    def path(self) -> Path:
        raise ConfigError("This plan reads its dataset's own file, with source.path, so it cannot be given other rows.")


def _series(values: Array, kind: str) -> Series:
    if kind != TEXT:
        return Series(kind, _typed(values, kind))
    labels, codes = np.unique(values, return_inverse=True)
    return Series(TEXT, codes, json.dumps(labels.tolist()))


def _typed(values: Array, kind: str) -> Array:
    return values.astype({INTEGER: np.int64, BOOLEAN: np.bool_}.get(kind, np.float64))
