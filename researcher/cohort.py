"""The datasets that a study uses, one for each node, and the criteria and derived columns that it prepares them by.

Checking an expression takes DuckDB and pandas, which training otherwise does without. So those are imported on use.
"""

import copy
import functools
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from fedmq.researcher.client.client import Connected
from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.client.totals import Context, Totals
from fedmq.researcher.learning import Learning
from fedmq.researcher.statistics import Secrecy, recorded
from fedmq.researcher.study import Underway, Wanted
from fedmq.researcher.training.options import as_secure
from fedmq.shared import checks
from fedmq.shared.data.expressions import writing
from fedmq.shared.data.schema import EMPTY, Names, NodeDataset, require_none_absent
from fedmq.shared.data.spelling import Label
from fedmq.shared.data.table import NODE, TEXT
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.plans import assets as asset_files
from fedmq.shared.plans.analysis import Analysis
from fedmq.shared.plans.plan import Plan, copied, set_context, variable_values
from fedmq.shared.plans.size import model_bytes
from fedmq.shared.serde.messages import (
    BUILT_IN,
    MAX_FOLDS,
    MAX_STAGES,
    Assignment,
    Change,
    Derive,
    Fold,
    Preparation,
    Setup,
    Submit,
    Submitted,
    Where,
)
from fedmq.shared.text import Tabular, listed, shortened
from fedmq.shared.trust.home import PathLike

if TYPE_CHECKING:
    import pandas as pd

    from fedmq.researcher.analysis import Steps
    from fedmq.researcher.models.fitted import FittedModel
    from fedmq.researcher.remote.data import CohortLoader
    from fedmq.shared.algorithms.analysis import OwnColumn
    from fedmq.shared.algorithms.fit import Fit

_DESCRIPTIONS_SHOWN = 30


@dataclass(frozen=True)
class Submission:
    """Where a plan stands on one node: "pending", "approved", or "offline" until the node sees it."""

    status: str
    missing_imports: tuple[str, ...] = ()


class Cohort(Learning, Tabular, Sequence[NodeDataset]):
    """The datasets that `Federation.search` has found, in the order of their nodes' names. It never changes.

    Each entry has `node`, `dataset`, `rows`, `columns`, `descriptions`, `shapes`, `files`, `orientation`, `identifier`,
    `data_type`, and `where`, which has its criteria as text.

    Each statistic equals that of the pooled rows. With `secure=None` it is a secure sum wherever the cohort is large
    enough for every owner, and the owners' thresholds then apply to the pooled counts. `secure=True` and `secure=False`
    insist on one way. `timeout` is the seconds to wait for any one answer. A `by` or a `cluster` may be "node()", the
    site.

        adults = federation.search("heart").where("age >= 18")
        print(adults.describe(), adults.glm(formula="died ~ age + sex"))
    """

    _left = 2

    def __init__(
        self, federation: Connected, entries: Iterable[NodeDataset], absent: Iterable[str] = (), by_name: bool = True
    ) -> None:
        self._federation, self.client = federation, federation.client
        self._datasets = tuple(sorted(entries, key=lambda dataset: dataset.node))
        self._absent = tuple(absent)
        self._by_name = by_name  # whether its nodes were chosen, and are not just those that had such a dataset
        self._left_out: tuple[str, ...] = ()
        self._found = {dataset.node: dataset for dataset in self._datasets}  # as they were before any stage
        self._preparation = self._datasets[0].preparation if self._datasets else Preparation()
        self._study: Underway | None = None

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
            return self._with(datasets=self._datasets[index], by_name=True)
        return self._datasets[index]

    def only(self, *nodes: Names) -> "Cohort":
        """The cohort of just these nodes, as in `cohort.only("lyon", "nice")`."""
        named = self._named(nodes)
        return self._with(
            datasets=tuple(dataset for dataset in self if dataset.node in named),
            absent=tuple(node for node in self._absent if node in named),
            by_name=True,
        )

    def without(self, *nodes: Names) -> "Cohort":
        """The cohort without these nodes, which may be `absent` ones, as in `cohort.without(cohort.absent)`."""
        named = self._named(nodes)
        return self._with(
            datasets=tuple(dataset for dataset in self if dataset.node not in named),
            absent=tuple(node for node in self._absent if node not in named),
            left_out=(*self._left_out, *named),
        )

    def where(self, column: str, op: str | None = None, value: object = None) -> "Cohort":
        """Only the rows for which an SQL expression is true, for statistics and training alike. NULL is not true.

            cohort.where("age >= 18 AND stage IN ('II', 'III')")
            cohort.where("stage", "in", stages)

        The second form builds the expression from a value. Its `op` is ==, !=, <, <=, >, >=, in or not in. Any other
        expression than comparisons of one column with constants, joined by AND, needs a `study`.
        """
        if op is None and value is None and isinstance(column, str):
            return self._then(Where(column))
        criterion = Where(writing.criterion(column, op, value))
        if op in writing.ORDERS and (texts := [one.node for one in self if one.types.get(column) == TEXT]):
            raise DataError(f"{column!r} is text here, which has no order. Use ==, !=, in or not in.", node=texts[0])
        return self._then(criterion)

    def derive(self, /, **columns: "str | Mapping[str, str] | Fit | FittedModel | OwnColumn") -> "Cohort":
        """The cohort with these columns added or replaced, in order. They are computed on the nodes, and stay there.

            cohort.derive(bmi="weight / (height / 100) ** 2", obese="bmi >= 30")

        A value may also be a fitted model, which gives its prediction, or what the `@column` step of an analysis gives.
        Or it is a dict with an expression for each node that codes a thing differently, as in
        `pressure={"oslo": "pressure * 7.5"}`. Whatever uses such a column counts as a release of each node's own.
        """
        from fedmq.researcher.preparing import derivation

        cohort = self
        for name, value in columns.items():
            cohort = Cohort._then(cohort, derivation(name, value, self._nodes(), cohort))
        return cohort

    def propensity(
        self,
        formula: str,
        estimand: str = "ate",
        stabilize: bool = False,
        name: str = "weight",
        *,
        positive: Label | None = None,
        secure: Secrecy = None,
        timeout: float | None = None,
    ) -> "Cohort":
        """The cohort with a column of weights that balance a treatment, from a logistic model of who got it.

            weighted = cohort.propensity("treated ~ age + sex")
            weighted.table_one(["age", "sex"], by="treated", weights="weight")

        The `estimand` is "ate" for everyone, "att" for the treated, or "overlap". `positive` labels the treated.
        For "ate", `stabilize` multiplies each weight by its group's share of the rows. `name` is the new column's.
        """
        from fedmq.shared.algorithms.formula import Formula
        from fedmq.shared.algorithms.propensity import propensity

        if any(name in dataset.types for dataset in self):
            raise ConfigError(f'The cohort has a column {name!r} already. Give the weights another, as in name="ipw".')
        model = Formula.parsed(formula)
        fit, weights = propensity(self.summing(secure, timeout, model.columns), model, estimand, stabilize, positive)
        self.summing().note(f"propensity(formula={formula!r}, estimand={estimand!r}, name={name!r})", fit)
        return self._then(weights.as_change(name))

    def analyse(self, analysis: Analysis, *, secure: Secrecy = None, timeout: float | None = None) -> "Steps":
        """Your own `Analysis` on this cohort, with a method for each of its steps. The owners approve it as a plan.

            nodes = cohort.analyse(Ridge())
            total = nodes.gram(centre=means)
            cohort = cohort.derive(error=nodes.residual(beta=beta))

        The datasets must allow the use "train". `secure` and `timeout` are as for statistics.
        """
        from fedmq.researcher.analysis import Steps

        if not isinstance(analysis, Analysis):
            raise ConfigError(f"`analyse` takes an instance of a subclass of fedmq.Analysis, not {analysis!r:.80}.")
        setup = Setup.of_analysis(analysis.source())
        return Steps(analysis, setup, self._totals(secure, timeout, None, setup))

    def folds(self, k: int | str) -> "list[tuple[Cohort, Cohort]]":
        """Pairs of cohorts to train and to test on: `k` folds of the patients, or with "node" each node left out.

        All the rows of one patient are in one fold.

            for train, test in cohort.folds(5):
                print(train.glm(formula="died ~ age").evaluate("auc", on=test))
        """
        if k == "node":
            require_none_absent(self._absent)
            if len(self) < 2:
                raise ConfigError("It takes two nodes to leave one out. Give a number of folds.")
            return [(self.without(dataset.node), self.only(dataset.node)) for dataset in self]
        checks.number("k", k, lambda k: k in range(2, MAX_FOLDS + 1), f'from 2 to {MAX_FOLDS}, or "node"')
        return [(self._then(Fold(int(k), at, False)), self._then(Fold(int(k), at, True))) for at in range(int(k))]

    @recorded
    def flow(self, *, secure: Secrecy = None, timeout: float | None = None) -> "pd.DataFrame":
        """The numbers of a CONSORT or STROBE diagram: the `rows` at first and after each criterion, and `excluded`."""
        import pandas as pd

        from fedmq.shared.algorithms.crosstab import index_of
        from fedmq.shared.algorithms.groups import count

        changes, criteria = self._preparation.changes, self._preparation.criteria
        ends = [0, *(at for at, change in enumerate(changes, 1) if change in criteria)]
        rows = [count(self._up_to(end).summing(secure, timeout, ()), None) for end in ends]
        excluded = [0, *(before - after for before, after in itertools.pairwise(rows))]
        return pd.DataFrame(
            {"rows": rows, "excluded": excluded}, index_of(["all", *map(shortened, map(str, criteria))])
        )

    def study(
        self,
        directory: PathLike,
        title: str,
        purpose: str = "",
        reference: str = "",
        until: str | date | None = None,
        exact_times: bool = False,
        columns: Names | None = None,
    ) -> "Cohort":
        """The same cohort under one decision of each owner's, with each call and total on record in `directory`.

            everyone = federation.search("stroke").study("studies/aspirin", title="Aspirin after stroke")

        The owners see the title, purpose, ethics `reference`, `columns` (default: all) and last day (default: in a
        year). Their approval allows any expression, and selections that differ by a few patients. `exact_times` also
        asks for exact curves and risk sets. Running a script again replays it from the record, even with the nodes
        offline, and asks again where a dataset has changed.
        """
        if self._study:
            raise ConfigError("This cohort belongs to a study already. Begin another from `federation.search`.")
        wanted = Wanted(
            title=title, purpose=purpose, reference=reference, until=until, exact_times=exact_times, columns=columns
        )
        study = Underway.begun(
            self.client, Path(directory), wanted, [self._found[one.node] for one in self], self._absent
        )
        cohort = self._with(
            datasets=tuple(study.datasets), absent=(), preparation=Preparation(study=study.terms), study=study
        )
        return functools.reduce(Cohort._then, self._preparation.changes, cohort)

    def mock(
        self,
        rows: int = 200,
        seed: int = 0,
        use_statistics: bool = False,
        shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> "dict[str, pd.DataFrame | Path]":
        """Made-up data for `simulate`: so many `rows` for each node, with its columns and their types.

            with fedmq.simulate(cohort.mock()) as simulation:
                fedmq.Experiment(plan, simulation.search()).run(1)

        No node is asked. Whole numbers are 0 or 1, other numbers positive, and text "no" or "yes". With
        `use_statistics`, the nodes are asked for the means, deviations and labels that their thresholds allow. The
        schema does not have the size of a scan, which is 32³ unless `shapes` gives it, as in `{"T1": (96, 96, 64, 4)}`.
        A table comes as a DataFrame. Arrays, images and scans come as a path, which lasts as long as the process.
        """
        from fedmq.researcher import mocking

        checks.count("rows", rows)
        checks.count("seed", seed, least=0)
        if not self._datasets:
            raise DataError(EMPTY)
        known = mocking.profiles(self, self._datasets) if use_statistics else {}
        if unknown := [name for name in shapes or () if not any(name in one.files for one in self)]:
            raise ConfigError(f"`shapes` is for the columns of scans and images, and not for {listed(unknown)}.")
        shaped = (replace(one, shapes={**one.shapes, **(shapes or {})}) for one in self)
        return {dataset.node: mocking.made_up(dataset, rows, seed, known) for dataset in shaped}

    def loader(
        self,
        target: str | None = None,
        features: Sequence[str] | None = None,
        classes: Sequence[Label] | None = None,
        *,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
    ) -> "CohortLoader":
        """Pointers to batches of rows, one node after another, with one order of columns and one numbering of labels.

            for x, y in cohort.loader("diagnosis", batch_size=32, shuffle=True, seed=0):
                print(x.location, x.shape)

        The arguments are those of `node.dataset` and its `loader`. The default `features` are the numeric columns, in
        the first node's order. The default `classes` of a text target are the cohort's labels in alphabetical order,
        which takes the use "stats". The result has `len`, `columns`, `classes`, and `loaders` by node.
        """
        from fedmq.researcher.remote import agreement  # It needs torch.
        from fedmq.researcher.remote.data import CohortLoader

        if self._preparation.changes:
            raise ConfigError("Pointers read whole datasets. Use the cohort without `where`, `derive` or `folds`.")
        self._require_complete()
        if features is None:
            features = agreement.features(self._datasets, target)
        if classes is None and target is not None:
            classes = agreement.classes(self._datasets, target, lambda: self.summing(columns=[target]))
        datasets = {
            one.node: self._federation[one.node].dataset(one.dataset, target, features, classes) for one in self
        }
        return CohortLoader({node: one.loader(batch_size, shuffle, drop_last, seed) for node, one in datasets.items()})

    def submit(
        self, plan: Plan, timeout: float = 10, assets: Mapping[str, PathLike] | None = None
    ) -> dict[str, Submission]:
        """Put a plan before the owners ahead of a run, and learn which packages their nodes lack for it.

        The `assets` are sent too, for the owners to read. For each node it gives `missing_imports`, and a `status`:
        "pending", "approved", or "offline" if the node has not answered within `timeout` seconds.
        A cohort with `absent` nodes is refused.
        """
        require_none_absent(self._absent)
        files = asset_files.gather(assets or {})
        set_context(
            own := copied(plan), assets={name: Path(path).expanduser() for name, path in (assets or {}).items()}
        )
        listed_files, size = asset_files.describe(files), model_bytes(own)
        setup = Setup(plan.source(), plan.framework, variable_values(plan), assets=listed_files, model_bytes=size)
        attached = [self.client.parcel("assets", asset_files.streamed(files))] if files else []
        assignments = {one.node: Assignment(one.dataset, preparation=one.preparation) for one in self}
        answers = self.client.ask(Submit(), list(assignments), WaitPolicy(0, timeout), setup, assignments, attached)
        submissions = dict.fromkeys(assignments, Submission("offline"))
        for node, answer in answers.items():
            submissions[node] = Submission((found := answer.expect(Submitted)).status, found.missing_imports)
            if lacking := submissions[node].missing_imports:
                warnings.warn(f"{node} lacks {listed(lacking)}, which the plan imports.", stacklevel=2)
        return submissions

    def summing(
        self, secure: Secrecy = None, timeout: float | None = None, columns: Sequence[Any] | None = None
    ) -> Totals:
        """The nodes, as fedmq's own algorithms are given them. CONTRIBUTING.md shows how to write one.

        If it is known which `columns` are read, no other is derived.
        """
        return self._totals(secure, timeout, columns)

    def _totals(
        self, secure: Secrecy, timeout: float | None, columns: Sequence[Any] | None, setup: Setup = BUILT_IN
    ) -> Totals:
        checks.number("timeout", timeout, lambda seconds: seconds > 0, "a number of seconds", optional=True)
        self._require_complete()
        datasets = self._datasets
        if columns is not None and NODE in columns:
            datasets = tuple(self._then(Derive(NODE, by_node={one.node: writing.quoted(one.node) for one in self})))
            secure = secure or False  # A secure sum would hide nothing.
        if columns is not None and any(dataset.preparation.stages for dataset in self):
            from fedmq.shared.algorithms.preparation import needed

            datasets = tuple(replace(dataset, preparation=needed(dataset.preparation, columns)) for dataset in datasets)
        if self._study:
            self._study.compare_sites(timeout)
        record = self._study.record if self._study else None
        context = Context(setup=setup, wait=WaitPolicy(timeout=timeout), record=record)
        return Totals(self.client, datasets, None if secure is None else bool(as_secure(secure)), context)

    def _require_complete(self) -> None:
        """Raise unless it has datasets, and no node that may have one is absent."""
        require_none_absent(self._absent)
        if not self._datasets:
            raise DataError(EMPTY)

    def _then(self, change: Change) -> "Cohort":
        from fedmq.researcher.preparing import changed

        if len(changes := [*self._preparation.changes, change]) > MAX_STAGES:
            raise ConfigError(f"A cohort has at most {MAX_STAGES} criteria and derived columns.")
        return self._with(datasets=tuple(changed(self, change)), preparation=self._preparation.with_changes(changes))

    def _up_to(self, end: int) -> "Cohort":
        """With only so many stages, for counting its rows."""
        preparation = self._preparation.with_changes(self._preparation.changes[:end])
        return self._with(datasets=tuple(replace(dataset, preparation=preparation) for dataset in self))

    def _with(self, **members: object) -> "Cohort":
        other = copy.copy(self)
        vars(other).update({f"_{name}": value for name, value in members.items()})
        return other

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
        study = [f"in the study {self._study.terms.title!r}"] if self._study else []
        described = list(dict.fromkeys(f"{name}: {text}" for one in self for name, text in one.descriptions.items()))
        more = ["Each dataset's `descriptions` has the rest."] if len(described) > _DESCRIPTIONS_SHOWN else []
        return [*study, *self._preparation.described, *described[:_DESCRIPTIONS_SHOWN], *more]


def require_none_lost(cohort: Cohort, nodes: Iterable[str]) -> None:
    """One of a run's `nodes` leaves it only if the researcher has left it out, and not because a search missed it."""
    if cohort._by_name:  # noqa: SLF001
        return
    present = [*(dataset.node for dataset in cohort), *cohort.absent]
    if present and (lost := [node for node in nodes if node not in (*present, *cohort._left_out)]):  # noqa: SLF001
        raise DataError(
            f"This run has trained on {listed(lost)}, where the search now finds no such dataset. To go on without "
            f"them, use `cohort.only({present})`."
        )
