"""What wraps a message on its way through the broker."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from fedmq.shared.errors import require
from fedmq.shared.serde.messages.commands import Request, Ticket
from fedmq.shared.serde.messages.membership import Signed
from fedmq.shared.serde.messages.replies import Reply, Status
from fedmq.shared.text import is_name


@dataclass(frozen=True)
class Frame:
    """One AMQP body. It carries the roster when a recipient may hold an older one."""

    version: int
    body: Letter | Chunk | None = None
    roster: Signed | None = None


@dataclass(frozen=True)
class Letter:
    """A `Header` in the clear and a `Content` encrypted, under one signature."""

    header: bytes
    ciphertext: bytes
    signature: bytes


@dataclass(frozen=True)
class Header:
    """`keys` holds the letter's key, wrapped for each recipient. `sent` orders the letters of one courier."""

    federation: str
    roster_version: int
    sender: str
    generation: int
    reply_to: str
    mailbox: str
    keys: dict[str, bytes]
    sent: int

    def __post_init__(self) -> None:
        require(all(map(is_name, (self.sender, self.reply_to, self.mailbox))), "A header has an invalid name.")


@dataclass(frozen=True)
class Content:
    message: Message | Envelope
    parcels: tuple[Parcel, ...] = ()

    def __post_init__(self) -> None:
        # Or one file could be stored under another's fingerprint, to which the masks of a secure sum are bound.
        labels, ids = {parcel.label for parcel in self.parcels}, {parcel.id for parcel in self.parcels}
        require(len(labels) == len(ids) == len(self.parcels), "A letter has two parcels with one label or id.")


@dataclass(frozen=True)
class Envelope:
    """An encoded `Request`, which only a member of the same `protocol` may decode.

    Any other would drop the fields that it does not know, and so answer another question.
    """

    ticket: Ticket
    protocol: int
    request: bytes


@dataclass(frozen=True)
class Parcel:
    """A file that goes with a letter: `inline`, in chunks that follow, or to be asked for by whoever lacks it.

    `digests` is the SHA-256 of each chunk's plaintext, end to end. A parcel for one reader needs none.
    """

    label: str
    id: bytes
    size: int
    key: bytes
    digests: bytes = b""
    follows: bool = False
    inline: bytes | None = None

    def __post_init__(self) -> None:
        require(is_name(self.label) and len(self.id) == 16 and len(self.key) == 32, "A parcel is malformed.")

    @property
    def fingerprint(self) -> str:
        """Names the content, whatever key it travels under."""
        return hashlib.sha256(self.digests or self.id).hexdigest()


@dataclass(frozen=True)
class Chunk:
    parcel: bytes
    index: int
    ciphertext: bytes


@dataclass(frozen=True)
class Want:
    """The chunks that were still missing when the letter sent at `prompted` arrived."""

    parcel: bytes
    indices: tuple[int, ...]
    prompted: int


Message = Request | Reply | Status | Want
