"""What regressions share: the design matrix, Newton's method on the nodes' summed scores, and the fitted model.

The nodes work on standardised features, so that large values with a small spread cost no precision.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from fedmq.shared.algorithms import plots
from fedmq.shared.algorithms.categories import Levels, categories
from fedmq.shared.algorithms.crosstab import Cells
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, TableStep, Vector
from fedmq.shared.data.recipe import dummy_name, require_distinct
from fedmq.shared.data.schema import Names, names
from fedmq.shared.data.table import TEXT
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import Tabular, listed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PARAMETERS = 500
_RATIOS = {"binomial": "odds ratio", "poisson": "rate ratio", "cox": "hazard ratio", "gaussian": None}
_STEPS = 60
_LONGEST_STEP = 3.0  # in standardised coefficients; a wild one could trip a node's guard on the way
_DIVERGED = 1e-9  # of the information at the start


@dataclass(frozen=True, repr=False, eq=False)
class Fit(Tabular):
    """A fitted regression. It prints as a table of its coefficients.

    `params` has the coefficients by term, and `covariance` their covariance. `rows` were used, and `dropped` were left
    out for a missing value.
    """

    family: str
    params: pd.Series
    covariance: pd.DataFrame
    rows: int
    dropped: int

    @property
    def bse(self) -> pd.Series:
        """The standard error of each coefficient."""
        return pd.Series(np.sqrt(np.diag(self.covariance)), self.params.index)

    @property
    def pvalues(self) -> pd.Series:
        """The two-sided Wald test of each coefficient against zero."""
        return pd.Series(2 * ndtr(-abs(self.params / self.bse)), self.params.index)

    def summary(self) -> pd.DataFrame:
        """A row for each term: its coefficient, error, test and 95% Wald interval, and its ratio where it has one."""
        margin = ndtri(0.975) * self.bse
        columns = {"coef": self.params, "std err": self.bse, "z": self.params / self.bse, "p": self.pvalues}
        columns |= {"lower": self.params - margin, "upper": self.params + margin}
        ratio = _RATIOS[self.family]
        with np.errstate(over="ignore"):
            return pd.DataFrame(columns | ({ratio: np.exp(self.params)} if ratio else {}))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """A forest plot of the terms, without the intercept, on `ax` or in a new figure."""
        terms = self.summary() if self.family == "cox" else self.summary().iloc[1:]
        return plots.forest(terms, _RATIOS[self.family], ax)

    def _table(self) -> list[list[str]]:
        summary = self.summary()
        return [["", *summary], *([name, *(f"{value:.4g}" for value in row)] for name, row in summary.iterrows())]

    def _remarks(self) -> list[str]:
        return [f"{self.family}, on {self.rows:,} rows; {self.dropped:,} with a missing value are left out."]


@dataclass(frozen=True)
class Design:
    """The arguments of a regression's steps. A text feature has a column for each of its `levels` but the first."""

    outcomes: Sequence[str]
    features: Sequence[str]
    levels: Levels
    centres: Vector
    scales: Vector

    def matrix(self, rows: Rows, gate: Gate) -> tuple[Rows, Array]:
        """The complete rows, and their standardised features."""
        rows = rows.complete(gate, *self.outcomes, *self.features)
        self._require_enough(rows, gate)
        self._numbers(self.outcomes[-1], rows, gate)
        columns = [np.zeros((len(rows), 0))]
        for name in self.features:
            if name in self.levels:
                codes, size = rows.numbered(name, self.levels[name]), len(self.levels[name])
                Cells(rows, [codes], [size]).require(gate, f"A category of {name!r}", "Leave out that feature")
                columns.append(codes[:, None] == np.arange(1, size))
            else:
                columns.append(self._numbers(name, rows, gate))
        return rows, (np.column_stack(columns) - self.centres) / self.scales

    def _require_enough(self, rows: Rows, gate: Gate) -> None:
        parameters = 1 + sum(len(self.levels[name]) - 1 if name in self.levels else 1 for name in self.features)
        if parameters > MAX_PARAMETERS:
            raise DataError(f"A model has at most {MAX_PARAMETERS} parameters.")
        needed = parameters * gate.thresholds.rows_per_parameter
        gate.require(
            rows.patients.count(),
            lambda patients: (patients == 0) | (patients >= needed),
            f"The model has too many parameters for its patients: {parameters} need {needed} (rows_per_parameter). "
            "Use fewer features, or leave this node out.",
        )

    def _numbers(self, name: str, rows: Rows, gate: Gate) -> Array:
        """If one patient alone differs from the rest in a column, the sums of products with it are that patient."""
        values = rows.numbers(name)
        gate.require_rarer_side(rows.patients.rarer_side(values, gate), repr(name), "Leave out that column")
        return values


@dataclass(frozen=True)
class DesignMoments(Design, TableStep):
    name = "design_moments"

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        complete, x = self.matrix(rows, gate)
        return {
            "sizes": np.array([len(complete), len(rows) - len(complete)]),
            "sum": x.sum(axis=0),
            "squares": (x * x).sum(axis=0),
            "outcome": complete.numbers(self.outcomes[-1]).sum(),
        }


@dataclass(frozen=True)
class Model:
    """A regression that is ready to be fitted. `terms` names the columns of its design."""

    design: Design
    terms: list[str]
    rows: int
    dropped: int
    outcome_mean: float

    def fit(self, family: str, labels: list[str], back: Array, beta: Array, covariance: Array) -> Fit:
        """`back` turns standardised coefficients into those of the columns as they are."""
        unscaled = pd.DataFrame(back @ covariance @ back.T, labels, labels)
        return Fit(family, pd.Series(back @ beta, labels), unscaled, self.rows, self.dropped)


def standardised(nodes: Nodes, outcomes: list[str], features: Names, reserved: Mapping[str, str]) -> Model:
    """`reserved` has the names that no term may have, each with what it stands for."""
    chosen = names(features)
    if both := set(chosen) & set(outcomes):
        raise ConfigError(f"{listed(both)} cannot be both an outcome and a feature.")
    nodes.schema.require(*outcomes, *chosen)
    texts = [name for name in chosen if TEXT in nodes.schema.types(name)]
    levels = categories(nodes, texts, complete=[*outcomes, *chosen]).levels
    origins = [
        (term, f"the column {name!r}")
        for name in chosen
        for term in ([dummy_name(name, label) for label in levels[name][1:]] if name in levels else [name])
    ]
    require_distinct([*reserved.items(), *origins])
    terms, means = [term for term, _ in origins], np.zeros(len(origins))
    for _ in range(2):
        sums = nodes.sum(DesignMoments(outcomes, chosen, levels, centres=means, scales=np.ones(len(terms))))
        rows, dropped = sums["sizes"].tolist()
        if rows <= len(terms) + 1:
            raise DataError(f"Only {rows} rows have a value in every column of the model.")
        means = means + sums["sum"] / rows
    scales = np.sqrt(np.maximum(sums["squares"] - sums["sum"] ** 2 / rows, 0) / (rows - 1))
    constant = [term for term, scale, mean in zip(terms, scales, means, strict=True) if scale <= 1e-14 * abs(mean)]
    if constant := constant + [name for name in levels if len(levels[name]) < 2]:
        raise DataError(
            f"{listed(constant)} has one value in all rows, so it is collinear with the baseline. Leave it out."
        )
    design = Design(outcomes, chosen, levels, centres=means, scales=scales)
    return Model(design, terms, rows, dropped, outcome_mean=float(sums["outcome"]) / rows)


@dataclass(frozen=True)
class Derivatives:
    """The log-likelihood, its gradient, and minus its Hessian."""

    likelihood: Array
    score: Array
    information: Array


def maximised(
    evaluate: Callable[[Array], Derivatives], beta: Array, labels: list[str], linear: bool
) -> tuple[Array, Derivatives]:
    current = evaluate(beta)
    largest = max(np.linalg.eigvalsh(current.information)[-1], 1.0)
    if involved := _flat_direction(current.information, 1e-12 * largest, labels):
        raise DataError(f"{involved}: these are collinear, or constant within each node's stratum. Leave one out.")
    for count in range(_STEPS):
        step = np.linalg.solve(current.information, current.score)
        if count == 2 if linear else abs(step).max() < 1e-10 * max(1, abs(beta).max()):
            return beta, current
        step *= 1 if linear else min(1, _LONGEST_STEP / abs(step).max())
        for _ in range(20):
            tried = evaluate(beta + step)
            if tried.likelihood >= current.likelihood - 1e-10 * abs(current.likelihood) or linear:
                break
            step /= 2
        beta, current = beta + step, tried
        if not linear and abs(step).max() > 0.01 and _flat_direction(current.information, _DIVERGED * largest, labels):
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
