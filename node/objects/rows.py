"""A registered dataset's rows as tensors, for a researcher who holds pointers to them."""

from dataclasses import dataclass

import numpy as np
import torch

from fedmq.shared.data import images, spelling
from fedmq.shared.data.table import ARRAYS, DATE, IMAGES, TABLE, TEXT, Series, Table
from fedmq.shared.errors import DataError
from fedmq.shared.serde.messages import DatasetHandle, Listing
from fedmq.shared.serde.tensors import Array

_MICROSECONDS_PER_DAY = 86_400e6
_DTYPES = {"f": np.float32, "b": bool}  # by NumPy's kind of dtype. Any other becomes int64.
_NO_CLASS = -1


@dataclass(frozen=True)
class Read:
    """`problem` is for the owner alone. It says why the `tensors` must not be used."""

    tensors: torch.Tensor | tuple[torch.Tensor, ...]
    problem: str = ""


class Rows:
    """Reads the rows and columns of one dataset as tensors. The caller marks them as private.

    No error that it raises depends on a value.
    """

    def __init__(self, listing: Listing, table: Table) -> None:
        if listing.data_type not in (TABLE, ARRAYS, IMAGES):
            raise DataError(f"Pointers do not support data of the type {listing.data_type!r}. Use a plan.")
        self.listing, self._table = listing, table

    def describe(self, handle: DatasetHandle) -> tuple[int, str, list[str], bool]:
        """The number of rows, the type of data, the features in order, and whether the target is text."""
        target = self._target(handle)
        return self.listing.rows, self.listing.data_type, self._features(handle), bool(target and target.type == TEXT)

    def read(self, handle: DatasetHandle, index: int | slice | str | list[int]) -> Read:
        """The column that `index` names, or the rows that it selects.

        A table's features are stacked into one tensor, and other data has a tensor for each. The target comes last.
        Several tensors are returned as a tuple.
        """
        if isinstance(index, str):
            every_row = np.arange(self._table.rows)
            is_target = handle.target and self._table.columns.own(index) == self._table.columns.own(handle.target)
            return self._labels(handle, every_row) if is_target else Read(self._column(index, every_row))
        # A batch should cost the same however many rows the table has.
        rows = np.arange(*index.indices(self._table.rows)) if isinstance(index, slice) else np.array(index, np.int64)
        parts = [self._column(name, rows) for name in self._features(handle)]
        if self.listing.data_type == TABLE:
            if not parts:
                raise DataError("The table has no numeric column to make a row of. Index it by a column's name.")
            parts = [torch.stack([part.float() for part in parts], -1)]
        if not handle.target:
            return Read(tuple(parts) if len(parts) > 1 else parts[0])
        labels = self._labels(handle, rows)
        assert isinstance(labels.tensors, torch.Tensor)
        return Read((*parts, labels.tensors) if parts else labels.tensors, labels.problem)

    def _features(self, handle: DatasetHandle) -> list[str]:
        columns, is_table = self._table.columns, self.listing.data_type == TABLE
        target = handle.target and columns.own(handle.target)
        if not handle.features:
            names = [name for name in columns if name not in (target, self.listing.identifier)]
            return [name for name in names if not is_table or columns[name].type not in (TEXT, DATE)]
        self._table.require(handle.features)
        for name in handle.features:
            if columns.own(name) == target:
                raise DataError(f"{name!r} is the target. Leave it out of `features`.")
            if is_table and columns[name].type == TEXT:
                raise DataError(f"{name!r} is text, and a feature must be a number. Leave it out of `features`.")
        return list(handle.features)

    def _target(self, handle: DatasetHandle) -> Series | None:
        if not handle.target:
            return None
        self._table.require([handle.target])
        series: Series = self._table.columns[handle.target]
        if handle.classes and (series.type == DATE or series.values.ndim > 1 or handle.target in self._table.paths):
            raise DataError(f"{handle.target!r} does not have one label in each row. Leave out `classes`.")
        if any(isinstance(label, str) != (series.type == TEXT) for label in handle.classes):
            wanted = "text" if series.type == TEXT else "numbers"
            raise DataError(f"{handle.target!r} is {series.type} here, so `classes` must be {wanted}.")
        return series

    def _labels(self, handle: DatasetHandle, rows: Array) -> Read:
        """The target, as each label's place among the handle's `classes` if it has any."""
        series = self._target(handle)
        assert series and handle.target
        if handle.classes:
            places = spelling.Places(handle.classes)
            labels = np.asarray(series.plain(rows.ravel())).tolist()
            numbers = torch.tensor([places.get(label, _NO_CLASS) for label in labels], dtype=torch.int64)
            numbers = numbers.reshape(rows.shape)
        else:
            numbers = self._column(handle.target, rows)
        if (handle.classes or series.type == TEXT) and (numbers == _NO_CLASS).any():
            return Read(numbers, f"reading {handle.target!r}: a row's label is missing, or not among the `classes`")
        return Read(numbers)

    def _column(self, name: str, rows: Array) -> torch.Tensor:
        """Text is numbered in alphabetical order, with -1 where it is missing. Dates are days since 1970."""
        self._table.require([name])
        series: Series = self._table.columns[name]
        if self.listing.data_type == IMAGES and self._table.columns.own(name) == images.COLUMN:
            return torch.from_numpy(images.stacked(self._table, rows))
        values = np.array(series.values[rows])
        if series.type == DATE:
            values = np.where(series.missing(rows), np.nan, values / _MICROSECONDS_PER_DAY)
        dtype = _DTYPES.get(values.dtype.kind, np.int64)
        return torch.from_numpy(np.asarray(values, dtype))
