"""Metrics of the order of the scores, such as the AUC, without a table of the scores ever reaching the researcher.

Weights can make the scores a copy of any column, so scores by label would be that column's table by label.

- Where counts are pooled, the nodes add up a fine histogram among themselves, and release only the metric.
- In the clear, each node releases a sketch: the mean score of each run of min_cell patients or more. Then each works
  out the metric from its own exact scores and the others' sketches. Adding up those corrections to the metric of the
  sketches leaves an error of the second order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from fedmq.shared.algorithms import metrics
from fedmq.shared.algorithms.metrics import Classes, Family
from fedmq.shared.algorithms.plan_step import PlanRows, PlanStep
from fedmq.shared.algorithms.rows import Patients
from fedmq.shared.algorithms.scoring import Scoring, require_classes
from fedmq.shared.algorithms.step import Nodes, Sums, Vector
from fedmq.shared.errors import PolicyError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

_OCTAVES, _MANTISSA = 1 << 9, 1 << 23  # of a float32, with its sign
_MOST_BINS, _LEAST_BINS = 1 << 14, 1 << 9  # for each class, and fewer where there are many classes
_MOST_CUTS = 2  # Each costs a trip. The second serves scores that are tied, or nearly so.
_MOST_RUNS, _POINTS = 200, 8  # in the sketch of one label; and the scores that stand for one run


@dataclass(frozen=True)
class Ranking(Scoring, PlanStep):
    """The metrics of the pooled rows, or in the clear of this node's rows with the other nodes' `sketches`."""

    name = "ranking"
    sketches: Vector | None

    def sums(self, rows: PlanRows, gate: Gate) -> Sums:
        classes = self.classes(self.predictions(rows, gate))
        if gate.secure and not gate.pools:
            raise PolicyError(
                "An owner keeps their counts to themselves (secure_thresholds), so there is no secure AUC."
            )
        if gate.secure:
            tables: Sequence[Array] = list(_pooled_histograms(classes, gate))
        else:
            points = [_exact_points(classes)]
            if self.sketches is not None:
                own = _points(_sketch(classes, rows.patients.spread_over(len(classes.truth)), gate))
                points += [self.sketches.reshape(-1, 4), own * [1, 1, 1, -1]]
            tables = _tables(np.concatenate(points))
        values = _values(self.metrics, tables)
        return {"values": gate.once(np.nan_to_num(values)), "undefined": gate.once(np.isnan(values))}


class Sketch(Scoring, PlanStep):
    name = "score-sketch"

    def sums(self, rows: PlanRows, gate: Gate) -> Sums:
        classes = self.classes(self.predictions(rows, gate))
        return {"runs": _sketch(classes, rows.patients.spread_over(len(classes.truth)), gate)}


def ranking(nodes: Nodes, scoring: Scoring) -> dict[str, float]:
    """Over the rows of all the nodes."""
    nodes = nodes.pooled_or_clear()
    if not needs_sketches(nodes):
        return read(scoring, nodes.sum(Ranking(**vars(scoring), sketches=None)))
    sketches = np.concatenate([_points(part["runs"]) for part in nodes.parts(Sketch(**vars(scoring))).values()])
    rough = _values(scoring.metrics, _tables(sketches))
    parts = nodes.parts(Ranking(**vars(scoring), sketches=sketches.ravel()))
    corrections = [part["values"] - rough for part in parts.values()]
    values = np.clip(rough + np.sum(corrections, axis=0), 0, 1)
    return dict(zip(metrics.among(scoring.metrics, Family.RANKS), values.tolist(), strict=True))


def needs_sketches(nodes: Nodes) -> bool:
    return len(nodes.schema.datasets) > 1 and not nodes.pooled_or_clear().is_secure


def read(scoring: Scoring, sums: Sums) -> dict[str, float]:
    values = np.where(sums["undefined"], np.nan, sums["values"])
    return dict(zip(metrics.among(scoring.metrics, Family.RANKS), values.tolist(), strict=True))


def _values(names: Sequence[str], tables: Sequence[Array]) -> Array:
    wanted = metrics.among(names, Family.RANKS)
    return np.array([metrics.mean(np.array([metrics.value(name, table) for table in tables])) for name in wanted])


def _pooled_histograms(classes: Classes, gate: Gate) -> Array:
    """For each class, the positives and the negatives in bins that each hold few rows, or equal scores.

    The first bins are the octaves of a float32. Each bin is then cut into equal parts, the more the fuller it is.
    """
    bits = (classes.logits.astype(np.float32) + np.float32(0)).view(np.int32).astype(np.int64)  # Adding 0 mends -0.
    ordered = np.where(bits < 0, -1 - bits, bits + 2**31)
    bins, within = np.divmod(ordered / _MANTISSA, 1)
    count, columns = classes.truth.shape[1], np.arange(classes.truth.shape[1])

    def pooled(bins: Array, size: int) -> Array:
        cells = (2 * columns + ~classes.truth) * size + bins.astype(np.int64)
        return gate.pool(np.bincount(cells.ravel(), minlength=2 * count * size)).reshape(count, 2, size)

    tables = pooled(bins, _OCTAVES)
    rows = max(1, int(tables[0].sum()))
    wanted = min(128 * rows, int(np.clip(4 * _MOST_BINS // count, _LEAST_BINS, _MOST_BINS)))
    for _ in range(_MOST_CUTS):
        parts = np.ceil(tables.sum(axis=1) * (wanted / rows)).astype(np.int64)
        firsts, own = parts.cumsum(axis=1) - parts, (columns, bins.astype(np.int64))
        part, within = np.divmod(within * parts[own], 1)
        bins = firsts[own] + part
        tables = pooled(bins, max(1, int(parts.sum(axis=1).max())))
        pairs, unordered = tables.sum(axis=2).prod(axis=1), tables.prod(axis=1).sum(axis=1)
        if (unordered <= pairs * (8 / wanted)).all():
            break
    return tables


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
            for run in _runs(logits[rows], patients[rows], gate.thresholds.min_cell):
                middle = run[len(run) // 2]
                tied = 2 * (run == middle).sum() > len(run)  # Then a mean would count the few that differ.
                runs.append([column, positive, middle if tied else run.mean(), len(run), tied])
    return np.array(runs, np.float64).reshape(-1, 5)


def _runs(scores: Array, patients: Patients, least: int) -> Iterator[Array]:
    """Sorted scores, in runs of at least so many patients that never part equal scores."""
    start, size = 0, max(least, len(scores) // _MOST_RUNS)
    while start < len(scores):
        stop = start
        while stop < len(scores) and patients[start:stop].count() < least:
            stop = int(np.searchsorted(scores, scores[min(stop + size, len(scores)) - 1], side="right"))
        if patients[stop:].count() < least:
            stop = len(scores)
        yield scores[start:stop]
        start = stop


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
