"""A node's workers. Each serves one run on one dataset, and stays alive between its rounds.

Between jobs a worker is frozen, with all its threads and processes, so that nothing of a plan runs on.
"""

import dataclasses
import logging
import math
import os
import select
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from fedmq.node.sandbox import channel, usage
from fedmq.node.sandbox.forking import ForkServer
from fedmq.node.state.room import WORKER, size_of
from fedmq.shared.errors import ProtocolError
from fedmq.shared.serde.messages import (
    Extract,
    Failure,
    Finished,
    Progress,
    WorkerConfig,
)
from fedmq.shared.text import visible

log = logging.getLogger(__name__)

_MAX_LINE = 4096
_MAX_OUTPUT = 10 << 20  # bytes that one job may print into the log
_LIST_EVERY = 0.2  # seconds of a worker's running between listings of its processes, each longer than a small job
_STALL_SECONDS = 120  # in the middle of a message, or before a new worker reads its first


class WorkerDied(Exception):
    """The message completes "the worker ...". `code` is its exit code, or minus the signal that ended it."""

    def __init__(self, code: int | None) -> None:
        self.crashed = code is not None and code < 0 and code != -signal.SIGKILL
        if code == -signal.SIGKILL:
            super().__init__("was killed, perhaps for lack of memory")
        elif code and self.crashed:
            super().__init__(f"crashed ({signal.strsignal(-code)})")
        else:
            super().__init__("exited")  # The exit code is the plan's to choose, and so could carry data.


@dataclass(frozen=True)
class WorkerTerms:
    """All that is fixed for a worker's life. Other terms need another worker. With an `extract`, it gets only that."""

    run: tuple[str, str]
    plan_hash: str
    libraries: tuple[str, ...]
    snapshot: str
    config: WorkerConfig
    extract: Extract | None = None


# Writes an extract of the dataset to the given path, and returns the config of a worker that may read only that.
Extracting = Callable[[Path], WorkerConfig]


class Worker:
    def __init__(
        self, forks: ForkServer, terms: WorkerTerms, folders: Path, echo: bool, extracting: Extracting | None
    ) -> None:
        self.terms, self._forks, self._echo = terms, forks, echo
        self.reusable, self.idle_since, self._printed = True, 0.0, 0
        self._pid: int | None = None
        self._members: list[int] = []
        self._unlisted, self._counted = math.inf, 0.0  # how long it has run since they were listed, and until when
        folders.mkdir(exist_ok=True)
        # Unlike rmtree, this also removes what a plan has made unreadable.
        self._temporary = tempfile.TemporaryDirectory(
            prefix=f"{WORKER}{terms.run[0]}.", dir=folders, ignore_cleanup_errors=True
        )
        self._folder = Path(self._temporary.name)
        self._scratch = self._folder / "scratch"
        self._scratch.mkdir()
        self.extract = self._folder / "extract" if extracting else None
        try:
            config = extracting(self.extract) if extracting and self.extract else terms.config
        except BaseException:
            self._temporary.cleanup()
            raise
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(_STALL_SECONDS)
        output, printed = os.pipe()
        threading.Thread(target=self._relay, args=[output], name="fedmq-prints", daemon=True).start()
        with theirs, open(printed, "wb"), self._talking():
            self._pid = forks.fork(terms.libraries, terms.config.device != "cpu", [theirs.fileno(), printed])
            self._imports = usage.resident(self._pid)
            channel.send(self._channel, dataclasses.replace(config, scratch=str(self._scratch)))

    def start(self, job: channel.Order, files: Sequence[BinaryIO]) -> None:
        self.reusable, self._printed, self._counted = False, 0, time.monotonic()
        self._signal(signal.SIGCONT)
        with self._talking():
            channel.send(self._channel, job, [file.fileno() for file in files])

    def receive(self, timeout: float) -> Progress | Finished | None:
        is_readable = self._readable(timeout)
        self._unlisted += time.monotonic() - self._counted
        self._counted = time.monotonic()
        if not is_readable:
            return None
        with self._talking():
            message, _ = channel.receive(self._channel, most_files=0)
            if not isinstance(message, Progress | Finished):
                raise ProtocolError("A worker sent what only a consumer may.")
        if isinstance(message, Finished):
            self._signal(signal.SIGSTOP)
        result = message.result if isinstance(message, Finished) else None
        if isinstance(result, Failure) and result.kind == "OSError":
            raise OSError(None, result.message)
        # After a failure, whatever the plan left half-done must not reach the next job.
        self.reusable = isinstance(message, Finished) and not (isinstance(result, Failure) or message.left_processes)
        return message

    @property
    def alive(self) -> bool:
        """Of an idle worker, which has nothing to say unless it has hung up."""
        return not self._readable(0)

    def memory(self) -> int:
        """The bytes that its processes take together, beyond the libraries that it was forked with."""
        return sum(map(usage.memory, self._family())) - self._imports

    def scratch_size(self) -> int:
        return size_of(self._scratch) + usage.deleted_files(self._family(), self._scratch)

    def _family(self) -> list[int]:
        if self._pid and self._unlisted >= _LIST_EVERY:
            self._members, self._unlisted = usage.family(self._pid), 0.0
        return self._members if self._pid else []

    def interrupt(self) -> None:
        """From any thread: make whoever waits for this worker give up."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def end(self) -> int | None:
        pid, self._pid = self._pid, None
        code = self._forks.end(pid) if pid else None
        self._channel.close()
        self._temporary.cleanup()
        return code

    def _signal(self, number: int) -> None:
        if self._pid:
            with suppress(ProcessLookupError):
                os.killpg(self._pid, number)

    def _readable(self, timeout: float) -> bool:
        waiting = select.poll()
        waiting.register(self._channel, select.POLLIN)
        return bool(waiting.poll(max(0.0, timeout) * 1000))

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError, ProtocolError):
            raise WorkerDied(self.end()) from None

    def _relay(self, descriptor: int) -> None:
        with open(descriptor, "rb") as output:
            while line := output.readline(_MAX_LINE):
                self._printed += len(line)
                text = visible(line.decode(errors="replace").rstrip(), keep="\t")
                if self._printed > _MAX_OUTPUT:
                    continue
                if self._echo:
                    with suppress(ValueError, OSError):
                        sys.stdout.write(f"[{self.terms.config.node}] {text}\n")
                        sys.stdout.flush()
                else:
                    log.info("Plan %s printed: %s", self.terms.plan_hash[:12], text)


class Pool:
    def __init__(self, forks: ForkServer, scratch: Path, echo: bool) -> None:
        self._forks, self._scratch, self._echo = forks, scratch, echo
        self._idle: list[Worker] = []  # the least recently used first
        self._lock = threading.Lock()

    def start(self, terms: WorkerTerms, extracting: Extracting | None = None) -> Worker:
        """A new worker, which the caller ends."""
        return Worker(self._forks, terms, self._scratch, self._echo, extracting)

    @contextmanager
    def worker(self, terms: WorkerTerms, keep: int, extracting: Extracting | None = None) -> Iterator[Worker]:
        """A worker for one job. Afterwards, only the `keep` most recently used stay alive."""
        idle = self._take(lambda worker: worker.terms == terms, most=1)
        worker = idle[0] if idle else None
        if worker and not worker.alive:
            worker.end()
            worker = None
        worker = worker or self.start(terms, extracting)
        try:
            yield worker
        finally:
            surplus = [worker]
            if worker.reusable:
                worker.idle_since = time.monotonic()
                with self._lock:
                    self._idle.append(worker)
                    surplus, self._idle = self._idle[:-keep], self._idle[-keep:]
            for other in surplus:
                other.end()

    def retire(self, idle_for: float = float("inf"), snapshots: set[str] | None = None) -> None:
        """End the idle workers that have waited this long, or hold data other than the current `snapshots`."""

        def is_due(worker: Worker) -> bool:
            outdated = snapshots is not None and worker.terms.snapshot not in snapshots
            return outdated or time.monotonic() - worker.idle_since >= idle_for

        for worker in self._take(is_due):
            worker.end()

    def close(self) -> None:
        self.retire(idle_for=0)

    def _take(self, chosen: Callable[[Worker], bool], most: int | None = None) -> list[Worker]:
        """Idle workers, the most recently used first."""
        with self._lock:
            taken = list(filter(chosen, reversed(self._idle)))[:most]
            self._idle = [worker for worker in self._idle if worker not in taken]
        return taken
