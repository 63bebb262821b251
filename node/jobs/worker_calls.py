"""What one job asks of workers: its own work, and before that the counts and the extract of its selection.

A table's worker runs no researcher's code. It says which columns of analyses it lacks, and is asked again with those.
"""

import dataclasses
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import BinaryIO

from fedmq.node.governance.authorize import Clearance
from fedmq.node.jobs import worker_terms
from fedmq.node.sandbox.pool import Pool, Worker, WorkerTerms
from fedmq.node.site import Site
from fedmq.node.state.journal import Job
from fedmq.shared.errors import PolicyError, require
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import (
    Apply,
    Computed,
    Count,
    Extract,
    Failure,
    Finished,
    Lacking,
    MakeColumn,
    Preparation,
    Progress,
    Selection,
    SelectionCounts,
    Thresholds,
    WorkerConfig,
    WorkerJob,
)

_CHECK_EVERY = 0.25  # seconds between looks at a worker's memory and files
_NEGLIGIBLE = 256 << 10  # bytes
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
        self._columns: dict[str, BinaryIO] = {}
        self.progress, self.was_aborted = Progress(0, 0), False
        self._started = time.monotonic()

    def abort(self) -> None:
        """From any thread."""
        self.was_aborted = True
        for worker in list(self._busy):
            worker.interrupt()

    def count(self, selection: Selection, earlier: list[bytes], thresholds: Thresholds) -> SelectionCounts:
        """`earlier` are encoded selections."""
        with self._temporary() as history, self._snapshot.open("rb") as dataset:
            history.write(codec.encode_tree(earlier))
            history.seek(0)
            order = Count(selection, thresholds, self._clearance.any_expression)
            counts = self._at_table(order, {"dataset": dataset, "earlier": history}).result
        assert isinstance(counts, SelectionCounts)
        return counts

    def work(self, order: WorkerJob, files: dict[str, BinaryIO]) -> Finished:
        site = self._site
        terms = worker_terms.terms(
            self._job, self._clearance, node=site.home.name, snapshot=self._snapshot, runs=self._site.runs
        )
        is_table = terms == self._table_terms
        finished = self._at_table(order, files) if is_table else self._call(terms, order, files)
        require(isinstance(finished.result, Computed), "A worker sent what answers no job.")
        return finished

    def close(self) -> None:
        while self._columns:
            self._columns.popitem()[1].close()

    def _at_table(self, order: WorkerJob | Count | Extract, files: dict[str, BinaryIO]) -> Finished:
        while isinstance((finished := self._call(self._table_terms, order, files | self._columns)).result, Lacking):
            for origin in finished.result.origins:
                self._make_column(origin)
        return finished

    def _make_column(self, origin: Preparation) -> None:
        *before, change = origin.changes
        assert isinstance(change, Apply)
        preparation, clearance = origin.with_changes(before), self._clearance
        extract = Extract(
            preparation, clearance.any_expression, columns=change.columns, thresholds=clearance.policy.thresholds
        )
        least = clearance.policy.min_rows if preparation.criteria and not clearance.any_expression else 0
        with ExitStack() as stack:
            values = stack.enter_context(self._temporary())
            terms = worker_terms.of_analysis(self._table_terms, change.source, extract)
            self._call(terms, MakeColumn(change, least), {"result": values})
            stack.pop_all()
        self._columns[origin.digest] = values

    def _extract(self, terms: WorkerTerms, into: Path) -> WorkerConfig:
        """A worker that runs a plan is never given the rows or the columns outside its cohort."""
        assert terms.extract
        with self._snapshot.open("rb") as dataset, into.open("wb") as result:
            self._at_table(terms.extract, {"dataset": dataset, "result": result})
        if self._clearance.dataset.has_files:
            from fedmq.node.datasets import snapshots  # It needs NumPy, which a consumer otherwise does without.

            snapshots.link_files(self._snapshot, into)
        return dataclasses.replace(terms.config, folders=self._clearance.dataset.folders(into))

    def _temporary(self) -> BinaryIO:
        self._site.scratch.mkdir(exist_ok=True)
        return tempfile.TemporaryFile(dir=self._site.scratch)

    def _call(
        self, terms: WorkerTerms, order: WorkerJob | Count | Extract | MakeColumn, files: dict[str, BinaryIO]
    ) -> Finished:
        self._site.room.take(self._job.researcher, self._clearance.policy)
        extracting = partial(self._extract, terms) if terms.extract else None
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

    def _require_within_limits(self, worker: Worker, is_running: bool) -> None:
        policy, is_reusable = self._clearance.policy, worker.reusable
        worker.reusable = False
        if is_running and policy.max_memory_mib and worker.memory() > policy.max_memory_mib << 20:
            raise PolicyError(f"The job took more memory than this node's max_memory_mib, {policy.max_memory_mib:,}.")
        if (size := worker.scratch_size()) > _NEGLIGIBLE:
            self._site.room.require_scratch_fits(self._job.researcher, policy, size)
        worker.reusable = is_reusable

    def _awaited(self, worker: Worker) -> Finished:
        most = self._clearance.policy.max_seconds
        next_status, deadline = time.monotonic() + _FIRST_STATUS, self._started + most
        next_check = time.monotonic() + _CHECK_EVERY
        while not self.was_aborted:
            message = worker.receive(timeout=min(next_status, next_check, deadline) - time.monotonic())
            if isinstance(message, Finished):
                if self._job.setup.source and not isinstance(message.result, Failure):
                    self._require_within_limits(worker, is_running=False)
                return message
            if time.monotonic() >= next_check:
                self._require_within_limits(worker, is_running=True)
                next_check = time.monotonic() + _CHECK_EVERY
            self.progress = message or self.progress
            if time.monotonic() >= deadline:
                raise PolicyError(f"The job ran longer than this node's max_seconds, {most:,}.")
            if time.monotonic() >= next_status:
                next_status = time.monotonic() + _STATUS_EVERY
                self._still_working()
        raise Outdated
