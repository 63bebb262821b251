"""The note that a member keeps at the broker: the one message of a queue that drops the older.

The queue is fed by an exchange of the member's own, not by `post`, so nobody else can write to it. It is a quorum
queue on any broker, since only those reach the disk before they confirm. A message is hidden from others while it is
being read, and one that was given up on may still arrive, so each call holds a lock, on a connection of its own.
"""

import queue
import time
from collections.abc import Iterator
from contextlib import contextmanager

import pika
from pika.adapters.thread_safe_connection import Channel

from fedmq.broker import topology
from fedmq.broker.endpoint import Endpoint
from fedmq.broker.locks import Lock
from fedmq.shared.errors import BrokerError

_SECONDS = 5
_RETURN_SECONDS = 0.3  # for the broker to put back a note whose reader was killed


def keep(endpoint: Endpoint, member: str, body: bytes) -> None:
    name = topology.note(member)
    confirms: queue.Queue[object] = queue.Queue()
    with _opened(endpoint, member) as channel:
        channel.exchange_declare(name, "fanout", durable=True)
        channel.queue_bind(name, name)
        channel.confirm_delivery(lambda frame: confirms.put(frame.method))
        channel.basic_publish(name, "", body, pika.BasicProperties(delivery_mode=pika.DeliveryMode.Persistent))
        try:
            confirm = confirms.get(timeout=_SECONDS)
        except queue.Empty:
            confirm = None
        if not isinstance(confirm, pika.spec.Basic.Ack):
            raise BrokerError(f"The broker did not confirm the note of {member}. It may be short of memory or disk.")


def read(endpoint: Endpoint, member: str) -> bytes | None:
    name = topology.note(member)
    with _opened(endpoint, member) as channel:
        delivery, _, body = channel.basic_get(name)
        if not delivery:
            time.sleep(_RETURN_SECONDS)
            delivery, _, body = channel.basic_get(name)
        if not delivery:
            return None
        channel.basic_nack(delivery.delivery_tag, requeue=True)
        for _ in _tries():  # The lock is kept until the next reader can see the note.
            if _declare(channel, name):
                break
        return bytes(body)


@contextmanager
def _opened(endpoint: Endpoint, member: str) -> Iterator[Channel]:
    with endpoint.connection(f"{member} note") as connection:
        lock = Lock(connection, topology.note_lock(member), endpoint.quorum, _SECONDS)
        if not any(lock.take() for _ in _tries()):
            raise BrokerError(f"Another connection of {member} is using its note at the broker.")
        channel = connection.channel()
        _declare(channel, topology.note(member))
        yield channel


def _declare(channel: Channel, name: str) -> int:
    """Make the queue if need be, and return how many messages are ready in it."""
    return channel.queue_declare(name, durable=True, arguments=topology.NOTE_ARGUMENTS).method.message_count or 0


def _tries() -> Iterator[None]:
    deadline = time.monotonic() + _SECONDS
    while time.monotonic() < deadline:
        yield
        time.sleep(0.05)
