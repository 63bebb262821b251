"""Which cells stand for no value. A word that could be a value is missing only where the owner says so."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fedmq.node.datasets.tables import dates, numbers
from fedmq.node.datasets.tables.cells import Cells, note_missing
from fedmq.node.datasets.tables.column import Column
from fedmq.shared.data.table import DATE, FLOAT, INTEGER, Series
from fedmq.shared.serde.tensors import Array

# As programs write a missing value. In a column of text, only these exact spellings are missing.
_OF_PROGRAMS = {"NA", "na", "N/A", "n/a", "N/a", "#N/A", "n.a.", "N.A.", "<NA>", "NaN", "nan", "NaT", "NULL", "null"}
_OF_PROGRAMS |= {"\\N", "?", "."}
_DASHES = {"-", "--", "–", "—"}
_IN_ANY_CASE = {word.lower() for word in _OF_PROGRAMS} | _DASHES
_AMONG_VALUES = _IN_ANY_CASE | {"missing", "unknown", "not available", "no data", "k.a.", "..", "...", "---"}
_AMONG_VALUES |= {"(blank)", "(null)", "0000-00-00", "0000-00-00 00:00:00"}
_AMONG_VALUES |= {"#value!", "#div/0!", "#num!", "#ref!", "#null!", "#name?", "#nv"}
ZERO_OR_MISSING = {"none", "nil", "nd", "n.d.", "n/d"}  # The last three are "not done", or "not detected".

_ANALYTE = re.compile(r"k\+?|cl|ca|mg|hco3|crea\w*|urea|bun|glu\w*|hb|crp|potassium|chloride", re.IGNORECASE)
_REGION = re.compile(r"EU|EMEA|APAC|LATAM")
_NOT_NULL = re.compile(r"present|wild.?type|wt|non.?null|\+", re.IGNORECASE)  # of a gene
_GRADE = re.compile(r"\d?\++|\+\d|\(\+\)|\+/?-|±")
_MANY_ABBREVIATIONS = 5
_HOW = "If it is missing, name it with --na. To keep the column as it is written, say --text"


def among_values(cell: str) -> bool:
    """Whether the cell is missing in a column of numbers, dates or booleans."""
    return not cell or cell.lower() in _AMONG_VALUES


def is_named(column: Column, cell: str) -> bool:
    return any(cell.casefold() == word.casefold() for word in column.na)


def remove_named(cells: Cells, mark: str | None = None) -> None:
    """Apply --na: by the text in any case, and by the number unless the column is kept as it is written."""
    if not (column := cells.column).na:
        return
    values = set() if column.is_verbatim else {numbers.value_of(word, mark) for word in column.na} - {None}
    cells.remove(
        cell for cell in cells.counts if is_named(column, cell) or (values and numbers.value_of(cell, mark) in values)
    )


def without_named(column: Column, series: Series, mark: str | None = None) -> Series:
    """Apply --na to numbers or dates, by their value."""
    found = {word: rows for word in column.na if (rows := _equal(series, word, mark)).any()}
    if not found:
        return series
    note_missing(column, {word: int(rows.sum()) for word, rows in found.items()})
    named = np.any(list(found.values()), axis=0)
    if series.type == DATE:
        return replace(series, values=np.where(named, dates.NONE, series.values))
    if series.values.dtype.kind == "f":
        return replace(series, values=np.where(named, np.nan, series.values))
    return numbers.integers(column, series.values, named)


def remove_among_values(cells: Cells) -> None:
    words = list(filter(among_values, cells.counts))
    if (dashes := _DASHES.intersection(words)) and numbers.has_currency(cells.counts):
        cells.refuse(dashes, "could be zero, as accountants write it. Write 0 there, or name it with --na")
    cells.remove(words)


def remove_among_labels(cells: Cells) -> None:
    """Raises if a cell could be a label as well as missing."""
    if "text" in cells.column.flags:
        return
    words = [cell for cell in cells.counts if cell.lower() in _IN_ANY_CASE]
    if cells.column.is_verbatim or cells.column.is_hidden:
        cells.remove(word for word in words if word in _OF_PROGRAMS | _DASHES)
        return
    others = cells.counts.keys() - words if words else set()
    verdicts = {word: _is_missing(word, others) for word in words}
    cells.refuse([word for word in words if verdicts[word] is None], f"could be a label or a missing value. {_HOW}")
    cells.remove(word for word in words if verdicts[word])


def _is_missing(word: str, others: set[str]) -> bool | None:
    """Whether a word is missing beside these labels. None if it could be either."""
    if word in _DASHES:
        return False if _any(_GRADE, others) else None
    if word.lower() == "na" and _any(_ANALYTE, others):
        return False if word == "Na" else None
    are_abbreviations = len(others) >= _MANY_ABBREVIATIONS and all(re.fullmatch("[A-Z]{2}", one) for one in others)
    in_doubt = (
        word not in _OF_PROGRAMS
        or (word == "NA" and (are_abbreviations or _any(_REGION, others)))
        or (word.lower() == "null" and _any(_NOT_NULL, others))
        or (word == "?" and _any(_GRADE, others))
    )
    return None if in_doubt else True


def _any(pattern: re.Pattern[str], labels: Iterable[str]) -> bool:
    return any(map(pattern.fullmatch, labels))


def _equal(series: Series, word: str, mark: str | None) -> Array:
    """The rows whose value the word stands for."""
    if series.type == DATE:
        return np.isin(series.values, dates.meanings(word, series.zone))
    number = numbers.value_of(word, mark) if series.type in (INTEGER, FLOAT) else None
    if number is not None and series.values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return series.values == series.values.dtype.type(number)
    if number is not None and number.is_finite() and number == int(number):
        return series.values == int(number)
    return np.zeros(series.values.shape, bool)
