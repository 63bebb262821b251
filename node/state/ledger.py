"""Privacy budgets, and what has been spent of them by every researcher and run.

A ledger belongs to the data, not to its registration. It is found by the dataset's name, its path or the hash of its
content, so removing a dataset, adding it again or offering the same file twice does not start a new one.

A ledger is `held` when its home may have missed some spending, as a restored one has. Nothing is charged to it until
its owner has said what was spent.
"""

import json
import sqlite3
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fedmq.node.state.catalog import Catalog, Dataset, Origin
from fedmq.node.state.database import Database
from fedmq.node.state.query import Query
from fedmq.shared import checks
from fedmq.shared.errors import BudgetExceededError, ConfigError, FedmqError, PolicyError
from fedmq.shared.serde.messages import Mechanism

if TYPE_CHECKING:
    from fedmq.shared.serde.tensors import Array


_RELEASES = "private releases"  # a setting
_A_TRACE = "1e-300"  # Any spending at all has the epsilon that the conversion from Rényi divergences adds.


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float

    def __post_init__(self) -> None:
        if self.epsilon is None:
            raise ConfigError("Fill in --epsilon too: a delta alone is no budget.")
        checks.number("--epsilon", self.epsilon, lambda value: 0 <= value < 1e6, "a number, 0 or more")
        if self.delta is None:
            raise ConfigError("Fill in --delta too, such as 1e-5: a budget needs a delta beside its epsilon.")
        checks.number("--delta", self.delta, lambda value: 0 < value < 1, "above 0 and below 1, such as 1e-5")

    @staticmethod
    def of(epsilon: Any, delta: Any) -> "Budget | None":
        return None if epsilon is None and delta is None else Budget(epsilon, delta)


@dataclass(frozen=True)
class Balance:
    epsilon: float
    delta: float
    spent: float
    held: bool


@dataclass(frozen=True)
class Account:
    """One ledger, as it is kept outside the home."""

    id: int
    aliases: list[str]
    epsilon: float
    delta: float
    spent: str


class Ledger:
    """What is spent is a vector of Rényi divergences, so that all mechanisms compose by addition."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def open(self, dataset: Dataset, budget: Budget | None) -> None:
        """Tie the dataset to any ledger that its data already has, or else start one with this `budget`."""
        ledgers = self._rows(dataset)
        if budget:
            require_small_delta(budget.delta, dataset, "With --delta, a value", ConfigError)
            if other := [row for row in ledgers if Budget(row["epsilon"], row["delta"]) != budget]:
                raise ConfigError(
                    f"This data already has a budget: epsilon {other[0]['epsilon']:g} at delta {other[0]['delta']:g}. "
                    "Add it without --epsilon and --delta, and it shares that one. "
                    f"`fedmq node dataset edit {dataset.name} --epsilon E` then changes the limit."
                )
        numbers = [row["id"] for row in ledgers]
        if budget and not ledgers:
            numbers = [self._begin(budget.epsilon, budget.delta)]
        for number in numbers:
            self._tie(number, _aliases(dataset))

    def change_limit(self, dataset: Dataset, budget: Budget) -> None:
        for row in self._rows(dataset):
            limit = (budget.epsilon, budget.delta)
            self._database.execute("UPDATE ledgers SET epsilon = ?, delta = ? WHERE id = ?", *limit, row["id"])

    def covers(self, dataset: Dataset) -> bool:
        return bool(self._rows(dataset))

    def delta(self, dataset: Dataset) -> float | None:
        return min((row["delta"] for row in self._rows(dataset)), default=None)

    def shared_with(self, dataset: Dataset, catalog: Catalog) -> list[str]:
        """The other datasets that draw on its budget."""
        own = {row["id"] for row in self._rows(dataset)}
        tied = {alias for account in self.accounts() if account.id in own for alias in account.aliases}
        return [one.name for one in catalog.all() if one.name != dataset.name and tied.intersection(_aliases(one))]

    def balance(self, dataset: Dataset) -> Balance | None:
        return self.balance_of(dataset.name, dataset.origin, dataset.query)

    def balance_of(self, name: str, origin: Origin | None, query: Query | None) -> Balance | None:
        """Also of data that is yet to be added. If it has several ledgers, the one with the least left."""
        rows = self._with_aliases(_aliases_of(name, origin, query))
        held = any(row["held"] for row in rows)
        balances = [Balance(row["epsilon"], row["delta"], _epsilon(row, row["spent"]), held) for row in rows]
        return min(balances, key=lambda balance: balance.epsilon - balance.spent, default=None)

    def charge(self, job: int, dataset: Dataset, mechanism: Mechanism) -> None:
        """Spend a job's cost before its plan runs, since a failure tells something too.

        The job notes which revision of the dataset it has paid for, so a restart does not pay again.
        """
        from fedmq.shared.privacy.dp import accounting

        cost = json.dumps(accounting.cost(mechanism).tolist())
        with self._database.transaction():
            if any(row["held"] for row in self._rows(dataset)):
                raise PolicyError(why_held(dataset.name))
            unpaid = self._database.execute("SELECT id FROM jobs WHERE id = ? AND charged != ?", job, dataset.revision)
            for row in self._rows(dataset) if unpaid else ():
                require_small_delta(row["delta"], dataset, "The budget's delta", PolicyError)
                before, after = _epsilon(row, row["spent"]), _epsilon(row, row["spent"], cost)
                if after > row["epsilon"] * (1 + 1e-9):
                    raise BudgetExceededError(
                        f"This round would take the dataset {dataset.name!r} to an epsilon of {after:.4g}. Its budget "
                        f"is {row['epsilon']:g} at a delta of {row['delta']:g}, of which {before:.4g} is spent "
                        f"and {max(0, row['epsilon'] - before):.4g} is left. More noise or fewer steps cost less."
                    )
                spent = json.dumps(_total(row["spent"], cost).tolist())
                self._database.execute("UPDATE ledgers SET spent = ? WHERE id = ?", spent, row["id"])
                self._database.execute("UPDATE jobs SET charged = ? WHERE id = ?", dataset.revision, job)

    def accounts(self) -> list[Account]:
        query = (
            "SELECT ledgers.*, json_group_array(alias) AS aliases FROM ledgers JOIN aliases ON ledger = id GROUP BY id"
        )
        return [
            Account(row["id"], json.loads(row["aliases"]), row["epsilon"], row["delta"], row["spent"])
            for row in self._database.execute(query)
        ]

    def catch_up(self, account: Account) -> bool:
        """Take over whatever more the `account` has spent, and hold that ledger. Returns whether there was more."""
        if not self._with_aliases(account.aliases):
            self._tie(self._begin(account.epsilon, account.delta), account.aliases)
        rows = self._with_aliases(account.aliases)
        rows = [row for row in rows if row["id"] == account.id] or rows
        if any(row["spent"] == account.spent for row in rows):
            return False
        if any((_total(row["spent"]) >= _total(account.spent)).all() for row in rows):
            return False
        for row in rows:
            spent = json.dumps(_total(row["spent"]).clip(min=_total(account.spent)).tolist())
            self._database.execute("UPDATE ledgers SET spent = ?, held = 1 WHERE id = ?", spent, row["id"])
            self._tie(row["id"], account.aliases)
        return True

    def releases(self) -> int:
        """How many rounds that were charged have had their result stored."""
        return self._database.setting(_RELEASES) or 0

    def count_release(self) -> None:
        self._database.set(_RELEASES, self.releases() + 1)

    def charge_again(self, releases: int) -> None:
        """Forget what the waiting jobs have paid, since the home has missed some of so many `releases`."""
        self._database.execute("UPDATE jobs SET charged = 0 WHERE reply IS NULL")
        self._database.set(_RELEASES, max(releases, self.releases()))

    def hold_all(self) -> bool:
        """Returns whether there are any."""
        self._database.execute("UPDATE ledgers SET held = 1")
        return bool(self._database.execute("SELECT 1 FROM ledgers LIMIT 1"))

    def state_spent(self, dataset: Dataset, epsilon: float) -> None:
        """End a hold. Whatever is stated beyond what the ledger knows adds to every later epsilon in full."""
        checks.number("The spent epsilon", epsilon, lambda value: 0 <= value < 1e6, "a number, 0 or more")
        if not (balance := self.balance(dataset)):
            raise ConfigError(f"The dataset {dataset.name!r} has no privacy budget.")
        if epsilon < min(balance.spent, float(f"{balance.spent:.4g}")):
            raise ConfigError(f"At least {balance.spent:.4g} of its budget was spent. State that, or more.")
        for row in self._rows(dataset):
            spent = row["spent"]
            if epsilon > _epsilon(row, spent):
                more = max(0.0, epsilon - _epsilon(row, spent, _A_TRACE))
                spent = json.dumps(_total(spent, _A_TRACE, json.dumps(more)).tolist())
            self._database.execute("UPDATE ledgers SET spent = ?, held = 0 WHERE id = ?", spent, row["id"])

    def _begin(self, epsilon: float, delta: float) -> int:
        self._database.execute("INSERT INTO ledgers (epsilon, delta, spent) VALUES (?, ?, '0')", epsilon, delta)
        return self._database.execute("SELECT last_insert_rowid()")[0][0]

    def _tie(self, ledger: int, aliases: list[str]) -> None:
        for alias in aliases:
            self._database.execute("INSERT OR IGNORE INTO aliases VALUES (?, ?)", alias, ledger)

    def _rows(self, dataset: Dataset) -> list[sqlite3.Row]:
        return self._with_aliases(_aliases(dataset))

    def _with_aliases(self, aliases: list[str]) -> list[sqlite3.Row]:
        known = "SELECT ledger FROM aliases WHERE alias IN (SELECT value FROM json_each(?))"
        return self._database.execute(f"SELECT * FROM ledgers WHERE id IN ({known})", json.dumps(aliases))


def why_held(dataset: str) -> str:
    return (
        f"The privacy budget of {dataset!r} is held, since the node's home was restored or copied. Its owner says what "
        f"was spent in all, with `fedmq node dataset spent {dataset} EPSILON`."
    )


def require_small_delta(delta: float, dataset: Dataset, whose: str, refusal: type[FedmqError]) -> None:
    """A mechanism that published one patient at random would meet any epsilon at a delta of 1 / patients."""
    if delta * dataset.patients >= 1:
        suitable = 10.0 ** -(len(str(dataset.rows)) + 1)
        raise refusal(
            f"{whose} of {delta:g} is too large for the dataset {dataset.name!r}: it would allow a whole patient to be "
            f"revealed. It must be well below 1 / patients, such as {min(suitable, 1e-5):g}."
        )


def _aliases(dataset: Dataset) -> list[str]:
    return _aliases_of(dataset.name, dataset.origin, dataset.query)


def _aliases_of(name: str, origin: Origin | None, query: Query | None) -> list[str]:
    aliases = [f"name {name}"]
    if origin:
        aliases += [f"path {origin.path}", f"content {origin.sha256}"]
    if query:
        aliases.append(f"query {query.url} {query.table or ' '.join((query.sql or '').split())}")
    return aliases


def _total(*costs: str) -> "Array":
    import numpy as np

    return sum((np.array(json.loads(cost), np.float64) for cost in costs), np.zeros(()))


def _epsilon(ledger: sqlite3.Row, *costs: str) -> float:
    from fedmq.shared.privacy.dp import accounting

    return accounting.epsilon(_total(*costs), ledger["delta"])
