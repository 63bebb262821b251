"""A node's part in a secure sum. It runs in the consumer, because it signs and unseals.

The job that computes the values releases only an offer: public keys, and shares of their secrets sealed for the other
nodes. Three more jobs follow for each part: mask, confirm, unmask. Each has a ticket that the node dictates, and the
journal releases one reply for a ticket and refuses other content under it. That is why a mask is never used for two
values, why a node signs one set of survivors only, and why it never gives both kinds of share for one peer.
"""

import dataclasses
import hashlib
import secrets
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fedmq.node.state.journal import Entry, Journal
from fedmq.shared.errors import PolicyError, ProtocolError, RoundError, require
from fedmq.shared.privacy.secure_sum import masks, shamir, summands
from fedmq.shared.privacy.secure_sum.masks import PARTS, Mask, Offer
from fedmq.shared.serde import bundle, codec
from fedmq.shared.serde.messages import Masking, Signed
from fedmq.shared.serde.tensors import Blocks
from fedmq.shared.trust.membership import Membership


class Party:
    """`origin` is the job whose result is to be summed."""

    def __init__(self, journal: Journal, membership: Membership, origin: Entry) -> None:
        assert origin.request.secrecy
        self._journal, self._membership, self._origin = journal, membership, origin
        self._name, self._secrecy = membership.name, origin.request.secrecy
        # Equal on all nodes only if all were asked the same thing, about the same weights and the same selection.
        question = codec.encode(dataclasses.replace(origin.request, attempt=0, assignments={}))
        where = [codec.encode(criterion) for criterion in origin.assignment.where]
        self._session = masks.digest(origin.researcher, question, where, sorted(origin.blobs.items()))

    def file(self, kind: str) -> Path:
        return Path(f"{self._journal.reply_file(self._origin)}.{kind}")

    def offer(self, rows: int, least: int) -> None:
        """Write the origin's reply, once the summand is in its file."""
        own, cohort = [secrets.token_bytes(32) for _ in range(2 * PARTS)], self._secrecy.cohort
        bundle.save(self.file("secrets"), own)
        shares = zip(*(shamir.split(secret, len(cohort), self._secrecy.threshold) for secret in own), strict=True)
        sealed = {
            peer: self._membership.seal_for(peer, self._context(self._name), b"".join(parts))
            for peer, parts in zip(cohort, shares, strict=True)
        }
        offer = Offer(
            rows, least, tuple(map(masks.public_key, own[::2])), tuple(hashlib.sha256(s).digest() for s in own[1::2])
        )
        layout = self._load("summand")["layout"]
        reply = {"statement": self._state("offer", dataclasses.astuple(offer)), "sealed": sealed, "layout": layout}
        bundle.save(self._journal.reply_file(self._origin), reply)

    def answer(self, command: Masking, least: int, out: BinaryIO) -> None:
        """`least` is the fewest nodes that the owner lets a sum be of."""
        step = {"mask": self._mask, "confirm": self._confirm, "unmask": self._unmask}[command.verb]
        try:
            bundle.write(out, step(command, least))
        except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise ProtocolError(f"A step of a secure sum is malformed ({type(error).__name__}).") from error

    def _mask(self, command: Masking, least: int) -> dict[str, Any]:
        offers = {node: Offer(*content) for node, content in self._verified("offer", command).items()}
        strictest = max(offer.least for offer in offers.values())
        _require_enough(len(offers), strictest, least)
        key, seed = self._load("secrets")[2 * command.part :][:2]
        require(offers[self._name].keys[command.part] == masks.public_key(key), "This node's offer is not its own.")
        pairs = [masks.pair(self._name, key, n, o.keys[command.part]) for n, o in offers.items() if n != self._name]
        mask, summand = Mask([(1, seed), *pairs]), self._load("summand")
        if command.part == 0:
            vector: Any = {"outline": next(mask.on_blocks(0, [summands.outline(summand)]))}
        elif "dense" in summand["layout"]:
            counts = {node: offer.rows if self._secrecy.weighted else 1 for node, offer in offers.items()}
            vector = _masked_tensors(summand, counts[self._name] / sum(counts.values()), command.terms, mask)
        else:
            plain = summands.packed(summand, command.terms)
            masked = mask.on_integer(int.from_bytes(plain, "little"), len(plain))
            vector = {"exact": np.frombuffer(masked.to_bytes(len(plain), "little"), np.uint8)}
        terms = masks.digest(command.terms, [vars(offer) for offer in offers.values()])
        receipt = (command.part, tuple(offers), strictest, terms)
        return {"statement": self._state("receipt", receipt), "vector": vector}

    def _confirm(self, command: Masking, least: int) -> dict[str, Any]:
        """Every survivor must have masked against the same nodes, or their masks would not hide each other."""
        receipts = self._verified("receipt", command)
        part, members, strictest, _ = own = receipts[self._name]
        require(part == command.part and set(receipts.values()) == {own}, "The nodes' receipts do not agree.")
        _require_enough(len(receipts), strictest, least)
        return {"statement": self._state("confirmation", (part, members, strictest, tuple(receipts)))}

    def _unmask(self, command: Masking, least: int) -> dict[str, Any]:
        """A threshold of nodes has signed this set. Another would need 2t - n of them to sign a second time."""
        confirmations = self._verified("confirmation", command)
        [(part, members, strictest, survivors)] = set(confirmations.values())
        require(part == command.part and confirmations.keys() <= set(survivors), "The confirmations do not agree.")
        _require_enough(len(survivors), strictest, least)
        shares = {}
        for peer in members:
            plain = self._membership.unseal(self._context(peer), command.terms[peer][self._name])
            shares[peer] = plain[(2 * part + (peer in survivors)) * shamir.SIZE :][: shamir.SIZE]
        return {"shares": shares}

    def _verified(self, kind: str, command: Masking) -> dict[str, Any]:
        stated = masks.verified(self._membership, kind, command.statements, self._session)
        enough = len(stated) >= self._secrecy.threshold and stated.keys() <= set(self._secrecy.cohort)
        require(enough, f"A secure sum needs the {kind}s of {self._secrecy.threshold} nodes of its cohort.")
        return stated

    def _state(self, kind: str, content: Any) -> tuple[bytes, bytes]:
        signed: Signed = masks.state(self._membership, kind, self._session, content)
        return signed.body, signed.signature

    def _context(self, owner: str) -> bytes:
        return masks.digest("shares", self._session, owner)

    def _load(self, kind: str) -> Any:
        if not self.file(kind).exists():
            raise RoundError("This node no longer has its part of this secure sum. Ask again.")
        return bundle.load(self.file(kind), allow_torch=False)


def _masked_tensors(summand: summands.Summand, share: float, agreed: Any, mask: Mask) -> dict[str, Blocks]:
    require(
        agreed["bits"] in (16, 32, 64) and len(agreed["exponents"]) == len(summand["values"]), "Its scales are wrong."
    )
    dtype = np.dtype(f"u{agreed['bits'] // 8}")
    return {
        name: Blocks(dtype, flat.shape, mask.on_blocks(number, summands.quantised(summand, number, share, agreed)))
        for number, (name, flat) in enumerate(summand["values"].items())
    }


def _require_enough(nodes: int, strictest: int, own: int) -> None:
    """Any threshold of nodes can unmask a sum without the others, so each upholds the minimum of all."""
    if nodes < (least := max(strictest, own)):
        raise PolicyError(f"Only {nodes} nodes are left in this sum, and one has a min_secure_nodes of {least}.")
