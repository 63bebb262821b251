"""Cox regression (Cox 1972), with each node as a stratum or with risk sets that span the nodes.

A stratum lies within a node, which gives its derivatives in one trip. Pooled risk sets take two: the totals by time go
to the researcher, and the hazards come back. Where one patient has the event at a time, those totals are that patient's
values. So they are in bins, unless the owners have approved exact times.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from fedmq.shared import checks
from fedmq.shared.algorithms import newton, sandwich
from fedmq.shared.algorithms.coding import coded
from fedmq.shared.algorithms.crosstab import Cells, index_of
from fedmq.shared.algorithms.design import Regression, Sample
from fedmq.shared.algorithms.factors import Factor
from fedmq.shared.algorithms.fit import ChiSquared, Fit, Origin
from fedmq.shared.algorithms.formula import Formula, Variable
from fedmq.shared.algorithms.groups import Grouping
from fedmq.shared.algorithms.histogram import Bins
from fedmq.shared.algorithms.newton import Derivatives
from fedmq.shared.algorithms.regression import Standardised, are_estimated, standardised
from fedmq.shared.algorithms.risk_sets import Hazards, RiskSets, Subjects, Ties, Totals
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, Vector, added
from fedmq.shared.algorithms.survival_table import survival_table
from fedmq.shared.algorithms.timeline import Timeline, kinds_of, require_bins, times_of
from fedmq.shared.errors import ConfigError, DataError, PolicyError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

Trend = Literal["identity", "log"]  # of time, by which an effect may change
MAX_TOTALS = 2_000_000  # times of events × terms, where risk sets are pooled


@dataclass(frozen=True)
class _CoxStep(Regression):
    """It gives the derivatives at `beta`, and with `clusters` the spread of the rows' scores."""

    beta: Vector
    clusters: sandwich.Clusters | None

    def derivatives(
        self, sample: Sample, subjects: Subjects, hazards: Sequence[Hazards], gate: Gate
    ) -> dict[str, Array]:
        scores, moments = zip(*map(subjects.derivatives, hazards), strict=True)
        sums = {"score": np.array(scores), "information": np.array(moments)}
        sums["likelihood"] = (subjects.weights * subjects.died) @ np.log(subjects.risks)
        if self.clusters:
            sums |= self.clusters.spread(sample.rows, subjects.residuals(hazards[0]), gate)
        return sums


@dataclass(frozen=True)
class CoxStrata(_CoxStep):
    """Over this node's strata. With a `trend`, the derivatives come three times: by its powers 0, 1 and 2."""

    name = "cox"
    time: str
    strata: Sequence[str]
    ties: Ties
    trend: Trend | None

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        sample = self.sample(rows, gate)
        key, patients = repr((self.model, self.time, self.strata)), sample.rows.patients
        died, last, times, strata = rows.remembered("risk sets", key, lambda: self._placed(sample.rows))
        compared = (last >= 0) & (
            np.bincount(strata[last[last >= 0]], minlength=len(times) + 1)[np.append(strata, -1)[last]] > 1
        )
        remedy = gate.or_without_node("Use a cohort with more events")
        gate.require_cells(patients[died & compared].count(), "Its number of events", remedy)
        gate.require(
            patients[compared].count(), gate.fit_for_sums, "Fewer patients than its min_rows share a risk set."
        )
        eta = sample.x @ self.beta + sample.offset
        gate.require_spread(sample.heaviest(eta), within_node=True)
        risks = np.exp(np.maximum(eta - eta.max(initial=-np.inf), -300))
        subjects = Subjects(sample.x, sample.weights, risks, died, last)
        sets, multipliers = RiskSets(subjects.totals(len(times)), strata, self.ties), powers(self.trend, times)
        if self.trend:
            classes = patients[died].magnitudes(multipliers[1][last[died]])
            gate.require_even(classes, "the times of the events", 'Pass trend="log"')
        sums = self.derivatives(sample, subjects, list(map(sets.hazards, multipliers)), gate)
        return less_risk_sets(sums, sets, multipliers)

    def _placed(self, rows: Rows) -> tuple[Array, Array, Array, Array]:
        """Whether each row died and its last time at risk. Then the times of events, and the stratum of each."""
        died, strata = kinds_of(rows, self.model.outcome) == 1, np.zeros(len(rows), np.int64)
        for name in self.strata:
            codes, labels = rows.labels(name)
            strata = np.unique(strata * len(labels) + codes, return_inverse=True)[1]
        distinct, ranks = np.unique(times_of(rows, self.time), return_inverse=True)
        events = np.unique((keys := strata * len(distinct) + ranks)[died])
        own_strata, own_ranks = np.divmod(events, max(1, len(distinct)))
        last = np.searchsorted(events, keys, side="right") - 1
        last[np.append(own_strata, -1)[last] != strata] = -1
        return died, last, distinct[own_ranks], np.unique(own_strata, return_inverse=True)[1]


@dataclass(frozen=True)
class _Pooled(_CoxStep):
    """`places` are those of the timeline's ends at which the risk sets of the events are taken.

    For each end, `followed` has the one up to which the censored rows of its bin are at risk.
    """

    timeline: Timeline
    places: Vector
    followed: Vector

    def subjects(self, rows: Rows, gate: Gate) -> tuple[Sample, Subjects]:
        design = self.model.design
        is_made = any(factor.is_made(rows) for factor in design.factors) or any(len(one) > 1 for one in design.columns)
        if is_made and not rows.any_expression:  # A term could be made so that one patient has it in a bin.
            raise PolicyError(
                "With pooled risk sets, any other term than a column as it is needs a study. Begin one with "
                "`cohort.study(directory, title=...)`, or leave out strata=None."
            )
        sample = self.sample(rows, gate)
        group, bins, kinds = self.timeline.placed(sample.rows, np.zeros(len(sample.rows), np.int64), self.model.outcome)
        require_bins(Cells(sample.rows, [group, bins, kinds], self.timeline.closing.shape), gate)
        eta = sample.x @ self.beta + sample.offset
        gate.require_spread(sample.heaviest(eta))
        require(len(self.places) * len(self.beta) <= MAX_TOTALS, "A step has too many times.")
        require(len(self.followed) == len(self.timeline.ends), "A step's times are malformed.")
        last = np.searchsorted(self.places, np.where(kinds == 0, self.followed[bins], bins), side="right") - 1
        return sample, Subjects(sample.x, sample.weights, np.exp(eta.clip(-100, 100)), kinds == 1, last)


class CoxTotals(_Pooled):
    name = "cox-totals"

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        return vars(self.subjects(rows, gate)[1].totals(len(self.places)))


@dataclass(frozen=True)
class CoxPooled(_Pooled):
    """`hazards` has the four arrays of each `Hazards`, flattened. Only `clusters` need their further columns."""

    name = "cox-pooled"
    hazards: Sequence[tuple[Vector, Vector, Vector, Vector]]

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        require(0 < len(self.hazards) <= 3, "A step has too many hazards.")
        hazards = [Hazards(first, *(one.reshape(len(first), -1) for one in rest)) for first, *rest in self.hazards]
        return self.derivatives(*self.subjects(rows, gate), hazards, gate)


def powers(trend: Trend | None, times: Array) -> list[Array]:
    if trend == "log" and (times <= 0).any():
        raise DataError('An event at the time 0 has no log. Pass trend="identity".')
    return [(np.log(times) if trend == "log" else times) ** power for power in range(3 if trend else 1)]


def less_risk_sets(sums: Sums, sets: RiskSets, multipliers: Sequence[Array]) -> Sums:
    information = sums["information"] - np.array(list(map(sets.squared_means, multipliers)))
    return {**sums, "likelihood": sums["likelihood"] - sets.log_sizes, "information": information}


@dataclass(frozen=True, kw_only=True)
class Options:
    """With `strata` None, the risk sets are pooled."""

    time: str
    event: str
    ties: Ties
    strata: Sequence[str] | None
    weights: str | None
    robust: bool
    cluster: str | None
    bins: Bins | None
    penalizer: float

    def __post_init__(self) -> None:
        checks.number("penalizer", self.penalizer, lambda value: 0 <= value < np.inf, "a number, 0 or more")
        if self.ties not in ("efron", "breslow"):
            raise ConfigError(f'ties must be "efron" or "breslow", not {self.ties!r}.')
        if self.bins is not None and self.strata is not None:
            raise ConfigError("Strata within nodes have exact times. Leave out `bins`, or pool them with strata=None.")

    @property
    def others(self) -> list[str]:
        return [self.time, *(self.strata or ()), *([] if self.cluster is None else [self.cluster])]


class _Partial:
    """The partial likelihood of a model, on these nodes. Events were moved up to the ends in `bins`."""

    def __init__(self, nodes: Nodes, model: Standardised, options: Options) -> None:
        self.nodes, self.model, self._options = nodes, model, options
        self.bins: list[float] | None = None
        self._pooled: dict[str, Any] = {}
        if options.strata is None and (options.bins is not None or len(nodes.schema.datasets) > 1):
            design, groups = model.coded.model, Grouping(weights=options.weights)
            found = survival_table(nodes, options.time, design.outcome, groups, options.bins, design.needs)
            closes, (censored, events) = np.flatnonzero(found.rows[0, :, 1]), found.average_places()[0].T
            places = events[closes]  # At a bin's end, too few would be left at risk.
            if len(places) * len(model.scales) > MAX_TOTALS:
                raise DataError(f"Pooled risk sets allow {MAX_TOTALS:,} times of events × terms. Give `bins`.")
            self._pooled = {"timeline": found.timeline, "places": places, "followed": censored}
            self.bins = None if found.is_exact else found.timeline.ends[closes].tolist()

    def at(
        self, beta: Array, trend: Trend | None = None, clusters: sandwich.Clusters | None = None
    ) -> tuple[Sums, dict[tuple[str, ...], Sums]]:
        """The derivatives, and the parts that they were added up from."""
        options, arguments = self._options, self.model.arguments
        arguments.update(beta=beta, **self._pooled)
        if not self._pooled:
            step = CoxStrata(
                **arguments,
                clusters=clusters,
                time=options.time,
                strata=options.strata or (),
                ties=options.ties,
                trend=trend,
            )
            return added(parts := dict(self.nodes.parts(step))), parts
        totals = Totals(**self.nodes.sum(CoxTotals(**arguments, clusters=None)))
        times = self._pooled["timeline"].ends[self._pooled["places"]]
        sets, multipliers = RiskSets(totals, np.zeros(len(times), np.int64), options.ties), powers(trend, times)
        width = None if clusters else 1
        hazards = [
            (one.multipliers, *(array[:, :width].ravel() for array in (one.cumulative, one.discount, one.means)))
            for one in map(sets.hazards, multipliers)
        ]
        parts = dict(self.nodes.parts(CoxPooled(**arguments, clusters=clusters, hazards=hazards)))  # type: ignore[arg-type]
        return less_risk_sets(added(parts), sets, multipliers), parts


@dataclass(frozen=True)
class _CoxOrigin(Origin):
    partial: _Partial
    beta: Array


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class CoxFit(Fit):
    """A `Fit` of a Cox model. `bins` has the ends of those that its events were moved up to, or is None if exact."""

    strata: Sequence[str] | None
    bins: list[float] | None

    def check_proportional(self, trend: str = "identity") -> pd.DataFrame:
        """The score test of whether each term's effect changes with time, and of all together, as R's cox.zph has it.

        It looks for a change that is linear in the time, or with `trend="log"` in its log. A small p speaks against
        proportional hazards.
        """
        if trend not in ("identity", "log"):
            raise ConfigError(f'trend must be "identity" or "log", not {trend!r}.')
        origin = self._connected()
        assert isinstance(origin, _CoxOrigin)
        sums, _ = origin.partial.at(origin.beta, trend)  # type: ignore[arg-type]
        (own, crossed, squared), (score, with_time, _) = sums["information"], sums["score"]
        explained = np.linalg.solve(own, crossed).T
        residual, variance = with_time - explained @ score, squared - explained @ crossed
        places = {term: self.params.index.get_indexer(labels) for term, labels in self.terms.items()}
        tests = [
            ChiSquared(
                term, float(residual[own] @ np.linalg.pinv(variance[np.ix_(own, own)]) @ residual[own]), len(own)
            )
            for term, own in (places | {"(all)": np.arange(len(score))}).items()
        ]
        columns = {"statistic": [one.statistic for one in tests], "df": [one.df for one in tests]}
        table = pd.DataFrame(columns | {"p": [one.p_value for one in tests]}, index_of(one.name for one in tests))
        table.columns.name = "on the bins" if self.bins else None
        origin.nodes.note(f"check_proportional({trend!r}) of {self._outline}", table)
        return table

    def _remarks(self) -> list[str]:
        if self.strata is not None:
            return [*super()._remarks(), f"The strata: {', '.join(['the node', *self.strata])}."]
        times = f"in {len(self.bins):,} bins" if self.bins else "exact"
        return [*super()._remarks(), f"The risk sets are pooled, and the times are {times}."]


def cox(nodes: Nodes, formula: Formula, options: Options) -> CoxFit:
    if formula.outcome:
        words = 'A Cox formula has no outcome, as in cox("months", "died", formula="arm + age").'
        raise ConfigError(formula.problem(words, formula.outcome))
    nodes.schema.require_numeric(options.time, options.event)
    formula = replace(formula, outcome=Variable(Factor(options.event, options.event)))
    formula.require_fitting(nodes.schema, [options.time])
    design = coded(nodes, formula, weights=options.weights, others=options.others, with_intercept=False)
    if not design.labels or not (model := standardised(nodes, design, is_relative=True)).outcome_mean:
        raise DataError("A Cox model needs at least one feature, and at least one event.")
    partial, size = _Partial(nodes, model, options), len(design.labels)
    ridge = options.penalizer * model.rows  # on the standardised coefficients, as lifelines has it

    def evaluate(beta: Array) -> Derivatives:
        sums, _ = partial.at(beta)
        return Derivatives(
            likelihood=sums["likelihood"] - ridge * beta @ beta / 2,
            score=sums["score"][0] - ridge * beta,
            information=sums["information"][0] + ridge * np.eye(size),
        )

    def without(places: Sequence[int]) -> float:
        free = np.setdiff1d(np.arange(size), places)
        labels = [design.labels[at] for at in free]
        _, reduced = newton.maximised(newton.only(evaluate, free, size), np.zeros(len(free)), labels)
        return float(2 * (best.likelihood - reduced.likelihood))

    beta, best = newton.maximised(evaluate, np.zeros(size), design.labels)
    covariance, count = np.linalg.inv(best.information), None
    if is_robust := options.robust or options.cluster is not None or are_estimated(nodes, options.weights):
        _, parts = partial.at(beta, clusters=sandwich.clusters(nodes, options.cluster))
        covariance, count = sandwich.covariance(covariance, parts)
    return CoxFit(
        **model.estimates("cox", beta, covariance, options.time),
        llf=float(best.likelihood),
        deviance=-2 * float(best.likelihood),
        aic=2 * size - 2 * float(best.likelihood),
        errors=sandwich.kind(is_robust, options.cluster),
        clusters=count if options.cluster else None,
        origin=_CoxOrigin(nodes, None if is_robust or ridge else without, partial, beta),
        strata=options.strata,
        bins=partial.bins,
    )
