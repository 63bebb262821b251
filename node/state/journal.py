"""The requests that a node has accepted, their replies, and the files that belong to them.

A request is written here before it is acknowledged, and its reply before it is sent, so a repeat of a request gets
the stored reply. Each run has a high-water mark, its latest round. Whatever belongs to earlier rounds is deleted,
and the mark alone keeps their requests from being replayed.

    runs/RESEARCHER.RUN/blobs/FINGERPRINT     weights and assets that came in
    runs/RESEARCHER.RUN/replies/ROUND.STEP    updates and sums that go out, with .summand and .secrets for a secure sum
    runs/RESEARCHER.RUN/state/ROUND           the optimizer, loader position and local layers after that round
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
from fedmq.shared.errors import RoundError
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Assignment, Failure, Parcel, Reply, Request, Result, Setup, Ticket

_IDLE_DAYS = 7  # after which a run keeps only its state and its last replies
_KEPT_REPLIES = 8  # of one round, beside its update
_FORGOTTEN = 2**62  # a mark above every round
BY_OWNER = Failure("PolicyError", "The node's owner cancelled this job.")
BY_RESEARCHER = Failure("RoundError", "The run was cancelled. Running it again continues from its last round.")


@dataclass(frozen=True)
class Entry:
    """A job: one request, cut down to this node's part. It is waiting or running until it has a `reply`."""

    id: int
    researcher: str  # a login: the name, a dot, and the key generation
    request: Request
    digest: str
    reply_to: str
    blobs: dict[str, str]
    received: float
    reply: Reply | None

    @property
    def name(self) -> str:
        return self.researcher.partition(".")[0]

    @property
    def run(self) -> tuple[str, str]:
        return self.researcher, self.request.ticket.run

    @property
    def assignment(self) -> Assignment:
        [assignment] = self.request.assignments.values()
        return assignment

    @property
    def setup(self) -> Setup:
        assert self.request.setup
        return self.request.setup

    @property
    def kind(self) -> str:
        """Such as "train", "statistic crosstab" or "masking confirm"."""
        command = self.request.command
        return f"{type(command).__name__} {getattr(command, 'name', getattr(command, 'verb', ''))}".strip().lower()

    @property
    def failed(self) -> bool:
        return bool(self.reply and isinstance(self.reply.result, Failure))

    def yields_to(self, request: Request) -> bool:
        """Whether `request` may take this job's ticket. Only a failure is ever tried again."""
        return self.failed and request.attempt > self.request.attempt

    @property
    def cancelled(self) -> bool:
        return bool(self.reply and self.reply.result in (BY_OWNER, BY_RESEARCHER))


def digest(request: Request, parcels: Iterable[Parcel]) -> str:
    """Of everything that decides the result, to tell a repeat from other content under the same ticket."""
    parts = {node: dataclasses.replace(part, keep=()) for node, part in request.assignments.items()}
    essence = codec.encode(dataclasses.replace(request, attempt=0, assignments=parts))
    return hashlib.sha256(essence + repr(sorted((p.label, p.fingerprint) for p in parcels)).encode()).hexdigest()


class RunFolder:
    def __init__(self, home: Path, researcher: str, run: str) -> None:
        self.path = home / "runs" / f"{researcher}.{run}"
        self.blobs, self.replies, self.states = (self.path / name for name in ("blobs", "replies", "state"))

    def create(self) -> None:
        for folder in (self.blobs, self.replies, self.states):
            folder.mkdir(parents=True, exist_ok=True)

    def reply(self, ticket: Ticket) -> Path:
        return self.replies / f"{ticket.round}.{ticket.step}"

    def state(self, round: int) -> Path:
        return self.states / str(round)


class Journal:
    def __init__(self, store: Database, home: Path) -> None:
        self._store, self._home = store, home

    def folder(self, researcher: str, run: str) -> RunFolder:
        return RunFolder(self._home, researcher, run)

    def reply_file(self, entry: Entry) -> Path:
        return self.folder(*entry.run).reply(entry.request.ticket)

    def require_current(self, researcher: str, request: Request) -> None:
        """Refuse a request that a later round or a cancellation has overtaken."""
        ticket = request.ticket
        for run in self._store.execute("SELECT * FROM runs WHERE (researcher, run) = (?, ?)", researcher, ticket.run):
            if request.attempt <= run["cancelled"]:
                raise RoundError(BY_RESEARCHER.message)
            if run["mark"] == _FORGOTTEN:
                raise RoundError("This node has forgotten this run (keep_runs_days). Start a new one from its weights.")
            if ticket.round < run["mark"]:
                raise RoundError(
                    f"This run is already at round {run['mark']} here, so round {ticket.round} is stale or replayed. "
                    "If the run directory is an old copy, start a new run from its weights."
                )

    def cancel(self, researcher: str, run: str, until: int, threads: int) -> list[Entry]:
        """Remember the cancellation, also of a run that has yet to arrive. Returns the jobs that it ends."""
        self._store.execute(
            "INSERT INTO runs VALUES (?, ?, 0, ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET cancelled = max(cancelled, excluded.cancelled)",
            *(researcher, run, threads, until, time.time()),
        )
        return self._select("(researcher, run) = (?, ?) AND reply IS NULL AND attempt <= ?", researcher, run, until)

    def threads(self, entry: Entry) -> int:
        """Fixed when a run first comes, since sums depend on how they are split among threads."""
        return self._store.execute("SELECT threads FROM runs WHERE (researcher, run) = (?, ?)", *entry.run)[0][0]

    def find(self, researcher: str, ticket: Ticket) -> Entry | None:
        where = "(researcher, run, round, step) = (?, ?, ?, ?)"
        return next(iter(self._select(where, researcher, ticket.run, ticket.round, ticket.step)), None)

    def unanswered(self) -> list[Entry]:
        return self._select("reply IS NULL")

    def add(
        self, researcher: str, request: Request, digest: str, reply_to: str, blobs: Mapping[str, str], threads: int
    ) -> Entry | None:
        """Accept a request and drop the run's earlier rounds. None if it is stale, or another job has its ticket."""
        ticket, now = request.ticket, time.time()
        run = (researcher, ticket.run)
        with self._store.transaction():
            try:
                self.require_current(researcher, request)
            except RoundError:
                return None
            if (holder := self.find(researcher, ticket)) and not holder.yields_to(request):
                return None
            self._store.execute(
                "INSERT INTO runs (researcher, run, mark, threads, seen) VALUES (?, ?, ?, ?, ?) "
                "ON CONFLICT DO UPDATE SET mark = max(mark, excluded.mark), seen = excluded.seen",
                *(*run, ticket.round, threads, now),
            )
            self._store.execute("DELETE FROM jobs WHERE (researcher, run) = (?, ?) AND round < ?", *run, ticket.round)
            self._store.execute(
                "INSERT OR REPLACE INTO jobs (researcher, run, round, step, digest, attempt, reply_to, received, "
                "request, blobs) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                *(*run, ticket.round, ticket.step, digest, request.attempt, reply_to, now),
                *(codec.encode(request), json.dumps(blobs)),
            )
            return self.find(researcher, ticket)

    def asked_again(self, entry: Entry, attempt: int) -> None:
        if attempt > entry.request.attempt:
            self._store.execute("UPDATE jobs SET attempt = ? WHERE id = ? AND reply IS NULL", attempt, entry.id)

    def answer(self, entry: Entry, result: Result) -> Reply | None:
        """Store the reply, unless the job has been answered or overtaken meanwhile."""
        with self._store.transaction():
            current = self._select("id = ? AND reply IS NULL", entry.id)
            if not current:
                return None
            reply = Reply(entry.request.ticket, current[0].request.attempt, result)
            self._store.execute("UPDATE jobs SET reply = ? WHERE id = ?", codec.encode(reply), entry.id)
        return reply

    def trim(self, researcher: str, run: str) -> None:
        """Delete the files that no job of this run still needs."""
        entries, folder = self._select("(researcher, run) = (?, ?)", researcher, run), self.folder(researcher, run)
        latest = [entry for entry in entries if entry.blobs][-1:]
        live = [entry for entry in entries if entry.reply is None or (entry in latest and not entry.cancelled)]
        recent = [e for e in entries if e.request.ticket.step.startswith("train")] + entries[-_KEPT_REPLIES:]
        replies = {self.reply_file(entry).name for entry in (*live, *recent)}
        rounds = {r for e in entries for r in (e.request.ticket.round, e.assignment.base, *e.assignment.keep)}
        _keep_only(folder.blobs, {name for entry in live for name in entry.blobs.values()})
        _keep_only(folder.replies, {name + suffix for name in replies for suffix in ("", ".summand", ".secrets")})
        _keep_only(folder.states, set(map(str, rounds)))

    def sweep(self, keep_days: int) -> None:
        """Free the disk of runs that have gone quiet. For `keep_days` they can still be resumed."""
        for path in (self._home / "runs").glob("*"):
            run = tuple(path.name.rsplit(".", 1))
            with self._store.transaction():
                seen = self._store.execute("SELECT seen FROM runs WHERE (researcher, run) = (?, ?)", *run)
                days = (time.time() - (seen[0][0] if seen else path.stat().st_mtime)) / 86_400
                if days > keep_days:
                    self._store.execute("DELETE FROM jobs WHERE (researcher, run) = (?, ?)", *run)
                    self._store.execute("UPDATE runs SET mark = ? WHERE (researcher, run) = (?, ?)", _FORGOTTEN, *run)
                    shutil.rmtree(path, ignore_errors=True)
                elif days > _IDLE_DAYS and not self._select("(researcher, run) = (?, ?) AND reply IS NULL", *run):
                    shutil.rmtree(self.folder(*run).blobs, ignore_errors=True)

    def _select(self, where: str, *values: object) -> list[Entry]:
        return [_entry(row) for row in self._store.execute(f"SELECT * FROM jobs WHERE {where} ORDER BY id", *values)]


def _entry(row: sqlite3.Row) -> Entry:
    request = dataclasses.replace(codec.decode(Request, row["request"]), attempt=row["attempt"])
    reply = codec.decode(Reply, row["reply"]) if row["reply"] else None
    plain = {name: row[name] for name in ("id", "researcher", "digest", "reply_to", "received")}
    return Entry(request=request, blobs=json.loads(row["blobs"]), reply=reply, **plain)


def _keep_only(folder: Path, names: set[str]) -> None:
    for path in folder.glob("*"):
        if path.name not in names and not path.name.startswith("."):
            path.unlink(missing_ok=True)
