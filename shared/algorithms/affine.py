"""A fitted estimator as data. Each that fedmq fits is an affine map of its features, and then a link."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedmq.shared.algorithms.factors import Design, plain
from fedmq.shared.algorithms.learned import Learned
from fedmq.shared.algorithms.predictions import Predictor
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.errors import DataError, PolicyError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

_LARGEST = 1e100  # A larger number could make the output overflow for one chosen patient.
CLUSTERS_NEED_A_STUDY = (
    "Clusters part the patients wherever their centres say, which could single one out. So they need a study that the "
    "owner has approved. Begin one with `cohort.study(directory, title=...)`."
)


@dataclass(frozen=True)
class Affine(Learned):
    """Each output has an intercept, and `coefficients` for the features less their `centres`."""

    features: Sequence[str]
    centres: Sequence[float]
    coefficients: Sequence[Sequence[float]]
    intercepts: Sequence[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        widths = {len(self.features), len(self.centres), *map(len, self.coefficients)}
        require(len(widths) == 1 and len(self.coefficients) == self.outputs > 0, "A model is malformed.")
        numbers = np.concatenate([self.centres, self.intercepts, *self.coefficients])
        require(self.family != "poisson" and (abs(numbers) < _LARGEST).all(), "A model is malformed.")

    @property
    def outputs(self) -> int:
        return len(self.intercepts)

    @property
    def columns(self) -> list[str]:
        return list(self.features)

    def margins(self, rows: Rows) -> Array:
        margins = np.tile(np.array(self.intercepts), (len(rows), 1))
        for factor, centre, own in zip(plain(*self.features), self.centres, np.array(self.coefficients).T, strict=True):
            margins += np.outer(factor.values(rows) - centre, own)
        return margins

    def require_known(self, rows: Rows) -> None:
        for name in self.features:
            if (gaps := ~np.isfinite(rows.floats(name))).any():
                raise DataError(f"Row {gaps.argmax() + 1:,} has no value in {name!r}.")

    def require_broad(self, rows: Rows, gate: Gate) -> None:
        """Its features are held to the rules for a regression's terms."""
        if rows.any_expression:
            return
        if self.family == "clusters":
            raise PolicyError(CLUSTERS_NEED_A_STUDY)
        design = Design(plain(*self.features), [[(at, 0)] for at in range(len(self.features))])
        zeros = [0.0] * len(self.features)
        Predictor("gaussian", design, zeros, zeros, self.outcome).require_broad(rows, gate)
