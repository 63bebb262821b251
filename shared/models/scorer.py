"""What `Model` needs from a framework, and the columns that it makes of a model's outputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedmq.shared.data.source import Source
from fedmq.shared.data.spelling import Label, Spelled
from fedmq.shared.models.description import Description
from fedmq.shared.models.new_rows import NewReader, NewRows, NewSource
from fedmq.shared.serde.tensors import Array

Columns = dict[str, Array]
_MOST_CLASSES = 32  # that are followed through the plan's `data`


class Scorer(ABC):
    """`model` is the module or the estimator, whose numbers are good to `precision`. Each call has its own `plan`."""

    model: Any
    precision: float

    @abstractmethod
    def outputs(self, plan: Any, source: Source) -> Array:
        """What the model gives for each row that the plan's `data` makes."""

    @abstractmethod
    def targets(self, plan: Any, source: Source) -> Array:
        """What those would be compared with."""

    @abstractmethod
    def columns(self, plan: Any, outputs: Array, sample: NewRows) -> Columns:
        """The outputs as people read them. Each row of `outputs` is flat, and `sample` is one of those rows."""

    def outcome(self, plan: Any, sample: NewRows, classes: int) -> str | None:
        """The column that the model predicts, if the plan takes it as it is. One that it recodes has no name."""
        numbers = np.arange(min(classes, _MOST_CLASSES))
        try:
            reader = NewReader(sample.subset(np.zeros_like(numbers)), numbers)
            targets = self.targets(plan, NewSource(reader, len(numbers)))
        except Exception:
            return None
        is_plain = len(reader.targets) == 1 and np.array_equal(np.ravel(targets), numbers)
        return next(iter(reader.targets)) if is_plain else None


def of_classes(probabilities: Array, labels: Sequence[Label]) -> Columns:
    columns = {f"probability_{label}": probabilities[:, place] for place, label in enumerate(labels)}
    return {"prediction": np.array(labels)[probabilities.argmax(axis=1)], **columns}


def numbered(name: str, values: Array) -> Columns:
    return {name: values[:, 0]} if values.shape[1] == 1 else {f"{name}_{at}": one for at, one in enumerate(values.T)}


def scale_of(outcome: str | None, description: Description) -> tuple[float, float]:
    """The mean and the deviation by which an outcome was standardised."""
    mean, deviation = Spelled(description.recipe.scale).get(outcome, (0.0, 1.0))
    return mean, deviation
