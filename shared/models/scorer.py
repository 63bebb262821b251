"""What a model needs from its framework, and the columns that it makes of the outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedmq.shared.data.source import Source
from fedmq.shared.data.spelling import Label, Spelled
from fedmq.shared.data.table import BOOLEAN, FLOAT, INTEGER
from fedmq.shared.models.description import Description
from fedmq.shared.models.new_rows import NewRows
from fedmq.shared.models.new_source import NewReader, NewSource
from fedmq.shared.plans.plan import copied
from fedmq.shared.serde.tensors import Array

Columns = dict[str, Array]
Witness = Callable[[bytes], None]  # is shown the bytes of all that the plan's `data` makes
_PATTERN = 24  # rows of 0 and 1, by which a column is known again


class Scorer(ABC):
    """`model` is the module or the estimator, whose numbers are good to `precision`."""

    model: Any
    precision: float

    @abstractmethod
    def outputs(self, plan: Any, source: Source, witness: Witness) -> Array:
        """What the model gives for each row that the plan's `data` makes."""

    @abstractmethod
    def targets(self, plan: Any, source: Source) -> Array:
        """What those would be compared with."""

    @abstractmethod
    def columns(self, plan: Any, outputs: Array, sample: NewRows) -> Columns:
        """The outputs as people read them. Each row of `outputs` is flat, and `sample` is one of those rows."""

    def outcomes(self, plan: Any, sample: NewRows, width: int) -> list[str | None]:
        """The column that each of the model's targets is a copy of, if any."""
        rng = np.random.default_rng(0)
        planted = {name: rng.integers(0, 2, _PATTERN) for name in numeric_columns(sample.description)}
        targets = self.planted_targets(plan, sample, planted)
        if targets is None or targets.size != _PATTERN * width:
            return [None] * width
        names = {values.astype(np.float64).tobytes(): name for name, values in planted.items()}
        return [names.get(one.astype(np.float64).tobytes()) for one in targets.reshape(_PATTERN, width).T]

    def planted_targets(self, plan: Any, sample: NewRows, planted: Mapping[str, Array]) -> Array | None:
        """Those of one row, repeated with these values. None if the plan does not take them."""
        try:
            return self.targets(copied(plan), planted_source(sample, planted))
        except Exception:
            return None

    def values(self, plan: Any, outputs: Array, sample: NewRows) -> Columns:
        """A regression's, each in its outcome's own units."""
        outcomes = self.outcomes(plan, sample, outputs.shape[1])
        means, deviations = np.array([scale_of(outcome, sample.description) for outcome in outcomes]).T
        return named("prediction", means + deviations * outputs, outcomes)


def numeric_columns(description: Description) -> list[str]:
    columns = (one for one in description.setup.columns if one.name not in description.categories)
    return [one.name for one in columns if one.type in (INTEGER, FLOAT, BOOLEAN) and not one.shape]


def planted_source(sample: NewRows, planted: Mapping[str, Array]) -> Source:
    rows = max(map(len, planted.values()), default=2)
    return NewSource(NewReader(sample.subset([0] * rows), planted))


def of_classes(probabilities: Array, labels: Sequence[Label]) -> Columns:
    columns = {f"probability_{label}": probabilities[:, place] for place, label in enumerate(labels)}
    return {"prediction": np.array(labels)[probabilities.argmax(axis=1)], **columns}


def named(kind: str, values: Array, names: Sequence[str | None] = ()) -> Columns:
    """Several columns go by their `names` if all are known, and otherwise by their numbers."""
    if (width := values.shape[1]) == 1:
        return {kind: values[:, 0]}
    suffixes = names if len({*names} - {None}) == width else range(width)
    return {f"{kind}_{suffix}": column for suffix, column in zip(suffixes, values.T, strict=True)}


def scale_of(outcome: str | None, description: Description) -> tuple[float, float]:
    """The mean and the deviation by which an outcome was standardised."""
    mean, deviation = Spelled(description.recipe.scale).get(outcome, (0.0, 1.0))
    return mean, deviation
