"""Generalised linear models and Cox regression, by Newton's method on the nodes' summed scores and information.

The nodes work on standardised features, so that large values with a small spread cost no precision.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from fedmq.researcher.analytics import plots
from fedmq.researcher.analytics.pool import Pool, names
from fedmq.shared import checks
from fedmq.shared.data.recipe import dummy_name
from fedmq.shared.data.table import TEXT
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import Tabular, listed

_RATIOS = {"binomial": "odds ratio", "poisson": "rate ratio", "cox": "hazard ratio", "gaussian": None}
_STEPS = 60
_LONGEST_STEP = 3.0  # in standardised coefficients; a wild one could trip a node's guard on the way
_DIVERGED = 1e-9  # of the information at the start
Evaluation = tuple[float, Array, Array]  # the log-likelihood, its gradient, and minus its Hessian


@dataclass(frozen=True, repr=False, eq=False)
class Fit(Tabular):
    """`rows` were used, and `dropped` were left out for a missing value."""

    family: str
    params: pd.Series
    covariance: pd.DataFrame
    rows: int
    dropped: int

    @property
    def bse(self) -> pd.Series:
        return pd.Series(np.sqrt(np.diag(self.covariance)), self.params.index)

    @property
    def pvalues(self) -> pd.Series:
        return pd.Series(2 * stats.norm.sf(abs(self.params / self.bse)), self.params.index)

    def summary(self) -> pd.DataFrame:
        """With 95% Wald intervals."""
        margin = stats.norm.ppf(0.975) * self.bse
        columns = {"coef": self.params, "std err": self.bse, "z": self.params / self.bse, "p": self.pvalues}
        columns |= {"lower": self.params - margin, "upper": self.params + margin}
        ratio = _RATIOS[self.family]
        with np.errstate(over="ignore"):
            return pd.DataFrame(columns | ({ratio: np.exp(self.params)} if ratio else {}))

    def plot(self, ax: Any = None) -> Any:
        return plots.forest(self.summary().drop("const", errors="ignore"), _RATIOS[self.family], ax)

    def _table(self) -> list[list[str]]:
        summary = self.summary()
        return [["", *summary], *([name, *(f"{value:.4g}" for value in row)] for name, row in summary.iterrows())]

    def _remarks(self) -> list[str]:
        return [f"{self.family}, on {self.rows:,} rows; {self.dropped:,} with a missing value are left out."]


class _Design:
    def __init__(self, pool: Pool, outcomes: list[str], features: str | Sequence[str]) -> None:
        chosen = names(features)
        if both := set(chosen) & set(outcomes):
            raise ConfigError(f"{listed(both)} cannot be both an outcome and a feature.")
        text = [name for name in [*outcomes, *chosen] if TEXT in pool.types(name) and name in chosen]
        levels = pool.categories(text, [*outcomes, *chosen])
        self.names = [
            column
            for name in chosen
            for column in ([dummy_name(name, label) for label in levels[name][1:]] if name in levels else [name])
        ]
        self.arguments: dict[str, Any] = {"outcomes": outcomes, "features": chosen, "levels": levels}
        means = np.zeros(len(self.names) + 1)
        for _ in range(2):
            sums = pool.sum("design_moments", **self.arguments, centres=means.tolist())
            self.rows, self.dropped = map(round, sums["counts"])
            if self.rows <= len(means):
                raise DataError(f"Only {self.rows} rows have a value in every column of the model.")
            means = means + sums["sum"] / self.rows
        deviations = np.sqrt(np.maximum(sums["squares"] - sums["sum"] ** 2 / self.rows, 0) / (self.rows - 1))
        self.centres, self.scales, self.outcome = means[:-1], deviations[:-1], means[-1]
        constant = [
            name
            for name, scale, mean in zip(self.names, self.scales, means, strict=False)
            if scale <= 1e-14 * abs(mean)
        ]
        if constant := constant + [name for name in levels if len(levels[name]) < 2]:
            raise DataError(
                f"{listed(constant)} has one value in all rows, so it is collinear with the baseline. Leave it out."
            )
        self.arguments |= {"centres": self.centres.tolist(), "scales": self.scales.tolist()}


def glm(pool: Pool, target: str, features: str | Sequence[str], family: str) -> Fit:
    if family not in ("binomial", "gaussian", "poisson"):
        raise ConfigError(f'family must be "binomial", "gaussian" or "poisson", not {family!r}.')
    design = _Design(pool, [target], features)
    if family != "gaussian" and design.outcome in (0, *[1] * (family == "binomial")):
        raise DataError(f"{target!r} is {design.outcome:g} in every row, so there is nothing to model.")
    with np.errstate(all="ignore"):
        links = {"binomial": np.log(design.outcome / (1 - design.outcome)), "poisson": np.log(design.outcome)}
    start = np.append(np.nan_to_num(links.get(family, design.outcome)), np.zeros(len(design.names)))
    labels = ["const", *design.names]

    def evaluate(beta: Array) -> Evaluation:
        sums = pool.sum("glm", **design.arguments, family=family, beta=beta.tolist())
        return sums["likelihood"][0], sums["score"], sums["information"]

    beta, (likelihood, _, information) = _maximised(evaluate, start, labels, linear=family == "gaussian")
    dispersion = -2 * likelihood / (design.rows - len(beta)) if family == "gaussian" else 1
    back = np.diag(np.append(1, 1 / design.scales))
    back[0, 1:] = -design.centres / design.scales
    return _fit(family, design, labels, back, beta, dispersion * np.linalg.inv(information))


def cox(pool: Pool, time: str, event: str, features: str | Sequence[str], penalizer: float) -> Fit:
    checks.number("penalizer", penalizer, lambda value: 0 <= value < np.inf, "a number, 0 or more")
    design = _Design(pool, [time, event], features)
    if not design.names or not design.outcome:
        raise DataError("A Cox model needs at least one feature, and at least one event.")
    ridge = penalizer * design.rows  # on the standardised coefficients, as lifelines has it

    def evaluate(beta: Array) -> Evaluation:
        sums = pool.sum("cox", **design.arguments, beta=beta.tolist())
        penalised = sums["likelihood"][0] - ridge * beta @ beta / 2
        return penalised, sums["score"] - ridge * beta, sums["information"] + ridge * np.eye(len(beta))

    beta, (_, _, information) = _maximised(evaluate, np.zeros(len(design.names)), design.names, linear=False)
    return _fit("cox", design, design.names, np.diag(1 / design.scales), beta, np.linalg.inv(information))


def _fit(family: str, design: _Design, labels: list[str], back: Array, beta: Array, covariance: Array) -> Fit:
    unscaled = pd.DataFrame(back @ covariance @ back.T, labels, labels)
    return Fit(family, pd.Series(back @ beta, labels), unscaled, design.rows, design.dropped)


def _maximised(
    evaluate: Callable[[Array], Evaluation], beta: Array, labels: list[str], linear: bool
) -> tuple[Array, Evaluation]:
    current = evaluate(beta)
    largest = max(np.linalg.eigvalsh(current[2])[-1], 1.0)
    if involved := _flat_direction(current[2], 1e-12 * largest, labels):
        raise DataError(f"{involved}: these are collinear, or constant within each node's stratum. Leave one out.")
    for count in range(_STEPS):
        step = np.linalg.solve(current[2], current[1])
        if count == 2 if linear else abs(step).max() < 1e-10 * max(1, abs(beta).max()):
            return beta, current
        step *= 1 if linear else min(1, _LONGEST_STEP / abs(step).max())
        for _ in range(20):
            if (tried := evaluate(beta + step))[0] >= current[0] - 1e-10 * abs(current[0]) or linear:
                break
            step /= 2
        beta, current = beta + step, tried
        if not linear and abs(step).max() > 0.01 and _flat_direction(current[2], _DIVERGED * largest, labels):
            break
    growing = listed(
        label
        for label, move in zip(labels, abs(step), strict=True)
        if move > 0.1 * abs(step).max() and label != "const"
    )
    raise DataError(
        f"The coefficient of {growing} grows without bound: there is separation, as it predicts the outcome perfectly "
        "in some rows. Leave it out, merge categories, or for a Cox model give a penalizer."
    )


def _flat_direction(information: Array, limit: float, labels: list[str]) -> str:
    values, vectors = np.linalg.eigh(information)
    weights = abs(vectors[:, values <= limit]).max(axis=1, initial=0)
    return (
        listed(label for label, weight in zip(labels, weights, strict=True) if weight > 1e-4) if weights.any() else ""
    )
