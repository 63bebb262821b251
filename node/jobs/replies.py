"""Everything that a node says about a job leaves through here, and a reply only with its entry in the audit log."""

import dataclasses
import secrets
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from fedmq.broker.courier import Courier
from fedmq.broker.link import MAIN, Link
from fedmq.broker.parcels import Outgoing
from fedmq.node.governance.commands import described, rule_of
from fedmq.node.jobs.transient import TransientJobs
from fedmq.node.site import Site
from fedmq.node.state.disclosed import CLEAR
from fedmq.node.state.journal import Job
from fedmq.node.state.studies import short_id
from fedmq.shared.serde import checksums, codec
from fedmq.shared.serde.messages import (
    Assignment,
    Compute,
    Computed,
    Failure,
    Gradients,
    Phase,
    Reply,
    Result,
    Status,
    Ticket,
    plan_hash,
)

_OFFERS = 64  # replies whose chunks can be asked for without repeating the request
_STATUS_TTL = 60
_STEP_REPLY_TTL = 300  # seconds. A client that still wants it after that asks again.
_MARKER_SECONDS = 0.2

Grounds = Mapping[str, object]  # of a reply, for the audit log: its protection, its cost, and who allowed it
IN_CLEAR: Grounds = {"protection": CLEAR}


def about(job: Job) -> dict[str, object]:
    """A job, for the audit log."""
    request = job.request
    return {
        "researcher": job.researcher,
        "command": described(request),
        "dataset": job.assignment.dataset,
        **study_of(job.researcher, job.assignment),
        "plan": job.setup.plan_hash,
        **_analyses_of(job.assignment),
        "run": request.ticket.run,
        **({"from_run": job.assignment.base_run} if job.assignment.base_run else {}),
        "round": request.ticket.round if rule_of(request).journaled else _round_of_model(job),
    }


def study_of(researcher: str, assignment: Assignment) -> dict[str, str]:
    """The study that a request belongs to, for the audit log."""
    if not (study := assignment.preparation.study):
        return {}
    return {"study": short_id(study, researcher, assignment.dataset), "title": study.title}


def _analyses_of(assignment: Assignment) -> dict[str, str]:
    """Those whose steps make some of its columns."""
    hashes = dict.fromkeys(plan_hash(change.source) for change in assignment.preparation.applied)
    return {"analyses": " ".join(hashes)} if hashes else {}


def _round_of_model(job: Job) -> int:
    return job.request.command.round if isinstance(job.request.command, Compute | Gradients) else 0


def reply_size(reply: Reply) -> int:
    return len(codec.encode(reply))


@dataclasses.dataclass(frozen=True)
class _Offer:
    job: int
    path: Path
    outgoing: Outgoing


class Replies:
    def __init__(self, site: Site, transient: TransientJobs, link: Link, courier: Courier) -> None:
        self._site, self._transient, self._link, self._courier = site, transient, link, courier
        self._life, self._caught_up, self._marker_sent = secrets.token_hex(8), -1, (-1, 0.0)
        self._offers: dict[tuple[str, str], _Offer] = {}  # the latest to each mailbox
        self._lock = threading.Lock()

    def file(self, job: Job) -> Path:
        return (self._site.journal if rule_of(job.request).journaled else self._transient).reply_file(job)

    def is_overtaken(self, job: Job) -> bool:
        """Whether a job that lives in memory has been answered, or has given way to its client's next one."""
        return not rule_of(job.request).journaled and job not in self._transient.unanswered()

    def conclude(self, job: Job, result: Result, cancelled: bool = False, grounds: Grounds = IN_CLEAR) -> Job | None:
        """Give a job its one reply. None if the job is over already."""
        return self.keep(self.record(job, result, cancelled, grounds))

    def record(self, job: Job, result: Result, cancelled: bool = False, grounds: Grounds = IN_CLEAR) -> Job | None:
        """Audit a reply, and store that of a journaled job in the same transaction."""
        site, reply = self._site, Reply(job.request.ticket, job.request.attempt, result)
        with site.database.transaction():
            if rule_of(job.request).journaled:
                stored = site.journal.answer(job, result, cancelled)
            else:
                stored = None if self.is_overtaken(job) else reply
            if stored and isinstance(result, Failure):
                failure = {"kind": result.kind, "message": result.message, "bytes": reply_size(stored), **IN_CLEAR}
                site.audit.record("failure", **{**about(job), **grounds, **failure})
            elif stored:
                size = self.file(job).stat().st_size + reply_size(stored)
                site.audit.record("release", **{**about(job), **grounds}, bytes=size)
        return dataclasses.replace(job, reply=stored, cancelled=cancelled) if stored else None

    def keep(self, answered: Job | None) -> Job | None:
        """Once its audit entry is on the disk, a repeat may find the reply of a job that is not journaled."""
        if answered and not rule_of(answered.request).journaled and not self._transient.answer(answered):
            return None
        return answered

    def caught_up(self) -> bool:
        """Whether we have read all the commands that waited while we were away, any cancellation among them.

        A letter to ourselves joins the end of that queue, once for each connection, and `echoed` hears it.
        """
        connection, now = self._link.connections, time.monotonic()
        due = self._marker_sent[0] != connection or now - self._marker_sent[1] > _MARKER_SECONDS
        if self._caught_up != connection and due and not self._link.trouble:
            self._marker_sent = connection, now
            marker = Status(Ticket(self._life, connection, "marker"), Phase.QUEUED)
            self._courier.send([self._site.home.name], MAIN, marker, ttl=_STATUS_TTL)
        return self._caught_up == connection

    def connection(self) -> dict[str, object]:
        traffic = {"sent": self._courier.sent_bytes, "received": self._courier.received_bytes}
        return {"trouble": self._link.trouble, "bytes": traffic}

    def echoed(self, marker: Status) -> None:
        if marker.ticket.run == self._life:
            self._caught_up = max(self._caught_up, marker.ticket.round)

    def status(self, job: Job, status: Status) -> None:
        self._courier.send([job.name], job.reply_to, status, ttl=_STATUS_TTL)

    def reply(self, job: Job, again: bool = False) -> None:
        """Send a stored reply. When it goes `again`, the researcher asks for whichever chunks it lacks."""
        assert job.reply
        attached = [self._offer(job)] if isinstance(job.reply.result, Computed) else []
        for outgoing in attached if again else ():
            outgoing.assume_sent(job.name)
        ttl = None if rule_of(job.request).journaled else _STEP_REPLY_TTL
        self._courier.send([job.name], job.reply_to, job.reply, attached, ttl)

    def is_kept(self, job: Job) -> bool:
        """Whether its reply's file can be sent again. One that is on offer is not read through at each reminder."""
        offer, path = self._offers.get((job.researcher, job.reply_to)), self.file(job)
        return path.exists() if offer and offer.job == job.id else checksums.is_whole(path)

    def close_deleted(self) -> None:
        """A deleted reply takes its room on the disk for as long as it is held open."""
        with self._lock:
            self._offers = {key: offer for key, offer in self._offers.items() if offer.path.exists()}

    def _offer(self, job: Job) -> Outgoing:
        with self._lock:
            offer = self._offers.pop(key := (job.researcher, job.reply_to), None)
            if not offer or offer.job != job.id:
                offer = _Offer(job.id, self.file(job), Outgoing("result", self.file(job), shared=False))
            self._offers[key] = offer
            if len(self._offers) > _OFFERS:
                del self._offers[next(iter(self._offers))]
            return offer.outgoing
