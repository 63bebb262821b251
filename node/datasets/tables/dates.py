"""Dates as people write them. A time with a zone keeps its instant."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedmq.node.datasets.tables.cells import Cells
from fedmq.shared.data import zones
from fedmq.shared.data.table import DATE, Series

NONE = -(2**63)  # NumPy's NaT
_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:length]: number for number, name in enumerate(_NAMES.split(), 1) for length in (3, 4, 9)}
_MONTH = rf"(?:{'|'.join(_MONTHS)})\.?"
_TIME = r"(?:(?:T|,? +|:)(\d{1,2}):(\d\d)(?::(\d\d)(?:[.,](\d+))?)? ?([ap]m)? ?(Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?)?"
_FORMS = {
    name: re.compile(form + _TIME, re.IGNORECASE | re.ASCII)
    for name, form in {
        "ymd": r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)",
        "dotted": r"(\d\d?)\. ?(\d\d?)\. ?(\d{4}|(?<=\d\d\.\d\d\.)\d\d)",
        "slashed": r"(\d\d?)/(\d\d?)/(\d{4}|\d\d)",
        "dashed": r"(\d\d?)-(\d\d?)-(\d{4}|\d\d)",
        "dmy": rf"(\d\d?)(?:st|nd|rd|th|\.)?[- /]?({_MONTH}),?[- /]?(\d{{4}}|\d\d)",
        "mdy": rf"({_MONTH}) (\d\d?)(?:st|nd|rd|th)?,? (\d{{4}})",
    }.items()
}
_OPEN_ORDER = ("dotted", "slashed", "dashed")  # The other forms are named by their order.
_LIKE_A_DATE = re.compile(rf"(\d|{_MONTH}).{{4,48}}", re.IGNORECASE)
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?", re.ASCII)
_DOTTED_TIME = re.compile(r"([01]?\d|2[0-3])\.([0-5]\d)\.([0-5]\d)", re.ASCII)
_TIME_SLOT = re.compile(r" (\d\d:\d\d) ?-(\d\d:\d\d)$")
_SAMPLE = 2000  # distinct cells
_PLANNED_YEARS = 10  # how far ahead a hospital's dates may lie
_WORDS = {"dmy": "the day", "mdy": "the month", "ymd": "the year"}


class _Written(NamedTuple):
    form: str
    first: str
    second: str
    third: str
    hour: str | None
    minute: str | None
    seconds: str | None
    fraction: str | None
    half: str | None
    zone: str | None

    @property
    def has_short_year(self) -> bool:
        return self.form != "ymd" and len(self.third) == 2

    def moment(self, order: str, years_from: int = 1950) -> datetime | None:
        """None if the calendar has no such day. `order` applies to the forms that leave it open."""
        order = order if self.form in _OPEN_ORDER else self.form
        fields = dict(zip(order, (self.first, self.second, self.third), strict=True))
        year = int(fields["y"])
        if self.has_short_year:
            year = years_from + (year - years_from) % 100
        month = _MONTHS.get(fields["m"].lower().rstrip(".")) or int(fields["m"])
        hour = int(self.hour or 0)
        if self.half and (hour <= 12 or self.half.lower() == "pm"):
            hour = hour % 12 + (12 if self.half.lower() == "pm" else 0)
        clock = hour, int(self.minute or 0), int(self.seconds or 0), int((self.fraction or "").ljust(6, "0")[:6])
        try:
            return datetime(year, month, int(fields["d"]), *clock, tzinfo=_offset(self.zone))
        except ValueError:
            return None


def is_date(cell: str) -> bool:
    """Whether the cell is written like a date. The calendar need not have it."""
    return _written(cell) is not None


def orders_proven(cells: Iterable[str]) -> set[str]:
    """The orders, "dmy" or "mdy", that these cells prove: 25/12/2024 can only have its day first."""
    proven = set[str]()
    for date in filter(None, map(_written, cells)):
        if date.form == "slashed" or (date.form == "dashed" and not date.has_short_year):
            fitting = [order for order in ("dmy", "mdy") if date.moment(order)]
            proven.update(fitting if len(fitting) == 1 else ())
    return proven


def meanings(word: str, zone: str | None) -> list[int]:
    """The time that a word of --na stands for in a column with this zone, unless it is no date or could be two."""
    if not (date := _written(word)) or date.has_short_year or (date.zone and not zone):
        return []
    moments = set(filter(None, map(date.moment, ("dmy", "mdy"))))
    return [zones.microseconds(moment, zone) for moment in moments] if len(moments) == 1 else []


def only_resemble(found: list[str]) -> bool:
    """Whether too few of the cells that are written like dates are days. Mistakes in real dates are rare."""
    sample = found[:_SAMPLE]
    if _from_iso(sample):
        return False
    written = [date for date in map(_written, sample) if date and date[1:4] != ("00", "00", "00")]
    days = max(sum(date.moment(order) is not None for date in written) for order in _possible_orders(written))
    return not written or days < len(written) * (0.9 if any(date.has_short_year for date in written) else 0.5)


def times_of_day(cells: Iterable[str]) -> dict[str, str] | None:
    """Each cell such as 18.00.00 as 18:00:00. None unless all are such times."""
    times = {cell: _DOTTED_TIME.fullmatch(cell) for cell in cells}
    found = {cell: f"{int(time[1]):02}:{time[2]}:{time[3]}" for cell, time in times.items() if time}
    return found if len(found) == len(times) else None


def duration(seconds: float) -> str:
    """As HH:MM:SS, with any milliseconds. The hours go on past 24."""
    minutes, rest = divmod(round(abs(seconds), 3), 60)
    clock = f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{rest:06.3f}".removesuffix(".000")
    return f"-{clock}" if seconds < 0 else clock


def read(cells: Cells, flagged: str | None, of_the_file: str | None) -> Series:
    """A column whose cells all are dates. The orders are that of --dates, and that which other columns prove."""
    if values := _from_iso(list(cells.counts)):
        return Series(DATE, cells.by_row(values, NONE, np.int64))
    written = {cell: date for cell in cells.counts if (date := _written(cell))}
    order = _order(cells, written, flagged, of_the_file)
    years_from = _first_year(cells, written, order)
    moments = {cell: moment for cell, date in written.items() if (moment := date.moment(order, years_from))}
    cells.refuse(
        written.keys() - moments.keys(),
        "is no day of the calendar, read as the rest of its column is. Correct it, name it with --na, or say --text",
    )
    open_order = {cell for cell, date in written.items() if date.form in _OPEN_ORDER}
    cells.note(open_order, f"read with {_WORDS[order]} first")
    zone = _zone(cells, written, moments)
    values = {cell: zones.microseconds(moment, zone) for cell, moment in moments.items()}
    return Series(DATE, cells.by_row(values, NONE, np.int64), zone=zone)


def _written(cell: str) -> _Written | None:
    if _LIKE_A_DATE.fullmatch(cell):
        for name, form in _FORMS.items():
            if match := form.fullmatch(cell):
                return _Written(name, *match.groups())
    return None


def _from_iso(cells: list[str]) -> dict[str, int] | None:
    """The quick way, if all cells are days in ISO form without a zone."""
    if not all(map(_ISO.fullmatch, cells)):
        return None
    with suppress(pa.ArrowInvalid):
        return dict(zip(cells, pa.array(cells).cast(pa.timestamp("us")).cast(pa.int64()).to_pylist(), strict=True))
    return None


def _offset(text: str | None) -> timezone | None:
    if not text or text.isalpha():
        return UTC if text else None
    hours, minutes = int(text[1:3]), int(text[3:].lstrip(":") or 0)
    return timezone(timedelta(hours=hours, minutes=minutes) * (-1 if text[0] == "-" else 1))


def _possible_orders(written: Iterable[_Written]) -> list[str]:
    could_start_with_year = any(date.form == "dashed" and date.has_short_year for date in written)
    return ["dmy", "mdy", "ymd"] if could_start_with_year else ["dmy", "mdy"]


def _order(cells: Cells, written: Mapping[str, _Written], flagged: str | None, of_the_file: str | None) -> str:
    """The order of day and month: as the owner says, or else the only one that fits, or else that of the file."""
    unsure = {cell: date for cell, date in written.items() if date.form in _OPEN_ORDER}
    all_dotted = all(date.form == "dotted" for date in unsure.values())
    days = {date[:4]: date for date in unsure.values()}.values()

    def misfits(order: str) -> int:
        return sum(date.moment(order) is None for date in days)

    if flagged == "ymd" and not any(date.has_short_year for date in days):
        flagged = None  # The flag is meant for other columns.
    if flagged:  # 25.12.2024 is that day, whatever the flag.
        return "dmy" if all_dotted and misfits(flagged) else flagged
    counts = {order: misfits(order) for order in _possible_orders(unsure.values())}
    best = [order for order, count in counts.items() if count == min(counts.values())]
    if len(best) == 1 or all_dotted or counts[best[0]]:
        return best[0]
    if of_the_file in best and "ymd" not in best:
        return of_the_file
    cells.refuse(
        {cell for cell, date in unsure.items() if len(set(map(date.moment, best))) > 1},
        f"could have {' or '.join(_WORDS[order] for order in best)} first. "
        f"Say which with {' or '.join(f'--dates {order}' for order in best)}",
    )
    return best[0]


def _first_year(cells: Cells, written: Mapping[str, _Written], order: str) -> int:
    """The start of the hundred years in which the years of two digits lie."""
    short = {cell: date for cell, date in written.items() if date.has_short_year}
    first = cells.column.years_from
    if first is None:
        first, latest = 1900, datetime.now().year + _PLANNED_YEARS
        moments = {cell: date.moment(order, 2000) for cell, date in short.items()}
        cells.refuse(
            {cell for cell, moment in moments.items() if moment and moment.year <= latest},
            "has a year of two digits, which fits two centuries. Give the earliest year that it could be, as in "
            f"--years-from 2000 or --years-from {cells.column.name + '=1920'!r}. If it is no date, say --text",
        )
    cells.note(short, f"with a year of two digits, read as one from {first} to {first + 99}")
    return first


def _zone(cells: Cells, written: Mapping[str, _Written], moments: Mapping[str, datetime]) -> str | None:
    """A day without a time starts at midnight by the clock of the others, if they all have the same."""
    offsets = {moment.isoformat()[-6:] for moment in moments.values() if moment.tzinfo}
    if not offsets:
        return None
    cells.refuse(
        {cell for cell in written if (slot := _TIME_SLOT.search(cell)) and slot[1] < slot[2]},
        "could be a time with a zone, or a span of time. Add the seconds, or say --text",
    )
    cells.refuse(
        {cell for cell, date in written.items() if not date.zone and (date.hour or len(offsets) > 1)},
        "has no time zone, as others in the column have. Add its zone, name it with --na, or say --text",
    )
    return zones.SEVERAL if len(offsets) > 1 else offsets.pop().replace("+00:00", "UTC")
