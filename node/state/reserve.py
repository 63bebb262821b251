"""A little disk that a node sets aside, so that its owner can still pause, revoke and remove when the disk is full."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from fedmq.shared import files

_FILE, _SIZE = "reserve", 2 << 20


def set_aside(home: Path) -> None:
    with suppress(OSError):
        if not (home / _FILE).exists() and shutil.disk_usage(home).free > 4 * _SIZE:
            files.write(home / _FILE, os.urandom(_SIZE))  # Some file systems keep zeros in no room at all.


def free_if_needed(home: Path) -> None:
    if shutil.disk_usage(home).free < _SIZE // 8:
        (home / _FILE).unlink(missing_ok=True)
