"""The arithmetic of scikit-learn's SGD, as functions of an estimator. None of them changes it.

Several classes are one against the rest, as in scikit-learn.
"""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy import sparse
from sklearn.linear_model import SGDClassifier, SGDRegressor

from fedmq.shared.errors import OptimizerError
from fedmq.shared.optim import sklearn_losses
from fedmq.shared.serde.tensors import Array
from fedmq.shared.weights import Weights

Estimator: TypeAlias = SGDClassifier | SGDRegressor
Matrix: TypeAlias = Array | sparse.sparray | sparse.spmatrix
# The losses whose slope grows with the error, so that a step which is too long makes the next one longer.
_SQUARED = ("squared_error", "squared_hinge", "squared_epsilon_insensitive", "modified_huber")
_CALM = 0.2  # A step is lengthened to at most this share of a stable one, since a longer one is noisier.
_STEEPEST = 1e12  # scikit-learn cuts a slope to this.
_SMALL_SIDE = 256  # the most rows or features for which a batch's curvature is worked out, and not bounded


@dataclass(frozen=True)
class LastBatch:
    """The one behind a model's gradients. With differential privacy its `X` must not set the rate."""

    rows: int
    X: Matrix | None = None


def require_weights(model: Estimator) -> None:
    if not hasattr(model, "coef_"):
        raise OptimizerError("The estimator has no weights yet. Call set_init_params first.")


def scores(model: Estimator, X: Matrix) -> Array:
    """The decision function, with one column for each output."""
    require_weights(model)
    if np.ndim(X) != 2 or X.shape[1] != model.coef_.shape[-1]:
        raise OptimizerError(f"X must have {model.coef_.shape[-1]} columns, but its shape is {np.shape(X)}.")
    return X @ np.atleast_2d(model.coef_).T + model.intercept_


def losses_and_slopes(model: Estimator, X: Matrix, y: Array) -> tuple[Array, Array]:
    """For each row and output: the loss without the penalty, and its derivative by the score."""
    predicted = scores(model, X)
    if len(y) != len(predicted) or not len(y):
        raise OptimizerError(f"A batch needs rows, and one target for each: there are {len(y)} for {len(predicted)}.")
    targets, weights = _one_against_rest(model, y) if isinstance(model, SGDClassifier) else (y[:, None], 1.0)
    losses, slopes = sklearn_losses.ALL[model.loss](predicted, targets, model.epsilon)
    return losses * weights, slopes.clip(-_STEEPEST, _STEEPEST) * weights


def with_l2(model: Estimator, gradients: Weights) -> Weights:
    """The gradients of a mean loss, with that of the L2 penalty added."""
    _, l2 = penalties(model)
    return gradients | {"coef_": gradients["coef_"] + l2 * model.coef_}


def penalties(model: Estimator) -> tuple[float, float]:
    """The strengths of the L1 and the L2 penalty."""
    if model.penalty is None:
        return 0.0, 0.0
    share = {"l1": 1.0, "l2": 0.0}.get(model.penalty, model.l1_ratio)
    return model.alpha * share, model.alpha * (1 - share)


def rate(model: Estimator, batch: LastBatch) -> float:
    """A rate that decays counts rows, so a batch goes as far as its rows would one by one, if that is stable."""
    single = _rate_of_row(model)
    if batch.X is None or batch.rows == 1 or model.learning_rate not in ("optimal", "invscaling"):
        return single
    stable = 1 / _curvature(model, batch.X)
    least = min(single, stable) if model.loss in _SQUARED else single
    return max(least, min(batch.rows * single, _CALM * stable))


def _curvature(model: Estimator, X: Matrix) -> float:
    """Of a batch's mean loss, in the direction in which it is largest."""
    if min(X.shape) <= _SMALL_SIDE:
        gram = X @ X.T if X.shape[0] < X.shape[1] else X.T @ X
        largest = np.linalg.eigvalsh(gram if isinstance(gram, np.ndarray) else gram.toarray())[-1]
    else:
        largest = np.square(X if isinstance(X, np.ndarray) else X.data).sum()
    of_loss = 2 if model.loss in _SQUARED and model.loss != "squared_error" else 1.0
    if model.loss == "huber":  # It is curved only within epsilon of the target.
        of_loss = float(np.clip(model.epsilon, 1e-3, 1))
    heaviest = max([1.0, *(getattr(model, "class_weight", None) or {}).values()])
    return float(of_loss * heaviest * (largest / X.shape[0] + 1) + penalties(model)[1])


def _rate_of_row(model: Estimator) -> float:
    """The estimator's own learning rate, after the `t_` samples that it has seen."""
    if model.learning_rate == "invscaling":
        return model.eta0 / model.t_**model.power_t
    if model.learning_rate != "optimal":
        return model.eta0
    typical = np.array(model.alpha**-0.25)  # Bottou's heuristic for the first rate, as scikit-learn has it
    first = typical / max(1.0, sklearn_losses.ALL[model.loss](-typical, np.array(1.0), model.epsilon)[1])
    return float(1 / (model.alpha * (1 / (first * model.alpha) + model.t_ - 1)))


def _one_against_rest(model: Estimator, y: Array) -> tuple[Array, Array | float]:
    """For each row and output: the target, -1 or +1, and the weight from `class_weight`."""
    classes, class_weight = model.classes_, model.class_weight
    is_class = y[:, None] == classes
    if not is_class.any(axis=1).all():
        raise OptimizerError(f"A label is not among the model's {len(classes)} classes.")
    is_binary = len(classes) == 2  # Two classes have one output, which is positive for the second.
    targets = np.where(is_class[:, 1:] if is_binary else is_class, 1.0, -1.0)
    if not class_weight:
        return targets, 1.0
    by_class = np.array([class_weight.get(label, 1.0) for label in classes.tolist()])
    if is_binary:
        return targets, (is_class @ by_class)[:, None]
    return targets, np.where(is_class, by_class, 1.0)
