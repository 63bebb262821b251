"""From what already has types to a `Table`: a DataFrame, a Parquet file, or named arrays."""

import datetime
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedmq.node.datasets.sources.cells import text_series
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data import spelling
from fedmq.shared.data.table import ARRAYS, BOOLEAN, DATE, FLOAT, INTEGER, Series, Table
from fedmq.shared.errors import DataError
from fedmq.shared.extras import require_extra
from fedmq.shared.text import listed

_NUMERIC = {"b": BOOLEAN, "i": INTEGER, "u": INTEGER, "f": FLOAT}


def require_distinct(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        twice = pd.Index(names)[pd.Index(names).duplicated()].unique()
        raise DataError(
            f"Several columns are named {listed(map(repr, twice))}. Give each its own name, or use --columns."
        )


def from_frame(frame: pd.DataFrame, reading: Reading, notes: Notes) -> Table:
    names = [spelling.plain(str(name)) for name in frame.columns]
    require_distinct(names)
    return Table({name: _series(name, frame.iloc[:, at], reading, notes) for at, name in enumerate(names)})


def read_parquet(path: Path, reading: Reading, notes: Notes) -> Table:
    frame = pd.read_parquet(path)
    named = any(frame.index.names)
    table = from_frame(frame.reset_index(drop=not named), reading, notes)
    return replace(table, is_whole_file=named or isinstance(frame.index, pd.RangeIndex))


def read_npz(path: Path, reading: Reading, notes: Notes) -> Table:
    if not zipfile.is_zipfile(path):
        raise DataError("This is not an .npz archive. Save the arrays with numpy.savez.")
    with np.load(path, allow_pickle=False) as archive:
        return _from_arrays(archive, reading, notes)


def read_torch(path: Path, reading: Reading, notes: Notes) -> Table:
    torch = require_extra("torch", "torch", "A .pt file")
    try:
        with torch.serialization.safe_globals([torch.utils.data.TensorDataset]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, KeyError, IndexError):
        content = None
    content = (content,) if isinstance(content, torch.Tensor) else getattr(content, "tensors", content)
    if isinstance(content, list | tuple):
        names = "xy"[: len(content)] if len(content) <= 2 else [f"tensor_{at}" for at in range(len(content))]
        content = dict(zip(names, content, strict=True))
    if not isinstance(content, Mapping) or not all(isinstance(value, torch.Tensor) for value in content.values()):
        raise DataError(
            "A .pt file must hold tensors, a dict or list of them, or a TensorDataset. Other objects could run code."
        )
    wide = {str(name): t.float() if t.dtype == torch.bfloat16 else t for name, t in content.items()}
    table = _from_arrays({name: tensor.detach().to_dense().numpy() for name, tensor in wide.items()}, reading, notes)
    # A slice is saved with all of the tensor that it was cut from.
    slices = any(t.layout != torch.strided or t.untyped_storage().nbytes() > t.nbytes for t in content.values())
    return replace(table, is_whole_file=table.is_whole_file and not slices)


def _from_arrays(stored: Mapping[str, Any], reading: Reading, notes: Notes) -> Table:
    if absent := [name for name in reading.columns if name not in stored]:
        raise DataError(f"There is no array {listed(absent)}. The arrays: {listed(stored)}.")
    arrays = {name: np.asarray(stored[name]) for name in reading.columns or stored}
    lengths = {name: len(array) if array.ndim else None for name, array in arrays.items()}
    if len(set(lengths.values())) != 1 or None in lengths.values():
        raise DataError(
            f"Each array needs one entry for each row, but their lengths are {lengths}. Choose some with --columns."
        )
    columns = {}
    for name, array in arrays.items():
        if array.ndim > 1 and array.dtype.kind not in _NUMERIC:
            raise DataError(f"The array {name!r} has several axes, so it must hold numbers.")
        native = array.astype(array.dtype.newbyteorder("="), copy=False)
        if native.shape[1:] in ((), (1,)):
            columns[name] = _series(name, pd.Series(native.reshape(-1)), reading, notes)
        else:
            columns[name] = Series(_NUMERIC[array.dtype.kind], native)
    return Table(columns, ARRAYS, is_whole_file=len(columns) == len(stored))


def _series(name: str, column: pd.Series, reading: Reading, notes: Notes) -> Series:
    key = spelling.key(name)
    if key not in map(spelling.key, reading.hide) or key == spelling.key(reading.identifier):
        return _typed(name, column, reading, notes)
    try:
        return _typed(name, column, reading, [])
    except (DataError, TypeError, ValueError):  # A hidden column need not be of a type that we can read.
        return Series(FLOAT, np.full(len(column), np.nan))


def _typed(name: str, column: pd.Series, reading: Reading, notes: Notes) -> Series:
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    if reading.na:
        named = column.astype(str).str.strip().str.lower().isin([word.lower() for word in reading.missing_spellings])
        column = column.mask(named) if named.any() else column
    if name in reading.text and column.dtype.kind in "iuf":
        column = column.convert_dtypes().astype(object).map(str, na_action="ignore").astype(object)
    if column.dtype == object:
        sample = next(iter(column.dropna()), None)
        if isinstance(sample, Decimal):
            column = column.astype(np.float64)
        is_dates = isinstance(sample, datetime.date)
        if is_dates and not all(isinstance(value, datetime.date) for value in column.dropna()):
            raise DataError(f"The column {name!r} mixes dates with other values.")
        column = _moments(column) if is_dates else column.convert_dtypes(convert_string=False)
    if kind := _NUMERIC.get(column.dtype.kind):
        return Series(kind, column.to_numpy(np.float64, na_value=np.nan) if column.hasnans else column.to_numpy())
    if column.dtype.kind == "M":
        return Series(DATE, column.dt.tz_localize(None).to_numpy("datetime64[us]").view(np.int64))
    if column.dtype.kind not in "OU" or pd.api.types.infer_dtype(column) == "mixed":
        raise DataError(f"The column {name!r} holds something other than numbers, booleans, dates or text. --hide it.")
    codes, labels = pd.factorize(column.map(str, na_action="ignore"))
    verbatim = name in (reading.identifier, *reading.text)
    return text_series(name, list(labels), codes, verbatim=verbatim, notes=notes)


def _moments(column: pd.Series) -> pd.Series:
    """Python dates in microseconds, since pandas' nanoseconds end before 9999-12-31, which stands for "not yet"."""
    naive = (
        value.replace(tzinfo=None) if isinstance(value, datetime.datetime) else value
        for value in column.where(column.notna(), None)
    )
    return pd.Series(np.array(list(naive), "datetime64[us]"))
