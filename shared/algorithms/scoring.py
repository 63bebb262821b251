"""What every step that measures a model shares: its arguments, and the counts behind any metric."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedmq.shared.algorithms import metrics
from fedmq.shared.algorithms.metrics import Classes, Family, Predictions
from fedmq.shared.algorithms.plan_step import PlanRows
from fedmq.shared.algorithms.rows import Patients
from fedmq.shared.errors import PlanError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

_REMEDY = "Evaluate on more rows"


@dataclass(frozen=True)
class Scoring:
    """The model has `outputs` scores for each row. Of two labels, the larger lies above `between`.

    A row that is `multilabel` has a label for each score.
    """

    metrics: Sequence[str]
    outputs: int
    between: float
    smaller_is_positive: bool
    multilabel: bool = field(default=False, kw_only=True)

    @property
    def is_binary(self) -> bool:
        return self.outputs <= 2 and not self.multilabel

    def predictions(self, rows: PlanRows, gate: Gate) -> Predictions:
        """A node without rows has them in the right shape too, since it must add its zeros to a secure sum."""
        gate.require_patients(rows.patients.count(), rows.side)
        found = rows.measured(self.metrics).predictions
        if found is None:
            targets = self.outputs if self.multilabel or metrics.among(self.metrics, Family.ERRORS) else 1
            targets = 2 if metrics.among(self.metrics, Family.PAIRS) else targets
            found = Predictions(np.zeros((0, self.outputs)), np.zeros((0, targets)))
        if not metrics.among(self.metrics, *metrics.OF_SCORES):
            return found
        if found.outputs != self.outputs:
            raise PlanError(f"The model gives {found.outputs} scores for each row here, and not {self.outputs}.")
        patients = rows.patients.spread_over(len(found.scores))
        # Weights can make the scores a copy of any column, and then every metric is a sum over that column.
        gate.require_rarer_side(patients.rarer_side(_mixed(found.scores), gate), "the model's scores", _REMEDY)
        gate.require_rarer_side(patients.rarer_side(_mixed(found.targets), gate), "the outcome", _REMEDY)
        if metrics.among(self.metrics, Family.CONFUSION, *metrics.OF_CHANCES):
            require_classes(self.classes(found), patients, gate)
        if needing := metrics.among(self.metrics, *metrics.OF_CHANCES):
            if found.kind == "margins":
                raise PlanError(f'{needing[0]} needs probabilities, which this model lacks. Use loss="log_loss".')
            for logits in self.classes(found).logits.T:
                require_chances(logits, patients, gate)
        return found

    def classes(self, predictions: Predictions) -> Classes:
        return predictions.classes(self.between, self.smaller_is_positive)


def require_classes(classes: Classes, patients: Patients, gate: Gate) -> None:
    """For a result that shows how many rows each class has."""
    rows, columns = np.nonzero(classes.truth)
    gate.require_cells(patients[rows].by_cell(columns, classes.truth.shape[1]), "A class", _REMEDY)


def require_chances(logits: Array, patients: Patients, gate: Gate) -> None:
    """For sums that weigh each row by its chance of either label."""
    for side in (logits, -logits):
        gate.require_spread(patients.largest(-np.logaddexp(0, side)))


def _mixed(values: Array) -> Array:
    """One number for each row, which is the same for rows that are the same."""
    width = math.prod(values.shape[1:])
    return (values.reshape(len(values), width) * np.cos(np.arange(width))).sum(axis=1)
