"""The researcher's part in a secure sum: it relays what nodes have signed or sealed, and learns only the total.

A node answers each step once, and refuses to be asked it again in other terms. So each choice of nodes is stored
before it is acted on, together with all that those nodes have sent, and a restarted round makes the same choices.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.client.inbox import Answer, Question
from fedmq.shared import weights
from fedmq.shared.errors import ProtocolError, RoundError, require
from fedmq.shared.privacy.secure_sum import masks, shamir, summands
from fedmq.shared.privacy.secure_sum.masks import Mask, Offer
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import BUILT_IN, Computed, Masking, Signed, Withheld
from fedmq.shared.serde.tensors import Array, Blocks
from fedmq.shared.text import listed
from fedmq.shared.trust.membership import Membership
from fedmq.shared.weights import OneAtATime

Ask = Callable[[Question, WaitPolicy], Mapping[str, Answer]]
_NARROW_COHORT = 64  # the most nodes that share a 16-bit sum


class TooFewNodes(RoundError):
    pass


@dataclass(frozen=True)
class Total:
    """`rows` has each node that was counted. Tensors are flat, weighted means; statistics are exact sums."""

    rows: Mapping[str, int]
    revisions: Mapping[str, int]
    withheld: Mapping[str, str]
    sums: Mapping[str, Any]


class SecureSum:
    """`record` names the file for each stage's outcome. Without it, the question is one that is never asked again."""

    def __init__(
        self, ask: Ask, membership: Membership, wait: WaitPolicy, record: Callable[[str], Path] | None = None
    ) -> None:
        self._ask, self._membership, self._wait, self._record = ask, membership, wait, record

    def run(self, question: Question, narrow: bool = False) -> Total:
        secrecy = question.request.secrecy
        assert secrecy
        self._question, self._secrecy, self._least = question, secrecy, secrecy.threshold
        self._first = first = self._once("offers", self._gather_offers)
        self._read_offers(first["statements"].values())
        members, outline = list(self._offers), None
        if "dense" in first["layout"] or first["layout"]["tables"]:
            members, vector, mask = self._sum(0, members, None)
            outline = next(mask.on_blocks(0, [vector["outline"].copy()]))
        bits = self._bits(members, narrow)
        agreed = self._once("encoding", lambda: summands.encoding(first["layout"], outline, bits))
        survivors, vector, mask = self._sum(1, members, agreed)
        if "dense" in first["layout"]:
            sums: Mapping[str, Any] = _means(vector, mask, agreed, self._count(survivors) / self._count(members))
        else:
            total = mask.on_integer(int.from_bytes(vector["exact"].data, "little"), vector["exact"].size)
            sums = summands.unpacked(
                total.to_bytes(vector["exact"].size, "little"), first["layout"], agreed, len(survivors)
            )
        return Total({node: self._offers[node].rows for node in survivors}, first["revisions"], first["withheld"], sums)

    def _once(self, stage: str, compute: Callable[[], Any]) -> Any:
        if not self._record:
            return compute()
        if not self._record(stage).exists():
            bundle.save(self._record(stage), compute())
        return bundle.load(self._record(stage))

    def _gather_offers(self) -> dict[str, Any]:
        answers = self._ask(self._question, self._counting(self._question.nodes))
        withheld = {node: a.result.reason for node, a in answers.items() if isinstance(a.result, Withheld)}
        trees = {node: answer.tree() for node, answer in answers.items() if node not in withheld}
        self._read_offers(tree["statement"] for tree in trees.values())
        self._require(self._least, list(trees), "".join(f" {node}: {reason}" for node, reason in withheld.items()))
        [layout, *others] = [tree["layout"] for tree in trees.values()]
        require(all(other == layout for other in others), f"The results of {listed(trees)} differ in their shapes.")
        return {
            "layout": layout,
            "statements": {node: tree["statement"] for node, tree in trees.items()},
            "sealed": {node: tree["sealed"] for node, tree in trees.items()},
            "revisions": {node: answers[node].expect(Computed).revision for node in trees},
            "withheld": withheld,
        }

    def _read_offers(self, statements: Any) -> None:
        """A set that some owner would refuse must not be stored, since it could never be changed."""
        stated = masks.verified(self._membership, "offer", _signed(statements), None)
        self._offers = {node: Offer(*content) for node, content in stated.items()}
        self._least = max([self._least, *(offer.least for offer in self._offers.values())])

    def _sum(self, part: int, members: list[str], agreed: Any) -> tuple[list[str], Mapping[str, Array], Mask]:
        """The survivors, the sum of what they sent, and the mask that takes their masks off it."""

        def masked() -> dict[str, Any]:
            offers = [self._first["statements"][node] for node in members]
            trees = self._step("mask", part, members, offers, agreed, self._counting(members))
            vectors = [tree["vector"] for tree in trees.values()]
            for node, vector in zip(trees, vectors, strict=True):
                if problem := weights.mismatch(vector, vectors[0]):
                    raise ProtocolError(f"Its masked values do not fit the others': {problem}.", node=node)
            total = {
                name: _added(name, [vector[name] for vector in vectors], bool(self._record)) for name in vectors[0]
            }
            return {"receipts": {node: tree["statement"] for node, tree in trees.items()}, "total": total}

        first = self._once(f"masked-{part}", masked)
        survivors, soonest = (
            list(first["receipts"]),
            WaitPolicy(self._secrecy.threshold, self._wait.timeout, eager=True),
        )

        def confirmed() -> list[Any]:
            trees = self._step("confirm", part, survivors, list(first["receipts"].values()), None, soonest)
            return [tree["statement"] for tree in trees.values()]

        def unmasked() -> list[tuple[int, bytes]]:
            confirmations, sealed = (
                self._once(f"confirmed-{part}", confirmed),
                {n: self._first["sealed"][n] for n in members},
            )
            trees = self._step("unmask", part, survivors, confirmations, sealed, soonest)
            shares = {self._secrecy.cohort.index(node): tree["shares"] for node, tree in trees.items()}
            return [term for node in members for term in self._undoing(part, node, survivors, shares)]

        return survivors, first["total"], Mask(self._once(f"unmasked-{part}", unmasked))

    def _undoing(
        self, part: int, node: str, survivors: list[str], shares: Mapping[int, Any]
    ) -> list[tuple[int, bytes]]:
        secret, offer = shamir.combine({at: own[node] for at, own in shares.items()}), self._offers[node]
        proof = hashlib.sha256(secret).digest() if node in survivors else masks.public_key(secret)
        require(
            proof == (offer.seeds if node in survivors else offer.keys)[part], f"A share of {node}'s secret is wrong."
        )
        if node in survivors:
            return [(-1, secret)]
        return [masks.pair(node, secret, other, self._offers[other].keys[part]) for other in survivors]

    def _step(
        self, verb: str, part: int, nodes: list[str], statements: Any, terms: Any, wait: WaitPolicy
    ) -> dict[str, Any]:
        request = self._question.request
        present = [node for node in nodes if node in self._question.nodes]
        self._require(self._least if verb == "mask" else self._secrecy.threshold, present)
        command = Masking(verb, request.ticket.step, part, _signed(statements), terms)
        step = dataclasses.replace(
            request,
            ticket=dataclasses.replace(request.ticket, step=command.own_step),
            command=command,
            setup=BUILT_IN,
            secrecy=None,
            assignments={node: request.assignments[node] for node in present},
        )
        answers = self._ask(dataclasses.replace(self._question, request=step, nodes=present, attached=()), wait)
        return {node: answer.tree() for node, answer in answers.items()}

    def _counting(self, nodes: Sequence[str]) -> WaitPolicy:
        """For a stage that decides who is counted."""
        self._require(self._least, nodes)
        quorum = self._wait.quorum and max(self._wait.quorum, self._least)
        return dataclasses.replace(self._wait, quorum=quorum)

    def _require(self, count: int, nodes: Sequence[str], why: str = "") -> None:
        if len(nodes) < count:
            raise TooFewNodes(
                f"By its threshold and its nodes' min_secure_nodes, this secure sum needs {count} nodes. "
                f"It has only: {listed(nodes)}.{why}"
            )

    def _count(self, nodes: Sequence[str]) -> int:
        return sum(self._offers[node].rows if self._secrecy.weighted else 1 for node in nodes)

    def _bits(self, members: list[str], narrow: bool) -> int:
        """32 keep the mean within 1e-5, unless the nodes that could be left hold a very small share of the rows."""
        smallest = sorted(members, key=lambda node: self._count([node]))[: self._secrecy.threshold]
        if len(members) * self._count(members) > 5000 * self._count(smallest):
            return 64
        return 16 if narrow and len(members) <= _NARROW_COHORT else 32


def _signed(statements: Any) -> tuple[Signed, ...]:
    return tuple(Signed(*statement) for statement in statements)


def _added(name: str, vectors: list[Array], lazily: bool) -> Any:
    first = vectors[0]
    require(first.ndim == 1 and first.dtype.kind == "u", "A node's masked values are malformed.")
    if name == "exact":
        total = sum(int.from_bytes(vector.data, "little") for vector in vectors) & (1 << 8 * first.size) - 1
        return np.frombuffer(total.to_bytes(first.size, "little"), np.uint8)

    def blocks() -> Iterator[Array]:
        for span in weights.spans(first.size):
            block = first[span].copy()
            for vector in vectors[1:]:
                block += vector[span]
            yield block

    return Blocks(first.dtype, first.shape, blocks()) if lazily else np.concatenate(list(blocks()))


def _means(vector: Mapping[str, Array], mask: Mask, agreed: Mapping[str, Any], share: float) -> OneAtATime:
    numbers = {name: number for number, name in enumerate(vector)}

    def mean(name: str) -> Array:
        result, spans = np.empty(vector[name].size), list(weights.spans(vector[name].size))
        for span, block in zip(
            spans, mask.on_blocks(numbers[name], (vector[name][s].copy() for s in spans)), strict=True
        ):
            result[span] = summands.dequantised(block, agreed["exponents"][numbers[name]], share)
        return result

    return OneAtATime(list(vector), mean)
