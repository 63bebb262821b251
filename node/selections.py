"""A dataset's rows as requests select them, and how many patients lie between one selection and another."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from fedmq.shared.algorithms.preparation import Prepared
from fedmq.shared.algorithms.rows import Patients
from fedmq.shared.data import split
from fedmq.shared.data.table import Table
from fedmq.shared.errors import FedmqError
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Count, Preparation, Selection, SelectionCounts, Side
from fedmq.shared.serde.tensors import Array


class Selections:
    """It lives in a worker. What it remembers is found by the encoded request for it."""

    def __init__(self, node: str, table: Table) -> None:
        self._node, self._table = node, table
        self.patients = Patients.of(split.patients(table))
        self._prepared = lru_cache(32)(self._prepare)
        self._bits = lru_cache(512)(self._earlier_rows)

    def prepared(self, preparation: Preparation, any_expression: bool) -> Prepared:
        return self._prepared(codec.encode(preparation), any_expression)

    def extract(self, preparation: Preparation, any_expression: bool) -> Table:
        """Only the rows that meet the criteria, with only their labels."""
        prepared = self.prepared(preparation, any_expression)
        return self._keyed(prepared).subset(np.flatnonzero(prepared.kept))

    def mask(self, selection: Selection, any_expression: bool, min_rows: int = 1) -> Array:
        """The rows that meet the criteria and lie on the selection's side of the holdout."""
        prepared = self.prepared(selection.preparation, any_expression)
        kept = prepared.kept.copy()
        if selection.side != Side.EVERY:
            sides = split.split(self._keyed(prepared), selection.holdout, selection.group, min_rows)
            kept[sides.held_out if selection.side == Side.TRAINING else sides.training] = False
        return kept

    def counted(self, count: Count, earlier: Sequence[Selection]) -> SelectionCounts:
        selection, least = count.selection, count.thresholds.min_cell
        rows = self.mask(selection, count.any_expression, count.thresholds.min_rows)
        included = self.prepared(selection.preparation, count.any_expression).kept
        known = (mask for other in earlier if not _same_split(selection, other) for mask in self._known_rows(other))
        distances = [self.patients[np.unpackbits(mask, count=len(rows)) != rows].count() for mask in known]
        return SelectionCounts(
            filtered=bool(selection.preparation.criteria),
            included=self.patients[included].count(),
            excluded=self.patients[~included].count(),
            selected=self.patients[rows].count(),
            other_side=self.patients[included & ~rows].count(),
            too_near=any(0 < distance < least for distance in distances),
            nearest=min([*distances, least]),
        )

    def _prepare(self, encoded: bytes, any_expression: bool) -> Prepared:
        preparation = codec.decode(Preparation, encoded)
        if not preparation.stages:
            return Prepared.of(self._node, self._table, preparation.study)
        *before, last = preparation.changes
        return self.prepared(preparation.with_changes(before), any_expression).after(last, any_expression)

    def _keyed(self, prepared: Prepared) -> Table:
        return replace(prepared.table, content_keys=self._content_keys)

    @cached_property
    def _content_keys(self) -> Array | None:
        return split.content_keys(self._table)

    def _known_rows(self, selection: Selection) -> Iterator[Array]:
        """The rows whose sums follow from an answer about `selection`, as bits: its own, and those it leaves out."""
        own = self._bits(codec.encode(selection))
        included = self._bits(codec.encode(Selection(selection.preparation)))
        if own is not None and included is not None:
            yield from (own, ~own)
            if selection.side != Side.EVERY:
                yield included & ~own

    def _earlier_rows(self, encoded: bytes) -> Array | None:
        try:
            return np.packbits(self.mask(codec.decode(Selection, encoded), any_expression=True))
        except FedmqError:  # The dataset has since lost a column that it names.
            return None


def _same_split(first: Selection, second: Selection) -> bool:
    """Whether they are sides of one holdout, or one is a side of the other. The gate counts each side anyway."""
    whole = Side.EVERY in (first.side, second.side)
    return first.preparation == second.preparation and (whole or replace(first, side=second.side) == second)
