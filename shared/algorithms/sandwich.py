"""Robust and clustered errors: the spread of the rows' scores, between two slices of the model's own covariance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fedmq.shared.algorithms.categories import TooManyLabels, categories
from fedmq.shared.algorithms.crosstab import Cells
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, added
from fedmq.shared.data.spelling import Label
from fedmq.shared.errors import PolicyError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

_MOST_COMPARED = 10_000  # labels at one node. More than that are taken to be its own.
_FEW_CLUSTERS = "A model needs at least {} clusters (min_cell). For a few sites, use `mixed` or the term node()."


@dataclass(frozen=True)
class Clusters:
    """Without a `column`, each row is a cluster. Those that are `shared` have rows at several nodes."""

    column: str | None = None
    shared: Sequence[Label] = ()

    def spread(self, rows: Rows, scores: Array, gate: Gate) -> Sums:
        """`scores` has a row for each row."""
        least, of_shared = gate.thresholds.min_cell, np.zeros((0, scores.shape[1]))
        if self.column and self.shared:
            places = rows.numbered(self.column, self.shared)
            cells = Cells(rows, [places], [len(self.shared)])
            gate.require_cells(cells.patients, "A cluster that spans several nodes", "Use clusters within nodes")
            of_shared = totals_by(places[places >= 0], scores[places >= 0], len(self.shared))
            rows, scores = rows[places < 0], scores[places < 0]
        if self.column:
            codes = rows.clusters(self.column)
            scores = totals_by(codes, scores, codes.max(initial=-1) + 1)
            self._require_many(len(scores), rows.patients.count(), gate)
        return {"meat": scores.T @ scores, "shared": of_shared, "clusters": np.array([len(scores), gate.once(least)])}

    def _require_many(self, own: int, patients: int, gate: Gate) -> None:
        """These are the clusters that lie within the node, and their patients."""
        least = gate.thresholds.min_cell
        if not gate.secure and own <= 1 and not self.shared:  # The node shows no more than it has with its score.
            return

        def many(counts: Array) -> bool:
            everywhere = counts[0] + len(self.shared)
            return bool((everywhere == 0 or everywhere >= least) and gate.fit_for_cells(counts[1]))

        gate.require([own, patients], many, _FEW_CLUSTERS.format(least))


def totals_by(codes: Array, values: Array, size: int) -> Array:
    """The sum of the rows of `values` that have each code."""
    members = sparse.csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)), shape=(size, len(codes)))
    return members @ values


def clusters(nodes: Nodes, column: str | None) -> Clusters:
    return Clusters(column, shared_labels(nodes, column) if column else ())


def shared_labels(nodes: Nodes, column: str) -> Sequence[Label]:
    """Those that several nodes are known to have. Each node's patients are its own, whatever their numbers."""
    datasets = nodes.schema.datasets
    if len(datasets) == 1 or any(one.types.own(column) in (one.identifier, *one.unsettled) for one in datasets):
        return ()
    try:
        return categories(nodes, [column], most=_MOST_COMPARED).spread.get(column, [])
    except TooManyLabels:
        return ()


def covariance(bread: Array, parts: Mapping[tuple[str, ...], Sums]) -> tuple[Array, int]:
    """With the number of clusters."""
    total = added(parts)
    count = int(total["clusters"][0]) + len(total["shared"])
    if count < (least := max(2, *(int(part["clusters"][1]) for part in parts.values()))):
        raise PolicyError(_FEW_CLUSTERS.format(least))
    return bread @ (total["meat"] + total["shared"].T @ total["shared"]) @ bread, count


def kind(is_robust: bool, cluster: str | None) -> str:
    """For a fit's `errors`."""
    return "clustered" if cluster else "robust" if is_robust else "model"
