"""An `SGDClassifier` or `SGDRegressor` behind the common interface.

`partial_fit` steps once for each sample, so it cannot give the gradient of a batch. Gradients here are closed
forms instead, from `sklearn_sgd`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.linear_model import SGDClassifier, SGDRegressor

from fedmq.shared.errors import OptimizerError
from fedmq.shared.optim import sklearn_losses, sklearn_sgd
from fedmq.shared.optim.model import Model, Value, Values, check_fit, native
from fedmq.shared.optim.sklearn_sgd import Estimator, Matrix
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed
from fedmq.shared.weights import Weights

_NAMES = ("coef_", "intercept_")
_RATES = ("constant", "adaptive", "invscaling", "optimal")


class SklearnModel(Model):
    """An `SGDClassifier` or `SGDRegressor` as fedmq's optimizers see it: weights and gradients in dicts.

    It takes an estimator, which is not copied, or the class of one. The estimator is the attribute `model`, and its
    weights are "coef_" and "intercept_". Call `set_init_params` first, unless it is already fitted.

    Example:
        model = SklearnModel(SGDClassifier(loss="log_loss"))
        model.set_init_params({"n_features": 2, "n_classes": 2})
        loss = model.train([[0.0, 1.0], [1.0, 0.0]], [0, 1])
        model.apply_updates({name: -0.1 * gradient for name, gradient in model.get_gradients().items()})
    """

    model: Estimator

    def __init__(self, model: Estimator | type[Estimator]) -> None:
        if not issubclass(model if isinstance(model, type) else type(model), SGDClassifier | SGDRegressor):
            name = getattr(model, "__name__", type(model).__name__)
            raise OptimizerError(f"An SGDClassifier or an SGDRegressor is needed, not {name}.")
        self.model = model() if isinstance(model, type) else model
        self.is_classifier = isinstance(self.model, SGDClassifier)
        self._gradients: Weights | None = None
        self.batch = sklearn_sgd.LastBatch(1)
        self._validate()

    def get_params(self) -> dict[str, Any]:
        """The estimator's hyperparameters, as its own `get_params` gives them."""
        return self.model.get_params()

    def set_params(self, **params: object) -> dict[str, object]:
        """Set hyperparameters of the estimator, and return `params`. If one is invalid, raise and change nothing."""
        before = self.get_params()
        try:
            self.model.set_params(**params)
            self._validate()
        except (ValueError, TypeError, OptimizerError) as error:
            self.model.set_params(**before)
            raise OptimizerError(str(error)) from None
        return params

    def set_init_params(self, sizes: Mapping[str, Any]) -> None:
        """Give the estimator zero weights of the right shape.

        `sizes` has "n_features". For a classifier it also has "classes", the labels themselves, or "n_classes" for
        labels that count from 0.
        """
        sizes = sizes if isinstance(sizes, Mapping) else {}
        features = sizes.get("n_features")
        count = sizes.get("n_classes", len(sizes.get("classes", ())))
        if not _at_least(features, 1) or (self.is_classifier and not _at_least(count, 2)):
            raise OptimizerError(
                "set_init_params needs n_features of 1 or more, and for a classifier n_classes of 2 or more."
            )
        outputs = count if self.is_classifier and count > 2 else 1
        if self.is_classifier:
            self.model.classes_ = np.array(sizes.get("classes", range(count)))
            weighted = set(self.model.class_weight or ())
            classes = set(self.model.classes_.tolist())
            if weighted - classes and classes - weighted:
                unknown = sorted(map(repr, weighted - classes))
                raise OptimizerError(f"class_weight names {listed(unknown)}, which the model's classes do not include.")
        self.model.coef_ = np.zeros((outputs, features) if self.is_classifier else features)
        self.model.intercept_ = np.zeros(outputs)
        self.model.n_features_in_ = features
        self.model.t_ = 1.0
        self._gradients = None

    def _own(self) -> Weights:
        sklearn_sgd.require_weights(self.model)
        return {name: getattr(self.model, name) for name in _NAMES}

    def _trainable(self) -> Weights:
        return {name: array for name, array in self._own().items() if name == "coef_" or self.model.fit_intercept}

    def get_weights(self, trainable: bool = False) -> Weights:
        return {name: array.copy() for name, array in (self._trainable() if trainable else self._own()).items()}

    def set_weights(self, weights: Values) -> None:
        check_fit(weights, self._own(), "The weights")
        for name, value in weights.items():
            setattr(self.model, name, np.array(value, np.float64))

    def get_gradients(self) -> Weights:
        """A copy of the gradients from the last `train` or `set_gradients`. Raises if there has been neither."""
        if self._gradients is None:
            raise OptimizerError("There are no gradients yet. Call train(X, y) first.")
        return {name: array.copy() for name, array in self._gradients.items()}

    def set_gradients(self, gradients: Values) -> None:
        """Replace the gradients that an optimizer's next `step` will use. One that is not named becomes zero."""
        check_fit(gradients, self._own(), "The gradients")
        own = self._trainable()
        self._gradients = {name: np.array(gradients.get(name, 0 * own[name]), np.float64) for name in own}

    def apply_updates(self, updates: Values) -> None:
        own = self._own()
        check_fit(updates, own, "The updates")
        for name, value in updates.items():
            setattr(self.model, name, own[name] + value)

    def train(self, X: ArrayLike | Matrix, y: ArrayLike) -> float:
        """Compute the mean gradient of a batch, and return its mean loss. The weights move only in an optimizer's step.

        The gradient includes the estimator's L2 penalty, and the loss includes no penalty. X may be sparse.
        """
        try:
            matrix: Matrix = X if sparse.issparse(X) else np.asarray(X, np.float64)
            targets = np.ravel(y) if self.is_classifier else np.ravel(y).astype(np.float64)
        except (ValueError, TypeError):
            raise OptimizerError("X must hold numbers, and so must the y of a regression.") from None
        losses, slopes = sklearn_sgd.losses_and_slopes(self.model, matrix, targets)
        sums = {"coef_": np.ascontiguousarray((matrix.T @ slopes).T).reshape(self.model.coef_.shape)}
        if self.model.fit_intercept:
            sums["intercept_"] = slopes.sum(axis=0)
        self.batch = sklearn_sgd.LastBatch(rows := len(targets), matrix)
        self._gradients = sklearn_sgd.with_l2(self.model, {name: total / rows for name, total in sums.items()})
        return float(losses.sum() / rows)

    def _validate(self) -> None:
        """Check the hyperparameters. scikit-learn checks them only in `fit`, which is never called here."""
        model, weights = self.model, getattr(self.model, "class_weight", None)
        rules = {
            "loss is unknown": model.loss in (sklearn_losses.ALL if self.is_classifier else sklearn_losses.REGRESSION),
            "penalty is unknown": model.penalty in (None, "l1", "l2", "elasticnet"),
            f"learning_rate must be one of {', '.join(_RATES)}": model.learning_rate in _RATES,
            "eta0 must be above 0": model.learning_rate == "optimal" or model.eta0 > 0,
            "alpha must be above 0": model.alpha > 0 or (model.alpha == 0 and model.learning_rate != "optimal"),
            "l1_ratio must be from 0 to 1": model.penalty != "elasticnet" or 0 <= model.l1_ratio <= 1,
            "average=True would ignore the weights of each round": not model.average,
            'class_weight must be a dict, as "balanced" would differ between nodes': isinstance(weights, dict | None),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise OptimizerError(f"In {model!r}, {broken[0]}.")


@native.register(SklearnModel)
def _as_array(model: SklearnModel, value: Value) -> Array:
    return np.asarray(value, np.float64)


def _at_least(value: object, least: int) -> bool:
    return isinstance(value, int | np.integer) and bool(value >= least)
