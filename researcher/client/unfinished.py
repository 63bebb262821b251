"""The folders in a researcher's home from which a long call goes on after it was killed.

One that nobody comes back to is deleted after 30 days on which other calls were made. Those are counted one at a
time, so a clock that jumps ahead by a year adds one day.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path

from fedmq.shared.errors import ConfigError, DataError, PolicyError

_IDLE_DAYS = 30


@contextmanager
def folder(home: Path, name: str) -> Iterator[Path]:
    """It stays unless the block ends well or is refused. The same call in another process waits for this one."""
    path = home / "unfinished" / name
    descriptor = _locked(path)
    try:
        (path / "idle").write_text(f"{date.today()}\n")
        for other in path.parent.iterdir():
            with suppress(OSError):  # It is in use, or has just gone.
                _age(other)
        try:
            yield path
        except (ConfigError, DataError, PolicyError):  # By the next try, an owner may have changed the rules.
            shutil.rmtree(path)
            raise
        shutil.rmtree(path)
    finally:
        os.close(descriptor)


def _locked(path: Path) -> int:
    """Whoever held the lock before may have deleted the folder."""
    while True:
        path.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if path.exists() and os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
            os.close(descriptor)


def _age(path: Path) -> None:
    """Its file `idle` has the day on which it was last used, and then each other day since."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        record = path / "idle"
        days = {*(record.read_bytes().split() if record.exists() else ()), str(date.today()).encode()}
        if len(days) > 1 + _IDLE_DAYS or not any(path.glob("totals/*")):
            shutil.rmtree(path)
        else:
            record.write_bytes(b"\n".join(sorted(days)))
    finally:
        os.close(descriptor)
