"""Metrics of the order of the scores, such as the AUC, without a table of the scores ever reaching the researcher.

Weights can make the scores a copy of any column, so scores by label would be that column's table by label.

- Where counts are pooled, the nodes add up a fine histogram among themselves, and release only the metric.
- In the clear, each node releases a sketch: the mean score of each run of min_cell patients or more. Then each works
  out the metric from its own exact scores and the others' sketches. Adding up those corrections to the metric of the
  sketches leaves an error of the second order.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from fedmq.shared.algorithms import metrics
from fedmq.shared.algorithms.metrics import Classes, Family, Figures
from fedmq.shared.algorithms.plan_step import PlanRows, PlanStep
from fedmq.shared.algorithms.pooled_bins import pooled_bins
from fedmq.shared.algorithms.rows import Patients
from fedmq.shared.algorithms.scoring import Scoring, require_classes
from fedmq.shared.algorithms.step import Nodes, Sums, Vector
from fedmq.shared.errors import require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

_MOST_RUNS, _POINTS = 200, 8  # in the sketch of one label; and the scores that stand for one run


@dataclass(frozen=True)
class Ranking(Scoring, PlanStep):
    """The metrics of the pooled rows, or in the clear of this node's rows with the other nodes' `sketches`."""

    name = "ranking"
    sketches: Vector | None

    def sums(self, rows: PlanRows, gate: Gate) -> Sums:
        classes = self.classes(self.predictions(rows, gate))
        gate.require_pooling("AUC", "Pass secure=False")
        if gate.secure:
            ranks = pooled_bins(classes.logits, classes.truth, gate)
            tables, unordered = (
                list(ranks.tables),
                (ranks.tables.prod(axis=1, dtype=float) * ranks.is_mixed).sum(axis=1),
            )
        else:
            points = [_exact_points(classes)]
            if self.sketches is not None:
                own = _points(_sketch(classes, rows.patients.spread_over(len(classes.truth)), gate))
                points += [self.sketches.reshape(-1, 4), own * [1, 1, 1, -1]]
            tables, unordered = _tables(np.concatenate(points)), np.zeros(classes.truth.shape[1])
        pairs = np.array([table.sum(axis=1).prod(dtype=float) for table in tables])
        error = metrics.mean(unordered / pairs / 2) if gate.secure else 0.0
        values = np.append(_values(self.metrics, tables), [_variance(tables), error])
        return {"values": gate.once(np.nan_to_num(values)), "undefined": gate.once(np.isnan(values))}


class Sketch(Scoring, PlanStep):
    name = "score-sketch"

    def sums(self, rows: PlanRows, gate: Gate) -> Sums:
        require(not gate.secure, "A sketch is of one node.")  # Its length alone would tell of that node's rows.
        classes = self.classes(self.predictions(rows, gate))
        return {"runs": _sketch(classes, rows.patients.spread_over(len(classes.truth)), gate)}


def ranking(nodes: Nodes, scoring: Scoring) -> Figures:
    """Over the rows of all the nodes."""
    nodes = nodes.pooled_or_clear()
    if not needs_sketches(nodes):
        return read(scoring, nodes.sum(Ranking(**vars(scoring), sketches=None)))
    sketches = np.concatenate([_points(part["runs"]) for part in nodes.parts(Sketch(**vars(scoring))).values()])
    rough = _values(scoring.metrics, tables := _tables(sketches))
    parts = nodes.parts(Ranking(**vars(scoring), sketches=sketches.ravel()))
    corrections = [part["values"][:-2] - rough for part in parts.values()]
    return _figures(scoring, np.clip(rough + np.sum(corrections, axis=0), 0, 1), _variance(tables), error=0.0)


def needs_sketches(nodes: Nodes) -> bool:
    return len(nodes.schema.datasets) > 1 and not nodes.pooled_or_clear().is_secure


def read(scoring: Scoring, sums: Sums) -> Figures:
    *values, variance, error = np.where(sums["undefined"], np.nan, sums["values"])
    return _figures(scoring, np.array(values), variance, error)


def _figures(scoring: Scoring, values: Array, variance: float, error: float) -> Figures:
    found = Figures(dict(zip(metrics.among(scoring.metrics, Family.RANKS), values.tolist(), strict=True)))
    if "auc" in found.values:
        found.add_share("auc", found.values["auc"], variance, error)
    return found


def _variance(tables: Sequence[Array]) -> float:
    """Of the AUC of one column (DeLong and others 1988)."""
    if len(tables) != 1:
        return np.nan
    positives, negatives = tables[0]
    with np.errstate(all="ignore"):
        variances = []
        for own, others in ((positives, negatives), (negatives, positives)):
            below = (others.cumsum() - others / 2) / others.sum()
            variances.append(own @ (below - own @ below / own.sum()) ** 2 / (own.sum() - 1) / own.sum())
    return float(sum(variances))


def _values(names: Sequence[str], tables: Sequence[Array]) -> Array:
    wanted = metrics.among(names, Family.RANKS)
    return np.array([metrics.mean(np.array([metrics.value(name, table) for table in tables])) for name in wanted])


def _exact_points(classes: Classes) -> Array:
    """A point is a class, whether it is a positive, a score and a weight."""
    columns = np.broadcast_to(np.arange(classes.truth.shape[1]), classes.truth.shape)
    parts = (columns, classes.truth, _finite(classes.logits), np.ones_like(classes.logits))
    return np.column_stack([part.ravel() for part in parts])


def _tables(points: Array) -> list[Array]:
    tables = []
    for _, positive, scores, weights in (group.T for group in _grouped(points, points[:, 0])):
        distinct, bins = np.unique(scores, return_inverse=True)
        table = [np.bincount(bins, weights * side, len(distinct)) for side in (positive, 1 - positive)]
        tables.append(np.round(table, 9))  # A node's own sketch cancels, up to rounding.
    return tables


def _sketch(classes: Classes, patients: Patients, gate: Gate) -> Array:
    """A run is a class, whether it is of positives, a score, its rows, and whether most of those have that score."""
    require_classes(classes, patients, gate)
    require_classes(Classes(~classes.truth, classes.called, classes.logits), patients, gate)
    runs = []
    for column, (truth, logits) in enumerate(zip(classes.truth.T, _finite(classes.logits).T, strict=True)):
        for positive in (False, True):
            rows = np.flatnonzero(truth == positive)
            rows = rows[np.argsort(logits[rows], kind="stable")]
            scores = logits[rows]
            for run in map(scores.__getitem__, patients[rows].runs(scores, gate.thresholds.min_cell, _MOST_RUNS)):
                middle = run[len(run) // 2]
                tied = 2 * (run == middle).sum() > len(run)  # Then a mean would count the few that differ.
                runs.append([column, positive, middle if tied else run.mean(), len(run), tied])
    return np.array(runs, np.float64).reshape(-1, 5)


def _points(sketch: Array) -> Array:
    """Each run as a few points, spread around its mean as its neighbours' means and a normal shape suggest."""
    points = [np.zeros((0, 4))]
    for runs in _grouped(sketch, 2 * sketch[:, 0] + sketch[:, 1]):
        column, positive, means, rows, tied = runs.T
        ranks = rows.cumsum()[:, None] + rows[:, None] * ((np.arange(_POINTS) + 0.5) / _POINTS - 1)
        normal = ndtri(ranks / rows.sum())
        centres = normal.mean(axis=1)
        slopes = np.gradient(means, centres) if len(runs) > 1 else np.zeros(1)
        scores = means[:, None] + (slopes * (1 - tied))[:, None] * (normal - centres[:, None])
        parts = np.broadcast_arrays(column[:, None], positive[:, None], scores, rows[:, None] / _POINTS)
        points.append(np.column_stack([part.ravel() for part in parts]))
    return np.concatenate(points)


def _grouped(rows: Array, keys: Array) -> list[Array]:
    order = np.argsort(keys, kind="stable")
    return np.split(rows[order], np.flatnonzero(np.diff(keys[order])) + 1) if len(rows) else []


def _finite(logits: Array) -> Array:
    return logits.clip(-1e300, 1e300)
