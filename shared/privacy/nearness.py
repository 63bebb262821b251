"""Whether a selection differs by only a few patients from an earlier one, at one node or over those of a secure sum.

A small difference at one node is cleared by the other nodes' differences from that same selection. A node that was
never asked about it clears nothing. So that the nodes can add these up, each earlier selection has a slot, the same at
every node. Two that share a slot can only cause a refusal.
"""

import hashlib
import hmac
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from fedmq.shared.serde.messages import Slot
from fedmq.shared.serde.tensors import Array

_SLOTS = 256
_MARKS = 2**23  # so that the square of their sum over 200 nodes has 64 bits


def slots(differences: Mapping[bytes, int], least: int) -> tuple[Slot, ...]:
    """From the patients by which it differs from each earlier set of rows, under a name that every node gives it."""
    by_slot = defaultdict[int, dict[bytes, int]](dict)
    for name, patients in differences.items():
        digest = hashlib.sha256(name).digest()
        by_slot[int.from_bytes(digest) % _SLOTS][digest] = patients
    return tuple(
        Slot(
            number,
            digest=hashlib.sha256(b"".join(sorted(own))).digest(),
            nearest=min(least, *own.values()),
            too_near=any(0 < patients < least for patients in own.values()),
        )
        for number, own in sorted(by_slot.items())
    )


def as_counts(slots: Sequence[Slot], secret: bytes) -> Array:
    """A slot's mark stands for its selections. Without the nodes' `secret`, nobody can find others with that mark."""
    counts = np.zeros((5, _SLOTS), np.int64)
    for slot in slots:
        mark = int.from_bytes(hmac.digest(secret, slot.digest, "sha256")) % _MARKS
        counts[:, slot.number] = slot.too_near, slot.nearest, 1, mark, mark**2
    return counts


def is_far(counts: Array, least: int) -> Array:
    """For each slot of one node's counts, or of their total."""
    too_near, nearest, nodes, marks, squares = counts
    marks_agree = nodes * squares == marks**2  # They have no variance.
    return (too_near == 0) | (marks_agree & (nearest >= least))
