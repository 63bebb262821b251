"""Seeds that depend on their purpose alone, not on what ran before or on any library's version."""

import hashlib

import numpy as np

from fedmq.shared.serde.tensors import Array


def derive(*parts: int | str) -> int:
    """A 63-bit seed for the purpose that `parts` spell out."""
    digest = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def scrambled(numbers: Array) -> Array:
    """The SplitMix64 finaliser (Steele et al. 2014)."""
    mixed = (numbers + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))
