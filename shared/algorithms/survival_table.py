"""Events and censored patients by group and time, in bins that are given or in the finest that the gate allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from fedmq.shared.algorithms import histogram
from fedmq.shared.algorithms.categories import MAX_LABELS, Categories, TooManyLabels, categories
from fedmq.shared.algorithms.crosstab import MAX_CELLS, Cells, require_size
from fedmq.shared.algorithms.describe import usual_range
from fedmq.shared.algorithms.factors import Factor, columns_of, complete, plain
from fedmq.shared.algorithms.groups import ONE_GROUP, Grouping
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, TableStep
from fedmq.shared.algorithms.timeline import Timeline, finest, require_bins, require_groups, times_of
from fedmq.shared.errors import ConfigError, DataError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

_MOST_SHARED_TIMES = 20_000  # at one node
_UNIT = 1 << 20  # in which nodes add up places within bins
_GRID = 200  # steps across the usual range of the times, at least
_PARTS = 32  # of a bin with scattered times, among which the place of its average row is told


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

    def __post_init__(self) -> None:
        groups, _, kinds = self.timeline.closing.shape
        fits = groups == len(self.grouping.groups) and kinds == len(self.event.levels or (0, 1))
        require(fits, "A step's times are not those of its groups and events.")

    @property
    def by_site(self) -> bool:
        return self.event.column is None

    def complete(self, rows: Rows, gate: Gate) -> Rows:
        rows = self.grouping.members(complete(rows, self.needs, gate), gate)
        return rows.complete(gate, self.timeline.time, *columns_of([self.event]), *self.grouping.columns)

    def placed(self, rows: Rows) -> tuple[tuple[Array, Array, Array], Cells]:
        """By group, by end, and by kind."""
        places = self.timeline.placed(rows, self.grouping.numbered(rows), self.event)
        return places, Cells(rows, places, self.timeline.closing.shape)


class Survival(_ByTime):
    name = "survival"

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        complete, timeline = self.complete(rows, gate), self.timeline
        places, cells = self.placed(complete)
        require_bins(cells, gate)
        times, ends = complete.numbers(timeline.time), timeline.ends[places[1]]
        widths = ends - np.append(timeline.ends, 0)[timeline.starts()[places]]
        lateness = np.where(widths > 0, 1 - (ends - times) / widths, 1).clip(0, 1)
        sums = {
            "rows": cells.rows,
            "dropped": np.array(len(rows) - len(complete)),
            "late": _blurred(lateness, times, cells, gate),
        }
        if self.grouping.weights:
            self.grouping.split(complete, gate)
            weights = self.grouping.weights_of(complete)
            sums |= {"weights": cells.total(weights), "squares": cells.total(weights**2)}
        return sums


def _blurred(lateness: Array, times: Array, cells: Cells, gate: Gate) -> Array:
    """Its sum in each cell, which is exact only where all rows are at their bin's end.

    If a few patients differed from the rest of a cell, an exact sum would count them. So unless min_cell rows have
    times that hardly any other has, it goes in steps of min_cell patients.
    """
    least, (_, codes, sharing) = gate.thresholds.min_cell, np.unique(times, return_inverse=True, return_counts=True)
    totals = map(cells.total, (lateness < 1, sharing[codes] <= 2, lateness * _UNIT))
    counts = np.array([cells.rows, cells.patients, *totals]).round().astype(np.int64)
    rows, patients, early, scattered, late = gate.pool(counts) if gate.pools else counts
    parts = np.maximum(patients // least, np.where(scattered >= least, _PARTS, 1))
    part = np.minimum(np.floor(parts * late / _UNIT / np.maximum(rows, 1)), parts - 1)
    return cells.rows * np.where(early > 0, (part + 0.5) / parts, 1.0)


class FinestBins(_ByTime):
    """Which of the ends can go on closing a bin, so that no cell is small. No count leaves the nodes."""

    name = "finest-bins"

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        gate.require_pooling("search for the finest bins", "Give `bins`")
        cells = self.placed(self.complete(rows, gate))[1]
        require_groups(cells, gate)
        patients, once = gate.pool(np.array([cells.patients, cells.patients_once(axis=1)]))
        return {"closes": gate.once(finest(self.timeline, patients, once, gate.thresholds.min_cell).ravel())}


@dataclass(frozen=True)
class SurvivalTable:
    """Its arrays are by group, by the bin that each of the timeline's ends closes, and by kind of event.

    `weights` and `squares` are the sums of the rows' weights and of their squares. `lateness` is where in its bin the
    average row roughly lies, from 0 to 1. The bins were `given`, or else chosen by the nodes. Then their ends may be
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

    def average_places(self) -> Array:
        """By group, bin and kind: the place of the first end that its average row reaches."""
        ends, starts = self.timeline.ends[:, None], self.timeline.starts()
        times = ends - (1 - self.lateness) * (ends - np.append(ends, 0)[starts])
        return np.searchsorted(ends[:, 0], times).clip(starts + 1, np.arange(len(ends))[:, None])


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
    is_allowed, kinds = bool(study and study.exact_times), len(event.levels or (0, 1))
    cells = len(groups.groups) * kinds
    discrete = False
    if bins is None:
        columns = columns_of([*plain(time, *groups.columns), event, *needs])
        most = MAX_LABELS if is_allowed else _MOST_SHARED_TIMES
        ends, discrete = _named_times(nodes, time, columns, most, room=MAX_CELLS // cells)
        if not discrete:
            grid = _grid(usual_range(nodes, time)[1])
            ends = np.union1d(grid, ends) if len(grid) + len(ends) <= MAX_CELLS // cells else grid
    else:
        ends = _given_ends(nodes, time, bins)
    require_size(len(ends) * cells)
    timeline = Timeline(time, ends, np.ones(len(ends) * cells, bool), kinds)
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
        lateness=np.divide(sums["late"], rows, out=np.ones(rows.shape), where=rows > 0).round(12),
        dropped=int(sums["dropped"]),
        given=bins is not None,
        discrete=discrete,
    )


def _named_times(nodes: Nodes, time: str, columns: Sequence[str], most: int, room: int) -> tuple[Array, bool]:
    """The times that may be named, such as the day on which a trial ends, and whether there are no others."""
    try:
        found = categories(nodes, [time], complete=columns, most=most, step=Times)
    except TooManyLabels:
        return np.zeros(0), False
    times = np.unique(np.array(found.levels[time], np.float64))
    return times, not found.keeping_back and 0 < len(times) <= room


def _grid(usual: float) -> Array:
    """Round steps to twice the usual range. Below them are numbers of two digits, and far beyond those of one."""
    exponent = math.floor(math.log10(max(usual, 1e-290) / _GRID))
    step = max(digit for digit in (1, 2, 5) if digit * 10.0**exponent <= usual / _GRID or digit == 1)
    early = [float(f"{digits}e{power}") for power in range(exponent - 4, exponent) for digits in range(10, 100)]
    fine = [float(f"{step * n}e{exponent}") for n in range(1, math.ceil(2 * usual / (step * 10.0**exponent)) + 1)]
    coarse = [float(f"{digit}e{power}") for power in range(exponent, exponent + 16) for digit in range(1, 10)]
    return np.unique([*early, *fine, *(end for end in coarse if end > max(fine, default=0))])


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
