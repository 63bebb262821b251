"""Bins of time, and the finest in which no count is small."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fedmq.shared.algorithms.crosstab import Cells
from fedmq.shared.algorithms.factors import Factor
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Vector
from fedmq.shared.errors import DataError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

_CROWD = 4  # times the patients that a bin needs, at one time


@dataclass(frozen=True)
class Timeline:
    """A time moves up to the end of its bin, and one past the last of the `ends` is censored there.

    Each group has bins of its own for each of the `kinds` of event, of which the first is the censored rows. So a few
    rows in one do not widen another's. `closes` says which ends close a bin: by group, by end and by kind.
    """

    time: str
    ends: Vector
    closes: Vector
    kinds: int = 2

    def __post_init__(self) -> None:
        is_whole = len(self.ends) and len(self.closes) and self.kinds > 1
        is_whole = is_whole and len(self.closes) % (len(self.ends) * self.kinds) == 0
        is_sound = is_whole and (np.diff(self.ends) > 0).all() and self.closing[:, -1].all()
        require(is_sound, "A step's times are malformed.")

    @property
    def closing(self) -> Array:
        return self.closes.reshape(-1, len(self.ends), self.kinds) != 0

    def of_group(self, group: int) -> "Timeline":
        return replace(self, closes=self.closes.reshape(-1, len(self.ends) * self.kinds)[group])

    def stops(self) -> Array:
        """By group, end and kind: the place of the end that closes its bin."""
        places = np.where(self.closing, np.arange(len(self.ends))[:, None], len(self.ends))
        return np.minimum.accumulate(places[:, ::-1], axis=1)[:, ::-1]

    def starts(self) -> Array:
        """Like `stops`: the place of the end after which its bin begins, or -1 in the first."""
        places = np.where(self.closing, np.arange(len(self.ends))[:, None], -1)
        return np.maximum.accumulate(np.insert(places[:, :-1], 0, -1, axis=1), axis=1)

    def placed(self, rows: Rows, groups: Array, event: Factor) -> tuple[Array, Array, Array]:
        """Each row's group, the end of its bin, and its kind."""
        times = times_of(rows, self.time)
        kinds = np.where(times <= self.ends[-1], kinds_of(rows, event), 0)
        return groups, self.stops()[groups, np.searchsorted(self.ends[:-1], times), kinds], kinds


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
        require_groups(cells, gate)
    else:
        cells.require(gate, "A bin's count of events or of censored rows", "Use wider `bins`, or broader groups")


def require_groups(cells: Cells, gate: Gate) -> None:
    what, remedy = "A group's count of events or of censored rows", "Use broader groups, or more nodes"
    gate.require_cells(cells.patients_once(axis=1).sum(axis=1), what, remedy, unlisted=cells.unlisted)


def finest(timeline: Timeline, patients: Array, once: Array, least: int) -> Array:
    """Those of the timeline's closing ends that can stay, if a bin has no patients or at `least` so many.

    The counts are by group, end and kind. A patient may have rows at several ends, and counts `once` at one of them.
    """
    ends, closing = timeline.ends, timeline.closing
    for group, counts in enumerate(patients):
        latest = _latest(counts.max(axis=1))
        follow_up = ends[latest] if counts[latest].max() >= least else math.inf  # if it ends on one day for many
        for kind, own in enumerate(counts.T):
            places = np.flatnonzero(closing[group, :, kind])
            last = ends[_latest(own)]
            last = last if own[_latest(own)] >= least else min(_rounded_up(last), follow_up)
            stays = ends[places] >= min(last, ends[-1])
            stays[_cuts(own[places].tolist(), once[group, places, kind].tolist(), least)] = True
            closing[group, places, kind] = stays
    return closing


def _cuts(patients: list[int], once: list[int], least: int) -> list[int]:
    """Close each bin as soon as it has enough patients. No bin may begin just before the time of a few."""
    cuts: list[int] = []
    filled, waiting = 0, None  # the cuts up to the last bin with patients, and the patients since then
    for place in range(_latest(np.array(patients)) + 1):
        if patients[place] >= _CROWD * least and waiting is not None and filled:
            cuts[-1], waiting = place - 1, None  # A crowd keeps its own time, and the few before it join the last bin.
        if patients[place] and waiting is None:
            waiting = 0
            if patients[place] < least:
                del cuts[filled:]
        if waiting is None:
            cuts.append(place)
        elif max(waiting := waiting + once[place], patients[place]) >= least:
            cuts.append(place)
            filled, waiting = len(cuts), None
    return cuts[:-1]  # The last bin takes in whoever is waiting, and has an end of another sort.


def _latest(counts: Array) -> int:
    return int(np.flatnonzero(counts).max(initial=0))


def _rounded_up(time: float) -> float:
    """To one significant digit, and a hair less, since ends are compared with it."""
    if time <= 0:
        return time
    unit = 10.0 ** math.floor(math.log10(time))
    return max(time, math.ceil(time / unit - 1e-9) * unit * (1 - 1e-9))
