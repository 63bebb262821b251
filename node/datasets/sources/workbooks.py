"""Excel workbooks, as the same text cells that a CSV file gives. Only cells with content cost anything."""

import bisect
import datetime
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedmq.node.datasets import limits
from fedmq.node.datasets.sources import workbook_size
from fedmq.node.datasets.sources.worksheets import Cell, Layout, Worksheet, of_xls, of_xlsx
from fedmq.node.datasets.tables import dates, grid, numbers
from fedmq.node.datasets.tables.sheet import BLANKS, Block, Doubt, Sheet
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.data.table import Table
from fedmq.shared.errors import DataError
from fedmq.shared.text import counted, listed

_BLOCK_CELLS = 500_000
_LITERALS = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]|[_*].')  # the parts of a number format that only show something
_ZERO_PADDED = re.compile(r"00+(?:\.(0+))?")
_UNSAVED = "this formula has no saved value. Open the workbook in Excel, and save it"
_MERGED = "the cell is merged with the one to its left. Unmerge them, and give each its own value"


_Rows = dict[int, dict[int, str]]  # by line, and then by column


def read_xlsx(path: Path, reading: Reading, notes: Notes) -> Table:
    workbook_size.require_within_limits(path)
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which hold no values
        return _table(of_xlsx(file), path.stat().st_size, reading, notes)


def read_xls(path: Path, reading: Reading, notes: Notes) -> Table:
    return _table(of_xls(path.read_bytes()), path.stat().st_size, reading, notes)


def sheets_of_xlsx(path: Path) -> list[str]:
    workbook_size.require_within_limits(path)
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(of_xlsx(file))


def sheets_of_xls(path: Path) -> list[str]:
    return list(of_xls(path.read_bytes()))


def _table(worksheets: Mapping[str, Worksheet], file_size: int, reading: Reading, notes: Notes) -> Table:
    layout, rows, unsaved = Layout(), _Rows(), list[Cell]()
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
    _require_little_text(rows, file_size)
    places = {column: place for place, column in enumerate(columns)}
    doubts = [Doubt(cell.line, places[cell.column], _UNSAVED) for cell in unsaved if cell.column in places]
    for left, top, right, _ in layout.merged:
        covered = columns[bisect.bisect_right(columns, left) : bisect.bisect_right(columns, right)]
        doubts += [Doubt(top, places[column], _MERGED) for column in covered if left in rows.get(top, ())]
    table = grid.read(Sheet(partial(_blocks, rows, columns), file_size, doubts=doubts), reading, notes)
    # A workbook has other sheets, comments and earlier values, which no reader shows.
    return replace(table, is_whole_file=False)


def _require_little_text(rows: _Rows, file_size: int) -> None:
    """A workbook stores a repeated text once, and a block of cells spells out each repeat."""
    lengths = np.fromiter((len(text) for cells in rows.values() for text in cells.values()), np.int64)
    limits.require_cell(int(lengths.max(initial=0)), "The sheet")
    limits.require_growth(int(lengths.sum()), file_size)


def _chosen(worksheets: Mapping[str, Worksheet], reading: Reading, notes: Notes) -> Worksheet:
    sheets = Spelled[Worksheet](worksheets)
    if not sheets:
        raise DataError("It has no sheet that can be read. In Excel, save it as an Excel Workbook, not a strict one.")
    if not (name := reading.sheet):
        filled = [name for name, cells in sheets.items() if len(sheets) == 1 or next(cells(Layout()), None)]
        if len(filled) > 1:
            raise DataError(f"Several sheets have content: {listed(filled)}. Choose one with --sheet.")
        name = (filled or list(sheets))[0]
    if name not in sheets and name.isdecimal() and 0 < int(name) <= len(sheets):
        name = list(sheets)[int(name) - 1]
    if name not in sheets:
        raise DataError(f"There is no sheet {name!r}. The sheets: {listed(sheets)}. Choose one with --sheet.")
    notes.append(f"The sheet is {sheets.own(name)!r}.")
    return sheets[name]


def _fill_merged(rows: _Rows, layout: Layout, notes: Notes) -> None:
    """A cell that is merged downwards holds for each row beside it."""
    lines, filled = sorted(rows), 0
    for left, top, _, bottom in layout.merged:
        if text := rows.get(top, {}).get(left):
            for line in lines[bisect.bisect_right(lines, top) : bisect.bisect_right(lines, bottom)]:
                rows[line][left] = text
                filled += 1
    if filled:
        notes.append(f"Merged cells give their value to {counted(filled, 'cell')} below them.")


def _without_hidden(rows: _Rows, layout: Layout, reading: Reading, notes: Notes) -> list[int]:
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
