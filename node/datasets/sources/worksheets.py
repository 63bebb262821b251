"""The cells and the layout of each sheet in an .xlsx or .xls file, as openpyxl and xlrd give them."""

import datetime
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any, NamedTuple

from fedmq.shared.errors import DataError
from fedmq.shared.extras import require_extra

_LAST_DAY = 2_958_465  # Excel's number for 9999-12-31


class Cell(NamedTuple):
    """`shown_as` is its number format. A `value` of None is a formula that was never calculated."""

    line: int
    column: int
    value: object
    shown_as: str


@dataclass
class Layout:
    """Complete once the cells have been read. Lines and columns count from 1, and a range includes both its ends."""

    merged: list[tuple[int, int, int, int]] = field(default_factory=list)  # left, top, right, bottom
    hidden_lines: set[int] = field(default_factory=set)
    hidden_columns: list[tuple[int, int]] = field(default_factory=list)


Worksheet = Callable[[Layout], Iterator[Cell]]


def of_xlsx(file: IO[bytes]) -> dict[str, Worksheet]:
    """openpyxl's public way fills each row up to its last formatted cell, and tells nothing of the layout."""
    book = require_extra("openpyxl", "excel", "An Excel file").load_workbook(file, read_only=True, data_only=True)
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.utils import range_boundaries
    from openpyxl.worksheet._reader import WorkSheetParser
    from openpyxl.xml.constants import SHEET_MAIN_NS
    from openpyxl.xml.functions import iterparse

    names = ("row", "v", "f", "col", "mergeCell")
    row_tag, value_tag, formula_tag, column_tag, merged_tag = (f"{{{SHEET_MAIN_NS}}}{name}" for name in names)

    def cells_of_row(sheet: Any, parser: Any, row: Any) -> Iterator[Cell]:
        parser.row_counter, parser.col_counter = int(float(row.get("r", parser.row_counter + 1))), 0
        for element in row:
            if not len(element) and element.get("r"):  # It is only formatted.
                continue
            found = parser.parse_cell(element)
            # openpyxl makes an error of a number that has a date's format and is too large for one.
            if found["data_type"] == "e" and element.get("t") != "e":
                found["value"] = float(element.findtext(value_tag))
            is_unsaved = element.find(formula_tag) is not None and element.get("t") != "str"
            if found["value"] is not None or is_unsaved:
                cell = ReadOnlyCell(sheet, **found)
                shown_as = "@" if cell.style_array.quotePrefix else cell.number_format or ""
                yield Cell(found["row"], found["column"], found["value"], shown_as)

    def cells(sheet: Any, layout: Layout) -> Iterator[Cell]:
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


def of_xls(content: bytes) -> dict[str, Worksheet]:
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

    def cells(sheet: Any, layout: Layout) -> Iterator[Cell]:
        layout.merged += [(left + 1, top + 1, right, bottom) for top, bottom, left, right in sheet.merged_cells]
        layout.hidden_lines |= {row + 1 for row, info in sheet.rowinfo_map.items() if info.hidden}
        layout.hidden_columns += [(at + 1, at + 1) for at, info in sheet.colinfo_map.items() if info.hidden]
        for line, row in enumerate(sheet.get_rows(), 1):
            for column, cell in enumerate(row, 1):
                if cell.value != "":
                    shown_as = book.format_map[book.xf_list[cell.xf_index].format_key].format_str or ""
                    yield Cell(line, column, value(cell, shown_as), shown_as)

    return {sheet.name: partial(cells, sheet) for sheet in book.sheets()}
