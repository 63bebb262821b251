"""The arithmetic of a Cox model (Therneau and Grambsch 2000), whether the risk sets lie within a node or span them all.

It takes three passes. The rows give `Totals` for each time of an event. Those give each time's `Hazards`, wherever all
of a risk set's totals meet. With those, the rows give the derivatives, and the residuals for robust errors.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd

from fedmq.shared.algorithms.glm import gram
from fedmq.shared.algorithms.sandwich import totals_by
from fedmq.shared.serde.tensors import Array

Ties = Literal["efron", "breslow"]


@dataclass(frozen=True)
class Totals:
    """For each time, sums of weight × risk × (1, x): of the rows that are at risk for the last time, and of its events.

    `events` counts those, and `event_weights` adds up their weights.
    """

    leaving: Array
    dying: Array
    events: Array
    event_weights: Array


@dataclass(frozen=True)
class Hazards:
    """For each time, times a multiplier: the `cumulative` hazard, and what Efron's rule takes off it for its events.

    The further columns of both are the same sums with the risk set's mean x as a factor. `means` has that mean.
    """

    multipliers: Array
    cumulative: Array
    discount: Array
    means: Array


class RiskSets:
    """`strata` has a number for each time. The times rise within a stratum, and the strata follow each other."""

    def __init__(self, totals: Totals, strata: Array, ties: Ties) -> None:
        self._strata, self._dying = strata, totals.dying[:, 1:]
        at_risk = _cumulated(totals.leaving[::-1], strata[::-1])[::-1]
        self._at_risk, events = at_risk[:, 1:], totals.events
        # One term for each event: those at risk, less a growing share of those who have it at the same time.
        times = np.repeat(np.arange(len(events)), events)
        shares = (np.arange(len(times)) - (events.cumsum() - events)[times]) / events[times] * (ties == "efron")
        sizes = at_risk[times, 0] - shares * totals.dying[times, 0]
        weights = (totals.event_weights / np.maximum(events, 1))[times]

        def by_time(power: int, of_share: int) -> Array:
            return np.bincount(times, weights * shares**of_share / sizes**power, len(events)).astype(np.float64)

        self.log_sizes = float(weights @ np.log(sizes))
        self._first, self._second = [by_time(1, n) for n in range(2)], [by_time(2, n) for n in range(3)]
        self._event_weights = np.where(events > 0, totals.event_weights, 1)

    def hazards(self, multipliers: Array) -> Hazards:
        def with_means(first: Array, second: list[Array]) -> Array:
            return np.column_stack([first, self._mixed(*second)]) * multipliers[:, None]

        cumulative = _cumulated(with_means(self._first[0], self._second[:2]), self._strata)
        discount = with_means(self._first[1], self._second[1:])
        return Hazards(multipliers, cumulative, discount, self._mixed(*self._first) / self._event_weights[:, None])

    def squared_means(self, multipliers: Array) -> Array:
        """What the rows' second moments lack to be the information."""
        whole, crossed, dying = (multipliers * part for part in self._second)
        both = (self._at_risk.T * crossed) @ self._dying
        return gram(self._at_risk, whole) - both - both.T + gram(self._dying, dying)

    def _mixed(self, of_all: Array, of_dying: Array) -> Array:
        return of_all[:, None] * self._at_risk - of_dying[:, None] * self._dying


@dataclass(frozen=True)
class Subjects:
    """The rows. `last` is the place of the last time at which each is at risk, or -1 if it never is."""

    x: Array
    weights: Array
    risks: Array
    died: Array
    last: Array

    def at_risk(self) -> Self:
        kept = self.last >= 0
        return self if kept.all() else type(self)(*(array[kept] for array in vars(self).values()))

    def totals(self, times: int) -> Totals:
        own = self.at_risk()
        weighted = np.column_stack([np.ones(len(own.x)), own.x]) * (own.weights * own.risks)[:, None]
        return Totals(
            leaving=totals_by(own.last, weighted, times),
            dying=totals_by(own.last[own.died], weighted[own.died], times),
            events=np.bincount(own.last[own.died], minlength=times),
            event_weights=np.bincount(own.last[own.died], own.weights[own.died], times).astype(np.float64),
        )

    def exposure(self, hazards: Hazards) -> Array:
        return self._of_last(hazards.cumulative[:, 0]) - self.died * self._of_last(hazards.discount[:, 0])

    def derivatives(self, hazards: Hazards) -> tuple[Array, Array]:
        """The score, and the second moments."""
        expected = self.weights * self.risks * self.exposure(hazards)
        observed = self.weights * self.died * self._of_last(hazards.multipliers)
        return (observed - expected) @ self.x, gram(self.x, expected)

    def residuals(self, hazards: Hazards) -> Array:
        """Each row's part of the score."""
        died = self.died[:, None]
        of_means = self._of_last(hazards.cumulative[:, 1:]) - died * self._of_last(hazards.discount[:, 1:])
        expected = self.risks[:, None] * (self.x * self.exposure(hazards)[:, None] - of_means)
        return self.weights[:, None] * (died * (self.x - self._of_last(hazards.means)) - expected)

    def _of_last(self, by_time: Array) -> Array:
        return np.concatenate([by_time, np.zeros((1, *by_time.shape[1:]))])[self.last]


def _cumulated(values: Array, strata: Array) -> Array:
    """Anew in each stratum. Subtracting the earlier strata's total would lose a small one's digits."""
    return pd.DataFrame(values).groupby(strata).cumsum().to_numpy() if strata.any() else values.cumsum(axis=0)
