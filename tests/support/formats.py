"""Saving a DataFrame in each format that a node reads, with other libraries than those that read it where possible."""

import sqlite3
from contextlib import closing

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import xlwt

from fedmq import Query
from fedmq.node.datasets import readers
from fedmq.node.state.reading import Reading


def contents(table):
    """Each column's type and values, with None for a missing one."""
    return {
        name: (
            series.type,
            [None if gap else value for value, gap in zip(series.plain().tolist(), series.missing(), strict=True)],
        )
        for name, series in table.columns.items()
    }


def read(data, notes=None, **flags):
    return contents(readers.read(data, Reading(**flags), notes))


def written(folder, raw, name="table"):
    (folder / name).write_bytes(raw.encode() if isinstance(raw, str) else raw)
    return folder / name


def rows_of(frame):
    """The header and the rows, as Python values."""
    values = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    return [
        list(frame),
        *([one.to_pydatetime() if isinstance(one, pd.Timestamp) else one for one in row] for row in values),
    ]


def workbook(rows, formats=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, shown in dict(formats).items():
        book.active[cell].number_format = shown
    return book


def saved(book, folder):
    book.save(folder / "book")
    return folder / "book"


def _xls(frame, path):
    book = xlwt.Workbook()
    sheet, day = book.add_sheet("Data"), xlwt.easyxf(num_format_str="dd/mm/yy")
    for line, row in enumerate(rows_of(frame)):
        for column, value in enumerate(row):
            sheet.write(line, column, value, *([day] if hasattr(value, "year") else []))
    book.save(path)


def _parquet_folder(frame, path):
    path.mkdir()
    for part, rows in enumerate(np.array_split(np.arange(len(frame)), 2)):
        frame.iloc[rows].to_parquet(path / f"part-{part}.parquet", index=False)


def _npz(frame, path):
    def array(column):
        if column.dtype == "Int64":
            return column.to_numpy(float, na_value=np.nan)
        return column.to_numpy() if column.dtype.kind in "biufM" else column.fillna("").to_numpy(str)

    with path.open("wb") as file:
        np.savez(file, **{name: array(column) for name, column in frame.items()})


def _sqlite(frame, path):
    with closing(sqlite3.connect(path)) as database:
        frame.to_sql("visits", database, index=False)
    return Query(f"sqlite:///{path}", table="visits")


def _as_doubles(frame):
    """With times in nanoseconds, which older releases of pyreadstat take all times to be."""
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("datetime"), "datetime64[ns]"))
    return frame.astype({name: float for name, column in frame.items() if column.dtype == "Int64"})


_WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "french csv": lambda frame, path: frame.to_csv(
        path, sep=";", decimal=",", date_format="%d/%m/%Y %H:%M:%S", na_rep="NA", encoding="utf-8-sig", index=False
    ),
    "gzipped tsv": lambda frame, path: frame.to_csv(path, sep="\t", compression="gzip", index=False),
    "utf-16": lambda frame, path: frame.to_csv(path, encoding="utf-16", lineterminator="\r\n", index=False),
    "xlsx": lambda frame, path: workbook(rows_of(frame)).save(path),
    "xls": _xls,
    "parquet": lambda frame, path: frame.to_parquet(path),
    "parquet folder": _parquet_folder,
    "npz": _npz,
    "spss": lambda frame, path: pyreadstat.write_sav(_as_doubles(frame), str(path)),
    "compressed spss": lambda frame, path: pyreadstat.write_sav(_as_doubles(frame), str(path), compress=True),
    "stata": lambda frame, path: _as_doubles(frame).to_stata(path, write_index=False, version=118),
    "sas transport": lambda frame, path: pyreadstat.write_xport(_as_doubles(frame), str(path)),
    "sqlite": _sqlite,
    "frame": lambda frame, path: frame,
}
FORMATS = list(_WRITERS)


def save(frame, kind, folder):
    """What to register. A file has no suffix, since its content must tell what it is."""
    other = _WRITERS[kind](frame, folder / "export")
    return folder / "export" if other is None else other
