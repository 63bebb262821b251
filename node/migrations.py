"""Brings a node's database, and the snapshots that it names, from an earlier format to today's.

It happens once, when the home is opened, in one transaction. A migration may tighten what an owner allows, and never
loosens it. Values come from the stored snapshots, so a run goes on with the rows that it had. A dataset whose file now
reads differently waits for its owner.
"""

import dataclasses
import json
import secrets
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedmq.node.datasets import bare_images, differences, identifying, offering, readers, scan_files, snapshots
from fedmq.node.datasets.pseudonyms import Pseudonyms
from fedmq.node.datasets.sources import images
from fedmq.node.state.catalog import Origin, digest_of
from fedmq.node.state.database import AUDIT_INDEX, EVENT_OF_ENTRY, FORMAT, SINCE_FORMAT_2, Database
from fedmq.node.state.openings import Openings
from fedmq.node.state.reading import Reading
from fedmq.node.state.runs import Runs
from fedmq.shared import files
from fedmq.shared.data import split
from fedmq.shared.data.spelling import name_key
from fedmq.shared.data.table import IMAGES, Table
from fedmq.shared.errors import ConfigError, FedmqError
from fedmq.shared.serde import bundle


def migrate(database: Database, home: Path, lock: Path) -> None:
    folder = home / "datasets"
    with database.transaction():
        if database.format() == FORMAT:  # Another process was quicker.
            return
        if files.is_locked(lock):
            raise ConfigError(f"An earlier fedmq is still running the node in {home}. Stop it, and try again.")
        before = _snapshots(database)
        try:
            for number in range(database.format(), FORMAT):
                _FROM_FORMAT[number](database, folder)
        except BaseException:
            snapshots.delete_others(folder, before)
            raise
        database.execute(f"PRAGMA user_version = {FORMAT}")
    with files.locked(home):  # as when a dataset is added, whose snapshot must not be taken for a replaced one
        snapshots.delete_others(folder, _snapshots(database))


def _snapshots(database: Database) -> list[str]:
    return [json.loads(row["description"])["snapshot"] for row in database.execute("SELECT * FROM datasets")]


def _from_1(database: Database, folder: Path) -> None:
    bundle.add_checksums(folder)
    bundle.add_checksums(folder.with_name("runs"))
    database.execute("ALTER TABLE plans ADD COLUMN shown TEXT")
    database.execute("ALTER TABLE jobs ADD COLUMN charged INTEGER NOT NULL DEFAULT 0")
    _charge_reservations(database)
    database.execute("ALTER TABLE jobs ADD COLUMN cancelled INTEGER NOT NULL DEFAULT 0")
    database.execute("ALTER TABLE runs ADD COLUMN quiet REAL NOT NULL DEFAULT 0")
    database.execute("ALTER TABLE runs ADD COLUMN stopped INTEGER NOT NULL DEFAULT 0")
    database.execute("ALTER TABLE jobs ADD COLUMN lapsed INTEGER NOT NULL DEFAULT 0")
    database.execute("ALTER TABLE ledgers ADD COLUMN held INTEGER NOT NULL DEFAULT 0")
    database.execute(AUDIT_INDEX)
    # These are of another protocol. Each researcher asks again, from the same state.
    database.execute("DELETE FROM jobs")
    for statement in SINCE_FORMAT_2.split(";"):
        database.execute(statement)
    _add_grounds(database)
    for row in database.execute("SELECT * FROM datasets"):
        description = _with_patients(json.loads(row["description"]), database, folder)
        database.execute("UPDATE datasets SET description = ? WHERE name = ?", json.dumps(description), row["name"])


def _add_grounds(database: Database) -> None:
    """What each decision and each run was about. The audit log has most of that."""
    database.execute("ALTER TABLE approvals ADD COLUMN allowed TEXT NOT NULL DEFAULT '[]'")
    database.execute("ALTER TABLE approvals ADD COLUMN model_bytes INTEGER NOT NULL DEFAULT 0")
    database.execute("UPDATE approvals SET allowed = assets WHERE status = 'approved'")
    database.execute("ALTER TABLE releases ADD COLUMN datasets TEXT NOT NULL DEFAULT '[]'")
    database.execute("ALTER TABLE releases ADD COLUMN cautions TEXT NOT NULL DEFAULT '[]'")
    database.execute("ALTER TABLE releases ADD COLUMN is_kept INTEGER NOT NULL DEFAULT 0")
    # Their objects ended with the node that had them.
    database.execute("UPDATE releases SET status = 'lapsed', value = '' WHERE status = 'pending'")
    database.execute("ALTER TABLE runs ADD COLUMN plan TEXT NOT NULL DEFAULT ''")
    database.execute("ALTER TABLE runs ADD COLUMN dataset TEXT NOT NULL DEFAULT ''")
    of_event = f"SELECT entry FROM audit WHERE {EVENT_OF_ENTRY} = ?"
    for (stored,) in database.execute(f"{of_event} ORDER BY number", "dataset added"):
        entry = json.loads(stored)
        Openings(database).note(entry["dataset"], {}, "")
        Openings(database).note(entry["dataset"], entry, entry["by"])
    one_round_of_each = (
        "json_extract(entry, '$.command') = 'train' GROUP BY json_extract(entry, '$.researcher', '$.run')"
    )
    for (stored,) in database.execute(f"{of_event} AND {one_round_of_each}", "request"):
        entry = json.loads(stored)
        Runs(database).note_work(entry["researcher"], entry["run"], entry["plan"], entry["dataset"])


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
    hidden = map(name_key, reading.hide)
    has_pseudonyms = table.identifier and name_key(reading.name_in_file(table.identifier)) in hidden
    again, changes = _read_again(origin, reading, names)
    if again:
        incomparable = [*table.paths, *([table.identifier] if has_pseudonyms else [])]
        changes = [*differences.in_outline(table, again), *differences.in_values(table, again, incomparable)]
        changes += _newly_turned(again)
    if has_pseudonyms:  # It was numbered in the order of the rows.
        renamed = Pseudonyms(secrets.token_bytes(32)).column(table.columns[table.identifier])
        table = dataclasses.replace(table, columns=table.columns | {table.identifier: renamed})
    if origin and origin.change():
        origin = dataclasses.replace(origin, size=-1, sha256="")  # Should it come back, it still needs an update.
    elif table.paths:
        table = scan_files.with_files(
            snapshot,
            table,
            Path(origin.path),
            names,
            hiding=bool(reading.hide),
            copy_image=bare_images.copy_if_readable,
        )
    unsettled = identifying.unsettled(table, reading)
    table = dataclasses.replace(table, unsettled=unsettled)
    if again and again.rows == table.rows:
        table = dataclasses.replace(
            table, is_whole_file=again.is_whole_file, patients=again.patients, orientation=again.orientation
        )
    snapshots.save(snapshot, table)
    return description | {
        "snapshot": snapshot.name,
        "digest": digest_of(snapshot),
        "origin": origin and vars(origin),
        "patients": split.count_patients(table),
        "unsettled": unsettled,
        "is_whole_file": table.is_whole_file,
        "orientation": table.orientation,
        "changes": changes,
        "shapes": table.shapes,
        "paths": table.paths,
    }


def _read_again(origin: Origin | None, reading: Reading, names: Pseudonyms) -> tuple[Table | None, list[str]]:
    """The table by today's rules, or else what those rules ask.

    Only the file can tell whether it holds more than the snapshot, and what the hidden columns say of patients.
    """
    if not origin or origin.change():
        return None, []
    try:
        return offering.as_offered(readers.read(Path(origin.path), reading), reading, names, []), []
    except FedmqError as error:
        return None, [f"It now needs an answer. {error}"]


def _newly_turned(table: Table) -> list[str]:
    """Format 1 turned only plain JPEG files upright."""
    turned = 0
    for path in table.columns[table.paths[0]].categories if table.data_type == IMAGES else ():
        with Image.open(path) as image:
            turned += image.format != "JPEG" and images.is_turned(image)
    return [f"{turned:,} of its images are now turned upright."] if turned else []


_FROM_FORMAT = {1: _from_1}
