"""One mailbox, through which to send a request and gather its replies: a `Collection` with a courier and a clock."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from fedmq.broker import envelopes
from fedmq.broker.courier import Courier, Mail
from fedmq.broker.link import Link, Mailbox
from fedmq.researcher.client.collection import Awaited, Collection, WaitPolicy
from fedmq.researcher.client.dispatch import Call, Dispatch
from fedmq.researcher.client.presence import Presence
from fedmq.shared import errors
from fedmq.shared.errors import ConfigError, FedmqError, ProtocolError, RoundError
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import (
    Phase,
    Pong,
    Reply,
    Result,
    Returned,
    Role,
    Signed,
    Status,
)
from fedmq.shared.text import visible
from fedmq.shared.trust.membership import Membership
from fedmq.shared.versions import PROTOCOL, UNSTATED_PROTOCOL, who_must_upgrade

log = logging.getLogger(__name__)

CLOSED = "This federation is closed. Do this inside its `with` block."
_R = TypeVar("_R")
_TICK = 0.2  # seconds between looks at the clock and the display
_IN_MEMORY = 8 << 20  # bytes of all the replies to a call. A file would cost a small one more than its whole check.
NO_MEMBER = "It is no longer a member. Go on without it, with `cohort.without`."


@dataclass(frozen=True)
class Answer:
    """One node's reply to a call, with its file. Of a small one it has the content, and of any other the path."""

    node: str
    round: int
    result: Result
    file: Path | bytes | None

    def expect(self, kind: type[_R]) -> _R:
        if not isinstance(self.result, kind):
            raise ProtocolError(f"It sent {type(self.result).__name__} in place of {kind.__name__}.", node=self.node)
        return self.result

    def tree(self) -> Any:
        """What the reply's file holds. Its arrays stay mapped after the file is gone."""
        if isinstance(self.result, Returned) and self.result.payload is not None:
            return bundle.deserialize(self.result.payload)
        if not self.file:
            raise ProtocolError(f"It sent {type(self.result).__name__} in place of a result.", node=self.node)
        try:
            allow_torch = isinstance(self.result, Returned)
            if isinstance(self.file, bytes):
                return bundle.parse(self.file, allow_torch)
            return bundle.load(self.file, allow_torch)
        except ProtocolError as error:
            raise ProtocolError(str(error), node=self.node) from None
        finally:
            self.discard()

    def discard(self) -> None:
        _discard(self.file)


def _discard(file: Path | bytes | None) -> None:
    if isinstance(file, Path):
        file.unlink(missing_ok=True)


class Answers(dict[str, Answer]):
    """By node. Each other node that was asked is in `reasons`, and also in `failed` if no answer is to come."""

    def __init__(self, answers: Mapping[str, Answer], others: Mapping[str, Awaited]) -> None:
        super().__init__(answers)
        self.reasons = {node: awaited.why for node, awaited in others.items()}
        self.failed = {node for node, awaited in others.items() if awaited.error}


@dataclass
class OpenedSession:
    """A session of secure steps. The nodes' signed keys go with each call, until one has been answered."""

    id: str
    unsent_keys: tuple[Signed, ...]


@dataclass
class Traffic:
    """Bytes through the channels that it has been told of."""

    sent: int = 0
    received: int = 0

    @contextmanager
    def of(self, channel: "Channel") -> Iterator[None]:
        sent, received = channel.courier.sent_bytes, channel.courier.received_bytes
        yield
        self.sent += channel.courier.sent_bytes - sent
        self.received += channel.courier.received_bytes - received


Watcher = Callable[[Mapping[str, Awaited], str | None], None]  # each node's state, and any trouble with the link
Check = Callable[[Answer], None]  # raises if a node's answer is unsound


class Channel:
    """The researcher's `Addressee`, on one mailbox. Each node has at most one open call.

    `note_sent` is told the run of each request, and the nodes that it was sent to.
    """

    def __init__(
        self,
        link: Link,
        membership: Membership,
        mailbox: Mailbox,
        interval: float,
        presence: Presence,
        note_sent: Callable[[str, Sequence[str]], None],
    ) -> None:
        self._link, self._membership, self._interval = link, membership, interval
        self.courier = Courier(link, membership, mailbox, self)
        self._dispatch = Dispatch(self.courier, presence, interval, note_sent)
        self.mailbox, self._numbers = mailbox, itertools.count(1)
        self.sessions: dict[tuple[tuple[str, str], ...], OpenedSession] = {}  # by their nodes and datasets
        self._collection = Collection(interval)
        self._calls: dict[str, Call] = {}
        self._files: dict[str, Path | bytes] = {}
        self._error: OSError | None = None
        self._changed = threading.Condition()
        self._listening = self._closed = False
        self._connections = link.connections
        self._next_look = -math.inf  # at all the nodes. One at each reply would cost the square of their number.

    @property
    def open_calls(self) -> set[str]:
        return set(self._calls)

    @property
    def is_sending(self) -> bool:
        return self.courier.busy or bool(self._link.trouble)

    def next_number(self) -> int:
        """By these, a node tells a new request on this channel from a late repeat."""
        return next(self._numbers)

    def listen(self) -> None:
        if self._closed:
            raise ConfigError(CLOSED)
        if not self._listening:
            self._listening = True
            self.courier.open()

    def close(self, delete_mailbox: bool) -> None:
        with self._changed:
            self._closed = True
            self._dispatch.give_up(self._calls)
            self._changed.notify_all()
        self.courier.close(delete_mailbox and self._listening)

    def ask(self, call: Call, wait: WaitPolicy, watcher: Watcher, check: Check | None = None) -> Answers:
        self.forget()
        try:
            self.post([call])
            return self.wait(wait, watcher, check=check)
        finally:
            self.forget()

    def post(self, calls: Sequence[Call]) -> None:
        with self._changed:
            for call in calls:
                request = call.request
                self._collection.expect(call.nodes, request.ticket, request.attempt, time.monotonic())
                self._calls |= dict.fromkeys(call.nodes, call)
        self.listen()  # Only now, so that replies which waited for a restarted researcher are expected.
        with self._changed:
            for call in calls:
                members = list(filter(self._membership.member, call.nodes))
                self._dispatch.send(replace(call, nodes=members), time.monotonic())

    def wait(self, wait: WaitPolicy, watcher: Watcher, most: int | None = None, check: Check | None = None) -> Answers:
        """The first `most` answers that pass the `check`, in name order. Calls stay open unless they have failed.

        Each is checked as it arrives, while the other nodes are still at work.
        """
        started, passed = time.monotonic(), dict[str, Answer]()
        self._connections, self._next_look = self._link.connections, -math.inf
        while True:
            new, is_complete = self._await(wait, watcher, started, most, passed)
            sound = {answer.node: answer for answer in new if self._passes(answer, check)}
            passed |= sound
            if is_complete and len(sound) == len(new):
                return self._take(passed)

    def forget(self) -> None:
        with self._changed:
            self._dispatch.give_up(self._calls)
            for file in self._files.values():
                _discard(file)
            self._collection, self._calls, self._files, self._error = Collection(self._interval), {}, {}, None

    def _await(
        self, wait: WaitPolicy, watcher: Watcher, started: float, most: int | None, known: Container[str]
    ) -> tuple[list[Answer], bool]:
        """The next answers that are not yet `known`, in the order of their arrival, and whether the wait is over."""
        with self._changed:
            while True:
                self._require_open()
                if is_due := time.monotonic() >= self._next_look:
                    self._fail_former_members()
                is_complete = self._collection.complete(wait, time.monotonic() - started)
                new = [self._answer(node) for node in self._collection.answered[:most] if node not in known]
                if is_complete:
                    watcher(self._collection.nodes, None)
                    return new, True
                if is_due:
                    self._next_look = time.monotonic() + min(_TICK, self._interval)
                    self._remind(time.monotonic())
                    watcher(self._collection.nodes, self._link.trouble)
                if new:
                    return new, False
                self._changed.wait(self._next_look - time.monotonic())

    def _require_open(self) -> None:
        if self._closed:
            raise ConfigError("The federation was closed while waiting for its nodes.")
        if self._error:
            raise self._error
        if not self._membership.member(self._membership.name):
            raise errors.PolicyError(f"{self._membership.name} has been revoked from this federation.")

    def _fail_former_members(self) -> None:
        for node, awaited in self._collection.nodes.items():
            if not awaited.error and not self._membership.member(node):
                self._collection.fail(node, RoundError(NO_MEMBER, node=node))

    def _look_now(self) -> None:
        self._next_look = -math.inf
        self._changed.notify_all()

    def _remind(self, now: float) -> None:
        if self._connections != self._link.connections:
            self._connections = self._link.connections
            self._collection.reconnected(now)
            self._dispatch.reconnected()
        for node in self._calls:
            self._collection.receiving(node, self.courier.last_chunk.get(node, 0.0))
        self._dispatch.give_up([*self._collection.answered, *self._collection.failed])
        if self.is_sending:
            self._collection.sending(now)
        if not self._link.trouble:
            self._dispatch.remind({node: self._calls[node] for node in self._collection.to_remind(now)}, now)

    def _heard_protocol(self, node: str, pong: Pong) -> None:
        """A node of an earlier protocol is silent because it cannot read the request, but it answers a probe."""
        stated = pong.versions.get("protocol", "")
        protocol = int(stated) if stated.isdecimal() and len(stated) < 10 else UNSTATED_PROTOCOL
        if protocol != PROTOCOL and (call := self._calls.get(node)) and not envelopes.is_timeless(call.request):
            detail = who_must_upgrade(node=protocol, researcher=PROTOCOL)
            self._collection.receive(node, Status(call.request.ticket, Phase.BLOCKED, detail), time.monotonic())

    def _answer(self, node: str) -> Answer:
        reply = self._collection.nodes[node].reply
        assert reply
        return Answer(node, reply.ticket.round, reply.result, self._files.get(node))

    def _passes(self, answer: Answer, check: Check | None) -> bool:
        try:
            if check:
                check(answer)
        except FedmqError as error:
            if error.node != answer.node:
                raise
            with self._changed:
                self._collection.fail(answer.node, error)
            return False
        return True

    def _take(self, passed: Mapping[str, Answer]) -> Answers:
        with self._changed:
            passed = {node: answer for node, answer in passed.items() if node not in self._collection.failed}
            others = {node: awaited for node, awaited in self._collection.nodes.items() if node not in passed}
            answers = Answers(dict(sorted(passed.items())), others)
            for node in (*answers, *answers.failed):
                self._dispatch.give_up([node])
                self._collection.forget(node)
                del self._calls[node]
                if (file := self._files.pop(node, None)) and node in answers.failed:
                    _discard(file)
            return answers

    def admit(self, mail: Mail) -> dict[str, Path] | None:
        node, message = mail.sender.name, mail.message
        if mail.sender.role != Role.NODE or not isinstance(message, Reply | Status):
            raise ProtocolError(f"{node} sent something other than a node's reply.")
        with self._changed:
            self._dispatch.heard(node, message.ticket, is_awaited=self._collection.wants(node, message))
            if isinstance(message, Reply) and isinstance(message.result, Pong):
                self._look_now()  # A request may be held for this node.
                self._heard_protocol(node, message.result)
            if not self._collection.wants(node, message):
                return None
            spool, limit = self._calls[node].spool, self._calls[node].max_reply
            share = _IN_MEMORY // len(self._calls)
        expected = ["result"] if isinstance(message, Reply) and message.has_file else []
        if [parcel.label for parcel in mail.parcels] != expected or any(p.size > limit for p in mail.parcels):
            raise ProtocolError(f"A reply from {node} has the wrong attachments, or too large a one.")
        if all(parcel.inline is not None and len(parcel.inline) == parcel.size <= share for parcel in mail.parcels):
            return {}
        if not spool:
            raise ProtocolError(f"A reply from {node} has a file, though none was asked for.")
        return {parcel.label: spool / f"{node}.{parcel.id.hex()}" for parcel in mail.parcels}

    def deliver(self, mail: Mail, files: dict[str, Path]) -> None:
        node, message = mail.sender.name, mail.message
        assert isinstance(message, Reply | Status)
        with self._changed:
            for parcel in mail.parcels:
                file = files.get(parcel.label) or parcel.inline or b""
                if self._collection.wants(node, message):
                    self._files[node] = file
                elif file != self._files.get(node):
                    _discard(file)
            self._collection.receive(node, message, time.monotonic())
            if isinstance(message, Status):
                self._look_now()
            self._changed.notify_all()

    def cannot_store(self, mail: Mail, error: OSError) -> None:
        with self._changed:
            if isinstance(mail.message, Reply) and self._collection.wants(mail.sender.name, mail.message):
                self._error = error
                self._changed.notify_all()

    def dropped(self, reason: str) -> None:
        log.warning("Dropped a message. %s", visible(reason))

    def roster_changed(self) -> None:
        log.info("The roster is now at version %d.", self._membership.roster.version)
