"""A pandas DataFrame. Its index is no column."""

import pandas as pd
import pyarrow as pa

from fedmq.node.datasets.tables import typed
from fedmq.node.datasets.tables.column import Column, columns_named
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data.table import Table


def read(frame: pd.DataFrame, reading: Reading, notes: Notes) -> Table:
    columns = columns_named(list(map(str, frame.columns)), reading, notes)
    pairs = zip(columns, frame.items(), strict=True)
    return Table({column.name: typed.read(column, as_array(column, values)) for column, (_, values) in pairs})


def as_array(column: Column, values: pd.Series) -> pa.Array | pa.ChunkedArray:
    if isinstance(values.dtype, pd.SparseDtype):
        values = values.sparse.to_dense()
    if isinstance(values.dtype, pd.ArrowDtype) or values.dtype.kind in "biufM":
        return pa.array(values, from_pandas=True)
    return typed.from_objects(column, values.astype(object).where(values.notna(), None).tolist())
