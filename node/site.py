"""Everything in a node's home, as the running node and its owner's commands both see it."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from fedmq.node.state import reserve
from fedmq.node.state.answered import Answered
from fedmq.node.state.approvals import Approvals
from fedmq.node.state.assets import Assets
from fedmq.node.state.audit import FIRST_EVENT, AuditLog
from fedmq.node.state.catalog import Catalog, Dataset
from fedmq.node.state.database import FILE, FORMAT, Database
from fedmq.node.state.journal import Journal
from fedmq.node.state.ledger import Ledger
from fedmq.node.state.models import Models
from fedmq.node.state.openings import Openings
from fedmq.node.state.operator import operator
from fedmq.node.state.policy import Policy, PolicyFile
from fedmq.node.state.releases import Releases
from fedmq.node.state.room import Room
from fedmq.node.state.runs import Runs
from fedmq.node.state.studies import Studies
from fedmq.node.state.tallies import Tallies
from fedmq.node.state.users import Users
from fedmq.shared import files
from fedmq.shared.serde.messages import Role
from fedmq.shared.trust.home import Home, PathLike

ASKING = b"?"  # on the bell, for the status
_STATUS_SECONDS = 10
_STATUS_ROOM = 128 << 10


class Site:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.policy = PolicyFile(home.path)
        self.lock_path, self.bell_path = home.path / "node.lock", home.path / "bell"
        was_used = self.lock_path.exists() or (home.path / "datasets").exists()
        fresh = not was_used and not (home.path / FILE).exists()
        reserve.free_if_needed(home.path)
        self.database = Database(home.path, create=not was_used)
        self.status_path, self.scratch = home.path / "status.json", home.path / "scratch"
        if self.database.format() < FORMAT:
            from fedmq.node import migrations  # It needs NumPy and pandas, which the commands otherwise do without.

            migrations.migrate(self.database, home.path, self.lock_path)
        self.audit = AuditLog(self.database, home.keys)
        self.catalog = Catalog(self.database, home.path)
        self.approvals = Approvals(self.database, self.audit)
        self.studies = Studies(self.database, self.audit)
        self.assets = Assets(home.path)
        self.openings = Openings(self.database)
        self.tallies = Tallies(self.database, self.audit)
        self.users = Users(self.database)
        self.runs = Runs(self.database)
        self.journal = Journal(self.database, self.runs, home.path)
        self.answered = Answered(self.database)
        self.ledger = Ledger(self.database)
        self.releases = Releases(self.database, self.audit, home.path)
        self.models = Models(self.database, home.path)
        self.room = Room(self.database, self.catalog, home.path)
        if fresh:
            self.audit.record(FIRST_EVENT, by=operator())
            if not self.policy.path.exists():
                self.policy.write(Policy())

    @classmethod
    def open(cls, path: PathLike | None) -> Self:
        return cls(Home.open(path, Role.NODE))

    def close(self) -> None:
        self.database.close()

    @property
    def running(self) -> bool:
        return files.is_locked(self.lock_path)

    @property
    def paused(self) -> bool:
        return bool(self.database.setting("paused"))

    def set_paused(self, paused: bool) -> None:
        with self.change("paused" if paused else "unpaused"):
            self.database.set("paused", paused)

    def remove_model(self, name: str) -> None:
        with self.change("model removed", model=name):
            self.models.remove(name)

    def researchers(self) -> list[str] | None:
        """Those on the roster as the node last heard it. None until it has joined a federation."""
        return self.home.membership().names(Role.RESEARCHER) if self.home.joined else None

    def verify_audit(self) -> str:
        """Says that the log is whole, or raises. Its tallies have no chain of their own, so they are made again."""
        count, link = self.audit.verify()
        self.tallies.count_anew()
        return f"The audit log is whole: {count:,} entries, ending in {link}"

    def about(self, dataset: Dataset) -> dict[str, Any]:
        """A dataset, for its owner."""
        access, balance = self.policy.read().datasets.get(dataset.name, {}), self.ledger.balance(dataset)
        change = dataset.change_within(seconds=2)
        return {
            **{
                key: vars(dataset)[key]
                for key in ("name", "data_type", "rows", "columns", "identifier", "tags", "notes")
            },
            "patients": dataset.patients,
            "hidden": dataset.reading.hide,
            "opened": dataset.reading.open,
            "unsettled": dict(dataset.unsettled),
            "allow": list(access.get("allow", ())),
            "researchers": list(access.get("researchers", ())),
            "budget": balance and {"epsilon": balance.epsilon, "delta": balance.delta, "spent": balance.spent},
            "budget_held": bool(balance and balance.held),
            "budget_shared_with": self.ledger.shared_with(dataset, self.catalog) if balance else [],
            "changes": list(dataset.changes),
            "descriptions": dict(dataset.descriptions),
            "path": dataset.source,
            "query": dataset.query and dataset.query.sql,
            "file": f"has {change}" if change else "snapshot" if dataset.query else "unchanged",
        }

    @contextmanager
    def change(self, event: str, **details: object) -> Iterator[None]:
        """A change by the owner: made and audited in one transaction, and then noticed by a running node."""
        reserve.free_if_needed(self.home.path)
        with self.database.transaction():
            yield
            self.audit.record(event, **details, by=operator())
        self.ring()

    def status(self) -> dict[str, Any] | None:
        """What only the running node knows: its connection, traffic and progress. None if it is silent."""
        asked = time.monotonic_ns()
        self.ring(ASKING)
        while self.running and time.monotonic_ns() < asked + _STATUS_SECONDS * 1e9:
            with suppress(OSError, ValueError):
                if asked <= (status := self._read_status())["at"] <= time.monotonic_ns():
                    return status
            time.sleep(0.01)
        return None

    def write_status(self, status: dict[str, Any]) -> None:
        """In the place of the last one, which has room to spare, so that a full disk does not silence the node."""
        line = json.dumps({"at": time.monotonic_ns(), **status}).encode() + b"\n"
        with files.locked(self.status_path), self.status_path.open("r+b", buffering=0) as file:
            file.write(line if self.status_path.stat().st_size >= _STATUS_ROOM else line.ljust(_STATUS_ROOM))

    def _read_status(self) -> dict[str, Any]:
        with files.locked(self.status_path), self.status_path.open("rb") as file:
            return json.loads(file.readline())

    def ring(self, signal: bytes = b"!") -> None:
        """Have a running node look at its home again. The bell is a named pipe, so the node need not poll."""
        with suppress(OSError):  # No node is running, or it has yet to hear the last ring.
            descriptor = os.open(self.bell_path, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(descriptor, signal)
            finally:
                os.close(descriptor)
