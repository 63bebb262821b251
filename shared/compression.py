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
    """`change` is flat."""
    if compression.kind == "bf16":
        return (_bf16(change),)
    if compression.kind == "int8":
        starts = np.arange(0, change.size, _GROUP)
        scales = (np.maximum.reduceat(np.abs(change), starts) / 127).astype(np.float32)
        ratios = change / np.repeat(np.maximum(scales, np.finfo(np.float32).tiny), _GROUP)[: change.size]
        return np.rint(ratios).clip(-127, 127).astype(np.int8), scales
    cut = change.size - math.ceil(compression.fraction * change.size)
    kept = np.sort(np.argpartition(np.abs(change), cut)[cut:])
    return _bf16(change[kept]), (kept % _PAGE).astype(np.uint16), np.bincount(kept // _PAGE).astype(np.uint32)


def _bf16(values: Array) -> Array:
    return values.astype(narrow("bfloat16"))


def decode(parts: Any, size: int) -> Array:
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
