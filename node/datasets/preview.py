"""A table as its owner is shown it, at a terminal and in the console."""

from datetime import datetime, timedelta, timezone
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from fedmq.shared.data import images, zones
from fedmq.shared.data.table import DATE, IMAGES, Series, Table

_LONGEST = 40  # characters of a value. A longer one ends in an ellipsis, or if it is a path begins with one.


def classes(table: Table) -> dict[str, int]:
    """Of a folder of images, with the number in each."""
    if table.data_type != IMAGES or images.LABEL not in table.columns:
        return {}
    labels, counts = table.columns[images.LABEL].counted()
    return dict(zip(map(str, labels.tolist()), counts.tolist(), strict=True))


def preview(table: Table) -> list[dict[str, Any]]:
    """For the owner's eyes: each column with its first values."""
    is_described = any(series.description for series in table.columns.values())
    return [
        {
            "column": name,
            **({"description": series.description} if is_described else {}),
            "type": f"{series.type} (identifier)" if name == table.identifier else series.type,
            "missing": int(series.missing().sum()) if series.values.ndim == 1 else 0,
            "first values": [_shown(value, series, name in table.paths) for value in series.plain(slice(3))],
        }
        for name, series in table.columns.items()
    ]


def _shown(value: Any, series: Series, is_path: bool) -> str:
    if np.ndim(value):
        return f"{' × '.join(map(str, np.shape(value)))} numbers"
    if pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if series.type == DATE:
        clock = zones.clock(series.zone)
        if value >= np.datetime64("9999-12-31") and isinstance(clock, ZoneInfo):  # Its rules end with the calendar.
            clock = timezone(clock.utcoffset(datetime(9999, 12, 31)) or timedelta())
        moment = pd.Timestamp(value, tz="UTC").tz_convert(clock) if series.zone else value
        return str(moment).removesuffix(".000000").removesuffix("T00:00:00")
    text = repr(float(value)).removesuffix(".0") if isinstance(value, float) else str(value)
    if len(text) <= _LONGEST:
        return text
    return f"…{text[1 - _LONGEST :]}" if is_path else f"{text[: _LONGEST - 1]}…"
