"""Steps that run in a plan's worker, on what the plan and its model make of a node's rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from fedmq.shared.algorithms.categories import PatientsByLabel
from fedmq.shared.algorithms.metrics import Predictions
from fedmq.shared.algorithms.rows import Patients
from fedmq.shared.algorithms.step import Step
from fedmq.shared.serde.messages import Side
from fedmq.shared.serde.tensors import Array


@dataclass(frozen=True)
class Measured:
    """A pass of the model over some rows. `means` has a sum and a weight for the loss and the plan's own metrics.

    `overlaps` has the Dice of each image and channel.
    """

    predictions: Predictions | None
    means: Mapping[str, tuple[float, float]]
    overlaps: Array | None = None


@dataclass(frozen=True)
class PlanLabels:
    """The patients with each label of each text target and of each class, and the number of features."""

    categories: PatientsByLabel
    classes: Mapping[str | int | float, int]
    features: int


class PlanRows(Protocol):
    """One side of a node's rows, as the plan's `data` returns them."""

    @property
    def side(self) -> Side: ...

    @property
    def patients(self) -> Patients: ...

    @property
    def text_targets(self) -> Sequence[str]:
        """The text columns that the plan has asked for as its target."""

    def measured(self, metrics: Sequence[str]) -> Measured: ...

    def labels(self) -> PlanLabels: ...


class PlanStep(Step[PlanRows]):
    """It runs the plan's code, so it waits for the plan's approval."""
