"""Events and censored patients by group and time, in bins that are given or in the finest that the gate allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from fedmq.shared.algorithms import histogram
from fedmq.shared.algorithms.categories import MAX_LABELS, Categories, TooManyLabels, categories
from fedmq.shared.algorithms.crosstab import MAX_CELLS, Cells
from fedmq.shared.algorithms.describe import usual_range
from fedmq.shared.algorithms.factors import Factor, columns_of, complete, plain
from fedmq.shared.algorithms.groups import ONE_GROUP, Grouping
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, TableStep, Vector
from fedmq.shared.errors import ConfigError, DataError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

_MOST_SHARED_TIMES = 20_000  # at one node
_GRID = 200  # steps across the usual range of the times, at least
_PARTS = 8  # of a bin, in which a row's place in it is told


@dataclass(frozen=True)
class Timeline:
    """A time moves up to the end of its bin, and one past the last of the `ends` is censored there.

    Censored rows and events have bins of their own, so that a few of one kind do not widen the other's. `closes` says
    which of the `ends` close a bin: first for the censored, then for the events.
    """

    time: str
    ends: Vector
    closes: Vector

    def __post_init__(self) -> None:
        sound = len(self.ends) and (np.diff(self.ends) > 0).all() and len(self.closes) == 2 * len(self.ends)
        require(sound and all(len(places) for places in self.places()), "A step's times are malformed.")

    def places(self) -> list[Array]:
        return [np.flatnonzero(closes) for closes in self.closes.reshape(2, len(self.ends))]

    def starts(self) -> Array:
        """By end, and censored or not: the place of the end after which its bin begins, or -1 for the first."""
        every = np.arange(len(self.ends))
        return np.column_stack([np.append(-1, own)[np.searchsorted(own, every)] for own in self.places()])

    def placed(self, rows: Rows, kinds: Array) -> tuple[Array, Array]:
        """The end of each row's bin, and its kind of event, which is 0 if it is censored."""
        times = times_of(rows, self.time)
        kinds, bins = np.where(times <= self.ends[-1], kinds, 0), np.zeros(len(rows), np.int64)
        for is_event, places in enumerate(self.places()):
            own = (kinds != 0) == is_event
            bins[own] = places[np.searchsorted(self.ends[places[:-1]], times[own])]
        return bins, kinds


def times_of(rows: Rows, time: str) -> Array:
    rows.require_genuine(time)
    if ((times := rows.numbers(time)) < 0).any():
        raise DataError(f"{time!r} has a negative time here.")
    return times


def kinds_of(rows: Rows, event: Factor) -> Array:
    """0 for a censored row. Without levels, an event is 1."""
    return (rows.flags(event.column or "") if event.levels is None else event.values(rows)).astype(np.int64)


def require_bins(cells: Cells, gate: Gate) -> None:
    """`cells` are by group, by end and by kind."""
    if gate.exact_times:
        _require_groups(cells, gate)
    else:
        cells.require(gate, "A bin's count of events or of censored rows", "Use wider `bins`, or broader groups")


def _require_groups(cells: Cells, gate: Gate) -> None:
    what, remedy = "A group's count of events or of censored rows", "Use broader groups, or more nodes"
    gate.require_cells(cells.patients_once(axis=1).sum(axis=1), what, remedy, unlisted=cells.unlisted)


class Times(Categories):
    name = "times"

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        require(len(self.columns) == 1, "A curve has one time.")
        times_of(rows.present(*self.columns), *self.columns)
        return super().sums(rows, gate)

    def least(self, gate: Gate) -> int:
        return 1 if gate.exact_times else super().least(gate)


@dataclass(frozen=True)
class _ByTime(TableStep):
    """Only the rows count in which all that it `needs` is defined."""

    timeline: Timeline
    event: Factor
    grouping: Grouping = ONE_GROUP
    needs: Sequence[Factor] = ()

    @property
    def by_site(self) -> bool:
        return self.event.column is None

    def complete(self, rows: Rows, gate: Gate) -> Rows:
        rows = self.grouping.members(complete(rows, self.needs, gate), gate)
        return rows.complete(gate, self.timeline.time, *columns_of([self.event]), *self.grouping.columns)

    def cells(self, rows: Rows) -> Cells:
        """By group, by end, and by kind."""
        shape = [len(self.grouping.groups), len(self.timeline.ends), len(self.event.levels or (0, 1))]
        return Cells(
            rows, [self.grouping.numbered(rows), *self.timeline.placed(rows, kinds_of(rows, self.event))], shape
        )


class Survival(_ByTime):
    name = "survival"

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        complete, timeline = self.complete(rows, gate), self.timeline
        require_bins(cells := self.cells(complete), gate)
        bins, kinds = timeline.placed(complete, kinds_of(complete, self.event))
        ends = timeline.ends[bins]
        widths = ends - np.append(timeline.ends, 0)[timeline.starts()[bins, (kinds != 0).astype(np.int64)]]
        lateness = np.where(widths > 0, 1 - (ends - complete.numbers(timeline.time)) / widths, 1).clip(0, 1)
        lateness, weights = (lateness * _PARTS).round() / _PARTS, self.grouping.weights_of(complete)
        sums = {
            "rows": cells.rows,
            "dropped": np.array(len(rows) - len(complete)),
            "late": cells.total(weights * lateness),
        }
        if self.grouping.weights:
            self.grouping.split(complete, gate)
            sums |= {"weights": cells.total(weights), "squares": cells.total(weights**2)}
        return sums


class FinestBins(_ByTime):
    """Which of the ends can go on closing a bin, so that no cell is small. No count leaves the nodes."""

    name = "finest-bins"

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        gate.require_pooling("search for the finest bins", "Give `bins`")
        cells, ends = self.cells(self.complete(rows, gate)), self.timeline.ends
        _require_groups(cells, gate)
        patients = gate.pool(np.array([cells.patients, cells.patients_once(axis=1)]))
        closes = np.zeros((2, len(ends)), bool)
        for is_event, places in enumerate(self.timeline.places()):
            own = patients[:, :, places, 1:] if is_event else patients[:, :, places, :1]
            anywhere, once = own.transpose(0, 1, 3, 2).reshape(2, -1, len(places))
            closes[is_event, places] = _staying(ends[places], anywhere, once, gate)
        return {"closes": gate.once(closes.ravel())}


def _staying(ends: Array, patients: Array, once: Array, gate: Gate) -> Array:
    """Close each bin as soon as it passes in every group. `patients` are by group and end.

    A patient may have rows at several ends, and is among those counted `once` at only one of them.
    """
    before, distinct = (np.pad(counts.cumsum(axis=1), ((0, 0), (1, 0))) for counts in (patients, once))
    latest = int(np.flatnonzero(patients.any(axis=0)).max(initial=0))

    def passes(start: int, stop: int) -> bool:
        at_least = np.maximum(distinct[:, stop] - distinct[:, start], patients[:, start:stop].max(axis=1, initial=0))
        return bool(gate.fit_for_cells(at_least).all())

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
    """Its arrays are by group, by the bin that each of the timeline's ends closes, and by kind of event.

    `weights` and `squares` are the sums of the rows' weights and of their squares. `lateness` is where in its bin the
    average row lies, from 0 to 1. The bins were `given`, or else chosen by the nodes. Then their ends may be
    `discrete`: all the times that there are.
    """

    timeline: Timeline
    rows: Array
    weights: Array
    squares: Array
    lateness: Array
    dropped: int
    given: bool
    discrete: bool

    @property
    def is_exact(self) -> bool:
        return self.discrete and bool(self.timeline.closes.all())

    def event_places(self) -> tuple[Array, Array]:
        """For each bin with events, the place of its end, and that of the first end that its average event reaches.

        Whoever is followed to the second counts as at risk in the bin. At its end, too few would be left.
        """
        weights, ends = self.weights[..., 1:], self.timeline.ends
        closes = np.flatnonzero(weights.any(axis=(0, 2)))
        early = (weights * (1 - self.lateness[..., 1:])).sum(axis=(0, 2))[closes] / weights.sum(axis=(0, 2))[closes]
        starts = self.timeline.starts()[closes, 1]
        times = ends[closes] - early * (ends[closes] - np.append(ends, 0)[starts])
        return closes, np.searchsorted(ends, times).clip(starts + 1, closes)


def survival_table(
    nodes: Nodes,
    time: str,
    event: Factor,
    groups: Grouping,
    bins: histogram.Bins | None,
    needs: Sequence[Factor] = (),
) -> SurvivalTable:
    nodes.schema.require_numeric(time)
    study = nodes.schema.datasets[0].preparation.study
    is_allowed, cells = bool(study and study.exact_times), len(groups.groups) * len(event.levels or (0, 1))
    if bins is None:
        columns = columns_of([*plain(time, *groups.columns), event, *needs])
        known = _named_times(nodes, time, columns, MAX_LABELS if is_allowed else _MOST_SHARED_TIMES)
        known = known if known is not None and len(known) * cells <= MAX_CELLS else None
    else:
        known = _given_ends(nodes, time, bins)
    ends = _grid(usual_range(nodes, time)[1]) if known is None else known
    timeline = Timeline(time, ends, np.ones(2 * len(ends), bool))
    if bins is None and not is_allowed:
        for some in nodes.separately():  # Two bins that pass at a node still pass there when a later node merges them.
            timeline = replace(timeline, closes=some.sum(FinestBins(timeline, event, groups, needs))["closes"] > 0)
    sums = nodes.sum(Survival(timeline, event, groups, needs))
    if not (rows := sums["rows"]).any():
        raise DataError(f"No row has both {time!r} and {event.column!r}.")
    weights = sums.get("weights", rows)
    return SurvivalTable(
        timeline=timeline,
        rows=rows,
        weights=weights,
        squares=sums.get("squares", rows),
        lateness=np.divide(sums["late"], weights, out=np.ones(rows.shape), where=rows > 0).round(12),
        dropped=int(sums["dropped"]),
        given=bins is not None,
        discrete=bins is None and known is not None,
    )


def _named_times(nodes: Nodes, time: str, columns: Sequence[str], most: int) -> Array | None:
    """The times themselves, if each may be named."""
    try:
        found = categories(nodes, [time], complete=columns, most=most, step=Times)
    except TooManyLabels:
        return None
    return None if found.keeping_back or not found.levels[time] else np.unique(np.array(found.levels[time], np.float64))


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
    if not np.isfinite(edges).all():
        raise ConfigError("The bins of a time must end at finite numbers.")
    return np.array(edges[1:] if edges[0] <= 0 and len(edges) > 1 else edges)
