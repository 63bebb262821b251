"""The runs that a fork descends from. Its history begins with theirs, and its rounds are numbered on from there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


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


Lineage = Sequence[Ancestor]  # the eldest first


def trained_by(lineage: Lineage, round: int) -> Ancestor | None:
    """None for a round of the run's own."""
    return next((ancestor for ancestor in lineage if round <= ancestor.round), None)


def has_lapsed(lineage: Lineage, node: str, round: int) -> bool:
    """Whether the node has started afresh since that round."""
    return any(round <= ancestor.round and node in ancestor.afresh for ancestor in lineage)


def may_be_best(lineage: Lineage, round: int) -> bool:
    return not lineage or round > lineage[-1].round or round in lineage[-1].rivals
