"""Threads and processes that a plan starts, such as a DataLoader's workers.

Python's `multiprocessing` keeps its locks in /dev/shm. Every process of the node's account can reach that folder, so a
worker may not. Here a lock lies in memory without a name, which only the worker's own children inherit.
"""

import _multiprocessing
import ctypes
import gc
import mmap
import multiprocessing
import os
import socket
import sys
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36
_SHARED_BETWEEN_PROCESSES = 1
_NamedSemaphore: Any = _multiprocessing.SemLock


class _Semaphore(_NamedSemaphore):  # type: ignore[misc]
    """Made by the arguments of the class that it replaces."""

    def __new__(cls, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> "_Semaphore":
        memory = mmap.mmap(-1, mmap.PAGESIZE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        ctypes.CDLL(None).sem_init(ctypes.c_void_p(address), _SHARED_BETWEEN_PROCESSES, value)
        semaphore = cls._rebuild(address, kind, maxvalue, None)
        semaphore.memory = memory
        return semaphore


def allow(consumer: socket.socket) -> None:
    """Let this worker fork. No child can talk to the `consumer`, and one that loses its parent becomes the worker's."""
    if sys.platform == "linux":
        _multiprocessing.SemLock = _Semaphore
        multiprocessing.set_start_method("fork", force=True)
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    os.register_at_fork(after_in_child=consumer.close)


def are_left() -> bool:
    """Whether a job has left a process behind."""
    if _has_child():
        gc.collect()  # A loader ends its workers as it is freed.
    return _has_child()


def _has_child() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True
