"""A cohort's derived columns, made for the rows that a researcher gives to `predict`."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from fedmq.shared.algorithms.predictions import NODE_COLUMN, columns_by_name
from fedmq.shared.algorithms.preparation import Prepared, at_node, reads
from fedmq.shared.data import from_pandas
from fedmq.shared.data.spelling import Spelled, name_key
from fedmq.shared.data.table import Table
from fedmq.shared.errors import DataError
from fedmq.shared.serde.messages import Apply, Derivation, Derive, Predict, Preparation
from fedmq.shared.text import listed


def with_derived(
    frame: pd.DataFrame, columns: Sequence[str], preparation: Preparation, nodes: Sequence[str]
) -> pd.DataFrame:
    """From rows as the datasets of these `nodes` hold them, to rows with the `columns` that a model was fitted on."""
    given = columns_by_name(frame)
    changes = [change for change in preparation.changes if isinstance(change, Derivation)]
    recipe, _ = _recipe(changes, columns)
    if not recipe:
        return frame
    rows = frame.reset_index(drop=True)
    if not any(map(_differs_by_node, recipe)):
        return _derived(rows, columns, recipe, "").set_axis(frame.index)
    if NODE_COLUMN not in given or not given[NODE_COLUMN].isin(nodes).all():
        raise DataError(
            f"{next(filter(_differs_by_node, recipe)).name!r} is derived differently at each node. Give the table a "
            f"column {NODE_COLUMN!r} that says whose coding each row has: {listed(map(repr, nodes))}."
        )
    groups = [(str(node), own) for node, own in rows.groupby(given[NODE_COLUMN].to_numpy())] or [(nodes[0], rows)]
    parts = [_derived(own, columns, at_node(node, recipe), node) for node, own in groups]
    return pd.concat(parts).sort_index().set_axis(frame.index)


def replaced(columns: Sequence[str], preparation: Preparation, nodes: Sequence[str]) -> list[str]:
    """Those of the `columns` that are derived from a column of the same name."""
    changes = [change for change in preparation.changes if isinstance(change, Derivation)]
    found = set[Hashable]()
    for node in nodes:
        recipe, sources = _recipe(at_node(node, changes), columns)
        found |= {name_key(change.name) for change in recipe}.intersection(map(name_key, sources))
    return [name for name in columns if name_key(name) in found]


def _recipe(changes: Sequence[Derivation], columns: Sequence[str]) -> tuple[list[Derivation], list[str]]:
    """The changes that the columns depend on, and the columns that those begin with.

    What an analysis has made may depend on all of a site's rows, so the table must bring it.
    """
    wanted, brought, recipe = {name_key(name): name for name in columns}, [], list[Derivation]()
    for at, change in reversed(list(enumerate(changes))):
        if not wanted.pop(key := name_key(change.name), None):
            continue
        if not isinstance(change, Apply):
            recipe.insert(0, change)
            wanted |= {name_key(name): name for name in reads(change)}
        elif any(key in map(name_key, reads(one)) for one in changes[: at + 1]):
            raise DataError(
                f"The step {change.step} of an analysis has replaced {change.name!r}, and `predict` cannot repeat it. "
                "Derive that column under a new name, and fit the model again."
            )
        else:
            brought.append(change.name)
    return recipe, [*wanted.values(), *brought]


def _differs_by_node(change: Derivation) -> bool:
    return bool(change.by_node) if isinstance(change, Derive) else isinstance(change, Predict) and change.by_site


def _derived(rows: pd.DataFrame, columns: Sequence[str], changes: Sequence[Derivation], node: str) -> pd.DataFrame:
    given, (recipe, sources) = columns_by_name(rows), _recipe(changes, columns)
    if absent := [name for name in sources if name not in given]:
        raise DataError(
            f"The table has no column {listed(map(repr, absent))}, which the model needs. Give it the columns as the "
            "datasets have them, before `derive`."
        )
    table = Table({name: from_pandas.series(name, given[name], None) for name in sources})
    for change in recipe:
        table = Prepared.of(node, table, None).after(change, any_expression=True).table
    made = Spelled({one.name: pd.Series(table.columns[one.name].plain(), rows.index) for one in recipe})
    for name in made:
        if name in given and name_key(name) not in map(name_key, sources) and not _agree(given[name], made[name]):
            raise DataError(
                f"The model derives {name!r} from other columns, and the table has other values under that name. "
                "Drop that column."
            )
    return pd.DataFrame({**given, **{given.own(name): values for name, values in made.items()}})


def _agree(given: pd.Series, made: pd.Series) -> bool:
    """In the rows where both have a value."""
    both = given.notna() & made.notna()
    ours, theirs = made[both], given[both].astype(object).infer_objects()
    if ours.dtype.kind in "biuf" and theirs.dtype.kind in "biuf":
        return np.allclose(theirs.astype(float), ours.astype(float), atol=1e-12)
    return theirs.tolist() == ours.tolist()
