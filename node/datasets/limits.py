"""How large a dataset may be. Each reader checks these before it spends the memory."""

from fedmq.shared.errors import DataError

COLUMNS = 200_000
ROWS = 100_000_000
CELLS = 2_000_000_000
CELL_CHARACTERS = 131_072
LINE_BYTES = 16 << 20
SCAN_HEADER_BYTES = 16 << 20
_ALWAYS_ALLOWED = 256 << 20  # bytes that any file may expand to
_GROWTH = 200  # Beyond that, a file may expand to this many times its size.
_BYTES_IN_A_CELL = 8


def require_shape(rows: int, columns: int, file_size: int | None = None) -> None:
    """`file_size` is that of the file which holds the table, if there is one."""
    for found, limit, what in ((columns, COLUMNS, "columns"), (rows, ROWS, "rows"), (rows * columns, CELLS, "cells")):
        if found > limit:
            raise DataError(f"The table has at least {found:,} {what}, and the limit is {limit:,}.")
    if file_size is not None:
        require_cells(rows * columns, file_size)


def require_cells(cells: int, file_size: int) -> None:
    require_growth(cells * _BYTES_IN_A_CELL, file_size)


def most_expanded(file_size: int) -> int:
    return max(_ALWAYS_ALLOWED, _GROWTH * file_size)


def require_growth(expanded: int, file_size: int) -> None:
    if expanded > (limit := most_expanded(file_size)):
        raise DataError(
            f"Its {file_size:,} bytes expand to more than {limit >> 20:,} MiB, which is the limit for a file of that "
            "size. If it really is that large, save it without compression: as plain CSV or TIFF, "
            "or with numpy.savez."
        )


def require_cell(characters: int, where: str) -> None:
    if characters > CELL_CHARACTERS:
        raise DataError(f"{where} has a cell of more than {CELL_CHARACTERS:,} characters, which is the limit.")
