"""What a node contributes to a secure sum, as integers that add up, and the way back from their total.

`dense` is for updates. Each tensor is scaled by a power of two that fits its largest value on any node.
`exact` is for statistics: numbers in 512-bit fixed point, and sparse tables of counts in an invertible Bloom lookup
table (Goodrich and Mitzenmacher 2011), so that nobody learns which node has which cell.

Both first sum a small *outline* that settles those scales and sizes. A maximum is found by summing thermometers:
random numbers up to each node's own level, and zeros above it.
"""

import hashlib
import math
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from fedmq.shared import weights
from fedmq.shared.errors import DataError, RoundError, require
from fedmq.shared.privacy.randomness import Stream
from fedmq.shared.serde import codec
from fedmq.shared.serde.tensors import Array

Summand = Mapping[str, Any]
_LEAST, _LEVELS = -255, 512  # of the exponents
_KEY_SIZES = (64, 128, 256, 512, 1024, 2048)  # bytes
_LANE, _POINT, _BIAS = 64, 200, 1 << 495  # bytes, and bits; the bias keeps a lane from borrowing
_HASHES, _MAX_KEYS = 4, 2_000_000


def dense(tensors: Mapping[str, Array]) -> Summand:
    flats = {name: weights.flat(tensor) for name, tensor in tensors.items()}
    peaks = [max(float(flat.max(initial=0)), -float(flat.min(initial=0))) for flat in flats.values()]
    exponents = [max(_LEAST, math.frexp(peak)[1]) if peak else _LEAST for peak in peaks]
    if not all(map(math.isfinite, peaks)) or max(exponents) >= _LEAST + _LEVELS:
        raise RoundError("The update is too large for secure aggregation, above 1e77. Lower the rate.")
    layout = {"dense": {name: flat.size for name, flat in flats.items()}}
    return {"layout": layout, "values": flats, "exponents": exponents}


def exact(sums: Mapping[str, Any]) -> Summand:
    arrays = {name: np.asarray(value) for name, value in sums.items() if not isinstance(value, Counter)}
    if not all(abs(number) < 2**290 for array in arrays.values() for number in array.flat):
        raise DataError("A sum is not finite, or too large for secure aggregation. Rescale the columns.")
    lanes = [round(Fraction(number) * 2**_POINT) for array in arrays.values() for number in array.ravel().tolist()]
    tables = [name for name, value in sums.items() if isinstance(value, Counter)]
    cells = {codec.encode_tree((at, key)): int(n) for at, name in enumerate(tables) for key, n in sums[name].items()}
    if max(map(len, cells), default=0) >= _KEY_SIZES[-1]:
        raise DataError(f"A label is longer than the {_KEY_SIZES[-1]:,} bytes that secure aggregation takes.")
    layout = {"arrays": {name: array.shape for name, array in arrays.items()}, "tables": tables}
    return {"layout": layout, "values": lanes, "cells": cells}


def outline(summand: Summand) -> Array:
    """The small first sum, as words that wrap around."""
    if "exponents" in summand:
        return _thermometers([exponent - _LEAST for exponent in summand["exponents"]], _LEVELS)
    longest = max(map(len, summand["cells"]), default=0)
    level = _thermometers([sum(size <= longest for size in _KEY_SIZES)], len(_KEY_SIZES))
    return np.append(level, np.uint32(len(summand["cells"])))


def encoding(layout: Mapping[str, Any], outlines: Array | None, bits: int) -> dict[str, Any]:
    """From the sum of the outlines. Without tables or tensors there is none, and nothing to settle."""
    if outlines is None:
        return {"keys": 0, "key_size": 0, "salt": b""}
    if "dense" in layout:
        return {"bits": bits, "exponents": [_LEAST + _level(row) for row in outlines.reshape(-1, _LEVELS)]}
    return {"keys": int(outlines[-1]), "key_size": _KEY_SIZES[_level(outlines[:-1])], "salt": secrets.token_bytes(16)}


def quantised(summand: Summand, number: int, share: float, agreed: Mapping[str, Any]) -> Iterator[Array]:
    """One tensor times this node's share. All shares add up to 1, so the sum cannot overflow."""
    exponent, bits = agreed["exponents"][number], agreed["bits"]
    require(summand["exponents"][number] <= exponent < _LEAST + _LEVELS, "The agreed scale would overflow.")
    flat, factor = list(summand["values"].values())[number], math.ldexp(share, bits - 2 - exponent)
    for span in weights.spans(flat.size):
        scaled = np.multiply(flat[span], factor, dtype=np.float64)
        yield np.rint(scaled, out=scaled).astype(f"i{bits // 8}").view(f"u{bits // 8}")


def dequantised(block: Array, exponent: int, share: float) -> Array:
    """The mean over the nodes that hold `share` of the whole."""
    return block.view(f"i{block.itemsize}") * (math.ldexp(1, exponent + 2 - 8 * block.itemsize) / share)


def packed(summand: Summand, agreed: Mapping[str, Any]) -> bytes:
    """An exact summand as one little-endian integer."""
    places, width = _table_shape(agreed)
    require(len(summand["cells"]) <= agreed["keys"] <= _MAX_KEYS and width < 4096, "The agreed table does not fit.")
    table = [0] * (_HASHES * places)
    for key, count in summand["cells"].items():
        require(len(key) < agreed["key_size"], "The agreed table does not fit.")
        for position in _positions(key, agreed):
            table[position] += count * _entry(key, agreed)
    lanes = b"".join((lane + _BIAS).to_bytes(_LANE, "little") for lane in summand["values"])
    return lanes + b"".join(cell.to_bytes(width, "little") for cell in table)


def unpacked(total: bytes, layout: Mapping[str, Any], agreed: Mapping[str, Any], nodes: int) -> dict[str, Any]:
    """Arrays of Fractions, and Counters."""
    sums, start = dict[str, Any](), 0
    for name, shape in layout["arrays"].items():
        lanes = _integers(total[start : (start := start + _LANE * math.prod(shape))], _LANE)
        sums[name] = np.array([Fraction(lane - nodes * _BIAS, 2**_POINT) for lane in lanes], object).reshape(shape)
    sums |= {name: Counter() for name in layout["tables"]}
    for key, count in _peeled(_integers(total[start:], _table_shape(agreed)[1]), agreed):
        table, labels = codec.decode_tree(key)
        sums[layout["tables"][table]][labels] += count
    return sums


def _thermometers(levels: Sequence[int], height: int) -> Array:
    words = Stream().words(len(levels) * height, np.uint32).reshape(-1, height)
    return (words * (np.arange(height) <= np.array(levels)[:, None])).ravel()


def _level(thermometer: Array) -> int:
    return int(np.flatnonzero(thermometer).max(initial=0))


def _table_shape(agreed: Mapping[str, Any]) -> tuple[int, int]:
    """The places for each hash, and the bytes of each. With these, about one table in a million cannot be read."""
    return agreed["keys"] and agreed["keys"] // 2 + 256, 32 + agreed["key_size"] + 8


def _hashed(key: bytes, agreed: Mapping[str, Any]) -> bytes:
    return hashlib.blake2b(key, key=agreed["salt"][:64]).digest()


def _positions(key: bytes, agreed: Mapping[str, Any]) -> list[int]:
    places, words = _table_shape(agreed)[0], _integers(_hashed(key, agreed)[16:48], 8)
    return [at * places + word % places for at, word in enumerate(words)]


def _entry(key: bytes, agreed: Mapping[str, Any]) -> int:
    """A count of 1, a checksum and the key, with room between them for their sums."""
    return (
        1 + (int.from_bytes(_hashed(key, agreed)[:16], "little") << 64) + (int.from_bytes(key + b"\1", "little") << 256)
    )


def _peeled(table: list[int], agreed: Mapping[str, Any]) -> Iterator[tuple[bytes, int]]:
    """A place with only one key in it gives that key, whose removal may leave other places with only one."""
    waiting = list(range(len(table)))
    while waiting:
        cell = table[waiting.pop()]
        if (count := cell & 2**64 - 1) and (number := (cell >> 256) // count):
            key = number.to_bytes((number.bit_length() + 7) // 8, "little")[:-1]
            if cell == count * _entry(key, agreed):
                yield key, count
                for position in _positions(key, agreed):
                    table[position] -= cell
                    waiting.append(position)
    if any(table):
        raise RoundError("By a rare chance, the summed table cannot be read. Ask again.")


def _integers(data: bytes, width: int) -> list[int]:
    return [int.from_bytes(data[start : start + width], "little") for start in range(0, len(data), width)]
