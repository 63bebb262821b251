"""The quick way for a column of ordinary numbers, which makes no Python object for a cell and keeps no text.

It takes only what `inference` would read in the same way, and leaves every other column to that.
"""

from array import array
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmq.node.datasets.tables import missing, numbers
from fedmq.node.datasets.tables.cells import note_missing
from fedmq.node.datasets.tables.column import Column
from fedmq.node.datasets.tables.sheet import BLANKS, trimmed
from fedmq.shared.data.table import FLOAT, INTEGER, Series
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import counted

_ZERO, _NINE, _MINUS, _POINT, _COMMA, _E = b"09-.,E"
_LONGEST = 32  # characters
_SAMPLE = 20  # cells of each block that may prove the decimal mark


class PlainNumbers:
    """`mark` is the point or comma that the cells have had, and `is_proven` says that it is the decimal mark."""

    def __init__(self, column: Column) -> None:
        self._column = column
        self._values = array("d")  # It grows in place, so a column never exists twice.
        self._words = Counter[str]()
        self._has_numbers, self._all_whole = False, True
        self._with_comma = 0
        self.mark: str | None = None
        self.is_proven = False

    @staticmethod
    def may_take(column: Column) -> bool:
        return not (column.is_verbatim or "shares" in column.flags or numbers.is_named_as_codes(column))

    @property
    def is_empty(self) -> bool:
        return not self._has_numbers and not self._words

    @property
    def has_only_words(self) -> bool:
        """Without a number beside it, a word such as "unknown" is a label."""
        return not self._has_numbers and bool(self._words)

    def add(self, cells: pa.Array) -> bool:
        """Whether these further cells are all ordinary too."""
        return self._add(cells) or self._add(trimmed(cells))

    def series(self) -> Series:
        note_missing(self._column, self._words)
        if self._with_comma:
            self._column.note(f"{counted(self._with_comma, 'cell')} read with a decimal comma")
        values = np.frombuffer(self._values, np.float64)
        if not (self._has_numbers and self._all_whole):
            return Series(FLOAT, values)
        if np.isnan(values).any():
            return Series(INTEGER, values)
        integers = values.view(np.int64)
        integers[:] = values.astype(np.int64)
        return Series(INTEGER, integers)

    def _add(self, cells: pa.Array) -> bool:
        starts, content = _buffers(cells)
        padded = np.append(content, np.zeros(2, np.uint8))
        lengths, first = starts[1:] - starts[:-1], padded.take(starts[:-1])
        after_zero = starts[:-1][(first == _ZERO) & (lengths > 1)] + 1
        if lengths.max(initial=0) > _LONGEST or _is_digit(padded.take(after_zero)).any():
            return False
        is_number = (_is_digit(first) & (lengths > 0)) | ((first == _MINUS) & (lengths > 1))
        words: dict[str, int] = {}
        if (is_word := ~is_number & (lengths > 0)).any():
            if (found := self._missing_words(cells.filter(pa.array(is_word)))) is None:
                return False
            words, cells = found, cells.filter(pa.array(is_number))
        elif not is_number.all():  # An empty cell has no bytes, so the others can stay where they are.
            cells = _from_buffers(np.append(starts[:-1][is_number], starts[-1]), content)
        if (present := self._numbers(cells) if len(cells) else np.zeros(0)) is None:
            return False
        values = present
        if len(present) < len(is_number):
            values = np.full(len(is_number), np.nan)
            values[is_number] = present
        self._values.frombytes(values.data.cast("B"))
        self._words.update(words)
        return True

    def _missing_words(self, cells: pa.Array) -> dict[str, int] | None:
        """How often each word stands for a missing value. None if any is something else."""
        words, counts = pc.value_counts(cells).flatten()
        if len(words) > _SAMPLE:
            return None
        found = dict(zip(words.to_pylist(), counts.to_pylist(), strict=True))
        are_missing = all(missing.among_values(word) or missing.is_named(self._column, word) for word in found)
        return found if are_missing and all(word == word.strip(BLANKS) for word in found) else None

    def _numbers(self, cells: pa.Array) -> Array | None:
        _, content = _buffers(cells)
        has_letters = bool(content.max() > _NINE)
        if has_letters and (content == _E).any() and _any_matches(cells, f"^{numbers.LIKE_A_WARD}$"):
            return None
        commas = int(np.count_nonzero(content == _COMMA))
        marks = {mark for mark, found in ((",", commas), (".", (content == _POINT).any())) if found}
        if len(marks := marks | set(self.mark or "")) > 1:
            return None
        try:
            values = (pc.replace_substring(cells, ",", ".") if commas else cells).cast(pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            return None
        if not -numbers.EXACT < values.min() <= values.max() < numbers.EXACT:
            return None
        self.mark = next(iter(marks), None)
        self.is_proven = self.is_proven or bool(self.mark and numbers.marks_proven(cells[:_SAMPLE].to_pylist()))
        self._all_whole &= not (self.mark or has_letters)
        self._has_numbers = True
        self._with_comma += commas
        return values


def _buffers(cells: pa.Array) -> tuple[Array, Array]:
    """Where each cell starts and the last ends, and the bytes of all cells."""
    _, offsets, content = cells.buffers()
    starts = np.frombuffer(offsets, np.int32, len(cells) + 1, cells.offset * 4)
    return starts - starts[0], np.frombuffer(content or b"", np.uint8)[starts[0] : starts[-1]]


def _from_buffers(starts: Array, content: Array) -> pa.Array:
    return pa.StringArray.from_buffers(len(starts) - 1, pa.py_buffer(starts), pa.py_buffer(content))


def _is_digit(characters: Array) -> Array:
    return (characters >= _ZERO) & (characters <= _NINE)


def _any_matches(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())
