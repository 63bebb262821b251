"""Researchers' requests for private objects, and what the owner decided.

The value that was asked for is kept in a file, so that an approved one outlives its worker. Its row says whether it
still `is_kept`, and `erase_ended` deletes the files of the others once that is committed.
"""

import json
import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedmq.node.state.approvals import APPROVED, LAPSED, PENDING
from fedmq.node.state.audit import AuditLog
from fedmq.node.state.database import Database, DatabaseLost
from fedmq.shared import files
from fedmq.shared.errors import ConfigError, PolicyError
from fedmq.shared.serde.messages import Disclose, Disclosure

CLOSED = "Its data was closed to its researcher's pointers."
_GONE = "Its object is gone."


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
    cautions: list[str]
    is_kept: bool

    @property
    def name(self) -> str:
        return self.researcher.partition(".")[0]


class Releases:
    def __init__(self, database: Database, audit: AuditLog, home: Path) -> None:
        self._database, self._audit, self._folder = database, audit, home / "releases"

    def ask(self, researcher: str, request: Disclose, shown: Disclosure, value: Path, most_pending: int) -> Release:
        """It takes the file `value` over. Asking again for an object that has not changed finds the first request."""
        with self._database.transaction():
            if not self._select("token = ?", shown.token):
                if len(self._select("(researcher, status) = (?, ?)", researcher, PENDING)) >= most_pending:
                    raise PolicyError(f"{most_pending} releases of yours already await a decision (max_queued).")
                self._database.execute(
                    "INSERT INTO releases (researcher, token, object, reason, value, operations, poisoned, asked, "
                    "status, datasets, cautions, is_kept) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 1)",
                    *(researcher, shown.token, request.id, request.reason[:2000], shown.value),
                    *(json.dumps(shown.operations), shown.poisoned, time.time(), PENDING),
                    *(json.dumps(shown.datasets), json.dumps(shown.cautions)),
                )
                [asked] = self._select("token = ?", shown.token)
                self._audit.record("release requested", **_about(asked), reason=asked.reason)
                self._keep(value, asked)
            return self._select("token = ?", shown.token)[0]

    def file_of(self, release: Release) -> Path:
        return self._folder / f"{release.researcher}.{release.id}"

    def discard_value(self, release: Release) -> None:
        self._database.execute("UPDATE releases SET is_kept = 0 WHERE id = ?", release.id)

    def kept(self) -> list[Release]:
        return self._select("is_kept") if self._files() else []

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
        """What the owner was shown goes once it has served its purpose, so that no copy of it stays behind."""
        with self._database.transaction():
            release = self.pending(id)
            if status == APPROVED and release.poisoned:
                raise ConfigError(f"Release {id} failed on the real data, so it has no value to release. Reject it.")
            self._database.execute(
                "UPDATE releases SET status = ?, answer = ?, decided_by = ?, value = '' WHERE id = ?",
                *(status, answer, by, id),
            )
            self._audit.record(f"release {status}", **_about(release), by=by, reason=answer)
            if status != APPROVED:
                self.discard_value(release)
            if status == LAPSED:  # Nobody has decided on them, and a researcher could otherwise fill the disk.
                self._database.execute("UPDATE releases SET operations = '[]' WHERE id = ?", id)
        return release

    def lapse(self, chosen: Callable[[Release], bool], by: str, reason: str) -> None:
        """One that is approved stays so on record, but its value can no longer be fetched from its file."""
        with self._database.transaction():
            for release in filter(chosen, self.all(PENDING)):
                self.decide(release.id, LAPSED, by, reason)
            for release in filter(chosen, self.kept()):
                self.discard_value(release)

    def lapse_outdated(self, tokens: Collection[str]) -> None:
        """Their researcher has changed or deleted the objects. Call it outside of a transaction."""
        self.lapse(lambda one: one.token in tokens, "the node", "Its object has been changed or deleted.")
        self.erase_ended()

    def lapse_lost(self, researcher: str | None = None) -> None:
        """Objects die with their worker: those of this login, or else everyone's. Call it outside of a transaction."""
        with suppress(OSError, DatabaseLost):  # They then lapse at the node's next start.
            if any(researcher in (None, release.researcher) for release in self.all(PENDING)):
                self.lapse(
                    lambda one: one.status == PENDING and researcher in (None, one.researcher), "the node", _GONE
                )
                self.erase_ended()

    def erase_ended(self) -> None:
        """Leave no trace of the values that are no longer kept. Call it outside of a transaction."""
        if self._files():
            with self._database.transaction():  # so that no request is between its file and its row
                for path in self._files() - set(map(self.file_of, self.kept())):
                    path.unlink()
        self._database.drop_old_pages()

    def _keep(self, value: Path, release: Release) -> None:
        self._folder.mkdir(0o700, exist_ok=True)
        with value.open("rb") as file:
            os.fsync(file.fileno())
        value.replace(self.file_of(release))
        files.sync_folder(self._folder)

    def _files(self) -> set[Path]:
        return {self._folder / name for name in files.names_in(self._folder)}

    def _select(self, where: str, *values: object) -> list[Release]:
        found = []
        for row in map(dict, self._database.execute(f"SELECT * FROM releases WHERE {where} ORDER BY id", *values)):
            row.update({key: json.loads(row[key]) for key in ("operations", "datasets", "cautions")})
            row.update(poisoned=bool(row["poisoned"]), is_kept=bool(row["is_kept"]))
            found.append(Release(**row))
        return found


def _about(release: Release) -> dict[str, object]:
    return {"release": release.id, "researcher": release.researcher, "datasets": release.datasets}
