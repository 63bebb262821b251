"""Brings a node's database, and the snapshots that it names, from an earlier format to today's.

It happens once, when the home is opened, in one transaction. A migration may tighten what an owner allows, and never
loosens it. Values come from the stored snapshots and are not read anew, so a run goes on with the rows that it had.
"""

import dataclasses
import json
import secrets
from pathlib import Path
from typing import Any

import numpy as np

from fedmq.node.datasets import identifying, offering, readers, snapshots
from fedmq.node.datasets.pseudonyms import Pseudonyms
from fedmq.node.state.catalog import Origin, files_of
from fedmq.node.state.database import FORMAT, SELECTIONS, Database
from fedmq.node.state.reading import Reading
from fedmq.shared import files
from fedmq.shared.data import split
from fedmq.shared.data.spelling import key
from fedmq.shared.data.table import Table
from fedmq.shared.errors import ConfigError, FedmqError


def migrate(database: Database, home: Path, lock: Path) -> None:
    folder = home / "datasets"
    with database.transaction():
        if database.format() == FORMAT:  # Another process was quicker.
            return
        if files.is_locked(lock):
            raise ConfigError(f"An earlier fedmq is still running the node in {home}. Stop it, and try again.")
        before = _entries(database)
        try:
            for number in range(database.format(), FORMAT):
                _FROM_FORMAT[number](database, folder)
        except BaseException:
            _delete(folder, {path.name for path in folder.glob("*")} - before)
            raise
        database.execute(f"PRAGMA user_version = {FORMAT}")
        replaced = {path.name for path in folder.glob("*")} - _entries(database)
    _delete(folder, replaced)


def _entries(database: Database) -> set[str]:
    """What the database names in the folder of snapshots. Anything else is left from an attempt, or was replaced."""
    names = [json.loads(row["description"])["snapshot"] for row in database.execute("SELECT * FROM datasets")]
    return {*names, *(files_of(Path(name)).name for name in names)}


def _delete(folder: Path, names: set[str]) -> None:
    for name in names:
        snapshots.delete(folder / name.removesuffix(".files"))


def _from_1(database: Database, folder: Path) -> None:
    database.execute("ALTER TABLE plans ADD COLUMN shown TEXT")
    database.execute("ALTER TABLE jobs ADD COLUMN charged INTEGER NOT NULL DEFAULT 0")
    _charge_reservations(database)
    database.execute("ALTER TABLE jobs ADD COLUMN cancelled INTEGER NOT NULL DEFAULT 0")
    # These are of another protocol. Each researcher asks again, from the same state.
    database.execute("DELETE FROM jobs")
    database.execute(SELECTIONS)
    for row in database.execute("SELECT * FROM datasets"):
        description = _with_patients(json.loads(row["description"]), database, folder)
        database.execute("UPDATE datasets SET description = ? WHERE name = ?", json.dumps(description), row["name"])


def _charge_reservations(database: Database) -> None:
    """Format 1 held a job's cost while its plan ran, and charged it only with the reply."""
    for held in database.execute("SELECT * FROM reservations WHERE job IN (SELECT id FROM jobs WHERE reply IS NULL)"):
        [[spent]] = database.execute("SELECT spent FROM ledgers WHERE id = ?", held["ledger"])
        total = np.array(json.loads(spent)) + np.array(json.loads(held["cost"]))
        database.execute("UPDATE ledgers SET spent = ? WHERE id = ?", json.dumps(total.tolist()), held["ledger"])
    database.execute("DROP TABLE reservations")


def _with_patients(description: dict[str, Any], database: Database, folder: Path) -> dict[str, Any]:
    """A dataset with its open questions, its pseudonyms and its own folder of files, in a new snapshot."""
    name, reading = description["name"], Reading(**description["reading"])
    origin = description["origin"] and Origin(**description["origin"])
    table, snapshot = snapshots.load(folder / description["snapshot"]), folder / f"{name}.{secrets.token_hex(4)}"
    names = Pseudonyms.of(database, name)
    if table.identifier and key(reading.name_in_file(table.identifier)) in map(key, reading.hide):
        # It was numbered in the order of the rows.
        renamed = Pseudonyms(secrets.token_bytes(32)).column(table.columns[table.identifier])
        table = dataclasses.replace(table, columns=table.columns | {table.identifier: renamed})
    if table.paths and origin.change():
        origin = dataclasses.replace(origin, size=-1, sha256="")  # Should it come back, it still needs an update.
    elif table.paths:
        table = snapshots.with_files(snapshot, table, Path(origin.path), names, hiding=bool(reading.hide))
    unsettled = identifying.unsettled(table, reading)
    table = dataclasses.replace(table, unsettled=unsettled)
    if (again := _read_again(origin, reading, names) if not table.paths else None) and again.rows == table.rows:
        table = dataclasses.replace(table, is_whole_file=again.is_whole_file, patients=again.patients)
    snapshots.save(snapshot, table)
    return description | {
        "snapshot": snapshot.name,
        "origin": origin and vars(origin),
        "patients": split.count_patients(table),
        "unsettled": unsettled,
        "is_whole_file": table.is_whole_file,
    }


def _read_again(origin: Origin | None, reading: Reading, names: Pseudonyms) -> Table | None:
    """Only the file can tell whether it holds more than the snapshot, and what the hidden columns say of patients."""
    if not origin or origin.change():
        return None
    try:
        return offering.as_offered(readers.read(Path(origin.path), reading), reading, names, [])
    except FedmqError:
        return None


_FROM_FORMAT = {1: _from_1}
