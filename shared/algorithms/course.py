"""One group's course over time, as far as its bins tell it.

A bin's rows are spread over the times within it, so that their average is the one that the nodes gave. A chance is
computed from those. It is known where it could not be much different, wherever in their bins the events lay.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fedmq.shared.algorithms.life_table import Lives, from_then_on
from fedmq.shared.algorithms.metrics import Z
from fedmq.shared.algorithms.plots import Line
from fedmq.shared.algorithms.survival_table import SurvivalTable
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import inert

_MOST_DOUBT = 0.1  # from a chance that is known to the least and to the most that it can be
_TILTS = np.geomspace(1e-3, 1e9, 2000)  # of a density exp(-tilt * x) between 0 and 1
_MEANS = 1 / _TILTS + np.exp(-_TILTS) / np.expm1(-_TILTS)


@dataclass(frozen=True)
class Course:
    """A *step* is the stretch of time up to one of the `ends`, and a bin is one or more steps."""

    found: SurvivalTable
    group: int

    @property
    def ends(self) -> Array:
        return self.found.timeline.ends

    @cached_property
    def begins(self) -> Array:
        return np.append(0, self.ends[:-1])

    @cached_property
    def bins(self) -> tuple[Array, Array]:
        """By step and kind: the first and the last step of its bin."""
        timeline = self.found.timeline.of_group(self.group)
        return timeline.starts()[0] + 1, timeline.stops()[0]

    def of_bin(self, by_group: Array) -> Array:
        """By step and kind, what its bin has in one of the survival table's arrays."""
        return np.take_along_axis(by_group[self.group], self.bins[1], axis=0)

    @cached_property
    def lateness(self) -> Array:
        """By step and kind: where in the step its average row lies."""
        first, last = self.bins
        return np.where(self.found.discrete, 1.0, np.where(first == last, self.of_bin(self.found.lateness), 0.5))

    @cached_property
    def shares(self) -> Array:
        """By step and kind: its share of its bin's rows."""
        first, last = self.bins
        mean = self.of_bin(self.found.lateness) - self.found.discrete / (2 * (last + 1 - first))
        with np.errstate(all="ignore"):
            begun, ended = (
                _share_before((times[:, None] - self.begins[first]) / (self.ends[last] - self.begins[first]), mean)
                for times in (self.begins, self.ends)
            )
        return np.where(first == last, 1.0, ended - begun)

    @cached_property
    def weights(self) -> Array:
        """By step and kind."""
        return self.of_bin(self.found.weights) * self.shares

    @cached_property
    def lives(self) -> Lives:
        """A censored row is at risk for the share of its step that it was followed for."""
        parts = self.weights.copy(), self.of_bin(self.found.squares) * self.shares
        for part in parts:
            early = part[:, 0] * (1 - self.lateness[:, 0])
            part[:, 0] += np.append(early[1:], 0) - early
        return Lives(*parts)

    @cached_property
    def filled(self) -> Array:
        """A mask of the ends that close a bin with rows."""
        return self.found.rows[self.group].any(axis=1)

    @property
    def last_time(self) -> float:
        return float(self.ends[self.filled].max(initial=0))

    def table(self, columns: dict[str, Array]) -> pd.DataFrame:
        """The counts, and then `columns`, at the ends of the bins."""
        rows, weights = self.found.rows[self.group], self.found.weights[self.group]
        counts = {"at_risk": from_then_on(weights.sum(axis=1)), "events": weights[:, 1:].sum(axis=1)}
        counts["censored"] = weights[:, 0]
        if self.found.weights is not self.found.rows:
            counts["rows_at_risk"] = from_then_on(rows.sum(axis=1))
        index = pd.Index(self.ends, name=inert(self.found.timeline.time))
        return pd.DataFrame(counts | columns, index)[self.filled]

    def step_at(self, times: Array) -> tuple[Array, Array]:
        """The step that each time lies in, and how far into it, from 0 to 1."""
        step = np.searchsorted(self.ends[:-1], times)
        with np.errstate(all="ignore"):
            into = (times - self.begins[step]) / (self.ends - self.begins)[step]
        return step, np.where(times >= self.ends[step], 1, into.clip(0, 1))

    def at_risk(self, times: ArrayLike) -> float | Array:
        """Inside a step, its rows are taken to leave evenly, or as late as their average time says."""
        times = np.asarray(times, np.float64)
        (step, into), is_past = self.step_at(times), times > self.ends[-1]
        leaving = (self.weights * (2 - 2 * self.lateness).clip(0, 1)).sum(axis=1)
        may_go_on = self.found.given and self.weights[-1, 0] > 0
        result = from_then_on(self.weights.sum(axis=1))[step] - leaving[step] * into
        result = np.where(is_past, np.nan if may_go_on else 0, result)
        return result if result.ndim else float(result)


def _share_before(place: Array, mean: Array) -> Array:
    """Under the exponential density between 0 and 1 that has this mean."""
    is_late = mean > 0.5
    tilt = np.interp(np.where(is_late, 1 - mean, mean), _MEANS[::-1], _TILTS[::-1])
    share = np.expm1(-tilt * np.where(is_late, 1 - place, place)) / np.expm1(-tilt)
    return np.where(is_late, 1 - share, share)


class Chance:
    """The chance of one kind of event by each of the course's ends, with its band. Both are NaN where it is unknown.

    It is at `least` that of the bins that have ended, had their events come first, and at `most` that of the bins that
    have begun, had they come last. The band is made on the scale of log(-log), of the survival if `as_survival`.
    """

    def __init__(self, course: Course, kind: int, as_survival: bool = False) -> None:
        self.course, self._kind, self._as_survival = course, kind, as_survival
        self._incidence, variance = course.lives.incidence(kind)
        first, last = (places[:, kind] for places in course.bins)
        steps, closed = course.lives.steps, course.found.weights[course.group, :, kind]
        still_open = np.where(last > np.arange(len(last)), closed[last], 0)
        self.least = (closed * steps[first]).cumsum()
        self.most = (closed * steps).cumsum() + still_open * steps
        estimate = self._shown(self._incidence.clip(0, 1))
        lower, upper = _band(estimate, variance)
        self._is_known = _is_narrow(self.least, self._incidence, self.most)
        self.value, self.error, self.lower, self.upper = (
            np.where(self._is_known, column, np.nan) for column in (estimate, np.sqrt(variance), lower, upper)
        )

    def _shown(self, incidence: Array) -> Array:
        return 1 - incidence if self._as_survival else incidence

    @cached_property
    def jumps(self) -> Array:
        """A mask of the steps whose events are at their very end."""
        return self.course.lateness[:, self._kind] == 1

    @cached_property
    def known(self) -> Array:
        """The ends at which it is known, up to the group's last."""
        return np.flatnonzero(self._is_known & (self.course.ends <= self.course.last_time))

    @property
    def known_until(self) -> float:
        return float(self.course.ends[self.known].max(initial=0))

    def at(self, times: ArrayLike) -> float | Array:
        times, course = np.asarray(times, np.float64), self.course
        step, into = course.step_at(times)
        into = np.where(self.jumps[step], np.floor(into), into)
        before, least, most = (np.append(0, column)[step] for column in (self._incidence, self.least, self.most))
        least, most = np.where(into < 1, least, self.least[step]), np.where(into > 0, self.most[step], most)
        incidence = before + into * (self._incidence[step] - before)
        is_final = course.found.is_exact or course.lives.survival[-1] == 0
        is_known = _is_narrow(least, incidence, most) & ((times <= course.last_time) | is_final)
        result = np.where(is_known, self._shown(incidence), np.nan)
        return result if result.ndim else float(result)

    def line(self) -> Line:
        """It is upright at an exact time, and slopes across a bin."""
        course, start, drawn = self.course, self._shown(np.zeros(1)), self.known
        begins = np.append(0, course.ends[drawn])[:-1]
        is_upright = self.jumps[drawn] & (np.diff(drawn, prepend=-1) == 1)
        times = np.column_stack([np.where(is_upright, course.ends[drawn], begins), course.ends[drawn]])
        heights = (np.append(start, column[drawn]).repeat(2)[:-1] for column in (self.value, self.lower, self.upper))
        return Line(np.append(0, times), *heights)


def _is_narrow(least: Array, chance: Array, most: Array) -> Array:
    return np.maximum(chance - least, most - chance) <= _MOST_DOUBT


def _band(chance: Array, variance: Array) -> tuple[Array, Array]:
    with np.errstate(all="ignore"):
        spread = np.exp(Z * np.sqrt(variance) / (chance * np.log(chance)))
        lower, upper = (np.where((chance > 0) & (chance < 1), chance**power, chance) for power in (1 / spread, spread))
    return lower, upper
