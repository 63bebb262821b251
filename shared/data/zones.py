"""The zone of a column of times. It is a name such as Europe/Paris, an offset such as +01:00, or `SEVERAL`."""

from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

SEVERAL = "several"  # Each time had an offset of its own, as on both sides of a change of the clocks.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def clock(zone: str | None) -> tzinfo:
    """The clock by which a column's times are shown."""
    if zone is None or zone in ("UTC", SEVERAL):
        return UTC
    if zone[0] in "+-":
        return datetime.strptime(zone, "%z").tzinfo or UTC
    return ZoneInfo(zone)


def microseconds(moment: datetime, zone: str | None) -> int:
    """Since 1970 in UTC. A moment without a zone of its own is read by the clock of `zone`."""
    aware = moment if moment.tzinfo else moment.replace(tzinfo=clock(zone))
    return (aware - _EPOCH) // timedelta(microseconds=1)
