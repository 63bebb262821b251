"""A lock at the broker: being the one consumer of a queue, which ends with the connection.

One server refuses a second exclusive consumer at once, even under an alarm. A cluster cannot use that: such a queue
lives on one server, and calls to it hang while that is down. Nor an exclusive queue, which stays locked then. So there
the lock is a quorum queue with a single active consumer, and whoever is given a message from it knows that it has it.
"""

import threading
from collections.abc import Callable

import pika
from pika.adapters.thread_safe_connection import Channel
from pika.exceptions import ChannelClosedByBroker

_SINGLE_ACTIVE = {"x-queue-type": "quorum", "x-single-active-consumer": True, "x-max-length": 1}
_DELIVERY_SECONDS = 1.0  # A later delivery still counts, at the next try.


class Lock:
    def __init__(self, connection: pika.Connection, name: str, cluster: bool, seconds: float) -> None:
        """Each call to the broker may take `seconds`."""
        self._connection, self._name, self._cluster, self._seconds = connection, name, cluster, seconds
        self._channel: Channel | None = None
        self._delivered = threading.Event()

    def take(self, lost: Callable[[object], None] = lambda _: None) -> bool:
        """Try once. Returns False if another connection has the lock. `lost` is called if the broker takes it away."""
        return self._take_in_cluster(lost) if self._cluster else self._take_on_one_server(lost)

    def release(self, seconds: float) -> None:
        if self._channel:
            self._channel.abort(timeout=seconds)

    def _take_on_one_server(self, lost: Callable[[object], None]) -> bool:
        channel = self._open({"x-queue-type": "classic"}, lost)
        try:
            channel.basic_consume(self._name, lambda *_: None, auto_ack=True, exclusive=True, timeout=self._seconds)
        except ChannelClosedByBroker as error:
            if "exclusive use" in error.reply_text:
                return False
            raise
        return True

    def _take_in_cluster(self, lost: Callable[[object], None]) -> bool:
        if not (channel := self._channel):
            channel = self._open(_SINGLE_ACTIVE, lost)
            channel.exchange_declare(self._name, "fanout", durable=True, timeout=self._seconds)
            channel.queue_bind(self._name, self._name, timeout=self._seconds)
            channel.basic_consume(self._name, lambda *_: self._delivered.set(), auto_ack=True, timeout=self._seconds)
        channel.basic_publish(self._name, "", b"")
        return self._delivered.wait(_DELIVERY_SECONDS)

    def _open(self, arguments: dict[str, object], lost: Callable[[object], None]) -> Channel:
        self._channel = channel = self._connection.channel(timeout=self._seconds)
        channel.add_on_cancel_callback(lost)
        channel.queue_declare(self._name, durable=True, arguments=arguments, timeout=self._seconds)
        return channel
