"""The type of a column of text cells. What could be read in two ways is refused, never guessed."""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from fedmq.node.datasets.tables import dates, labels, missing, numbers
from fedmq.node.datasets.tables.cells import Cells
from fedmq.node.state.reading import Reading
from fedmq.shared.data.table import BOOLEAN, FLOAT, Series

_BOOLEANS = {"true": 1, "false": 0, "wahr": 1, "falsch": 0, "vrai": 1, "faux": 0}
_SAMPLE = 500  # distinct cells of each column, from which the file's conventions are taken
_IF_MISSING = "If it means a missing value, name it with --na. If the column is text, say so with --text"


@dataclass(frozen=True)
class Conventions:
    """What settles a cell that could be read in two ways: the owner's flags, and what the rest of the file proves.

    `separator` is None for a workbook or a database, in whose numbers a point is always the decimal mark.
    """

    reading: Reading
    separator: str | None = None
    mark: str | None = None
    order: str | None = None

    @classmethod
    def of(cls, columns: Iterable[Cells], marks: set[str], reading: Reading, separator: str | None) -> "Conventions":
        """`marks` are the decimal marks that other columns have proven."""
        orders = set[str]()
        for cells in columns:
            sample = [cell for cell in itertools.islice(cells.counts, _SAMPLE) if not missing.among_values(cell)]
            is_code = cells.column.is_verbatim or numbers.is_named_as_codes(cells.column)
            if not is_code and all(map(numbers.is_number, sample)):
                marks = marks | numbers.marks_proven(sample)
            orders |= dates.orders_proven(sample)
        return cls(reading, separator, reading.decimal or _only(marks), _only(orders))

    @property
    def unproven_marks(self) -> str:
        """The marks that need proof from their own column, in a number such as 1,234 or 1.234.

        Other columns show a mark to stand between thousands only if the separator suits that way of writing.
        """
        if self.mark == ".":
            return "," if self.separator in (";", None) else ""
        if self.mark == ",":
            return "." if self.separator in (",", None) else ""
        return ".," if self.separator == ";" else ","


def typed(cells: Cells, conventions: Conventions) -> Series:
    missing.remove_named(cells, conventions.mark)
    column = cells.column
    if not (column.is_verbatim or column.is_hidden) and (series := _values(cells, conventions)):
        return missing.without_named(column, series, conventions.mark)
    missing.remove_among_labels(cells)
    if not cells.counts and not column.is_verbatim:
        return Series(FLOAT, cells.by_row({}, np.nan, np.float64))
    return labels.read(cells)


def _values(cells: Cells, conventions: Conventions) -> Series | None:
    """The column as booleans, dates or numbers. None if it is text."""
    present = [cell for cell in cells.counts if not missing.among_values(cell)]
    if not present:
        return None
    if all(cell.lower() in _BOOLEANS for cell in present):
        missing.remove_among_values(cells)
        values = {cell: _BOOLEANS[cell.lower()] for cell in present}
        return Series(BOOLEAN, cells.by_row(values, np.nan, np.float64 if cells.has_gaps else bool))
    if _are_most(cells, found := list(filter(dates.is_date, present)), present):
        return _dates(cells, found, present, conventions)
    found = list(filter(numbers.is_number, present))
    return _numbers(cells, found, present, conventions) if found or "number" in cells.column.flags else None


def _dates(cells: Cells, found: list[str], present: list[str], conventions: Conventions) -> Series | None:
    if conventions.reading.dates != "ymd" and dates.only_resemble(found):
        if times := dates.times_of_day(present):
            missing.remove_among_values(cells)
            cells.note(times, "read as a time of day")
            return labels.of(cells, times)
        cells.note(set(found), "written like a date, but too many are no days, so the column is text")
        return None
    cells.refuse(set(present) - set(found), f"is not a date, as others in the column are. {_IF_MISSING}")
    missing.remove_among_values(cells)
    return dates.read(cells, flagged=conventions.reading.dates, of_the_file=conventions.order)


def _numbers(cells: Cells, found: list[str], present: list[str], conventions: Conventions) -> Series | None:
    others = set(present) - set(found)
    could_be_zero = {cell for cell in others if cell.lower() in missing.ZERO_OR_MISSING}
    bounds = set(filter(numbers.is_limit, others))
    is_meant = "number" in cells.column.flags or others == could_be_zero | bounds or _are_most(cells, found, present)
    if not is_meant or numbers.are_codes(cells, found):
        return None
    cells.refuse(could_be_zero, f"could be zero or a missing value. If it is zero, write 0 there. {_IF_MISSING}")
    cells.refuse(bounds, "is a limit among numbers. Replace it, name it with --na, or say --text")
    cells.refuse(others, f"is not a number, as others in the column are. {_IF_MISSING}. See also --skip")
    missing.remove_among_values(cells)
    return numbers.read(cells, _decimal_mark(cells, conventions))


def _are_most(cells: Cells, found: Collection[str], present: Collection[str]) -> bool:
    """Whether the cells that were found set the column's type. A few mistakes must not turn a column into text."""
    most_rows = 2 * cells.rows_with(found) >= cells.rows_with(present)
    return most_rows or (len(found) >= 10 and len(present) - len(found) <= 3)


def _decimal_mark(cells: Cells, conventions: Conventions) -> str:
    if flagged := conventions.reading.decimal:
        return flagged
    proven = numbers.marks_proven(cells.counts)
    if len(proven) > 1:
        by_mark = ([cell for cell in cells.counts if numbers.marks_proven([cell]) == {mark}] for mark in ",.")
        cells.refuse(min(by_mark, key=len), "has another decimal mark than the rest of its column")
    mark = _only(proven) or conventions.mark or "."
    unproven = "" if proven else conventions.unproven_marks
    doubtful = {cell for cell in cells.counts if any(one in cell for one in unproven)}
    if mark == "," and conventions.separator is None:  # These may be real numbers, among text with decimal commas.
        doubtful = {cell for cell in cells.counts if "." in cell and "," not in cell}
    cells.refuse(doubtful, "could have a decimal mark or one between thousands. Say which with --decimal")
    return mark


def _only(found: set[str]) -> str | None:
    return next(iter(found)) if len(found) == 1 else None
