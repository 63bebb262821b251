"""The system calls that a worker may not make, as a seccomp program.

The filter takes away what Landlock leaves, and is the same on every kernel. Landlock knows nothing of truncation
before Linux 6.2, nor of signals before 6.12, so every way to either is closed here.
"""

import errno
import struct
from dataclasses import dataclass

# For each machine: its place in a pair of call numbers, and the kernel's name for its calling convention.
ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

Numbers = tuple[int, int | None]  # of one call on x86-64 and on AArch64, where it exists

# fmt: off
_DENIED: dict[str, Numbers] = {
    "accept": (43, 202), "accept4": (288, 242), "socketpair": (53, 199), "io_uring_setup": (425, 425),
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
    "inotify_add_watch": (254, 27), "fanotify_mark": (301, 263),
    "timer_create": (222, 107),  # Its signal may be SIGCONT, which would thaw a worker that is frozen between jobs.
}
_OWN_PROCESS_ONLY: dict[str, Numbers] = {
    "kill": (62, 129), "tgkill": (234, 131), "rt_sigqueueinfo": (129, 138), "rt_tgsigqueueinfo": (297, 240),
    "prlimit64": (302, 261),
}
# fmt: on
_SOCKET: Numbers = (41, 198)
_CONNECT: Numbers = (42, 203)
_OPEN: Numbers = (2, None)
_OPENAT: Numbers = (257, 56)
_OPENAT2: Numbers = (437, 437)
_FCNTL: Numbers = (72, 25)
_IOCTL: Numbers = (16, 29)

_AF_UNIX, _SOCK_STREAM, _SOCK_SEQPACKET, _SOCKET_TYPE = 1, 1, 5, 0xF
_ACCESS_MODE = 0o3
_O_TRUNC = 0o1000
_O_ASYNC = 0o20000
_F_SETFL = 4
# These have the kernel signal a process of the caller's choice when a file becomes ready.
_SIGNALLING_COMMANDS = {"F_SETOWN": 8, "F_SETSIG": 10, "F_SETOWN_EX": 15, "F_SETLEASE": 1024, "F_NOTIFY": 1026}
_DENIED_REQUESTS = {
    "FIOSETOWN": 0x8901,
    "SIOCSPGRP": 0x8902,
    "FIOASYNC": 0x5452,
    "FS_IOC_SETFLAGS": 0x40086602,
    "FS_IOC_FSSETXATTR": 0x401C5820,
}

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06  # BPF's operations
_CALL, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # offsets in the kernel's description of a call
_X32_CALLS = 0x40000000


@dataclass(frozen=True)
class _Instruction:
    """One step of classic BPF. A comparison skips so many steps, as it comes out true or false."""

    operation: int
    operand: int
    skip_if_true: int = 0
    skip_if_false: int = 0


_Steps = list[_Instruction]
_ALLOW = [_Instruction(_RETURN, 0x7FFF0000)]
_DENY = [_Instruction(_RETURN, 0x00050000 | errno.EPERM)]
_ABSENT = [_Instruction(_RETURN, 0x00050000 | errno.ENOSYS)]
_NOBODY_THERE = [_Instruction(_RETURN, 0x00050000 | errno.ENOENT)]


def program(machine: str, pid: int, gpu: bool) -> list[bytes]:
    """The filter for the process `pid`, instruction by instruction."""
    place, architecture = ARCHITECTURES[machine]
    rules: list[tuple[Numbers, _Steps]] = [
        *((numbers, _DENY) for numbers in _DENIED.values()),
        *((numbers, _own_process_only(pid)) for numbers in _OWN_PROCESS_ONLY.values()),
        (_SOCKET, _inert_socket() if gpu else _DENY),
        (_CONNECT, _NOBODY_THERE),
        (_OPEN, _opening(flags=1)),
        (_OPENAT, _opening(flags=2)),
        (_OPENAT2, _ABSENT),  # A filter cannot read its flags. Told that it is absent, libraries use openat.
        (_FCNTL, _file_control()),
        (_IOCTL, _device_control()),
    ]
    # Other calling conventions number the calls otherwise, and so would pass every rule.
    steps = [_Instruction(_LOAD, _ARCHITECTURE), _Instruction(_IF_EQUAL, architecture, skip_if_true=1), *_DENY]
    steps += [_Instruction(_LOAD, _CALL), _Instruction(_IF_AT_LEAST, _X32_CALLS, skip_if_false=1), *_DENY]
    for numbers, verdict in rules:
        if (number := numbers[place]) is not None:
            steps += _when(number, verdict)
    steps += _ALLOW
    return [struct.pack("HBBI", step.operation, step.skip_if_true, step.skip_if_false, step.operand) for step in steps]


def _own_process_only(pid: int) -> _Steps:
    return [_argument(0), *_when(pid, _ALLOW), *_when(0, _ALLOW), *_DENY]


def _inert_socket() -> _Steps:
    """NVIDIA's driver listens on a Unix socket, and looks for a daemon on another.

    Sockets of these two types carry nothing without a connection, and the worker can neither make nor accept one.
    """
    by_type = [_argument(1), _Instruction(_AND, _SOCKET_TYPE)]
    by_type += [*_when(_SOCK_STREAM, _ALLOW), *_when(_SOCK_SEQPACKET, _ALLOW), *_DENY]
    return [_argument(0), *_when(_AF_UNIX, by_type), *_DENY]


def _opening(flags: int) -> _Steps:
    """The rule for an open whose flags are its argument number `flags`: a file may be emptied only if opened to write.

    Landlock checks an open by its access mode alone, and would let O_TRUNC through on a file that is read-only.
    """
    steps = [_argument(flags), _Instruction(_AND, _ACCESS_MODE | _O_TRUNC)]
    for refused in (_O_TRUNC, _ACCESS_MODE, _ACCESS_MODE | _O_TRUNC):  # Mode 3 asks for neither reading nor writing.
        steps += _when(refused, _DENY)
    return steps + _ALLOW


def _file_control() -> _Steps:
    steps = [_argument(1)]
    for command in _SIGNALLING_COMMANDS.values():
        steps += _when(command, _DENY)
    without_signals = [_argument(2), _Instruction(_AND, _O_ASYNC), *_when(_O_ASYNC, _DENY), *_ALLOW]
    return steps + _when(_F_SETFL, without_signals) + _ALLOW


def _device_control() -> _Steps:
    steps = [_argument(1)]
    for request in _DENIED_REQUESTS.values():
        steps += _when(request, _DENY)
    return steps + _ALLOW


def _argument(index: int) -> _Instruction:
    """Load an argument's lower half, which is all that the kernel reads of those that are tested here."""
    return _Instruction(_LOAD, _FIRST_ARGUMENT + 8 * index)


def _when(value: int, verdict: _Steps) -> _Steps:
    """If the loaded word is `value`, take these steps, which end in a verdict."""
    return [_Instruction(_IF_EQUAL, value, skip_if_false=len(verdict)), *verdict]
