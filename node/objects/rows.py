"""A registered dataset's rows as tensors, for a researcher who holds pointers to them."""

import numpy as np
import torch

from fedmq.shared.data import images
from fedmq.shared.data.table import ARRAYS, DATE, IMAGES, TABLE, TEXT, Series, Table
from fedmq.shared.errors import DataError, ObjectNotFoundError
from fedmq.shared.objects import trees
from fedmq.shared.serde.messages import Listing
from fedmq.shared.serde.tensors import Array

_KEPT_ORDERS = 16  # earlier shuffled orders, for passes that are still under way
_MICROSECONDS_PER_DAY = 86_400e6
_DTYPES = {"f": np.float32, "b": bool}  # by NumPy's kind of dtype. Any other becomes int64.


class Rows:
    """Reads the rows and columns of one dataset as tensors. The caller marks them as private."""

    def __init__(self, listing: Listing, table: Table) -> None:
        if listing.data_type not in (TABLE, ARRAYS, IMAGES):
            raise DataError(f"Pointers do not support data of the type {listing.data_type!r}. Use a plan.")
        self.listing, self._table = listing, table
        self._orders: dict[int, Array] = {}

    def shuffle(self) -> int:
        """Draw an order of the rows, which is never shown. Returns its key."""
        self._orders = dict(list(self._orders.items())[-_KEPT_ORDERS:])
        key = trees.new_id()
        self._orders[key] = np.random.default_rng().permutation(self._table.rows)
        return key

    def order(self, key: int) -> Array:
        """The order that `shuffle` drew under this key."""
        if key not in self._orders:
            raise ObjectNotFoundError("The node has restarted since this pass over the dataset began. Start another.")
        return self._orders[key]

    def read(self, index: int | slice | str | Array, target: str | None) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """The column that `index` names, or the rows that it selects.

        A table's numeric columns are stacked into one tensor, and other data has a tensor for each column. The column
        `target` comes last. Several tensors are returned as a tuple.
        """
        if isinstance(index, str):
            return self._column(index, np.arange(self._table.rows))
        rows = np.arange(self._table.rows)[index]
        names = [name for name in self._table.columns if name not in (target, self.listing.identifier)]
        if self.listing.data_type == TABLE:
            numeric = [name for name in names if self._table.columns[name].type not in (TEXT, DATE)]
            if not numeric:
                raise DataError("The table has no numeric column to make a row of. Index it by a column's name.")
            parts = [torch.stack([self._column(name, rows).float() for name in numeric], -1)]
        else:
            parts = [self._column(name, rows) for name in names]
        if target:
            parts.append(self._column(target, rows))
        return tuple(parts) if len(parts) > 1 else parts[0]

    def _column(self, name: str, rows: Array) -> torch.Tensor:
        """Text is numbered in alphabetical order, with -1 where it is missing. Dates are days since 1970."""
        self._table.require([name])
        series: Series = self._table.columns[name]
        if self.listing.data_type == IMAGES and name == images.COLUMN:
            return torch.from_numpy(images.stacked(self._table, rows))
        values = np.array(series.values[rows])
        if series.type == DATE:
            values = np.where(series.missing(rows), np.nan, values / _MICROSECONDS_PER_DAY)
        dtype = _DTYPES.get(values.dtype.kind, np.int64)
        return torch.from_numpy(np.asarray(values, dtype))
