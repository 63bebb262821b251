"""A node of a federation, reached through the courier."""

import dataclasses
import secrets
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from fedmq.broker.parcels import MAX_PARCEL, Outgoing
from fedmq.researcher.client.attempts import FIRST_ATTEMPT
from fedmq.researcher.client.channel import Answer
from fedmq.researcher.client.client import Client
from fedmq.researcher.client.collection import APPROVAL_PENDING, Awaited, WaitPolicy
from fedmq.researcher.client.dispatch import Call
from fedmq.researcher.client.notices import Notices
from fedmq.researcher.remote.node import Node
from fedmq.researcher.remote.pointer import Location
from fedmq.researcher.remote.transport import Transport
from fedmq.shared.errors import FedmqError, GetNotPermittedError, RoundError
from fedmq.shared.objects import trees
from fedmq.shared.processes import scratch_folder
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import (
    Failure,
    ObjectRequestMessage,
    Received,
    Remote,
    Request,
    Returned,
    Role,
    Search,
    Ticket,
)

_FAREWELL_SECONDS = 2.0


class RemoteNode(Node):
    """Made by `federation[name]`."""

    def __init__(self, client: Client, name: str, peers: Callable[[str], Node]) -> None:
        super().__init__(CourierTransport(client, name, peers))
        self._client = client

    def release(self, number: int) -> None:
        """In a simulation, approve as the owner what `pointer.request` asked for."""
        self._client.owners.release(self.name, number)


class CourierTransport(Transport):
    """Carries each message to a node as a request on a channel of its own."""

    def __init__(self, client: Client, name: str, peers: Callable[[str], Node]) -> None:
        super().__init__(name, client.home.name)
        self._client, self._peers, self._channel = client, peers, client.new_channel()
        self.federation = id(client)
        self._cleanup = ExitStack()
        self._spool: Path | None = None

    def peer(self, name: str) -> Node | str:
        return self._peers(name) if name in self._client.membership.names(Role.NODE) else name

    def add_peer(self, other: Location) -> None:
        """Nothing needs remembering, since the federation's roster has every node."""

    def close(self) -> None:
        """Free what was dropped since the last command. What a pointer still holds stays until its lease ends."""
        with self._cleanup, suppress(FedmqError):
            if self._dropped:
                self.ask(Search((secrets.token_hex(8),)), _FAREWELL_SECONDS)

    def _exchange(self, remote: Remote, payload: object) -> tuple[object, Failure | None]:
        attached = []
        self._spool = self._spool or self._cleanup.enter_context(scratch_folder())
        if (inline := trees.inline(payload)) is None:
            path = self._spool / "payload"
            with path.open("wb") as file:
                bundle.write(file, payload)
            attached.append(Outgoing("payload", path, shared=False))
            path.unlink()
        ticket = Ticket(self._channel.mailbox.name, self._channel.next_number(), "objects")
        request = Request(ticket, FIRST_ATTEMPT, dataclasses.replace(remote, payload=inline))
        call = Call(request, [self.name], attached, self._spool, MAX_PARCEL)
        answer = self._answer_to(call, remote.timeout)
        returned, tree = answer.expect(Returned), answer.tree()
        if returned.is_kept and isinstance(remote.action, ObjectRequestMessage):
            with suppress(FedmqError):  # The node then keeps the value for longer, and the caller has it anyway.
                self._exchange(Remote(Received(remote.action.id), timeout=_FAREWELL_SECONDS), None)
        return tree, returned.failure

    def _answer_to(self, call: Call, timeout: float | None) -> Answer:
        notices, awaited = Notices(), dict[str, Awaited]()

        def watch(nodes: Mapping[str, Awaited], trouble: str | None) -> None:
            awaited.update(nodes)
            notices.watch(nodes, trouble)

        try:
            return self._channel.ask(call, WaitPolicy(timeout=timeout), watch)[self.name]
        except RoundError:
            if (own := awaited.get(self.name)) and own.state == APPROVAL_PENDING:
                raise GetNotPermittedError(f"{own.detail} {timeout:g} s have passed.", node=self.name) from None
            raise
