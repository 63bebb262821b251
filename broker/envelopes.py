"""Keeps requests from members of another protocol.

A ping and a search travel bare, since they mean the same in every release. Every other request travels in an envelope
that names its protocol. One that does not match is answered with a status, so its work waits for the upgrade.
"""

from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Envelope, Message, Phase, Ping, Request, Search, Status
from fedmq.shared.versions import PROTOCOL, UNSTATED_PROTOCOL, who_must_upgrade


def wrap(message: Message) -> Message | Envelope:
    if isinstance(message, Request) and not is_timeless(message):
        return Envelope(message.ticket, PROTOCOL, codec.encode(message))
    return message


def mismatch(message: Message | Envelope) -> Status | None:
    """The answer to a request of another protocol."""
    if isinstance(message, Envelope):
        theirs = message.protocol
    elif isinstance(message, Request) and not is_timeless(message):
        theirs = UNSTATED_PROTOCOL
    else:
        return None
    if theirs == PROTOCOL:
        return None
    return Status(message.ticket, Phase.BLOCKED, who_must_upgrade(node=PROTOCOL, researcher=theirs))


def unwrap(message: Message | Envelope) -> Message:
    return codec.decode(Request, message.request) if isinstance(message, Envelope) else message


def is_timeless(request: Request) -> bool:
    return isinstance(request.command, Ping | Search)
