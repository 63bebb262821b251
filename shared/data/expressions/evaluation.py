"""An expression's value in each row of a table."""

import json

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmq.shared.data.expressions import engine, syntax, vocabulary
from fedmq.shared.data.expressions.parts import Kind, Part
from fedmq.shared.data.expressions.translation import Translation
from fedmq.shared.data.table import BOOLEAN, DATE, FLOAT, INTEGER, TEXT, Series, Table
from fedmq.shared.errors import DataError
from fedmq.shared.serde.tensors import Array

_NOT_A_TIME = np.iinfo(np.int64).min


def meets(text: str, table: Table) -> Array:
    """A mask of the rows in which a condition is true. It is not where a value is missing."""
    series = evaluated(text, table)
    if series.type != BOOLEAN:
        expression = syntax.parsed(text)
        words = f"A criterion must be true or false, and this is {series.type}. Compare it with something."
        raise DataError(expression.problem(words, expression.root))
    return series.values == 1


def evaluated(text: str, table: Table) -> Series:
    """On a table without rows it checks the expression, and gives its type."""
    expression = syntax.parsed(text)
    translation = Translation(expression, table)
    result, shift = translation.result, translation.clock.shift
    if result.kind is Kind.INTERVAL:
        raise DataError(expression.problem("No column can hold an interval. Subtract two dates.", expression.root))
    columns = {name: _as_arrow(series, shift) for name, series in translation.inputs.items()}
    try:
        rows = engine.cursor(translation.clock.name).from_arrow(pa.table(columns or {"c": np.zeros(table.rows, bool)}))
        for _, helpers in sorted(translation.helpers.items()):
            rows = rows.project(", ".join(["*", *helpers]))
        values = rows.project(f"{result.sql} AS v").project(_stored_form(result, shift)).to_arrow_table().column(0)
    except duckdb.Error as error:  # Its words may quote a value.
        raise DataError(f"The expression cannot be evaluated ({type(error).__name__}).", private=str(error)) from None
    return _as_series(values, result, translation.clock.zone if result.type == "TIMESTAMPTZ" else None)


def _as_arrow(series: Series, shift: int) -> pa.Array:
    """With NULL for NaN, which would pass for the largest number. All sites get the same types."""
    values, missing = series.values, series.missing()
    if series.type == TEXT:
        return pa.DictionaryArray.from_arrays(pa.array(values, mask=missing), pa.array(series.categories, pa.string()))
    if series.type == DATE:
        zone = series.zone and "UTC"
        return pa.array(values + (shift if zone else 0), pa.timestamp("us", zone), mask=missing)
    if series.type != FLOAT:
        return pa.array(np.where(missing, 0, values).astype(bool if series.type == BOOLEAN else np.int64), mask=missing)
    if values.dtype.itemsize < 8:  # By way of its digits, the float32 nearest to 0.1 becomes 0.1.
        return pa.array(values.astype(np.float32), mask=missing).cast(pa.string()).cast(pa.float64())
    return pa.array(values, pa.float64(), mask=missing)


def _stored_form(result: Part, shift: int) -> str:
    if result.kind is Kind.TEXT:
        return f"CASE WHEN length(v) BETWEEN 1 AND {vocabulary.MAX_TEXT} THEN v END"
    if result.kind is Kind.DATE:
        return f"TRY(epoch_us(v) - {shift if result.type == 'TIMESTAMPTZ' else 0})"
    if result.kind is Kind.TRUTH:
        return "v"
    return "v::BIGINT" if result.is_whole else "CASE WHEN isfinite(v::DOUBLE) THEN v::DOUBLE END"


def _as_series(values: pa.ChunkedArray, result: Part, zone: str | None) -> Series:
    if result.kind is Kind.TEXT:
        labels = values.unique().drop_null().sort()
        codes = pc.index_in(values, labels).fill_null(-1).to_numpy()
        return Series(TEXT, codes.astype(np.int32), json.dumps(labels.to_pylist()))
    if result.kind is Kind.DATE:
        return Series(DATE, values.fill_null(_NOT_A_TIME).to_numpy(), zone=zone)
    kind = BOOLEAN if result.kind is Kind.TRUTH else INTEGER if result.is_whole else FLOAT
    return Series(kind, (values.cast(pa.float64(), safe=False) if values.null_count else values).to_numpy())
