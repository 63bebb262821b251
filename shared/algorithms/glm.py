"""Generalised linear models with the canonical link (Nelder and Wedderburn 1972), by Newton's method."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import gammaln, xlogy

from fedmq.shared.algorithms import newton, sandwich
from fedmq.shared.algorithms.categories import Levels
from fedmq.shared.algorithms.coding import EITHER, coded
from fedmq.shared.algorithms.design import Regression, Sample
from fedmq.shared.algorithms.fit import Fit, Origin
from fedmq.shared.algorithms.formula import Formula
from fedmq.shared.algorithms.groups import has_weight
from fedmq.shared.algorithms.newton import Derivatives
from fedmq.shared.algorithms.regression import Standardised, are_estimated, standardised
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, Vector, added
from fedmq.shared.data.spelling import Label
from fedmq.shared.data.table import TEXT
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

Family = Literal["binomial", "gaussian", "poisson"]
_BLOCK = 8192  # rows that are multiplied at a time, which then stay in the processor's cache


@dataclass(frozen=True)
class Fitted:
    """For each row, before its weight: its log-likelihood without constants, residual, and variance."""

    likelihood: Array
    residual: Array
    variance: Array


@dataclass(frozen=True)
class GlmStep(Regression):
    """The log-likelihood, score and information at `beta`. A binomial outcome counts events in so many `trials`."""

    name = "glm"
    family: Family
    trials: str | None
    beta: Vector

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        sample = self.sample(rows, gate)
        fitted = self.fitted(sample, gate)
        return {
            "likelihood": sample.weights @ fitted.likelihood,
            "score": (sample.weights * fitted.residual) @ sample.x,
            "information": gram(sample.x, sample.weights * fitted.variance),
        }

    def fitted(self, sample: Sample, gate: Gate) -> Fitted:
        y, eta = sample.y, sample.x @ self.beta + sample.offset
        if self.family == "gaussian":
            return Fitted(-((y - eta) ** 2) / 2, y - eta, np.ones(len(y)))
        if self.family == "poisson":
            if (y < 0).any():
                raise DataError(f"{self.model.outcome.name!r} has a negative value here, so it is no count.")
            gate.require_spread(sample.heaviest(eta))
            mean = np.exp(np.minimum(eta, 100))
            return Fitted(y * eta - mean, y - mean, mean)
        trials = trials_of(sample, self.model.outcome.name, self.trials, gate)
        log_p, log_q = log_chances(eta, sample, gate)
        p, q = np.exp(log_p), np.exp(log_q)
        return Fitted(y * log_p + (trials - y) * log_q, y * q - (trials - y) * p, trials * p * q)


@dataclass(frozen=True)
class GlmSummary(GlmStep):
    """The deviance and the log-likelihood's constant at the estimates, and with `clusters` the scores' spread."""

    name = "glm-summary"
    clusters: sandwich.Clusters | None

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        sample = self.sample(rows, gate)
        fitted, y, weights = self.fitted(sample, gate), sample.y, sample.weights
        if self.family == "gaussian":
            saturated, constant = np.zeros(len(y)), np.log(weights).sum() / 2
        elif self.family == "poisson":
            saturated, constant = xlogy(y, y) - y, -weights @ gammaln(y + 1)
        else:
            trials = sample.rows.numbers(self.trials) if self.trials else np.ones(len(y))
            saturated = xlogy(y, y) + xlogy(trials - y, trials - y) - xlogy(trials, trials)
            constant = weights @ log_choices(trials, y)
        sums = {"deviance": 2 * weights @ (saturated - fitted.likelihood), "constant": np.array(constant)}
        if not self.clusters:
            return sums
        return {**sums, **self.clusters.spread(sample.rows, sample.x * (weights * fitted.residual)[:, None], gate)}


def gram(x: Array, weights: Array) -> Array:
    total = np.zeros((x.shape[1], x.shape[1]))
    for start in range(0, len(x), _BLOCK):
        block = x[start : start + _BLOCK]
        total += (block.T * weights[start : start + _BLOCK]) @ block
    return total


def log_chances(eta: Array, sample: Sample, gate: Gate) -> tuple[Array, Array]:
    """Of an event and of none. A logistic model's score and information weigh each row by these."""
    log_p, log_q = -np.logaddexp(0, -eta), -np.logaddexp(0, eta)
    for log_weights in (log_p, log_q, log_p + log_q):
        gate.require_spread(sample.heaviest(log_weights))
    return log_p, log_q


def trials_of(sample: Sample, outcome: str, column: str | None, gate: Gate) -> Array:
    """Of a binomial outcome, which is checked against them. They weigh a row, as its weight does."""
    if not column:
        if ((sample.y != 0) & (sample.y != 1)).any():
            raise DataError(
                f"{outcome!r} must hold only 0 and 1, or true and false. Derive such a column, or give `glm` "
                "another `family`."
            )
        return np.ones(len(sample.y))
    has_weight(sample.rows, column, gate)
    if not ((sample.y >= 0) & (sample.y <= (trials := sample.rows.numbers(column)))).all():
        raise DataError(f"{outcome!r} must lie between 0 and {column!r}.")
    return trials


def log_choices(trials: Array, events: Array) -> Array:
    return gammaln(trials + 1) - gammaln(events + 1) - gammaln(trials - events + 1)


@dataclass(frozen=True, kw_only=True)
class Options:
    """With `either_event`, it makes no difference which of two labels is the event."""

    family: Family = "binomial"
    weights: str | None = None
    robust: bool = False
    cluster: str | None = None
    trials: str | None = None
    positive: Label | None = None
    either_event: bool = False

    def __post_init__(self) -> None:
        if self.family not in ("binomial", "gaussian", "poisson"):
            raise ConfigError(f'family must be "binomial", "gaussian" or "poisson", not {self.family!r}.')
        if self.trials is not None and self.family != "binomial":
            raise ConfigError('`trials` is for the family "binomial". For a rate, add offset(log(...)) to the formula.')

    @property
    def others(self) -> list[str]:
        return [name for name in (self.cluster, self.trials) if name is not None]


def prepared(nodes: Nodes, formula: Formula, options: Options, order: Levels | None = None) -> Standardised:
    if not formula.outcome:
        raise ConfigError('A model needs its outcome, as in "died ~ age + sex".')
    formula.require_fitting(nodes.schema, ())
    if options.family != "binomial" and TEXT in nodes.schema.types(formula.outcome.factor.column or ""):
        raise DataError(
            formula.problem(f"A {options.family} outcome holds numbers, and this is text.", formula.outcome)
        )
    event = EITHER if options.either_event and options.positive is None else options.positive
    return standardised(
        nodes, coded(nodes, formula, weights=options.weights, others=options.others, positive=event, order=order)
    )


def estimated(
    nodes: Nodes, model: Standardised, options: Options, free: Array, start: Array | None = None
) -> tuple[Array, Derivatives]:
    """The standardised coefficients that are `free`, with the others at zero."""

    def evaluate(beta: Array) -> Derivatives:
        step = GlmStep(**model.arguments, family=options.family, trials=options.trials, beta=beta)
        return Derivatives(**nodes.sum(step))

    start = (model.is_intercept * _intercept(model, options))[free] if start is None else start
    some, labels = newton.only(evaluate, free, len(model.scales)), [model.coded.labels[at] for at in free]
    if options.family == "gaussian":
        return newton.least_squares(some, start, labels)
    return newton.maximised(some, start, labels, is_logistic=options.family == "binomial")


def glm(nodes: Nodes, formula: Formula, options: Options) -> Fit:
    return fitted(nodes, prepared(nodes, formula, options), options)


def fitted(nodes: Nodes, model: Standardised, options: Options) -> Fit:
    every, rows, is_gaussian = np.arange(len(model.scales)), model.rows, options.family == "gaussian"
    beta, best = estimated(nodes, original := model, options, every)
    if not is_gaussian and model.is_intercept.any() and np.linalg.cond(best.information) > 1e7:
        model, beta = model.recentred(beta, best.information)
        beta, best = estimated(nodes, model, options, every, beta)
    is_robust = options.robust or options.cluster is not None or are_estimated(nodes, options.weights)
    clusters = sandwich.clusters(nodes, options.cluster) if is_robust else None
    parts = nodes.parts(
        GlmSummary(**model.arguments, family=options.family, trials=options.trials, beta=beta, clusters=clusters)
    )
    deviance, constant = (float(added(parts)[name]) for name in ("deviance", "constant"))

    def likelihood(found: Derivatives) -> float:
        with np.errstate(divide="ignore"):  # A Gaussian model has its variance at the best value, too.
            kernel = -rows / 2 * (np.log(-4 * np.pi * found.likelihood / rows) + 1) if is_gaussian else found.likelihood
        return float(kernel) + constant

    def without(places: Sequence[int]) -> float:
        if model.is_intercept[places].any():
            raise ConfigError("There is no likelihood-ratio test of the intercept. Leave out `method`.")
        _, reduced = estimated(nodes, original, options, np.setdiff1d(every, places))
        return 2 * (likelihood(best) - likelihood(reduced))

    covariance, count = np.linalg.inv(best.information), None
    if is_robust:
        covariance, count = sandwich.covariance(covariance, parts)
        if options.cluster:  # as Stata and statsmodels correct for few clusters
            covariance *= count / (count - 1) * (rows - 1) / (rows - len(beta))
    elif is_gaussian:
        covariance *= deviance / (rows - len(beta))
    return Fit(
        **model.estimates(options.family, beta, covariance),
        llf=likelihood(best),
        deviance=deviance,
        aic=2 * len(beta) - 2 * likelihood(best),
        errors=sandwich.kind(is_robust, options.cluster),
        clusters=count if options.cluster else None,
        origin=Origin(nodes, None if is_robust else without),
    )


def _intercept(model: Standardised, options: Options) -> float:
    """About that of the model without features."""
    mean = model.outcome_mean
    if options.family == "gaussian":
        return mean - model.offset_mean
    is_share = options.family == "binomial" and not options.trials
    if mean == 0 or (mean == 1 and is_share):
        raise DataError(f"{model.coded.model.outcome.name!r} is {mean:g} in every row, so there is nothing to model.")
    with np.errstate(all="ignore"):
        linear = 0.0 if options.trials else np.nan_to_num(np.log(np.divide(mean, 1 - mean) if is_share else mean))
    return linear - model.offset_mean
