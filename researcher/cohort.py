"""The datasets that a study uses, one for each node."""

import importlib
import json
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, overload

from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.training.options import Secure, as_secure
from fedmq.shared import checks
from fedmq.shared.data import spelling
from fedmq.shared.data.table import BOOLEAN, FLOAT, INTEGER
from fedmq.shared.errors import ConfigError, DataError, ProtocolError
from fedmq.shared.plans import assets as asset_files
from fedmq.shared.plans.plan import Plan, variable_values
from fedmq.shared.serde.messages import COMPARISONS, Assignment, Column, Criterion, Listing, Setup, Submit, Submitted
from fedmq.shared.text import Tabular, listed
from fedmq.shared.trust.home import PathLike

if TYPE_CHECKING:
    import pandas as pd

    from fedmq.researcher.analytics.regression import Fit
    from fedmq.researcher.federation import Federation

Names = str | Sequence[str]
Bins = int | Sequence[float]
EMPTY = "The cohort is empty. Check the tags, and that the owners have opened their datasets to you."


@dataclass(frozen=True)
class Entry:
    """`columns` maps each name to its type. `rows` counts the whole dataset, before the criteria in `where`."""

    node: str
    dataset: str
    rows: int
    columns: Mapping[str, str]
    identifier: str | None = None
    data_type: str = "table"
    where: tuple[Criterion, ...] = ()
    _whole: Sequence[str] = field(default=(), repr=False, compare=False)
    _unsettled: Sequence[str] = field(default=(), repr=False, compare=False)
    _budgeted: bool = field(default=False, repr=False, compare=False)

    def _assignment(self, base: int = 0, keep: tuple[int, ...] = ()) -> Assignment:
        return Assignment(self.dataset, base, keep, self.where)

    def _stored(self) -> dict[str, Any]:
        return json.loads(json.dumps(vars(self) | {"where": [astuple(criterion) for criterion in self.where]}))

    @classmethod
    def _restore(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, "where": tuple(_criterion(*criterion) for criterion in stored["where"])})

    @classmethod
    def _of(cls, node: str, listing: Listing) -> Self:
        columns = {column.name: column.type for column in listing.columns}
        return cls(
            node=node,
            dataset=listing.name,
            rows=listing.rows,
            columns=columns,
            identifier=listing.identifier,
            data_type=listing.data_type,
            _whole=listing.whole,
            _unsettled=listing.unsettled,
            _budgeted=listing.budgeted,
        )


@dataclass(frozen=True)
class Submission:
    """Where a plan stands on one node: "pending", "approved", or "offline" until the node sees it."""

    status: str
    missing_imports: tuple[str, ...] = ()


class Cohort(Tabular, Sequence[Entry]):
    """Immutable, and in the order of the nodes' names. `absent` names the nodes that did not answer the search."""

    _left = 2

    def __init__(self, federation: "Federation", entries: Iterable[Entry], absent: Iterable[str] = ()) -> None:
        self._federation = federation
        self._entries = tuple(sorted(entries, key=lambda entry: entry.node))
        self._absent = tuple(absent)

    @property
    def absent(self) -> tuple[str, ...]:
        return self._absent

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> "Cohort": ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, str):
            raise ConfigError(f"A cohort is indexed by position. For one node, use `cohort.only({index!r})`.")
        return Cohort(self._federation, self._entries[index]) if isinstance(index, slice) else self._entries[index]

    def only(self, *nodes: Names) -> "Cohort":
        named = self._named(nodes)
        return self.without([node for node in (*(entry.node for entry in self), *self._absent) if node not in named])

    def without(self, *nodes: Names) -> "Cohort":
        named = self._named(nodes)
        absent = (node for node in self._absent if node not in named)
        return Cohort(self._federation, (entry for entry in self if entry.node not in named), absent)

    def where(self, column: str, op: str, value: Any) -> "Cohort":
        """Only the rows that meet this criterion, for statistics and training alike. A missing value meets none."""
        criterion = _criterion(column, op, value)
        if self._entries:
            self._pool(False).types(column)
        return Cohort(self._federation, (replace(e, where=(*e.where, criterion)) for e in self), self._absent)

    def submit(
        self, plan: Plan, timeout: float = 10, assets: Mapping[str, PathLike] | None = None
    ) -> dict[str, Submission]:
        """Put a plan before the owners ahead of a run, and learn which packages their nodes lack for it."""
        files = asset_files.describe(asset_files.gather(assets or {}))
        setup = Setup(plan.source(), plan.framework, variable_values(plan), assets=files)
        assignments = {entry.node: entry._assignment() for entry in self}
        answers = self._federation._enquire(Submit(), list(assignments), WaitPolicy(0, timeout), setup, assignments)
        submissions = dict.fromkeys(assignments, Submission("offline"))
        for node, answer in answers.items():
            submissions[node] = Submission(**vars(answer.expect(Submitted)))
            if lacking := submissions[node].missing_imports:
                warnings.warn(f"{node} lacks {listed(lacking)}, which the plan imports.", stacklevel=2)
        return submissions

    def describe(self, columns: Names | None = None, *, secure: bool | Secure = False) -> "pd.DataFrame":
        """The count, missing, mean and std of each numeric column, over all nodes together."""
        return _analytics("tables").describe(self._pool(secure), columns)

    def histogram(self, column: str, bins: Bins | None = None, *, secure: bool | Secure = False) -> "pd.Series":
        """`bins` are edges, as in NumPy, or a count of bins around the mean. Without them, each value is counted."""
        return _analytics("tables").histogram(self._pool(secure), column, bins)

    def crosstab(self, a: str, b: str, *, secure: bool | Secure = False) -> "pd.DataFrame":
        return _analytics("tables").crosstab(self._pool(secure), a, b)

    def kaplan_meier(
        self, time: str, event: str, by: str | None = None, bins: Bins | None = None, *, secure: bool | Secure = False
    ) -> Any:
        """A survival curve, or with `by` one for each group. With `bins`, each time moves up to the end of its bin."""
        return _analytics("survival").kaplan_meier(self._pool(secure), time, event, by, bins)

    def glm(self, target: str, features: Names, family: str = "binomial", *, secure: bool | Secure = False) -> "Fit":
        return _analytics("regression").glm(self._pool(secure), target, features, family)

    def cox(
        self, time: str, event: str, features: Names, penalizer: float = 0.0, *, secure: bool | Secure = False
    ) -> "Fit":
        """Stratified by node, with Efron's handling of ties."""
        return _analytics("regression").cox(self._pool(secure), time, event, features, penalizer)

    def _pool(self, secure: bool | Secure) -> Any:
        if not self._entries:
            raise DataError(EMPTY)
        return _analytics("pool").Pool(self._entries, partial(self._federation._sum, self._entries, as_secure(secure)))

    def _named(self, given: Sequence[Names]) -> tuple[str, ...]:
        nodes = checks.words(given, "Nodes are given by name")
        known = [*(entry.node for entry in self), *self._absent]
        if unknown := [node for node in nodes if node not in known]:
            raise ConfigError(f"{listed(unknown)} is not in this cohort. Its nodes: {listed(known)}.")
        return nodes

    def _table(self) -> list[list[str]]:
        rows = [[e.node, e.dataset, f"{e.rows:,}", str(len(e.columns))] for e in self]
        return [["node", "dataset", "rows", "columns"], *rows, *([node, "(absent)", "", ""] for node in self._absent)]

    def _remarks(self) -> list[str]:
        return [f"where {' and '.join(map(str, entry.where))}" for entry in self._entries[:1] if entry.where]


def _analytics(module: str) -> Any:
    """pandas and SciPy take a second to load, and training needs neither."""
    return importlib.import_module(f"fedmq.researcher.analytics.{module}")


def _criterion(column: str, op: str, value: Any) -> Criterion:
    def plain(one: Any) -> Any:
        return one.isoformat() if hasattr(one, "isoformat") else one.item() if hasattr(one, "item") else one

    several = op in ("in", "not in") and isinstance(value, Iterable) and not isinstance(value, str)
    try:
        return Criterion(
            column, "==" if op == "=" else op, tuple(map(plain, sorted(value, key=str))) if several else plain(value)
        )
    except (ProtocolError, ValueError):
        raise ConfigError(
            f"`where` takes a column, one of {listed(COMPARISONS)}, and a number, text or date."
        ) from None


def common_columns(entries: Sequence[Entry]) -> tuple[Column, ...]:
    """The first dataset's columns in its order, each with the type that it has on every node.

    A column that the first lacks is added if half of the nodes have it, so that the error is about the right node.
    Where one site writes 1 and another 1.0, it is a column of integers.
    """
    spelled = spelling.agreed(entry.columns for entry in entries)
    sites = [{spelled[name]: kind for name, kind in entry.columns.items()} for entry in entries]
    inexact = {
        spelled[name]
        for entry in entries
        for name in entry.columns.keys() - set(entry._whole)
        if entry.columns[name] not in (INTEGER, BOOLEAN)
    }
    identifiers = {spelled.get(entry.identifier) for entry in entries}
    columns = []
    for name, count in Counter(name for site in sites for name in site if name not in identifiers).items():
        if name in sites[0] or 2 * count >= len(entries):
            types = {site[name] for site in sites if name in site}
            mixed = INTEGER if INTEGER in types and name not in inexact else FLOAT
            columns.append(Column(name, types.pop() if len(types) == 1 else mixed))
    return tuple(columns)
