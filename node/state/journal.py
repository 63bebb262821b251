"""The rounds that a node has accepted, their replies, and the files that belong to them.

A request is written here before it is acknowledged, and its reply before it is sent, so a repeat of a request gets
the stored reply. Whatever belongs to a run's earlier rounds is deleted, and its mark in `runs` alone keeps their
requests from being replayed. A run that its researcher has ended is settled: it keeps only the states that it can go
on from.

    runs/RESEARCHER.RUN/blobs/FINGERPRINT     weights and assets that came in
    runs/RESEARCHER.RUN/replies/ROUND.STEP    updates that go out, with .summand and .secrets for a secure sum
    runs/RESEARCHER.RUN/state/ROUND           the optimizer, loader position and local layers after that round
"""

import dataclasses
import hashlib
import json
import shutil
import sqlite3
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from fedmq.node.state.database import Database
from fedmq.node.state.runs import FORGOTTEN, Runs
from fedmq.shared import files
from fedmq.shared.errors import ProtocolError, RoundError
from fedmq.shared.serde import checksums, codec
from fedmq.shared.serde.messages import Assignment, Failure, Parcel, Reply, Request, Result, Setup, Ticket

_AT_HAND = 8  # jobs and runs
_IDLE_DAYS = 7  # after which a run keeps only its state and its last replies
BY_OWNER = Failure("PolicyError", "The node's owner cancelled this job.")


@dataclass(frozen=True)
class Job:
    """A request that a node has taken on. It is waiting or running until it has a `reply`.

    `files` and `fingerprints` have the place and the hash of each of its parcels, by label. One that has `lapsed`
    waits no longer, until it is asked for again. It keeps its ticket, and what it has paid.
    """

    id: int
    researcher: str  # a login: the name, a dot, and the key generation
    request: Request
    digest: str
    reply_to: str
    files: dict[str, Path]
    fingerprints: dict[str, str]
    received: float
    reply: Reply | None = None
    cancelled: bool = False
    lapsed: bool = False

    @property
    def name(self) -> str:
        return self.researcher.partition(".")[0]

    @property
    def run(self) -> tuple[str, str]:
        return self.researcher, self.request.ticket.run

    @property
    def assignment(self) -> Assignment:
        """This node's part, which comes first."""
        return next(iter(self.request.assignments.values()))

    @property
    def setup(self) -> Setup:
        assert self.request.setup
        return self.request.setup

    @property
    def failed(self) -> bool:
        return bool(self.reply and isinstance(self.reply.result, Failure))

    def yields_to(self, request: Request) -> bool:
        """Whether `request` may take this job's ticket. Only a failure is ever tried again."""
        return self.failed and request.attempt > self.request.attempt


def digest(request: Request, parcels: Iterable[Parcel]) -> str:
    """Of everything that decides the result, to tell a repeat from other content under the same ticket."""
    parts = {node: dataclasses.replace(part, keep=(), revisions=()) for node, part in request.assignments.items()}
    essence = codec.encode(dataclasses.replace(request, attempt=0, assignments=parts))
    return hashlib.sha256(essence + repr(sorted((p.label, p.fingerprint) for p in parcels)).encode()).hexdigest()


class RunFolder:
    def __init__(self, home: Path, researcher: str, run: str) -> None:
        self.path = home / "runs" / f"{researcher}.{run}"
        self.blobs, self.replies, self.states = (self.path / name for name in ("blobs", "replies", "state"))

    def create(self) -> None:
        for folder in (self.blobs, self.replies, self.states):
            if not folder.is_dir():
                folder.mkdir(parents=True, exist_ok=True)

    def delete(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def reply(self, ticket: Ticket) -> Path:
        return self.replies / _name(ticket)

    def state(self, round: int) -> Path:
        return self.states / str(round)

    def has_local_layers(self) -> bool:
        """They exist nowhere else. A state that cannot be read may have some."""
        from fedmq.shared.serde import bundle  # It needs NumPy, which a consumer otherwise does without.

        try:
            return any(bundle.outline(path)["local"] for path in self.states.glob("[0-9]*"))
        except (OSError, ProtocolError, LookupError, TypeError):
            return True


class Journal:
    def __init__(self, database: Database, runs: Runs, home: Path) -> None:
        self._database, self._runs, self._home = database, runs, home
        # A job is looked up many times on its way, and decoding it takes much longer than reading its row.
        self.folder = lru_cache(_AT_HAND)(partial(RunFolder, home))
        self._job = lru_cache(_AT_HAND)(self._decoded)
        self._request = lru_cache(_AT_HAND)(partial(codec.decode, Request))

    def reply_file(self, job: Job) -> Path:
        return self.folder(*job.run).reply(job.request.ticket)

    def state(self, researcher: str, run: str, assignment: Assignment) -> Path:
        """The one that a job starts from. A fork's first is in the folder of the run that it goes on from."""
        own = self.folder(researcher, run).state(assignment.base)
        return own if own.exists() else self.folder(researcher, assignment.base_run or run).state(assignment.base)

    def find(self, researcher: str, ticket: Ticket) -> Job | None:
        where = "(researcher, run, round, step) = (?, ?, ?, ?)"
        return next(iter(self._select(where, researcher, ticket.run, ticket.round, ticket.step)), None)

    def find_cancelled(self, job: Job) -> Job | None:
        """The job with its reply, if that is a cancellation."""
        return next(iter(self._select("id = ? AND cancelled", job.id)), None)

    def unanswered(self) -> list[Job]:
        return self._select("reply IS NULL AND NOT lapsed")

    def add(self, researcher: str, request: Request, parcels: Sequence[Parcel], reply_to: str) -> Job | None:
        """Accept a request of an open run, and drop its earlier rounds. None if it is stale, or its ticket is taken."""
        ticket, now = request.ticket, time.time()
        run, blobs = (researcher, ticket.run), {parcel.label: parcel.fingerprint for parcel in parcels}
        with self._database.transaction():
            try:
                self._runs.require_current(researcher, request)
            except RoundError:
                return None
            holder = self.find(researcher, ticket)
            if holder and holder.lapsed and holder.digest == digest(request, parcels):
                self._database.execute("UPDATE jobs SET lapsed = 0 WHERE id = ?", holder.id)
                self.asked_again(holder, request.attempt)
                return self.find(researcher, ticket)
            if holder and not holder.yields_to(request):
                return None
            self._runs.set_mark(*run, ticket.round)
            self._database.execute(
                "DELETE FROM jobs WHERE (researcher, run) = (?, ?) AND round < ?", *run, ticket.round
            )
            self._database.execute(
                "INSERT OR REPLACE INTO jobs (researcher, run, round, step, digest, attempt, reply_to, received, "
                "request, blobs) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                *(*run, ticket.round, ticket.step, digest(request, parcels), request.attempt, reply_to, now),
                *(codec.encode(request), json.dumps(blobs)),
            )
            return self.find(researcher, ticket)

    def lapse(self, job: Job) -> None:
        self._database.execute("UPDATE jobs SET lapsed = 1 WHERE id = ? AND reply IS NULL", job.id)
        _keep_only(self.folder(*job.run).blobs, set())

    def drop_damaged_blobs(self) -> None:
        """At a start. Blobs are not synced, so a power cut may have spoilt some. Their researchers send them again."""
        for path in self._home.glob("runs/*/blobs/*"):
            if not checksums.is_whole(path):
                path.unlink()
        for job in self.unanswered():
            if not all(path.exists() for path in job.files.values()):
                self.lapse(job)

    def asked_again(self, job: Job, attempt: int) -> None:
        if attempt > job.request.attempt:
            self._database.execute("UPDATE jobs SET attempt = ? WHERE id = ? AND reply IS NULL", attempt, job.id)

    def answer(self, job: Job, result: Result, cancelled: bool) -> Reply | None:
        """Store the reply, unless the job has been answered or overtaken meanwhile."""
        with self._database.transaction():
            current = self._database.execute("SELECT attempt FROM jobs WHERE id = ? AND reply IS NULL", job.id)
            if not current:
                return None
            reply = Reply(job.request.ticket, current[0]["attempt"], result)
            update = "UPDATE jobs SET reply = ?, cancelled = ? WHERE id = ?"
            self._database.execute(update, codec.encode(reply), cancelled, job.id)
        return reply

    def trim(self, researcher: str, run: str, also: Sequence[Job]) -> None:
        """Delete the files that no job of this run still needs, nor any of those that it has `also` in memory."""
        jobs, folder = self._select("(researcher, run) = (?, ?)", researcher, run), self.folder(researcher, run)
        latest = [job for job in jobs if job.files][-1:]
        live = [job for job in jobs if job.reply is None or (job in latest and not job.cancelled)]
        replies = {_name(job.request.ticket) + suffix for job in jobs for suffix in ("", ".summand", ".secrets")}
        _keep_only(folder.blobs, {name for job in (*live, *also) for name in job.fingerprints.values()})
        _keep_only(folder.replies, replies)
        if jobs:  # Only a round says which states its run may still go back to.
            rounds = {job.request.ticket.round for job in jobs}
            rounds |= {number for job in (*jobs, *also) for number in (job.assignment.base, *job.assignment.keep)}
            _keep_only(folder.states, set(map(str, rounds)))

    def settle(self, researcher: str, run: str, round: int, assignment: Assignment) -> None:
        """Keep only what the run needs to go on after `round`, unless it has already."""
        with self._database.transaction():
            if not self._select(
                "(researcher, run) = (?, ?) AND (round > ? OR reply IS NULL AND NOT lapsed)", researcher, run, round
            ):
                folder = self.folder(researcher, run)
                _keep_only(folder.blobs, set())
                _keep_only(folder.replies, set())
                # Two simulations of one run directory share its states, so there may be later ones.
                later = (path.name for path in folder.states.glob("[0-9]*") if int(path.name) > round)
                _keep_only(folder.states, {*map(str, (assignment.base, *assignment.keep)), *later})

    def drop_blobs(self, busy: set[tuple[str, str]]) -> None:
        """Their researchers send them again."""
        for run in {one.key for one in self._runs.all()} - busy:
            _keep_only(self.folder(*run).blobs, set())

    def remove(self, researcher: str, run: str) -> None:
        self.forget(researcher, run)
        self.folder(researcher, run).delete()

    def forget(self, researcher: str, run: str) -> None:
        """Its mark stays, so that none of its requests can be replayed."""
        with self._database.transaction():
            self._database.execute("DELETE FROM jobs WHERE (researcher, run) = (?, ?)", researcher, run)
            self._runs.set_mark(researcher, run, FORGOTTEN)

    def sweep(self, served_seconds: float, keep_days: int) -> None:
        """Free the disk of runs that have gone quiet. They age as the node serves, and not by the wall clock."""
        self._runs.age(served_seconds)
        busy = {job.run for job in self.unanswered()}
        for path in (self._home / "runs").glob("*.*"):
            researcher, _, run = path.name.rpartition(".")
            with self._database.transaction():
                found = self._runs.find(researcher, run)
                if not found:  # Its first request has not arrived whole.
                    if not any(path.glob("*/.*")):  # Nor is it arriving.
                        self.folder(researcher, run).delete()
                    continue
                days, folder = found.quiet / 86_400, self.folder(researcher, run)
                if found.is_forgotten or (days > keep_days and not folder.has_local_layers()):
                    self.remove(researcher, run)
                elif days > _IDLE_DAYS and (researcher, run) not in busy:
                    _keep_only(folder.blobs, set())

    def _select(self, where: str, *values: object) -> list[Job]:
        rows = self._database.execute(f"SELECT * FROM jobs WHERE {where} ORDER BY id", *values)
        return list(map(self._job, rows))

    def _decoded(self, row: sqlite3.Row) -> Job:
        fingerprints, blobs = json.loads(row["blobs"]), self.folder(row["researcher"], row["run"]).blobs
        return Job(
            **{name: row[name] for name in ("id", "researcher", "digest", "reply_to", "received")},
            request=dataclasses.replace(self._request(row["request"]), attempt=row["attempt"]),
            files={label: blobs / name for label, name in fingerprints.items()},
            fingerprints=fingerprints,
            reply=codec.decode(Reply, row["reply"]) if row["reply"] else None,
            cancelled=bool(row["cancelled"]),
            lapsed=bool(row["lapsed"]) and not row["reply"],
        )


def _name(ticket: Ticket) -> str:
    return f"{ticket.round}.{ticket.step}"


def _keep_only(folder: Path, names: set[str]) -> None:
    for name in files.names_in(folder):
        if name not in names and not name.startswith("."):
            (folder / name).unlink(missing_ok=True)
