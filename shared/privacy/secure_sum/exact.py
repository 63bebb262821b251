"""A step's sums as words that add up exactly under a mask.

An integer is one word, which wraps around, and a float is several limbs. The last word is zero, so a total whose masks
did not cancel is known for one.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedmq.shared.errors import require
from fedmq.shared.privacy.randomness import Stream
from fedmq.shared.privacy.secure_sum.limbs import LIMBS, LOW, as_limbs, carry, from_limbs, require_fit
from fedmq.shared.privacy.secure_sum.masks import Mask
from fedmq.shared.serde.tensors import Array

MAX_NODES = 1000  # A limb has 11 spare bits for carries.


@dataclass(frozen=True)
class Shapes:
    """The shapes of the integer arrays and of the float arrays, by name."""

    integers: Mapping[str, tuple[int, ...]]
    floats: Mapping[str, tuple[int, ...]]

    @classmethod
    def of(cls, sums: Mapping[str, Array]) -> Self:
        floats = {name: array.shape for name, array in sums.items() if array.dtype.kind == "f"}
        return cls({name: array.shape for name, array in sums.items() if name not in floats}, floats)

    @property
    def limb_words(self) -> int:
        return LIMBS * sum(map(math.prod, self.floats.values()))

    @property
    def words(self) -> int:
        return self.limb_words + sum(map(math.prod, self.integers.values())) + 1


def require_in_range(sums: Mapping[str, Array]) -> None:
    for array in sums.values():
        if array.dtype.kind == "f":
            require_fit(array)


def masked(sums: Mapping[str, Array], mask: Mask) -> Array:
    shapes = Shapes.of(sums)
    floats = np.concatenate([np.zeros(0), *(sums[name].ravel() for name in shapes.floats)])
    integers = [sums[name].ravel().astype(np.int64) for name in shapes.integers]
    words = np.concatenate([as_limbs(floats).ravel(), *integers, np.zeros(1, np.int64)])
    for sign, seed in mask.terms:
        words += sign * _noise(shapes, Stream(seed))
    # Carried now, the limbs are one number. Left apart, their sums would show something of each node's value.
    carry(words[: shapes.limb_words].reshape(LIMBS, -1))
    return words


def spoilt(shapes: Shapes) -> Array:
    """What nobody can tell from masked sums, and what spoils their total."""
    return _noise(shapes, Stream())


def _noise(shapes: Shapes, stream: Stream) -> Array:
    words = stream.words(shapes.words, np.int64)
    words[: shapes.limb_words] &= LOW
    return words


def total(vectors: Iterable[Array], shapes: Shapes) -> dict[str, Array] | None:
    """None if the masks did not cancel."""
    words = np.zeros(shapes.words, np.int64)
    for vector in vectors:
        require(vector.shape == words.shape and vector.dtype == words.dtype, "A node's masked sums are malformed.")
        words += vector
    if words[-1]:
        return None
    floats = from_limbs(words[: shapes.limb_words].reshape(LIMBS, -1))
    return _split(words[shapes.limb_words :], shapes.integers) | _split(floats, shapes.floats)


def _split(flat: Array, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    arrays, start = {}, 0
    for name, shape in shapes.items():
        arrays[name] = flat[start : start + math.prod(shape)].reshape(shape)
        start += math.prod(shape)
    return arrays
