"""The masks of Bonawitz et al. 2017, and the signed statements by which nodes agree on who took part.

Each node adds a mask of its own, and one for each other node, which that node subtracts. The pairs cancel in the sum.
What is left, the researcher rebuilds from shares: a survivor's own seed, or the key behind a dropout's pairs.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedmq.shared.errors import require
from fedmq.shared.privacy.randomness import Stream
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Signed
from fedmq.shared.serde.tensors import Array
from fedmq.shared.trust import keys
from fedmq.shared.trust.membership import Membership

PARTS = 2  # sums for each question, each with secrets of its own: a small one that fixes the encoding, then the values


@dataclass(frozen=True)
class Offer:
    """For each part, the public key behind a node's pairs and the hash of its own seed.

    `least` is the fewest nodes that its owner lets a sum be of.
    """

    rows: int
    least: int
    keys: tuple[bytes, ...]
    seeds: tuple[bytes, ...]


@dataclass(frozen=True)
class Mask:
    """Seeds, each with the sign that its stream is added with."""

    terms: Sequence[tuple[int, bytes]]

    def on_blocks(self, number: int, blocks: Iterable[Array]) -> Iterator[Array]:
        """Changes unsigned blocks in place. Each tensor has a `number` of its own, and so streams of its own."""
        streams = [(np.add if sign > 0 else np.subtract, Stream(seed, number)) for sign, seed in self.terms]
        for block in blocks:
            for apply, stream in streams:
                apply(block, stream.words(block.size, block.dtype), out=block)
            yield block

    def on_integer(self, value: int, size: int) -> int:
        """Modulo 256 ** size."""
        for sign, seed in self.terms:
            value += sign * int.from_bytes(Stream(seed).words(size, np.uint8).data, "little")
        return value & (1 << 8 * size) - 1


def public_key(private: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def pair(name: str, private: bytes, other: str, public: bytes) -> tuple[int, bytes]:
    """The term that `name` adds for `other`."""
    shared = X25519PrivateKey.from_private_bytes(private).exchange(X25519PublicKey.from_public_bytes(public))
    return 1 if name < other else -1, HKDF(SHA256(), 32, None, b"fedmq pairwise mask").derive(shared)


def digest(*parts: Any) -> bytes:
    return hashlib.sha256(codec.encode_tree(parts)).digest()


def state(membership: Membership, kind: str, session: bytes, content: Any) -> Signed:
    return membership.sign(f"secure {kind}", codec.encode_tree((membership.name, session, content)))


def verified(membership: Membership, kind: str, statements: Iterable[Signed], session: bytes | None) -> dict[str, Any]:
    """What each node has stated, in name order. Statements of another session are refused."""
    found = {}
    for statement in statements:
        author, of_session, content = codec.decode_tree(statement.body)
        card = membership.member(author)
        require(card and author not in found and session in (None, of_session), f"The nodes' {kind}s do not agree.")
        assert card
        keys.verify(card.signing_key, f"secure {kind}", statement.body, statement.signature)
        found[author] = content
    return dict(sorted(found.items()))
