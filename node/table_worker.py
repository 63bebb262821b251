"""The worker that has one dataset's whole table, and runs no researcher's code.

It evaluates every expression. So it runs the steps that need only the table, counts the patients in a selection, and
writes the extract that a plan's worker gets in place of the table. The columns that an analysis makes are handed to it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np
import threadpoolctl

from fedmq.node.selections import Selections, for_selecting
from fedmq.node.steps import Files, built_in, run_step
from fedmq.shared.algorithms.preparation import Prepared
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import TableStep
from fedmq.shared.data.table import Table
from fedmq.shared.errors import PolicyError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde import bundle, codec
from fedmq.shared.serde.messages import (
    Computed,
    Count,
    Extract,
    Finished,
    Lacking,
    Preparation,
    Selection,
    SelectionCounts,
    WorkerConfig,
    WorkerJob,
)

_FOR_AN_ANALYSIS = (
    "For an analysis, each node judges all derived columns alone, also in a secure sum. Analyse the cohort as it was "
    "before that `derive`, or begin a study."
)


class TableWorker:
    """It serves one researcher."""

    def __init__(self, config: WorkerConfig, files: Files) -> None:
        threadpoolctl.threadpool_limits(config.threads)
        self._selections = Selections(config.node, Table.from_tree(bundle.read(files["dataset"])))
        self._rows = lru_cache(2)(self._select)
        self._counts = lru_cache(16)(self._count)

    def run(self, job: WorkerJob | Count | Extract, files: Files, progress: Callable[[int, int], None]) -> Finished:
        if lacking := self._selections.lacking(_preparation_of(job), files):
            return Finished(Lacking(lacking))
        if isinstance(job, Count):
            return Finished(self._counts(codec.encode(job), tuple(codec.decode_tree(files["earlier"].read()))))
        if isinstance(job, Extract):
            return self._extract(job, files)
        selection = replace(job.request.selection(job.assignment), preparation=job.assignment.preparation)
        prepared, rows = self._rows(codec.encode(selection), job.any_expression)
        step = built_in(TableStep, job, files)
        return run_step(step, rows, job, files, check=prepared.require_broad, no_rows=rows[:0])

    def _extract(self, job: Extract, files: Files) -> Finished:
        if job.thresholds:
            prepared, rows = self._rows(codec.encode(Selection(job.preparation)), job.any_expression)
            try:
                prepared.require_even(rows, Gate(job.thresholds))
            except PolicyError as error:
                error.advise(_FOR_AN_ANALYSIS)
                raise
        table = self._selections.extract(job.preparation, job.any_expression, job.columns)
        bundle.write(files["result"], table.tree())
        return Finished(Computed(table.rows))

    def _count(self, count: bytes, earlier: tuple[bytes, ...]) -> SelectionCounts:
        return self._selections.counted(codec.decode(Count, count), [codec.decode(Selection, one) for one in earlier])

    def _select(self, encoded: bytes, any_expression: bool) -> tuple[Prepared, Rows]:
        selection = codec.decode(Selection, encoded)
        prepared = self._selections.prepared(selection.preparation, any_expression)
        indices = np.flatnonzero(self._selections.mask(selection, any_expression))
        patients = self._selections.patients[indices]
        return prepared, Rows(prepared.table, indices, patients, prepared.node, prepared.derived, any_expression)


def _preparation_of(job: WorkerJob | Count | Extract) -> Preparation:
    if isinstance(job, Count):
        return for_selecting(job.selection)
    return job.preparation if isinstance(job, Extract) else job.assignment.preparation
