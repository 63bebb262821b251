"""Which job runs next, and what becomes of those that may no longer run.

One thread sleeps on the node's bell. At each ring it authorises every unanswered job again, so a new request, a
finished job, an approval, a revocation and a change of policy all take effect by the same path. `states` has the rules.
"""

import logging
import math
import os
import select
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from fedmq.node.governance.authorize import Clearance
from fedmq.node.governance.commands import rule_of
from fedmq.node.jobs import oversight
from fedmq.node.jobs.attendance import Attendance
from fedmq.node.jobs.execution import STALLED, Execution, Services
from fedmq.node.jobs.replies import about
from fedmq.node.jobs.states import WITH_THREAD, Event, State, after
from fedmq.node.jobs.transient import TransientJobs
from fedmq.node.site import ASKING
from fedmq.node.state import reserve
from fedmq.node.state.database import DatabaseLost
from fedmq.node.state.journal import BY_OWNER, Job
from fedmq.shared.errors import BrokerError, ConfigError, FedmqError
from fedmq.shared.serde.messages import Failure, Phase, Status

log = logging.getLogger(__name__)

_RETRY_SECONDS = 3.0  # while the disk is full or the policy broken, since no bell rings when either is mended
_CATCH_UP_SECONDS = 0.25
_WAITING_SECONDS = 1.0  # between reviews while a job waits
_IDLE_SECONDS = 60.0  # between reviews otherwise, since no bell rings when the link reconnects
_TIDY_SECONDS = 600.0
_TALLIED = 200_000  # entries of the audit log at each tidying, which is more than a node can write between two


@dataclass
class _Tracked:
    """A job, its state since when, what its researcher was last told, and its thread while it has one."""

    job: Job
    state: State = State.WAITING
    since: float = 0.0
    told: Status | None = None
    execution: Execution | None = None
    arrived: float = field(default_factory=time.monotonic)

    def move(self, event: Event) -> None:
        if (state := after(self.state, event)) is self.state:
            return
        self.state, self.since = state, time.monotonic()
        if state not in WITH_THREAD:
            self.execution = None
        elif state is not State.RUNNING and self.execution:
            self.execution.abort()


class Scheduler:
    """`also_review` is called after each review of the jobs."""

    def __init__(self, services: Services, transient: TransientJobs, also_review: Callable[[], None]) -> None:
        self._services, self._site, self._replies = services, services.site, services.replies
        self._transient, self._also_review = transient, also_review
        self._tracked: dict[int, _Tracked] = {}
        self._attendance: defaultdict[int, Attendance] = defaultdict(Attendance)  # by the jobs' ids
        self._turns: dict[str, float] = {}  # when each researcher last had a job started
        self._version_seen: int | None = None
        self._fault: str | None = None
        self._swept = time.monotonic()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._loop, name="fedmq-scheduler", daemon=True)

    def start(self) -> None:
        if oversight.cancelled_jobs(self._site):
            self._site.database.set(oversight.CANCELLED_JOBS, None)
        self._site.bell_path.unlink(missing_ok=True)
        os.mkfifo(self._site.bell_path, 0o600)
        self._bell = os.open(self._site.bell_path, os.O_RDWR | os.O_NONBLOCK)
        self._thread.start()

    def stop(self) -> None:
        """Unfinished jobs stay in the journal, and run again at the next start."""
        self._stopping.set()
        self._site.ring()
        self._thread.join()
        for execution in self._executions():
            execution.abort()
        for execution in self._executions():
            execution.join()
        os.close(self._bell)
        self._site.bell_path.unlink(missing_ok=True)  # Many tools cannot back up a pipe.

    @property
    def running(self) -> int:
        return len(self._executions())

    def unanswered(self) -> list[Job]:
        return [*self._site.journal.unanswered(), *self._transient.unanswered()]

    def status(self, job: Job) -> Status:
        tracked = self._tracked.get(job.id) or _Tracked(job)
        if execution := tracked.execution:
            return execution.status
        return tracked.told or Status(job.request.ticket, Phase.QUEUED)

    def hear(self, job: Job) -> None:
        """Its request has just come, perhaps again."""
        self._attendance[job.id].hear(time.monotonic())

    def count_wanted(self, jobs: list[Job]) -> int:
        """Those that run, or whose sender is there. The senders of the others are asked."""
        running, now = {execution.job.id for execution in self._executions()}, time.monotonic()
        doubtful = [job for job in jobs if job.id not in running and not self._attendance[job.id].is_present(now)]
        for job in doubtful:
            self._ask(job)
        self._site.ring()
        return len(jobs) - len(doubtful)

    def _ask(self, job: Job) -> None:
        if self._attendance[job.id].ask(time.monotonic()):
            self._replies.status(job, Status(job.request.ticket, Phase.ASK_AGAIN))

    def _executions(self) -> list[Execution]:
        return [execution for tracked in list(self._tracked.values()) if (execution := tracked.execution)]

    def _loop(self) -> None:
        tidied, asked = -_TIDY_SECONDS, True
        bell = select.poll()
        bell.register(self._bell, select.POLLIN)
        while not self._stopping.is_set():
            try:
                if time.monotonic() - tidied >= _TIDY_SECONDS:
                    tidied = time.monotonic()
                    self._tidy()
                pause = self._review()
                self._also_review()
                self._fault = None
            except Exception:
                self._fault = "The node cannot review its jobs. Its log says why."
                log.exception("Could not review the waiting jobs. Trying again.")
                pause = _RETRY_SECONDS
            if asked:
                self._write_status()
            asked = bool(bell.poll(1000 * pause)) and ASKING in os.read(self._bell, 1 << 16)

    def _tidy(self) -> None:
        self._transient.sweep(running={execution.job.id for execution in self._executions()})
        self._services.pool.retire(idle_for=_TIDY_SECONDS)
        if not self._services.simulated:
            reserve.set_aside(self._site.home.path)
            with suppress(OSError):  # So that no owner waits for it.
                self._site.tallies.catch_up(at_most=_TALLIED)
        with suppress(ConfigError):
            self._site.journal.sweep(time.monotonic() - self._swept, self._site.policy.read().keep_runs_days)
            self._swept = time.monotonic()

    def _write_status(self) -> None:
        jobs = []
        for tracked in self._tracked.values():
            if tracked.state is State.ABANDONED:
                continue
            jobs.append(row := oversight.row(tracked.job))
            if execution := tracked.execution:
                row.update(status="running", detail=execution.status.detail, **vars(execution.progress))
            elif tracked.told:
                row.update(detail=tracked.told.phase.name.lower())
        with suppress(DatabaseLost):  # It stops the node.
            self._site.database.require_in_place()
        fault = self._site.room.trouble() or self._fault
        with suppress(ConfigError, OSError):
            fault = fault or self._site.room.over_its_cap(self._site.policy.read())
        with suppress(OSError):
            self._site.write_status(
                {"jobs": jobs, "fault": fault, "stalled": sorted(self._stalled()), **self._replies.connection()}
            )

    def _review(self) -> float:
        """Returns the seconds until the next review, unless the bell rings first."""
        self._collect_threads()
        self._notice_owner()
        self._follow(self.unanswered())
        if not self._replies.caught_up():
            for tracked in self._tracked.values():  # Any of them may have lain at the broker for long.
                self._attendance[tracked.job.id] = Attendance(time.monotonic(), doubted=time.monotonic())
                self._clear(tracked)
            return _WAITING_SECONDS if self._replies.connection()["trouble"] else _CATCH_UP_SECONDS
        is_witnessed = self._witness()
        self._drop_abandoned()
        ready = [(tracked, clearance) for tracked in self._tracked.values() if (clearance := self._clear(tracked))]
        self._start_in_turn(ready)
        is_waiting = any(tracked.state not in WITH_THREAD for tracked in self._tracked.values())
        return _WAITING_SECONDS if is_waiting or not is_witnessed else _IDLE_SECONDS

    def _witness(self) -> bool:
        """Returns whether the witness is up to date. A job that spends waits until it is."""
        if (witness := self._services.witness) and witness.is_behind and not self._replies.connection()["trouble"]:
            with suppress(BrokerError, OSError):
                witness.agree()
        return not (witness and witness.is_behind)

    def _drop_abandoned(self) -> None:
        for tracked in self._tracked.values():
            job, attendance = tracked.job, self._attendance[tracked.job.id]
            if tracked.state in (*WITH_THREAD, State.DONE):
                continue
            if attendance.has_left(time.monotonic()):
                (self._site.journal if rule_of(job.request).journaled else self._transient).lapse(job)
                self._site.audit.record("lapsed", **about(job))
                tracked.move(Event.WITHDRAW)
            elif attendance.is_silent(time.monotonic()):
                self._ask(job)

    def _collect_threads(self) -> None:
        for tracked in self._tracked.values():
            if (execution := tracked.execution) and execution.finished:
                tracked.move(Event.STUMBLE if execution.blocked else Event.END)
                if execution.blocked and tracked.state is State.BLOCKED:
                    self._tell(tracked, execution.blocked)
                self._version_seen = None if execution.was_aborted else self._version_seen
            elif time.monotonic() - tracked.since >= _RETRY_SECONDS:
                tracked.move(Event.RETRY)

    def _notice_owner(self) -> None:
        """Only another process can have changed a dataset, or cancelled a job."""
        if (version := self._site.database.version()) == self._version_seen:
            return
        cancelled = oversight.cancelled_jobs(self._site)
        for job in self._transient.unanswered():
            if job.id in cancelled and (answered := self._replies.conclude(job, BY_OWNER)):
                self._replies.reply(answered)
        self._services.pool.retire(
            idle_for=0 if self._site.paused else math.inf, snapshots=self._site.catalog.snapshot_names()
        )
        self._replies.close_deleted()
        self._version_seen = version

    def _follow(self, unanswered: list[Job]) -> None:
        current = {job.id: job for job in unanswered}
        for number, tracked in list(self._tracked.items()):
            if number not in current and tracked.state not in (State.ABANDONED, State.DONE):
                tracked.move(Event.WITHDRAW)
                self._tell_if_cancelled(tracked.job)
            if tracked.state is State.DONE:
                del self._tracked[number]
                if number not in current:
                    self._attendance.pop(number, None)
        for number, job in current.items():
            self._tracked.setdefault(number, _Tracked(job)).job = job

    def _tell_if_cancelled(self, job: Job) -> None:
        if rule_of(job.request).journaled and (stored := self._site.journal.find_cancelled(job)):
            self._replies.reply(stored)

    def _clear(self, tracked: _Tracked) -> Clearance | None:
        """The terms on which a job may start now. If it may not go on, it is stopped, held or refused."""
        job = tracked.job
        if tracked.state in (State.ABANDONED, State.DONE):
            return None
        try:
            self._site.runs.require_allowed(job.researcher, job.request)
            clearance = self._services.authorizer.clear(job.researcher, job.request)
        except ConfigError:  # Nobody can tell whether it is still allowed, so one that is running stops too.
            self._hold(tracked, Status(job.request.ticket, Phase.BLOCKED, "Its policy.toml has an error."))
            return None
        except FedmqError as error:
            if refused := self._replies.conclude(job, Failure.of(error)):
                self._replies.reply(refused)
            tracked.move(Event.WITHDRAW)
            return None
        if clearance.hold:
            self._hold(tracked, clearance.hold)
            return None
        if tracked.state is State.HELD:
            self._attendance[job.id].doubted = time.monotonic()
        outdated = tracked.execution and not tracked.execution.runs_under(clearance)
        tracked.move(Event.OUTDATE if outdated else Event.CLEAR)
        return clearance if tracked.state is State.WAITING else None

    def _start_in_turn(self, ready: list[tuple[_Tracked, Clearance]]) -> None:
        """Whoever has the fewest jobs running goes next, and among those whoever has waited longest for a turn."""
        expected: list[Job] = []  # whose senders have just been asked
        while ready:
            busy = [*(execution.job for execution in self._executions() if not execution.is_stalled), *expected]
            ready.sort(key=lambda pair: self._priority(pair[0], busy))
            tracked, clearance = ready.pop(0)
            job = tracked.job
            if job.assignment.dataset in self._stalled():
                self._tell(tracked, Status(job.request.ticket, Phase.BLOCKED, STALLED))
                continue
            if len(busy) >= clearance.policy.concurrent_jobs or any(_same_state(job, other) for other in busy):
                self._tell(tracked, Status(job.request.ticket, Phase.QUEUED, "Other jobs are running."))
                continue
            if not self._attendance[job.id].is_present(time.monotonic()):
                self._ask(job)
                if self._attendance[job.id].keeps_turn(time.monotonic()):
                    expected.append(job)
                continue
            self._turns[job.researcher] = time.monotonic()
            tracked.told, tracked.execution = None, Execution(self._services, job, clearance)
            tracked.execution.start()
            tracked.move(Event.START)

    def _stalled(self) -> set[str]:
        return {execution.job.assignment.dataset for execution in self._executions() if execution.is_stalled}

    def _priority(self, tracked: _Tracked, busy: list[Job]) -> tuple[int, float, float]:
        job = tracked.job
        running = sum(other.researcher == job.researcher for other in busy)
        return running, self._turns.get(job.researcher, 0.0), tracked.arrived

    def _hold(self, tracked: _Tracked, status: Status) -> None:
        tracked.move(Event.HOLD)
        self._tell(tracked, status)

    def _tell(self, tracked: _Tracked, status: Status) -> None:
        if tracked.told != status:
            tracked.told = status
            self._replies.status(tracked.job, status)


def _same_state(first: Job, second: Job) -> bool:
    """Whether both would change the same run."""
    return first.run == second.run and rule_of(first.request).journaled and rule_of(second.request).journaled
