"""A node's part in a secure round (Bonawitz et al. 2017). It runs in the consumer, which signs and unseals.

The job that computes the update releases only an offer: public keys, and shares of their secrets sealed for the other
nodes. Three more jobs follow for each part: mask, confirm, unmask. Each has a ticket that the node dictates, and the
journal releases one reply for a ticket and refuses other content under it. That is why a mask is never used for two
values, why a node signs one set of survivors only, and why it never gives both kinds of share for one peer.
"""

import dataclasses
import hashlib
import secrets
from collections.abc import Mapping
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
from fedmq.shared.serde.tensors import Blocks
from fedmq.shared.trust.membership import Membership

_Content = TypeVar("_Content")


class Party:
    """`round` is the job whose update is to be summed."""

    def __init__(self, journal: Journal, membership: Membership, round: Job) -> None:
        assert round.request.secrecy
        self._journal, self._membership, self._round = journal, membership, round
        self._name, self._secrecy = membership.name, round.request.secrecy
        # Equal on all nodes only if all were asked the same thing, about the same weights and the same selection.
        request = codec.encode(dataclasses.replace(round.request, attempt=0, assignments={}))
        rows = codec.encode(round.assignment.preparation)
        self._context = masks.digest(round.researcher, request, rows, sorted(round.fingerprints.items()))

    def file(self, kind: str) -> Path:
        return Path(f"{self._journal.reply_file(self._round)}.{kind}")

    def patients(self) -> tuple[int, int]:
        """Those who trained, and those behind the update."""
        return self._load("secrets")["patients"]

    def offer(self, rows: int, least: int, patients: tuple[int, int]) -> None:
        """Write the round's reply, once the summand is in its file."""
        own, cohort = [secrets.token_bytes(32) for _ in range(2 * PARTS)], self._secrecy.cohort
        bundle.save(self.file("secrets"), {"own": own, "patients": patients})
        shares = zip(*(shamir.split(secret, len(cohort), self._secrecy.threshold) for secret in own), strict=True)
        sealed = {
            peer: self._membership.seal_for(peer, self._shares_of(self._name), b"".join(parts))
            for peer, parts in zip(cohort, shares, strict=True)
        }
        keys, seeds = tuple(map(masks.public_key, own[::2])), tuple(hashlib.sha256(s).digest() for s in own[1::2])
        statement = self._state(Offer(rows, least, keys, seeds))
        summand = Summand(**self._load("summand"))
        reply = {"statement": statement, "sealed": sealed, "layout": summand.layout, "trees": summand.trees}
        bundle.save(self._journal.reply_file(self._round), reply)

    def answer(self, command: Masking, least: int, out: BinaryIO) -> None:
        """`least` is the fewest nodes that the owner lets a sum be of."""
        step = {"mask": self._mask, "confirm": self._confirm, "unmask": self._unmask}[command.verb]
        try:
            bundle.write(out, step(command, least))
        except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise ProtocolError(f"A stage of a secure round is malformed ({type(error).__name__}).") from error

    def _mask(self, command: Masking, least: int) -> dict[str, object]:
        offers = self._verified(Offer, command)
        strictest = max(offer.least for offer in offers.values())
        _require_enough(len(offers), strictest, least)
        key, seed = self._load("secrets")["own"][2 * command.part :][:2]
        require(offers[self._name].keys[command.part] == masks.public_key(key), "This node's offer is not its own.")
        pairs = [masks.pair(self._name, key, n, o.keys[command.part]) for n, o in offers.items() if n != self._name]
        mask, summand = Mask([(1, seed), *pairs]), Summand(**self._load("summand"))
        vector: Mapping[str, object]
        if command.part == 0:
            vector = {"outline": next(mask.on_blocks(0, [summand.outline()]))}
        else:
            counts = {node: offer.rows if self._secrecy.weighted else 1 for node, offer in offers.items()}
            vector = _masked_tensors(summand, counts[self._name] / sum(counts.values()), command.encoding, mask)
        terms = masks.digest(command.encoding and vars(command.encoding), [vars(offer) for offer in offers.values()])
        return {"statement": self._state(Receipt(command.part, tuple(offers), strictest, terms)), "vector": vector}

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


def _masked_tensors(summand: Summand, share: float, agreed: Encoding | None, mask: Mask) -> dict[str, Blocks]:
    if not agreed or agreed.bits not in (16, 32, 64) or len(agreed.exponents) != len(summand.values):
        raise ProtocolError("The scales of a secure round do not fit its update.")
    dtype = np.dtype(f"u{agreed.bits // 8}")
    return {
        name: Blocks(dtype, flat.shape, mask.on_blocks(number, summand.quantised(number, share, agreed)))
        for number, (name, flat) in enumerate(summand.values.items())
    }


def _require_enough(nodes: int, strictest: int, own: int) -> None:
    """Any threshold of nodes can unmask a sum without the others, so each upholds the minimum of all."""
    if nodes < (least := max(strictest, own)):
        raise PolicyError(f"Only {nodes} nodes are left in this sum, and one has a min_secure_nodes of {least}.")
