"""A dataset's rows as requests select them, and how many patients lie between one selection and another."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import BinaryIO

import numpy as np

from fedmq.shared.algorithms.preparation import Prepared, needed
from fedmq.shared.algorithms.rows import Patients
from fedmq.shared.data import split
from fedmq.shared.data.table import Table
from fedmq.shared.errors import DataError, FedmqError
from fedmq.shared.privacy import nearness
from fedmq.shared.serde import bundle, codec
from fedmq.shared.serde.messages import MAX_STAGES, Apply, Count, Preparation, Selection, SelectionCounts, Side
from fedmq.shared.serde.tensors import Array


class Selections:
    """It lives in a worker. What it remembers is found by the encoded request for it."""

    def __init__(self, node: str, table: Table) -> None:
        self._node, self._table = node, table
        self.patients = Patients.of(split.patients(table))
        self._prepared = lru_cache(32)(self._prepare)
        self._bits = lru_cache(512)(self._earlier_rows)
        self._origins = lru_cache(32)(_origins)
        self._made: dict[str, Array] = {}  # by the digest of their origin, the most recently needed last

    def lacking(self, preparation: Preparation, files: Mapping[str, BinaryIO]) -> tuple[Preparation, ...]:
        """The origins of the columns that an analysis must make first. Those in `files` are taken in."""
        lacking = {}
        for digest, origin in self._origins(codec.encode(preparation)) if preparation.applied else ():
            if digest in self._made:
                self._made[digest] = self._made.pop(digest)
            elif digest in files:
                self._made[digest] = np.array(bundle.read(files[digest], allow_torch=False), np.float64)
            else:
                lacking[digest] = origin
        for oldest in list(self._made)[:-MAX_STAGES]:
            del self._made[oldest]
        return tuple(lacking.values())

    def prepared(self, preparation: Preparation, any_expression: bool) -> Prepared:
        return self._prepared(codec.encode(preparation), any_expression)

    def extract(self, preparation: Preparation, any_expression: bool, columns: Sequence[str]) -> Table:
        """Only the rows that meet the criteria, with only their labels, and only these `columns` if there are any."""
        prepared = self.prepared(preparation, any_expression)
        table = self._keyed(prepared)
        return (table.only(columns) if columns else table).subset(np.flatnonzero(prepared.kept))

    def mask(self, selection: Selection, any_expression: bool) -> Array:
        """The rows that meet the criteria and lie on the selection's side of the holdout."""
        prepared = self.prepared(for_selecting(selection), any_expression)
        kept = prepared.kept.copy()
        if selection.side != Side.EVERY:
            sides = split.split(self._keyed(prepared), selection.holdout, selection.group)
            kept[sides.held_out if selection.side == Side.TRAINING else sides.training] = False
        return kept

    def counted(self, count: Count, earlier: Sequence[Selection]) -> SelectionCounts:
        selection, least = count.selection, count.thresholds.min_cell
        rows = self.mask(selection, count.any_expression)
        included = self.prepared(for_selecting(selection), count.any_expression).kept
        known = (pair for other in earlier if not _same_split(selection, other) for pair in self._known_rows(other))
        differences = {
            name: self.patients[np.unpackbits(mask, count=len(rows)) != rows].count() for name, mask in known
        }
        return SelectionCounts(
            filtered=bool(selection.preparation.criteria),
            included=self.patients[included].count(),
            excluded=self.patients[~included].count(),
            selected=self.patients[rows].count(),
            other_side=self.patients[included & ~rows].count(),
            slots=nearness.slots(differences, least),
        )

    def _prepare(self, encoded: bytes, any_expression: bool) -> Prepared:
        preparation = codec.decode(Preparation, encoded)
        if not preparation.stages:
            return Prepared.of(self._node, self._table, preparation.study)
        *before, last = preparation.changes
        made = self._made.get(_origin(preparation).digest) if isinstance(last, Apply) else None
        if isinstance(last, Apply) and made is None:
            raise DataError("The column of an analysis is gone.")
        return self.prepared(preparation.with_changes(before), any_expression).after(last, any_expression, made)

    def _keyed(self, prepared: Prepared) -> Table:
        return replace(prepared.table, content_keys=self._content_keys)

    @cached_property
    def _content_keys(self) -> Array | None:
        return split.content_keys(self._table)

    def _known_rows(self, selection: Selection) -> Iterator[tuple[bytes, Array]]:
        """The rows whose sums follow from an answer about `selection`, as bits: its own, and those it leaves out.

        Each set comes with a name, which is the same at every node.
        """
        own = self._bits(encoded := codec.encode(selection))
        included = self._bits(codec.encode(Selection(selection.preparation)))
        if own is not None and included is not None:
            yield b"\0" + encoded, own
            yield b"\1" + encoded, ~own
            if selection.side != Side.EVERY:
                yield b"\2" + encoded, included & ~own

    def _earlier_rows(self, encoded: bytes) -> Array | None:
        try:
            return np.packbits(self.mask(codec.decode(Selection, encoded), any_expression=True))
        except FedmqError:  # The dataset has since lost a column that it names, or a study's analysis made one.
            return None


def for_selecting(selection: Selection) -> Preparation:
    """Without the columns of analyses that neither a criterion nor the holdout depends on."""
    preparation, group = selection.preparation, selection.group
    return needed(preparation, [group] if group else []) if preparation.applied else preparation


def _origin(preparation: Preparation) -> Preparation:
    """Its last stage, which is the step of an analysis, with no more than that depends on."""
    *before, last = preparation.changes
    assert isinstance(last, Apply)
    return preparation.with_changes([*needed(preparation.with_changes(before), last.columns).changes, last])


def _origins(encoded: bytes) -> list[tuple[str, Preparation]]:
    """That of each of a preparation's columns that an analysis makes, with its digest."""
    preparation = codec.decode(Preparation, encoded)
    ends = [end for end, change in enumerate(preparation.changes, 1) if isinstance(change, Apply)]
    origins = (_origin(replace(preparation, stages=preparation.stages[:end])) for end in ends)
    return [(origin.digest, origin) for origin in origins]


def _same_split(first: Selection, second: Selection) -> bool:
    """Whether they are sides of one holdout, or one is a side of the other. The gate counts each side anyway."""
    whole = Side.EVERY in (first.side, second.side)
    return first.preparation == second.preparation and (whole or replace(first, side=second.side) == second)
