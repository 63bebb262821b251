"""From a column of a user's DataFrame to a `Series`."""

import json
from contextlib import suppress

import numpy as np
import pandas as pd

from fedmq.shared.data.table import BOOLEAN, DATE, FLOAT, INTEGER, TEXT, Series
from fedmq.shared.errors import DataError

_BY_KIND = {"b": BOOLEAN, "i": INTEGER, "u": INTEGER, "f": FLOAT}


def _texts(values: pd.Series) -> Series:
    codes, labels = pd.factorize(values.astype(object).map(_as_text, na_action="ignore"), sort=True)
    return Series(TEXT, codes, json.dumps(labels.tolist()))


def series(name: str, values: pd.Series, kind: str | None) -> Series:
    if len(values) and isinstance(values.iloc[0], np.ndarray):
        return Series(FLOAT, np.stack(values.tolist()))
    present = values.dropna().astype(object).infer_objects() if values.dtype.kind == "O" else values.dropna()
    if kind == DATE or present.dtype.kind == "M":
        return _dates(name, values)
    if kind not in (None, TEXT) and len(present) and present.dtype.kind not in _BY_KIND:
        with suppress(ValueError, TypeError):
            return series(name, pd.to_numeric(values.astype(object)), kind)
    if kind == TEXT or (len(present) and present.dtype.kind not in _BY_KIND):
        return _texts(values)
    numbers = values.astype("Float64").to_numpy(np.float64, na_value=np.nan) if values.hasnans else present.to_numpy()
    return Series(_BY_KIND.get(present.dtype.kind, FLOAT), numbers)


def _dates(name: str, values: pd.Series) -> Series:
    try:
        dates = pd.to_datetime(values, format="ISO8601")
    except ValueError:
        raise DataError(f"The column {name!r} must hold dates. Convert it with pandas.to_datetime.") from None
    zone = dates.dt.tz and str(dates.dt.tz).removeprefix("UTC").replace("+00:00", "")
    instants = dates.dt.tz_convert(None) if dates.dt.tz else dates
    return Series(DATE, instants.to_numpy("datetime64[us]").view(np.int64), zone="UTC" if zone == "" else zone)


def _as_text(value: object) -> str | None:
    """One gap makes pandas read the code 7 as 7.0."""
    text = str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
    return text.strip() or None
