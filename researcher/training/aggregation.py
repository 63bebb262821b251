"""From a round's replies to its new weights, a block at a time and in double precision."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmq.researcher.training.aggregators import Aggregator, Update
from fedmq.shared import compression, weights
from fedmq.shared.errors import ProtocolError, RoundError
from fedmq.shared.serde.tensors import Array, Blocks
from fedmq.shared.text import visible
from fedmq.shared.weights import BLOCK, OneAtATime, Weights, flat


@dataclass(frozen=True)
class Stale:
    """An update that began from the older weights `start`. Its change is applied to the current ones, damped."""

    start: Weights
    damping: float


def checked(node: str, what: str, given: Any, expected: Weights) -> Weights:
    """Nothing that a node sends reaches the model unless it has the right shapes and finite values."""
    if problem := weights.mismatch(given, expected):
        raise RoundError(f"Its {what} do not fit the model: {problem}.", node=node)
    if name := weights.poisoned(given, expected):
        raise RoundError(f"Its {what} have NaN or infinite values, in {visible(name)}.", node=node)
    return given


def restored(node: str, tree: Any, start: Weights) -> Mapping[str, Array]:
    """A node's weights from its reply. Those that came as a compressed change are rebuilt as they are used."""
    parts = tree if isinstance(tree, dict) else {}
    packed = parts["compressed"] if isinstance(parts.get("compressed"), dict) else {}
    whole = checked(node, "weights", parts.get("weights"), {n: old for n, old in start.items() if n not in packed})

    def rebuild(name: str) -> Array:
        try:
            return (
                whole[name]
                if name in whole
                else moved(start[name], compression.decode(packed[name], flat(start[name]).size))
            )
        except ProtocolError as error:
            raise RoundError(str(error), node=node) from None

    return OneAtATime(start, rebuild) if packed else whole


def moved(old: Array, change: Array) -> Array:
    """Flat, and in the precision of whichever has more."""
    return np.add(flat(old), change, dtype=np.promote_types(weights.wide(flat(old).dtype), change.dtype))


class Aggregate:
    def __init__(
        self,
        aggregator: Aggregator,
        updates: Sequence[Update],
        current: Weights,
        trainable: Sequence[str] = (),
        stale: Mapping[str, Stale] | None = None,
    ) -> None:
        self._aggregator, self._updates, self._current = aggregator, updates, current
        self._trainable, self._stale = set(trainable), stale or {}
        counts = np.array(aggregator.weigh(updates), np.float64)
        if counts.shape != (len(updates),) or not (counts >= 0).all() or not 0 < counts.sum() < np.inf:
            raise RoundError(f"{aggregator!r}.weigh must give each update a weight of 0 or more, not all of them 0.")
        self._shares = counts / counts.sum()
        self._buffer = np.empty((len(updates), max(BLOCK // len(updates), 1024)))

    def weights(self) -> dict[str, Blocks]:
        """In the model's own dtypes, computed as they are written."""
        return {name: Blocks(old.dtype, old.shape, self._rounded(name)) for name, old in self._current.items()}

    def pseudo_gradients(self) -> Weights:
        """The current weights minus the aggregate, before that is rounded to the model's precision."""
        gradients = {}
        for name in (name for name in self._current if name in self._trainable):
            old = self._current[name]
            gradients[name] = np.empty(old.shape, weights.wide(old.dtype))
            for span, block in self._blocks(name):
                flat(gradients[name])[span] = flat(old)[span].astype(np.float64) - block
        return gradients

    def _rounded(self, name: str) -> Iterator[Array]:
        dtype = flat(self._current[name]).dtype
        for span, block in self._blocks(name):
            rounded = (np.rint(block) if weights.is_exact(dtype) else block).astype(dtype)
            if dtype.itemsize >= 8:  # Doubles have no precision to spare, so what no node changed is kept as it is.
                first, *others = (flat(update.weights[name])[span] for update in self._updates)
                unanimous = np.logical_and.reduce(
                    [first == other for other in (flat(self._current[name])[span], *others)]
                )
                rounded = np.where(unanimous & (not self._stale), first, rounded).astype(dtype)
            yield rounded

    def _blocks(self, name: str) -> Iterator[tuple[slice, Array]]:
        old, flats = flat(self._current[name]), [flat(update.weights[name]) for update in self._updates]
        for span in weights.spans(old.size, self._buffer.shape[1]):
            values = self._buffer[:, : old[span].size]
            for row, own, update in zip(values, flats, self._updates, strict=True):
                row[:] = own[span]
                # Statistics are left as they are: a variance that was moved by an old difference could turn negative.
                if name in self._trainable and (stale := self._stale.get(update.node)):
                    row[:] = old[span] + stale.damping * (row - flat(stale.start[name])[span])
            with np.errstate(invalid="ignore"):
                block = np.asarray(self._aggregator.combine(values, self._shares), np.float64)
            if block.shape != values.shape[1:]:
                raise RoundError(f"{self._aggregator!r}.combine must give one value for each column.")
            yield span, block if np.isfinite(block).all() else self._mended(name, block, old[span])

    def _mended(self, name: str, block: Array, old: Array) -> Array:
        """Infinities that the model was built with stay. Any others are the aggregator's doing."""
        if (~np.isfinite(block) & np.isfinite(old)).any():
            raise RoundError(f"{self._aggregator!r} made {name} NaN or infinite.")
        return np.where(np.isfinite(block), block, old.astype(np.float64))
