"""From numbered rows of cells to named columns of text: finding the header, and what is no part of the table."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmq.node.datasets.sources import footers
from fedmq.node.datasets.sources.cells import BLANKS, MISSING, Row, is_number, trimmed
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data import spelling
from fedmq.shared.errors import DataError
from fedmq.shared.serde.tensors import Array

MAX_COLUMNS = 200_000
_SAMPLE = 200  # rows
_BLOCK = 500_000  # cells that exist as Python strings at one time
_UNIT = re.compile(r"[(\[]\D.*[)\]]|[-–—]?|(?i:[ymd]{2,4}[-/.]mm[-/.][ymd]{2,4})")


@dataclass(frozen=True)
class Grid:
    """A table of text cells. `lines` has the line number of each row.

    `filled_lines` counts every line with content but the header, also those that were left out.
    """

    names: list[str]
    columns: list[pa.ChunkedArray]
    lines: Array
    filled_lines: int


def gather(given: Iterator[Row], reading: Reading, notes: Notes) -> Grid:
    """Find the header, and collect the rows below it into columns."""
    filled = itertools.count()  # `_with_content` advances it for each line that has content.
    rows = _with_content(given, set(reading.skip), reading.header or 1, filled)
    sample = [(line, trimmed(cells)) for line, cells in itertools.islice(rows, _SAMPLE)]
    if not sample:
        raise DataError(
            f"The file has nothing from line {reading.header} on." if reading.header else "The file is empty."
        )
    header, body = _split(sample, reading, notes)
    has_header = not reading.columns  # Given names may replace a header, but that is then a line left out.
    if len(header) > MAX_COLUMNS:
        raise DataError(f"The header has {len(header):,} names, and the limit is {MAX_COLUMNS:,}.")
    blocks, lines = [], []
    kept = footers.without(itertools.chain(body, rows), len(header), notes)
    while block := list(itertools.islice(kept, max(1, _BLOCK // len(header)))):
        fitted = [(line, _fitted(line, cells, header)) for line, cells in block]
        fitted = [(line, cells) for line, cells in fitted if not _repeats_header(cells, header)]
        blocks.append(_transposed([cells for _, cells in fitted], len(header)))
        lines += [line for line, _ in fitted]
    columns = [pa.chunked_array([block[at] for block in blocks], pa.string()) for at in range(len(header))]
    used = [at for at, name in enumerate(header) if name or pc.any(pc.not_equal(columns[at], "")).as_py()]
    names = [spelling.plain(header[at]) or f"column_{at + 1}" for at in used]
    return Grid(
        names=names,
        columns=[columns[at] for at in used],
        lines=np.array(lines, np.int64),
        filled_lines=next(filled) - (1 if has_header else 0),
    )


def _repeats_header(cells: list[str], header: list[str]) -> bool:
    return cells[0].strip(BLANKS) == header[0] and trimmed(cells) == header  # The first test is only for speed.


def _transposed(rows: list[list[str]], width: int) -> list[pa.Array]:
    """The columns of rows that each have `width` cells, without the blanks around a cell."""
    by_row = pc.utf8_trim(pa.array(list(itertools.chain.from_iterable(rows)), pa.string()), BLANKS)
    by_column = by_row.take(np.arange(len(by_row)).reshape(-1, width).T.ravel())
    return [by_column.slice(at * len(rows), len(rows)) for at in range(width)]


def _with_content(rows: Iterator[Row], skip: set[int], first: int, filled: Iterator[int]) -> Iterator[Row]:
    """The rows from line `first` on that are not blank, not drawn rules, and not in `skip`."""
    for line, cells in rows:
        lead = next((cell for cell in cells if cell.strip(BLANKS)), None)
        if not lead:
            continue
        next(filled)
        if line >= first and line not in skip and not _is_rule(lead, cells):
            yield line, cells


def _is_rule(lead: str, cells: list[str]) -> bool:
    """Whether a row is a drawn line or a Markdown fence. `lead` is its first cell with content."""
    if lead.startswith("```"):
        return True
    return lead.startswith(("---", "===", ":--")) and not "".join(cells).strip("-=:+ ")


def _split(sample: list[Row], reading: Reading, notes: Notes) -> tuple[list[str], list[Row]]:
    """The names of the columns, and the rows of the sample that are data."""
    start = 0 if reading.header else _first_full_row(sample)
    (line, first), rest = sample[start], sample[start + 1 :]
    is_data = not reading.header and _is_data(first, [cells for _, cells in rest], bool(reading.columns))
    if reading.columns and is_data:
        return _given(reading.columns, max(len(cells) for _, cells in sample[start:])), sample[start:]
    if is_data:
        raise DataError(
            f"Line {line} holds values, not the names of the columns. Give the names with --columns, "
            f"or --header {line} if those are the names."
        )
    notes.append(f"The header is line {line}" + (", and what stands above it is left out." if start else "."))
    if rest and _is_units(rest[0][1], [cells for _, cells in rest[1:]]):
        notes.append(f"Line {rest.pop(0)[0]} holds units, and is left out.")
    header = _given(reading.columns, len(first)) if reading.columns else first
    return header, rest


def _is_units(row: list[str], others: list[list[str]]) -> bool:
    """Whether each cell is in brackets, a dash, or a short word above a column of numbers."""
    for cell, *below in itertools.zip_longest(row, *others, fillvalue=""):
        known = [value for value in below if value.lower() not in MISSING]
        is_word = len(cell) <= 12 and cell.lower() not in MISSING and not is_number(cell)
        if not (_UNIT.fullmatch(cell) or (is_word and len(row) > 1 and known and all(map(is_number, known)))):
            return False
    return True


def _given(names: list[str], width: int) -> list[str]:
    if len(names) != width:
        raise DataError(f"--columns gives {len(names)} names, and the table has {width} columns.")
    return list(names)


def _first_full_row(rows: list[Row]) -> int:
    """Where the table starts: at the first row that is nearly as full as most. Titles and comments are shorter."""
    filled = [sum(map(bool, cells)) for _, cells in rows]
    usual = _commonest(filled)
    widest = _commonest([len(cells) for _, cells in rows])
    for position, (_, cells) in enumerate(rows):
        is_comment = cells[0].startswith("#") and len(cells) < widest
        if filled[position] > usual * 0.6 and len(cells) >= min(usual, widest) and not is_comment:
            return position
    return 0


def _commonest(numbers: list[int]) -> int:
    """The number that occurs most often. Of several, the greatest."""
    times = Counter(numbers)
    return max(times, key=lambda number: (times[number], number))


def _is_data(first: list[str], others: list[list[str]], names_given: bool) -> bool:
    """Whether the first row has numbers wherever the rest have them. Years that count up are names all the same."""
    columns = list(itertools.zip_longest(first, *others, fillvalue=""))
    known = [(head, [cell for cell in cells if cell.lower() not in MISSING]) for head, *cells in columns]
    heads = [head for head, cells in known if all(map(is_number, cells)) and (cells or not others) and head]
    if not heads:
        return names_given and any(head in cells for head, cells in known)
    if not names_given and _count_in_steps(heads):
        return False
    numbers = [is_number(head) for head in heads if head.lower() not in MISSING]
    return bool(numbers) and all(numbers)


def _count_in_steps(cells: list[str]) -> bool:
    """Whether the cells are three or more integers at equal steps, such as 2020, 2021, 2022."""
    if len(cells) < 3 or not all(cell.isdigit() for cell in cells) or cells[0] == cells[1]:
        return False
    steps = np.diff([float(cell) for cell in cells])
    return len(set(steps)) == 1


def _fitted(line: int, cells: list[str], header: list[str]) -> list[str]:
    """A row with one cell for each column. A short row is padded, and one with too many values is refused."""
    if len(cells) > len(header) and len(cells := trimmed(cells)) > len(header):
        raise DataError(
            f"Line {line} has {len(cells)} values, and there are {len(header)} names of columns. A value that holds "
            f"the separator needs quotes. Otherwise see --sep, --header and --skip {line}."
        )
    return cells if len(cells) == len(header) else cells + [""] * (len(header) - len(cells))
