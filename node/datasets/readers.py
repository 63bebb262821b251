"""From whatever an owner registers to a `Table`. A file is known by its first bytes, whatever it is called."""

import re
import zipfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from fedmq.node.datasets import foreign, limits
from fedmq.node.datasets.sources import (
    arrays,
    databases,
    delimited,
    dicom,
    folders,
    frames,
    images,
    nifti,
    packages,
    parquet,
    workbooks,
)
from fedmq.node.state.query import Query
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data.table import FLOAT, INTEGER, Series, Table
from fedmq.shared.errors import DataError

Data: TypeAlias = Path | pd.DataFrame | Query
_Reader = Callable[[Path, Reading, Notes], Table]

_ZIP = b"PK\x03\x04"
_BY_FIRST_BYTES: dict[bytes, _Reader] = {
    parquet.MAGIC + rb"[\x00-\x1f]": parquet.read,
    rb"\xd0\xcf\x11\xe0": workbooks.read_xls,
    rb"\$FL[23]": packages.read_spss,
    rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01\x00": packages.read_stata,
    rb"\x00{12}\xc2\xea\x81\x60": packages.read_sas,
    rb"HEADER RECORD\*{7}LIB": packages.read_sas_transport,
    rb"\x80\x02\x8a\x0al\xfc\x9c": arrays.read_torch,  # as torch saved before version 1.6
}
_BY_MEMBER: dict[str, _Reader] = {
    r"xl/workbook\.xml": workbooks.read_xlsx,
    r"[^/]*/data\.pkl": arrays.read_torch,
    r".*\.npy": arrays.read_npz,
}


def read(data: Data, reading: Reading | None = None, notes: Notes | None = None) -> Table:
    """`reading` has the owner's flags. Each rule that changed something appends a remark to `notes`."""
    reading = reading or Reading()
    notes = [] if notes is None else notes
    if isinstance(data, pd.DataFrame):
        return _with_integers(frames.read(data, reading, notes))
    if isinstance(data, Query):
        return _with_integers(databases.read(data, reading, notes))
    with foreign.explained(data):
        if not data.is_file() and not data.is_dir():
            raise DataError(f"{data} is not a file or a folder.")
        return _with_integers((_folder if data.is_dir() else _reader_of(data))(data, reading, notes))


def sheets(path: Path) -> list[str]:
    """Those of a workbook. Any other file has none."""
    listers = {workbooks.read_xlsx: workbooks.sheets_of_xlsx, workbooks.read_xls: workbooks.sheets_of_xls}
    with foreign.explained(path):
        lister = listers.get(_reader_of(path)) if path.is_file() else None  # type: ignore[arg-type]
        return lister(path) if lister else []


def _reader_of(path: Path) -> _Reader:
    with path.open("rb") as file:
        start = file.read(foreign.START_BYTES)
    if start.startswith(_ZIP):
        return _reader_of_archive(path)
    return next((reader for pattern, reader in _BY_FIRST_BYTES.items() if re.match(pattern, start)), delimited.read)


def _reader_of_archive(path: Path) -> _Reader:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    foreign.require_no_password(members)
    limits.require_growth(sum(member.file_size for member in members), path.stat().st_size)
    for pattern, reader in _BY_MEMBER.items():
        if any(re.fullmatch(pattern, member.filename) for member in members):
            return reader
    raise foreign.other_archive(members)


def _folder(folder: Path, reading: Reading, notes: Notes) -> Table:
    files = folders.files_in(folder, reading, notes)
    within = [path for path in files if path.parent != folder]
    if any(map(nifti.is_scan, within)):
        return nifti.read(folder, files, reading, notes, read)
    if any(map(dicom.is_dicom, files)):
        return dicom.read(folder, files, reading, notes, read)
    if any(map(images.is_image, within)):
        return images.read(folder, files, reading, notes)
    if any(map(parquet.is_part, files)):
        return parquet.read_folder(folder, files, reading, notes)
    raise DataError(
        "A dataset's folder needs a folder of images for each class, one of NIfTI files for each subject, "
        "DICOM files, or Parquet files."
    )


def _with_integers(table: Table) -> Table:
    """Type as integer the float columns that have gaps and only whole numbers: one gap makes pandas store floats."""

    def retyped(series: Series) -> Series:
        is_integer = series.type == FLOAT and series.whole and np.isnan(series.values).any()
        return replace(series, type=INTEGER) if is_integer else series

    return replace(table, columns={name: retyped(series) for name, series in table.columns.items()})
