"""Which nodes a round asks, and how long it waits for them."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedmq.researcher.client.collection import WaitPolicy
from fedmq.shared import checks, seeds
from fedmq.shared.errors import ConfigError


def _shuffled(nodes: Sequence[str], *purpose: int | str) -> list[str]:
    return sorted(nodes, key=lambda node: seeds.derive(*purpose, node))


@dataclass(frozen=True)
class Sync:
    """Every round waits for every node that it asks.

    With `timeout` it goes on after that many seconds if `quorum` nodes (default: all) have answered, and raises
    otherwise. With `quorum` alone it goes on as soon as that many have. `sample` asks only some nodes each round:
    a number of them, or a share.
    """

    quorum: int | None = None
    timeout: float | None = None
    sample: int | float | None = None

    def __post_init__(self) -> None:
        checks.count("quorum", self.quorum, optional=True)
        checks.number("timeout", self.timeout, lambda seconds: seconds > 0, "above 0", optional=True)
        if isinstance(self.sample, float):
            checks.number("sample", self.sample, lambda share: 0 < share <= 1, "a count, or a share up to 1.0")
        else:
            checks.count("sample", self.sample, optional=True)

    @property
    def _wait(self) -> WaitPolicy:
        return WaitPolicy(self.quorum, self.timeout)

    def _asks(self, nodes: Sequence[str], round: int, seed: int) -> list[str]:
        count = max(1, int(self.sample * len(nodes) + 0.5)) if isinstance(self.sample, float) else self.sample
        if (count or 0) > len(nodes) or (self.quorum or 0) > (count or len(nodes)):
            raise ConfigError(f"{self} needs more nodes than it can ask: the cohort has {len(nodes)}.")
        return sorted(_shuffled(nodes, seed, "sample", round)[:count])


@dataclass(frozen=True)
class Cyclic:
    """Each round trains on one node, and hands its model to the next, in a new order each cycle (Chang 2018)."""

    _wait = WaitPolicy()

    def _asks(self, nodes: Sequence[str], round: int, seed: int) -> list[str]:
        cycle, turn = divmod(round - 1, len(nodes))
        return [_shuffled(nodes, seed, "cycle", cycle)[turn]]


@dataclass(frozen=True)
class Buffered:
    """FedBuff (Nguyen et al. 2022): a round takes the first `size` updates, and the other nodes keep working.

    An update that started s rounds ago moves the model by 1 / sqrt(1 + s) of its own change.
    """

    size: int
    _wait = WaitPolicy()

    def __post_init__(self) -> None:
        checks.count("size", self.size)

    def _asks(self, nodes: Sequence[str], round: int, seed: int) -> list[str]:
        if self.size > len(nodes):
            raise ConfigError(f"{self} needs more nodes than the cohort's {len(nodes)}.")
        return list(nodes)


Schedule = Sync | Cyclic | Buffered
