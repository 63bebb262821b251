"""What nodes sign for each other in a secure sum. The researcher carries these, and cannot change them."""

from __future__ import annotations

from dataclasses import dataclass

from fedmq.shared.serde.messages.commands import Thresholds


@dataclass(frozen=True)
class Statement:
    """`context` is a digest of the session or the round that the `content` belongs to."""

    author: str
    context: bytes
    content: Offer | Receipt | Confirmation | SessionKey | CountsReceipt


@dataclass(frozen=True)
class Offer:
    """For each part of a secure round, the public key behind a node's pairs and the hash of its own seed.

    `least` is the fewest nodes that its owner lets a sum be of.
    """

    rows: int
    least: int
    keys: tuple[bytes, ...]
    seeds: tuple[bytes, ...]


@dataclass(frozen=True)
class Receipt:
    """A node has masked one part against these `members`, with the encoding and offers of which `terms` is a digest."""

    part: int
    members: tuple[str, ...]
    least: int
    terms: bytes


@dataclass(frozen=True)
class Confirmation:
    """The one set of `survivors` for which a node will help to unmask a part."""

    part: int
    members: tuple[str, ...]
    least: int
    survivors: tuple[str, ...]


@dataclass(frozen=True)
class SessionKey:
    """A node's key for a session of secure steps. The first node has `sealed` a common key for each of the others."""

    public: bytes
    thresholds: Thresholds
    terms: bytes
    sealed: dict[str, bytes]


@dataclass(frozen=True)
class CountsReceipt:
    """Vouches for masked counts with this `digest`, declared for a `question` after `known` others had been pooled.

    Only the author can read `own`, by which it tells that its counts are still the same.
    """

    call: int
    request: bytes
    question: bytes
    known: int
    digest: bytes
    own: bytes
