"""What the text of an SPSS, Stata or SAS file expands to. Each can compress a cell, and Stata stores a repeat once."""

from collections.abc import Callable
from typing import Any

from fedmq.node.datasets import limits

_FIRST_ROWS = 16
_GROWTH = 8  # of the number of rows, from one look to the next


def require_within_limits(read: Callable[..., Any], file_size: int) -> None:
    """`read` is pyreadstat's function for this file. Only text that could be too much is measured, in pieces."""
    _, about = read(metadataonly=True)
    limits.require_shape(about.number_rows or 0, about.number_columns, file_size)
    texts = [name for name, kind in about.readstat_variable_types.items() if kind == "string"]
    # Stata's long strings state no width.
    widest_row = sum(about.variable_storage_width[name] or limits.CELL_CHARACTERS for name in texts)
    allowed = limits.most_expanded(file_size)
    if not texts or (about.number_rows is not None and widest_row * about.number_rows <= allowed):
        return
    most_rows = max(1, allowed // widest_row // 2)
    rows, characters, wanted = 0, 0, min(_FIRST_ROWS, most_rows)
    while True:
        lengths = read(usecols=texts, row_offset=rows, row_limit=wanted)[0].map(_length).to_numpy()
        limits.require_cell(lengths.max(initial=0), "The table")
        rows, characters = rows + len(lengths), characters + int(lengths.sum())
        limits.require_growth(characters, file_size)
        if len(lengths) < wanted:
            return
        wanted = min(_GROWTH * wanted, most_rows)


def _length(cell: object) -> int:
    return len(cell) if isinstance(cell, str) else 0
