"""What the courier needs from a broker: mailboxes to listen on, and a way to publish to many at once.

A link promises little. It may lose, repeat or reorder a message, though it seldom does; the courier and those who
use it make up for that. `amqp` and `memory` are the two implementations, and one suite of tests holds for both.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

MAIN = "main"  # the mailbox that every member has from its admission on


class Lane(enum.StrEnum):
    """A mailbox is two queues, so that a command never waits behind weights."""

    COMMAND = "command"
    BULK = "bulk"


@dataclass(frozen=True)
class Mailbox:
    """One of our own mailboxes. The broker deletes it once nobody has listened for `lifetime` seconds."""

    name: str = MAIN
    lifetime: int | None = None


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
        """How often the link has connected. When this grows, messages may have been lost."""

    def listen(self, mailbox: Mailbox, receive: Callable[[bytes], None]) -> None:
        """Pass each body to `receive`, on one thread per lane, and acknowledge it when that returns."""

    def leave(self, mailbox: Mailbox, delete: bool) -> None:
        """Stop listening. Unless deleted, the mailbox goes on collecting messages."""

    def publish(self, post: Post) -> None:
        """Send a post. It blocks while the broker is away or behind, and does nothing once the link is closed."""

    def close(self) -> None:
        """Give the broker a moment to take what was published, then disconnect."""
