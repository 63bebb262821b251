"""How a worker locks itself in before it reads a line of a plan. Nothing here needs root, and nothing can be undone.

Landlock limits files: reading to Python's libraries and the one dataset, writing to the scratch folder. It also
keeps the worker from looking into other processes. A seccomp filter takes away what Landlock leaves: sockets that
reach anything, signals to others, shared memory, changes to the modes and times of files, and leaving the process
group.
"""

import ctypes
import os
import platform
import signal
import struct
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from fedmq.node.sandbox import libraries, seccomp

# Landlock's system calls, and their arguments
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION = 1
_RULE_PATH_BENEATH = 1
_SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 1, 2

# prctl's options, and other arguments
_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 22, 38
_SECCOMP_MODE_FILTER = 2
_CAPABILITY_VERSION_3 = 0x20080522

# Landlock's rights on files
_EXECUTE = 1 << 0
_WRITE_FILE = 1 << 1
_READ_FILE = 1 << 2
_READ_FOLDER = 1 << 3
_TRUNCATE = 1 << 14
_IOCTL = 1 << 15
_RIGHTS_BY_ABI = {1: 13, 2: 14, 3: 15, 4: 15}  # how many of them each version knows; 16 from then on

_GPU = [
    *("/proc/driver", "/proc/devices", "/proc/modules", "/proc/sys/vm", "/sys"),
    *("/usr/local/cuda", "/usr/local/nvidia"),  # Some container platforms mount the driver's libraries at the second.
]
_THREADS = Path("/proc/self/task")  # NVIDIA's driver does not start unless it can name its threads there.


def _call(function: str, *arguments: object) -> int:
    """Call a function of the C library. Raises OSError if it fails."""
    wide = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    result = getattr(ctypes.CDLL(None, use_errno=True), function)(*wide)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def landlock_abi() -> int:
    """The newest version of Landlock that this kernel has."""
    return _call("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_VERSION)


@cache
def unavailable() -> str | None:
    """Why this host cannot confine a worker, or None if it can."""
    if sys.platform != "linux" or platform.machine() not in seccomp.ARCHITECTURES:
        return "that needs Linux on x86-64 or AArch64"
    try:
        landlock_abi()
    except OSError:
        return "its kernel has no Landlock (Linux 5.13 or later, with landlock among its security modules)"
    return None if "Seccomp" in Path("/proc/self/status").read_text() else "its kernel has no seccomp"


def die_with_parent() -> None:
    if sys.platform == "linux":
        _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def confine(readable: Iterable[Path], scratch: Path, gpu: bool, abi: int | None = None) -> None:
    """Restrict this process for good. It must have only one thread, since Landlock binds the calling one alone.

    With an `abi`, Landlock is asked for no more than a kernel of that version could give.
    """
    if len(list(_THREADS.iterdir())) != 1:
        raise OSError("A worker has started threads before it was confined.")
    paths = [*libraries.readable(), Path("/proc/self"), *readable]
    devices = [Path("/dev/null")]
    if gpu:
        paths += map(Path, _GPU)
        devices += [*Path("/dev").glob("nvidia*"), _THREADS]
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _limit_files(readable=paths, devices=devices, scratch=scratch, abi=abi or landlock_abi())
    # A node that runs as root must not lend its workers root's powers.
    _call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))
    _limit_calls(gpu)


def _limit_files(readable: Iterable[Path], devices: Iterable[Path], scratch: Path, abi: int) -> None:
    handled = (1 << _RIGHTS_BY_ABI.get(abi, 16)) - 1
    scoped = (_SCOPE_ABSTRACT_SOCKETS | _SCOPE_SIGNALS) if abi >= 6 else 0
    attributes = struct.pack("QQQ", handled, 0, scoped)
    ruleset = _call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    rules = dict.fromkeys(libraries.searched(), _READ_FOLDER)
    rules |= dict.fromkeys(readable, _READ_FILE | _READ_FOLDER)
    rules |= dict.fromkeys(devices, _READ_FILE | _WRITE_FILE | _TRUNCATE | _IOCTL)
    rules[scratch] = ~_EXECUTE
    for path, rights in rules.items():
        if os.access(path, os.F_OK):
            descriptor = os.open(path, os.O_PATH)
            allowed = rights & handled
            if not path.is_dir():
                allowed &= ~_READ_FOLDER
            _call("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", allowed, descriptor), 0)
            os.close(descriptor)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _limit_calls(gpu: bool) -> None:
    program = seccomp.program(platform.machine(), os.getpid(), gpu)
    code = ctypes.create_string_buffer(b"".join(program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    _call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, header, 0, 0)
