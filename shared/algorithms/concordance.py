"""Harrell's C: of the pairs in which one patient has the event first, the share in which that one has the higher risk.

Where counts are pooled, the nodes add up a table of times by risks among themselves, and release only the index. In the
clear, only patients of one node are compared. Its variance is the infinitesimal jackknife's, as in R's survival.
"""

import numpy as np

from fedmq.shared.algorithms import metrics
from fedmq.shared.algorithms.metrics import Figures
from fedmq.shared.algorithms.plan_step import PlanRows, PlanStep
from fedmq.shared.algorithms.pooled_bins import pooled_bins
from fedmq.shared.algorithms.scoring import Scoring
from fedmq.shared.algorithms.step import Nodes, Sums
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

_SIDE = 512  # the most bins of times, and of risks, in the pooled table


class Concordance(Scoring, PlanStep):
    name = "concordance"

    def sums(self, rows: PlanRows, gate: Gate) -> Sums:
        times, events, risks = self.predictions(rows, gate).survival()
        gate.require_pooling("c_index", "Pass secure=False")
        patients = rows.patients.spread_over(len(times))
        gate.require_cells(patients[events].count(), "The number of events", "Evaluate on more rows")
        gate.require_rarer_side(patients.rarer_side(times, gate), "the times", "Evaluate on more rows")
        if gate.secure:
            return {"pairs": gate.once(_pooled(times, events, risks, gate))}
        times, risks = (np.unique(values, return_inverse=True)[1] for values in (times, risks))
        return {"pairs": np.append(_pairs(times, events, risks, np.ones(len(times))), 0.0)}


def concordance(nodes: Nodes, scoring: Scoring) -> Figures:
    pairs, net, net_squares, products, pair_squares, unsure = nodes.pooled_or_clear().sum(Concordance(**vars(scoring)))[
        "pairs"
    ]
    found = Figures()
    with np.errstate(all="ignore"):
        somers = net / pairs
        variance = np.maximum(net_squares - 2 * somers * products + somers**2 * pair_squares, 0) / pairs**2 / 4
        found.add_share("c_index", metrics.value("c_index", [pairs, net]), variance, unsure / pairs)
    return found


def _pooled(times: Array, events: Array, risks: Array, gate: Gate) -> Array:
    """With the pairs that the bins could have put on the wrong side, each counted by how wrong."""
    fine = pooled_bins(np.column_stack([times, risks]), np.column_stack([events, events]), gate)
    (time_bins, time_mixed), (risk_bins, risk_mixed) = map(_coarser, fine.tables.sum(axis=1), fine.is_mixed)
    shape = (len(time_mixed), 2, len(risk_mixed))
    cells = np.ravel_multi_index((time_bins[fine.own[:, 0]], events.astype(np.int64), risk_bins[fine.own[:, 1]]), shape)
    table = gate.pool(np.bincount(cells, minlength=np.prod(shape))).reshape(shape).astype(np.float64)
    (censored, died), by_risk = table.sum(axis=2).T, table.sum(axis=0)
    unsure = (died * (censored + (died - 1) / 2)) @ time_mixed
    unsure += (by_risk[1] * (by_risk[0] + (by_risk[1] - 1) / 2)) @ risk_mixed / 2
    when, kind, risk = np.nonzero(table)
    return np.append(_pairs(when, kind == 1, risk, table[when, kind, risk]), unsure)


def _coarser(counts: Array, is_mixed: Array) -> tuple[Array, Array]:
    """The coarse bin of each fine one, and whether each coarse bin has several values."""
    filled, before = counts > 0, counts.cumsum() - counts
    coarse = np.unique(before if filled.sum() < _SIDE else before * _SIDE // counts.sum(), return_inverse=True)[1]
    return coarse, (np.bincount(coarse, filled) > 1) | (np.bincount(coarse, is_mixed) > 0)


def _pairs(times: Array, events: Array, risks: Array, counts: Array) -> Array:
    """Times and risks are ranks, and each entry stands for so many rows.

    It gives the pairs, those in order less those that are not, and the sums of the products of each row's own two.
    """
    order = 2 * times + ~events  # Whoever is censored at a time has outlived those who die then.
    latest, highest, died = order.max(initial=0), risks.max(initial=0), counts * events
    by_order = np.bincount(order, counts), np.bincount(order, died)
    pairs = events * (counts.sum() - by_order[0].cumsum()[order]) + (by_order[1].cumsum() - by_order[1])[order]
    as_first = events * (_later_and_lower(order, risks, counts) - _later_and_lower(order, highest - risks, counts))
    as_second = _later_and_lower(latest - order, highest - risks, died) - _later_and_lower(latest - order, risks, died)
    net = as_first + as_second
    return np.array([counts @ pairs / 2, counts @ net / 2, counts @ net**2, counts @ (net * pairs), counts @ pairs**2])


def _later_and_lower(order: Array, ranks: Array, counts: Array) -> Array:
    """For each entry, the rows that come later in the order and have a lower rank. A pass takes one bit of rank."""
    found, span = np.zeros(len(order)), int(order.max(initial=0)) + 1
    for bit in range(int(ranks.max(initial=0)).bit_length()):
        is_high, block = (ranks >> bit) & 1 == 1, (ranks >> (bit + 1)) * span
        by_key = np.argsort(keys := (block + order)[~is_high], kind="stable")
        keys, before = keys[by_key], np.append(0, counts[~is_high][by_key].cumsum())
        after, end = (np.searchsorted(keys, (block + limit)[is_high], "right") for limit in (order, span - 1))
        found[is_high] += before[end] - before[after]
    return found
