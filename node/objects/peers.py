"""Requesting an object from another node. It comes through the broker, and never passes the researcher."""

import itertools
import queue
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fedmq.broker.courier import Courier, Mail
from fedmq.broker.link import MAIN
from fedmq.shared.errors import OperationError, require
from fedmq.shared.serde.messages import Failure, ObjectRequestMessage, Remote, Reply, Request, Returned, Status, Ticket

_STEP = "pull"
_REMINDER_SECONDS, _SILENT_SECONDS = 1.0, 60.0


class Peers:
    """One request at a time, since the courier follows one transfer from each mailbox."""

    def __init__(self, courier: Courier) -> None:
        self._courier, self._client, self._numbers = courier, f"pull-{secrets.token_hex(8)}", itertools.count(1)
        self._turn, self._closed, self._most = threading.Lock(), False, 0
        self._open: tuple[str, Ticket] | None = None
        self._arrived: queue.Queue[tuple[Mail, Path | None]] = queue.Queue()

    @staticmethod
    def concerns(mail: Mail) -> bool:
        return isinstance(mail.message, Reply | Status) and mail.message.ticket.step == _STEP

    def wants(self, mail: Mail) -> bool:
        assert isinstance(mail.message, Reply | Status)
        small = len(mail.parcels) <= 1 and all(parcel.size <= self._most for parcel in mail.parcels)
        if not small:
            self._arrived.put((Mail(mail.sender, "", 0, Reply(mail.message.ticket, 0, _TOO_LARGE), ()), None))
        return small and self._open == (mail.sender.name, mail.message.ticket)

    def deliver(self, mail: Mail, file: Path | None) -> None:
        self._arrived.put((mail, file))

    def close(self) -> None:
        self._closed = True

    def request(
        self, node: str, message: ObjectRequestMessage, most: int, working: Callable[[], None]
    ) -> tuple[bytes | None, Path | None]:
        """The other node's reply, as bytes or as a file of at most `most` bytes."""
        with self._turn:
            request = Request(Ticket(self._client, next(self._numbers), _STEP), 0, Remote(message))
            self._open, self._most = (node, request.ticket), most
            try:
                reply, file = self._await(node, request, working)
            finally:
                self._open = None
        require(isinstance(reply.result, Returned | Failure), f"{node} sent something other than an object.")
        if failure := reply.result.failure if isinstance(reply.result, Returned) else reply.result:
            assert isinstance(failure, Failure)
            raise failure.error(node)
        assert isinstance(reply.result, Returned)
        return reply.result.payload, file

    def _await(self, node: str, request: Request, working: Callable[[], None]) -> tuple[Reply, Path | None]:
        heard, reminded = time.monotonic(), 0.0
        while not self._closed and time.monotonic() - heard < _SILENT_SECONDS:
            heard = max(heard, self._courier.last_chunk.get(node, 0.0))
            if time.monotonic() - max(reminded, self._courier.last_chunk.get(node, 0.0)) >= _REMINDER_SECONDS:
                self._courier.send([node], MAIN, request, ttl=_SILENT_SECONDS)
                reminded = time.monotonic()
            with suppress(queue.Empty):
                mail, file = self._arrived.get(timeout=_REMINDER_SECONDS)
                assert isinstance(mail.message, Reply | Status)
                if (mail.sender.name, mail.message.ticket) == self._open:
                    if isinstance(mail.message, Reply):
                        return mail.message, file
                    heard = time.monotonic()
                elif file:
                    file.unlink(missing_ok=True)
            working()
        raise OperationError(f"{node} has not answered for {_SILENT_SECONDS:.0f} s. The object is still there.")


_TOO_LARGE = Failure("PolicyError", "The object is larger than the receiving node's max_objects_mib.")
