"""Which plans the owner has approved. An approval covers one text, for one researcher, on one dataset."""

import dataclasses
import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from fedmq.node.state.audit import AuditLog
from fedmq.node.state.database import Database
from fedmq.shared.errors import ConfigError, PolicyError
from fedmq.shared.serde.messages import Asset, Setup

PENDING, APPROVED, REJECTED, REVOKED, EXPIRED = "pending", "approved", "rejected", "revoked", "expired"
SHORT = 12  # characters of a hash that are shown and typed


@dataclass(frozen=True)
class Approval:
    """`researcher` is a login, so that a new holder of an old name inherits nothing."""

    hash: str
    researcher: str
    dataset: str
    assets: tuple[Asset, ...]
    asked: float
    status: str
    reason: str
    decided_by: str | None
    approved: float | None
    until: float | None

    @property
    def name(self) -> str:
        return self.researcher.partition(".")[0]

    def stands(self, setup: Setup, now: float) -> bool:
        """An asset can steer a plan as much as a line of it, so one that the owner has not seen needs a decision."""
        expired = self.status == EXPIRED or (self.status == APPROVED and bool(self.until and self.until <= now))
        return self.status in (REJECTED, REVOKED) or (not expired and set(setup.assets) <= set(self.assets))


class Approvals:
    def __init__(self, database: Database, audit: AuditLog) -> None:
        self._database, self._audit = database, audit

    def find(self, plan_hash: str, researcher: str, dataset: str) -> Approval | None:
        found = self._select("WHERE (hash, researcher, dataset) = (?, ?, ?)", plan_hash, researcher, dataset)
        return found[0] if found else None

    def submit(self, setup: Setup, researcher: str, dataset: str, most_pending: int) -> None:
        """Put before the owner a plan that is unknown, has new assets, or whose approval has run out."""
        key = (setup.plan_hash, researcher, dataset)
        with self._database.transaction():
            known = self.find(*key)
            if known and known.stands(setup, time.time()):
                return
            assets = {*setup.assets, *(known.assets if known else ())}
            if (
                not known
                and len(self._select("WHERE researcher = ? AND status = ?", researcher, PENDING)) >= most_pending
            ):
                raise PolicyError(f"{most_pending} plans of yours already await a decision (max_queued).")
            self._database.execute(
                "INSERT OR IGNORE INTO plans (hash, source) VALUES (?, ?)", setup.plan_hash, setup.source
            )
            if known and known.status == EXPIRED and assets == set(known.assets):
                # The approval stays on record, and holds again if it was the clock that was wrong.
                update = "UPDATE approvals SET asked = ? WHERE (hash, researcher, dataset) = (?, ?, ?)"
                self._database.execute(update, time.time(), *key)
            else:
                self._database.execute(
                    "INSERT INTO approvals (hash, researcher, dataset, assets, asked, status) "
                    "VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (hash, researcher, dataset) "
                    "DO UPDATE SET assets = excluded.assets, status = excluded.status, until = NULL",
                    *key,
                    json.dumps(sorted(map(dataclasses.astuple, assets))),
                    time.time(),
                    PENDING,
                )
            self._audit.record("plan submitted", plan=setup.plan_hash, researcher=researcher, dataset=dataset)

    def all(self) -> list[Approval]:
        return self._select("")

    def of(self, prefix: str) -> list[Approval]:
        """Everyone's requests for the one plan whose hash starts with `prefix`."""
        prefix = prefix.strip().lower()
        found = self._select("WHERE hash LIKE ?", f"{prefix}%") if re.fullmatch("[0-9a-f]{6,64}", prefix) else []
        if not found:
            raise ConfigError(
                f"No plan has the hash {prefix!r}. Give 6 or more characters from `fedmq node plan list`."
            )
        if len({approval.hash for approval in found}) > 1:
            raise ConfigError(f"Several plans start with {prefix}. Give the whole hash, from `plan list --json`.")
        return found

    def source(self, plan_hash: str) -> str:
        return self._database.execute("SELECT source FROM plans WHERE hash = ?", plan_hash)[0]["source"]

    def note_shown(self, requests: Sequence[Approval]) -> None:
        """Remember which assets the owner has now seen, with the one plan that these are requests for."""
        assets = sorted({dataclasses.astuple(asset) for request in requests for asset in request.assets})
        self._database.execute("UPDATE plans SET shown = ? WHERE hash = ?", json.dumps(assets), requests[0].hash)

    def shown(self, plan_hash: str) -> set[Asset] | None:
        """The assets that the plan had when it was last shown. None if it never was."""
        shown = self._database.execute("SELECT shown FROM plans WHERE hash = ?", plan_hash)[0]["shown"]
        return None if shown is None else {Asset(*asset) for asset in json.loads(shown)}

    def approved_before(self, approval: Approval) -> list[str]:
        """The other plans that this researcher has had approved, latest first."""
        where = "WHERE researcher = ? AND hash != ? AND approved IS NOT NULL"
        earlier = self._select(where, approval.researcher, approval.hash)
        return list(dict.fromkeys(a.hash for a in sorted(earlier, key=lambda a: -(a.approved or 0))))

    def decide(
        self, approvals: Sequence[Approval], status: str, by: str, reason: str = "", until: float | None = None
    ) -> None:
        with self._database.transaction():
            [[latest]] = self._database.execute("SELECT coalesce(max(approved), 0) FROM approvals")
            approved = max(time.time(), latest + 0.001)  # in order, whatever the clock does
            for a in approvals:
                now = self.find(a.hash, a.researcher, a.dataset)
                if status == APPROVED and (not now or now.assets != a.assets):
                    raise ConfigError("The request has changed in the meantime. Look at it again.")
                self._database.execute(
                    "UPDATE approvals SET status = ?, reason = ?, decided_by = ?, until = ?, approved = ? "
                    "WHERE (hash, researcher, dataset) = (?, ?, ?)",
                    *(status, reason, by, until, approved if status == APPROVED else a.approved),
                    *(a.hash, a.researcher, a.dataset),
                )
                details = {"reason": reason} if reason else {"until": time.ctime(until)} if until else {}
                self._audit.record(
                    f"plan {status}", plan=a.hash, researcher=a.researcher, dataset=a.dataset, by=by, **details
                )

    def forget_dataset(self, dataset: str) -> None:
        """So that other data under the same name is not covered."""
        self._database.execute("DELETE FROM approvals WHERE dataset = ?", dataset)

    def _select(self, where: str, *values: object) -> list[Approval]:
        found = []
        for row in map(dict, self._database.execute(f"SELECT * FROM approvals {where} ORDER BY rowid", *values)):
            row["assets"] = tuple(Asset(*asset) for asset in json.loads(row["assets"]))
            if row["status"] == APPROVED and row["until"] and row["until"] <= time.time():
                is_asked_again = row["asked"] >= row["until"]
                row |= {"status": PENDING, "until": None} if is_asked_again else {"status": EXPIRED}
            found.append(Approval(**row))
        return found
