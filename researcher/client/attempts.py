"""The numbers of attempts, by which nodes order requests and cancellations.

A number is kept in a file, and only ever rises. It also keeps up with the clock, so that a copy of the file that was
restored from a backup does not give out old numbers. A clock that is wrong, in either direction, changes no order.
"""

import time
from pathlib import Path

from fedmq.shared import files

FIRST_ATTEMPT = 1  # of a request that is never tried again or cancelled under the same ticket
_DIGITS = 19


def next_number(path: Path, above: int = 0) -> int:
    """Several processes may draw from one file."""
    with files.locked(path.parent):
        number = max(stored_number(path) + 1, above + 1, time.time_ns())
        files.write(path, str(number))
    return number


def stored_number(path: Path) -> int:
    """0 if the file is missing or damaged."""
    try:
        text = path.read_bytes()
    except FileNotFoundError:
        return 0
    return int(text) if text.isdigit() and len(text) <= _DIGITS and int(text) < 2**63 - 2**32 else 0
