"""What a node does with each letter: answer at once, refuse, repeat a stored reply, or take on a new job."""

import dataclasses
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedmq.broker import topology
from fedmq.broker.courier import Courier, Mail
from fedmq.broker.link import Link, Mailbox
from fedmq.node.governance import commands, review_copies
from fedmq.node.governance.authorizer import Authorizer
from fedmq.node.governance.commands import Runner, rule_of
from fedmq.node.jobs import immediate, worker_terms
from fedmq.node.jobs.execution import Services
from fedmq.node.jobs.replies import Replies, about
from fedmq.node.jobs.scheduler import Scheduler
from fedmq.node.jobs.sessions import Sessions
from fedmq.node.jobs.transient import TransientJobs
from fedmq.node.models.reception import Reception
from fedmq.node.objects.handler import ObjectHandler
from fedmq.node.sandbox.pool import Pool
from fedmq.node.site import Site
from fedmq.node.state import journal, runs
from fedmq.node.state.journal import Job
from fedmq.node.state.policy import Policy
from fedmq.node.state.room import require_payload_fits
from fedmq.node.state.witness import Witness
from fedmq.shared.errors import ConfigError, FedmqError, PolicyError, ProtocolError, RoundError
from fedmq.shared.serde.messages import (
    REFUSED,
    Cancel,
    Computed,
    Deliver,
    Failure,
    OpenSession,
    Phase,
    Ping,
    Planless,
    Propose,
    Remove,
    Reply,
    Request,
    Result,
    Role,
    Search,
    Settle,
    Status,
    Submitted,
)
from fedmq.shared.text import visible
from fedmq.shared.trust.membership import Membership

log = logging.getLogger(__name__)

_RUN_PARCELS = {"weights", "aux", "fixed", "assets", "layout"}  # kept in the run's folder, for its later requests
_STEP_PARCELS = {"arguments", "counts"}
_DROPS_A_MINUTE = 60  # that are recorded one by one; a flood must not fill the disk


class Inbox:
    """The node's `Addressee`. It owns the courier that calls it, the scheduler, and the handler of objects."""

    def __init__(self, site: Site, link: Link, membership: Membership, pool: Pool, simulated: bool) -> None:
        self._site, self._membership, self._simulated = site, membership, simulated
        self._authorizer, self._sessions = Authorizer(site, membership, simulated), Sessions(membership)
        self._pool = pool
        self._transient = TransientJobs(site.scratch)
        self.courier = Courier(link, membership, Mailbox(sole=True), self)
        self._replies = Replies(site, self._transient, link, self.courier)
        self.objects = ObjectHandler(site, self._authorizer, self.courier, pool)
        witness = None if simulated else Witness(site.database, site.audit, site.home.keys, link)
        services = Services(site, self._authorizer, self._replies, pool, self._sessions, witness, simulated)
        self.scheduler = Scheduler(services, self._transient, also_review=self.objects.review)
        self._minute, self._drops = 0, 0

    def admit(self, mail: Mail) -> dict[str, Path] | None:
        if mail.sender == self._membership.card and isinstance(mail.message, Status):
            self._replies.echoed(mail.message)
            self._site.ring()
            return None
        if self.objects.concerns(mail):
            return self.objects.admit(mail)
        request = self._request(mail)
        with self._telling_why_not(mail, request):
            if isinstance(request.command, Deliver):
                return self._receive_model(mail, request, None)
            if rule_of(request).runner is not Runner.INBOX:
                return self._admit_job(mail, request)
            answer = self._at_once(mail, request)
            if rule_of(request) is commands.SUBMIT and (places := review_copies.places(self._site, mail, request)):
                return places
            self._answer(mail, request, answer)
        return None

    def deliver(self, mail: Mail, files: dict[str, Path]) -> None:
        if self.objects.concerns(mail):
            self.objects.deliver(mail, files)
            return
        if not all(path.exists() for path in files.values()):
            return  # Another request of the run has trimmed one meanwhile. The next reminder fetches it again.
        request, researcher = self._request(mail), topology.login(mail.sender)
        if isinstance(request.command, Deliver):
            self._receive_model(mail, request, files)
            return
        assert request.setup
        rule, own = rule_of(request), request.assignments[self._membership.name]
        review_copies.keep(self._site, researcher, request.setup, own.dataset, files.get("assets"))
        if rule is commands.SUBMIT:
            files["assets"].unlink(missing_ok=True)
            with self._telling_why_not(mail, request):
                self._answer(mail, request, self._at_once(mail, request))
            return
        if not rule.journaled:
            self.scheduler.hear(self._transient.add(researcher, request, mail.parcels, mail.reply_to, files))
        if not rule.is_of_a_run:
            self._site.ring()
            return
        # Only a reply must outlive a power cut: a request is its sender's until it is answered.
        with self._site.database.transaction(durable=False):
            parent = self._site.runs.find(researcher, own.base_run)
            self._site.runs.open(researcher, request.ticket.run, parent.threads if parent else self._threads())
            if rule.runner is Runner.PLAN_WORKER:
                trains_on = own.dataset if rule is commands.TRAIN else ""
                self._site.runs.note_work(researcher, request.ticket.run, request.setup.plan_hash, trains_on)
            # While its chunks arrived, it may have been overtaken, or another transfer may have taken its ticket.
            if rule.journaled and (job := self._site.journal.add(researcher, request, mail.parcels, mail.reply_to)):
                self._site.audit.record("request", **about(job))
                self.scheduler.hear(job)
        self._trim(researcher, request.ticket.run)
        self._site.ring()

    def cannot_store(self, mail: Mail, error: OSError) -> None:
        log.error("Cannot store a request from %s: %s", mail.sender.name, error)
        if isinstance(mail.message, Request):
            detail = f"It cannot write to its disk ({error.strerror}), and will go on once it can."
            self.courier.send([mail.sender.name], mail.reply_to, Status(mail.message.ticket, Phase.BLOCKED, detail))

    def dropped(self, reason: str) -> None:
        minute = int(time.monotonic() // 60)
        self._minute, self._drops = minute, self._drops + 1 if minute == self._minute else 1
        if self._drops > _DROPS_A_MINUTE + 1:
            return
        if self._drops > _DROPS_A_MINUTE:
            reason = "More are arriving than are recorded: the rest of this minute's go unlisted."
        log.warning("Dropped a message. %s", visible(reason))
        self._site.audit.record("dropped", reason=reason)

    def roster_changed(self) -> None:
        log.info("The roster is now at version %d.", self._membership.roster.version)
        self._site.audit.record("roster", version=self._membership.roster.version)
        self._site.ring()

    @contextmanager
    def _telling_why_not(self, mail: Mail, request: Request) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            log.error("%s", error)
            detail = "Its policy.toml has an error, which `fedmq node policy check` shows its owner."
            self.courier.send([mail.sender.name], mail.reply_to, Status(request.ticket, Phase.BLOCKED, detail))
        except FedmqError as error:
            self._answer(mail, request, Failure.of(error))

    def _request(self, mail: Mail) -> Request:
        """The mail's request. One that is journaled loses the parts that are for other nodes."""
        request, own = mail.message, self._membership.name
        if mail.sender.role != Role.RESEARCHER or not isinstance(request, Request):
            raise ProtocolError(f"{mail.sender.name} sent something other than a researcher's request.")
        if isinstance(request.command, Planless | Deliver):
            return request
        if own not in request.assignments or not all(parcel.digests for parcel in mail.parcels):
            raise ProtocolError(f"A request from {mail.sender.name} has no part for this node, or no checksums.")
        rule = rule_of(request)
        allowed = set() if rule.journaled else _STEP_PARCELS
        allowed = allowed | _RUN_PARCELS if rule.runner is Runner.PLAN_WORKER else allowed
        allowed = {"assets"} if rule is commands.SUBMIT else allowed
        if not {parcel.label for parcel in mail.parcels} <= allowed:
            raise ProtocolError(f"A request from {mail.sender.name} has an attachment that only a node may supply.")
        others = {} if rule.journaled else request.assignments
        return dataclasses.replace(request, assignments={own: request.assignments[own], **others})

    def _at_once(self, mail: Mail, request: Request) -> Result:
        researcher = topology.login(mail.sender)
        match request.command:
            case Search(tags):
                return immediate.search(self._site, mail.sender.name, tags)
            case Cancel() as cancel:
                self._cancel(researcher, cancel)
            case Settle(run) | Remove(run) if self._site.runs.is_stopped(researcher, run):
                raise PolicyError("Its owner cancelled this run, and decides what is kept of it.")
            case Settle(run, round):
                own = request.assignments.get(self._membership.name)
                if own and not any(job.run == (researcher, run) for job in self._transient.unanswered()):
                    self._site.journal.settle(researcher, run, round, own)
                    self._replies.close_deleted()
            case Remove(run):
                self._site.journal.remove(researcher, run)
                self._site.audit.record("run removed", researcher=researcher, run=run)
                self._replies.close_deleted()
                self._site.ring()
            case OpenSession():
                return self._sessions.open(researcher, request, self._authorizer.clear(researcher, request))
            case Propose():
                return immediate.propose(self._authorizer.clear(researcher, request))
            case command if not isinstance(command, Ping):
                assert request.setup
                return immediate.submit(request.setup, self._authorizer.clear(researcher, request))
        return immediate.ping(len(self.scheduler.unanswered()), self.scheduler.running, self._site.paused)

    def _receive_model(self, mail: Mail, request: Request, arrived: dict[str, Path] | None) -> dict[str, Path] | None:
        """Until its files have `arrived`, it returns where they belong. One node's refusal must not stop the others."""
        try:
            reception = Reception(self._site, mail, request)
            if not (answer := reception.keep(arrived) if arrived else reception.repeated()):
                return reception.places()
        except FedmqError as error:
            reason = "Its policy.toml has an error." if isinstance(error, ConfigError) else str(error)
            self._site.audit.record("refusal", researcher=topology.login(mail.sender), command="deliver", reason=reason)
            answer = Submitted(REFUSED, detail=reason)
        finally:
            for path in (arrived or {}).values():
                path.unlink(missing_ok=True)
        self.courier.send([mail.sender.name], mail.reply_to, Reply(request.ticket, request.attempt, answer))
        return None

    def _cancel(self, researcher: str, cancel: Cancel) -> None:
        self._site.runs.cancel(researcher, cancel.run, cancel.until, self._threads())
        for job in self.scheduler.unanswered():
            if job.run == (researcher, cancel.run) and job.request.attempt <= cancel.until:
                self._replies.conclude(job, runs.BY_RESEARCHER, cancelled=True)
        self._trim(researcher, cancel.run)
        self._site.ring()

    def _answer(self, mail: Mail, request: Request, result: Result) -> None:
        """Reply without a job. Nothing is stored, so the same request may get another answer later."""
        reply = Reply(request.ticket, request.attempt, result)
        immediate.record(self._site, topology.login(mail.sender), request, reply)
        self.courier.send([mail.sender.name], mail.reply_to, reply)

    def _admit_job(self, mail: Mail, request: Request) -> dict[str, Path] | None:
        researcher, rule = topology.login(mail.sender), rule_of(request)
        self._site.runs.require_current(researcher, request, of_a_round=rule.journaled)
        self._site.runs.require_allowed(researcher, request)
        policy = self._authorizer.clear(researcher, request).policy
        if not (self._is_new_round if rule.journaled else self._is_new_step)(mail, request):
            return None
        if not self._has_room(mail, request, policy):
            return None
        folder = self._site.journal.folder(researcher, request.ticket.run)
        if rule.is_of_a_run:
            folder.create()
        if not rule.journaled:
            self._transient.folder.mkdir(exist_ok=True)
        # A file that is there already is not fetched, so its name must follow from its content.
        places = {
            parcel.label: (
                folder.blobs / parcel.fingerprint
                if parcel.label in _RUN_PARCELS
                else self._transient.place(researcher, request, parcel)
            )
            for parcel in mail.parcels
        }
        coming = {places[parcel.label]: parcel.size for parcel in mail.parcels}
        try:
            self._site.room.take(researcher, policy, coming)
        except (PolicyError, OSError) as error:
            if isinstance(error, OSError):
                self._pool.retire(idle_for=0)  # Their files go with them.
            self._make_room(but=(researcher, request.ticket.run))
            self._site.room.take(researcher, policy, coming)
        return places

    def _make_room(self, but: tuple[str, str]) -> None:
        """Delete the weights and assets of idle runs, which their researchers can send again."""
        self._site.journal.drop_blobs(busy={but, *(job.run for job in self.scheduler.unanswered())})
        self._site.room.measure_anew()

    def _is_new_round(self, mail: Mail, request: Request) -> bool:
        job = self._site.journal.find(topology.login(mail.sender), request.ticket)
        if not job or job.yields_to(request):
            return True
        if job.digest != journal.digest(request, mail.parcels):
            raise ProtocolError(
                f"Round {request.ticket.round} of this run was asked for before, with other content. "
                f"Ask for it as it was, or go on in a new run, with {self._fork_after(job)}."
            )
        if job.lapsed:
            return True
        self._site.journal.asked_again(job, request.attempt)
        self._repeat(job)
        return False

    def _is_new_step(self, mail: Mail, request: Request) -> bool:
        latest = self._transient.latest(topology.login(mail.sender), mail.reply_to)
        if latest and latest.request.ticket == request.ticket:
            self._repeat(latest)
        return not latest or latest.request.ticket.round < request.ticket.round

    def _repeat(self, job: Job) -> None:
        if not job.reply:
            self.scheduler.hear(job)
            self._replies.status(job, self.scheduler.status(job))
            self._site.ring()
        elif isinstance(job.reply.result, Computed) and not self._replies.is_kept(job):
            is_round = rule_of(job.request).journaled
            advice = f"Go on in a new run, with {self._fork_after(job)}." if is_round else "Ask again."
            raise RoundError(f"The answer to this request is damaged, or no longer kept. {advice}")
        else:
            self._replies.reply(job, again=True)

    def _fork_after(self, job: Job) -> str:
        """How a fork can go on from where the job began."""
        has_state = not job.assignment.base or self._site.journal.state(*job.run, job.assignment).exists()
        return "`experiment.fork(directory)`" if has_state else "`experiment.fork(directory, afresh=True)`"

    def _has_room(self, mail: Mail, request: Request, policy: Policy) -> bool:
        """Not while jobs that may be abandoned fill the queue. The sender's next reminder brings the request again."""
        require_payload_fits(policy, sum(parcel.size for parcel in mail.parcels))
        own = [job for job in self.scheduler.unanswered() if job.researcher == topology.login(mail.sender)]
        if len(own) < policy.max_queued:
            return True
        if self.scheduler.count_wanted(own) >= policy.max_queued:
            raise PolicyError(f"{policy.max_queued} jobs of yours are already waiting on this node (max_queued).")
        status = Status(request.ticket, Phase.QUEUED, "It asks whether your earlier jobs are still wanted.")
        self.courier.send([mail.sender.name], mail.reply_to, status, ttl=60)
        return False

    def _trim(self, researcher: str, run: str) -> None:
        steps = [job for job in self._transient.all() if job.run == (researcher, run) and not job.cancelled]
        newest = max(steps, key=lambda job: job.id, default=None)
        self._site.journal.trim(researcher, run, also=[job for job in steps if not job.reply or job is newest])
        self._replies.close_deleted()

    def _threads(self) -> int:
        return worker_terms.threads(self._site.policy, self._simulated)
