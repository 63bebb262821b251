"""Excel workbooks, as the same numbered rows of text that a CSV file gives."""

import datetime
import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

from fedmq.node.datasets.sources.cells import Row
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.errors import DataError
from fedmq.shared.extras import require_extra
from fedmq.shared.text import listed

Sheet = Callable[[], Iterator[list[str]]]


def read_rows(path: Path, old_format: bool, reading: Reading, notes: Notes) -> Iterator[Row]:
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which hold no values
        sheets = Spelled(_xls(file.read()) if old_format else _xlsx(file))
        name = reading.sheet or _only_one(sheets)
        if name not in sheets and name.isdigit() and 0 < int(name) <= len(sheets):
            name = list(sheets)[int(name) - 1]
        if name not in sheets:
            raise DataError(f"There is no sheet {name!r}. The sheets: {listed(sheets)}.")
        notes.append(f"The sheet is {sheets.own(name)!r}.")
        yield from enumerate(sheets[name](), 1)


def _only_one(sheets: Mapping[str, Sheet]) -> str:
    """The name of the one sheet that has content. Raises if several have."""
    filled = [name for name, rows in sheets.items() if any(map(any, itertools.islice(rows(), 100)))]
    if len(filled) > 1:
        raise DataError(f"Several sheets have content: {listed(filled)}. Choose one with --sheet.")
    return (filled or list(sheets))[0]


def _xlsx(file: IO[bytes]) -> dict[str, Sheet]:
    book = require_extra("openpyxl", "excel", "An Excel file").load_workbook(file, read_only=True, data_only=True)

    def rows(sheet: Any) -> Iterator[list[str]]:
        sheet.reset_dimensions()  # Some programs state a wrong size, and the rest would be cut off.
        return ([_text(cell.value, cell.number_format) for cell in row] for row in sheet.iter_rows())

    return {sheet.title: partial(rows, sheet) for sheet in book.worksheets}


def _xls(content: bytes) -> dict[str, Sheet]:
    xlrd = require_extra("xlrd", "excel", "An Excel file")
    try:
        book = xlrd.open_workbook(file_contents=content, formatting_info=True, logfile=io.StringIO())
    except Exception as error:  # xlrd's errors share no base class.
        raise DataError(f"This workbook is damaged, or has a password ({error}). Save it again without one.") from None

    def text(cell: Any) -> str:
        if cell.ctype == xlrd.XL_CELL_DATE:
            return _text(xlrd.xldate_as_datetime(cell.value, book.datemode), "")
        value = {xlrd.XL_CELL_BOOLEAN: bool(cell.value), xlrd.XL_CELL_ERROR: "#N/A"}.get(cell.ctype, cell.value)
        return _text(value, book.format_map[book.xf_list[cell.xf_index].format_key].format_str)

    def rows(sheet: Any) -> Iterator[list[str]]:
        return (list(map(text, row)) for row in sheet.get_rows())

    return {sheet.name: partial(rows, sheet) for sheet in book.sheets()}


def _text(value: object, shown_as: str | None) -> str:
    """A cell's value as a CSV file would have it. `shown_as` is the cell's number format."""
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    if value == int(value) and abs(value) < 1e18:
        # A format such as 00000 is how Excel keeps the leading zeros of an identifier.
        digits = len(shown_as) if shown_as and not shown_as.strip("0") else 0
        return str(int(value)).zfill(digits)
    # 1.234 is written 1.2340, so that its point cannot pass for one between thousands.
    return re.sub(r"(\.\d{3})$", r"\g<1>0", repr(value))
