"""The link to RabbitMQ.

It holds three connections. One only publishes, because a broker under a memory or disk alarm stops reading from any
connection that does, acknowledgements included. Each lane has another, so that on a slow link neither a command nor a
new mailbox waits behind weights. A supervising thread replaces all three whenever anything about one fails, and tries
the broker's addresses in turn. Publishing does not wait for each confirm, only for room in a window of unconfirmed
bytes, which is sent once more after a reconnection.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pika

from fedmq.broker import notes, topology
from fedmq.broker.address import Address
from fedmq.broker.endpoint import Endpoint
from fedmq.broker.failures import FAILURES, explain
from fedmq.broker.link import ANOTHER_COPY, Lane, Mailbox, Post
from fedmq.broker.subscription import Subscription
from fedmq.shared.errors import BrokerError, ConfigError

log = logging.getLogger(__name__)

_WINDOW = 16 << 20  # bytes published and not yet confirmed
_QUIET = 64 << 10  # of those bytes, below which pika's buffers are sure to take another message without blocking
_CONFIRM_DEADLINE = 120.0  # seconds; a cluster without a majority neither confirms nor refuses
_CHECK_EVERY = 5.0  # pika has no callback for a channel that the broker closed
_CLAIM_EVERY = 2.0  # while another copy has a sole mailbox
_LONGEST_PAUSE = 5.0
_CONNECTING = "Connecting to the broker."


@dataclass
class _Session:
    """One set of connections, from their opening to their first failure."""

    address: Address
    connections: list[pika.Connection] = field(default_factory=list)
    publisher: Any = None
    subscriptions: dict[Mailbox, Subscription] = field(default_factory=dict)
    tags: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))
    unconfirmed: dict[int, Post] = field(default_factory=dict)
    unconfirmed_bytes: int = 0
    progressed: float = 0.0  # when the wait for the next confirm began
    alarm: str | None = None
    failure: str | None = None

    @property
    def unclaimed(self) -> list[Subscription]:
        """The sole mailboxes that we do not have yet."""
        return [one for one in list(self.subscriptions.values()) if one.mailbox.sole and not one.started]


def _keep_freed_memory() -> None:
    """Have glibc keep the pages of freed buffers, which by default it hands back at once.

    Each chunk passes through several short-lived buffers, and faulting their pages in again costs more than the
    encryption. Freeing one larger block raises glibc's threshold (mallopt(3), on the dynamic mmap threshold). The
    block is never touched, so it takes no memory.
    """
    bytes(12 << 20)


def _read_in_larger_pieces(connection: Any) -> None:
    """Raise pika's read size from 64 KiB. It has no setting for that. If its internals change, we only lose speed."""
    with suppress(AttributeError):
        transport = connection._connection._transport  # noqa: SLF001
        transport._MAX_RECV_BYTES, transport._MAX_CONSUME_BYTES = 512 << 10, 2 << 20  # noqa: SLF001


class AmqpLink:
    """A `Link` to RabbitMQ, which connects in the background and reconnects by itself."""

    def __init__(self, endpoint: Endpoint, member: str) -> None:
        _keep_freed_memory()
        self._endpoint, self._member = endpoint, member
        self._listeners: dict[Mailbox, Callable[[bytes], None]] = {}
        self._session: _Session | None = None
        self._problems: dict[Address, str] = {}
        self._closed = False
        self.connections = 0
        self._changed = threading.Condition()  # guards the fields above, and a session's
        self._publishing = threading.RLock()  # keeps delivery tags in the order of publication
        self._subscribing = threading.Lock()
        self._wake = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, name="fedmq-link", daemon=True)
        self._supervisor.start()

    @property
    def trouble(self) -> str | None:
        session = self._session
        if session is None:
            return " ".join(dict.fromkeys(list(self._problems.values()))) or _CONNECTING
        if session.failure or not session.unclaimed:
            return session.failure or session.alarm
        return ANOTHER_COPY if any(one.held_elsewhere for one in session.unclaimed) else _CONNECTING

    def require_connection(self, wait: float = 0) -> None:
        """Wait for the first connection. After a try of each address and `wait` seconds, close the link and say why."""

        def all_failed() -> bool:
            return self._problems.keys() >= {*self._endpoint.addresses, *self._endpoint.former}

        try:
            with self._changed:
                self._changed.wait_for(lambda: self._session, min(wait, threading.TIMEOUT_MAX))
                self._changed.wait_for(lambda: self._session or all_failed())
                if not self._session:
                    raise BrokerError(f"{self.trouble} `fedmq doctor` checks each step.")
        except BaseException:
            self.close()
            raise

    def listen(self, mailbox: Mailbox, receive: Callable[[bytes], None]) -> None:
        with self._subscribing:
            self._listeners[mailbox] = receive
            if session := self._session:
                try:
                    self._declare(session, mailbox)
                    self._start(session)
                except FAILURES as error:
                    self._fail(session, error)

    def leave(self, mailbox: Mailbox, delete: bool) -> None:
        with self._subscribing:
            self._listeners.pop(mailbox, None)
            session = self._session
            if session and (subscription := session.subscriptions.pop(mailbox, None)):
                subscription.leave(delete)

    def publish(self, post: Post) -> None:
        def has_room() -> bool:
            session = self._session
            return bool(session and not session.failure and session.unconfirmed_bytes < _WINDOW)

        with self._changed:
            self._changed.wait_for(lambda: self._closed or has_room())
            session = None if self._closed else self._session
        if session:
            self._send(session, post)

    def try_publish(self, post: Post) -> bool:
        try:
            session = self._session if self._publishing.acquire(blocking=False) else None
            if self._closed or not session or session.failure or session.unconfirmed_bytes >= _QUIET:
                return False
            self._send_one(session, post)
            return True
        finally:
            try:  # noqa: SIM105  Ctrl-C could strike inside `suppress`.
                self._publishing.release()
            except RuntimeError:  # Only the lock knows for sure whether this thread has it.
                pass

    def keep_note(self, body: bytes) -> None:
        notes.keep(self._reachable(), self._member, body)

    def note(self) -> bytes | None:
        return notes.read(self._reachable(), self._member)

    def _reachable(self) -> Endpoint:
        """The endpoint, narrowed to the server that we are connected to, if any."""
        session = self._session
        return replace(self._endpoint, addresses=(session.address,), former=()) if session else self._endpoint

    def flush(self, timeout: float) -> bool:
        """Wait until the broker has confirmed all that was published. Returns whether it has."""
        with self._changed:
            self._changed.wait_for(lambda: self.trouble or not (self._session and self._session.unconfirmed), timeout)
            return bool(self._session and not self._session.unconfirmed)

    def close(self) -> None:
        self.flush(2)
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._wake.set()
        self._supervisor.join(3)

    def _send(self, session: _Session, *posts: Post) -> None:
        for post in posts:
            with self._publishing:
                self._send_one(session, post)

    def _send_one(self, session: _Session, post: Post) -> None:
        """The caller holds `_publishing`."""
        # Everyone sees a message's routing key, but the broker strips its BCC list.
        keys = [topology.routing_key(member, post.mailbox, post.lane) for member in post.to]
        expiration = str(round(post.ttl * 1000)) if post.ttl else None
        mode = pika.DeliveryMode.Transient if post.ttl else pika.DeliveryMode.Persistent
        properties = pika.BasicProperties(delivery_mode=mode, headers={"BCC": keys}, expiration=expiration)
        try:
            with self._changed:
                if not session.unconfirmed:
                    session.progressed = time.monotonic()
                session.unconfirmed[next(session.tags)] = post
                session.unconfirmed_bytes += len(post.body)
            if not session.publisher.is_open:
                raise pika.exceptions.ChannelWrongStateError("the broker closed the channel that we publish on")
            session.publisher.basic_publish(topology.POST, "", post.body, properties)
        except Exception as error:  # For a connection that was closed by force, pika raises a bare Exception.
            self._fail(session, error)
        except BaseException as interruption:  # After Ctrl-C, our tags may no longer be the broker's.
            self._fail(session, interruption)
            raise

    def _confirmed(self, session: _Session, frame: Any) -> None:
        last = frame.method.delivery_tag
        if isinstance(frame.method, pika.spec.Basic.Nack):
            log.warning("The broker refused a message. It will be sent again if it is still needed.")
        with self._changed:
            tags = [tag for tag in session.unconfirmed if tag <= last] if frame.method.multiple else [last]
            for tag in tags:
                if post := session.unconfirmed.pop(tag, None):
                    session.unconfirmed_bytes -= len(post.body)
            session.progressed = time.monotonic()
            self._changed.notify_all()

    def _fail(self, session: _Session, error: BaseException) -> None:
        with self._changed:
            session.failure = session.failure or explain(error, session.address)
            self._changed.notify_all()
        self._wake.set()

    def _supervise(self) -> None:
        resend: list[Post] = []
        pause = 0.1
        for address in self._addresses():
            session, started = _Session(address), time.monotonic()
            try:
                self._open(session, resend)
                self._watch(session)
            except BrokerError as error:
                session.failure = str(error)
            except FAILURES as error:
                self._fail(session, error)
            if session is self._session:
                # A message is sent again only once: it may be what made the broker close the channel.
                with self._changed:
                    resent = set(map(id, resend))
                    resend = [post for post in session.unconfirmed.values() if id(post) not in resent]
            self._end(session)
            pause = 0.1 if time.monotonic() - started > 30 else min(pause * 1.5, _LONGEST_PAUSE)
            with self._changed:
                if self._changed.wait_for(lambda: self._closed, pause):
                    return

    def _addresses(self) -> Iterator[Address]:
        """The addresses to try, without end. A move of the broker is taken up before each try."""
        tried: set[Address] = set()
        while True:
            with suppress(ConfigError, OSError):  # With a damaged home, the addresses that we know are still the best.
                self._endpoint = self._endpoint.latest()
            addresses = (*self._endpoint.addresses, *self._endpoint.former)
            if tried.issuperset(addresses):
                tried.clear()
            address = next(address for address in addresses if address not in tried)
            tried.add(address)
            yield address

    def _open(self, session: _Session, resend: list[Post]) -> None:
        for purpose in ("publishing", *Lane):
            connection = self._endpoint.connect(
                session.address, f"{self._member} {purpose}", lambda _, reason: self._fail(session, reason)
            )
            session.connections.append(connection)
        publishing, *consuming = session.connections
        for connection in consuming:
            _read_in_larger_pieces(connection)
        publishing.add_on_connection_blocked_callback(lambda _, frame: self._alarm(session, frame.method.reason))
        publishing.add_on_connection_unblocked_callback(lambda *_: self._alarm(session, None))
        session.publisher = publishing.channel()
        session.publisher.confirm_delivery(lambda frame: self._confirmed(session, frame))
        with self._subscribing:
            for mailbox in self._listeners:
                self._declare(session, mailbox)
            with self._changed:
                self._session = session
                self.connections += 1
                self._problems.clear()
                self._changed.notify_all()
            self._start(session)
        log.info("Connected to the broker at %s.", session.address)
        # On a thread, since an alarm would hold up the sender, and this thread must stay free to supervise.
        threading.Thread(target=self._send, args=[session, *resend], daemon=True).start()

    def _alarm(self, session: _Session, reason: str | None) -> None:
        session.alarm = reason and f"The broker takes no messages for now: it is {reason}. Tell its administrator."
        session.progressed = time.monotonic()
        log.warning(session.alarm or "The broker takes messages again.")

    def _declare(self, session: _Session, mailbox: Mailbox) -> None:
        connections = dict(zip(Lane, session.connections[1:], strict=True))
        subscription = Subscription(
            self._member, mailbox, self._endpoint.quorum, connections, lambda error: self._fail(session, error)
        )
        session.subscriptions[mailbox] = subscription
        subscription.declare()

    def _start(self, session: _Session) -> None:
        """Begin to read each mailbox that no other copy of this member has."""
        for mailbox, subscription in session.subscriptions.items():
            if subscription.started:
                continue
            if subscription.claim():
                if mailbox.sole:
                    self.connections += 1
                if subscription.held_elsewhere:
                    log.info("The other copy of this node has gone, and this one takes over.")
                subscription.start(self._listeners[mailbox])
                subscription.held_elsewhere = False
            elif not subscription.held_elsewhere:
                log.warning(ANOTHER_COPY)
                subscription.held_elsewhere = True
                self._wake.set()

    def _watch(self, session: _Session) -> None:
        """Wait until the link is closed or the session fails. Raises for the failures that pika does not report."""
        while not (self._closed or session.failure):
            self._wake.wait(_CLAIM_EVERY if session.unclaimed else _CHECK_EVERY)
            self._wake.clear()
            with self._subscribing:
                if not session.publisher.is_open or any(one.broken for one in session.subscriptions.values()):
                    raise pika.exceptions.ChannelWrongStateError("the broker closed a channel")
                if session.unclaimed and not self._closed:
                    self._start(session)
            if session.unconfirmed and not session.alarm and time.monotonic() > session.progressed + _CONFIRM_DEADLINE:
                raise pika.exceptions.AMQPConnectionError("the broker stopped confirming messages")

    def _end(self, session: _Session) -> None:
        with self._changed:
            self._session = None
            if not self._closed and session.failure:
                if self._problems.get(session.address) != session.failure:
                    log.warning("%s Trying again.", session.failure)
                self._problems[session.address] = session.failure
            self._changed.notify_all()
        for subscription in list(session.subscriptions.values()):
            subscription.stop()
        for connection in session.connections:
            connection.abort(timeout=0.5)
