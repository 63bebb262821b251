"""The studies that researchers have put before the owner. A decision covers one study's terms, on one dataset."""

import json
import re
import time
from dataclasses import asdict, dataclass
from datetime import date

from fedmq.node.state.approvals import APPROVED, PENDING, SHORT
from fedmq.node.state.audit import AuditLog
from fedmq.node.state.database import Database
from fedmq.shared.errors import ConfigError, PolicyError
from fedmq.shared.serde.messages import Study

ENDED = "ended"


@dataclass(frozen=True)
class Proposal:
    """`researcher` is a login. An approval holds up to the moment `until`."""

    id: str
    researcher: str
    dataset: str
    terms: Study
    asked: float
    status: str
    reason: str
    decided_by: str | None
    until: float | None

    @property
    def name(self) -> str:
        return self.researcher.partition(".")[0]

    @property
    def last_day(self) -> str:
        return date.fromtimestamp(self.until).isoformat() if self.until else self.terms.until

    def status_at(self, now: float) -> str:
        return ENDED if self.status == APPROVED and self.until and self.until <= now else self.status


def short_id(study: Study, researcher: str, dataset: str) -> str:
    return study.id(researcher, dataset)[:SHORT]


class Studies:
    def __init__(self, database: Database, audit: AuditLog) -> None:
        self._database, self._audit = database, audit

    def find(self, id: str) -> Proposal | None:
        return next(iter(self._select("id = ?", id)), None)

    def all(self) -> list[Proposal]:
        return self._select("1")

    def get(self, prefix: str) -> Proposal:
        prefix = prefix.strip().lower()
        found = self._select("id LIKE ?", f"{prefix}%") if re.fullmatch("[0-9a-f]{6,64}", prefix) else []
        if len(found) != 1:
            which = "Several studies have" if found else "No study has"
            raise ConfigError(f"{which} an ID that starts with {prefix[:64]!r}. `fedmq node study list` shows them.")
        return found[0]

    def submit(self, study: Study, researcher: str, dataset: str, most_pending: int) -> None:
        id = study.id(researcher, dataset)
        with self._database.transaction():
            if self.find(id):
                return
            if len(self._select("(researcher, status) = (?, ?)", researcher, PENDING)) >= most_pending:
                raise PolicyError(f"{most_pending} studies of yours already await a decision (max_queued).")
            self._database.execute(
                "INSERT INTO studies (id, researcher, dataset, terms, asked, status) VALUES (?, ?, ?, ?, ?, ?)",
                *(id, researcher, dataset, json.dumps(asdict(study)), time.time(), PENDING),
            )
            self._audit.record(
                "study submitted", study=id[:SHORT], researcher=researcher, dataset=dataset, **asdict(study)
            )

    def decide(self, proposal: Proposal, status: str, by: str, reason: str = "", until: float | None = None) -> None:
        details = {"reason": reason} if reason else {"until": time.ctime(until)} if until else {}
        about = {"study": proposal.id[:SHORT], "researcher": proposal.researcher, "dataset": proposal.dataset}
        with self._database.transaction():
            self._database.execute(
                "UPDATE studies SET status = ?, reason = ?, decided_by = ?, until = ? WHERE id = ?",
                *(status, reason, by, until, proposal.id),
            )
            self._audit.record(f"study {status}", **about, by=by, **details)

    def forget_dataset(self, dataset: str) -> None:
        """So that other data under the same name is not covered."""
        self._database.execute("DELETE FROM studies WHERE dataset = ?", dataset)

    def _select(self, where: str, *values: object) -> list[Proposal]:
        found = []
        for row in map(dict, self._database.execute(f"SELECT * FROM studies WHERE {where} ORDER BY rowid", *values)):
            found.append(Proposal(terms=Study.restored(json.loads(row.pop("terms"))), **row))
        return found
