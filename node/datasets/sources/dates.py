"""Dates as people write them. A time zone is dropped: what counts is the hospital's own clock."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from functools import lru_cache

NONE = -(2**63)  # NumPy's NaT
_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTHS = {name: number for number, name in enumerate(_NAMES, 1)}
_TIME = r"(?:(?:T|,? +)(\d{1,2}):(\d\d)(?::(\d\d)(?:[.,](\d+))?)? ?([ap]m)? ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?)?)?"
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]*\.?"
_FORMS = {
    name: re.compile(form + _TIME, re.IGNORECASE | re.ASCII)
    for name, form in {
        "ymd": r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)",
        "dotted": r"(\d\d?)\. ?(\d\d?)\. ?(\d{4}|(?<=\d\d\.\d\d\.)\d\d)",
        "either": r"(\d\d?)[-/](\d\d?)[-/](\d{4}|\d\d)",
        "dmy": rf"(\d\d?)(?:st|nd|rd|th|\.)?[- /]?({_MONTH}),?[- /]?(\d{{4}}|\d\d)",
        "mdy": rf"({_MONTH}) (\d\d?)(?:st|nd|rd|th)?,? (\d{{4}})",
    }.items()
}


@lru_cache(1 << 12)
def _parts(cell: str) -> tuple[str, tuple[str, ...]] | None:
    """The name of the form that a date is written in, and the groups of that form. None if the cell is no date."""
    for name, form in _FORMS.items():
        if match := form.fullmatch(cell):
            return name, match.groups()
    return None


def _day_and_month(cell: str) -> tuple[int, int] | None:
    """The first two numbers of a date such as 3/4/2024, of which either may be the day. None for other forms."""
    match _parts(cell):
        case ("either", (first, second, *_)):
            return int(first), int(second)
    return None


def is_date(cell: str) -> bool:
    return len(cell) < 50 and bool(_parts(cell))


def is_ambiguous(cell: str) -> bool:
    """Whether the cell's date depends on which of day and month comes first."""
    pair = _day_and_month(cell)
    return pair is not None and pair[0] != pair[1]


def orders(cells: Iterable[str]) -> set[str]:
    """The orders, "dmy" or "mdy", that these cells prove: 25/12/2024 can only have its day first."""
    pairs = list(filter(None, map(_day_and_month, filter(is_date, cells))))
    proven = set()
    if any(first > 12 for first, _ in pairs):
        proven.add("dmy")
    if any(second > 12 for _, second in pairs):
        proven.add("mdy")
    return proven


def microseconds(cell: str, order: str | None, dotted: str) -> int | None:
    """A cell that `is_date` as microseconds since 1970, or None if the calendar has no such day.

    `order` is that of dates such as 3/4/2024, and `dotted` that of 3.4.2024. A year of two digits is the latest one
    that is not in the future.
    """
    parts = _parts(cell)
    assert parts
    form, (*date, hour, minute, seconds, fraction, half) = parts
    letters = {"either": order or "dmy", "dotted": dotted}.get(form, form)  # The other forms are named by their order.
    fields = dict(zip(letters, date, strict=True))
    year = int(fields["y"])
    if len(fields["y"]) == 2:
        year += 2000 if 2000 + year <= datetime.now().year else 1900
    month = _MONTHS.get(fields["m"][:3].lower()) or int(fields["m"])
    hours = int(hour or 0)
    if half:
        hours = hours % 12 + (12 if half.lower() == "pm" else 0)
    try:
        moment = datetime(year, month, int(fields["d"]), hours, int(minute or 0), int(seconds or 0))
    except ValueError:
        return None
    within_second = int((fraction or "").ljust(6, "0")[:6])
    return (moment - datetime(1970, 1, 1)) // timedelta(microseconds=1) + within_second
