"""Pairwise masks, and the statements that nodes sign for each other. Secure rounds and secure steps share both.

Each node adds a mask for each other node, which that node subtracts, so the pairs cancel in the sum. In a round
that may lose nodes (Bonawitz et al. 2017) each also adds a mask of its own. What is left of those, the researcher
rebuilds from shares.
"""

import hashlib
import hmac
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedmq.shared.errors import ProtocolError
from fedmq.shared.privacy.randomness import Stream
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Confirmation, CountsReceipt, Offer, Receipt, SessionKey, Signed, Statement
from fedmq.shared.serde.tensors import Array
from fedmq.shared.trust import keys
from fedmq.shared.trust.membership import Membership

PARTS = 2  # sums in a round, each with secrets of its own: a small one that fixes the encoding, then the values
_PURPOSE = "secure sum statement"
_Content = TypeVar("_Content")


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

    def words(self, count: int) -> Array:
        """The mask alone, as signed words that wrap around."""
        return next(self.on_blocks(0, [np.zeros(count, np.uint64)])).view(np.int64)


def public_key(private: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def pairs(name: str, private: bytes, others: Mapping[str, bytes], terms: bytes) -> list[tuple[int, bytes]]:
    """What `name` adds for the nodes with these public keys. It cancels only for those that have the same `terms`."""
    key, found = X25519PrivateKey.from_private_bytes(private), []
    for other, public in others.items():
        if other != name:
            shared = key.exchange(X25519PublicKey.from_public_bytes(public))
            # With the names, since a node that stated another's key would make a third node's two masks cancel.
            info = b"fedmq pairwise mask" + _of_pair(name, other) + terms
            found.append((_sign(name, other), HKDF(SHA256(), 32, None, info).derive(shared)))
    return found


def own(seed: bytes, terms: bytes) -> bytes:
    """The seed of a node's own mask."""
    return hmac.digest(seed, terms, "sha256")


def standing_pairs(membership: Membership, cohort: Iterable[str], context: bytes) -> list[tuple[int, bytes]]:
    """Like `pairs`, from the keys on the members' cards, for a sum that comes before any exchange of keys."""
    name = membership.name
    others = (other for other in cohort if other != name)
    return [(_sign(name, other), membership.secret_with(other, _of_pair(name, other) + context)) for other in others]


def _of_pair(name: str, other: str) -> bytes:
    return f" {min(name, other)} {max(name, other)} ".encode()


def _sign(name: str, other: str) -> int:
    return 1 if name < other else -1


def digest(*parts: object) -> bytes:
    return hashlib.sha256(codec.encode_tree(parts)).digest()


def state(
    membership: Membership, context: bytes, content: Offer | Receipt | Confirmation | SessionKey | CountsReceipt
) -> Signed:
    return membership.sign(_PURPOSE, codec.encode(Statement(membership.name, context, content)))


def verified(
    membership: Membership, kind: type[_Content], statements: Iterable[Signed], context: bytes | None
) -> dict[str, _Content]:
    """What each node has stated, in name order. Statements of another kind or context are refused."""
    found: dict[str, _Content] = {}
    for signed in statements:
        statement = codec.decode(Statement, signed.body)
        card, content = membership.member(statement.author), statement.content
        fits = statement.author not in found and context in (None, statement.context)
        if not (card and fits and isinstance(content, kind)):
            raise ProtocolError(f"The nodes' {kind.__name__.lower()}s do not agree.")
        keys.verify(card.signing_key, _PURPOSE, signed.body, signed.signature)
        found[statement.author] = content
    return dict(sorted(found.items()))
