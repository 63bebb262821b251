"""A run on disk. One line appended to its history commits a round; whatever else a crash leaves is ignored.

run.json          the format version, the run's id, and what the experiment is
plan.py           the text that the nodes run
setup.bin         what the nodes agreed on before round 1. Once it exists, so do round 0 and `fixed`.
layout            how the weights lie in their arrays
fixed, assets     what else is sent only once, with assets.d/ holding the assets as files
history.jsonl     a line for each committed round
evaluations.json  the latest results of `evaluate`, for the report and the model's card
forked.json       the rounds that other runs go on from, which are kept for good
rounds/N.KIND     weights, server state, Scaffold variates and the stages of a secure sum, while still needed
removed           is there once the nodes were told to delete the run
spool/            replies on their way in
simulated/        the state of a simulation's nodes, so that running its script again continues the run
"""

import dataclasses
import errno
import fcntl
import json
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedmq.researcher.training import migrations
from fedmq.researcher.training.manifest import Manifest
from fedmq.researcher.training.reports import Record, Report
from fedmq.shared import files
from fedmq.shared.errors import ConfigError, RoundError
from fedmq.shared.text import listed
from fedmq.shared.trust.home import PathLike

_EVALUATIONS = 50
_OURS = (
    "plan.py",
    "setup.bin",
    "fixed",
    "layout",
    "assets",
    "assets.d",
    "history.jsonl",
    "evaluations.json",
    "forked.json",
    "rounds",
    "spool",
    "simulated",
    "cancelled",
    "removed",
)


class RunDirectory:
    def __init__(self, path: PathLike | None) -> None:
        self.path = (
            Path(path).expanduser().absolute() if path is not None else Path(tempfile.mkdtemp(prefix="fedmq-run-"))
        )
        self.temporary = path is None
        if self.temporary:
            weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
        self.spool, self.records = self.path / "spool", list[Record]()
        self._read_up_to = 0
        self._lock: int | None = None
        self._migrated = False
        self._manifest: tuple[tuple[int, int, int], Manifest] | None = None  # as last read, with its file's stamp
        self._threads = threading.RLock()

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def manifest(self) -> Manifest:
        if not self.exists:
            raise ConfigError(f"{self.path} holds no fedmq run.")
        status = (self.path / "run.json").stat()
        stamp = status.st_ino, status.st_mtime_ns, status.st_size
        if not self._manifest or self._manifest[0] != stamp:
            try:
                self._manifest = stamp, Manifest.restored(migrations.read_manifest(self.path))
            except (KeyError, TypeError) as error:
                raise ConfigError(f"{self.path / 'run.json'} is damaged ({error}). Restore it from a backup.") from None
        return self._manifest[1]

    def write_manifest(self, manifest: Manifest) -> None:
        files.write_versioned(self.path / "run.json", migrations.FORMAT, manifest.stored())
        self._manifest = None

    def lock(self) -> None:
        """Keep other processes out, until this one ends or drops the experiment.

        A POSIX record lock belongs to the process, so a notebook may open the same directory again.
        """
        if self._lock is None:
            if not self.exists and (taken := [name for name in _OURS if (self.path / name).exists()]):
                raise ConfigError(f"{self.path} is not a fedmq run, but has {listed(taken)}. Choose another directory.")
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            weakref.finalize(self, os.close, self._lock)
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise ConfigError(f"Another process is using {self.path}. Stop it, or choose another directory.") from None
        if self.exists and not self._migrated:
            migrations.migrate(self.path)
        self._migrated = True

    def clear(self) -> None:
        for path in (self.path / name for name in _OURS):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        self.records, self._read_up_to = [], 0

    def tidy(self) -> None:
        """Remove what an interrupted round left."""
        shutil.rmtree(self.spool, ignore_errors=True)
        for folder in (self.spool, self.path / "rounds", self.path / "assets.d"):
            folder.mkdir(0o700, exist_ok=True)
        files.remove_drafts(self.path / "rounds")

    def file(self, round: int, kind: str = "weights") -> Path:
        return self.path / "rounds" / f"{round}.{kind}"

    def keep_only(self, wanted: set[Path]) -> None:
        for path in (self.path / "rounds").iterdir():
            if path not in wanted:
                path.unlink()

    def refresh(self) -> None:
        """Read the rounds that were committed since we last looked. A line without its end was never committed."""
        path = self.path / "history.jsonl"
        if not path.exists():
            return
        with self._threads, path.open("rb") as file:
            file.seek(self._read_up_to)
            for line in file:
                if line.endswith(b"\n"):
                    self.records.append(self._parse(line))
                    self._read_up_to += len(line)

    def commit(self, record: Record) -> None:
        with self._threads, open(self.path / "history.jsonl", "ab", opener=_privately) as file:
            file.truncate(self._read_up_to)
            file.write(_line(record))
            file.flush()
            os.fsync(file.fileno())
        if not self.records:
            files.sync_folder(self.path)
        self.refresh()

    def begin_with(self, records: Sequence[Record]) -> None:
        """Give a fork its parent's history."""
        files.write(self.path / "history.jsonl", b"".join(map(_line, records)))
        self.refresh()

    def forked(self) -> set[int]:
        path = self.path / "forked.json"
        return set(json.loads(path.read_bytes())) if path.exists() else set()

    def note_forked(self, rounds: set[int]) -> None:
        with self._threads:
            files.write(self.path / "forked.json", json.dumps(sorted(self.forked() | rounds)))

    def last_counted(self, node: str, until: int | None = None) -> Record | None:
        rounds = range(len(self.records) if until is None else min(until, len(self.records)))
        return next((self.records[i] for i in reversed(rounds) if node in self.records[i].asked), None)

    def evaluations(self) -> list[dict[str, Any]]:
        path = self.path / "evaluations.json"
        return json.loads(path.read_bytes()) if path.exists() else []

    def note_evaluation(self, new: dict[str, Any]) -> None:
        def subject(one: dict[str, Any]) -> object:
            return one["round"], one["on"], list(one["overall"])

        with self._threads:
            kept = [one for one in self.evaluations() if subject(one) != subject(new)]
            files.write(self.path / "evaluations.json", json.dumps([*kept, new][-_EVALUATIONS:]))

    @property
    def is_removed(self) -> bool:
        return (self.path / "removed").exists()

    def mark_removed(self) -> None:
        files.write(self.path / "removed", "")

    def mark_cancelled(self) -> int:
        """Tell whichever process is running it. Every attempt that began before now is over."""
        files.write(self.path / "cancelled", str(now := time.time_ns()))
        return now

    def require_not_cancelled(self, since: int) -> None:
        if (path := self.path / "cancelled").exists() and int(path.read_text()) >= since:
            raise RoundError("The run was cancelled. Running it again continues from its last round.")

    def _parse(self, line: bytes) -> Record:
        try:
            fields = {"update_norms": {}, "validated": [], "weights": {}, "intervals": {}} | json.loads(line)
            fields |= {key: tuple(fields[key]) for key in ("nodes", "missing")}
            report = Report(**{field.name: fields[field.name] for field in dataclasses.fields(Report)})
            if report.round != len(self.records) + 1:
                raise ValueError
            return Record(report, **{field.name: fields[field.name] for field in dataclasses.fields(Record)[1:]})
        except (ValueError, KeyError, TypeError):
            raise ConfigError(f"Line {len(self.records) + 1} of {self.path / 'history.jsonl'} is damaged.") from None


@contextmanager
def disk_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = f"Cannot write to {directory}: {os.strerror(error.errno)}."
            raise RoundError(f"{message} Nothing is lost: make room, and run it again.") from error
        if error.filename and (
            Path(error.filename).is_relative_to(directory) or directory.is_relative_to(error.filename)
        ):
            raise ConfigError(f"Cannot use the run directory: {error}.") from error
        raise


def _line(record: Record) -> bytes:
    fields = vars(record.report) | {key: value for key, value in vars(record).items() if key != "report"}
    return f"{json.dumps(fields)}\n".encode()


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
