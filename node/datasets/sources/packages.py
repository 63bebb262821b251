"""The files of SPSS, Stata and SAS, with their value labels, variable labels, dates and kinds of missing value."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedmq.node.datasets.sources import package_size
from fedmq.node.datasets.tables import dates, numbers, typed
from fedmq.node.datasets.tables.cells import note_missing
from fedmq.node.datasets.tables.column import Column, columns_named
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data import spelling
from fedmq.shared.data.table import TEXT, Series, Table
from fedmq.shared.errors import DataError
from fedmq.shared.extras import require_extra
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import counted, listed

_DAY = 86_400
_FAR = 1e12  # seconds, which are beyond the calendar from any epoch
_IN_A_YEAR = {"w": 52, "m": 12, "q": 4, "h": 2}
_TRANSPORT_RECORD = 80  # bytes
_ZERO_PADDED = re.compile(r"[NZ](\d+)\.?0?|%0(\d+)\.0f")
_NO_ANSWER = re.compile(
    r"missing|unknown|refus|don.?t know|no answer|not (known|applicable|available|done|asked|recorded|measured)"
    r"|^n/?a$|^dk$|fehlend|unbekannt|keine angabe|manquant|inconnu",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Package:
    """Time is a number of units since `epoch`. Each pattern is of formats, and comes with the seconds in their unit."""

    function: str
    epoch: str
    times_of_day: tuple[str, float]
    dates: Sequence[tuple[str, float]]


_SPSS = _Package("read_sav", "1582-10-14", (r"[DM]?TIME", 1), [(r"[AEJS]?DATE|YMDHMS|QYR|MOYR|WKYR", 1)])
_STATA = _Package(
    "read_dta", "1960-01-01", (r"%-?t[cC][Hh:._MSsaAmp]+$", 0.001), [(r"%-?t[cC]", 0.001), (r"%-?t?d", _DAY)]
)
# A name is followed by its width, since users call formats of their own TIMEPT or YEARGRP.
_SAS_TIMES = r"(TIME|TIMEAMPM|HHMM|MMSS|TOD|(IS|[EB])8601TM)(?![A-Z_])"
_SAS_SECONDS = (
    r"(DATETIME|DATEAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|MDYAMPM|NLDATM|EURDFDT|(IS|[EB])8601D[TNZX])(?![A-Z_])"
)
_SAS_DAYS = (
    r"((YYMMDD|MMDDYY|DDMMYY|YYMM|MMYY|YYQR?)[BCDNPS]?|DATE|MONYY|YYMON|YEAR|MONTH|MONNAME|QTR|(WEEK|WORD)DAT[EX]"
    r"|JULIAN|NLDATE|EURDFD[DE]|(IS|[EB])8601DA)(?![A-Z_])"
)
_SAS = _Package("read_sas7bdat", "1960-01-01", (_SAS_TIMES, 1), [(_SAS_SECONDS, 1), (_SAS_DAYS, _DAY)])


def read_spss(path: Path, reading: Reading, notes: Notes) -> Table:
    return _read(path, _SPSS, {"user_missing": True}, reading, notes)


def read_stata(path: Path, reading: Reading, notes: Notes) -> Table:
    with path.open("rb") as file:  # The value labels come last, and pyreadstat does without them.
        is_tagged = file.read(1) == b"<"
        file.seek(max(0, path.stat().st_size - 100))
        if is_tagged and b"</stata_dta>" not in file.read():
            raise DataError("This Stata file is cut short. Export or copy it again.")
    return _read(path, _STATA, {"user_missing": True}, reading, notes)


def read_sas(path: Path, reading: Reading, notes: Notes) -> Table:
    """SAS keeps value labels in a catalog, which is a file of its own."""
    beside = [path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")]
    formats = {}
    if catalog := next(filter(Path.is_file, beside), None):
        formats = _library().read_sas7bcat(str(catalog), encoding=reading.encoding)[1].value_labels
        notes.append(f"The value labels are those of {catalog.name}.")
    return _read(path, _SAS, {"user_missing": True}, reading, notes, formats)


def read_sas_transport(path: Path, reading: Reading, notes: Notes) -> Table:
    if path.stat().st_size % _TRANSPORT_RECORD:  # The format does not say how many rows it has.
        raise DataError("This SAS transport file is cut short. Export or copy it again.")
    return _read(path, replace(_SAS, function="read_xport"), {}, reading, notes)


def _library() -> Any:
    return require_extra("pyreadstat", "packages", "An SPSS, Stata or SAS file")


def _read(
    path: Path,
    package: _Package,
    options: dict[str, bool],
    reading: Reading,
    notes: Notes,
    formats: Mapping[str, Mapping[Any, str]] | None = None,
) -> Table:
    # pyreadstat's own conversion knows few formats, and turns 25 hours into 1.
    function = getattr(_library(), package.function)
    read = partial(function, str(path), disable_datetime_conversion=True, encoding=reading.encoding, **options)
    try:
        package_size.require_within_limits(read, path.stat().st_size)
        frame, about = read()
    except (UnicodeError, _library().ReadstatError) as error:
        if isinstance(error, UnicodeError) or re.search("encoding|character set", str(error)):
            raise DataError("Its text is not in the encoding that it states. Name that with --encoding.") from None
        raise
    found = {}
    for name, column in zip(frame, columns_named(list(frame), reading, notes), strict=True):
        labels = about.variable_value_labels.get(name) or (formats or {}).get(about.variable_to_label.get(name), {})
        values = _without_missing(column, frame.pop(name), about, labels)
        series = _series(column, values, package, about.original_variable_types.get(name) or "", labels)
        found[column.name] = replace(series, description=spelling.plain(about.column_names_to_labels[name] or ""))
    return Table(found)


def _without_missing(column: Column, values: pd.Series, about: Any, labels: Mapping[Any, str]) -> pd.Series:
    """Without what the file declares missing: SPSS has ranges of values, and Stata and SAS have .a to .z."""
    stored_as = about.readstat_variable_types[values.name]
    declared = values.isin(about.missing_user_values.get(values.name, []))
    for ends in about.missing_ranges.get(values.name, []):
        declared |= values.between(ends["lo"], ends["hi"])
    counts = Counter(values[declared].tolist())
    note_missing(column, {f"{_code(code)} {labels.get(code, '')}".strip(): times for code, times in counts.items()})
    kept = values.mask(declared)
    return kept if stored_as == "string" else kept.astype(np.float32 if stored_as == "float" else np.float64)


def _code(value: object) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _series(column: Column, values: pd.Series, package: _Package, shown_as: str, labels: Mapping[Any, str]) -> Series:
    if values.dtype.kind != "f":
        texts = pa.array(values, pa.string(), from_pandas=True)
        labelled = _labelled(column, typed.read(replace(column, notes=[]), texts), labels) if labels else None
        return labelled or typed.read(column, texts)
    stored = values.to_numpy()
    if re.match(package.times_of_day[0], shown_as) and "number" not in column.flags:
        seconds = pa.array(stored.astype(np.float64) * package.times_of_day[1], from_pandas=True)
        return typed.read(column, typed.as_text(seconds, dates.duration))
    for pattern, unit in package.dates:
        if re.match(pattern, shown_as):
            return typed.read(column, _dates(stored, unit, package.epoch))
    if period := re.match(r"%-?t([wmqh])", shown_as):
        return typed.read(column, _starts_of_periods(stored, _IN_A_YEAR[period[1]]))
    present = stored[~np.isnan(stored)]
    is_whole = len(present) > 0 and (np.abs(present) <= numbers.EXACT).all() and not (present % 1).any()
    array = pa.array(stored, from_pandas=True)
    series = typed.read(column, array.cast(pa.int64()) if is_whole else array)
    if is_whole and (padded := _ZERO_PADDED.fullmatch(shown_as)) and not labels and "number" not in column.flags:
        column.note("its format shows leading zeros, so the column is text, unless --number")
        return _relabelled(column, series, lambda code: _code(code).zfill(int(padded[1] or padded[2])))
    return _labelled(column, series, labels) or series


def _dates(stored: Array, unit: float, epoch: str) -> pa.Array:
    """A float has no finer part than a millisecond left, so many seconds after the epoch."""
    seconds = np.clip(stored.astype(np.float64), -_FAR / unit, _FAR / unit) * unit
    gaps = np.isnan(seconds)
    milliseconds = np.round(np.where(gaps, 0, seconds) * 1000).astype(np.int64)
    return pa.array(np.datetime64(epoch, "ms") + milliseconds, mask=gaps)


def _starts_of_periods(counts: Array, in_a_year: int) -> pa.Array:
    """Stata also counts weeks, months, quarters and half-years since 1960."""
    gaps = np.isnan(counts)
    years, periods = np.divmod(np.where(gaps, 0, counts).astype(np.int64), in_a_year)
    months, days = (0, 7 * periods) if in_a_year == _IN_A_YEAR["w"] else (periods * 12 // in_a_year, 0)
    month = np.datetime64("1960-01") + (12 * years + months) * np.timedelta64(1, "M")
    return pa.array(month.astype("datetime64[D]") + days * np.timedelta64(1, "D"), mask=gaps)


def _labelled(column: Column, series: Series, labels: Mapping[Any, str]) -> Series | None:
    """A variable in which each value has a label is those labels. None for one that keeps its values."""
    if not labels or column.flags & {"number", "identifier", "text", "hide"}:
        return None
    values, counts = series.counted()
    named = {value: labels[value] for value in values.tolist() if labels.get(value, "").strip()}
    settle = f"To keep the codes, say {'--text' if series.type == TEXT else '--number'} {column.name!r}."
    if len(named) < len(values) or not named:
        if doubtful := [value for value, label in named.items() if _NO_ANSWER.search(label)]:
            raise DataError(
                f"In the column {column.name!r}, {_code(doubtful[0])} is labelled {named[doubtful[0]]!r}, but is not "
                f"declared missing. If it is, say --na {f'{column.name}={_code(doubtful[0])}'!r}. {settle}"
            )
        if named:
            column.note(f"only some values have a label, so all stay as they are: {_legend(named)}")
        return None
    if len(set(map(spelling.label_key, named.values()))) < len(named):
        raise DataError(f"In the column {column.name!r}, several codes have one label: {_legend(named)}. {settle}")
    column.note(f"{counted(int(counts.sum()), 'cell')} read as their labels, unless --number: {_legend(named)}")
    return _relabelled(column, series, named.__getitem__)


def _relabelled(column: Column, series: Series, label_of: Callable[[Any], str]) -> Series:
    texts = typed.as_text(pa.array(series.plain(), from_pandas=True), label_of)
    words = [word for word in column.na if not numbers.is_number(word)]  # The others were compared with the codes.
    return typed.read(replace(column, na=words), texts)


def _legend(labels: Mapping[Any, str]) -> str:
    return listed((f"{_code(code)} is {label!r}" for code, label in labels.items()), 8)
