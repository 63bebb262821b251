"""scikit-learn's SGD losses and their derivatives in the score `p`, for whole batches at once.

Labels `y` are -1 or +1 for a classifier. The conventions at the kinks are scikit-learn's own.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

from fedmq.shared.serde.tensors import Array

Loss = Callable[[Array, Array, float], tuple[Array, Array]]


def _log(p: Array, y: Array, _: float) -> tuple[Array, Array]:
    return np.logaddexp(0, -p * y), -y * expit(-p * y)


def _hinge_at(threshold: float) -> Loss:
    return lambda p, y, _: (np.maximum(0, threshold - p * y), -y * (p * y <= threshold))


def _squared_hinge(p: Array, y: Array, _: float) -> tuple[Array, Array]:
    slack = np.maximum(0, 1 - p * y)
    return slack**2, -2 * y * slack


def _modified_huber(p: Array, y: Array, _: float) -> tuple[Array, Array]:
    slack = np.maximum(0, 1 - p * y)
    return np.where(slack <= 2, slack**2, -4 * p * y), -2 * y * np.minimum(slack, 2)


def _squared_error(p: Array, y: Array, _: float) -> tuple[Array, Array]:
    return (p - y) ** 2 / 2, p - y


def _huber(p: Array, y: Array, epsilon: float) -> tuple[Array, Array]:
    clipped = np.clip(p - y, -epsilon, epsilon)
    return clipped * (p - y - clipped / 2), clipped


def _insensitive(p: Array, y: Array, epsilon: float) -> tuple[Array, Array]:
    excess = np.maximum(0, np.abs(p - y) - epsilon)
    return excess, np.sign(p - y) * (excess > 0)


def _squared_insensitive(p: Array, y: Array, epsilon: float) -> tuple[Array, Array]:
    excess = np.maximum(0, np.abs(p - y) - epsilon)
    return excess**2, 2 * np.sign(p - y) * excess


REGRESSION: dict[str, Loss] = {
    "squared_error": _squared_error,
    "huber": _huber,
    "epsilon_insensitive": _insensitive,
    "squared_epsilon_insensitive": _squared_insensitive,
}
ALL: dict[str, Loss] = REGRESSION | {
    "log_loss": _log,
    "hinge": _hinge_at(1),
    "perceptron": _hinge_at(0),
    "squared_hinge": _squared_hinge,
    "modified_huber": _modified_huber,
}
