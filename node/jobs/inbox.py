"""What a node does with each letter: answer at once, refuse, repeat a stored reply, or journal a new job."""

import dataclasses
import logging
import time
from collections.abc import Callable
from pathlib import Path

from fedmq.broker import topology
from fedmq.broker.courier import Courier, Mail
from fedmq.broker.link import Link, Mailbox
from fedmq.node.governance.authorize import Gate
from fedmq.node.jobs import immediate
from fedmq.node.jobs.replies import Sender, about, conclude, reply_size
from fedmq.node.jobs.scheduler import Dispatcher
from fedmq.node.objects.handler import ObjectHandler
from fedmq.node.site import Site
from fedmq.node.state import journal
from fedmq.node.state.journal import Entry
from fedmq.shared.errors import ConfigError, FedmqError, PolicyError, ProtocolError, RoundError
from fedmq.shared.serde.messages import (
    Cancel,
    Computed,
    Failure,
    Phase,
    Ping,
    Planless,
    Reply,
    Request,
    Result,
    Role,
    Search,
    Status,
    Submit,
)
from fedmq.shared.text import visible
from fedmq.shared.trust.membership import Membership

log = logging.getLogger(__name__)

_PARCELS = {"weights", "aux", "fixed", "assets"}
_DROPS_A_MINUTE = 60  # that are recorded one by one; a flood must not fill the disk


class Reception:
    """The node's `Addressee`."""

    def __init__(
        self,
        site: Site,
        link: Link,
        membership: Membership,
        gate: Gate,
        dispatcher: Callable[[Sender], Dispatcher],
        desk: Callable[[Courier], ObjectHandler],
    ) -> None:
        self._site, self._membership, self._gate = site, membership, gate
        self.courier = Courier(link, membership, Mailbox(), self)
        self._sender = Sender(site, link, self.courier)
        self.dispatcher = dispatcher(self._sender)
        self.desk = desk(self.courier)
        self.dispatcher.on_review = self.desk.review
        self._minute, self._drops = 0, 0

    def admit(self, mail: Mail) -> dict[str, Path] | None:
        if mail.sender == self._membership.card and isinstance(mail.message, Status):
            self._sender.echoed(mail.message)
            self._site.ring()
            return None
        if self.desk.concerns(mail):
            return self.desk.admit(mail)
        request = self._request(mail)
        try:
            if isinstance(request.command, Planless | Submit):
                self._answer(mail, request, self._enquiry(mail, request))
                return None
            return self._admit_job(mail, request)
        except ConfigError as error:
            log.error("%s", error)
            detail = "Its policy.toml has an error, which `fedmq node policy check` shows its owner."
            self.courier.send([mail.sender.name], mail.reply_to, Status(request.ticket, Phase.BLOCKED, detail))
        except FedmqError as error:
            self._answer(mail, request, Failure.of(error))
        return None

    def deliver(self, mail: Mail, files: dict[str, Path]) -> None:
        if self.desk.concerns(mail):
            return self.desk.deliver(mail, files)
        request, researcher, journal_ = self._request(mail), topology.login(mail.sender), self._site.journal
        blobs = {label: path.name for label, path in files.items()}
        digest = journal.digest(request, mail.parcels)
        # While its chunks arrived, it may have been overtaken, or another transfer may have taken its ticket.
        with self._site.store.transaction():
            entry = journal_.add(researcher, request, digest, mail.reply_to, blobs, self.dispatcher.threads())
            if entry:
                self._site.audit.record("request", **about(entry))
        self._site.ring()
        return journal_.trim(researcher, request.ticket.run)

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

    def _request(self, mail: Mail) -> Request:
        """The mail's request, without the parts that are for other nodes."""
        request, own = mail.message, self._membership.name
        if mail.sender.role != Role.RESEARCHER or not isinstance(request, Request):
            raise ProtocolError(f"{mail.sender.name} sent something other than a researcher's request.")
        if isinstance(request.command, Planless):
            return request
        if own not in request.assignments or not all(parcel.digests for parcel in mail.parcels):
            raise ProtocolError(f"A request from {mail.sender.name} has no part for this node, or no checksums.")
        if not {parcel.label for parcel in mail.parcels} <= _PARCELS:
            raise ProtocolError(f"A request from {mail.sender.name} has an attachment that only a node may supply.")
        return dataclasses.replace(request, assignments={own: request.assignments[own]})

    def _enquiry(self, mail: Mail, request: Request) -> Result:
        if isinstance(request.command, Search):
            return immediate.search(self._site, mail.sender.name, request.command.tags)
        if isinstance(request.command, Cancel):
            self._cancel(topology.login(mail.sender), request.command)
        if isinstance(request.command, Ping | Cancel):
            return immediate.ping(self._site, self.dispatcher.running)
        assert request.setup
        return immediate.submit(request.setup, self._gate.clear(topology.login(mail.sender), request))

    def _cancel(self, researcher: str, cancel: Cancel) -> None:
        with self._site.store.transaction():
            for run in cancel.runs:
                for entry in self._site.journal.cancel(researcher, run, cancel.until, self.dispatcher.threads()):
                    conclude(self._site, entry, journal.BY_RESEARCHER)
                    self._site.journal.trim(*entry.run)
        self._site.ring()

    def _answer(self, mail: Mail, request: Request, result: Result) -> None:
        """Reply without a job. Nothing is stored, so the same question may get another answer later."""
        reply = Reply(request.ticket, request.attempt, result)
        details: dict[str, object] = {"command": type(request.command).__name__.lower()}
        if request.setup and request.assignments:
            details |= {"dataset": next(iter(request.assignments.values())).dataset, "plan": request.setup.plan_hash}
        details |= {"reason": result.message} if isinstance(result, Failure) else {"bytes": reply_size(reply)}
        event = "refusal" if isinstance(result, Failure) else "answer"
        self._site.audit.record(event, researcher=topology.login(mail.sender), **details)
        self.courier.send([mail.sender.name], mail.reply_to, reply)

    def _admit_job(self, mail: Mail, request: Request) -> dict[str, Path] | None:
        researcher, ticket = topology.login(mail.sender), request.ticket
        self._site.journal.require_current(researcher, request)
        policy = self._gate.clear(researcher, request).policy
        entry = self._site.journal.find(researcher, ticket)
        if entry and not entry.yields_to(request):
            if entry.digest != journal.digest(request, mail.parcels):
                raise ProtocolError(
                    f"Round {ticket.round} of this run was asked for before, with other content. "
                    "Ask for it as it was, or start a new run with `weights=experiment.model()`."
                )
            self._repeat(entry, request.attempt)
            return None
        if sum(parcel.size for parcel in mail.parcels) > policy.max_payload_mib << 20:
            raise PolicyError(f"The request is larger than this node's max_payload_mib, {policy.max_payload_mib:,}.")
        if sum(other.researcher == researcher for other in self._site.journal.unanswered()) >= policy.max_queued:
            raise PolicyError(f"{policy.max_queued} jobs of yours are already waiting on this node (max_queued).")
        folder = self._site.journal.folder(researcher, ticket.run)
        folder.create()
        return {parcel.label: folder.blobs / parcel.fingerprint for parcel in mail.parcels}

    def _repeat(self, entry: Entry, attempt: int) -> None:
        if entry.reply:
            if isinstance(entry.reply.result, Computed) and not self._site.journal.reply_file(entry).exists():
                raise RoundError("This question was answered long ago, and the answer is no longer kept.")
            self._sender.reply(entry, again=True)
        else:
            self._site.journal.asked_again(entry, attempt)
            self._sender.status(entry, self.dispatcher.status(entry))
            self._site.ring()
