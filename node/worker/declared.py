"""The labels of a private run. They come from what the owner has declared, and never from the rows."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedmq.node.worker.trainer import Trainer
from fedmq.shared.errors import DataError, PolicyError
from fedmq.shared.plans.source import Source
from fedmq.shared.serde.messages import Labels, Setup
from fedmq.shared.spelling import Spelled
from fedmq.shared.table import BOOLEAN, TEXT, Series, Table

HOW = "the owner must declare its values: `fedmq node dataset update NAME --categories COLUMN=A,B`."


def labels(table: Table, setup: Setup, trainer: Trainer, budgeted: bool) -> Labels:
    """The plan's `data` is shown one made-up row, to learn its target and its number of features."""
    texts = {name: values for name, values in sorted(table.declared.items()) if table.columns[name].type == TEXT}
    if setup.framework != "sklearn":
        return Labels(texts)
    source = Source(_made_up(table), np.arange(1), True, dataclasses.replace(setup, labels=None), None)
    features = trainer.features_from(source)
    return Labels(texts, _classes(table, list(source._targets), budgeted) if trainer.has_classes else (), features)


def categories_of(table: Table, name: str) -> tuple[Any, ...]:
    if name not in (declared := Spelled(table.declared)):
        raise PolicyError(
            f"With `dp`, classes are not discovered from the rows. The plan must name its target, and {HOW}"
        )
    return declared[name]


def require_covered(own: Sequence[Any], sent: Sequence[Any]) -> None:
    """Were a declared label left out, a failure would show whether the chosen rows have it."""
    known = Spelled(dict.fromkeys(sent))
    if not all(label in known for label in own):
        raise DataError("This run does not know every class that the owner has declared. Start a new run.")


def _classes(table: Table, targets: list[str], budgeted: bool) -> tuple[Any, ...]:
    """Without a budget, an outcome that is no text and was not declared is taken to be binary, and checked."""
    target = targets[0] if targets else ""
    kind = table.columns[target].type if target in table.columns else None
    if budgeted or kind == TEXT or target in Spelled(table.declared):
        return categories_of(table, target)
    return (False, True) if kind == BOOLEAN else (0, 1)


def _made_up(table: Table) -> Table:
    columns = {}
    for name, series in table.columns.items():
        shape = (1, *series.values.shape[1:])
        if series.type == TEXT:
            label = table.declared.get(name, ("",))[0]
            columns[name] = Series(TEXT, np.zeros(shape, series.values.dtype), json.dumps([label]))
        else:
            columns[name] = Series(series.type, np.ones(shape, series.values.dtype))
    return dataclasses.replace(table, columns=columns)
