"""scikit-learn's LogisticRegression, fitted as on the pooled rows.

Its objective is minimised by Newton's method, with a proximal step for an L1 penalty (Lee et al. 2014).
"""

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import log_softmax
from sklearn.linear_model import lasso_path

from fedmq.shared.algorithms import newton
from fedmq.shared.algorithms.categories import few_labels
from fedmq.shared.algorithms.design import Regression, Sample
from fedmq.shared.algorithms.estimator_data import Data
from fedmq.shared.algorithms.glm import gram
from fedmq.shared.algorithms.newton import Derivatives
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, Vector
from fedmq.shared.data.spelling import Label, Places
from fedmq.shared.errors import ConfigError, DataError, PolicyError, require
from fedmq.shared.privacy.gate import Gate, weight_classes
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

MAX_COEFFICIENTS = 1_000  # over all classes
MAX_CLASSES = 30

# The nodes' half.


@dataclass(frozen=True)
class SoftmaxStep(Regression):
    """The log-likelihood and score of a multinomial model, and its information in a part for each pair of classes.

    If a few patients have all of a pair's weight, its border is sharp and could be moved past one of them. A study
    allows that among several classes. That part is then left out, and is too small to be missed.
    """

    name = "softmax"
    beta: Vector
    class_weights: Vector

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        sample, classes = self.sample(rows, gate), len(self.model.outcome.levels or ())
        is_sound = 2 <= classes == len(self.class_weights) <= MAX_CLASSES and (self.class_weights > 0).all()
        require(is_sound and len(self.beta) <= 2 * MAX_COEFFICIENTS and not self.model.weights, "A step is malformed.")
        x, y = sample.x, sample.y.astype(np.int64)
        log_chances, weights = log_softmax(x @ self.beta.reshape(classes, -1).T, axis=1), self.class_weights[y]
        self._require_spread(sample, log_chances, gate)
        pairs, upper = list(itertools.combinations(range(classes), 2)), np.triu_indices(x.shape[1])
        information, is_strict = np.zeros((len(pairs), len(upper[0]))), classes == 2 or not rows.any_expression
        for at, (first, second) in enumerate(pairs):
            log_weights = log_chances[:, first] + log_chances[:, second] + np.log(weights)
            if is_strict:
                gate.require_spread(sample.heaviest(log_weights))
            if is_strict or gate.passes(weight_classes(sample.heaviest(log_weights)), gate.fit_for_weights):
                information[at] = gram(x, np.exp(log_weights))[upper]
        residuals = (y[:, None] == np.arange(classes)) - np.exp(log_chances)
        return {
            "likelihood": weights @ log_chances[np.arange(len(y)), y],
            "score": (residuals.T * weights) @ x,
            "information": information,
        }

    def _require_spread(self, sample: Sample, log_chances: Array, gate: Gate) -> None:
        """Other weights would tell the sums of the classes apart, so each class must then pass alone."""
        are_equal = len(set(self.class_weights.tolist())) == 1
        groups = [slice(None)] if are_equal else [sample.y == one for one in range(len(self.class_weights))]
        for group, own in itertools.product(groups, log_chances.T):
            gate.require_spread(sample.rows.patients[group].largest(own[group]))


@dataclass(frozen=True)
class ClassSizes(Regression):
    name = "class-sizes"

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        require(self.model.outcome.levels, "A step is malformed.")
        y = self.sample(rows, gate).y.astype(np.int64)
        return {"rows": np.bincount(y, minlength=len(self.model.outcome.levels or ()))}


# The researcher's half.


def classes_of(nodes: Nodes, target: str, features: Sequence[str]) -> list[Label]:
    if not (found := few_labels(nodes, target, [target, *features], MAX_CLASSES)):
        raise DataError(f"{target!r} has more than {MAX_CLASSES} values, so it is no set of classes.")
    if found.keeping_back:
        raise PolicyError(f"A class of {target!r} has fewer patients than min_cell. Merge it with `derive`.")
    if len(classes := found.levels[target]) < 2:
        raise DataError(f"{target!r} has one value in all rows, so there is nothing to model.")
    return classes


def fit(estimator: Any, data: Data) -> None:
    _Logistic(estimator, data).fit()


class _Logistic:
    """Its coefficients are by output and standardised column, with the intercept last. Two classes have one output."""

    def __init__(self, estimator: Any, data: Data) -> None:
        assert data.outcome and data.outcome.levels
        self._estimator, self._data, self._classes = estimator, data, data.outcome.levels
        self._outputs, size = 1 if len(self._classes) == 2 else len(self._classes), len(data.features)
        is_liblinear, has_intercept = estimator.solver == "liblinear", bool(estimator.fit_intercept)
        width = size + has_intercept
        if is_liblinear and self._outputs > 1:
            raise ConfigError("solver='liblinear' cannot be honoured for more than two classes. Use 'lbfgs' or 'saga'.")
        if self._outputs * width > MAX_COEFFICIENTS:
            raise DataError(f"A logistic regression has at most {MAX_COEFFICIENTS:,} coefficients, over all classes.")
        means, deviations = data.means, data.deviations
        # liblinear penalises its intercept, which therefore cannot take up the means.
        self._centres = means if has_intercept and not is_liblinear else data.offsets
        spreads = np.hypot(deviations, means - self._centres)
        self._scales = np.where(spreads > 1e-14 * abs(means), spreads, 1)
        of_intercept = 1 / _parameter(estimator, "intercept_scaling", 1.0) if is_liblinear else 0
        factors = np.tile(np.append(data.divisors / self._scales, of_intercept)[:width], self._outputs)
        strength, share = _penalty(estimator)
        self._l1, self._l2 = strength * share * factors, strength * (1 - share) * factors**2
        centres, scales = np.append(self._centres, 0)[:width], np.append(self._scales, 1)[:width]
        self._arguments = data.model(has_intercept), centres, scales
        self._weights, self._evaluations = self._class_weights(), 0
        # Adding one vector to every class changes no chance. Where no penalty settles it, the classes add up to zero.
        is_free = (self._l1 + self._l2 == 0)[:width] & (self._outputs > 1)
        self._curvature = np.diag(self._l2) + np.kron(np.ones((self._outputs, self._outputs)), np.diag(is_free))

    def fit(self) -> None:
        estimator, data = self._estimator, self._data
        labels = [*data.features, *(["Intercept"] if estimator.fit_intercept else [])] * self._outputs
        beta, _ = newton.maximised(
            self._penalised,
            np.zeros(len(labels)),
            labels,
            is_concave=not (self._l1 + self._l2).any(),
            is_logistic=not (self._l1 + self._l2).any(),
            uphill=self._proximal if self._l1.any() else newton.uphill,
            most_steps=estimator.max_iter,
        )
        beta = beta.reshape(self._outputs, -1)
        slopes = beta[:, : len(data.features)] / self._scales
        constants = beta[:, -1] if estimator.fit_intercept else 0
        estimator.coef_ = slopes * data.divisors
        estimator.intercept_ = constants + slopes @ (data.offsets - self._centres)
        estimator.classes_ = np.array(self._classes, object if isinstance(self._classes[0], str) else None)
        estimator.n_iter_ = np.array([self._evaluations - 1], np.int32)

    def _class_weights(self) -> Array:
        given: str | Mapping[Label, float] | None = self._estimator.class_weight
        weights, places = np.ones(len(self._classes)), Places(self._classes)
        if given == "balanced":
            return self._data.rows / (len(weights) * self._data.nodes.sum(ClassSizes(*self._arguments))["rows"])
        if not isinstance(given, Mapping | None) or not all(
            label in places and isinstance(weight, int | float | np.number) and 0 < weight < math.inf
            for label, weight in (given or {}).items()
        ):
            raise ConfigError(
                f"class_weight must be 'balanced', or map to weights above 0 from {listed(map(repr, self._classes))}."
            )
        for label, weight in (given or {}).items():
            weights[places[label]] = weight
        return weights

    def _penalised(self, beta: Array) -> Derivatives:
        classes, width = len(self._classes), len(beta) // self._outputs
        self._evaluations += 1
        every = np.append(np.zeros(classes * width - len(beta)), beta)
        sums = self._data.nodes.sum(SoftmaxStep(*self._arguments, every, self._weights))
        information, part = np.zeros((classes, width, classes, width)), np.zeros((width, width))
        for (first, second), upper in zip(itertools.combinations(range(classes), 2), sums["information"], strict=True):
            part[np.triu_indices(width)] = part.T[np.triu_indices(width)] = upper
            information[first, :, second] = information[second, :, first] = -part
            information[first, :, first] += part
            information[second, :, second] += part
        own = slice(-len(beta), None)
        return Derivatives(
            sums["likelihood"] - beta @ self._curvature @ beta / 2 - self._l1 @ abs(beta),
            sums["score"].ravel()[own] - self._curvature @ beta,
            information.reshape(classes * width, -1)[own, own] + self._curvature,
        )

    def _proximal(self, beta: Array, current: Derivatives) -> tuple[Array, float]:
        """The step to the best point of the quadratic model with the L1 penalty, which is a lasso, and its gain."""
        order, free = np.argsort(self._l1 > 0, kind="stable"), int((self._l1 == 0).sum())
        information = current.information[np.ix_(order, order)]
        root = np.linalg.cholesky(information + 1e-10 * information.diagonal().max() * np.eye(len(beta))).T
        aim, l1 = root @ beta[order] + solve_triangular(root, current.score[order], trans="T"), self._l1[order[free:]]
        with warnings.catch_warnings(action="ignore"):  # A later step goes on where this one stops.
            path = lasso_path(
                root[free:, free:] / l1,
                aim[free:],
                alphas=[1 / len(l1)],
                coef_init=beta[order[free:]] * l1,
                tol=1e-15,
                max_iter=int(min(1e5, 1e9 / len(l1) ** 2)),
            )
        best = np.empty(len(beta))
        best[order[free:]] = penalised = path[1][:, 0] / l1
        best[order[:free]] = np.linalg.solve(root[:free, :free], aim[:free] - root[:free, free:] @ penalised)
        return best - beta, float(current.score @ (best - beta) - self._l1 @ (abs(best) - abs(beta)))


def _penalty(estimator: Any) -> tuple[float, float]:
    """Its strength, and its share of L1. Newer versions of scikit-learn say them by `alpha` and `l1_ratio`."""
    penalty = _parameter(estimator, "penalty", "elasticnet")
    share = {"l1": 1.0, "l2": 0.0}.get(penalty, estimator.l1_ratio or 0.0)
    inverse = _parameter(estimator, "C", None)
    strength = estimator.alpha if inverse is None else 1 / inverse
    return 0.0 if penalty is None else strength, share


def _parameter(estimator: Any, name: str, otherwise: object) -> Any:
    """A parameter that is on its way out has the default "deprecated", and is later gone."""
    value = getattr(estimator, name, "deprecated")
    return otherwise if value == "deprecated" else value
