"""The studies that researchers have put before the owner. A decision covers one study's terms, on one dataset."""

import json
import re
import time
from dataclasses import asdict, dataclass

from fedmq.node.state import days
from fedmq.node.state.approvals import APPROVED, LAPSED, PENDING, SHORT, require_distinct, terms_of
from fedmq.node.state.audit import AuditLog
from fedmq.node.state.database import Database
from fedmq.node.state.stale import OutOfDate, fingerprint
from fedmq.shared.errors import ConfigError, PolicyError
from fedmq.shared.serde.messages import Study

ENDED = "ended"
EXPRESSION, PLAN = "expression", "plan"  # what a study uses
_MOST_USED = 16_000_000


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
        return days.last_day(self.until).isoformat() if self.until else self.terms.until

    @property
    def version(self) -> str:
        return fingerprint(self.asked, self.status, self.reason, self.decided_by, self.until)

    def status_at(self, now: float) -> str:
        return ENDED if self.status == APPROVED and self.until and self.until <= now else self.status


def short_id(study: Study, researcher: str, dataset: str) -> str:
    return study.id(researcher, dataset)[:SHORT]


class Studies:
    def __init__(self, database: Database, audit: AuditLog) -> None:
        self._database, self._audit = database, audit

    def find(self, id: str) -> Proposal | None:
        return next(iter(self._select("id = ?", id)), None)

    def all(self, status: str | None = None) -> list[Proposal]:
        return self._select("status = coalesce(?, status)", status)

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
            if (known := self.find(id)) and known.status != LAPSED:
                return
            require_distinct(self._database, "studies", "id", id)
            if len(self._select("(researcher, status) = (?, ?)", researcher, PENDING)) >= most_pending:
                raise PolicyError(f"{most_pending} studies of yours already await a decision (max_queued).")
            self._database.execute(
                "REPLACE INTO studies (id, researcher, dataset, terms, asked, status) VALUES (?, ?, ?, ?, ?, ?)",
                *(id, researcher, dataset, json.dumps(asdict(study)), time.time(), PENDING),
            )
            self._audit.record(
                "study submitted", study=id[:SHORT], researcher=researcher, dataset=dataset, **asdict(study)
            )

    def decide(self, proposal: Proposal, status: str, by: str, reason: str = "", until: float | None = None) -> None:
        """`proposal` is as the owner saw it."""
        about = {"study": proposal.id[:SHORT], "researcher": proposal.researcher, "dataset": proposal.dataset}
        with self._database.transaction():
            if self.find(proposal.id) != proposal:
                raise OutOfDate("The study")
            self._database.execute(
                "UPDATE studies SET status = ?, reason = ?, decided_by = ?, until = ? WHERE id = ?",
                *(status, reason, by, until, proposal.id),
            )
            self._audit.record(f"study {status}", **about, by=by, **terms_of(reason, until))

    def lapse(self, dataset: str, by: str, reason: str) -> None:
        """A refusal stands, whatever data has that name later."""
        for proposal in self._select("dataset = ?", dataset):
            if proposal.status_at(time.time()) in (PENDING, APPROVED):
                self.decide(proposal, LAPSED, by, reason)

    def note_use(self, id: str, kind: str, text: str) -> None:
        with self._database.transaction(durable=False):  # The release that follows from it is durable.
            self._database.execute("INSERT OR IGNORE INTO study_uses VALUES (?, ?, ?)", id, kind, text)
            if self._database.execute("SELECT changes()")[0][0]:
                [[length]] = self._database.execute("SELECT total(length(text)) FROM study_uses WHERE study = ?", id)
                if length > _MOST_USED:
                    raise PolicyError(
                        f"A study may use {_MOST_USED:,} characters of expressions, which its owner can read. "
                        "Begin another."
                    )

    def uses(self, id: str, kind: str) -> list[str]:
        """The expressions, or the hashes of the plans, that have been asked for under it. The oldest comes first."""
        query = "SELECT text FROM study_uses WHERE (study, kind) = (?, ?) ORDER BY rowid"
        return [row[0] for row in self._database.execute(query, id, kind)]

    def _select(self, where: str, *values: object) -> list[Proposal]:
        found = []
        for row in map(dict, self._database.execute(f"SELECT * FROM studies WHERE {where} ORDER BY rowid", *values)):
            found.append(Proposal(terms=Study.restored(json.loads(row.pop("terms"))), **row))
        return found
