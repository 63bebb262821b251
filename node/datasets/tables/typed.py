"""Columns that come with a type: from a DataFrame, Parquet, a database or a statistical package."""

import datetime
import decimal
import uuid
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmq.node.datasets.tables import dates, labels, missing, numbers
from fedmq.node.datasets.tables.cells import Cells, encoded
from fedmq.node.datasets.tables.column import Column
from fedmq.node.datasets.tables.sheet import mask_of
from fedmq.shared.data import zones
from fedmq.shared.data.table import BOOLEAN, DATE, FLOAT, Series
from fedmq.shared.errors import DataError

_CALENDAR = np.array(["0000-12-31", "10000-01-01"], "datetime64[D]")  # with a day to spare, for zones
_CONTAINERS = (list, tuple, dict, set, np.ndarray, datetime.timedelta, complex)


def is_readable(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return not (pa.types.is_nested(kind) or pa.types.is_duration(kind) or pa.types.is_interval(kind))


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


def unreadable(column: Column, rows: int) -> Series:
    """A hidden column need not be of a type that we can read."""
    if not column.is_hidden:
        raise DataError(
            f"The column {column.name!r} holds something other than numbers, booleans, dates or text. --hide it."
        )
    return Series(FLOAT, np.full(rows, np.nan))


def read(column: Column, values: pa.Array | pa.ChunkedArray) -> Series:
    values = values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])
    try:
        series = _series(column, values) if is_readable(values.type) else None
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # bytes that are no text, or a type that is rarer still
        series = None
    return series or unreadable(column, len(values))


def from_objects(column: Column, values: Sequence[Any]) -> pa.Array:
    """Python values as an array, with None for a missing one. Arrow alone would cut some to fit the first."""
    kinds = set(map(type, values)) - {type(None)}

    def all_are(*classes: type) -> bool:
        return all(issubclass(kind, classes) for kind in kinds)

    if any(issubclass(kind, _CONTAINERS) for kind in kinds):
        return pa.nulls(len(values), pa.list_(pa.null()))
    if np.datetime64 in kinds:
        return from_objects(
            column, [one.astype("datetime64[us]").item() if type(one) is np.datetime64 else one for one in values]
        )
    if kinds and all_are(datetime.date):
        return _moments(column, values)
    if any(issubclass(kind, datetime.date) for kind in kinds) and not column.flags & {"hide", "text"}:
        raise DataError(f"The column {column.name!r} mixes dates with other values. Correct them, or say --text.")
    if all_are(str) or all_are(bytes) or all_are(bool, np.bool_):
        return pa.array(values)
    if all_are(Number):
        return _numbers(values)
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def objects(values: pa.Array) -> list[Any]:
    """The reverse of `from_objects`."""
    if pa.types.is_timestamp(values.type) and values.type.tz == zones.SEVERAL:
        values = values.view(pa.timestamp("us", "UTC"))
    return [[]] * len(values) if pa.types.is_list(values.type) else values.to_pylist()


def as_text(values: pa.Array, text_of: Callable[[Any], str]) -> pa.Array:
    """`text_of` is called once for each distinct value that is not missing."""
    found = values.dictionary_encode()
    return pa.array(map(text_of, found.dictionary.to_pylist()), pa.string()).take(found.indices)


def _numbers(values: Sequence[Any]) -> pa.Array:
    """Integers stay exact: those that neither an integer nor a float could hold become text."""
    present = [value for value in values if value is not None]
    is_long = any(not isinstance(value, float) and numbers.EXACT < abs(float(value)) < np.inf for value in present)
    if not is_long and not all(map(_is_integer, present)):
        return pa.array([None if value is None else float(value) for value in values], from_pandas=True)
    if not all(float(value).is_integer() and value == int(value) for value in present):
        return pa.array([None if value is None else str(value) for value in values])
    whole = [None if value is None else int(value) for value in values]
    if all(abs(int(value)) < 2**63 for value in present):
        return pa.array(whole, pa.int64())
    return pa.array([None if value is None else str(value) for value in whole])


def _is_integer(value: object) -> bool:
    if isinstance(value, decimal.Decimal):
        return value.is_finite() and value == int(value)
    return isinstance(value, int | np.integer)


def _moments(column: Column, values: Sequence[datetime.date | None]) -> pa.Array:
    moments = [
        value if value is None or isinstance(value, datetime.datetime) else datetime.datetime(*value.timetuple()[:3])
        for value in values
    ]
    clocks = {moment.tzinfo and _zone_of(moment) for moment in moments if moment}
    if None in clocks and len(clocks) > 1 and not column.is_hidden:
        raise DataError(f"The column {column.name!r} has times with a zone and times without. Give each its zone.")
    zone = clocks.pop() if len(clocks) == 1 else zones.SEVERAL
    instants = pa.array([moment and zones.microseconds(moment, None) for moment in moments], pa.int64())
    return instants.view(pa.timestamp("us", zone))


def _zone_of(moment: datetime.datetime) -> str:
    name = getattr(moment.tzinfo, "key", None) or getattr(moment.tzinfo, "zone", None)
    return name or f"{moment:%z}"[:3] + ":" + f"{moment:%z}"[3:5]


def _series(column: Column, values: pa.ChunkedArray) -> Series:
    kind = values.type
    if is_text(kind):
        return _text(column, values)
    if pa.types.is_dictionary(kind):
        return _series(column, values.cast(kind.value_type))
    if pa.types.is_null(kind):
        return Series(FLOAT, np.full(len(values), np.nan))
    if not pa.types.is_primitive(kind) or pa.types.is_time(kind):
        return _series(column, _through_python(column, values))
    if "text" in column.flags:
        return _text(column, pa.chunked_array([_written_out(values.combine_chunks())]))
    if pa.types.is_temporal(kind):
        return missing.without_named(column, _dates(column, values))
    gaps = mask_of(values.is_null())
    if pa.types.is_boolean(kind):
        return Series(BOOLEAN, (values.cast(pa.float64()) if gaps.any() else values).to_numpy())
    if pa.types.is_integer(kind):
        return missing.without_named(column, numbers.integers(column, values.fill_null(0).to_numpy(), gaps))
    return missing.without_named(column, Series(FLOAT, values.to_numpy()))


def _through_python(column: Column, values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Decimals, times of day and the like, converted once for each distinct value."""
    if isinstance(values.type, pa.BaseExtensionType):
        given = values.to_pylist()
        if not all(isinstance(one, uuid.UUID | str | None) for one in given):
            raise pa.ArrowNotImplementedError
        return pa.chunked_array([from_objects(column, given)])
    found = values.combine_chunks().dictionary_encode()
    return pa.chunked_array([from_objects(column, found.dictionary.to_pylist()).take(found.indices)])


def _dates(column: Column, values: pa.ChunkedArray) -> Series:
    without_zone = values.cast(pa.timestamp(values.type.unit)) if pa.types.is_timestamp(values.type) else values
    days = without_zone.to_numpy().astype("datetime64[D]")
    if ((days < _CALENDAR[0]) | (days > _CALENDAR[1])).any() and not column.is_hidden:
        raise DataError(
            f"The column {column.name!r} has dates outside the years 1 to 9999. Correct them, or --hide it."
        )
    zone = getattr(values.type, "tz", None)
    try:
        zone = "UTC" if zone and zone != zones.SEVERAL and zones.clock(zone) == datetime.UTC else zone
    except (KeyError, ValueError):
        column.note(f"its zone {zone!r} is unknown here, so its times are given in UTC")
        zone = "UTC"
    instants = without_zone.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    return Series(DATE, instants.fill_null(dates.NONE).to_numpy(), zone=zone)


def _written_out(values: pa.Array) -> pa.Array:
    if pa.types.is_temporal(values.type):
        return pa.array([moment and str(moment) for moment in objects(values)], pa.string())
    if not pa.types.is_floating(values.type):
        return values.cast(pa.string())
    in_its_precision = values.type.to_pandas_dtype()
    present = pc.if_else(pc.is_nan(values), None, values)
    return as_text(present, lambda number: np.format_float_positional(in_its_precision(number), trim="-"))


def _text(column: Column, values: pa.ChunkedArray) -> Series:
    as_codes = pa.dictionary(pa.int32(), pa.large_string())
    chunks = [
        encoded(column, chunk.cast(as_codes if pa.types.is_dictionary(chunk.type) else pa.large_string()))
        for chunk in values.chunks
    ]
    cells = Cells.of(column, chunks)
    missing.remove_named(cells)
    if "number" in column.flags:
        missing.remove_among_values(cells)
        cells.refuse([cell for cell in cells.counts if not numbers.is_number(cell)], "is not a number")
        return numbers.read(cells, "," if numbers.marks_proven(cells.counts) == {","} else ".") or labels.read(cells)
    return labels.read(cells)
