"""Kaplan-Meier curves with exponential Greenwood bands, and the log-rank test, from pooled counts."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fedmq.shared.algorithms import curves, life_table, plots
from fedmq.shared.algorithms.course import Chance, Course
from fedmq.shared.algorithms.factors import Factor
from fedmq.shared.algorithms.groups import Grouping, grouping
from fedmq.shared.algorithms.histogram import Bins
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.algorithms.survival_table import SurvivalTable, survival_table
from fedmq.shared.data.spelling import Label
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import Tabular, listed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MEDIAN_DOUBT = 0.15  # from a median that is given as one number to either end of its range, as a share of it


class Curve(Tabular):
    """A Kaplan-Meier curve.

    `table` has, for each time: at_risk, events, censored, survival, and its 95% band from lower to upper. `dropped`
    rows had a missing value. If the nodes' thresholds allowed no exact curve, `bins` has the ends of the bins that they
    chose for the events, and is otherwise None. Censored rows then have bins of their own, and `table` counts a row as
    at risk until its bin ends. Where the bins are too wide to tell the curve, it is NaN.
    """

    def __init__(self, course: Course) -> None:
        self.course, self.chance = course, Chance(course, 1, as_survival=True)
        self.dropped, self.bins = course.found.dropped, curves.chosen_bins(course.found, course.group)
        self.table = course.table(
            {"survival": self.chance.value, "lower": self.chance.lower, "upper": self.chance.upper}
        )

    def survival(self, t: ArrayLike) -> float | Array:
        """The share that survives beyond one time, or beyond each of several.

        It is NaN past the last bin, and where the bins are too wide to tell.
        """
        return self.chance.at(t)

    def at_risk(self, t: ArrayLike) -> float | Array:
        """The rows that are still followed at one time, or at each of several. Inside a bin it is an estimate."""
        return self.course.at_risk(t)

    @property
    def median_range(self) -> tuple[float, float]:
        """The earliest and the latest time at which the bins let the curve fall to a half. Either may be infinite."""
        course, chance = self.course, self.chance
        may_go_on = course.found.given and course.last_time == course.ends[-1]
        earliest = np.append(
            np.where(chance.jumps, course.ends, course.begins), course.last_time if may_go_on else math.inf
        )
        latest = np.append(course.ends, math.inf)
        return float(earliest[_halved(chance.most)]), float(latest[_halved(chance.least)])

    @property
    def median(self) -> float:
        """The first time by which half have had the event. It is infinite if the curve stays above a half.

        It is interpolated if `median_range` is narrow, and is otherwise NaN.
        """
        low, high = self.median_range
        if low == high:
            return high
        if math.isinf(high):
            return math.nan
        course, survival = self.course, self.course.lives.survival
        step = _halved(1 - survival)
        before, after = np.append(1, survival)[step : step + 2]
        into = 1 if self.chance.jumps[step] else (before - 0.5) / (before - after)
        median = float(course.begins[step] + into * (course.ends[step] - course.begins[step]))
        return median if max(median - low, high - median) <= _MEDIAN_DOUBT * median else math.nan

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the curve, its band and the numbers at risk, on `ax` or in a new figure."""
        return _plotted({"": self}, ax, title="")

    def as_line(self) -> plots.Line:
        """The corners of the curve and of its band, to draw it in a way of your own."""
        return self.chance.line()

    def _table(self) -> list[list[str]]:
        return [["", "rows", "events", "median"], ["all", *_figures(self)]]

    def _remarks(self) -> list[str]:
        return curves.remarks(self.course.found, [self.chance])


class Curves(Tabular, Mapping[Label, Curve]):
    """A `Curve` for each group, with their `logrank` test. `table` has all of their tables."""

    def __init__(self, groups: Grouping, found: SurvivalTable) -> None:
        self._groups, self._found, self.dropped, self.bins = groups, found, found.dropped, curves.chosen_bins(found)
        self._curves = {group: Curve(Course(found, at)) for at, group in enumerate(groups.groups)}
        self.table = pd.concat([curve.table for curve in self.values()], keys=groups.index)
        self.logrank = life_table.logrank([curve.course.lives for curve in self.values()], bool(groups.weights))

    def __getitem__(self, group: Label) -> Curve:
        if group not in self._curves:
            raise KeyError(f"There is no group {group!r}. The groups: {listed(map(repr, self))}.")
        return self._curves[group]

    def __iter__(self) -> Iterator[Label]:
        return iter(self._curves)

    def __len__(self) -> int:
        return len(self._curves)

    @property
    def median(self) -> pd.Series:
        """The median time of each group."""
        return pd.Series([curve.median for curve in self.values()], self._groups.index.rename(None), name="median")

    def at_risk(self, t: ArrayLike) -> pd.DataFrame:
        """A row for each group, with the rows that are still followed at each of these times."""
        times = np.atleast_1d(t)
        return pd.DataFrame([curve.at_risk(times) for curve in self.values()], self._groups.index, times)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw all the curves and the numbers at risk, with the test as the title, on `ax` or in a new figure."""
        return _plotted(
            {f"{self._groups.by} = {group}": curve for group, curve in self.items()}, ax, repr(self.logrank)
        )

    def _table(self) -> list[list[str]]:
        rows = ([str(group), *_figures(curve)] for group, curve in self.items())
        return [[str(self._groups.by), "rows", "events", "median"], *rows]

    def _remarks(self) -> list[str]:
        test = f"{self.logrank!r}{'' if self._found.is_exact else ', on the bins'}"
        return [test, *curves.remarks(self._found, (curve.chance for curve in self.values()))]


def kaplan_meier(
    nodes: Nodes, time: str, event: str, by: str | None, bins: Bins | None, weights: str | None
) -> Curve | Curves:
    nodes.schema.require_numeric(time, event)
    groups = grouping(nodes, by, weights, complete=[time, event])
    found = survival_table(nodes, time, Factor(event, event), groups, bins)
    return Curves(groups, found) if by else Curve(Course(found, 0))


def _halved(incidence: Array) -> int:
    """The first step by which it is a half, or else one past the last."""
    return int(np.append(incidence >= 0.5 - 1e-12, True).argmax())


def _plotted(named: Mapping[str, Curve], ax: "Axes | None", title: str) -> "Axes":
    found = next(iter(named.values())).course.found
    lines = {label: curve.as_line() for label, curve in named.items()}
    ax = plots.curves(lines, ax, time=found.timeline.time, what="survival", title=title)
    plots.numbers_at_risk(ax, {label: curve.at_risk for label, curve in named.items()}, curves.heading(found))
    return ax


def _figures(curve: Curve) -> list[str]:
    (low, high), rows = curve.median_range, curve.course.found.rows[curve.course.group]
    median = f"{high:g}" if low == high else f"over {low:g}" if math.isinf(high) else f"{low:g} to {high:g}"
    return [f"{rows.sum():,}", f"{rows[:, 1].sum():,}", median.replace("inf", "not reached")]
