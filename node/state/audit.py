"""The record of every request, decision and release, in a chain that shows tampering.

Each entry's link is an HMAC of the entry, its number and the link before it. The head of the chain is kept apart
under an HMAC of its own, so that removing the last entries shows too. The key derives from the node's signing key:
whoever can write the database but not read the keys cannot mend the chain after changing it.
"""

import csv
import hmac
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from fedmq.node.state.database import Database
from fedmq.shared.errors import ConfigError
from fedmq.shared.text import visible
from fedmq.shared.trust.keys import Keys

FIRST_EVENT = "node created"
_PAGE = 5000
_COLUMNS = (
    "number",
    "time",
    "event",
    "researcher",
    "by",
    "command",
    "dataset",
    "study",
    "plan",
    "run",
    "round",
    "bytes",
    "reason",
)


class AuditLog:
    def __init__(self, database: Database, keys: Keys) -> None:
        self._database = database
        self._key = hmac.digest(keys.signing.private_bytes_raw(), b"fedmq audit log", "sha256")
        self.recorded = Counter[str]()  # by this process, for its metrics

    def record(self, event: str, **details: object) -> None:
        entry = json.dumps({"time": datetime.now(UTC).isoformat(timespec="seconds"), "event": event, **details})
        with self._database.transaction():
            # Carrying on from the head, not from the last row, keeps a removed tail visible for good.
            number, previous, _ = self._head()
            number = max(number, self._database.execute("SELECT max(number) FROM audit")[0][0] or 0) + 1
            link = self._mac(previous, number, entry)
            self._database.execute("INSERT INTO audit VALUES (?, ?, ?)", number, entry, link)
            self._database.set("audit head", json.dumps([number, link, self._mac("head", number, link)]))
        self.recorded[event] += 1

    def events(self) -> list[str]:
        query = "SELECT DISTINCT json_extract(entry, '$.event') FROM audit WHERE json_valid(entry) ORDER BY 1"
        return [row[0] for row in self._database.execute(query)]

    def entries(self, last: int | None = None) -> Iterator[dict[str, Any]]:
        for number, entry, _ in self._rows(after=max(0, self._head()[0] - last) if last else 0):
            try:
                yield {"number": number, **json.loads(entry)}
            except (ValueError, TypeError):
                yield {"number": number, "time": "", "event": "damaged"}

    def verify(self) -> tuple[int, str]:
        """The number of entries and the last link, or an error that says where the chain breaks."""
        count, link = 0, ""
        with self._database.transaction():
            for number, entry, stored in self._rows(after=-1):
                count += 1
                if number != count:
                    raise ConfigError(f"The audit log is broken: entry {count} was removed.")
                if number == 1 and FIRST_EVENT not in entry:
                    raise ConfigError("The audit log is broken: all of its earlier entries were removed.")
                link = self._mac(link, number, entry)
                if link != stored:
                    raise ConfigError(f"The audit log is broken: entry {number} was edited, moved or inserted.")
            if self._head() != (count, link, self._mac("head", count, link)):
                raise ConfigError(f"The audit log is broken: entries after number {count} were removed.")
        return count, link

    def _rows(self, after: int) -> Iterator[tuple[int, str, str]]:
        while rows := self._database.execute("SELECT * FROM audit WHERE number > ? ORDER BY 1 LIMIT ?", after, _PAGE):
            yield from map(tuple, rows)
            after = rows[-1]["number"]

    def _head(self) -> tuple[int, str, str]:
        """An absent or unreadable head counts as that of an empty log, and matches no log that has entries."""
        try:
            number, link, seal = json.loads(self._database.setting("audit head"))
            if seal == self._mac("head", number, link):
                return number, link, seal
        except (ValueError, TypeError):
            pass
        return 0, "", ""

    def _mac(self, *parts: object) -> str:
        return hmac.digest(self._key, "\n".join(map(str, parts)).encode(), "sha256").hex()


def matching(entries: Iterable[dict[str, Any]], event: str, text: str) -> Iterator[dict[str, Any]]:
    wanted = text.strip().casefold()
    for entry in entries:
        if event in ("", entry["event"]) and wanted in " ".join(map(str, entry.values())).casefold():
            yield entry


def as_csv(entries: Iterable[dict[str, object]]) -> Iterator[str]:
    """For a spreadsheet, with the mark by which Excel knows UTF-8."""
    yield "\ufeff" + _line([*_COLUMNS, "details"])
    for entry in entries:
        rest = {key: value for key, value in entry.items() if key not in _COLUMNS}
        yield _line([*(entry.get(key, "") for key in _COLUMNS), json.dumps(rest) if rest else ""])


def _line(cells: list[object]) -> str:
    """A spreadsheet runs a cell that starts like a formula, and in some countries starts a cell after a semicolon."""
    inert = [re.sub(r'(^|;)(?=[\s"]*[=+@-])', r"\1'", visible(str(cell))) for cell in cells]
    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(inert)
    return line.getvalue()
