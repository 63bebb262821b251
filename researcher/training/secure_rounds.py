"""The researcher's part in a secure round: it relays what nodes have signed or sealed, and learns only the total.

A node answers each stage once, and refuses to be asked it again in other terms. So each choice of nodes is stored
before it is acted on, together with all that those nodes have sent, and a restarted round makes the same choices.

A round that needs all its nodes has no choice to make, and no mask to take off. It takes two trips.
Any other takes seven.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedmq.researcher.client.channel import Answers
from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.client.dispatch import Call
from fedmq.shared import weights
from fedmq.shared.errors import ProtocolError, RoundError, SessionLostError, require
from fedmq.shared.privacy.secure_sum import masks, shamir, summands
from fedmq.shared.privacy.secure_sum.masks import Mask
from fedmq.shared.serde import bundle, codec
from fedmq.shared.serde.messages import (
    BUILT_IN,
    Computed,
    Encoding,
    Masking,
    Offer,
    Receipt,
    SealedShares,
    Signed,
    Statement,
)
from fedmq.shared.serde.tensors import Array, Blocks
from fedmq.shared.text import listed
from fedmq.shared.trust.membership import Membership
from fedmq.shared.weights import OneAtATime

Ask = Callable[[Call, WaitPolicy], Answers]
Record = Callable[[str], Path]  # names the file for the outcome of each stage
_NARROW_COHORT = 64  # the most nodes that share a 16-bit sum
UNMASKED = "unmasked-1"  # the stage after which the total is known


class TooFewNodes(RoundError):
    """Not enough of the nodes that a secure sum was begun with are left."""


@dataclass(frozen=True)
class Total:
    """`rows` has each node that was counted, and `sums` the flat, weighted mean of each tensor.

    The weights add up to `weight`. `trees` has what each node has sent beside the sum, by its module.
    `reasons` says why a node has dropped out.
    """

    rows: Mapping[str, int]
    revisions: Mapping[str, int]
    sums: Mapping[str, Array]
    weight: int
    trees: Mapping[str, Mapping[str, object]]
    reasons: Mapping[str, str]

    def added(self, module: str) -> Mapping[str, Array]:
        """The weighted sums of a module's aux variables."""
        prefix = f"aux/{module}/"
        names = [name.removeprefix(prefix) for name in self.sums if name.startswith(prefix)]
        return OneAtATime(names, lambda name: self.weight * self.sums[prefix + name])


class SecureRound:
    def __init__(self, ask: Ask, membership: Membership, wait: WaitPolicy, record: Record) -> None:
        self._ask, self._membership, self._wait, self._record = ask, membership, wait, record
        self._reasons: dict[str, str] = {}

    def run(self, call: Call, narrow: bool) -> Total:
        """With `narrow`, the update is summed in 16 bits."""
        secrecy = call.request.secrecy
        assert secrecy
        self._call, self._secrecy, self._least = call, secrecy, secrecy.threshold
        self._first = self._once("offers", self._gather_offers)
        if self._first["threshold"] != secrecy.threshold:
            if not self._record(UNMASKED).exists():
                raise SessionLostError("This secure sum was begun with another threshold. Run it again.")
            self._secrecy = secrecy = dataclasses.replace(secrecy, threshold=self._first["threshold"])
        self._read_offers(self._first["statements"])
        if secrecy.needs_all:
            members = survivors = list(self._offers)
            agreed, mask = summands.encoding(self._first["outline"], self._bits(members, narrow)), Mask([])
            vector = self._once(UNMASKED, lambda: self._masked(1, members, agreed)[1])
        else:
            members, vector, mask = self._sum(0, list(self._offers), None)
            outline = next(mask.on_blocks(0, [vector["outline"].copy()]))
            agreed = summands.encoding(outline, self._bits(members, narrow))
            survivors, vector, mask = self._sum(1, members, agreed)
        units = summands.units(agreed, self._first["sizes"], self._count(survivors) / self._count(members))
        rows, means = {node: self._offers[node].rows for node in survivors}, _means(vector, mask, units)
        return Total(rows, self._first["revisions"], means, self._count(survivors), self._first["trees"], self._reasons)

    def _once(self, stage: str, compute: Callable[[], object]) -> Any:
        """Only a choice must outlive a power cut. The nodes would repeat anything else."""
        if not (path := self._record(stage)).exists():
            bundle.save(path, compute(), durable=not self._secrecy.needs_all)
        return bundle.load(path)

    def _gather_offers(self) -> dict[str, object]:
        answers = self._ask(self._call, self._counting(self._call.nodes))
        self._reasons |= answers.reasons
        trees = {node: answer.tree() for node, answer in answers.items()}
        statements = {node: tree["statement"] for node, tree in trees.items()}
        authors = masks.verified(self._membership, Offer, _signed(statements.values()), None)
        require(list(authors) == list(statements), "The nodes' offers are not their own.")
        self._read_offers(statements)
        self._require(self._least, list(trees))
        [sizes, *others] = [
            {name: tensors.tolist() for name, tensors in one["sizes"].items()} for one in trees.values()
        ]
        require(all(other == sizes for other in others), f"The results of {listed(trees)} differ in their shapes.")
        gathered = {
            "threshold": self._secrecy.threshold,
            "statements": statements,
            "sizes": next(iter(trees.values()))["sizes"],
            "trees": {node: tree["trees"] for node, tree in trees.items()},
            "revisions": {node: answers[node].expect(Computed).revision for node in trees},
        }
        if self._secrecy.needs_all:
            return gathered | _total({node: {"outline": tree["outline"]} for node, tree in trees.items()})
        return gathered | {"sealed": {node: tree["sealed"] for node, tree in trees.items()}}

    def _read_offers(self, statements: Mapping[str, Sequence[bytes]]) -> None:
        """A set that some owner would refuse must not be stored, since it could never be changed."""
        contents = {node: codec.decode(Statement, body).content for node, (body, _) in statements.items()}
        self._offers = {node: content for node, content in contents.items() if isinstance(content, Offer)}
        self._least = max([self._least, *(offer.least for offer in self._offers.values())])

    def _masked(
        self, part: int, members: list[str], agreed: Encoding | None
    ) -> tuple[dict[str, Any], dict[str, Blocks]]:
        """What each node has sent, and the sum of their masked values."""
        offers = [self._first["statements"][node] for node in members]
        trees = self._stage(Masking("mask", part, _signed(offers), agreed), members, self._counting(members))
        return trees, _total({node: tree["vector"] for node, tree in trees.items()})

    def _sum(
        self, part: int, members: list[str], agreed: Encoding | None
    ) -> tuple[list[str], Mapping[str, Array], Mask]:
        """The survivors, the sum of what they sent, and the mask that takes their masks off it."""

        def masked() -> dict[str, object]:
            trees, total = self._masked(part, members, agreed)
            return {"receipts": {node: tree["statement"] for node, tree in trees.items()}, "total": total}

        first = self._once(f"masked-{part}", masked)
        survivors = list(first["receipts"])
        soonest = WaitPolicy(self._secrecy.threshold, self._wait.timeout, eager=True, bears_failures=True)

        def confirmed() -> list[object]:
            trees = self._stage(Masking("confirm", part, _signed(first["receipts"].values())), survivors, soonest)
            return [tree["statement"] for tree in trees.values()]

        def unmasked() -> list[tuple[int, bytes]]:
            confirmations = _signed(self._once(f"confirmed-{part}", confirmed))
            sealed = {node: SealedShares(self._first["sealed"][node]) for node in members}
            trees = self._stage(Masking("unmask", part, confirmations, shares=sealed), survivors, soonest)
            shares = {self._secrecy.cohort.index(node): tree["shares"] for node, tree in trees.items()}
            receipt = codec.decode(Statement, first["receipts"][survivors[0]][0]).content
            assert isinstance(receipt, Receipt)  # The nodes have confirmed it.
            return [term for node in members for term in self._undoing(receipt, node, survivors, shares)]

        return survivors, first["total"], Mask(self._once(f"unmasked-{part}", unmasked))

    def _undoing(
        self, receipt: Receipt, node: str, survivors: list[str], shares: Mapping[int, Mapping[str, bytes]]
    ) -> list[tuple[int, bytes]]:
        secret = shamir.combine({at: own[node] for at, own in shares.items()})
        wrong = f"A share of {node}'s secret is wrong."
        if node in survivors:
            require(hashlib.sha256(secret).digest() == self._offers[node].seeds[receipt.part], wrong)
            return [(-1, masks.own(secret, receipt.terms))]
        keys = {other: self._offers[other].keys[receipt.part] for other in (node, *survivors)}
        require(masks.public_key(secret) == keys[node], wrong)
        return masks.pairs(node, secret, keys, receipt.terms)

    def _stage(self, command: Masking, nodes: list[str], wait: WaitPolicy) -> dict[str, Any]:
        request = self._call.request
        present = [node for node in nodes if node in self._call.nodes]
        self._require(self._least if command.verb == "mask" else self._secrecy.threshold, present)
        step = dataclasses.replace(
            request,
            ticket=dataclasses.replace(request.ticket, step=command.own_step),
            command=command,
            setup=BUILT_IN,
            secrecy=None,
            assignments={node: request.assignments[node] for node in present},
        )
        answers = self._ask(dataclasses.replace(self._call, request=step, nodes=present, attached=()), wait)
        self._reasons |= answers.reasons if command.verb == "mask" else {}
        return {node: answer.tree() for node, answer in answers.items()}

    def _counting(self, nodes: Sequence[str]) -> WaitPolicy:
        """For a stage that decides who is counted."""
        self._require(self._least, nodes)
        quorum = self._wait.quorum and max(self._wait.quorum, self._least)
        return dataclasses.replace(self._wait, quorum=quorum)

    def _require(self, count: int, nodes: Sequence[str]) -> None:
        if len(nodes) < count:
            raise TooFewNodes(
                f"By its threshold and its nodes' min_secure_nodes, this secure sum needs {count} nodes. "
                f"It has only: {listed(nodes)}."
            )

    def _count(self, nodes: Sequence[str]) -> int:
        return sum(self._offers[node].rows if self._secrecy.weighted else 1 for node in nodes)

    def _bits(self, members: list[str], narrow: bool) -> int:
        """32 keep the mean within 1e-5, unless the nodes that could be left hold a very small share of the rows.

        A module's own aux variables may be counts, which take 64 to come out whole.
        """
        if any(self._first["trees"].values()):
            return 64
        smallest = sorted(members, key=lambda node: self._count([node]))[: self._secrecy.threshold]
        if len(members) * self._count(members) > 5000 * self._count(smallest):
            return 64
        return 16 if narrow and len(members) <= _NARROW_COHORT else 32


def _signed(statements: Iterable[Sequence[bytes]]) -> tuple[Signed, ...]:
    return tuple(Signed(*statement) for statement in statements)


def _total(vectors: Mapping[str, Any]) -> dict[str, Blocks]:
    first = next(iter(vectors.values()))
    for node, vector in vectors.items():
        if problem := weights.mismatch(vector, first):
            raise ProtocolError(f"Its masked values do not fit the others': {problem}.", node=node)
    return {name: _added([vector[name] for vector in vectors.values()]) for name in first}


def _added(vectors: list[Array]) -> Blocks:
    first = vectors[0]
    require(first.ndim == 1 and first.dtype.kind == "u", "A node's masked values are malformed.")

    def blocks() -> Iterator[Array]:
        for span in weights.spans(first.size):
            block = first[span].copy()
            for vector in vectors[1:]:
                block += vector[span]
            yield block

    return Blocks(first.dtype, first.shape, blocks())


def _means(vector: Mapping[str, Array], mask: Mask, units: Mapping[str, Array]) -> OneAtATime:
    numbers = {name: number for number, name in enumerate(vector)}

    def mean(name: str) -> Array:
        result, spans = np.empty(vector[name].size), list(weights.spans(vector[name].size))
        unmasked = mask.on_blocks(numbers[name], (vector[name][span].copy() for span in spans))
        for span, block in zip(spans, unmasked, strict=True):
            np.multiply(summands.signed_total(block), units[name][span], out=result[span])
        return result

    return OneAtATime(list(vector), mean)
