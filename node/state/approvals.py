"""Which plans the owner has approved. An approval covers one text, for one researcher, on one dataset."""

import dataclasses
import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from fedmq.node.state import days
from fedmq.node.state.audit import AuditLog
from fedmq.node.state.database import Database
from fedmq.node.state.stale import OutOfDate, fingerprint
from fedmq.shared.errors import ConfigError, PolicyError
from fedmq.shared.serde.messages import Asset, Setup

PENDING, APPROVED, REJECTED, REVOKED, EXPIRED = "pending", "approved", "rejected", "revoked", "expired"
LAPSED = "lapsed"  # It was for data that is gone, and covers no other data under the same name.
_MOST_FILES = 30_000
SHORT = 12  # characters of a hash that are shown and typed


@dataclass(frozen=True)
class Approval:
    """`researcher` is a login, so that a new holder of an old name inherits nothing.

    `assets` are all that have come with it, in the order of their coming, and `allowed` those of its last approval.
    `model_bytes` is the size of its model, or 0 if no request has told.
    """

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
    allowed: tuple[Asset, ...] = ()
    model_bytes: int = 0

    @property
    def name(self) -> str:
        return self.researcher.partition(".")[0]

    @property
    def is_refused(self) -> bool:
        return self.status in (REJECTED, REVOKED)

    def stands(self, setup: Setup, now: float) -> bool:
        """An asset can steer a plan as much as a line of it, so one that the owner has not seen needs a decision."""
        is_past = self.status == APPROVED and bool(self.until and self.until <= now)
        is_over = is_past or self.status in (EXPIRED, LAPSED)
        return self.is_refused or (not is_over and set(setup.assets) <= set(self.assets))

    def version(self, decision: str) -> str:
        """What a decision rests on. A researcher must not be able to put off a refusal by sending more assets."""
        state = (self.status, self.reason, self.decided_by, self.approved, self.until)
        return fingerprint(state, self.assets if decision == APPROVED else ())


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
            require_distinct(self._database, "plans", "hash", setup.plan_hash)
            is_new = not known or known.status == LAPSED
            assets = tuple(dict.fromkeys([*(known.assets if known and not is_new else ()), *setup.assets]))
            if is_new and len(self._select("WHERE researcher = ? AND status = ?", researcher, PENDING)) >= most_pending:
                raise PolicyError(f"{most_pending} plans of yours already await a decision (max_queued).")
            self._require_few_files(key, len(assets))
            self._database.execute(
                "INSERT OR IGNORE INTO plans (hash, source) VALUES (?, ?)", setup.plan_hash, setup.source
            )
            if known and known.status == EXPIRED and assets == known.assets:
                # The approval stays on record, and holds again if it was the clock that was wrong.
                update = "UPDATE approvals SET asked = ? WHERE (hash, researcher, dataset) = (?, ?, ?)"
                self._database.execute(update, time.time(), *key)
            else:
                asked = known.asked if known and known.status == PENDING else time.time()
                until = known.until if known and known.status in (APPROVED, PENDING) else None
                self._database.execute(
                    "INSERT INTO approvals (hash, researcher, dataset, assets, asked, status, until) "
                    "VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (hash, researcher, dataset) DO UPDATE SET "
                    "(assets, asked, status, until) = (excluded.assets, excluded.asked, excluded.status, "
                    "excluded.until)",
                    *(*key, _stored(assets), asked, PENDING, until),
                )
            self._audit.record("plan submitted", plan=setup.plan_hash, researcher=researcher, dataset=dataset)

    def note_size(self, plan_hash: str, researcher: str, dataset: str, model_bytes: int) -> None:
        """The largest counts, since one plan can build models of many sizes."""
        update = (
            "UPDATE approvals SET model_bytes = ?1 WHERE (hash, researcher, dataset) = (?, ?, ?) AND model_bytes < ?1"
        )
        self._database.execute(update, min(model_bytes, 2**62), plan_hash, researcher, dataset)

    def all(self) -> list[Approval]:
        return self._select("")

    def pending(self) -> list[Approval]:
        likely = self._select("WHERE status = ? OR asked >= until", PENDING)
        return [request for request in likely if request.status == PENDING]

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
        """Empty for a plan that ran without being put before the owner."""
        return next(
            (row[0] for row in self._database.execute("SELECT source FROM plans WHERE hash = ?", plan_hash)), ""
        )

    def note_shown(self, requests: Sequence[Approval]) -> None:
        """Remember which assets the owner has now seen, with the one plan that these are requests for."""
        assets = sorted({dataclasses.astuple(asset) for request in requests for asset in request.assets})
        self._database.execute("UPDATE plans SET shown = ? WHERE hash = ?", json.dumps(assets), requests[0].hash)

    def shown(self, plan_hash: str) -> set[Asset] | None:
        """The assets that the plan had when it was last shown. None if it never was."""
        shown = self._database.execute("SELECT shown FROM plans WHERE hash = ?", plan_hash)[0]["shown"]
        return None if shown is None else {Asset(*asset) for asset in json.loads(shown)}

    def decide(
        self, requests: Sequence[Approval], status: str, by: str, reason: str = "", until: float | None = None
    ) -> None:
        """`requests` are as the owner saw them."""
        with self._database.transaction():
            [[latest]] = self._database.execute("SELECT coalesce(max(approved), 0) FROM approvals")
            approved = max(time.time(), latest + 0.001)  # in order, whatever the clock does
            for request in requests:
                key = (request.hash, request.researcher, request.dataset)
                if not (now := self.find(*key)) or now.version(status) != request.version(status):
                    raise OutOfDate("The request")
                where = "WHERE (hash, researcher, dataset) = (?, ?, ?)"
                self._database.execute(
                    f"UPDATE approvals SET status = ?, reason = ?, decided_by = ?, until = ? {where}",
                    *(status, reason, by, until, *key),
                )
                if status == APPROVED:
                    update = f"UPDATE approvals SET approved = ?, allowed = assets {where}"
                    self._database.execute(update, approved, *key)
                if status == LAPSED:
                    self._database.execute(f"UPDATE approvals SET allowed = '[]' {where}", *key)
                about = {"plan": request.hash, "researcher": request.researcher, "dataset": request.dataset}
                self._audit.record(f"plan {status}", **about, by=by, **terms_of(reason, until))

    def lapse(self, dataset: str, by: str, reason: str) -> None:
        """A refusal stands, whatever data has that name later."""
        requests = self._select("WHERE dataset = ? AND status IN (?, ?)", dataset, PENDING, APPROVED)
        self.decide(requests, LAPSED, by, reason)

    def _require_few_files(self, key: tuple[str, str, str], number: int) -> None:
        [[others]] = self._database.execute(
            "SELECT total(json_array_length(assets)) FROM approvals "
            "WHERE researcher = ?2 AND status = ?4 AND (hash, dataset) != (?1, ?3)",
            *(*key, PENDING),
        )
        if others + number > _MOST_FILES:
            raise PolicyError(
                f"Your plans that await a decision may come with {_MOST_FILES:,} files in all, counting each version. "
                "Send fewer, or have the owner decide on the others first."
            )

    def _select(self, where: str, *values: object) -> list[Approval]:
        found = []
        for row in map(dict, self._database.execute(f"SELECT * FROM approvals {where} ORDER BY rowid", *values)):
            for name in ("assets", "allowed"):
                row[name] = tuple(Asset(*asset) for asset in json.loads(row[name]))
            if row["until"] and row["until"] <= time.time():
                is_asked_again = row["status"] == PENDING or row["asked"] >= row["until"]
                row |= {"status": PENDING, "until": None} if is_asked_again else {"status": EXPIRED}
            found.append(Approval(**row))
        return found


def require_distinct(database: Database, table: str, column: str, digest: str) -> None:
    """An owner knows a plan or a study by the start of its hash, and two that start alike are made in seconds."""
    query = f"SELECT 1 FROM {table} WHERE {column} GLOB ? AND {column} != ?"
    if database.execute(query, f"{digest[:SHORT]}*", digest):
        raise PolicyError(f"Another of this node's {table} is known as {digest[:SHORT]} too. Change any word of yours.")


def terms_of(reason: str, until: float | None) -> dict[str, str]:
    """Of a decision, for the audit log."""
    return {"reason": reason} if reason else {"until": days.stamped(until)} if until else {}


def _stored(assets: Sequence[Asset]) -> str:
    return json.dumps(list(map(dataclasses.astuple, assets)))
