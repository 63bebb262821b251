"""CSV and its relatives, as spreadsheets and hospital systems save them: from bytes to numbered rows of cells."""

import codecs
import csv
import gzip
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import charset_normalizer

from fedmq.node.datasets.sources.cells import Row
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.errors import DataError

_SEPARATORS = "\t;|,"  # On a tie the first wins: a comma is the likeliest to be part of a value.
_SAMPLE = 200  # lines
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
# Signs that stand inside words only when a text was decoded with the wrong table.
_GARBLED = re.compile(r"[a-zA-Z][¡-¬®-¯±¶¸¹»-¿×÷ƒˆ˜‹›„†‡‰ŒŽŠŸ³][a-z]|[À-ÿ]{4}")


def _opened(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")  # type: ignore[return-value]


def read_rows(path: Path, reading: Reading, notes: Notes) -> tuple[Iterator[Row], str]:
    """The rows, which are read as they are used, and the separator."""
    encoding = reading.encoding or _encoding(path)
    lines = _lines(path, encoding)
    sample = list(itertools.islice(lines, _SAMPLE))
    named_separator = None
    if sample and (hint := re.fullmatch(r'"?sep=(.)"?\s*', sample[0])):  # Excel's way of naming the separator
        named_separator = hint[1]
        sample[0] = "\n"
    separator = reading.sep or named_separator or _separator(sample)
    notes.append(f"The encoding is {encoding}, and the separator {separator!r}.")
    return _rows(itertools.chain(sample, lines), separator), separator


def _encoding(path: Path) -> str:
    with _opened(path) as file:
        start = file.read(1 << 16)
        if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
            return marked
        if b"\0" in start[:200].rstrip(b"\0"):
            return _guess(start[: len(start) // 4 * 4], None)
        decoder, block = codecs.getincrementaldecoder("utf-8")(), start
        try:
            while block:
                decoder.decode(block)
                block = file.read(1 << 22)
        except UnicodeDecodeError:
            accented = b"\n".join(line for line in block.splitlines() if not line.isascii())[: 1 << 16]
            return _guess(accented, "cp1252")
    return "utf-8"


def _guess(sample: bytes, likeliest: str | None) -> str:
    """The encoding of `sample`: `likeliest`, unless that garbles it.

    A few accents are too little to tell the one-byte encodings apart, and one of them is by far the commonest.
    """
    if likeliest and "\ufffd" not in (text := sample.decode(likeliest, "replace")) and not _GARBLED.search(text):
        return likeliest
    if (match := charset_normalizer.from_bytes(sample).best()) is None:
        raise DataError("This is not a text file, or its encoding is a rare one. Name that with --encoding.")
    return match.encoding


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with _opened(path) as file:
        try:
            for line in io.TextIOWrapper(file, encoding):
                yield line.lstrip("\ufeff") if line[-1] == "\n" else line.lstrip("\ufeff").rstrip("\x1a\0")
        except UnicodeError:
            raise DataError(f"The file is not all in {encoding}. Name its encoding with --encoding.") from None


def _separator(sample: list[str]) -> str:
    """The separator that splits the most lines into the same number of cells."""

    def agreement(separator: str) -> int:
        try:
            widths = Counter(len(row) for row in _reader(sample, separator) if len(row) > 1)
        except csv.Error:
            return 0
        return max(widths.values(), default=0)

    filled = [line for line in sample if line.strip()]
    best = max(_SEPARATORS, key=agreement)
    # One column of numbers with decimal commas has a header without any.
    if best == "," and filled and "," not in filled[0] and all(re.fullmatch(r"-?\d+(,\d+)?\s*", x) for x in filled[1:]):
        return ";"
    fits_few_lines = 2 * agreement(best) < len(filled)
    if fits_few_lines and agreement(" ") >= 0.9 * len(filled) and re.search(r"\d\s+-?\d", filled[-1]):
        return " "
    return best if agreement(best) else ","


def _reader(lines: Iterable[str], separator: str) -> "csv.Reader":  # type: ignore[name-defined]
    lines = (line.strip() for line in lines) if separator == " " else lines
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _holds_other_rows(cells: list[str], separator: str) -> bool:
    """Whether the cells that span several lines have more separators than a remark would."""
    swallowed = sum(cell.count(separator) for cell in cells if "\n" in cell)
    return swallowed > 2 * len(cells) + 8


def _rows(lines: Iterator[str], separator: str) -> Iterator[Row]:
    end = "\uffff"  # A quote that is never closed swallows this last line.
    reader = _reader(itertools.chain(lines, [end]), separator)
    line = 1
    try:
        for cells in reader:
            if cells and cells[-1].endswith(end):
                if cells != [end]:
                    raise csv.Error("a quote is never closed")
            elif reader.line_num - line > 1 and _holds_other_rows(cells, separator):
                raise csv.Error("a quote runs on over other rows")
            else:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"Line {line} is broken: {error}. Look there for a stray quote.") from None
