"""Between an owner's days and stored moments. A zone of None is this machine's own."""

import time
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo, available_timezones

from fedmq.shared.errors import ConfigError
from fedmq.shared.text import suggestion

_INSTANT = 0.001  # seconds


def zone_named(name: str) -> ZoneInfo | None:
    try:
        return ZoneInfo(name) if name else None
    except (LookupError, ValueError, OSError):
        hint = suggestion(name, available_timezones())
        raise ConfigError(f"--zone takes a name such as Europe/Paris or UTC, not {name[:80]!r}.{hint}") from None


def name_of(zone: ZoneInfo | None) -> str:
    return zone.key if zone else "/".join(dict.fromkeys(time.tzname))


def start_of(day: date, zone: ZoneInfo | None = None) -> float:
    return datetime.combine(day, datetime.min.time(), zone).timestamp()


def end_of_day(day: str) -> float:
    """The last moment, here, of a day that is written as YYYY-MM-DD."""
    return start_of(date.fromisoformat(day) + timedelta(days=1)) - _INSTANT


def day_of(moment: float, zone: ZoneInfo | None = None) -> date:
    return datetime.fromtimestamp(moment, zone).date()


def last_day(until: float) -> date:
    """Of something that ends at this moment. What ends at midnight has no part of the next day."""
    return day_of(until - _INSTANT)


def written(moment: float, zone: ZoneInfo | None = None) -> str:
    """For people."""
    return f"{datetime.fromtimestamp(moment).astimezone(zone):%Y-%m-%d %H:%M %Z}"


def stamped(moment: float, zone: ZoneInfo | None = None) -> str:
    """For the audit log and for programs."""
    return datetime.fromtimestamp(int(moment)).astimezone(zone).isoformat()


def end_of(text: str) -> float:
    """The moment that an owner's `--until` means. A date means the end of that day, here."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ConfigError(f"--until takes a date as YYYY-MM-DD, perhaps with a time, not {text!r}.") from None
    if 2000 <= moment.year < 9999:
        is_a_day = len(text) <= len("YYYY-MM-DD")
        ends = end_of_day(moment.date().isoformat()) if is_a_day else moment.timestamp()
        if ends > time.time():
            return ends
    raise ConfigError(f"--until must lie ahead and before the year 9999, and {text} does not.")
