"""The labels of a private run. They come from what the owner has declared, and never from the rows."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from fedmq.node.training import hints
from fedmq.node.training.trainer import Trainer
from fedmq.shared.data.reader import Reader
from fedmq.shared.data.source import Source
from fedmq.shared.data.spelling import Label, Places, Spelled
from fedmq.shared.data.table import BOOLEAN, INTEGER, TEXT, Series, Table
from fedmq.shared.errors import DataError, PolicyError
from fedmq.shared.serde.messages import Labels, Setup

_MANY_ROWS = 10
HOW = "the owner must declare its values: `fedmq node dataset update NAME --categories COLUMN=A,B`."


def labels(table: Table, setup: Setup, trainer: Trainer, budgeted: bool) -> Labels:
    """The plan's `data` is shown only made-up rows, to learn its target, its number of features and its classes."""
    texts = {name: values for name, values in sorted(table.declared.items()) if table.columns[name].type == TEXT}
    # Without a budget, a value that many rows share is no secret, and a plan that maps codes may need a real one.
    values = ({} if budgeted else _commonest(table)) | {name: own[0] for name, own in table.declared.items()}
    reader = _made_up(table, setup, values)
    if setup.framework == "torch":
        with suppress(Exception):  # Only to refuse an undeclared target now, before a round is charged for it.
            trainer.dataset(_only_row(reader), labels=None)
        for name in (name for name, kind in reader.targets.items() if kind == TEXT):
            categories_of(table, name)
        return Labels(texts)

    def targets_with(column: str, choices: Sequence[Label]) -> set[Label]:
        rows = (_only_row(_made_up(table, setup, values | {column: choice})) for choice in choices)
        return {target for row in rows for target in trainer.outline(row)[1]}

    with hints.hinting(hints.MADE_UP_ROW):
        features, _ = trainer.outline(_only_row(reader))
        classes = _classes(table, list(reader.targets), budgeted, targets_with) if trainer.has_classes else ()
    return Labels(texts, classes, features)


def categories_of(table: Table, name: str) -> tuple[Label, ...]:
    if name not in (declared := Spelled(table.declared)):
        raise PolicyError(f"With `dp`, classes are not discovered from the rows. For {name!r}, {HOW}")
    return declared[name]


def require_agreed(own: Labels, agreed: Labels) -> None:
    require_covered(own.classes, agreed.classes)
    if own.features != agreed.features:
        raise DataError(f"X has {own.features} features here, and the model has {agreed.features}.")


def require_covered(own: Sequence[Label], sent: Sequence[Label]) -> None:
    """Were a declared label left out, a failure would show whether the chosen rows have it."""
    known = Places(sent)
    if not all(label in known for label in own):
        raise DataError("This run does not know every class that the owner has declared. Start a new run.")


def _classes(
    table: Table, named: list[str], budgeted: bool, targets_with: Callable[[str, Sequence[Label]], set[Label]]
) -> tuple[Label, ...]:
    """What the plan makes of the declared values of its target, which it may recode, as in y > 0.

    A plan that takes y from the frame has `named` no target, so that is the first declared column which moves y.
    Without a budget, an outcome that is no text and was not declared is taken to be binary, and checked.
    """
    candidates = table.declared
    if named:
        target = table.columns.own(named[0])
        kind = table.columns[target].type
        binary = (False, True) if kind == BOOLEAN else (0, 1)
        must_be_declared = budgeted or kind == TEXT or target in table.declared
        candidates = {target: categories_of(table, target) if must_be_declared else binary}
    for column, choices in candidates.items():
        if len(made := targets_with(column, choices)) > 1:
            return tuple(sorted(made))
    if budgeted and not named:
        raise PolicyError(f"With a budget, classes are not discovered from the rows. For the column behind y, {HOW}")
    return candidates[target] if named else (0, 1)


def _commonest(table: Table) -> dict[str, Label]:
    found = {}
    for name, series in table.columns.items():
        if series.values.ndim == 1 and series.type in (TEXT, INTEGER):
            values, counts = series.counted()
            if counts.max(initial=0) >= _MANY_ROWS:
                found[name] = values[counts.argmax()]
    return found


def _made_up(table: Table, setup: Setup, values: Mapping[str, Label]) -> Reader:
    """One row with these values, and otherwise with ones and empty text."""
    columns = {}
    for name, series in table.columns.items():
        shape = (1, *series.values.shape[1:])
        if series.type == TEXT:
            label = values.get(name, "")
            columns[name] = Series(TEXT, np.zeros(shape, series.values.dtype), json.dumps([label]))
        else:
            columns[name] = Series(series.type, np.full(shape, values.get(name, 1)).astype(series.values.dtype))
    row, unlabelled = dataclasses.replace(table, columns=columns), dataclasses.replace(setup, labels=None)
    return Reader(row, unlabelled)


def _only_row(reader: Reader) -> Source:
    return Source(reader, np.arange(1), training=True, path=None)
