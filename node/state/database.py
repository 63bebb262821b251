"""The node's SQLite database, shared by the running node and the owner's commands.

One database holds jobs, approvals, datasets and the audit log, so a decision and its audit entry commit together.
It is made once in a home's life: a new one would forget what was spent and what has left. Its SQL is that of SQLite
3.34, which RHEL 9 has.
"""

import errno
import os
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from fedmq.shared import files
from fedmq.shared.errors import ConfigError

FORMAT = 2
SINCE_FORMAT_2 = """
CREATE TABLE selections (
    researcher TEXT NOT NULL, dataset TEXT NOT NULL, selection BLOB NOT NULL, pooled_over TEXT NOT NULL,
    PRIMARY KEY (researcher, dataset, selection, pooled_over));
CREATE TABLE studies (
    id TEXT PRIMARY KEY, researcher TEXT NOT NULL, dataset TEXT NOT NULL, terms TEXT NOT NULL, asked REAL NOT NULL,
    status TEXT NOT NULL, reason TEXT NOT NULL DEFAULT '', decided_by TEXT, until REAL);
CREATE TABLE study_uses (study TEXT NOT NULL, kind TEXT NOT NULL, text TEXT NOT NULL, UNIQUE (study, kind, text));
CREATE TABLE models (
    name TEXT PRIMARY KEY, researcher TEXT NOT NULL, request BLOB NOT NULL, attempt INTEGER NOT NULL,
    digest TEXT NOT NULL, size INTEGER NOT NULL, received REAL NOT NULL, dataset TEXT, reading TEXT NOT NULL,
    removed REAL NOT NULL);
CREATE TABLE openings (
    dataset TEXT NOT NULL, researcher TEXT NOT NULL, use TEXT NOT NULL, person TEXT NOT NULL,
    PRIMARY KEY (dataset, researcher, use));
CREATE TABLE users (
    name TEXT PRIMARY KEY COLLATE NOCASE, role TEXT NOT NULL, password_hash TEXT NOT NULL, added REAL NOT NULL);
CREATE TABLE subjects (id INTEGER PRIMARY KEY AUTOINCREMENT, description TEXT NOT NULL UNIQUE);
CREATE TABLE step_costs (noise REAL NOT NULL, rate REAL NOT NULL, cost BLOB NOT NULL, PRIMARY KEY (noise, rate));
CREATE TABLE tallies (
    subject INTEGER NOT NULL, quarter INTEGER NOT NULL, times INTEGER NOT NULL, bytes INTEGER, steps INTEGER NOT NULL,
    first INTEGER NOT NULL, last INTEGER NOT NULL, PRIMARY KEY (subject, quarter)) WITHOUT ROWID"""
EVENT_OF_ENTRY = "(CASE WHEN json_valid(entry) THEN json_extract(entry, '$.event') ELSE 'damaged' END)"
AUDIT_INDEX = f"CREATE INDEX audit_events ON audit ({EVENT_OF_ENTRY})"
_SCHEMA = f"""{SINCE_FORMAT_2};
CREATE TABLE settings (name TEXT PRIMARY KEY, value);
CREATE TABLE datasets (name TEXT PRIMARY KEY, description TEXT NOT NULL);
CREATE TABLE plans (hash TEXT PRIMARY KEY, source TEXT NOT NULL, shown TEXT);
CREATE TABLE approvals (
    hash TEXT NOT NULL REFERENCES plans, researcher TEXT NOT NULL, dataset TEXT NOT NULL,
    assets TEXT NOT NULL, asked REAL NOT NULL, status TEXT NOT NULL,
    reason TEXT NOT NULL DEFAULT '', decided_by TEXT, approved REAL, until REAL,
    allowed TEXT NOT NULL DEFAULT '[]', model_bytes INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (hash, researcher, dataset));
CREATE TABLE runs (
    researcher TEXT NOT NULL, run TEXT NOT NULL, mark INTEGER NOT NULL, threads INTEGER NOT NULL,
    cancelled INTEGER NOT NULL DEFAULT 0, seen REAL NOT NULL,
    quiet REAL NOT NULL DEFAULT 0, stopped INTEGER NOT NULL DEFAULT 0,
    plan TEXT NOT NULL DEFAULT '', dataset TEXT NOT NULL DEFAULT '',
    PRIMARY KEY (researcher, run));
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    researcher TEXT NOT NULL, run TEXT NOT NULL, round INTEGER NOT NULL, step TEXT NOT NULL,
    digest TEXT NOT NULL, attempt INTEGER NOT NULL, reply_to TEXT NOT NULL, received REAL NOT NULL,
    request BLOB NOT NULL, blobs TEXT NOT NULL, reply BLOB, charged INTEGER NOT NULL DEFAULT 0,
    cancelled INTEGER NOT NULL DEFAULT 0, lapsed INTEGER NOT NULL DEFAULT 0,
    UNIQUE (researcher, run, round, step));
CREATE TABLE releases (
    id INTEGER PRIMARY KEY AUTOINCREMENT, researcher TEXT NOT NULL, token TEXT NOT NULL UNIQUE, object INTEGER NOT NULL,
    reason TEXT NOT NULL, value TEXT NOT NULL, operations TEXT NOT NULL, poisoned INTEGER NOT NULL, asked REAL NOT NULL,
    status TEXT NOT NULL, answer TEXT NOT NULL DEFAULT '', decided_by TEXT, datasets TEXT NOT NULL DEFAULT '[]',
    cautions TEXT NOT NULL DEFAULT '[]', is_kept INTEGER NOT NULL DEFAULT 0);
CREATE TABLE ledgers (
    id INTEGER PRIMARY KEY, epsilon REAL NOT NULL, delta REAL NOT NULL, spent TEXT NOT NULL,
    held INTEGER NOT NULL DEFAULT 0);
CREATE TABLE aliases (alias TEXT NOT NULL, ledger INTEGER NOT NULL REFERENCES ledgers, PRIMARY KEY (alias, ledger));
CREATE TABLE audit (number INTEGER PRIMARY KEY, entry TEXT NOT NULL, link TEXT NOT NULL);
{AUDIT_INDEX}
"""
FILE = "node.sqlite"
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
_OF_THE_DISK = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_READONLY")


class DatabaseLost(ConfigError):
    def __init__(self, path: Path, how: str) -> None:
        super().__init__(
            f"The node's database {path} {how}. It holds the privacy ledger, the approvals and the audit log, so the "
            "node does nothing without it. Restore the home from a backup. If there is none, make a new home, as "
            "after lost keys, and give each dataset only the budget that it had left."
        )


class Database:
    """Thread-safe. A transaction may be opened inside another, and then is part of it.

    Only with `create` may there be none yet. `on_loss` is told when it turns out to be damaged.
    """

    def __init__(self, home: Path, create: bool) -> None:
        self._path, self._lock, self._own_changes = home / FILE, threading.RLock(), 0
        self.on_loss: Callable[[DatabaseLost], None] = lambda error: None
        if create and not self._path.exists():
            self._path.touch(0o600)
        if not self._path.exists():
            raise DatabaseLost(self._path, "is missing")
        if not create and not self._path.stat().st_size:  # SQLite would delete its write-ahead log.
            raise DatabaseLost(self._path, "is empty")
        self._inode = self._path.stat().st_ino
        try:
            self._db = sqlite3.connect(self._path, timeout=60, isolation_level=None, check_same_thread=False)
        except sqlite3.OperationalError as error:
            raise ConfigError(f"Cannot open {self._path}: {error}.") from None
        self._db.row_factory = sqlite3.Row
        self.execute("PRAGMA journal_mode = WAL")
        self.execute("PRAGMA synchronous = FULL")
        self.execute("PRAGMA secure_delete = ON")  # A value that was shown for a release is a patient's.
        files.check_version(self.format(), FORMAT, str(self._path))
        if not self.format() and not create:
            raise DatabaseLost(self._path, "is empty")
        if not self.format():
            with self.transaction():
                if not self.format():  # Another process may have been quicker.
                    for statement in _SCHEMA.split(";"):
                        self.execute(statement)
                    self.execute(f"PRAGMA user_version = {FORMAT}")

    def format(self) -> int:
        """Below `FORMAT`, the database needs `migrations` before anything else reads it."""
        return self.execute("PRAGMA user_version")[0][0]

    def execute(self, sql: str, *values: object) -> list[sqlite3.Row]:
        with self._lock:
            try:
                return self._db.execute(sql, values).fetchall()
            except sqlite3.DatabaseError as error:
                name = getattr(error, "sqlite_errorname", "")  # Python's own errors have none.
                if name.startswith(_DAMAGE):
                    self._lose(f"is damaged ({error})")
                if name.startswith(_OF_THE_DISK):
                    # A full or failing disk is then one kind of error, whether a file or the database met it.
                    if not shutil.disk_usage(self._path.parent).free:
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._path)) from error
                    raise OSError(errno.EIO, str(error), str(self._path)) from error
                raise

    def require_whole(self, with_audit_log: bool) -> None:
        """Read every page. Without the audit log, which grows for years, only its two ends are read."""
        self.require_in_place()
        for (table,) in self.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
            if (with_audit_log or table != "audit") and self.execute(f"PRAGMA quick_check({table})")[0][0] != "ok":
                self._lose(f"is damaged, in its table {table}")
        self.execute("SELECT (SELECT min(number) FROM audit), (SELECT max(number) FROM audit)")

    def require_in_place(self) -> None:
        """SQLite would go on writing to a file that was deleted or replaced, and all of that would be lost."""
        if not self._path.exists() or self._path.stat().st_ino != self._inode:
            self._lose("was deleted or replaced while it was in use")

    def _lose(self, how: str) -> NoReturn:
        self.on_loss(error := DatabaseLost(self._path, how))
        raise error from None

    @contextmanager
    def transaction(self, durable: bool = True) -> Iterator[None]:
        """One that is not `durable` outlives the process, but reaches the disk only with the next one that is."""
        with self._lock:
            if self._db.in_transaction:
                yield
                return
            try:
                if not durable:
                    self.execute("PRAGMA synchronous = NORMAL")
                self.require_in_place()
                self.execute("BEGIN IMMEDIATE")
                yield
                self.execute("COMMIT")
            except BaseException:
                self._db.rollback()
                raise
            finally:
                if not durable:
                    self.execute("PRAGMA synchronous = FULL")

    def drop_old_pages(self) -> None:
        """The write-ahead log still has what was deleted. Call this outside of a transaction."""
        with suppress(OSError):  # On a full disk. The change itself is made, and the next checkpoint drops them.
            self.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def version(self) -> int:
        """It changes whenever another connection, such as an owner's command, has changed the database."""
        return self.execute("PRAGMA data_version")[0][0] + self._own_changes

    def raise_version(self) -> None:
        """For a change by this connection that its caches must notice."""
        self._own_changes += 1

    def setting(self, name: str) -> Any:
        rows = self.execute("SELECT value FROM settings WHERE name = ?", name)
        return rows[0]["value"] if rows else None

    def set(self, name: str, value: object) -> None:
        self.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", name, value)

    def close(self) -> None:
        with self._lock:
            self._db.close()
