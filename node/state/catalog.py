"""The datasets that a node offers.

Registering a file parses it once, into a snapshot in the node's home. Workers read only that, so a hidden column is
out of their reach, and a file that changes later cannot change a run unnoticed.
"""

import dataclasses
import hashlib
import json
import os
import stat
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from fedmq.node.state import slow_calls
from fedmq.node.state.database import Database
from fedmq.node.state.query import Query, database_file
from fedmq.node.state.reading import Reading
from fedmq.node.state.stale import fingerprint
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.serde.messages import Column, Folder, Listing
from fedmq.shared.text import listed

_LITTER = ("thumbs.db", "desktop.ini")
_TRUSTED_SECONDS = 86_400  # after which a snapshot is read through again, since a disk can rot without a write


@dataclass(frozen=True)
class Origin:
    """The file behind a snapshot, as it was then. Of a folder, `sha256` covers the files' names, sizes and times."""

    path: str
    size: int
    modified: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "Origin":
        if path.is_dir():
            listing = [(name, *_stamp(f"{path}/{name}")) for name in _visible_names(path)]
            return cls(str(path.resolve()), 0, 0, hashlib.sha256(json.dumps(listing).encode()).hexdigest())
        return cls(str(path), *_stamp(path), _hash(path, *_stamp(path), path.stat().st_ctime_ns))

    def change(self) -> str | None:
        """What has happened to it since, if anything."""
        try:
            status = Path(self.path).stat()
            if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
                return "changed"
            untouched = (status.st_size, status.st_mtime_ns) == (self.size, self.modified)
            return None if untouched or Origin.of(Path(self.path)).sha256 == self.sha256 else "changed"
        except OSError:
            return "been removed"


def visible_files(folder: Path) -> list[Path]:
    """Without what operating systems and editors leave lying about."""
    return [folder / name for name in _visible_names(folder)]


def _visible_names(folder: Path) -> list[str]:
    """Relative, and as plain text: every job lists its folder again, and a Path costs more than the file's status."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        kept = (name for name in names if not name.startswith((".", "~$")) and name.lower() not in _LITTER)
        within = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        found += [within + name for name in kept]
    return sorted(found, key=lambda name: name.split("/"))


def _stamp(path: Path | str) -> tuple[int, int]:
    status = os.stat(path)  # noqa: PTH116
    return status.st_size, status.st_mtime_ns


@lru_cache(256)
def _hash(path: Path, *stamp: int) -> str:
    """Remembered, or a file that was merely touched would be read again for every request."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Dataset:
    """`patients` counts the distinct identifiers, and each row that has none. `Table` and `Series` explain more.

    `changes` says how its file reads differently since an upgrade. Until the owner accepts that, nobody can use it.
    `digest` is that of its snapshot when it was written.
    """

    name: str
    tags: list[str]
    rows: int
    patients: int
    columns: dict[str, str]
    identifier: str | None
    snapshot: str
    reading: Reading
    origin: Origin | None  # None for a database, and for a simulation's DataFrame
    data_type: str
    notes: list[str]
    revision: int
    whole: Sequence[str] = ()
    unsettled: Mapping[str, str] = field(default_factory=dict)
    is_whole_file: bool = False
    query: Query | None = None
    descriptions: Mapping[str, str] = field(default_factory=dict)
    orientation: str = ""
    changes: Sequence[str] = ()
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    paths: Sequence[str] = ()
    digest: str = ""

    @property
    def listing(self) -> Listing:
        """What researchers may know of it."""
        return Listing(
            name=self.name,
            rows=self.rows,
            columns=tuple(
                Column(name, kind, self.descriptions.get(name, ""), tuple(self.shapes.get(name, ())))
                for name, kind in self.columns.items()
            ),
            identifier=self.identifier,
            data_type=self.data_type,
            whole=tuple(self.whole),
            unsettled=tuple(self.unsettled),
            orientation=self.orientation,
            revision=self.revision,
            files=tuple(self.paths),
            tags=tuple(self.tags),
        )

    @property
    def source(self) -> str | None:
        return self.origin.path if self.origin else str(self.query) if self.query else None

    @property
    def version(self) -> str:
        """Of what is read, and how."""
        return fingerprint(self.reading, self.source, self.revision)

    @property
    def private_files(self) -> list[str]:
        """What it was read from, and no worker may read."""
        if self.query:
            return list(filter(None, [database_file(self.query), self.query.password_file]))
        return [self.origin.path] if self.origin else []

    @property
    def has_files(self) -> bool:
        return self.data_type in ("images", "scans")

    def folders(self, snapshot: Path) -> tuple[Folder, ...]:
        """Where a worker finds the files of this snapshot of it, or of an extract."""
        return (Folder(self.name, str(files_of(snapshot))),) if self.has_files else ()

    def change_within(self, seconds: float) -> str | None:
        """What has happened to its file, for someone who cannot wait long."""
        try:
            return self._change(slow_calls.at_most(seconds))
        except TimeoutError:
            return f"not answered within {seconds:g} s"

    def _change(self, waited: Callable[[float], None]) -> str | None:
        return slow_calls.call(self.origin.path, self.origin.change, waited) if self.origin else None

    def require_unchanged(self, waited: Callable[[float], None]) -> None:
        """`waited` is that of a slow call."""
        if change := self._change(waited):
            raise DataError(
                f"The file behind the dataset {self.name!r} has {change} since it was registered. "
                f"Its owner accepts a change with `fedmq node dataset update {self.name}`."
            )


def files_of(snapshot: Path) -> Path:
    """The folder with a snapshot's images or scans."""
    return snapshot.with_name(f"{snapshot.name}.files")


def digest_of(snapshot: Path) -> str:
    """Of its table, and of each of its images or scans."""
    digest = hashlib.sha256()
    for path in (snapshot, *visible_files(files_of(snapshot))):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _stamp_of_snapshot(snapshot: Path) -> int:
    """Any write changes it. An image's ctime is left out, since that changes with every link to it."""
    folder = files_of(snapshot)
    images = [(name, _stamp(f"{folder}/{name}")) for name in _visible_names(folder)]
    return hash((snapshot.stat().st_ctime_ns, _stamp(snapshot), *images))


class Catalog:
    def __init__(self, database: Database, home: Path) -> None:
        self._database, self.folder = database, home / "datasets"
        self._found_whole: dict[str, tuple[int, float]] = {}  # by dataset: its snapshot's stamp, and when

    def snapshot(self, dataset: Dataset) -> Path:
        return self.folder / dataset.snapshot

    def require_whole(self, dataset: Dataset) -> None:
        """This reads all of its snapshot, unless it has lately, and nothing has been written to it since."""
        with suppress(OSError):
            stamp, known = _stamp_of_snapshot(self.snapshot(dataset)), self._found_whole.get(dataset.name)
            if known and known[0] == stamp and time.monotonic() - known[1] < _TRUSTED_SECONDS:
                return
            if digest_of(self.snapshot(dataset)) == dataset.digest:
                self._found_whole[dataset.name] = stamp, time.monotonic()
                return
        raise DataError(
            f"The node's copy of the dataset {dataset.name!r} is damaged. Its owner has it read again with "
            f"`fedmq node dataset update {dataset.name}`."
        )

    def doubt(self, dataset: Dataset) -> None:
        self._found_whole.pop(dataset.name, None)

    def all(self) -> list[Dataset]:
        return [_dataset(row[0]) for row in self._database.execute("SELECT description FROM datasets ORDER BY name")]

    def tagged(self, tags: Sequence[str]) -> list[Dataset]:
        """Those that have all of these tags. A name is one too."""
        if not tags:
            return self.all()
        query = "SELECT description FROM datasets WHERE instr(description, ?) ORDER BY name"
        likely = (_dataset(row[0]) for row in self._database.execute(query, json.dumps(tags[0])))
        return [dataset for dataset in likely if set(tags) <= {dataset.name, *dataset.tags}]

    def names(self) -> list[str]:
        return [row[0] for row in self._database.execute("SELECT name FROM datasets ORDER BY name")]

    def snapshot_names(self) -> set[str]:
        query = "SELECT json_extract(description, '$.snapshot') FROM datasets"
        return {row[0] for row in self._database.execute(query)}

    def new_revision(self, after: int) -> int:
        """A number that no dataset of this home has had. The clock only keeps a restored home from repeating one."""
        with self._database.transaction():
            revision = max(after + 1, (self._database.setting("last revision") or 0) + 1, int(time.time()))
            self._database.set("last revision", revision)
        return revision

    def find(self, name: str) -> Dataset | None:
        rows = self._database.execute("SELECT description FROM datasets WHERE name = ?", name)
        return _dataset(rows[0]["description"]) if rows else None

    def get(self, name: str) -> Dataset:
        if dataset := self.find(name):
            return dataset
        raise ConfigError(f"There is no dataset {name!r}. This node has: {listed(d.name for d in self.all())}.")

    def put(self, dataset: Dataset) -> None:
        description = json.dumps(dataclasses.asdict(dataset))
        self._database.execute("INSERT OR REPLACE INTO datasets VALUES (?, ?)", dataset.name, description)

    def remove(self, name: str) -> None:
        self._database.execute("DELETE FROM datasets WHERE name = ?", name)


def _dataset(description: str) -> Dataset:
    fields = json.loads(description)
    origin = fields["origin"] and Origin(**fields["origin"])
    query = fields.get("query") and Query(**fields["query"])
    return Dataset(**fields | {"reading": Reading(**fields["reading"]), "origin": origin, "query": query})
