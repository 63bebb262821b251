"""Meta-analysis of each node's own estimate, with a fixed effect or with random ones (Viechtbauer 2005)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import ndtr

from fedmq.shared.algorithms import glm, plots
from fedmq.shared.algorithms.coding import Coded, coded
from fedmq.shared.algorithms.crosstab import index_of
from fedmq.shared.algorithms.fit import RATIOS, ChiSquared
from fedmq.shared.algorithms.formula import Formula
from fedmq.shared.algorithms.metrics import Z
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.errors import ConfigError, DataError, PolicyError
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import Tabular, listed, suggestion

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_METHODS = {
    "reml": "random effects by REML",
    "dl": "random effects by DerSimonian and Laird",
    "fixed": "a fixed effect",
}
_POOLED = "(pooled)"  # which can be no node's name


@dataclass(frozen=True, repr=False, eq=False)
class MetaAnalysis(Tabular):
    """The nodes' own estimates of `term`, pooled into `estimate` with the error `se`.

    `tau2` is the variance between the nodes, and `i2` the share of the variation that is not chance, from Cochran's
    test of `heterogeneity`. `by_node` has each node's estimate, se, 95% interval, share of the weight, and rows.
    """

    family: str
    term: str
    method: str
    estimate: float
    se: float
    tau2: float
    i2: float
    heterogeneity: ChiSquared
    by_node: pd.DataFrame

    @property
    def p_value(self) -> float:
        """The two-sided test of the pooled estimate against zero."""
        return float(2 * ndtr(-abs(self.estimate / self.se)))

    def summary(self) -> pd.DataFrame:
        """`by_node`, and the pooled estimate below it."""
        pooled = _rows(
            [_POOLED], np.array([self.estimate]), np.array([self.se]), np.ones(1), [self.by_node["rows"].sum()]
        )
        return pd.concat([self.by_node, pooled])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """A forest plot of the nodes, with the pooled estimate as a diamond, on `ax` or in a new figure."""
        rows = self.summary().rename(columns={"estimate": "coef"})
        ax = plots.forest(rows, RATIOS[self.family], ax, last_is_pooled=True)
        ax.set_title(
            plots.literal(f"{self.term}: I² = {self.i2:.0%}, τ² = {self.tau2:.3g}"), loc="left", fontsize="medium"
        )
        return ax

    def _table(self) -> list[list[str]]:
        summary = self.summary()
        body = ([node, *(f"{value:.4g}" for value in row[:-1]), f"{row[-1]:,}"] for node, *row in summary.itertuples())
        return [["node", *summary], *body]

    def _remarks(self) -> list[str]:
        return [
            f"{self.term} in a {self.family} model, with {_METHODS[self.method]}: p = {self.p_value:.3g}.",
            f"τ² = {self.tau2:.4g}, I² = {self.i2:.1%}; {self.heterogeneity!r}.",
        ]


def meta(nodes: Nodes, formula: Formula, options: glm.Options, term: str | None, method: str) -> MetaAnalysis:
    if method not in _METHODS:
        raise ConfigError(f'method must be "reml", "dl" or "fixed", not {method!r}.')
    if not formula.outcome or any(variable.role == "node" for variable in formula.variables.values()):
        raise ConfigError('`meta` takes the formula of one node\'s model, such as "died ~ arm + age", without node().')
    formula.require_fitting(nodes.schema, ())
    fits = {}
    try:
        common = coded(nodes, formula, weights=options.weights, others=options.others, positive=options.positive)
        label, factors = _coefficient(formula, common, term), common.model.design.factors
        order = {factor.column: factor.levels for factor in factors if factor.column and factor.levels}
        for node, alone in nodes.each().items():
            try:
                fits[node] = glm.fitted(alone, own := glm.prepared(alone, formula, options, order), options)
                _require_same_meaning(label, common, own.coded)
            except (DataError, PolicyError) as error:
                raise error if error.node else type(error)(str(error), node=node) from None
    except (DataError, PolicyError) as error:
        if error.node:
            error.advise(f"`meta` needs each node's own estimate. Use `mixed`, or `cohort.without({error.node!r})`.")
        raise
    estimates, errors = (np.array([getattr(fit, name)[label] for fit in fits.values()]) for name in ("params", "bse"))
    cochran = _residual_squares(estimates, errors**2)
    tau2 = _between(estimates, errors**2, method)
    weights = 1 / (errors**2 + tau2)
    return MetaAnalysis(
        family=options.family,
        term=label,
        method=method,
        estimate=float(np.average(estimates, weights=weights)),
        se=float(weights.sum() ** -0.5),
        tau2=tau2,
        i2=1 - (len(fits) - 1) / cochran if cochran > len(fits) - 1 > 0 else 0.0,
        heterogeneity=ChiSquared("heterogeneity", cochran, len(fits) - 1),
        by_node=_rows(list(fits), estimates, errors, weights / weights.sum(), [fit.rows for fit in fits.values()]),
    )


def _coefficient(formula: Formula, common: Coded, term: str | None) -> str:
    written = [name for term in formula.terms if (name := ":".join(term)) in common.terms]
    term = next(iter(written or common.terms), "") if term is None else term
    labels = [term] if term in common.labels else [common.labels[at] for at in common.terms.get(term, ())]
    if not labels:
        known = [*common.terms, *common.labels]
        raise ConfigError(
            f"The model has no term {term!r}.{suggestion(str(term), known)} It has {listed(common.labels)}."
        )
    if len(labels) > 1:
        raise ConfigError(f"{term} has several coefficients. Choose one as `term`: {listed(labels)}.")
    return labels[0]


def _require_same_meaning(label: str, common: Coded, own: Coded) -> None:
    """A coefficient depends on the references and knots of its own factors, and of those that they interact with."""
    design = common.model.design
    mine = {at for at, _ in design.columns[common.labels.index(label)]}
    related = {at for column in design.columns if mine <= {at for at, _ in column} for at, _ in column}
    for at in sorted(related):
        ours, theirs = design.factors[at], own.model.design.factors[at]
        if ours.spline != theirs.spline:
            raise DataError(f"{ours.name} has other knots here. Give `knots`, `lower_bound` and `upper_bound`.")
        if label not in own.labels or list(ours.levels or ())[:1] != list(theirs.levels or ())[:1]:
            raise DataError(f"It lacks a level of {ours.name}, so it has no estimate of {label}.")


def _rows(nodes: list[str], estimates: Array, errors: Array, shares: Array, rows: list[int]) -> pd.DataFrame:
    columns = {"estimate": estimates, "se": errors, "lower": estimates - Z * errors, "upper": estimates + Z * errors}
    return pd.DataFrame(columns | {"weight": shares, "rows": rows}, index_of(nodes, "node"))


def _residual_squares(estimates: Array, variances: Array) -> float:
    return float(((estimates - np.average(estimates, weights=1 / variances)) ** 2 / variances).sum())


def _between(estimates: Array, variances: Array, method: str) -> float:
    if method == "fixed" or len(estimates) < 2:
        return 0.0

    def expected(weights: Array) -> float:
        return weights.sum() - weights @ weights / weights.sum()

    if method == "dl":
        return max(0.0, (_residual_squares(estimates, variances) - len(estimates) + 1) / expected(1 / variances))

    def slope(tau2: float) -> float:
        weights = 1 / (variances + tau2)
        return weights**2 @ (estimates - np.average(estimates, weights=weights)) ** 2 - expected(weights)

    def deviance(tau2: float) -> float:
        total = variances + tau2
        return np.log(total).sum() + np.log((1 / total).sum()) + _residual_squares(estimates, total)

    # The restricted likelihood can have several peaks.
    grid = np.append(0, (np.ptp(estimates) ** 2 + variances.max()) * np.logspace(-12, 1, 200))
    rises = np.array([slope(tau2) > 0 for tau2 in grid])
    peaks = (brentq(slope, grid[at], grid[at + 1], xtol=1e-300) for at in np.flatnonzero(rises[:-1] & ~rises[1:]))
    return float(min([0.0, *peaks], key=deviance))
