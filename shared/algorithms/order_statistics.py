"""The value at a rank among all the nodes' rows, which the nodes find among themselves.

A float maps to a 64-bit key of the same order. The nodes pool a histogram of the next 8 bits under each key's known
prefix, and each works out the next prefix from the total. A researcher who chose the prefixes could walk to any
patient's value. The search for a rank ends as soon as all the keys under its prefix are equal.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedmq.shared.privacy.gate import Gate
from fedmq.shared.seeds import scrambled
from fedmq.shared.serde.tensors import Array

_BITS, _SIGN, _HALF = 8, np.uint64(1 << 63), np.uint64(32)
_DIGITS = np.arange(1 << _BITS, dtype=np.uint64)


class Sorted:
    """One node's values of one sample, each with a whole-numbered mass. Without `masses`, each has 1."""

    def __init__(self, values: Array, masses: Array | None) -> None:
        bits = (values + 0.0).view(np.uint64)  # Adding zero turns -0.0 into 0.0.
        keys = np.where(bits & _SIGN, ~bits, bits | _SIGN)
        self._keys = np.sort(keys)
        self._before = None if masses is None else np.append(0, masses[np.argsort(keys)].cumsum())
        self._described: dict[tuple[int, int], Array] = {}

    def under(self, prefix: int, depth: int) -> Array:
        """The mass under each next digit. Then the number of keys, and the sums of their halves and of their hashes."""
        if (prefix, depth) not in self._described:
            shift = 64 - depth - _BITS
            firsts = (np.uint64(prefix << _BITS) | _DIGITS) << np.uint64(shift)
            last = np.uint64(((prefix + 1) << (64 - depth)) - 1)
            places = np.append(np.searchsorted(self._keys, firsts), np.searchsorted(self._keys, last, "right"))
            keys = self._keys[places[0] : places[-1]]
            sums = np.array([(keys >> _HALF).sum(), (keys << _HALF >> _HALF).sum(), scrambled(keys).sum()], np.uint64)
            masses = np.diff(places if self._before is None else self._before[places])
            self._described[prefix, depth] = np.concatenate([masses, [len(keys)], sums.view(np.int64)])
        return self._described[prefix, depth]


@dataclass(frozen=True)
class _Search:
    """For the first value under `prefix` by which more than the mass `rank` has come."""

    sample: int
    rank: int
    prefix: int = 0
    key: int | None = None


class Ranks:
    """A sample is the union of some `Sorted`. `masses` has each sample's mass over all nodes."""

    def __init__(self, samples: Sequence[Sequence[Sorted]], gate: Gate) -> None:
        self._samples, self._gate = samples, gate
        self._first = self._pooled([(number, 0) for number in range(len(samples))], depth=0)
        self.masses = [int(total[: len(_DIGITS)].sum()) for total in self._first.values()]

    def values(self, ranks: Array) -> Array:
        """`ranks` has a row for each sample, and counts from 0. An empty sample has NaN."""
        searches = [_Search(sample, rank) for sample, row in enumerate(ranks.tolist()) for rank in row]
        searches = [search if self.masses[search.sample] > 0 else replace(search, key=0) for search in searches]
        for depth in range(0, 64, _BITS):
            if not (open := sorted({(one.sample, one.prefix) for one in searches if one.key is None})):
                break
            totals = self._pooled(open, depth) if depth else self._first
            searches = [_narrowed(one, totals[one.sample, one.prefix]) if one.key is None else one for one in searches]
        keys = np.array([one.prefix if one.key is None else one.key for one in searches], np.uint64)
        return np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float64).reshape(ranks.shape)

    def _pooled(self, wanted: list[tuple[int, int]], depth: int) -> dict[tuple[int, int], Array]:
        own = [np.sum([part.under(prefix, depth) for part in self._samples[at]], axis=0) for at, prefix in wanted]
        return dict(zip(wanted, self._gate.pool(np.array(own, np.int64)), strict=True))


def _narrowed(search: _Search, total: Array) -> _Search:
    count, high, low, hashes = total[len(_DIGITS) :].view(np.uint64).tolist()
    mean = ((high << 32) + low) // max(count, 1)
    if int(scrambled(np.array([mean], np.uint64))[0]) * count % 2**64 == hashes:
        return replace(search, key=mean)
    before = np.append(0, total[: len(_DIGITS)].cumsum())
    digit = int(np.clip(np.searchsorted(before, search.rank, "right") - 1, 0, len(_DIGITS) - 1))
    return replace(search, rank=search.rank - int(before[digit]), prefix=search.prefix << _BITS | digit)
