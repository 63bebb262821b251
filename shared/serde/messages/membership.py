"""Who is in a federation."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from fedmq.shared.errors import require
from fedmq.shared.text import is_name


class Role(enum.IntEnum):
    NODE = 0
    RESEARCHER = 1


@dataclass(frozen=True)
class Card:
    """A member's public keys. A name that is admitted again gets the next generation."""

    name: str
    role: Role
    generation: int
    signing_key: bytes
    sealing_key: bytes

    def __post_init__(self) -> None:
        require(is_name(self.name), "A card has an invalid name.")
        require(len(self.signing_key) == len(self.sealing_key) == 32, "A card has an invalid key.")


@dataclass(frozen=True)
class Roster:
    """`brokers` is empty until the broker moves from the addresses that the federation was made with."""

    federation: str
    version: int
    members: tuple[Card, ...] = ()
    revoked: tuple[Card, ...] = ()
    brokers: tuple[str, ...] = ()
    former_brokers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Signed:
    body: bytes
    signature: bytes
