"""A Parquet file, or a folder of them as Spark, Hive and Arrow write it: site=lyon/year=2024/part-0.parquet."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fedmq.node.datasets import limits
from fedmq.node.datasets.sources import folders, frames
from fedmq.node.datasets.tables import inference, typed
from fedmq.node.datasets.tables.cells import Cells, encoded
from fedmq.node.datasets.tables.column import Column, columns_named
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data.table import Series, Table
from fedmq.shared.errors import DataError
from fedmq.shared.text import counted, listed

MAGIC = b"PAR1"
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_BATCH_ROWS = 1 << 20
_DELTA = {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}  # Arrow gives these as plain text, each repeat spelled out.
_DELTA_BATCH_ROWS = 256
_BYTES_IN_A_CHARACTER = 4


def read(path: Path, reading: Reading, notes: Notes) -> Table:
    part = _Part(path)
    columns = _columns([part], columns_named(part.names, reading, notes))
    return Table(columns, is_whole_file=not part.has_unnamed_index)


def is_part(path: Path) -> bool:
    if path.suffix:
        return path.suffix.lower() in (".parquet", ".parq", ".pq")
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def read_folder(folder: Path, files: Sequence[Path], reading: Reading, notes: Notes) -> Table:
    """`files` are all that the folder holds. Names that start with an underscore are the writer's own bookkeeping."""
    if (folder / "_delta_log").exists() or any(folder.glob("metadata/*.metadata.json")):
        raise DataError("This is a Delta or Iceberg table, whose files also hold deleted rows. Export it as Parquet.")
    written = [path for path in files if not any(map(_is_bookkeeping, path.relative_to(folder).parts))]
    paths = list(filter(is_part, written))
    folders.note_left_out(folder, set(written) - set(paths), "no Parquet", notes)
    if not (parts := list(map(_Part, paths))):
        raise DataError("No Parquet file in it is finished.")
    keys = [_partition(part.path.relative_to(folder)) for part in parts]
    for part, key in zip(parts, keys, strict=True):
        if differing := sorted({*part.names, *key} ^ {*parts[0].names, *keys[0]}):
            raise DataError(f"Only one of {parts[0].path} and {part.path} has {listed(map(repr, differing))}.")
    in_files = len(parts[0].names)
    names = [*parts[0].names, *(name for name in keys[0] if name not in parts[0].names)]
    columns = columns_named(names, reading, notes)
    found = _columns(parts, columns[:in_files])
    part_of_row = np.repeat(np.arange(len(parts)), [part.rows for part in parts])
    for name, column in zip(names[in_files:], columns[in_files:], strict=True):
        cells = Cells(column, [key[name] for key in keys], part_of_row)
        found[column.name] = inference.typed(cells, inference.Conventions(reading, mark="."))
    notes.append(f"It is read from {counted(len(parts), 'Parquet file')}.")
    return Table(found)


def _is_bookkeeping(name: str) -> bool:
    return name.startswith("_") and "=" not in name


def _partition(path: Path) -> dict[str, str]:
    if unnamed := [name for name in path.parent.parts if "=" not in name]:
        raise DataError(
            f"The folder {unnamed[0]!r} does not say what its name means. Rename it to COLUMN={unnamed[0]}."
        )
    pairs = (name.split("=", 1) for name in path.parent.parts)
    return {unquote(name): "" if value == _NO_VALUE else unquote(value) for name, value in pairs}


def _columns(parts: Sequence["_Part"], columns: Sequence[Column]) -> dict[str, Series]:
    rows, file_size = sum(part.rows for part in parts), sum(part.path.stat().st_size for part in parts)
    limits.require_shape(rows, len(columns), file_size)
    limits.require_growth(sum(part.expanded for part in parts), file_size)
    by_name = dict(zip(parts[0].names, columns, strict=True))
    pieces = [part.arrays(by_name) for part in parts]
    found = {}
    for name, column in by_name.items():
        try:
            whole = pa.concat_tables(
                [pa.table([piece.pop(name)], [name]) for piece in pieces], promote_options="permissive"
            )
        except (pa.ArrowTypeError, pa.ArrowInvalid):
            if not column.is_hidden:
                raise DataError(f"The files hold different types in the column {name!r}.") from None
            whole = pa.table([pa.nulls(rows)], [name])
        found[column.name] = typed.read(column, whole[name])
    return found


class _Part:
    """One file. All but `arrays` comes from its footer, which says what reading it will cost."""

    def __init__(self, path: Path) -> None:
        self.path, self._spelled_out = path, 0
        try:
            self._footer = pq.read_metadata(path)
        except (pa.ArrowInvalid, OSError) as error:
            raise DataError(f"{path} is cut short or damaged, or is no Parquet file ({error}).") from None
        self._schema = self._footer.schema.to_arrow_schema()
        groups = [self._footer.row_group(at) for at in range(self._footer.num_row_groups)]
        self._chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
        self.rows = sum(group.num_rows for group in groups)
        widest = sum(self._footer.schema.column(at).length or 0 for at in range(self._footer.num_columns))
        self.expanded = sum(chunk.total_uncompressed_size for chunk in self._chunks) + self.rows * max(0, widest)
        # pandas stores its index as columns, or as a range in the footer. One without a name only counts the rows.
        of_pandas = self._schema.pandas_metadata or {}
        index = of_pandas.get("index_columns", [])
        named_ranges = [one for one in index if isinstance(one, dict) and one["name"] is not None]
        ranges = {str(one["name"]): range(one["start"], one["stop"], one["step"]) for one in named_ranges}
        self._ranges = {name: numbers for name, numbers in ranges.items() if len(numbers) == self.rows}  # or is stale
        kinds = {one["field_name"]: str(one["numpy_type"]) for one in of_pandas.get("columns", [])}
        self._only_pandas_knows = [name for name, kind in kinds.items() if kind.startswith(("period", "interval"))]
        stored = [name for name in index if isinstance(name, str) and name in self._schema.names]
        named = [name for name in stored if not name.startswith("__index_level_")]
        self.has_unnamed_index = len(named) < len(stored)
        self.names = [*self._ranges, *named, *(name for name in self._schema.names if name not in stored)]

    def arrays(self, columns: dict[str, Column]) -> dict[str, pa.Array | pa.ChunkedArray]:
        for chunk in self._chunks:
            average = chunk.total_uncompressed_size // max(1, chunk.num_values) // _BYTES_IN_A_CHARACTER
            limits.require_cell(average, f"The column {chunk.path_in_schema!r}")
        delta = {chunk.path_in_schema for chunk in self._chunks if _DELTA & set(chunk.encodings)}
        texts = [field.name for field in self._schema if typed.is_text(field.type) and field.name not in delta]
        found = {name: pa.array(numbers, pa.int64()) for name, numbers in self._ranges.items()}
        for name in columns.keys() & self._only_pandas_knows:
            found[name] = frames.as_array(columns[name], pd.read_parquet(self.path, columns=[name]).reset_index()[name])
        options = {"metadata": self._footer, "read_dictionary": texts, "coerce_int96_timestamp_unit": "us"}
        with pq.ParquetFile(self.path, **options) as file:
            kinds = dict(zip(file.schema_arrow.names, file.schema_arrow.types, strict=True))
            for name in columns.keys() - found.keys():
                found[name] = self._array(file, name, kinds[name], columns[name], name in delta)
        return found

    def _array(self, file: pq.ParquetFile, name: str, kind: pa.DataType, column: Column, is_delta: bool) -> pa.Array:
        if not typed.is_readable(kind):
            return pa.array(typed.unreadable(column, self.rows).values)
        batches = file.iter_batches(_DELTA_BATCH_ROWS if is_delta else _BATCH_ROWS, columns=[name])
        chunks = (batch.column(name) for batch in batches)
        if is_delta and kind in (pa.string(), pa.large_string()):
            chunks, kind = (encoded(column, chunk) for chunk in chunks), pa.dictionary(pa.int32(), kind)
        return pa.chunked_array(map(self._counted, chunks) if is_delta else chunks, kind)

    def _counted(self, chunk: pa.Array) -> pa.Array:
        """A text that is stored as its difference from the one before is longer than the footer says."""
        self._spelled_out += chunk.nbytes
        limits.require_growth(self._spelled_out, self.path.stat().st_size)
        return chunk
