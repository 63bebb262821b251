"""Excel workbooks, as the same text cells that a CSV file gives. Only cells with content cost anything."""

import bisect
import datetime
import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from fedmq.node.datasets import limits
from fedmq.node.datasets.tables import dates, grid, numbers
from fedmq.node.datasets.tables.sheet import BLANKS, Block, Doubt, Sheet
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.data.table import Table
from fedmq.shared.errors import DataError
from fedmq.shared.extras import require_extra
from fedmq.shared.text import counted, listed

_BLOCK_CELLS = 500_000
_LAST_DAY = 2_958_465  # Excel's number for 9999-12-31
_LITERALS = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]|[_*].')  # the parts of a number format that only show something
_ZERO_PADDED = re.compile(r"00+(?:\.(0+))?")
_UNSAVED = "this formula has no saved value. Open the workbook in Excel, and save it"
_MERGED = "the cell is merged with the one to its left. Unmerge them, and give each its own value"


class _Cell(NamedTuple):
    """`shown_as` is its number format. A `value` of None is a formula that was never calculated."""

    line: int
    column: int
    value: object
    shown_as: str


@dataclass
class _Layout:
    """Complete once the cells have been read. Lines and columns count from 1, and a range includes both its ends."""

    merged: list[tuple[int, int, int, int]] = field(default_factory=list)  # left, top, right, bottom
    hidden_lines: set[int] = field(default_factory=set)
    hidden_columns: list[tuple[int, int]] = field(default_factory=list)


_Worksheet = Callable[[_Layout], Iterator[_Cell]]
_Rows = dict[int, dict[int, str]]  # by line, and then by column


def read_xlsx(path: Path, reading: Reading, notes: Notes) -> Table:
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which hold no values
        return _table(_xlsx(file), path.stat().st_size, reading, notes)


def read_xls(path: Path, reading: Reading, notes: Notes) -> Table:
    return _table(_xls(path.read_bytes()), path.stat().st_size, reading, notes)


def _table(worksheets: Mapping[str, _Worksheet], file_size: int, reading: Reading, notes: Notes) -> Table:
    layout, rows, unsaved = _Layout(), _Rows(), list[_Cell]()
    for cell in _chosen(worksheets, reading, notes)(layout):
        if cell.value is None:
            unsaved.append(cell)
        text = "=" if cell.value is None else _text(cell.value, cell.shown_as, reading.decimal or ".")
        if text.strip(BLANKS):
            rows.setdefault(cell.line, {})[cell.column] = text
    _fill_merged(rows, layout, notes)
    columns = _without_hidden(rows, layout, reading, notes)
    if len(columns) == 1 and rows:  # An empty row is then a missing value.
        limits.require_shape(max(rows), 1, file_size)
        rows |= {
            line: {} for line in range(min(rows), max(rows)) if line not in rows and line not in layout.hidden_lines
        }
    limits.require_shape(len(rows), len(columns), file_size)
    places = {column: place for place, column in enumerate(columns)}
    doubts = [Doubt(cell.line, places[cell.column], _UNSAVED) for cell in unsaved if cell.column in places]
    for left, top, right, _ in layout.merged:
        covered = columns[bisect.bisect_right(columns, left) : bisect.bisect_right(columns, right)]
        doubts += [Doubt(top, places[column], _MERGED) for column in covered if left in rows.get(top, ())]
    table = grid.read(Sheet(partial(_blocks, rows, columns), file_size, doubts=doubts), reading, notes)
    # A workbook has other sheets, comments and earlier values, which no reader shows.
    return replace(table, is_whole_file=False)


def _chosen(worksheets: Mapping[str, _Worksheet], reading: Reading, notes: Notes) -> _Worksheet:
    sheets = Spelled[_Worksheet](worksheets)
    if not sheets:
        raise DataError("It has no sheet that can be read. In Excel, save it as an Excel Workbook, not a strict one.")
    if not (name := reading.sheet):
        filled = [name for name, cells in sheets.items() if len(sheets) == 1 or next(cells(_Layout()), None)]
        if len(filled) > 1:
            raise DataError(f"Several sheets have content: {listed(filled)}. Choose one with --sheet.")
        name = (filled or list(sheets))[0]
    if name not in sheets and name.isdecimal() and 0 < int(name) <= len(sheets):
        name = list(sheets)[int(name) - 1]
    if name not in sheets:
        raise DataError(f"There is no sheet {name!r}. The sheets: {listed(sheets)}.")
    notes.append(f"The sheet is {sheets.own(name)!r}.")
    return sheets[name]


def _fill_merged(rows: _Rows, layout: _Layout, notes: Notes) -> None:
    """A cell that is merged downwards holds for each row beside it."""
    lines, filled = sorted(rows), 0
    for left, top, _, bottom in layout.merged:
        if text := rows.get(top, {}).get(left):
            for line in lines[bisect.bisect_right(lines, top) : bisect.bisect_right(lines, bottom)]:
                rows[line][left] = text
                filled += 1
    if filled:
        notes.append(f"Merged cells give their value to {counted(filled, 'cell')} below them.")


def _without_hidden(rows: _Rows, layout: _Layout, reading: Reading, notes: Notes) -> list[int]:
    """The columns that have content. If the owner excludes what is hidden, those rows are removed too."""
    columns = sorted({column for cells in rows.values() for column in cells})
    lines = sorted(layout.hidden_lines & rows.keys())
    hidden = {column for column in columns if any(first <= column <= last for first, last in layout.hidden_columns)}
    if not lines and not hidden:
        return columns
    found = [f"{counted(len(lines), 'hidden row')} ({listed(lines, 5)})"] if lines else []
    found += [f"{counted(len(hidden), 'hidden column')} ({listed(map(_letters, sorted(hidden)), 5)})"] if hidden else []
    if not reading.hidden_cells:
        raise DataError(
            f"The sheet has {' and '.join(found)}, as a filter also leaves them. "
            "Say --hidden-cells include or --hidden-cells exclude."
        )
    notes.append(f"It {reading.hidden_cells}s {' and '.join(found)}.")
    if reading.hidden_cells == "include":
        return columns
    for line in lines:
        del rows[line]
    return [column for column in columns if column not in hidden]


def _letters(column: int) -> str:
    return _letters((column - 1) // 26) + chr(ord("A") + (column - 1) % 26) if column else ""


def _blocks(rows: _Rows, columns: list[int]) -> Iterator[Block]:
    lines, size = sorted(rows), max(1, _BLOCK_CELLS // max(1, len(columns)))
    for start in range(0, len(lines) if columns else 0, size):
        part = lines[start : start + size]
        yield Block(np.array(part), [pa.array([rows[line].get(column, "") for line in part]) for column in columns])


def _text(value: object, shown_as: str, mark: str) -> str:
    """A cell's value as a CSV file would have it, but with all its digits."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return dates.duration(round(value.total_seconds()))
    if isinstance(value, str) and shown_as == "@" and numbers.is_number(value):
        return f'="{value}"'
    if isinstance(value, str) and numbers.LOSES_A_ZERO.fullmatch(value):
        return f"'{value}"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    number = Decimal(repr(value))
    shown_as = _LITERALS.sub("", shown_as).partition(";")[0].replace("-", "")
    if "%" in shown_as:
        return f"{(number * 100).normalize():f}%".replace(".", mark)
    # A format such as 00000 or 000.0 is how Excel keeps the leading zeros of a code.
    if (padded := _ZERO_PADDED.fullmatch(shown_as)) and number == round(number, decimals := len(padded[1] or "")):
        return f"{number:0{len(shown_as)}.{decimals}f}"
    is_whole = isinstance(value, int) or (value.is_integer() and abs(value) < numbers.EXACT)
    return str(int(value)) if is_whole else repr(value).replace(".", mark)


def _xlsx(file: IO[bytes]) -> dict[str, _Worksheet]:
    """openpyxl's public way fills each row up to its last formatted cell, and tells nothing of the layout."""
    book = require_extra("openpyxl", "excel", "An Excel file").load_workbook(file, read_only=True, data_only=True)
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.utils import range_boundaries
    from openpyxl.worksheet._reader import WorkSheetParser
    from openpyxl.xml.constants import SHEET_MAIN_NS
    from openpyxl.xml.functions import iterparse

    names = ("row", "v", "f", "col", "mergeCell")
    row_tag, value_tag, formula_tag, column_tag, merged_tag = (f"{{{SHEET_MAIN_NS}}}{name}" for name in names)

    def cells_of_row(sheet: Any, parser: Any, row: Any) -> Iterator[_Cell]:
        parser.row_counter, parser.col_counter = int(float(row.get("r", parser.row_counter + 1))), 0
        for element in row:
            if not len(element) and element.get("r"):  # It is only formatted.
                continue
            found = parser.parse_cell(element)
            if (
                found["data_type"] == "e" and element.get("t") != "e"
            ):  # a number, in the format of a date that it is not
                found["value"] = float(element.findtext(value_tag))
            is_unsaved = element.find(formula_tag) is not None and element.get("t") != "str"
            if found["value"] is not None or is_unsaved:
                cell = ReadOnlyCell(sheet, **found)
                shown_as = "@" if cell.style_array.quotePrefix else cell.number_format or ""
                yield _Cell(found["row"], found["column"], found["value"], shown_as)

    def cells(sheet: Any, layout: _Layout) -> Iterator[_Cell]:
        formats = {"date_formats": book._date_formats, "timedelta_formats": book._timedelta_formats}  # noqa: SLF001
        parser = WorkSheetParser(None, sheet._shared_strings, data_only=True, epoch=book.epoch, **formats)  # noqa: SLF001
        with sheet._get_source() as source:  # noqa: SLF001
            for _, element in iterparse(source):
                if element.tag == row_tag:
                    found = list(cells_of_row(sheet, parser, element))
                    if found and _is_hidden(element, size="ht"):
                        layout.hidden_lines.add(parser.row_counter)
                    element.clear()
                    yield from found
                elif element.tag == column_tag and _is_hidden(element, size="width"):
                    layout.hidden_columns.append((int(element.get("min")), int(element.get("max"))))
                elif element.tag == merged_tag:
                    layout.merged.append(range_boundaries(element.get("ref")))

    return {sheet.title: partial(cells, sheet) for sheet in book.worksheets}


def _is_hidden(element: Any, size: str) -> bool:
    return element.get("hidden") in ("1", "true") or float(element.get(size, 1)) == 0


def _xls(content: bytes) -> dict[str, _Worksheet]:
    xlrd = require_extra("xlrd", "excel", "An Excel file")
    try:
        book = xlrd.open_workbook(file_contents=content, formatting_info=True, ragged_rows=True, logfile=io.StringIO())
    except Exception as error:  # xlrd's errors share no base class.
        raise DataError(f"This workbook is damaged, or has a password ({error}). Save it again without one.") from None

    def value(cell: Any, shown_as: str) -> object:
        if cell.ctype == xlrd.XL_CELL_DATE and "[h" in shown_as.lower():
            return datetime.timedelta(cell.value)
        if cell.ctype == xlrd.XL_CELL_DATE and cell.value <= _LAST_DAY:
            moment = xlrd.xldate_as_datetime(cell.value, book.datemode)
            return moment.time() if cell.value < 1 else moment
        return {xlrd.XL_CELL_BOOLEAN: bool(cell.value), xlrd.XL_CELL_ERROR: "#N/A"}.get(cell.ctype, cell.value)

    def cells(sheet: Any, layout: _Layout) -> Iterator[_Cell]:
        layout.merged += [(left + 1, top + 1, right, bottom) for top, bottom, left, right in sheet.merged_cells]
        layout.hidden_lines |= {row + 1 for row, info in sheet.rowinfo_map.items() if info.hidden}
        layout.hidden_columns += [(at + 1, at + 1) for at, info in sheet.colinfo_map.items() if info.hidden]
        for line, row in enumerate(sheet.get_rows(), 1):
            for column, cell in enumerate(row, 1):
                if cell.value != "":
                    shown_as = book.format_map[book.xf_list[cell.xf_index].format_key].format_str or ""
                    yield _Cell(line, column, value(cell, shown_as), shown_as)

    return {sheet.name: partial(cells, sheet) for sheet in book.sheets()}
