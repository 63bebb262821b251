"""The arguments that protect or shrink what nodes send."""

from dataclasses import dataclass

from fedmq.shared import checks
from fedmq.shared.errors import ConfigError
from fedmq.shared.privacy.secure_sum import collusion
from fedmq.shared.serde.messages import LEAST_CLIP, Compression, Privacy

_MAX_COHORT = 200  # so that everyone's shares of everyone's secrets fit in one message


@dataclass(frozen=True)
class Secure:
    """Secure aggregation in which a round needs only `threshold` of its nodes to stay to its end.

    By default a round needs all its nodes, which is the quickest. With a quorum, the default is the fewest that
    withstand one colluder. A statistic or an evaluation always needs all its nodes.

        fedmq.Experiment(plan, cohort, secure=fedmq.Secure(4), schedule=fedmq.Sync(timeout=600))
    """

    threshold: int | None = None

    def __post_init__(self) -> None:
        checks.count("threshold", self.threshold, least=2, optional=True)


def threshold_of(secure: Secure, nodes: int, has_quorum: bool) -> int:
    return secure.threshold or (collusion.least_threshold(nodes, colluders=1) if has_quorum else nodes)


def checked_threshold(secure: Secure, nodes: int, has_quorum: bool) -> int:
    threshold = threshold_of(secure, nodes, has_quorum)
    if not 2 <= nodes <= _MAX_COHORT:
        raise ConfigError(f"Secure aggregation needs from 2 to {_MAX_COHORT} nodes at a time, not {nodes}.")
    if not nodes / 2 < threshold <= nodes:
        raise ConfigError(f"With {nodes} nodes, the threshold must be from {nodes // 2 + 1} to {nodes}.")
    return threshold


def as_secure(given: object) -> Secure | None:
    if not isinstance(given, bool | Secure | None):
        raise ConfigError(f"secure must be True, False or fedmq.Secure(threshold), not {given!r}.")
    return Secure() if given is True else given or None


@dataclass(frozen=True, kw_only=True)
class DP:
    """Differential privacy for a run, by DP-SGD on each node.

    Give either the `epsilon` to spend over `rounds`, from which each node works out its noise, or that `noise` itself.
    Each patient's gradient is cut to the norm `clip`, and the noise has a deviation of `noise * clip`.

        fedmq.Experiment(plan, cohort, dp=fedmq.DP(epsilon=3, delta=1e-5, rounds=20))
    """

    epsilon: float | None = None
    delta: float
    rounds: int | None = None
    noise: float | None = None
    clip: float = 1.0

    def __post_init__(self) -> None:
        checks.number("epsilon", self.epsilon, lambda value: 0 < value < 1e6, "above 0", optional=True)
        checks.number("noise", self.noise, lambda value: 0.1 <= value <= 1e6, "from 0.1 to 1e6", optional=True)
        checks.number("delta", self.delta, lambda value: 0 < value < 1, "above 0 and below 1, such as 1e-5")
        checks.number("clip", self.clip, lambda value: LEAST_CLIP <= value < 1e30, f"at least {LEAST_CLIP:g}")
        checks.count("rounds", self.rounds, optional=True)
        if (self.noise is None) == (self.epsilon is None) or (self.epsilon is None) != (self.rounds is None):
            raise ConfigError("Give DP either epsilon and rounds, or noise.")


def as_privacy(dp: DP) -> Privacy:
    return Privacy(float(dp.noise or 0), float(dp.epsilon or 0), float(dp.delta), float(dp.clip), int(dp.rounds or 0))


@dataclass(frozen=True)
class TopK:
    """Compression that sends the largest `fraction` of each tensor's changes, in 4 bytes each.

    A node adds what it did not send to its next change, so nothing is lost for good.

        fedmq.Experiment(plan, cohort, compression=fedmq.TopK(0.01))
    """

    fraction: float

    def __post_init__(self) -> None:
        checks.number("fraction", self.fraction, lambda share: 0 < share <= 1, "above 0, and at most 1")


def as_compression(given: str | TopK | None) -> Compression | None:
    if isinstance(given, TopK):
        return Compression("top", float(given.fraction))
    if given is not None and given not in ("bf16", "int8"):
        raise ConfigError(f'compression must be "bf16", "int8" or fedmq.TopK(fraction), not {given!r}.')
    return Compression(given) if given else None
