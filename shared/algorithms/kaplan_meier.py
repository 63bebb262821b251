"""Kaplan-Meier curves with exponential Greenwood bands, and the log-rank test, from pooled counts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import chdtrc, ndtri

from fedmq.shared.algorithms import plots
from fedmq.shared.algorithms.histogram import Bins
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.algorithms.survival_table import survival_table
from fedmq.shared.data.spelling import Label
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import Tabular, listed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Z = ndtri(0.975)


@dataclass(frozen=True, repr=False, eq=False)
class Curve(Tabular):
    """A Kaplan-Meier curve.

    `table` has, for each time: at_risk, events, censored, survival, and its 95% band from lower to upper. `dropped`
    rows had a missing value. If the nodes' thresholds allowed no exact curve, `bins` has the ends of the bins that they
    chose for the events, and is otherwise None. Censored rows then have bins of their own, which `table` shows.
    """

    table: pd.DataFrame
    dropped: int = 0
    bins: list[float] | None = None

    def survival(self, t: ArrayLike) -> float | Array:
        """The share that survives beyond one time, or beyond each of several."""
        values = np.append(1.0, self.table["survival"])[np.searchsorted(self.table.index, t, side="right")]
        return values if np.ndim(t) else float(values)

    @property
    def median(self) -> float:
        """The first time by which half have had the event. It is infinite if the curve stays above a half."""
        return float(min(self.table.index[self.table["survival"] <= 0.5 + 1e-12], default=np.inf))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the curve and its band, on `ax` or in a new figure."""
        return plots.curves({"": self.table}, ax)

    def _table(self) -> list[list[str]]:
        return [["", "rows", "events", "median"], ["all", *_figures(self)]]

    def _remarks(self) -> list[str]:
        return _remarks(self.dropped, self.bins)


@dataclass(frozen=True)
class LogRank:
    statistic: float
    df: int
    p_value: float

    def __repr__(self) -> str:
        return f"log-rank χ²({self.df}) = {self.statistic:.4g}, p = {self.p_value:.3g}"


class Curves(Tabular, Mapping[Label, Curve]):
    """A `Curve` for each group, with their `logrank` test. `table` has all of their tables."""

    def __init__(self, by: str, curves: Mapping[Label, Curve], dropped: int, bins: list[float] | None) -> None:
        self._by, self._curves, self.dropped, self.bins = by, curves, dropped, bins
        self.table = pd.concat({group: curve.table for group, curve in curves.items()}, names=[by])
        self.logrank = _logrank([curve.table for curve in curves.values()])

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
        return pd.Series({group: curve.median for group, curve in self.items()}, name="median")

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw all the curves, with the test as the title, on `ax` or in a new figure."""
        tables = {f"{self._by} = {group}": curve.table for group, curve in self.items()}
        return plots.curves(tables, ax, repr(self.logrank))

    def _table(self) -> list[list[str]]:
        return [[self._by, "rows", "events", "median"], *([str(group), *_figures(c)] for group, c in self.items())]

    def _remarks(self) -> list[str]:
        return [repr(self.logrank), *_remarks(self.dropped, self.bins)]


def kaplan_meier(nodes: Nodes, time: str, event: str, by: str | None, bins: Bins | None) -> Curve | Curves:
    found = survival_table(nodes, time, event, by, bins)
    times = pd.Index(found.ends, name=time)
    chosen = found.ends[found.counts[..., 1].any(axis=0)].tolist() if found.coarsened else None
    if not by:
        return Curve(_table(found.counts[0], times), found.dropped, chosen)
    groups = zip(found.groups, found.counts, strict=True)
    curves = {group: Curve(_table(counts, times), bins=chosen) for group, counts in groups}
    return Curves(by, curves, found.dropped, chosen)


def _figures(curve: Curve) -> list[str]:
    median = f"{curve.median:g}"
    if curve.bins and curve.median in curve.bins:
        median = f"{[0, *curve.bins][curve.bins.index(curve.median)]:g} to {median}"
    return [f"{curve.table['at_risk'].iloc[0]:,}", f"{curve.table['events'].sum():,}", median]


def _remarks(dropped: int, bins: list[float] | None) -> list[str]:
    remarks = []
    if bins:
        remarks.append(
            f"Events move up to the ends of {len(bins):,} bins, the finest that the nodes' thresholds allow: "
            f"{listed(f'{end:g}' for end in bins)}."
        )
    if dropped:
        remarks.append(f"{dropped:,} rows with a missing value are left out.")
    return remarks


def _table(counts: Array, times: pd.Index) -> pd.DataFrame:
    kept = counts.any(axis=1)
    censored, events = counts[kept].T
    at_risk = (events + censored)[::-1].cumsum()[::-1]
    survival = np.cumprod(1 - events / at_risk)
    with np.errstate(all="ignore"):
        variance = np.cumsum(events / (at_risk * (at_risk - events.astype(np.float64))))
        spread = np.exp(_Z * np.sqrt(variance) / np.log(survival))
        lower, upper = (
            np.where((survival > 0) & (survival < 1), survival**power, survival) for power in (1 / spread, spread)
        )
    columns = {
        "at_risk": at_risk,
        "events": events,
        "censored": censored,
        "survival": survival,
        "lower": lower,
        "upper": upper,
    }
    return pd.DataFrame(columns, times[kept])


def _logrank(tables: list[pd.DataFrame]) -> LogRank:
    times = np.unique(np.concatenate([table.index for table in tables]))
    at_risk = np.array([table["at_risk"].reindex(times, method="bfill").fillna(0) for table in tables], np.float64)
    events = np.array([table["events"].reindex(times, fill_value=0) for table in tables], np.float64)
    everyone, all_events = at_risk.sum(axis=0), events.sum(axis=0)
    shares = at_risk / everyone
    factor = all_events * (everyone - all_events) / np.maximum(everyone - 1, 1)
    covariance = np.diag(shares @ factor) - (shares * factor) @ shares.T
    excess = (events - shares * all_events).sum(axis=1)[:-1]
    statistic = float(excess @ np.linalg.pinv(covariance[:-1, :-1]) @ excess)
    return LogRank(statistic, len(excess), float(chdtrc(len(excess), max(statistic, 0.0))) if len(excess) else np.nan)
