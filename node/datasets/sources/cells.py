"""The type and the values of a column of text cells. What could be read in two ways is refused, never guessed."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmq.node.datasets.sources import dates
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data import spelling
from fedmq.shared.data.table import BOOLEAN, DATE, FLOAT, INTEGER, TEXT, Series
from fedmq.shared.errors import DataError
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

Row = tuple[int, list[str]]  # its line number, and its cells
BLANKS = " \0\t\r\n\u00a0\u202f\u200b\ufeff"
_ALWAYS_MISSING = {"", "na", "n/a", "#n/a", "n.a.", "nan", "null", "?", ".", "-", "--", "–", "—", "<na>", "\\n", "nat"}
# These could be labels, so they are missing only among numbers, booleans and dates.
_WORDS = "none nil missing unknown n.d. nd n/d k.a. #value! #div/0! #num! #ref! #null! #nv .. ... --- (blank) (null)"
MISSING = _ALWAYS_MISSING | set(_WORDS.split()) | {"not available", "no data"}
_BOOLEANS = {"true": 1, "false": 0, "wahr": 1, "falsch": 0, "vrai": 1, "faux": 0}
_EXPONENT = r"(?:[eE][+-]?\d+)?"
_POINT = re.compile(
    rf"[+-]?(?:(?:\d+\.?\d*|\.\d+){_EXPONENT}|[1-9]\d{{0,2}}(?:,\d{{2,3}})*,\d{{3}}(?:\.\d*)?|[iI]nf)", re.ASCII
)
_COMMA = re.compile(rf"[+-]?(?:(?:\d+,?\d*|,\d+){_EXPONENT}|[1-9]\d{{0,2}}(?:\.\d{{3}})+(?:,\d*)?|[iI]nf)", re.ASCII)
_DECORATION = re.compile(r"(?<=\d)[ '’\u00a0\u202f\u2009](?=\d{3}(?!\d))|\s*[%€$£]\s*")
_LOOKALIKES = str.maketrans("−–－，．０１２３４５６７８９", "---,.0123456789")
_ACCOUNTING = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-")
_AS_TEXT = re.compile(r'="(.*)"|\'(\d+)')  # how Excel is kept from dropping leading zeros


def trimmed(cells: list[str]) -> list[str]:
    stripped = [cell.strip(BLANKS) for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped


def _bare(cell: str) -> str:
    """A number without its units, spaces and look-alike characters. An accountant's (12) or 12- becomes -12."""
    bare = _DECORATION.sub("", cell.translate(_LOOKALIKES))
    return f"-{negative[1] or negative[2]}" if (negative := _ACCOUNTING.fullmatch(bare)) else bare


def _unwrapped(cell: str) -> str:
    """The 007 in ="007" or '007."""
    return _AS_TEXT.sub(r"\1\2", cell) if _AS_TEXT.fullmatch(cell) else cell


def _is_limit(cell: str) -> bool:
    """Whether the cell is a bound such as <0.5, as laboratories report them."""
    return cell[0] in "<>≤≥" and is_number(cell.lstrip("<>≤≥= "))


def is_number(cell: str) -> bool:
    return bool(_POINT.fullmatch(bare := _bare(cell)) or _COMMA.fullmatch(bare))


@dataclass(frozen=True)
class Conventions:
    """The decimal mark, date order and separator of a whole file, for the cells that could be read in two ways."""

    decimal: str | None
    dates: str | None
    separator: str | None

    @classmethod
    def of(cls, columns: Iterable[pa.ChunkedArray], reading: Reading, separator: str | None) -> "Conventions":
        marks, orders = set[str](), set[str]()
        for column in columns:
            cells = [cell for cell in pc.unique(column[:500]).to_pylist() if cell.lower() not in MISSING]
            if all(map(is_number, cells)):
                marks |= _decimal_marks(list(map(_bare, cells)))
            orders |= dates.orders(cells)
        return cls(decimal=reading.decimal or _only(marks), dates=reading.dates or _only(orders), separator=separator)


def _only(found: set[str]) -> str | None:
    return next(iter(found)) if len(found) == 1 else None


class Column:
    """One column of text cells, which `typed` turns into a `Series`. `lines` has each cell's line, for errors."""

    def __init__(self, name: str, cells: pa.ChunkedArray, lines: Array, reading: Reading, notes: Notes) -> None:
        self._name, self._cells, self._lines = name, cells, lines
        self._reading, self._notes = reading, notes
        self._verbatim = spelling.key(name) in map(spelling.key, [reading.identifier, *reading.text])
        own_missing = reading.na if self._verbatim else reading.missing_spellings
        self._own_missing = {word.strip().lower() for word in own_missing}

    def typed(self, conventions: Conventions) -> Series:
        if not self._verbatim and (plain := self._plain_numbers(conventions)):
            return plain
        encoded = self._cells.combine_chunks().dictionary_encode()
        self._distinct = [_unwrapped(cell) for cell in encoded.dictionary.to_pylist()]
        self._codes = encoded.indices.to_numpy()  # for each row, its cell's place in `_distinct`
        self._counts = np.bincount(self._codes)
        present = [cell for cell in self._distinct if not self._is_missing(cell, MISSING)]
        if self._verbatim:
            return self._text()
        if code := next((cell for cell in present if re.fullmatch(r"0\d+", cell)), None):
            self._notes.append(f"{self._name!r} has leading zeros, as in {code[:40]}, so it is text.")
            return self._text()
        if not present and all(self._is_missing(cell, _ALWAYS_MISSING) for cell in self._distinct):
            return Series(FLOAT, np.full(len(self._codes), np.nan))
        if present and all(cell.lower() in _BOOLEANS for cell in present):
            return self._series(BOOLEAN, {cell: _BOOLEANS[cell.lower()] for cell in present}, bool)
        if self._mostly(present, dates.is_date, "a date"):
            return self._dates(present, conventions)
        if self._mostly(present, is_number, "a number"):
            return self._numbers(present, conventions)
        others = {cell for cell in present if not is_number(cell)}
        if len(others) < len(present) and all(map(_is_limit, others)):
            self._refuse(others, "is a limit among numbers. Replace it, name it with --na, or say --text")
        return self._text()

    def _is_missing(self, cell: str, words: set[str]) -> bool:
        return cell.lower() in words or cell.lower() in self._own_missing

    def _plain_numbers(self, conventions: Conventions) -> Series | None:
        """The fast path for a column of ordinary numbers, with no Python object for a cell. None for any other."""
        own = self._reading.missing_spellings
        absent = pc.is_in(self._cells, pa.array(["", "NA", "NaN", "nan", "?", "NULL", "N/A", *own]))
        cells = pc.if_else(absent, None, self._cells)
        if cells.null_count == len(cells):
            return None
        # Arrow would accept leading zeros, hexadecimals, overlong integers, and words such as "nan" and "inf".
        if pc.any(pc.match_substring_regex(cells, r"^0[\dxX]|^[+-]?\d{19,}$|[nN]")).as_py():
            return None
        with suppress(pa.ArrowInvalid):
            return _numeric(INTEGER, pc.cast(cells, pa.int64()))
        if conventions.decimal == "." or (conventions.decimal is None and conventions.separator != ";"):
            with suppress(pa.ArrowInvalid):
                return _numeric(FLOAT, pc.cast(cells, pa.float64()))
        return None

    def _mostly(self, present: list[str], test: Callable[[str], bool], what: str) -> bool:
        """Whether all cells pass `test`. Raises if only most do: a few mistakes must not turn a column into text."""
        wrong = {cell for cell in present if not test(cell)}
        count = dict.fromkeys(self._distinct, 0)
        for cell, times in zip(self._distinct, self._counts, strict=True):
            count[cell] += times
        few_rows = 2 * sum(count[cell] for cell in wrong) <= sum(count[cell] for cell in present)
        few_values = len(wrong) <= 3 and len(present) - len(wrong) >= 10
        if wrong and (few_rows or few_values):
            self._refuse(
                wrong,
                f"is not {what}, as others in the column are. If it means a missing value, name it with --na. "
                "If the column is text, say so with --text",
            )
        return bool(present) and not wrong

    def _numbers(self, present: list[str], conventions: Conventions) -> Series:
        bare = {cell: _bare(cell) for cell in present}
        marks = {self._reading.decimal} if self._reading.decimal else _decimal_marks(list(bare.values()))
        mark = _only(marks) if marks else conventions.decimal
        if len(marks) > 1:
            fewer = min(([c for c in present if not form.fullmatch(bare[c])] for form in (_POINT, _COMMA)), key=len)
            self._refuse(set(fewer), "has another decimal mark than the rest of its column")
        if mark is None:
            unsure = {",": "", ";": ".,"}.get(conventions.separator or "", ",")
            doubtful = {cell for cell in present if set(unsure) & set(bare[cell])}
            self._refuse(doubtful, "could have a decimal mark or one between thousands. Say which with --decimal")
        form = _COMMA if mark == "," else _POINT
        self._refuse({cell for cell in present if not form.fullmatch(bare[cell])}, f"does not fit --decimal {mark}")
        table = str.maketrans({".": None, ",": "."} if mark == "," else {",": None})
        plain = {cell: text.translate(table) for cell, text in bare.items()}
        if mark == "," and any("," in text for text in bare.values()):
            self._notes.append(f"{self._name!r} has decimal commas.")
        if not all(text.lstrip("+-").isdigit() for text in plain.values()):
            return self._series(FLOAT, {cell: float(text) for cell, text in plain.items()}, np.float64)
        if any(len(text.lstrip("+-")) > 18 for text in plain.values()):
            self._notes.append(f"{self._name!r} has numbers too long for an integer, so it is text.")
            return self._text()
        return self._series(INTEGER, {cell: int(text) for cell, text in plain.items()}, np.int64)

    def _dates(self, present: list[str], conventions: Conventions) -> Series:
        own = dates.orders(present)
        order = self._reading.dates or (min(own) if own else conventions.dates)
        if order is None:
            self._refuse(
                set(filter(dates.is_ambiguous, present)),
                "could have the day or the month first. Say which with --dates dmy or --dates mdy",
            )
        # 25.12.2024 is that day, whatever the flag.
        for dotted in dict.fromkeys([self._reading.dates or "dmy", "dmy"]):
            values = {cell: dates.microseconds(cell, order, dotted) for cell in present}
            if None not in values.values():
                break
        self._refuse(
            {cell for cell, value in values.items() if value is None},
            "is no day of the calendar, read as the rest of its column is",
        )
        return Series(DATE, np.array([values.get(cell, dates.NONE) for cell in self._distinct], np.int64)[self._codes])

    def _series(self, kind: str, values: dict[str, int] | dict[str, float], dtype: type) -> Series:
        complete = all(cell in values for cell in self._distinct)
        table: Array = np.array(
            [values.get(cell, np.nan) for cell in self._distinct], dtype if complete else np.float64
        )
        return Series(kind, table[self._codes])

    def _text(self) -> Series:
        missing = {""} if self._name in self._reading.text else _ALWAYS_MISSING
        if "+" in self._distinct:  # Beside a plus, a dash means that a test came out negative.
            missing = missing - {"-", "--", "–"}
        labels = [None if self._is_missing(cell, missing) else cell for cell in self._distinct]
        return text_series(self._name, labels, self._codes, self._verbatim, self._notes)

    def _refuse(self, wrong: set[str], problem: str) -> None:
        """If any cells are `wrong`, raise an error that names the first of them and its line."""
        if not wrong:
            return
        is_wrong = np.array([cell in wrong for cell in self._distinct])
        row = int(is_wrong[self._codes].argmax())
        cell = self._distinct[self._codes[row]]
        raise DataError(f"Line {self._lines[row]}, column {self._name!r}: {cell[:40]!r} {problem}.")


def text_series(name: str, labels: list[str | None], codes: Array, verbatim: bool, notes: Notes) -> Series:
    """A text column in which row i has `labels[codes[i]]`. A label of None, or a code of -1, is a missing value.

    Unless `verbatim`, the spellings of one label all become its commonest.
    """
    counts = np.bincount(codes[codes >= 0], minlength=len(labels))
    commonest: dict[object, str] = {}
    if not verbatim:
        for at in sorted(range(len(labels)), key=lambda at: (-counts[at], labels[at] or "")):
            commonest.setdefault(spelling.key(labels[at]), spelling.plain(labels[at] or ""))
    spelled = [label and commonest.get(spelling.key(label), label) for label in labels]
    pairs = zip(labels, spelled, strict=True)
    changed = [f"{old!r} as {new!r}" for old, new in pairs if old and new not in (old, spelling.plain(old))]
    if changed:
        notes.append(f"{name!r} has labels that differ only in case. It reads {listed(changed, 3)}, unless --text.")
    numbers = {label: number for number, label in enumerate(sorted(set(filter(None, spelled))))}
    table = np.array([*(numbers.get(label or "", -1) for label in spelled), -1], np.int32)
    return Series(TEXT, table[codes], json.dumps(list(numbers)))


def _numeric(kind: str, values: pa.ChunkedArray) -> Series:
    return Series(kind, values.to_numpy())  # With a missing value, Arrow gives floats and NaN.


def _decimal_marks(cells: list[str]) -> set[str]:
    """The decimal marks that these numbers prove: 1,5 can only have a decimal comma, while 1,500 proves nothing."""
    return {mark for mark, other in ((".", _COMMA), (",", _POINT)) if not all(map(other.fullmatch, cells))}
