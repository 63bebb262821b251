"""What a survival curve and a cumulative incidence share. Where times are in bins, it says no more than they allow."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtri

from fedmq.shared.algorithms.life_table import Lives, from_then_on
from fedmq.shared.algorithms.plots import Line
from fedmq.shared.algorithms.survival_table import SurvivalTable
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import inert, listed

_Z = ndtri(0.975)
_SMALL_CHANGE = 0.1  # of a curve within one bin, across which it may be interpolated in any case


@dataclass(frozen=True)
class Course:
    """One group's part of a survival table."""

    found: SurvivalTable
    group: int

    @cached_property
    def lives(self) -> Lives:
        return Lives.of(self.found, self.group)

    @cached_property
    def filled(self) -> Array:
        """A mask of the ends at which the group has rows."""
        return self.found.rows[self.group].any(axis=1)

    @property
    def ends(self) -> Array:
        return self.found.timeline.ends

    @cached_property
    def earliest(self) -> Array:
        """By end and by kind, the earliest time that a row in that bin can have."""
        found, starts = self.found, self.found.timeline.starts()
        earliest = self.ends[starts + 1] if found.discrete else np.append(self.ends, 0)[starts]
        by_kind = earliest[:, np.minimum(np.arange(found.rows.shape[2]), 1)]
        return np.where(found.lateness[self.group] == 1, self.ends[:, None], by_kind)

    @cached_property
    def first_event(self) -> Array:
        """For each end, the earliest time of an event in its bin."""
        return self.earliest[:, 1:].min(axis=1)

    def table(self, columns: dict[str, Array]) -> pd.DataFrame:
        """The counts, and then `columns`, at the ends that have rows."""
        rows, weights = self.found.rows[self.group], self.found.weights[self.group]
        counts = {"at_risk": from_then_on(weights.sum(axis=1)), "events": weights[:, 1:].sum(axis=1)}
        counts["censored"] = weights[:, 0]
        if self.found.weights is not self.found.rows:
            counts["rows_at_risk"] = from_then_on(rows.sum(axis=1))
        index = pd.Index(self.ends, name=inert(self.found.timeline.time))
        return pd.DataFrame(counts | columns, index)[self.filled]

    def at(self, times: ArrayLike, values: Array, margins: Array, start: float) -> float | Array:
        """A curve has `values` at the ends, and `start` before them.

        Inside a bin it is interpolated if it changes little there, or by less than its margin. Otherwise it is NaN.
        """
        times, ends = np.asarray(times, np.float64), self.ends
        passed, padded = np.searchsorted(ends, times, side="right"), np.append(start, values)
        changes = np.flatnonzero(np.diff(padded))
        result = padded[passed]
        if len(changes):
            coming = changes[np.searchsorted(changes, passed).clip(max=len(changes) - 1)]
            first, change = self.first_event[coming], np.diff(padded)[coming]
            inside = (first < times) & (times < ends[coming])
            with np.errstate(all="ignore"):
                between = result + change * (times - first) / (ends[coming] - first)
            result = np.where(
                inside, np.where(abs(change) <= np.fmax(margins[coming], _SMALL_CHANGE), between, np.nan), result
            )
        is_known = self.found.is_exact or self.lives.survival[-1] == 0
        result = np.where(np.isnan(times) | ((times > self.last_time) & (not is_known)), np.nan, result)
        return result if result.ndim else float(result)

    @property
    def last_time(self) -> float:
        return float(self.ends[self.filled].max(initial=0))

    def at_risk(self, times: ArrayLike) -> float | Array:
        """Inside a bin, its rows are taken to leave evenly, or as late as their average time says."""
        times, total = np.asarray(times, np.float64), 0.0
        weights, lateness = self.found.weights[self.group], self.found.lateness[self.group]
        for kind in range(weights.shape[1]):
            own = np.flatnonzero(weights[:, kind])
            ends, first = np.append(self.ends[own], np.inf), np.append(self.earliest[own, kind], 0)
            staying = np.append(2 * lateness[own, kind] - 1, 0).clip(0, 1)
            inside = np.searchsorted(ends, times).clip(max=len(own))
            with np.errstate(all="ignore"):
                gone = np.where(times > first[inside], (times - first[inside]) / (ends - first)[inside], 0)
            masses = np.append(weights[own, kind], 0)
            total = total + from_then_on(masses)[inside] - masses[inside] * gone * (1 - staying[inside])
        may_go_on = self.found.given and weights[-1, 0] > 0
        result = np.where((times > self.ends[-1]) & may_go_on, np.nan, total)
        return result if result.ndim else float(result)

    def line(self, start: float, *columns: Array) -> Line:
        """It falls straight down at an exact time, and slopes across a bin."""
        times = np.column_stack([self.first_event, self.ends])[self.filled].ravel()
        times = np.minimum.accumulate(np.append(0, times)[::-1])[::-1]
        heights = (np.append(start, column[self.filled]).repeat(2)[:-1] for column in columns)
        return Line(times, *heights)


def band(chance: Array, variance: Array) -> tuple[Array, Array]:
    """The 95% band of a chance, made on the scale of log(-log), where it stays between 0 and 1."""
    with np.errstate(all="ignore"):
        spread = np.exp(_Z * np.sqrt(variance) / (chance * np.log(chance)))
        lower, upper = (np.where((chance > 0) & (chance < 1), chance**power, chance) for power in (1 / spread, spread))
    return lower, upper


def chosen_bins(found: SurvivalTable) -> list[float] | None:
    """The ends of the events' bins, if the nodes chose any."""
    if found.given or found.is_exact:
        return None
    return found.timeline.ends[found.rows[..., 1:].any(axis=(0, 2))].tolist()


def remarks(found: SurvivalTable) -> list[str]:
    told = []
    if bins := chosen_bins(found):
        told.append(
            f"Events are in {len(bins):,} bins, the finest that the nodes' thresholds allow, which end at "
            f"{listed(f'{end:g}' for end in bins)}."
        )
    if found.given:
        told.append(
            f"This is a life table up to {found.timeline.ends[-1]:g}: a censored row is at risk for the share of its "
            "bin that it was followed for."
        )
    if found.weights is not found.rows:
        told.append("Counts are sums of weights, and the bands are robust.")
    if found.dropped:
        told.append(f"{found.dropped:,} rows with a missing value are left out.")
    return told


def heading(found: SurvivalTable) -> str:
    """Of the numbers at risk below a plot."""
    weighted = "" if found.weights is found.rows else ", weighted"
    return f"at risk{weighted}{'' if found.is_exact else ', estimated from bins'}"
