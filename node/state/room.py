"""The disk that a node's home may take, and each researcher's part of it.

A researcher's files are those in `runs/` and `scratch/` whose names start with their login, drafts included. Going over
a limit that the owner has stated is a refusal. Running short of disk is an OSError, a status that clears by itself.
"""

import errno
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from fedmq.node.state.database import Database
from fedmq.node.state.policy import Policy
from fedmq.shared import files
from fedmq.shared.errors import PolicyError

_MARGIN = 128 << 20  # left free for the database and the owner's commands, or a twentieth of a smaller disk
_REMEASURE = 2.0  # seconds
_UNREADABLE = 1 << 60  # A folder that cannot be listed may hold anything.
_PROBE = 64 << 10
_LINKED = "extract.files"  # a worker's links to a dataset's images, which take no room


def size_of(path: Path, skipped: Callable[[Path], bool] = lambda path: False) -> int:
    """The disk under `path`. A file with several names counts in parts."""
    size, waiting = 0, [path]
    while waiting:
        try:
            status = (current := waiting.pop()).lstat()
            if stat.S_ISDIR(status.st_mode):
                waiting += [child for child in current.iterdir() if not skipped(child)]
                size += max(status.st_blocks * 512, 4096)
            else:
                size += max(status.st_blocks * 512, status.st_size, 512) // max(1, status.st_nlink)
        except FileNotFoundError:
            continue
        except OSError:
            return _UNREADABLE
    return size


class Room:
    def __init__(self, database: Database, home: Path) -> None:
        self._database, self._home = database, home
        self._measured: dict[str, tuple[float, int]] = {}  # by researcher, and under "" the home

    def free(self) -> int:
        disk = shutil.disk_usage(self._home)
        return disk.free - min(_MARGIN, disk.total // 20)

    def trouble(self) -> str | None:
        """Why nothing can be stored now, if nothing can."""
        try:
            self._require_free(0)
            with tempfile.TemporaryFile(dir=self._home) as file:
                os.write(file.fileno(), bytes(_PROBE))
        except OSError as error:
            return f"The node cannot write to its disk ({error.strerror}). It goes on by itself once it can."
        return None

    def left_for(self, researcher: str, policy: Policy) -> int:
        """Of the disk. Without a stated quota, a researcher may take as much as they leave free."""
        return self.free() if policy.max_researcher_mib else (self.free() - self._used(researcher)) // 2

    def take(self, researcher: str, policy: Policy, coming: Mapping[Path, int] | None = None) -> None:
        """Raise unless the researcher's files fit, with those that are `coming`, by their places and sizes."""
        size = sum(size for path, size in (coming or {}).items() if not (path.exists() or files.has_draft(path)))
        if (most := policy.max_researcher_mib) and self._used(researcher) + size > most << 20:
            raise PolicyError(
                f"Your files may take {most:,} MiB on this node (max_researcher_mib), and this does not fit. Remove "
                "runs that you no longer need, with `fedmq run remove DIR`, or ask its owner for more."
            )
        if (most := policy.max_home_mib) and self._used("") + size > most << 20:
            raise PolicyError(
                f"This node's home may take {most:,} MiB (max_home_mib), and this does not fit. Its owner makes room "
                "with `fedmq node run list` and `fedmq node run remove ID`."
            )
        self._require_free(size)
        if size > self.left_for(researcher, policy):
            raise OSError(errno.EDQUOT, "your files take half of the room that there is")
        for name in {researcher, ""} & self._measured.keys():
            when, used = self._measured[name]
            self._measured[name] = when, used + size

    def measure_anew(self) -> None:
        self._measured = dict.fromkeys(self._measured, (-_REMEASURE, 0))

    def _require_free(self, size: int) -> None:
        if size > self.free():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _used(self, researcher: str) -> int:
        when, used = self._measured.get(researcher, (-_REMEASURE, 0))
        if time.monotonic() - when >= _REMEASURE:
            used = self._of_researcher(researcher) if researcher else size_of(self._home)
            self._measured[researcher] = time.monotonic(), used
        return used

    def _of_researcher(self, researcher: str) -> int:
        query = "SELECT total(length(request)) FROM jobs WHERE researcher = ?"
        size = int(self._database.execute(query, researcher)[0][0])
        for pattern in (f"runs/{researcher}.*", f"scratch/{researcher}.*", f"scratch/.{researcher}.*"):
            with suppress(FileNotFoundError):
                for path in self._home.glob(pattern):
                    size += size_of(path, (path / _LINKED).__eq__)
        return size
