"""Which job runs next, and what becomes of those that may no longer run.

One thread sleeps on the node's bell. At each ring it puts every unanswered job to the gate again, so a new request,
a finished job, an approval, a revocation and a change of policy all take effect by the same path.
"""

import json
import logging
import os
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from fedmq.node.governance.authorize import Clearance, Gate
from fedmq.node.jobs.execution import Execution
from fedmq.node.jobs.replies import Sender, conclude
from fedmq.node.sandbox.pool import Pool
from fedmq.node.site import ASKING, Site
from fedmq.node.state.journal import Entry
from fedmq.shared import files
from fedmq.shared.errors import ConfigError, FedmqError
from fedmq.shared.serde.messages import Failure, Phase, Status

log = logging.getLogger(__name__)

_RETRY_SECONDS = 3.0  # while the disk is full or the policy broken, since no bell rings when either is mended
_CATCH_UP_SECONDS = 0.25
_TIDY_SECONDS = 600.0


class Dispatcher:
    def __init__(self, site: Site, gate: Gate, sender: Sender, pool: Pool, simulated: bool) -> None:
        self._site, self._gate, self._sender, self._pool, self._simulated = site, gate, sender, pool, simulated
        self._running: dict[int, Execution] = {}
        self._statuses: dict[int, Status] = {}
        self._known: dict[int, Entry] = {}
        self._not_before: dict[int, float] = {}
        self._turns: dict[str, float] = {}  # when each researcher last had a job started
        self._stopping = self._catching_up = False
        self.on_review: Callable[[], None] = lambda: None
        self._thread = threading.Thread(target=self._loop, name="fedmq-dispatcher", daemon=True)

    def start(self) -> None:
        self._site.bell_path.unlink(missing_ok=True)
        os.mkfifo(self._site.bell_path, 0o600)
        self._bell = os.open(self._site.bell_path, os.O_RDWR | os.O_NONBLOCK)
        self._thread.start()

    def stop(self) -> None:
        """Unfinished jobs stay in the journal, and run again at the next start."""
        self._stopping = True
        self._site.ring()
        self._thread.join()
        for execution in self._running.values():
            execution.abort()
        for execution in self._running.values():
            execution.join()
        os.close(self._bell)
        self._site.bell_path.unlink(missing_ok=True)  # Many tools cannot back up a pipe.

    def threads(self) -> int:
        with suppress(ConfigError):
            policy = self._site.policy.read()
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            return policy.threads or (1 if self._simulated else max(1, cores // policy.concurrent_jobs))
        return 1

    @property
    def running(self) -> int:
        return len(self._running)

    def status(self, entry: Entry) -> Status:
        if execution := self._running.get(entry.id):
            return execution.status
        return self._statuses.get(entry.id) or Status(entry.request.ticket, Phase.QUEUED)

    def _loop(self) -> None:
        tidied = -_TIDY_SECONDS
        bell = select.poll()
        bell.register(self._bell, select.POLLIN)
        while not self._stopping:
            try:
                if time.monotonic() - tidied >= _TIDY_SECONDS:
                    tidied = time.monotonic()
                    self._site.journal.sweep(self._site.policy.read().keep_runs_days)
                    self._pool.retire(idle_for=_TIDY_SECONDS)
                self._review()
                self.on_review()
                blocked = any(status.phase == Phase.BLOCKED for status in self._statuses.values())
            except Exception:
                log.exception("Could not review the waiting jobs. Trying again.")
                blocked = True
            pause = _CATCH_UP_SECONDS if self._catching_up else _RETRY_SECONDS if blocked else _TIDY_SECONDS
            if bell.poll(1000 * pause) and ASKING in os.read(self._bell, 1 << 16):
                self._write_status()

    def _write_status(self) -> None:
        held = {job: (status.phase.name.lower(), 0, 0) for job, status in self._statuses.items()}
        working = {
            job: (one.status.detail, one.progress.done, one.progress.total) for job, one in self._running.items()
        }
        jobs = {
            job: dict(zip(("detail", "done", "total"), facts, strict=True)) for job, facts in (held | working).items()
        }
        with suppress(OSError), files.replacing(self._site.status_path, durable=False) as file:
            file.write(
                json.dumps(
                    {"at": time.monotonic_ns(), "jobs": jobs, "running": list(working), **self._sender.connection()}
                ).encode()
            )

    def _review(self) -> None:
        for job, execution in list(self._running.items()):
            if execution.finished:
                del self._running[job]
                if execution.blocked:
                    self._not_before[job] = time.monotonic() + _RETRY_SECONDS
                    self._report(execution.entry, execution.blocked)
        entries = {entry.id: entry for entry in self._site.journal.unanswered()}
        for job in self._known.keys() - entries.keys():
            self._forget(self._known[job])
        self._known = entries
        ready = [(entry, clearance) for entry in entries.values() if (clearance := self._clear(entry))]
        self._catching_up = bool(ready) and not self._sender.caught_up()
        while ready and not self._catching_up:
            # Whoever has the fewest jobs running goes next, and among those whoever has waited longest for a turn.
            busy = [execution.entry for execution in self._running.values()]
            ready.sort(key=lambda pair: self._priority(pair[0], busy))
            entry, clearance = ready.pop(0)
            if len(busy) < clearance.policy.concurrent_jobs and all(other.run != entry.run for other in busy):
                self._start(entry, clearance)
            else:
                self._report(entry, Status(entry.request.ticket, Phase.QUEUED, "Other jobs are running."))
        self._pool.retire(snapshots={dataset.snapshot for dataset in self._site.catalog.all()})

    def _priority(self, entry: Entry, busy: list[Entry]) -> tuple[int, float, int]:
        running = sum(other.researcher == entry.researcher for other in busy)
        return running, self._turns.get(entry.researcher, 0.0), entry.id

    def _clear(self, entry: Entry) -> Clearance | None:
        """The terms on which `entry` may start now. If it may not go on, it is stopped, held or refused."""
        execution = self._running.get(entry.id)
        try:
            clearance = self._gate.clear(entry.researcher, entry.request)
        except ConfigError:
            self._report(entry, Status(entry.request.ticket, Phase.BLOCKED, "Its policy.toml has an error."))
            return None
        except FedmqError as error:
            if refused := conclude(self._site, entry, Failure.of(error)):
                self._sender.reply(refused)
            if execution:
                execution.abort()
            return None
        if execution and (clearance.hold or clearance.dataset != execution.clearance.dataset):
            execution.abort()
        if clearance.hold:
            self._report(entry, clearance.hold)
        waiting = execution or clearance.hold or time.monotonic() < self._not_before.get(entry.id, 0)
        return None if waiting else clearance

    def _forget(self, entry: Entry) -> None:
        """The job was answered, overtaken by a later round, or cancelled by the owner."""
        self._statuses.pop(entry.id, None)
        self._not_before.pop(entry.id, None)
        stored = self._site.journal.find(entry.researcher, entry.request.ticket)
        execution = self._running.get(entry.id)
        if execution and not execution.concluding:
            execution.abort()
        if stored and stored.id == entry.id and stored.cancelled:
            self._sender.reply(stored)

    def _report(self, entry: Entry, status: Status) -> None:
        if self._statuses.get(entry.id) != status:
            self._statuses[entry.id] = status
            self._sender.status(entry, status)

    def _start(self, entry: Entry, clearance: Clearance) -> None:
        self._statuses.pop(entry.id, None)
        self._turns[entry.researcher] = time.monotonic()
        execution = Execution(self._site, self._gate, self._sender, self._pool, entry, clearance, self._simulated)
        self._running[entry.id] = execution
        execution.start()
