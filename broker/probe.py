"""One connection that tries what a member needs of the broker, step by step, for `fedmq doctor`."""

import queue
from contextlib import suppress
from datetime import datetime

import pika

from fedmq.broker import topology
from fedmq.broker.address import Address
from fedmq.broker.endpoint import Endpoint
from fedmq.broker.failures import FAILURES, explain
from fedmq.broker.link import Lane, Mailbox
from fedmq.shared.errors import BrokerError

_SECONDS = 5


class Probe:
    def __init__(self, endpoint: Endpoint, address: Address, member: str) -> None:
        self._address, self._member, self._quorum = address, member, endpoint.quorum
        self._connection = endpoint.connect(address, f"{member} doctor")
        # pika's thread-safe connection does not pass on what the server says of itself.
        properties = self._connection._connection.server_properties  # noqa: SLF001
        self.version = str((properties or {}).get("version", "unknown"))

    def close(self) -> None:
        self._connection.abort(timeout=2)

    def round_trip(self, mailbox: str) -> datetime:
        """Send ourselves a message through a new mailbox, and return the broker's time.

        The message expires in one queue and is passed on to the other. Every RabbitMQ writes on it when that was.
        """
        first, second = (topology.queue(self._member, mailbox, lane) for lane in Lane)
        first_key, second_key = (topology.routing_key(self._member, mailbox, lane) for lane in Lane)
        onward = {"x-message-ttl": 0, "x-dead-letter-exchange": topology.POST, "x-dead-letter-routing-key": second_key}
        stamps: queue.Queue[datetime] = queue.Queue()
        try:
            channel = self._connection.channel()
            channel.queue_declare(first, exclusive=True, arguments={"x-queue-type": "classic", **onward})
            arguments = topology.queue_arguments(Mailbox(mailbox, lifetime=60), self._quorum)
            channel.queue_declare(second, durable=True, arguments=arguments)
            for name, key in ((first, first_key), (second, second_key)):
                channel.queue_bind(name, topology.exchange(self._member), key)
            channel.basic_consume(second, lambda *got: stamps.put(got[2].headers["x-death"][0]["time"]), auto_ack=True)
            channel.basic_publish(topology.POST, "", b"", pika.BasicProperties(headers={"BCC": [first_key]}))
            stamp = stamps.get(timeout=_SECONDS)
            channel.queue_delete(second)
        except FAILURES as error:
            raise BrokerError(explain(error, self._address)) from error
        except queue.Empty:
            raise BrokerError(
                "A message to ourselves did not arrive. Ask the administrator whether the broker is short of memory "
                "or disk, and whether it has the federation's current definitions."
            ) from None
        return stamp

    def overreaches(self) -> bool:
        """Whether this login may make a queue that is not its own."""
        with suppress(*FAILURES):
            self._connection.channel().queue_declare(f"not.{self._member}", exclusive=True)
            return True
        return False
