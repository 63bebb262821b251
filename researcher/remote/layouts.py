"""Refusing rows from two nodes that each have put their columns in order, or numbered their labels, by themselves."""

import weakref
from dataclasses import dataclass

from fedmq.researcher.remote.pointer import Location
from fedmq.shared.data.spelling import name_key
from fedmq.shared.errors import DataError


@dataclass(frozen=True)
class OwnLayout:
    """What was left to a node: the order of these `features`, and perhaps the numbers of the target's labels.

    Only nodes of one `federation` are compared. All virtual nodes count as one.
    """

    federation: int
    target: str | None
    features: tuple[str, ...]
    numbers_labels: bool


_read: weakref.WeakKeyDictionary[Location, set[OwnLayout]] = weakref.WeakKeyDictionary()


def require_no_rival(node: Location, own: OwnLayout) -> None:
    """Call it before rows are read. Which labels a node has is private, so the numbers cannot be compared."""
    for other_node, layouts in list(_read.items()):
        for other in layouts if other_node.name != node.name else ():
            if (other.federation, name_key(other.target)) != (own.federation, name_key(own.target)):
                continue
            both = f"{other_node.name} and {node.name}"
            if own.numbers_labels and other.numbers_labels:
                raise DataError(
                    f"{both} would each number the labels of {own.target!r} that they have, so one number could mean "
                    "two things. Give both the same `classes=[...]`, or use `cohort.loader`."
                )
            ours, theirs = (list(map(name_key, one.features)) for one in (own, other))
            if ours != theirs and set(ours) == set(theirs):
                raise DataError(
                    f"{both} have their columns in different orders. Give both the same `features=[...]`, or use "
                    "`cohort.loader`."
                )
    _read.setdefault(node, set()).add(own)
