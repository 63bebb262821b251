"""Rules that make one model of the nodes' updates. Each sees a block of the model at a time, never all of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedmq.shared import checks
from fedmq.shared.errors import RoundError
from fedmq.shared.serde.tensors import Array
from fedmq.shared.weights import BLOCK, is_exact, spans


@dataclass(frozen=True)
class Update:
    """What one node sent back in a round. `Aggregator.weigh` gets one for each node.

    Attributes:
        node: The node's name.
        rows: The number of its training rows.
        weights: Its weights after training, as NumPy arrays by name. They are mapped from a file, so reading them
            takes no lasting memory.
        steps: The number of steps that its optimizer took in the round.

    Example:
        def weigh(self, updates):
            return [2 * update.rows if update.node == "lyon" else update.rows for update in updates]
    """

    node: str
    rows: int
    weights: Mapping[str, Array]
    steps: int = 1


class Aggregator:
    """The base of the rules that make one model of a round's updates. By itself it is the mean, weighted by rows.

    For a rule of your own, override `weigh`, `combine` or both. An experiment works with a copy of it.

    Attributes:
        normalize: With False, the results of `weigh` are not scaled to sum to 1. They multiply the nodes' changes in
            the trainable parameters as they are, and `combine` gets those changes. Statistics are still averaged.

    Example:
        class EqualAbove100(fedmq.Aggregator):
            def weigh(self, updates):
                return [min(update.rows, 100) for update in updates]

        fedmq.Experiment(plan, cohort, aggregator=EqualAbove100())
    """

    normalize: ClassVar[bool] = True

    def weigh(self, updates: Sequence[Update]) -> Sequence[float]:
        """Return how much each update counts: 0 or more, on any scale, and not all 0. It is called once a round.

        Each update has `node`, `rows`, `steps` and `weights`. They are in the order of the nodes' names.
        """
        return [update.rows for update in updates]

    def combine(self, values: Array, shares: Array) -> Array:
        """Return one value for each column of `values`. It is called for each block of the model's flattened weights.

        `values` is float64, with a row for each node. `shares` are the results of `weigh`, scaled to sum to 1.
        """
        return np.einsum("n,nk->k", shares, values)  # Unlike a matrix product, it adds in the order of the nodes.

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


@dataclass(frozen=True)
class Mean(Aggregator):
    """FedAvg (McMahan et al. 2017): the mean of the nodes' weights. It is the default aggregator.

    Args:
        weighted: Whether a node counts by its training rows. If not, all nodes count the same.

    Example:
        fedmq.Experiment(plan, cohort, aggregator=fedmq.Mean(weighted=False))
    """

    weighted: bool = True

    def weigh(self, updates: Sequence[Update]) -> Sequence[float]:
        """Each update's training rows, or 1 for each if the mean is not `weighted`."""
        return [update.rows if self.weighted else 1 for update in updates]


@dataclass(frozen=True)
class FedNova(Aggregator):
    """FedNova (Wang et al. 2020): a node counts by its rows, and no more for having taken more steps.

    Each node's change is divided by its steps. The mean of those is multiplied by the mean number of steps.

    Example:
        fedmq.Experiment(plan, cohort, epochs=5, aggregator=fedmq.FedNova())
    """

    normalize: ClassVar[bool] = False

    def weigh(self, updates: Sequence[Update]) -> Sequence[float]:
        """Each update's share of the rows, times the mean number of steps over its own."""
        rows = sum(update.rows for update in updates)
        mean_steps = sum(update.rows * update.steps for update in updates) / rows
        return [update.rows / rows * mean_steps / update.steps for update in updates]


@dataclass(frozen=True)
class Median(Aggregator):
    """The median of each weight over the nodes (Yin et al. 2018), which withstands a minority that sends garbage.

    It ignores row counts, which a hostile node could invent.

    Example:
        fedmq.Experiment(plan, cohort, aggregator=fedmq.Median())
    """

    def combine(self, values: Array, shares: Array) -> Array:
        """The median of each column. `shares` are ignored."""
        return np.median(values, axis=0)


@dataclass(frozen=True)
class TrimmedMean(Aggregator):
    """The mean of each weight without its highest and lowest values (Yin et al. 2018). It ignores row counts.

    Args:
        fraction: The share of the nodes to leave out at each end, below 0.5. Their number is rounded down, but is at
            least one. So a round needs three updates.

    Example:
        fedmq.Experiment(plan, cohort, aggregator=fedmq.TrimmedMean(0.25))  # of four nodes, the middle two
    """

    fraction: float = 0.1

    def __post_init__(self) -> None:
        checks.number("fraction", self.fraction, lambda share: 0 <= share < 0.5, "at least 0 and below 0.5")

    def weigh(self, updates: Sequence[Update]) -> Sequence[float]:
        """1 for each update. Raises `RoundError` if the nodes are too few for any to be left out."""
        if self.fraction and len(updates) < 3:
            raise RoundError(f"{self} needs at least 3 updates, and this round has {len(updates)}. Use Mean().")
        return [1] * len(updates)

    def combine(self, values: Array, shares: Array) -> Array:
        """The mean of each column without its highest and lowest values. `shares` are ignored."""
        cut = max(1, int(self.fraction * len(values))) if self.fraction else 0
        return np.sort(values, axis=0)[cut : len(values) - cut].mean(axis=0)


@dataclass(frozen=True)
class Krum(Aggregator):
    """Keeps only the update that is closest to its nearest neighbours (Blanchard et al. 2017).

    Args:
        faulty: The number of nodes that may be hostile. A round needs at least `faulty + 3` updates.

    Example:
        fedmq.Experiment(plan, cohort, aggregator=fedmq.Krum(faulty=1))  # with four nodes or more
    """

    faulty: int = 1

    def __post_init__(self) -> None:
        checks.count("faulty", self.faulty, least=0)

    def weigh(self, updates: Sequence[Update]) -> Sequence[float]:
        """1 for the chosen update, and 0 for the others. Raises `RoundError` with fewer than `faulty + 3`."""
        count = len(updates)
        if count < self.faulty + 3:
            raise RoundError(f"{self} needs at least {self.faulty + 3} updates, and this round has {count}.")
        neighbours = count - self.faulty - 2
        nearest_first = np.sort(_squared_distances(updates), axis=1)
        scores = nearest_first[:, 1 : 1 + neighbours].sum(axis=1)  # Column 0 is the distance to itself.
        chosen = scores.argmin()
        return [float(position == chosen) for position in range(count)]


def _squared_distances(updates: Sequence[Update]) -> Array:
    """The squared distance between each two updates. Integers, such as a layer's count of batches, are left out."""
    count = len(updates)
    distances = np.zeros((count, count))
    for name, first in updates[0].weights.items():
        if is_exact(first.dtype):
            continue
        for span in spans(first.size, max(BLOCK // count, 1024)):
            block = np.stack([update.weights[name].reshape(-1)[span] for update in updates])
            block = block.astype(np.complex128 if first.dtype.kind == "c" else np.float64)
            with np.errstate(all="ignore"):  # A mask's infinities are the same everywhere, and count for nothing.
                distances += [np.nansum(np.abs(block - row) ** 2, axis=1) for row in block]
    return distances
