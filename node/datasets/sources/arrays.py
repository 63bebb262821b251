"""Named arrays, with a row along each first axis: NumPy's .npz and torch's .pt."""

import math
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedmq.node.datasets import limits
from fedmq.node.datasets.tables import missing, typed
from fedmq.node.datasets.tables.column import Column, columns_named
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data.table import ARRAYS, BOOLEAN, FLOAT, INTEGER, Series, Table
from fedmq.shared.errors import DataError
from fedmq.shared.extras import require_extra
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

_NUMERIC = {"b": BOOLEAN, "i": INTEGER, "u": INTEGER, "f": FLOAT}


def read_npz(path: Path, reading: Reading, notes: Notes) -> Table:
    with zipfile.ZipFile(path) as archive:
        limits.require_shape(0, len(archive.infolist()))
        cells = sum(_checked_length(archive, member) for member in archive.infolist())
    limits.require_cells(cells, path.stat().st_size)
    with np.load(path, allow_pickle=False) as arrays:
        return _table(arrays, reading, notes)


def read_torch(path: Path, reading: Reading, notes: Notes) -> Table:
    torch = require_extra("torch", "torch", "A .pt file")
    torch.serialization.add_safe_globals([torch.utils.data.TensorDataset])
    try:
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
    # A sparse or expanded tensor is much larger than what is saved of it.
    limits.require_growth(sum(math.prod(t.shape) * t.element_size() for t in content.values()), path.stat().st_size)
    limits.require_cells(sum(len(t) for t in content.values() if t.ndim), path.stat().st_size)
    wide = {str(name): t.float() if t.dtype == torch.bfloat16 else t for name, t in content.items()}
    table = _table({name: tensor.detach().to_dense().numpy() for name, tensor in wide.items()}, reading, notes)
    # A slice is saved with all of the tensor that it was cut from.
    slices = any(t.layout != torch.strided or t.untyped_storage().nbytes() > t.nbytes for t in content.values())
    return replace(table, is_whole_file=table.is_whole_file and not slices)


def _checked_length(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    """An array's number of rows. NumPy sets aside the memory that its header asks for, before it reads anything."""
    with archive.open(member) as file:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise DataError(f"The array {member.filename!r} holds Python objects, which could run code.")
    rows = shape[0] if shape else 0
    limits.require_shape(rows, 1)
    if math.prod(shape) * dtype.itemsize > member.file_size:
        raise DataError(f"The array {member.filename!r} is cut short.")
    return rows


def _table(stored: Mapping[str, Any], reading: Reading, notes: Notes) -> Table:
    if absent := [name for name in reading.columns if name not in stored]:
        raise DataError(f"There is no array {listed(absent)}. The arrays: {listed(stored)}.")
    arrays = {name: np.asarray(stored[name]) for name in reading.columns or stored}
    lengths = {name: len(array) if array.ndim else None for name, array in arrays.items()}
    if len(set(lengths.values())) != 1 or None in lengths.values():
        raise DataError(
            f"Each array needs one entry for each row, but their lengths are {lengths}. Choose some with --columns."
        )
    pairs = zip(columns_named(list(arrays), reading, notes), arrays.values(), strict=True)
    columns = {column.name: _series(column, array) for column, array in pairs}
    return Table(columns, ARRAYS, is_whole_file=len(columns) == len(stored))


def _series(column: Column, array: Array) -> Series:
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.shape[1:] not in ((), (1,)):
        if array.dtype.kind not in _NUMERIC:
            raise DataError(f"The array {column.name!r} has several axes, so it must hold numbers.")
        return missing.without_named(column, Series(_NUMERIC[array.dtype.kind], array))
    if array.dtype.kind not in "biufMSU":
        return typed.unreadable(column, len(array))
    flat = array.reshape(-1)
    return typed.read(column, pa.array(flat.astype("datetime64[us]") if flat.dtype.kind == "M" else flat))
