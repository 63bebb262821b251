"""Text cells in numbered rows, as a CSV file and a workbook both give them."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmq.shared.serde.tensors import Array

Row = tuple[int, list[str]]  # its line number, and its cells without the empty ones at the end
BLANKS = " \0\t\r\n\u00a0\u202f\u200b\ufeff"
DECLARED_TEXT = re.compile(r'="(.*)"', re.DOTALL)  # how a CSV file tells Excel that a cell is text
STORED_AS_TEXT = re.compile(r"'(\d[\d.]*)")  # how a person does


@dataclass(frozen=True)
class Block:
    """Consecutive rows, as an array of text for each column. `lines` has the line number of each row."""

    lines: Array
    columns: Sequence[pa.Array]

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, part: slice) -> "Block":
        return Block(self.lines[part], [column[part] for column in self.columns])

    def where(self, kept: Array) -> "Block":
        if kept.all():
            return self
        mask = pa.array(kept)
        return Block(self.lines[kept], [column.filter(mask) for column in self.columns])

    def followed_by(self, other: "Block") -> "Block":
        columns = [pa.concat_arrays(pair) for pair in zip(self.columns, other.columns, strict=True)]
        return Block(np.concatenate([self.lines, other.lines]), columns)

    def widened(self, width: int) -> "Block":
        added = width - len(self.columns)
        return Block(self.lines, [*self.columns, *[pa.repeat("", len(self))] * added]) if added > 0 else self

    def equal_to(self, cells: Sequence[str]) -> Array:
        """Which rows have exactly these cells, and nothing after them."""
        equal = np.ones(len(self), bool)
        for at, column in enumerate(self.columns):
            if not equal.any():
                break
            equal &= mask_of(pc.equal(trimmed(column), cells[at] if at < len(cells) else ""))
        return equal

    def rows(self) -> list[Row]:
        by_row = zip(*(column.to_pylist() for column in self.columns), strict=True)
        return [(int(line), _without_blanks(cells)) for line, cells in zip(self.lines, by_row, strict=True)]


@dataclass(frozen=True)
class Doubt:
    """A reason to refuse the file, if this line turns out to be a row of the table and this column is offered."""

    line: int
    column: int | None  # counted from 0
    problem: str


@dataclass(frozen=True)
class Sheet:
    """`blocks` reads it from the start each time. `doubts` is complete once it has been read to the end."""

    blocks: Callable[[], Iterator[Block]]
    file_size: int
    separator: str | None = None
    doubts: list[Doubt] = field(default_factory=list)


def trimmed(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim(cells, BLANKS)


def mask_of(booleans: pa.Array) -> Array:
    return booleans.to_numpy(zero_copy_only=False)


def unwrapped(cell: str) -> str:
    """The 007 in ="007" or '007."""
    marked = cell.startswith(("=", "'")) and (DECLARED_TEXT.fullmatch(cell) or STORED_AS_TEXT.fullmatch(cell))
    return marked[1].strip(BLANKS) if marked else cell


def _without_blanks(cells: Sequence[str]) -> list[str]:
    stripped = [cell.strip(BLANKS) for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped
