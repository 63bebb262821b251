"""Rules that make one model of the nodes' updates. Each sees a block of the model at a time, never all of it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedmq.shared import checks
from fedmq.shared.errors import RoundError
from fedmq.shared.serde.tensors import Array
from fedmq.shared.weights import BLOCK, is_exact, spans


@dataclass(frozen=True)
class Update:
    """A node's weights after its training. They are mapped from a file, so reading them takes no lasting memory."""

    node: str
    rows: int
    weights: Mapping[str, Array]


class Aggregator:
    """The weighted mean, until a subclass overrides `weigh`, `combine` or both."""

    def weigh(self, updates: Sequence[Update]) -> Sequence[float]:
        """Once a round: how much each update counts, on any scale. Updates are in the order of the nodes' names."""
        return [update.rows for update in updates]

    def combine(self, values: Array, shares: Array) -> Array:
        """For each block: one value for each column of `values`, which has a float64 row for each node.

        `shares` are the results of `weigh`, scaled to sum to 1.
        """
        return np.einsum("n,nk->k", shares, values)  # Unlike a matrix product, it adds in the order of the nodes.

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


@dataclass(frozen=True)
class Mean(Aggregator):
    """FedAvg (McMahan et al. 2017), weighted by training rows or not at all."""

    weighted: bool = True

    def weigh(self, updates: Sequence[Update]) -> Sequence[float]:
        return [update.rows if self.weighted else 1 for update in updates]


@dataclass(frozen=True)
class Median(Aggregator):
    """The median of each weight (Yin et al. 2018). It ignores row counts, which a hostile node could invent."""

    def combine(self, values: Array, shares: Array) -> Array:
        return np.median(values, axis=0)


@dataclass(frozen=True)
class TrimmedMean(Aggregator):
    """The mean of each weight without the highest and the lowest `fraction` of nodes, rounded down (Yin 2018)."""

    fraction: float = 0.1

    def __post_init__(self) -> None:
        checks.number("fraction", self.fraction, lambda share: 0 <= share < 0.5, "at least 0 and below 0.5")

    def weigh(self, updates: Sequence[Update]) -> Sequence[float]:
        if self.fraction and self.fraction * len(updates) < 1:
            warnings.warn(f"{self} trims none of {len(updates)} nodes. Raise its fraction.", stacklevel=1)
        return [1] * len(updates)

    def combine(self, values: Array, shares: Array) -> Array:
        cut = int(self.fraction * len(values))
        return np.sort(values, axis=0)[cut : len(values) - cut].mean(axis=0)


@dataclass(frozen=True)
class Krum(Aggregator):
    """The one update that is closest to its neighbours, if up to `faulty` nodes are hostile (Blanchard et al. 2017)."""

    faulty: int = 1

    def __post_init__(self) -> None:
        checks.count("faulty", self.faulty, least=0)

    def weigh(self, updates: Sequence[Update]) -> Sequence[float]:
        count = len(updates)
        if count < self.faulty + 3:
            raise RoundError(f"{self} needs at least {self.faulty + 3} updates, and this round has {count}.")
        distances = np.zeros((count, count))
        for name, first in updates[0].weights.items():
            for span in () if is_exact(first.dtype) else spans(first.size, max(BLOCK // count, 1024)):
                block = np.stack([update.weights[name].reshape(-1)[span] for update in updates])
                block = block.astype(np.complex128 if first.dtype.kind == "c" else np.float64)
                with np.errstate(all="ignore"):  # A mask's infinities are the same everywhere, and count for nothing.
                    distances += [np.nansum(np.abs(block - row) ** 2, axis=1) for row in block]
        scores = np.sort(distances, axis=1)[:, 1 : count - self.faulty - 1].sum(axis=1)
        return [float(position == scores.argmin()) for position in range(count)]
