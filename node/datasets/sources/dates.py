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
    return next(((name, match.groups()) for name, form in _FORMS.items() if (match := form.fullmatch(cell))), None)


def is_date(cell: str) -> bool:
    return len(cell) < 50 and bool(_parts(cell))


def is_ambiguous(cell: str) -> bool:
    found = _parts(cell)
    return bool(found and found[0] == "either" and int(found[1][0]) != int(found[1][1]))


def orders(cells: Iterable[str]) -> set[str]:
    """The orders of day and month that some cell cannot be read without."""
    pairs = [found[1][:2] for found in map(_parts, filter(is_date, cells)) if found and found[0] == "either"]
    return {order for order, at in (("dmy", 0), ("mdy", 1)) if any(int(pair[at]) > 12 for pair in pairs)}


def microseconds(cell: str, order: str | None, dotted: str) -> int | None:
    """Since 1970, or None if there is no such day. A year of two digits is the latest that is not in the future."""
    form, (first, second, third, hour, minute, seconds, fraction, half) = _parts(cell)  # type: ignore[misc]
    fields = dict(
        zip({"either": order or "dmy", "dotted": dotted}.get(form, form), (first, second, third), strict=True)
    )
    year, month = int(fields["y"]), _MONTHS.get(fields["m"][:3].lower()) or int(fields["m"])
    if len(fields["y"]) == 2:
        year += 2000 if 2000 + year <= datetime.now().year else 1900
    hours = int(hour or 0) % 12 + 12 * (half.lower() == "pm") if half else int(hour or 0)
    try:
        moment = datetime(year, month, int(fields["d"]), hours, int(minute or 0), int(seconds or 0))
    except ValueError:
        return None
    return (moment - datetime(1970, 1, 1)) // timedelta(microseconds=1) + int((fraction or "").ljust(6, "0")[:6])
