"""The sum of patients' gradients of a linear model, each cut to a norm. The counterpart of `clipping`."""

import numpy as np
from scipy import sparse

from fedmq.shared.optim.sklearn_sgd import Matrix
from fedmq.shared.serde.tensors import Array


def clipped_sum(X: Matrix, slopes: Array, patients: Array, clip: float) -> Array:
    """The sum of the patients' gradients, each clipped to the norm `clip`. One that is not finite counts as zero.

    A row's gradient is the outer product of its `slopes` and its row of `X`, which may be sparse.
    """
    patients = np.unique(patients, return_inverse=True)[1]
    sound = np.flatnonzero(np.isfinite(slopes).all(axis=1) & np.isfinite(_squared_norms(X)))
    X, slopes = X[sound], slopes[sound]
    shape = (patients.max() + 1, len(sound))

    def by_patient(output: int) -> Matrix:
        """Each patient's gradient of the weights of one output."""
        places = (patients[sound], np.arange(len(sound)))
        return sparse.csr_array((slopes[:, output], places), shape) @ X

    outputs = range(slopes.shape[1])
    norms = np.sqrt(sum(_squared_norms(by_patient(output)) for output in outputs))
    finite = np.flatnonzero(np.isfinite(norms))
    factors = clip / np.maximum(norms[finite], clip)
    return np.array([factors @ by_patient(output)[finite] for output in outputs])


def _squared_norms(matrix: Matrix) -> Array:
    squares = matrix * matrix if isinstance(matrix, np.ndarray) else matrix.multiply(matrix)
    return np.ravel(squares.sum(axis=1))
