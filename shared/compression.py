"""Lossy forms of the change in a tensor. The node keeps what is lost, and adds it to its next change (Seide 2014)."""

import math
from typing import Any

import numpy as np

from fedmq.shared.errors import ProtocolError, require
from fedmq.shared.serde.messages import Compression
from fedmq.shared.serde.tensors import Array, narrow

_GROUP = 4096  # values that share one scale in int8
_PAGE = 1 << 16  # values within which a position takes two bytes


def encode(change: Array, compression: Compression) -> tuple[Array, ...]:
    """Compress a flat array into one, two or three parts. `decode` knows the method by their number."""
    if compression.kind == "bf16":
        return (_bf16(change),)
    if compression.kind == "int8":
        return _int8(change)
    return _top_k(change, compression.fraction)


def _int8(change: Array) -> tuple[Array, Array]:
    """The values from -127 to 127, and the scale of each group of them."""
    starts = np.arange(0, change.size, _GROUP)
    scales = (np.maximum.reduceat(np.abs(change), starts) / 127).astype(np.float32)
    divisors = np.maximum(scales, np.finfo(np.float32).tiny)
    ratios = change / np.repeat(divisors, _GROUP)[: change.size]
    return np.rint(ratios).clip(-127, 127).astype(np.int8), scales


def _top_k(change: Array, fraction: float) -> tuple[Array, Array, Array]:
    """The values of greatest magnitude, the place of each in its page, and how many of them each page has."""
    cut = change.size - math.ceil(fraction * change.size)
    kept = np.sort(np.argpartition(np.abs(change), cut)[cut:])
    places = (kept % _PAGE).astype(np.uint16)
    counts = np.bincount(kept // _PAGE).astype(np.uint32)
    return _bf16(change[kept]), places, counts


def _bf16(values: Array) -> Array:
    return values.astype(narrow("bfloat16"))


def decode(parts: Any, size: int) -> Array:
    """The flat change of `size` values that `parts` encode. They come from a node, so they may be anything."""
    try:
        match parts:
            case (values,):
                change = values.astype(np.float32)
            case (values, scales):
                change = values * np.repeat(scales.astype(np.float32)[: size // _GROUP + 1], _GROUP)[:size]
            case (values, places, counts) if counts.sum() == len(places):
                change = np.zeros(size, np.float32)
                change[np.repeat(np.arange(len(counts)) * _PAGE, counts) + places] = values
            case _:
                raise ValueError
    except (ValueError, TypeError, IndexError, AttributeError):
        raise ProtocolError("A compressed update is malformed.") from None
    require(change.shape == (size,) and np.isfinite(change).all(), "A compressed update is malformed, or not finite.")
    return change
