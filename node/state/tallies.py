"""The audit log's disclosures, added up by subject and quarter of an hour, so that years of them are quick to sum.

Every time zone's day begins at a quarter. The tallies follow from the log alone, and are brought up to date before
they are read.
"""

import dataclasses
import json
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fedmq.node.state.audit import AuditLog
from fedmq.node.state.database import Database
from fedmq.node.state.disclosed import EVENTS, Disclosed, Subject, disclosed

if TYPE_CHECKING:
    from fedmq.shared.serde.tensors import Array

_QUARTER = 900  # seconds
_COUNTED = "tallied up to"  # a setting: the number of an entry
_AT_ONCE = 5000  # entries in one transaction, for which a running node waits
_WITHIN = "subject IN (SELECT value FROM json_each(?)) AND quarter >= ? AND quarter < ?"


@dataclass(frozen=True)
class Span:
    """From one moment up to another, each the start of a day."""

    start: float
    end: float

    @property
    def quarters(self) -> tuple[int, int]:
        return int(self.start // _QUARTER), int(self.end // _QUARTER)


@dataclass(frozen=True)
class Total:
    """`bytes` is None if no entry has any. `first` and `last` are the starts of quarters."""

    times: int
    bytes: int | None
    steps: int
    first: float
    last: float


class Tallies:
    def __init__(self, database: Database, audit: AuditLog) -> None:
        self._database, self._audit = database, audit

    def catch_up(self, at_most: int = sys.maxsize) -> None:
        last = min(self._audit.last_number(), self._counted() + at_most)
        while self._counted() < last:
            with self._database.transaction(durable=False):
                start = self._counted() + 1
                numbers = range(start, min(start + _AT_ONCE, last + 1))
                self._add(self._audit.between(numbers, EVENTS))
                self._database.set(_COUNTED, max(start, numbers.stop) - 1)

    def count_anew(self) -> None:
        with self._database.transaction():
            for table in ("tallies", "subjects", "step_costs"):
                self._database.execute(f"DELETE FROM {table}")
            self._database.set(_COUNTED, 0)
        self.catch_up()

    def subjects(self) -> dict[int, Subject]:
        """All that there have been, by their numbers."""
        self.catch_up()
        found = {}
        for number, description in self._database.execute("SELECT id, description FROM subjects"):
            fields = json.loads(description)
            found[number] = Subject(**fields | {"datasets": tuple(fields["datasets"])})
        return found

    def totals(self, subjects: Collection[int], span: Span) -> dict[int, Total]:
        rows = self._database.execute(
            "SELECT subject, sum(times), sum(bytes), sum(steps), min(quarter), max(quarter) "
            f"FROM tallies WHERE {_WITHIN} GROUP BY subject",
            *(json.dumps(list(subjects)), *span.quarters),
        )
        return {
            subject: Total(times, size, steps, first * _QUARTER, last * _QUARTER)
            for subject, times, size, steps, first, last in rows
        }

    def entries(
        self, subjects: Mapping[int, Subject], span: Span, before: int
    ) -> Iterator[tuple[dict[str, Any], Disclosed]]:
        """The entries behind the totals whose numbers are below `before`, the latest first."""
        wanted, within = set(subjects.values()), (json.dumps(list(subjects)), *span.quarters)
        query = (
            f"SELECT first, min(last + 1, ?) AS stop FROM tallies WHERE {_WITHIN} AND first < ? ORDER BY 2 DESC LIMIT ?"
        )
        while stretches := self._database.execute(query, before, *within, before, _AT_ONCE):
            for first, stop in stretches:
                while first < (stop := min(stop, before)):
                    before = max(first, stop - _AT_ONCE)
                    for entry in reversed(list(self._audit.between(range(before, stop), EVENTS))):
                        what = disclosed(entry)
                        if what and what.subject in wanted and span.start <= what.moment < span.end:
                            yield entry, what

    def step_cost(self, noise: float, rate: float) -> "Array":
        """Kept, since each takes up to a twentieth of a second to work out, and any run may have its own."""
        import numpy as np  # A consumer does without until a round is private.

        from fedmq.shared.privacy.dp import accounting

        if stored := self._database.execute("SELECT cost FROM step_costs WHERE (noise, rate) = (?, ?)", noise, rate):
            return np.frombuffer(stored[0]["cost"], "<f8")
        cost = accounting.one_step(noise, rate).astype("<f8")
        with self._database.transaction(durable=False):
            self._database.execute("REPLACE INTO step_costs VALUES (?, ?, ?)", noise, rate, cost.tobytes())
        return cost

    def _counted(self) -> int:
        return self._database.setting(_COUNTED) or 0

    def _add(self, entries: Iterator[dict[str, Any]]) -> None:
        groups: dict[Subject, dict[int, list[tuple[int, Disclosed]]]] = {}
        for entry in entries:
            if what := disclosed(entry):
                quarters = groups.setdefault(what.subject, {})
                quarters.setdefault(int(what.moment // _QUARTER), []).append((entry["number"], what))
        for subject, quarters in groups.items():
            number = self._number_of(subject)
            for quarter, group in quarters.items():
                sizes = [what.bytes for _, what in group if what.bytes is not None]
                self._database.execute(
                    "INSERT INTO tallies VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (subject, quarter) DO UPDATE SET "
                    "times = times + excluded.times, steps = steps + excluded.steps, last = excluded.last, "
                    "bytes = coalesce(bytes + excluded.bytes, bytes, excluded.bytes)",
                    *(number, quarter, sum(what.times for _, what in group), sum(sizes) if sizes else None),
                    *(sum(what.steps for _, what in group), group[0][0], group[-1][0]),
                )

    def _number_of(self, subject: Subject) -> int:
        description = json.dumps(dataclasses.asdict(subject))
        self._database.execute("INSERT OR IGNORE INTO subjects (description) VALUES (?)", description)
        return self._database.execute("SELECT id FROM subjects WHERE description = ?", description)[0][0]
