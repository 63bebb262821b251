"""What one job asks of workers: its own work, and before that the counts and the extract of its selection."""

import dataclasses
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from fedmq.node.governance.authorize import Clearance
from fedmq.node.jobs import worker_terms
from fedmq.node.sandbox.pool import Extracting, Pool, Worker, WorkerTerms
from fedmq.node.site import Site
from fedmq.node.state.journal import Job
from fedmq.shared.errors import PolicyError, require
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import (
    Computed,
    Count,
    Extract,
    Failure,
    Finished,
    Progress,
    Selection,
    SelectionCounts,
    Thresholds,
    WorkerConfig,
    WorkerJob,
)

_FIRST_STATUS, _STATUS_EVERY = 0.5, 2.0  # seconds; a quick job needs no status at all


class Outdated(Exception):
    """The job may not be released as it was computed. It waits, and runs again."""


class Failed(Exception):
    """A worker's `failure`, which is the job's reply."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class WorkerCalls:
    """`still_working` is called every few seconds of a long call."""

    def __init__(
        self, site: Site, pool: Pool, job: Job, clearance: Clearance, still_working: Callable[[], None]
    ) -> None:
        self._site, self._pool, self._job, self._clearance = site, pool, job, clearance
        self._snapshot, self._still_working = site.catalog.snapshot(clearance.dataset), still_working
        self._table_terms = worker_terms.of_table(job, clearance, node=site.home.name)
        self._busy: list[Worker] = []
        self.progress, self.was_aborted = Progress(0, 0), False

    def abort(self) -> None:
        """From any thread."""
        self.was_aborted = True
        for worker in list(self._busy):
            worker.interrupt()

    def count(self, selection: Selection, earlier: list[bytes], thresholds: Thresholds) -> SelectionCounts:
        """`earlier` are encoded selections."""
        self._site.scratch.mkdir(exist_ok=True)
        with tempfile.TemporaryFile(dir=self._site.scratch) as history, self._snapshot.open("rb") as dataset:
            history.write(codec.encode_tree(earlier))
            history.seek(0)
            order = Count(selection, thresholds, self._clearance.any_expression)
            counts = self._call(self._table_terms, order, {"dataset": dataset, "earlier": history}).result
        assert isinstance(counts, SelectionCounts)
        return counts

    def work(self, order: WorkerJob, files: dict[str, BinaryIO]) -> Finished:
        site = self._site
        terms = worker_terms.terms(
            self._job, self._clearance, node=site.home.name, snapshot=self._snapshot, journal=site.journal
        )

        def extracting(into: Path) -> WorkerConfig:
            self._extract(into)
            return dataclasses.replace(terms.config, folders=self._clearance.dataset.folders(into))

        finished = self._call(terms, order, files, extracting if terms.extract else None)
        require(isinstance(finished.result, Computed), "A worker sent what answers no job.")
        return finished

    def _extract(self, into: Path) -> None:
        """A worker that runs a plan is never given the rows or the columns outside its cohort."""
        order = Extract(self._job.assignment.preparation, self._clearance.any_expression)
        with self._snapshot.open("rb") as dataset, into.open("wb") as result:
            self._call(self._table_terms, order, {"dataset": dataset, "result": result})
        if self._clearance.dataset.has_files:
            from fedmq.node.datasets import snapshots  # It needs NumPy, which a consumer otherwise does without.

            snapshots.link_files(self._snapshot, into)

    def _call(
        self,
        terms: WorkerTerms,
        order: WorkerJob | Count | Extract,
        files: dict[str, BinaryIO],
        extracting: Extracting | None = None,
    ) -> Finished:
        keep = self._clearance.policy.concurrent_jobs + 1
        with self._pool.worker(terms, keep, extracting) as worker, ExitStack() as stack:
            self._busy.append(worker)
            stack.callback(self._busy.remove, worker)
            if worker.extract:
                files = files | {"dataset": stack.enter_context(worker.extract.open("rb"))}
            worker.start(dataclasses.replace(order, files=tuple(files)), list(files.values()))
            finished = self._awaited(worker)
        if isinstance(finished.result, Failure):
            raise Failed(finished.result)
        return finished

    def _awaited(self, worker: Worker) -> Finished:
        most = self._clearance.policy.max_seconds
        next_status, deadline = time.monotonic() + _FIRST_STATUS, time.monotonic() + most
        while not self.was_aborted:
            message = worker.receive(timeout=min(next_status, deadline) - time.monotonic())
            if isinstance(message, Finished):
                return message
            self.progress = message or self.progress
            if time.monotonic() >= deadline:
                raise PolicyError(f"The job ran longer than this node's max_seconds, {most:,}.")
            if time.monotonic() >= next_status:
                next_status = time.monotonic() + _STATUS_EVERY
                self._still_working()
        raise Outdated
