"""An owner's records as CSV, for a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fedmq.shared.text import visible


def spreadsheet(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> Iterator[str]:
    """Line by line, with the mark by which Excel knows UTF-8."""
    yield "\ufeff" + _line(columns)
    for row in rows:
        yield _line(["" if row.get(name) is None else row[name] for name in columns])


def _line(cells: Sequence[object]) -> str:
    """A spreadsheet runs a cell that starts like a formula, and in some countries starts a cell after a semicolon."""
    inert = [re.sub(r'(^|;)(?=[\s"]*[=+@-])', r"\1'", visible(str(cell))) for cell in cells]
    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(inert)
    return line.getvalue()
