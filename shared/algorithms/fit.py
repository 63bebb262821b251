"""A fitted regression: what a paper reports of it, and what can be done with it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc, ndtr

from fedmq.shared import checks
from fedmq.shared.algorithms import own_rows, plots, validation
from fedmq.shared.algorithms.evaluation import Evaluation
from fedmq.shared.algorithms.metrics import Z
from fedmq.shared.algorithms.predictions import Predictor
from fedmq.shared.algorithms.step import Nodes, Summable
from fedmq.shared.data.schema import Names
from fedmq.shared.data.spelling import Label
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde.messages import Preparation
from fedmq.shared.text import Tabular, listed, suggestion

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RATIOS = {"binomial": "odds ratio", "poisson": "rate ratio", "cox": "hazard ratio", "gaussian": None}


@dataclass(frozen=True)
class ChiSquared:
    """A test of the `statistic` against the χ² distribution with `df` degrees of freedom."""

    name: str
    statistic: float
    df: int

    @property
    def p_value(self) -> float:
        """The chance of so large a statistic if the hypothesis holds."""
        return float(chdtrc(self.df, max(self.statistic, 0.0))) if self.df else np.nan

    def __repr__(self) -> str:
        return f"{self.name} χ²({self.df}) = {self.statistic:.4g}, p = {self.p_value:.3g}"


@dataclass(frozen=True)
class Origin:
    """Where a model was fitted. `without` refits it with some coefficients at zero, and gives twice the loss."""

    nodes: Nodes
    without: Callable[[Sequence[int]], float] | None


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Fit(Tabular):
    """A fitted regression. It prints as a table of its coefficients.

    `params` has the coefficients, and `covariance` their covariance, whose kind is in `errors`: "model", "robust" or
    "clustered". `terms` has the names of each term's coefficients. `rows` were used, and `dropped` were left out for a
    missing or undefined value. `llf` is the log-likelihood, and `deviance` and `aic` are as statsmodels has them.
    """

    family: str
    params: pd.Series
    covariance: pd.DataFrame
    rows: int
    dropped: int
    terms: Mapping[str, Sequence[str]]
    llf: float
    deviance: float
    aic: float
    errors: str = "model"
    clusters: int | None = None
    predictor: Predictor
    preparation: Preparation
    node_names: tuple[str, ...]
    origin: Origin | None

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not connected to the nodes."""
        return vars(self) | {"origin": None}

    @property
    def bse(self) -> pd.Series:
        """The standard error of each coefficient."""
        return pd.Series(np.sqrt(np.diag(self.covariance)), self.params.index)

    @property
    def pvalues(self) -> pd.Series:
        """The two-sided Wald test of each coefficient against zero."""
        return pd.Series(2 * ndtr(-abs(self.params / self.bse)), self.params.index)

    @property
    def knots(self) -> dict[str, list[float]]:
        """Those of each spline, with its two bounds."""
        return {factor.name: list(factor.spline.knots) for factor in self.predictor.design.factors if factor.spline}

    def summary(self) -> pd.DataFrame:
        """A row for each term: its coefficient, error, test and 95% Wald interval, and its ratio where it has one."""
        margin = Z * self.bse
        columns = {"coef": self.params, "std err": self.bse, "z": self.params / self.bse, "p": self.pvalues}
        columns |= {"lower": self.params - margin, "upper": self.params + margin}
        ratio = RATIOS[self.family]
        with np.errstate(over="ignore"):
            return pd.DataFrame(columns | ({ratio: np.exp(self.params)} if ratio else {}))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """A forest plot on `ax` or in a new figure. It leaves out the intercept and splines, unless they are all."""
        design = self.predictor.design
        shown = [bool(column) and not any(design.factors[at].spline for at, _ in column) for column in design.columns]
        return plots.forest(self.summary()[shown] if any(shown) else self.summary(), RATIOS[self.family], ax)

    def predict(self, frame: pd.DataFrame) -> pd.Series:
        """For each row of your own: a probability, a mean, or the hazard relative to the average patient's.

        `frame` has the columns as the datasets have them, and the cohort's `derive` is applied to it. For the term
        node(), or an expression by node, it also has a column named node.
        """
        frame = own_rows.with_derived(frame, self.predictor.columns, self.preparation, self.node_names)
        return self.predictor.of_frame(frame)

    def test(self, term: Names, method: str = "wald") -> ChiSquared:
        """Whether all coefficients of a term are zero, as in `fit.test("arm:sex")`. Or of several, or a single one.

        With `method="lr"`, the model is fitted again without them, on the same rows, for a likelihood-ratio test.
        """
        words = checks.words(term, "A term is given by its name")
        labels = list(dict.fromkeys(label for word in words for label in self._coefficients(word)))
        if method not in ("wald", "lr") or not labels:
            raise ConfigError('`test` takes a term, and the method "wald" or "lr".')
        if method == "wald":
            scores = (self.params / self.bse)[labels]
            correlation = self.covariance.loc[labels, labels] / np.outer(self.bse[labels], self.bse[labels])
            if np.linalg.matrix_rank(correlation, tol=1e-10) < len(labels):
                raise ConfigError(f"There are too few clusters to test {len(labels)} coefficients together.")
            found = ChiSquared("Wald", float(scores @ np.linalg.solve(correlation, scores)), len(labels))
        elif not (without := self._connected().without):
            raise ConfigError(
                "A likelihood-ratio test is not valid with robust errors or a penalizer, nor for a mixed model here. "
                "Leave out `method`, for a Wald test."
            )
        else:
            found = ChiSquared("likelihood-ratio", without(self.params.index.get_indexer(labels)), len(labels))
        if self.origin:
            self.origin.nodes.note(f"test({listed(words)}) in {self._outline}", found)
        return found

    def evaluate(
        self,
        *metrics: str | Sequence[str],
        on: Summable | None = None,
        positive: Label | None = None,
        secure: bool | None = None,
        timeout: float | None = None,
    ) -> Evaluation:
        """Measure the model on the cohort `on`, or else on the rows that it was fitted on.

        The metrics are those of `Experiment.evaluate`. The default is auc and brier, mse, or for a Cox model c_index.

            train.glm(formula="died ~ age + sex").evaluate("auc", "calibration_slope", on=test)
        """
        own = self.origin.nodes if self.origin else None
        nodes = validation.nodes_for(self.predictor, self.preparation, own, on, secure, timeout)
        result = validation.evaluate(nodes, self.predictor, metrics, positive)
        nodes.note(f"evaluate({listed(result.overall)}) of {self._outline}", result)
        return result

    @property
    def _outline(self) -> str:
        return (
            f"the {self.family} model of {self.predictor.outcome.name} on {listed(self.terms, 50)} ({self.rows:,} rows)"
        )

    def _connected(self) -> Origin:
        if not self.origin:
            raise ConfigError(validation.NOT_CONNECTED)
        return self.origin

    def _coefficients(self, word: str) -> Sequence[str]:
        def key(term: str) -> list[str]:
            return sorted("".join(term.replace('"', "'").split()).split(":"))

        known = {label: [label] for label in self.params.index} | dict(self.terms)
        if found := known.get(word) or next((labels for name, labels in known.items() if key(name) == key(word)), None):
            return found
        raise ConfigError(f"The model has no term {word!r}.{suggestion(word, known)} Its terms: {listed(self.terms)}.")

    def _table(self) -> list[list[str]]:
        summary = self.summary()
        return [["", *summary], *([name, *(f"{value:.4g}" for value in row)] for name, row in summary.iterrows())]

    def _remarks(self) -> list[str]:
        remarks = [f"{self.family}, on {self.rows:,} rows; {self.dropped:,} with a missing value are left out."]
        if event := self.predictor.outcome.levels:
            remarks.append(f"The event is {self.predictor.outcome.name} = {event[1]}.")
        if self.errors != "model":
            remarks.append(f"The errors are robust{f', in {self.clusters:,} clusters' if self.clusters else ''}.")
        knots = (
            f"{name} has its knots at {listed(f'{knot:.6g}' for knot in own)}." for name, own in self.knots.items()
        )
        return [*remarks, *knots]
