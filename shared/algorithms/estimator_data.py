"""What every estimator starts from: the number of complete rows, and the means and spread of their columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from fedmq.shared.algorithms.design import DesignMoments, Model
from fedmq.shared.algorithms.factors import Design, Factor, plain
from fedmq.shared.algorithms.glm import GlmStep
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.errors import DataError
from fedmq.shared.serde.tensors import Array


@dataclass(frozen=True)
class Data:
    """The complete `rows`, with the `means` and `deviations` of the features, and then of an outcome that is a number.

    An estimator is given the features less their `offsets`, over their `divisors`.
    """

    nodes: Nodes
    features: Sequence[str]
    outcome: Factor | None
    rows: int
    dropped: int
    means: Array
    deviations: Array
    offsets: Array
    divisors: Array

    @classmethod
    def of(cls, nodes: Nodes, features: Sequence[str], outcome: Factor | None) -> Self:
        model = _model(features, outcome, intercept=False)
        means = np.zeros(len(model.design.columns))
        for _ in range(2):  # Around their means, large values lose no precision.
            sums = nodes.sum(DesignMoments(model, means, np.ones(len(means))))
            rows, dropped = sums["sizes"].tolist()
            if not rows:
                raise DataError("No row has a value in every column of the model.")
            means = means + (shift := sums["sum"] / rows)
        deviations = np.sqrt(np.maximum(sums["squares"] / rows - shift**2, 0))
        deviations[deviations <= 1e-14 * abs(means)] = 0
        unscaled = {"offsets": np.zeros(len(features)), "divisors": np.ones(len(features))}
        return cls(nodes, features, outcome, rows=rows, dropped=dropped, means=means, deviations=deviations, **unscaled)

    def model(self, intercept: bool = False) -> Model:
        return _model(self.features, self.outcome, intercept)

    def stand_ins(self, ddof: int = 0) -> tuple[pd.DataFrame, Array]:
        """Made-up features and outcomes, which have the means and the covariance of the real ones."""
        varies = self.deviations > 0
        scales = np.where(varies, self.deviations, 1)
        step = GlmStep(self.model(), self.means, scales, "gaussian", trials=None, beta=np.zeros(len(scales)))
        correlations = self.nodes.sum(step)["information"] * np.outer(varies, varies) / (self.rows - ddof)
        values, vectors = np.linalg.eigh(correlations)
        values[values < 1e-13 * values.max()] = 0
        half = (vectors * np.sqrt(values * (len(scales) - ddof / 2))).T * scales
        made = self.means + np.vstack([half, -half])
        features = (made[:, : len(self.features)] - self.offsets) / self.divisors
        return pd.DataFrame(features, columns=self.features), made[:, -1]


def _model(features: Sequence[str], outcome: Factor | None, intercept: bool) -> Model:
    """Its columns are the features, an outcome that is a number, and the intercept."""
    factors = [*plain(*features), *([outcome] if outcome and not outcome.levels else [])]
    columns = [*([(at, 0)] for at in range(len(factors))), *([[]] if intercept else [])]
    return Model(Design(factors, columns), outcome or factors[0])
