"""scikit-learn's KMeans, fitted as on the pooled rows by Lloyd's (1982) algorithm."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmq.shared.algorithms.affine import CLUSTERS_NEED_A_STUDY
from fedmq.shared.algorithms.design import Regression
from fedmq.shared.algorithms.estimator_data import Data
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Sums, Vector
from fedmq.shared.errors import DataError, PolicyError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

MAX_CLUSTERS = 200

# The nodes' half.


@dataclass(frozen=True)
class LloydStep(Regression):
    """For each of the `means`: the rows that are nearest to it, and their sum. And all rows' squared distances."""

    name = "lloyd"
    means: Vector

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        if not rows.any_expression:
            raise PolicyError(CLUSTERS_NEED_A_STUDY)
        sample = self.sample(rows, gate)
        x, means = sample.x, self.means.reshape(-1, sample.x.shape[1])
        require(len(means) <= MAX_CLUSTERS, "A step has too many clusters.")
        nearest = ((means**2).sum(axis=1) - 2 * x @ means.T).argmin(axis=1)
        patients = sample.rows.patients.by_cell(nearest, len(means))
        gate.require_cells(patients, "A cluster", "Use fewer clusters, or an `init` in the midst of the patients")
        return {
            "rows": np.bincount(nearest, minlength=len(means)),
            "sums": np.column_stack([np.bincount(nearest, column, len(means)) for column in x.T]).astype(float),
            "inertia": np.array(((x - means[nearest]) ** 2).sum()),
        }


# The researcher's half.


def fit(estimator: Any, data: Data) -> None:
    middle = (data.means - data.offsets) / data.divisors
    means = np.array(estimator.init, np.float64) - middle
    tolerance = estimator.tol * np.mean((data.deviations / data.divisors) ** 2)

    def assigned(means: Array) -> Sums:
        return data.nodes.sum(LloydStep(data.model(), data.means, data.divisors, means.ravel()))

    sums, iterations = assigned(means), 0
    while iterations < estimator.max_iter:
        if not sums["rows"].all():
            raise DataError(
                "A cluster has no patients. Choose another `init`, in the midst of them, or fewer clusters."
            )
        before, means, iterations = means, sums["sums"] / sums["rows"][:, None], iterations + 1
        sums = assigned(means)
        if ((means - before) ** 2).sum() <= tolerance:
            break
    with warnings.catch_warnings(action="ignore"):
        estimator.fit(means + middle)  # for the attributes that do not depend on the rows
    estimator.cluster_centers_ = means + middle
    estimator.inertia_, estimator.n_iter_ = float(sums["inertia"]), iterations
    del estimator.labels_  # They are the patients'.
