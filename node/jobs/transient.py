"""The jobs that change nothing on the node, and so live only in memory: steps and gradients.

A client numbers them, and has one open at a time on each of its mailboxes. The latest is kept with its reply, so a
repeat gets the same bytes. After a restart the node has forgotten it, and the client's next reminder brings it again.
"""

import itertools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fedmq.node.state.journal import Job, digest
from fedmq.node.state.room import RESULT
from fedmq.shared.serde.messages import Parcel, Request

FIRST_ID = 10**9  # above those of the journal
_MAILBOXES = 128  # whose latest reply is kept
_FORGOTTEN_SECONDS = 600  # without a reminder, after which nobody is waiting for a job that has not started


class TransientJobs:
    """Thread-safe. A job's own files, and its result, lie in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._latest: dict[tuple[str, str], Job] = {}
        self._heard: dict[int, float] = {}
        self._ids, self._lock = itertools.count(FIRST_ID), threading.RLock()

    def latest(self, researcher: str, mailbox: str) -> Job | None:
        with self._lock:
            if job := self._latest.get((researcher, mailbox)):
                self._heard[job.id] = time.monotonic()
            return job

    def add(
        self, researcher: str, request: Request, parcels: Sequence[Parcel], mailbox: str, files: Mapping[str, Path]
    ) -> Job:
        with self._lock:
            self._drop(lambda job: (job.researcher, job.reply_to) == (researcher, mailbox))
            job = Job(
                id=next(self._ids),
                researcher=researcher,
                request=request,
                digest=digest(request, parcels),
                reply_to=mailbox,
                files=dict(files),
                fingerprints={parcel.label: parcel.fingerprint for parcel in parcels},
                received=time.time(),
            )
            self._latest[researcher, mailbox], self._heard[job.id] = job, time.monotonic()
            oldest = [job.id for job in self._latest.values() if job.reply][:-_MAILBOXES]
            self._drop(lambda job: job.id in oldest)
            return job

    def lapse(self, lapsed: Job) -> None:
        with self._lock:
            self._drop(lambda job: job.id == lapsed.id and not job.reply)

    def all(self) -> list[Job]:
        with self._lock:
            return list(self._latest.values())

    def unanswered(self) -> list[Job]:
        return [job for job in self.all() if not job.reply]

    def answer(self, answered: Job) -> bool:
        """False if the job has been answered or overtaken meanwhile."""
        with self._lock:
            latest = self._latest.get(key := (answered.researcher, answered.reply_to))
            if not latest or latest.id != answered.id or latest.reply:
                return False
            self._latest[key] = answered
            self._delete_inputs(answered)
            return True

    def place(self, researcher: str, request: Request, parcel: Parcel) -> Path:
        """Of a file that goes when its job is over."""
        return self.folder / f"{researcher}.{parcel.id.hex()}.{parcel.fingerprint}.{request.ticket.round}"

    def reply_file(self, job: Job) -> Path:
        return self.folder / f"{RESULT}{job.researcher}.{job.id}"

    def sweep(self, running: set[int]) -> None:
        with self._lock:
            since = time.monotonic() - _FORGOTTEN_SECONDS
            self._drop(lambda job: job.id not in running and self._heard[job.id] < since)

    def _drop(self, chosen: Callable[[Job], bool]) -> None:
        for key, job in list(self._latest.items()):
            if chosen(job):
                del self._latest[key], self._heard[job.id]
                self._delete_inputs(job)
                self.reply_file(job).unlink(missing_ok=True)

    def _delete_inputs(self, job: Job) -> None:
        for path in job.files.values():
            if path.parent == self.folder:  # Weights belong to their run.
                path.unlink(missing_ok=True)
