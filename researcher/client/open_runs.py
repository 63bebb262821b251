"""When to tell the nodes that a run is over, so that they free their disks.

A script may call `run` again at once, and a node that had dropped the run's files would have to be sent them again.
So a run is settled once it has been idle for a while, once its experiment is gone and another run has begun, or when
the federation closes.
"""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from fedmq.researcher.client.dispatch import TTL
from fedmq.shared.serde.messages import Remove, Request, Ticket

log = logging.getLogger(__name__)

_IDLE_MAILBOXES = 2  # that stay open. Each takes threads and AMQP channels, and a search makes thousands of runs.
_Tell = Callable[[Request, Collection[str], float | None], None]


@dataclass(frozen=True)
class Settlement:
    """The `request` that settles a run. It is sent after the run has been idle for `seconds`."""

    request: Request
    seconds: float


@dataclass
class _OpenRun:
    """`holders` are the nodes that may have files of it. It `is_dropped` if no experiment stands for it any more.

    They know it by its `name`.
    """

    name: str
    users: int = 0
    holders: set[str] = field(default_factory=set)
    request: Request | None = None
    due: float = math.inf
    is_dropped: bool = False


class OpenRuns:
    """`tell` sends a request that has no answer, and `close_mailbox` ends the listening for a run's replies."""

    def __init__(self, tell: _Tell, close_mailbox: Callable[[str], None]) -> None:
        self._tell, self._close_mailbox = tell, close_mailbox
        self._runs: dict[str, _OpenRun] = {}
        self._lock = threading.RLock()
        self._work = queue.SimpleQueue[Callable[[], None] | None]()
        self._thread = threading.Thread(target=self._serve, name="fedmq-runs", daemon=True)
        self._thread.start()

    @contextmanager
    def using(self, run: str, name: str, settlement: Callable[[], Settlement]) -> Iterator[None]:
        """For the length of the block, the nodes keep all that they have of the run."""
        with self._lock:
            state = self._runs.setdefault(run, _OpenRun(name))
            state.name, state.users, state.is_dropped = name, state.users + 1, False
            for other in self._runs.values():
                other.due = 0 if other.is_dropped else other.due
            if len(self._runs) > 1:
                self._work.put(self._settle_due)
        try:
            yield
        finally:
            with self._lock:
                state.users -= 1
                if not state.users:
                    state.request, state.due = None, 0  # If there is no new settlement, an old one must not be sent.
                    self._work.put(self._settle_due)
                    latest = settlement()
                    state.request, state.due = latest.request, time.monotonic() + latest.seconds

    def held_by(self, name: str, nodes: Collection[str]) -> None:
        """Only those that were sent something are told, so nothing piles up for a node that has long been away."""
        for state in list(self._runs.values()):
            if state.name == name:
                state.holders.update(nodes)

    def rename(self, run: str, name: str, settle: Request | None) -> None:
        """Of a run that is in use. The nodes are to `settle` what they hold under its earlier name."""
        with self._lock:
            self._runs[run].name = name
            if settle:
                self._tell(settle, settle.assignments, None)

    def dropped(self, run: str) -> None:
        """Its experiment is gone. The garbage collector may call this at any point, so it takes no lock."""
        if state := self._runs.get(run):
            state.is_dropped = True

    def remove_soon(self, names: Sequence[str], nodes: Collection[str]) -> None:
        """Like `remove`, for the garbage collector."""
        self._work.put(lambda: self.remove(names, nodes))

    def remove(self, names: Sequence[str], nodes: Collection[str], counted: Collection[str] = ()) -> None:
        """The first of a run's `names` is its id. This waits only for nodes that were `counted` or sent something."""
        with self._lock:
            state = self._runs.pop(names[0], None)
            holders = {*counted, *(state.holders if state else ())}
            for name in names:
                request = Request(Ticket(name, 0, "remove"), 0, Remove(name))
                self._tell(request, holders, None)
                self._tell(request, set(nodes) - holders, TTL)
            self._close_mailbox(names[0])

    def close(self) -> None:
        self._work.put(None)
        self._thread.join()
        self._settle_due(now=math.inf)

    def _serve(self) -> None:
        while True:
            with self._lock:
                due = min((state.due for state in self._runs.values() if not state.users), default=math.inf)
            try:
                work = self._work.get(timeout=None if due == math.inf else max(0, due - time.monotonic()))
            except queue.Empty:
                work = self._settle_due
            if work is None:
                return
            try:
                work()
            except Exception:
                log.exception("Could not tell the nodes that a run is over.")

    def _settle_due(self, now: float | None = None) -> None:
        with self._lock:
            idle = sorted((state.due, run) for run, state in self._runs.items() if not state.users)
            for _, run in idle[:-_IDLE_MAILBOXES]:
                self._close_mailbox(run)
            for due, run in idle:
                if due <= (now or time.monotonic()):
                    state = self._runs.pop(run)
                    if state.request:
                        self._tell(state.request, state.holders & state.request.assignments.keys(), None)
                    self._close_mailbox(run)
