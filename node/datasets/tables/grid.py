"""From a sheet of text cells to a table.

One pass converts the columns of ordinary numbers and keeps the text of the others. Only a column that turns out not to
be ordinary further down costs another pass.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fedmq.node.datasets.tables import body, footers, header, inference, missing
from fedmq.node.datasets.tables.body import Body
from fedmq.node.datasets.tables.cells import Cells, encoded
from fedmq.node.datasets.tables.column import Column, columns_named
from fedmq.node.datasets.tables.inference import Conventions
from fedmq.node.datasets.tables.plain import PlainNumbers
from fedmq.node.datasets.tables.sheet import Block, Sheet, trimmed
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data.table import Series, Table
from fedmq.shared.errors import DataError
from fedmq.shared.serde.tensors import Array


def read(sheet: Sheet, reading: Reading, notes: Notes) -> Table:
    head = header.find(body.first_rows(sheet, reading), reading)
    own_notes: Notes = []
    columns = columns_named([name or f"column_{at}" for at, name in enumerate(head.names, 1)], reading, own_notes)
    rows = Body(sheet, head, reading)
    gathered = _Gathered(columns, rows)
    _require_no_doubt(sheet, columns, gathered.lines, reading)
    gathered.take_text(gathered.unfinished(), Body(sheet, head, reading))
    conventions = Conventions.of(gathered.texts.values(), gathered.proven_marks(), reading, sheet.separator)
    gathered.take_text(gathered.in_doubt(conventions), Body(sheet, head, reading))
    is_empty = [gathered.is_empty(at) for at in range(len(columns))]
    series = [gathered.typed(at, conventions) for at in range(len(columns))]
    if line := footers.first_patient(rows.footer, series, conventions.mark):
        del gathered, series
        return read(sheet, replace(reading, keep=[*reading.keep, line]), notes)
    footers.require_no_total_within(series, gathered.lines, reading.keep)
    notes += [f"The header is line {head.line}."] if head.line else []
    notes += [*rows.account(), *own_notes]
    used = {column.name: series[at] for at, column in enumerate(columns) if head.names[at] or not is_empty[at]}
    has_other_names = bool(head.line and reading.columns)
    return Table(used, is_whole_file=rows.is_all_that_is_written and not has_other_names)


class _Gathered:
    """Each column, by its place, as plain numbers or as text."""

    def __init__(self, columns: Sequence[Column], blocks: Iterable[Block]) -> None:
        self._columns = columns
        self._plain = {at: PlainNumbers(column) for at, column in enumerate(columns) if PlainNumbers.may_take(column)}
        chunks: dict[int, list[pa.Array]] = {at: [] for at in range(len(columns)) if at not in self._plain}
        lines: list[Array] = []
        for block in blocks:
            for at in [at for at, numbers in self._plain.items() if not numbers.add(block.columns[at])]:
                del self._plain[at]
                if not lines:
                    chunks[at] = []
            self._keep(block, chunks)
            lines.append(block.lines)
        self.lines = np.concatenate([np.zeros(0, np.int64), *lines])
        self.texts = {at: Cells.of(columns[at], chunks.pop(at), self.lines) for at in list(chunks)}

    def unfinished(self) -> list[int]:
        """The columns that began as plain numbers and went on as something else, and those of only missing words."""
        lost = [at for at in range(len(self._columns)) if at not in self._plain and at not in self.texts]
        return lost + [at for at, numbers in self._plain.items() if numbers.has_only_words]

    def proven_marks(self) -> set[str]:
        return {numbers.mark for numbers in self._plain.values() if numbers.mark and numbers.is_proven}

    def in_doubt(self, conventions: Conventions) -> list[int]:
        """The plain numbers whose point or comma may be no decimal mark."""

        def is_decimal(numbers: PlainNumbers, mark: str) -> bool:
            if numbers.is_proven and not conventions.reading.decimal:
                return True
            return mark == conventions.mark if conventions.mark else mark not in conventions.unproven_marks

        return [at for at, numbers in self._plain.items() if numbers.mark and not is_decimal(numbers, numbers.mark)]

    def take_text(self, places: Sequence[int], blocks: Iterable[Block]) -> None:
        """Read these columns again, as text."""
        chunks: dict[int, list[pa.Array]] = {at: [] for at in places}
        for block in blocks if places else ():
            self._keep(block, chunks)
        for at in places:
            self._plain.pop(at, None)
            self.texts[at] = Cells.of(self._columns[at], chunks.pop(at), self.lines)

    def is_empty(self, at: int) -> bool:
        return self._plain[at].is_empty if at in self._plain else not self.texts[at].counts

    def typed(self, at: int, conventions: Conventions) -> Series:
        if at in self.texts:
            return inference.typed(self.texts.pop(at), conventions)
        numbers = self._plain.pop(at)
        return missing.without_named(self._columns[at], numbers.series(), numbers.mark or conventions.mark)

    def _keep(self, block: Block, chunks: dict[int, list[pa.Array]]) -> None:
        for at, found in chunks.items():
            found.append(encoded(self._columns[at], trimmed(block.columns[at])))


def _require_no_doubt(sheet: Sheet, columns: Sequence[Column], lines: Array, reading: Reading) -> None:
    are_rows = np.isin([doubt.line for doubt in sheet.doubts], lines)
    for doubt, is_row in zip(sheet.doubts, are_rows, strict=True):
        if is_row and doubt.column is None and doubt.line not in reading.keep:
            raise DataError(f"Line {doubt.line} {doubt.problem}.")
        if is_row and doubt.column is not None and doubt.column < len(columns) and not columns[doubt.column].is_hidden:
            raise DataError(f"Line {doubt.line}, column {columns[doubt.column].name!r}: {doubt.problem}.")
