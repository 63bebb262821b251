"""A private run's training data, built patient by patient.

The plan's `data` is given one patient's rows at a time, so what it makes of them depends on nobody else's. fedmq's own
checks cover the whole table, whichever rows a holdout has chosen.
"""

import copy
import sys
import traceback
from collections.abc import Callable, Hashable, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmq.node.worker import declared
from fedmq.node.worker.trainer import OnError, Trainer
from fedmq.shared import weights
from fedmq.shared.errors import PlanError
from fedmq.shared.plans import split
from fedmq.shared.plans.plan import Plan
from fedmq.shared.plans.source import Names, Source
from fedmq.shared.serde.messages import Setup
from fedmq.shared.serde.tensors import Array
from fedmq.shared.spelling import Spelled
from fedmq.shared.table import Table

_EXAMINED = 32  # patients on whom a plan is tried before it trains
_BLOCK = 4096  # patients whose own small datasets exist at one time


@dataclass(frozen=True)
class Patients:
    """The plan's dataset, and for each of its rows the patient's number, in ascending order and below `count`.

    `on_error` is told when the plan fails on a patient.
    """

    dataset: Sized
    numbers: Array
    count: int
    on_error: OnError

    def __len__(self) -> int:
        return len(self.numbers)


class PatientSource(Source):
    """Some rows of a table. Columns are checked and converted once, for the whole table, and then cut to size."""

    def __init__(self, table: Table, setup: Setup) -> None:
        super().__init__(table, np.arange(table.rows), training=True, setup=setup, path=None)
        self._whole, self._converted = copy.copy(self), dict[Hashable, Any]()

    def of(self, rows: Array) -> "PatientSource":
        part = copy.copy(self)
        part._rows = rows
        return part

    def frame(self) -> Any:
        return self._once(Source.frame).take(self._rows).reset_index(drop=True)

    def _features(self, targets: list[str], features: Names | None, dtype: Any) -> Array:
        names = features if isinstance(features, str | None) else tuple(features)
        return self._once(Source._features, tuple(targets), names, dtype)[self._rows]

    def _target(self, name: str, numbered: bool) -> Array:
        return self._once(Source._target, name, numbered)[self._rows]

    def _labelled(self, name: str, numbered: bool) -> Array:
        own = declared.categories_of(self._raw, name)
        if self._setup.labels:
            declared.require_covered(own, Spelled(self._setup.labels.categories).get(name, ()))
        return super()._labelled(name, numbered)

    def _once(self, method: Callable[..., Any], *arguments: Hashable) -> Any:
        if (method, arguments) not in self._converted:
            self._converted[method, arguments] = method(self._whole, *arguments)
        return self._converted[method, arguments]


class PrivateData:
    """Under a budget, whether a job fails must not depend on one patient, so one whom the plan fails on is left out."""

    def __init__(self, table: Table, setup: Setup, plan: Plan, trainer: Trainer, budgeted: bool) -> None:
        self._plan, self._trainer, self._budgeted = plan, trainer, budgeted
        self._patients, self._source = split.patients(table), PatientSource(table, setup)
        split.require_known_patients(table, self._patients)
        self._classes = declared.labels(table, setup, trainer, budgeted).classes
        declared.require_covered(self._classes, setup.labels.classes if setup.labels else ())
        self._reported = False

    def examine(self) -> None:
        """Refuse a plan that would be safe, but learn the wrong thing. Every run tries the same patients."""
        everyone = _rows_by_patient(self._patients, np.arange(len(self._patients)))
        chosen = everyone[:: -(-len(everyone) // _EXAMINED)]
        errors: list[Exception] = []
        apart = self._gathered(chosen, errors.append)
        if len(errors) in (0, len(chosen)):
            self._require_not_mixing(np.concatenate(chosen), apart.dataset)
        if len(errors) == len(chosen):
            raise errors[0]
        if len(apart):
            self._trainer.require_classes(apart.dataset, self._classes)
            self._trainer.examine(apart.dataset)

    def of(self, rows: Array) -> Patients:
        self._trainer.seed_secretly()
        return self._gathered(_rows_by_patient(self._patients, rows), self._on_error, self._classes)

    def _on_error(self, error: Exception) -> None:
        if not self._budgeted or isinstance(error, MemoryError):
            raise error
        if not self._reported:
            self._reported = True
            print("The plan failed on a patient, who is left out:", *traceback.format_exception(error), file=sys.stderr)

    def _gathered(self, patients: Sequence[Array], on_error: OnError, classes: Sequence[Any] = ()) -> Patients:
        blocks, sizes = [], np.zeros(len(patients), np.int64)
        for span in weights.spans(len(patients), _BLOCK):
            parts = []
            for number in range(len(patients))[span]:
                try:
                    part = self._data(patients[number])
                    self._trainer.require_classes(part, classes)
                except Exception as error:
                    on_error(error)
                    continue
                sizes[number] = len(part)
                parts.append(part)
            blocks.append(self._trainer.joined(parts))
        numbers = np.repeat(np.arange(len(patients)), sizes)
        return Patients(self._trainer.joined(blocks), numbers, len(patients), on_error)

    def _data(self, rows: Array) -> Sized:
        attributes = vars(self._plan)
        before = dict(attributes)
        try:
            dataset = self._trainer.dataset(self._source.of(rows))
            changed = [name for name, value in attributes.items() if name not in before or before[name] is not value]
        finally:
            attributes.clear()
            attributes.update(before)
        if changed:
            raise PlanError(
                f"With `dp`, `data` is called for each patient alone, and cannot keep anything in self.{changed[0]}. "
                "Make that a field or a constant."
            )
        return dataset

    def _require_not_mixing(self, rows: Array, apart: Sized) -> None:
        """`apart` is what `data` made of these rows patient by patient."""
        try:
            first, second = (self._trainer.fingerprints(self._data(rows)) for _ in range(2))
        except Exception:  # Then there is nothing to compare with, and training never calls it like this.
            return
        is_random = not _alike(first, second)
        if not is_random and not _alike(first, self._trainer.fingerprints(apart)):
            raise PlanError(
                "With `dp`, `data` is called for each patient alone, and this one needs the other rows: as a mean, a "
                "deviation, a row's position or get_dummies do. Use constants, or a Preprocessor fitted on public data."
            )


def _rows_by_patient(patients: Array, rows: Array) -> list[Array]:
    order = rows[np.argsort(patients[rows], kind="stable")]
    return np.split(order, np.flatnonzero(np.diff(patients[order])) + 1) if len(rows) else []


def _alike(first: Array, second: Array) -> bool:
    """`data` may put the rows in another order."""
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return len(first) == len(second) and np.allclose(np.sort(first), np.sort(second), 0, 1e-4 * scale, equal_nan=True)
