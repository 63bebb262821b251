"""A node's update as integers that add up in a secure round, and the way back from their total.

Each tensor is scaled by a power of two that fits its largest value on any node. A small sum of *outlines* settles those
scales first. It finds a maximum by summing thermometers: random numbers up to each node's own level, and zeros above.
"""

import math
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


@dataclass(frozen=True)
class Summand:
    """Flat tensors, and for each the exponent of its largest value. `trees` go to the researcher beside the sum."""

    values: Mapping[str, Array]
    exponents: Sequence[int]
    trees: Mapping[str, object]

    @classmethod
    def of(cls, tensors: Mapping[str, Array], trees: Mapping[str, object] | None = None) -> Self:
        flats = {name: weights.flat(tensor) for name, tensor in tensors.items()}
        peaks = [max(float(flat.max(initial=0)), -float(flat.min(initial=0))) for flat in flats.values()]
        exponents = [max(_LEAST, math.frexp(peak)[1]) if peak else _LEAST for peak in peaks]
        if not all(map(math.isfinite, peaks)) or max(exponents) >= _LEAST + _LEVELS:
            raise RoundError("The update is too large for secure aggregation, above 1e77. Lower the rate.")
        return cls(flats, exponents, dict(trees or {}))

    @property
    def layout(self) -> dict[str, int]:
        return {name: flat.size for name, flat in self.values.items()}

    def outline(self) -> Array:
        words = Stream().words(len(self.exponents) * _LEVELS, np.uint32).reshape(-1, _LEVELS)
        return (words * (np.arange(_LEVELS) <= np.array(self.exponents)[:, None] - _LEAST)).ravel()

    def quantised(self, number: int, share: float, agreed: Encoding) -> Iterator[Array]:
        """One tensor times this node's share. All shares add up to 1, so the sum cannot overflow."""
        exponent, size = agreed.exponents[number], agreed.bits // 8
        require(self.exponents[number] <= exponent < _LEAST + _LEVELS, "The agreed scale would overflow.")
        flat, factor = list(self.values.values())[number], math.ldexp(share, agreed.bits - 2 - exponent)
        for span in weights.spans(flat.size):
            scaled = np.multiply(flat[span], factor, dtype=np.float64)
            yield np.rint(scaled, out=scaled).astype(f"i{size}").view(f"u{size}")


def encoding(outlines: Array, bits: int) -> Encoding:
    """From the sum of the outlines."""
    levels = (int(np.flatnonzero(thermometer).max(initial=0)) for thermometer in outlines.reshape(-1, _LEVELS))
    return Encoding(bits, tuple(_LEAST + level for level in levels))


def dequantised(block: Array, exponent: int, share: float) -> Array:
    """The mean over the nodes that hold `share` of the whole."""
    return block.view(f"i{block.itemsize}") * (math.ldexp(1, exponent + 2 - 8 * block.itemsize) / share)
