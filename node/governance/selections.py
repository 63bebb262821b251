"""Counts the patients in a selection of rows, and by how many it differs from those answered before.

The consumer does this, since a plan's worker is never given the rows outside its own `where`.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedmq.node.datasets import snapshots
from fedmq.node.state.answered import CLEAR, History
from fedmq.shared.algorithms.rows import Patients
from fedmq.shared.data import split
from fedmq.shared.data.selection import selected
from fedmq.shared.errors import FedmqError
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Selection, SelectionCounts, Side, Thresholds
from fedmq.shared.serde.tensors import Array


@lru_cache(256)
def counted(
    snapshot: Path, encoded: bytes, history: History, thresholds: Thresholds, pooled_over: str
) -> SelectionCounts:
    """`encoded` is a `Selection`. One that has passed with some nodes' counts must pass again with any others."""
    table, selection = snapshots.load(snapshot), codec.decode(Selection, encoded)
    patients = Patients.of(split.patients(table))
    rows = selected(table, selection, thresholds.min_rows)
    included = selected(table, Selection(selection.where), thresholds.min_rows)
    earlier = [codec.decode(Selection, one) for one in dict(history)]
    known = (mask for other in earlier if not _same_split(selection, other) for mask in _known_rows(snapshot, other))
    distances = [patients[np.unpackbits(mask, count=table.rows) != rows].count() for mask in known]
    is_new = (encoded, CLEAR) not in history and (encoded, pooled_over) not in history
    return SelectionCounts(
        filtered=bool(selection.where),
        included=patients[included].count(),
        excluded=patients[~included].count(),
        selected=patients[rows].count(),
        other_side=patients[included & ~rows].count(),
        too_near=is_new and any(0 < distance < thresholds.min_cell for distance in distances),
        nearest=min([*distances, thresholds.min_cell]),
    )


def _same_split(first: Selection, second: Selection) -> bool:
    """Whether they are sides of one holdout, or one is a side of the other. The gate counts each side anyway."""
    whole = Side.EVERY in (first.side, second.side)
    return first.where == second.where and (whole or replace(first, side=second.side) == second)


def _known_rows(snapshot: Path, selection: Selection) -> Iterator[Array]:
    """The rows whose sums follow from an answer about `selection`, as bits: its own, and those that it leaves out."""
    own = _bits(snapshot, codec.encode(selection))
    included = _bits(snapshot, codec.encode(Selection(selection.where)))
    if own is not None and included is not None:
        yield from (own, ~own)
        if selection.side != Side.EVERY:
            yield included & ~own


@lru_cache(512)
def _bits(snapshot: Path, encoded: bytes) -> Array | None:
    try:
        return np.packbits(selected(snapshots.load(snapshot), codec.decode(Selection, encoded), min_rows=1))
    except FedmqError:  # The dataset has since lost a column that it names.
        return None
