"""Calls that may never return, such as a look at a file on a dead network mount.

Each runs on a thread that nobody has to wait for. Calls with the same key take turns, so a dead mount costs one thread.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

_T = TypeVar("_T")
_TICK = 0.5  # seconds
_turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


def call(key: str, function: Callable[[], _T], waited: Callable[[float], None]) -> _T:
    """While it waits, `waited` is told for how many seconds it has. It gives up by raising."""
    future: Future[_T] = Future()
    turn, seconds = _turns[key], 0.0

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)
        finally:
            turn.release()

    while not turn.acquire(timeout=_TICK):
        waited(seconds := seconds + _TICK)
    threading.Thread(target=run, name="fedmq-slow-call", daemon=True).start()
    while not wait([future], _TICK).done:
        waited(seconds := seconds + _TICK)
    return future.result()


def at_most(seconds: float) -> Callable[[float], None]:
    """A `waited` that raises TimeoutError."""

    def waited(so_far: float) -> None:
        if so_far >= seconds:
            raise TimeoutError

    return waited
