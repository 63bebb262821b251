"""From a round's replies to its new weights, a block at a time and in double precision."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmq.researcher.training.aggregators import Aggregator, Update
from fedmq.shared import compression, weights
from fedmq.shared.errors import ProtocolError, RoundError
from fedmq.shared.layout import Layout
from fedmq.shared.serde.tensors import Array, Blocks
from fedmq.shared.text import visible
from fedmq.shared.weights import BLOCK, OneAtATime, Weights, flat


@dataclass(frozen=True)
class Stale:
    """An update that began from the older weights `start`. Its change is applied to the current ones, damped."""

    start: Weights
    damping: float


@dataclass(frozen=True)
class Part:
    """What one node adds to an aggregate: its arrays, and how much it counts."""

    arrays: Mapping[str, Array]
    count: float
    stale: Stale | None = None


def weighed(aggregator: Aggregator, updates: Sequence[Update]) -> list[float]:
    counts = np.array(aggregator.weigh(updates), np.float64)
    if counts.shape != (len(updates),) or not (counts >= 0).all() or not 0 < counts.sum() < np.inf:
        raise RoundError(f"{aggregator!r}.weigh must give each update a weight of 0 or more, not all of them 0.")
    return counts.tolist()


def checked(node: str, what: str, given: Any, expected: Weights) -> Weights:
    """Nothing that a node sends reaches the model unless it has the right shapes and finite values."""
    if problem := weights.mismatch(given, expected):
        raise RoundError(f"Its {what} do not fit the model: {problem}.", node=node)
    if name := weights.poisoned(given, expected):
        raise RoundError(f"Its {what} have NaN or infinite values, in {visible(name)}.", node=node)
    return given


def restored(node: str, tree: object, start: Weights, layout: Layout) -> Mapping[str, Array]:
    """A node's arrays from its reply. Tensors that came as a compressed change are rebuilt as they are used."""
    parts = tree if isinstance(tree, dict) else {}
    if not isinstance(changes := parts.get("compressed"), dict):
        return checked(node, "weights", parts.get("weights"), start)
    tensors = layout.unpacked(start)
    whole = checked(node, "weights", parts.get("weights"), {n: old for n, old in tensors.items() if n not in changes})

    def rebuild(name: str) -> Array:
        if name in whole:
            return whole[name]
        try:
            return moved(tensors[name], compression.decode(changes[name], flat(tensors[name]).size))
        except ProtocolError as error:
            raise RoundError(str(error), node=node) from None

    return layout.packed(OneAtATime(tensors, rebuild))


def moved(old: Array, change: Array) -> Array:
    """Flat, and in the precision of whichever has more."""
    return np.add(flat(old), change, dtype=np.promote_types(weights.wide(flat(old).dtype), change.dtype))


def distance(arrays: Mapping[str, Array], start: Weights, names: Sequence[str]) -> float:
    """Between two models, over the arrays of these names. Infinities that both have count for nothing."""
    squares = 0.0
    for name in names:
        new, old = flat(arrays[name]), flat(start[name])
        for span in weights.spans(old.size, BLOCK):
            with np.errstate(invalid="ignore", over="ignore"):
                change = np.subtract(new[span], old[span], dtype=np.promote_types(weights.wide(old.dtype), new.dtype))
                part = float(np.dot(change, change))
            squares += part if math.isfinite(part) else float(np.nansum(change.astype(np.float64) ** 2))
    return math.sqrt(squares)


class Aggregate:
    """`current` has the arrays as `layout` packs them, and `trainable` names tensors."""

    def __init__(
        self,
        aggregator: Aggregator,
        parts: Sequence[Part],
        current: Weights,
        trainable: Sequence[str] = (),
        layout: Layout = Layout(),  # noqa: B008
    ) -> None:
        self._aggregator, self._parts, self._current, self._layout = aggregator, parts, current, layout
        self._trainable = set(layout.arrays_of(trainable))
        counts = np.array([part.count for part in parts], np.float64)
        self._counts, self._shares = counts, counts / counts.sum()
        self._buffer = np.empty((len(parts), max(BLOCK // len(parts), 1024)))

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
                first, *others = (flat(part.arrays[name])[span] for part in self._parts)
                unanimous = np.logical_and.reduce(
                    [first == other for other in (flat(self._current[name])[span], *others)]
                )
                rounded = np.where(unanimous & (not any(part.stale for part in self._parts)), first, rounded).astype(
                    dtype
                )
            yield rounded

    def _blocks(self, name: str) -> Iterator[tuple[slice, Array]]:
        old, flats = flat(self._current[name]), [flat(part.arrays[name]) for part in self._parts]
        for span in weights.spans(old.size, self._buffer.shape[1]):
            values = self._buffer[:, : old[span].size]
            for row, own, part in zip(values, flats, self._parts, strict=True):
                row[:] = own[span]
                # Statistics are left as they are: a variance that was moved by an old difference could turn negative.
                if name in self._trainable and (stale := part.stale):
                    row[:] = old[span] + stale.damping * (row - flat(stale.start[name])[span])
            with np.errstate(invalid="ignore"):
                if self._aggregator.normalize or name not in self._trainable:
                    block = self._combined(values, self._shares)
                else:
                    start = old[span].astype(np.float64)
                    block = start + self._combined(values - start, self._counts)
            yield span, block if np.isfinite(block).all() else self._mended(name, span, block, old[span])

    def _combined(self, values: Array, shares: Array) -> Array:
        block = np.asarray(self._aggregator.combine(values, shares), np.float64)
        if block.shape != values.shape[1:]:
            raise RoundError(f"{self._aggregator!r}.combine must give one value for each column.")
        return block

    def _mended(self, name: str, span: slice, block: Array, old: Array) -> Array:
        """Infinities that the model was built with stay. Any others are the aggregator's doing."""
        if (spoilt := ~np.isfinite(block) & np.isfinite(old)).any():
            tensor = self._layout.tensor_at(name, span.start + int(spoilt.argmax()))
            raise RoundError(f"{self._aggregator!r} made {tensor} NaN or infinite.")
        return np.where(np.isfinite(block), block, old.astype(np.float64))
