"""Kaplan-Meier curves with exponential Greenwood bands, and the log-rank test, from pooled counts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from fedmq.researcher.analytics import plots
from fedmq.researcher.analytics.pool import Pool
from fedmq.researcher.analytics.tables import Bins, time_edges
from fedmq.shared.errors import DataError
from fedmq.shared.text import Tabular, listed

_Z = stats.norm.ppf(0.975)


@dataclass(frozen=True, repr=False, eq=False)
class Curve(Tabular):
    """`table` has, for each time: at_risk, events, censored, survival, and its 95% band from lower to upper."""

    table: pd.DataFrame
    dropped: int = 0

    def survival(self, t: Any) -> Any:
        """At one time, or at each of several."""
        values = np.append(1.0, self.table["survival"])[np.searchsorted(self.table.index, t, side="right")]
        return values if np.ndim(t) else float(values)

    @property
    def median(self) -> float:
        """Infinite if the curve stays above a half."""
        return float(min(self.table.index[self.table["survival"] <= 0.5 + 1e-12], default=np.inf))

    def plot(self, ax: Any = None) -> Any:
        return plots.curves({"": self.table}, ax)

    def _figures(self) -> list[str]:
        return [f"{self.table['at_risk'].iloc[0]:,}", f"{self.table['events'].sum():,}", f"{self.median:g}"]

    def _table(self) -> list[list[str]]:
        return [["", "rows", "events", "median"], ["all", *self._figures()]]

    def _remarks(self) -> list[str]:
        return [f"{self.dropped:,} rows with a missing value are left out."] * bool(self.dropped)


@dataclass(frozen=True)
class LogRank:
    statistic: float
    df: int
    p_value: float

    def __repr__(self) -> str:
        return f"log-rank χ²({self.df}) = {self.statistic:.4g}, p = {self.p_value:.3g}"


class Curves(Tabular, Mapping[Any, Curve]):
    """A curve for each group."""

    def __init__(self, by: str, curves: Mapping[Any, Curve], dropped: int) -> None:
        self._by, self._curves, self.dropped = by, curves, dropped
        self.table = pd.concat({group: curve.table for group, curve in curves.items()}, names=[by])
        self.logrank = _logrank([curve.table for curve in curves.values()])

    def __getitem__(self, group: Any) -> Curve:
        if group not in self._curves:
            raise KeyError(f"There is no group {group!r}. The groups: {listed(map(repr, self))}.")
        return self._curves[group]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._curves)

    def __len__(self) -> int:
        return len(self._curves)

    @property
    def median(self) -> pd.Series:
        return pd.Series({group: curve.median for group, curve in self.items()}, name="median")

    def plot(self, ax: Any = None) -> Any:
        tables = {f"{self._by} = {group}": curve.table for group, curve in self.items()}
        return plots.curves(tables, ax, repr(self.logrank))

    def _table(self) -> list[list[str]]:
        return [[self._by, "rows", "events", "median"], *([str(group), *c._figures()] for group, c in self.items())]

    def _remarks(self) -> list[str]:
        return [repr(self.logrank), *Curve(self.table, self.dropped)._remarks()]


def kaplan_meier(pool: Pool, time: str, event: str, by: str | None, bins: Bins | None) -> Curve | Curves:
    for column in (time, event, *filter(None, [by])):
        pool.types(column)
    edges = None if bins is None else time_edges(pool, time, bins)
    sums = pool.sum("survival", time=time, event=event, by=by, edges=edges)
    if not sums["cells"]:
        raise DataError(f"No row has both {time!r} and {event!r}.")
    cells = pd.DataFrame(
        [(*key, count) for key, count in sums["cells"].items()], columns=["group", "time", "event", "n"]
    )
    groups = pool.labels(by, (key[0] for key in sums["cells"])) if by else [""]
    tables = {group: _table(cells[cells["group"] == group], time) for group in groups}
    dropped = round(sums["dropped"][0])
    return Curves(by, {group: Curve(t) for group, t in tables.items()}, dropped) if by else Curve(tables[""], dropped)


def _table(cells: pd.DataFrame, time: str) -> pd.DataFrame:
    counts = cells.pivot_table("n", "time", "event", "sum", 0).reindex(columns=[1, 0], fill_value=0)
    events, censored = counts[1].to_numpy(np.int64), counts[0].to_numpy(np.int64)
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
    return pd.DataFrame(columns, pd.Index(counts.index, name=time))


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
    return LogRank(statistic, len(excess), float(stats.chi2.sf(statistic, len(excess))))
