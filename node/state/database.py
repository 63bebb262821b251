"""The node's SQLite database, shared by the running node and the owner's commands.

One database holds jobs, approvals, datasets and the audit log, so a decision and its audit entry commit together.
"""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedmq.shared import files
from fedmq.shared.errors import ConfigError

FORMAT = 2
SELECTIONS = """
CREATE TABLE selections (
    researcher TEXT NOT NULL, dataset TEXT NOT NULL, selection BLOB NOT NULL, pooled_over TEXT NOT NULL,
    PRIMARY KEY (researcher, dataset, selection, pooled_over))"""
STUDIES = """
CREATE TABLE studies (
    id TEXT PRIMARY KEY, researcher TEXT NOT NULL, dataset TEXT NOT NULL, terms TEXT NOT NULL, asked REAL NOT NULL,
    status TEXT NOT NULL, reason TEXT NOT NULL DEFAULT '', decided_by TEXT, until REAL)"""
MODELS = """
CREATE TABLE models (
    name TEXT PRIMARY KEY, researcher TEXT NOT NULL, request BLOB NOT NULL, attempt INTEGER NOT NULL,
    digest TEXT NOT NULL, size INTEGER NOT NULL, received REAL NOT NULL, dataset TEXT, reading TEXT NOT NULL,
    removed REAL NOT NULL)"""
_SCHEMA = f"""{SELECTIONS};{STUDIES};{MODELS};
CREATE TABLE settings (name TEXT PRIMARY KEY, value);
CREATE TABLE datasets (name TEXT PRIMARY KEY, description TEXT NOT NULL);
CREATE TABLE plans (hash TEXT PRIMARY KEY, source TEXT NOT NULL, shown TEXT);
CREATE TABLE approvals (
    hash TEXT NOT NULL REFERENCES plans, researcher TEXT NOT NULL, dataset TEXT NOT NULL,
    assets TEXT NOT NULL, asked REAL NOT NULL, status TEXT NOT NULL,
    reason TEXT NOT NULL DEFAULT '', decided_by TEXT, approved REAL, until REAL,
    PRIMARY KEY (hash, researcher, dataset));
CREATE TABLE runs (
    researcher TEXT NOT NULL, run TEXT NOT NULL, mark INTEGER NOT NULL, threads INTEGER NOT NULL,
    cancelled INTEGER NOT NULL DEFAULT 0, seen REAL NOT NULL,
    PRIMARY KEY (researcher, run));
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    researcher TEXT NOT NULL, run TEXT NOT NULL, round INTEGER NOT NULL, step TEXT NOT NULL,
    digest TEXT NOT NULL, attempt INTEGER NOT NULL, reply_to TEXT NOT NULL, received REAL NOT NULL,
    request BLOB NOT NULL, blobs TEXT NOT NULL, reply BLOB, charged INTEGER NOT NULL DEFAULT 0,
    cancelled INTEGER NOT NULL DEFAULT 0,
    UNIQUE (researcher, run, round, step));
CREATE TABLE releases (
    id INTEGER PRIMARY KEY AUTOINCREMENT, researcher TEXT NOT NULL, token TEXT NOT NULL UNIQUE, object INTEGER NOT NULL,
    reason TEXT NOT NULL, value TEXT NOT NULL, operations TEXT NOT NULL, poisoned INTEGER NOT NULL, asked REAL NOT NULL,
    status TEXT NOT NULL, answer TEXT NOT NULL DEFAULT '', decided_by TEXT);
CREATE TABLE ledgers (id INTEGER PRIMARY KEY, epsilon REAL NOT NULL, delta REAL NOT NULL, spent TEXT NOT NULL);
CREATE TABLE aliases (alias TEXT NOT NULL, ledger INTEGER NOT NULL REFERENCES ledgers, PRIMARY KEY (alias, ledger));
CREATE TABLE audit (number INTEGER PRIMARY KEY, entry TEXT NOT NULL, link TEXT NOT NULL);
"""


class Database:
    """Thread-safe. A transaction may be opened inside another, and then is part of it."""

    def __init__(self, home: Path) -> None:
        path = home / "node.sqlite"
        if not path.exists():
            path.touch(0o600)
        self._lock = threading.RLock()
        self._db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
        self._db.row_factory = sqlite3.Row
        try:
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = FULL")
            files.check_version(self.format(), FORMAT, str(path))
        except sqlite3.DatabaseError as error:
            raise ConfigError(f"Cannot open {path}: {error}.") from None
        if not self.format():
            with self.transaction():
                if not self.format():  # Another process may have been quicker.
                    for statement in _SCHEMA.split(";"):
                        self._db.execute(statement)
                    self._db.execute(f"PRAGMA user_version = {FORMAT}")

    def format(self) -> int:
        """Below `FORMAT`, the database needs `migrations` before anything else reads it."""
        return self._db.execute("PRAGMA user_version").fetchone()[0]

    def execute(self, sql: str, *values: object) -> list[sqlite3.Row]:
        with self._lock:
            try:
                return self._db.execute(sql, values).fetchall()
            except sqlite3.OperationalError as error:
                # A full or failing disk is then one kind of error, whether a file or the database met it.
                if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_BUSY")):
                    raise OSError(None, str(error)) from error
                raise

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
                self.execute("BEGIN IMMEDIATE")
                yield
                self.execute("COMMIT")
            except BaseException:
                self._db.rollback()
                raise
            finally:
                if not durable:
                    self.execute("PRAGMA synchronous = FULL")

    def version(self) -> int:
        """It changes whenever another connection, such as an owner's command, has changed the database."""
        return self.execute("PRAGMA data_version")[0][0]

    def setting(self, name: str) -> Any:
        rows = self.execute("SELECT value FROM settings WHERE name = ?", name)
        return rows[0]["value"] if rows else None

    def set(self, name: str, value: object) -> None:
        self.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", name, value)

    def close(self) -> None:
        with self._lock:
            self._db.close()
