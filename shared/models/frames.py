"""From a user's DataFrame to a `Table`, by the types that a model was trained with."""

from collections.abc import Collection

import pandas as pd

from fedmq.shared.data import from_pandas, spelling
from fedmq.shared.data.table import Table
from fedmq.shared.errors import DataError
from fedmq.shared.models.description import Description


def as_table(frame: pd.DataFrame, description: Description, wanted: Collection[str]) -> Table:
    """Of the `wanted` columns only, so that nothing in the others is a reason to refuse it."""
    derived = spelling.Spelled({change.name: change for change in description.derivations})
    types = spelling.Spelled({one.name: one.type for one in description.setup.columns if one.name not in derived})
    keys, columns = set(map(spelling.name_key, wanted)), {}
    for written, values in frame.items():
        if spelling.name_key(name := spelling.plain(str(written))) in keys:
            if name in columns:
                raise DataError(f"Several columns are named {name!r}. Give each its own name.")
            columns[name] = from_pandas.series(name, values, types.get(name))
    return Table(columns)
