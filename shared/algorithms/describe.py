"""Counts, means and standard deviations, in two passes, so that large values with a small spread lose nothing."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedmq.shared.algorithms.crosstab import index_of
from fedmq.shared.algorithms.groups import ONE_GROUP, Grouping, grouping
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, TableStep, Vector
from fedmq.shared.data.schema import Names, names
from fedmq.shared.errors import DataError, PolicyError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.text import listed

MAX_MEANS = 50_000


@dataclass(frozen=True)
class Moments(TableStep):
    """For each column and group: its values, its gaps, and weighted sums around its centre. Or else it is withheld."""

    name = "moments"
    columns: Sequence[str]
    centres: Vector
    grouping: Grouping = ONE_GROUP

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        if len(self.columns) * len(self.grouping.groups) > MAX_MEANS:
            raise DataError(f"One call gives at most {MAX_MEANS:,} means, over all of its columns and groups.")
        groups = self.grouping.split(rows, gate)
        shape = len(self.columns), len(groups)
        counts, sizes = np.zeros((3, *shape), np.int64), np.zeros((2, *shape), np.int64)
        moments, allowed = np.zeros((4, *shape)), np.ones(len(self.columns), bool)
        for (at, number), centre in np.ndenumerate(self.centres.reshape(shape)):
            column, group = self.columns[at], groups[number]
            present = group.present(column)
            values, weights = present.numbers(column), self.grouping.weights_of(present)
            counts[:, at, number] = present.patients.count(), *present.patients.rarer_side(values, gate)
            if rows.is_derived(column) or self.grouping.weights:
                allowed[at] &= gate.passes(present.patients.magnitudes(weights * values), gate.fit_for_weights).all()
            weighted = weights * (deviations := values - centre)
            sizes[:, at, number] = len(present), len(group) - len(present)
            moments[:, at, number] = weights.sum(), weights @ weights, weighted.sum(), weighted @ deviations
        enough = gate.passes(counts, lambda counts: gate.fit_for_sums(counts[0]) & gate.fit_for_means(counts[1:]))
        kept = (allowed & enough.all(axis=1))[:, None]
        return {"sizes": sizes * kept, "moments": np.where(kept, moments, 0.0), "withheld": ~kept[:, 0]}


@dataclass(frozen=True)
class Summary:
    """Of one column. `squares` is the weighted sum of squared differences from the mean."""

    count: int
    missing: int
    weight: float
    squared_weight: float
    mean: float
    squares: float

    @property
    def variance(self) -> float:
        """It does not change if all weights are doubled (Austin and Stuart 2015)."""
        return self.squares / (self.weight - self.squared_weight / self.weight) if self.count > 1 else math.nan

    @classmethod
    def merged(cls, parts: Sequence["Summary"]) -> "Summary":
        filled, weight = [part for part in parts if part.count], sum(part.weight for part in parts)
        mean = sum(part.mean * (part.weight / weight) for part in filled) if filled else math.nan
        return cls(
            count=sum(part.count for part in parts),
            missing=sum(part.missing for part in parts),
            weight=weight,
            squared_weight=sum(part.squared_weight for part in parts),
            mean=mean,
            squares=sum(part.squares + part.weight * (part.mean - mean) ** 2 for part in filled),
        )


def describe(nodes: Nodes, columns: Names | None, by: str | None) -> pd.DataFrame:
    """A column that the thresholds withhold is NaN throughout, and is listed in the frame's `attrs["withheld"]`."""
    chosen = nodes.schema.numeric_columns() if columns is None else names(columns)
    nodes.schema.require(*chosen)
    found = by_group(nodes, chosen, groups := grouping(nodes, by))
    figures = np.full((len(groups.groups), 4, len(chosen)), np.nan)
    for at, column in enumerate(chosen):
        for number, one in enumerate(found.get(column, ())):
            figures[number, :, at] = one.count, one.missing, one.mean, math.sqrt(one.variance)
    table = groups.frame(figures, pd.Index(["count", "missing", "mean", "std"]), index_of(chosen))
    table.attrs["withheld"] = [column for column in chosen if column not in found]
    return table


def summaries(nodes: Nodes, columns: Sequence[str]) -> dict[str, Summary]:
    """Of those columns that the thresholds do not withhold."""
    return {column: one for column, [one] in by_group(nodes, columns, ONE_GROUP).items()}


def by_group(nodes: Nodes, columns: Sequence[str], groups: Grouping) -> dict[str, list[Summary]]:
    nodes.schema.require(*columns)
    centres = np.zeros((len(columns), len(groups.groups)))
    with np.errstate(all="ignore"):
        for _ in range(2):
            sums = nodes.sum(Moments(list(columns), centres.ravel(), groups))
            weight, squared_weight, total, squares = sums["moments"]
            shift = total / weight
            means = centres + shift
            centres = np.nan_to_num(means)
    figures = (*sums["sizes"], weight, squared_weight, means, np.maximum(squares - weight * shift**2, 0))
    return {
        column: list(map(Summary, *(figure[at].tolist() for figure in figures)))
        for at, column in enumerate(columns)
        if not sums["withheld"][at]
    }


def require_released(columns: Iterable[str], found: Mapping[str, Summary], remedy: str) -> None:
    if withheld := [column for column in columns if column not in found]:
        raise PolicyError(
            f"The mean of {listed(map(repr, withheld))} is withheld: fewer patients than min_rows have a value there, "
            f"or fewer than min_cell differ from the rest or far outweigh it. {remedy}."
        )


def usual_range(nodes: Nodes, column: str) -> tuple[float, float]:
    """Two deviations around the mean. The true ends are single patients' values, so nodes do not give them."""
    require_released([column], found := summaries(nodes, [column]), "Give the edges, as `bins`")
    summary = found[column]
    if not summary.count:
        raise DataError(f"No node has a value in {column!r}.")
    deviation = math.sqrt(summary.squares / summary.count) or 0.5
    return summary.mean - 2 * deviation, summary.mean + 2 * deviation
