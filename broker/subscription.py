"""One mailbox, as a link listens to it over one set of connections.

The answer to a call arrives behind whatever the broker is delivering on that connection, which on a slow link takes
minutes. So the queues are declared on the connection for commands, which is seldom busy, and each lane is then opened
on a thread of its own, with no time limit. Heartbeats tell a dead connection from a slow one.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import pika
from pika.adapters.thread_safe_connection import Channel

from fedmq.broker import topology
from fedmq.broker.failures import FAILURES
from fedmq.broker.link import Lane, Mailbox
from fedmq.broker.locks import Lock

log = logging.getLogger(__name__)

_PREFETCH = {Lane.COMMAND: 32, Lane.BULK: 8}
_DECLARE_SECONDS = 300  # A cluster without a majority may never answer.
_LEAVE_SECONDS = 2  # What was asked still happens if nobody waits for the answer.


class Subscription:
    """Call `declare`, then `claim` until it succeeds, then `start`. Failures after that go to `fail`."""

    def __init__(
        self,
        member: str,
        mailbox: Mailbox,
        quorum: bool,
        connections: Mapping[Lane, pika.Connection],
        fail: Callable[[BaseException], None],
    ) -> None:
        self.mailbox = mailbox
        self.held_elsewhere = False  # whether another connection listens to this mailbox as sole
        self._member, self._connections, self._fail = member, connections, fail
        self._quorum = quorum
        self._lock = Lock(connections[Lane.COMMAND], topology.lock(member, mailbox.name), quorum, _DECLARE_SECONDS)
        self._control: Channel | None = None
        self._channels: list[Channel] = []
        self._readers: list[threading.Thread] = []
        self._over = threading.Event()

    @property
    def started(self) -> bool:
        return bool(self._readers)

    @property
    def broken(self) -> bool:
        return not all(channel.is_open for channel in self._channels)

    def declare(self) -> None:
        """Make both queues. They exist before either is read, since a message on one may bring one to the other."""
        self._control = channel = self._connections[Lane.COMMAND].channel(timeout=_DECLARE_SECONDS)
        arguments = topology.queue_arguments(self.mailbox, self._quorum)
        for lane in Lane:
            queue, key = self._queue(lane), topology.routing_key(self._member, self.mailbox.name, lane)
            channel.queue_declare(queue, durable=True, arguments=arguments, timeout=_DECLARE_SECONDS)
            channel.queue_bind(queue, topology.exchange(self._member), key, timeout=_DECLARE_SECONDS)

    def claim(self) -> bool:
        """Try to get the right to read the mailbox."""
        return not self.mailbox.sole or self._lock.take(self._on_cancel)

    def start(self, receive: Callable[[bytes], None]) -> None:
        for lane in Lane:
            reader = threading.Thread(target=self._read, args=[lane, receive], name=f"fedmq-{lane}", daemon=True)
            reader.start()
            self._readers.append(reader)

    def stop(self) -> None:
        """Pass nothing more on. What is already on its way goes back to the mailbox."""
        self._over.set()

    def leave(self, delete: bool) -> None:
        self.stop()
        for reader in self._readers:
            reader.join(_LEAVE_SECONDS)
        if not self._control:
            return
        if delete and not self.held_elsewhere:
            for lane in Lane:
                with suppress(*FAILURES):
                    self._control.queue_delete(self._queue(lane), timeout=_LEAVE_SECONDS)
        self._lock.release(_LEAVE_SECONDS)
        self._control.abort(timeout=_LEAVE_SECONDS)

    def _queue(self, lane: Lane) -> str:
        return topology.queue(self._member, self.mailbox.name, lane)

    def _read(self, lane: Lane, receive: Callable[[bytes], None]) -> None:
        def on_message(channel: Channel, method: Any, _properties: object, body: bytes) -> None:
            if self._over.is_set():
                return
            try:
                receive(body)
            except Exception:
                log.exception("Dropped a message that could not be handled.")
            with suppress(*FAILURES):
                channel.basic_ack(method.delivery_tag)

        try:
            channel = self._connections[lane].channel(timeout=None)
            self._channels.append(channel)
            channel.basic_qos(prefetch_count=_PREFETCH[lane], timeout=None)
            channel.add_on_cancel_callback(self._on_cancel)
            if not self._over.is_set():
                channel.basic_consume(self._queue(lane), on_message, timeout=None)
        except Exception as error:  # For a connection that was closed by force, pika raises a bare Exception.
            self._report(error)
            return
        self._over.wait()
        channel.abort(timeout=None)

    def _on_cancel(self, _frame: object) -> None:
        self._report(pika.exceptions.ConsumerCancelled("the broker took one of our queues away"))

    def _report(self, error: BaseException) -> None:
        if not self._over.is_set():
            self._fail(error)
