"""Bins that each hold few of all the nodes' rows, or equal values. The nodes agree on them, and release nothing."""

from dataclasses import dataclass

import numpy as np

from fedmq.shared import seeds
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

_LEAST_EXPONENT, _OCTAVES = -127, 1 << 9  # the range of a float32, with either sign
_BITS = 44  # of a value that count. Beyond them, values differ by how a machine has rounded them.
_MOST_BINS, _LEAST_BINS = 1 << 14, 1 << 9  # for each column, and fewer where there are many columns
_USUAL_CUTS, _MOST_CUTS = 2, 6  # Each costs a trip. The further ones serve values that lie very close together.
_CROWD = 256  # A bin with one in so many of the rows is worth a further cut.


@dataclass(frozen=True)
class PooledBins:
    """`own` has the bin of each of this node's values, in rising order.

    `tables` counts all nodes' rows by column, by flag (true first) and by bin. A bin `is_mixed` if it has values that
    differ within their first 13 digits.
    """

    own: Array
    tables: Array
    is_mixed: Array


def pooled_bins(values: Array, flags: Array, gate: Gate) -> PooledBins:
    """The first bins are the octaves of a float32. Each bin is then cut into equal parts, the more the fuller it is."""
    bins, within = _octaves(values)
    count, columns = values.shape[1], np.arange(values.shape[1])
    keys = (bins << _BITS) + np.ldexp(within, _BITS).astype(np.int64)
    marks = (seeds.scrambled(keys.astype(np.uint64)) >> np.uint64(32)).astype(np.int64)

    def pooled(size: int) -> tuple[Array, Array]:
        """The values in a bin are equal if the sum of their marks and that of the squares say so, modulo 2⁶⁴."""
        cells, sums = (columns * size + bins).ravel(), np.zeros((4, count * size), np.int64)
        for total, part in zip(sums, (flags, ~flags, marks, marks * marks), strict=True):
            np.add.at(total, cells, part.ravel().astype(np.int64))
        yes, no, first, second = gate.pool(sums).reshape(4, count, size)
        return np.stack([yes, no], axis=1), (yes + no) * second != first * first

    tables, is_mixed = pooled(_OCTAVES)
    rows = max(1, int(tables[0].sum()))
    wanted = min(128 * rows, int(np.clip(4 * _MOST_BINS // count, _LEAST_BINS, _MOST_BINS)))
    for cut in range(_MOST_CUTS):
        crowds = tables.sum(axis=1) * is_mixed
        if crowds.max() <= (0 if cut < _USUAL_CUTS else max(rows // _CROWD, 2)):
            break
        shares = crowds / np.maximum(crowds.sum(axis=1, keepdims=True), 1)
        parts = np.maximum(np.ceil(shares * wanted), tables.any(axis=1)).astype(np.int64)
        firsts, own = parts.cumsum(axis=1) - parts, (columns, bins)
        part, within = np.divmod(within * parts[own], 1)
        bins = firsts[own] + part.astype(np.int64)
        tables, is_mixed = pooled(max(1, int(parts.sum(axis=1).max())))
    return PooledBins(bins, tables, is_mixed)


def _octaves(values: Array) -> tuple[Array, Array]:
    """Each value's octave, in rising order, and its place in that octave, from 0 to below 1."""
    half = _OCTAVES // 2
    magnitudes = np.abs(values.astype(np.float64)).clip(
        2.0 ** (_LEAST_EXPONENT - 1), 2.0 ** (_LEAST_EXPONENT + half - 2)
    )
    mantissas, exponents = np.frexp(magnitudes)
    steps = np.rint(np.ldexp(2 * mantissas - 1, _BITS)).astype(np.int64)
    distances = ((exponents.astype(np.int64) - _LEAST_EXPONENT) << _BITS) + steps
    octaves, places = np.divmod((half << _BITS) + np.where(values < 0, -distances, distances), 1 << _BITS)
    return octaves, np.ldexp(places.astype(np.float64), -_BITS)
