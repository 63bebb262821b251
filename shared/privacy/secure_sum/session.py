"""A node's half of the secure sum of a step, which takes one trip once its session has been opened.

For a session, each node makes an X25519 key that it keeps in memory, and signs it with the terms on which it takes
part. Each pair of nodes then shares a secret. A call's masks derive from that secret, all the signed keys, the
call's number and a digest of its request. So nodes that were asked different things give masks that do not cancel.
Every node takes part in every sum, so there are no shares and nothing is ever unmasked.

The first node also makes a key for all the nodes. It hides their pooled counts from the researcher, who carries them.
"""

import hashlib
import hmac
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple

import numpy as np

from fedmq.shared.errors import SessionLostError, require
from fedmq.shared.privacy.secure_sum import exact, masks
from fedmq.shared.privacy.secure_sum.masks import Mask
from fedmq.shared.serde.messages import CountsReceipt, SessionKey, Signed, Thresholds
from fedmq.shared.serde.tensors import Array
from fedmq.shared.trust.membership import Membership

MaskedCounts = tuple[tuple[bytes, bytes], Array]  # a signed receipt, and the words that it is of
_SESSION_OVER = "This node's session for secure sums has ended."


class Session:
    """`terms` is anything that the session must not outlive: the dataset's revision, and the owner's rules."""

    def __init__(
        self, membership: Membership, *, researcher: str, id: str, cohort: Sequence[str], own: Thresholds, terms: bytes
    ) -> None:
        self._membership, self.cohort, self.terms = membership, tuple(sorted(cohort)), terms
        self._private, self._last_call = secrets.token_bytes(32), 0
        self._context = masks.digest("session", membership.roster.federation, researcher, id, self.cohort)
        self.leads = membership.name == self.cohort[0]
        common = secrets.token_bytes(32)
        sealed = {node: membership.seal_for(node, self._context, common) for node in self.cohort if self.leads}
        self._key = SessionKey(masks.public_key(self._private), own, terms, sealed)
        self.offer = masks.state(membership, self._context, self._key)
        self._pairs: list[tuple[int, bytes]] | None = None

    def join(self, offers: Sequence[Signed]) -> None:
        """Take up the other nodes' keys, which come with each call until one has been answered."""
        if self._pairs is not None:
            return
        if not offers:
            raise SessionLostError(_SESSION_OVER)
        keys = masks.verified(self._membership, SessionKey, offers, self._context)
        name = self._membership.name
        require(tuple(keys) == self.cohort and keys[name] == self._key, "A session lacks the key of one of its nodes.")
        self._common = self._membership.unseal(self._context, keys[self.cohort[0]].sealed.get(name, b""))
        self._all_keys = masks.digest(sorted(offer.body for offer in offers))
        # With thresholds of their own, some nodes would leave out their part, and the total would be silently wrong.
        self.thresholds = Thresholds(*map(max, zip(*(astuple(key.thresholds) for key in keys.values()), strict=True)))
        self._pairs = masks.pairs(name, self._private, {node: key.public for node, key in keys.items()}, self._all_keys)

    @property
    def label_key(self) -> bytes:
        return hmac.digest(self._common, b"labels", "sha256")

    def claim(self, call: int) -> None:
        """Nothing else is ever masked under this number."""
        if call <= self._last_call:
            raise SessionLostError(_SESSION_OVER)
        self._last_call = call

    def masked_sums(self, sums: Mapping[str, Array], call: int, request: bytes) -> Array:
        return exact.masked(sums, self._mask("sums", call, request))

    def masked_counts(
        self, counts: Array, *, call: int, request: bytes, question: bytes, known: int, own: bytes
    ) -> MaskedCounts:
        """The next counts of a `question`, after the `known` ones. `own` is whatever else they were computed from."""
        words = counts + self._mask("counts", call, request).words(counts.size)
        if self.leads:
            words += self._common_mask(call, counts.size)
        receipt = CountsReceipt(call, request, question, known, _hash(words), self._privately(own))
        signed = masks.state(self._membership, self._all_keys, receipt)
        return (signed.body, signed.signature), words

    def pooled(self, stages: Iterable[Sequence[MaskedCounts]], question: bytes, own: bytes) -> list[Array]:
        """The totals of each trip's counts. Each node adds them up, since the researcher could alter a sum."""
        totals: list[Array] = []
        for stage in stages:
            signed = [Signed(*statement) for statement, _ in stage]
            receipts = masks.verified(self._membership, CountsReceipt, signed, self._all_keys)
            require(tuple(receipts) == self.cohort, "The pooled counts lack those of a node.")
            mine = receipts[self._membership.name]
            asked = {(one.call, one.request, one.question, one.known) for one in receipts.values()}
            known = sum(total.size for total in totals)
            require(asked == {(mine.call, mine.request, question, known)}, "The counts are of another question.")
            vectors = [words for _, words in stage]
            intact = sorted(map(_hash, vectors)) == sorted(receipt.digest for receipt in receipts.values())
            require(
                intact and len({words.shape for words in vectors}) == 1, "The counts are not those that were signed."
            )
            if mine.own != self._privately(own):
                raise SessionLostError(_SESSION_OVER)
            total = np.sum(vectors, axis=0, dtype=np.int64)
            totals.append(total - self._common_mask(mine.call, total.size))
        return totals

    def _mask(self, purpose: str, call: int, request: bytes) -> Mask:
        assert self._pairs is not None
        context = b"%s %d %s%s" % (purpose.encode(), call, self._all_keys, request)
        return Mask([(sign, hmac.digest(secret, context, "sha256")) for sign, secret in self._pairs])

    def _common_mask(self, call: int, size: int) -> Array:
        return Mask([(1, hmac.digest(self._common, b"counts %d" % call, "sha256"))]).words(size)

    def _privately(self, content: bytes) -> bytes:
        return hmac.digest(self._private, content, "sha256")


def _hash(words: Array) -> bytes:
    """With its type, since the same bytes as smaller words would add up to something else."""
    return hashlib.sha256(f"{words.dtype.str}{words.shape}".encode() + words.tobytes()).digest()
