"""Events and censored patients by group and time, in bins that are given or in the finest that the gate allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from fedmq.shared.algorithms import histogram
from fedmq.shared.algorithms.categories import TooManyLabels, categories
from fedmq.shared.algorithms.crosstab import Cells
from fedmq.shared.algorithms.describe import usual_range
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, TableStep, Vector
from fedmq.shared.data.spelling import Label
from fedmq.shared.errors import DataError, PolicyError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

_MOST_EXACT_TIMES = 20_000  # at one node
_GRID = 200  # steps across the usual range of the times, at least


@dataclass(frozen=True)
class _ByTime(TableStep):
    """A time moves up to the end of its bin, and one past the last of the `ends` is censored there.

    Censored rows and events have bins of their own, so that a few of one kind do not widen the other's. `closes` says
    which of the `ends` close a bin: first for the censored, then for the events.
    """

    time: str
    event: str
    by: str | None
    groups: Sequence[Label]
    ends: Vector
    closes: Vector

    def cells(self, rows: Rows) -> Cells:
        """By group, by end, and censored or not."""
        times, events = rows.numbers(self.time), rows.flags(self.event)
        if (times < 0).any():
            raise DataError(f"{self.time!r} has a negative time here.")
        groups = rows.numbered(self.by, self.groups) if self.by else np.zeros(len(rows), np.int64)
        seen, bins = (events * (times <= self.ends[-1])).astype(np.int64), np.zeros(len(rows), np.int64)
        for kind, places in enumerate(self.places()):
            bins[seen == kind] = places[np.searchsorted(self.ends[places[:-1]], times[seen == kind])]
        return Cells(rows, [groups, bins, seen], [len(self.groups), len(self.ends), 2])

    def places(self) -> list[Array]:
        return [np.flatnonzero(closes) for closes in self.closes.reshape(2, len(self.ends))]

    def complete(self, rows: Rows, gate: Gate) -> Rows:
        return rows.complete(gate, *_columns(self.time, self.event, self.by))


class Survival(_ByTime):
    name = "survival"

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        complete = self.complete(rows, gate)
        cells = self.cells(complete)
        cells.require(gate, "A bin's count of events or of censored rows", "Use wider `bins`, or broader groups")
        return {"counts": cells.rows, "dropped": np.array(len(rows) - len(complete))}


class FinestBins(_ByTime):
    """Which of the ends can go on closing a bin, so that no cell is small. No count leaves the nodes."""

    name = "finest-bins"

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        if gate.secure and not gate.pools:
            raise PolicyError("An owner keeps their counts to themselves (secure_thresholds). Give `bins`.")
        rows = self.complete(rows, gate)
        one_bin = np.tile(np.arange(len(self.ends)) == len(self.ends) - 1, 2)
        widest = replace(self, closes=one_bin).cells(rows)
        gate.require_cells(
            widest.patients[:, -1],
            "A group's count of events or of censored rows",
            "Use broader groups, or more nodes",
            unlisted=widest.unlisted,
        )
        patients, closes = gate.pool(self.cells(rows).patients), np.zeros((2, len(self.ends)), bool)
        for kind, places in enumerate(self.places()):
            closes[kind, places] = _staying(self.ends[places], patients[:, places, kind], gate)
        return {"closes": gate.once(closes.ravel())}


def _staying(ends: Array, patients: Array, gate: Gate) -> Array:
    """Close each bin as soon as it passes in every group. `patients` are by group and end."""
    before = np.concatenate([np.zeros_like(patients[:, :1]), patients.cumsum(axis=1)], axis=1)
    latest = int(np.flatnonzero(patients.any(axis=0)).max(initial=0))

    def passes(start: int, stop: int) -> bool:
        return bool(gate.fit_for_cells(before[:, stop] - before[:, start]).all())

    # No bin may begin just before one patient's time, or end just after the latest one's.
    cuts, filled = [0], 0
    for stop in range(1, latest + 1):
        if not passes(cuts[-1], stop):
            while cuts[-1] > filled:
                cuts.pop()
        else:
            filled = stop if (before[:, stop] > before[:, cuts[-1]]).any() else filled
            cuts.append(stop)
    while len(cuts) > 1 and not passes(cuts[-1], latest + 1):
        cuts.pop()
    last = latest if gate.fit_for_cells(patients[:, latest].sum()) else _round_end(ends, latest)
    stays = np.arange(len(ends)) >= last
    stays[np.array(cuts[1:], np.int64) - 1] = True
    return stays


def _round_end(ends: Array, latest: int) -> int:
    """The place of a number of one significant digit, at or beyond that end."""
    if ends[latest] <= 0:
        return latest
    unit = 10.0 ** math.floor(math.log10(ends[latest]))
    beyond = math.ceil(ends[latest] / unit - 1e-9) * unit
    return int(np.clip(np.searchsorted(ends, beyond * (1 - 1e-9)), latest, len(ends) - 1))


@dataclass(frozen=True)
class SurvivalTable:
    """`counts` is by group, by the bin that each of the `ends` closes, and censored or not."""

    groups: Sequence[Label]
    ends: Array
    counts: Array
    dropped: int
    coarsened: bool  # by the thresholds, where no bins were given


def survival_table(nodes: Nodes, time: str, event: str, by: str | None, bins: histogram.Bins | None) -> SurvivalTable:
    nodes.schema.require(*(columns := _columns(time, event, by)))
    groups = categories(nodes, [by], complete=columns).levels[by] if by else [""]
    exact = _shared_times(nodes, time, columns) if bins is None else _given_ends(nodes, time, bins)
    ends = _grid(usual_range(nodes, time)[1]) if exact is None else exact
    closes = np.ones(2 * len(ends), bool)
    if bins is None:
        for some in nodes.separately():  # Two bins that pass at a node still pass there when a later node merges them.
            closes = some.sum(FinestBins(time, event, by, groups, ends, closes))["closes"] > 0
    sums = nodes.sum(Survival(time, event, by, groups, ends, closes))
    if not sums["counts"].any():
        raise DataError(f"No row has both {time!r} and {event!r}.")
    coarsened = exact is None or not closes.all()
    return SurvivalTable(groups, ends, sums["counts"], int(sums["dropped"]), coarsened)


def _columns(time: str, event: str, by: str | None) -> list[str]:
    return [time, event, by] if by else [time, event]


def _shared_times(nodes: Nodes, time: str, columns: Sequence[str]) -> Array | None:
    """The times themselves, if each is that of enough patients to be named."""
    if not nodes.schema.is_numeric(time):
        raise DataError(f"{time!r} must hold numbers, to be a time.")
    try:
        found = categories(nodes, [time], complete=columns, most=_MOST_EXACT_TIMES)
    except TooManyLabels:
        return None
    return None if found.keeping_back or not found.levels[time] else np.array(found.levels[time], np.float64)


def _grid(usual: float) -> Array:
    """Round steps to twice the usual range, and then numbers of one significant digit, far beyond any time."""
    exponent = math.floor(math.log10(max(usual, 1e-300) / _GRID))
    step = max(digit for digit in (1, 2, 5) if digit * 10.0**exponent <= usual / _GRID or digit == 1)
    fine = [float(f"{step * n}e{exponent}") for n in range(1, math.ceil(2 * usual / (step * 10.0**exponent)) + 1)]
    coarse = [float(f"{digit}e{power}") for power in range(exponent, exponent + 16) for digit in range(1, 10)]
    return np.array([*fine, *(end for end in coarse if end > max(fine, default=0))])


def _given_ends(nodes: Nodes, time: str, bins: histogram.Bins) -> Array:
    """A first edge at 0 only says where the first bin begins."""
    if isinstance(bins, Integral):
        count = histogram.checked_count(bins)
        edges = histogram.round_steps(0, usual_range(nodes, time)[1], count)
    else:
        edges = histogram.checked_edges(bins, least=1)
    return np.array(edges[1:] if edges[0] <= 0 and len(edges) > 1 else edges)
