"""The chance of each of several events that rule each other out, such as relapse and death without one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fedmq.shared.algorithms import curves, plots
from fedmq.shared.algorithms.categories import TooManyLabels, categories
from fedmq.shared.algorithms.course import Chance, Course
from fedmq.shared.algorithms.crosstab import index_of
from fedmq.shared.algorithms.factors import Factor
from fedmq.shared.algorithms.groups import Grouping, grouping
from fedmq.shared.algorithms.histogram import Bins
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.algorithms.survival_table import SurvivalTable, survival_table
from fedmq.shared.data.spelling import Label, Places
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.text import Tabular, listed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_CAUSES = 20


class Incidence(Tabular):
    """The cumulative incidence of each of the `causes`.

    `table` has a row for each group, cause and time: at_risk, events of any cause, censored, incidence, its error `se`,
    and its 95% band from lower to upper. `dropped` and `bins` are as a `Curve` has them.
    """

    def __init__(self, groups: Grouping, causes: Sequence[Label], found: SurvivalTable) -> None:
        self.causes, self.dropped, self.bins = list(causes), found.dropped, curves.chosen_bins(found)
        self._groups, self._found = groups, found
        self._courses = [Course(found, at) for at in range(len(groups.groups))]
        self._chances = [Chance(course, kind) for course in self._courses for kind in range(1, len(causes) + 1)]
        self._index = index_of(causes, "cause")
        if groups.by:
            self._index = pd.MultiIndex.from_product([groups.index, self._index])
        self.table = pd.concat(list(map(_table_of, self._chances)), keys=self._index)

    def incidence(self, t: ArrayLike) -> pd.DataFrame:
        """A row for each group and cause, and a column for each time. It is NaN where the bins cannot tell."""
        times = np.atleast_1d(t)
        return pd.DataFrame([chance.at(times) for chance in self._chances], self._index, times)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each curve with its band, and the numbers at risk, on `ax` or in a new figure."""
        groups = [f"{self._groups.by} = {group}" if self._groups.by else "" for group in self._groups.groups]
        labels = (f"{cause}, {group}" if group else str(cause) for group in groups for cause in self.causes)
        lines = (chance.line() for chance in self._chances)
        ax = plots.curves(
            dict(zip(labels, lines, strict=True)), ax, time=self._found.timeline.time, what="cumulative incidence"
        )
        at_risk = {group: course.at_risk for group, course in zip(groups, self._courses, strict=True)}
        plots.numbers_at_risk(ax, at_risk, curves.heading(self._found))
        return ax

    def _table(self) -> list[list[str]]:
        rows = [[self._groups.by or "", "cause", "rows", "events", "by the time", "incidence", "95% from", "to"]]
        for at, chance in enumerate(self._chances):
            group, cause = divmod(at, len(self.causes))
            counts = self._found.rows[group]
            names = [str(self._groups.groups[group]), str(self.causes[cause])]
            last = (
                f"{np.append(0, column[chance.known])[-1]:.4f}" for column in (chance.value, chance.lower, chance.upper)
            )
            rows.append(
                [*names, f"{counts.sum():,}", f"{counts[:, cause + 1].sum():,}", f"{chance.known_until:g}", *last]
            )
        return rows

    def _remarks(self) -> list[str]:
        return curves.remarks(self._found, self._chances)


def _table_of(chance: Chance) -> pd.DataFrame:
    columns = {"incidence": chance.value, "se": chance.error, "lower": chance.lower, "upper": chance.upper}
    return chance.course.table(columns)


def cumulative_incidence(
    nodes: Nodes, time: str, event: str, by: str | None, bins: Bins | None, weights: str | None, censored: Label
) -> Incidence:
    nodes.schema.require_numeric(time)
    groups = grouping(nodes, by, weights, complete=[time, event])
    try:
        labels = categories(nodes, [event], complete=[time, event, *groups.columns], most=MAX_CAUSES + 1).levels[event]
    except TooManyLabels:
        raise DataError(f"{event!r} has more than {MAX_CAUSES} causes. Merge some with `derive`.") from None
    place = Places(labels).get(censored)
    if place is None and (censored != 0 or any(isinstance(label, str) for label in labels)):
        raise ConfigError(f"Say which label of {event!r} means no event, as `censored`: {listed(map(repr, labels))}.")
    if not (causes := [label for at, label in enumerate(labels) if at != place]):
        raise DataError(f"No cause in {event!r} has as many patients as min_cell.")
    found = survival_table(nodes, time, Factor(event, event, levels=[censored, *causes]), groups, bins)
    return Incidence(groups, causes, found)
