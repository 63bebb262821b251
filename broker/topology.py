"""The exchanges, queues and permissions of a federation, by name and as RabbitMQ definitions.

Everyone publishes to `post`. It feeds `to.MEMBER`, from which only that member may bind its queues, so nobody can
read, purge or divert another's mail.
"""

from collections.abc import Iterable
from typing import Any

from fedmq.broker.link import MAIN, Lane, Mailbox
from fedmq.shared.serde.messages import Card, Roster

VHOST = "fedmq"
POST = "post"
AUTHORITY_LOGIN = "authority"  # A member's login has a dot, so none can be this.

_NOTHING = "^$"  # a permission's pattern that matches no name
_UNREAD_DAYS = 7  # Whoever still wants an answer after that long asks again anyway.
# The default of 20 deletes what a flaky link keeps returning, and -1 means "none allowed" to RabbitMQ 3.10.
_DELIVERY_LIMIT = 1_000_000

NOTE_ARGUMENTS = {"x-queue-type": "quorum", "x-max-length": 1, "x-delivery-limit": 2**31 - 1}


def login(card: Card) -> str:
    """A member's user name on the broker. It has the key generation, so a readmitted name's old certificate is void."""
    return f"{card.name}.{card.generation}"


def exchange(member: str) -> str:
    return f"to.{member}"


def routing_key(member: str, mailbox: str, lane: Lane) -> str:
    return f"{member}.{mailbox}.{lane}"


def queue(member: str, mailbox: str, lane: Lane) -> str:
    return f"in.{routing_key(member, mailbox, lane)}"


def lock(member: str, mailbox: str) -> str:
    """The name of the lock of whoever listens to this mailbox as sole."""
    return f"in.{member}.{mailbox}.lock"


def note(member: str) -> str:
    """The name of the queue that holds a member's note, and of the exchange that feeds it."""
    return f"in.{member}.note"


def note_lock(member: str) -> str:
    return f"in.{member}.note-lock"


def queue_arguments(mailbox: Mailbox, quorum: bool) -> dict[str, str | int]:
    arguments: dict[str, str | int] = {"x-queue-type": "quorum" if quorum else "classic"}
    arguments["x-message-ttl"] = _UNREAD_DAYS * 86_400_000
    if quorum:
        arguments["x-delivery-limit"] = _DELIVERY_LIMIT
    if mailbox.lifetime:
        arguments["x-expires"] = mailbox.lifetime * 1000
    return arguments


def routes(members: Iterable[str], quorum: bool) -> dict[str, list[dict[str, Any]]]:
    """The exchanges, standing mailboxes and bindings of these members."""
    durable = {"vhost": VHOST, "durable": True, "auto_delete": False, "arguments": {}}
    exchanges = [{**durable, "name": POST, "type": "topic", "internal": False}]
    queues, bindings = [], []
    for member in members:
        exchanges.append({**durable, "name": exchange(member), "type": "topic", "internal": True})
        bindings.append(_binding(POST, "exchange", exchange(member), f"{member}.#"))
        for lane in Lane:
            name = queue(member, MAIN, lane)
            queues.append({**durable, "name": name, "arguments": queue_arguments(Mailbox(), quorum)})
            bindings.append(_binding(exchange(member), "queue", name, routing_key(member, MAIN, lane)))
    return {"exchanges": exchanges, "queues": queues, "bindings": bindings}


def definitions(roster: Roster, quorum: bool) -> dict[str, object]:
    """What `rabbitmqctl import_definitions` takes.

    An import never deletes, so a revoked login stays in it, with no rights and no connections allowed. A member's
    entry says nothing of that limit, so the import of an older file does not lift it.
    """
    users = [_user(AUTHORITY_LOGIN), *(_user(login(card)) for card in roster.members)]
    permissions = [_permission(AUTHORITY_LOGIN, configure=_NOTHING, write=f"^{POST}$", read=_NOTHING)]
    for card in roster.members:
        own = rf"in\.{card.name}\."
        permissions.append(
            _permission(login(card), configure=f"^{own}", write=f"^({POST}$|{own})", read=rf"^(to\.{card.name}$|{own})")
        )
    for card in roster.revoked:
        users.append({**_user(login(card)), "limits": {"max-connections": 0}})
        permissions.append(_permission(login(card), configure=_NOTHING, write=_NOTHING, read=_NOTHING))
    names = [card.name for card in roster.members]
    return {"vhosts": [{"name": VHOST}], "users": users, "permissions": permissions, **routes(names, quorum)}


def _user(name: str) -> dict[str, object]:
    return {"name": name, "password_hash": "", "hashing_algorithm": "rabbit_password_hashing_sha256", "tags": []}


def _permission(user: str, configure: str, write: str, read: str) -> dict[str, str]:
    return {"user": user, "vhost": VHOST, "configure": configure, "write": write, "read": read}


def _binding(source: str, kind: str, destination: str, key: str) -> dict[str, object]:
    where = {"vhost": VHOST, "source": source, "destination_type": kind, "destination": destination}
    return {**where, "routing_key": key, "arguments": {}}
