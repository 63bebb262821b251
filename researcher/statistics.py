"""What can be asked of a cohort.

The algorithms need pandas and SciPy, which take a second to load and which training does without. So each statistic
imports its own.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from fedmq.researcher.training.options import Secure
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.data.schema import Names, names
from fedmq.shared.data.spelling import Label
from fedmq.shared.data.table import NODE

if TYPE_CHECKING:
    import pandas as pd

    from fedmq.shared.algorithms.cox import CoxFit
    from fedmq.shared.algorithms.cumulative_incidence import Incidence
    from fedmq.shared.algorithms.fit import Fit
    from fedmq.shared.algorithms.glm import Family
    from fedmq.shared.algorithms.kaplan_meier import Curve, Curves
    from fedmq.shared.algorithms.meta import MetaAnalysis
    from fedmq.shared.algorithms.mixed import MixedFit
    from fedmq.shared.algorithms.risk_sets import Ties

Bins = int | Sequence[float]
Secrecy = bool | Secure | None
_Self = TypeVar("_Self", bound="Statistics")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def recorded(
    method: Callable[Concatenate[_Self, _Arguments], _Result],
) -> Callable[Concatenate[_Self, _Arguments], _Result]:
    """In a study, the call and its result go on record."""

    @wraps(method)
    def noting(self: _Self, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        result = method(self, *args, **kwargs)
        given = inspect.signature(method).bind(self, *args, **kwargs).arguments
        shown = (f"{name}={value!r}" for name, value in given.items() if name not in ("self", "timeout"))
        self.summing().note(f"{method.__name__}({', '.join(shown)})", result)
        return result

    return noting


class Statistics(ABC):
    """Each takes `secure`, and a `timeout` in seconds for which to wait for any one answer of the nodes.

    A `by` or a `cluster` may be "node()", the site.
    """

    @abstractmethod
    def summing(
        self, secure: Secrecy = None, timeout: float | None = None, columns: Sequence[Any] | None = None
    ) -> Nodes:
        """The nodes, as fedmq's own algorithms are given them."""

    @recorded
    def count(
        self, by: str | None = None, *, secure: Secrecy = None, timeout: float | None = None
    ) -> "int | pd.Series":
        """The number of rows, or with `by` a Series of those in each group."""
        from fedmq.shared.algorithms.groups import count

        return count(self.summing(secure, timeout, [by]), by)

    @recorded
    def describe(
        self,
        columns: Names | None = None,
        by: str | None = None,
        *,
        secure: Secrecy = None,
        timeout: float | None = None,
    ) -> "pd.DataFrame":
        """The count, missing, mean and std of each numeric column, or of these `columns`. With `by`, for each group.

        A column whose mean would show a few patients is withheld: all four of its figures are NaN, and its name is in
        the result's `attrs["withheld"]`.
        """
        from fedmq.shared.algorithms.describe import describe

        every = (name for dataset in self.summing(secure, timeout).schema.datasets for name in dataset.columns)
        return describe(
            self.summing(secure, timeout, [*(every if columns is None else names(columns)), by]), columns, by
        )

    @recorded
    def quantiles(
        self,
        columns: Names,
        q: float | Sequence[float] = (0.25, 0.5, 0.75),
        by: str | None = None,
        *,
        secure: Secrecy = None,
        timeout: float | None = None,
    ) -> "pd.DataFrame":
        """A row for each `q`, as pandas gives them: `cohort.quantiles("age", [0.05, 0.5, 0.95])`.

        They are exact in a secure sum, and for one node. In the clear they come from bins, and the table's corner and
        its `attrs["errors"]` say how far off each column can be.
        """
        from fedmq.shared.algorithms.quantiles import quantiles

        return quantiles(self.summing(secure, timeout, [*names(columns), by]), columns, q, by)

    @recorded
    def histogram(
        self,
        column: str,
        bins: Bins | None = None,
        by: str | None = None,
        *,
        secure: Secrecy = None,
        timeout: float | None = None,
    ) -> "pd.Series | pd.DataFrame":
        """The rows in each bin, as in `cohort.histogram("age", [18, 50, 70, 120])`. With `by`, a column for each group.

        `bins` are edges, as in NumPy, or a count of bins around the mean. Without them, each value is counted.
        """
        from fedmq.shared.algorithms.histogram import histogram

        return histogram(self.summing(secure, timeout, [column, by]), column, bins, by)

    @recorded
    def crosstab(
        self, a: str, b: str, by: str | None = None, *, secure: Secrecy = None, timeout: float | None = None
    ) -> "pd.DataFrame":
        """The rows with each pair of values of two columns, as `pandas.crosstab` gives them. With `by`, by group."""
        from fedmq.shared.algorithms.crosstab import crosstab

        return crosstab(self.summing(secure, timeout, [a, b, by]), a, b, by)

    @recorded
    def table_one(
        self,
        columns: Names,
        by: str | None = None,
        weights: str | None = None,
        *,
        categorical: Names = (),
        secure: Secrecy = None,
        timeout: float | None = None,
    ) -> "pd.DataFrame":
        """The table of baseline characteristics, as text: n (%), mean (SD), median [IQR], missing, SMD and p.

        Text, booleans and columns of 0 and 1 are counted by level, and so are the numbers named in `categorical`. The
        result's `attrs["withheld"]` and `attrs["errors"]` are as for `describe` and `quantiles`.

            cohort.table_one(["age", "sex", "pressure"], by="arm").to_excel("table1.xlsx")
        """
        from fedmq.shared.algorithms.table_one import table_one

        return table_one(
            self.summing(secure, timeout, [*names(columns), by, weights]), columns, by, weights, categorical
        )

    @recorded
    def compare_sites(self, columns: Names | None = None, *, timeout: float | None = None) -> "pd.DataFrame":
        """What differs suspiciously between the sites: units, labels, codes such as 999, types and missing values.

        It has the columns column, node and finding. Each node answers alone, in the clear. Those that may not are in
        the result's `attrs["not compared"]`, and only their types are compared.
        """
        from fedmq.shared.algorithms.compare_sites import compare_sites

        return compare_sites(self.summing(False, timeout, None if columns is None else names(columns)), columns)

    @recorded
    def kaplan_meier(
        self,
        time: str,
        event: str,
        by: str | None = None,
        bins: Bins | None = None,
        *,
        weights: str | None = None,
        secure: Secrecy = None,
        timeout: float | None = None,
    ) -> "Curve | Curves":
        """A survival curve, or with `by` one for each group and their log-rank test. `event` is 1, or 0 if censored.

        The curve is the finest that the owners' thresholds allow, and says so unless it is exact. With `bins`, which
        are their ends or their number, it is a life table.
        """
        from fedmq.shared.algorithms.kaplan_meier import kaplan_meier

        return kaplan_meier(self.summing(secure, timeout, [time, event, by, weights]), time, event, by, bins, weights)

    @recorded
    def cumulative_incidence(
        self,
        time: str,
        event: str,
        by: str | None = None,
        bins: Bins | None = None,
        *,
        weights: str | None = None,
        censored: Label = 0,
        secure: Secrecy = None,
        timeout: float | None = None,
    ) -> "Incidence":
        """The chance of each of several competing events by each time. `bins` are as for `kaplan_meier`.

        `event` has the cause, or else the label `censored`: `cumulative_incidence("days", "cause", censored="none")`.
        """
        from fedmq.shared.algorithms.cumulative_incidence import cumulative_incidence

        nodes = self.summing(secure, timeout, [time, event, by, weights])
        return cumulative_incidence(nodes, time, event, by, bins, weights, censored)

    @recorded
    def glm(
        self,
        target: str | None = None,
        features: Names | None = None,
        family: "Family" = "binomial",
        *,
        formula: str | None = None,
        weights: str | None = None,
        robust: bool = False,
        cluster: str | None = None,
        trials: str | None = None,
        positive: Label | None = None,
        secure: Secrecy = None,
        timeout: float | None = None,
    ) -> "Fit":
        """A logistic regression, or with `family` a "gaussian" or "poisson" one, on the complete rows.

            cohort.glm(formula="died ~ arm * sex + cr(age, df=4)", cluster="hospital")
            cohort.glm("died", ["age", "arm"])

        Errors are `robust` if you ask, with a `cluster`, and with the weights of `propensity`. A binomial outcome is 0
        or 1, a count out of the column `trials`, or a text of two labels, of which `positive` is the event.
        """
        from fedmq.shared.algorithms import glm
        from fedmq.shared.algorithms.formula import chosen

        model = chosen(formula, target, features)
        options = glm.Options(
            family=family, weights=weights, robust=robust, cluster=cluster, trials=trials, positive=positive
        )
        return glm.glm(self.summing(secure, timeout, [*model.columns, weights, *options.others]), model, options)

    @recorded
    def cox(
        self,
        time: str,
        event: str,
        features: Names | None = None,
        penalizer: float = 0.0,
        *,
        formula: str | None = None,
        ties: "Ties" = "efron",
        strata: Names | None = (),
        weights: str | None = None,
        robust: bool = False,
        cluster: str | None = None,
        bins: Bins | None = None,
        secure: Secrecy = None,
        timeout: float | None = None,
    ) -> "CoxFit":
        """A Cox regression, as in `cohort.cox("months", "died", formula="arm + age")`. `ties` may also be "breslow".

        Each node is a stratum, which the columns in `strata` divide further. `strata=None` pools the risk sets: at
        exact times if the study has those approved, and otherwise on `bins` or on the finest that the nodes allow.
        `penalizer` is lifelines' ridge. The other arguments are as for `glm`.
        """
        from fedmq.shared.algorithms import cox
        from fedmq.shared.algorithms.formula import chosen

        model = chosen(formula, None, features)
        options = cox.Options(
            time=time,
            event=event,
            ties=ties,
            strata=None if strata is None else [name for name in names(strata) if name != NODE],
            weights=weights,
            robust=robust,
            cluster=cluster,
            bins=bins,
            penalizer=penalizer,
        )
        return cox.cox(self.summing(secure, timeout, [*model.columns, event, weights, *options.others]), model, options)

    @recorded
    def mixed(
        self,
        formula: str,
        group: str | None = None,
        family: "Family" = "gaussian",
        *,
        weights: str | None = None,
        trials: str | None = None,
        positive: Label | None = None,
        secure: Secrecy = None,
        timeout: float | None = None,
    ) -> "MixedFit":
        """A model with a random intercept for each node, or for each value of a `group` that lies within one node.

        The `family` may also be "binomial", as in `cohort.mixed("died ~ arm", family="binomial")`. In a secure sum, a
        site of a few patients can take part. The other arguments are as for `glm`.
        """
        from fedmq.shared.algorithms import glm, mixed
        from fedmq.shared.algorithms.formula import Formula

        model = Formula.parsed(formula)
        group = None if group == NODE else group
        options = glm.Options(family=family, weights=weights, cluster=group, trials=trials, positive=positive)
        return mixed.mixed(self.summing(secure, timeout, [*model.columns, weights, *options.others]), model, options)

    @recorded
    def meta(
        self,
        formula: str,
        family: "Family" = "binomial",
        term: str | None = None,
        method: str = "reml",
        *,
        weights: str | None = None,
        robust: bool = False,
        positive: Label | None = None,
        timeout: float | None = None,
    ) -> "MetaAnalysis":
        """Each node's own `glm`, with the estimates of one `term` pooled: `cohort.meta("died ~ arm + age").plot()`.

        The term is by default the first. The `method` is "reml" or "dl" for random effects, or "fixed". Each node
        answers alone, in the clear.
        """
        from fedmq.shared.algorithms import glm, meta
        from fedmq.shared.algorithms.formula import Formula

        model = Formula.parsed(formula)
        options = glm.Options(family=family, weights=weights, robust=robust, positive=positive)
        return meta.meta(self.summing(False, timeout, [*model.columns, weights]), model, options, term, method)
