"""The record of every request, decision and release, in a chain that shows tampering.

Each entry's link is an HMAC of the entry, its number and the link before it. The head of the chain is kept apart
under an HMAC of its own, so that removing the last entries shows too. The key derives from the node's signing key:
whoever can write the database but not read the keys cannot mend the chain after changing it.
"""

import hmac
import json
import re
import sqlite3
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from fedmq.node.state.database import EVENT_OF_ENTRY, Database
from fedmq.node.state.spreadsheet import spreadsheet
from fedmq.shared.errors import ConfigError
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
        key = hmac.digest(keys.signing.private_bytes_raw(), b"fedmq audit log", "sha256")
        self._keyed = hmac.new(key, digestmod="sha256")
        self.recorded = Counter[str]()  # by this process, for its metrics
        self.on_record: Callable[[str], None] = lambda event: None

    def record(self, event: str, **details: object) -> None:
        entry = json.dumps({"time": datetime.now(UTC).isoformat(timespec="seconds"), "event": event, **details})
        with self._database.transaction():
            # Carrying on from the head, not from the last row, keeps a removed tail visible for good.
            number, previous, _ = self._head()
            number = max(number, self.last_number()) + 1
            link = self._mac(previous, number, entry)
            self._database.execute("INSERT INTO audit VALUES (?, ?, ?)", number, entry, link)
            self._database.set("audit head", json.dumps([number, link, self._mac("head", number, link)]))
        self.recorded[event] += 1
        self.on_record(event)

    def events(self) -> list[str]:
        """The kinds that there are. Each is one look into the index."""
        found = [""]
        query = f"SELECT min({EVENT_OF_ENTRY}) FROM audit WHERE {EVENT_OF_ENTRY} > ?"
        while following := self._database.execute(query, found[-1])[0][0]:
            found.append(following)
        return found[1:]

    def entries(self, event: str = "", text: str = "") -> Iterator[dict[str, Any]]:
        """Those of this kind that contain this text, the oldest first."""
        for start in range(0, self.last_number() + 1, _PAGE):
            yield from self.between(range(start, start + _PAGE), [event] if event else [], text)

    def latest(self, most: int, event: str = "", text: str = "", among: range | None = None) -> list[dict[str, Any]]:
        """The last of `entries`, or of those `among` some numbers."""
        found: list[dict[str, Any]] = []
        among = range(self.last_number() + 1) if among is None else among
        for stop in range(among.stop, among.start, -_PAGE):
            found[:0] = self.between(range(max(among.start, stop - _PAGE), stop), [event] if event else [], text)
            if len(found) >= most:
                break
        return found[-most:]

    def of_rare(self, events: Sequence[str], **details: str) -> list[dict[str, Any]]:
        """All entries with these details, of events so rare that the whole log may be searched at once."""
        found = self.between(range(sys.maxsize), events, max(details.values(), key=len, default=""))
        return [entry for entry in found if details.items() <= entry.items()]

    def verify(self) -> tuple[int, str]:
        """The number of entries and the last link, or an error that says where the chain breaks.

        It takes the log as it is at the start, so a running node goes on meanwhile.
        """
        with self._database.transaction():
            head, last = self._head(), self.last_number()
        count, link = 0, ""
        for number, entry, stored in self._rows(last):
            count += 1
            if number != count:
                raise ConfigError(f"The audit log is broken: entry {count} was removed.")
            if number == 1 and FIRST_EVENT not in entry:
                raise ConfigError("The audit log is broken: all of its earlier entries were removed.")
            if (link := self._mac(link, number, entry)) != stored:
                raise ConfigError(f"The audit log is broken: entry {number} was edited, moved or inserted.")
        if head != (count, link, self._mac("head", count, link)):
            raise ConfigError(f"The audit log is broken: entries after number {count} were removed.")
        return count, link

    def last_number(self) -> int:
        return self._database.execute("SELECT max(number) FROM audit")[0][0] or 0

    def _rows(self, last: int) -> Iterator[sqlite3.Row]:
        after, query = -sys.maxsize, "SELECT * FROM audit WHERE number > ? AND number <= ? ORDER BY 1 LIMIT ?"
        while rows := self._database.execute(query, after, last, _PAGE):
            yield from rows
            after = rows[-1]["number"]

    def between(self, numbers: range, events: Sequence[str] = (), text: str = "") -> Iterator[dict[str, Any]]:
        """SQLite looks for the text's longest plain word, so that few entries have to be decoded."""
        wanted = text.strip().casefold()
        query, values = "SELECT number, entry FROM audit", list[object]()
        if events:
            query += f" INDEXED BY audit_events WHERE {EVENT_OF_ENTRY} IN ({', '.join('?' * len(events))}) AND"
        query += " number >= ? AND number < ?" if events else " WHERE number >= ? AND number < ?"
        values += [*events, numbers.start, numbers.stop]
        if word := max(re.findall("[a-z0-9]{1,100}", wanted), key=len, default=""):
            query += " AND (entry LIKE ? OR +number = ?)"
            values += [f"%{word}%", int(word) if word.isdecimal() and len(word) < 18 else None]
        for number, stored in self._database.execute(f"{query} ORDER BY 1", *values):
            try:
                entry = {"number": number, **json.loads(stored)}
            except (ValueError, TypeError):
                entry = {"number": number, "time": "", "event": "damaged"}
            if not wanted or wanted in " ".join(map(str, entry.values())).casefold():
                yield entry

    def _head(self) -> tuple[int, str, str]:
        """An absent or unreadable head counts as that of an empty log, and matches no log that has entries."""
        try:
            number, link, seal = json.loads(self._database.setting("audit head"))
            if seal == self._mac("head", number, link):
                return number, link, seal
        except (ValueError, TypeError):
            pass
        return 0, "", ""

    def _mac(self, previous: str, number: int, content: str) -> str:
        mac = self._keyed.copy()  # much quicker than keying it anew
        mac.update(f"{previous}\n{number}\n{content}".encode())
        return mac.hexdigest()


def as_csv(entries: Iterable[dict[str, object]]) -> Iterator[str]:
    rows = ({**entry, "details": _rest(entry)} for entry in entries)
    return spreadsheet([*_COLUMNS, "details"], rows)


def _rest(entry: Mapping[str, object]) -> str:
    rest = {key: value for key, value in entry.items() if key not in _COLUMNS}
    return json.dumps(rest) if rest else ""
