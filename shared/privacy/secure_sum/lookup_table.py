"""An invertible Bloom lookup table (Goodrich and Mitzenmacher 2011): sparse rows as an array that can be summed.

Nodes use it to add up counts by label, without any of them learning which node has which label.
"""

import numpy as np

from fedmq.shared.seeds import scrambled
from fedmq.shared.serde.tensors import Array

KEY_BITS = 52  # so that the keys of 2,000 nodes add up without overflow
_HASHES = 4


def places_for(keys: int) -> int:
    """With this many places for each hash, a table of so many keys can nearly always be read."""
    return keys // 2 + 64


def packed(keys: Array, values: Array, places: int) -> Array:
    """`values` has a row of integers for each key."""
    table = np.zeros((_HASHES * places, 3 + values.shape[1]), np.int64)
    _add(table, keys, np.column_stack([np.ones_like(keys), keys, _checksums(keys), values]))
    return table


def unpacked(table: Array) -> tuple[Array, Array, Array] | None:
    """From a sum of tables: the keys in order, how many tables had each, and its summed values. None if it is too full.

    A place with only one key in it gives that key, whose removal may leave other places with only one.
    """
    table, found = table.copy(), [table[:0]]
    while table.any():
        rows = table[table[:, 0] > 0]
        keys = rows[:, 1] // rows[:, 0]
        alone = (keys * rows[:, 0] == rows[:, 1]) & (_checksums(keys) * rows[:, 0] == rows[:, 2])
        keys, first = np.unique(keys[alone], return_index=True)
        if not len(keys) or len(found) > len(table):
            return None
        found.append(rows[alone][first])
        _add(table, keys, -found[-1])
    rows = np.concatenate(found)
    keys = rows[:, 1] // rows[:, 0]
    order = np.argsort(keys)
    return keys[order], rows[order, 0], rows[order, 3:]


def _add(table: Array, keys: Array, rows: Array) -> None:
    places = len(table) // _HASHES
    for number in range(_HASHES):
        np.add.at(table, number * places + _hashed(keys, number + 1) % places, rows)


def _checksums(keys: Array) -> Array:
    return _hashed(keys, 0)


def _hashed(keys: Array, number: int) -> Array:
    mixed = scrambled(keys.astype(np.uint64) + np.uint64(number << 56))
    return (mixed >> np.uint64(64 - KEY_BITS)).astype(np.int64)
