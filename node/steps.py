"""Running a step in a worker, and the worker for the steps that need only the table."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import BinaryIO, TypeVar

import numpy as np
import threadpoolctl

from fedmq.shared.algorithms import running
from fedmq.shared.algorithms.rows import Patients, Rows
from fedmq.shared.algorithms.step import Step, TableStep
from fedmq.shared.data import split
from fedmq.shared.data.selection import selected
from fedmq.shared.data.table import Table
from fedmq.shared.errors import require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde import bundle, codec
from fedmq.shared.serde.messages import Compute, Computed, Finished, Selection, WorkerConfig, WorkerJob

Files = Mapping[str, BinaryIO]
_Input = TypeVar("_Input")

running.known_steps()  # once, in the fork server


def run_step(kind: type[Step[_Input]], rows: _Input, job: WorkerJob, files: Files) -> Finished:
    """In the clear the result is the sums. In a secure sum it is all that the consumer needs to mask them."""
    command = job.request.command
    assert isinstance(command, Compute)
    require("arguments" in files, "A step has come without its arguments.")
    step = running.rebuilt(kind, command.step, bundle.read(files["arguments"], allow_torch=False))
    if not job.pooling:
        bundle.write(files["result"], running.run(step, rows, Gate(job.thresholds)).sums)
        return Finished(Computed(0))
    gate = Gate(job.thresholds, pooled=bundle.read(files["pooled"]), secret=job.pooling.secret, leads=job.pooling.leads)
    gate.require_selection(job.selection, command.side)  # In the clear, the consumer has done this.
    outcome = running.run(step, rows, gate)
    bundle.write(files["result"], (outcome.sums, outcome.declared, outcome.in_doubt))
    return Finished(Computed(0))


class TableWorker:
    """It serves one researcher's statistics of one dataset."""

    def __init__(self, config: WorkerConfig, files: Files) -> None:
        threadpoolctl.threadpool_limits(config.threads)
        self._table = Table.from_tree(bundle.read(files["dataset"]))
        self._patients = Patients.of(split.patients(self._table))
        self._rows = lru_cache(4)(self._select)

    def run(self, job: WorkerJob, files: Files, progress: Callable[[int, int], None]) -> Finished:
        return run_step(TableStep, self._rows(codec.encode(job.request.selection(job.assignment))), job, files)

    def _select(self, encoded: bytes) -> Rows:
        indices = np.flatnonzero(selected(self._table, codec.decode(Selection, encoded), min_rows=1))
        return Rows(self._table, indices, self._patients[indices])
