"""How a worker locks itself in before it reads a line of a plan. Nothing here needs root, and nothing can be undone.

Landlock limits files: reading to Python's libraries and the one dataset, writing to the scratch folder. It also
keeps the worker from looking into other processes. A seccomp filter takes away what Landlock leaves: sockets of
every kind, signals to others, shared memory, changes to the modes and times of files, and leaving the process group.
"""

import ctypes
import errno
import os
import platform
import site
import socket
import struct
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER, _TRUNCATE, _IOCTL = 1, 2, 4, 8, 1 << 14, 1 << 15
_RIGHTS_BY_ABI = {1: 13, 2: 14, 3: 15, 4: 15}  # how many file rights each knows; 16 from then on
_SYSTEM = [
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo"),
    *("/etc/ld.so.cache", "/etc/localtime", "/dev/urandom", "/dev/random"),
    *("/proc/cpuinfo", "/proc/meminfo", "/proc/self", "/sys/devices/system", "/sys/fs/cgroup"),
]
_GPU = ["/proc/driver/nvidia", "/proc/devices", "/proc/modules", "/proc/sys/vm", "/sys", "/usr/local/cuda"]

_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
# Each call's number on x86-64 and on AArch64, where it exists.
# fmt: off
_DENIED = {
    "socket": (41, 198), "socketpair": (53, 199), "io_uring_setup": (425, 425),
    "execve": (59, 221), "execveat": (322, 281), "setsid": (112, 157), "setpgid": (109, 154),
    "ptrace": (101, 117), "process_vm_readv": (310, 270), "process_vm_writev": (311, 271),
    "tkill": (200, 130), "pidfd_send_signal": (424, 424), "pidfd_getfd": (438, 438),
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "chown": (92, None), "fchown": (93, 55), "lchown": (94, None), "fchownat": (260, 54), "truncate": (76, 45),
    "utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "utimensat": (280, 88),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "setxattrat": (463, 463),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16), "removexattrat": (466, 466),
    "shmget": (29, 194), "shmat": (30, 196), "semget": (64, 190), "msgget": (68, 186), "msgsnd": (69, 189),
    "mq_open": (240, 180), "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219),
    "bpf": (321, 280), "perf_event_open": (298, 241), "unshare": (272, 97), "setns": (308, 268),
}
_OWN_PROCESS_ONLY = {
    "kill": (62, 129), "tgkill": (234, 131), "rt_sigqueueinfo": (129, 138), "rt_tgsigqueueinfo": (297, 240),
    "prlimit64": (302, 261),
}
# fmt: on


def _call(function: str, *arguments: object) -> int:
    wide = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    result = getattr(ctypes.CDLL(None, use_errno=True), function)(*wide)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@cache
def unavailable() -> str | None:
    """Why this host cannot confine a worker, or None if it can."""
    if sys.platform != "linux" or platform.machine() not in _ARCHITECTURES:
        return "that needs Linux on x86-64 or AArch64"
    try:
        _call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return "its kernel has no Landlock (Linux 5.13 or later, with landlock among its security modules)"
    return None if "Seccomp" in Path("/proc/self/status").read_text() else "its kernel has no seccomp"


def python_path() -> list[str]:
    """PYTHONPATH, without the empty entries that would stand for whichever folder is current."""
    return [str(Path(entry).absolute()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


@cache
def libraries() -> list[Path]:
    """What every worker may read."""
    package = Path(sys.modules["fedmq"].__path__[0])
    folders: list[str | Path] = [
        *_SYSTEM,
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib")),
        *(Path(prefix) / "lib" for prefix in (sys.prefix, sys.base_prefix)),
        *site.getsitepackages(),
        site.getusersitepackages(),
        *python_path(),
        package,
        *(package / name for name in ("broker", "node", "researcher", "shared")),  # links, in a checkout
    ]
    return [Path(folder) for folder in folders]


def can_read(path: str | Path) -> bool:
    real = Path(path).resolve()
    return any(real.is_relative_to(folder) for folder in _real_libraries())


@cache
def _real_libraries() -> list[Path]:
    return [folder.resolve() for folder in libraries()]


def die_with_parent() -> None:
    if sys.platform == "linux":
        _call("prctl", 1, 9, 0, 0, 0)  # PR_SET_PDEATHSIG, SIGKILL


def confine(readable: Iterable[Path], scratch: Path, gpu: bool) -> None:
    """Restrict this process for good. It must have only one thread, since Landlock binds the calling one alone."""
    if len(list(Path("/proc/self/task").iterdir())) != 1:
        raise OSError("A worker has started threads before it was confined.")
    devices = [Path("/dev/null"), *(Path("/dev").glob("nvidia*") if gpu else ())]
    _call("prctl", 38, 1, 0, 0, 0)  # PR_SET_NO_NEW_PRIVS
    _limit_files([*libraries(), *readable, *map(Path, _GPU if gpu else ())], devices, scratch)
    # A node that runs as root must not lend its workers root's powers.
    _call("capset", struct.pack("Ii", 0x20080522, 0), bytes(24))
    _limit_calls()


def _limit_files(readable: Iterable[Path], devices: Iterable[Path], scratch: Path) -> None:
    abi = _call("syscall", _CREATE_RULESET, None, 0, 1)
    handled = (1 << _RIGHTS_BY_ABI.get(abi, 16)) - 1
    scoped = 3 if abi >= 6 else 0  # abstract sockets and signals
    ruleset = _call("syscall", _CREATE_RULESET, struct.pack("QQQ", handled, 0, scoped), 24, 0)
    rules = dict.fromkeys(readable, _READ_FILE | _READ_FOLDER)
    rules |= dict.fromkeys(devices, _READ_FILE | _WRITE_FILE | _TRUNCATE | _IOCTL) | {scratch: ~_EXECUTE}
    for path, rights in rules.items():
        if os.access(path, os.F_OK):
            descriptor = os.open(path, os.O_PATH)
            allowed = rights & handled & ~(0 if path.is_dir() else _READ_FOLDER)
            _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, descriptor), 0)
            os.close(descriptor)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _limit_calls() -> None:
    column, architecture = _ARCHITECTURES[platform.machine()]
    load, if_equal, if_at_least, verdict = 0x20, 0x15, 0x35, 0x06
    allow, deny = (verdict, 0, 0, 0x7FFF0000), (verdict, 0, 0, 0x00050000 | errno.EPERM)
    # An instruction is (operation, how many to skip if true, if false, operand). Other ABIs number calls otherwise.
    program = [(load, 0, 0, 4), (if_equal, 1, 0, architecture), deny]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), deny]
    for numbers in _DENIED.values():
        if (number := numbers[column]) is not None:
            program += [(if_equal, 0, 1, number), deny]
    for numbers in _OWN_PROCESS_ONLY.values():
        own = [(load, 0, 0, 16), (if_equal, 2, 0, os.getpid()), (if_equal, 1, 0, 0), deny, allow]
        program += [(if_equal, 0, len(own), numbers[column]), *own]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in [*program, allow]))
    _call("prctl", 22, 2, struct.pack("HP", len(program) + 1, ctypes.addressof(code)), 0, 0)  # PR_SET_SECCOMP


def _trial(secret: Path) -> None:
    """For `fedmq doctor`: exit with an error unless confinement really holds on this host."""
    confine([], Path("/nonexistent"), gpu=False)
    for forbidden in (secret.read_bytes, socket.socket):
        with suppress(PermissionError):
            forbidden()
            sys.exit("a confined process could still read a key or open a socket")


if __name__ == "__main__":
    _trial(Path(sys.argv[1]))
