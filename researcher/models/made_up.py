"""Made-up rows, on which to see what a plan's `data` does with a model's columns."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from fedmq.shared.data import literals
from fedmq.shared.data.reader import compared_texts
from fedmq.shared.data.table import BOOLEAN, DATE, INTEGER, TEXT
from fedmq.shared.models import frames
from fedmq.shared.models.description import Description
from fedmq.shared.models.new_rows import NewRows, named_in
from fedmq.shared.models.new_source import NewReader, NewSource
from fedmq.shared.plans.plan import Plan, copied
from fedmq.shared.serde.messages import Column, Preparation
from fedmq.shared.serde.tensors import Array

_ROWS, _ROWS_OF_ARRAYS = 200, 8
_REHEARSED = 16  # rows
_WITH_GAPS, _WITH_GAPS_IF_WIDE, _WIDE = 24, 4, 200  # columns
_SPELLED_OUT = 100  # of the numbers in a plan's text, so many are among the wild values


def as_prepared(description: Description) -> Description:
    """For rows that have the derived columns already."""
    return replace(description, inputs=replace(description.inputs, preparation=Preparation(), features=()))


def rows(description: Description, wild: bool) -> pd.DataFrame:
    """`wild` numbers have both signs and every size, and include those that the plan spells out."""
    categories = description.categories
    count = _ROWS_OF_ARRAYS if any(column.shape for column in description.setup.columns) else _ROWS
    count, rng = max([count, *(2 * len(labels) for labels in categories.values())]), np.random.default_rng(0)
    quoted = literals.quoted(description.setup.source)
    spelled_out = sorted(value for value in quoted if isinstance(value, int | float) and abs(value) < 1e15)
    texts = compared_texts(description.setup.source)

    def values(column: Column) -> Array:
        if column.name in categories or column.type == TEXT:
            prefix = f"{column.name}_"  # as pandas names an indicator
            own = [text.removeprefix(prefix) for text in quoted if isinstance(text, str) and text.startswith(prefix)]
            labels = categories.get(column.name) or [*sorted(own), *texts, "0", "1"]
            return rng.permutation(np.resize(np.array(labels), count))
        if column.type == DATE:
            return rng.integers(0, 20_000, count).astype("datetime64[D]").astype("datetime64[us]")
        if column.type == BOOLEAN or (column.type == INTEGER and not wild):
            return rng.integers(0, 2, (count, *column.shape))
        numbers = rng.uniform(1, 100, (count, *column.shape))
        if wild:
            numbers *= rng.choice([-1, 1], numbers.shape) * 10.0 ** rng.integers(-3, 5, numbers.shape)
            some = spelled_out[: min(_SPELLED_OUT, numbers.size // 2)]
            numbers.flat[rng.choice(numbers.size, len(some), replace=False)] = some
        return numbers.astype(np.int64) if column.type == INTEGER else numbers

    made = {column.name: values(column) for column in description.schema}
    return pd.DataFrame({name: list(array) if array.ndim > 1 else array for name, array in made.items()})


def rehearsals(description: Description) -> Iterator[pd.DataFrame]:
    """A few rows at a time: plain ones, wild ones, and plain ones with a gap in one column."""
    plain = rows(description, wild=False)[:_REHEARSED]
    yield from (plain, rows(description, wild=True)[:_REHEARSED])
    source = description.setup.source
    if "frame" in literals.attributes(source):  # Any other reader refuses a gap that the preprocessor does not fill.
        scalars = [column.name for column in description.setup.columns if not column.shape]
        most = _WITH_GAPS_IF_WIDE if len(scalars) > _WIDE else _WITH_GAPS
        for name in dict.fromkeys([*named_in(source, scalars)[:_WITH_GAPS], *scalars[:most]]):
            yield plain.assign(**{name: plain[name].where(plain.index > 0)})


def reader(frame: pd.DataFrame, description: Description) -> NewReader:
    return NewReader(NewRows.of(frames.as_table(frame, description, list(frame)), description))


def columns_taken(plan: Plan, description: Description) -> tuple[list[str], list[str]]:
    """The features and the targets. Both are empty if the plan takes a frame or files, where they do not show."""
    description = as_prepared(description)
    if description.inputs.files:
        return [], []
    try:
        watched = reader(rows(description, wild=False), description)
        copied(plan).data(NewSource(watched))  # type: ignore[attr-defined]
    except Exception:
        return [], []
    return ([], []) if watched.has_given_a_frame else (list(dict.fromkeys(watched.taken)), list(watched.targets))
