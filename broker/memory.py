"""A broker inside this process, for simulations and tests. It moves the same bytes as RabbitMQ does."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from fedmq.broker.link import ANOTHER_COPY, MAIN, Lane, Mailbox, Post

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Message:
    body: bytes
    expires: float


class _Queue:
    def __init__(self) -> None:
        self.messages: deque[_Message] = deque()
        self.changed = threading.Condition()


class MemoryBroker:
    def __init__(self) -> None:
        self._queues: dict[tuple[str, str, Lane], _Queue] = {}
        self.notes: dict[str, bytes] = {}
        self.sole_listeners: dict[tuple[str, str], list[MemoryLink]] = {}  # The first is served, and the rest wait.
        self.sole_lock = threading.Lock()

    def admit(self, member: str) -> None:
        """Make the member's standing mailbox, which collects messages while it is away."""
        for lane in Lane:
            self.declare(member, MAIN, lane)

    def link(self, member: str) -> "MemoryLink":
        return MemoryLink(self, member)

    def declare(self, member: str, mailbox: str, lane: Lane) -> _Queue:
        return self._queues.setdefault((member, mailbox, lane), _Queue())

    def delete(self, member: str, mailbox: str) -> None:
        for lane in Lane:
            self._queues.pop((member, mailbox, lane), None)

    def route(self, post: Post) -> None:
        message = _Message(post.body, time.monotonic() + (post.ttl or float("inf")))
        for member in post.to:
            if queue := self._queues.get((member, post.mailbox, post.lane)):
                with queue.changed:
                    queue.messages.append(message)
                    queue.changed.notify_all()


class _Consumer(threading.Thread):
    def __init__(self, queue: _Queue, receive: Callable[[bytes], None]) -> None:
        super().__init__(name="fedmq-memory", daemon=True)
        self._queue, self._receive, self._listening = queue, receive, True
        self.start()

    def run(self) -> None:
        while message := self._next():
            try:
                if message.expires > time.monotonic():
                    self._receive(message.body)
            except Exception:
                log.exception("Dropped a message that could not be handled.")

    def _next(self) -> _Message | None:
        with self._queue.changed:
            self._queue.changed.wait_for(lambda: self._queue.messages or not self._listening)
            return self._queue.messages.popleft() if self._listening else None

    def stop(self) -> None:
        with self._queue.changed:
            self._listening = False
            self._queue.changed.notify_all()
        self.join()


class MemoryLink:
    def __init__(self, broker: MemoryBroker, member: str) -> None:
        self._broker, self._member = broker, member
        self._consumers: dict[Mailbox, list[_Consumer]] = {}
        self._waiting: dict[str, tuple[Mailbox, Callable[[bytes], None]]] = {}
        self._closed = False
        self.connections = 1

    @property
    def trouble(self) -> str | None:
        return ANOTHER_COPY if self._waiting else None

    def listen(self, mailbox: Mailbox, receive: Callable[[bytes], None]) -> None:
        if not mailbox.sole:
            self._consume(mailbox, receive)
            return
        with self._broker.sole_lock:
            self._consumers[mailbox] = []
            self._waiting[mailbox.name] = mailbox, receive
            listeners = self._broker.sole_listeners.setdefault((self._member, mailbox.name), [])
            listeners.append(self)
            listeners[0].take_over(mailbox.name)

    def take_over(self, name: str) -> None:
        """Begin to read a sole mailbox, if this link is waiting for it."""
        if waiting := self._waiting.get(name):
            self.connections += 1
            del self._waiting[name]
            self._consume(*waiting)

    def _consume(self, mailbox: Mailbox, receive: Callable[[bytes], None]) -> None:
        queues = [self._broker.declare(self._member, mailbox.name, lane) for lane in Lane]
        self._consumers[mailbox] = [_Consumer(queue, receive) for queue in queues]

    def leave(self, mailbox: Mailbox, delete: bool) -> None:
        with self._broker.sole_lock:
            waited = self._waiting.pop(mailbox.name, None)
        for consumer in self._consumers.pop(mailbox, []):
            consumer.stop()
        if delete and not waited:
            self._broker.delete(self._member, mailbox.name)
        with self._broker.sole_lock:
            listeners = self._broker.sole_listeners.get((self._member, mailbox.name), [])
            if self in listeners:
                listeners.remove(self)
            if listeners:
                listeners[0].take_over(mailbox.name)

    def keep_note(self, body: bytes) -> None:
        self._broker.notes[self._member] = body

    def note(self) -> bytes | None:
        return self._broker.notes.get(self._member)

    def publish(self, post: Post) -> None:
        if not self._closed:
            self._broker.route(post)

    def try_publish(self, post: Post) -> bool:
        self.publish(post)
        return True

    def close(self) -> None:
        self._closed = True
        for mailbox in list(self._consumers):
            self.leave(mailbox, delete=False)
