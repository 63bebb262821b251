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
attempt           the number of the latest call, and `cancelled` that of the latest cancellation
removed           is there once the nodes were told to delete the run
spool/            replies on their way in
simulated/        the state of a simulation's nodes, so that running its script again continues the run
*.spare           a second copy of a file that nothing could make again

What is read back has a checksum, or a hash in run.json.
"""

import errno
import fcntl
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fedmq.researcher.client import attempts, stored
from fedmq.researcher.training import history, migrations
from fedmq.researcher.training.manifest import Manifest
from fedmq.researcher.training.mending import damage_errors
from fedmq.researcher.training.reports import Record
from fedmq.shared import files
from fedmq.shared.errors import ConfigError, RoundError
from fedmq.shared.serde import bundle, checksums, codec
from fedmq.shared.serde.messages import Setup
from fedmq.shared.text import listed
from fedmq.shared.trust.home import PathLike

_EVALUATIONS = 50
_OURS = (
    "plan.py",
    "setup.bin",
    "setup.bin.spare",
    "fixed",
    "layout",
    "assets",
    "assets.d",
    "history.jsonl",
    "history.jsonl.spare",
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
        self.spool, self._history = self.path / "spool", history.History(self.path / "history.jsonl")
        self._rounds, self._cancelled = self.path / "rounds", self.path / "cancelled"
        self._of_format_1: list[Record] | None = None
        self._lock: int | None = None
        self._migrated = False
        self._manifest: tuple[tuple[int, int, int], Manifest] | None = None  # as last read, with its file's stamp
        self._threads = threading.RLock()

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    @property
    def records(self) -> list[Record]:
        return self._history.records if self._of_format_1 is None else self._of_format_1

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
        stored.write_versioned(self.path / "run.json", migrations.FORMAT, manifest.stored())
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
        self._migrated, self._of_format_1 = True, None

    def clear(self) -> None:
        for path in (self.path / name for name in _OURS):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        self._history = history.History(self.path / "history.jsonl")

    def tidy(self) -> None:
        """Remove what an interrupted round left."""
        shutil.rmtree(self.spool, ignore_errors=True)
        for folder in (self.spool, self._rounds, self.path / "assets.d"):
            folder.mkdir(0o700, exist_ok=True)
        files.remove_drafts(self._rounds)

    def file(self, round: int, kind: str = "weights") -> Path:
        return self._rounds / f"{round}.{kind}"

    def first_files(self) -> list[Path]:
        """Those that follow from the plan, the seed and the starting weights."""
        return [self.path / "fixed", self.path / "layout", self.file(0)]

    def whole(self, path: Path) -> Path:
        """A bundle that is sent or copied without being loaded is checked here."""
        with path.open("rb") as file:
            checksums.verified_size(file)
        return path

    def setup(self) -> Setup | None:
        path = self.path / "setup.bin"
        return codec.decode(Setup, stored.read_either(path, bundle.load)) if path.exists() else None

    def write_setup(self, setup: Setup) -> None:
        for path in (stored.spare(self.path / "setup.bin"), self.path / "setup.bin"):
            bundle.save(path, codec.encode(setup))

    def mend_setup(self) -> None:
        path = self.path / "setup.bin"
        if not (checksums.is_whole(path) and checksums.is_whole(stored.spare(path))) and (setup := self.setup()):
            self.write_setup(setup)

    def secure_record(self, round: int, stage: str) -> Path:
        return self.file(round, f"secure-{stage}")

    def secure_records(self, round: int) -> list[Path]:
        """Those that are stored so far."""
        start = self.secure_record(round, "").name
        return [self._rounds / name for name in files.names_in(self._rounds) if name.startswith(start)]

    def keep_only(self, wanted: set[Path]) -> None:
        for name in set(files.names_in(self._rounds)) - {path.name for path in wanted}:
            (self._rounds / name).unlink()

    def refresh(self) -> None:
        """Read the rounds that were committed since we last looked."""
        if not self._migrated and self.exists and migrations.is_needed(self.path):
            self._of_format_1 = list(map(history.parsed, migrations.read_history(self.path)))
        else:
            self._of_format_1 = None
            self._history.refresh()

    def commit(self, record: Record) -> None:
        self._history.commit(record)

    def begin_with(self, records: Sequence[Record]) -> None:
        """Give a fork its parent's history."""
        self._history.begin_with(records)

    def forked(self) -> set[int]:
        """If the list is damaged, any round that is still there may be one of them."""
        try:
            return set(stored.decode((self.path / "forked.json").read_bytes())["rounds"])
        except FileNotFoundError:
            return set()
        except checksums.Damaged:
            kept = {int(path.stem) for path in self.path.glob("rounds/*.weights")}
            files.write(self.path / "forked.json", stored.encode({"rounds": sorted(kept)}))
            return kept

    def note_forked(self, rounds: set[int]) -> None:
        with self._threads:
            files.write(self.path / "forked.json", stored.encode({"rounds": sorted(self.forked() | rounds)}))

    def last_counted(self, node: str, until: int | None = None) -> Record | None:
        rounds = range(len(self.records) if until is None else min(until, len(self.records)))
        return next((self.records[i] for i in reversed(rounds) if node in self.records[i].asked), None)

    def evaluations(self) -> list[dict[str, Any]]:
        path = self.path / "evaluations.json"
        if not path.exists():
            return []
        try:
            return stored.decode(migrations.read_evaluations(self.path))["results"]
        except checksums.Damaged:
            raise ConfigError(f"{path} is damaged. Call `evaluate` again, which writes it anew.") from None

    def note_evaluation(self, new: dict[str, Any]) -> None:
        def subject(one: dict[str, Any]) -> object:
            return one["round"], one["on"], list(one["overall"])

        with self._threads:
            kept = []
            with suppress(ConfigError):
                kept = [one for one in self.evaluations() if subject(one) != subject(new)]
            files.write(self.path / "evaluations.json", stored.encode({"results": [*kept, new][-_EVALUATIONS:]}))

    @property
    def is_removed(self) -> bool:
        return (self.path / "removed").exists()

    def mark_removed(self) -> None:
        files.write(self.path / "removed", "")

    def next_attempt(self) -> int:
        return attempts.next_number(self.path / "attempt", above=attempts.stored_number(self._cancelled))

    def mark_cancelled(self) -> int:
        """Tell whichever process is running it. Every attempt that began before now is over."""
        files.write(self._cancelled, str(now := self.next_attempt()))
        return now

    def is_cancelled(self, attempt: int) -> bool:
        return attempts.stored_number(self._cancelled) >= attempt

    def require_not_cancelled(self, attempt: int) -> None:
        if self.is_cancelled(attempt):
            raise RoundError("The run was cancelled. Running it again continues from its last round.")


@contextmanager
def disk_errors(directory: Path) -> Iterator[None]:
    try:
        with damage_errors(directory):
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
