"""What the courier needs from a broker: mailboxes to listen on, and a way to publish to many at once.

A link promises little. It may lose, repeat or reorder a message, though it seldom does; the courier and those who
use it make up for that. `amqp` and `memory` are the two implementations, and one suite of tests holds for both.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

MAIN = "main"  # the mailbox that every member has from its admission on
ANOTHER_COPY = (
    "Another copy of this node is serving, so this one waits. Stop one of the two. "
    "If the other was just cut off, this one takes over within a minute."
)


class Lane(enum.StrEnum):
    """A mailbox is two queues, so that a command never waits behind weights."""

    COMMAND = "command"
    BULK = "bulk"


@dataclass(frozen=True)
class Mailbox:
    """One of our own mailboxes. The broker deletes it once nobody has listened for `lifetime` seconds.

    Of the links that listen to it as `sole`, one gets its messages. The others wait to take over, and say so in
    their `trouble`.
    """

    name: str = MAIN
    lifetime: int | None = None
    sole: bool = False


@dataclass(frozen=True)
class Post:
    """One body, for the mailbox of one name at each of several members.

    One with a `ttl` may be dropped after that many seconds, or when the broker restarts, so it need not reach a disk.
    """

    to: tuple[str, ...]
    mailbox: str
    lane: Lane
    body: bytes
    ttl: float | None = None


class Link(Protocol):
    @property
    def trouble(self) -> str | None:
        """Why messages are not flowing, in words for a person; None while they are."""

    @property
    def connections(self) -> int:
        """Grows when the link connects or takes a sole mailbox, before it delivers. Messages may have been lost."""

    def listen(self, mailbox: Mailbox, receive: Callable[[bytes], None]) -> None:
        """Pass each body to `receive`, on one thread per lane, and acknowledge it when that returns."""

    def leave(self, mailbox: Mailbox, delete: bool) -> None:
        """Stop listening. Unless deleted, the mailbox goes on collecting messages."""

    def publish(self, post: Post) -> None:
        """Send a post. It blocks while the broker is away or behind, and does nothing once the link is closed."""

    def try_publish(self, post: Post) -> bool:
        """Send a post only if that is sure not to block, and return whether it was sent."""

    def keep_note(self, body: bytes) -> None:
        """Replace this member's note at the broker. It never expires, and no other member can read or change it.

        Raises `BrokerError` unless the broker confirms it within a few seconds. It may have been stored all the same.
        """

    def note(self) -> bytes | None:
        """This member's latest note, or None if it has kept none. Raises `BrokerError` if the broker cannot tell."""

    def close(self) -> None:
        """Give the broker a moment to take what was published, then disconnect."""
