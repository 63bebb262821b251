"""The worker that runs the steps of a researcher's own analysis, on the rows of its cohort."""

import base64
import hashlib
import warnings
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd
import pydantic
import threadpoolctl

from fedmq.node.analysis_tables import as_pooled
from fedmq.node.steps import Files, arguments_in, run_step
from fedmq.node.training import hints, randomness
from fedmq.shared import generators, seeds
from fedmq.shared.algorithms.analysis import Call, OwnStep
from fedmq.shared.algorithms.rows import Patients
from fedmq.shared.data import literals, split
from fedmq.shared.data.reader import Reader
from fedmq.shared.data.source import Source
from fedmq.shared.data.table import Table
from fedmq.shared.errors import PlanError, PolicyError, ProtocolError, require
from fedmq.shared.plans import loading
from fedmq.shared.plans.analysis import Analysis
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import (
    ANALYSIS,
    Compute,
    Computed,
    Finished,
    Labels,
    MakeColumn,
    Setup,
    Side,
    WorkerConfig,
    WorkerJob,
)
from fedmq.shared.serde.tensors import Array

_STEP = pydantic.TypeAdapter(OwnStep)


class AnalysisWorker:
    """It serves one text on one cohort's rows."""

    def __init__(self, config: WorkerConfig, files: Files) -> None:
        threadpoolctl.threadpool_limits(config.threads)
        randomness.replace_entropy()
        folder = config.folders[0].path if config.folders else None
        self._node, self._table = config.node, Table.from_tree(bundle.read(files["dataset"])).located(folder)
        self._rows = lru_cache(1)(lambda text, filtered: _Rows(text, self._table, self._node, filtered))

    def run(self, job: WorkerJob | MakeColumn, files: Files, progress: Callable[[int, int], None]) -> Finished:
        if isinstance(job, MakeColumn):
            bundle.write(files["result"], self._rows(job.change.source, False).column(job))
            return Finished(Computed(self._table.rows))
        command, setup = job.request.command, job.request.setup
        assert isinstance(command, Compute) and setup
        try:
            step = _STEP.validate_python(arguments_in(files))
        except pydantic.ValidationError:
            raise ProtocolError(f"The step {command.step} has malformed arguments.") from None
        require(step.name == command.step and command.side == Side.EVERY, "A step is not the one that it says.")
        return run_step(step, self._rows(setup.source, job.selection.filtered), job, files)


@dataclass
class _Rows:
    """A step's `AnalysisRows`. It remembers the latest result, since a step can take several trips."""

    text: str
    table: Table
    node: str
    filtered: bool
    parts_tried: int = 0
    _latest: tuple[str, bytes, object] | None = None

    @cached_property
    def patients(self) -> Patients:
        return Patients.of(split.patients(self.table))

    def result(self, step: str, call: bytes, some: Array | None = None) -> object:
        if some is not None:
            with warnings.catch_warnings(action="ignore"), redirect_stdout(None):
                return self._called(step, loading.SUMMED, call, some)
        if not self._latest or self._latest[:2] != (step, call):
            with hints.hinting(hints.MAY_BE_EMPTY) if self.filtered else nullcontext():
                result = self._called(step, loading.SUMMED, call, np.arange(self.table.rows))
            self._latest, self.parts_tried = (step, call, result), 0
        return self._latest[2]

    def may_quote(self, key: str) -> bool:
        return key in self.table.columns or key in literals.quoted(self.text)

    def column(self, order: MakeColumn) -> Array:
        step, rows = order.change.step, self.table.rows
        if self.patients.count() < order.least:  # Even an error would tell of a few rows.
            raise PolicyError(
                f"The step {step} needs a `where` that keeps at least {order.least} patients here (min_rows). Derive "
                "the column before that criterion, or leave this node out."
            )
        if not rows:
            return np.zeros(0)
        values = self._called(step, loading.COLUMN, base64.b64decode(order.change.call), np.arange(rows))
        if isinstance(values, pd.Series):
            values = _aligned(values, rows)
        array = np.asarray(values if isinstance(values, list) or type(values) is np.ndarray else None)
        if array.dtype.kind not in "biuf" or array.shape not in ((rows,), (rows, 1)):
            raise PlanError(
                f"The step {step} must return one number for each row of its source, in their order, as a NumPy array "
                "or a Series. NaN is a missing value."
            )
        return np.where(np.isfinite(array), array, np.nan).astype(np.float64).ravel()

    def _called(self, step: str, kind: str, encoded: bytes, rows: Array) -> object:
        """The text is run anew for each call, so that a result cannot depend on which calls this worker has had."""
        if (loading.steps(self.text) or {}).get(step) != kind:  # This is the list that the owner was shown.
            raise PolicyError(f"The approved analysis has no @{kind} step {step}.")
        call, seed = Call.decoded(encoded), seeds.derive(0, self.node, step, hashlib.sha256(encoded).hexdigest())
        randomness.seed(seed)
        generators.seed_global(seed)
        analysis = loading.load(self.text, call.fields)
        require(isinstance(analysis, Analysis), "This plan is no analysis.")
        setup = Setup(self.text, ANALYSIS, {}, columns=call.columns, labels=Labels())
        table = as_pooled(self.table, self.patients.numbers, self.text, call)
        source = Source(Reader(table, setup, are_spelled=True), rows, training=True, path=None)
        return getattr(analysis, step)(source, **call.arguments)


def _aligned(values: pd.Series, rows: int) -> Array | None:
    """As pandas would align it with `source.frame()`. None unless it has a number for each of those rows."""
    is_whole = len(values) == rows and set(values.index) == set(range(rows))
    if not is_whole or not pd.api.types.is_numeric_dtype(values):
        return None
    return values.sort_index().to_numpy(np.float64, na_value=np.nan)
