"""The clock by which an expression reads times, and the dates that are written in it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from fedmq.shared.data import zones
from fedmq.shared.errors import DataError

_YEAR_OR_MONTH = re.compile(r"\d{4}(-\d\d)?")


@dataclass(frozen=True)
class Clock:
    """That of the zone which an expression's columns share. `zone` is None if none has one."""

    zone: str | None

    @classmethod
    def of(cls, column_zones: Iterable[str | None]) -> Self:
        distinct = set(column_zones) - {None}
        return cls(zones.SEVERAL if len(distinct) > 1 else next(iter(distinct), None))

    @property
    def name(self) -> str:
        """For DuckDB, which knows zones by name alone. For an offset it gets UTC, and times that have been shifted."""
        return getattr(zones.clock(self.zone), "key", "UTC")

    @property
    def shift(self) -> int:
        """In microseconds."""
        offset = zones.clock(self.zone).utcoffset(None) if self.name == "UTC" else None
        return (offset or timedelta()) // timedelta(microseconds=1)

    def constant(self, text: str) -> tuple[str, str]:
        """A date or a time as SQL, and its type. One without a zone is in the columns' zone, as in pandas."""
        try:
            whole = f"{text}-01-01"[:10] if _YEAR_OR_MONTH.fullmatch(text) else text.strip()
            moment = datetime.fromisoformat(whole)
        except ValueError:
            raise DataError(f"This is no date. Write one as 2024-12-31, not {text[:40]!r}.") from None
        if moment.tzinfo and self.zone is None:
            raise DataError("The column has no time zone here, so it cannot be compared with this. Leave the zone out.")
        if not moment.tzinfo and self.zone == zones.SEVERAL:
            raise DataError("The column has several time zones here. Give one, as in 2024-12-31T00:00+01:00.")
        microseconds = zones.microseconds(moment, self.zone) + self.shift
        if self.zone:
            return f"make_timestamptz({microseconds}::BIGINT)", "TIMESTAMPTZ"
        return f"make_timestamp({microseconds}::BIGINT)", "TIMESTAMP"
