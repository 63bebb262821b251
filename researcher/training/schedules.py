"""Which nodes a round asks, and how long it waits for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedmq.researcher.client.channel import Answers, Channel, Check, Watcher
from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.client.dispatch import Call
from fedmq.shared import checks, seeds
from fedmq.shared.errors import ConfigError


def _shuffled(nodes: Sequence[str], *purpose: int | str) -> list[str]:
    return sorted(nodes, key=lambda node: seeds.derive(*purpose, node))


class Schedule:
    """The base of `Sync`, `Cyclic` and `Buffered`. A run calls these methods, and its user need not."""

    def asks(self, nodes: Sequence[str], round: int, seed: int) -> list[str]:
        """The nodes that take part in this round."""
        raise NotImplementedError

    @property
    def wait(self) -> WaitPolicy:
        """For how many of them, and for how long, the round waits."""
        return WaitPolicy()

    def collect(self, channel: Channel, calls: Sequence[Call], watcher: Watcher, check: Check) -> Answers:
        """Send the round's requests, and return the replies that count in it."""
        [call] = calls
        return channel.ask(call, self.wait, watcher, check)

    def carried_over(self, unanswered: Mapping[str, int]) -> Mapping[str, int]:
        """Of the nodes that gave no reply, those that go on working for a later round. The others have missed it."""
        return {}


@dataclass(frozen=True)
class Sync(Schedule):
    """Every round waits for every node that it asks. This is the default schedule.

    With `timeout` it goes on after that many seconds if `quorum` nodes (default: all) have answered, and raises
    otherwise. With `quorum` alone it goes on as soon as that many have. `sample` asks only some nodes each round:
    a number of them, or a share. Labels, a preprocessor and `evaluate` always wait for every node.
    With a `quorum`, a node that fails or refuses is left out as a silent one is, and `report.reasons` says why.

        fedmq.Experiment(plan, cohort, schedule=fedmq.Sync(quorum=8, timeout=600))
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
    def wait(self) -> WaitPolicy:
        return WaitPolicy(self.quorum, self.timeout, bears_failures=True)

    def asks(self, nodes: Sequence[str], round: int, seed: int) -> list[str]:
        count = max(1, int(self.sample * len(nodes) + 0.5)) if isinstance(self.sample, float) else self.sample
        if (count or 0) > len(nodes) or (self.quorum or 0) > (count or len(nodes)):
            raise ConfigError(f"{self} needs more nodes than it can ask: the cohort has {len(nodes)}.")
        return sorted(_shuffled(nodes, seed, "sample", round)[:count])


@dataclass(frozen=True)
class Cyclic(Schedule):
    """Each round trains on one node, and hands its model to the next, in a new order each cycle (Chang 2018).

    For example:

        fedmq.Experiment(plan, cohort, schedule=fedmq.Cyclic())
    """

    def asks(self, nodes: Sequence[str], round: int, seed: int) -> list[str]:
        cycle, turn = divmod(round - 1, len(nodes))
        return [_shuffled(nodes, seed, "cycle", cycle)[turn]]


@dataclass(frozen=True)
class Buffered(Schedule):
    """FedBuff (Nguyen et al. 2022): a round takes the first `size` updates, and the other nodes keep working.

    An update that started s rounds ago moves the model by 1 / sqrt(1 + s) of its own change.

        fedmq.Experiment(plan, cohort, schedule=fedmq.Buffered(3))
    """

    size: int

    def __post_init__(self) -> None:
        checks.count("size", self.size)

    def asks(self, nodes: Sequence[str], round: int, seed: int) -> list[str]:
        if self.size > len(nodes):
            raise ConfigError(f"{self} needs more nodes than the cohort's {len(nodes)}.")
        return list(nodes)

    @property
    def wait(self) -> WaitPolicy:
        return WaitPolicy(quorum=self.size, bears_failures=True)

    def collect(self, channel: Channel, calls: Sequence[Call], watcher: Watcher, check: Check) -> Answers:
        channel.post(calls)
        return channel.wait(self.wait, watcher, most=self.size, check=check)

    def carried_over(self, unanswered: Mapping[str, int]) -> Mapping[str, int]:
        return unanswered
