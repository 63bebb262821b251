"""CSV and its relatives, as spreadsheets and hospital systems save them: from bytes to a sheet of text cells."""

import gzip
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedmq.node.datasets import foreign, limits
from fedmq.node.datasets.tables import dates, grid
from fedmq.node.datasets.tables.sheet import Block, Doubt, Sheet
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data.table import Table
from fedmq.shared.errors import DataError
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import encoding_of, listed

_SEPARATORS = "\t;|,"  # On a tie the first wins: a comma is the likeliest to be part of a value.
_SAMPLE_LINES, _SAMPLE_BYTES, _TAIL_BYTES = 200, 1 << 20, 1 << 16
_BLOCK_BYTES, _BYTES_FOR_EACH_COLUMN, _LARGEST_BLOCK = 8 << 20, 4000, 64 << 20
_NAMED_SEPARATOR = re.compile(rb'\A"?sep=(.)"?[^\w\n]*(?=\n)')  # Excel's first line
_AFTER_THE_END = b"\r\n \0\x1a"
_MANY_LINES = 5
_QUOTED = rb'"[^"]*+(?:""[^"]*+)*+"'
_NO_TEXT = "This is no text, or it is encrypted, or it needs --encoding, such as cp1250, cp1251, gb18030 or utf-16-le."
_CUT_SHORT = (
    "has fewer values than the others and no line end, so the file may be cut short. If it is whole, say --keep"
)


def read(path: Path, reading: Reading, notes: Notes) -> Table:
    with _opened(path) as file:
        foreign.require_no_other_format(file.read(foreign.START_BYTES))
    encoding = reading.encoding or _encoding(path, notes)
    first_piece, _ = next(_pieces(path, encoding, _SAMPLE_BYTES))
    sample = b"\n".join(first_piece.split(b"\n", _SAMPLE_LINES)[:-1]) + b"\n"
    if sample.count(b"\0") > len(sample) / 4:
        raise DataError(_NO_TEXT)
    named = _NAMED_SEPARATOR.match(sample)
    separator = reading.sep or (named[1].decode() if named else _separator(sample))
    if not separator.isascii():
        raise DataError(f"Cells cannot be split at {separator!r}. Save the file with commas, semicolons or tabs.")
    notes.append(f"The encoding is {encoding.replace('_', '-')}, and the separator {separator!r}.")
    widths = _widths(sample, separator)
    splitter = _Splitter(path, encoding, separator, max(widths, key=widths.__getitem__, default=1), reading.keep)
    return grid.read(Sheet(splitter.blocks, splitter.file_size, separator, splitter.doubts), reading, notes)


def _opened(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")  # type: ignore[return-value]


def _encoding(path: Path, notes: Notes) -> str:
    """That of the first part of the file which is not plain ASCII. Its accents are shown, for the owner to check."""
    expanded = 0
    with _opened(path) as file:
        while (sample := file.read(_SAMPLE_BYTES)) and sample.isascii():
            expanded += len(sample)
            limits.require_growth(expanded, path.stat().st_size)
        while sample[-1:] > b"\x7f" and len(sample) < 2 * _SAMPLE_BYTES and (rest_of_character := file.read(4)):
            sample += rest_of_character
    if not (encoding := encoding_of(sample)):
        raise DataError(_NO_TEXT)
    if not encoding.startswith("utf"):
        words = dict.fromkeys(word for word in re.split(r'[\s,;|"]', sample.decode(encoding)) if not word.isascii())
        shown = listed((repr(word[:30]) for word in words), 5)
        notes.append(f"These words have accents: {shown}. If they look wrong, name the encoding with --encoding.")
    return encoding


def _pieces(path: Path, encoding: str, size: int) -> Iterator[tuple[bytes, bool]]:
    """The text in UTF-8, as whole lines that each end in a line feed, and whether the last of them lacked one."""
    rest, expanded = b"", 0
    with _opened(path) as file:
        stream = pa.transcoding_input_stream(pa.PythonFile(file, "r"), encoding, "utf-8")
        try:
            while more := stream.read(size):
                expanded += len(more)
                limits.require_growth(expanded, path.stat().st_size)
                end = _end_of_lines(more) if expanded >= size else 0  # A small file is one piece.
                if len(rest) + len(more) - end > limits.LINE_BYTES + size:
                    raise DataError(f"A line is longer than {limits.LINE_BYTES >> 20} MiB, which is the limit.")
                if end:
                    yield _tidied(rest + memoryview(more)[:end]), False
                rest = more[end:] if end else rest + more
            last = rest.rstrip(_AFTER_THE_END)
            yield _tidied(last) + b"\n", not re.search(rb"[\r\n]", rest[len(last) :])
        except UnicodeError:
            raise DataError(f"The file is not all in {encoding}. Name its encoding with --encoding.") from None


def _end_of_lines(content: bytes) -> int:
    """Where the last line with content starts. It stays behind with the empty ones, in case they end the file."""
    tail = content[-_TAIL_BYTES:]
    filled = len(content) - len(tail) + len(tail.rstrip(_AFTER_THE_END))
    return (content.rfind(b"\n", 0, filled) + 1) or (content.rfind(b"\r", 0, max(0, filled - 2)) + 1)


def _tidied(content: bytes) -> bytes:
    """With plain line ends, and without the byte order mark of the file or of those that it was joined from."""
    if not content.isascii():
        content = content.decode().replace("\ufeff", "").encode()
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n")
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return content


def _separator(sample: bytes) -> str:
    """The separator that splits the most lines into the same number of cells."""

    @cache
    def agreement(separator: str) -> int:
        return max(_widths(sample, separator).values(), default=0)

    filled = [line for line in sample.splitlines() if line.strip()]
    best = max(_SEPARATORS, key=agreement)
    # One column of numbers with decimal commas has a header without any.
    are_numbers = all(re.fullmatch(rb"-?\d+(,\d+)?\s*", line) for line in filled[1:])
    if best == "," and filled and b"," not in filled[0] and are_numbers:
        return ";"
    fits_few_lines = 2 * agreement(best) < len(filled)
    if fits_few_lines and agreement(" ") >= 0.9 * len(filled) and re.search(rb"\d\s+-?\d", filled[-1]):
        return "," if dates.is_date(filled[-1].decode().strip()) else " "
    return best if agreement(best) else ","


def _widths(sample: bytes, separator: str) -> Counter[int]:
    """How many rows have each number of cells, of those that have several."""
    _, odd = _parsed(_without_padding(sample, separator), separator, width=1)
    return Counter(row.actual_columns for row in odd)


def _without_padding(content: bytes, separator: str) -> bytes:
    """Arrow takes a quote for one only at the very start of a cell, and each space for a separator of its own."""
    if separator == " ":
        return re.sub(rb"(?m)(%s)|^ +| +$|( ) +" % _QUOTED, rb"\1\2", content)
    codes = np.frombuffer(content, np.uint8)
    if b'"' in content and (codes[np.flatnonzero(codes == ord('"')) - 1] == ord(" ")).any():
        return re.sub(rb"(?m)(?:^|(?<=%s)) *+(%s)" % (re.escape(separator.encode()), _QUOTED), rb"\1", content)
    return content


def _parsed(content: bytes, separator: str, width: int) -> tuple[list[pa.Array], list[Any]]:
    """The columns of the rows that have `width` cells, and the other rows as Arrow describes them."""
    odd: list[Any] = []

    def set_aside(row: Any) -> str:
        odd.append(row)
        return "skip"

    names = list(map(str, range(width)))
    table = pyarrow.csv.read_csv(
        pa.py_buffer(content),
        pyarrow.csv.ReadOptions(column_names=names, block_size=len(content) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns], odd


class _Splitter:
    """Splits a file into blocks. `width` is the number of cells in most rows, and the others take a slower way."""

    def __init__(self, path: Path, encoding: str, separator: str, width: int, keep: Sequence[int]) -> None:
        self._keep = keep
        self._path, self._encoding, self._separator, self._width = path, encoding, separator, width
        self.file_size = path.stat().st_size
        self.doubts: list[Doubt] = []

    def blocks(self) -> Iterator[Block]:
        size = min(max(_BLOCK_BYTES, self._width * _BYTES_FOR_EACH_COLUMN), _LARGEST_BLOCK)
        line, unfinished = 1, b""
        for piece, lacks_line_end in _pieces(self._path, self._encoding, size):
            if line == 1:
                piece = _NAMED_SEPARATOR.sub(b"", piece)
            content = _without_padding(unfinished + piece, self._separator)
            lines = int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")))
            limits.require_shape(lines, self._width, self.file_size)
            columns, widths = self._records(content)
            heights = np.ones(len(widths), np.int64)
            if len(widths) < lines:
                heights += sum(pc.count_substring(column, "\n").to_numpy() for column in columns)
            block = Block(line + np.cumsum(heights) - heights, columns)
            self._require_no_stray_quote(block, heights, widths, content)
            if lacks_line_end and np.flatnonzero(widths[1:] < self._width).tolist() == [len(widths) - 2]:
                self.doubts.append(Doubt(int(block.lines[-1]), None, f"{_CUT_SHORT} {block.lines[-1]}"))
            used = int(heights.sum())
            line += used
            unfinished = content.split(b"\n", used)[-1] if used < lines else b""
            if len(unfinished) > limits.LINE_BYTES:
                break
            yield block
        if unfinished:
            raise DataError(f"Line {line} is broken: a quote is never closed. Look there for a stray quote.")

    def _records(self, content: bytes) -> tuple[list[pa.Array], Array]:
        """The columns of the finished records, and how many cells each record had."""
        # The last record is either this added empty line, or one whose open quote has swallowed it.
        columns, odd = _parsed(content + b"\n", self._separator, self._width)
        count = len(columns[0]) + len(odd) - 1
        odd = [row for row in odd if row.number <= count]
        widths = np.full(count, self._width)
        if not odd:
            return [column[:count] for column in columns], widths
        places = [row.number - 1 for row in odd]
        widths[places] = [row.actual_columns for row in odd]
        widest = max(self._width, int(widths.max()))
        limits.require_shape(count, widest, self.file_size)
        padded = "".join(f"{row.text}{self._separator * (widest - row.actual_columns)}\n" for row in odd)
        others, _ = _parsed(padded.encode(), self._separator, widest)
        usual = Block(np.delete(np.arange(count), places), [column[: count - len(odd)] for column in columns])
        both = usual.widened(widest).followed_by(Block(np.array(places), others))
        order = pa.array(np.argsort(both.lines))
        return [column.take(order) for column in both.columns], widths

    def _require_no_stray_quote(self, block: Block, heights: Array, widths: Array, content: bytes) -> None:
        """Refuse a record of several lines that has the separators of as many rows.

        Prose has a space or a line end after each, so those count only if the file's own separators have one too.
        """
        is_tall, separator = (heights > 1) & ~np.isin(block.lines, self._keep), self._separator
        if not is_tall.any() or self._width == 1:
            return
        tall = block.where(is_tall)

        def within_cells(text: str) -> Array:
            return np.sum([pc.count_substring(column, text).to_numpy() for column in tall.columns], axis=0)

        swallowed = within_cells(separator)
        if content.count(f"{separator} ".encode()) - within_cells(f"{separator} ").sum() < len(block):
            swallowed -= within_cells(f"{separator} ") + (within_cells(f"{separator}\n") if self._width < 4 else 0)
        surplus = swallowed + widths[is_tall] - 1 - heights[is_tall] * (self._width - 1)
        has_many_rows = (heights[is_tall] > _MANY_LINES) & (np.abs(surplus) < swallowed / 4)
        if (broken := tall.lines[(surplus == 0) | has_many_rows]).size:
            raise DataError(
                f"Line {broken[0]} is broken: a quote runs on over other rows. Look there for a stray quote. "
                f"If it is one cell with several lines, say --keep {broken[0]}."
            )
