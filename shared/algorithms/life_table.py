"""The chance of each kind of event by each time (Aalen and Johansen 1978), and the log-rank test.

With one kind, that chance is 1 less the Kaplan-Meier curve. Its variance is the infinitesimal jackknife's, which is
Greenwood's where all rows weigh 1, and robust where they do not.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmq.shared.algorithms.fit import ChiSquared
from fedmq.shared.serde.tensors import Array


@dataclass(frozen=True)
class Lives:
    """One group's weights and their squares, by time and by kind. At a time, the censored leave after the events."""

    weights: Array
    squares: Array

    @cached_property
    def at_risk(self) -> Array:
        return from_then_on(self.weights.sum(axis=1))

    @cached_property
    def events(self) -> Array:
        return self.weights[:, 1:].sum(axis=1)

    @cached_property
    def survival(self) -> Array:
        return np.cumprod(1 - _ratio(self.events, self.at_risk).clip(max=1))

    @cached_property
    def steps(self) -> Array:
        """What an event of weight 1 adds to an incidence at each time. It rises as rows are censored."""
        return np.maximum.accumulate(_ratio(np.append(1, self.survival[:-1]), self.at_risk))

    def incidence(self, kind: int) -> tuple[Array, Array]:
        """With its variance. A row's influence at the time t is a - b times the incidence then."""
        at_risk, before = self.at_risk, np.append(1, self.survival[:-1])
        jumps = before * _ratio(self.weights[:, kind], at_risk)
        incidence = jumps.cumsum()
        inverse = _ratio(np.ones(len(at_risk)), np.append(at_risk[1:], 0) + self.weights[:, 0])  # of the survivors
        hazard = _ratio(self.events, at_risk) * inverse
        still_b = -hazard.cumsum()  # for a row that has had no event
        still_a = -(_ratio(jumps, at_risk) + incidence * hazard).cumsum()
        is_event, is_own = (np.arange(self.weights.shape[1]) > 0), np.arange(self.weights.shape[1]) == kind
        b = still_b[:, None] + inverse[:, None] * is_event
        a = still_a[:, None] + (incidence * inverse)[:, None] * is_event + _ratio(before, at_risk)[:, None] * is_own
        aa, ab, bb = ((self.squares * product).sum(axis=1).cumsum() for product in (a * a, a * b, b * b))
        later = np.append(from_then_on(self.squares.sum(axis=1))[1:], 0)
        variance = aa - 2 * incidence * ab + incidence**2 * bb + later * (still_a - incidence * still_b) ** 2
        return incidence, np.maximum(variance, 0)


def logrank(groups: Sequence[Lives], is_weighted: bool) -> ChiSquared:
    """With weights it has the robust variance of a Cox model's score. A group that was never at risk adds nothing."""
    at_risk, events = np.array([one.at_risk for one in groups]), np.array([one.events for one in groups])
    everyone, all_events = at_risk.sum(axis=0), events.sum(axis=0)
    shares = _ratio(at_risk, everyone)
    excess = (events - shares * all_events).sum(axis=1)
    if is_weighted:
        covariance, hazard = np.zeros((len(groups), len(groups))), _ratio(all_events, everyone)
        for own, lives in zip(np.eye(len(groups)), groups, strict=True):
            differences = own[:, None] - shares
            expected = (differences * hazard).cumsum(axis=1)
            for residuals, squares in zip((expected, differences - expected), lives.squares.T, strict=True):
                covariance += (residuals * squares) @ residuals.T
    else:
        factor = all_events * np.minimum((everyone - all_events) / np.maximum(everyone - 1, 1), 1)
        covariance = np.diag(shares @ factor) - (shares * factor) @ shares.T
    values, vectors = np.linalg.eigh(covariance)
    kept = values > 1e-10 * max(values.max(), 1e-300) if len(groups) > 1 else np.zeros(1, bool)
    return ChiSquared("log-rank", float(((excess @ vectors)[kept] ** 2 / values[kept]).sum()), int(kept.sum()))


def from_then_on(values: Array) -> Array:
    return values[::-1].cumsum()[::-1]


def _ratio(part: Array, whole: Array) -> Array:
    return np.divide(part, whole, out=np.zeros(np.broadcast(part, whole).shape), where=whole > 0)
