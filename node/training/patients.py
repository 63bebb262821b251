"""A private run's training data, built patient by patient.

The plan's `data` is given one patient's rows at a time, so what it makes of them depends on nobody else's. fedmq's own
checks cover the whole table, whichever rows a holdout has chosen.
"""

import math
import secrets
import sys
import traceback
from collections.abc import Callable, Hashable, Sequence, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedmq.node.training import declared
from fedmq.node.training.mixing import require_not_mixing
from fedmq.node.training.trainer import Trainer
from fedmq.shared import weights
from fedmq.shared.data import split
from fedmq.shared.data.reader import Names, Reader
from fedmq.shared.data.source import Source
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.data.table import Table
from fedmq.shared.errors import OnError, PlanError
from fedmq.shared.plans.plan import Plan
from fedmq.shared.privacy.dp.isolation import isolated
from fedmq.shared.serde.messages import Labels, Setup
from fedmq.shared.serde.tensors import Array

if TYPE_CHECKING:
    import pandas as pd

_DRAWN = 32  # patients on whom a plan is tried before it trains
_COMPARED = 256  # patients on whom its `data` is tried, where there is no budget
_UNSET = object()
_BLOCK = 4096  # patients whose own small datasets exist at one time


@dataclass(frozen=True)
class PrivateRows:
    """The plan's dataset, and for each of its rows the patient's number, in ascending order and below `count`.

    `on_error` is told when the plan fails on a patient.
    """

    dataset: Sized
    numbers: Array
    count: int
    on_error: OnError

    def __len__(self) -> int:
        return len(self.numbers)


class PatientReader(Reader):
    """Columns are checked and converted once, for the whole table, and then cut to a patient's rows."""

    def __init__(self, table: Table, setup: Setup) -> None:
        super().__init__(table, setup)
        self._every_row = np.arange(table.rows)
        self._frame: pd.DataFrame | None = None
        self._arrays: dict[Hashable, Array] = {}

    def frame(self, rows: Array) -> "pd.DataFrame":
        if self._frame is None:
            self._frame = super().frame(self._every_row)
        return self._frame.take(rows).reset_index(drop=True)

    def features(self, rows: Array, targets: Sequence[str], features: Names | None, dtype: type[np.floating]) -> Array:
        names = features if isinstance(features, str | None) else tuple(features)
        return self._once(Reader.features, tuple(targets), names, dtype)[rows]

    def target(self, rows: Array, name: str, numbered: bool) -> Array:
        return self._once(Reader.target, name, numbered)[rows]

    def _labelled(self, rows: Array, name: str, numbered: bool) -> Array:
        own = declared.categories_of(self._raw, name)
        if self._setup.labels:
            declared.require_covered(own, Spelled(self._setup.labels.categories).get(name, ()))
        return super()._labelled(rows, name, numbered)

    def _once(self, method: Callable[..., Array], *arguments: object) -> Array:
        if (method, arguments) not in self._arrays:
            self._arrays[method, arguments] = method(self, self._every_row, *arguments)
        return self._arrays[method, arguments]


class PrivateData:
    """Under a budget, whether a job fails must not depend on one patient, so one whom the plan fails on is left out."""

    def __init__(self, table: Table, setup: Setup, plan: Plan, trainer: Trainer, budgeted: bool) -> None:
        self._plan, self._trainer, self._budgeted = plan, trainer, budgeted
        self._patients, self._reader = split.patients(table), PatientReader(table, setup)
        split.require_known_patients(table, self._patients)
        self._own = declared.labels(table, setup, trainer, budgeted)
        self._labels = setup.labels
        self._agreed = setup.labels or Labels()
        declared.require_agreed(self._own, self._agreed)
        self._reported = False

    def examine(self) -> None:
        """Refuse a plan that would be safe, but learn nothing or the wrong thing.

        Under a budget each refusal takes most of a sample that is drawn in secret, so that no one patient decides it.
        """
        everyone = _rows_by_patient(self._patients, np.arange(len(self._patients)))
        sample = [secrets.choice(everyone) for _ in range(_DRAWN)]
        compared = sample if self._budgeted else everyone[:: math.ceil(len(everyone) / _COMPARED)]
        require_not_mixing(lambda rows: self._trainer.fingerprints(self._data(rows)), compared, self._budgeted)
        errors: list[Exception] = []
        drawn = self._gathered(sample, errors.append)
        if 2 * len(errors) > _DRAWN:
            raise errors[0]
        first_rows = np.unique(drawn.numbers, return_index=True)[1]
        if len(first_rows) > (_DRAWN // 2 if self._budgeted else 0):
            self._trainer.examine(drawn.dataset, first_rows)

    def of(self, rows: Array) -> PrivateRows:
        self._trainer.seed_secretly()
        return self._gathered(_rows_by_patient(self._patients, rows), self._on_error)

    def _on_error(self, error: Exception) -> None:
        if not self._budgeted or isinstance(error, MemoryError):
            raise error
        if not self._reported:
            self._reported = True
            print("The plan failed on a patient, who is left out:", *traceback.format_exception(error), file=sys.stderr)

    def _gathered(self, patients: Sequence[Array], on_error: OnError) -> PrivateRows:
        blocks, sizes = [], np.zeros(len(patients), np.int64)
        for span in weights.spans(len(patients), _BLOCK):
            parts = []
            for number in range(len(patients))[span]:
                try:
                    part = self._data(patients[number])
                    self._trainer.require_fitting(part, self._own, self._agreed)
                    sizes[number] = len(part)
                except Exception as error:
                    on_error(error)
                    continue
                parts.append(part)
            blocks.append(self._trainer.joined(parts))
        numbers = np.repeat(np.arange(len(patients)), sizes)
        return PrivateRows(self._trainer.joined(blocks), numbers, len(patients), on_error)

    def _data(self, rows: Array) -> Sized:
        source = Source(self._reader, rows, training=True, path=None)
        with isolated([self._plan]):
            before = dict(vars(self._plan))
            dataset = self._trainer.dataset(source, self._labels)
            changed = [name for name, value in vars(self._plan).items() if before.get(name, _UNSET) is not value]
        if changed:
            raise PlanError(
                f"With `dp`, `data` is called for each patient alone, and cannot keep anything in self.{changed[0]}. "
                "Make that a field or a constant."
            )
        return dataset


def _rows_by_patient(patients: Array, rows: Array) -> list[Array]:
    order = rows[np.argsort(patients[rows], kind="stable")]
    return np.split(order, np.flatnonzero(np.diff(patients[order])) + 1) if len(rows) else []
