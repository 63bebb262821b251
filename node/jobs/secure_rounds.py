"""A node's part in a secure round. It runs in the consumer, which signs and unseals.

The job that computes the update releases only an offer, with public keys that are made for the round.

Masks derive from those keys, and from a digest of the offers and the encoding. So the masks of nodes that were told
different things do not cancel, and not even a restored home uses a mask for two updates.

A round that needs all its nodes takes one more job, for the values. Its outline goes with the offer, under masks from
the members' standing keys.

A round that may lose nodes follows Bonawitz et al. 2017. The offer also has shares of its secrets, sealed for the other
nodes, and three more jobs follow for each part: mask, confirm, unmask.

Each job has a ticket that the node dictates, and the journal releases one reply for a ticket and refuses other content
under it. That is why a node signs one set of survivors only, and never gives both kinds of share for one peer.
"""

import dataclasses
import hashlib
import secrets
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from fedmq.node.state.journal import Job, Journal
from fedmq.shared.errors import PolicyError, ProtocolError, SessionLostError, require
from fedmq.shared.privacy.secure_sum import masks, shamir
from fedmq.shared.privacy.secure_sum.masks import PARTS, Mask
from fedmq.shared.privacy.secure_sum.summands import Summand
from fedmq.shared.serde import bundle, codec
from fedmq.shared.serde.checksums import Damaged
from fedmq.shared.serde.messages import Confirmation, Encoding, Masking, Offer, Receipt
from fedmq.shared.serde.tensors import Array, Blocks
from fedmq.shared.trust.membership import Membership

_Content = TypeVar("_Content")


class Party:
    """`round` is the job whose update is to be summed."""

    def __init__(self, journal: Journal, membership: Membership, round: Job) -> None:
        assert round.request.secrecy
        self._journal, self._membership, self._round = journal, membership, round
        self._name, self._secrecy = membership.name, round.request.secrecy

    @cached_property
    def _context(self) -> bytes:
        """Equal on all nodes only if all were asked the same thing, about the same weights and the same selection."""
        round = self._round
        request = codec.encode(dataclasses.replace(round.request, attempt=0, assignments={}))
        rows = codec.encode(round.assignment.preparation)
        return masks.digest(round.researcher, request, rows, sorted(round.fingerprints.items()))

    @cached_property
    def _secrets(self) -> dict[str, Any]:
        return self._load("secrets")

    def file(self, kind: str) -> Path:
        return Path(f"{self._journal.reply_file(self._round)}.{kind}")

    def patients(self) -> tuple[int, int]:
        """Those who trained, and those behind the update."""
        return self._secrets["patients"]

    def offer(self, rows: int, least: int, patients: tuple[int, int]) -> None:
        """Write the round's reply, once the summand is in its file."""
        own, summand = [secrets.token_bytes(32) for _ in range(2 * PARTS)], Summand(**self._load("summand"))
        bundle.save(self.file("secrets"), {"own": own, "patients": patients})
        keys, seeds = tuple(map(masks.public_key, own[::2])), tuple(hashlib.sha256(s).digest() for s in own[1::2])
        statement = self._state(Offer(rows, least, keys, seeds))
        reply = {"statement": statement, "sizes": summand.sizes, "trees": summand.trees}
        if self._secrecy.needs_all:
            mask = Mask(masks.standing_pairs(self._membership, self._secrecy.cohort, self._context))
            reply["outline"] = self._outline(summand, mask)
        else:
            reply["sealed"] = self._sealed_shares(own)
        bundle.save(self._journal.reply_file(self._round), reply)

    def answer(self, command: Masking, least: int, out: BinaryIO) -> None:
        """`least` is the fewest nodes that the owner lets a sum be of."""
        is_of_values = (command.verb, command.part) == ("mask", 1)
        require(is_of_values or not self._secrecy.needs_all, "A secure sum of all its nodes has no such stage.")
        step = {"mask": self._mask, "confirm": self._confirm, "unmask": self._unmask}[command.verb]
        try:
            bundle.write(out, step(command, least))
        except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise ProtocolError(f"A stage of a secure round is malformed ({type(error).__name__}).") from error

    def _sealed_shares(self, own: list[bytes]) -> dict[str, bytes]:
        cohort = self._secrecy.cohort
        shares = zip(*(shamir.split(secret, len(cohort), self._secrecy.threshold) for secret in own), strict=True)
        return {
            peer: self._membership.seal_for(peer, self._shares_of(self._name), b"".join(parts))
            for peer, parts in zip(cohort, shares, strict=True)
        }

    def _outline(self, summand: Summand, mask: Mask) -> Array:
        """Its random words follow from the round, so a restored home sends the same bytes for the same update."""
        seed = self._membership.secret_with(self._name, self._context)
        return next(mask.on_blocks(0, [summand.outline(seed)]))

    def _mask(self, command: Masking, least: int) -> dict[str, object]:
        offers = self._verified(Offer, command)
        strictest = max(offer.least for offer in offers.values())
        _require_enough(len(offers), strictest, least)
        key, seed = self._secrets["own"][2 * command.part :][:2]
        keys = {node: offer.keys[command.part] for node, offer in offers.items()}
        require(keys[self._name] == masks.public_key(key), "This node's offer is not its own.")
        terms = masks.digest(
            command.encoding and codec.encode(command.encoding), list(map(codec.encode, offers.values()))
        )
        summand, pairs = Summand(**self._load("summand")), masks.pairs(self._name, key, keys, terms)
        if self._secrecy.needs_all:
            return {"vector": self._values(summand, offers, command.encoding, Mask(pairs))}
        mask = Mask([(1, masks.own(seed, terms)), *pairs])
        vector: Mapping[str, object]
        if command.part == 0:
            vector = {"outline": self._outline(summand, mask)}
        else:
            vector = self._values(summand, offers, command.encoding, mask)
        return {"statement": self._state(Receipt(command.part, tuple(offers), strictest, terms)), "vector": vector}

    def _values(
        self, summand: Summand, offers: Mapping[str, Offer], agreed: Encoding | None, mask: Mask
    ) -> dict[str, Blocks]:
        if not agreed:
            raise ProtocolError("A secure round lacks its scales.")
        counts = {node: offer.rows if self._secrecy.weighted else 1 for node, offer in offers.items()}
        quantised = summand.quantised(counts[self._name] / sum(counts.values()), agreed)
        dtype = np.dtype(f"u{agreed.bits // 8}")
        return {
            name: Blocks(dtype, summand.values[name].shape, mask.on_blocks(number, blocks))
            for number, (name, blocks) in enumerate(quantised.items())
        }

    def _confirm(self, command: Masking, least: int) -> dict[str, object]:
        """Every survivor must have masked against the same nodes, or their masks would not hide each other."""
        receipts = self._verified(Receipt, command)
        own = receipts[self._name]
        require(own.part == command.part and set(receipts.values()) == {own}, "The nodes' receipts do not agree.")
        _require_enough(len(receipts), own.least, least)
        return {"statement": self._state(Confirmation(own.part, own.members, own.least, tuple(receipts)))}

    def _unmask(self, command: Masking, least: int) -> dict[str, object]:
        """A threshold of nodes has signed this set. Another would need 2t - n of them to sign a second time."""
        confirmations = self._verified(Confirmation, command)
        [agreed] = set(confirmations.values())
        signed_by_survivors = confirmations.keys() <= set(agreed.survivors)
        require(agreed.part == command.part and signed_by_survivors, "The confirmations do not agree.")
        _require_enough(len(agreed.survivors), agreed.least, least)
        shares = {}
        for peer in agreed.members:
            plain = self._membership.unseal(self._shares_of(peer), command.shares[peer].by_recipient[self._name])
            shares[peer] = plain[(2 * agreed.part + (peer in agreed.survivors)) * shamir.SIZE :][: shamir.SIZE]
        return {"shares": shares}

    def _verified(self, kind: type[_Content], command: Masking) -> dict[str, _Content]:
        stated = masks.verified(self._membership, kind, command.statements, self._context)
        enough = len(stated) >= self._secrecy.threshold and stated.keys() <= set(self._secrecy.cohort)
        needed = f"the {kind.__name__.lower()}s of {self._secrecy.threshold} nodes"
        require(enough, f"A secure sum needs {needed} of its cohort.")
        return stated

    def _state(self, content: Offer | Receipt | Confirmation) -> tuple[bytes, bytes]:
        signed = masks.state(self._membership, self._context, content)
        return signed.body, signed.signature

    def _shares_of(self, owner: str) -> bytes:
        return masks.digest("shares", self._context, owner)

    def _load(self, kind: str) -> Any:
        try:
            return bundle.load(self.file(kind), allow_torch=False)
        except (FileNotFoundError, Damaged):
            raise SessionLostError("This node no longer has its part of this secure sum. Run it again.") from None


def _require_enough(nodes: int, strictest: int, own: int) -> None:
    """Any threshold of nodes can unmask a sum without the others, so each upholds the minimum of all."""
    if nodes < (least := max(strictest, own)):
        raise PolicyError(f"Only {nodes} nodes are left in this sum, and one has a min_secure_nodes of {least}.")
