"""The disk that a node's home may take, and each researcher's part of it.

A researcher's files are those in `runs/`, `assets/`, `releases/` and `scratch/` that have their login in their names.
Going over a limit that the owner has stated is a refusal. Running short of disk is an OSError, which is a status that
clears by itself.

Whether a request fits is told to its sender, who chooses its size. So that answer must not depend on what workers
write, whose size follows from patients' rows. Their files count only against their own jobs, and the free disk, which
cannot be told apart from them, is blurred.
"""

import errno
import math
import os
import random
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path

from fedmq.node.state.catalog import Catalog, files_of
from fedmq.node.state.database import Database
from fedmq.node.state.policy import Policy
from fedmq.shared import files
from fedmq.shared.errors import PolicyError

WORKER, RESULT = "worker@", "result@"  # before the login, in the names of a worker's folder and of a step's reply
_MARGIN = 128 << 20  # left free for the database and the owner's commands, or a twentieth of a smaller disk
_REMEASURE = 2.0  # seconds
_UNREADABLE = 1 << 60  # A folder that cannot be listed may hold anything.
_PROBE = 64 << 10
_MAKING_ROOM = "Its owner raises that, or makes room with `fedmq node run list` and `fedmq node run remove ID`."
_SURE_SHARE = 8  # A plan may always write an eighth of a limit, so that nobody can move that line to a patient's size.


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


def require_payload_fits(policy: Policy, size: int) -> None:
    if size > policy.max_payload_mib << 20:
        raise PolicyError(f"The request is larger than this node's max_payload_mib, {policy.max_payload_mib:,}.")


def _is_a_workers(path: Path) -> bool:
    is_draft = path.name.startswith(".") and path.parent.name in ("replies", "state")
    return is_draft or path.name.startswith((WORKER, f".{RESULT}"))


@lru_cache(4096)
def _size_of_snapshot(snapshot: Path) -> int:
    return size_of(snapshot) + size_of(files_of(snapshot))


class Room:
    def __init__(self, database: Database, catalog: Catalog, home: Path) -> None:
        self._database, self._catalog, self._home = database, catalog, home
        self._measured: dict[str, tuple[float, int]] = {}  # by researcher, and under "" the home
        self._blurred = -math.inf, 0

    def trouble(self) -> str | None:
        """Why nothing can be stored now, if nothing can."""
        try:
            if self._free() < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with tempfile.TemporaryFile(dir=self._home) as file:
                os.write(file.fileno(), bytes(_PROBE))
        except OSError as error:
            return f"The node cannot write to its disk ({error.strerror}). It goes on by itself once it can."
        return None

    def over_its_cap(self, policy: Policy) -> str | None:
        if policy.max_home_mib and self._used("") > policy.max_home_mib << 20:
            return f"The node takes no new work, since its home is larger than max_home_mib. {_MAKING_ROOM}"
        return None

    def take(self, researcher: str, policy: Policy, coming: Mapping[Path, int] | None = None) -> None:
        """Raise unless the researcher's files fit, with those that are `coming`, by their places and sizes."""
        size = sum(size for path, size in (coming or {}).items() if not (path.exists() or files.has_draft(path)))
        if (most := policy.max_researcher_mib) and self._used(researcher) + size > most << 20:
            raise PolicyError(
                f"Your files may take {most:,} MiB on this node (max_researcher_mib), and this does not fit. Remove "
                "runs that you no longer need, with `fedmq run remove DIR`, or ask its owner for more."
            )
        if (most := policy.max_home_mib) and self._used("") + size > most << 20:
            raise PolicyError(f"This node's home may take {most:,} MiB (max_home_mib), and is too full. {_MAKING_ROOM}")
        if (left := self._blurred_free() - size) < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if not policy.max_researcher_mib and self._used(researcher) + size > left:
            raise OSError(errno.EDQUOT, "your files take half of the room that there is")
        for name in {researcher, ""} & self._measured.keys():
            when, used = self._measured[name]
            self._measured[name] = when, used + size

    def require_scratch_fits(self, researcher: str, policy: Policy, size: int) -> None:
        """Of one worker's scratch folder, beside the researcher's other files and workers."""
        together = max(size, sum(map(size_of, self._home.glob(f"scratch/{WORKER}{researcher}.*/scratch"))))
        for rule, whose in (("max_researcher_mib", researcher), ("max_home_mib", "")):
            most = (getattr(policy, rule) or 0) << 20
            if most and size > most // _SURE_SHARE and self._used(whose) + together > most:
                raise PolicyError(f"The plan's files take more of this node's disk than its {rule} leaves.")
        if self._free() < (0 if policy.max_researcher_mib else self._used(researcher) + together):
            raise PolicyError("The plan's files take more of this node's disk than you may (max_researcher_mib).")

    def measure_anew(self) -> None:
        self._measured = {}

    def _free(self, margins: float = 1.0) -> int:
        disk = shutil.disk_usage(self._home)
        return disk.free - int(margins * min(_MARGIN, disk.total // 20))

    def _blurred_free(self) -> int:
        if time.monotonic() - self._blurred[0] >= _REMEASURE:
            self._blurred = time.monotonic(), self._free(margins=random.SystemRandom().gauss(1, 0.2))
        return self._blurred[1]

    def _used(self, researcher: str) -> int:
        when, used = self._measured.get(researcher, (-math.inf, 0))
        if time.monotonic() - when >= _REMEASURE:
            used = self._of_researcher(researcher) if researcher else self._of_home()
            self._measured[researcher] = time.monotonic(), used
        return used

    def _of_home(self) -> int:
        folder = self._catalog.folder
        copies = sum(_size_of_snapshot(folder / name) for name in self._catalog.snapshot_names())
        return copies + size_of(self._home, lambda path: path == folder or _is_a_workers(path))

    def _of_researcher(self, researcher: str) -> int:
        query = "SELECT total(length(request)) FROM jobs WHERE researcher = ?"
        size = int(self._database.execute(query, researcher)[0][0])
        for start in ("runs/", "assets/", "releases/", "scratch/", "scratch/.", f"scratch/{RESULT}"):
            size += sum(size_of(path, _is_a_workers) for path in self._home.glob(f"{start}{researcher}.*"))
        return size
