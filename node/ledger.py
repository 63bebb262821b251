"""Privacy budgets, and what has been spent of them by every researcher and run.

A ledger belongs to the data, not to its registration. It is found by the dataset's name, its path or the hash of its
content, so removing a dataset, adding it again or offering the same file twice does not start a new one.
"""

import json
from dataclasses import dataclass
from typing import Any

from fedmq.node.datasets.catalog import Dataset
from fedmq.node.store import Store
from fedmq.shared import checks
from fedmq.shared.errors import BudgetExceededError, ConfigError
from fedmq.shared.serde.messages import Mechanism


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float

    def __post_init__(self) -> None:
        checks.number("--epsilon", self.epsilon, lambda value: 0 <= value < 1e6, "a number, 0 or more")
        if self.delta is None:
            raise ConfigError("A budget needs a --delta beside its --epsilon, such as 1e-5.")
        checks.number("--delta", self.delta, lambda value: 0 < value < 1, "above 0 and below 1, such as 1e-5")

    @staticmethod
    def of(epsilon: Any, delta: Any) -> "Budget | None":
        return None if epsilon is None and delta is None else Budget(epsilon, delta)


@dataclass(frozen=True)
class Balance:
    epsilon: float
    delta: float
    spent: float


class Ledger:
    """What is spent is a vector of Rényi divergences, so that all mechanisms compose by addition."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def open(self, dataset: Dataset, budget: Budget | None) -> None:
        """Tie the dataset to any ledger that its data already has. A `budget` replaces that one's limit."""
        ledgers = [row["id"] for row in self._rows(dataset)]
        if budget and not ledgers:
            ledgers = [self._store.execute("INSERT INTO ledgers VALUES (NULL, 0, 0, '0') RETURNING id")[0][0]]
        for ledger in ledgers:
            if budget:
                self._store.execute(
                    "UPDATE ledgers SET epsilon = ?, delta = ? WHERE id = ?", *vars(budget).values(), ledger
                )
            for alias in _aliases(dataset):
                self._store.execute("INSERT OR IGNORE INTO aliases VALUES (?, ?)", alias, ledger)

    def covers(self, dataset: Dataset) -> bool:
        return bool(self._rows(dataset))

    def balance(self, dataset: Dataset) -> Balance | None:
        """If its data has several ledgers, the one with the least left."""
        balances = [Balance(row["epsilon"], row["delta"], _epsilon(row, row["spent"])) for row in self._rows(dataset)]
        return min(balances, key=lambda balance: balance.epsilon - balance.spent, default=None)

    def reserve(self, job: int, dataset: Dataset, mechanism: Mechanism) -> None:
        """Hold the cost for as long as the job is unanswered. Doing it again after a restart holds it only once."""
        from fedmq.shared.privacy import accounting

        cost = json.dumps(accounting.cost(mechanism).tolist())
        with self._store.transaction():
            live = "SELECT id FROM jobs WHERE reply IS NULL"
            self._store.execute(f"DELETE FROM reservations WHERE job = ? OR job NOT IN ({live})", job)
            for row in self._rows(dataset):
                held = [r[0] for r in self._store.execute("SELECT cost FROM reservations WHERE ledger = ?", row["id"])]
                before, after = _epsilon(row, row["spent"], *held), _epsilon(row, row["spent"], *held, cost)
                if after > row["epsilon"] * (1 + 1e-9):
                    raise BudgetExceededError(
                        f"This round would take the dataset {dataset.name!r} to an epsilon of {after:.4g}. Its budget "
                        f"is {row['epsilon']:g} at a delta of {row['delta']:g}, of which {before:.4g} is spent or "
                        f"reserved and {max(0, row['epsilon'] - before):.4g} is left. "
                        "More noise or fewer steps cost less."
                    )
                self._store.execute("INSERT INTO reservations VALUES (?, ?, ?)", job, row["id"], cost)

    def settle(self, job: int, released: bool) -> None:
        """Call it in the transaction that stores the job's reply."""
        rows = self._store.execute("SELECT * FROM reservations JOIN ledgers ON ledger = id WHERE job = ?", job)
        for row in rows if released else ():
            spent = json.dumps(_total(row["spent"], row["cost"]).tolist())
            self._store.execute("UPDATE ledgers SET spent = ? WHERE id = ?", spent, row["id"])
        self._store.execute("DELETE FROM reservations WHERE job = ?", job)

    def _rows(self, dataset: Dataset) -> list[Any]:
        known = "SELECT ledger FROM aliases WHERE alias IN (SELECT value FROM json_each(?))"
        return self._store.execute(f"SELECT * FROM ledgers WHERE id IN ({known})", json.dumps(_aliases(dataset)))


def _aliases(dataset: Dataset) -> list[str]:
    origin = dataset.origin
    return [f"name {dataset.name}", *([f"path {origin.path}", f"content {origin.sha256}"] if origin else [])]


def _total(*costs: str) -> Any:
    import numpy as np

    return sum((np.array(json.loads(cost), np.float64) for cost in costs), np.zeros(()))


def _epsilon(ledger: Any, *costs: str) -> float:
    from fedmq.shared.privacy import accounting

    return accounting.epsilon(_total(*costs), ledger["delta"])
