"""What a worker's processes take together, as Linux's /proc tells it. None of them can leave its process group."""

import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fedmq.shared import files

_PROC = Path("/proc")


def family(leader: int, leader_of: Callable[[int], int] = os.getpgid) -> list[int]:
    """The processes of a group, or with `os.getsid` of a session."""
    members = []
    for pid in map(int, filter(str.isdecimal, files.names_in(_PROC))):
        try:
            if leader_of(pid) == leader:
                members.append(pid)
        except OSError:
            continue
    return members


def memory(pid: int) -> int:
    """Its share of the memory that no file backs. A process that hides its shares counts with all that it maps."""
    try:
        return _total(_PROC / f"{pid}/smaps_rollup", "Pss_Anon|Pss_Shmem|SwapPss")
    except OSError:
        return resident(pid)


def resident(pid: int) -> int:
    with suppress(OSError):
        return _total(_PROC / f"{pid}/status", "RssAnon|RssShmem|VmSwap")
    return 0


def deleted_files(pids: list[int], within: Path) -> int:
    """The bytes of those that have lost their names in this folder, but are still open."""
    sizes = {}
    for pid in pids:
        with suppress(OSError), os.scandir(_PROC / f"{pid}/fd") as links:
            for link in links:
                with suppress(OSError):
                    status = link.stat()
                    is_deleted = stat.S_ISREG(status.st_mode) and not status.st_nlink
                    if is_deleted and Path(link).readlink().is_relative_to(within):
                        sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def _total(path: Path, fields: str) -> int:
    return sum(map(int, re.findall(rf"^(?:{fields}):\s*(\d+)", path.read_text(), re.MULTILINE))) << 10
