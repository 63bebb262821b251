"""A step's sums as words that add up exactly under a mask.

An integer is one word, which wraps around. A float is a fixed-point number in several limbs, wide enough that the
total is the correctly rounded sum. The last word is zero, so a total whose masks did not cancel is known for one.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedmq.shared.errors import DataError, require
from fedmq.shared.privacy.randomness import Stream
from fedmq.shared.privacy.secure_sum.masks import Mask
from fedmq.shared.serde.tensors import Array

MAX_NODES = 1000  # A limb has 11 spare bits for carries.
_LIMBS, _BITS, _POINT = 9, 52, 200
_LOW = (1 << _BITS) - 1
_UNITS = np.ldexp(np.ones(_LIMBS), _BITS * np.arange(_LIMBS) - _POINT)[:, None]
_LARGEST = 2.0 ** (_LIMBS * _BITS - _POINT - 12)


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
        return _LIMBS * sum(map(math.prod, self.floats.values()))

    @property
    def words(self) -> int:
        return self.limb_words + sum(map(math.prod, self.integers.values())) + 1


def masked(sums: Mapping[str, Array], mask: Mask) -> Array:
    shapes = Shapes.of(sums)
    floats = np.concatenate([np.zeros(0), *(sums[name].ravel() for name in shapes.floats)])
    integers = [sums[name].ravel().astype(np.int64) for name in shapes.integers]
    words = np.concatenate([as_limbs(floats).ravel(), *integers, np.zeros(1, np.int64)])
    for sign, seed in mask.terms:
        words += sign * _noise(shapes, Stream(seed))
    # Carried now, the limbs are one number. Left apart, their sums would show something of each node's value.
    _carry(words[: shapes.limb_words].reshape(_LIMBS, -1))
    return words


def spoilt(shapes: Shapes) -> Array:
    """What nobody can tell from masked sums, and what spoils their total."""
    return _noise(shapes, Stream())


def _noise(shapes: Shapes, stream: Stream) -> Array:
    words = stream.words(shapes.words, np.int64)
    words[: shapes.limb_words] &= _LOW
    return words


def total(vectors: Iterable[Array], shapes: Shapes) -> dict[str, Array] | None:
    """None if the masks did not cancel."""
    words = np.zeros(shapes.words, np.int64)
    for vector in vectors:
        require(vector.shape == words.shape and vector.dtype == words.dtype, "A node's masked sums are malformed.")
        words += vector
    if words[-1]:
        return None
    floats = from_limbs(words[: shapes.limb_words].reshape(_LIMBS, -1))
    return _split(words[shapes.limb_words :], shapes.integers) | _split(floats, shapes.floats)


def as_limbs(values: Array) -> Array:
    if not (np.abs(values) < _LARGEST).all():
        raise DataError("A sum is not finite, or too large for secure aggregation. Rescale the columns.")
    return np.fmod(np.trunc(values / _UNITS), 2.0**_BITS).astype(np.int64)


def from_limbs(limbs: Array) -> Array:
    _carry(limbs)
    signs = np.where(limbs[-1] >> (_BITS - 1), -1, 1)
    limbs *= signs
    _carry(limbs)
    return signs * np.array(list(map(math.fsum, (limbs * _UNITS).T.tolist())), np.float64)


def _carry(limbs: Array) -> None:
    for lower, higher in zip(limbs, limbs[1:], strict=False):  # noqa: RUF007
        higher += lower >> _BITS
    limbs &= _LOW


def _split(flat: Array, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    arrays, start = {}, 0
    for name, shape in shapes.items():
        arrays[name] = flat[start : start + math.prod(shape)].reshape(shape)
        start += math.prod(shape)
    return arrays
