"""Floats as fixed-point numbers in several integer limbs, wide enough that their total is the correctly rounded sum."""

import math

import numpy as np

from fedmq.shared.errors import DataError
from fedmq.shared.serde.tensors import Array

LIMBS, _BITS, _POINT = 9, 52, 200
LOW = (1 << _BITS) - 1  # the bits of a limb that hold no carry
_UNITS = np.ldexp(np.ones(LIMBS), _BITS * np.arange(LIMBS) - _POINT)[:, None]
_LARGEST = 2.0 ** (LIMBS * _BITS - _POINT - 12)


def require_fit(values: Array) -> None:
    if not (np.abs(values) < _LARGEST).all():
        raise DataError("A sum is not finite, or too large for secure aggregation. Rescale the columns.")


def as_limbs(values: Array) -> Array:
    require_fit(values)
    return np.fmod(np.trunc(values / _UNITS), 2.0**_BITS).astype(np.int64)


def from_limbs(limbs: Array) -> Array:
    carry(limbs)
    signs = np.where(limbs[-1] >> (_BITS - 1), -1, 1)
    limbs *= signs
    carry(limbs)
    return signs * np.array(list(map(math.fsum, (limbs * _UNITS).T.tolist())), np.float64)


def carry(limbs: Array) -> None:
    for lower, higher in zip(limbs, limbs[1:], strict=False):  # noqa: RUF007
        higher += lower >> _BITS
    limbs &= LOW
