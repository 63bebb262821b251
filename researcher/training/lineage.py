"""The runs that a fork descends from. Its history begins with theirs, and its rounds are numbered on from there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Restart(NamedTuple):
    """A secure `round` was given up after these `nodes` had been asked. Since then they know the run by this `name`."""

    round: int
    name: str
    nodes: Sequence[str]


def name_in(id: str, restarts: Sequence[Restart], round: int) -> str:
    """The name under which the nodes have trained that round of the run `id`."""
    return next((one.name for one in reversed(restarts) if one.round <= round), id)


@dataclass(frozen=True)
class Ancestor:
    """A run up to the `round` at which it was forked, with its `settings` and each node's dataset.

    The nodes in `afresh` did not take their own state into the fork. The metrics of the rounds in `rivals` still
    hold, so those may be the fork's best.
    """

    id: str
    directory: str
    round: int
    settings: Mapping[str, Any]
    datasets: Mapping[str, str]
    criteria: Sequence[str]
    afresh: Sequence[str]
    rivals: Sequence[int]
    restarts: Sequence[Restart] = ()


Lineage = Sequence[Ancestor]  # the eldest first


def trained_by(lineage: Lineage, round: int) -> Ancestor | None:
    """None for a round of the run's own."""
    return next((ancestor for ancestor in lineage if round <= ancestor.round), None)


def has_lapsed(lineage: Lineage, node: str, round: int) -> bool:
    """Whether the node has started afresh since that round."""
    return any(round <= ancestor.round and node in ancestor.afresh for ancestor in lineage)


def may_be_best(lineage: Lineage, round: int) -> bool:
    return not lineage or round > lineage[-1].round or round in lineage[-1].rivals
