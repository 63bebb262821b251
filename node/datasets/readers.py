"""From whatever an owner registers to a `Table`. A file is known by its first bytes, whatever it is called."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fedmq.node.datasets.sources import cells, delimited, folders, footers, frames, grid, spreadsheets
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data.table import FLOAT, INTEGER, Series, Table
from fedmq.shared.errors import DataError

_ZIP, _OLD_EXCEL, _PARQUET = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1"


def read(data: Path | pd.DataFrame, reading: Reading | None = None, notes: Notes | None = None) -> Table:
    """Read a file, a folder or a DataFrame. `reading` has the owner's flags, and remarks are appended to `notes`."""
    reading = reading or Reading()
    notes = [] if notes is None else notes
    if isinstance(data, pd.DataFrame):
        return _with_integers(frames.from_frame(data, reading, notes))
    if not data.is_file() and not data.is_dir():
        raise DataError(f"{data} is not a file or a folder.")
    try:
        if data.is_dir():
            return folders.read_folder(data, reading, notes, read)
        return _with_integers(_file(data, reading, notes))
    except DataError as error:
        raise DataError(str(error) if str(data) in str(error) else f"{data}: {error}") from None
    except (OSError, EOFError, ValueError, KeyError, SyntaxError, zlib.error, zipfile.BadZipFile) as error:
        raise DataError(f"Cannot read {data}: {error}") from None


def _with_integers(table: Table) -> Table:
    """Type as integer the float columns that have gaps and only whole numbers: one gap makes pandas store floats."""

    def retyped(series: Series) -> Series:
        has_gaps = series.values.ndim == 1 and series.type == FLOAT and np.isnan(series.values).any()
        return replace(series, type=INTEGER) if has_gaps and series.whole else series

    return replace(table, columns={name: retyped(series) for name, series in table.columns.items()})


def _file(path: Path, reading: Reading, notes: Notes) -> Table:
    with path.open("rb") as file:
        start = file.read(4)
    suffix = path.suffix.lower()
    if suffix in (".pt", ".pth"):
        return frames.read_torch(path, reading, notes)
    if suffix == ".npz":
        return frames.read_npz(path, reading, notes)
    if start == _PARQUET:
        return frames.read_parquet(path, reading, notes)
    if start == _ZIP and "xl/workbook.xml" not in zipfile.ZipFile(path).namelist():
        raise DataError("This is an archive, and no Excel workbook. Unpack it, or save the table as .xlsx or .csv.")
    is_workbook = start in (_ZIP, _OLD_EXCEL)
    if is_workbook:
        rows = spreadsheets.read_rows(path, old_format=start == _OLD_EXCEL, reading=reading, notes=notes)
        separator = None
    else:
        rows, separator = delimited.read_rows(path, reading, notes)
    found = grid.gather(rows, reading, notes)
    frames.require_distinct(found.names)
    conventions = cells.Conventions.of(found.columns, reading, separator)
    columns = {
        name: cells.Column(name, texts, found.lines, reading, notes).typed(conventions)
        for name, texts in zip(found.names, found.columns, strict=True)
    }
    table = footers.without_bare_total(Table(columns), found.lines, notes)
    # A workbook has other sheets, comments and earlier values, which no reader shows.
    return replace(table, is_whole_file=not is_workbook and table.rows == found.filled_lines)
