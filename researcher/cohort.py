"""The datasets that a study uses, one for each node.

The algorithms need pandas and SciPy, which take a second to load and which training does without. So each statistic
imports its own.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, overload

from fedmq.researcher.client.client import Connected
from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.client.totals import Context, Totals
from fedmq.researcher.training.options import Secure, as_secure
from fedmq.shared import checks
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.data.schema import EMPTY, Names, NodeDataset, Schema, criterion, require_none_absent
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.plans import assets as asset_files
from fedmq.shared.plans.plan import Plan, variable_values
from fedmq.shared.serde.messages import Assignment, Setup, Submit, Submitted
from fedmq.shared.text import Tabular, listed
from fedmq.shared.trust.home import PathLike

if TYPE_CHECKING:
    import pandas as pd

    from fedmq.shared.algorithms.kaplan_meier import Curve, Curves
    from fedmq.shared.algorithms.regression import Fit

Bins = int | Sequence[float]
Secrecy = bool | Secure | None
_DESCRIPTIONS_SHOWN = 30


@dataclass(frozen=True)
class Submission:
    """Where a plan stands on one node: "pending", "approved", or "offline" until the node sees it."""

    status: str
    missing_imports: tuple[str, ...] = ()


class Cohort(Tabular, Sequence[NodeDataset]):
    """The datasets that `Federation.search` has found, in the order of their nodes' names. It never changes.

    Each statistic equals that of the pooled rows. With `secure=None` it is a secure sum wherever the cohort is large
    enough for every owner, and the owners' thresholds then apply to the pooled counts. True and False insist.

        adults = federation.search("heart").where("age", ">=", 18)
        print(adults.describe(), adults.glm("died", ["age", "sex"]))
    """

    _left = 2

    def __init__(self, federation: Connected, entries: Iterable[NodeDataset], absent: Iterable[str] = ()) -> None:
        self._federation, self.client = federation, federation.client
        self._datasets = tuple(sorted(entries, key=lambda dataset: dataset.node))
        self._absent = tuple(absent)

    @property
    def absent(self) -> tuple[str, ...]:
        """The nodes that did not answer the search. Leave them out with `without`, or search again."""
        return self._absent

    def __len__(self) -> int:
        return len(self._datasets)

    @overload
    def __getitem__(self, index: int) -> NodeDataset: ...
    @overload
    def __getitem__(self, index: slice) -> "Cohort": ...
    def __getitem__(self, index: int | slice) -> "NodeDataset | Cohort":
        if isinstance(index, str):
            raise ConfigError(f"A cohort is indexed by position. For one node, use `cohort.only({index!r})`.")
        if isinstance(index, slice):  # Which nodes lie at these positions depends on who answered.
            return Cohort(self._federation, self._datasets[index], self._absent)
        return self._datasets[index]

    def only(self, *nodes: Names) -> "Cohort":
        """The cohort of just these nodes, as in `cohort.only("lyon", "nice")`."""
        named = self._named(nodes)
        return self.without([node for node in self._nodes() if node not in named])

    def without(self, *nodes: Names) -> "Cohort":
        """The cohort without these nodes, which may be `absent` ones, as in `cohort.without(cohort.absent)`."""
        named = self._named(nodes)
        absent = (node for node in self._absent if node not in named)
        return Cohort(self._federation, (dataset for dataset in self if dataset.node not in named), absent)

    def where(self, column: str, op: str, value: object) -> "Cohort":
        """Only the rows that meet this criterion, for statistics and training alike. A missing value meets none.

        `op` is one of ==, !=, <, <=, >, >=, in and not in, as in `cohort.where("stage", "in", ["II", "III"])`.
        """
        added = criterion(column, op, value)
        Schema(self).require(column)
        return Cohort(self._federation, (replace(one, where=(*one.where, added)) for one in self), self._absent)

    def submit(
        self, plan: Plan, timeout: float = 10, assets: Mapping[str, PathLike] | None = None
    ) -> dict[str, Submission]:
        """Put a plan before the owners ahead of a run, and learn which packages their nodes lack for it."""
        files = asset_files.describe(asset_files.gather(assets or {}))
        setup = Setup(plan.source(), plan.framework, variable_values(plan), assets=files)
        assignments = {one.node: Assignment(one.dataset, where=one.where) for one in self}
        answers = self.client.ask(Submit(), list(assignments), WaitPolicy(0, timeout), setup, assignments)
        submissions = dict.fromkeys(assignments, Submission("offline"))
        for node, answer in answers.items():
            submissions[node] = Submission(**vars(answer.expect(Submitted)))
            if lacking := submissions[node].missing_imports:
                warnings.warn(f"{node} lacks {listed(lacking)}, which the plan imports.", stacklevel=2)
        return submissions

    def describe(self, columns: Names | None = None, *, secure: Secrecy = None) -> "pd.DataFrame":
        """The count, missing, mean and std of each numeric column, or of these `columns`.

        A column whose mean would show a few patients is withheld: all four of its figures are NaN, and its name is in
        the result's `attrs["withheld"]`.
        """
        from fedmq.shared.algorithms.describe import describe

        return describe(self.summing(secure), columns)

    def histogram(self, column: str, bins: Bins | None = None, *, secure: Secrecy = None) -> "pd.Series":
        """The rows in each bin, as in `cohort.histogram("age", [18, 50, 70, 120])`.

        `bins` are edges, as in NumPy, or a count of bins around the mean. Without them, each value is counted.
        """
        from fedmq.shared.algorithms.histogram import histogram

        return histogram(self.summing(secure), column, bins)

    def crosstab(self, a: str, b: str, *, secure: Secrecy = None) -> "pd.DataFrame":
        """The rows with each pair of values of two columns, as `pandas.crosstab` gives them."""
        from fedmq.shared.algorithms.crosstab import crosstab

        return crosstab(self.summing(secure), a, b)

    def kaplan_meier(
        self, time: str, event: str, by: str | None = None, bins: Bins | None = None, *, secure: Secrecy = None
    ) -> "Curve | Curves":
        """A survival curve, or with `by` one for each group and their log-rank test. `event` is 1, or 0 if censored.

        Each time moves up to the end of its bin. `bins` are those ends, or their number. Without them the curve is the
        finest that the owners' thresholds allow, and says so unless it is exact.
        """
        from fedmq.shared.algorithms.kaplan_meier import kaplan_meier

        return kaplan_meier(self.summing(secure), time, event, by, bins)

    def glm(self, target: str, features: Names, family: str = "binomial", *, secure: Secrecy = None) -> "Fit":
        """A logistic regression, or with `family` a "gaussian" or "poisson" one, as in `cohort.glm("died", ["age"])`.

        A text feature gets a term for each category but the first. Rows with a missing value are left out.
        """
        from fedmq.shared.algorithms.glm import glm

        return glm(self.summing(secure), target, features, family)

    def cox(self, time: str, event: str, features: Names, penalizer: float = 0.0, *, secure: Secrecy = None) -> "Fit":
        """A Cox regression, stratified by node, with Efron's handling of ties. `penalizer` is lifelines' ridge."""
        from fedmq.shared.algorithms.cox import cox

        return cox(self.summing(secure), time, event, features, penalizer)

    def summing(self, secure: Secrecy = None) -> Nodes:
        """The nodes, as fedmq's own algorithms are given them. CONTRIBUTING.md shows how to write one."""
        require_none_absent(self._absent)
        if not self._datasets:
            raise DataError(EMPTY)
        return Totals(self.client, self._datasets, None if secure is None else bool(as_secure(secure)), Context())

    def _nodes(self) -> list[str]:
        return [*(dataset.node for dataset in self), *self._absent]

    def _named(self, given: Sequence[Names]) -> tuple[str, ...]:
        nodes = checks.words(given, "Nodes are given by name")
        if unknown := [node for node in nodes if node not in self._nodes()]:
            raise ConfigError(f"{listed(unknown)} is not in this cohort. Its nodes: {listed(self._nodes())}.")
        return nodes

    def _table(self) -> list[list[str]]:
        rows = [[one.node, one.dataset, f"{one.rows:,}", str(len(one.columns))] for one in self]
        return [["node", "dataset", "rows", "columns"], *rows, *([node, "(absent)", "", ""] for node in self._absent)]

    def _remarks(self) -> list[str]:
        criteria = [f"where {' and '.join(map(str, one.where))}" for one in self._datasets[:1] if one.where]
        described = list(dict.fromkeys(f"{name}: {text}" for one in self for name, text in one.descriptions.items()))
        more = ["Each dataset's `descriptions` has the rest."] if len(described) > _DESCRIPTIONS_SHOWN else []
        return [*criteria, *described[:_DESCRIPTIONS_SHOWN], *more]
