"""Researchers' requests for private objects, and what the owner decided."""

import itertools
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from fedmq.node.state.approvals import APPROVED, LAPSED, PENDING
from fedmq.node.state.audit import AuditLog
from fedmq.node.state.database import Database, DatabaseLost
from fedmq.shared.errors import ConfigError, PolicyError
from fedmq.shared.serde.messages import Disclose, Disclosure

_CAUTION = "WARNING: "


@dataclass(frozen=True)
class Release:
    """`value` is patient data, and `reason` and `operations` are partly a researcher's own words."""

    id: int
    researcher: str
    token: str
    object: int
    reason: str
    value: str
    operations: list[str]
    poisoned: bool
    asked: float
    status: str
    answer: str
    decided_by: str | None
    datasets: list[str]

    @property
    def name(self) -> str:
        return self.researcher.partition(".")[0]

    @property
    def cautions(self) -> list[str]:
        """The lines that its `value` begins with."""
        lines = itertools.takewhile(lambda line: line.startswith(_CAUTION), self.value.split("\n"))
        return [line.removeprefix(_CAUTION) for line in lines]


class Releases:
    def __init__(self, database: Database, audit: AuditLog) -> None:
        self._database, self._audit = database, audit

    def ask(self, researcher: str, request: Disclose, shown: Disclosure, most_pending: int) -> Release:
        """Asking again for an object that has not changed finds the first request."""
        with self._database.transaction():
            if not self._select("token = ?", shown.token):
                if len(self._select("(researcher, status) = (?, ?)", researcher, PENDING)) >= most_pending:
                    raise PolicyError(f"{most_pending} releases of yours already await a decision (max_queued).")
                self._database.execute(
                    "INSERT INTO releases (researcher, token, object, reason, value, operations, poisoned, asked, "
                    "status, datasets) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                    *(researcher, shown.token, request.id, request.reason[:2000], shown.value),
                    *(json.dumps(shown.operations), shown.poisoned, time.time(), PENDING, json.dumps(shown.datasets)),
                )
                [asked] = self._select("token = ?", shown.token)
                self._audit.record("release requested", **_about(asked), reason=asked.reason)
            return self._select("token = ?", shown.token)[0]

    def all(self, status: str | None = None) -> list[Release]:
        return self._select("status = coalesce(?, status)", status)

    def of(self, researcher: str, object: int) -> list[Release]:
        return self._select("(researcher, object) = (?, ?)", researcher, object)

    def get(self, id: int) -> Release:
        if found := self._select("id = ?", max(0, min(id, 2**62))):
            return found[0]
        raise ConfigError(f"No release {id} awaits a decision. `fedmq node release list` shows those that do.")

    def pending(self, id: int) -> Release:
        if (release := self.get(id)).status == PENDING:
            return release
        why = f" {release.answer}" if release.status == LAPSED else ""
        raise ConfigError(f"No release {id} awaits a decision: it is {release.status}.{why}")

    def decide(self, id: int, status: str, by: str, answer: str = "") -> Release:
        """The value goes once it has served its purpose, so that no copy of it stays behind."""
        with self._database.transaction():
            release = self.pending(id)
            if status == APPROVED and release.poisoned:
                raise ConfigError(f"Release {id} failed on the real data, so it has no value to release. Reject it.")
            self._database.execute(
                "UPDATE releases SET status = ?, answer = ?, decided_by = ?, value = '' WHERE id = ?",
                *(status, answer, by, id),
            )
            self._audit.record(f"release {status}", **_about(release), by=by, reason=answer)
        return release

    def lapse(self, chosen: Callable[[Release], bool], by: str, reason: str) -> None:
        with self._database.transaction():
            for release in filter(chosen, self.all(PENDING)):
                self.decide(release.id, LAPSED, by, reason)

    def lapse_lost(self, researcher: str | None = None) -> None:
        """Objects die with their worker: those of this login, or else everyone's. Call it outside of a transaction."""
        with suppress(OSError, DatabaseLost):  # They then lapse at the node's next start.
            if any(researcher in (None, release.researcher) for release in self.all(PENDING)):
                self.lapse(lambda one: researcher in (None, one.researcher), "the node", "Its object is gone.")
                self._database.drop_old_pages()

    def _select(self, where: str, *values: object) -> list[Release]:
        found = []
        for row in map(dict, self._database.execute(f"SELECT * FROM releases WHERE {where} ORDER BY id", *values)):
            row.update(operations=json.loads(row["operations"]), datasets=json.loads(row["datasets"]))
            row["poisoned"] = bool(row["poisoned"])
            found.append(Release(**row))
        return found


def _about(release: Release) -> dict[str, object]:
    return {"release": release.id, "researcher": release.researcher, "datasets": release.datasets}
