"""Bins that each hold few of all the nodes' rows, or equal values. The nodes agree on them, and release nothing."""

from dataclasses import dataclass

import numpy as np

from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

_OCTAVES, _MANTISSA = 1 << 9, 1 << 23  # of a float32, with its sign
_MOST_BINS, _LEAST_BINS = 1 << 14, 1 << 9  # for each column, and fewer where there are many columns
_MOST_CUTS = 2  # Each costs a trip. The second serves values that are tied, or nearly so.


@dataclass(frozen=True)
class PooledBins:
    """`own` has the bin of each of this node's values, in rising order.

    `tables` counts all nodes' rows by column, by flag (true first) and by bin. A bin `is_mixed` if it has values that
    differ as float32.
    """

    own: Array
    tables: Array
    is_mixed: Array


def pooled_bins(values: Array, flags: Array, gate: Gate) -> PooledBins:
    """The first bins are the octaves of a float32. Each bin is then cut into equal parts, the more the fuller it is."""
    bits = (values.astype(np.float32) + np.float32(0)).view(np.int32).astype(np.int64)  # Adding 0 mends -0.
    ordered = np.where(bits < 0, -1 - bits, bits + 2**31)
    bins, within = np.divmod(ordered / _MANTISSA, 1)
    count, columns, bins = values.shape[1], np.arange(values.shape[1]), bins.astype(np.int64)

    def pooled(size: int) -> tuple[Array, Array]:
        """The values in a bin are equal if their sum and that of their squares say so, which they do modulo 2⁶⁴ too."""
        cells, sums = (columns * size + bins).ravel(), np.zeros((4, count * size), np.int64)
        for total, part in zip(sums, (flags, ~flags, ordered, ordered * ordered), strict=True):
            np.add.at(total, cells, part.ravel().astype(np.int64))
        yes, no, first, second = gate.pool(sums).reshape(4, count, size)
        return np.stack([yes, no], axis=1), (yes + no) * second != first * first

    tables, is_mixed = pooled(_OCTAVES)
    rows = max(1, int(tables[0].sum()))
    wanted = min(128 * rows, int(np.clip(4 * _MOST_BINS // count, _LEAST_BINS, _MOST_BINS)))
    for _ in range(_MOST_CUTS):
        crowds = tables.sum(axis=1) * is_mixed
        if not crowds.any():
            break
        shares = crowds / np.maximum(crowds.sum(axis=1, keepdims=True), 1)
        parts = np.maximum(np.ceil(shares * wanted), tables.any(axis=1)).astype(np.int64)
        firsts, own = parts.cumsum(axis=1) - parts, (columns, bins)
        part, within = np.divmod(within * parts[own], 1)
        bins = firsts[own] + part.astype(np.int64)
        tables, is_mixed = pooled(max(1, int(parts.sum(axis=1).max())))
    return PooledBins(bins, tables, is_mixed)
