"""The models that researchers have delivered. Each is kept until the owner removes it.

    models/NAME/weights, assets   as they were sent
    models/NAME/state             this node's state after the model's round, if the model has local layers

A removed model leaves its row, so that a late copy of its delivery does not bring it back.
"""

import dataclasses
import hashlib
import json
import shutil
import sqlite3
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fedmq.node.state.database import Database
from fedmq.node.state.reading import Reading
from fedmq.shared import files
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Deliver, Parcel, Request, Setup
from fedmq.shared.text import listed

NO_DATASET = "(delivered models)"  # what a plan is approved for if it only scores. No dataset can have this name.


@dataclass(frozen=True)
class Model:
    """`researcher` is a login. `dataset` is the one that it was trained on here, if any, and was read by `reading`."""

    name: str
    researcher: str
    request: Request
    digest: str
    size: int
    received: float
    dataset: str | None
    reading: Reading

    @property
    def command(self) -> Deliver:
        assert isinstance(self.request.command, Deliver)
        return self.request.command

    @property
    def setup(self) -> Setup:
        assert self.request.setup
        return self.request.setup

    @property
    def sender(self) -> str:
        return self.researcher.partition(".")[0]


def digest(request: Request, parcels: Iterable[Parcel]) -> str:
    """Of all that decides a model's scores, which its card and the name of its run do not."""
    assert isinstance(request.command, Deliver) and request.setup
    command = dataclasses.replace(request.command, card="", run=request.command.run if request.command.local else "any")
    contents = repr(sorted((parcel.label, parcel.fingerprint) for parcel in parcels)).encode()
    return hashlib.sha256(codec.encode(command) + codec.encode(request.setup) + contents).hexdigest()


class Models:
    def __init__(self, database: Database, home: Path) -> None:
        self._database, self._folder = database, home / "models"

    def file(self, model: Model, label: str) -> Path:
        return self._folder / model.name / label

    def all(self) -> list[Model]:
        return list(map(_model, self._database.execute("SELECT * FROM models WHERE NOT removed ORDER BY name")))

    def find(self, name: str) -> Model | None:
        rows = self._database.execute("SELECT * FROM models WHERE name = ? AND NOT removed", name)
        return _model(rows[0]) if rows else None

    def get(self, name: str) -> Model:
        if model := self.find(name):
            return model
        raise ConfigError(f"There is no model {name!r}. This node has: {listed(one.name for one in self.all())}.")

    def size_of(self, researcher: str) -> int:
        query = "SELECT total(size) FROM models WHERE researcher = ? AND NOT removed"
        return int(self._database.execute(query, researcher)[0][0])

    def was_removed(self, name: str, researcher: str, attempt: int) -> bool:
        """Whether the owner has removed what this attempt delivers, or a later one's."""
        query = "SELECT 1 FROM models WHERE (name, researcher) = (?, ?) AND removed AND attempt >= ?"
        return bool(self._database.execute(query, name, researcher, attempt))

    def take_files(self, name: str, contents: Mapping[str, Path]) -> None:
        """Before its row is `put`. Whatever an interrupted delivery or removal has left of this name goes."""
        shutil.rmtree(folder := self._folder / name, ignore_errors=True)
        folder.mkdir(parents=True)
        for label, path in contents.items():
            with path.open("rb") as content, files.replacing(folder / label) as copy:
                shutil.copyfileobj(content, copy)
        files.sync_folder(self._folder)

    def put(self, model: Model) -> None:
        self._database.execute(
            "INSERT OR REPLACE INTO models VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 0)",
            *(model.name, model.researcher, codec.encode(model.request), model.request.attempt, model.digest),
            *(model.size, model.received, model.dataset, json.dumps(dataclasses.asdict(model.reading))),
        )

    def remove(self, name: str) -> None:
        """Inside the owner's transaction, which keeps a new delivery of this name from coming between."""
        self._database.execute("UPDATE models SET removed = ?, request = x'' WHERE name = ?", time.time(), name)
        shutil.rmtree(self._folder / name, ignore_errors=True)


def _model(row: sqlite3.Row) -> Model:
    return Model(
        **{key: row[key] for key in ("name", "researcher", "digest", "size", "received", "dataset")},
        request=codec.decode(Request, row["request"]),
        reading=Reading(**json.loads(row["reading"])),
    )
