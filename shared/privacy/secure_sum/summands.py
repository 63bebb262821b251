"""A node's update as integers that add up in a secure round, and the way back from their total.

Each tensor is scaled by a power of two that fits its largest value on any node. A small sum of *outlines* settles those
scales first. It finds a maximum by summing thermometers: random numbers up to each node's own level, and zeros above.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedmq.shared import weights
from fedmq.shared.errors import RoundError, require
from fedmq.shared.privacy.randomness import Stream
from fedmq.shared.serde.messages import Encoding
from fedmq.shared.serde.tensors import Array

_LEAST, _LEVELS = -255, 512  # of the exponents
_ROUNDING = 1 << 12  # more than that of all the nodes of a round, and of their shares


@dataclass(frozen=True)
class Summand:
    """Flat arrays, each of tensors that have these `sizes`. `trees` go to the researcher beside the sum.

    `exponents` has that of each tensor's largest value, for one array after another.
    """

    values: Mapping[str, Array]
    sizes: Mapping[str, Array]
    exponents: Array
    trees: Mapping[str, object]

    @classmethod
    def of(
        cls,
        arrays: Mapping[str, Array],
        buffers: Mapping[str, Sequence[int]] | None = None,
        trees: Mapping[str, object] | None = None,
    ) -> Self:
        """An array is one tensor, unless `buffers` has the sizes of the tensors in it."""
        values = {name: weights.flat(array) for name, array in arrays.items()}
        inside = {name: (buffers or {}).get(name, [flat.size]) for name, flat in values.items()}
        sizes = {name: np.array([size for size in given if size], np.int64) for name, given in inside.items()}
        peaks = np.concatenate([_peaks(values[name], sizes[name]) for name in values])
        exponents = np.where(peaks > 0, np.maximum(_LEAST, np.frexp(peaks)[1]), _LEAST)
        if not np.isfinite(peaks).all() or exponents.max() >= _LEAST + _LEVELS:
            raise RoundError("The update is too large for secure aggregation, above 1e77. Lower the rate.")
        return cls(values, sizes, exponents, dict(trees or {}))

    def outline(self, seed: bytes) -> Array:
        words = Stream(seed).words(self.exponents.size * _LEVELS, np.uint32).reshape(-1, _LEVELS)
        return (words * (np.arange(_LEVELS) <= self.exponents[:, None] - _LEAST)).ravel()

    def quantised(self, share: float, agreed: Encoding) -> dict[str, Iterator[Array]]:
        """The blocks of each array, times this node's share. All shares add up to 1, so the sum cannot overflow.

        If a scale is too fine for this node, they are all noise. A refusal would tell the size of its own values.
        """
        exponents = np.array(agreed.exponents, np.int64)
        fits = agreed.bits in (16, 32, 64) and exponents.shape == self.exponents.shape
        require(fits and (exponents < _LEAST + _LEVELS).all(), "The scales of a secure round do not fit its update.")
        if (self.exponents > exponents).any():
            return {name: _noise(flat.size, agreed.bits) for name, flat in self.values.items()}
        factors, size = np.ldexp(float(share), agreed.bits - 2 - exponents), agreed.bits // 8

        def blocks(flat: Array, factor: Array) -> Iterator[Array]:
            for span in weights.spans(flat.size):
                scaled = np.multiply(flat[span], factor[span], dtype=np.float64)
                yield np.rint(scaled, out=scaled).astype(f"i{size}").view(f"u{size}")

        return {name: blocks(self.values[name], factor) for name, factor in _by_value(factors, self.sizes).items()}


def _noise(size: int, bits: int) -> Iterator[Array]:
    stream, dtype = Stream(), np.dtype(f"u{bits // 8}")
    for span in weights.spans(size):
        yield stream.words(len(range(size)[span]), dtype).copy()


def signed_total(block: Array) -> Array:
    """Of an unmasked sum. A true one keeps to half of the range, but for rounding, and noise does not."""
    total, limit = block.view(f"i{block.itemsize}"), (1 << (8 * block.itemsize - 2)) + _ROUNDING
    require(-limit <= total.min() and total.max() <= limit, "The nodes' masked values do not add up to an update.")
    return total


def _peaks(flat: Array, sizes: Array) -> Array:
    starts = np.cumsum(sizes) - sizes
    most, least = (extreme.reduceat(flat, starts).astype(np.float64) for extreme in (np.maximum, np.minimum))
    return np.maximum(most, -least)


def _by_value(by_tensor: Array, sizes: Mapping[str, Array]) -> Mapping[str, Array]:
    """For each array, its tensors' numbers repeated for all of their values. A large tensor's take no memory."""
    starts = dict(zip(sizes, itertools.accumulate(map(len, sizes.values()), initial=0), strict=False))

    def repeated(name: str) -> Array:
        own = by_tensor[starts[name] :][: len(sizes[name])]
        return np.broadcast_to(own, tuple(sizes[name])) if own.size == 1 else np.repeat(own, sizes[name])

    return weights.OneAtATime(sizes, repeated)


def encoding(outlines: Array, bits: int) -> Encoding:
    """From the sum of the outlines."""
    levels = np.where(outlines.reshape(-1, _LEVELS) > 0, np.arange(_LEVELS, dtype=np.int16), 0).max(axis=1)
    return Encoding(bits, tuple((_LEAST + levels).tolist()))


def units(agreed: Encoding, sizes: Mapping[str, Array], share: float) -> Mapping[str, Array]:
    """For each value, what 1 in a signed total stands for in the mean over the nodes that hold `share` of the whole."""
    return _by_value(np.ldexp(1.0, np.array(agreed.exponents, np.int64) + 2 - agreed.bits) / share, sizes)
