"""One column of text cells. Rules look at each distinct cell once, however many rows have it."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmq.node.datasets import limits
from fedmq.node.datasets.tables.column import Column
from fedmq.node.datasets.tables.sheet import DECLARED_TEXT, unwrapped
from fedmq.shared.errors import DataError
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import counted, listed


class Cells:
    """`counts` has the rows of each distinct cell that is not missing. A rule makes cells missing with `remove`.

    `marked` has the cells that were written as ="12" or '12, and `declared_text` counts the rows with the first.
    """

    def __init__(self, column: Column, texts: Sequence[str], codes: Array, lines: Array | None = None) -> None:
        """Row i has `texts[codes[i]]`, or nothing if that code is -1. Without `lines`, the source has real types."""
        self.column, self._codes, self._lines = column, codes, lines
        self._texts = list(texts if lines is None else map(unwrapped, texts))
        rows = np.bincount(codes + 1, minlength=len(texts) + 1)[1:]
        wrapped = [at for at, text in enumerate(texts) if text != self._texts[at]]
        self.marked = {self._texts[at] for at in wrapped}
        self.declared_text = sum(int(rows[at]) for at in wrapped if DECLARED_TEXT.fullmatch(texts[at]))
        self.counts = Counter[str]()
        for text, times in zip(self._texts, rows.tolist(), strict=True):
            if text and times:
                self.counts[text] += times

    @classmethod
    def of(cls, column: Column, chunks: Sequence[pa.DictionaryArray], lines: Array | None = None) -> "Cells":
        if not chunks:
            return cls(column, [], np.zeros(0, np.int32), lines)
        whole = pa.chunked_array(chunks).combine_chunks()
        texts = whole.dictionary.fill_null("").to_pylist()
        return cls(column, texts, whole.indices.cast(pa.int32()).fill_null(-1).to_numpy(), lines)

    def rows_with(self, cells: Iterable[str]) -> int:
        return sum(self.counts[cell] for cell in cells)

    @property
    def has_gaps(self) -> bool:
        return self.counts.total() < len(self._codes)

    def remove(self, cells: Iterable[str]) -> None:
        """Make these cells missing, and tell the owner."""
        note_missing(self.column, {cell: self.counts.pop(cell) for cell in list(cells)})

    def note(self, cells: Collection[str], what: str) -> None:
        """Tell the owner what was done to these cells, if there are any."""
        if cells:
            example = next(cell for cell in self.counts if cell in cells)
            self.column.note(f"{counted(self.rows_with(cells), 'cell')} such as {example[:40]!r} {what}")

    def refuse(self, cells: Collection[str], problem: str) -> None:
        """If there are any such cells, raise an error that names the first of them and its line."""
        if not cells:
            return
        row = int(self.by_row(dict.fromkeys(cells, True), False, bool).argmax())
        where = f"Row {row + 1}" if self._lines is None else f"Line {self._lines[row]}"
        raise DataError(f"{where}, column {self.column.name!r}: {self._texts[self._codes[row]][:40]!r} {problem}.")

    def by_row(self, values: Mapping[str, object], otherwise: object, dtype: type) -> Array:
        """For each row, the value of its cell."""
        return np.array([*(values.get(text, otherwise) for text in self._texts), otherwise], dtype)[self._codes]


def encoded(column: Column, texts: pa.Array) -> pa.DictionaryArray:
    """Each distinct text once, with a code for each row."""
    found = texts.dictionary_encode()
    limits.require_cell(pc.max(pc.utf8_length(found.dictionary)).as_py() or 0, f"The column {column.name!r}")
    return found


def note_missing(column: Column, counts: Mapping[str, int]) -> None:
    if counts:
        kinds = [f"{cell[:40]!r} in {counted(times, 'cell')}" for cell, times in counts.items()]
        column.note(f"read as missing: {listed(kinds, 8)}")
