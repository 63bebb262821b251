"""The rows of a sheet that are data, and an account of every line that is not."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.compute as pc

from fedmq.node.datasets import limits
from fedmq.node.datasets.tables import footers
from fedmq.node.datasets.tables.header import Header
from fedmq.node.datasets.tables.sheet import Block, Row, Sheet, mask_of
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.errors import DataError
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import counted, listed

_EMPTY = "empty"
_SAMPLE_ROWS, _FEWEST_SAMPLE_ROWS, _SAMPLE_CELLS = 200, 10, 200_000
_LINES_NAMED = 5


def first_rows(sheet: Sheet, reading: Reading) -> list[Row]:
    """The first rows with content, among which the header is."""
    found: list[Row] = []
    for block in sheet.blocks():
        wanted = min(_SAMPLE_ROWS, max(_FEWEST_SAMPLE_ROWS, _SAMPLE_CELLS // len(block.columns)))
        excluded = (block.lines < (reading.header or 0)) | np.isin(block.lines, reading.skip)
        block = block.where(~(excluded | block.equal_to([]) | _are_rules(block)))
        found += block[: max(0, wanted - len(found))].rows()
        if len(found) >= wanted:
            break
    if not found:
        raise DataError(f"The file has nothing from line {reading.header} on." if reading.header else "It is empty.")
    return found


class Body:
    """One pass over the rows below the header. After it, `footer` has the rows that may be totals or remarks."""

    def __init__(self, sheet: Sheet, header: Header, reading: Reading) -> None:
        self._sheet, self._header, self._reading = sheet, header, reading
        self._counts = Counter[str]()
        self._first_lines = defaultdict[str, list[int]](list)
        self.footer: list[tuple[Row, str]] = []

    def __iter__(self) -> Iterator[Block]:
        width, rows, last = len(self._header.names), 0, None
        for block in _read_ahead(self._sheet.blocks()):
            block = self._data_in(block)
            rows += len(block)
            limits.require_shape(rows, width, self._sheet.file_size)
            block = _fitted(block, width)
            if last and len(block) >= footers.TAIL:
                yield last
                last = None
            last = last.followed_by(block) if last else block
        if last:
            tail = last[-footers.TAIL :].rows() if width > 1 else []
            self.footer = footers.candidates([row for row in tail if row[1]], self._reading.keep)
            yield last.where(~np.isin(last.lines, [line for (line, _), _ in self.footer]))

    @property
    def is_all_that_is_written(self) -> bool:
        return not self.footer and self._counts.keys() <= {_EMPTY}

    def account(self) -> Notes:
        """For each reason, how many lines were left out, and the first of them."""
        for (line, _), kind in self.footer:
            self._leave_out(kind, np.array([line]))
        return [
            f"Left out as {why}: {counted(count, 'line')} "
            f"({listed(self._first_lines[why])}{', …' if count > _LINES_NAMED else ''})."
            for why, count in self._counts.items()
        ]

    def _data_in(self, block: Block) -> Block:
        header, lines = self._header, block.lines
        is_empty, is_above = block.equal_to([]), lines < header.first_row
        kept = (lines != header.line) & ~(is_empty & is_above)
        chosen = np.isin(lines, self._reading.keep)
        # In a table of one column, an empty line is a missing value and the column's name could be a label.
        is_wide = len(header.names) > 1
        reasons = {
            "--skip says": np.isin(lines, self._reading.skip),
            "units": lines == header.units_line,
            "a title": is_above,
            _EMPTY: is_empty & is_wide & ~chosen,
            "a drawn rule": _are_rules(block) & ~chosen,
            "the header once more": block.equal_to(header.written) & ~is_empty & is_wide & ~chosen,
        }
        for why, rows in reasons.items():
            self._leave_out(why, lines[rows & kept])
            kept &= ~rows
        return block.where(kept)

    def _leave_out(self, why: str, lines: Array) -> None:
        if len(lines):
            self._counts[why] += len(lines)
            self._first_lines[why] = [*self._first_lines[why], *lines[:_LINES_NAMED].tolist()][:_LINES_NAMED]


def _are_rules(block: Block) -> Array:
    """Which rows are a drawn line or a Markdown fence."""
    found = mask_of(pc.starts_with(block.columns[0], "```")).copy()
    for column in block.columns[:2]:  # In Markdown, the first is empty.
        found |= mask_of(pc.or_(pc.match_substring(column, "---"), pc.match_substring(column, "===")))
    for column in block.columns:
        if not found.any():
            break
        found &= mask_of(pc.match_substring_regex(column, r"^( ?|[-=:+ |]{2,}|```\w*)$"))
    return found


def _fitted(block: Block, width: int) -> Block:
    """With one array for each column. A short row is padded, and one with too many values is refused."""
    too_long = ~Block(block.lines, block.columns[width:]).equal_to([])
    if too_long.any():
        [(line, cells)] = block.where(too_long)[:1].rows()
        raise DataError(
            f"Line {line} has {len(cells)} values, and there are {width} names of columns. A value that holds "
            f"the separator needs quotes. Otherwise see --sep, --header and --skip {line}."
        )
    return Block(block.lines, block.columns[:width]).widened(width)


def _read_ahead(blocks: Iterator[Block]) -> Iterator[Block]:
    """The next block is split while this one is converted."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(lambda: next(blocks, None))
        while (block := coming.result()) is not None:
            coming = pool.submit(lambda: next(blocks, None))
            yield block
